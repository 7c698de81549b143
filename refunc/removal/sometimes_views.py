"""Copies that eager does not make at every size, as `x.t().contiguous()` does not for a single row.

The two tensors stay apart in the graph. After a write to either, the other takes its contents at those sizes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing import view_or_copy
from refunc.aliasing.regions import aliases_of
from refunc.aliasing.view_or_copy import Obstacle
from refunc.ir import emit, overlap
from refunc.ir.draft import Draft
from refunc.ir.lattice import Answer
from refunc.ir.layout import Layout
from refunc.ir.scope import Scope
from refunc.ir.value import Value
from refunc.ops import effects
from refunc.removal import checks

aten = torch.ops.aten


@dataclass(eq=False)
class _Component:
    last_read: float
    copies: list[Node]  # The calls that may copy into it, or out of it.
    fixed: bool  # No tensor in it changes its shape, and it may be written.


class Followers:
    """Drafts the writes that keep the two tensors equal. `settled` are the copies that need no check afterwards."""

    def __init__(self, scope: Scope, writes: Sequence[Node], *, guarded: bool) -> None:
        self._guarded = guarded  # The host traces size 1 apart, so only the data can bring a surprise.
        self._scope, self._aliases, self.draft = scope, aliases_of(scope), Draft(scope)
        self.draft.values_change = True
        self._components: dict[Node, _Component] = {}
        self._unsettled: set[Node] = set()
        self._followed: set[Node] = set()
        for write in sorted(writes, key=scope.position.__getitem__):
            self.draft.at(write.next)
            self.draft.origin = write
            for copy, source, target in list(self._spread(self._component(write), None, scope.position[write])):
                self._follow(copy, self.draft.existing(source), self.draft.existing(target))
        self.settled = self._followed - self._unsettled

    def _obstacles(self, copy: Node) -> Sequence[Obstacle] | None:
        source = self._scope.info(copy.all_input_nodes[0])
        if self._guarded and not (isinstance(source, Layout) and source.depends_on_data):
            return None
        return view_or_copy.obstacles_to_a_view(self._scope, copy)

    def _component(self, node: Node) -> _Component:
        if node not in self._components:
            nodes = self._aliases.component(node)
            near = dict.fromkeys(neighbor for member in nodes for neighbor in (member, *member.users))
            copies = [
                neighbor for neighbor in near if view_or_copy.chooses(neighbor) and not self._aliases.sources(neighbor)
            ]
            ops = filter(None, (_torch.aten_op(member.target) for member in nodes))
            read_only = self._scope.inputs if self._scope.is_subgraph else self._scope.grad_inputs
            fixed = not any(effects.signature(op).metadata for op in ops) and nodes.isdisjoint(read_only)
            copies.sort(key=self._scope.position.__getitem__)
            found = _Component(view_or_copy.last_read(self._scope, nodes), copies, fixed)
            self._components.update(dict.fromkeys(nodes, found))
        return self._components[node]

    def _spread(self, written: _Component, through: Node | None, now: int) -> Iterator[tuple[Node, Node, Node]]:
        """(copy, source, target) for each copy that a write must cross, since something reads the other side later."""
        for copy in written.copies:
            if copy is through or self._scope.position[copy] > now or self._obstacles(copy) is None:
                continue
            argument = copy.all_input_nodes[0]
            source, target = (copy, argument) if self._component(copy) is written else (argument, copy)
            beyond = self._component(target)
            if beyond is written:  # One call writes to both.
                self._unsettled.add(copy)
                continue
            further = list(self._spread(beyond, copy, now))
            if not further and beyond.last_read <= now:
                continue
            if written.fixed and beyond.fixed and overlap.overlaps_itself(self._scope.layout(target)) is not Answer.YES:
                yield from [(copy, source, target), *further]
            else:
                self._unsettled.add(copy)

    def _follow(self, copy: Node, source: Value, target: Value) -> None:
        draft, like = self.draft, target.layout
        shared = checks.is_view(draft, self._obstacles(copy) or (), like)
        contents = emit.reshape(draft, source, like.size)
        chosen = draft.infer(aten.where.self, shared, contents, target)
        draft.call(aten.copy_.default, (target, chosen), {}, like, target).live = True
        self._followed.add(copy)
