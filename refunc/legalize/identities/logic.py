"""Comparisons, and ops on booleans and bits. Every comparison with NaN is false, but for `ne`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from refunc.legalize.identities.common import (
    Operand,
    as_tensor,
    aten,
    cast,
    choose,
    common_dtype,
    filled,
    is_integer,
    promoted,
    shaped,
    spread,
    truth,
)
from refunc.legalize.identities.registry import identity

_EQ, _NE, _LT, _LE, _GT, _GE = ((op.Tensor, op.Scalar) for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge))


@identity(*_GE)
def _ge_as_le(a: Tensor, b: Operand) -> Tensor:
    return aten.le.Tensor(*promoted(b, a))


@identity(*_LE)
def _le_as_ge(a: Tensor, b: Operand) -> Tensor:
    return aten.ge.Tensor(*promoted(b, a))


@identity(*_GT)
def _gt_as_lt(a: Tensor, b: Operand) -> Tensor:
    return aten.lt.Tensor(*promoted(b, a))


@identity(*_LT)
def _lt_as_gt(a: Tensor, b: Operand) -> Tensor:
    return aten.gt.Tensor(*promoted(b, a))


@identity(*_LE)
def _le_as_lt(a: Tensor, b: Operand) -> Tensor:
    return (a < b) | (a == b) if common_dtype(a, b).is_floating_point else ~(a > b)


@identity(*_LT)
def _lt_as_le(a: Tensor, b: Operand) -> Tensor:
    return (a <= b) & ~(a >= b) if common_dtype(a, b).is_floating_point else ~(a >= b)


@identity(*_EQ)
def _eq_as_le(a: Tensor, b: Operand) -> Tensor:
    return (a <= b) & (a >= b)


@identity(*_EQ, any_dtype=True)
def _eq_as_ne(a: Tensor, b: Operand) -> Tensor:
    return ~(a != b)


@identity(*_NE, any_dtype=True)
def _ne_as_eq(a: Tensor, b: Operand) -> Tensor:
    return ~(a == b)


@identity(*_NE)
def _ne_as_lt(a: Tensor, b: Operand) -> Tensor:
    return NotImplemented if common_dtype(a, b).is_floating_point else (a < b) | (a > b)


@identity(aten.isnan.default, any_dtype=True)
def _isnan_as_ne(x: Tensor) -> Tensor:
    return x != x


@identity(aten.isinf.default)
def _isinf_as_eq(x: Tensor) -> Tensor:
    return x.abs() == math.inf if x.is_floating_point() else filled(x, False, x.shape, torch.bool)


@identity(aten.logical_not.default)
def _logical_not_as_bitwise(x: Tensor) -> Tensor:
    return aten.bitwise_not.default(x) if x.dtype is torch.bool else x == 0


@identity(aten.logical_and.default)
def _logical_and_as_bitwise(a: Tensor, b: Tensor) -> Tensor:
    return aten.bitwise_and.Tensor(truth(a), truth(b))


@identity(aten.logical_or.default)
def _logical_or_as_bitwise(a: Tensor, b: Tensor) -> Tensor:
    return aten.bitwise_or.Tensor(truth(a), truth(b))


@identity(aten.logical_xor.default)
def _logical_xor_as_ne(a: Tensor, b: Tensor) -> Tensor:
    return truth(a) != truth(b)


@identity(aten.bitwise_not.default)
def _not_as_logical(x: Tensor) -> Tensor:
    return aten.logical_not.default(x) if x.dtype is torch.bool else NotImplemented


@identity(aten.bitwise_not.default)
def _not_as_arithmetic(x: Tensor) -> Tensor:
    return x == filled(x, False) if x.dtype is torch.bool else as_tensor(-1, x) - x


@identity(aten.bitwise_not.default)
def _not_as_where(x: Tensor) -> Tensor:
    return choose(x, filled(x, False), True) if x.dtype is torch.bool else NotImplemented


def _are_boolean(a: Tensor, b: Operand) -> bool:
    return common_dtype(a, b) is torch.bool


@identity(aten.bitwise_and.Tensor)
def _and_as_logical(a: Tensor, b: Tensor) -> Tensor:
    return aten.logical_and.default(*promoted(a, b)) if _are_boolean(a, b) else NotImplemented


@identity(aten.bitwise_or.Tensor)
def _or_as_logical(a: Tensor, b: Tensor) -> Tensor:
    return aten.logical_or.default(*promoted(a, b)) if _are_boolean(a, b) else NotImplemented


@identity(aten.bitwise_and.Tensor)
def _and_as_product(a: Tensor, b: Tensor) -> Tensor:
    return a * b if _are_boolean(a, b) else NotImplemented


@identity(aten.bitwise_and.Tensor)
def _and_as_where(a: Tensor, b: Tensor) -> Tensor:
    return choose(a, b, a) if _are_boolean(a, b) else NotImplemented


@identity(aten.bitwise_or.Tensor)
def _or_as_where(a: Tensor, b: Tensor) -> Tensor:
    return choose(a, a, b) if _are_boolean(a, b) else NotImplemented


@identity(aten.bitwise_and.Tensor)
def _and_as_or(a: Tensor, b: Tensor) -> Tensor:
    a, b = promoted(a, b)
    return ~(~a | ~b)


@identity(aten.bitwise_or.Tensor)
def _or_as_and(a: Tensor, b: Tensor) -> Tensor:
    a, b = promoted(a, b)
    return ~(~a & ~b)


@identity(aten.bitwise_xor.Tensor)
def _xor_as_and_or(a: Tensor, b: Tensor) -> Tensor:
    return a != b if _are_boolean(a, b) else (a | b) & ~(a & b)


def _is_small_shift(x: Tensor, count: Operand) -> bool:
    return is_integer(x) and isinstance(count, int) and 0 <= count < torch.iinfo(x.dtype).bits - 1


@identity(aten.__lshift__.Scalar, aten.bitwise_left_shift.Tensor_Scalar)
def _left_shift_as_product(x: Tensor, count: int) -> Tensor:
    return x * (1 << count) if _is_small_shift(x, count) else NotImplemented


@identity(aten.__rshift__.Scalar, aten.bitwise_right_shift.Tensor_Scalar)
def _right_shift_as_quotient(x: Tensor, count: int) -> Tensor:
    return torch.div(x, 1 << count, rounding_mode="floor") if _is_small_shift(x, count) else NotImplemented


@identity(aten.where.self, result=True)
def _where_as_arithmetic(result: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Not for floats: 0 times an infinity or NaN that is not chosen would still give NaN."""
    if result.is_floating_point():
        return NotImplemented
    a, b = promoted(a, b)
    return (condition & a) | (~condition & b) if a.dtype is torch.bool else cast(condition, a.dtype) * (a - b) + b


