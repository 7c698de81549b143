"""Whether a call can see its operand's strides, and carrying a change of layout forward through a graph.

A fake kernel that accepts a layout is no evidence that the real one is right on it. So a call takes any strides only
if its op is a view or is named in `ops/any_strides`. The fake kernel then says what the result's layout becomes.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import Named
from refunc.aliasing.links import picked
from refunc.aliasing.regions import aliases_of
from refunc.errors import FakeRunError
from refunc.ir import emit
from refunc.ir.fakes import Inferred
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ops import any_strides, effects, traits
from refunc.ops.traits import Trait

aten = torch.ops.aten
JOINS = (aten.cat.default, aten.stack.default)


def takes_any_strides(node: Node) -> bool:
    """Whether the call gives the same values for every layout that its fake kernel accepts."""
    op = _torch.aten_op(node.target)
    if op is aten._assert_tensor_metadata.default:
        return effects.by_name(op, node.args, node.kwargs).get("stride") is None
    if op is None or effects.is_random(op, node.args, node.kwargs):
        return False
    return any_strides.holds_for(op) and int32_row_index(node) is None


def int32_row_index(node: Node) -> Node | None:
    """Before torch 2.16, the CPU kernels read such an index as int64 if it is expanded."""
    op = _torch.aten_op(node.target)
    if op is None or op.overloadpacket not in (aten.gather, aten.scatter_add, aten.scatter_reduce):
        return None
    named: Named = effects.by_name(op, node.args, node.kwargs)
    value = named["index"].meta.get("val")
    is_misread = value is not None and value.dtype is torch.int32 and named["dim"] in (0, -value.dim())
    return named["index"] if is_misread else None


def result_on(scope: Scope, node: Node, info: Callable[[Node], Info]) -> Inferred | None:
    """What the call of an op gives for operands of these layouts. None if it rejects them."""
    op = _torch.aten_op(node.target)
    assert op is not None
    if effects.is_inactive_dropout(op, node.args, node.kwargs):  # On torch 2.13 its fake kernel copies.
        return Inferred(info(node.all_input_nodes[0]), 0)
    try:
        return scope.fakes.infer(op, *_torch.map_nodes((node.args, node.kwargs), info))
    except FakeRunError:
        return None


def has_doubtful_strides(node: Node, info: Callable[[Node], Info]) -> bool:
    """Whether the real kernel may give other strides than the fake one, for operands of these layouts."""
    operands = map(info, node.all_input_nodes) if traits.has(node, Trait.FAKE_STRIDES_DIFFER) else ()
    return not all(layout.is_contiguous for layout in leaves(list(operands), Layout))


def tolerates(scope: Scope, node: Node, changed: Mapping[Node, Layout]) -> bool:
    """Whether the call's results keep their values and strides with these layouts as operands."""

    def info(operand: Node) -> Info:
        return changed.get(operand) or scope.info(operand)

    if not takes_any_strides(node) or has_doubtful_strides(node, info) or has_doubtful_strides(node, scope.info):
        return False
    if any(changes_memory_format(scope.layout(operand), layout) for operand, layout in changed.items()):
        return False
    before, after = result_on(scope, node, scope.info), result_on(scope, node, info)
    if before is None or after is None or before.shares != after.shares:
        return False
    pairs = zip(leaves(before.result, Layout), leaves(after.result, Layout))
    return all(old.same_strides(new) and old.bits == new.bits for old, new in pairs)


def changes_memory_format(old: Layout, new: Layout) -> bool:
    """ExecuTorch keeps this much of a layout, and its kernels reject operands that differ in it."""
    return emit.is_channels_last(old) != emit.is_channels_last(new)


def has_storage_reader(scope: Scope, node: Node) -> bool:
    """Whether some user of the node, or of a view of it, counts from the start of its storage."""
    return any(traits.has(user, Trait.READS_STORAGE) for user in aliases_of(scope).users(node))


class Relayout:
    """New layouts for some nodes and for all that follows theirs, built up one move at a time.

    A subclass says in `adapts` which changes a call can take.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.infos: dict[Node, Info] = {}  # Of the moves that were accepted.
        self.pending: dict[Node, Info] = {}  # Of the move that was last asked about.
        self.changed: dict[Node, list[Node]] = {}  # For each node that it reaches, the operands that it changes.

    def info(self, node: Node) -> Info:
        return self.pending.get(node) or self.infos.get(node) or self.scope.info(node)

    def objector(self, moved: Mapping[Node, Info]) -> Node | None:
        """The first node that could tell the move."""
        self.pending, self.changed = dict(moved), {}
        queue: list[tuple[int, Node]] = []

        def tell_users(node: Node) -> None:
            for user in node.users:
                if user not in self.changed:
                    heapq.heappush(queue, (self.scope.position[user], user))
                self.changed.setdefault(user, []).append(node)

        for node in moved:
            tell_users(node)
        while queue:
            node = heapq.heappop(queue)[1]
            if pick := picked(self.scope, node):
                self.pending[node] = self.info(pick[0])[pick[1]]  # type: ignore[index]
            elif not self.adapts(node, self.changed[node]):
                self.pending = {}
                return node
            if node in self.pending:
                tell_users(node)
        return None

    def adapts(self, node: Node, changed: list[Node]) -> bool:
        """Whether the node can take the new layouts of these operands. If its own changes, that goes in `pending`."""
        raise NotImplementedError

    def accept(self) -> dict[Node, Info]:
        """Adopt the move that was last asked about, and return what it changes."""
        accepted, self.pending = self.pending, {}
        self.infos |= accepted
        return accepted

    def is_unmoved_join(self, node: Node, changed: list[Node]) -> bool:
        """A join is contiguous unless all its pieces are channels-last. Asking it again would cost its width."""
        layouts = leaves([(self.scope.info(piece), self.info(piece)) for piece in changed], Layout)
        return _torch.aten_op(node.target) in JOINS and (
            self.scope.layout(node).rank not in (4, 5) or all(layout.dense.is_contiguous for layout in layouts)
        )
