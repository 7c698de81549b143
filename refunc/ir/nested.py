"""Arguments and results as nested lists, tuples and dicts. These walks are faster than a pytree's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

NESTING = (list, tuple, dict, slice)
_T = TypeVar("_T")


def mapped(function: Callable[[Any], object], value: object) -> Any:
    """Apply `function` to each leaf. The result is nested as `value` is, which no type can say."""
    if not isinstance(value, NESTING):
        return function(value)
    if isinstance(value, list):
        return [mapped(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple([mapped(function, item) for item in value])
    if isinstance(value, dict):
        return {name: mapped(function, item) for name, item in value.items()}
    return slice(*mapped(function, (value.start, value.stop, value.step)))


def leaves(value: object, kind: type[_T] | tuple[type[_T], ...]) -> list[_T]:
    """The leaves of one type, or of several."""
    if isinstance(value, kind):
        return [value]
    if not isinstance(value, NESTING):
        return []
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    found = []
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, NESTING):
            found += leaves(item, kind)
    return found
