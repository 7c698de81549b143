"""Identities for ops whose decomposition in torch has the right values, but not eager's gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from refunc.legalize.identities.common import Number, aten, cast, choose, has_elements, reduced_dims, widened
from refunc.legalize.identities.registry import floating, identity


def _power(x: Tensor, exponent: float) -> Tensor:
    """With a gradient of 0 at 0, where that of a root is infinite."""
    if exponent >= 1:
        return x**exponent
    return choose(x == 0, 0 if exponent > 0 else math.inf, choose(x == 0, 1, x) ** exponent)


@identity(aten.linalg_vector_norm.default, result=True, for_gradient=True)
def _norm_as_sum(result: Tensor, x: Tensor, order: float, dims: Sequence[int] | None, keep: bool, _: object) -> Tensor:
    if not (0 < abs(order) < math.inf and has_elements(x)):
        return NotImplemented
    x = widened(cast(x, result.dtype))
    sizes, dims = x.abs(), reduced_dims(x, dims)
    if all(isinstance(x.shape[dim], int) and x.shape[dim] == 1 for dim in dims):  # The kernel takes no power then.
        return cast(aten.sum.dim_IntList(sizes, dims, keep), result.dtype)
    return cast(_power(aten.sum.dim_IntList(_power(sizes, order), dims, keep), 1 / order), result.dtype)


@identity(aten.hardtanh.default, for_gradient=True)
def _hardtanh_as_where(x: Tensor, low: Number, high: Number) -> Tensor:
    """Unlike `clamp`, it passes no gradient at a bound."""
    if not (x.is_floating_point() and low <= high):
        return NotImplemented
    return choose(x >= high, high, choose(x <= low, low, x))


@floating(aten.elu.default, for_gradient=True)
def _elu_as_bounded_exp(x: Tensor, alpha: Number, scale: Number, input_scale: Number) -> Tensor:
    """An overflow in the branch that is not taken would make the gradient NaN."""
    below = (choose(x > 0, 0, x) * input_scale).expm1() * (alpha * scale)
    return choose(x > 0, x * scale, below)


@identity(aten.celu.default, for_gradient=True)
def _celu_as_elu(x: Tensor, alpha: Number) -> Tensor:
    return aten.elu.default(x, alpha, 1, 1 / alpha)


@floating(aten.softplus.default, for_gradient=True)
def _softplus_as_bounded_exp(x: Tensor, beta: Number, threshold: Number) -> Tensor:
    scaled = x * beta
    is_linear = scaled > threshold
    return choose(is_linear, x, choose(is_linear, 0, scaled).exp().log1p() / beta)


@floating(aten.hardsigmoid.default, for_gradient=True)
def _hardsigmoid_as_hardtanh(x: Tensor) -> Tensor:
    return (aten.hardtanh.default(x, -3, 3) + 3) / 6


@floating(aten.hardswish.default, for_gradient=True)
def _hardswish_as_hardsigmoid(x: Tensor) -> Tensor:
    return x * aten.hardsigmoid.default(x)


@floating(aten.sinc.default, for_gradient=True)
def _sinc_away_from_zero(x: Tensor) -> Tensor:
    angle = choose(x == 0, 1, x) * math.pi
    return choose(x == 0, 1, angle.sin() / angle)


@identity(aten.std_mean.correction, for_gradient=True)
def _std_mean_as_var_mean(
    x: Tensor, dims: Sequence[int] | None, correction: Number | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    variance, mean = aten.var_mean.correction(widened(x), dims, correction=correction, keepdim=keepdim)
    return cast(_power(variance, 0.5), x.dtype), cast(mean, x.dtype)


@identity(aten.std.correction, for_gradient=True)
def _std_as_var(x: Tensor, dims: Sequence[int] | None, correction: Number | None, keepdim: bool) -> Tensor:
    return cast(_power(aten.var.correction(widened(x), dims, correction=correction, keepdim=keepdim), 0.5), x.dtype)
