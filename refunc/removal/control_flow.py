"""Writes in subgraphs. Each write to an operand becomes one more result of the higher-order op.

A subgraph is rewritten in a private copy, which the draft holds until the commit. The copy shares its own
subgraphs with the original, as they get copies in their turn.
"""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.aliasing import scan, subgraph_links
from refunc.aliasing.regions import aliases_of
from refunc.aliasing.views import View
from refunc.ir import emit
from refunc.ir.commit import commit
from refunc.ir.draft import Draft
from refunc.ir.layout import Info, Layout, described
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ir.value import Argument, Value
from refunc.ops import subgraphs
from refunc.ops.higher_order.rule import Outcome, Written
from refunc.ops.higher_order.rules import RULES
from refunc.ops.subgraphs import Flow, Runs
from refunc.removal.exits import AsResults, CopyBack, Exit

aten = torch.ops.aten


class Rewritten(Protocol):
    @property
    def modified(self) -> bool: ...


Rewrite = Callable[[Scope, Exit], Rewritten]  # Removes the writes from a graph.
Bodies = dict[Node, GraphModule]  # By the node that fetches the original.


def sort_out(scope: Scope, nodes: Iterable[Node], rewrite: Rewrite) -> tuple[list[Node], dict[str, GraphModule]]:
    """The higher-order nodes that write to operands, and, by path, the new subgraphs of those that only write within.

    Every refusal that concerns one of these nodes is raised here.
    """
    aliases, writers = aliases_of(scope), []
    inner: dict[str, tuple[Node, Node]] = {}
    for node in nodes:
        subgraph_links.check(aliases, node)
        if scan.inner_writes(node, scope.nested_cache):
            if aliases.written(node):
                writers.append(node)
            else:
                inner |= {str(reference.target): (node, reference) for reference in subgraphs.flow_of(node).bodies}
    rewritten = {path: _rewritten(scope, node, reference, rewrite) for path, (node, reference) in inner.items()}
    return writers, {path: body for path, (body, changed) in rewritten.items() if changed}


def outcome_of(draft: Draft, node: Node, values: Mapping[Node, Value], rewrite: Rewrite) -> Outcome:
    """Draft a node that writes to its operands again, on these values of its inputs."""
    if (kernel := subgraphs.rule_of(node).kernel) is not None:
        return kernel.functional_form(draft, node, values)
    scope, flow = draft.scope, subgraphs.flow_of(node)
    written = subgraph_links.written_positions(aliases_of(scope), node)
    views = {slot or 0 for slot, link in aliases_of(scope).links(node).items() if isinstance(link, View)}
    dropped = set() if flow.backward else views
    bodies = {
        reference: _rewritten(
            scope, node, reference, rewrite, *((written, dropped) if reference in flow.producers else ())
        )[0]
        for reference in flow.bodies
    }
    call = _Call(draft, node, values, bodies)
    if flow.runs is Runs.REPEATEDLY:
        new, results = _loop(call, flow, written)
    elif flow.backward:
        return _function(call, flow, written)
    else:
        new, results = _region(call, flow, written, dropped)
    tracked = subgraphs.tracks_grad(scope, node)
    return Outcome([Written(_operand(flow, index), new[index], tracked) for index in written], results)


def _operand(flow: Flow, index: int) -> Node:
    operand = flow.operands[index]
    assert isinstance(operand, Node)
    return operand


def _rewritten(
    scope: Scope,
    node: Node,
    reference: Node,
    rewrite: Rewrite,
    returned: Sequence[int] = (),
    dropped: Iterable[int] = (),
) -> tuple[GraphModule, bool]:
    """A functional copy of a subgraph that also returns these inputs, and whether it differs."""
    original = subgraphs.body_of(reference)
    body = _torch.module_around(original, _torch.copy_graph(original.graph))
    slots = body.graph.find_nodes(op="placeholder")
    backward = reference is subgraphs.flow_of(node).backward
    # Only gradients come out of a backward pass, so like a whole graph it ends by copying into what it wrote.
    exit = CopyBack() if backward else AsResults([slots[index] for index in returned], set(dropped))
    report = rewrite(subgraph_links.inner_scope(aliases_of(scope), node, body, backward=backward), exit)
    return body, report.modified


