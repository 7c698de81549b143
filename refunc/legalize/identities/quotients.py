"""Quotients and remainders. Where a quotient is rounded to a whole number, one more rounding would move it by 1."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from refunc.ir.sizes import same
from refunc.legalize.identities.common import (
    HALVES,
    Operand,
    as_tensor,
    aten,
    cast,
    choose,
    common_dtype,
    filled,
    is_integer,
    promoted,
    rounded,
    widened,
)
from refunc.legalize.identities.registry import floating, identity

_ROUNDED_DIV = aten.div.Tensor_mode, aten.div.Scalar_mode
_REMAINDER = aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor
_FMOD = aten.fmod.Tensor, aten.fmod.Scalar
# A quotient in float32, times this factor, is never too large, and has this many right bits.
_SHORTFALL, _GOOD_BITS = 1 - 2**-20, 19


@identity(aten.reciprocal.default, result=True)
def _reciprocal_as_quotient(result: Tensor, x: Tensor) -> Tensor:
    return filled(result, 1) / cast(x, result.dtype)


@identity(aten.reciprocal.default, result=True)
def _reciprocal_as_power(result: Tensor, x: Tensor) -> Tensor:
    return cast(x, result.dtype) ** -1


def _has_reciprocal(number: object) -> bool:
    """One that is far from overflow and from underflow."""
    return isinstance(number, int | float) and 1e-20 < abs(number) < 1e20


@identity(aten.div.Tensor, result=True)
def _div_as_products(result: Tensor, a: Tensor, b: Operand) -> Tensor:
    """One product would take 41 / 41 to just under 1. The second adds the digits that the reciprocal has lost."""
    if not _has_reciprocal(b) or result.dtype is torch.float64:
        return NotImplemented
    a, inverse = cast(a, result.dtype), 1 / rounded(b, torch.float32)
    step = 2.0 ** (math.frexp(inverse)[1] - 24)
    leading = math.trunc(inverse / step) * step  # The rest has the same sign, so infinities do not cancel.
    return a * inverse if leading == inverse or a.dtype in HALVES else a * leading + a * (inverse - leading)


@identity(aten.div.Tensor, result=True, second_choice=True)
def _div_as_product(result: Tensor, a: Tensor, b: Operand) -> Tensor:
    """As torch's CUDA kernel divides by a number."""
    if isinstance(b, torch.SymInt):
        wide = widened(cast(a, result.dtype))
        return cast(wide * as_tensor(b, wide).reciprocal(), result.dtype)
    return cast(a, result.dtype) * (1 / b) if _has_reciprocal(b) else NotImplemented


@floating(aten.div.Tensor, lossy=True)
def _div_as_reciprocal(a: Tensor, b: Operand) -> Tensor:
    """Where the divisor is not subnormal. The reciprocal of a huge one has few digits."""
    return a * as_tensor(b, a).reciprocal()


@identity(aten.floor_divide.default, aten.floor_divide.Scalar)
def _floor_divide_as_div(a: Tensor, b: Operand) -> Tensor:
    return torch.div(a, b, rounding_mode="floor")


@identity(*_ROUNDED_DIV, result=True)
def _rounded_div_of_floats(result: Tensor, a: Operand, b: Operand, mode: str | None) -> Tensor:
    """The steps of the CPU kernel, which leaves half precision only for a divisor of one element."""
    if mode is None:
        return torch.div(a, b)
    if not result.is_floating_point():
        return NotImplemented
    is_scalar = not isinstance(b, Tensor) or same(b.numel(), 1)
    x = cast(as_tensor(a, result), torch.float32 if is_scalar and result.dtype in HALVES else result.dtype)
    divisor = as_tensor(b, x)
    if mode == "trunc":
        return cast((x / divisor).trunc(), result.dtype)
    rest = torch.fmod(x, divisor)
    nearly = (x - rest) / (b if _has_reciprocal(b) else divisor) - cast(_differ_in_sign(rest, divisor), x.dtype)
    whole = nearly.floor()
    whole = whole + cast(nearly - whole > 0.5, x.dtype)
    if _has_reciprocal(b):
        return cast(whole, result.dtype)
    quotient = (x / divisor).floor()
    overflows = (divisor == 0) | ((quotient.abs() == math.inf) & (x.abs() < math.inf))
    return cast(choose(overflows, quotient, whole), result.dtype)


