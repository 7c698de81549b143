"""What a higher-order op shares and writes, worked out from the alias graphs of its subgraphs."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from refunc import _torch
from refunc.aliasing import scan
from refunc.aliasing.graph import AliasGraph, Location
from refunc.aliasing.links import Link, Sharing, Sibling, Unknown, by_slot, picked
from refunc.aliasing.views import View
from refunc.errors import refusal
from refunc.ir import overlap
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves
from refunc.ir.scope import Placement, Scope, is_input
from refunc.ops import subgraphs
from refunc.ops.subgraphs import Flow, Runs


@dataclass(frozen=True)
class _Summary:
    """A subgraph as seen from outside."""

    slots: list[Node]
    places: dict[Node, tuple[Location, Placement]]  # Of the tensors that it returns.
    results: list[Argument]
    written: list[Node]  # Placeholders and constants.
    allocations: dict[Node, Hashable]  # Of its inputs, and of the tensors that it returns.
    held: tuple[set[Hashable], set[Hashable]]  # The allocations that a backward pass within it writes, and reads.


class _Held(NamedTuple):
    """Tensors that a custom backward pass uses after the graph has ended."""

    written: list[Node]
    read: list[Node]  # With no check of their version, so that it sees later writes.


def of_higher_order(aliases: AliasGraph, node: Node) -> Sharing:
    has_tensors = ("val" in node.meta or node.users) and leaves(aliases.scope.info(node), Layout)
    return Sharing(by_slot(_links(aliases, node) if has_tensors else None), written_operands(aliases, node))


def written_operands(aliases: AliasGraph, node: Node) -> list[Node]:
    """The arguments that the op, or a subgraph of it, writes to."""
    if (kernel := subgraphs.rule_of(node).kernel) is not None:
        return kernel.written(node)
    operands = subgraphs.flow_of(node).operands
    return leaves([operands[index] for index in written_positions(aliases, node)], Node)


def written_positions(aliases: AliasGraph, node: Node) -> list[int]:
    """The positions of the operands that a subgraph writes to."""
    return sorted(set(_written_slots(aliases, node))) if scan.inner_writes(node, aliases.scope.nested_cache) else []


def check(aliases: AliasGraph, node: Node) -> None:
    """Refuse a higher-order op whose writes, or those of its backward pass, have no exact functional form."""
    flow, written = subgraphs.flow_of(node), written_operands(aliases, node)
    if written and flow.runs is Runs.REPEATEDLY:
        _check_loop(aliases, node, flow)
    if subgraphs.rule_of(node).kernel is not None:
        _check_kernel(aliases, node, written)
    held = _held_for_backward(aliases, node)
    if _writes_to(aliases, held.written):
        raise refusal(
            node,
            "Its backward pass writes to a tensor that the forward pass writes as well, so the backward pass "
            "would get a copy. Keep the state of each pass in a tensor of its own.",
        )
    for tensor in held.read:
        later = [
            aliases.scope.position[write] > aliases.scope.position[node] for write in _writes_to(aliases, [tensor])
        ]
        # An input that it is given as it stands has its last value by the time of the backward pass.
        is_callers = all(later) and is_input(aliases.locate(tensor).root) and not aliases.scope.is_subgraph
        if any(later) and not is_callers:
            raise refusal(
                node,
                "It keeps a tensor on `ctx` that is written afterwards, and the backward pass would miss that write. "
                "Keep a clone, or write to one.",
            )


def _writes_to(aliases: AliasGraph, tensors: Sequence[Node]) -> list[Node]:
    return [node for component in aliases.components(tensors) for node in component if aliases.written(node)]


def inner_scope(aliases: AliasGraph, node: Node, body: GraphModule, *, backward: bool = False) -> Scope:
    """The scope of a subgraph, in which placeholders alias as what they stand for does."""
    scope, flow = aliases.scope, subgraphs.flow_of(node)
    slots = body.graph.find_nodes(op="placeholder")
    own = {
        slot: Placement(slot, Placement.of(val).layout)
        for slot in slots
        if torch.is_tensor(val := slot.meta.get("val"))
    }
    backward = backward or (flow.backward is not None and subgraphs.body_of(flow.backward) is body)
    if backward:
        given = {slot: placement for slot, (_, placement) in _saved(aliases, node, slots).items() if slot in own}
    else:
        operands = list(zip(slots, flow.operands))[flow.carried + flow.mapped :]
        given = {
            slot: aliases.locate(operand).placement(scope, own[slot].layout)
            for slot, operand in operands
            if slot in own and isinstance(operand, Node)
        }
    mode = subgraphs.mode_inside(node, scope.mode_at(node))
    needs_grad = own if scope.grad_inputs and not backward else ()
    return Scope(body, scope.fakes, mode, own | _sharing_storage(given), needs_grad, scope)


def _sharing_storage(given: Mapping[Node, Placement]) -> dict[Node, Placement]:
    """The placeholders that lie in one allocation with another. The first of them names it."""
    groups: dict[Hashable, dict[Node, Layout]] = collections.defaultdict(dict)
    for slot, (allocation, layout) in given.items():
        groups[allocation][slot] = layout
    return {
        slot: Placement(next(iter(group)), layout)
        for group in groups.values()
        if len(group) > 1
        for slot, layout in group.items()
    }


def dirty_operands(aliases: AliasGraph, node: Node) -> dict[int, Node]:
    """The results of a custom autograd.Function that are operands that it wrote, with a gradient of its own."""
    links = aliases.links(node)
    return {index: link.source for index in _torch.dirty_results(node) if isinstance(link := links.get(index), View)}


def _summary(aliases: AliasGraph, node: Node, reference: Node) -> _Summary:
    body = subgraphs.body_of(reference)
    scope = inner_scope(aliases, node, body)
    key = _summary, scope.initial_mode, body, tuple(scope.inputs.values())
    if key not in scope.nested_cache:
        inner, found = AliasGraph(scope, aliases.describe), scan.suspects(body)

        def under(tensors: Iterable[Node]) -> set[Hashable]:
            return {allocation for tensor in tensors for allocation in inner.allocations(tensor)}

        written = under(target for write in found.writes + found.higher_order for target in inner.written(write))
        held = [_held_for_backward(inner, call) for call in found.higher_order]
        results = subgraphs.results_of(body)
        tensors = {
            result: inner.locate(result) for result in leaves(results, Node) if isinstance(scope.info(result), Layout)
        }
        scope.nested_cache[key] = _Summary(
            body.graph.find_nodes(op="placeholder"),
            {result: (place, place.placement(scope, scope.layout(result))) for result, place in tensors.items()},
            results,
            [source for source, placement in scope.inputs.items() if placement.allocation in written],
            {tensor: inner.locate(tensor).allocation for tensor in (*scope.inputs, *tensors)},
            (under(t for uses in held for t in uses.written), under(t for uses in held for t in uses.read)),
        )
    return scope.nested_cache[key]


def _saved(aliases: AliasGraph, node: Node, slots: list[Node]) -> dict[Node, tuple[Location, Placement]]:
    """Where the last inputs of a backward subgraph lie in the forward one, which saved them."""
    forward = _summary(aliases, node, subgraphs.flow_of(node).bodies[0])
    pairs = zip(reversed(slots), reversed(subgraphs.as_list(forward.results[1])))
    return {slot: forward.places[saved] for slot, saved in pairs if isinstance(saved, Node) and saved in forward.places}


def _written_slots(aliases: AliasGraph, node: Node) -> Iterator[int]:
    flow = subgraphs.flow_of(node)
    for reference in flow.forward:
        summary = _summary(aliases, node, reference)
        for source in summary.written:
            if source.op == "get_attr":
                raise refusal(node, f"Its subgraph writes to the constant `{source.target}`. Pass it as an operand.")
            if flow.runs is Runs.UNKNOWN:
                reason = f"Its subgraph writes to its input `{source.name}`, and this op cannot return the new value."
                raise refusal(node, f"{reason} Write to a clone inside it.")
            if reference not in flow.producers:
                raise refusal(node, "Its condition writes to an operand. Move the write into the loop's body.")
            yield summary.slots.index(source)


def _held_for_backward(aliases: AliasGraph, node: Node) -> _Held:
    """The operands, and the nodes that pick results, that a backward subgraph uses at any depth."""
    flow, held = subgraphs.flow_of(node), _Held([], [])
    if not _holds_backward(node, aliases.scope.nested_cache):
        return held
    picks = [(user, pick[1]) for user in node.users if (pick := picked(aliases.scope, user))]
    for reference in flow.producers if flow.operands else ():
        summary = _summary(aliases, node, reference)
        written, read = _allocations_held(aliases, node, summary)
        results = subgraphs.as_list(summary.results[0]) if flow.backward else summary.results
        lying = [(operand, summary.allocations.get(slot)) for slot, operand in zip(summary.slots, flow.operands)]
        lying += [
            (user, summary.allocations.get(result)) for user, index in picks for result in leaves(results[index], Node)
        ]
        held.written.extend(leaves([tensor for tensor, allocation in lying if allocation in written], Node))
        held.read.extend(leaves([tensor for tensor, allocation in lying if allocation in read], Node))
    return held


def _allocations_held(aliases: AliasGraph, node: Node, forward: _Summary) -> tuple[set[Hashable], set[Hashable]]:
    """The allocations of a forward subgraph that a backward pass writes, and those that it reads from `ctx`."""
    written, read = map(set, forward.held)
    if (reference := subgraphs.flow_of(node).backward) is not None:
        backward = _summary(aliases, node, reference)
        saved = _saved(aliases, node, backward.slots)
        written.update(saved[slot][0].allocation for slot in backward.written if slot in saved)
        kept = leaves(_torch.kept_on_ctx(node, subgraphs.as_list(forward.results[1])), Node)
        read.update(forward.places[tensor][0].allocation for tensor in kept if tensor in forward.places)
    return written, read


def _holds_backward(node: Node, seen: dict[Hashable, bool]) -> bool:
    key = _holds_backward, node
    if key not in seen:
        flow = subgraphs.flow_of(node)
        inner = (call for body in flow.bodies for call in subgraphs.higher_order_nodes(subgraphs.body_of(body)))
        seen[key] = flow.backward is not None or any(_holds_backward(call, seen) for call in inner)
    return seen[key]


def _check_loop(aliases: AliasGraph, node: Node, flow: Flow) -> None:
    allocations = {
        index: aliases.allocations(operand)
        for index, operand in enumerate(flow.operands)
        if isinstance(operand, Node) and isinstance(aliases.scope.info(operand), Layout)
    }
    for index in written_positions(aliases, node):
        for other in allocations.keys() - {index}:
            if min(index, other) < flow.carried + flow.mapped and allocations[index] & allocations[other]:
                raise refusal(node, "Its body writes to an operand that shares storage with another one. Pass a clone.")


def _check_kernel(aliases: AliasGraph, node: Node, written: list[Node]) -> None:
    """The functional form gives the kernel a copy of each tensor that it writes."""
    scope = aliases.scope
    tensors = [argument for argument in subgraphs.tensor_arguments(node) if isinstance(scope.info(argument), Layout)]
    places = [(tensor, aliases.locate(tensor).placement(scope, scope.layout(tensor))) for tensor in tensors]
    for (target, place), (_, other) in itertools.permutations(places, 2):
        if (
            target in written
            and place.allocation == other.allocation
            and overlap.may_overlap(place.layout, other.layout)
        ):
            reason = f"It writes to `{target.name}`, which overlaps another of its arguments."
            raise refusal(node, f"{reason} Pass a clone as that argument.")


def _links(aliases: AliasGraph, node: Node) -> Link | list[Link | None] | None:
    scope, flow, rule = aliases.scope, subgraphs.flow_of(node), subgraphs.rule_of(node)
    tensors = tuple(argument for argument in subgraphs.tensor_arguments(node) if leaves(scope.info(argument), Layout))
    links: list[Link | None]
    if rule.returns is not None and (returned := rule.returns(node)) is not None:
        links = [View(operand, same_object=True) if operand in tensors else None for operand in returned]
    elif rule.returns is not None or flow.runs is Runs.UNKNOWN:
        return Unknown(tensors, "it may return one of its arguments")
    else:
        per_body = (
            _result_links(node, flow, _summary(aliases, node, reference), tensors) for reference in flow.producers
        )
        links = [_merged(node, flow, index, options, tensors) for index, options in enumerate(zip(*per_body))]
    return links if isinstance(scope.info(node), list | tuple) else next(iter(links), None)


def _merged(
    node: Node, flow: Flow, index: int, links: tuple[Link | None, ...], tensors: tuple[Node, ...]
) -> Link | None:
    """The link of one result, from those of the subgraphs that may give it."""
    is_stacked = flow.runs is Runs.REPEATEDLY and index >= flow.carried
    if is_stacked or not any(links):
        return None
    if flow.runs is Runs.WITH_BACKWARD and index not in _torch.dirty_results(node):
        return Unknown(tensors, "it returns a view whose gradient is its own")
    if flow.runs is Runs.REPEATEDLY or len(set(links)) > 1:
        return Unknown(tensors or flow.bodies, "whether its result is one of its operands depends on the data")
    return links[0]


def _result_links(node: Node, flow: Flow, summary: _Summary, tensors: tuple[Node, ...]) -> list[Link | None]:
    operands = dict(zip(summary.slots, flow.operands))
    results = subgraphs.as_list(summary.results[0]) if flow.backward else summary.results
    counts = collections.Counter(summary.places[n][0].allocation for n in leaves(results, Node) if n in summary.places)

    def link(result: Argument) -> Link | None:
        if not any(leaf in summary.places for leaf in leaves(result, Node)):
            return None
        if not isinstance(result, Node):
            return Unknown(tensors, "its subgraph returns nested lists")
        place, placement = summary.places[result]
        if place.doubts or place.root.op == "get_attr":
            return Unknown(tensors or flow.bodies, "its subgraph may return a view")
        if isinstance(operand := operands.get(place.root), Node):
            return View(operand, place.steps, same_object=not place.steps)
        return Sibling(placement) if counts[place.allocation] > 1 else None

    return [link(result) for result in results]
