"""Dropping what nothing needs, as torch's lowering does, but never a call that has an effect."""

from __future__ import annotations

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from refunc import _torch
from refunc.ir.sizes import depends_on_data
from refunc.ops import record, subgraphs
from refunc.ops.dead_code import eliminate_dead_code

MEASURES = (torch.ops.aten.sym_stride.int, torch.ops.aten.sym_storage_offset.default)


def prune(module: GraphModule) -> bool:
    """Erase dead code and repeated sizes, at every depth. Returns whether there were any."""
    modified = False
    for body in list(subgraphs.all_modules(module)):
        _share_sizes(body)
        modified |= eliminate_dead_code(body.graph)
    return modified


def _share_sizes(module: GraphModule) -> None:
    """Sizes that depend on the data stay apart: an assertion on both may be the reason why they count as equal."""
    first: dict[sympy.Basic, Node] = {}
    measuring = measuring_nodes(module.graph)  # They equal a size only for as long as a check of them holds.
    for node in module.graph.nodes:
        size = node.meta.get("val")
        if (
            isinstance(size, torch.SymInt)
            and node not in measuring
            and record.computes_size(node)
            and not depends_on_data(size)
        ):
            earlier = first.setdefault(size.node.expr, node)
            if earlier is not node and not any(map(_torch.is_tracepoint, node.users)):
                node.replace_all_uses_with(earlier, lambda user: user.op != "output")


def measuring_nodes(graph: Graph) -> set[Node]:
    """The queries of strides and offsets, and the arithmetic and the checks on those."""
    found = [node for op in MEASURES for node in graph.find_nodes(op="call_function", target=op)]
    seen = set(found)
    for node in found:
        found += (user for user in node.users if user not in seen and not torch.is_tensor(user.meta.get("val")))
        seen.update(node.users)
    return set(found)
