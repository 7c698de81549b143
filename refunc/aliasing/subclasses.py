"""Tensor subclasses are not plain memory: a write to one may round, and the tensors inside it alias it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing.regions import Region
from refunc.errors import refusal
from refunc.ir.scope import Placement, Scope

_REMEDY = "Use refunc.export or refunc.backend, which first take it apart into plain tensors."


def check(scope: Scope, regions: Sequence[Region]) -> None:
    """Refuse a write to a subclass, from one, or to a tensor inside one."""
    unusual = (
        node
        for node in scope.position
        if type(node.meta.get("val")) is not _torch.FakeTensor or "example_value" in node.meta
    )
    subclasses = {node: value for node in unusual if _torch.is_subclass(value := _value(scope, node))}
    if not subclasses:
        return
    inside = set().union(*map(_torch.inner_storages, subclasses.values()))
    for region in regions:
        _check_operands(scope, region, subclasses)
        for node in region.nodes:
            if torch.is_tensor(value := _value(scope, node)) and Placement.of(value).allocation in inside:
                reason = f"It writes to `{node}`, which lies inside a tensor subclass."
                raise refusal(region.writes[0], f"{reason} {_REMEDY}")


def _check_operands(scope: Scope, region: Region, subclasses: Mapping[Node, torch.Tensor]) -> None:
    arguments = (operand for write in region.writes for operand in write.all_input_nodes)
    involved = [node for node in (*region.nodes, *arguments) if node in subclasses and not subclasses[node].is_nested]
    if involved and not _is_plainly_sharded(scope, region):
        kind = type(subclasses[involved[0]]).__name__
        reason = f"It involves `{involved[0]}`, a {kind}, whose class decides what a write does."
        raise refusal(region.writes[0], f"{reason} {_REMEDY}")


def _value(scope: Scope, node: Node) -> object:
    return scope.attribute(node) if node.op == "get_attr" else node.meta.get("example_value", node.meta.get("val"))


def _is_plainly_sharded(scope: Scope, region: Region) -> bool:
    """A pointwise write to a whole DTensor does what its variant does, if all its operands are spread alike."""
    tensors = [_value(scope, node) for write in region.writes for node in (write, *write.all_input_nodes)]
    shardings = {_torch.sharding_of(tensor) for tensor in tensors if torch.is_tensor(tensor)}
    ops = [_torch.aten_op(write.target) for write in region.writes]
    pointwise = all(op is not None and torch.Tag.pointwise in op.tags for op in ops)
    return pointwise and len(region.nodes) == len(region.writes) + 1 and len(shardings) == 1 and None not in shardings
