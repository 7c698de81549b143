"""Building each fragment once, and noticing when one leads back to itself."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable

from refunc.decompose.fragments import Fragment
from refunc.errors import DecompositionCycleWarning

_DEEPEST = 40


class FragmentCache:
    def __init__(self) -> None:
        self._built: dict[Hashable, Fragment | None] = {}
        self.active: list[tuple[Hashable, Hashable]] = []
        self._cycle: int | None = None  # The depth of the call that was met again. What is built below it is void.

    def get(self, op: Hashable, signature: Hashable, build: Callable[[], Fragment | None]) -> Fragment | None:
        """What `build` gives, or None if building it needs this very call again."""
        key = op, signature
        if key in self._built:
            return self._built[key]
        if self._cycle is None:
            self._cycle = self._start_of_cycle(key)
        if self._cycle is not None:
            return None
        self.active.append(key)
        try:
            fragment = build()
        finally:
            self.active.pop()
            cycle, self._cycle = self._cycle, None
        if cycle is not None and cycle < len(self.active):
            self._cycle = cycle
            return None
        if cycle is not None:
            fragment = None
            message = f"the decomposition table has a cycle: {op} leads back to itself, so it was kept"
            warnings.warn(message, DecompositionCycleWarning, stacklevel=2)
        if fragment is None or not fragment.data_dependent:  # Each call needs symbols of its own.
            self._built[key] = fragment
        return fragment

    def _start_of_cycle(self, key: tuple[Hashable, Hashable]) -> int | None:
        if key in self.active:
            return self.active.index(key)
        if len(self.active) < _DEEPEST:
            return None
        ops = [each for each, _ in self.active]  # It never repeats a call, but it never ends either.
        return next((depth for depth, each in enumerate(ops) if ops.count(each) > 1), 0)
