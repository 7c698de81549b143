"""What a call returns, where its fake kernel need not run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from refunc import _torch
from refunc._torch import OpOverload
from refunc.ir.fakes import Inferred, infer_on_meta, share_storage
from refunc.ir.layout import Layout, described, layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import SYMBOLIC, same_shape
from refunc.ops import effects, traits
from refunc.ops.traits import Trait

aten = torch.ops.aten
_BACKWARD, _FUNCTIONAL = aten.native_batch_norm_backward.default, aten._native_batch_norm_legit_functional.default
_BATCH_NORMS = {
    aten.native_batch_norm.default, aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit_no_training.default, _FUNCTIONAL, _BACKWARD,
}  # fmt: skip


def known_result(op: OpOverload, args: Sequence[object], tensors: Sequence[object]) -> Inferred | None:
    """torch's fake kernels for batch norm make forty calls, and a convolutional model has one for each layer."""
    if op not in _BATCH_NORMS:
        return None
    layouts, count = described(tensors), 2 if op is _BACKWARD else 1
    if not _is_usual(layouts[:count], layouts[count:]):
        return None
    first, named = layouts[0], effects.by_name(op, args, {})
    channels, nothing = first.fresh(first.size[1:2]), first.fresh([0])
    if named.get("training") or named.get("output_mask") == [True] * 3:
        return Inferred((first.dense, *[channels] * (len(effects.signature(op).returns) - 1)), None)
    if op in (_BACKWARD, _FUNCTIONAL) or named["running_mean"] is None:
        return None
    return Inferred((first.dense, nothing, nothing), None)


def result_by_rule(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> Inferred | None:
    """Eager's own kernel on meta tensors takes a small part of the time that the fake mode does."""
    if op.is_view and not (_torch.is_composite(op) or traits.has(op, Trait.READS_STORAGE)):
        return _static_view(op, *described((args, kwargs)))
    if torch.Tag.pointwise in op.tags and op.namespace == "aten" and not _torch.is_composite(op):
        return _dynamic_pointwise(op, *described((args, kwargs)))
    return None


def _static_view(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> Inferred | None:
    source = args[0]
    if not isinstance(source, Layout) or not source.static or any(source.bits):
        return None
    inferred = None if leaves((args[1:], kwargs), (Layout, *SYMBOLIC)) else infer_on_meta(op, args, kwargs)
    return inferred and Inferred(inferred.result, 0)


def _dynamic_pointwise(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> Inferred | None:
    """On contiguous operands of one shape, only the dtype is in question, and two elements show that."""
    operands = leaves((args, kwargs), Layout)
    if not operands or (first := operands[0]).static or leaves((args, kwargs), (torch.memory_format, *SYMBOLIC)):
        return None
    if effects.signature(op).written or any(first.bits) or any(operand != first for operand in operands):
        return None
    small = first.is_contiguous and infer_on_meta(
        op, *mapped(lambda leaf: leaf.fresh([2]) if type(leaf) is Layout else leaf, (args, kwargs))
    )
    if not small or small.shares is not None or type(small.result) is not Layout:
        return None
    return Inferred(layout(first.size, first.stride, 0, small.result.dtype, first.device), None)


def _is_usual(whole: Sequence[Layout], per_channel: Sequence[Layout]) -> bool:
    first = whole[0]
    if first.device.type != "cpu" or first.rank < 2 or any(e.dtype is not first.dtype for e in (*whole, *per_channel)):
        return False
    packed = all(same_shape(tensor.stride, first.contiguous.stride) for tensor in whole)
    return packed and all(same_shape(statistic.size, first.size[1:2]) for statistic in per_channel)


def can_repeat(result: object, arguments: Sequence[torch.Tensor], shares: int | None) -> bool:
    """Whether layouts say all that there is to say of this result, so that an equal call needs no kernel."""
    parts = leaves(result, torch.Tensor)
    if not parts or leaves(result, (int, float, *SYMBOLIC)):
        return False
    if any(_torch.carries_facts(part) or _torch.is_zero_tensor(part) for part in parts):
        return False
    if not set(map(id, parts)).isdisjoint(map(id, arguments)):
        return False
    if shares is not None:
        return all(share_storage(part, arguments[shares]) for part in parts)
    storages = set(map(_torch.storage_id, parts))
    return len(storages) == len(parts) and storages.isdisjoint(map(_torch.storage_id, arguments))
