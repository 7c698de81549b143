"""Pooling, forward and backward, and linear interpolation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import torch
from torch import Tensor

from refunc.decompose.table import Decomposition
from refunc.ir.sizes import Int, example, known, same
from refunc.legalize.identities.common import (
    Number,
    along,
    aten,
    cast,
    choose,
    extreme,
    filled,
    padded,
    positions,
    resized,
    shaped,
    spread,
)
from refunc.legalize.identities.convolutions import MOST_TAPS, Sizes, per_dimension, taps_of, windows_of
from refunc.legalize.identities.registry import floating, identity


def _in_2d_and_3d(
    name: str, *using: object, state: Callable[..., Callable[[Decomposition], Decomposition]] = identity, **traits: bool
) -> Callable[[Decomposition], Decomposition]:
    """State an identity for both ops of this name. Its function first gets the number of dimensions."""

    def register(function: Decomposition) -> Decomposition:
        for rank in (2, 3):
            state(getattr(aten, name.format(rank)).default, using=[rank, *using], **traits)(function)
        return function

    return register


class _Windows:
    """Those of one pooling, in the last dimensions of a tensor."""

    def __init__(self, counts: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes | int = 1) -> None:
        self.counts, self.rank = counts, len(counts)
        self.kernel, self.stride, self.padding, self.dilation = per_dimension(
            self.rank, kernel, stride or kernel, padding, dilation
        )
        self.have_few_taps = all(isinstance(size, int) and size <= MOST_TAPS for size in self.kernel)

    def reaches(self, x: Tensor) -> list[Int]:
        """How far the last window goes past the end. With `ceil_mode`, that may be past the padding."""
        sizes = zip(x.shape[-self.rank :], self.counts, self.kernel, self.stride, self.padding, self.dilation)
        reaches = [(count - 1) * step + (k - 1) * gap + 1 - size - pad for size, count, k, step, pad, gap in sizes]
        return [
            max(n, 0) if isinstance(n, int) else pad + step for n, pad, step in zip(reaches, self.padding, self.stride)
        ]

    def padded(self, x: Tensor, fill: float) -> Tensor:
        return padded(x, self.padding, self.reaches(x), fill)

    def gathered(self, x: Tensor) -> Tensor:
        return windows_of(x, self.counts, self.kernel, self.stride, self.dilation)

    def taps(self, x: Tensor, dim: int) -> list[Tensor]:
        return taps_of(x, dim, self.counts[dim], int(self.kernel[dim]), self.stride[dim], self.dilation[dim])

    def means(self, x: Tensor, by_taps: bool) -> Tensor:
        """Of a tensor that is padded already. In float16 a sum may overflow where the mean does not."""
        if not by_taps:
            return aten.mean.dim(self.gathered(x), [-1])
        for dim in range(-self.rank, 0):
            size = self.kernel[dim]
            share = 2.0 ** -(size - 1).bit_length() if x.dtype is torch.float16 else 1
            x = _sum_in_pairs(self.taps(x if share == 1 else x * share, dim)) / (size * share)
        return x

    def averaged(self, means: Tensor, x: Tensor, by_taps: bool, with_padding: bool, divisor: int | None) -> Tensor:
        """From the means over whole windows to those over the elements that count."""
        if divisor:
            return means * (math.prod(self.kernel) / divisor)
        counted = self.padding if with_padding else [0] * self.rank
        before = [pad - n for pad, n in zip(self.padding, counted)]
        after = [reach - n for reach, n in zip(self.reaches(x), counted)]
        if all(n <= 0 for n in (*before, *after)):
            return means
        ones = filled(means, 1, [size + 2 * n for size, n in zip(x.shape[-self.rank :], counted)])
        return means / self.means(padded(ones, before, [max(n, 0) for n in after]), by_taps)


def _sum_in_pairs(terms: Sequence[Tensor]) -> Tensor:
    middle = len(terms) // 2
    return _sum_in_pairs(terms[:middle]) + _sum_in_pairs(terms[middle:]) if middle else terms[0]


def _numbered(x: Tensor, rank: int) -> Tensor:
    return shaped(positions(x, math.prod(x.shape[-rank:])), x.shape[-rank:])


def _flattened(x: Tensor, rank: int) -> Tensor:
    return shaped(x, [*x.shape[:-rank], math.prod(x.shape[-rank:])])


def _largest(windows: Tensor, places: Tensor, size: Int) -> tuple[Tensor, Tensor]:
    """And the place of the first such element, or of the last NaN. The padding has the place -1."""
    largest = aten.amax.default(windows, [-1], True)
    first = aten.amin.default(choose((windows == largest) & (places >= 0), places, size), [-1])
    last_nan = aten.amax.default(choose(windows != windows, places, -1), [-1])
    return shaped(largest, first.shape), choose(last_nan < 0, first, last_nan)


def _max_pool(name: str, *using: object) -> Callable[[Decomposition], Decomposition]:
    """State an identity whose ties share the gradient, and a second, which gives it all to the element at the index."""

    def register(function: Decomposition) -> Decomposition:
        @_in_2d_and_3d(name, result=True, for_gradient=True)
        @functools.wraps(function)
        def at_indices(rank: int, result: Sequence[Tensor], x: Tensor, *options: object) -> tuple[Tensor, Tensor]:
            if (found := function(rank, *using, result, x, *options)) is NotImplemented:
                return NotImplemented
            return shaped(
                aten.gather.default(_flattened(x, rank), -1, _flattened(found[1], rank)), found[1].shape
            ), found[1]

        return _in_2d_and_3d(name, *using, result=True, values_only=True)(function)

    return register


@_max_pool("max_pool{}d_with_indices", False)
@_max_pool("max_pool{}d_with_indices", True)
def _max_pool_as_windows(
    rank: int, by_taps: bool, result: Sequence[Tensor], x: Tensor, *options: Sizes
) -> tuple[Tensor, Tensor]:
    windows = _Windows(result[0].shape[-rank:], *options[:4])
    values, places = windows.padded(x, extreme(x.dtype, largest=False)), windows.padded(_numbered(x, rank), -1)
    if not by_taps:
        return _largest(windows.gathered(values), windows.gathered(places), math.prod(x.shape[-rank:]))
    if not windows.have_few_taps:
        return NotImplemented
    for dim in reversed(range(-rank, 0)):
        (values, places), *later = zip(windows.taps(values, dim), windows.taps(places, dim))
        for value, place in later:
            places = choose((value > values) | (value != value) | (places < 0), place, places)
            values = torch.maximum(values, value)
    return values, spread(places, values.shape)


def _adaptive_windows(like: Tensor, size: Number, count: Number, trailing: int) -> tuple[Tensor, Tensor]:
    """The first and the last of `size` elements in each of `count` windows, before this many dimensions of size 1."""
    window = positions(like, count, trailing)
    return torch.div(window * size, count, rounding_mode="floor"), torch.div(
        (window + 1) * size - 1, count, rounding_mode="floor"
    )


def _longest_window(size: Number, count: Number) -> Number:
    return -(-size // count) + (size % count > 0) if isinstance(size + count, int) else size // count + 2


@_max_pool("adaptive_max_pool{}d")
def _adaptive_max_pool_as_windows(rank: int, _: object, x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A window that is shorter than the longest repeats its last element."""
    if not all(counts):
        return NotImplemented
    indices, area = [], 1
    for dim, (size, count) in enumerate(zip(x.shape[-rank:], counts)):
        (first, last), longest = _adaptive_windows(x, size, count, 2 * rank - dim - 1), _longest_window(size, count)
        indices.append(torch.minimum(first + positions(x, longest, rank - dim - 1), last))
        area *= longest
    windows = shaped(aten.index.Tensor(x, [*[None] * (x.dim() - rank), *indices]), [*x.shape[:-rank], *counts, area])
    places = shaped(aten.index.Tensor(_numbered(x, rank), indices), [*counts, area])
    return _largest(windows, places, math.prod(x.shape[-rank:]))


