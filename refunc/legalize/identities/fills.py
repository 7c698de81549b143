"""Ops that make a tensor from numbers."""

from __future__ import annotations

from torch import Tensor

from refunc.ir.sizes import same
from refunc.legalize.identities.common import Number, as_tensor, aten, cast, filled, fits, is_integer, spread
from refunc.legalize.identities.registry import identity


def _like(result: Tensor, value: Number) -> Tensor:
    if fits(value, result.dtype):
        return filled(result, value, result.shape)
    return aten.clone.default(spread(as_tensor(value, result), result.shape))


@identity(aten.full_like.default, aten.fill.Scalar, result=True, any_dtype=True)
def _filled_like(result: Tensor, _: Tensor, value: Number, *options: object) -> Tensor:
    return _like(result, value)


@identity(aten.new_full.default, result=True, any_dtype=True)
def _new_full(result: Tensor, _: Tensor, shape: object, value: Number, *options: object) -> Tensor:
    return _like(result, value)


@identity(aten.scalar_tensor.default, result=True, any_dtype=True)
def _scalar_as_full(result: Tensor, value: Number, *options: object) -> Tensor:
    return as_tensor(value, result)


@identity(aten.ones.default, aten.ones_like.default, aten.new_ones.default, result=True, any_dtype=True)
def _ones_as_full(result: Tensor, *_: object) -> Tensor:
    return _like(result, 1)


@identity(aten.empty.memory_format, aten.empty_strided.default, result=True, any_dtype=True)
@identity(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, result=True, any_dtype=True)
def _zeros_as_full(result: Tensor, *_: object) -> Tensor:
    return _like(result, 0)


@identity(aten.full.default, result=True, any_dtype=True)
def _full_as_scalar(result: Tensor, shape: object, value: Number, *options: object) -> Tensor:
    scalar = aten.scalar_tensor.default(value, dtype=result.dtype, device=result.device)
    return aten.clone.default(spread(scalar, result.shape)) if result.dim() else scalar


@identity(aten.full.default, result=True)
def _full_as_ones(result: Tensor, shape: object, value: Number, *options: object) -> Tensor:
    if not (result.is_floating_point() or (isinstance(value, int) and is_integer(result))):
        return NotImplemented
    return aten.ones.default(shape, dtype=result.dtype, device=result.device) * value


@identity(aten.arange.default, result=True)
def _arange_from_zero(result: Tensor, end: Number, *options: object) -> Tensor:
    return aten.arange.start_step(0, end, 1, dtype=result.dtype, device=result.device)


@identity(aten.arange.start, result=True)
def _arange_by_one(result: Tensor, start: Number, end: Number, *options: object) -> Tensor:
    return aten.arange.start_step(start, end, 1, dtype=result.dtype, device=result.device)


def _stepped(counts: Tensor, result: Tensor, start: Number, step: Number) -> Tensor:
    """Fractional steps are taken in float64, as the kernel takes them."""
    if isinstance(start, float) or isinstance(step, float):
        if not result.is_floating_point():
            return NotImplemented
        return cast(counts.double() * step + start, result.dtype)
    counts = counts if same(step, 1) else counts * step
    return cast(counts if same(start, 0) else counts + start, result.dtype)


@identity(aten.arange.start_step, result=True)
def _arange_as_count(result: Tensor, start: Number, _: Number, step: Number, *options: object) -> Tensor:
    return _stepped(aten.arange.default(result.shape[0], device=result.device), result, start, step)


@identity(aten.arange.start_step, result=True)
def _arange_as_cumsum(result: Tensor, start: Number, _: Number, step: Number, *options: object) -> Tensor:
    ones = aten.full.default(result.shape, 1, device=result.device)
    return _stepped(aten.cumsum.default(ones, 0) - 1, result, start, step)
