"""Sums, means, extremes and scans."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from refunc._torch import OpOverload
from refunc.ir.sizes import same
from refunc.legalize.identities.common import (
    Dims,
    aten,
    cast,
    choose,
    count_of,
    filled,
    greatest,
    moved,
    never_empty,
    positions,
    reduced_dims,
    resized,
    reversed_order,
    shaped,
    truth,
    widened,
)
from refunc.legalize.identities.registry import floating, identity


def _rows(x: Tensor, dims: Dims) -> Tensor:
    """A matrix whose rows are what is reduced."""
    reduced = reduced_dims(x, dims)
    kept = [dim for dim in range(x.dim()) if dim not in reduced]
    ordered = x if kept + reduced == sorted(kept + reduced) else aten.permute.default(x, kept + reduced)
    return shaped(ordered, [math.prod(x.shape[dim] for dim in kept), count_of(x, dims)])


@identity(aten.sum.default, any_dtype=True)
def _sum_of_all(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return aten.sum.dim_IntList(x, reduced_dims(x, None), dtype=dtype)


@identity(aten.sum.dim_IntList, result=True)
def _sum_as_product(result: Tensor, x: Tensor, dims: Dims, *_: object) -> Tensor:
    rows = _rows(cast(x, result.dtype), dims)
    if rows.dtype is torch.bool:
        return NotImplemented
    return shaped(aten.mm.default(rows, filled(rows, 1, [rows.shape[1], 1])), result.shape)


@floating(aten.sum.dim_IntList)
def _sum_as_mean(x: Tensor, dims: Dims, keepdim: bool, _: object) -> Tensor:
    """The mean of nothing would be NaN."""
    x = never_empty(x, dims, 0)
    return aten.mean.dim(x, reduced_dims(x, dims), keepdim) * count_of(x, dims)


@identity(aten.mean.default, result=True, any_dtype=True)
def _mean_of_all(result: Tensor, x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return aten.mean.dim(x, reduced_dims(x, None), dtype=dtype)


@identity(aten.mean.dim, result=True, any_dtype=True)
def _mean_as_sum(result: Tensor, x: Tensor, dims: Dims, keepdim: bool, _: object) -> Tensor:
    x = cast(x, widened(result).dtype)
    return cast(aten.sum.dim_IntList(x, reduced_dims(x, dims), keepdim) / count_of(x, dims), result.dtype)


@identity(aten.amin.default)
def _amin_as_amax(x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    return reversed_order(aten.amax.default(reversed_order(x), dims, keepdim))


@identity(aten.amax.default)
def _amax_as_amin(x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    return reversed_order(aten.amin.default(reversed_order(x), dims, keepdim))


@identity(aten.amax.default, result=True, values_only=True)
def _amax_as_max(result: Tensor, x: Tensor, dims: Dims, _: bool) -> Tensor:
    return shaped(aten.max.dim(_rows(x, dims), 1)[0], result.shape)


@identity(aten.argmin.default)
def _argmin_as_argmax(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return aten.argmax.default(reversed_order(x), dim, keepdim)


@identity(aten.argmax.default, result=True)
def _argmax_as_max(result: Tensor, x: Tensor, dim: int | None, _: bool) -> Tensor:
    return shaped(aten.max.dim(_rows(x, dim), 1)[1], result.shape)


@identity(aten.argmax.default, result=True)
def _argmax_as_amax(result: Tensor, x: Tensor, dim: int | None, _: bool) -> Tensor:
    """The first of the largest, or the first NaN."""
    rows = _rows(x, dim)
    is_best = rows == aten.amax.default(rows, [1], True)
    is_best = is_best | (rows != rows) if x.is_floating_point() else is_best
    return shaped(aten.amin.default(choose(is_best, positions(x, rows.shape[1]), rows.shape[1]), [1]), result.shape)


def _numbers(x: Tensor) -> Tensor:
    return cast(x, torch.uint8) if x.dtype is torch.bool else x


@identity(aten.max.dim, values_only=True)
def _max_as_amax(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return aten.amax.default(x, [dim], keepdim), aten.argmax.default(_numbers(x), dim, keepdim)


@identity(aten.max.dim, result=True)
def _max_as_gather(result: Sequence[Tensor], x: Tensor, dim: int, _: bool) -> Sequence[Tensor]:
    index = aten.argmax.default(_numbers(x), dim, True)
    return [shaped(part, result[0].shape) for part in (aten.gather.default(x, dim, index), index)]


@identity(aten.min.dim)
def _min_as_max(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    values, index = aten.max.dim(reversed_order(x), dim, keepdim)
    return reversed_order(values), index


@identity(aten.any.default, aten.any.dim, aten.any.dims, result=True)
def _any_as_amax(result: Tensor, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return NotImplemented if dims == [] else cast(shaped(greatest(truth(x), dims), result.shape), result.dtype)


@identity(aten.any.default, aten.any.dim, aten.any.dims, result=True)
def _any_as_sum(result: Tensor, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    """Ones never add up to 0, however they are rounded."""
    if dims == []:  # For `any` this reduces nothing.
        return cast(truth(x), result.dtype)
    return cast(aten.sum.dim_IntList(cast(truth(x), torch.float32), reduced_dims(x, dims), keepdim) > 0, result.dtype)


@identity(aten.prod.default, aten.prod.dim_int, result=True)
def _prod_as_halves(result: Tensor, x: Tensor, *options: object) -> Tensor:
    """For a static size."""
    rows = _rows(widened(cast(x, result.dtype)), options[0] if len(options) > 1 else None)  # type: ignore[arg-type]
    if not isinstance(rows.shape[1], int):
        return NotImplemented
    while (size := rows.shape[1]) != 1:
        rows = aten.constant_pad_nd.default(rows, [0, 1], 1) if size % 2 or not size else rows[:, ::2] * rows[:, 1::2]
    return cast(shaped(rows, result.shape), result.dtype)


def _scanned(result: Tensor, x: Tensor, dim: int, combine: OpOverload, neutral: int) -> Tensor:
    """Each round doubles how far back an element has looked. For a static size."""
    x = widened(cast(x, result.dtype))
    size, reach = x.shape[dim] if x.dim() else 1, 1
    if not isinstance(size, int):
        return NotImplemented
    while reach < size:
        start = filled(x, neutral, resized(x.shape, dim, reach))
        x, reach = combine(x, aten.cat.default([start, aten.slice.Tensor(x, dim, 0, -reach)], dim)), reach * 2
    return cast(x, result.dtype)


@identity(aten.cumsum.default, result=True)
def _cumsum_as_shifts(result: Tensor, x: Tensor, dim: int, _: object) -> Tensor:
    return _scanned(result, x, dim, aten.add.Tensor, 0)


@identity(aten.cumprod.default, result=True)
def _cumprod_as_shifts(result: Tensor, x: Tensor, dim: int, _: object) -> Tensor:
    return _scanned(result, x, dim, aten.mul.Tensor, 1)


@identity(aten.cumsum.default, result=True)
def _cumsum_as_masked_sum(result: Tensor, x: Tensor, dim: int, _: object) -> Tensor:
    """A product with a triangle of ones would carry an infinity backwards, as NaN."""
    x = cast(x, result.dtype)
    if x.dim() == 0 or same(x.shape[dim], 1):
        return x
    rows, size = moved(x, dim, -1), x.shape[dim]
    seen = choose(positions(x, size) <= positions(x, size, 1), aten.unsqueeze.default(rows, -2), filled(x, 0))
    return moved(aten.sum.dim_IntList(seen, [-1], dtype=x.dtype), -1, dim)
