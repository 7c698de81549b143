"""The drop-in for `ExportedProgram.run_decompositions`."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from refunc.decompose.table import Table
from refunc.driver.run import functionalize
from refunc.errors import InputError
from refunc.frontends import tracer_tables
from refunc.ops import subgraphs

aten = torch.ops.aten


def run_decompositions(
    program: ExportedProgram, decomp_table: Table | None = None, decompose_custom_triton_ops: bool = False
) -> ExportedProgram:
    """Drop-in for `ExportedProgram.run_decompositions` whose table may hold in-place code.

    refunc removes the writes and applies the caller's own entries. torch then lowers a program that
    is already functional, so the result has the form that its method gives.
    """
    if not isinstance(program, ExportedProgram):
        raise InputError(f"expected an ExportedProgram; got {type(program).__name__}")
    functional = functionalize(program, decompositions=tracer_tables.own_entries(decomp_table))
    _detach_no_grad_results(functional.graph_module)
    _keep_unread_draws(functional.graph_module, subgraphs.results_of(functional.graph_module), later_draws=False)
    table = None if decomp_table is None else tracer_tables.for_stock_tracer(decomp_table)
    return functional.run_decompositions(table, decompose_custom_triton_ops)


def _detach_no_grad_results(module: GraphModule) -> None:
    """torch inlines a no_grad region and forgets it, so gradients would flow through its results."""
    slots = module.graph.find_nodes(op="placeholder")
    tracked = {slot for slot in slots if getattr(slot.meta.get("val"), "requires_grad", False)}
    for node in module.graph.nodes:
        if tracked.isdisjoint(node.all_input_nodes):
            continue
        if subgraphs.name_of(node) == "wrap_with_set_grad_enabled" and not node.args[0]:
            body = subgraphs.body_of(node.args[1])
            output = body.graph.output_node()
            output.args = map_arg(output.args, _detached)
            body.recompile()
        else:
            tracked.add(node)


def _detached(result: Node) -> Node:
    if result.op == "placeholder" or not torch.is_tensor(result.meta.get("val")):
        return result
    return _call_after(result, aten.detach.default, result.meta["val"])


def _keep_unread_draws(module: GraphModule, results_read: list[Any], later_draws: bool) -> None:
    """torch drops a draw that nothing reads, which shifts every later one. An assertion counts as a read."""
    read = {each for each in results_read if isinstance(each, Node)}
    for node in reversed(list(module.graph.nodes)):
        if not read.isdisjoint(node.users):
            read.add(node)
        if not subgraphs.draws(node):
            continue
        flow = subgraphs.flow_of(node)
        for body in map(subgraphs.body_of, flow.bodies):
            results = subgraphs.results_of(body)
            if flow.runs is subgraphs.Runs.ONCE:  # torch inlines it.
                results = [results[user.args[1]] for user in node.users if user in read]  # type: ignore[index]
            _keep_unread_draws(body, results, later_draws or flow.runs is subgraphs.Runs.REPEATEDLY)
        if later_draws:
            if node not in read and flow.runs is not subgraphs.Runs.ONCE:
                _assert_on(node)
            read.add(node)
        later_draws = True
    module.recompile()


def _assert_on(node: Node) -> None:
    value = node.meta["val"]
    if isinstance(value, list | tuple) and value:
        node, value = _call_after(node, operator.getitem, value[0], 0), value[0]
    if torch.is_tensor(value):
        _call_after(node, aten._assert_tensor_metadata.default, None, dtype=value.dtype)


def _call_after(node: Node, op: Any, value: object, *args: int, **kwargs: torch.dtype) -> Node:
    with node.graph.inserting_after(node):
        made = node.graph.call_function(op, (node, *args), dict(kwargs))
    made.meta.update({key: entry for key, entry in node.meta.items() if key != "unbacked_bindings"}, val=value)
    return made
