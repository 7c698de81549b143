"""Gathers and scatters. An index out of range is an error in eager, and anything here."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from refunc.ir.sizes import Int, same
from refunc.legalize.identities.common import (
    Operand,
    along,
    as_tensor,
    aten,
    cast,
    choose,
    extreme,
    filled,
    has_elements,
    is_empty,
    moved,
    positions,
    resized,
    shaped,
    spread,
)
from refunc.legalize.identities.registry import identity

Indices = Sequence[Tensor | None]


@identity(aten._unsafe_index.Tensor, any_dtype=True)
def _unsafe_index_as_index(x: Tensor, indices: Indices) -> Tensor:
    return aten.index.Tensor(x, indices)


@identity(aten._unsafe_index_put.default, any_dtype=True)
def _unsafe_index_put_as_index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    return aten.index_put.default(x, indices, values, accumulate)


@identity(aten.embedding.default, any_dtype=True)
def _embedding_as_index(weight: Tensor, index: Tensor, padding: Int, by_frequency: bool, _: bool) -> Tensor:
    """The other arguments change the gradient."""
    return along(weight, 0, index) if same(padding, -1) and not by_frequency else NotImplemented


@identity(aten.embedding.default, any_dtype=True, values_only=True)
def _padded_embedding_as_index(weight: Tensor, index: Tensor, *_: object) -> Tensor:
    return along(weight, 0, index)


@identity(aten.index_select.default, result=True, any_dtype=True)
def _index_select_as_index(result: Tensor, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return shaped(along(x if x.dim() else shaped(x, [1]), dim, shaped(index, [index.numel()])), result.shape)


@identity(aten.index_select.default, result=True, any_dtype=True)
def _index_select_as_gather(result: Tensor, x: Tensor, dim: int, index: Tensor) -> Tensor:
    if x.dim() == 0:
        return NotImplemented
    index = shaped(cast(index, torch.int64), resized([1] * x.dim(), dim, index.numel()))
    return aten.gather.default(x, dim, spread(index, result.shape))


@identity(aten.index_select.default, result=True, any_dtype=True)
def _index_select_as_embedding(result: Tensor, x: Tensor, dim: int, index: Tensor) -> Tensor:
    if x.dim() == 0:
        return NotImplemented
    rows = moved(x, dim, 0)
    found = aten.embedding.default(shaped(rows, [rows.shape[0], math.prod(rows.shape[1:])]), index)
    return moved(shaped(found, [index.numel(), *rows.shape[1:]]), 0, dim)


def _coordinates(index: Tensor, dim: int) -> list[Tensor]:
    """The elements that `gather` and `scatter` reach, as `index` names them."""
    rank = index.dim()
    return [index if each == dim % rank else positions(index, n, rank - each - 1) for each, n in enumerate(index.shape)]


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.dim() else shaped(x, [1])


@identity(aten.gather.default, any_dtype=True)
def _gather_as_index(x: Tensor, dim: int, index: Tensor, _: bool) -> Tensor:
    if is_empty(index):
        return filled(x, 0, index.shape)
    return shaped(aten.index.Tensor(_at_least_1d(x), _coordinates(_at_least_1d(index), dim)), index.shape)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


class _Rows:
    """Integer indices, as one index into the rows of a matrix."""

    def __init__(self, x: Tensor, indices: Indices) -> None:
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        self.order = [*given, *(dim for dim in range(x.dim()) if dim not in given)]
        self.shape = [x.shape[dim] for dim in self.order]
        self.rest = self.shape[len(given) :]
        self.matrix = shaped(_permuted(x, self.order), [math.prod(self.shape[: len(given)]), math.prod(self.rest)])
        for dim, index in given.items():
            index = cast(index, torch.int64)
            index = choose(index < 0, index + x.shape[dim], index)
            self.index: Tensor = index if dim == self.order[0] else self.index * x.shape[dim] + index
        # Indices that are next to each other keep their place. Any others come first.
        before, rank = min(given) if max(given) - min(given) < len(given) else 0, self.index.dim()
        self.placed = [*range(rank, rank + before), *range(rank), *range(rank + before, rank + len(self.rest))]


def _permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else aten.permute.default(x, order)


def _unpermuted(x: Tensor, order: Sequence[int]) -> Tensor:
    return _permuted(x, sorted(range(len(order)), key=order.__getitem__))


@identity(aten.index.Tensor, any_dtype=True)
def _index_as_index_select(x: Tensor, indices: Indices) -> Tensor:
    if any(map(_is_mask, indices)):
        return NotImplemented
    rows = _Rows(x, indices)
    found = aten.index_select.default(rows.matrix, 0, shaped(rows.index, [rows.index.numel()]))
    return _permuted(shaped(found, [*rows.index.shape, *rows.rest]), rows.placed)


def _put_rows(x: Tensor, indices: Indices, values: Tensor) -> tuple[_Rows, Tensor, Tensor]:
    """The rows, and for each that is put its number, as a column, and its values."""
    rows = _Rows(x, indices)
    shape, count = [*rows.index.shape, *rows.rest], rows.index.numel()
    values = shaped(values, values.shape[max(values.dim() - len(shape), 0) :])
    values = _unpermuted(spread(cast(values, x.dtype), [shape[dim] for dim in rows.placed]), rows.placed)
    return rows, shaped(rows.index, [count, 1]), shaped(values, [count, rows.matrix.shape[1]])


@identity(aten.index_put.default, any_dtype=True)
def _index_put_as_scatter(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    if any(map(_is_mask, indices)):
        return NotImplemented
    rows, index, values = _put_rows(x, indices, values)
    scatter = aten.scatter_add.default if accumulate else aten.scatter.src
    return _unpermuted(shaped(scatter(rows.matrix, 0, spread(index, values.shape), values), rows.shape), rows.order)


@identity(aten.index_put.default)
def _index_put_as_comparisons(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    """Each row looks at every index. Without `accumulate`, the last that names it wins."""
    if any(map(_is_mask, indices)):
        return NotImplemented
    rows, index, values = _put_rows(x, indices, values)
    if not has_elements(index):
        return x if is_empty(index) else NotImplemented
    named = index == positions(x, rows.matrix.shape[0])
    if accumulate:
        parts = choose(aten.unsqueeze.default(named, 2), aten.unsqueeze.default(values, 1), filled(x, 0))
        matrix = rows.matrix + aten.sum.dim_IntList(parts, [0], dtype=x.dtype)
    else:
        last = aten.amax.default(choose(named, positions(x, index.shape[0], 1), -1), [0])
        matrix = choose(aten.unsqueeze.default(last < 0, 1), rows.matrix, along(values, 0, last))
    return _unpermuted(shaped(matrix, rows.shape), rows.order)


@identity(aten.index_put.default, any_dtype=True)
def _masked_put_as_where(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    """For one mask and one value."""
    *skipped, mask = indices
    if mask is None or not _is_mask(mask) or any(each is not None for each in skipped) or not same(values.numel(), 1):
        return NotImplemented
    mask = shaped(cast(mask, torch.bool), [*mask.shape, *[1] * (x.dim() - len(skipped) - mask.dim())])
    value = shaped(cast(values, x.dtype), [])
    return choose(mask, x + value if accumulate else value, x)


@identity(aten.masked_scatter.default, result=True, any_dtype=True)
def _masked_scatter_as_cumsum(result: Tensor, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if not has_elements(source):
        return spread(x, result.shape) if is_empty(source) else NotImplemented
    taken = aten.cumsum.default(shaped(spread(mask, result.shape), [result.numel()]), 0) - 1
    return choose(mask, shaped(along(shaped(source, [source.numel()]), 0, taken), result.shape), x)


def _sources(x: Tensor, index: Tensor, source: Operand) -> Tensor:
    """The part of `source` that a scatter reads."""
    if not isinstance(source, Tensor):
        return as_tensor(source, x)
    for dim, size in enumerate(index.shape if source.dim() else ()):
        source = source if same(size, source.shape[dim]) else aten.slice.Tensor(source, dim, 0, size)
    return source if index.dim() or not source.dim() else aten.slice.Tensor(source, 0, 0, 1)


def _scattered(x: Tensor, dim: int, index: Tensor, source: Operand, accumulate: bool) -> Tensor:
    if is_empty(index):
        return x
    places = _coordinates(_at_least_1d(index), dim)
    return shaped(aten.index_put.default(_at_least_1d(x), places, _sources(x, index, source), accumulate), x.shape)


@identity(aten.scatter.src, aten.scatter.value, any_dtype=True)
def _scatter_as_index_put(x: Tensor, dim: int, index: Tensor, source: Operand) -> Tensor:
    return _scattered(x, dim, index, source, accumulate=False)


@identity(aten.scatter_add.default, any_dtype=True)
def _scatter_add_as_index_put(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scattered(x, dim, index, source, accumulate=True)


@identity(aten.scatter.value, any_dtype=True)
def _scatter_value_as_source(x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    return aten.scatter.src(x, dim, index, spread(as_tensor(value, x), index.shape))


@identity(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_as_scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Operand, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else spread(as_tensor(source, x), index.shape)
    return aten.scatter_reduce.two(x, dim, index, source, "sum" if reduce == "add" else "prod")


@identity(aten.scatter_reduce.two)
def _scatter_sum_as_scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, own: bool) -> Tensor:
    if reduce not in ("sum", "mean"):
        return NotImplemented
    totals = aten.scatter_add.default(x if own else aten.scatter.value(x, dim, index, 0), dim, index, source)
    if reduce == "sum":
        return totals
    counts = aten.scatter_add.default(filled(x, int(own), x.shape), dim, index, filled(x, 1, index.shape))
    counts = counts if own else choose(counts == 0, 1, counts)
    return totals / counts if x.is_floating_point() else torch.div(totals, counts, rounding_mode="floor")


@identity(aten.scatter_reduce.two, values_only=True)
def _scatter_reduce_as_comparisons(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, own: bool
) -> Tensor:
    """Each element looks at every index in its line."""
    if is_empty(index):
        return x
    if reduce in ("sum", "mean") or not has_elements(index):
        return NotImplemented
    neutral = 1 if reduce == "prod" else extreme(x.dtype, largest=reduce == "amin")
    whole, index, source = map(_at_least_1d, (x, index, _sources(x, index, source)))
    dim %= whole.dim()
    pads = [n for each in reversed(range(whole.dim())) for n in (0, whole.shape[each] - index.shape[each])]
    pads[2 * (whole.dim() - dim) - 1] = 0
    if not all(same(n, 0) for n in pads):
        index, source = aten.constant_pad_nd.default(index, pads, -1), aten.constant_pad_nd.default(source, pads, 0)
    named = aten.unsqueeze.default(index, dim) == positions(x, whole.shape[dim], whole.dim() - dim)
    start = whole if own else choose(aten.any.dim(named, dim + 1), filled(x, neutral), whole)
    parts = choose(named, aten.unsqueeze.default(source, dim), filled(x, neutral))
    parts = aten.cat.default([aten.unsqueeze.default(start, dim + 1), parts], dim + 1)
    return shaped(cast(getattr(torch, reduce)(parts, dim + 1), x.dtype), x.shape)


@identity(aten.index_reduce.default)
def _index_reduce_as_scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, own: bool
) -> Tensor:
    source = _at_least_1d(source)
    index = spread(shaped(cast(index, torch.int64), resized([1] * source.dim(), dim, index.numel())), source.shape)
    return shaped(aten.scatter_reduce.two(_at_least_1d(x), dim, index, source, reduce, include_self=own), x.shape)
