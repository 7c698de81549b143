"""Moving tensor constants out of subgraphs, where torch.export.save cannot store them."""

from __future__ import annotations

import itertools

import torch
from torch.fx import GraphModule, Node

from refunc.ir.fakes import Fakes
from refunc.ir.layout import layout_of
from refunc.ir.scope import fetch
from refunc.ops import subgraphs


def tensor_attributes(module: GraphModule) -> list[Node]:
    return [n for n in module.graph.find_nodes(op="get_attr") if torch.is_tensor(fetch(module, str(n.target)))]


def hoist_constants(module: GraphModule, fakes: Fakes) -> None:
    """Pass each constant of a subgraph in as one more operand, fetched in `module`."""
    nodes = subgraphs.higher_order_nodes(module)
    used = [subgraphs.body_of(reference) for node in nodes for reference in subgraphs.flow_of(node).bodies]
    for node in nodes:
        flow = subgraphs.flow_of(node)
        bodies = [subgraphs.body_of(reference) for reference in flow.bodies]
        if not flow.takes_more_operands or any(used.count(body) > 1 for body in bodies):
            continue
        for body in bodies:
            hoist_constants(body, fakes)
            constants = tensor_attributes(body)
            names = {str(constant.target) for constant in constants if "." not in str(constant.target)}
            for constant in constants:
                tensor = fetch(body, str(constant.target))
                slots = {sibling: _add_placeholder(sibling, fakes.tensor(layout_of(tensor))) for sibling in bodies}
                constant.replace_all_uses_with(slots[body])
                body.graph.erase_node(constant)
                _add_operand(module, node, tensor, slots[body].meta["val"])
            for name in names:
                delattr(body, name)


def _add_placeholder(body: GraphModule, value: torch.Tensor) -> Node:
    with body.graph.inserting_before(next(node for node in body.graph.nodes if node.op != "placeholder")):
        slot = body.graph.placeholder("constant")
    slot.target, slot.meta["val"] = slot.name, value
    return slot


def _add_operand(module: GraphModule, node: Node, tensor: torch.Tensor, value: torch.Tensor) -> None:
    name = next(name for index in itertools.count() if not hasattr(module, name := f"_constant_{index}"))
    setattr(module, name, tensor)
    with module.graph.inserting_before(node):
        operand = module.graph.create_node("get_attr", name)
    operand.meta["val"] = value
    node.args = subgraphs.with_operand(node, operand)
