"""Calls that check, when the result runs, what could not be proved."""

from __future__ import annotations

import functools
import math
import operator

import torch
from torch.fx import Node

from refunc.aliasing.assumptions import Assumptions, stride_message
from refunc.aliasing.hazards import Doubt
from refunc.aliasing.storage import Alias
from refunc.ir import emit
from refunc.ir.draft import Draft
from refunc.ir.layout import Layout
from refunc.ir.sizes import may_be_one
from refunc.ir.value import Value
from refunc.ops.steps import Reinterpret

aten = torch.ops.aten


def draft_assumptions(draft: Draft, assumed: Assumptions) -> None:
    """They go before every other call."""
    for node, (layout, cause) in assumed.strides.items():
        with draft.after(draft.start, cause):
            _check_strides(draft, node, layout)
    for first, second, distance in assumed.distances:
        with draft.after(draft.start, second):
            offsets = (draft.infer(aten.sym_storage_offset.default, draft.existing(each)) for each in (second, first))
            apart = draft.call(operator.sub, tuple(offsets), {}, distance)
            holds = draft.call(operator.eq, (apart, distance), {}, True)
            _check(draft, holds, f"the inputs {first} and {second} must overlap as they did in the example")
    for sizes, cause in assumed.not_all_one:
        with draft.after(draft.start, cause):
            count = math.prod(sizes)
            holds = draft.call(operator.ne, (count, 1), {}, count != 1)
            _check(draft, holds, f"{cause} behaves in another way at size 1: export that size apart, as a static one")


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
