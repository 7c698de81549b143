"""What follows from a result taking the strides and offset of the tensor that it is written to."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing import strides
from refunc.aliasing.graph import AliasGraph
from refunc.aliasing.links import Slot
from refunc.aliasing.views import View
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves
from refunc.ir.overlap import may_overlap_itself
from refunc.ops import subgraphs, traits, view_rules
from refunc.ops.step_search import follow
from refunc.ops.steps import Anywhere
from refunc.ops.traits import Trait
from refunc.reinplacing import wrappers
from refunc.reinplacing.updates import SCATTERED_VIEWS

aten = torch.ops.aten
# Their result has the strides and the offset of their first argument, in a copy of its whole storage.
_LAYOUT_KEEPERS = {*SCATTERED_VIEWS, aten.copy.default}


def keeps_layout(node: Node) -> bool:
    return _torch.aten_op(node.target) in _LAYOUT_KEEPERS or wrappers.is_wrapper(node)


def samples_alike(node: Node, a: Layout, b: Layout) -> bool:
    """Whether a random op fills these two layouts with the same numbers."""
    if traits.has(node, Trait.SAMPLES_IN_MEMORY_ORDER):
        return a.dense.same_strides(b.dense) and not may_overlap_itself(a) and not may_overlap_itself(b)
    return a.is_dense and a.same_strides(b)


class InPlaceLayouts(strides.Relayout):
    """Only views follow a result that moves. Any other call has to give what it gave."""

    def __init__(self, aliases: AliasGraph) -> None:
        super().__init__(aliases.scope)
        self.aliases = aliases
        self.promised: list[Node] = []  # Wrappers that could tell the move last asked about, unless they go too.
        self._moved: Mapping[Node, Info] = {}
        self._shifted = self._returned = False

    def objector(self, moved: Mapping[Node, Info], *, shifted: bool = False, returned: bool = True) -> Node | None:
        """`shifted` says that the real offset may change in any case, and `returned` that the caller may see them."""
        self._moved, self._shifted, self._returned, self.promised = moved, shifted, returned, []
        return super().objector(moved)

    def _is_copy(self, node: Node) -> bool:
        """Whether it lies in a scatter that took its layout from the moved results."""
        return self.aliases.locate(node).root not in self._moved

    def adapts(self, node: Node, changed: list[Node]) -> bool:
        pairs = list(zip(*(leaves(list(map(info, changed)), Layout) for info in (self.scope.info, self.info))))
        restrided = not all(itertools.starmap(Layout.same_strides, pairs))
        displaced = not all(itertools.starmap(Layout.same_elements, pairs))
        if node.op == "output":
            return not (displaced and (self._returned or any(map(self._is_copy, changed))))
        moved = displaced or self._shifted
        if moved and wrappers.counts_from_storage(node):
            self.promised.append(node)
        elif moved and self._finds_by_storage(node, changed, restrided):
            return False
        if _torch.aten_op(node.target) in _LAYOUT_KEEPERS:
            if (base := node.all_input_nodes[0]) in changed and moved:
                self.pending[node] = self.info(base)
            return True
        return self.is_unmoved_join(node, changed) or self._takes(node, pairs, restrided=restrided, moved=moved)

    def _takes(self, node: Node, pairs: list[tuple[Layout, Layout]], *, restrided: bool, moved: bool) -> bool:
        """Whether the call gives the same values from the new layouts."""
        op = _torch.aten_op(node.target)
        if traits.has(node, Trait.SAMPLES_IN_MEMORY_ORDER):
            return not restrided or all(samples_alike(node, *pair) for pair in pairs)
        views = {slot: link for slot, link in self.aliases.links(node).items() if isinstance(link, View)}
        if restrided and op not in view_rules.RULES and not self._tolerates(node, bool(views)):
            return False
        if wrappers.is_wrapper(node) and moved:
            return self._follow_wrapper(node)
        return not views or self._follow_views(node, views)

    def _finds_by_storage(self, node: Node, changed: list[Node], restrided: bool) -> bool:
        if traits.has(node, Trait.READS_STORAGE):
            link = self.aliases.link(node, None)
            relative = isinstance(link, View) and all(s.relative for s in link.steps if isinstance(s, Anywhere))
            return node.all_input_nodes[0] in changed and (restrided or not relative)
        bodies = map(subgraphs.body_of, subgraphs.flow_of(node).bodies) if subgraphs.name_of(node) else ()
        inner = (call for body in bodies for module in subgraphs.all_modules(body) for call in module.graph.nodes)
        return any(traits.has(n, Trait.READS_STORAGE) or wrappers.counts_from_storage(n) for n in (node, *inner))

    def _tolerates(self, node: Node, is_view: bool) -> bool:
        if not (is_view and strides.takes_any_strides(node)):
            now = {operand: self.info(operand) for operand in node.all_input_nodes}
            return strides.tolerates(self.scope, node, {n: info for n, info in now.items() if isinstance(info, Layout)})
        inferred = strides.result_on(self.scope, node, self.info)  # `reshape` must not turn into a copy.
        return inferred is not None and (inferred.shares is not None or not isinstance(inferred.result, Layout))

    def _follow_views(self, node: Node, views: Mapping[Slot, View]) -> bool:
        parts = list(self.scope.parts(node))
        for slot, link in views.items():
            source = self.info(link.source)
            if link.source in self.pending and isinstance(source, Layout):
                parts[slot or 0] = follow(self.scope, source, link.steps)
                if parts[slot or 0] is None:
                    return False
        self.pending[node] = parts if isinstance(self.scope.info(node), list | tuple) else parts[0]
        return True

    def _follow_wrapper(self, node: Node) -> bool:
        update = wrappers.unwrapped(self.scope, node)
        if update is not None:
            parts = list(self.scope.parts(node))
            for slot, target in update.targets.items():
                parts[slot or 0] = self.info(target.source)
            self.pending[node] = parts
        return update is not None
