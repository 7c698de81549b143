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
from refunc.aliasing import scan, size_one, strides
from refunc.aliasing.regions import inner_scopes
from refunc.ir import emit
from refunc.ir.commit import REASON
from refunc.ir.layout import Info, Layout, key_of
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope, is_input
from refunc.ops import effects, record, traits
from refunc.ops.dead_code import eliminate_dead_code, must_stay
from refunc.ops.selection import Selector
from refunc.ops.traits import Trait
from refunc.simplify import no_ops, views
from refunc.simplify.no_ops import Spelling

aten = torch.ops.aten


@dataclass(frozen=True)
class Limits:
    legal: Selector | None = None  # What may be emitted. None stands for a backend with Core ATen's views and `clone`.
    only: Selector | None = None  # The nodes to look at, if not all.
    keeps_strides: bool = False


def simplify(scope: Scope, limits: Limits, state: Collection[Node] = (), named: Collection[Node] = ()) -> bool:
    """Leaves what it bypasses as dead code.

    `state` holds the inputs that a program writes after the call, and `named` the results that it knows by name.
    """
    inside = [simplify(inner, limits) for inner in inner_scopes(scope)]
    return _Sweep(scope, limits, state, named).run() or any(inside)


def join_views(scope: Scope, legal: Selector) -> None:
    """The part that nothing can observe, even in eager. Nested decompositions leave chains of views."""
    chosen = {node for node in scope.position if _is_view(node) and node.target is not aten.detach.default}
    if len(chosen) > 1 and _Sweep(scope, Limits(legal, chosen.__contains__, keeps_strides=True), (), ()).run():
        eliminate_dead_code(scope.graph)


def _is_view(node: Node) -> bool:
    op = _torch.aten_op(node.target)
    return op is not None and op.is_view and not _torch.is_composite(op)


def _may_alias(node: Node) -> bool:
    op = _torch.aten_op(node.target)
    if op is None or op.namespace != "aten":
        return True
    return op.is_view or op in views.VIEWS or _torch.is_composite(op) or traits.has(op, Trait.UNDECLARED_VIEW)


