"""Calls that check, when the result runs, what could not be proved."""

from __future__ import annotations

import functools
import operator

import torch

from refunc.aliasing.assumptions import Assumptions
from refunc.aliasing.hazards import Doubt
from refunc.aliasing.storage import Alias
from refunc.ir import emit
from refunc.ir.draft import Draft
from refunc.ir.layout import Layout
from refunc.ir.value import Value
from refunc.ops.steps import Reinterpret

aten = torch.ops.aten


def draft_assumptions(draft: Draft, assumed: Assumptions) -> None:
    """They go before every other call."""
    for node, (layout, cause) in assumed.strides.items():
        with draft.after(draft.start, cause):
            _check_strides(draft, draft.existing(node), layout)
    for first, second, distance in assumed.distances:
        with draft.after(draft.start, second):
            offsets = (draft.infer(aten.sym_storage_offset.default, draft.existing(each)) for each in (second, first))
            apart = draft.call(operator.sub, tuple(offsets), {}, distance)
            holds = draft.call(operator.eq, (apart, distance), {}, True)
            _check(draft, holds, f"the inputs {first} and {second} must overlap as they did in the example")
    for sizes, cause in assumed.not_all_one:
        with draft.after(draft.start, cause):
            # torch would take `size != 1` for true, so the comparison is drafted and not computed.
            tests = (draft.call(operator.ne, (size, 1), {}, size != 1) for size in sizes)
            holds = functools.reduce(lambda a, b: draft.call(operator.or_, (a, b), {}, b.info), tests)
            _check(draft, holds, f"{cause} behaves in another way at size 1: export that size apart, as a static one")


def _check(draft: Draft, holds: Value, message: str) -> None:
    draft.call(aten._assert_scalar.default, (holds, message), {}, None).live = True


def _check_strides(draft: Draft, value: Value, layout: Layout) -> None:
    if layout.long_dims:
        short = [dim for dim in range(layout.rank) if dim not in layout.long_dims]
        value = draft.infer(aten.squeeze.dims, value, short) if short else value
        strides = [layout.stride[dim] for dim in layout.long_dims]
        draft.call(aten._assert_tensor_metadata.default, (value, None, strides), {}, None).live = True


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
