"""Calls that check, when the result runs, what could not be proved."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

import torch
from torch.fx import Node

from refunc.aliasing.assumptions import Assumptions, stride_message
from refunc.aliasing.hazards import Doubt
from refunc.aliasing.storage import Alias
from refunc.aliasing.view_or_copy import Obstacle
from refunc.ir import emit
from refunc.ir.draft import Draft
from refunc.ir.layout import Layout, key_of
from refunc.ir.sizes import Int, may_be_one
from refunc.ir.value import Keywords, Target, Value
from refunc.ops.steps import Reinterpret

aten = torch.ops.aten


def draft_assumptions(draft: Draft, assumed: Assumptions) -> None:
    """They go before every other call."""
    for node, layout in assumed.strides.items():
        _check_strides(draft, node, layout)
    for node, offset in assumed.offsets.items():
        actual = draft.call(aten.sym_storage_offset.default, (draft.existing(node),), {}, offset)
        message = f"the input {node} must start where the example did in its storage, as as_strided counts from there"
        _check(draft, draft.call(operator.eq, (actual, offset), {}, True), message)
    for first, second, distance in assumed.distances:
        offsets = (draft.infer(aten.sym_storage_offset.default, draft.existing(tensor)) for tensor in (second, first))
        apart = draft.call(operator.sub, tuple(offsets), {}, distance)
        holds = draft.call(operator.eq, (apart, distance), {}, True)
        _check(draft, holds, f"the inputs {first} and {second} must overlap as they did in the example")
    for size, cause in assumed.not_one:
        holds = draft.call(operator.ne, (size, 1), {}, size != 1)
        _check(draft, holds, f"{cause} behaves in another way at size 1: export that size apart, as a static one")


def draft_copy_checks(draft: Draft, assumed: Assumptions) -> None:
    """They go last, as they may need sizes that depend on the data."""
    for node, obstacles in assumed.copies.items():
        copies = draft.infer(aten.logical_not.default, is_view(draft, obstacles, draft.scope.layout(node)))
        message = f"at these sizes {node} is a view, which a write would show: use clone in its place"
        draft.call(aten._assert_async.msg, (copies, message), {}, None).live = True


def is_view(draft: Draft, obstacles: Sequence[Obstacle], like: Layout) -> Value:
    """A boolean tensor. A later trace would take a comparison of the sizes themselves for settled."""
    options: Keywords = {"dtype": torch.int64, "device": like.device}

    def is_zero(n: Int) -> Value:
        number = draft.call(aten.scalar_tensor.default, (n,), options, like.fresh([], torch.int64))
        return draft.infer(aten.eq.Scalar, number, 0)

    def folded(op: Target, tests: Iterable[Value]) -> Value:
        return functools.reduce(functools.partial(draft.infer, op), tests)

    distinct = {key_of(obstacle): obstacle for obstacle in obstacles or [[0]]}.values()
    return folded(
        aten.logical_and.default, (folded(aten.logical_or.default, map(is_zero, obstacle)) for obstacle in distinct)
    )


def _check(draft: Draft, holds: Value, message: str) -> None:
    draft.call(aten._assert_scalar.default, (holds, message), {}, None).live = True


def _check_strides(draft: Draft, node: Node, layout: Layout) -> None:
    """Not by `_assert_tensor_metadata`, which minds the strides of short dimensions, and on torch 2.13 always fails
    when the result is traced again."""
    for dim in layout.long_dims:
        size, stride = layout.size[dim], layout.stride[dim]
        actual = draft.call(aten.sym_stride.int, (draft.existing(node), dim), {}, stride)
        error = draft.call(operator.sub, (actual, stride), {}, 0)
        if may_be_one(size):  # Arithmetic, as ONNX has no `or` for sizes.
            error = draft.call(operator.mul, (error, size - 1), {}, 0)
        _check(draft, draft.call(operator.eq, (error, 0), {}, True), stride_message(node))


def draft_overlap_check(draft: Draft, doubt: Doubt) -> None:
    """Number the elements of the base, and take the same views of those numbers."""
    base = doubt.target.storage.base.layout
    counted = draft.infer(aten.arange.start_step, 0, base.numel, device=base.device)

    def numbers(alias: Alias) -> Value:
        steps = (step for step in alias.steps() if not isinstance(step, Reinterpret))
        return functools.reduce(
            lambda value, step: step.apply(draft, value), steps, emit.reshape(draft, counted, base.size)
        )

    written = numbers(doubt.target)
    zeros, one = draft.infer(aten.zeros_like.default, counted), draft.infer(aten.new_ones.default, counted, [])
    hits = draft.infer(aten.index_put.default, zeros, [written], one, True)
    if doubt.operand is None:
        clashes = draft.infer(aten.gt.Scalar, hits, 1)
    else:
        read = numbers(doubt.operand)
        clashes = draft.infer(aten.gt.Scalar, draft.infer(aten.index.Tensor, hits, [read]), 0)
        if doubt.elementwise:
            clashes = draft.infer(aten.logical_and.default, clashes, draft.infer(aten.ne.Tensor, read, written))
    safe = draft.infer(aten.logical_not.default, draft.infer(aten.any.default, clashes))
    message = f"at these sizes and indices, {draft.origin} overwrites elements that it still has to read"
    draft.call(aten._assert_async.msg, (safe, message), {}, None).live = True
