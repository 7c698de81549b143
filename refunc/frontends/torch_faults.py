"""The writes that torch's own functionalization gets wrong without an error."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing.graph import AliasGraph
from refunc.ir import overlap
from refunc.ir.layout import Layout
from refunc.ops import effects

aten = torch.ops.aten
# Their inverses lose what lies outside the view.
_LOSSY_VIEWS = {aten.unfold}
# Their results depend on the strides of a storage, which torch does not keep past a write.
_STRIDED = {aten.as_strided, aten.as_strided_, aten.as_strided_scatter, aten.as_strided_copy, aten.resize_}


def faults(aliases: AliasGraph, writes: Sequence[Node]) -> Iterator[tuple[Node, str]]:
    """Each write of a graph of plain ops that torch would get wrong, with the reason."""
    for component in aliases.components(writes):
        own = sorted(component.intersection(writes), key=aliases.scope.position.__getitem__)
        for node in own:
            op = _torch.aten_op(node.target)
            if op is not None and not effects.signature(op).metadata:
                found = (_fault(aliases, node, op, target) for target in aliases.written(node))
                yield from ((node, fault) for fault in found if fault)
        if fault := _storage_fault(aliases, component, own):
            yield own[0], fault


def _packet(node: Node) -> object:
    op = _torch.aten_op(node.target)
    return op and op.overloadpacket


def _fault(aliases: AliasGraph, node: Node, op: OpOverload, target: Node) -> str | None:
    layout = aliases.scope.info(target)
    if not isinstance(layout, Layout) or layout.opaque is not None:
        return None
    location = aliases.locate(target)
    if any(_packet(view) in _LOSSY_VIEWS for view in location.views):
        return "torch zeroes the elements that `unfold` skips. Write to a slice instead."
    if overlap.may_overlap_itself(layout) or any(_repeats(aliases, view) for view in location.views):
        return "It writes through elements that overlap, which torch adds up. Write one part at a time."
    if effects.is_random(op) and not layout.is_contiguous:
        return "torch draws other numbers for a tensor with these strides. Draw into a contiguous one."
    others = [each for each in node.all_input_nodes if isinstance(aliases.scope.info(each), Layout)]
    if effects.signature(op).outs and _accumulates_wider(aliases, op, layout, others):
        return "torch computes it in the dtype of the operand, not of `out`. Cast the operand first."
    for other in others:
        place, own = aliases.locate(other), aliases.scope.layout(other)
        shared = other is not target and place.allocation == location.allocation and overlap.may_overlap(layout, own)
        if shared and (other in aliases.written(node) or not layout.same_elements(own)):
            return "An operand overlaps the tensor that it writes, and torch reads the old values. Pass a clone."
    return None


def _repeats(aliases: AliasGraph, view: Node) -> bool:
    layout = aliases.scope.info(view)
    return isinstance(layout, Layout) and overlap.may_overlap_itself(layout)


def _accumulates_wider(aliases: AliasGraph, op: OpOverload, out: Layout, operands: Sequence[Node]) -> bool:
    return "dtype" in effects.signature(op).names and any(aliases.scope.layout(n).dtype != out.dtype for n in operands)


def _storage_fault(aliases: AliasGraph, component: set[Node], writes: Sequence[Node]) -> str | None:
    position = aliases.scope.position
    for node in component:
        op = _torch.aten_op(node.target)
        if op is not None and not _torch.declares_aliasing(op) and node not in writes:
            for source in aliases.sources(node):
                if _is_used_otherwise(aliases, source, node):
                    return f"torch takes the result of {op} for a copy, though it is a view. Use `view` instead."
    readers = {user for node in component for user in node.users if position[user] > position[writes[0]]}
    if any(_packet(node) in _STRIDED for node in component | readers) and not _keeps_strides(aliases, component):
        return "torch does not keep the strides that `as_strided` depends on here. Use slices instead."
    return None


def _is_used_otherwise(aliases: AliasGraph, source: Node, view: Node) -> bool:
    root = aliases.locate(source).root
    return root in aliases.scope.inputs or len(source.users) > 1 or source is not root


def _keeps_strides(aliases: AliasGraph, component: set[Node]) -> bool:
    layouts = [aliases.scope.info(node) for node in component if _packet(node) not in _STRIDED]
    roots = [aliases.scope.info(node) for node in component if not aliases.sources(node)]
    in_order = all(each.dense.is_contiguous for each in layouts if isinstance(each, Layout))
    return in_order and all(each.is_contiguous and each.offset == 0 for each in roots if isinstance(each, Layout))
