"""Shape environments."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def guards_rolled_back(shape_env: Any) -> Iterator[list[Any]]:
    """Undo the guards that the body adds. The list given holds their expressions afterwards."""
    facts = ("guards", "axioms", "replacements", "divisible")
    saved = {name: copy.copy(getattr(shape_env, name)) for name in facts}
    ranges = dict(shape_env.var_to_range)
    added: list[Any] = []
    try:
        yield added
    finally:
        added += [guard.expr for guard in shape_env.guards[len(saved["guards"]) :]]
        if added:
            vars(shape_env).update(saved)
            shape_env.var_to_range.update(ranges)
            shape_env.fake_tensor_cache.clear()
            shape_env._replacements_version_counter += 1
            shape_env._update_version_counter()
            # A cached answer would let the same guard pass unrecorded next time.
            for member in vars(type(shape_env)).values():
                getattr(member, "cache_clear", lambda: None)()


def rename_symbol(shape_env: Any, old: Any, new: Any) -> None:
    shape_env._rename_unbacked_to(old, new)


def example_values(shape_env: Any) -> dict[Any, Any]:
    return dict(shape_env.backed_var_to_val)
