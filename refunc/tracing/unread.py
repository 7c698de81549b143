"""A stand-in for Python state that changes on every call, which shows whether anything reads it."""

from __future__ import annotations

from typing import NoReturn

from refunc.driver.holders import BUILTIN_METHODS

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_UPDATES = ("append", "appendleft", "extend", "add", "update", "__setitem__")
_READS = (
    "bool",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "hash",
    "index",
    "int",
    "float",
    "len",
    "iter",
    "contains",
)


class StateWasRead(Exception):
    pass


class Unread:
    """It can be updated and printed, and what is computed from it is itself. Any other use sets `was_read`."""

    def __init__(self, value: object) -> None:
        self.was_read = self.was_used = False
        self._class = type(value) if isinstance(value, int | float) else Unread
        self._only_updates = isinstance(value, BUILTIN_METHODS) and value.__name__ in (*_UPDATES, "__next__")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that code behind an `isinstance` reads it as it would the number."""
        return self._class

    def _itself(self, *_: object) -> Unread:
        self.was_used = True
        return self

    def _read(self, *_: object) -> NoReturn:
        self.was_read = True
        raise StateWasRead

    def __call__(self, *_: object, **__: object) -> Unread:
        return self._itself() if self._only_updates else self._read()

    def __format__(self, spec: str) -> str:
        return "?"

    __getattr__ = _read


for _name in (
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    "__neg__",
    "__getitem__",
    "__next__",
    *_UPDATES,
):
    setattr(Unread, _name, Unread._itself)
for _name in _READS:
    setattr(Unread, f"__{_name}__", Unread._read)