class _Call:
    """The call that takes a node's place: its arguments, with the new subgraphs among them."""

    def __init__(self, draft: Draft, node: Node, values: Mapping[Node, Value], bodies: Bodies) -> None:
        self.draft, self.node, self.bodies = draft, node, bodies
        self.rule = subgraphs.rule_of(node)
        self.results = list(draft.scope.parts(node))
        inputs = {**values, **{reference: self._fetched(reference, body) for reference, body in bodies.items()}}
        self.args: list[Any] = list(_torch.map_nodes(node.args, inputs.__getitem__))
        self.kwargs = dict(_torch.map_nodes(_torch.without_writes(node.kwargs), inputs.__getitem__))
        if (key := self.rule.cache_key) is not None:
            # What becomes of a subgraph depends on how its operands alias, so the key follows the result.
            text = "".join(str(module.graph) for body in bodies.values() for module in subgraphs.all_modules(body))
            self.args[key] = f"{self.args[key]}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"

    def _fetched(self, reference: Node, body: GraphModule) -> Value:
        """The subgraph keeps its name, unless another node runs it too."""
        draft, path = self.draft, str(reference.target)
        if len(reference.users) == 1 and _references_by_path(draft.scope)[path] == 1 and "." not in path:
            draft.replace_attribute(path, body)
            return draft.existing(reference)
        draft.spare.add(reference)
        return draft.attribute(body, body, path.replace(".", "_"))

    def drafted(self, infos: Sequence[Info], moved: Callable[[int], int], op: str | None = None) -> Value:
        """`moved` gives the new position of each old result."""
        target = _torch.higher_order(op or subgraphs.name_of(self.node))
        call = self.draft.call(target, self.args, self.kwargs, tuple(infos))
        call.live = True
        if bindings := self.node.meta.get("unbacked_bindings"):
            paths = {symbol: (type(path[0])(moved(path[0].idx)), *path[1:]) for symbol, path in bindings.items()}
            self.draft.introduce(call, paths)
        return call


def _references_by_path(scope: Scope) -> Mapping[object, int]:
    if _references_by_path not in scope.cache:
        references = scope.graph.find_nodes(op="get_attr")
        scope.cache[_references_by_path] = collections.Counter(reference.target for reference in references)
    return scope.cache[_references_by_path]


def _infos(results: Iterable[object]) -> list[Info]:
    return [described(result.meta["val"] if isinstance(result, Node) else result) for result in results]


def _region(
    call: _Call, flow: Flow, written: Sequence[int], dropped: set[int]
) -> tuple[dict[int, Value], list[Value | None]]:
    """Results that are views of operands are left out, and taken again outside."""
    kept = [index for index in range(len(call.results)) if index not in dropped]
    finals = _infos(subgraphs.results_of(call.bodies[flow.bodies[0]])[len(kept) :])
    made = call.drafted([*(call.results[index] for index in kept), *finals], kept.index)
    items = [call.draft.item(made, place) for place in range(len(kept) + len(written))]
    results = dict(zip(kept, items))
    return dict(zip(written, items[len(kept) :])), [results.get(index) for index in range(len(call.results))]


def _function(call: _Call, flow: Flow, written: Sequence[int]) -> Outcome:
    """A custom autograd.Function. Autograd sees a write only if the tensor is returned, and marked as dirty."""
    draft, count = call.draft, len(call.results)
    forward, backward = call.bodies.values()
    dirty = {
        operand: index for index, operand in subgraph_links.dirty_operands(aliases_of(draft.scope), call.node).items()
    }
    results, saved, *finals = subgraphs.results_of(forward)
    silent = {
        _operand(flow, index): final for index, final in zip(written, finals) if flow.operands[index] not in dirty
    }
    forward.graph.output_node().args = (((*subgraphs.as_list(results), *silent.values()), saved),)
    infos = _infos(silent.values())
    slots = backward.graph.find_nodes(op="placeholder")
    _add_placeholders(draft, slots[count - 1].next, "unused_gradient", infos)
    added = range(count, count + len(silent))
    call.kwargs = _torch.with_more_results(call.kwargs, added)
    made = call.drafted([*call.results, *infos], lambda index: index)
    writes = [Written(target, draft.item(made, index), False) for target, index in zip(silent, added)]
    tracked = draft.scope.mode_at(call.node).grad
    writes += [Written(target, draft.item(made, index), tracked) for target, index in dirty.items()]
    return Outcome(writes, [None if index in dirty.values() else draft.item(made, index) for index in range(count)])


