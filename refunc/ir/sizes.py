"""Sizes that may be symbolic. Nothing here adds a shape guard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from refunc import _torch

Int: TypeAlias = int | torch.SymInt
Symbolic: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool

SYMBOLIC: tuple[type[Symbolic], ...] = (torch.SymInt, torch.SymFloat, torch.SymBool)

_UNBACKED_STAND_IN = 7


def known(condition: Any) -> bool:
    """Whether the condition holds at every size."""
    return condition if type(condition) is bool else statically_known_true(condition)


def same(a: Int, b: Int) -> bool:
    if type(a) is int and type(b) is int:
        return a == b
    return _assuming_nonempty(a) == _assuming_nonempty(b) or known(a == b)


def same_shape(a: Sequence[Int], b: Sequence[Int]) -> bool:
    return a is b or (len(a) == len(b) and all(map(same, a, b)))


def _assuming_nonempty(n: Int) -> Any:
    """Strides are products of max(1, size), which differs from size only where they mean nothing."""
    if type(n) is int:
        return n
    return n.node.expr.replace(
        lambda e: type(e).__name__ == "Max" and len(e.args) == 2 and e.args[0] == 1, lambda e: e.args[1]
    )


def example(n: Int) -> int:
    """The value of a size in the example inputs; data-dependent sizes get a stand-in."""
    if type(n) is int:
        return n
    expr = n.node.expr.xreplace(_torch.example_values(n.node.shape_env))
    return int(expr.xreplace(dict.fromkeys(expr.free_symbols, sympy.Integer(_UNBACKED_STAND_IN))))


def simplified(n: Int) -> Int:
    return int(n.node.expr) if isinstance(n, torch.SymInt) and n.node.expr.is_number else n
