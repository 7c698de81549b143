"""Small graphs that stand for one call."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc._torch import Args
from refunc.aliasing.regions import aliases_of
from refunc.aliasing.views import View
from refunc.errors import SourceLine
from refunc.ir import emit
from refunc.ir.commit import REASON, commit
from refunc.ir.draft import Draft
from refunc.ir.layout import Info, Layout
from refunc.ir.modules import copy_module, recompile_all
from refunc.ir.nested import leaves, mapped
from refunc.ir.overlap import may_overlap_itself
from refunc.ir.scope import Scope
from refunc.ir.sizes import SYMBOLIC, same, same_shape
from refunc.ir.value import Argument, Arguments, Keywords, Target, Value
from refunc.ops import record, subgraphs
from refunc.ops.dead_code import live_nodes, must_stay
from refunc.ops.record import Recording
from refunc.ops.selection import Selector

aten = torch.ops.aten
# The key in the meta of a new node. It holds the `Origin`s that led to the node, outermost first.
DECOMPOSED_FROM = "decomposed_from"


@dataclass(frozen=True)
class _Output:
    position: int


class Origin(NamedTuple):
    """One step of a decomposition: an op, and the name of the decomposition that replaced it."""

    op: str
    entry: str


class DecompositionWrite(NamedTuple):
    """A write that a decomposition brought."""

    entry: str
    target: Target
    source: SourceLine | None


@dataclass(frozen=True)
class Fragment:
    scope: Scope
    shape: object  # How the graph's flat outputs are nested in the result.
    origin: Origin | None = None  # None for the calls that a composite or Python-level call makes.
    brought: tuple[DecompositionWrite, ...] = ()  # By this decomposition, and by those for the ops that it calls.

    @classmethod
    def of(cls, recording: Recording, like: Info = None, origin: Origin | None = None) -> Fragment:
        """The recorded calls as a graph, whose results get the layouts in `like`."""
        draft = recording.draft
        flat: list[Argument] = []

        def slot(leaf: Argument) -> Argument | _Output:
            if not isinstance(leaf, (Value, *SYMBOLIC)):
                return leaf
            flat.append(leaf)
            return _Output(len(flat) - 1)

        shape = mapped(slot, _laid_out(draft, recording.result, like, pure=not recording.writes))
        draft.rewire(draft.scope.graph.output_node(), (tuple(flat),), {})
        commit(draft)
        return cls(draft.scope.renewed(), shape, origin)

    def finished(self, brought: Sequence[DecompositionWrite] = ()) -> Fragment:
        """The fragment, after its graph has been edited."""
        return Fragment(self.scope.renewed(), self.shape, self.origin, tuple(brought))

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
    def returns_views(self) -> bool:
        """Whether every tensor in the result lies in the storage of an argument."""
        results = self.scope.graph.output_node().all_input_nodes
        roots = (
            aliases_of(self.scope).locate(result).root for result in results if type(self.scope.info(result)) is Layout
        )
        return all(root.op == "placeholder" for root in roots)

    def holds_only(self, legal: Selector) -> bool:
        if legal not in self.scope.cache:
            nodes = (node for module in subgraphs.all_modules(self.scope.module) for node in module.graph.nodes)
            self.scope.cache[legal] = all(map(legal, nodes))
        return self.scope.cache[legal]

    @cached_property
    def _calls(self) -> dict[Node, tuple[Node | None, bool]]:
        """For each call but those of sizes: the node that it is a view of, and whether it must run."""
        calls = {}
        for node in self.scope.graph.nodes:
            if node.op == "call_function" and not record.computes_size(node):
                link = next(iter(leaves(aliases_of(self.scope).links(node), View)), None)
                calls[node] = link.source if link else None, must_stay(node)
        return calls

    def _walk(self, inputs: Sequence[object], step: Callable[..., object]) -> Any:
        """The result, where `step` gives that of each node. Placeholders past the call's own inputs are sizes."""
        slots = self.scope.graph.find_nodes(op="placeholder")
        values: dict[Node, Any] = dict(zip(slots, inputs)) | {size: size.meta["val"] for size in slots[len(inputs) :]}
        for node in self.scope.position:
            if node.op != "placeholder":
                args, kwargs = _torch.map_nodes((node.args, node.kwargs), values.__getitem__)
                values[node] = args[0] if node.op == "output" else step(node, args, kwargs, values)
        return self._nested(values[node])

    def inline(self, draft: Draft, inputs: Sequence[Argument], chains: dict[Value, tuple[Origin, ...]]) -> Argument:
        """Draft the fragment's calls, and note in `chains` which decompositions led to each."""
        own = (self.origin,) if self.origin else ()

        def drafted(node: Node, args: Args, kwargs: Keywords, values: Mapping[Node, Value]) -> object:
            if node.op == "get_attr":
                return _fetched(draft, self.scope.attribute(node), self.scope.info(node))
            if node.target is operator.getitem:
                return draft.item(*args)
            if node not in self._calls or not callable(node.target):
                return node.meta.get("val")  # A size, which the graph around may have computed already.
            viewed, needed = self._calls[node]
            call = draft.call(node.target, args, kwargs, self.scope.info(node), values[viewed] if viewed else None)
            call.live, call.annotations, call.reason = needed, node.meta.get("custom"), node.meta.get(REASON)
            chains[call] = own + node.meta.get(DECOMPOSED_FROM, ())
            if bindings := node.meta.get("unbacked_bindings"):
                draft.introduce(call, bindings)
            return call

        return self._walk(inputs, drafted)

    def replay(self, inputs: Sequence[object]) -> object:
        """Run the fragment on real, fake or traced tensors."""
        needed = live_nodes(self.scope.graph)

        def called(node: Node, args: Arguments, kwargs: Keywords, values: object) -> object:
            if node not in needed or not callable(node.target):
                return _constant(self.scope.attribute(node)) if node in needed else None
            if node.target is aten.lift_fresh_copy.default:
                return args[0]
            custom = node.meta.get("custom")
            with torch.fx.traceback.annotate(custom) if custom else contextlib.nullcontext():
                return node.target(*args, **kwargs)

        return self._walk(inputs, called)


