"""ExecuTorch's edge dialect: a graph that is in it stays in it."""

from __future__ import annotations

import sys

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from refunc import _torch
from refunc.decompose.engine import Engine
from refunc.decompose.policy import Composites, Policy
from refunc.decompose.table import Decomposition, Operator, read_table
from refunc.ir.fakes import Fakes
from refunc.ir.layout import Layout, layout_of
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ops import effects, subgraphs

aten = torch.ops.aten
# With dim order on, the dialect spells a memory format as an order of dimensions.
_DIM_ORDER_OPS = {
    aten.clone.default: "_clone_dim_order",
    aten._to_copy.default: "_to_dim_order_copy",
    aten.empty.memory_format: "_empty_dim_order",
}


def is_edge(module: GraphModule) -> bool:
    return "executorch.exir" in sys.modules and any(map(_torch.is_edge_call, _nodes(module)))


def restore_dialect(scope: Scope) -> None:
    """Turn ATen ops, which the dialect rejects, into edge ops."""
    defaults = read_table(torch.export.default_decompositions())
    table: dict[Operator, Decomposition] = {
        op: decomposition
        for op, decomposition in defaults.items()
        if isinstance(op, _torch.OpOverload) and torch.Tag.core not in op.tags
    }
    uses_dim_order = _uses_dim_order(scope.module)
    Engine(Policy(table, Composites.DECOMPOSED, only=_is_aten)).apply_table(scope)
    for node in filter(_is_aten, _nodes(scope.module)):
        op = _torch.aten_op(node.target)
        if op is None or effects.signature(op).written or not leaves(node.meta.get("val"), torch.Tensor):
            continue
        _wrap_numbers(node, op, scope.fakes)
        if op not in _DIM_ORDER_OPS or uses_dim_order is False:
            name, _, overload = op.__name__.partition(".")
            node.target = _torch.edge_op("aten", f"{name}_copy" if op.is_view else name, overload)
        elif uses_dim_order or not _spell_either_way(node, scope.fakes):
            options = {name: value for name, value in node.kwargs.items() if name == "dtype"}
            node.target = _torch.edge_op("dim_order_ops", _DIM_ORDER_OPS[op])
            node.kwargs = options | {"dim_order": list(node.meta["val"].dim_order())}


def _nodes(module: GraphModule) -> list[Node]:
    return [node for body in subgraphs.all_modules(module) for node in body.graph.nodes]


def _is_aten(node: Node) -> bool:
    return isinstance(node.target, _torch.OpOverload) and node.target.namespace == "aten"


def _uses_dim_order(module: GraphModule) -> bool | None:
    """A pass is not told, and the verifier takes only one spelling. None if no op of the graph shows which."""
    for node in filter(_torch.is_edge_call, _nodes(module)):
        op = _torch.aten_op(node.target)
        if op is not None and (op.namespace == "dim_order_ops" or op in _DIM_ORDER_OPS):
            return op.namespace == "dim_order_ops"
    return None


def _spell_either_way(node: Node, fakes: Fakes) -> bool:
    """Use `full` and `copy`, which both verifiers take. A new order of dimensions has no such spelling."""
    result = layout_of(node.meta["val"])
    if node.target is aten.empty.memory_format:
        if result.is_contiguous:
            node.target, node.args, node.kwargs = (
                _torch.edge_op("aten", "full"),
                (node.args[0], 0),
                {"dtype": result.dtype},
            )
        return result.is_contiguous
    source = node.all_input_nodes[0]
    if layout_of(source.meta["val"]).order != result.order:
        return False
    blank = _constant_before(node, "full_like", (source, 0), result, fakes)
    node.target, node.args, node.kwargs = _torch.edge_op("aten", "copy"), (blank, source), {}
    return True


def _wrap_numbers(node: Node, op: _torch.OpOverload, fakes: Fakes) -> None:
    """Where ATen takes a number for a tensor, the edge dialect wants a tensor of the same dtype."""
    for index, (argument, given) in enumerate(zip(_torch.schema(op).arguments, node.args)):
        if isinstance(argument.type, torch.TensorType) and isinstance(given, int | float):
            like = layout_of(node.all_input_nodes[0].meta["val"])
            dtype = torch.result_type(torch.empty(1, dtype=like.dtype, device="meta"), given)
            node.update_arg(index, _constant_before(node, "full", ([], given), like.fresh([], dtype), fakes))


def _constant_before(node: Node, factory: str, args: tuple[Argument, ...], layout: Layout, fakes: Fakes) -> Node:
    with node.graph.inserting_before(node):
        made = node.graph.call_function(_torch.edge_op("aten", factory), args, {"dtype": layout.dtype})
    made.meta.update(node.meta, val=fakes.tensor(layout))
    return made
