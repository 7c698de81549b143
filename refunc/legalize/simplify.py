"""One sweep that bypasses no-ops and repeated calls, and joins chains of views.

Without a copy, what follows it may get other strides. The sweep works those out as it goes, so each `meta["val"]`
stays true.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing import scan, size_one
from refunc.aliasing.regions import inner_scopes
from refunc.ir.layout import Info, Layout, key_of
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope, is_input
from refunc.legalize import no_ops, strides
from refunc.legalize.no_ops import Spelling
from refunc.ops import effects, record, traits
from refunc.ops.dead_code import eliminate_dead_code, must_stay
from refunc.ops.selection import Selector
from refunc.ops.traits import Trait

aten = torch.ops.aten


@dataclass(frozen=True)
class Limits:
    legal: Selector | None = None  # What may be emitted. None stands for a backend with Core ATen's views and `clone`.
    only: Selector | None = None  # The nodes to look at, if not all.
    keeps_strides: bool = False


def simplify(scope: Scope, limits: Limits, updates: Collection[tuple[Node, Node]] = ()) -> bool:
    """Leaves what it bypasses as dead code. `updates` pairs each input that a program writes with its new value."""
    inside = [simplify(inner, limits) for inner in inner_scopes(scope)]
    return _Sweep(scope, limits, updates).run() or any(inside)


def join_views(scope: Scope, legal: Selector) -> None:
    """The part that nothing can observe, even in eager. Entries that call entries leave chains of views."""
    if sum(map(_is_view, scope.position)) > 1 and _Sweep(scope, Limits(legal, _is_view, keeps_strides=True), ()).run():
        eliminate_dead_code(scope.graph)


def _is_view(node: Node) -> bool:
    op = _torch.aten_op(node.target)
    return op is not None and op.is_view and not _torch.is_composite(op) and op is not aten.detach.default


def _may_alias(node: Node) -> bool:
    op = _torch.aten_op(node.target)
    if op is None or op.namespace != "aten":
        return True
    return op.is_view or op in strides.VIEWS or _torch.is_composite(op) or traits.has(op, Trait.UNDECLARED_VIEW)


class _Sweep:
    def __init__(self, scope: Scope, limits: Limits, updates: Collection[tuple[Node, Node]]) -> None:
        self.scope, self.limits, self.modified = scope, limits, False
        self.standing: dict[Node, Node] = {}  # For each node that is bypassed, the one that takes its place.
        self.first: dict[Hashable, Node] = {}
        self.layouts: dict[Node, Info] = {}  # Those that have changed.
        self.has_strides: dict[torch.dtype, bool] = {}
        self.pinned = (
            set(scope.position) if limits.keeps_strides else strides.pinned_nodes(scope, self._view_needs_strides)
        )
        self.misshapen = {
            n for n in scope.position if scope.fakes.has_symbols and size_one.deciding_arguments(scope, n)
        }
        closing = scan.write_backs(scope.module)
        self.new_values = {value for _, value in updates}
        self.results = set(scope.graph.output_node().all_input_nodes)
        targets = [*(state for state, _ in updates), *(node.all_input_nodes[0] for node in closing)]
        targets = [each if is_input(each) else each.all_input_nodes[0] for each in targets]
        written = {scope.inputs[each].allocation for each in targets}
        # What shows an input that is overwritten after the last call, and what is still read after that.
        self.stale = {node for node, placement in scope.inputs.items() if placement.allocation in written}
        self.escaping = {scope.graph.output_node(), *closing}
        for node in reversed(scope.graph.nodes) if written or scope.is_subgraph else ():
            if node in self.escaping and (node in closing or _may_alias(node)):
                self.escaping.update(node.all_input_nodes)

    def info(self, node: Node) -> Info:
        return self.layouts.get(node) or self.scope.info(node)

    def layout(self, node: Node) -> Layout:
        return self.info(node)  # type: ignore[return-value]

    def run(self) -> bool:
        only, moved = self.limits.only, self.standing.keys()
        for node in self.scope.position:
            inputs = node.all_input_nodes
            has_other_strides = not self.layouts.keys().isdisjoint(inputs)
            if not moved.isdisjoint(inputs):
                node.args, node.kwargs = _torch.map_nodes((node.args, node.kwargs), lambda n: self.standing.get(n, n))
            if has_other_strides and node.op == "call_function" and leaves(self.info(node), Layout):
                self._refresh(node)
            if node.op in ("call_function", "get_attr") and (only is None or only(node)):
                self._visit(node)
            if self.stale and not self.stale.isdisjoint(node.all_input_nodes) and _may_alias(node):
                self.stale.add(node)
        for node in self.layouts.keys() - moved:
            node.meta["val"] = self.scope.fakes.materialize(self.layouts[node])
            node.meta.pop("tensor_meta", None)
        return self.modified

    def _visit(self, node: Node) -> None:
        op = _torch.aten_op(node.target)
        if op is not None and op in no_ops.OPS and type(self.info(node)) is Layout and node not in self.misshapen:
            if not self._skip_no_op(node, op):
                any(self._join(node, each) for each in no_ops.joined(node, op, self.layout))
            if node in self.standing:
                return
        key = (
            node.target,
            key_of(node.args),
            key_of(node.kwargs) if node.kwargs else (),
            self.scope.mode_at(node).autocast,
        )
        if (earlier := self.first.setdefault(key, node)) is not node and _is_repeatable(node):
            self._bypass(node, earlier)

    def _skip_no_op(self, node: Node, op: OpOverload) -> bool:
        source = no_ops.passed_through(node, op, self.layout)
        return (
            source is not None and (_is_view(node) or not self._must_copy(node, source)) and self._bypass(node, source)
        )

    def _must_copy(self, node: Node, source: Node) -> bool:
        return node in self.escaping and (self.scope.is_subgraph or source in self.stale)

    def _bypass(self, node: Node, other: Node) -> bool:
        """Let another node with the same values stand for this one, if nothing can tell."""
        if node in self.escaping and self.scope.is_subgraph and other not in node.all_input_nodes:
            return False  # Its results may not share memory.
        if node in self.new_values and (other in self.results or is_input(other)):
            return False  # A program knows each new value by a node of its own.
        if node in self.results and other in self.new_values and self.limits.only is None:
            return False  # `.module()` would return the state itself, which the next call overwrites.
        differs = leaves(self.info(other), Layout) != leaves(self.scope.info(node), Layout)
        if node in self.pinned and not self._has_its_strides(other, node):
            return False
        for group in (self.new_values, self.results, self.escaping, self.pinned):
            group.update([other] if node in group else ())
        self.standing[node], self.modified = other, True
        if differs:
            self.layouts[node] = self.info(other)
        return True

    def _has_its_strides(self, other: Node, node: Node) -> bool:
        if traits.has(other, Trait.FAKE_STRIDES_DIFFER) and other.target is not node.target:
            return False
        pairs = zip(leaves(self.info(other), Layout), leaves(self.scope.info(node), Layout))
        return all(a.same_elements(b) for a, b in pairs)

    def _join(self, node: Node, spelling: Spelling) -> bool:
        """Make the node this call, or bypass it if the two views undo each other."""
        if node.all_input_nodes[0] in self.misshapen or self._must_copy(node, spelling.args[0]):
            return False
        with _respelled(node, spelling):
            if self._skip_no_op(node, spelling.op):
                return True
            result = strides.result_of(self.scope, node, self.info)
            is_legal = self.limits.legal is None or self.limits.legal(node)
        keeps_strides = isinstance(result, Layout) and result.same_elements(self.scope.layout(node))
        if not is_legal or not (keeps_strides or (node not in self.pinned and self._may_restride(node, result))):
            return False
        node.target, node.args, node.kwargs = *spelling, {}
        self.modified = True
        if not keeps_strides or node in self.layouts:
            self._refresh(node)
        return True

    def _may_restride(self, node: Node, result: Info) -> bool:
        return result is not None or not self._view_needs_strides(node)

    def _refresh(self, node: Node) -> None:
        """A view that torch cannot take any more becomes a call that may copy, if the backend has one."""
        result = strides.result_of(self.scope, node, self.info)
        if result is None and node.target in strides.VIEWS and (spelling := self._copying_view(node)):
            node.target, node.args, node.kwargs = *spelling, {}
            result = strides.result_of(self.scope, node, self.info)
        if result is None and node.target in strides.VIEWS:
            result = self.layout(node).contiguous  # As `reshape` would give it.
        if result is None or leaves(result, Layout) == leaves(self.scope.info(node), Layout):
            self.layouts.pop(node, None)
        else:
            self.layouts[node] = result

    def _allows(self, node: Node, spelling: Spelling) -> bool:
        with _respelled(node, spelling):
            return self.limits.legal is not None and self.limits.legal(node)

    def _copying_view(self, node: Node) -> Spelling | None:
        ops = () if node.target is aten.view_as.default else (aten.reshape.default, aten.view_copy.default)
        spellings = (Spelling(op, node.args) for op in ops if len(node.args) == 2)
        return next((each for each in spellings if self._allows(node, each)), None)

    def _view_needs_strides(self, node: Node) -> bool:
        """Whether the backend has `clone`, and no call that takes a shape whatever the strides are."""
        dtype = self.scope.layout(node).dtype
        if dtype not in self.has_strides:
            has_clone = self._allows(node, Spelling(aten.clone.default, node.args[:1]))
            self.has_strides[dtype] = self.limits.legal is None or (has_clone and self._copying_view(node) is None)
        return self.has_strides[dtype]


def _is_repeatable(node: Node) -> bool:
    """Whether the same call is sure to give the same. A custom op may be random without saying so."""
    if node.op == "get_attr":
        return not effects.is_subgraph(node)
    op = _torch.aten_op(node.target)
    is_known = op.namespace == "aten" if op else node.target is operator.getitem or record.computes_size(node)
    return is_known and not must_stay(node) and "unbacked_bindings" not in node.meta


@contextlib.contextmanager
def _respelled(node: Node, spelling: Spelling) -> Iterator[None]:
    """A selection judges nodes, so the node is the other call for a moment."""
    saved = node.target, node.args, node.kwargs
    node.target, node.args, node.kwargs = *spelling, {}
    try:
        yield
    finally:
        node.target, node.args, node.kwargs = saved
