"""Small drafted building blocks: views, casts and copies with a known layout.

Each is differentiable and in core ATen, and does nothing where nothing is needed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch

from refunc.errors import FakeRunError
from refunc.ir.draft import Draft
from refunc.ir.fakes import infer_on_meta
from refunc.ir.layout import Layout, layout
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ir.sizes import Int, depends_on_data, example, never_negative, same, same_shape
from refunc.ir.value import Argument, Target, Value

aten = torch.ops.aten
_CHANNELS_LAST = {4: (torch.channels_last, (0, 2, 3, 1)), 5: (torch.channels_last_3d, (0, 2, 3, 4, 1))}


# Why a copy is made.
STRIDES = "a reader depends on eager's strides"
RESTORES = "the call that replaces an op may give other strides"
APART = "an output must not share storage with an input or another output"
ROOM = "a broadcast value has no room for the write"


def view_layout(scope: Scope, op: Target, parent: Layout, *args: Argument) -> Layout | None:
    """The layout of a view of `parent`, or None if its strides do not allow that view."""
    if parent.static and not leaves(args, torch.SymInt):
        inferred = infer_on_meta(op, (parent, *args), {})
        return inferred and inferred.result
    if op is aten.view.default and _fails_in_example(scope, parent, leaves(args, (int, torch.SymInt))):
        return None
    with contextlib.suppress(FakeRunError):
        return scope.fakes.infer(op, (parent, *args), {}).result
    return None


def reshaped(scope: Scope, parent: Layout, size: Sequence[Int]) -> Layout | None:
    if parent.is_contiguous:
        return parent.at(size, parent.fresh(size).stride, parent.offset)
    return view_layout(scope, aten.view.default, parent, list(size))


def is_channels_last(layout: Layout) -> bool:
    if layout.rank not in _CHANNELS_LAST or layout.dense.is_contiguous or 0 in layout.example.stride:
        return False
    return layout.dense.same_strides(layout.packed(_CHANNELS_LAST[layout.rank][1]))


def _fails_in_example(scope: Scope, parent: Layout, size: Sequence[Int]) -> bool:
    """With symbols, the fake kernel accepts some views across a dimension of size 1 that eager does not."""
    sampled = not (parent.depends_on_data or any(map(depends_on_data, size)))
    return sampled and view_layout(scope, aten.view.default, parent.example, list(map(example, size))) is None


def view(draft: Draft, op: Target, value: Value, *args: Argument, like: Layout | None = None) -> Value:
    """A view that needs particular strides. The value is copied, as `like` if given, if it lacks them."""
    for wanted in (None, *([like.dense] if like else []), value.layout.contiguous):
        source = value if wanted is None else restride(draft, value, wanted)
        result = None if source.unsure else view_layout(draft.scope, op, source.layout, *args)
        if result is not None:
            spelled = [list(map(never_negative, result.size))] if op is aten.view.default else args
            return draft.call(op, (source, *spelled), {}, result, source)
    return draft.infer(op, copy(draft, value, value.layout.contiguous), *args)  # Only its offset was in the way.


def reshape(draft: Draft, value: Value, size: Sequence[Int], like: Layout | None = None) -> Value:
    if same_shape(value.layout.size, size):
        return value
    if value.target is aten.view.default and value.reuses is None:
        return reshape(draft, value.inputs[0], size)
    if value.layout.is_contiguous and not value.unsure:
        result = value.layout.at(size, value.layout.fresh(size).stride, value.layout.offset)
        return draft.call(aten.view.default, (value, list(map(never_negative, size))), {}, result, value)
    return view(draft, aten.view.default, value, list(size), like=like)


def permuted(layout: Layout, dims: Sequence[int]) -> Layout:
    return layout.at([layout.size[d] for d in dims], [layout.stride[d] for d in dims], layout.offset)


def inverse_order(dims: Sequence[int]) -> list[int]:
    return sorted(range(len(dims)), key=dims.__getitem__)


def permute(draft: Draft, value: Value, dims: Sequence[int]) -> Value:
    if value.target is aten.permute.default and value.reuses is None:
        earlier = [dim % value.layout.rank for dim in leaves(value.args[1], int)]
        value, dims = value.inputs[0], [earlier[d] for d in dims]
    if list(dims) == sorted(dims):
        return value
    return draft.call(aten.permute.default, (value, list(dims)), {}, permuted(value.layout, dims), value)


def expanded(layout: Layout, size: Sequence[Int]) -> Layout:
    added = len(size) - layout.rank
    kept = [step if same(n, wanted) else 0 for n, step, wanted in zip(layout.size, layout.stride, size[added:])]
    return layout.at(size, [0] * added + kept, layout.offset)


def broadcast(draft: Draft, value: Value, size: Sequence[Int]) -> Value:
    if same_shape(value.layout.size, size):
        return value
    return draft.call(aten.expand.default, (value, list(size)), {}, expanded(value.layout, size), value)


def cast(draft: Draft, value: Value, like: Layout) -> Value:
    """The value with the dtype and device of `like`."""
    info = value.layout
    if info.dtype == like.dtype and info.device == like.device:
        return value
    if info.neg and (like.dtype.is_floating_point or like.dtype.is_complex):
        # Eager negates after the cast, which gives a zero a sign.
        return draft.infer(aten.neg.default, cast(draft, draft.infer(aten._neg_view.default, value), like))
    options: dict[str, Argument] = {"dtype": like.dtype}
    if info.device != like.device:
        options["device"] = like.device
    if like.is_contiguous and not info.is_contiguous:
        options["memory_format"] = torch.contiguous_format
    result = draft.infer(aten._to_copy.default, value, **options)
    result.reason = "gives the dtype of the tensor written"
    result.unsure = value.unsure and "memory_format" not in options
    return result


def copy(draft: Draft, value: Value, wanted: Layout, reason: str = STRIDES) -> Value:
    """A fresh copy of the value, with the strides of the dense layout `wanted`."""
    info = value.layout
    wanted = layout(wanted.size, wanted.stride, 0, info.dtype, info.device)

    def clone(result: Layout, **options: Argument) -> Value:
        made = draft.call(aten.clone.default, (value,), options, result)
        made.reason = reason
        return made

    if info.is_dense and info.stride is wanted.stride and not value.unsure:
        return clone(wanted)
    formats = [(torch.contiguous_format, wanted.contiguous)]
    if wanted.rank in _CHANNELS_LAST:
        name, order = _CHANNELS_LAST[wanted.rank]
        formats.append((name, wanted.packed(order)))
    # Where both formats fit, the strides of the short dimensions tell which one a convolution sees.
    formats.sort(key=lambda candidate: not same_shape(candidate[1].stride, wanted.stride))
    for name, result in formats:
        if result.same_strides(wanted):
            return clone(result, memory_format=name)
    ordered = permute(draft, value, wanted.order)
    return permute(draft, copy(draft, ordered, ordered.layout.contiguous, reason), inverse_order(wanted.order))


def has_strides(value: Value, wanted: Layout) -> bool:
    info = value.layout
    return info.bits == wanted.bits and info.same_strides(wanted) and not (value.unsure and info.long_dims)


def restride(draft: Draft, value: Value, wanted: Layout, reason: str = STRIDES) -> Value:
    """The value with the strides of the dense layout `wanted`, copied only if they differ."""
    if has_strides(value, wanted):
        return value
    made_by = value.owner
    if reason is STRIDES and made_by.target and made_by.origin is draft.origin and not made_by.reason:
        reason = RESTORES  # The value is the out-of-place form of the write at hand.
    if wanted.conj or wanted.neg:
        flip = aten._conj.default if wanted.conj else aten._neg_view.default
        plain = layout(wanted.size, wanted.stride, 0, wanted.dtype, wanted.device, False, wanted.conj and wanted.neg)
        return draft.infer(flip, restride(draft, draft.infer(flip, value), plain, reason))
    if draft.values_change:
        return copy(draft, value, wanted, reason)
    key = restride, value, wanted.dense
    if key not in draft.memo:
        with draft.after(value.anchor):
            draft.memo[key] = copy(draft, value, wanted, reason)
    return draft.memo[key]


def as_pairs(draft: Draft, value: Value) -> Value:
    """A complex value as real ones, with a last dimension of 2."""
    return draft.infer(
        aten.view_as_real.default, restride(draft, value, value.layout.dense) if any(value.layout.bits) else value
    )


def as_complex(draft: Draft, pairs: Value) -> Value:
    if pairs.unsure:
        pairs = copy(draft, pairs, pairs.layout.contiguous)
    return view(draft, aten.view_as_complex.default, pairs)


def doubted(draft: Draft, value: Value) -> Value:
    """The value, marked as having unknown strides. Its other users do not see the mark."""
    if value.target is None:
        copied = Value(value.info, value.anchor, value.node)
        copied.base, copied.grad = value.base, value.grad
    else:
        copied = draft.call(aten.alias.default, (value,), {}, value.layout, value) if value.base else value
    copied.unsure = True
    return copied


def detach(draft: Draft, value: Value) -> Value:
    return draft.call(aten.detach.default, (value,), {}, value.layout, value)


def untracked(draft: Draft, old: Value, new: Value) -> Value:
    """The values of `new` with the gradient of `old`, as after `with no_grad(): old.copy_(new)`."""
    new = detach(draft, new) if new.grad else new
    if not old.grad:
        return new
    if old.layout.dtype.is_complex:  # Complex arithmetic loses the sign of a zero.
        return as_complex(draft, untracked(draft, as_pairs(draft, old), as_pairs(draft, new)))
    zero = draft.infer(aten.sub.Tensor, detach(draft, old), old)
    # Subtracting +0 keeps every bit of `new`; nan_to_num covers the infinities in `old`.
    return draft.infer(aten.sub.Tensor, new, draft.infer(aten.nan_to_num.default, zero))
