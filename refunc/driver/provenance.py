"""The `meta` that torch's lowering gives, and that hosts read: `from_node`, `original_aten`, `tensor_meta`."""

from __future__ import annotations

import functools
import operator

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.decompose.fragments import DECOMPOSED_FROM
from refunc.ir.fakes import Fakes
from refunc.ir.layout import Layout, layout_of
from refunc.ops import subgraphs


def point_back(copied: GraphModule, original: GraphModule) -> None:
    """Let each call of a fresh copy name the caller's node. New nodes inherit that, like the rest of their `meta`."""
    for own, theirs in zip(subgraphs.all_modules(copied), subgraphs.all_modules(original)):
        for node, source in zip(own.graph.nodes, theirs.graph.nodes):
            if node.op.startswith("call"):
                node.meta["from_node"] = [_torch.node_source(source, "refunc.run_decompositions")]


def complete(module: GraphModule, fakes: Fakes) -> None:
    """Give `original_aten` and `tensor_meta` to the calls that lack them, and take the data out of `val`."""
    for node in (node for body in subgraphs.all_modules(module) for node in body.graph.nodes):
        meta, value = node.meta, node.meta.get("val")
        if isinstance(value, _torch.FakeTensor) and value.constant is not None:
            # ExecuTorch's passes would run on the data, in a fake mode of their own.
            meta["val"] = value.detach().requires_grad_(value.requires_grad)
            meta["val"].constant = None
        if node.op == "call_function" and "original_aten" not in meta and (op := _original_aten(node)):
            meta["original_aten"] = op
    add_tensor_meta(module, fakes, "call_function")


def add_tensor_meta(module: GraphModule, fakes: Fakes, *kinds: str) -> None:
    """To the nodes of these kinds that lack it."""
    known: dict[tuple[Layout, bool], object] = {}
    with fakes.quietly():
        for node in (node for body in subgraphs.all_modules(module) for node in body.graph.nodes if node.op in kinds):
            value = node.meta.get("val")
            if "tensor_meta" not in node.meta and isinstance(value, torch.Tensor) and not value.is_nested:
                if (key := (layout_of(value), value.requires_grad)) not in known:
                    known[key] = _torch.tensor_metadata(value)
                node.meta["tensor_meta"] = known[key]


def _original_aten(node: Node) -> _torch.OpOverload | None:
    """The first op on the node's lowering that is not composite, as torch decomposes those before it looks."""
    chain = filter(None, (_primitive(step.op) for step in node.meta.get(DECOMPOSED_FROM, ())))
    picked = node.all_input_nodes[0].meta.get("original_aten") if node.target is operator.getitem else None
    return picked or next(chain, None) or _torch.aten_op(node.target)


@functools.cache
def _primitive(name: str) -> _torch.OpOverload | None:
    op = _torch.aten_op(operator.attrgetter(name)(torch.ops) if name.count(".") == 2 else None)
    return None if op is None or _torch.can_decompose(op) else op
