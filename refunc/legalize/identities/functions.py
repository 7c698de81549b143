"""Powers, exponentials, logarithms and what is made of them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from refunc.ir.sizes import is_plain_number
from refunc.legalize.identities.common import HALVES, Number, as_tensor, aten, cast, choose, filled, is_integer
from refunc.legalize.identities.registry import floating, identity

_LARGE = 1e9  # Adding 1 to its square changes nothing, even in float64.


@floating(aten.sqrt.default)
def _sqrt_as_power(x: Tensor) -> Tensor:
    """Not in float16, whose `pow` takes -inf to a number."""
    return NotImplemented if x.dtype is torch.float16 else x**0.5


@floating(aten.sqrt.default, values_only=True)
def _sqrt_as_rsqrt(x: Tensor) -> Tensor:
    """`x * rsqrt(x)` would give NaN at 0 and at infinity. The gradient overflows long before the result."""
    return x.rsqrt().reciprocal()


@floating(aten.rsqrt.default)
def _rsqrt_as_sqrt(x: Tensor) -> Tensor:
    return x.sqrt().reciprocal()


@floating(aten.rsqrt.default)
def _rsqrt_as_power(x: Tensor) -> Tensor:
    return NotImplemented if x.dtype is torch.float16 else x**-0.5


@identity(aten.pow.Tensor_Scalar)
def _power_as_root(x: Tensor, exponent: Number) -> Tensor:
    if not isinstance(exponent, float) or abs(exponent) != 0.5:
        return NotImplemented
    root = x.sqrt() if exponent > 0 else x.rsqrt()
    return choose(x == -math.inf, math.inf**exponent, root) if x.dtype is torch.float16 else root


def _multiplied(x: Tensor, exponent: Number) -> Tensor:
    """For small whole exponents."""
    if not isinstance(exponent, int | float) or exponent not in range(-2, 9):
        return NotImplemented
    if exponent <= 0:
        return filled(x, 1, x.shape) if exponent == 0 else _multiplied(x, -exponent).reciprocal()
    if exponent == 1:
        return x
    root = _multiplied(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


@floating(aten.pow.Tensor_Scalar)
def _power_as_products(x: Tensor, exponent: Number) -> Tensor:
    return _multiplied(x, exponent)


@identity(aten.pow.Tensor_Scalar, result=True)
def _integer_power_as_products(result: Tensor, x: Tensor, exponent: Number) -> Tensor:
    return _multiplied(cast(x, result.dtype), exponent) if is_integer(result) else NotImplemented


@floating(aten.pow.Scalar, lossy=True)
def _power_as_exp(base: Number, x: Tensor) -> Tensor:
    """The error of the product grows with the exponent."""
    if not isinstance(base, int | float) or not 0 < base < math.inf or base == 1:
        return NotImplemented
    return (x * math.log(base)).exp()


@floating(aten.pow.Tensor_Tensor, lossy=True)
def _power_as_exp_of_log(base: Tensor, exponent: Tensor) -> Tensor:
    """A negative base takes only a whole exponent. Its reciprocal gives away a base of -0."""
    size = choose((base.abs() == 1) & (exponent == exponent), 1, (exponent * base.abs().log()).exp())
    is_whole, half = exponent.floor() == exponent, exponent * 0.5
    signed = choose(
        is_whole & (half.floor() < half), -size, choose(is_whole | (base == -math.inf) | (base == 0), size, math.nan)
    )
    return choose((base == 1) | (exponent == 0), 1, choose(base.reciprocal() + base < 0, signed, size))


@identity(aten.pow.Scalar, result=True)
def _power_of_two_as_exp2(result: Tensor, base: Number, x: Tensor) -> Tensor:
    return cast(x, result.dtype).exp2() if result.is_floating_point() and base == 2 else NotImplemented


@floating(aten.exp2.default)
def _exp2_as_power(x: Tensor) -> Tensor:
    return aten.pow.Tensor_Tensor(as_tensor(2, x), x)


@floating(aten.exp.default, lossy=True)
def _exp_as_exp2(x: Tensor) -> Tensor:
    return (x * math.log2(math.e)).exp2()


@floating(aten.log2.default, using=[2])
@floating(aten.log10.default, using=[10])
def _logarithm_as_corrected_log(base: int, x: Tensor) -> Tensor:
    """The quotient may miss a whole number, and a `floor` would show that. So a whole power is divided out first."""
    whole = (x.log() / math.log(base) + 0.5).floor()
    power = aten.pow.Tensor_Tensor(as_tensor(base, x), whole)
    is_power = x / power == 1
    return choose(is_power, whole, 0) + (x / choose(is_power, power, 1)).log() / math.log(base)


@floating(aten.log2.default, using=[2], lossy=True)
@floating(aten.log10.default, using=[10], lossy=True)
def _logarithm_as_log(base: int, x: Tensor) -> Tensor:
    return x.log() / math.log(base)


@floating(aten.log.default)
def _log_as_log2(x: Tensor) -> Tensor:
    return x.log2() * math.log(2)


@floating(aten.log1p.default)
def _log1p_as_corrected_log(x: Tensor) -> Tensor:
    """The quotient undoes the rounding of `1 + x`."""
    rounded = x + 1
    is_plain = (rounded == 1) | (x == math.inf)
    safe = choose(is_plain, 2, rounded)
    return choose(is_plain, x, safe.log() * (choose(is_plain, 1, x) / (safe - 1)))


@floating(aten.log1p.default, lossy=True)
def _log1p_as_log(x: Tensor) -> Tensor:
    return (x + 1).log()


@floating(aten.expm1.default)
def _expm1_as_corrected_exp(x: Tensor) -> Tensor:
    """Near 0, the quotient undoes the rounding of `exp`."""
    rounded = x.exp()
    is_near = (x.abs() < 1) & (rounded != 1)
    safe = choose(is_near, rounded, 2)
    return choose(is_near, (safe - 1) * (x / safe.log()), choose(rounded == 1, x, rounded - 1))


@floating(aten.expm1.default, lossy=True)
def _expm1_as_exp(x: Tensor) -> Tensor:
    return x.exp() - 1


@floating(aten.sigmoid.default, values_only=True)
def _sigmoid_as_exp(x: Tensor) -> Tensor:
    """Where `exp` overflows, the gradient is NaN."""
    return ((-x).exp() + 1).reciprocal()


@floating(aten.silu.default, values_only=True)
def _silu_as_exp(x: Tensor) -> Tensor:
    return x / ((-x).exp() + 1)


@floating(aten.sigmoid.default)
def _sigmoid_as_bounded_exp(x: Tensor) -> Tensor:
    is_negative = x < 0
    small = choose(is_negative, x, -x).exp()
    return choose(is_negative, small, 1) / (small + 1)


@floating(aten.sigmoid.default, lossy=True)
def _sigmoid_as_tanh(x: Tensor) -> Tensor:
    return (x * 0.5).tanh() * 0.5 + 0.5


@floating(aten.tanh.default)
def _tanh_as_expm1(x: Tensor) -> Tensor:
    is_negative = x < 0
    small = (choose(is_negative, x, -x) * 2).expm1()
    return choose(is_negative, small, -small) / (small + 2)


@floating(aten.tanh.default, lossy=True)
def _tanh_as_sigmoid(x: Tensor) -> Tensor:
    return (x * 2).sigmoid() * 2 - 1


@floating(aten.tan.default)
def _tan_as_quotient(x: Tensor) -> Tensor:
    return x.sin() / x.cos()


@floating(aten.cos.default, lossy=True)
def _cos_as_sin(x: Tensor) -> Tensor:
    return (x + math.pi / 2).sin()


@floating(aten.sin.default, lossy=True)
def _sin_as_cos(x: Tensor) -> Tensor:
    return (x - math.pi / 2).cos()


@floating(aten.cosh.default)
def _cosh_as_exp(x: Tensor) -> Tensor:
    """Each factor stays finite for as long as the result does."""
    root = (x * 0.5).exp()
    inverse = root.reciprocal()
    return root * 0.5 * root + inverse * 0.5 * inverse


@floating(aten.sinh.default)
def _sinh_as_cosh(x: Tensor) -> Tensor:
    return x.tanh() * x.cosh()


@floating(aten.atanh.default)
def _atanh_as_log1p(x: Tensor) -> Tensor:
    return (x.log1p() - (-x).log1p()) * 0.5


@floating(aten.asinh.default, values_only=True)
def _asinh_as_log1p(x: Tensor) -> Tensor:
    """The square of a large value would overflow."""
    if x.dtype is torch.float16:
        return NotImplemented
    size = x.abs()
    moderate = (size + size * size / ((size * size + 1).sqrt() + 1)).log1p()
    return choose(size > _LARGE, size.log() + math.log(2), moderate) * x.sign()


@floating(aten.acosh.default, values_only=True)
def _acosh_as_log1p(x: Tensor) -> Tensor:
    if x.dtype is torch.float16:
        return NotImplemented
    excess = x - 1
    return choose(x > _LARGE, x.log() + math.log(2), (excess + excess.sqrt() * (x + 1).sqrt()).log1p())


@floating(aten.asin.default)
def _asin_as_atan(x: Tensor) -> Tensor:
    return (x / ((-x + 1) * (x + 1)).sqrt()).atan()


@floating(aten.acos.default)
def _acos_as_atan(x: Tensor) -> Tensor:
    return ((-x + 1) / (x + 1)).sqrt().atan() * 2


@floating(aten.hypot.default, values_only=True)
def _hypot_as_sqrt(a: Tensor, b: Tensor) -> Tensor:
    """Scaled by the larger, so that no square overflows. An infinity wins over NaN."""
    a, b = a.abs(), b.abs()
    larger = torch.maximum(a, b)
    ratio = torch.minimum(a, b) / choose(larger == 0, 1, larger)
    return choose((a == math.inf) | (b == math.inf), math.inf, larger * (ratio * ratio + 1).sqrt())


@floating(aten.erfc.default, lossy=True)
def _erfc_as_erf(x: Tensor) -> Tensor:
    return filled(x, 1) - x.erf()


@floating(aten.leaky_relu.default)
def _leaky_relu_as_where(x: Tensor, slope: Number) -> Tensor:
    return torch.where(x > 0, x, x * slope)


@identity(aten.softplus.default, in_half=True)
def _softplus_as_bounded_exp(x: Tensor, beta: Number, threshold: Number) -> Tensor:
    if x.dtype not in HALVES:
        return NotImplemented
    scaled = x if is_plain_number(beta, 1) else x * beta
    is_negative = scaled < 0
    soft = choose(is_negative, 0, scaled) + choose(is_negative, scaled, -scaled).exp().log1p()
    return choose(scaled > threshold, x, soft if scaled is x else soft / beta)


@identity(aten.hardswish.default, in_half=True)
def _hardswish_with_the_product_last(x: Tensor) -> Tensor:
    return x * ((x + 3).clamp(0, 6) / 6) if x.dtype in HALVES else NotImplemented
