"""Attention as matrix products and a softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.passes.infra.pass_base import PassResult

from refunc import _torch
from refunc.decompose.engine import Engine
from refunc.decompose.policy import Composites, Policy
from refunc.decompose.table import Entry, Operator
from refunc.ir.sizes import Int, same

from .base import GraphPass, Subject, on_copy

aten = torch.ops.aten


class DecomposeSDPA(GraphPass):
    """Replace scaled_dot_product_attention, and its CPU and CUDA kernels, by functional primitives.

    A call with a mask gets `_safe_softmax`, so a fully masked row gives zeros, as in eager.
    With `allow_unsafe_view=False` the new nodes use `view` in place of `_unsafe_view`.
    A CUDA kernel stays if a backward kernel uses its bookkeeping results.
    """

    def __init__(self, *, allow_unsafe_view: bool = True) -> None:
        self._table = _ENTRIES | ({} if allow_unsafe_view else {aten._unsafe_view.default: aten.view.default})

    def call(self, graph: Subject) -> PassResult:
        engine = Engine(Policy(self._table, Composites.DECOMPOSED, only=_is_replaceable))
        return on_copy(graph, lambda space: engine.apply_table(space.with_values().scope()))


def _is_replaceable(node: Node) -> bool:
    op = _torch.aten_op(node.target)
    if op in _RESULTS_COMPUTED:
        computed = range(_RESULTS_COMPUTED[op])
        return all(user.op != "output" and (not user.users or user.args[1] in computed) for user in node.users)
    return op is not aten._unsafe_view.default


def _widened(tensor: Tensor) -> Tensor:
    """Eager computes half-precision attention in float32."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    heads, groups = query.size(-3), shared.size(-3)
    return shared if same(groups, heads) or same(groups, 1) else shared.repeat_interleave(heads // groups, -3)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None, diagonal: Int | None) -> Tensor:
    """`diagonal` is how far past its own position a query may look, or None if it sees every key."""
    scores = _widened(query) @ _widened(key).transpose(-2, -1)
    scores = scores * (1 / torch.sym_sqrt(torch.sym_float(query.size(-1))) if scale is None else scale)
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
    return (weights @ _widened(value)).to(query.dtype), weights, scores


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    return _attend(query, key, value, attn_mask, dropout_p, 0 if is_causal else None, scale, enable_gqa)[0]


def _math_kernel(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, dropout_mask: Tensor | None = None,
    *, scale: float | None = None, enable_gqa: bool = False,
) -> Sequence[Tensor | None]:  # fmt: skip
    if dropout_mask is not None:
        return aten._scaled_dot_product_attention_math.default.decompose(
            query, key, value, attn_mask, dropout_p, is_causal, dropout_mask, scale=scale, enable_gqa=enable_gqa
        )
    mask = None if attn_mask is None else attn_mask.to(_widened(query).dtype)  # This kernel adds even a boolean mask.
    output, weights, _ = _attend(query, key, value, mask, dropout_p, 0 if is_causal else None, scale, enable_gqa)
    return output, weights.to(query.dtype)


def _cpu_kernel(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False,
    *, attn_mask: Tensor | None = None, scale: float | None = None,
) -> Sequence[Tensor | None]:  # fmt: skip
    output, _, scores = _attend(query, key, value, attn_mask, dropout_p, 0 if is_causal else None, scale, True)
    totals = scores.logsumexp(-1)
    return output, totals if attn_mask is None else totals.masked_fill(totals == -math.inf, 0)


def _flash_kernel(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False,
    return_debug_mask: bool = False, *, scale: float | None = None,
) -> Sequence[Tensor | None]:  # fmt: skip
    diagonal = key.size(-2) - query.size(-2) if is_causal else None  # Its causal mask ends in the last corner.
    output, _, scores = _attend(query, key, value, None, dropout_p, diagonal, scale, True)
    return output, scores.logsumexp(-1), *[None] * 7


def _biased_kernel(results: int) -> Entry:
    def kernel(
        query: Tensor, key: Tensor, value: Tensor, attn_bias: Tensor | None, compute_log_sumexp: bool,
        dropout_p: float = 0.0, is_causal: bool = False, return_debug_mask: bool = False, *, scale: float | None = None,
    ) -> Sequence[Tensor | None]:  # fmt: skip
        output = _attend(query, key, value, attn_bias, dropout_p, 0 if is_causal else None, scale, True)[0]
        return output, *[None] * (results - 1)

    return kernel


_ENTRIES: dict[Operator, Entry] = {
    aten.scaled_dot_product_attention.default: _sdpa,
    aten._scaled_dot_product_attention_math.default: _math_kernel,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _cpu_kernel,
    aten._scaled_dot_product_flash_attention.default: _flash_kernel,
    aten._scaled_dot_product_efficient_attention.default: _biased_kernel(4),
    aten._scaled_dot_product_cudnn_attention.default: _biased_kernel(9),
}
# How many leading results of each CUDA kernel its entry gives.
_RESULTS_COMPUTED: dict[object, int] = {
    aten._scaled_dot_product_flash_attention.default: 2,
    aten._scaled_dot_product_efficient_attention.default: 1,
    aten._scaled_dot_product_cudnn_attention.default: 1,
}
