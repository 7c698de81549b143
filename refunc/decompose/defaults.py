"""The decompositions that stand in where the caller gives none. Each is looked up when its op is met."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from refunc import _torch
from refunc._torch import OpOverload
from refunc.decompose.table import Decomposition
from refunc.ir.emit import inverse_order
from refunc.ir.layout import layout_of
from refunc.ir.sizes import Int, same
from refunc.ops import effects
from refunc.simplify.prune import MEASURES

aten = torch.ops.aten

# torch decomposes them to the example's strides, which a check of those would then not check, or to themselves.
QUERIES = (*MEASURES, aten.sym_size.int)


def like_torch(op: OpOverload, *, whole_table: bool, triton_ops: bool) -> list[Decomposition]:
    """What `run_decompositions` does with an op that the caller's table lacks.

    It alknown decomposes the composite ops that may alias or write. With `whole_table` it applies its default table.
    """
    if op in (aten.lift_fresh_copy.default, aten._embedding_bag_forward_only.default) or (
        whole_table and op is aten.fill.Tensor
    ):
        return [_OWN[op]]
    if op in QUERIES:
        return []
    decomp = _torch.triton_body(op) if triton_ops and _torch.is_triton_op(op) else None
    if decomp is None and not effects.signature(op).written:  # Writes are removed before torch's decompositions apply.
        if _torch.can_decompose(op) and not _torch.is_preservable(op):
            decomp = _torch.composite_decomp(op)
        elif whole_table:
            decomp = _torch.default_decomp(op)
    return [] if decomp is None else [decomp]


@functools.cache
def all_known(op: OpOverload) -> list[Decomposition]:
    """All that is known of how to lower an op, best first."""
    if effects.signature(op).written:
        return []
    # No tracer calls what is registered for a composite op, and some, such as `nll_loss`, take other arguments.
    registered = None if _torch.is_composite(op) else _torch.registered_decomp(op)
    known = (_OWN.get(op), _torch.default_decomp(op), _torch.composite_decomp(op), registered)
    return list(dict.fromkeys(filter(None, known)))


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.device, target.dtype).expand(target.shape).clone(memory_format=torch.contiguous_format)


def _slice_scatter(
    whole: Tensor, part: Tensor, dim: int = 0, start: Int | None = None, end: Int | None = None, step: Int = 1
) -> Tensor:
    """torch's own gathers every element through a mask."""
    if not same(step, 1):
        return NotImplemented
    before = aten.slice(whole, dim, 0, 0 if start is None else start)
    after = aten.slice(whole, dim, before.size(dim) + part.size(dim))
    return torch.cat(
        [piece for piece in (before, part.to(whole.dtype), after) if not same(piece.size(dim), 0)] or [whole], dim
    )


def _put_through(view: Callable[[Tensor], Tensor], whole: Tensor, part: Tensor) -> Tensor:
    """The view, taken of the elements' numbers, says where each value goes."""
    places = view(torch.arange(whole.numel(), device=whole.device).view(whole.shape))
    return whole.reshape(-1).index_put((places,), part.to(whole.dtype)).view(whole.shape)


def _diagonal_scatter(whole: Tensor, part: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return _put_through(lambda places: places.diagonal(offset, dim1, dim2), whole, part)


def _as_strided_scatter(
    whole: Tensor, part: Tensor, size: Sequence[Int], stride: Sequence[Int], storage_offset: Int | None = None
) -> Tensor:
    layout = layout_of(whole)
    if not (layout.is_contiguous and same(layout.offset, 0)):  # Only then is an element's number its address.
        return NotImplemented
    return _put_through(lambda places: places.as_strided(size, stride, storage_offset), whole, part)


def _empty_permuted(size: Sequence[Int], order: Sequence[int], **options: object) -> Tensor:
    return aten.empty.memory_format([size[dim] for dim in order], **options).permute(inverse_order(order))


# For the ops that refunc emits, and common ones, that torch cannot lower or lowers through a copy.
_OWN: dict[OpOverload, Decomposition] = {
    # `embedding_bag` picks it as recorded arguments require no gradient. It has no derivative, and is not core.
    aten._embedding_bag_forward_only.default: aten._embedding_bag.default,
    aten.as_strided_scatter.default: _as_strided_scatter,
    aten.copy.default: _copy,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.empty_permuted.default: _empty_permuted,
    aten.fill.Tensor: _copy,  # torch's own calls `copy`, which has no derivative.
    aten.lift_fresh_copy.default: aten.clone.default,
    aten.max.default: aten.amax.default,
    aten.min.default: aten.amin.default,
    aten.slice_scatter.default: _slice_scatter,
    torch.ops.prims.convert_element_type.default: lambda tensor, dtype: aten._to_copy(tensor, dtype=dtype),
}
