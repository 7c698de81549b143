"""What a higher-order op shares and writes, worked out from the alias graphs of its subgraphs."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch.fx import GraphModule, Node

from refunc.aliasing import scan
from refunc.aliasing.graph import AliasGraph, Location
from refunc.aliasing.links import Link, Sharing, Sibling, Unknown, View, by_slot
from refunc.errors import refusal
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves
from refunc.ir.scope import Placement, Scope, is_input
from refunc.ops import subgraphs
from refunc.ops.subgraphs import Runs


@dataclass(frozen=True)
class _Summary:
    """A subgraph as seen from outside."""

    slots: list[Node]
    places: dict[Node, tuple[Location, Placement]]  # Of the tensors that it returns.
    results: list[object]
    written: list[Node]  # Placeholders and constants.


def of_higher_order(aliases: AliasGraph, node: Node) -> Sharing:
    operands = subgraphs.flow_of(node).operands
    has_tensors = ("val" in node.meta or node.users) and leaves(aliases.scope.info(node), Layout)
    links = by_slot(_links(aliases, node) if has_tensors else None)
    return Sharing(links, leaves([operands[index] for index in written_operands(aliases, node)], Node))


def written_operands(aliases: AliasGraph, node: Node) -> list[int]:
    """The positions of the operands that a subgraph writes to."""
    return sorted(set(_written_slots(aliases, node))) if scan.inner_writes(node, aliases.scope.nested_cache) else []


def inner_scope(aliases: AliasGraph, node: Node, body: GraphModule) -> Scope:
    """The scope of a subgraph, in which placeholders alias as the node's operands do."""
    scope, flow = aliases.scope, subgraphs.flow_of(node)
    slots = body.graph.find_nodes(op="placeholder")
    own = {
        slot: Placement(slot, Placement.of(val).layout)
        for slot in slots
        if torch.is_tensor(val := slot.meta.get("val"))
    }
    groups: dict[Hashable, dict[Node, Layout]] = collections.defaultdict(dict)
    for slot, operand in list(zip(slots, flow.operands))[flow.carried + flow.mapped :]:
        if slot in own and isinstance(operand, Node):
            allocation, layout = aliases.locate(operand).placement(scope, own[slot].layout)
            groups[allocation][slot] = layout
    shared = {
        slot: Placement(next(iter(group)), layout)
        for group in groups.values()
        if len(group) > 1
        for slot, layout in group.items()
    }
    mode = subgraphs.mode_inside(node, scope.mode_at(node))
    return Scope(body, scope.fakes, mode, own | shared, own if scope.grad_inputs else (), scope)


def _summary(aliases: AliasGraph, node: Node, body: GraphModule) -> _Summary:
    scope = inner_scope(aliases, node, body)
    key = _summary, scope.initial_mode, body, tuple(scope.inputs.values())
    if key not in scope.nested_cache:
        inner, found = AliasGraph(scope, aliases.describe), scan.suspects(body)
        targets = (target for write in found.writes + found.higher_order for target in inner.written(write))
        reached = {allocation for target in targets for allocation in inner.allocations(target)}
        results = subgraphs.results_of(body)
        tensors = {each: inner.locate(each) for each in leaves(results, Node) if isinstance(scope.info(each), Layout)}
        scope.nested_cache[key] = _Summary(
            body.graph.find_nodes(op="placeholder"),
            {each: (place, place.placement(scope, scope.layout(each))) for each, place in tensors.items()},
            results,
            [source for source, placement in scope.inputs.items() if placement.allocation in reached],
        )
    return scope.nested_cache[key]


def _written_slots(aliases: AliasGraph, node: Node) -> Iterator[int]:
    flow = subgraphs.flow_of(node)
    for reference in flow.bodies:
        summary = _summary(aliases, node, subgraphs.body_of(reference))
        for source in summary.written:
            if source.op == "get_attr":
                raise refusal(node, f"Its subgraph writes to the constant `{source.target}`. Pass it as an operand.")
            if flow.runs is Runs.UNKNOWN:
                reason = "Its subgraph writes to an operand, and refunc has no rule for this higher-order op."
                raise refusal(node, f"{reason} Write to a clone inside it, and return that.")
            if flow.runs is Runs.REPEATEDLY and reference is not flow.bodies[-1]:
                raise refusal(node, "Its condition writes to an operand. Move the write into the loop's body.")
            yield summary.slots.index(source)


def _links(aliases: AliasGraph, node: Node) -> Link | list[Link | None] | None:
    if subgraphs.returns_fresh(node):
        return None
    scope, flow = aliases.scope, subgraphs.flow_of(node)
    tensors = tuple(each for each in subgraphs.tensor_arguments(node) if leaves(scope.info(each), Layout))
    if flow.runs is Runs.UNKNOWN:
        if flow.bodies and _forward_results_are_new(aliases, node):
            return None
        return Unknown(tensors, "refunc has no rule for this higher-order op")
    bodies = flow.bodies[-1:] if flow.runs is Runs.REPEATEDLY else flow.bodies
    per_body = [_result_links(node, _summary(aliases, node, subgraphs.body_of(each))) for each in bodies]
    merged: list[Link | None] = []
    for index, options in enumerate(zip(*per_body)):
        stacked = flow.runs is Runs.REPEATEDLY and index >= flow.carried
        if stacked or all(link is None for link in options):
            merged.append(None)
        elif flow.runs is Runs.ONCE or (flow.runs is Runs.ONE_BRANCH and len(set(options)) == 1):
            merged.append(options[0])
        else:
            merged.append(Unknown(tensors, "whether its result is one of its operands depends on the data"))
    return merged if isinstance(scope.info(node), list | tuple) else merged[0]


def _forward_results_are_new(aliases: AliasGraph, node: Node) -> bool:
    """For a custom autograd.Function, whose forward returns its results and then what it saves."""
    if subgraphs.name_of(node) != "autograd_function_apply":
        return False
    summary = _summary(aliases, node, subgraphs.body_of(subgraphs.flow_of(node).bodies[0]))
    places = [summary.places[each][0] for each in leaves(summary.results[0], Node) if each in summary.places]
    distinct = len({place.allocation for place in places}) == len(places)
    return distinct and not any(place.doubts or is_input(place.root) for place in places)


def _result_links(node: Node, summary: _Summary) -> list[Link | None]:
    operands = dict(zip(summary.slots, subgraphs.flow_of(node).operands))
    tensors = [each for each in summary.results if isinstance(each, Node) and each in summary.places]
    counts = collections.Counter(summary.places[each][0].allocation for each in tensors)

    def link(result: object) -> Link | None:
        if not isinstance(result, Node) or result not in summary.places:
            return None
        place, placement = summary.places[result]
        if place.doubts or place.root.op == "get_attr":
            return Unknown(tuple(leaves(list(operands.values()), Node)), "its subgraph may return a view")
        if place.root in operands:
            return View(operands[place.root], place.steps, same_object=not place.steps)
        return Sibling(placement) if counts[place.allocation] > 1 else None

    return [link(result) for result in summary.results]
