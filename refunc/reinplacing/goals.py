"""Which updates are worth doing in place: those of state that is written back, and scatters.

Any other call stays functional, and its memory is the runtime's to plan.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing.graph import AliasGraph
from refunc.aliasing.links import picked
from refunc.aliasing.liveness import Liveness
from refunc.aliasing.subgraph_links import inner_scope
from refunc.aliasing.views import View
from refunc.ir.scope import Scope, is_input
from refunc.ir.sizes import same_shape
from refunc.ops import subgraphs
from refunc.ops.higher_order.rule import Runs
from refunc.reinplacing import wrappers
from refunc.reinplacing.updates import JOINS, Update, update_of

aten = torch.ops.aten


class WriteBack(NamedTuple):
    state: Node  # An input.
    source: Node  # Its new value.
    node: Node  # The `copy_`, or the output node if a signature declares the write-back.
    slot: int | None = None  # For a declared one, its position among the outputs.


@dataclass
class Goals:
    updates: set[Node] = field(default_factory=set)  # The calls that are worth trying.
    leads: set[tuple[Node, WriteBack]] = field(default_factory=set)  # Such a call, and a write-back that it leads to.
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
    if wrappers.is_wrapper(node):
        update = wrappers.unwrapped(liveness.scope, node)
    else:
        update = _by_region(liveness.aliases, node) if subgraphs.name_of(node) else update_of(liveness, node)
    return update if update and liveness.pickers(node) is not None else None


def region_of(aliases: AliasGraph, node: Node) -> tuple[AliasGraph, list[WriteBack]] | None:
    """For a no_grad or autocast region: its subgraph, and the results that are updates of its inputs.

    torch lets no other subgraph write to its operands and return them.
    """
    if (region_of, aliases, node) not in aliases.scope.cache:
        flow, found = subgraphs.flow_of(node), None
        rule = subgraphs.rule_of(node)
        sets_mode = flow.runs is Runs.ONCE and (rule.grad is not None or rule.autocast)
        if sets_mode and len(flow.bodies[0].users) == 1 and isinstance(node.meta.get("val"), list | tuple):
            body = subgraphs.body_of(flow.bodies[0])
            inner = AliasGraph(inner_scope(aliases, node, body), aliases.describe)
            found = inner, _Ideal(Liveness(inner)).updated_inputs()
        aliases.scope.cache[region_of, aliases, node] = found
    return aliases.scope.cache[region_of, aliases, node]


def _by_region(aliases: AliasGraph, node: Node) -> Update | None:
    inner, updated = region_of(aliases, node) or (aliases, [])
    operands = dict(zip(inner.scope.graph.find_nodes(op="placeholder"), subgraphs.flow_of(node).operands))
    targets = {
        write_back.slot: View(operand)
        for write_back in updated
        if isinstance(operand := operands[write_back.state], Node)
    }
    return Update(node, targets, is_region=True) if targets else None


def find_goals(aliases: AliasGraph, write_backs: Sequence[WriteBack]) -> Goals:
    """Suppose that every update were done in place, and see which would bring a value to where it is needed."""
    ideal, goals = _Ideal(Liveness(aliases)), Goals()
    followed: set[Node] = set()
    for write_back in write_backs:
        if ideal.lies_at(write_back.source, write_back.state):
            goals.leads.update(
                (_maker(ideal.scope, result), write_back) for result in ideal.chain(write_back.source, followed)
            )
        else:
            goals.unreached.append(write_back)
    goals.updates.update(node for node, _ in goals.leads)
    for node in list(goals.updates):
        goals.updates.update(ideal.temporaries(ideal.updates[node]))
    for node, update in reversed(ideal.updates.items()):
        if update.is_scatter:
            goals.updates.update([node], (_maker(ideal.scope, result) for result in ideal.feeders(update, followed)))
        elif ideal.restores_strides(node):
            goals.updates.add(_maker(ideal.scope, ideal.root(node.all_input_nodes[0])))
    return goals


def _maker(scope: Scope, result: Node) -> Node:
    while pick := picked(scope, result):
        result = pick[0]
    return result


class _Ideal:
    """The graph with every update done in place."""

    def __init__(self, liveness: Liveness) -> None:
        self.liveness, self.scope, self.place_of = liveness, liveness.scope, liveness.place_of
        self.updates: dict[Node, Update] = {}
        self.targets: dict[Node, View] = {}  # Of each of their results.
        for node in self.scope.position:
            if node.op == "call_function" and node.users and (update := find_update(liveness, node)):
                self.updates[node] = update
                pickers = liveness.pickers(node) or {}
                for slot, target in update.targets.items():
                    for result in pickers.get(slot, ()):
                        self.targets[result] = target
                        liveness.move(result, self.place_of(target.source, target.steps))

    def root(self, tensor: Node) -> Node:
        return self.liveness.aliases.locate(tensor).root

    def lies_at(self, value: Node, tensor: Node) -> bool:
        return self.liveness.is_tensor(value) and self.place_of(value).is_same(self.place_of(tensor))

    def updated_inputs(self) -> list[WriteBack]:
        """For each input, the last output that is an update of it."""
        found, output = {}, self.scope.graph.output_node()
        results = enumerate(subgraphs.results_of(self.scope.module))
        tensors = [
            (slot, result) for slot, result in results if isinstance(result, Node) and self.liveness.is_tensor(result)
        ]
        for slot, result in sorted(tensors, key=lambda pair: self.scope.position[self.root(pair[1])]):
            route = self.place_of(result).route()
            if (
                route
                and route.source.op == "placeholder"
                and self.root(result) in self.targets
                and self.lies_at(result, route.source)
            ):
                found[route.source] = WriteBack(route.source, result, output, slot)
        return list(found.values())

    def chain(
        self, tensor: Node, followed: set[Node], until: Callable[[Node], bool] = lambda _: False
    ) -> Iterator[Node]:
        """The results of the updates that lead to a tensor within its allocation, last first."""
        pending, top = [self.root(tensor)], self.place_of(tensor).top
        for result in pending:
            if result in self.targets and result not in followed and not until(result):
                followed.add(result)
                update = self.updates[_maker(self.scope, result)]
                bases = [] if _torch.aten_op(update.node.target) in JOINS else [self.targets[result].source]
                pending += [
                    self.root(source) for source in (*bases, *self._placed(update)) if self.place_of(source).top is top
                ]
                yield result

    def feeders(self, scatter: Update, followed: set[Node]) -> Iterator[Node]:
        """The results that compute a piece of the scatter from the very elements that it replaces."""
        target, position = next(iter(scatter.targets.values())), self.scope.position
        whole = self.place_of(target.source, target.steps)
        born = math.inf if _torch.aten_op(scatter.node.target) in JOINS else position[self.root(target.source)]

        def is_base(result: Node) -> bool:
            return position[result] <= born and whole.is_within(self.place_of(result))

        for source in self._placed(scatter):
            yield from self.chain(source, followed, is_base)

    def temporaries(self, update: Update) -> Iterator[Node]:
        """The steps that compute an operand as large as the state, each from the one before alone."""
        if update.call is None or not update.call.written:
            return
        size = self.scope.layout(update.call.written[0].source).size
        for step in update.call.operands:
            while step in self.updates and step in self.targets and self.updates[step].call and len(step.users) == 1:
                before = self.targets[step].source
                is_own = len(before.users) == 1 and not is_input(self.root(before)) and before is self.root(before)
                if not is_own or not same_shape(self.scope.layout(step).size, size):
                    break
                yield step
                step = before

    def restores_strides(self, node: Node) -> bool:
        """Whether a clone gives the result of an update the strides that, in place, it would have had."""
        if node.target is not aten.clone.default or self.root(source := node.all_input_nodes[0]) not in self.targets:
            return False
        wanted, found = self.scope.layout(node), self.place_of(source).layout
        return found is not None and found.same_strides(wanted) and not self.scope.layout(source).same_strides(wanted)

    def _placed(self, update: Update) -> list[Node]:
        place_of = self.place_of
        return [source for part, source in update.pieces if place_of(source).is_same(place_of(part.source, part.steps))]
