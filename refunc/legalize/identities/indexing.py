"""Gathers and scatters. An index out of range is an error in eager, and anything here."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from refunc.ir.sizes import Int, known, same
from refunc.legalize.identities.common import (
    Number,
    Operand,
    Split,
    along,
    as_tensor,
    aten,
    cast,
    choose,
    cropped,
    extreme,
    filled,
    greatest,
    is_empty,
    may_be_zero,
    moved,
    never_empty,
    padded,
    pieces_for,
    positions,
    resized,
    shaped,
    spread,
)
from refunc.legalize.identities.registry import identity, tabulating

Indices = Sequence[Tensor | None]


@identity(aten._unsafe_index.Tensor, any_dtype=True)
def _unsafe_index_as_index(x: Tensor, indices: Indices) -> Tensor:
    return aten.index.Tensor(x, indices)


@identity(aten._unsafe_index_put.default, any_dtype=True)
def _unsafe_index_put_as_index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    return aten.index_put.default(x, indices, values, accumulate)


@identity(aten.embedding.default, any_dtype=True, values_only=True)
def _embedding_as_index(weight: Tensor, index: Tensor, *_: object) -> Tensor:
    return along(weight, 0, index)


@identity(aten.embedding.default, any_dtype=True, for_gradient=True)
def _embedding_with_padding(weight: Tensor, index: Tensor, padding: Int, by_frequency: bool, _: bool) -> Tensor:
    """The padding row gets no gradient."""
    rows = along(weight, 0, index)
    if by_frequency or known(padding < 0):
        return NotImplemented if by_frequency else rows
    return choose(aten.unsqueeze.default(index == padding, -1), aten.detach.default(rows), rows)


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


def _sums_of_rows(matrix: Tensor, exact: bool) -> Callable[[Tensor], Tensor]:
    """A function from a table of booleans to the sum of the rows that each of its own rows marks.

    In a matrix product, 0 times an infinity or NaN would spoil every sum. So they are counted apart, NaN as both signs.
    """
    numbers, counted = cast(matrix, torch.int32) if matrix.dtype is torch.bool else matrix, []
    if exact and matrix.is_floating_point():
        below, above = matrix < math.inf, matrix > -math.inf
        numbers = choose(below & above, matrix, 0)
        counted = [(cast(~below, matrix.dtype), math.inf), (cast(~above, matrix.dtype), -math.inf)]

    def summed(marks: Tensor) -> Tensor:
        weights = cast(marks, numbers.dtype)
        sums = aten.mm.default(weights, numbers)
        for flags, infinity in counted:
            sums = sums + choose(aten.mm.default(weights, flags) > 0, filled(sums, infinity), 0)
        return cast(sums, matrix.dtype)

    return summed


@tabulating(aten.index_select.default, using=[True], result=True)
@tabulating(aten.index_select.default, using=[False], result=True, lossy=True)
def _index_select_as_product(split: Split, exact: bool, result: Tensor, x: Tensor, dim: int, index: Tensor) -> Tensor:
    rows = moved(_at_least_1d(x), dim, 0)
    size, count = rows.shape[0], index.numel()
    summed, numbers = _sums_of_rows(shaped(rows, [size, math.prod(rows.shape[1:])]), exact), positions(x, size)
    column = shaped(cast(index, torch.int64), [count, 1])
    found = split(lambda piece: summed(piece == numbers), [column], 0, pieces_for(count * size, x, result))
    return shaped(moved(shaped(found, [count, *rows.shape[1:]]), 0, dim), result.shape)


def _coordinates(index: Tensor, dim: int) -> list[Tensor]:
    """The elements that `gather` and `scatter` reach, as `index` names them."""
    rank = index.dim()
    return [index if axis == dim % rank else positions(index, n, rank - axis - 1) for axis, n in enumerate(index.shape)]


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.dim() else shaped(x, [1])


@identity(aten.gather.default, any_dtype=True)
def _gather_as_index(x: Tensor, dim: int, index: Tensor, _: bool) -> Tensor:
    if is_empty(index):
        return filled(x, 0, index.shape)
    return shaped(aten.index.Tensor(_at_least_1d(x), _coordinates(_at_least_1d(index), dim)), index.shape)


@tabulating(aten.gather.default)
def _gather_as_comparisons(split: Split, x: Tensor, dim: int, index: Tensor, _: bool) -> Tensor:
    """Each index looks at every element in its line."""
    if is_empty(index):
        return NotImplemented
    whole, places = _at_least_1d(x), _at_least_1d(index)
    size, dim = whole.shape[dim], dim % whole.dim()
    lines = aten.unsqueeze.default(cropped(whole, resized(places.shape, dim, size)), dim)
    numbers, zero = positions(x, size, whole.dim() - dim - 1), filled(x, 0)

    def gathered(piece: Tensor) -> Tensor:
        named = aten.unsqueeze.default(piece, dim + 1) == numbers
        return aten.sum.dim_IntList(choose(named, lines, zero), [dim + 1], dtype=x.dtype)

    return shaped(split(gathered, [places], dim, pieces_for(index.numel() * size, x, index)), index.shape)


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


@tabulating(aten.index_put.default, using=[True])
@tabulating(aten.index_put.default, using=[False], lossy=True)
def _index_put_as_comparisons(
    split: Split, exact: bool, x: Tensor, indices: Indices, values: Tensor, accumulate: bool
) -> Tensor:
    """Each row looks at every index. Without `accumulate`, the last that names it wins."""
    if any(map(_is_mask, indices)):
        return NotImplemented
    rows, index, values = _put_rows(x, indices, values)
    size, count = rows.matrix.shape[0], index.shape[0]
    index, table = shaped(index, [1, count]), ([positions(x, size, 1)], 0, pieces_for(size * count, x, values))
    if accumulate:
        summed = _sums_of_rows(values, exact)
        matrix = rows.matrix + split(lambda piece: summed(piece == index), *table)
    else:
        last = split(lambda piece: greatest(choose(piece == index, positions(x, count), -1), 1), *table)
        matrix = choose(last < 0, rows.matrix, along(never_empty(values, 0, 0), 0, shaped(last.relu(), [size])))
    return _unpermuted(shaped(matrix, rows.shape), rows.order)


@identity(aten.index_put.default, any_dtype=True)
def _masked_put_as_where(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    """For one mask and one value."""
    *skipped, mask = indices
    if mask is None or not _is_mask(mask) or any(index is not None for index in skipped) or not same(values.numel(), 1):
        return NotImplemented
    mask = shaped(cast(mask, torch.bool), [*mask.shape, *[1] * (x.dim() - len(skipped) - mask.dim())])
    value = shaped(cast(values, x.dtype), [])
    return choose(mask, x + value if accumulate else value, x)


@identity(aten.masked_scatter.default, result=True, any_dtype=True)
def _masked_scatter_as_cumsum(result: Tensor, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    taken = aten.cumsum.default(shaped(spread(mask, result.shape), [result.numel()]), 0) - 1
    return choose(mask, shaped(along(never_empty(shaped(source, [source.numel()]), 0, 0), 0, taken), result.shape), x)


def _sources(x: Tensor, index: Tensor, source: Operand) -> Tensor:
    """The part of `source` that a scatter reads."""
    if not isinstance(source, Tensor):
        return as_tensor(source, x)
    return cropped(source, _at_least_1d(index).shape) if source.dim() else source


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


class _Lines:
    """A scatter, in which each element looks at every index in its line."""

    def __init__(self, split: Split, x: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
        self._split, self._operands, self.whole = split, [x, index], _at_least_1d(x)
        index, source = map(_at_least_1d, (index, _sources(x, index, source)))
        self.dim, rank = dim % index.dim(), index.dim()
        after = [size - given for size, given in zip(self.whole.shape, index.shape)]
        after[self.dim] = int(may_be_zero(index.shape[self.dim]))
        self.index, self.source = padded(index, [0] * rank, after, -1), padded(source, [0] * rank, after)

    def reduced(self, reduce: str, values: Tensor, neutral: Number) -> Tensor:
        """For each element, over the values whose index names it."""
        dim, size = self.dim, self.whole.shape[self.dim]
        index, values = (aten.unsqueeze.default(spread(x, self.index.shape), dim) for x in (self.index, values))

        def compute(piece: Tensor) -> Tensor:
            parts = choose(aten.unsqueeze.default(piece, dim + 1) == index, values, filled(values, neutral))
            return cast(getattr(torch, reduce)(parts, dim + 1), values.dtype)

        numbers = shaped(positions(values, size), resized([1] * self.whole.dim(), dim, size))
        return self._split(compute, [numbers], dim, pieces_for(size * index.numel(), *self._operands))

    def last(self) -> Tensor:
        """For each element, the place of the last index that names it, or -1."""
        return self.reduced(
            "amax", positions(self.index, self.index.shape[self.dim], self.index.dim() - self.dim - 1), -1
        )


@tabulating(aten.scatter.src)
def _scatter_as_comparisons(split: Split, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if is_empty(index):
        return NotImplemented
    lines = _Lines(split, x, dim, index, source)
    last = lines.last()
    return shaped(choose(last < 0, x, aten.gather.default(lines.source, dim, last.relu())), x.shape)


@tabulating(aten.scatter_add.default)
def _scatter_add_as_comparisons(split: Split, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if is_empty(index):
        return NotImplemented
    lines = _Lines(split, x, dim, index, source)
    return shaped(lines.whole + lines.reduced("sum", lines.source, 0), x.shape)


@tabulating(aten.scatter_reduce.two, values_only=True)
def _scatter_reduce_as_comparisons(
    split: Split, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, own: bool
) -> Tensor:
    if is_empty(index) or reduce in ("sum", "mean"):
        return x if is_empty(index) else NotImplemented
    lines = _Lines(split, x, dim, index, source)
    found = lines.reduced(reduce, lines.source, 1 if reduce == "prod" else extreme(x.dtype, largest=reduce == "amin"))
    combine = {"prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}[reduce]
    return shaped(combine(lines.whole, found) if own else choose(lines.last() < 0, lines.whole, found), x.shape)


@identity(aten.index_reduce.default)
def _index_reduce_as_scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, own: bool
) -> Tensor:
    source = _at_least_1d(source)
    index = spread(shaped(cast(index, torch.int64), resized([1] * source.dim(), dim, index.numel())), source.shape)
    return shaped(aten.scatter_reduce.two(_at_least_1d(x), dim, index, source, reduce, include_self=own), x.shape)
