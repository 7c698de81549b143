"""Attention and its kernels, as matrix products and a softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from refunc.ir.sizes import Int, same
from refunc.legalize.identities.common import aten, cast, resized, shaped, widened
from refunc.legalize.identities.registry import identity


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    heads, groups = query.size(-3), shared.size(-3)
    return shared if same(groups, heads) or same(groups, 1) else shared.repeat_interleave(heads // groups, -3)


def _scale(query: Tensor, given: float | None) -> float:
    return 1 / torch.sym_sqrt(torch.sym_float(query.size(-1))) if given is None else given


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None, diagonal: Int | None) -> Tensor:
    """`diagonal` is how far past its own position a query may look, or None if it sees every key."""
    scores = widened(query) @ widened(key).transpose(-2, -1)
    scores = scores * _scale(query, scale)
    masks = [] if mask is None else [mask]
    if diagonal is not None:
        rows = aten.arange.start(diagonal, diagonal + query.size(-2), device=query.device)
        masks.append(torch.arange(key.size(-2), device=query.device) <= rows.unsqueeze(-1))
    for each in masks:
        if each.dtype is torch.bool:
            seen, hidden = (torch.full((), n, dtype=scores.dtype, device=scores.device) for n in (0.0, -math.inf))
            each = torch.where(each, seen, hidden)
        scores = scores + each.to(scores.dtype)
    return scores


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    diagonal: Int | None,
    scale: float | None,
    grouped: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the weights and the scores."""
    if grouped:
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    scores = _scores(query, key, mask, scale, diagonal)
    may_hide_a_row = mask is not None or not (diagonal is None or same(diagonal, 0))
    weights = aten._safe_softmax(scores, -1) if may_hide_a_row else scores.softmax(-1)
    if dropout_p > 0:
        weights = torch.dropout(weights, dropout_p, True)
    return (weights @ widened(value)).to(query.dtype), weights, scores


@identity(aten.scaled_dot_product_attention.default)
def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool,
    scale: float | None, grouped: bool,
) -> Tensor:  # fmt: skip
    return _attend(query, key, value, mask, dropout_p, 0 if is_causal else None, scale, grouped)[0]


@identity(aten._scaled_dot_product_attention_math.default)
def _math_kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool,
    dropout_mask: Tensor | None, scale: float | None, grouped: bool,
) -> Sequence[Tensor | None]:  # fmt: skip
    if dropout_mask is not None:
        return aten._scaled_dot_product_attention_math.default.decompose(
            query, key, value, mask, dropout_p, is_causal, dropout_mask, scale=scale, enable_gqa=grouped
        )
    mask = None if mask is None else mask.to(widened(query).dtype)  # This kernel adds even a boolean mask.
    output, weights, _ = _attend(query, key, value, mask, dropout_p, 0 if is_causal else None, scale, grouped)
    return output, weights.to(query.dtype)


@identity(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _cpu_kernel(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, is_causal: bool, mask: Tensor | None,
    scale: float | None,
) -> Sequence[Tensor | None]:  # fmt: skip
    output, _, scores = _attend(query, key, value, mask, dropout_p, 0 if is_causal else None, scale, True)
    totals = scores.logsumexp(-1)
    return output, totals if mask is None else totals.masked_fill(totals == -math.inf, 0)


def _over_each_group(gradient: Tensor, shared: Tensor) -> Tensor:
    heads, groups = gradient.size(-3), shared.size(-3)
    if not same(groups, heads):
        gradient = shaped(gradient, resized(gradient.shape, -3, groups, heads // groups)).sum(-3)
    return cast(gradient, shared.dtype)


@identity(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _cpu_kernel_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, totals: Tensor, _: float, is_causal: bool,
    mask: Tensor | None, scale: float | None,
) -> Sequence[Tensor]:  # fmt: skip
    """The forward kernel takes no dropout."""
    grad, keys, values = widened(grad), _for_each_head(key, query), _for_each_head(value, query)
    weights = (_scores(query, keys, mask, scale, 0 if is_causal else None) - totals.unsqueeze(-1)).exp()
    of_weights = grad @ widened(values).transpose(-2, -1)
    of_scores = weights * (of_weights - (grad * widened(output)).sum(-1, keepdim=True)) * _scale(query, scale)
    return (
        cast(of_scores @ widened(keys), query.dtype),
        _over_each_group(of_scores.transpose(-2, -1) @ widened(query), key),
        _over_each_group(weights.transpose(-2, -1) @ grad, value),
    )


# The CUDA kernels also return bookkeeping for their backward kernels. Where that is read, these do not apply.
@identity(aten._scaled_dot_product_flash_attention.default)
def _flash_kernel(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, is_causal: bool, _: bool, scale: float | None
) -> Sequence[Tensor | None]:
    diagonal = key.size(-2) - query.size(-2) if is_causal else None  # Its causal mask ends in the last corner.
    output, _weights, scores = _attend(query, key, value, None, dropout_p, diagonal, scale, True)
    return output, scores.logsumexp(-1), *[None] * 7


@identity(aten._scaled_dot_product_efficient_attention.default)
def _efficient_kernel(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, _: bool, dropout_p: float, is_causal: bool,
    scale: float | None,
) -> Sequence[Tensor | None]:  # fmt: skip
    return _attend(query, key, value, bias, dropout_p, 0 if is_causal else None, scale, True)[0], *[None] * 3


@identity(aten._scaled_dot_product_cudnn_attention.default)
def _cudnn_kernel(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, _: bool, dropout_p: float, is_causal: bool,
    debug: bool, scale: float | None,
) -> Sequence[Tensor | None]:  # fmt: skip
    return _attend(query, key, value, bias, dropout_p, 0 if is_causal else None, scale, True)[0], *[None] * 8
