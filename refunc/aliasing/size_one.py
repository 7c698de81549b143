"""Tensors whose traced shape is wrong when a dynamic size is 1.

torch traces as if a dynamic size were at least 2, but its programs accept 1. There, `x.squeeze(0)` loses a dimension,
and `x[:2]` has one row. Each view step names the sizes that do this to it; this module follows them through the graph.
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
    sizes = [cause.size for operand in node.all_input_nodes for cause in found.get(operand, {}).values() if cause.shown]
    return [] if not sizes or _has_a_shape_of_its_own(scope, node) else sizes


def squeezed_before_writes(scope: Scope, storages: Sequence[Storage]) -> Iterator[tuple[torch.SymInt, Node]]:
    """A `squeeze` of a dynamic size changes the rank of what follows it, and most steps are made for one rank."""
    squeezes = [node for op in view_rules.SQUEEZES for node in scope.graph.find_nodes(op="call_function", target=op)]
    written = [storage for storage in storages if storage.writes] if squeezes else []
    causes = [*_squeezes_into(scope, written), *_squeezes_within(scope, written, squeezes)]
    distinct = {cause.size.node.expr: cause for cause in causes if cause.node.target in view_rules.SQUEEZES}
    return ((cause.size, cause.node) for cause in distinct.values())


def _squeezes_into(scope: Scope, storages: Sequence[Storage]) -> Iterator[_Cause]:
    """Those that decide the rank of a storage's base."""
    owners = (storage.owner for storage in storages if storage.stepped)
    return (cause for owner in owners for cause in _causes(scope).get(owner, {}).values())


def _squeezes_within(scope: Scope, storages: Sequence[Storage], squeezes: Sequence[Node]) -> Iterator[_Cause]:
    """Those that are views of a storage."""
    owners = {storage.owner for storage in storages if storage.shaped_by_example}
    views = (node for node in squeezes if owners and aliases_of(scope).locate(node).root in owners)
    return (cause for node in views for cause in _own(scope, node))


def _causes(scope: Scope) -> Mapping[Node, _Causes]:
    if _causes not in scope.cache:
        found = scope.cache[_causes] = {}
        for node in scope.position if scope.fakes.has_symbols else ():
            causes = [cause for operand in node.all_input_nodes for cause in found.get(operand, {}).values()]
            if causes and _has_a_shape_of_its_own(scope, node):
                causes = []
            elif any(cause.shown for cause in causes) and not _follows_shapes(scope, node):
                causes = [cause._replace(shown=False) for cause in causes]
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
