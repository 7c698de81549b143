"""Keeping the gradients of a program with `detach` or `no_grad` regions right through torch's tables and lowering."""

from __future__ import annotations

from collections.abc import Iterable, Set

import torch
from torch.fx import GraphModule, Node

from refunc.aliasing.graph import AliasGraph
from refunc.decompose.inline import detached
from refunc.decompose.table import Table, is_stock
from refunc.ir.scope import Scope, is_input
from refunc.ops import subgraphs, traits
from refunc.ops.selection import Selector
from refunc.ops.traits import Trait
from refunc.tracing.custom_gradients import CUSTOM_GRADIENT

_DETACH = torch.ops.aten.detach.default


def _tracked_operands(scope: Scope) -> dict[Node, Set[Node]]:
    """For each node that gradients may reach, the operands that they reach it through."""
    found: dict[Node, Set[Node]] = {}
    tracked = set(scope.grad_inputs)
    for node in scope.position if tracked else ():
        if (reached := tracked.intersection(node.all_input_nodes)) and not traits.has(node, Trait.READS_SHAPE_ONLY):
            found[node] = reached
            if node.target is not _DETACH and not _is_no_grad_region(scope, node) and _may_have_floats(node):
                tracked.add(node)
    return found


def _is_no_grad_region(scope: Scope, node: Node) -> bool:
    return subgraphs.rule_of(node).inlined and not subgraphs.tracks_grad(scope, node)


def _may_have_floats(node: Node) -> bool:
    value = node.meta.get("val")
    return not torch.is_tensor(value) or value.is_floating_point() or value.is_complex()


def no_grad_regions(scope: Scope) -> dict[Node, Set[Node]]:
    """Those that gradients may reach, each with the operands that they reach it through."""
    reached = _tracked_operands(scope) if subgraphs.higher_order_nodes(scope.module) else {}
    return {node: operands for node, operands in reached.items() if _is_no_grad_region(scope, node)}


def all_but_gradient_stops() -> Selector:
    """Every node but a `detach`, or the mark of a custom gradient, that a gradient reaches.

    torch's table makes each an `alias`, which lets the gradient pass.
    """
    stops: dict[Node, bool] = {}

    def selects(node: Node) -> bool:
        if _is_stop(node) and node not in stops:
            assert node.graph.owning_module is not None
            reached = _tracked_operands(Scope(node.graph.owning_module))
            stops.update({call: call in reached for call in filter(_is_stop, node.graph.nodes)})
        return not stops.get(node)

    return selects


def keeping_detach(module: GraphModule, table: Table | None) -> Table | None:
    """The table for torch's own method, without its `detach` if a gradient reaches one."""
    selects = all_but_gradient_stops()
    if all(selects(node) for body in subgraphs.all_modules(module) for node in body.graph.nodes):
        return table
    decomps = (torch.export.default_decompositions() if table is None else table).items()
    return {op: decomp for op, decomp in decomps if not (op is _DETACH and is_stock(op, decomp))}


def _is_stop(node: Node) -> bool:
    return node.target is _DETACH or node.target is CUSTOM_GRADIENT


def marks_as_copies(scope: Scope) -> bool:
    """Core ATen's `copy` has no derivative, so it refuses a backward pass too, if its operand has a gradient."""
    marks = scope.graph.find_nodes(op="call_function", target=CUSTOM_GRADIENT)
    reached = _tracked_operands(scope) if marks else {}
    marks = [node for node in marks if node.args[0] in reached.get(node, ())]
    for mark in marks:
        mark.target, mark.args = torch.ops.aten.copy.default, (mark.args[0], mark.args[0])
        mark.meta["val"] = scope.fakes.tensor(scope.layout(mark))
    return bool(marks)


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
