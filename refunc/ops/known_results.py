"""What a call returns, where its fake kernel need not run."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import torch

from refunc import _torch
from refunc._torch import OpOverload
from refunc.ir.fakes import Inferred, share_storage
from refunc.ir.layout import Layout, described, layout, layout_of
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


def static_view(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> Inferred | None:
    """Eager's own kernel on a meta tensor takes a small part of the time that the fake mode does."""
    plain = op.is_view and not (_torch.is_composite(op) or traits.has(op, Trait.READS_STORAGE))
    if not (plain and isinstance(args[0], torch.Tensor)):
        return None
    source = layout_of(args[0])
    if not source.static or any(source.bits) or leaves((args[1:], kwargs), (torch.Tensor, *SYMBOLIC)):
        return None
    with _torch.undispatched(), contextlib.suppress(RuntimeError, IndexError):  # The fake kernel gives the error.
        whole = torch.empty(source.offset + source.span, dtype=source.dtype, device="meta")
        result = op(whole.as_strided(source.size, source.stride, source.offset), *args[1:], **kwargs)
        if leaves(result, torch.Tensor) and all(share_storage(each, whole) for each in leaves(result, torch.Tensor)):
            on_meta = described(result)
            return Inferred(
                mapped(lambda e: layout(e.size, e.stride, e.offset, e.dtype, source.device, *e.bits), on_meta), 0
            )
    return None


def _is_usual(whole: Sequence[Layout], per_channel: Sequence[Layout]) -> bool:
    first = whole[0]
    if first.device.type != "cpu" or first.rank < 2 or any(e.dtype is not first.dtype for e in (*whole, *per_channel)):
        return False
    packed = all(same_shape(each.stride, first.contiguous.stride) for each in whole)
    return packed and all(same_shape(each.size, first.size[1:2]) for each in per_channel)


def can_repeat(op: OpOverload, result: object, arguments: Sequence[torch.Tensor], shares: int | None) -> bool:
    """Whether layouts say all that there is to say of this result, so that an equal call needs no kernel."""
    if effects.signature(op).returns == ("self",):
        return result is arguments[0]
    parts = leaves(result, torch.Tensor)
    if not parts or leaves(result, (int, float, *SYMBOLIC)):
        return False
    if any(_torch.carries_facts(each) or _torch.is_zero_tensor(each) for each in parts):
        return False
    if not set(map(id, parts)).isdisjoint(map(id, arguments)):
        return False
    if shares is not None:
        return all(share_storage(each, arguments[shares]) for each in parts)
    storages = set(map(_torch.storage_id, parts))
    return len(storages) == len(parts) and storages.isdisjoint(map(_torch.storage_id, arguments))
