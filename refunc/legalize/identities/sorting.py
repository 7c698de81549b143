"""Sorting, searching and counting."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from refunc.ir.sizes import Int
from refunc.legalize.identities.common import (
    Number,
    aten,
    cast,
    choose,
    filled,
    has_elements,
    is_empty,
    moved,
    positions,
    promoted,
    shaped,
    spread,
)
from refunc.legalize.identities.registry import identity


def _are_tied(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | ((a != a) & (b != b)) if a.is_floating_point() else a == b


def _precedes(a: Tensor, b: Tensor) -> Tensor:
    """NaN sorts after everything."""
    return (a < b) | ((a == a) & (b != b)) if a.is_floating_point() else a < b


@identity(aten.sort.default)
def _sort_as_stable(x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    return aten.sort.stable(x, stable=True, dim=dim, descending=descending)


@identity(aten.sort.stable)
def _sort_as_topk(x: Tensor, _: bool, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    """`topk` leaves equal values in any order. A second one sorts by the run of equal values, then by position."""
    if x.dim() == 0 or is_empty(x):
        return x, filled(x, 0, x.shape, torch.int64)
    size = x.shape[dim]
    values, order = aten.topk.default(cast(x, torch.uint8) if x.dtype is torch.bool else x, size, dim, descending)
    before = aten.cat.default([aten.slice.Tensor(values, dim, 0, 1), aten.slice.Tensor(values, dim, 0, -1)], dim)
    runs = aten.cumsum.default(cast(~_are_tied(values, before), torch.int64), dim)
    order = aten.gather.default(order, dim, aten.topk.default(runs * size + order, size, dim, False)[1])
    return aten.gather.default(x, dim, order), order


@identity(aten.sort.stable)
def _sort_as_counts(x: Tensor, _: bool, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    """An element's place is the number of those that go before it."""
    if x.dim() == 0:
        return NotImplemented
    rows, size = moved(x, dim, -1), x.shape[dim]
    own, other = aten.unsqueeze.default(rows, -1), aten.unsqueeze.default(rows, -2)
    ahead = _precedes(own, other) if descending else _precedes(other, own)
    ahead = ahead | (_are_tied(own, other) & (positions(x, size) < positions(x, size, 1)))
    places = aten.sum.dim_IntList(ahead, [-1], True)
    order = moved(aten.sum.dim_IntList(choose(places == positions(x, size), positions(x, size, 1), 0), [-2]), -1, dim)
    return aten.gather.default(x, dim, order), order


@identity(aten.topk.default)
def _topk_as_sort(x: Tensor, k: Int, dim: int, largest: bool, is_sorted: bool) -> list[Tensor]:
    """Which of several equal values `topk` picks is unspecified."""
    ordered = aten.sort.default(x, dim, largest)
    return [aten.slice.Tensor(each, dim, 0, k) if x.dim() else each for each in ordered]


@identity(aten.kthvalue.default, result=True)
def _kthvalue_as_sort(result: Sequence[Tensor], x: Tensor, k: int, dim: int, _: bool) -> list[Tensor]:
    """Which of several equal values it picks is unspecified."""
    ordered = aten.sort.default(x, dim)
    return [shaped(aten.slice.Tensor(each, dim, k - 1, k) if x.dim() else each, result[0].shape) for each in ordered]


@identity(aten.searchsorted.Tensor, aten.searchsorted.Scalar, result=True)
def _searchsorted_as_counts(
    result: Tensor, edges: Tensor, x: Tensor, _: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    """Where the edges hold no NaN, which has no place in their order. A count needs no `sorter`."""
    edges, x = promoted(edges, x)
    edges, x = edges if edges.dim() == 1 else aten.unsqueeze.default(edges, -2), aten.unsqueeze.default(x, -1)
    passed = ~(edges > x) if right or side == "right" else ~(edges >= x)
    return cast(aten.sum.dim_IntList(passed, [-1]), result.dtype)


@identity(aten.bucketize.Tensor)
def _bucketize_as_searchsorted(x: Tensor, edges: Tensor, out_int32: bool, right: bool) -> Tensor:
    return aten.searchsorted.Tensor(edges, x, out_int32=out_int32, right=right)


def _range(x: Tensor, low: Number, high: Number) -> tuple[Tensor, Tensor]:
    """Equal limits stand for those of the data. If those are equal too, each moves out by 1."""
    if low != high:
        return filled(x, low), filled(x, high)
    least, most = aten.amin.default(x, [0]), aten.amax.default(x, [0])
    margin = cast(least == most, x.dtype)
    return least - margin, most + margin


@identity(aten.histc.default)
def _histc_as_index_put(x: Tensor, bins: int, low: Number, high: Number) -> Tensor:
    if is_empty(x):
        return filled(x, 0, [bins])
    if x.dtype not in (torch.float32, torch.float64) or (low == high and not has_elements(x)):
        return NotImplemented
    x = shaped(x, [x.numel()])
    least, most = _range(x, low, high)
    inside = (least <= x) & (x <= most)
    places = cast(choose(inside, (x - least) * bins / (most - least), 0), torch.int64)
    places = torch.minimum(places, filled(places, bins - 1))
    counts = aten.index_put.default(
        filled(places, 0, [bins]), [places], spread(cast(inside, torch.int64), x.shape), True
    )
    return cast(counts, x.dtype)
