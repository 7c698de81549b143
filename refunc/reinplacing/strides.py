"""What follows from a result taking the strides and offset of the tensor that it is written to."""

from __future__ import annotations

import heapq
from collections.abc import Mapping

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing.graph import AliasGraph
from refunc.aliasing.links import Slot, picked
from refunc.aliasing.stride_readers import packet_of, tolerates
from refunc.aliasing.views import View
from refunc.errors import FakeRunError
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves
from refunc.ir.overlap import may_overlap_itself
from refunc.ops import subgraphs, traits, view_rules
from refunc.ops.step_search import follow
from refunc.ops.steps import Anywhere
from refunc.ops.traits import Trait
from refunc.reinplacing import wrappers
from refunc.reinplacing.updates import JOINS, SCATTERED_VIEWS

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


def _stays_row_major(change: tuple[Layout, Layout]) -> bool:
    return all(each.dense.is_contiguous for each in change)


class Relayout:
    """The new layouts of moved results and of all that follows theirs, built up one move at a time."""

    def __init__(self, aliases: AliasGraph) -> None:
        self.aliases, self.scope = aliases, aliases.scope
        self.infos: dict[Node, Info] = {}
        self.promised: list[Node] = []  # Wrappers that could tell the move last asked about, unless they go too.
        self._moved: Mapping[Node, Layout] = {}
        self._pending: dict[Node, Info] = {}

    def objector(self, moved: Mapping[Node, Layout], *, shifted: bool, returned: bool) -> Node | None:
        """The first node that could tell the move.

        `shifted` says that the real offset may change in any case, and `returned` that the caller may see the results.
        """
        self._moved, self._pending, self.promised = moved, dict(moved), []
        queue: list[tuple[int, Node]] = []
        changed: dict[Node, dict[Node, Info]] = {}

        def tell_users(node: Node) -> None:
            for user in node.users:
                if user not in changed:
                    heapq.heappush(queue, (self.scope.position[user], user))
                changed.setdefault(user, {})[node] = self._pending[node]

        for node in moved:
            tell_users(node)
        while queue:
            node = heapq.heappop(queue)[1]
            unseen = node.op == "output" and not returned and not any(map(self._is_copy, changed[node]))
            if not unseen and not self._adapts(node, changed[node], shifted):
                return node
            if node in self._pending:
                tell_users(node)
        return None

    def accept(self) -> dict[Node, Info]:
        """Adopt the move that was last asked about, and return what it changes."""
        self.infos |= self._pending
        return self._pending

    def _is_copy(self, node: Node) -> bool:
        """Whether it lies in a scatter that took its layout from the moved results."""
        root = self.aliases.locate(node).root
        return root not in self._moved

    def _info(self, node: Node) -> Info:
        return self._pending.get(node) or self.infos.get(node) or self.scope.info(node)

    def _adapts(self, node: Node, changed: Mapping[Node, Info], shifted: bool) -> bool:
        if pick := picked(self.scope, node):
            results = self._info(pick[0])
            assert isinstance(results, list | tuple)
            self._pending[node] = results[pick[1]]
            return True
        pairs = list(zip(leaves(list(map(self.scope.info, changed)), Layout), leaves(list(changed.values()), Layout)))
        restrided = not all(old.same_strides(new) for old, new in pairs)
        displaced = restrided or not all(old.same_elements(new) for old, new in pairs)
        if node.op == "output":
            return not displaced
        if displaced or shifted:
            if wrappers.counts_from_storage(node):
                self.promised.append(node)
            elif self._finds_by_storage(node, changed, restrided):
                return False
        if _torch.aten_op(node.target) in _LAYOUT_KEEPERS:
            if (base := node.all_input_nodes[0]) in changed and (displaced or shifted):
                self._pending[node] = changed[base]
            return True
        return self._takes(node, pairs, restrided=restrided, moved=displaced or shifted)

    def _takes(self, node: Node, pairs: list[tuple[Layout, Layout]], *, restrided: bool, moved: bool) -> bool:
        """Whether the call gives the same values from the new layouts."""
        op = _torch.aten_op(node.target)
        # A join is contiguous unless all its pieces are channels-last. Asking it again would cost its width.
        if op in JOINS and (self.scope.layout(node).rank not in (4, 5) or all(map(_stays_row_major, pairs))):
            return True
        if traits.has(node, Trait.SAMPLES_IN_MEMORY_ORDER):
            return not restrided or all(samples_alike(node, *pair) for pair in pairs)
        views = {slot: link for slot, link in self.aliases.links(node).items() if isinstance(link, View)}
        if restrided and op not in view_rules.RULES and not self._tolerates(node, bool(views)):
            return False
        if wrappers.is_wrapper(node) and moved:
            return self._follow_wrapper(node)
        return not views or self._follow_views(node, views)

    def _finds_by_storage(self, node: Node, changed: Mapping[Node, Info], restrided: bool) -> bool:
        if traits.has(node, Trait.READS_STORAGE):
            link = self.aliases.link(node, None)
            relative = isinstance(link, View) and all(s.relative for s in link.steps if isinstance(s, Anywhere))
            return node.all_input_nodes[0] in changed and (restrided or not relative)
        bodies = map(subgraphs.body_of, subgraphs.flow_of(node).bodies) if subgraphs.name_of(node) else ()
        inner = (each for body in bodies for module in subgraphs.all_modules(body) for each in module.graph.nodes)
        return any(traits.has(n, Trait.READS_STORAGE) or wrappers.counts_from_storage(n) for n in (node, *inner))

    def _tolerates(self, node: Node, is_view: bool) -> bool:
        now = {each: self._info(each) for each in node.all_input_nodes}
        op = _torch.aten_op(node.target)
        if op is None or not is_view or packet_of(node) is None:
            return tolerates(self.scope, node, {each: info for each, info in now.items() if isinstance(info, Layout)})
        try:  # A composite view, such as `reshape`, must not turn into a copy.
            inferred = self.scope.fakes.infer(op, *_torch.map_nodes((node.args, node.kwargs), now.__getitem__))
        except FakeRunError:
            return False
        return inferred.shares is not None or not isinstance(inferred.result, Layout)

    def _follow_views(self, node: Node, views: Mapping[Slot, View]) -> bool:
        parts = list(self.scope.parts(node))
        for slot, link in views.items():
            source = self._info(link.source)
            if link.source in self._pending and isinstance(source, Layout):
                parts[slot or 0] = follow(self.scope, source, link.steps)
                if parts[slot or 0] is None:
                    return False
        self._pending[node] = parts if isinstance(self.scope.info(node), list | tuple) else parts[0]
        return True

    def _follow_wrapper(self, node: Node) -> bool:
        update = wrappers.unwrapped(self.scope, node)
        if update is not None:
            parts = list(self.scope.parts(node))
            for slot, target in update.targets.items():
                parts[slot or 0] = self._info(target.source)
            self._pending[node] = parts
        return update is not None
