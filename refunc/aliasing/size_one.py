"""The tensors that have another shape than was traced if a dynamic size is 1, which torch's programs let it be.

Each step says which sizes decide its own shape. This module carries that through the graph.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import sympy
import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing.regions import aliases_of
from refunc.aliasing.storage import Storage
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ir.sizes import depends_on_data
from refunc.ops import traits, view_rules
from refunc.ops.steps import Step
from refunc.ops.traits import Trait


class _Cause(NamedTuple):
    size: torch.SymInt
    node: Node  # The `squeeze` that drops one more dimension, or the slice that comes out shorter.
    shown: bool  # Only views and pointwise calls lie in between, so the tensor at hand has that very shape.


_Causes = dict[tuple[sympy.Expr, bool, bool], _Cause]  # One of each kind, so that they do not pile up.


def deciding_arguments(scope: Scope, node: Node) -> list[torch.SymInt]:
    """The sizes at which an argument has another shape, and the node's result follows it."""
    found = _causes(scope)
    sizes = [cause.size for each in node.all_input_nodes for cause in found.get(each, {}).values() if cause.shown]
    return [] if not sizes or _has_a_shape_of_its_own(scope, node) else sizes


def squeezed_before_writes(scope: Scope, storages: Sequence[Storage]) -> Iterator[tuple[torch.SymInt, Node]]:
    """A `squeeze` of a dynamic size changes the rank of what follows it, and most steps are made for one rank."""
    squeezes = [node for op in view_rules.SQUEEZES for node in scope.graph.find_nodes(op="call_function", target=op)]
    written = [storage for storage in storages if storage.writes] if squeezes else []
    ranked = {storage.owner for storage in written if storage.shaped_by_example}
    causes = [each for storage in written if storage.stepped for each in _causes(scope).get(storage.owner, {}).values()]
    causes += (c for n in squeezes if ranked and aliases_of(scope).locate(n).root in ranked for c in _own(scope, n))
    distinct = {each.size.node.expr: each for each in causes if each.node.target in view_rules.SQUEEZES}
    return ((each.size, each.node) for each in distinct.values())


def _causes(scope: Scope) -> Mapping[Node, _Causes]:
    if _causes not in scope.cache:
        found = scope.cache[_causes] = {}
        for node in scope.position if scope.fakes.has_symbols else ():
            causes = [cause for each in node.all_input_nodes for cause in found.get(each, {}).values()]
            if causes and _has_a_shape_of_its_own(scope, node):
                causes = []
            elif any(each.shown for each in causes) and not _follows_shapes(scope, node):
                causes = [each._replace(shown=False) for each in causes]
            if causes := [*causes, *_own(scope, node)]:
                found[node] = {(c.size.node.expr, c.node.target in view_rules.SQUEEZES, c.shown): c for c in causes}
    return scope.cache[_causes]


def _own(scope: Scope, node: Node) -> list[_Cause]:
    if "val" not in node.meta or (
        node.target is not torch.ops.aten.slice.Tensor and node.target not in view_rules.SQUEEZES
    ):
        return []
    parent = scope.layout(node.all_input_nodes[0])
    if parent.static:
        return []
    args, kwargs = scope.infos((node.args[1:], node.kwargs))
    steps = leaves(view_rules.RULES[node.target](parent, scope.info(node), *args, **kwargs), Step)
    sizes = (n for step in steps for n in step.deciding_sizes(parent))
    return [_Cause(n, node, True) for n in sizes if isinstance(n, torch.SymInt) and not depends_on_data(n)]


def _follows_shapes(scope: Scope, node: Node) -> bool:
    op = _torch.aten_op(node.target)
    return (op is not None and torch.Tag.pointwise in op.tags) or bool(aliases_of(scope).sources(node))


def _has_a_shape_of_its_own(scope: Scope, node: Node) -> bool:
    return traits.has(node, Trait.FIXED_RANK) or (traits.has(node, Trait.RESHAPES) and scope.layout(node).rank == 1)