class _Written(NamedTuple):
    """The positions of the operands that a loop's body writes."""

    snapshots: list[int]  # Carried ones. The first turn alone changes them, so a flag and a snapshot are carried too.
    stacked: list[int]  # Mapped ones.
    promoted: list[int]  # Shared ones, which are carried from now on.

    @classmethod
    def of(cls, flow: Flow, written: Sequence[int]) -> _Written:
        found = cls([], [], [])
        for index in written:
            found[(index >= flow.carried) + (index >= flow.carried + flow.mapped)].append(index)
        return found


def _loop(call: _Call, flow: Flow, written: Sequence[int]) -> tuple[dict[int, Value], list[Value | None]]:
    draft, results, kinds = call.draft, call.results, _Written.of(flow, written)
    operands: list[Value] = [operand for group in call.rule.groups(call.args) for operand in group]
    extras = _more_to_carry(draft, operands, kinds)
    _fit_bodies(call, flow, written, [extra.layout for extra in extras[len(kinds.promoted) :]])
    op, first_shared = call.rule.to_carry if extras else None, flow.carried + flow.mapped
    if op is not None:
        call.args = [*call.args[: len(flow.bodies)], [], [], ()]
    shared = [operands[index] for index in range(first_shared, len(operands)) if index not in kinds.promoted]
    groups = [*operands[: flow.carried], *extras], operands[flow.carried : first_shared], shared
    call.args = (call.rule if op is None else RULES[op]).regrouped(call.args, *groups)
    infos = [*results[: flow.carried], *(extra.layout.dense for extra in extras), *results[flow.carried :]]
    order = [*enumerate([*kinds.promoted, *kinds.snapshots], flow.carried), *enumerate(kinds.stacked, len(infos))]
    infos += [operands[index].layout.contiguous for index in kinds.stacked]

    def moved(index: int) -> int:
        return index if index < flow.carried else index + len(extras)

    made = call.drafted(infos, moved, op)
    new = {index: draft.item(made, place) for place, index in order}
    return new, [draft.item(made, moved(index)) for index in range(len(results))]


def _more_to_carry(draft: Draft, operands: Sequence[Value], kinds: _Written) -> list[Value]:
    extras = [emit.restride(draft, operands[i], operands[i].layout.dense) for i in kinds.promoted]
    extras += [emit.copy(draft, operands[i], operands[i].layout.dense) for i in kinds.snapshots]
    if kinds.snapshots:
        flag = operands[kinds.snapshots[0]].layout.fresh([], torch.bool)
        extras.append(draft.call(aten.full.default, ([], True), {"dtype": torch.bool, "device": flag.device}, flag))
    return extras


def _fit_bodies(call: _Call, flow: Flow, written: Sequence[int], layouts: Sequence[Layout]) -> None:
    kinds, count = _Written.of(flow, written), len(call.results)
    for reference, body in call.bodies.items():
        added = _carry_more(call.draft, body, flow.carried, kinds.promoted, layouts)
        if reference in flow.producers:
            old: list[Any] = subgraphs.results_of(body)
            finals = dict(zip(written, old[count:]))
            snapshots, stacked, promoted = ([finals[index] for index in positions] for positions in kinds)
            carried, rest = [*old[: flow.carried], *promoted], [*old[flow.carried : count], *stacked]
            _return_with_snapshots(call.draft, body, carried, leaves(snapshots, Node), added, rest)


def _carry_more(
    draft: Draft, body: GraphModule, carried: int, promoted: Sequence[int], layouts: Sequence[Layout]
) -> list[Node]:
    """Move and add placeholders, so that they follow the carried ones. Returns those added."""
    slots = body.graph.find_nodes(op="placeholder")
    leading = {*slots[:carried], *(slots[index] for index in promoted)}
    after = next(node for node in body.graph.nodes if node not in leading)
    for index in promoted:
        after.prepend(slots[index])
    return _add_placeholders(draft, after, "first_turn", layouts)


def _add_placeholders(draft: Draft, before: Node, stem: str, infos: Sequence[Info]) -> list[Node]:
    with before.graph.inserting_before(before):
        slots = [before.graph.placeholder(stem) for _ in infos]
    for slot, info in zip(slots, infos):
        slot.target, slot.meta["val"] = slot.name, draft.fakes.materialize(info)
    return slots


def _return_with_snapshots(
    outer: Draft,
    body: GraphModule,
    carried: Sequence[Argument],
    finals: list[Node],
    added: list[Node],
    rest: Sequence[Argument],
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
            updates.append(emit.restride(draft, chosen, snapshot.layout))
        updates.append(draft.infer(aten.full_like.default, flag, False))
    draft.rewire(output, ((*carried, *updates, *rest),), {})
    commit(draft)
