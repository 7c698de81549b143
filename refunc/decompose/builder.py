"""Building each fragment once, and noticing when one leads back to itself."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable

from refunc.decompose.fragments import Fragment
from refunc.errors import DecompositionCycleWarning

_DEEPEST = 40


class _Cycle(BaseException):
    """Not an Exception, so that it passes the handlers that blame an entry."""

    def __init__(self, depth: int) -> None:
        self.depth = depth


class FragmentCache:
    def __init__(self) -> None:
        self._built: dict[Hashable, Fragment | None] = {}
        self.active: list[tuple[Hashable, Hashable]] = []

    def get(self, op: Hashable, signature: Hashable, build: Callable[[], Fragment | None]) -> Fragment | None:
        """What `build` gives, or None if building it needs this very call again."""
        key = op, signature
        if key in self._built:
            return self._built[key]
        if key in self.active:
            raise _Cycle(self.active.index(key))
        if len(self.active) >= _DEEPEST:  # It never repeats a call, but it never ends either.
            ops = [each for each, _ in self.active]
            raise _Cycle(next((depth for depth, each in enumerate(ops) if ops.count(each) > 1), 0))
        self.active.append(key)
        try:
            fragment = build()
        except _Cycle as cycle:
            if cycle.depth < len(self.active) - 1:
                raise
            fragment = None
            message = f"the decomposition table has a cycle: {op} leads back to itself, so it was kept"
            warnings.warn(message, DecompositionCycleWarning, stacklevel=2)
        finally:
            self.active.pop()
        if fragment is None or not fragment.data_dependent:  # Each call needs symbols of its own.
            self._built[key] = fragment
        return fragment
