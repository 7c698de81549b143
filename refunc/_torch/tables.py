"""torch's decomposition tables, and its rules for composite ops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def can_decompose(op: OpOverload) -> bool:
    """Whether tracing replaces the op by others before any table is consulted."""
    return bool(torch._C._dispatch_has_kernel(op.name()) and op._can_decompose())


def is_preservable(op: OpOverload) -> bool:
    """Whether pre-dispatch tracing keeps this composite op whole, and so looks it up in a table."""
    from torch._export.utils import _is_preservable_cia_op

    return bool(_is_preservable_cia_op(op))


def run_composite(op: OpOverload, args: Any, kwargs: Any, *, symbolic: bool) -> Any:
    # Python stand-ins take symbolic sizes, but some alias differently from eager (dropout clones).
    if symbolic and torch.Tag.maybe_aliasing_or_mutating not in op.tags:
        result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:  # Which it is while run_decompositions preserves the op.
            return result
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def is_stock_entry(op: OpOverload, entry: Callable[..., Any]) -> bool:
    """Whether the entry is the one in torch's default export table."""
    if isinstance(entry, functools.partial):
        return getattr(entry.func, "__name__", "") == "_special_op_to_decompose_cia"
    return entry is op.py_kernels.get(_COMPOSITE) or entry is _core_table().get(op)


@functools.cache
def _core_table() -> dict[Any, Callable[..., Any]]:
    return torch._decomp._core_aten_decompositions_post_autograd()