@_in_2d_and_3d("max_pool{}d_with_indices_backward")
@_in_2d_and_3d("adaptive_max_pool{}d_backward")
def _max_pool_backward_as_scatter_add(rank: int, grad: Tensor, x: Tensor, *options: Tensor) -> Tensor:
    zeros = filled(x, 0, [*x.shape[:-rank], math.prod(x.shape[-rank:])])
    return shaped(aten.scatter_add.default(zeros, -1, _flattened(options[-1], rank), _flattened(grad, rank)), x.shape)


@_in_2d_and_3d("avg_pool{}d", False, state=floating, result=True)
@_in_2d_and_3d("avg_pool{}d", True, state=floating, result=True)
def _avg_pool_as_windows(
    rank: int, by_taps: bool, result: Tensor, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, _: bool,
    with_padding: bool, divisor: int | None,
) -> Tensor:  # fmt: skip
    windows = _Windows(result.shape[-rank:], kernel, stride, padding)
    if by_taps and not windows.have_few_taps:
        return NotImplemented
    return windows.averaged(windows.means(windows.padded(x, 0), by_taps), x, by_taps, with_padding, divisor)


@_in_2d_and_3d("avg_pool{}d_backward", state=floating)
def _avg_pool_backward_as_index_put(
    rank: int, grad: Tensor, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, _: bool, with_padding: bool,
    divisor: int | None,
) -> Tensor:  # fmt: skip
    """What falls on the padding goes to one more element, which is dropped."""
    windows = _Windows(grad.shape[-rank:], kernel, stride, padding)
    lead, size = x.shape[:-rank], math.prod(x.shape[-rank:])
    shares = windows.averaged(grad / math.prod(windows.kernel), x, False, with_padding, divisor)
    places = windows.gathered(windows.padded(_numbered(x, rank), -1))
    shares = spread(aten.unsqueeze.default(shares, -1), [*lead, *places.shape])
    totals = aten.index_put.default(filled(x, 0, [*lead, size + 1]), [*[None] * len(lead), places], shares, True)
    return shaped(aten.slice.Tensor(totals, -1, 0, size), x.shape)


