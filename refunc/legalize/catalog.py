"""Every rewrite rule for an op: casts, identities, and torch's decompositions with what is known of their faults."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from refunc import _torch
from refunc._torch import OpOverload
from refunc.decompose import defaults
from refunc.decompose.table import Decomposition
from refunc.ir.nested import leaves
from refunc.legalize import casts
from refunc.legalize.calls import packets
from refunc.legalize.identities import IDENTITIES, Rule
from refunc.ops import effects

__all__ = ["Rule", "rules_for"]

# Identities and casts do all that torch's decompositions of these would, which get NaN, an empty dynamic dimension or
# a number beside half precision wrong.
_REPLACED = packets("""
    _safe_softmax _scaled_dot_product_flash_attention_for_cpu add bucketize div floor_divide fmod isin logsumexp pow
    remainder roll rsub sub
""")
# They differ from the kernel for NaN, infinities or huge values, or lose small results.
_LOSSY = packets("""
    adaptive_max_pool2d adaptive_max_pool3d grid_sampler_2d max_pool2d_with_indices max_pool3d_with_indices
    multi_margin_loss multilabel_margin_loss_forward soft_margin_loss_backward std std_mean upsample_bilinear2d
    upsample_linear1d upsample_trilinear3d
""")
# Their gradient differs at a tie, a zero or an overflow. So does that of each op with an identity `for_gradient`.
_VALUES_ONLY = packets("""
    binary_cross_entropy clamp detach index_fill sigmoid special_log_ndtr special_xlog1py xlogy
""")
# In eager only their first result has a gradient.
_WITH_STATISTICS = packets("""
    _batch_norm_no_update _batch_norm_with_update_functional _fused_rms_norm _native_batch_norm_legit
    _native_batch_norm_legit_functional log_sigmoid_forward native_batch_norm native_layer_norm
""")
_WHOLE = frozenset([torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])


@functools.cache
def rules_for(op: OpOverload) -> list[Rule]:
    """Among equally cheap rules the first wins."""
    if effects.signature(op).written:
        return []
    rules = [*casts.promotions(op), *IDENTITIES.get(op, ()), *_from_torch(op), *casts.widenings(op)]
    return rules + [_without_floats(rule) for rule in rules if rule.values_only and not rule.in_half]


def _from_torch(op: OpOverload) -> list[Rule]:
    """Those for torch's compilers take less care over extremes than an identity does."""
    identities = IDENTITIES.get(op, ())
    packet = None if _torch.is_composite(op) and not identities else op.overloadpacket  # Eager runs the same steps.
    for_compilers = None if _torch.registered_decomp(op) is _torch.default_decomp(op) else _torch.registered_decomp(op)
    # A composite kernel comes once from the default table, and once by itself.
    decompositions = {getattr(found, "func", found): found for found in defaults.all_known(op)}
    return [
        Rule(
            op,
            _detaching_statistics(decomposition) if packet in _WITH_STATISTICS else decomposition,
            lossy=packet in _LOSSY,
            values_only=packet in _VALUES_ONLY or any(rule.for_gradient for rule in identities),
            second_choice=bool(identities) and decomposition is for_compilers,
            from_torch=True,
        )
        for decomposition in decompositions.values()
        if packet not in _REPLACED
    ]


def _detaching_statistics(decomposition: Decomposition) -> Decomposition:
    @functools.wraps(decomposition)
    def detaching(*args: object, **kwargs: object) -> object:
        if (results := decomposition(*args, **kwargs)) is NotImplemented:
            return NotImplemented
        return results[0], *(torch.ops.aten.detach.default(statistic) for statistic in results[1:])

    return detaching


def _without_floats(rule: Rule) -> Rule:
    """Integers and booleans have no gradient to get wrong."""

    def guarded(*args: object, **kwargs: object) -> object:
        has_floats = any(x.is_floating_point() or x.is_complex() for x in leaves((args, kwargs), Tensor))
        return NotImplemented if has_floats else rule(*args, **kwargs)

    guarded.__name__ = rule.__name__
    return Rule(rule.op, guarded, lossy=rule.lossy, for_gradient=True, second_choice=rule.second_choice, dtypes=_WHOLE)
