"""Sums, products, rounding and clamping."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import torch
from torch import Tensor

from refunc.ir.sizes import is_plain_number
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

# At a tie, `clamp`, `fmax` and `fmin` give their first operand the gradient. Later a value at a bound gets none, and
# two tensors share it unless the two bounds meet.
_FIRST_WINS_TIES = torch.__version__ < "2.14.0.dev0"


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
    return a + -_in(result, b) if is_plain_number(alpha, 1) else NotImplemented


@identity(aten.add.Tensor, result=True)
def _add_as_sub(result: Tensor, a: Tensor, b: Operand, alpha: Number) -> Tensor:
    if not is_plain_number(alpha, 1):
        return NotImplemented
    return aten.bitwise_or.Tensor(*promoted(a, b)) if result.dtype is torch.bool else _in(result, a) - -_in(result, b)


@floating(aten.add.Tensor, using=[operator.add])
@floating(aten.sub.Tensor, using=[operator.sub])
def _without_alpha(combine: Callable[[Tensor, Operand], Tensor], a: Tensor, b: Operand, alpha: Number) -> Tensor:
    return NotImplemented if is_plain_number(alpha, 1) else combine(a, b * alpha)


@identity(aten.add.Tensor, using=[operator.add], result=True)
@identity(aten.sub.Tensor, using=[operator.sub], result=True)
def _integers_without_alpha(
    combine: Callable[[Tensor, Operand], Tensor], result: Tensor, a: Tensor, b: Operand, alpha: Number
) -> Tensor:
    return (
        combine(a, _in(result, b) * alpha) if is_integer(result) and not is_plain_number(alpha, 1) else NotImplemented
    )


@identity(aten.rsub.Scalar, aten.rsub.Tensor)
def _rsub_as_sub(a: Tensor, b: Operand, alpha: Number) -> Tensor:
    return aten.sub.Tensor(*promoted(b, a), alpha=alpha)


@identity(aten.mul.Tensor)
def _mul_as_and(a: Tensor, b: Operand) -> Tensor:
    return aten.bitwise_and.Tensor(*promoted(a, b)) if common_dtype(a, b) is torch.bool else NotImplemented


@identity(aten.abs.default)
def _abs_as_product(x: Tensor) -> Tensor:
    """Adding 0 turns -0 into 0."""
    return x * x.sign() + 0 if x.is_floating_point() else x * x.sign()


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


@identity(aten.fmax.default, using=[torch.ge])
@identity(aten.fmin.default, using=[torch.le])
def _fmax_as_where(wins: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    a, b = promoted(a, b)
    chosen = choose(wins(a, b) | (b != b), a, b)
    return chosen if _FIRST_WINS_TIES or not a.is_floating_point() else choose(a == b, torch.maximum(a, b), chosen)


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
    if _wraps(result, low, high):
        return NotImplemented
    x = cast(x, result.dtype)
    x = x if low is None else torch.maximum(x, _bound(low, x))
    return x if high is None else torch.minimum(x, _bound(high, x))


@identity(aten.clamp.default, result=True)
def _clamp_as_where(result: Tensor, x: Tensor, low: Number | None, high: Number | None) -> Tensor:
    if _wraps(result, low, high) or any(isinstance(limit, float) and math.isnan(limit) for limit in (low, high)):
        return NotImplemented
    x = cast(x, result.dtype)
    below, above = (torch.lt, torch.gt) if _FIRST_WINS_TIES else (torch.le, torch.ge)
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
    if _FIRST_WINS_TIES:
        return chosen
    shared = _clamp_as_extremes(result, x, low, high)
    return shared if low is None or high is None else choose(low < high, shared, chosen)


def _wraps(result: Tensor, *limits: Operand | None) -> bool:
    """Some kernels take a negative bound for a large unsigned one."""
    return not result.dtype.is_signed and any(isinstance(limit, int) and limit < 0 for limit in limits)


def _bound(limit: Operand, x: Tensor) -> Tensor:
    if is_integer(x) and isinstance(limit, int | float):
        limit = min(max(limit, torch.iinfo(x.dtype).min), torch.iinfo(x.dtype).max)
    return as_tensor(limit, x)
