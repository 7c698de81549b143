"""Small graphs that stand for one call."""

from __future__ import annotations

import operator
from collections.abc import Sequence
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
from refunc.ir.commit import commit
from refunc.ir.draft import Draft
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.overlap import may_overlap_itself
from refunc.ir.scope import Scope
from refunc.ir.sizes import SYMBOLIC, same, same_shape
from refunc.ir.value import Argument, Value
from refunc.ops import record
from refunc.ops.record import Recording

aten = torch.ops.aten


@dataclass(frozen=True)
class _Output:
    position: int


@dataclass(frozen=True)
class Fragment:
    scope: Scope
    shape: object  # How the graph's flat outputs are nested in the result.

    @classmethod
    def of(cls, recording: Recording, like: Info = None) -> Fragment:
        """The recorded calls as a graph, whose results get the layouts in `like`."""
        draft = recording.draft
        flat: list[Argument] = []

        def slot(leaf: Argument) -> Argument | _Output:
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

    def _nested(self, flat: Sequence[object]) -> Any:
        return mapped(lambda leaf: flat[leaf.position] if type(leaf) is _Output else leaf, self.shape)

    @cached_property
    def result(self) -> Info:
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
            steps.append((node, link.source if link else None, needed))
        return steps

    def _bound(self, inputs: Sequence[object]) -> dict[Node, Any]:
        """The placeholders past the call's own inputs are sizes, which stand for themselves."""
        slots = self.scope.graph.find_nodes(op="placeholder")
        return dict(zip(slots, inputs)) | {slot: slot.meta["val"] for slot in slots[len(inputs) :]}

    def inline(self, draft: Draft, inputs: Sequence[Argument]) -> Argument:
        values = self._bound(inputs)
        for node, viewed, needed in self._steps:
            args, kwargs = mapped(
                lambda leaf: values[leaf] if isinstance(leaf, Node) else leaf, (node.args, node.kwargs)
            )
            if node.op == "get_attr":
                values[node] = draft.attribute(self.scope.attribute(node), self.scope.info(node), "_constant")
            elif node.target is operator.getitem:
                values[node] = draft.item(*args)
            elif _is_size(node):  # The graph around may have computed it already.
                values[node] = node.meta["val"]
            elif node.op == "call_function":
                values[node] = draft.call(
                    node.target, args, kwargs, self.scope.info(node), values[viewed] if viewed else None
                )
                values[node].live = needed
                if bindings := node.meta.get("unbacked_bindings"):
                    draft.introduce(values[node], bindings)
        return self._nested(args[0])

    def replay(self, inputs: Sequence[object]) -> object:
        """Run the fragment on real, fake or traced tensors."""
        values = self._bound(inputs)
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


def _is_size(node: Node) -> bool:
    """Whether the node only reads or computes a symbolic number."""
    if node.op != "call_function" or not isinstance(node.meta.get("val"), SYMBOLIC):
        return False
    op = _torch.aten_op(node.target)
    return op is None or op.overloadpacket in record.SIZE_QUERIES


def _laid_out(draft: Draft, value: Argument, wanted: Info) -> Argument:
    if isinstance(value, list | tuple) and isinstance(wanted, list | tuple) and len(value) == len(wanted):
        return type(value)(_laid_out(draft, *pair) for pair in zip(value, wanted))
    if type(value) is not Value or not isinstance(wanted, Layout) or wanted.opaque is not None:
        return value
    if not value.is_tensor or not same_shape(value.layout.size, wanted.size):
        return value
    if not value.layout.same_strides(wanted):
        return emit.restride(draft, value, wanted.contiguous if may_overlap_itself(wanted) else wanted.dense)
    misplaced = wanted.is_dense and same(wanted.offset, 0) and not same(value.layout.offset, 0)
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
