"""Sorting, searching and counting."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from refunc.ir.sizes import Int
from refunc.legalize.identities.common import (
    Number,
    Operand,
    Split,
    along,
    aten,
    cast,
    choose,
    extreme,
    filled,
    greatest,
    is_empty,
    may_be_zero,
    moved,
    pieces_for,
    positions,
    promoted,
    reversed_order,
    shaped,
    spread,
)
from refunc.legalize.identities.registry import identity, tabulating

_SEARCHSORTED = aten.searchsorted.Tensor, aten.searchsorted.Scalar
_MOST_ROUNDS = 16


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


@tabulating(aten.sort.stable)
def _sort_as_counts(split: Split, x: Tensor, _: bool, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    """An element's place is the number of those that go before it."""
    if x.dim() == 0:
        return NotImplemented
    rows, size = moved(x, dim, -1), x.shape[dim]
    numbers, column, others = positions(x, size), positions(x, size, 1), aten.unsqueeze.default(rows, -2)

    def counted(own: Tensor, number: Tensor) -> Tensor:
        ahead = _precedes(own, others) if descending else _precedes(others, own)
        return aten.sum.dim_IntList(ahead | (_are_tied(own, others) & (numbers < number)), [-1], True)

    def found(place: Tensor) -> Tensor:
        return aten.sum.dim_IntList(choose(places == place, numbers, 0), [-1], True)

    pieces = pieces_for(x.numel() * size, x)
    places = shaped(split(counted, [aten.unsqueeze.default(rows, -1), column], -2, pieces), others.shape)
    order = moved(shaped(split(found, [column], -2, pieces), rows.shape), -1, dim)
    return aten.gather.default(x, dim, order), order


@identity(aten.topk.default)
def _topk_as_rounds(x: Tensor, k: Int, dim: int, largest: bool, _: bool) -> tuple[Tensor, Tensor]:
    """Each round takes the first of the best that are left. Among the smallest, NaN goes only when nothing else can."""
    if not (isinstance(k, int) and 0 < k <= _MOST_ROUNDS and x.dim()):
        return NotImplemented
    size, keys = x.shape[dim], x if largest else reversed_order(x)
    numbers, chosen = positions(x, size, x.dim() - dim % x.dim() - 1), []
    is_left, is_eligible = filled(x, True, dtype=torch.bool), filled(x, True, dtype=torch.bool) if largest else x == x
    for _round in range(k):
        best = aten.amax.default(choose(is_left & is_eligible, keys, filled(x, extreme(x.dtype, False))), [dim], True)
        ranks = choose(is_left, choose(_are_tied(keys, best), numbers - size, numbers), size)
        first = aten.amin.default(ranks, [dim], True)
        chosen.append(choose(first < 0, first + size, first))
        is_left = is_left & (numbers != chosen[-1])
    order = aten.cat.default(chosen, dim) if k > 1 else chosen[0]
    return aten.gather.default(x, dim, order), order


@identity(aten.topk.default)
def _topk_as_sort(x: Tensor, k: Int, dim: int, largest: bool, is_sorted: bool) -> list[Tensor]:
    """Which of several equal values `topk` picks is unspecified."""
    ordered = aten.sort.default(x, dim, largest)
    return [aten.slice.Tensor(part, dim, 0, k) if x.dim() else part for part in ordered]


@identity(aten.kthvalue.default, result=True)
def _kthvalue_as_sort(result: Sequence[Tensor], x: Tensor, k: int, dim: int, _: bool) -> list[Tensor]:
    """Which of several equal values it picks is unspecified."""
    ordered = aten.sort.default(x, dim)
    return [shaped(aten.slice.Tensor(part, dim, k - 1, k) if x.dim() else part, result[0].shape) for part in ordered]


