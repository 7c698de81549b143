"""Convolutions, forward and backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from refunc.ir.sizes import Int
from refunc.legalize.identities.common import (
    HALVES,
    aten,
    cast,
    cropped,
    filled,
    has_elements,
    padded,
    pieces_for,
    positions,
    shaped,
    widened,
)
from refunc.legalize.identities.registry import identity

Sizes = Sequence[Int]
MOST_TAPS = 64


def per_dimension(rank: int, *options: Sizes | int) -> list[list[Int]]:
    """One number stands for every dimension."""
    lists: list[list[Int]] = [[option] if isinstance(option, int) else list(option) for option in options]
    return [sizes * rank if len(sizes) == 1 else sizes for sizes in lists]


def windows_of(x: Tensor, counts: Sizes, kernel: Sizes, stride: Sizes, dilation: Sizes) -> Tensor:
    """The last dimensions of `x` become those of `counts`, and one more for the elements of a window."""
    rank, lead = len(kernel), x.shape[: x.dim() - len(kernel)]
    places = [
        positions(x, counts[dim], 2 * rank - dim - 1) * stride[dim]
        + positions(x, kernel[dim], rank - dim - 1) * dilation[dim]
        for dim in range(rank)
    ]
    return shaped(aten.index.Tensor(x, [*[None] * len(lead), *places]), [*lead, *counts, math.prod(kernel)])


def taps_of(x: Tensor, dim: int, count: Int, size: int, step: Int, gap: Int) -> list[Tensor]:
    """For each place in a window along one dimension, the element at that place in every window."""
    return [aten.slice.Tensor(x, dim, tap * gap, tap * gap + (count - 1) * step + 1, step) for tap in range(size)]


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


def _windows_in_pieces(
    x: Tensor, pieces: int, counts: Sizes, kernel: Sizes, stride: Sizes, dilation: Sizes
) -> list[Tensor]:
    """As `windows_of`, from slices, with a few places of each window in a piece."""
    taps = [aten.unsqueeze.default(x, -1)]
    for dim, (count, size, step, gap) in enumerate(zip(counts, kernel, stride, dilation), 2):
        taps = [inner for tap in taps for inner in taps_of(tap, dim, count, int(size), step, gap)]
    width = max(len(taps) // max(pieces, 1), 1)
    return [aten.cat.default(taps[start : start + width], -1) for start in range(0, len(taps), width)]


def _filtered(parts: Sequence[Tensor], filters: Tensor, groups: Int) -> list[Tensor]:
    """For each piece of the windows, its product with its share of the filters, by group."""
    shares = aten.split_with_sizes.default(filters, [part.shape[-1] for part in parts], 2) if parts[1:] else [filters]
    products, depth = [], filters.shape[1]
    for windows, share in zip(parts, shares):
        batch, places, taps = windows.shape[0], math.prod(windows.shape[2:-1]), windows.shape[-1]
        columns = aten.permute.default(shaped(windows, [batch, groups, depth, places, taps]), [1, 2, 4, 0, 3])
        rows = shaped(share, [groups, filters.shape[0] // groups, depth * taps])
        products.append(aten.bmm.default(rows, shaped(columns, [groups, depth * taps, batch * places])))
    return products


@identity(aten.convolution.default, using=[False], result=True)
@identity(aten.convolution.default, using=[True], result=True)
def _convolution_as_bmm(
    by_taps: bool, result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes,
    dilation: Sizes, transposed: bool, _: Sizes, groups: Int,
) -> Tensor:  # fmt: skip
    """On gathered windows, or on slices, a few at a time, where all windows at once would be large.

    An infinite weight that meets the padding gives NaN, as it does in some of torch's kernels.
    """
    if transposed or not has_elements(x):
        return NotImplemented
    rank, batch, counts, kernel = x.dim() - 2, x.shape[0], result.shape[2:], weight.shape[2:]
    stride, padding, dilation = per_dimension(rank, stride, padding, dilation)
    places, area = math.prod(counts), math.prod(kernel)
    pieces = pieces_for(batch * x.shape[1] * places * area, x, weight, result)
    pieces = 1 if x.dtype in HALVES else pieces  # Each partial sum would be rounded.
    has_few_taps = isinstance(area, int) and area <= MOST_TAPS
    if (not has_few_taps) if by_taps else (has_few_taps and pieces > 1):
        return NotImplemented
    x = padded(x, padding, padding)
    placing = counts, kernel, stride, dilation
    parts = _windows_in_pieces(x, pieces, *placing) if by_taps else [windows_of(x, *placing)]
    products = _filtered(parts, shaped(weight, [weight.shape[0], weight.shape[1], area]), groups)
    output = aten.transpose.int(shaped(functools.reduce(torch.add, products), [weight.shape[0], batch, *counts]), 0, 1)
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
    stride, padding, dilation = per_dimension(rank, stride, padding, dilation)
    depth, channels, places = x.shape[1] // groups, result.shape[1], math.prod(x.shape[2:])
    inputs = shaped(aten.transpose.int(x, 0, 1), [groups, depth, batch * places])
    filters = aten.transpose.int(shaped(weight, [groups, depth, math.prod(weight.shape[1:])]), 1, 2)
    parts = shaped(aten.bmm.default(filters, inputs), [channels, math.prod(kernel), batch, places])
    room = [size + 2 * pad for size, pad in zip(result.shape[2:], padding)]
    targets = windows_of(shaped(positions(x, math.prod(room)), room), x.shape[2:], kernel, stride, dilation)
    output = aten.index_put.default(
        filled(widened(x), 0, [batch, channels, math.prod(room)]),
        [None, None, shaped(targets, [places, math.prod(kernel)])],
        aten.permute.default(widened(parts), [2, 0, 3, 1]),
        True,
    )
    margin = [-pad for pad in padding]
    output = padded(shaped(cast(output, x.dtype), [batch, channels, *room]), margin, margin)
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
    return cropped(aten.transpose.int(found, 0, 1), kernel)


@identity(aten.convolution_backward.default)
def _convolution_backward_as_convolutions(
    grad: Tensor, x: Tensor, weight: Tensor, _: object, stride: Sizes, padding: Sizes, dilation: Sizes,
    transposed: bool, extra: Sizes, groups: Int, wanted: Sequence[bool],
) -> Sequence[Tensor | None]:  # fmt: skip
    rank, kernel = x.dim() - 2, weight.shape[2:]
    stride, padding, dilation = per_dimension(rank, stride, padding, dilation)
    of_bias = aten.sum.dim_IntList(grad, [0, *range(2, x.dim())]) if wanted[2] else None
    if not has_elements(x):
        return filled(x, 0, x.shape), filled(weight, 0, weight.shape), of_bias
    if transposed:
        of_x = aten.convolution.default(grad, weight, None, stride, padding, dilation, False, [0] * rank, groups)
        of_weight = _weight_gradient(grad, x, kernel, stride, padding, dilation, groups)
        return cropped(of_x, x.shape), of_weight, of_bias
    sizes = zip(x.shape[2:], grad.shape[2:], kernel, stride, padding, dilation)
    unread = [size + 2 * pad - (count - 1) * step - (k - 1) * gap - 1 for size, count, k, step, pad, gap in sizes]
    of_x = aten.convolution.default(grad, weight, None, stride, padding, dilation, True, unread, groups)
    return of_x, _weight_gradient(x, grad, kernel, stride, padding, dilation, groups), of_bias
