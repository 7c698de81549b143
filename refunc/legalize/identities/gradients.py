"""Identities for ops whose decomposition in torch has the right values, but not eager's gradient."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from refunc.legalize.identities.common import Number, aten, choose
from refunc.legalize.identities.registry import floating, identity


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
    """Near 0 the gradient of the quotient is a difference of two large terms."""
    is_near = x.abs() < (1e-6 if x.dtype is torch.float64 else 1e-3)
    small, angle = choose(is_near, x, 0) * math.pi, choose(is_near, 1, x) * math.pi
    return choose(is_near, 1 - small * small / 6, angle.sin() / angle)
