"""Which strides matter once a graph is meant for a runtime.

A backend without `clone` has no strides, and its `view` only gives the same elements a new shape. In torch, such a
`view` may fail.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.aliasing import strides
from refunc.aliasing.links import picked
from refunc.ir import emit
from refunc.ir.layout import Info, Layout, key_of
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ir.sizes import same, same_shape
from refunc.ops import subgraphs, traits
from refunc.ops.traits import Trait

aten = torch.ops.aten
VIEWS = (aten.view.default, aten._unsafe_view.default, aten.view_as.default)


class Respread(strides.Relayout):
    """The layouts that follow once copies are gone. A result may take other strides, if every later call can."""

    def __init__(self, scope: Scope, view_needs_strides: Callable[[Node], bool]) -> None:
        super().__init__(scope)
        self._view_needs_strides = view_needs_strides
        self.unsure: set[Node] = set()  # Those whose real strides may differ from their layout.
        self._doubts: set[Node] = set()  # The same, for the move at hand.
        self._trail: dict[Node, Hashable] = {}  # Each change that it makes.
        self._refused: set[Hashable] = set()  # Changes that have led to an objector, so that each is walked once.

    def move(self, node: Node, info: Info, *, unsure: bool = False) -> bool:
        """Give the node this layout, unless a later call could tell."""
        self._doubts = {node} if unsure else set()
        if not unsure and leaves(info, Layout) == leaves(self.info(node), Layout):
            return True
        self._trail = {node: (node, key_of(info), unsure)}
        if (objector := self.objector({node: info})) is None:
            self.accept()
            self.unsure |= self._doubts
            return True
        while objector is not node:
            objector = self.changed[objector][0]
            self._refused.update([self._trail[objector]] if objector in self._trail else ())
        return False

    def adapts(self, node: Node, changed: list[Node]) -> bool:
        if node.op == "output" or _torch.is_tracepoint(node):
            return not (self.scope.is_subgraph or node.users)  # Branches and iterations have to agree.
        unsure = any(map(self._is_unsure, node.all_input_nodes if self.unsure else changed))
        if _minds_strides(node, unsure):
            pairs = (leaves(list(map(info, changed)), Layout) for info in (self.scope.info, self.info))
            return not unsure and all(map(Layout.same_elements, *pairs))
        if not leaves(self.scope.info(node), Layout) or (not unsure and self.is_unmoved_join(node, changed)):
            return True
        result = self._result(node, unsure)
        return result is not None and self._follow(
            node, result, unsure or strides.has_doubtful_strides(node, self.info)
        )

    def _follow(self, node: Node, result: Info, unsure: bool) -> bool:
        """Note the node's new layout. False if that has led to an objector before."""
        if unsure and not _sets_strides(node, result):
            self._doubts.update({node} - self.unsure)
        if node in self._doubts or leaves(result, Layout) != leaves(self.info(node), Layout):
            self.pending[node], self._trail[node] = result, (node, key_of(result), node in self._doubts)
        return self._trail.get(node) not in self._refused

    def _is_unsure(self, node: Node) -> bool:
        source = node.all_input_nodes[0] if picked(self.scope, node) else node
        return any(node in group or source in group for group in (self._doubts, self.unsure))

    def _result(self, node: Node, unsure: bool) -> Info:
        result = result_of(self.scope, node, self.info)
        if _torch.aten_op(node.target) not in VIEWS:
            return result
        if not self._view_needs_strides(node):
            return result or self.scope.layout(node).contiguous  # As `reshape` would give it.
        parent, view = self.scope.layout(node.all_input_nodes[0]), self.scope.layout(node)
        merges = not same_shape(*([n for n in layout.size if not same(n, 1)] for layout in (parent, view)))
        return None if unsure and merges else result

    def store(self) -> None:
        for node, info in self.infos.items():
            if leaves(info, Layout) != leaves(self.scope.info(node), Layout):
                node.meta["val"] = self.scope.fakes.materialize(info)
                node.meta.pop("tensor_meta", None)


def _minds_strides(node: Node, unsure: bool) -> bool:
    """Lowering a composite op picks its views by the fake strides, so those have to be sure."""
    op = _torch.aten_op(node.target)
    if op is None or "unbacked_bindings" in node.meta:
        return True
    return not strides.takes_any_strides(node) or (unsure and _torch.is_composite(op))


def _sets_strides(node: Node, result: Info) -> bool:
    formats = set(leaves((node.args, node.kwargs), torch.memory_format)) - {torch.preserve_format}
    is_flat = all(len(layout.long_dims) < 2 for layout in leaves(result, Layout))
    is_view = getattr(_torch.aten_op(node.target), "is_view", True)
    return traits.has(node, Trait.FIXED_STRIDES) or bool(formats) or (is_flat and not is_view)


def result_of(scope: Scope, node: Node, info: Callable[[Node], Info]) -> Info:
    """What the call gives for operands of these layouts. None if torch rejects them."""
    parent, own = info(node.all_input_nodes[0]), scope.info(node)
    if _torch.aten_op(node.target) in VIEWS and isinstance(parent, Layout) and isinstance(own, Layout):
        return emit.reshaped(scope, parent, own.size)
    inferred = strides.result_on(scope, node, info)
    return inferred and inferred.result


def impossible_views(module: GraphModule) -> list[Node]:
    """The views that only a backend without strides can take."""
    found: list[Node] = []
    for body in subgraphs.all_modules(module):
        scope = Scope(body)
        views = (node for op in VIEWS for node in body.graph.find_nodes(op="call_function", target=op))
        found += (node for node in views if "val" in node.meta and result_of(scope, node, scope.info) is None)
    return found
