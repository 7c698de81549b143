"""Sums, products, quotients, rounding and clamping."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from refunc.legalize.identities.common import (
    Number,
    Operand,
    as_tensor,
    aten,
    cast,
    choose,
    common_dtype,
    filled,
    is_integer,
    promoted,
    reversed_order,
)
from refunc.legalize.identities.registry import floating, identity


def _is(number: object, value: float) -> bool:
    return isinstance(number, int | float) and number == value


def _in(result: Tensor, operand: Operand) -> Operand:
    return cast(operand, result.dtype) if isinstance(operand, Tensor) else operand


@identity(aten.neg.default)
def _neg_as_product(x: Tensor) -> Tensor:
    return x * -1


@identity(aten.neg.default)
def _neg_as_difference(x: Tensor) -> Tensor:
    return filled(x, -0.0 if x.is_floating_point() else 0) - x


@identity(aten.sub.Tensor, result=True)
def _sub_as_add(result: Tensor, a: Tensor, b: Operand, alpha: Number) -> Tensor:
    return a + -_in(result, b) if _is(alpha, 1) else NotImplemented


@identity(aten.add.Tensor, result=True)
def _add_as_sub(result: Tensor, a: Tensor, b: Operand, alpha: Number) -> Tensor:
    if not _is(alpha, 1):
        return NotImplemented
    return aten.bitwise_or.Tensor(*promoted(a, b)) if result.dtype is torch.bool else _in(result, a) - -_in(result, b)


@identity(aten.add.Tensor, result=True)
def _add_without_alpha(result: Tensor, a: Tensor, b: Operand, alpha: Number) -> Tensor:
    return NotImplemented if _is(alpha, 1) or result.dtype is torch.bool else a + _in(result, b) * alpha


@identity(aten.sub.Tensor, result=True)
def _sub_without_alpha(result: Tensor, a: Tensor, b: Operand, alpha: Number) -> Tensor:
    return NotImplemented if _is(alpha, 1) else a - _in(result, b) * alpha


@floating(aten.rsub.Scalar)
def _rsub_as_sub(x: Tensor, number: Number, alpha: Number) -> Tensor:
    return aten.sub.Tensor(as_tensor(number, x), x, alpha=alpha)


@identity(aten.mul.Tensor)
def _mul_as_and(a: Tensor, b: Operand) -> Tensor:
    return aten.bitwise_and.Tensor(*promoted(a, b)) if common_dtype(a, b) is torch.bool else NotImplemented


@identity(aten.reciprocal.default, result=True)
def _reciprocal_as_quotient(result: Tensor, x: Tensor) -> Tensor:
    return filled(result, 1) / cast(x, result.dtype)


@identity(aten.reciprocal.default, result=True)
def _reciprocal_as_power(result: Tensor, x: Tensor) -> Tensor:
    return cast(x, result.dtype) ** -1


@floating(aten.div.Tensor)
def _div_by_number(a: Tensor, b: Operand) -> Tensor:
    """Where the number's reciprocal is far from overflow and from underflow."""
    return a * (1 / b) if isinstance(b, int | float) and 1e-4 < abs(b) < 1e4 else NotImplemented


@floating(aten.div.Tensor, lossy=True)
def _div_as_reciprocal(a: Tensor, b: Operand) -> Tensor:
    """Where the divisor is not subnormal. The reciprocal of a huge one has few digits."""
    return a * as_tensor(b, a).reciprocal()


