"""ExecuTorch's edge dialect: a graph that is in it stays in it."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.decompose.engine import Engine
from refunc.decompose.policy import Composites, Policy
from refunc.decompose.table import read_table
from refunc.ir.commit import Renamed
from refunc.ir.fakes import Fakes
from refunc.ir.layout import layout_of
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ops import effects, subgraphs

aten = torch.ops.aten


def is_edge(module: GraphModule) -> bool:
    if "executorch.exir" not in sys.modules:
        return False
    nodes = (node for each in subgraphs.all_modules(module) for node in each.graph.nodes)
    return any(type(node.target).__name__ == "EdgeOpOverload" for node in nodes)


def restore_dialect(scope: Scope) -> Renamed:
    """Turn ATen ops, which the dialect rejects, into edge ops."""
    from executorch.exir.dialects._ops import ops

    def is_aten(node: Node) -> bool:
        return isinstance(node.target, _torch.OpOverload) and node.target.namespace == "aten"

    defaults = read_table(torch.export.default_decompositions())
    table = {op: entry for op, entry in defaults.items() if torch.Tag.core not in op.tags}
    renamed = Engine(Policy(table, Composites.OPENED, only=is_aten)).apply_table(scope)
    for node in (node for each in subgraphs.all_modules(scope.module) for node in each.graph.nodes):
        op: Any = node.target
        if not is_aten(node) or effects.signature(op).written or not leaves(node.meta.get("val"), torch.Tensor):
            continue
        _wrap_numbers(node, ops.edge.aten.full.default, scope.fakes)
        name, overload = op.overloadpacket.__name__, op.__name__.partition(".")[2]
        if op.is_view:
            name = f"{name}_copy"
        if op in (aten.clone.default, aten._to_copy.default):
            _use_dim_order(node, ops.edge.dim_order_ops)
        else:
            node.target = getattr(getattr(ops.edge.aten, name), overload)
    return renamed


def _wrap_numbers(node: Node, full: Any, fakes: Fakes) -> None:
    """Where ATen takes a number for a tensor, the edge dialect wants a tensor of the same dtype."""
    for index, (argument, given) in enumerate(zip(_torch.schema(node.target).arguments, node.args)):  # type: ignore[arg-type]
        if isinstance(argument.type, torch.TensorType) and isinstance(given, int | float):
            like = layout_of(node.all_input_nodes[0].meta["val"])
            dtype = torch.result_type(torch.empty(1, dtype=like.dtype, device="meta"), given)
            with node.graph.inserting_before(node):
                number = node.graph.call_function(full, ([], given), {"dtype": dtype})
            number.meta.update(node.meta, val=fakes.tensor(like.fresh([], dtype)))
            node.update_arg(index, number)


def _use_dim_order(node: Node, dim_order_ops: Any) -> None:
    """The edge dialect spells a memory format as an order of dimensions."""
    cloning = node.target is aten.clone.default
    node.target = (dim_order_ops._clone_dim_order if cloning else dim_order_ops._to_dim_order_copy).default
    options = {name: value for name, value in node.kwargs.items() if name == "dtype"}
    node.kwargs = options | {"dim_order": list(node.meta["val"].dim_order())}
