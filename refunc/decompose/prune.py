"""Dropping what nothing needs, as torch's lowering does, but never a call that has an effect."""

from __future__ import annotations

import sympy
import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.decompose.defaults import MEASURES
from refunc.ir.commit import Renamed
from refunc.ir.sizes import depends_on_data
from refunc.ops import record, subgraphs
from refunc.ops.recorder import must_run


def prune(module: GraphModule) -> Renamed:
    """Erase dead code and repeated sizes, at every depth."""
    before = [len(each.graph.nodes) for each in subgraphs.all_modules(module)]
    for each in list(subgraphs.all_modules(module)):
        _share_sizes(each)
        for node in reversed(each.graph.nodes):
            if not (node.users or node.op in ("placeholder", "output") or must_stay(node)):
                each.graph.erase_node(node)
    return None if before == [len(each.graph.nodes) for each in subgraphs.all_modules(module)] else {}


def must_stay(node: Node) -> bool:
    """Whether the node matters even if nothing reads its result."""
    if op := _torch.aten_op(node.target):
        return must_run(op, node.args, node.kwargs) or node.is_impure()
    if subgraphs.name_of(node):
        bodies = list(map(subgraphs.body_of, subgraphs.flow_of(node).bodies))
        calls = (each for body in bodies for each in body.graph.nodes if each.op == "call_function")
        return node.is_impure() or (any(map(must_stay, calls)) if bodies else node.meta.get("val") is None)
    return node.op != "get_attr" and node.is_impure()


def _share_sizes(module: GraphModule) -> None:
    """Sizes that depend on the data stay apart: an assertion on both may be the reason why they count as equal."""
    first: dict[sympy.Basic, Node] = {}
    measured: set[Node] = set()  # Strides and offsets equal a size only for as long as a check of them holds.
    for node in module.graph.nodes:
        size = node.meta.get("val")
        if node.target in MEASURES or (measured and not torch.is_tensor(size) and measured & {*node.all_input_nodes}):
            measured.add(node)
        elif isinstance(size, torch.SymInt) and record.computes_size(node) and not depends_on_data(size):
            earlier = first.setdefault(size.node.expr, node)
            if earlier is not node and not any(map(_torch.is_tracepoint, node.users)):
                node.replace_all_uses_with(earlier, lambda user: user.op != "output")
