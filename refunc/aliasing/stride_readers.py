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
from refunc.ops import effects, traits
from refunc.ops.traits import Trait

aten = torch.ops.aten


def packet_of(node: Node) -> _torch.OpOverloadPacket | None:
    """The node's ATen op, or None if it is any other kind of call."""
    op = _torch.aten_op(node.target)
    return op.overloadpacket if op is not None and op.namespace == "aten" else None


def minds_strides(node: Node) -> bool:
    """Whether the values that a call gives may depend on the strides of its arguments."""
    op = _torch.aten_op(node.target)
    if (
        op is None
        or op.namespace != "aten"
        or traits.has(op, Trait.READS_STORAGE)
        or traits.has(op, Trait.READS_STRIDES)
    ):
        return True
    return effects.is_random(op) and "attention" not in op.name()


def tolerates(scope: Scope, node: Node, changed: Mapping[Node, Layout]) -> bool:
    """Whether the node's results keep their values and strides with these layouts as arguments."""
    op = _torch.aten_op(node.target)
    if op is None or minds_strides(node) or traits.has(op, Trait.FAKE_STRIDES_DIFFER):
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
    return any(traits.has(user, Trait.READS_STORAGE) for user in aliases_of(scope).users(node))


def candidates(layout: Layout, unsure: bool) -> list[Layout]:
    """The layouts that a value may really have."""
    return [layout, layout.contiguous, layout.packed(range(layout.rank)[::-1])] if unsure else [layout]
