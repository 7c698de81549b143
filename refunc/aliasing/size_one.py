"""The tensors that have another shape than was traced if a dynamic size is 1, which torch's programs let it be."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing import view_or_copy
from refunc.aliasing.regions import aliases_of
from refunc.ir.scope import Scope
from refunc.ir.sizes import Int, depends_on_data, may_be_one
from refunc.ops import view_rules

aten = torch.ops.aten
# The shape of their results does not follow that of their arguments.
FIXED_RANK = {"view", "reshape", "_unsafe_view", "sym_size", "item", "new_empty", "new_zeros", "new_ones", "new_full"}


def deciding_sizes(scope: Scope, node: Node) -> Sequence[torch.SymInt]:
    """The sizes at which a `squeeze` drops one more dimension, or a slice comes out shorter."""
    sizes: list[Int] = []
    if node.target in view_rules.SQUEEZES:
        parent = scope.layout(node.all_input_nodes[0])
        dims = view_rules.squeezed_dims(parent, *scope.infos(node.args[1:]), **scope.infos(node.kwargs))
        sizes = [parent.size[dim] for dim in dims]
    elif node.target is aten.slice.Tensor:
        pairs = zip(scope.layout(node.all_input_nodes[0]).size, scope.layout(node).size)
        sizes = [whole for whole, part in pairs if type(part) is int and part > 1]
    return [n for n in sizes if isinstance(n, torch.SymInt) and not depends_on_data(n) and may_be_one(n)]


def misshapen(scope: Scope) -> Mapping[Node, Sequence[torch.SymInt]]:
    """Those calls, and the views and pointwise calls that follow them, each with the sizes that decide."""
    if misshapen not in scope.cache:
        found = scope.cache[misshapen] = {}
        for node in scope.position if scope.fakes.has_symbols else ():
            sizes = [n for each in node.all_input_nodes for n in found.get(each, ())]
            sizes = sizes if sizes and _follows_shapes(scope, node) else []
            if "val" in node.meta and (sizes := [*sizes, *deciding_sizes(scope, node)]):
                found[node] = list({n.node.expr: n for n in sizes}.values())
    return scope.cache[misshapen]


def _follows_shapes(scope: Scope, node: Node) -> bool:
    op = _torch.aten_op(node.target)
    follows = (op is not None and torch.Tag.pointwise in op.tags) or bool(aliases_of(scope).sources(node))
    return follows and not has_a_shape_of_its_own(scope, node)


def has_a_shape_of_its_own(scope: Scope, node: Node) -> bool:
    stem = view_or_copy.stem_of(node)
    return stem in FIXED_RANK or (stem == "flatten" and scope.layout(node).rank == 1)
