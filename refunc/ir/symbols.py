"""Turning a SymInt into the nodes that compute it, so that one graph serves every size."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from refunc.errors import Unsupported
from refunc.ir.fakes import Fakes
from refunc.ir.layout import Info, Layout
from refunc.ir.sizes import SYMBOLIC
from refunc.ir.value import Arguments, Keywords, Target, Value

aten = torch.ops.aten

# By the name of the sympy function. Those with many arguments are folded from the left.
_OPERATORS: dict[str, Any] = {
    "Add": operator.add, "Mul": operator.mul, "Max": torch.sym_max, "Min": torch.sym_min,
    "Pow": operator.pow, "PowByNatural": operator.pow, "FloatPow": operator.pow,
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv,
    "Mod": operator.mod, "PythonMod": operator.mod, "Abs": operator.abs,
    "IntTrueDiv": operator.truediv, "FloatTrueDiv": operator.truediv,
    "ToFloat": torch.sym_float, "TruncToInt": math.trunc, "RoundToInt": round,
    "FloorToInt": math.floor, "CeilToInt": math.ceil, "OpaqueUnaryFn_sqrt": torch.sym_sqrt,
    "Equality": operator.eq, "Unequality": operator.ne,
    "LessThan": operator.le, "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge, "StrictGreaterThan": operator.gt,
    "And": operator.and_, "Or": operator.or_, "Not": torch.sym_not,
}  # fmt: skip


class Symbols:
    """`call` drafts a call from its target, arguments, keywords and result."""

    def __init__(self, fakes: Fakes, call: Callable[[Target, Arguments, Keywords, Info], Value]) -> None:
        self._fakes, self._call = fakes, call
        self._sources: dict[Any, tuple[Value, Any, tuple[int, ...], Any]] = {}
        self._built: dict[Any, Any] = {}

    def offer(self, value: Value) -> None:
        """Remember each symbolic quantity that can be read off `value`."""
        info = value.info
        found: list[tuple[Any, Any, tuple[int, ...]]] = [(info, None, ())]
        if isinstance(info, Layout) and not info.static:
            found += [(n, aten.sym_size.int, (dim,)) for dim, n in enumerate(info.size)]
            found += [(n, aten.sym_stride.int, (dim,)) for dim, n in enumerate(info.stride) if _is_symbol(n)]
            found += [(info.offset, aten.sym_storage_offset.default, ())] if _is_symbol(info.offset) else []
        for number, reader, args in found:
            if isinstance(number, SYMBOLIC):
                self._sources.setdefault(number.node.expr, (value, reader, args, number))

    def build(self, expr: Any) -> Any:
        if expr in (sympy.true, sympy.false):
            return bool(expr)
        if expr.is_number:
            return int(expr) if expr.is_Integer else float(expr)
        if expr not in self._built:
            self._built[expr] = self._read(expr) if expr in self._sources else self._compute(expr)
        return self._built[expr]

    def _read(self, expr: Any) -> Value:
        value, reader, args, number = self._sources[expr]
        return value if reader is None else self._call(reader, (value, *args), {}, number)

    def _compute(self, expr: Any) -> Any:
        if expr.is_Symbol:
            return self._solve(expr)
        function = _OPERATORS.get(type(expr).__name__)
        if function is None:
            raise Unsupported(f"No graph op computes the size `{expr}`. Export that dimension as static.")
        operands = [self.build(arg) for arg in expr.args]
        if len(operands) == 1:
            return self._apply(function, *operands)
        return functools.reduce(functools.partial(self._apply, function), operands)

    def _solve(self, symbol: Any) -> Any:
        """Recover a symbol that the graph holds only as a derived size, such as 2*s + 1."""
        for expr in self._sources:
            if expr.free_symbols == {symbol} and expr.is_integer:
                shift, term = expr.as_coeff_Add()
                scale, rest = term.as_coeff_Mul()
                if rest == symbol and scale.is_Integer:
                    shifted = self._apply(operator.sub, self.build(expr), int(shift))
                    return self._apply(operator.floordiv, shifted, int(scale))
        raise Unsupported(f"No earlier node holds the size `{symbol}`. Export that dimension as static.")

    def _apply(self, function: Any, *operands: Any) -> Value:
        with self._fakes.quietly():
            info = function(*(getattr(operand, "info", operand) for operand in operands))
        return self._call(function, operands, {}, info)


def _is_symbol(n: Any) -> bool:
    return isinstance(n, torch.SymInt) and bool(n.node.expr.is_Symbol)
