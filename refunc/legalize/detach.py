"""For a backend without `detach`: no other op stops a gradient, so it can go only where there is none to stop."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.ir.nested import leaves
from refunc.ir.scope import fetch
from refunc.legalize.weights import Weights
from refunc.ops import subgraphs, traits
from refunc.ops.traits import Trait

aten = torch.ops.aten


def stops_gradients(op: object) -> bool:
    """The mark that export leaves for a custom gradient counts too: it raises where a gradient reaches it."""
    return op is aten.detach.default or traits.has(op, Trait.MARKS_GRADIENT)


def is_detach(node: Node) -> bool:
    return stops_gradients(_torch.aten_op(node.target))


def drop_idle_detaches(module: GraphModule, weights: Weights, is_lacking: Callable[[Node], bool]) -> bool:
    modified = False
    for body in subgraphs.all_modules(module):
        if lacking := [node for node in body.graph.nodes if is_detach(node) and is_lacking(node)]:
            passed = _tracked(body, weights) & _flowing_out(body)
            for node in itertools.filterfalse(passed.__contains__, lacking):
                _drop(node)
                modified = True
    return modified


def _tracked(body: GraphModule, weights: Weights) -> set[Node]:
    """Any floating input may come to require a gradient. A weight does only if it does now."""
    inputs = {slot: weights.tensors.get(slot) for slot in body.graph.find_nodes(op="placeholder")}
    inputs |= {node: fetch(body, str(node.target)) for node in body.graph.find_nodes(op="get_attr")}
    sources = (node for node, tensor in inputs.items() if tensor is None or getattr(tensor, "requires_grad", False))
    return _reached(
        sources, lambda node: () if node.target is aten.detach.default else filter(_reads_values, node.users)
    )


def _flowing_out(body: GraphModule) -> set[Node]:
    """A `detach` does not end this walk, or each of two in a row would excuse the other."""
    ends = [node for node in body.graph.nodes if node.op == "output" or node.target is aten.copy_.default]
    results = (operand for end in ends for operand in end.all_input_nodes)
    return _reached(results, lambda node: node.all_input_nodes if _reads_values(node) else ())


def _reads_values(node: Node) -> bool:
    return not traits.has(node, Trait.READS_SHAPE_ONLY)


def _reached(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """By way of floating tensors alone."""
    found, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in found and _may_have_gradient(node):
            found.add(node)
            pending += neighbours(node)
    return found


def _may_have_gradient(node: Node) -> bool:
    tensors = leaves(node.meta.get("val"), torch.Tensor)
    return "val" not in node.meta or any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)


def _drop(node: Node) -> None:
    if any(user.op == "output" for user in node.users):  # A signature knows each output by a node of its own.
        node.target, node.args = aten.alias.default, node.args[:1]
    else:
        node.replace_all_uses_with(node.all_input_nodes[0])
        node.graph.erase_node(node)