def _in_adaptive_windows(x: Tensor, dim: int, count: Int) -> Tensor:
    """With two dimensions in the place of one, for the windows and their elements. Zeros fill the shorter ones."""
    size = x.shape[dim]
    first, last = _adaptive_windows(x, size, count, 1)
    places = first + positions(x, _longest_window(size, count))
    is_inside = shaped(places <= last, [*places.shape, *[1] * (-dim - 1)])
    return choose(is_inside, along(x, dim, torch.minimum(places, last)), 0)


def _window_lengths(like: Tensor, size: Number, count: Number, trailing: int) -> Tensor:
    first, last = _adaptive_windows(like, size, count, trailing)
    return cast(last - first + 1, like.dtype)


def _shrinking_first(before: Sizes, after: Sizes) -> list[int]:
    return sorted(range(-len(after), 0), key=lambda dim: example(after[dim]) > example(before[dim]))


@_in_2d_and_3d("_adaptive_avg_pool{}d", state=floating)
def _adaptive_avg_pool_as_means(rank: int, x: Tensor, counts: Sequence[Number]) -> Tensor:
    if any(same(count, 0) for count in counts):
        return filled(x, 0, [*x.shape[:-rank], *counts])
    for dim in _shrinking_first(x.shape, counts):
        size, count = x.shape[dim], counts[dim]
        if not known(size % count == 0):
            shares = _window_lengths(x, size, count, -dim - 1) / _longest_window(size, count)
            x = aten.mean.dim(_in_adaptive_windows(x, dim, count), [dim]) / shares
        elif not same(size, count):
            x = aten.mean.dim(shaped(x, resized(x.shape, dim, count, size // count)), [dim])
    return x


@_in_2d_and_3d("_adaptive_avg_pool{}d_backward", state=floating)
def _adaptive_avg_pool_backward_as_sums(rank: int, grad: Tensor, x: Tensor) -> Tensor:
    """The windows that an element lies in are a window of the pooling the other way round."""
    if any(same(count, 0) for count in grad.shape[-rank:]):
        return filled(x, 0, x.shape)
    for dim in _shrinking_first(grad.shape, x.shape[-rank:]):
        shares = grad / _window_lengths(grad, x.shape[dim], grad.shape[dim], -dim - 1)
        grad = aten.sum.dim_IntList(_in_adaptive_windows(shares, dim, x.shape[dim]), [dim])
    return grad


def _sources(like: Tensor, size: Number, count: Number, corners: bool, scale: float | None) -> tuple[Tensor, Tensor]:
    """For each of `count` results, the element before it, and how far it lies towards the next."""
    inputs, outputs = (size - 1, torch.sym_max(count - 1, 1)) if corners else (1, scale) if scale else (size, count)
    if like.dtype is not torch.float16:
        place = cast(positions(like, count), torch.promote_types(like.dtype, torch.float32))
        place = place * (inputs / outputs) if corners else ((place + 0.5) * (inputs / outputs) - 0.5).relu()
        before = aten.clamp.default(cast(place, torch.int64), None, size - 1)
        return before, cast(aten.clamp.default(place - cast(before, place.dtype), None, 1), like.dtype)
    if scale and not corners:  # float16 does not hold a place, so that is a fraction of integers.
        outputs, inputs = Fraction(scale).limit_denominator(1000).as_integer_ratio()
    above = positions(like, count) * (2 * inputs)
    above = above if corners else (above + (inputs - outputs)).relu()
    before = torch.div(above, 2 * outputs, rounding_mode="floor")
    return before, cast(above - before * (2 * outputs), like.dtype) / (2 * outputs)


def _interpolated(x: Tensor, counts: Sizes, corners: bool, scales: Sequence[float | None]) -> Tensor:
    """As a weighted sum, like the kernel. A step from one neighbour to the other would make NaN of an infinity."""
    for dim in reversed(range(-len(counts), 0)):
        if not same(x.shape[dim], counts[dim]):
            before, share = _sources(x, x.shape[dim], counts[dim], corners, scales[dim])
            after, share = (
                aten.clamp.default(before + 1, None, x.shape[dim] - 1),
                shaped(share, [counts[dim], *[1] * (-dim - 1)]),
            )
            x = (
                aten.index_select.default(x, dim, before) * (1 - share)
                + aten.index_select.default(x, dim, after) * share
            )
    return x


@floating(aten.upsample_linear1d.default, aten.upsample_bilinear2d.default, aten.upsample_trilinear3d.default)
def _upsample_as_weighted_sum(x: Tensor, counts: Sizes, corners: bool, *scales: float | None) -> Tensor:
    return _interpolated(x, counts, corners, scales)


@floating(aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec, result=True)
def _upsample_by_factors(result: Tensor, x: Tensor, _: object, corners: bool, scales: Sequence[float] | None) -> Tensor:
    return _interpolated(x, result.shape[2:], corners, scales or [None] * (x.dim() - 2))