@identity(*_ROUNDED_DIV, result=True, lossy=True)
def _rounded_div_as_quotient(result: Tensor, a: Tensor, b: Operand, mode: str | None) -> Tensor:
    return NotImplemented if mode is None else cast(getattr(torch, mode)(torch.div(*promoted(a, b))), result.dtype)


def _differ_in_sign(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@identity(*_ROUNDED_DIV, result=True)
def _integer_div_as_other_mode(result: Tensor, a: Tensor, b: Operand, mode: str | None) -> Tensor:
    if not is_integer(result):
        return NotImplemented
    a, divisor = promoted(a, b)
    other = torch.div(a, b if isinstance(b, int) else divisor, rounding_mode="floor" if mode == "trunc" else "trunc")
    differs = cast((other * divisor != a) & ((a < 0) != (divisor < 0)), a.dtype)
    return other + differs if mode == "trunc" else other - differs


@identity(*_ROUNDED_DIV, result=True)
def _integer_div_as_estimates(result: Tensor, a: Tensor, b: Operand, mode: str | None) -> Tensor:
    """Long division, with digits that float32 estimates. At the end, the divisor may fit once more."""
    if not is_integer(result) or mode != "trunc":
        return NotImplemented
    rest, divisor = (cast(x, torch.promote_types(x.dtype, torch.int32)) for x in promoted(a, b))
    number = rounded(b, result.dtype) if isinstance(b, int) else 0
    inverse = _SHORTFALL / number if number else cast(divisor, torch.float32).reciprocal() * _SHORTFALL
    digits = []
    for _ in range(0, torch.iinfo(result.dtype).bits, _GOOD_BITS):
        digits.append(cast(cast(rest, torch.float32) * inverse, rest.dtype))
        rest = rest - digits[-1] * divisor
    last = rest.sign() * divisor.sign()
    fits_again = (rest - last * divisor).sign() * rest.sign() >= 0
    return cast(sum(digits, last * cast(fits_again, last.dtype)), result.dtype)


@identity(*_ROUNDED_DIV, result=True, second_choice=True)
def _integer_div_bit_by_bit(result: Tensor, a: Tensor, b: Operand, mode: str | None) -> Tensor:
    """By a positive number, with no floats. For a negative a, it holds that a // b == ~(~a // b)."""
    if not (is_integer(result) and mode == "floor" and isinstance(b, int) and 0 < b <= torch.iinfo(result.dtype).max):
        return NotImplemented
    is_negative = cast(a < 0, result.dtype)
    sign = is_negative * -2 + 1
    rest, quotient = a * sign - is_negative, filled(result, 0)
    for bit in reversed(range((torch.iinfo(result.dtype).max // b).bit_length())):
        digit = cast(rest >= b << bit, result.dtype) * (1 << bit)
        rest, quotient = rest - digit * b, quotient + digit
    return quotient * sign - is_negative


@identity(*_REMAINDER, using=["floor"], result=True)
@identity(*_FMOD, using=["trunc"], result=True)
def _integer_remainder(mode: str, result: Tensor, a: Operand, b: Operand) -> Tensor:
    if not is_integer(result):
        return NotImplemented
    a, b = as_tensor(a, result), rounded(b, result.dtype) if isinstance(b, int) else as_tensor(b, result)
    return a - torch.div(a, b, rounding_mode=mode) * b


@identity(*_REMAINDER)
def _remainder_as_fmod(a: Operand, b: Operand) -> Tensor:
    a, b = promoted(a, b)
    rest = torch.fmod(a, b)
    return choose(_differ_in_sign(rest, b), rest + b, rest)


@identity(*_FMOD)
def _fmod_as_remainder(a: Tensor, b: Operand) -> Tensor:
    """The two agree where the signs do. No integer is negated, since the least has no negative."""
    a, b = promoted(a, b)
    differs = (a < 0) != (b < 0)
    if a.is_floating_point():
        return torch.remainder(a, choose(differs, -b, b))
    rest = torch.remainder(a, b)
    return choose(differs & (rest != 0), rest - b, rest)


@identity(*_FMOD, lossy=True)
def _fmod_as_quotient(a: Tensor, b: Operand) -> Tensor:
    """The product is rounded, so a large quotient leaves few digits."""
    dtype = common_dtype(a, b)
    if not dtype.is_floating_point:
        return NotImplemented
    a, b = (cast(x, torch.promote_types(dtype, torch.float32)) for x in promoted(a, b))
    return cast(choose(a.abs() < b.abs(), a, a - torch.div(a, b, rounding_mode="trunc") * b), dtype)
