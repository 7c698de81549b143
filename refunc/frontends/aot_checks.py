"""Assertions for what a graph of `aot_export_module` assumes of its arguments: their sizes, and their Python values."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterable, Mapping, Sequence

import sympy
import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.errors import Unsupported
from refunc.ir.commit import commit
from refunc.ir.draft import Draft
from refunc.ir.fakes import Fakes
from refunc.ir.scope import Scope
from refunc.ir.symbols import Number, Symbols
from refunc.ir.value import Value

aten = torch.ops.aten
_CONSTANTS = (int, float, str, type(None), torch.dtype, torch.device)


def assert_assumptions(
    module: GraphModule, fakes: Fakes, arguments: Sequence[object], guards: Iterable[sympy.Basic], *, all_dynamic: bool
) -> bool:
    """Returns whether the graph needed any. No code is generated.

    `arguments` are what the last placeholders stood for in the trace. `all_dynamic` says that the caller asked for
    a symbol in every dimension, so that a size which has none of its own is an assumption too.
    """
    guards = list(dict.fromkeys(guards))
    if not (guards or all_dynamic or any(isinstance(argument, _CONSTANTS) for argument in arguments)):
        return False
    slots = module.graph.find_nodes(op="placeholder")
    traced = dict(zip(slots[len(slots) - len(arguments) :], arguments))
    draft = Draft(Scope(module, fakes))
    draft.at(next(node for node in module.graph.nodes if node.op not in ("placeholder", "get_attr")))
    for slot, argument in traced.items():
        if isinstance(argument, _CONSTANTS):
            _check(draft, _equals(draft, slot, argument), f"the input {slot} was fixed at its example, {argument!r}")
    sizes = _TracedSizes(draft, traced)
    for guard in [*(sizes.equalities if all_dynamic else ()), *guards]:
        if guard.free_symbols <= sizes.names.keys():  # The others depend on the data, and are checked where they arise.
            with contextlib.suppress(Unsupported):
                _check(draft, sizes.build(guard), f"the graph was traced for {guard.xreplace(sizes.names)}")
    needed = any(call.live for call in draft.calls)
    commit(draft)
    return needed


def _equals(draft: Draft, slot: Node, constant: object) -> Value:
    given = Value(None, draft.scope.position[slot], slot)  # As in torch's graph, it has no meta["val"].
    if isinstance(constant, float) and math.isnan(constant):
        return draft.call(operator.ne, (given, given), {}, True)
    return draft.call(operator.is_ if constant is None else operator.eq, (given, constant), {}, True)  # type: ignore[arg-type]


def _check(draft: Draft, holds: Number, message: str) -> None:
    if holds is not True:
        draft.call(aten._assert_scalar.default, (holds, message), {}, None).live = True


class _TracedSizes(Symbols):
    """Reads each symbol from the argument that it was made for, though a guard has since equated it with another."""

    def __init__(self, draft: Draft, traced: Mapping[Node, object]) -> None:
        super().__init__(draft.fakes, draft.call)
        self.names: dict[sympy.Basic, sympy.Symbol] = {}
        self.equalities: list[sympy.Basic] = []  # For the sizes that had no symbol of their own.
        self._draft = draft
        self._readers: dict[sympy.Basic, Value] = {}
        for slot, argument in traced.items():
            if isinstance(argument, torch.Tensor):
                self._read_tensor(slot, argument)
            elif isinstance(argument, torch.SymInt):
                self._offer_symbol(_torch.first_expression(argument), draft.existing(slot), slot.name)

    def _read_tensor(self, slot: Node, tensor: torch.Tensor) -> None:
        call, given = self._draft.call, self._draft.existing(slot)
        for dim, size in enumerate(tensor.shape):
            reader, name = call(aten.sym_size.int, (given, dim), {}, size), f"{slot}.size({dim})"
            if not self._offer_symbol(expr := _torch.first_expression(size), reader, name):
                self._offer_symbol(actual := sympy.Dummy(integer=True), reader, name)
                self.equalities.append(sympy.Eq(actual, expr))
        for dim, step in enumerate(tensor.stride() if tensor.layout is torch.strided else ()):
            reader = call(aten.sym_stride.int, (given, dim), {}, step)
            self._offer_symbol(_torch.first_expression(step), reader, f"{slot}.stride({dim})")

    def _offer_symbol(self, expr: sympy.Basic, reader: Value, name: str) -> bool:
        is_new = bool(expr.is_Symbol) and expr not in self._readers
        if is_new:
            self._readers[expr], self.names[expr] = reader, sympy.Symbol(name)
        return is_new

    def build(self, expr: sympy.Basic) -> Number:
        return self._readers.get(expr) or super().build(expr)