@identity(aten.where.self, result=True, any_dtype=True)
def _where_as_gather(result: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    shape = [1, *result.shape]
    both = aten.cat.default([spread(x, shape) for x in promoted(b, a)])
    return shaped(aten.gather.default(both, 0, spread(cast(condition, torch.int64), shape)), result.shape)


def _weighted(result: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each branch, beside 1 where it is chosen and 0 elsewhere."""
    chosen = cast(condition, result.dtype)
    return [(cast(a, result.dtype), chosen), (cast(b, result.dtype), 1 - chosen)]


@identity(aten.where.self, result=True)
def _where_as_powers(result: Tensor, *operands: Tensor) -> Tensor:
    """The power 0 of an infinity or NaN is 1."""
    if not result.is_floating_point():
        return NotImplemented
    a, b = (branch**weight for branch, weight in _weighted(result, *operands))
    return a * b


@identity(aten.where.self, using=[True], result=True, lossy=True)
@identity(aten.where.self, using=[False], result=True, lossy=True, second_choice=True)
def _where_as_weighted_sum(bounded: bool, result: Tensor, *operands: Tensor) -> Tensor:
    """A NaN that is not chosen gets through. So does an infinity, unless it is first bounded by 0."""
    if not result.is_floating_point():
        return NotImplemented
    terms = []
    for branch, weight in _weighted(result, *operands):
        bound = weight / (1 - weight)
        terms.append(weight * (torch.maximum(torch.minimum(branch, bound), -bound) if bounded else branch))
    return terms[0] + terms[1]


@identity(aten.masked_fill.Scalar, aten.masked_fill.Tensor, any_dtype=True)
def _masked_fill_as_where(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    if isinstance(value, Tensor) and value.device != x.device:
        return NotImplemented
    return aten.where.self(mask, as_tensor(value, x), x)


@identity(aten._to_copy.default, result=True)
def _cast_of_booleans(result: Tensor, x: Tensor, *options: object) -> Tensor:
    if result.device != x.device or (x.dtype is torch.bool) == (result.dtype is torch.bool):
        return NotImplemented
    return choose(x, filled(result, 1), 0) if x.dtype is torch.bool else x != 0


@identity(aten._to_copy.default, result=True, any_dtype=True)
def _cast_as_clone(result: Tensor, x: Tensor, *options: object) -> Tensor:
    if (result.device, result.dtype, result.layout) != (x.device, x.dtype, x.layout):
        return NotImplemented
    return aten.clone.default(x, memory_format=options[-1])
