"""The `meta` that torch's lowering gives, and that hosts read: `from_node`, `original_aten`, `tensor_meta`."""

from __future__ import annotations

import functools
import operator

import torch
from torch.fx import GraphModule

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
    known: dict[Layout, object] = {}
    with fakes.quietly():
        for node in (node for each in subgraphs.all_modules(module) for node in each.graph.nodes):
            meta, value = node.meta, node.meta.get("val")
            if isinstance(value, _torch.FakeTensor) and value.constant is not None:
                # ExecuTorch's passes would run on the data, in a fake mode of their own.
                meta["val"] = value.detach().requires_grad_(value.requires_grad)
                meta["val"].constant = None
            if node.op != "call_function":
                continue
            if "original_aten" not in meta:
                # torch has decomposed the composite ops before it looks.
                chain = filter(None, (_primitive(step.op) for step in meta.get(DECOMPOSED_FROM, ())))
                picked = node.all_input_nodes[0].meta.get("original_aten") if node.target is operator.getitem else None
                if op := picked or next(chain, None) or _torch.aten_op(node.target):
                    meta["original_aten"] = op
            if "tensor_meta" not in meta and isinstance(value, torch.Tensor) and not value.is_nested:
                if (layout := layout_of(value)) not in known:
                    known[layout] = _torch.tensor_metadata(value)
                meta["tensor_meta"] = known[layout]


@functools.cache
def _primitive(name: str) -> _torch.OpOverload | None:
    op = _torch.aten_op(operator.attrgetter(name)(torch.ops) if name.count(".") == 2 else None)
    return None if op is None or _torch.can_decompose(op) else op
