"""Shape environments, and the expressions in them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import _run_sympy_handler
from torch.utils._sympy.solve import try_solve

_Operand = TypeVar("_Operand")


@contextlib.contextmanager
def guards_rolled_back(shape_env: ShapeEnv) -> Iterator[list[sympy.Basic]]:
    """Undo the guards that the body adds. The list given holds their expressions afterwards."""
    facts = ("guards", "axioms", "replacements", "divisible")
    saved = {name: copy.copy(getattr(shape_env, name)) for name in facts}
    ranges = dict(shape_env.var_to_range)
    added: list[sympy.Basic] = []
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


def rename_symbol(shape_env: ShapeEnv, old: sympy.Symbol, new: sympy.Symbol) -> None:
    shape_env._rename_unbacked_to(old, new)


def example_values(shape_env: ShapeEnv) -> dict[sympy.Symbol, sympy.Integer]:
    return dict(shape_env.backed_var_to_val)


def size_of(shape_env: ShapeEnv, symbol: sympy.Symbol) -> torch.SymInt | int:
    hint = shape_env.backed_var_to_val.get(symbol)
    return shape_env.create_symintnode(symbol, hint=None if hint is None else int(hint))


def interpret(handlers: object, expr: sympy.Basic, operands: Sequence[_Operand]) -> _Operand | None:
    """One step of `sympy_interp`, so that the caller can share operands. None if no handler takes `expr`."""
    try:
        return _run_sympy_handler(handlers, list(operands), expr)
    except (KeyError, AttributeError):
        return None


def solved(equation: sympy.Basic, symbol: sympy.Symbol) -> sympy.Expr | None:
    solution = try_solve(equation, symbol, floordiv_inequality=False)
    return None if solution is None else solution[1]


def as_quotient(expr: sympy.Basic, held: Iterable[sympy.Basic]) -> tuple[sympy.Expr, sympy.Integer] | None:
    """torch folds (s // 2) // 3 into s // 6. This finds the s // 2 among `held`, and gives it with the 3."""
    for each in held if isinstance(expr, FloorDiv) else ():
        alike = isinstance(each, FloorDiv) and each.args[0] == expr.args[0]
        if alike and (rest := expr.args[1] / each.args[1]).is_Integer and rest > 0:
            return each, rest
    return None
