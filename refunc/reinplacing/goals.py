"""Which updates are worth doing in place: those of state that is written back, and scatters.

Any other call stays functional, and its memory is the runtime's to plan.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing.graph import AliasGraph
from refunc.aliasing.links import picked
from refunc.aliasing.liveness import Liveness, Place
from refunc.reinplacing import wrappers
from refunc.reinplacing.updates import JOINS, Update, update_of

aten = torch.ops.aten


class WriteBack(NamedTuple):
    state: Node  # An input.
    source: Node  # Its new value.
    node: Node  # The `copy_`, or the output node if a signature declares the write-back,
    slot: int | None = None  # and then its position among the outputs.


@dataclass
class Goals:
    """Each update that is worth trying, with the write-back that it leads to, if any."""

    updates: dict[Node, WriteBack | None] = field(default_factory=dict)
    unreached: list[WriteBack] = field(default_factory=list)  # Their new value is no update of the old one.


def copies_back(aliases: AliasGraph) -> list[WriteBack]:
    """The first copy over the whole of each input."""
    scope = aliases.scope
    found: dict[Node, WriteBack] = {}
    copies = scope.graph.find_nodes(op="call_function", target=aten.copy_.default)
    for node in sorted(copies, key=scope.position.__getitem__):
        target, source = (*node.args, None, None)[:2]
        if isinstance(target, Node) and isinstance(source, Node):
            location = aliases.locate(target)
            if location.root in scope.inputs and scope.layout(location.root).same_elements(scope.layout(target)):
                found.setdefault(location.root, WriteBack(location.root, source, node))
    return list(found.values())


def find_update(liveness: Liveness, node: Node) -> Update | None:
    if node.meta.get("unbacked_bindings") or liveness.scope.mode_at(node).transforms:
        return None
    update = wrappers.unwrapped(liveness.scope, node) if wrappers.is_wrapper(node) else update_of(liveness, node)
    return update if update and liveness.pickers(node) is not None else None


def find_goals(aliases: AliasGraph, write_backs: Sequence[WriteBack]) -> Goals:
    """Suppose that every update were done in place, and see which would bring a value to where it is needed."""
    ideal = _Ideal(Liveness(aliases))
    goals = Goals()
    for write_back in write_backs:
        is_tensor = ideal.liveness.is_tensor(write_back.source)
        if not is_tensor or not ideal.place_of(write_back.source).is_same(ideal.place_of(write_back.state)):
            goals.unreached.append(write_back)
            continue
        pending = [ideal.maker(write_back.source)]
        for node in pending:
            if node in ideal.updates and node not in goals.updates:
                goals.updates[node] = write_back
                pending += ideal.predecessors(node, ideal.place_of(write_back.state).top)
    followed: set[Node] = set()
    for node, update in reversed(ideal.updates.items()):
        if update.is_scatter:
            goals.updates.setdefault(node, None)
            for each in ideal.feeders(update, followed):
                goals.updates.setdefault(each, None)
        elif ideal.restores_strides(node):
            goals.updates.setdefault(ideal.maker(node.all_input_nodes[0]), None)
    return goals


class _Ideal:
    def __init__(self, liveness: Liveness) -> None:
        self.liveness, self.scope, self.place_of = liveness, liveness.scope, liveness.place_of
        self.updates: dict[Node, Update] = {}
        for node in self.scope.position:
            if node.op == "call_function" and node.users and (update := find_update(liveness, node)):
                self.updates[node] = update
                pickers = liveness.pickers(node) or {}
                for slot, target in update.targets.items():
                    for result in pickers.get(slot, ()):
                        liveness.move(result, self.place_of(target.base, target.steps))

    def maker(self, tensor: Node) -> Node:
        root = self.liveness.aliases.locate(tensor).root
        return (picked(self.scope, root) or [root])[0]

    def restores_strides(self, node: Node) -> bool:
        """Whether a clone gives the result of an update the strides that, in place, it would have had."""
        if node.target is not aten.clone.default or self.maker(source := node.all_input_nodes[0]) not in self.updates:
            return False
        wanted, found = self.scope.layout(node), self.place_of(source).layout
        return found is not None and found.same_strides(wanted) and not self.scope.layout(source).same_strides(wanted)

    def predecessors(self, node: Node, top: Place) -> list[Node]:
        """The calls whose results the update leaves where they are, in this allocation."""
        update = self.updates[node]
        is_join = _torch.aten_op(node.target) in JOINS
        bases = [] if is_join else [target.base for target in update.targets.values()]
        return [self.maker(each) for each in (*bases, *self._placed(update)) if self.place_of(each).top is top]

    def feeders(self, scatter: Update, followed: set[Node]) -> Iterator[Node]:
        """The updates that compute a piece of the scatter from the very elements that it replaces."""
        target = next(iter(scatter.targets.values()))
        whole, born = self.place_of(target.base, target.steps), self.scope.position[self.maker(target.base)]
        through_view = len(scatter.pieces) == 1
        pending = list(map(self.maker, self._placed(scatter)))
        for node in pending:
            if node in self.updates and node not in followed:
                places = (self.place_of(each.base, each.steps) for each in self.updates[node].targets.values())
                if (through_view and self.scope.position[node] > born) or not any(map(whole.is_within, places)):
                    followed.add(node)
                    pending += self.predecessors(node, whole.top)
                    yield node

    def _placed(self, update: Update) -> list[Node]:
        place_of = self.place_of
        return [source for part, source in update.pieces if place_of(source).is_same(place_of(part.base, part.steps))]
