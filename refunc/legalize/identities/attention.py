"""Attention and its kernels, as matrix products and a softmax."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from refunc.decompose.attention import for_each_head, kernel_backward, masked, row_totals, scale_of, scores_of
from refunc.ir.sizes import Int, same
from refunc.legalize.identities.common import HALVES, aten, widened
from refunc.legalize.identities.registry import identity


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    diagonal: Int | None,
    scale: float | None,
    grouped: bool,
    in_half: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the weights and the scores."""
    if grouped:
        key, value = for_each_head(key, query), for_each_head(value, query)
    if in_half:  # Scaled first, so that only a score that does not fit overflows.
        scores = masked(query * scale_of(query, scale) @ key.transpose(-2, -1), mask, diagonal)
    else:
        scores, value = scores_of(query, key, mask, scale, diagonal), widened(value)
    may_hide_a_row = mask is not None or not (diagonal is None or same(diagonal, 0))
    weights = aten._safe_softmax(scores, -1) if may_hide_a_row else scores.softmax(-1)
    if dropout_p > 0:
        weights = torch.dropout(weights, dropout_p, True)
    return (weights @ value).to(query.dtype), weights, scores


@identity(aten.scaled_dot_product_attention.default, using=[True], in_half=True)
@identity(aten.scaled_dot_product_attention.default, using=[False])
def _sdpa(
    in_half: bool, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool,
    scale: float | None, grouped: bool,
) -> Tensor:  # fmt: skip
    if in_half and query.dtype not in HALVES:
        return NotImplemented
    return _attend(query, key, value, mask, dropout_p, 0 if is_causal else None, scale, grouped, in_half)[0]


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


@identity(aten._scaled_dot_product_flash_attention_for_cpu.default, using=[True], in_half=True)
@identity(aten._scaled_dot_product_flash_attention_for_cpu.default, using=[False])
def _cpu_kernel(
    in_half: bool, query: Tensor, key: Tensor, value: Tensor, dropout_p: float, is_causal: bool, mask: Tensor | None,
    scale: float | None,
) -> Sequence[Tensor | None]:  # fmt: skip
    if in_half and query.dtype not in HALVES:
        return NotImplemented
    output, _, scores = _attend(query, key, value, mask, dropout_p, 0 if is_causal else None, scale, True, in_half)
    return output, widened(aten.detach.default(row_totals(scores, masked=mask is not None)))


@identity(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _cpu_kernel_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, totals: Tensor, dropout_p: float,
    is_causal: bool, mask: Tensor | None, scale: float | None,
) -> Sequence[Tensor]:  # fmt: skip
    return kernel_backward(grad, query, key, value, output, totals, dropout_p, is_causal, attn_mask=mask, scale=scale)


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
