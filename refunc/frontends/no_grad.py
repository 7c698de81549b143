"""Keeping the gradients of a program with `no_grad` regions right through torch's lowering."""

from __future__ import annotations

from collections.abc import Iterable, Set

import torch
from torch.fx import Node

from refunc.aliasing.graph import AliasGraph
from refunc.decompose.inline import detached
from refunc.ir.scope import Scope, is_input
from refunc.ops import subgraphs


def no_grad_regions(scope: Scope) -> dict[Node, Set[Node]]:
    """Those that gradients may reach, each with the operands that they reach it through."""
    found: dict[Node, Set[Node]] = {}
    tracked = set(scope.grad_inputs) if subgraphs.higher_order_nodes(scope.module) else set()
    for node in scope.position if tracked else ():
        if reached := tracked.intersection(node.all_input_nodes):
            if subgraphs.rule_of(node).inlined and not subgraphs.tracks_grad(scope, node):
                found[node] = reached
            elif node.target is not torch.ops.aten.detach.default:
                tracked.add(node)
    return found


def write_unseen_by_autograd(aliases: AliasGraph, region: Node, tracked: Set[Node]) -> str | None:
    """A write in there leaves its target's gradient as it was, which no `detach` can say."""
    position = aliases.scope.position
    for target in filter(tracked.__contains__, aliases.written(region)):
        readers = (user for node in aliases.component(target) for user in node.users if user.op != "output")
        is_read = any(position[user] > position[region] and region not in user.all_input_nodes for user in readers)
        if is_read or not is_input(aliases.locate(target).root):
            return (
                "torch would differentiate this write under no_grad. Write it out of place, or pass for_runtime=True."
            )
    return None


def detach_results(regions: Iterable[Node]) -> None:
    for region in regions:
        body = subgraphs.body_of(subgraphs.flow_of(region).bodies[0])
        output = body.graph.output_node()
        for result in output.all_input_nodes:
            if result.op != "placeholder" and torch.is_tensor(result.meta.get("val")):
                with body.graph.inserting_before(output):
                    output.replace_input_with(result, detached(result))