def _fetched(draft: Draft, content: torch.Tensor | torch.nn.Module, info: Info) -> Value:
    if isinstance(content, GraphModule):  # Each call gets its own, since later steps edit subgraphs in place.
        body = copy_module(content)
        return draft.attribute(body, body, "subgraph")
    return draft.attribute(content, info, "_constant")


def _laid_out(draft: Draft, value: Argument, wanted: Info, *, pure: bool) -> Argument:
    if isinstance(value, list | tuple) and isinstance(wanted, list | tuple) and len(value) == len(wanted):
        return type(value)(_laid_out(draft, *pair, pure=pure) for pair in zip(value, wanted))
    if type(value) is not Value or not isinstance(wanted, Layout) or wanted.opaque is not None:
        return value
    if not value.is_tensor or not same_shape(value.layout.size, wanted.size):
        return value
    return _tensor_laid_out(draft, value, wanted, pure=pure)


def _tensor_laid_out(draft: Draft, value: Value, wanted: Layout, *, pure: bool) -> Value:
    if not value.layout.same_strides(wanted):
        value = _before_its_copy(draft, value) if pure else value
        dense = wanted.contiguous if may_overlap_itself(wanted) else wanted.dense
        return emit.restride(draft, value, dense, emit.RESTORES)
    misplaced = wanted.is_dense and same(wanted.offset, 0) and not same(value.layout.offset, 0)
    return emit.copy(draft, value, wanted) if misplaced else value


def _before_its_copy(draft: Draft, value: Value) -> Value:
    """Where a decomposition ends by choosing strides, as torch's for attention does, one copy serves for two."""
    copied = value.inputs[0] if value.target is aten.permute.default else value
    if copied.target not in (aten.clone.default, aten.contiguous.default):
        return value
    if copied is value:
        return copied.inputs[0]
    return emit.permute(draft, copied.inputs[0], [dim % value.layout.rank for dim in leaves(value.args[1], int)])


def _constant(tensor: torch.Tensor | GraphModule) -> torch.Tensor | GraphModule:
    """A constant as ops if it is small: torch 2.13 loses the constants that a decomposition makes."""
    if isinstance(tensor, GraphModule):
        recompile_all(tensor)
        return tensor
    if tensor.numel() > 64 or tensor.numel() == 0 or tensor.is_meta:
        return aten.lift_fresh_copy.default(tensor)
    with _torch.isolated():
        numbers = tensor.flatten().tolist()
    options = {"dtype": tensor.dtype, "device": tensor.device}
    if len(set(map(repr, numbers))) == 1:
        return aten.full.default(list(tensor.shape), numbers[0], **options)
    flat = aten.cat.default([aten.full.default([1], number, **options) for number in numbers])
    return aten.view.default(flat, list(tensor.shape))
