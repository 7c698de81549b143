"""Convolutions and pooling, forward and backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from refunc.decompose.table import Entry
from refunc.ir.sizes import Int, same
from refunc.legalize.identities.common import (
    Number,
    aten,
    cast,
    choose,
    extreme,
    filled,
    has_elements,
    positions,
    shaped,
    spread,
    widened,
)
from refunc.legalize.identities.registry import identity

Sizes = Sequence[Int]


def _each(rank: int, *options: Sizes | int) -> list[list[Int]]:
    """One number stands for every dimension."""
    lists: list[list[Int]] = [[option] if isinstance(option, int) else list(option) for option in options]
    return [each * rank if len(each) == 1 else each for each in lists]


def _padded(x: Tensor, before: Sizes, after: Sizes, value: float = 0) -> Tensor:
    pads = [n for pair in zip(before[::-1], after[::-1]) for n in pair]
    return x if all(same(n, 0) for n in pads) else aten.constant_pad_nd.default(x, pads, value)


def _cropped(x: Tensor, shape: Sizes) -> Tensor:
    for dim, size in enumerate(shape, x.dim() - len(shape)):
        x = x if same(x.shape[dim], size) else aten.slice.Tensor(x, dim, 0, size)
    return x


def _windows(x: Tensor, counts: Sizes, kernel: Sizes, stride: Sizes, dilation: Sizes) -> Tensor:
    """The last dimensions of `x` become those of `counts`, and one more for the elements of a window."""
    rank, lead = len(kernel), x.shape[: x.dim() - len(kernel)]
    places = [
        positions(x, counts[dim], 2 * rank - dim - 1) * stride[dim]
        + positions(x, kernel[dim], rank - dim - 1) * dilation[dim]
        for dim in range(rank)
    ]
    return shaped(aten.index.Tensor(x, [*[None] * len(lead), *places]), [*lead, *counts, math.prod(kernel)])


@identity(aten.convolution.default)
def _convolution_in_2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, transposed: bool,
    extra: Sizes, groups: Int,
) -> Tensor:  # fmt: skip
    if x.dim() != 3:
        return NotImplemented
    options = [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *extra], groups
    return aten.squeeze.dims(aten.convolution.default(x.unsqueeze(2), weight.unsqueeze(2), bias, *options), [2])


@identity(aten.convolution.default)
def _convolution_by_rank(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, transposed: bool,
    extra: Sizes, groups: Int,
) -> Tensor:  # fmt: skip
    if transposed:
        return getattr(aten, f"conv_transpose{x.dim() - 2}d")(x, weight, bias, stride, padding, extra, groups, dilation)
    return getattr(aten, f"conv{x.dim() - 2}d")(x, weight, bias, stride, padding, dilation, groups)


@identity(aten.convolution.default, result=True)
def _convolution_as_bmm(
    result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes,
    transposed: bool, _: Sizes, groups: Int,
) -> Tensor:  # fmt: skip
    """An infinite weight that meets the padding gives NaN, as it does in some of torch's kernels."""
    if transposed or not has_elements(x):
        return NotImplemented
    rank, batch, counts = x.dim() - 2, x.shape[0], result.shape[2:]
    stride, padding, dilation = _each(rank, stride, padding, dilation)
    places, area, depth = math.prod(counts), math.prod(weight.shape[2:]), weight.shape[1]
    windows = _windows(_padded(x, padding, padding), counts, weight.shape[2:], stride, dilation)
    columns = aten.permute.default(shaped(windows, [batch, groups, depth, places, area]), [1, 2, 4, 0, 3])
    filters = shaped(weight, [groups, weight.shape[0] // groups, depth * area])
    product = aten.bmm.default(filters, shaped(columns, [groups, depth * area, batch * places]))
    output = aten.transpose.int(shaped(product, [weight.shape[0], batch, *counts]), 0, 1)
    return output if bias is None else output + shaped(bias, [weight.shape[0], *[1] * rank])


@identity(aten.convolution.default, result=True)
def _transposed_convolution_as_index_put(
    result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes,
    transposed: bool, _: Sizes, groups: Int,
) -> Tensor:  # fmt: skip
    """Each input adds a window to the output. Zeros between the inputs would turn an infinite weight into NaN."""
    if not transposed or not has_elements(x):
        return NotImplemented
    rank, batch, kernel = x.dim() - 2, x.shape[0], weight.shape[2:]
    stride, padding, dilation = _each(rank, stride, padding, dilation)
    depth, channels, places = x.shape[1] // groups, result.shape[1], math.prod(x.shape[2:])
    inputs = shaped(aten.transpose.int(x, 0, 1), [groups, depth, batch * places])
    filters = aten.transpose.int(shaped(weight, [groups, depth, math.prod(weight.shape[1:])]), 1, 2)
    parts = shaped(aten.bmm.default(filters, inputs), [channels, math.prod(kernel), batch, places])
    room = [size + 2 * pad for size, pad in zip(result.shape[2:], padding)]
    targets = _windows(shaped(positions(x, math.prod(room)), room), x.shape[2:], kernel, stride, dilation)
    output = aten.index_put.default(
        filled(widened(x), 0, [batch, channels, math.prod(room)]),
        [None, None, shaped(targets, [places, math.prod(kernel)])],
        aten.permute.default(widened(parts), [2, 0, 3, 1]),
        True,
    )
    margin = [-pad for pad in padding]
    output = _padded(shaped(cast(output, x.dtype), [batch, channels, *room]), margin, margin)
    return output if bias is None else output + shaped(bias, [channels, *[1] * rank])


def _weight_gradient(
    x: Tensor, grad: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, groups: Int
) -> Tensor:
    """The batch takes the part of the channels, and the stride that of the dilation."""
    batch, depth, rest = x.shape[0], x.shape[1] // groups, x.shape[2:]
    order = [2, 1, 0, *range(3, x.dim() + 1)]
    x = shaped(aten.permute.default(shaped(x, [batch, groups, depth, *rest]), order), [depth, groups * batch, *rest])
    options = dilation, padding, stride, False, [0] * len(rest), groups
    found = aten.convolution.default(x, aten.transpose.int(grad, 0, 1), None, *options)
    return _cropped(aten.transpose.int(found, 0, 1), kernel)


@identity(aten.convolution_backward.default)
def _convolution_backward_as_convolutions(
    grad: Tensor, x: Tensor, weight: Tensor, _: object, stride: Sizes, padding: Sizes, dilation: Sizes,
    transposed: bool, extra: Sizes, groups: Int, wanted: Sequence[bool],
) -> Sequence[Tensor | None]:  # fmt: skip
    rank, kernel = x.dim() - 2, weight.shape[2:]
    stride, padding, dilation = _each(rank, stride, padding, dilation)
    of_bias = aten.sum.dim_IntList(grad, [0, *range(2, x.dim())]) if wanted[2] else None
    if not has_elements(x):
        return filled(x, 0, x.shape), filled(weight, 0, weight.shape), of_bias
    if transposed:
        of_x = aten.convolution.default(grad, weight, None, stride, padding, dilation, False, [0] * rank, groups)
        of_weight = _weight_gradient(grad, x, kernel, stride, padding, dilation, groups)
        return _cropped(of_x, x.shape), of_weight, of_bias
    sizes = zip(x.shape[2:], grad.shape[2:], kernel, stride, padding, dilation)
    unread = [size + 2 * pad - (count - 1) * step - (k - 1) * gap - 1 for size, count, k, step, pad, gap in sizes]
    of_x = aten.convolution.default(grad, weight, None, stride, padding, dilation, True, unread, groups)
    return of_x, _weight_gradient(x, grad, kernel, stride, padding, dilation, groups), of_bias


def _pooled(
    x: Tensor, counts: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, fill: float
) -> Tensor:
    """The windows of a pooling. With `ceil_mode`, the last may reach past the padding."""
    after = [pad + step for pad, step in zip(padding, stride)]
    return _windows(_padded(x, padding, after, fill), counts, kernel, stride, dilation)


def _numbered(x: Tensor, rank: int) -> Tensor:
    return shaped(positions(x, math.prod(x.shape[-rank:])), x.shape[-rank:])


def _largest(windows: Tensor, places: Tensor, size: Int) -> tuple[Tensor, Tensor]:
    """And the place of the first such element, or of the last NaN. The padding has the place -1."""
    largest = aten.amax.default(windows, [-1], True)
    first = aten.amin.default(choose((windows == largest) & (places >= 0), places, size), [-1])
    last_nan = aten.amax.default(choose(windows != windows, places, -1), [-1])
    return shaped(largest, first.shape), choose(last_nan < 0, first, last_nan)


def _in_2d_and_3d(name: str, **traits: bool) -> Callable[[Entry], Entry]:
    """State an identity for both ops of this name. Its function first gets the number of dimensions."""

    def register(function: Entry) -> Entry:
        for rank in (2, 3):
            bound = functools.update_wrapper(functools.partial(function, rank), function)
            identity(getattr(aten, name.format(rank)).default, **traits)(bound)
        return function

    return register


@_in_2d_and_3d("max_pool{}d_with_indices", result=True, values_only=True)
def _max_pool_as_windows(
    rank: int,
    result: Sequence[Tensor],
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    _: bool,
) -> tuple[Tensor, Tensor]:
    counts, size = result[0].shape[-rank:], math.prod(x.shape[-rank:])
    kernel, stride, padding, dilation = _each(rank, kernel, stride or kernel, padding, dilation)
    windows = _pooled(x, counts, kernel, stride, padding, dilation, extreme(x.dtype, largest=False))
    places = _pooled(_numbered(x, rank), counts, kernel, stride, padding, dilation, -1)
    return _largest(windows, places, size)


@_in_2d_and_3d("adaptive_max_pool{}d", values_only=True)
def _adaptive_max_pool_as_windows(rank: int, x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A window that is shorter than the longest repeats its last element."""
    if not all(isinstance(n, int) and n for n in (*counts, *x.shape[-rank:])):
        return NotImplemented
    indices, area = [], 1
    for dim, (size, count) in enumerate(zip(x.shape[-rank:], counts)):
        longest, window = -(-size // count) + (size % count > 0), positions(x, count, 2 * rank - dim - 1)
        first, last = (torch.div(n, count, rounding_mode="floor") for n in (window * size, (window + 1) * size - 1))
        indices.append(torch.minimum(first + positions(x, longest, rank - dim - 1), last))
        area *= longest
    windows = shaped(aten.index.Tensor(x, [*[None] * (x.dim() - rank), *indices]), [*x.shape[:-rank], *counts, area])
    places = shaped(aten.index.Tensor(_numbered(x, rank), indices), [*counts, area])
    return _largest(windows, places, math.prod(x.shape[-rank:]))


@_in_2d_and_3d("max_pool{}d_with_indices_backward")
@_in_2d_and_3d("adaptive_max_pool{}d_backward")
def _max_pool_backward_as_scatter_add(rank: int, grad: Tensor, x: Tensor, *options: Tensor) -> Tensor:
    index, grad = (shaped(each, [*x.shape[:-rank], math.prod(grad.shape[-rank:])]) for each in (options[-1], grad))
    zeros = filled(x, 0, [*x.shape[:-rank], math.prod(x.shape[-rank:])])
    return shaped(aten.scatter_add.default(zeros, -1, index, grad), x.shape)


@_in_2d_and_3d("avg_pool{}d", result=True)
def _avg_pool_as_windows(
    rank: int, result: Tensor, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, _: bool, with_padding: bool,
    divisor: int | None,
) -> Tensor:  # fmt: skip
    if not x.is_floating_point():
        return NotImplemented
    counts, wide = result.shape[-rank:], widened(x)
    kernel, stride, padding = _each(rank, kernel, stride or kernel, padding)
    totals = aten.sum.dim_IntList(_pooled(wide, counts, kernel, stride, padding, [1] * rank, 0), [-1])
    return cast(totals / (divisor or _divisors(wide, counts, kernel, stride, padding, with_padding)), x.dtype)


@_in_2d_and_3d("avg_pool{}d_backward")
def _avg_pool_backward_as_index_put(
    rank: int, grad: Tensor, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, _: bool, with_padding: bool,
    divisor: int | None,
) -> Tensor:  # fmt: skip
    """What falls on the padding goes to one more element, which is dropped."""
    counts, lead, size, wide = grad.shape[-rank:], x.shape[:-rank], math.prod(x.shape[-rank:]), widened(grad)
    kernel, stride, padding = _each(rank, kernel, stride or kernel, padding)
    shares = wide / (divisor or _divisors(cast(x, wide.dtype), counts, kernel, stride, padding, with_padding))
    places = _pooled(_numbered(x, rank), counts, kernel, stride, padding, [1] * rank, -1)
    shares = spread(aten.unsqueeze.default(shares, -1), [*lead, *places.shape])
    totals = aten.index_put.default(filled(wide, 0, [*lead, size + 1]), [*[None] * len(lead), places], shares, True)
    return cast(shaped(aten.slice.Tensor(totals, -1, 0, size), x.shape), x.dtype)


@_in_2d_and_3d("_adaptive_avg_pool{}d")
def _adaptive_avg_pool_as_masked_sums(rank: int, x: Tensor, counts: Sizes) -> Tensor:
    means = widened(x)
    for dim, count in enumerate(counts, -rank):
        inside, lengths = _adaptive_windows(means, x.shape[dim], count, -dim - 1)
        means = aten.sum.dim_IntList(choose(inside, aten.unsqueeze.default(means, dim - 1), 0) / lengths, [dim])
    return cast(means, x.dtype)


@_in_2d_and_3d("_adaptive_avg_pool{}d_backward")
def _adaptive_avg_pool_backward_as_masked_sums(rank: int, grad: Tensor, x: Tensor) -> Tensor:
    shares = widened(grad)
    for dim in range(-rank, 0):
        inside, lengths = _adaptive_windows(shares, x.shape[dim], grad.shape[dim], -dim - 1)
        shares = aten.sum.dim_IntList(choose(inside, aten.unsqueeze.default(shares, dim) / lengths, 0), [dim - 1])
    return cast(shares, x.dtype)


def _divisors(x: Tensor, counts: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, with_padding: bool) -> Tensor:
    """How many elements of each window count."""
    rank = len(kernel)
    counted = _padded(filled(x, 1, x.shape[-rank:]), padding, padding, int(with_padding))
    return aten.sum.dim_IntList(_pooled(counted, counts, kernel, stride, [0] * rank, [1] * rank, 0), [-1])


def _adaptive_windows(like: Tensor, size: int, count: Number, trailing: int) -> tuple[Tensor, Tensor]:
    """Which of `size` elements lie in each of `count` windows, and how many do."""
    window, element = positions(like, count, trailing + 1), positions(like, size, trailing)
    inside = (window * size < (element + 1) * count) & (element * count < (window + 1) * size)
    return inside, aten.sum.dim_IntList(cast(inside, like.dtype), [1], True)
