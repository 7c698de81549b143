"""Carrying out a plan. Nothing here decides or refuses."""

from __future__ import annotations

import functools

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing.links import picked
from refunc.aliasing.liveness import Liveness
from refunc.aliasing.views import View
from refunc.ir.commit import commit
from refunc.ir.draft import Draft
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope, is_input
from refunc.ir.value import Value
from refunc.ops import effects, subgraphs
from refunc.ops.dead_code import eliminate_dead_code
from refunc.reinplacing import wrappers
from refunc.reinplacing.plan import Plan
from refunc.reinplacing.runtime import Runtime, Values
from refunc.reinplacing.sweep import InPlace


def apply_plan(plan: Plan, runtime: Runtime) -> None:
    for inner in plan.inner:
        apply_plan(inner, runtime)
    if not plan.updates and not plan.finished:
        return
    scope, liveness = plan.aliases.scope, Liveness(plan.aliases)
    _store_values(liveness, plan)
    draft = Draft(scope.renewed())

    def value(node: Node) -> Value:
        return draft.replaced.get(node) or draft.existing(node)

    decisions = {decision.update.node: decision for decision in plan.updates if not decision.update.is_region}
    for node in scope.position:
        draft.at(node)
        if node in decisions:
            _draft_update(draft, value, liveness, runtime, decisions[node])
        elif cheaper := runtime.read(draft, value, node):
            draft.replaced[node] = cheaper
    _rewire_readers(draft, value, plan)
    spare = {node for node in _helpers(liveness, plan, draft) if node.users}
    commit(draft)
    eliminate_dead_code(scope.graph, spare | {call.node for call in draft.calls if call.node})


def _rewire_readers(draft: Draft, value: Values, plan: Plan) -> None:
    scope = draft.scope
    for write_back in plan.finished:
        if write_back.slot is None:
            draft.replaced[write_back.node] = value(write_back.node.all_input_nodes[0])
    for user in {user for node in draft.replaced for user in node.users} - draft.replaced.keys():
        args, kwargs = _torch.map_nodes((user.args, user.kwargs), lambda n: value(n) if n in draft.replaced else n)
        draft.rewire(user, args, kwargs)
    if states := {write_back.slot: write_back.state for write_back in plan.finished if write_back.slot is not None}:
        results = (states.get(slot, result) for slot, result in enumerate(subgraphs.results_of(scope.module)))
        draft.rewire(scope.graph.output_node(), (_torch.map_nodes(tuple(results), value),), {})


def _draft_update(draft: Draft, value: Values, liveness: Liveness, runtime: Runtime, decision: InPlace) -> None:
    update, places = decision.update, decision.places
    # Only a custom op has results of its own. They come first among those of its wrapper.
    count = len(effects.signature(update.call.op).returns) if update.call and wrappers.is_wrapper(update.node) else 0
    own = liveness.scope.parts(update.node)[:count]
    results = own[0] if len(own) == 1 else tuple(own) or None
    calls = [runtime.write(draft, value, call, places, results) for call in decision.calls]
    draft.replaced[update.node] = None
    if not liveness.is_tensor(update.node):  # Its users pick results, or lists of them, and all are replaced.
        draft.replaced.update(dict.fromkeys(update.node.users))
    for slot, pickers in (liveness.pickers(update.node) or {}).items():
        if slot not in update.targets:
            result = calls[0] if len(own) < 2 else draft.item(calls[0], slot or 0)
        elif slot is None and update.call and runtime.has_strides:
            result = calls[0]  # Later reads depend on the write, as they do in a traced graph.
        else:
            result = runtime.view(draft, value, update.targets[slot], places[update.targets[slot]])
        draft.replaced.update(dict.fromkeys(pickers, result))


def _store_values(liveness: Liveness, plan: Plan) -> None:
    """Give each node that has moved a fake value in its new storage."""
    scope = liveness.scope
    targets: dict[Node, View | None] = {}
    for decision in plan.updates:
        for slot, pickers in (liveness.pickers(decision.update.node) or {}).items():
            targets.update(dict.fromkeys(pickers, decision.update.targets.get(slot)))
    for node in sorted(plan.infos, key=scope.position.__getitem__):
        target, pick = targets.get(node), picked(scope, node)
        if pick and not target:
            node.meta["val"] = pick[0].meta["val"][pick[1]]
            continue
        sources = [target.source] if target else liveness.aliases.sources(node)
        within = next(iter(leaves([source.meta.get("val") for source in sources], torch.Tensor)), None)
        make = functools.partial(_fake_value, scope, within)
        node.meta["val"] = mapped(make, plan.infos[node])
        if pick and isinstance(pick[1], int):
            results = list(pick[0].meta["val"])
            results[pick[1]] = node.meta["val"]
            pick[0].meta["val"] = tuple(results)


def _fake_value(scope: Scope, within: torch.Tensor | None, leaf: object) -> object:
    return scope.fakes.tensor(leaf, within) if isinstance(leaf, Layout) else leaf


def _helpers(liveness: Liveness, plan: Plan, draft: Draft) -> set[Node]:
    """The nodes that may have served only the replaced ones: their views, masks and sizes."""
    found = {node for decision in plan.updates for node in decision.update.absorbed if not is_input(node)}
    pending = [operand for node in (*draft.replaced, *found) for operand in node.all_input_nodes]
    pending += [write_back.source for write_back in plan.finished]
    for node in pending:
        if node not in found and node not in draft.replaced and _is_view_or_size(liveness, node):
            found.add(node)
            pending += node.all_input_nodes
    return found


def _is_view_or_size(liveness: Liveness, node: Node) -> bool:
    if is_input(node) or effects.kind_of(node) is not effects.Kind.PURE:
        return False
    if isinstance(node.meta.get("val"), torch.SymInt):
        return not node.meta.get("unbacked_bindings")
    return bool(liveness.aliases.sources(node)) and not liveness.reads_data(node)