@identity(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _rounded_div_as_other_mode(a: Tensor, b: Operand, mode: str | None) -> Tensor:
    if mode is None:
        return a / b
    if common_dtype(a, b).is_floating_point:
        return (a / b).trunc() if mode == "trunc" else NotImplemented
    a, b = promoted(a, b)
    other = torch.div(a, b, rounding_mode="floor" if mode == "trunc" else "trunc")
    differs = cast((other * b != a) & ((a < 0) != (b < 0)), a.dtype)
    return other + differs if mode == "trunc" else other - differs


@identity(aten.remainder.Tensor, aten.remainder.Scalar)
def _integer_remainder(a: Tensor, b: Operand) -> Tensor:
    a, b = promoted(a, b)
    return a - torch.div(a, b, rounding_mode="floor") * b if is_integer(a) else NotImplemented


@identity(aten.fmod.Tensor, aten.fmod.Scalar)
def _integer_fmod(a: Tensor, b: Operand) -> Tensor:
    a, b = promoted(a, b)
    return a - torch.div(a, b, rounding_mode="trunc") * b if is_integer(a) else NotImplemented


@floating(aten.remainder.Tensor, aten.remainder.Scalar)
def _remainder_as_fmod(a: Tensor, b: Operand) -> Tensor:
    b = as_tensor(b, a)
    rest = torch.fmod(a, b)
    return choose((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@floating(aten.fmod.Tensor, aten.fmod.Scalar, lossy=True)
def _fmod_as_quotient(a: Tensor, b: Operand) -> Tensor:
    """The product is rounded, so a large quotient leaves few digits."""
    if a.dtype is torch.float16:  # The quotient would overflow.
        return NotImplemented
    b = as_tensor(b, a)
    rest = a - torch.div(a, b, rounding_mode="trunc") * b
    return choose(a.abs() < b.abs(), a, rest)


@identity(aten.abs.default)
def _abs_as_product(x: Tensor) -> Tensor:
    return x * x.sign()


@identity(aten.abs.default, values_only=True)
def _abs_as_maximum(x: Tensor) -> Tensor:
    return torch.maximum(x, -x) + 0 if x.dtype.is_signed else x


@identity(aten.sign.default, aten.sgn.default)
def _sign_as_comparisons(x: Tensor) -> Tensor:
    return x if x.dtype is torch.bool else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@identity(aten.floor.default, aten.ceil.default, aten.trunc.default, aten.round.default)
def _rounded_integer(x: Tensor) -> Tensor:
    return x if is_integer(x) else NotImplemented


@floating(aten.ceil.default)
def _ceil_as_floor(x: Tensor) -> Tensor:
    return -(-x).floor()


@floating(aten.floor.default)
def _floor_as_ceil(x: Tensor) -> Tensor:
    return -(-x).ceil()


@floating(aten.floor.default)
def _floor_as_trunc(x: Tensor) -> Tensor:
    whole = x.trunc()
    return choose(x < whole, whole - 1, whole)


@floating(aten.trunc.default)
def _trunc_as_floor(x: Tensor) -> Tensor:
    return choose(x < 0, x.ceil(), x.floor())


@floating(aten.trunc.default)
def _trunc_as_quotient(x: Tensor) -> Tensor:
    return torch.div(x, 1, rounding_mode="trunc")


@floating(aten.trunc.default, values_only=True)
def _trunc_as_casts(x: Tensor) -> Tensor:
    """A float too large for the cast is whole already."""
    return choose(x.abs() < 1 / torch.finfo(x.dtype).eps, cast(cast(x, torch.int64), x.dtype), x)


@floating(aten.round.default)
def _round_as_floor(x: Tensor) -> Tensor:
    """A half goes to the even neighbour."""
    below = x.floor()
    rest, is_odd = x - below, (below * 0.5).floor() * 2 < below
    return choose((rest > 0.5) | ((rest == 0.5) & is_odd), below + 1, below)


@identity(aten.minimum.default)
def _minimum_as_maximum(a: Tensor, b: Tensor) -> Tensor:
    return reversed_order(torch.maximum(*map(reversed_order, promoted(a, b))))


@identity(aten.maximum.default)
def _maximum_as_minimum(a: Tensor, b: Tensor) -> Tensor:
    return reversed_order(torch.minimum(*map(reversed_order, promoted(a, b))))


@identity(aten.maximum.default, values_only=True)
def _maximum_as_where(a: Tensor, b: Tensor) -> Tensor:
    a, b = promoted(a, b)
    return choose((a < b) | (b != b) if a.is_floating_point() else a < b, b, a)


@identity(aten.fmax.default)
def _fmax_as_where(a: Tensor, b: Tensor) -> Tensor:
    a, b = promoted(a, b)
    return choose((a >= b) | (b != b), a, b)


@identity(aten.fmin.default)
def _fmin_as_where(a: Tensor, b: Tensor) -> Tensor:
    a, b = promoted(a, b)
    return choose((a <= b) | (b != b), a, b)


@identity(aten.relu.default, values_only=True)
def _relu_as_maximum(x: Tensor) -> Tensor:
    return torch.maximum(x, filled(x, 0))


@identity(aten.relu.default, values_only=True)
def _relu_as_clamp(x: Tensor) -> Tensor:
    return aten.clamp.default(x, 0)


@identity(aten.relu.default)
def _relu_as_where(x: Tensor) -> Tensor:
    return choose(x <= 0, 0, x)


@identity(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default, result=True, values_only=True)
def _clamp_as_extremes(result: Tensor, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = cast(x, result.dtype)
    x = x if low is None else torch.maximum(x, _bound(low, x))
    return x if high is None else torch.minimum(x, _bound(high, x))


# Later, a value at a bound gets no gradient, or shares it with a tensor bound unless the two bounds meet.
_CLAMP_PASSES_TIES = torch.__version__ < "2.14.0.dev0"


@identity(aten.clamp.default, result=True)
def _clamp_as_where(result: Tensor, x: Tensor, low: Number | None, high: Number | None) -> Tensor:
    if any(isinstance(each, float) and math.isnan(each) for each in (low, high)):
        return NotImplemented
    x = cast(x, result.dtype)
    below, above = (torch.lt, torch.gt) if _CLAMP_PASSES_TIES else (torch.le, torch.ge)
    x = x if low is None else choose(below(x, bound := _bound(low, x)), bound, x)
    return x if high is None else choose(above(x, bound := _bound(high, x)), bound, x)


@identity(aten.clamp.Tensor, result=True, for_gradient=True)
def _clamp_between_tensors(result: Tensor, x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    if not result.is_floating_point():
        return NotImplemented
    chosen = x = cast(x, result.dtype)
    if low is not None:
        low = _bound(low, x)
        chosen = choose((chosen < low) | low.isnan(), low, chosen)
    if high is not None:
        high = _bound(high, x)
        chosen = choose((chosen > high) | high.isnan(), high, chosen)
    if _CLAMP_PASSES_TIES:
        return chosen
    shared = _clamp_as_extremes(result, x, low, high)
    return shared if low is None or high is None else choose(low < high, shared, chosen)


def _bound(limit: Operand, x: Tensor) -> Tensor:
    if is_integer(x) and isinstance(limit, int | float):
        limit = min(max(limit, torch.iinfo(x.dtype).min), torch.iinfo(x.dtype).max)
    return as_tensor(limit, x)
