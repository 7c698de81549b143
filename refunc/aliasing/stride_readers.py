"""Whether a node can tell that its argument has other strides than eager gave it."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing.regions import aliases_of
from refunc.errors import FakeRunError
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ops import effects

aten = torch.ops.aten
STORAGE_READERS = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten._reshape_alias_copy}
STORAGE_READERS |= {aten.sym_storage_offset, aten.storage_offset}
_STRIDE_READERS = {aten.sym_stride, aten.stride, aten.is_contiguous, aten.sym_is_contiguous, aten.is_set_to}
# Their fake strides differ from their real ones, so asking a fake tensor proves nothing.
_UNRELIABLE = {aten.copysign, aten.div, aten.floor_divide, aten.xlogy}
SHAPE_READERS = {
    aten.sym_size, aten.sym_numel, aten._assert_tensor_metadata, aten.empty_like, aten.zeros_like, aten.ones_like,
    aten.full_like, aten.rand_like, aten.randn_like, aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full,
}  # fmt: skip


def packet_of(node: Node) -> _torch.OpOverloadPacket | None:
    """The node's ATen op, or None if it is any other kind of call."""
    op = _torch.aten_op(node.target)
    return op.overloadpacket if op is not None and op.namespace == "aten" else None


def tolerates(scope: Scope, node: Node, changed: Mapping[Node, Layout]) -> bool:
    """Whether the node's results keep their values and strides with these layouts as arguments."""
    op, packet = _torch.aten_op(node.target), packet_of(node)
    if op is None or packet is None or packet in STORAGE_READERS or packet in _STRIDE_READERS:
        return False
    if effects.is_random(op) and "attention" not in op.name():
        return False
    if packet in _UNRELIABLE and op is not aten.div.Tensor:
        return False
    try:
        before = scope.fakes.infer(op, *scope.infos((node.args, node.kwargs)))
        after = scope.fakes.infer(
            op, *_torch.map_nodes((node.args, node.kwargs), lambda n: changed.get(n) or scope.info(n))
        )
    except FakeRunError:
        return False  # It rejects these strides.
    pairs = zip(leaves(before.result, Layout), leaves(after.result, Layout))
    return before.shares == after.shares and all(a.same_strides(b) and a.bits == b.bits for a, b in pairs)


def has_storage_reader(scope: Scope, node: Node) -> bool:
    """Whether some user of the node, or of a view of it, counts from the start of its storage."""
    return any(packet_of(user) in STORAGE_READERS for user in aliases_of(scope).users(node))


def candidates(layout: Layout, unsure: bool) -> list[Layout]:
    """The layouts that a value may really have."""
    return [layout, layout.contiguous, layout.packed(range(layout.rank)[::-1])] if unsure else [layout]
