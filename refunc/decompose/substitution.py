"""One sweep that puts fragments in the place of chosen nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import sympy
from torch.fx import Node

from refunc import _torch
from refunc.decompose.fragments import DECOMPOSED_FROM, Fragment, Origin
from refunc.ir.commit import commit
from refunc.ir.draft import Draft
from refunc.ir.layout import Info, Layout, described
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope
from refunc.ir.sizes import SYMBOLIC
from refunc.ir.value import Argument, Value
from refunc.ops import record
from refunc.ops.record import VARIABLE, Call


class Replacement(NamedTuple):
    """What a node gives from now on, which may itself be None."""

    result: Argument


class Substitution:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.draft = scope, Draft(scope)
        self._values: dict[Node, Argument] = {}
        self._chains: dict[Value, tuple[Origin, ...]] = {}

    def run(self, replace: Callable[[Node], Replacement | None]) -> bool:
        """Replace the calls that `replace` answers for. Returns whether there were any."""
        draft, values = self.draft, self._values
        for node in self.scope.position:
            draft.at(node)
            if found := self._picked(node) or (node.op.startswith("call") and replace(node)):
                values[node] = found.result
                draft.replaced[node] = found.result if type(found.result) is Value else None
            elif values and not values.keys().isdisjoint(node.all_input_nodes):
                draft.rewire(node, *mapped(self._current, (node.args, node.kwargs)))
        if not values:
            return False
        commit(draft)
        for value, chain in self._chains.items():
            if value.node is not None and chain:
                value.node.meta[DECOMPOSED_FROM] = value.node.meta.get(DECOMPOSED_FROM, ()) + chain
        return True

    def call_of(self, node: Node) -> tuple[Call, list[Argument]]:
        """The node's described call, and the values of the variables in it."""
        inputs: list[Argument] = []

        def describe(leaf: Argument) -> object:
            value = self._current(leaf)
            if isinstance(value, list | tuple):
                return mapped(describe, value)
            info = value.info if type(value) is Value else value
            if type(value) is Value and isinstance(info, list | tuple):
                return [describe(self.draft.item(value, index)) for index in range(len(info))]
            if isinstance(info, VARIABLE):
                inputs.append(value)
            return info

        state = described(record.module_state(self.scope, node))
        fetched = {name: self.draft.fetch(f"{node.target}.{name}", info) for name, info in state.items()}
        return Call(*mapped(describe, (node.args, node.kwargs, fetched))), inputs

    def inline(self, node: Node, fragment: Fragment, inputs: Sequence[Argument]) -> Argument:
        expected, bindings = self.scope.info(node), node.meta.get("unbacked_bindings")
        if fragment.data_dependent and isinstance(expected, (*SYMBOLIC, int, float)):
            _adopt_number(fragment, node)
        elif bindings:
            _adopt_symbols(fragment, expected, bindings)
        return fragment.inline(self.draft, inputs, self._chains)

    def _picked(self, node: Node) -> Replacement | None:
        """For a `getitem` on a node that was replaced, its part of the new result."""
        if node.target is not operator.getitem:
            return None
        source, index = node.args
        results = self._values.get(source) if isinstance(source, Node) else None
        if isinstance(results, list | tuple) and isinstance(index, int | slice):
            return Replacement(results[index])
        return None

    def _current(self, leaf: Argument) -> Argument:
        if not isinstance(leaf, Node):
            return leaf
        return self._values[leaf] if leaf in self._values else self.draft.existing(leaf)


def _adopt_number(fragment: Fragment, node: Node) -> None:
    """For a call such as `item`. Its value may be a condition on a symbol, or the constant that a check has made it."""
    for result in fragment.scope.graph.output_node().all_input_nodes:
        if result.meta.pop("unbacked_bindings", None):
            result.meta.update({key: node.meta[key] for key in ("val", "unbacked_bindings") if key in node.meta})
    fragment.scope.forget_values()


def _adopt_symbols(fragment: Fragment, expected: Info, symbols: Container[sympy.Symbol]) -> None:
    """The rest of the graph knows a data-dependent size by the symbol of the node that is replaced."""

    def numbers(result: Info) -> list[object]:
        parts = leaves(result, VARIABLE)
        return [n for part in parts for n in ((*part.size, part.offset) if isinstance(part, Layout) else [part])]

    pairs = zip(numbers(fragment.result), numbers(expected))
    renames = {
        a.node.expr: b.node.expr
        for a, b in pairs
        if isinstance(a, SYMBOLIC) and isinstance(b, SYMBOLIC) and b.node.expr in symbols
    }
    for node in fragment.scope.graph.nodes:
        bindings = node.meta.get("unbacked_bindings") or {}
        for own in bindings.keys() & renames.keys():
            _torch.rename_symbol(fragment.scope.fakes.symbols, own, renames[own])
            bindings[renames[own]] = bindings.pop(own)
