"""The arithmetic of attention, and the decompositions that keep its gradients right."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import GraphModule

from refunc.decompose.policy import Policy
from refunc.decompose.table import Decomposition, Operator, is_stock
from refunc.ir.sizes import Int, same

aten = torch.ops.aten
_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def widened(tensor: Tensor) -> Tensor:
    """Eager computes half-precision attention in float32."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    heads, groups = query.size(-3), shared.size(-3)
    return shared if same(groups, heads) or same(groups, 1) else shared.repeat_interleave(heads // groups, -3)


def scale_of(query: Tensor, scale: float | None) -> float:
    return cast(float, 1 / torch.sym_sqrt(torch.sym_float(query.size(-1)))) if scale is None else scale


def scores_of(query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None, diagonal: Int | None) -> Tensor:
    return masked(widened(query) @ widened(key).transpose(-2, -1) * scale_of(query, scale), mask, diagonal)


def masked(scores: Tensor, mask: Tensor | None, diagonal: Int | None) -> Tensor:
    """`diagonal` is how far past its own position a query may look, or None if it sees every key."""
    masks = [] if mask is None else [mask]
    if diagonal is not None:
        rows = aten.arange.start(diagonal, diagonal + scores.size(-2), device=scores.device)
        masks.append(torch.arange(scores.size(-1), device=scores.device) <= rows.unsqueeze(-1))
    for bias in masks:
        if bias.dtype is torch.bool:
            seen, hidden = (torch.full((), n, dtype=scores.dtype, device=scores.device) for n in (0.0, -math.inf))
            bias = torch.where(bias, seen, hidden)
        scores = scores + bias.to(scores.dtype)
    return scores


def row_totals(scores: Tensor, *, masked: bool) -> Tensor:
    """The CPU kernel's second result. It is 0 for a row that sees no key."""
    totals = scores.logsumexp(-1)
    return totals.masked_fill(totals == -math.inf, 0) if masked else totals


def fit_for_training(table: dict[Operator, Decomposition]) -> dict[Operator, Decomposition]:
    """The table, for a graph with a backward pass.

    The backward kernel reads a logsumexp, where torch's decomposition returns the weights and others return anything.
    Whoever gives a decomposition for the backward kernel has a convention of their own.
    """
    if _FORWARD not in table or _BACKWARD in table:
        return table
    backward: dict[Operator, Decomposition] = (
        {_BACKWARD: kernel_backward} if is_stock(_FORWARD, table[_FORWARD]) else {}
    )
    return {**table, _FORWARD: _with_logsumexp(table[_FORWARD]), **backward}


def fit_for_graph(policy: Policy, module: GraphModule) -> Policy:
    """The policy, with such decompositions if the graph holds the backward kernel."""
    if not (policy.decomposes and module.graph.find_nodes(op="call_function", target=_BACKWARD)):
        return policy
    known = policy.fallback(_FORWARD) if policy.fallback and not policy.router else ()  # A search finds its own.
    defaults: dict[Operator, Decomposition] = {_FORWARD: known[0]} if known else {}
    return dataclasses.replace(policy, table=fit_for_training(defaults | dict(policy.table)))


def _with_logsumexp(decomp: Decomposition) -> Decomposition:
    @functools.wraps(decomp)
    def forward(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> object:
        results = decomp(query, key, value, *args, **options)
        if not isinstance(results, list | tuple) or not results:
            return results
        scores = _kernel_scores(query, key, *args, **options)
        return results[0], row_totals(scores, masked=options.get("attn_mask") is not None)

    return forward


def _kernel_scores(
    query: Tensor, key: Tensor, dropout_p: float = 0.0, is_causal: bool = False,
    *, attn_mask: Tensor | None = None, scale: float | None = None,
) -> Tensor:  # fmt: skip
    return scores_of(query, for_each_head(key, query), attn_mask, scale, 0 if is_causal else None)


def kernel_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor, dropout_p: float,
    is_causal: bool, *, attn_mask: Tensor | None = None, scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Like the kernel it computes the weights again, but by a softmax, so that the logsumexp is dead code."""
    scores = _kernel_scores(query, key, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)
    weights = scores.softmax(-1) if attn_mask is None else aten._safe_softmax(scores, -1)
    grad, keys, values = widened(grad), *(widened(for_each_head(shared, query)) for shared in (key, value))
    for_weights = grad @ values.transpose(-2, -1) - (grad * widened(out)).sum(-1, keepdim=True)
    for_scores = weights * for_weights * scale_of(query, scale)
    return (
        (for_scores @ keys).to(query.dtype),
        _summed_like(for_scores.transpose(-2, -1) @ widened(query), key),
        _summed_like(weights.transpose(-2, -1) @ grad, value),
    )


def _summed_like(gradient: Tensor, shared: Tensor) -> Tensor:
    """Over the heads that share one key or value."""
    if not same(gradient.size(1), shared.size(1)):
        gradient = gradient.unflatten(1, (shared.size(1), -1)).sum(2)
    return gradient.to(shared.dtype)
