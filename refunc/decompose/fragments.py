"""Small graphs that stand for one call, and putting them in its place."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from refunc import _torch
from refunc.aliasing.links import View
from refunc.aliasing.regions import aliases_of
from refunc.ir import emit
from refunc.ir.commit import Renamed, commit
from refunc.ir.draft import Draft
from refunc.ir.layout import Layout, described
from refunc.ir.nested import leaves, mapped
from refunc.ir.overlap import may_overlap_itself
from refunc.ir.scope import Scope
from refunc.ir.sizes import SYMBOLIC, same, same_shape
from refunc.ir.value import Value
from refunc.ops import record
from refunc.ops.record import VARIABLE, Recording

aten = torch.ops.aten


@dataclass(frozen=True)
class _Output:
    position: int


@dataclass(frozen=True)
class Fragment:
    scope: Scope
    shape: Any  # How the graph's flat outputs are nested in the result.

    @classmethod
    def of(cls, recording: Recording, like: Any = None) -> Fragment:
        """The recorded calls as a graph, whose results get the layouts in `like`."""
        draft = recording.draft
        flat: list[Any] = []

        def slot(leaf: Any) -> Any:
            if not isinstance(leaf, (Value, *SYMBOLIC)):
                return leaf
            flat.append(leaf)
            return _Output(len(flat) - 1)

        shape = mapped(slot, _laid_out(draft, recording.result, like))
        draft.rewire(draft.scope.graph.output_node(), (tuple(flat),), {})
        commit(draft)
        return cls(draft.scope.renewed(), shape)

    def renewed(self) -> Fragment:
        return Fragment(self.scope.renewed(), self.shape)

    def _nested(self, flat: Sequence[Any]) -> Any:
        return mapped(lambda leaf: flat[leaf.position] if type(leaf) is _Output else leaf, self.shape)

    @cached_property
    def result(self) -> Any:
        """The result, with a Layout in place of each tensor."""
        return self._nested(self.scope.infos(self.scope.graph.output_node().args[0]))

    @cached_property
    def data_dependent(self) -> bool:
        return any(node.meta.get("unbacked_bindings") for node in self.scope.graph.nodes)

    @cached_property
    def _steps(self) -> list[tuple[Node, Node | None, bool]]:
        """Each node, the node that it is a view of, and whether it must run."""
        steps = []
        for node in self.scope.graph.nodes:
            link = next(iter(leaves(aliases_of(self.scope).links(node), View)), None)
            op = _torch.aten_op(node.target)
            needed = (
                record.must_run(op, node.args, node.kwargs)
                if op
                else isinstance(node.target, _torch.HigherOrderOperator)
            )
            steps.append((node, link and link.source, needed))
        return steps

    def inline(self, draft: Draft, inputs: Sequence[Value]) -> Any:
        values = dict(zip(self.scope.graph.find_nodes(op="placeholder"), inputs))
        for node, viewed, needed in self._steps:
            args, kwargs = mapped(
                lambda leaf: values[leaf] if isinstance(leaf, Node) else leaf, (node.args, node.kwargs)
            )
            if node.op == "get_attr":
                values[node] = draft.attribute(self.scope.attribute(node), self.scope.info(node), "_constant")
            elif node.target is operator.getitem:
                values[node] = draft.item(*args)
            elif node.op == "call_function":
                values[node] = draft.call(
                    node.target, args, kwargs, self.scope.info(node), values[viewed] if viewed else None
                )
                values[node].live = needed
                if bindings := node.meta.get("unbacked_bindings"):
                    draft.introduce(values[node], bindings)
        return self._nested(args[0])

    def replay(self, inputs: Sequence[Any]) -> Any:
        """Run the fragment on real, fake or traced tensors."""
        values: dict[Node, Any] = dict(zip(self.scope.graph.find_nodes(op="placeholder"), inputs))
        needed: set[Node] = set()
        for node, _, must_run in reversed(self._steps):
            if must_run or node.op == "output" or not needed.isdisjoint(node.users):
                needed.add(node)
        for node in filter(needed.__contains__, self.scope.graph.nodes):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "get_attr":
                values[node] = _constant(self.scope.attribute(node))
            elif node.target is aten.lift_fresh_copy.default:
                values[node] = args[0]
            elif node.op == "call_function":
                values[node] = node.target(*args, **kwargs)
        return self._nested(args[0])


def _laid_out(draft: Draft, value: Any, wanted: Any) -> Any:
    if isinstance(value, list | tuple) and isinstance(wanted, list | tuple) and len(value) == len(wanted):
        return type(value)(_laid_out(draft, *pair) for pair in zip(value, wanted))
    if type(value) is not Value or not isinstance(wanted, Layout) or wanted.opaque is not None:
        return value
    if not isinstance(value.info, Layout) or not same_shape(value.info.size, wanted.size):
        return value
    if not value.info.same_strides(wanted):
        return emit.restride(draft, value, wanted.contiguous if may_overlap_itself(wanted) else wanted.dense)
    misplaced = wanted.is_dense and same(wanted.offset, 0) and not same(value.info.offset, 0)
    return emit.copy(draft, value, wanted) if misplaced else value


def _constant(tensor: torch.Tensor) -> torch.Tensor:
    """A constant as ops if it is small: torch 2.13 loses the constants that a decomposition makes."""
    if tensor.numel() > 64 or tensor.numel() == 0 or tensor.is_meta:
        return aten.lift_fresh_copy.default(tensor)
    with _torch.isolated():
        numbers = tensor.flatten().tolist()
    options = {"dtype": tensor.dtype, "device": tensor.device}
    if len(set(map(repr, numbers))) == 1:
        return aten.full.default(list(tensor.shape), numbers[0], **options)
    flat = aten.cat.default([aten.full.default([1], number, **options) for number in numbers])
    return aten.view.default(flat, list(tensor.shape))


class Substitution:
    """One sweep that replaces chosen nodes and rewires their users."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.draft = scope, Draft(scope)
        self.values: dict[Node, Any] = {}

    def run(self, replace: Callable[[Node], Any], inside: Sequence[Renamed]) -> Renamed:
        """`replace` gives a node's new result, or NotImplemented. `inside` is what became of the subgraphs."""
        draft, values = self.draft, self.values
        for node in self.scope.position:
            draft.at(node)
            if node.target is operator.getitem and isinstance(values.get(node.args[0]), list | tuple):  # type: ignore[arg-type]
                result = values[node.args[0]][node.args[1]]  # type: ignore[index]
            else:
                result = replace(node) if node.op.startswith("call") else NotImplemented
            if result is not NotImplemented:
                values[node] = result
                draft.replaced[node] = result if type(result) is Value else None
            elif values and any(each in values for each in node.all_input_nodes):
                draft.rewire(node, *self.current((node.args, node.kwargs)))
        return commit(draft) if values or any(each is not None for each in inside) else None

    def current(self, arguments: Any) -> Any:
        """The arguments, with the present value of each node."""
        return mapped(self._current, arguments)

    def _current(self, leaf: Any) -> Any:
        if not isinstance(leaf, Node):
            return leaf
        return self.values[leaf] if leaf in self.values else self.draft.existing(leaf)

    def call_of(self, node: Node) -> tuple[Any, list[Value]]:
        """The node's described (args, kwargs, module state), and the values of the variables in them."""

        def spread(leaf: Any) -> Any:
            if type(leaf) is Value and isinstance(leaf.info, list | tuple):
                return [spread(self.draft.item(leaf, index)) for index in range(len(leaf.info))]
            return leaf

        state = described(record.module_state(self.scope, node))
        fetched = {name: self.draft.fetch(f"{node.target}.{name}", info) for name, info in state.items()}
        call = mapped(spread, (*self.current((node.args, node.kwargs)), fetched))
        inputs = [
            each for each in leaves(call, (Value, *SYMBOLIC)) if isinstance(getattr(each, "info", each), VARIABLE)
        ]
        return mapped(lambda leaf: leaf.info if type(leaf) is Value else leaf, call), inputs

    def inline(self, node: Node, fragment: Fragment, inputs: Sequence[Value]) -> Any:
        if node.meta.get("unbacked_bindings"):
            _adopt_symbols(fragment, self.scope.info(node), node.meta["unbacked_bindings"])
        return fragment.inline(self.draft, inputs)


def _adopt_symbols(fragment: Fragment, expected: Any, symbols: Container[Any]) -> None:
    """The rest of the graph knows a data-dependent size by the symbol of the node that is replaced."""

    def numbers(result: Any) -> list[Any]:
        return [n for each in leaves(result, VARIABLE) for n in (each.size if isinstance(each, Layout) else [each])]

    pairs = zip(numbers(fragment.result), numbers(expected))
    renames = {
        a.node.expr: b.node.expr
        for a, b in pairs
        if isinstance(a, SYMBOLIC) and isinstance(b, SYMBOLIC) and b.node.expr in symbols
    }
    for node in fragment.scope.graph.nodes:
        bindings = node.meta.get("unbacked_bindings") or {}
        for own in bindings.keys() & renames.keys():
            _torch.rename_symbol(fragment.scope.fakes.shape_env, own, renames[own])
            bindings[renames[own]] = bindings.pop(own)
