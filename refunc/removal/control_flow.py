"""Higher-order ops whose subgraphs write to their operands: each such write becomes one more result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.aliasing import subgraph_links
from refunc.aliasing.links import View
from refunc.aliasing.regions import aliases_of
from refunc.errors import Unsupported
from refunc.ir import emit
from refunc.ir.commit import commit
from refunc.ir.draft import Draft
from refunc.ir.layout import Layout, described
from refunc.ir.modules import copy_module
from refunc.ir.scope import Scope
from refunc.ir.value import Value
from refunc.ops import subgraphs
from refunc.ops.subgraphs import Flow, Runs
from refunc.removal.exits import AsResults, Exit

aten = torch.ops.aten
Rewrite = Callable[[Scope, Exit], object]


class SubgraphForm(NamedTuple):
    written: dict[int, Value]  # By the position of the operand.
    results: list[Value | None]  # None where the result is a view of an operand.


def functional_form(draft: Draft, node: Node, args: Any, rewrite: Rewrite) -> SubgraphForm:
    """Draft the op again, on `args`, with subgraphs that return what they wrote."""
    scope, flow = draft.scope, subgraphs.flow_of(node)
    written = subgraph_links.written_operands(aliases_of(scope), node)
    info = scope.info(node)
    results = list(info) if isinstance(info, list | tuple) else [info]
    found = aliases_of(scope).links(node)
    dropped = {slot or 0 for slot, link in found.items() if isinstance(link, View)}
    bodies = {reference: copy_module(subgraphs.body_of(reference)) for reference in flow.bodies}
    for reference, body in bodies.items():
        slots = body.graph.find_nodes(op="placeholder")
        is_condition = flow.runs is Runs.REPEATEDLY and reference is not flow.bodies[-1]
        returned = [] if is_condition else [slots[index] for index in written]
        exit = AsResults(returned, () if is_condition else dropped)
        rewrite(subgraph_links.inner_scope(aliases_of(scope), node, body), exit)
    if flow.runs is Runs.REPEATEDLY:
        return _loop(draft, node, flow, args, bodies, results)
    kept = [index for index in range(len(results)) if index not in dropped]
    finals = _result_infos(bodies[flow.bodies[0]])[len(kept) :]
    call = _call(draft, node, node.target, args, bodies, (*(results[index] for index in kept), *finals))
    if dropped and call.bindings:
        call.bindings = {s: (type(path[0])(kept.index(path[0].idx)), *path[1:]) for s, path in call.bindings.items()}
    return SubgraphForm(
        {index: draft.item(call, len(kept) + i) for i, index in enumerate(written)},
        [draft.item(call, kept.index(index)) if index in kept else None for index in range(len(results))],
    )


def _result_infos(body: GraphModule) -> list[Any]:
    return [described(each.meta["val"]) if isinstance(each, Node) else each for each in subgraphs.results_of(body)]


def _call(draft: Draft, node: Node, target: Any, args: Any, bodies: dict[Node, GraphModule], info: Any) -> Value:
    module = draft.scope.module
    fetched = {}
    for reference, body in bodies.items():
        body.recompile()
        path = str(reference.target)
        uses = sum(len(each.users) for each in module.graph.find_nodes(op="get_attr") if each.target == path)
        if uses == 1 and "." not in path:
            setattr(module, path, body)  # Subgraphs are rewritten only in a private copy.
        else:
            fetched[draft.existing(reference)] = draft.attribute(body, body, path.replace(".", "_"))
            draft.spare.add(reference)
    args = [fetched.get(each, each) if type(each) is Value else each for each in args]
    if subgraphs.name_of(node) == "invoke_subgraph":  # Compilers cache a subgraph under this name.
        args[1] = f"{args[1]}_{node.name}"
    call = draft.call(target, args, {k: v for k, v in node.kwargs.items() if k != "mutated_arg_indices"}, tuple(info))
    call.live = True
    if bindings := node.meta.get("unbacked_bindings"):
        draft.introduce(call, bindings)
    return call


def _loop(
    draft: Draft, node: Node, flow: Flow, args: Any, bodies: dict[Node, GraphModule], results: list[Any]
) -> SubgraphForm:
    """A written shared operand is carried, and a written mapped one is stacked.

    A written carried operand is changed by the first turn alone, so a flag and a snapshot are carried.
    """
    written = subgraph_links.written_operands(aliases_of(draft.scope), node)
    _check_loop(draft.scope, node, flow, written)
    operands = [each for group in args[len(flow.bodies) :] for each in group]
    first_shared = flow.carried + flow.mapped
    snapshots = [index for index in written if index < flow.carried]
    stacked = [index for index in written if flow.carried <= index < first_shared]
    promoted = [index for index in written if index >= first_shared]
    shared = [index for index in range(first_shared, len(operands)) if index not in promoted]
    extras = [emit.restride(draft, operands[i], operands[i].info.dense) for i in promoted]
    extras += [emit.copy(draft, operands[i], operands[i].info.dense) for i in snapshots]
    if snapshots:
        flag = operands[snapshots[0]].info.fresh([], torch.bool)
        extras.append(draft.call(aten.full.default, ([], True), {"dtype": torch.bool, "device": flag.device}, flag))
    for reference, body in bodies.items():
        added = _carry_more(draft, body, flow.carried, promoted, [each.info for each in extras[len(promoted) :]])
        if reference is flow.bodies[-1]:
            old = subgraphs.results_of(body)
            finals = dict(zip(written, old[len(results) :]))
            carried = [*old[: flow.carried], *(finals[index] for index in promoted)]
            rest = [*old[flow.carried : len(results)], *(finals[index] for index in stacked)]
            _return_with_snapshots(draft, body, carried, [finals[index] for index in snapshots], added, rest)
    carried_args, mapped_args = [*operands[: flow.carried], *extras], operands[flow.carried : first_shared]
    shared_args = tuple(operands[index] for index in shared)
    groups: list[Any]
    if subgraphs.name_of(node) == "while_loop":
        target, groups = node.target, [tuple(carried_args), shared_args]
    elif carried_args:
        target, groups = _torch.higher_order("scan"), [carried_args, mapped_args, shared_args]
    else:
        target, groups = node.target, [mapped_args, list(shared_args)]
    info = [*results[: flow.carried], *(each.info.dense for each in extras), *results[flow.carried :]]
    info += [operands[index].info.contiguous for index in stacked]
    call = _call(draft, node, target, [*args[: len(flow.bodies)], *groups], bodies, info)
    places = {index: place for place, index in enumerate([*promoted, *snapshots], flow.carried)}
    places |= {index: place for place, index in enumerate(stacked, len(info) - len(stacked))}
    return SubgraphForm(
        {index: draft.item(call, places[index]) for index in written},
        [draft.item(call, index if index < flow.carried else index + len(extras)) for index in range(len(results))],
    )


def _check_loop(scope: Scope, node: Node, flow: Flow, written: Sequence[int]) -> None:
    tensors = {
        i: each
        for i, each in enumerate(flow.operands)
        if isinstance(each, Node) and isinstance(scope.info(each), Layout)
    }
    allocations = {index: aliases_of(scope).allocations(each) for index, each in tensors.items()}
    for index in written:
        for other in allocations.keys() - {index}:
            if min(index, other) < flow.carried + flow.mapped and allocations[index] & allocations[other]:
                raise Unsupported("Its body writes to an operand that shares storage with another one. Pass a clone.")


def _carry_more(
    draft: Draft, body: GraphModule, carried: int, promoted: Sequence[int], infos: Sequence[Layout]
) -> list[Node]:
    """Move and add placeholders, so that they follow the carried ones. Returns those added."""
    slots = body.graph.find_nodes(op="placeholder")
    leading = {*slots[:carried], *(slots[index] for index in promoted)}
    after = next(node for node in body.graph.nodes if node not in leading)
    for index in promoted:
        after.prepend(slots[index])
    added = []
    with body.graph.inserting_before(after):
        for info in infos:
            slot = body.graph.placeholder("first_turn")
            slot.target, slot.meta["val"] = slot.name, draft.fakes.tensor(info)
            added.append(slot)
    return added


def _return_with_snapshots(
    outer: Draft, body: GraphModule, carried: list[Any], finals: list[Node], added: list[Node], rest: list[Any]
) -> None:
    draft = Draft(Scope(body, outer.fakes))
    output = body.graph.output_node()
    draft.at(output)
    draft.origin = outer.origin
    updates = []
    if finals:
        *snapshots, flag = map(draft.existing, added)
        for final, snapshot in zip(finals, snapshots):
            chosen = draft.infer(aten.where.self, flag, draft.existing(final), snapshot)
            updates.append(emit.restride(draft, chosen, snapshot.info))
        updates.append(draft.infer(aten.full_like.default, flag, False))
    draft.rewire(output, ((*carried, *updates, *rest),), {})
    commit(draft)
