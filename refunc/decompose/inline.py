"""Moving the nodes of a region, such as one of no_grad or autocast, into the graph around it."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.aliasing.regions import inner_scopes
from refunc.decompose.fragments import Fragment
from refunc.decompose.substitution import Replacement, Substitution
from refunc.errors import FakeRunError, refusal
from refunc.ir.modes import DEFAULT_MODE
from refunc.ir.scope import Scope
from refunc.ops import effects, record, subgraphs
from refunc.ops.selection import Selector


def inline_regions(scope: Scope, chosen: Selector) -> bool:
    """What autocast did becomes explicit casts, and what no_grad did becomes a `detach` of the results."""

    def is_inlined(node: Node) -> bool:
        runs_once = subgraphs.flow_of(node).runs is subgraphs.Runs.ONCE
        return runs_once and all(user.target is operator.getitem for user in node.users) and chosen(node)

    regions = [node for module in subgraphs.all_modules(scope.module) for node in subgraphs.higher_order_nodes(module)]
    autocasts = {node for node in regions if subgraphs.rule_of(node).autocast}
    inlined = set(filter(is_inlined, regions))
    cast = False
    if not autocasts <= inlined:  # One that stays would cast what an inner one shields.
        inlined -= autocasts
    elif cast := bool(autocasts or scope.initial_mode.autocast):
        _make_casts_explicit(scope)
    if inlined:
        _dissolve_all(scope.module, inlined, set(scope.grad_inputs))
    return cast or bool(inlined)


def _make_casts_explicit(scope: Scope) -> None:
    for inner in inner_scopes(scope):
        _make_casts_explicit(inner)
    if scope.initial_mode.autocast:
        sweep = Substitution(Scope(scope.module, scope.fakes))  # Without the mode, which the new calls must not get.
        sweep.run(lambda node: _with_casts(scope, sweep, node))


def _with_casts(scope: Scope, sweep: Substitution, node: Node) -> Replacement | None:
    op, mode = _torch.aten_op(node.target), scope.initial_mode
    if op is None or not (mode.casts(op) or _torch.is_composite(op)):
        return None
    call, inputs = sweep.call_of(node)

    def keep(inner: _torch.OpOverload) -> bool:
        return mode.casts(inner) is not None or not _torch.is_preservable(inner)

    try:
        recording = record.record(scope.fakes, op, call.args, call.kwargs, keep=keep, mode=mode)
    except FakeRunError as error:
        raise refusal(node, f"It does not run on fake tensors under autocast ({error}).") from error
    calls = [called for called, _ in recording.calls()]
    if calls == [op] or not any(map(mode.casts, calls)):
        return None
    return Replacement(sweep.inline(node, Fragment.of(recording), inputs))


def _dissolve_all(module: GraphModule, inlined: set[Node], tracked: set[Node]) -> None:
    """`tracked` starts as the inputs that gradients may flow to."""
    for node in list(module.graph.nodes):
        reached = not tracked.isdisjoint(node.all_input_nodes)
        if subgraphs.name_of(node):
            for body in map(subgraphs.body_of, subgraphs.flow_of(node).bodies):
                _dissolve_all(body, inlined, set(body.graph.find_nodes(op="placeholder") if reached else ()))
        if node in inlined:
            cut = reached and not subgraphs.mode_inside(node, DEFAULT_MODE).grad
            results = _dissolve(module, node, detach=cut)
            tracked.update(results if reached and not cut else ())
        elif reached:
            tracked.add(node)


def _dissolve(module: GraphModule, region: Node, *, detach: bool) -> list[Node]:
    """Returns the nodes that stand for the results which are read. They take the names of the `getitem`s."""
    graph, flow, standing = module.graph, subgraphs.flow_of(region), []
    with graph.inserting_before(region):
        results, fresh = _copy_body(module, flow)
        for pick in list(region.users):
            result = results[pick.args[1]]
            if detach and result in fresh and torch.is_tensor(result.meta.get("val")):
                fresh.add(result := detached(result))
            for user in list(pick.users):
                swap = {operand: result if operand is pick else operand for operand in user.all_input_nodes}
                user.args, user.kwargs = _torch.map_nodes((user.args, user.kwargs), swap.__getitem__)
            graph.erase_node(pick)
            if isinstance(result, Node):
                if result in fresh and result not in standing:
                    result.name = pick.name
                standing.append(result)
    graph.erase_node(region)
    if not flow.bodies[0].users:
        graph.erase_node(flow.bodies[0])
    return standing


def detached(source: Node) -> Node:
    """A `detach` of the node, at its graph's point of insertion."""
    node = source.graph.call_function(torch.ops.aten.detach.default, (source,))
    node.meta.update({key: value for key, value in source.meta.items() if key != "unbacked_bindings"})
    return node


def _copy_body(module: GraphModule, flow: subgraphs.Flow) -> tuple[Any, set[Node]]:
    """Returns the body's results, and the nodes that are new."""
    body = subgraphs.body_of(flow.bodies[0])
    moved = dict(zip(body.graph.find_nodes(op="placeholder"), flow.operands))
    fresh: set[Node] = set()
    for node in body.graph.nodes:
        if _torch.is_tracepoint(node):  # torch forgets to remove these from a region. They return their arguments.
            passed = _torch.map_nodes(node.args, moved.__getitem__)
            moved.update({pick: passed[pick.args[1]] for pick in node.users})
        elif node not in moved and node.op != "output":
            moved[node] = copied = module.graph.node_copy(node, moved.__getitem__)
            fresh.add(copied)
            if node.op == "get_attr":
                names = (f"{node.name}_{number}" for number in itertools.count())
                copied.target = name = next(name for name in names if not hasattr(module, name))
                setattr(module, name, effects.attribute_of(node))
    return _torch.map_nodes(subgraphs.results_of(body), moved.__getitem__), fresh