class _Sweep:
    def __init__(self, scope: Scope, limits: Limits, state: Collection[Node], named: Collection[Node]) -> None:
        self.scope, self.limits, self.modified = scope, limits, False
        self.standing: dict[Node, Node] = {}  # For each node that is bypassed, the one that takes its place.
        self.first: dict[Hashable, Node] = {}
        self.has_strides: dict[torch.dtype, bool] = {}
        self.layouts = views.Respread(scope, self._view_needs_strides)
        nodes = scope.position if scope.fakes.has_symbols else ()
        self.misshapen = {node for node in nodes if size_one.deciding_arguments(scope, node)}
        closing = scan.write_backs(scope.module)
        self.named, self.results = set(named), set(scope.graph.output_node().all_input_nodes)
        targets = [*state, *(node.all_input_nodes[0] for node in closing)]
        written = {scope.inputs[node if is_input(node) else node.all_input_nodes[0]].allocation for node in targets}
        # What shows an input that is overwritten after the last call, and what is still read after that.
        self.stale = {node for node, placement in scope.inputs.items() if placement.allocation in written}
        self.escaping = {scope.graph.output_node(), *closing}
        for node in reversed(scope.graph.nodes) if written or scope.is_subgraph else ():
            if node in self.escaping and (node in closing or _may_alias(node)):
                self.escaping.update(node.all_input_nodes)

    def layout(self, node: Node) -> Layout:
        return self.layouts.info(node)  # type: ignore[return-value]

    def run(self) -> bool:
        only, moved = self.limits.only, self.standing.keys()
        for node in self.scope.position:
            has_other_strides = not self.layouts.infos.keys().isdisjoint(node.all_input_nodes)
            if not moved.isdisjoint(node.all_input_nodes):
                node.args, node.kwargs = _torch.map_nodes((node.args, node.kwargs), lambda n: self.standing.get(n, n))
            if has_other_strides and node.target in views.VIEWS:
                self._copy_if_no_view(node)
            if node.op in ("call_function", "get_attr") and (only is None or only(node)):
                self._visit(node)
            if self.stale and not self.stale.isdisjoint(node.all_input_nodes) and _may_alias(node):
                self.stale.add(node)
        self.layouts.store()
        return self.modified

    def _visit(self, node: Node) -> None:
        op = _torch.aten_op(node.target)
        has_its_shape = node not in self.misshapen or op in (aten.detach.default, aten.alias.default)
        may_be_idle = op in no_ops.OPS or traits.has(op, Trait.MARKS_GRADIENT)
        if op is not None and may_be_idle and type(self.scope.info(node)) is Layout and has_its_shape:
            if not self._skip_no_op(node, op):
                any(self._join(node, spelling) for spelling in no_ops.joined(node, op, self.layout))
            if node in self.standing:
                return
        key = node.target, key_of((node.args, node.kwargs or ())), self.scope.mode_at(node).autocast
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
        if self._merges_results(node, other):
            return False
        if not self._move(node, self.layouts.info(other), unsure=self._is_unsure(other, node)):
            return False
        for group in (self.named, self.results, self.escaping):
            group.update([other] if node in group else ())
        self.standing[node], self.modified = other, True
        return True

    def _merges_results(self, node: Node, other: Node) -> bool:
        """A signature has one use for a name. And `.module()` would return the state, which the next call changes."""
        if node in self.named or node not in self.results:
            return node in self.named and other in self.results
        return other in self.named and (self.limits.only is None or self.limits.legal is None)

    def _is_unsure(self, source: Node, copy: Node) -> bool:
        if source.target is copy.target and source not in copy.all_input_nodes:
            return False  # It is the same call.
        # A copy that seems to change nothing is there because the real strides may differ from the fake ones.
        is_idle = copy.meta.get(REASON) in (emit.STRIDES, emit.RESTORES)
        is_idle = is_idle and self.layout(source).same_strides(self.layout(copy))
        return is_idle or source in self.layouts.unsure or strides.has_doubtful_strides(source, self.layouts.info)

    def _move(self, node: Node, info: Info, *, unsure: bool = False) -> bool:
        if self.limits.keeps_strides:
            return all(map(Layout.same_elements, leaves(info, Layout), leaves(self.scope.info(node), Layout)))
        return self.layouts.move(node, info, unsure=unsure)

    def _join(self, node: Node, spelling: Spelling) -> bool:
        """Make the node this call, or bypass it if the two views undo each other."""
        if node.all_input_nodes[0] in self.misshapen or self._must_copy(node, spelling.args[0]):
            return False
        with _called_as(node, spelling):
            if self._skip_no_op(node, spelling.op):
                return True
            result = views.result_of(self.scope, node, self.layouts.info)
            is_legal = self.limits.legal is None or self.limits.legal(node)
        is_impossible = result is None and (self.limits.keeps_strides or self._view_needs_strides(node))
        if not is_legal or is_impossible or not self._move(node, result or self.layout(node).contiguous):
            return False
        node.target, node.args, node.kwargs = *spelling, {}
        self.modified = True
        if result is None:
            self._copy_if_no_view(node)
        return True

    def _copy_if_no_view(self, node: Node) -> None:
        """A view that torch cannot take any more becomes a call that may copy, if the backend has one."""
        doubted = node.all_input_nodes[0] in self.layouts.unsure
        if (doubted or views.result_of(self.scope, node, self.layouts.info) is None) and (
            spelling := self._copying_view(node)
        ):
            node.target, node.args, node.kwargs = *spelling, {}

    def _allows(self, node: Node, spelling: Spelling) -> bool:
        with _called_as(node, spelling):
            return self.limits.legal is not None and self.limits.legal(node)

    def _copying_view(self, node: Node) -> Spelling | None:
        ops = () if node.target is aten.view_as.default else (aten.reshape.default, aten.view_copy.default)
        spellings = (Spelling(op, node.args) for op in ops if len(node.args) == 2)
        return next((spelling for spelling in spellings if self._allows(node, spelling)), None)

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
def _called_as(node: Node, spelling: Spelling) -> Iterator[None]:
    """A selection judges nodes, so the node is the other call for a moment."""
    saved = node.target, node.args, node.kwargs
    node.target, node.args, node.kwargs = *spelling, {}
    try:
        yield
    finally:
        node.target, node.args, node.kwargs = saved
