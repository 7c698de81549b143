"""The drop-in for `ExportedProgram.run_decompositions`."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from . import _torch, effects, subgraphs, tables
from .api import functionalize
from .entries import Table
from .errors import InputError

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
    functional = functionalize(program, decompositions=tables.own_entries(decomp_table))
    _detach_no_grad_results(functional.graph_module)
    for module in subgraphs.all_modules(functional.graph_module):
        _keep_unread_draws(module)
    table = None if decomp_table is None else tables.for_stock_tracer(decomp_table)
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


def _keep_unread_draws(module: GraphModule) -> None:
    """torch drops a draw that nothing reads, which shifts every later one. An assertion counts as a read."""
    read: set[Node] = set()
    later_draws = False
    for node in reversed(list(module.graph.nodes)):
        op = _torch.aten_op(node.target)
        draws = op is not None and effects.is_random(op)
        if node.op == "output" or not read.isdisjoint(node.users):
            read.add(node)
        elif draws and later_draws and torch.is_tensor(value := node.meta["val"]):
            _call_after(node, aten._assert_tensor_metadata.default, None, dtype=value.dtype)
            read.add(node)
        later_draws = later_draws or draws
    module.recompile()


def _call_after(node: Node, op: _torch.OpOverload, value: object, **kwargs: torch.dtype) -> Node:
    with node.graph.inserting_after(node):
        made = node.graph.call_function(op, (node,), dict(kwargs))
    made.meta.update({key: entry for key, entry in node.meta.items() if key != "unbacked_bindings"}, val=value)
    return made
