"""Sizes that may be symbolic. Nothing here adds a shape guard."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TypeAlias

import sympy
import torch

from refunc import _torch

Int: TypeAlias = int | torch.SymInt
Symbolic: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool

SYMBOLIC: tuple[type[Symbolic], ...] = (torch.SymInt, torch.SymFloat, torch.SymBool)

_UNBACKED_STAND_IN = 7


def known(condition: bool | torch.SymBool) -> bool:
    """Whether the condition is proved for every allowed size and index."""
    if isinstance(condition, bool):
        return condition
    return _torch.always_holds(condition.node.shape_env, condition.node.expr)


def expression(n: Int) -> sympy.Expr:
    """The size as an expression that holds for tensors that are not empty: `s` for `max(1, s)`."""
    return sympy.Integer(n) if isinstance(n, int) else _torch.without_floors_at_one(n.node.expr)


def is_plain_number(argument: object, value: float) -> bool:
    """Whether it is that number, and no symbol or tensor."""
    return isinstance(argument, int | float) and argument == value


def same(a: Int, b: Int) -> bool:
    if type(a) is int and type(b) is int:
        return a == b
    hints = {n if isinstance(n, int) else n.node.hint for n in (a, b)}
    if len(hints) == 2 and None not in hints and 0 not in hints:  # The example is a counterexample.
        return False
    return expression(a) == expression(b) or known(a == b)


def example(n: Int, ones: Collection[sympy.Symbol] = ()) -> int:
    """The value in the example inputs, or a stand-in if it depends on the data. It proves nothing.

    The symbols in `ones` count as 1.
    """
    if isinstance(n, int):
        return n
    if type(n.node.hint) is int and not ones:
        return n.node.hint
    value = _torch.at_example(n.node.shape_env, n.node.expr.xreplace(dict.fromkeys(ones, sympy.S.One)))
    return int(value.xreplace(dict.fromkeys(value.free_symbols, sympy.Integer(_UNBACKED_STAND_IN))))


def depends_on_data(n: Int) -> bool:
    return not isinstance(n, int) and bool(_torch.at_example(n.node.shape_env, n.node.expr).free_symbols)


def simplified(n: Int) -> Int:
    return int(n.node.expr) if isinstance(n, torch.SymInt) and n.node.expr.is_number else n


def same_shape(a: Sequence[Int], b: Sequence[Int]) -> bool:
    return a is b or (len(a) == len(b) and all(map(same, a, b)))


def may_be_one(n: Int) -> bool:
    """Whether a dynamic size can be 1 at a call, though torch has traced the graph as if it could not."""
    return not isinstance(n, int) and not known(n != 1)


def never_negative(n: Int) -> Int:
    """A size to spell out. That of `x[2:]` is traced as s - 2, which is -1 where the slice is empty."""
    if isinstance(n, int) or n.node.expr.is_nonnegative or depends_on_data(n) or known(n >= 0):
        return n
    return torch.sym_max(0, n)
