"""Writes whose result is undefined in eager, or depends on what the graph does not show."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from refunc._torch import OpOverload, OpOverloadPacket, overloads
from refunc.aliasing.storage import Alias
from refunc.errors import Unsupported, op_name
from refunc.ir import overlap
from refunc.ir.emit import expanded
from refunc.ir.lattice import Answer
from refunc.ops import effects

aten = torch.ops.aten
# With scalar arguments, doing these twice to an element is the same as doing them once.
_IDEMPOTENT = {aten.fill_, aten.zero_, aten.relu_, aten.abs_, aten.clamp_, aten.clamp_min_, aten.clamp_max_}
_IDEMPOTENT |= {aten.hardtanh_, aten.floor_, aten.ceil_, aten.round_, aten.trunc_, aten.sign_, aten.copy_}
# Besides those tagged pointwise: each element written depends only on the same element of the operands.
_ELEMENTWISE = {aten.copy_, torch.ops.prims.copy_to, aten.masked_fill_, aten.where, aten.bernoulli_, aten.bernoulli}
# Their kernels allow `out` to be the first argument itself.
_SAFE_IN_PLACE = {aten.cumsum, aten.cumprod, aten.tril, aten.triu, aten.sort, aten._softmax, aten._log_softmax}
_SAFE_IN_PLACE |= {aten.softmax, aten.log_softmax, aten.linalg_cholesky_ex, aten.linalg_inv_ex}


class Use(NamedTuple):
    """A tensor that a call reads or writes."""

    alias: Alias
    argument: str
    position: int | None  # In a list argument.
    written: bool


def check(op: OpOverload, uses: Sequence[Use], one_value: bool) -> bool:
    """Refuse a write that is undefined. Returns whether a foreach op must take its tensors in turn.

    `one_value` says that every operand but the target holds a single number.
    """
    idempotent = one_value and op.overloadpacket in _IDEMPOTENT
    by_storage = collections.defaultdict(list)
    for use in uses:
        by_storage[use.alias.storage].append(use)
        if use.written and not idempotent and overlap.may_overlap_itself(use.alias.layout):
            nodes = (each.node for each in use.alias.path())
            views = [op_name(node.target) for node in nodes if node and node.op == "call_function"]
            raise Unsupported(
                f"It writes through {' -> '.join(reversed(views)) or 'an input'}, whose elements overlap, so the "
                "result depends on the order of the writes. Write one part at a time, or use index_add."
            )
    in_turn = False
    for group in by_storage.values():
        for target, other in itertools.permutations(group, 2):
            if not target.written or not overlap.may_overlap(target.alias.layout, other.alias.layout):
                continue
            if _is_foreach(op) and None not in (target.position, other.position) and target.position != other.position:
                in_turn = True
            elif other.written or not _may_overlap(op, target, other):
                raise Unsupported(
                    f"Its argument `{other.argument}` overlaps the tensor that it writes, so the result "
                    "depends on the order of the writes. Pass a clone as that argument."
                )
    return in_turn


def check_under_transform(op: OpOverload | None, targets: Iterable[Alias]) -> None:
    """Fake values show neither the real strides under vmap, nor which tensors are batched."""
    pointwise = op is not None and _is_pointwise(op) and not effects.signature(op).outs
    if not pointwise or any(each.step for target in targets for each in target.path()):
        raise Unsupported(
            "Under a torch.func transform such as vmap, only a pointwise write to a whole tensor can be "
            "removed exactly. Write it out of place."
        )


def _is_pointwise(op: OpOverload) -> bool:
    stem = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
    related = [op, *overloads(stem)] if isinstance(stem, OpOverloadPacket) else [op]
    return any(torch.Tag.pointwise in each.tags for each in related)


def _is_foreach(op: OpOverload) -> bool:
    return op.overloadpacket.__name__.startswith("_foreach_")


def _may_overlap(op: OpOverload, target: Use, operand: Use) -> bool:
    packet = op.overloadpacket
    written, read = target.alias.layout, operand.alias.layout
    if packet in (aten.fill_, aten.index_fill_, aten.masked_fill_) and read.rank == 0:
        return True  # The kernel takes the number out first.
    if packet in _ELEMENTWISE or _is_foreach(op) or _is_pointwise(op):
        return (
            written.same_elements(read)
            or overlap.order_matters(written, expanded(read, written.size), copying=packet is aten.copy_) is Answer.NO
        )
    # An op that has an in-place form may as well be given its first argument as `out`.
    has_in_place = op.namespace == "aten" and hasattr(aten, f"{packet.__name__}_")
    first = operand.argument == effects.signature(op).names[0]
    return first and (has_in_place or packet in _SAFE_IN_PLACE) and written.same_elements(read)
