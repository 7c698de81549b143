"""Turning a SymInt into the nodes that compute it, so that one graph serves every size."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection
from typing import NamedTuple

import sympy
import torch

from refunc import _torch
from refunc.errors import Unsupported
from refunc.ir.fakes import Fakes
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves
from refunc.ir.sizes import SYMBOLIC, Symbolic
from refunc.ir.value import Arguments, Keywords, Target, Value

aten = torch.ops.aten
Number = Value | int | float

# The graph op for each handler of torch's interpreter of sizes.
_TARGETS: dict[str, Target] = {
    **{name: getattr(operator, name) for name in ("add", "mul", "pow", "floordiv", "truediv", "mod", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "le", "lt", "ge", "gt", "and_", "or_")},
    "maximum": torch.sym_max, "minimum": torch.sym_min, "not_": torch.sym_not, "sqrt": torch.sym_sqrt,
    "pow_by_natural": operator.pow, "python_mod": operator.mod, "int_truediv": operator.truediv,
    "to_dtype": torch.sym_float, "trunc_to_int": math.trunc, "round_to_int": round,
    "floor_to_int": math.floor, "ceil_to_int": math.ceil,
}  # fmt: skip


class _Quantity(NamedTuple):
    """A symbolic number, and the call that reads it off a value. With no reader, it is the value."""

    number: Symbolic
    reader: Target | None = None
    args: tuple[int, ...] = ()


class _Handlers:
    """What torch's interpreter calls for each kind of expression."""

    def __init__(self, apply: Callable[..., Value]) -> None:
        vars(self).update({name: functools.partial(apply, target) for name, target in _TARGETS.items()})


class Symbols:
    """`call` drafts a call from its target, arguments, keywords and result."""

    def __init__(self, fakes: Fakes, call: Callable[[Target, Arguments, Keywords, Info], Value]) -> None:
        self._fakes, self._call = fakes, call
        self._sources: dict[sympy.Basic, tuple[Value, _Quantity]] = {}
        self._built: dict[sympy.Basic, Number] = {}

    def offer(self, value: Value) -> None:
        """Remember each symbolic quantity that can be read off `value`."""
        for quantity in _quantities(value.info):
            self._sources.setdefault(quantity.number.node.expr, (value, quantity))

    def build(self, expr: sympy.Basic) -> Number:
        if expr in (sympy.true, sympy.false):
            return bool(expr)
        if expr.is_number:
            return int(expr) if expr.is_Integer else float(expr)
        if expr not in self._built:
            self._built[expr] = self._read(expr) if expr in self._sources else self._compute(expr)
        return self._built[expr]

    def _read(self, expr: sympy.Basic) -> Value:
        value, (number, reader, args) = self._sources[expr]
        return value if reader is None else self._call(reader, (value, *args), {}, number)

    def _compute(self, expr: sympy.Basic) -> Number:
        if expr.is_Symbol:
            return self._solve(expr)
        if isinstance(expr, sympy.Piecewise):
            *cases, (last, _) = ([self.build(part) for part in case.args] for case in expr.args)
            return functools.reduce(
                lambda rest, case: self._apply(torch.sym_ite, case[1], case[0], rest), cases[::-1], last
            )
        if not expr.free_symbols <= self._sources.keys() and (found := _torch.as_quotient(expr, self._sources)):
            return self._apply(operator.floordiv, *map(self.build, found))
        result = _torch.interpret(_Handlers(self._apply), expr, [self.build(arg) for arg in expr.args])
        if result is None:
            raise Unsupported(f"No graph op computes the size `{expr}`. Export that dimension as static.")
        return result

    def _solve(self, symbol: sympy.Symbol) -> Number:
        """Recover a symbol that the graph holds only as a derived size, such as 2*s + 1."""
        for expr in self._sources:
            if line := _line(expr, symbol):
                scale, shift = line
                shifted = self._apply(operator.sub, self.build(expr), shift) if shift else self.build(expr)
                return shifted if scale == 1 else self._apply(operator.floordiv, shifted, scale)
        raise Unsupported(f"No earlier node holds the size `{symbol}`. Export that dimension as static.")

    def _apply(self, function: Callable[..., Symbolic], *operands: Number | torch.dtype) -> Value:
        numbers = tuple(operand for operand in operands if not isinstance(operand, torch.dtype))
        with self._fakes.quietly():
            info = function(*(getattr(number, "info", number) for number in numbers))
        return self._call(function, numbers, {}, info)


def held_by(infos: object) -> set[sympy.Basic]:
    """The expressions that can be read off these values."""
    return {quantity.number.node.expr for info in leaves(infos, (Layout, *SYMBOLIC)) for quantity in _quantities(info)}


def unreadable(infos: object) -> list[sympy.Symbol]:
    """The symbols that cannot be recovered from the sizes of these values, as `s` cannot from `s // 2`."""
    held = held_by(infos)
    missing = {symbol for expr in held for symbol in expr.free_symbols} - held
    return sorted((symbol for symbol in missing if symbol.is_integer and not _is_solvable(symbol, held)), key=str)


def _is_solvable(symbol: sympy.Symbol, held: Collection[sympy.Basic]) -> bool:
    return any(_line(expr, symbol) for expr in held)


@functools.lru_cache(maxsize=1 << 10)
def _line(expr: sympy.Basic, symbol: sympy.Symbol) -> tuple[int, int] | None:
    """(scale, shift), if `expr` is scale * symbol + shift."""
    if expr.free_symbols != {symbol} or not expr.is_integer:
        return None
    held = sympy.Dummy(integer=True)
    solution = _torch.solved(sympy.Eq(expr, held), symbol)
    if solution is None or not (slope := solution.diff(held)).is_Rational or not (scale := 1 / slope).is_Integer:
        return None
    return int(scale), int(-solution.subs(held, 0) * scale)


def _quantities(info: object) -> list[_Quantity]:
    if isinstance(info, SYMBOLIC):
        return [_Quantity(info)]
    if not isinstance(info, Layout) or info.static:
        return []
    found = [_Quantity(n, aten.sym_size.int, (dim,)) for dim, n in enumerate(info.size) if not isinstance(n, int)]
    places = [(n, aten.sym_stride.int, (dim,)) for dim, n in enumerate(info.stride)]
    for n, reader, args in (*places, (info.offset, aten.sym_storage_offset.default, ())):
        if not isinstance(n, int) and n.node.expr.is_Symbol:
            found.append(_Quantity(n, reader, args))
    return found
