"""Means, variances, norms and softmax.

float16 ends at 65504, so the square of 256 overflows, and so does a sum of that many ones. In that dtype, values are
divided by their largest before they are squared, and long sums by a number of parts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from refunc.ir.sizes import Int, known, same
from refunc.legalize.identities.common import (
    HALVES,
    Dims,
    Number,
    aten,
    cast,
    choose,
    count_of,
    filled,
    greatest,
    is_empty,
    promoted,
    reduced_dims,
    shaped,
)
from refunc.legalize.identities.registry import floating, identity

Power = Callable[[Tensor, float], Tensor]
_LONGEST_SUM = 8192  # This many values up to 4 add up in float16.
_SHORT_SUM = 2048  # Shares of this many lose less in all than the least normal float16.
_MEAN = 1  # A loss's `reduction`.
_LEAST_HALF = 2.0**-24


def _total(x: Tensor, dims: Dims) -> tuple[Tensor, Int]:
    """Of values up to 4: their sum divided by a number, and that number."""
    parts = count_of(x, dims) // _LONGEST_SUM + 1 if x.dtype is torch.float16 else 1
    return aten.sum.dim_IntList(x if same(parts, 1) else x / parts, reduced_dims(x, dims), True), parts


def _average(x: Tensor, dims: Dims) -> Tensor:
    """Of values up to 4."""
    if x.dtype is not torch.float16:
        return aten.mean.dim(x, reduced_dims(x, dims), True)
    total, parts = _total(x, dims)
    return total / (count_of(x, dims) / parts)


def _unit(largest: Tensor, least: float = 0) -> Tensor:
    """What to divide values by. An infinity among them stays one."""
    limits = torch.finfo(largest.dtype)
    return aten.clamp.default(largest, max(least, limits.tiny), limits.max)


def _is_of_halves(result: Tensor, x: Tensor) -> bool:
    return x.dtype in HALVES and x.dtype is result.dtype and not is_empty(x)


@identity(aten.mean.dim, result=True, in_half=True)
def _mean_as_scaled_sum(result: Tensor, x: Tensor, dims: Dims, *_: object) -> Tensor:
    if not _is_of_halves(result, x):
        return NotImplemented
    unit = _unit(greatest(x.abs(), dims))
    total, parts = _total(x / unit, dims)
    return shaped(total / (count_of(x, dims) / parts) * unit, result.shape)


@identity(aten.mean.dim, using=[_SHORT_SUM], result=True, in_half=True, second_choice=True)
@identity(aten.mean.dim, using=[None], result=True, in_half=True, lossy=True)
def _mean_as_sum_of_shares(most: int | None, result: Tensor, x: Tensor, dims: Dims, *_: object) -> Tensor:
    """The larger the count, the more of the shares underflow."""
    if not _is_of_halves(result, x) or (most and not known(count_of(x, dims) <= most)):
        return NotImplemented
    return shaped(aten.sum.dim_IntList(x / count_of(x, dims), reduced_dims(x, dims)), result.shape)


class _Moments:
    """The mean and the variance over some dimensions, which they keep. With `scaled`, no square overflows."""

    def __init__(self, x: Tensor, dims: Dims, *, eps: float = 0, centered: bool = True, scaled: bool = False) -> None:
        self._eps, self._floor, self._half_unit = eps, math.sqrt(abs(eps)) / 2, None
        self.mean = aten.mean.dim(x, reduced_dims(x, dims), True) if centered else filled(x, 0)
        if not (scaled or x.dtype is torch.float16):
            self._deviations = x - self.mean if centered else x
        elif centered:
            halves = x * 0.5  # Their differences do not overflow.
            high, low = greatest(halves, dims), -greatest(-halves, dims)
            center = torch.maximum(torch.minimum(self.mean * 0.5, high), low)  # Equal values must not deviate.
            self._half_unit = _unit(torch.maximum(high - center, center - low), self._floor)
            shifted = (halves - center) / self._half_unit
            self._deviations = shifted - _average(shifted, dims)  # The mean has been rounded.
        else:
            self._half_unit = _unit(greatest(x.abs(), dims) * 0.5, self._floor)
            self._deviations = x / self._half_unit * 0.5
        self.square = _average(self._deviations * self._deviations, dims)

    def unscaled(self, value: Tensor) -> Tensor:
        return value if self._half_unit is None else value * self._half_unit * 2

    def variance(self, factor: Tensor | float) -> Tensor:
        """Times a factor, which may bring it into range."""
        return self.unscaled(
            self.unscaled(self.square if isinstance(factor, int) and factor == 1 else self.square * factor)
        )

    def standardized(self) -> tuple[Tensor, Tensor]:
        """The deviations over the root of the variance plus eps, and the reciprocal of that root."""
        if self._half_unit is None:
            scale = (self.square + self._eps).rsqrt()
            return self._deviations * scale, scale
        floor = filled(self.square, self._eps and max(self._floor, _LEAST_HALF)) / self._half_unit
        scale = (self.square + (floor if self._eps >= 0 else -floor) * floor).rsqrt()
        return self._deviations * scale, scale * 0.5 / self._half_unit


def _bessel(x: Tensor, dims: Dims, correction: Number | None) -> Tensor | float:
    """The count over the degrees of freedom. A dynamic count may leave none, and then a number would raise."""
    count = count_of(x, dims)
    freedom, parts = count - (1 if correction is None else correction), count // _LONGEST_SUM + 1
    if isinstance(freedom, int | float) and freedom > 0:
        return count / freedom
    return filled(x, count / parts) / filled(x, freedom / parts).relu()


@floating(aten.var_mean.correction, result=True)
def _var_mean_as_sums(
    result: Sequence[Tensor], x: Tensor, dims: Dims, correction: Number | None, _: bool
) -> list[Tensor]:
    if x.dtype is torch.float16:
        moments = _Moments(x, dims)
        variance, mean = moments.variance(_bessel(x, dims, correction)), moments.mean
    else:
        dims = reduced_dims(x, dims)
        mean = aten.mean.dim(x, dims, True)
        centered = x - mean
        missed = aten.mean.dim(centered, dims, True)  # The kernel does not round its mean.
        centered, mean = centered - missed, mean + missed
        variance = aten.sum.dim_IntList(centered / count_of(x, dims) * centered, dims, True) * _bessel(
            x, dims, correction
        )
    return [shaped(statistic, result[0].shape) for statistic in (variance, mean)]


@identity(aten.var.correction)
def _var_as_var_mean(x: Tensor, dims: Dims, correction: Number | None, keepdim: bool) -> Tensor:
    return aten.var_mean.correction(x, dims, correction=correction, keepdim=keepdim)[0]


def _plain_power(x: Tensor, exponent: float) -> Tensor:
    return x if exponent == 1 else x.sqrt() if exponent == 0.5 else x**exponent


def _guarded_power(x: Tensor, exponent: float) -> Tensor:
    """With a gradient of 0 at 0, where that of a root is infinite."""
    if exponent >= 1:
        return _plain_power(x, exponent)
    return choose(x == 0, 0 if exponent > 0 else math.inf, _plain_power(choose(x == 0, 1, x), exponent))


@floating(aten.std_mean.correction, using=[_plain_power], result=True, values_only=True)
@floating(aten.std_mean.correction, using=[_guarded_power], result=True, for_gradient=True)
def _std_mean_as_sums(
    power: Power, result: Sequence[Tensor], x: Tensor, dims: Dims, correction: Number | None, _: bool
) -> list[Tensor]:
    """The kernel sums in float64, so it takes values whose variance does not fit."""
    moments = _Moments(x, dims, scaled=True)
    deviation = moments.unscaled(power(moments.square * _bessel(x, dims, correction), 0.5))
    return [shaped(statistic, result[0].shape) for statistic in (deviation, moments.mean)]


@identity(aten.std.correction)
def _std_as_std_mean(x: Tensor, dims: Dims, correction: Number | None, keepdim: bool) -> Tensor:
    return aten.std_mean.correction(x, dims, correction=correction, keepdim=keepdim)[0]


@floating(aten.linalg_vector_norm.default, using=[_plain_power], result=True, values_only=True)
@floating(aten.linalg_vector_norm.default, using=[_guarded_power], result=True, for_gradient=True)
def _norm_as_sum(power: Power, result: Tensor, x: Tensor, order: float, dims: Dims, *_: object) -> Tensor:
    sizes, dims = x.abs(), reduced_dims(x, dims)
    if order == 0:
        norm = aten.sum.dim_IntList(x != 0, dims, dtype=x.dtype)
    elif abs(order) == math.inf:
        norm = (aten.amax if order > 0 else aten.amin).default(sizes, dims)
    elif same(count_of(x, dims), 1):  # The kernel takes no power then.
        norm = sizes
    elif x.dtype is torch.float16 and not 0 < order <= 1:
        unit = _unit(greatest(sizes, dims) if order > 0 else aten.amin.default(sizes, dims, True))
        total, parts = _total(power(sizes / unit, order), dims)
        norm = power(total, 1 / order) * parts ** (1 / order) * unit
    else:
        norm = power(aten.sum.dim_IntList(power(x if order == 2 else sizes, order), dims), 1 / order)
    return shaped(norm, result.shape)


@identity(aten.cosine_similarity.default, in_half=True, values_only=True)
def _cosine_as_norms(a: Tensor, b: Tensor, dim: int, eps: float) -> Tensor:
    """torch holds eps in float32."""
    if a.dtype not in HALVES:
        return NotImplemented
    a, b = torch.broadcast_tensors(*promoted(a, b))
    a, b = (x / aten.linalg_vector_norm.default(x, 2, [dim], True).clamp(min=max(eps, _LEAST_HALF)) for x in (a, b))
    return aten.sum.dim_IntList(a * b, [dim])


@floating(aten.mse_loss.default, result=True)
def _mse_loss_as_mean(result: Tensor, a: Tensor, b: Tensor, reduction: int) -> Tensor:
    error = a - b
    if reduction == _MEAN:
        return shaped(_Moments(error, None, centered=False).variance(1), result.shape)
    return (error * error).sum() if reduction else error * error


@identity(aten._cdist_forward.default, values_only=True)
def _cdist_as_norm(a: Tensor, b: Tensor, p: float, _: object) -> Tensor:
    """For the orders whose kernel carries a NaN through. `cdist` calls another op where it multiplies matrices."""
    if not 0 < p < math.inf:
        return NotImplemented
    return aten.linalg_vector_norm.default(aten.unsqueeze.default(a, -2) - aten.unsqueeze.default(b, -3), p, [-1])


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[Int]) -> Tensor:
    x = x if weight is None else x * shaped(weight, shape)
    return x if bias is None else x + shaped(bias, shape)


def _statistics(like: Tensor, *statistics: Tensor) -> list[Tensor]:
    """Layer and batch norms return theirs for the backward kernel, without a gradient."""
    return [aten.detach.default(shaped(statistic, like.shape)) for statistic in statistics]


def _channels(x: Tensor) -> list[Int]:
    return [x.shape[1], *[1] * (x.dim() - 2)]


@floating(aten.native_layer_norm.default, result=True)
def _layer_norm_as_means(
    result: Sequence[Tensor], x: Tensor, shape: Sequence[Int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    if is_empty(x):
        return NotImplemented
    moments = _Moments(x, range(-len(shape), 0), eps=eps)
    output, scale = moments.standardized()
    return [_affine(output, weight, bias, shape), *_statistics(result[1], moments.mean, scale)]


@floating(aten.rms_norm.default)
def _rms_norm_as_means(x: Tensor, shape: Sequence[Int], weight: Tensor | None, eps: float | None) -> Tensor:
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    return _affine(_Moments(x, range(-len(shape), 0), eps=eps, centered=False).standardized()[0], weight, None, shape)


@floating(aten.native_group_norm.default, result=True)
def _group_norm_as_means(
    result: Sequence[Tensor], x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: Int, channels: Int,
    area: Int, groups: int, eps: float,
) -> list[Tensor]:  # fmt: skip
    if is_empty(x):
        return NotImplemented
    moments = _Moments(shaped(x, [batch, groups, channels // groups * area]), 2, eps=eps)
    output, scale = moments.standardized()
    output = _affine(shaped(output, x.shape), weight, bias, _channels(x))
    return [output, shaped(moments.mean, [batch, groups]), shaped(scale, [batch, groups])]


@floating(aten._native_batch_norm_legit_no_training.default, result=True)
def _batch_norm_as_arithmetic(
    result: Sequence[Tensor], x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor,
    _: float, eps: float,
) -> list[Tensor]:  # fmt: skip
    scale, center = (variance + eps).rsqrt(), shaped(mean, _channels(x))
    factor = scale if weight is None else scale * weight
    if x.dtype is torch.float16:  # Halves, whose difference does not overflow.
        x, center, factor = x * 0.5, center * 0.5, factor * 2
    output = _affine(x - center, factor, bias, _channels(x))
    if is_empty(result[1]):  # Only off the CPU does the kernel return the statistics.
        return [output, filled(x, 0, [0]), filled(x, 0, [0])]
    return [output, *_statistics(result[1], mean, scale)]


@floating(aten._native_batch_norm_legit_functional.default, result=True)
def _batch_norm_as_means(
    result: Sequence[Tensor], x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None,
    variance: Tensor | None, training: bool, momentum: float, eps: float,
) -> list[Tensor]:  # fmt: skip
    if not training or is_empty(x):
        return NotImplemented
    dims = [0, *range(2, x.dim())]
    moments = _Moments(x, dims, eps=eps)
    output, scale = moments.standardized()
    statistics = [moments.mean, scale]
    if mean is not None and variance is not None:
        news = moments.mean * momentum, moments.variance(_bessel(x, dims, 1) * momentum)
        statistics += [old * (1 - momentum) + shaped(new, old.shape) for old, new in zip((mean, variance), news)]
    return [_affine(output, weight, bias, _channels(x)), *_statistics(result[1], *statistics)]


@floating(aten._native_batch_norm_legit.no_stats, result=True)
def _batch_norm_without_state(
    result: Sequence[Tensor], x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Number
) -> list[Tensor]:
    return _batch_norm_as_means(result, x, weight, bias, None, None, *options)


@floating(aten._softmax.default)
def _softmax_as_exp(x: Tensor, dim: int, _: bool) -> Tensor:
    powers = (x - greatest(x, dim)).exp()
    total, parts = _total(powers, dim)
    return powers / total if same(parts, 1) else powers / total / parts


def _log_of_total(shifted: Tensor, dims: Dims) -> Tensor:
    total, parts = _total(shifted.exp(), dims)
    return total.log() if same(parts, 1) else total.log() + filled(total, parts).log()


@floating(aten._log_softmax.default)
def _log_softmax_as_exp(x: Tensor, dim: int, _: bool) -> Tensor:
    shifted = x - greatest(x, dim)
    return shifted - _log_of_total(shifted, dim)


@floating(aten.logsumexp.default, result=True)
def _logsumexp_as_exp(result: Tensor, x: Tensor, dims: Dims, _: bool) -> Tensor:
    limit = torch.finfo(x.dtype).max
    shift = aten.clamp.default(greatest(x, dims), -limit, limit)
    return shaped(_log_of_total(x - shift, dims) + shift, result.shape)


@identity(aten._safe_softmax.default, using=[False], result=True, values_only=True)
@identity(aten._safe_softmax.default, using=[True], result=True, for_gradient=True)
def _safe_softmax_as_amax(guarded: bool, result: Tensor, x: Tensor, dim: int, _: object) -> Tensor:
    """A row is fully masked where its largest score is. The NaN of its softmax would reach the gradient."""
    x = cast(x, result.dtype)
    is_masked = greatest(x, dim) == -math.inf
    return choose(is_masked, 0, aten._softmax.default(choose(is_masked, 0, x) if guarded else x, dim, False))