@identity(*_SEARCHSORTED, result=True)
def _searchsorted_as_bisection(
    result: Tensor, edges: Tensor, x: Tensor, _: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    """The kernel's own steps, so that a NaN among the edges leads the same way. For a static number of edges."""
    longest = edges.shape[-1]
    if not isinstance(longest, int):
        return NotImplemented
    edges, x = promoted(edges if sorter is None else aten.gather.default(edges, -1, sorter), x)
    x = shaped(x, [x.numel()]) if edges.dim() == 1 else x
    start, length = filled(x, 0, x.shape, torch.int64), filled(x, longest, dtype=torch.int64)
    while longest:  # Every range that is left has this length or 1 less, so halving it takes no division.
        half = longest // 2 if longest % 2 else length - longest // 2
        is_open, middle = length > 0, start + half
        edge = aten.gather.default(edges, -1, choose(is_open, middle, 0) if longest == 1 else middle)
        passed = _passes(x, edge, right or side == "right") & is_open
        start, length, longest = (
            choose(passed, middle + 1, start),
            choose(passed, length - half - 1, half),
            longest // 2,
        )
    return cast(shaped(start, result.shape), result.dtype)


def _passes(x: Tensor, edge: Tensor, right: bool) -> Tensor:
    return ~(edge > x) if right else ~(edge >= x)


@identity(*_SEARCHSORTED, using=[False], result=True, second_choice=True)
@identity(*_SEARCHSORTED, using=[True], result=True, lossy=True)
def _searchsorted_as_counts(
    of_floats: bool,
    result: Tensor,
    edges: Tensor,
    x: Tensor,
    _: bool,
    right: bool,
    side: str | None,
    sorter: Tensor | None,
) -> Tensor:
    """A NaN among the edges is always counted. A count needs no `sorter`."""
    if edges.is_floating_point() != of_floats:
        return NotImplemented
    edges, x = promoted(edges, x)
    edges, x = edges if edges.dim() == 1 else aten.unsqueeze.default(edges, -2), aten.unsqueeze.default(x, -1)
    return cast(aten.sum.dim_IntList(_passes(x, edges, right or side == "right"), [-1]), result.dtype)


@identity(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize_as_searchsorted(x: Operand, edges: Tensor, out_int32: bool, right: bool) -> Tensor:
    return torch.searchsorted(edges, x, out_int32=out_int32, right=right)


@tabulating(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor, result=True)
def _isin_as_comparisons(split: Split, result: Tensor, x: Operand, wanted: Operand, _: bool, invert: bool) -> Tensor:
    x, wanted = (shaped(tensor, [tensor.numel()]) for tensor in promoted(x, wanted))

    def found(piece: Tensor) -> Tensor:
        return aten.any.dim(aten.unsqueeze.default(piece, 1) == wanted, 1)

    is_in = shaped(split(found, [x], 0, pieces_for(x.numel() * wanted.numel(), x, wanted)), result.shape)
    return ~is_in if invert else is_in


@identity(aten.isin.Tensor_Tensor)
def _isin_as_search(x: Tensor, wanted: Tensor, _: bool, invert: bool) -> Tensor:
    """NaN sorts last and equals nothing, so the search takes it for an infinity."""
    if may_be_zero(wanted.numel()):
        return NotImplemented
    x, wanted = promoted(x, wanted)
    ordered = aten.sort.default(shaped(wanted, [wanted.numel()]))[0]
    edges = choose(ordered != ordered, math.inf, ordered) if x.is_floating_point() else ordered
    nearest = along(ordered, 0, torch.searchsorted(edges[:-1], x))
    return nearest != x if invert else nearest == x


def _range(x: Tensor, low: Number, high: Number) -> tuple[Tensor, Tensor]:
    """Equal limits stand for those of the data. If those are equal too, each moves out by 1."""
    if low != high:
        return filled(x, low), filled(x, high)
    least, most = -greatest(-x, 0), greatest(x, 0)
    margin = cast(least == most, x.dtype)
    return least - margin, most + margin


@identity(aten.histc.default)
def _histc_as_index_put(x: Tensor, bins: int, low: Number, high: Number) -> Tensor:
    if is_empty(x):
        return filled(x, 0, [bins])
    if x.dtype not in (torch.float32, torch.float64):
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
