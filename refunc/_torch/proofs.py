"""Asking a shape environment what holds at every size."""

from __future__ import annotations

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import Max
from torch.utils._sympy.value_ranges import ValueRanges


def always_holds(shape_env: ShapeEnv, condition: sympy.Basic) -> bool:
    """Whether it is proved, at size 1 too: torch reasons as if sizes were at least 2, but lets a call bring 1."""
    ranges = {symbol: shape_env.var_to_range.get(symbol) for symbol in condition.free_symbols}
    sizes = shape_env.backed_var_to_val
    widened = tuple(
        (
            symbol,
            ValueRanges(1, bounds.upper) if bounds.lower == 2 and symbol in sizes else bounds,
        )
        for symbol, bounds in ranges.items()
        if bounds is not None
    )
    return shape_env._maybe_evaluate_static(condition, var_to_range=widened) is sympy.true


def without_floors_at_one(expression: sympy.Expr) -> sympy.Expr:
    """Strides are products of max(1, size), which differs from size only where they mean nothing."""
    if not expression.has(Max):
        return expression
    return expression.replace(lambda e: isinstance(e, Max) and len(e.args) == 2 and e.args[0] == 1, lambda e: e.args[1])


def at_example(shape_env: ShapeEnv, expression: sympy.Expr) -> sympy.Expr:
    """Symbols that depend on the data have no example, and stay."""
    return expression.xreplace(shape_env.backed_var_to_val)


def is_as_wide(shape_env: ShapeEnv, old: sympy.Symbol, new: sympy.Symbol) -> bool:
    """Whether `old` is still a symbol of its own, and may be as large as `new`."""
    ranges = shape_env.var_to_range
    return old in ranges and old not in shape_env.replacements and bool(ranges[old].upper >= ranges[new].upper)
