"""Building each fragment once, and noticing when one leads back to itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable

from refunc.decompose.fragments import Fragment
from refunc.errors import DecompositionCycleWarning, warn

_DEEPEST = 40


class FragmentCache:
    """A cycle voids every fragment along it. While `searching`, it only leaves its op whole, so that others try on."""

    def __init__(self, *, searching: bool) -> None:
        self._searching = searching
        self._built: dict[Hashable, Fragment | None] = {}
        self.active: list[tuple[Hashable, Hashable]] = []
        self._cycle: int | None = None  # The least depth of a call that was met again.

    def get(
        self, op: Hashable, signature: Hashable, choice: int | None, build: Callable[[], Fragment | None]
    ) -> Fragment | None:
        """What `build` gives, or None if building it needs this very call again. `choice` names the decomposition."""
        key = op, signature, choice
        with contextlib.suppress(KeyError):
            return self._built[key]
        earlier = self._cycle
        if earlier is not None and not self._searching:
            return None
        if (start := self._start_of_cycle((op, signature))) is not None:
            self._cycle = _least(earlier, start)
            return None
        self.active.append((op, signature))
        self._cycle = None
        try:
            fragment = build()
        finally:
            self.active.pop()
            cycle, still_open = self._cycle, self._cycle is not None and self._cycle < len(self.active)
            self._cycle = _least(earlier, cycle if still_open else None)
        if cycle is not None and not self._searching:
            fragment = None
            if not still_open:
                message = f"the decomposition table has a cycle: {op} leads back to itself, so it was kept"
                warn(message, DecompositionCycleWarning)
        # Each call that depends on the data needs symbols of its own.
        if not still_open and (fragment is None or not fragment.data_dependent):
            self._built[key] = fragment
        return fragment

    def _start_of_cycle(self, key: tuple[Hashable, Hashable]) -> int | None:
        if key in self.active:
            return self.active.index(key)
        if len(self.active) < _DEEPEST:
            return None
        ops = [op for op, _ in self.active]  # It never repeats a call, but it never ends either.
        return next((depth for depth, op in enumerate(ops) if ops.count(op) > 1), 0)


def _least(*depths: int | None) -> int | None:
    return min((depth for depth in depths if depth is not None), default=None)
