"""Which elements two layouts of one storage have in common, at the example sizes.

Cheap bounds decide most cases. The rest list addresses; past a size limit the answer is the
cautious one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from refunc.ir.layout import Layout

_MOST_ADDRESSES = 1 << 25


def overlaps_itself(layout: Layout) -> bool:
    if layout.is_dense:
        return False
    layout = layout.example
    reach = 0
    for dim in sorted(layout.long_dims, key=layout.stride.__getitem__):
        if layout.stride[dim] <= reach:
            break
        reach += (layout.size[dim] - 1) * layout.stride[dim]
    else:
        return False
    if layout.numel > min(layout.span, _MOST_ADDRESSES):
        return True
    return bool(_addresses(layout, layout.dtype.itemsize).unique().numel() < layout.numel)


def overlap(a: Layout, b: Layout) -> bool:
    a, b = a.example, b.example
    if a.empty or b.empty or end_byte(a) <= first_byte(b) or end_byte(b) <= first_byte(a) or _interleaved(a, b):
        return False
    if (a.is_dense and b.is_dense) or a.offset == b.offset == 0 or a.numel + b.numel > _MOST_ADDRESSES:
        return True
    unit = min(a.dtype.itemsize, b.dtype.itemsize)
    return bool(torch.isin(_addresses(a, unit), _addresses(b, unit)).any())


def covers(parts: Sequence[Layout], inner: Layout) -> bool:
    """Whether every element of `inner` lies in one of `parts`."""
    parts, inner = [part.example for part in parts], inner.example
    if inner.empty or any(part.same_elements(inner) for part in parts):
        return True
    if any(
        part.is_dense and first_byte(part) <= first_byte(inner) and end_byte(inner) <= end_byte(part) for part in parts
    ):
        return True
    if sum(each.numel for each in (*parts, inner)) > _MOST_ADDRESSES:
        return False
    unit = min(each.dtype.itemsize for each in (*parts, inner))
    known = torch.cat([_addresses(part, unit).flatten() for part in parts])
    return bool(torch.isin(_addresses(inner, unit), known).all())


def order_matters(target: Layout, operand: Layout, *, copying: bool) -> bool:
    """Whether an elementwise write reads, for one element, what it changes for another."""
    target, operand = target.example, operand.example
    if operand.dtype != target.dtype or target.numel > _MOST_ADDRESSES:
        return True
    unit = target.dtype.itemsize
    written = _addresses(target, unit)
    read = _addresses(operand, unit).expand_as(written)
    elsewhere = read != written
    # Copying an element onto itself changes nothing.
    changed = written[elsewhere] if copying and operand.bits == target.bits else written
    return bool(torch.isin(read[elsewhere], changed).any())


def first_byte(layout: Layout) -> int:
    return int(layout.offset * layout.dtype.itemsize)


def end_byte(layout: Layout) -> int:
    return int((layout.offset + layout.span) * layout.dtype.itemsize)


def _interleaved(a: Layout, b: Layout) -> bool:
    """Whether the two occupy different phases of some period, as two columns of a matrix do."""
    if a.dtype != b.dtype:
        return False
    strides = [each.stride[dim] for each in (a, b) for dim in each.long_dims]
    for least in set(strides) - {0}:
        period = math.gcd(*(stride for stride in strides if stride >= least))
        reach_a, reach_b = (
            sum((each.size[d] - 1) * each.stride[d] for d in each.long_dims if each.stride[d] < least)
            for each in (a, b)
        )
        if reach_a < (b.offset - a.offset) % period < period - reach_b:
            return True
    return False


def _addresses(layout: Layout, unit: int) -> torch.Tensor:
    """The address of each `unit` bytes of each element, with one extra last dimension."""
    width = layout.dtype.itemsize // unit
    addresses = torch.tensor(layout.offset)
    for length, stride in zip(layout.size, layout.stride):
        addresses = addresses[..., None] + torch.arange(length) * stride
    return addresses[..., None] * width + torch.arange(width)
