"""Ops that only arrange elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from refunc._torch import OpOverload
from refunc.ir.layout import layout_of
from refunc.ir.sizes import Int, depends_on_data, known, may_be_one, same, same_shape
from refunc.legalize.identities.common import (
    Number,
    along,
    aten,
    cast,
    filled,
    is_empty,
    positions,
    reduced_dims,
    resized,
    shaped,
    spread,
)
from refunc.legalize.identities.registry import identity


@identity(aten.unsqueeze.default, aten._unsafe_view.default, aten.alias.default, result=True, any_dtype=True)
def _as_view(result: Tensor, x: Tensor, *_: object) -> Tensor:
    return aten.view.default(x, result.shape)


@identity(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, result=True, any_dtype=True)
def _squeeze_as_view(result: Tensor, x: Tensor, dims: Sequence[int] | int | None = None) -> Tensor:
    """A dynamic size that turns out to be 1 would go too, so the graph checks that none does."""
    for dim in reduced_dims(x, dims) if dims != [] else ():
        if may_be_one(x.shape[dim]) and not depends_on_data(x.shape[dim]):
            aten._assert_scalar.default(x.shape[dim] != 1, "A squeeze was lowered for a size other than 1")
    return aten.view.default(x, result.shape)


@identity(aten.view.default, any_dtype=True)
def _view_as_reshape(x: Tensor, shape: Sequence[Int]) -> Tensor:
    return aten.reshape.default(x, shape)


@identity(aten.view.default, result=True, any_dtype=True)
def _view_as_squeezes(result: Tensor, x: Tensor, _: object) -> Tensor:
    """Where only dimensions of size 1 come and go."""
    if not same_shape(*([n for n in shape if not same(n, 1)] for shape in (x.shape, result.shape))):
        return NotImplemented
    for dim, size in enumerate(result.shape):
        while dim < x.dim() and same(x.shape[dim], 1) and not same(size, 1):
            x = aten.squeeze.dims(x, [dim])
        if dim == x.dim() or not same(x.shape[dim], size):
            x = aten.unsqueeze.default(x, dim)
    return x if x.dim() == result.dim() else aten.squeeze.dims(x, list(range(result.dim(), x.dim())))


def _register_copying_variant(view: OpOverload) -> None:
    name, overload = view.__name__.split(".")

    @identity(view, any_dtype=True)
    def _as_copying_variant(*args: object) -> object:
        return getattr(getattr(aten, f"{name}_copy"), overload)(*args)


for _view in (
    aten.view.default, aten.permute.default, aten.slice.Tensor, aten.select.int, aten.unsqueeze.default,
    aten.squeeze.dims, aten.split_with_sizes.default, aten.alias.default,
):  # fmt: skip
    _register_copying_variant(_view)


@identity(aten.expand.default, any_dtype=True)
def _expand_as_copying_variant(x: Tensor, shape: Sequence[Int], _: bool) -> Tensor:
    return aten.expand_copy.default(x, shape)


@identity(aten.clone.default, any_dtype=True)
def _clone_as_cast(x: Tensor, memory_format: torch.memory_format | None) -> Tensor:
    return aten._to_copy.default(x, dtype=x.dtype, memory_format=memory_format)


@identity(aten.clone.default, result=True, any_dtype=True)
def _clone_as_cat(result: Tensor, x: Tensor, _: object) -> Tensor:
    if x.dim() == 0:
        return shaped(aten.cat.default([shaped(x, [1])]), [])
    joined = aten.cat.default([x])
    return joined if layout_of(joined).same_strides(layout_of(result)) else NotImplemented


@identity(aten.clone.default, result=True)
def _clone_as_product(result: Tensor, x: Tensor, _: object) -> Tensor:
    product = aten.mul.Tensor(x, True if x.dtype is torch.bool else 1)
    return product if layout_of(product).same_strides(layout_of(result)) else NotImplemented


@identity(aten.permute.default, any_dtype=True)
def _permute_as_transposes(x: Tensor, dims: Sequence[int]) -> Tensor:
    order = list(range(x.dim()))
    for place, dim in enumerate(dims):
        if (found := order.index(dim % x.dim())) != place:
            order[place], order[found] = order[found], order[place]
            x = aten.transpose.int(x, place, found)
    return x


@identity(aten.select.int, result=True, any_dtype=True)
def _select_as_slice(result: Tensor, x: Tensor, dim: int, index: Int) -> Tensor:
    if not known(index >= 0):
        index = index + x.shape[dim] if known(index < 0) else index % x.shape[dim]
    if depends_on_data(index):
        return NotImplemented
    row = x if same(x.shape[dim], 1) else aten.slice.Tensor(x, dim, index, index + 1)
    return aten.view.default(row, result.shape)


@identity(aten.select.int, result=True, any_dtype=True)
def _select_as_index(result: Tensor, x: Tensor, dim: int, index: Int) -> Tensor:
    return shaped(along(x, dim, filled(x, index, [1], torch.int64)), result.shape)


@identity(aten.split_with_sizes.default, any_dtype=True)
def _split_as_slices(x: Tensor, sizes: Sequence[Int], dim: int) -> list[Tensor]:
    edges = itertools.accumulate(sizes, initial=0)
    return [aten.slice.Tensor(x, dim, start, end) for start, end in itertools.pairwise(edges)]


def _first(size: Int, start: Int | None) -> Int:
    """Where a slice begins."""
    if start is None:
        return 0
    return torch.sym_max(start + size, 0) if start < 0 else torch.sym_min(start, size)


@identity(aten.slice.Tensor, result=True, any_dtype=True)
def _slice_as_split(result: Tensor, x: Tensor, dim: int, start: Int | None, _: object, step: Int) -> Tensor:
    if not same(step, 1):
        return NotImplemented
    before, length = _first(x.shape[dim], start), result.shape[dim]
    return aten.split_with_sizes.default(x, [before, length, x.shape[dim] - before - length], dim)[1]


@identity(aten.slice.Tensor, result=True, any_dtype=True)
def _slice_as_index(result: Tensor, x: Tensor, dim: int, start: Int | None, _: object, step: Int) -> Tensor:
    first = _first(x.shape[dim], start)
    return along(x, dim, aten.arange.start_step(first, first + result.shape[dim] * step, step, device=x.device))


@identity(aten.slice.Tensor, aten.expand.default, aten.repeat.default, result=True, any_dtype=True)
def _same_shape_as_view(result: Tensor, x: Tensor, *_: object) -> Tensor:
    """Where no element goes or is repeated."""
    return shaped(x, result.shape) if same(result.numel(), x.numel()) and not is_empty(x) else NotImplemented


@identity(aten.expand.default, result=True, any_dtype=True)
def _expand_as_repeat(result: Tensor, x: Tensor, *_: object) -> Tensor:
    given = [1] * (result.dim() - x.dim()) + list(x.shape)
    return aten.repeat.default(x, [1 if same(old, new) else new for old, new in zip(given, result.shape)])


@identity(aten.expand.default, result=True)
def _expand_as_product(result: Tensor, x: Tensor, *_: object) -> Tensor:
    return aten.mul.Tensor(x, filled(x, 1, result.shape))


@identity(aten.repeat.default, result=True, any_dtype=True)
def _repeat_as_expand(result: Tensor, x: Tensor, repeats: Sequence[Int]) -> Tensor:
    given = [1] * (len(repeats) - x.dim()) + list(x.shape)
    pairs = [pair for count, size in zip(repeats, given) for pair in ((1, count), (size, size)) if not same(pair[1], 1)]
    copies = spread(shaped(x, [old for old, _ in pairs]), [new for _, new in pairs])
    return aten.view.default(aten.clone.default(copies, memory_format=torch.contiguous_format), result.shape)


@identity(aten.flip.default, any_dtype=True)
def _flip_as_index(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.dim() else ():
        x = along(x, dim, aten.arange.start_step(x.shape[dim] - 1, -1, -1, device=x.device))
    return x


@identity(aten.roll.default, any_dtype=True)
def _roll_as_slices(x: Tensor, shifts: Sequence[Number], dims: Sequence[int]) -> Tensor:
    """A dynamic size may be 0, so a shift is not divided by it outside the tensors."""
    rolled = x if dims else shaped(x, [x.numel()])
    for shift, dim in zip(shifts, dims or [0]):
        size = rolled.shape[dim]
        if not isinstance(size + shift, int):
            rolled = along(rolled, dim, aten.remainder.Scalar(positions(x, size) - shift, size))
        elif cut := size and -shift % size:
            rolled = aten.cat.default(
                [aten.slice.Tensor(rolled, dim, cut), aten.slice.Tensor(rolled, dim, 0, cut)], dim
            )
    return shaped(rolled, x.shape)


def _positive_part(n: Int) -> Int:
    return n if known(n >= 0) else 0 if known(n <= 0) else torch.sym_max(n, 0)


@identity(aten.constant_pad_nd.default, result=True, any_dtype=True)
def _pad_as_cat(result: Tensor, x: Tensor, pads: Sequence[Int], value: Number) -> Tensor:
    """A dynamic amount may pad at one size and cut at another."""
    for dim, before, after in zip(reversed(range(x.dim())), pads[::2], pads[1::2]):
        added = map(_positive_part, (before, after))
        first, last = ([] if same(n, 0) else [filled(x, value, resized(x.shape, dim, n))] for n in added)
        x = aten.cat.default([*first, x, *last], dim) if first or last else x
        if not (known(before >= 0) and known(after >= 0)):
            start = _positive_part(-before)
            x = aten.slice.Tensor(x, dim, start, start + result.shape[dim])
    return x


@identity(aten.cat.default, result=True, any_dtype=True)
def _cat_as_scatters(result: Tensor, tensors: Sequence[Tensor], dim: int) -> Tensor:
    whole, start = filled(result, 0, result.shape), 0
    for part in tensors:
        if part.dim() == result.dim():  # An empty vector may stand among tensors of any rank.
            whole = aten.slice_scatter.default(whole, cast(part, result.dtype), dim, start, start + part.shape[dim])
            start = start + part.shape[dim]
    return whole


@identity(aten.select_scatter.default, any_dtype=True)
def _select_scatter_as_slice_scatter(whole: Tensor, part: Tensor, dim: int, index: Int) -> Tensor:
    if depends_on_data(index):
        return NotImplemented
    index = index + whole.shape[dim] if index < 0 else index
    return aten.slice_scatter.default(whole, shaped(part, resized(whole.shape, dim, 1)), dim, index, index + 1)


@identity(aten.select_scatter.default, any_dtype=True)
def _select_scatter_as_where(whole: Tensor, part: Tensor, dim: int, index: Int) -> Tensor:
    size, dim = whole.shape[dim], dim % whole.dim()
    chosen = positions(whole, size, whole.dim() - dim - 1) == (index if known(index >= 0) else index % size)
    return aten.where.self(chosen, shaped(cast(part, whole.dtype), resized(whole.shape, dim, 1)), whole)


@identity(aten.slice_scatter.default, any_dtype=True)
def _slice_scatter_as_index_put(
    whole: Tensor, part: Tensor, dim: int, start: Int | None, end: Int | None, step: Int
) -> Tensor:
    places = aten.slice.Tensor(positions(whole, whole.shape[dim]), 0, start, end, step)
    return aten.index_put.default(whole, [*[None] * (dim % whole.dim()), places], cast(part, whole.dtype))


def _addresses(like: Tensor, shape: Sequence[Int], strides: Sequence[Int], offset: Int) -> Tensor:
    found = filled(like, offset, [1] * len(shape), torch.int64)
    for dim, (size, stride) in enumerate(zip(shape, strides)):
        found = found if same(size, 1) else found + aten.mul.Tensor(positions(like, size, len(shape) - dim - 1), stride)
    return found


@identity(aten.diagonal.default, result=True, any_dtype=True)
def _diagonal_as_slice(result: Tensor, x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    last = [dim1 % x.dim(), dim2 % x.dim()]
    rows, columns = (x.shape[dim] for dim in last)
    matrices = aten.permute.default(x, [dim for dim in range(x.dim()) if dim not in last] + last)
    start, step = offset if offset >= 0 else -offset * columns, columns + 1
    flat = shaped(matrices, [*result.shape[:-1], rows * columns])
    return aten.slice.Tensor(flat, -1, start, start + result.shape[-1] * step, step)


@identity(aten.unfold.default, result=True, any_dtype=True)
def _unfold_as_index(result: Tensor, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if x.dim() == 0:
        return aten.slice.Tensor(shaped(x, [1]), 0, 0, size)
    dim %= x.dim()
    windows = along(x, dim, positions(x, result.shape[dim], 1) * step + positions(x, size))
    return aten.permute.default(windows, [axis for axis in range(windows.dim()) if axis != dim + 1] + [dim + 1])


@identity(aten.as_strided.default, any_dtype=True)
def _as_strided_as_index(x: Tensor, shape: Sequence[Int], strides: Sequence[Int], offset: Int | None) -> Tensor:
    """Where `x` is dense and holds every element that is read."""
    layout = layout_of(x)
    first = 0 if offset is None else offset - layout.offset
    last = first + sum((size - 1) * stride for size, stride in zip(shape, strides))
    if any(same(size, 0) for size in shape):
        return filled(x, 0, shape)
    if not (layout.is_dense and known(first >= 0) and known(last < layout.numel)):
        return NotImplemented
    memory = shaped(aten.permute.default(x, layout.order), [math.prod(x.shape)])
    return shaped(along(memory, 0, _addresses(x, shape or [1], strides or [1], first)), shape)
