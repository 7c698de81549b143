"""Views as steps that can be taken again and undone.

A step is logical: it means the same on a tensor with any strides.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch.fx import Node

from refunc import _torch
from refunc.ir import emit
from refunc.ir.draft import Draft
from refunc.ir.layout import Layout, key_of
from refunc.ir.scope import Scope
from refunc.ir.sizes import Int, known, may_be_one, never_negative, same
from refunc.ir.value import Argument, Target, Value

aten = torch.ops.aten


PUTS_BACK = "puts a written view back into its base"


class Bounds(NamedTuple):
    dim: int
    start: int
    end: int


class Step:
    invertible: ClassVar[bool] = True
    whole: ClassVar[bool] = False  # The view holds every element of its parent.

    @cached_property
    def key(self) -> Hashable:
        return type(self).__name__, key_of(tuple(vars(self).values()))

    @property
    def bounds(self) -> Bounds | None:
        """The range of one dimension that it fills, if that is fixed and has a step of 1."""
        return None

    def deciding_sizes(self, parent: Layout) -> list[Int]:
        """The parent's dynamic sizes that, when they are 1, give the view another shape than was traced."""
        return []

    def overshoot(self, parent: Layout, view: Layout) -> Int:
        """For an empty view, the layout's offset minus eager's. Layouts leave this out, to keep proofs easy."""
        return 0

    def shifted(self, by: int) -> Step:
        """For a step with bounds: the same view, of a parent that starts `by` later."""
        raise NotImplementedError

    def layout(self, scope: Scope, parent: Layout) -> Layout | None:
        raise NotImplementedError

    def apply(self, draft: Draft, parent: Value) -> Value:
        raise NotImplementedError

    def scatter(self, draft: Draft, parent: Value, updated: Value) -> Value:
        """The parent, with `updated` in the place of this view."""
        raise NotImplementedError


def _scatter(draft: Draft, op: Target, parent: Value, updated: Value, *args: Argument) -> Value:
    if 0 in parent.layout.example.stride:  # A broadcast value has no room for distinct elements.
        parent = emit.restride(draft, parent, parent.layout.contiguous, emit.ROOM)
    if parent.layout.neg:  # Negating the other elements twice could change the sign of a complex zero.
        flip = functools.partial(draft.infer, aten._neg_view.default)
        return flip(_scatter(draft, op, flip(parent), flip(updated), *args))
    if parent.layout.dtype.is_complex and (parent.grad or updated.grad):  # No scatter has a complex derivative.
        pairs = emit.as_pairs(draft, updated)
        if op is aten.diagonal_scatter.default:  # A diagonal is the last dimension.
            pairs = emit.permute(
                draft, pairs, [*range(updated.layout.rank - 1), updated.layout.rank, updated.layout.rank - 1]
            )
        return emit.as_complex(draft, _scatter(draft, op, emit.as_pairs(draft, parent), pairs, *args))
    result = draft.infer(op, parent, updated, *args) if any(parent.layout.bits) else None
    result = result or draft.call(op, (parent, updated, *args), {}, parent.layout)
    result.unsure, result.reason = parent.unsure, PUTS_BACK
    return result


def _from_start(index: Int, length: Int) -> Int:
    """A possibly negative index, counted from the start."""
    if known(index >= 0):
        return index
    if known(index < 0):
        return index + length
    return index + length * torch.sym_max(0, torch.sym_min(1, -index))


@dataclass(frozen=True, eq=False)
class Select(Step):
    dim: int
    index: Int

    @property
    def key(self) -> Hashable:
        return self.dim, self.index if type(self.index) is int else key_of(self.index)

    @property
    def bounds(self) -> Bounds | None:
        return Bounds(self.dim, self.index, self.index + 1) if type(self.index) is int and self.index >= 0 else None

    def shifted(self, by: int) -> Select:
        return Select(self.dim, self.index - by)

    def layout(self, scope: Scope, parent: Layout) -> Layout:
        size, stride = list(parent.size), list(parent.stride)
        start = _from_start(self.index, size.pop(self.dim))
        offset = parent.offset + start * stride.pop(self.dim)
        return parent.at(size, stride, offset)

    def apply(self, draft: Draft, parent: Value) -> Value:
        result = self.layout(draft.scope, parent.layout)
        return draft.call(aten.select.int, (parent, self.dim, self.index), {}, result, parent)

    def scatter(self, draft: Draft, parent: Value, updated: Value) -> Value:
        return _scatter(draft, aten.select_scatter.default, parent, updated, self.dim, self.index)


@dataclass(frozen=True, eq=False)
class Slice(Step):
    dim: int
    start: Int
    end: Int
    step: Int
    length: Int

    @cached_property
    def bounds(self) -> Bounds | None:
        if type(self.start) is int and type(self.end) is int and 0 <= self.start < self.end and same(self.step, 1):
            return Bounds(self.dim, self.start, self.end)
        return None

    def deciding_sizes(self, parent: Layout) -> list[Int]:
        whole = parent.size[self.dim]
        return [whole] if type(self.length) is int and self.length > 1 and may_be_one(whole) else []

    def overshoot(self, parent: Layout, view: Layout) -> Int:
        past = self.start - parent.size[self.dim]
        return 0 if known(past <= 0) else torch.sym_max(0, past) * parent.stride[self.dim]

    def shifted(self, by: int) -> Slice:
        return Slice(self.dim, self.start - by, self.end - by, 1, self.length)

    @property
    def _args(self) -> tuple[Int, ...]:
        return (self.dim, self.start, self.end) + (() if same(self.step, 1) else (self.step,))

    def layout(self, scope: Scope, parent: Layout) -> Layout:
        size, stride = list(parent.size), list(parent.stride)
        start = _from_start(self.start, size[self.dim])
        offset = parent.offset + (start if known(start >= 0) else torch.sym_max(0, start)) * stride[self.dim]
        size[self.dim] = self.length
        stride[self.dim] = stride[self.dim] * self.step
        return parent.at(size, stride, offset)

    def apply(self, draft: Draft, parent: Value) -> Value:
        return draft.call(aten.slice.Tensor, (parent, *self._args), {}, self.layout(draft.scope, parent.layout), parent)

    def scatter(self, draft: Draft, parent: Value, updated: Value) -> Value:
        return _scatter(draft, aten.slice_scatter.default, parent, updated, *self._args)


@dataclass(frozen=True, eq=False)
class Permute(Step):
    dims: tuple[int, ...]
    whole = True

    def layout(self, scope: Scope, parent: Layout) -> Layout:
        return emit.permuted(parent, self.dims)

    def apply(self, draft: Draft, parent: Value) -> Value:
        return emit.permute(draft, parent, self.dims)

    def scatter(self, draft: Draft, parent: Value, updated: Value) -> Value:
        return emit.permute(draft, updated, emit.inverse_order(self.dims))


@dataclass(frozen=True, eq=False)
class Reshape(Step):
    size: tuple[Int, ...]
    whole = True

    def layout(self, scope: Scope, parent: Layout) -> Layout | None:
        if parent.is_contiguous:
            return parent.at(self.size, parent.fresh(self.size).stride, parent.offset)
        return emit.view_layout(scope, aten.view.default, parent, list(self.size))

    def apply(self, draft: Draft, parent: Value) -> Value:
        return emit.reshape(draft, parent, self.size)

    def scatter(self, draft: Draft, parent: Value, updated: Value) -> Value:
        return emit.reshape(draft, updated, parent.layout.size, like=self.layout(draft.scope, parent.layout))


@dataclass(frozen=True, eq=False)
class Squeeze(Reshape):
    """It also drops each of `dims` whose dynamic size is 1 at the call, so its result has no fixed rank."""

    dims: tuple[int, ...]

    def deciding_sizes(self, parent: Layout) -> list[Int]:
        return [parent.size[dim] for dim in self.dims if may_be_one(parent.size[dim])]

    def apply(self, draft: Draft, parent: Value) -> Value:
        return draft.infer(aten.squeeze.dims, parent, list(self.dims))

    def scatter(self, draft: Draft, parent: Value, updated: Value) -> Value:
        # Not `emit.reshape`, which trusts the traced shape of `updated`, and would drop a later view back to it.
        result = draft.fakes.infer(aten.reshape.default, (updated.layout, list(parent.layout.size)), {})
        spelled = list(map(never_negative, parent.layout.size))
        return draft.call(
            aten.reshape.default, (updated, spelled), {}, result.result, None if result.shares is None else updated
        )


@dataclass(frozen=True, eq=False)
class Verbatim(Step):
    """A view of a tensor that has another shape at size 1.

    It repeats the graph's own call. To scatter, it takes the same view of an `arange`, which gives the indices.
    """

    node: Node
    index: int | None  # Which of the call's results.
    result: Layout

    def layout(self, scope: Scope, parent: Layout) -> Layout:
        return self.result

    def apply(self, draft: Draft, parent: Value) -> Value:
        viewed, op = self.node.args[0], _torch.aten_op(self.node.target)
        assert op is not None
        source = draft.infer(aten.contiguous.default, parent) if op is aten.view.default else parent
        args, kwargs = _torch.map_nodes(
            (self.node.args, self.node.kwargs), lambda n: source if n is viewed else draft.existing(n)
        )
        made = draft.infer(op, *args, **kwargs)
        return made if self.index is None else draft.item(made, self.index)

    def scatter(self, draft: Draft, parent: Value, updated: Value) -> Value:
        flat = draft.infer(aten.reshape.default, parent, [-1])
        length = draft.infer(aten.sym_size.int, flat, 0)
        numbers = draft.infer(aten.arange.start_step, 0, length, device=parent.layout.device)
        places = self.apply(draft, draft.infer(aten.view_as.default, numbers, parent))
        result = draft.infer(aten.index_put.default, flat, [places], updated)
        result.reason = PUTS_BACK
        return draft.infer(aten.view_as.default, result, parent)


@dataclass(frozen=True, eq=False)
class Detach(Step):
    """Each detached tensor has a history of its own, so no two of these steps are equal."""

    whole = True

    @cached_property
    def key(self) -> Hashable:
        return self

    def layout(self, scope: Scope, parent: Layout) -> Layout:
        return parent

    def apply(self, draft: Draft, parent: Value) -> Value:
        history = draft.memo.get(self)
        return emit.detach(draft, parent) if history is None else emit.untracked(draft, history, parent)

    def scatter(self, draft: Draft, parent: Value, updated: Value) -> Value:
        if updated.grad and draft.scope.grad_inputs:  # It costs the aliasing, so not on a mere guess.
            draft.memo[self] = updated
        return emit.untracked(draft, parent, updated)


@dataclass(frozen=True, eq=False)
class _Call(Step):
    """A step that calls one view op."""

    op: Target
    args: tuple[Argument, ...] = ()

    def layout(self, scope: Scope, parent: Layout) -> Layout | None:
        return emit.view_layout(scope, self.op, parent, *self.args)

    def apply(self, draft: Draft, parent: Value) -> Value:
        return emit.view(draft, self.op, parent, *self.args)


class Diagonal(_Call):
    def overshoot(self, parent: Layout, view: Layout) -> Int:
        length = view.size[-1]
        return 0 if known(length > 0) else (view.offset - parent.offset) * (1 - torch.sym_min(1, length))

    def scatter(self, draft: Draft, parent: Value, updated: Value) -> Value:
        return _scatter(draft, aten.diagonal_scatter.default, parent, updated, *self.args)


class Reinterpret(_Call):
    """The same bytes as another dtype, or under a lazy conjugation or negation."""

    whole = True

    def scatter(self, draft: Draft, parent: Value, updated: Value) -> Value:
        if self.op is aten.view.dtype:  # Autograd does not look through it.
            if parent.layout.empty:
                return parent
            updated, wanted = _resolved(draft, updated), parent.layout
            if wanted.dtype.itemsize > updated.layout.dtype.itemsize and not updated.layout.static:
                updated = emit.reshape(draft, updated, [updated.layout.numel])  # An empty matrix has odd strides.
            restored = emit.reshape(draft, emit.view(draft, self.op, updated, wanted.dtype), wanted.size)
            return emit.untracked(draft, parent, restored)
        to_real, to_complex = aten.view_as_real.default, aten.view_as_complex.default
        restored = emit.view(
            draft, to_complex if self.op is to_real else to_real if self.op is to_complex else self.op, updated
        )
        # Negating complex numbers loses the sign of a zero, so it has to happen now, as in eager.
        return _resolved(draft, restored) if restored.layout.neg and restored.layout.dtype.is_complex else restored

    def apply(self, draft: Draft, parent: Value) -> Value:
        if self.op is aten.view.dtype or self.op is aten.view_as_complex.default:
            parent = _resolved(draft, parent)  # Negating a complex number would lose the sign of a zero.
        return super().apply(draft, parent)


def _resolved(draft: Draft, value: Value) -> Value:
    return emit.restride(draft, value, value.layout.dense) if any(value.layout.bits) else value


class Repeating(_Call):
    """A view that may show one element several times. A write through it is placed by geometry."""

    invertible = False


@dataclass(frozen=True, eq=False)
class Strided(Step):
    """Any elements of a flat parent: the fallback where no plainer step will do."""

    size: tuple[Int, ...]
    stride: tuple[Int, ...]
    start: Int

    def layout(self, scope: Scope, parent: Layout) -> Layout:
        return parent.at(self.size, self.stride, parent.offset + self.start)

    def apply(self, draft: Draft, parent: Value) -> Value:
        flat = (
            parent
            if emit.has_strides(parent, parent.layout.contiguous)
            else emit.copy(draft, parent, parent.layout.contiguous)
        )
        result = self.layout(draft.scope, flat.layout)
        # Slicing first keeps the offset relative, so it is right wherever an input lies in its storage.
        if not same(self.start, 0):
            flat = Slice(0, self.start, sys.maxsize, 1, flat.layout.size[0] - self.start).apply(draft, flat)
        return draft.call(aten.as_strided.default, (flat, list(self.size), list(self.stride)), {}, result, flat)

    def scatter(self, draft: Draft, parent: Value, updated: Value) -> Value:
        # index_put, unlike as_strided_scatter, has the right gradient and needs no particular storage.
        def arange(*bounds: Int, length: Int) -> Value:
            options = {"device": parent.layout.device}
            return draft.call(aten.arange.start_step, bounds, options, parent.layout.fresh([length], torch.int64))

        index = arange(self.start, self.start + 1, length=1)
        index = emit.reshape(draft, index, [])
        for length, stride in zip(self.size, self.stride):
            # The shapes are given, since a fake kernel would fix a dynamic size that is 1 in the example.
            counted, size = arange(0, length, length=length), index.layout.size
            offsets = draft.call(aten.mul.Tensor, (counted, stride), {}, counted.layout)
            column = emit.reshape(draft, index, [*size, 1])
            index = draft.call(aten.add.Tensor, (column, offsets), {}, index.layout.fresh([*size, length]))
        result = draft.infer(aten.index_put.default, parent, [index], updated)
        result.reason = PUTS_BACK
        return result


@dataclass(frozen=True, eq=False)
class Anywhere(Step):
    """A view given by its place in the storage, as by as_strided. Planning turns it into real steps."""

    place: Layout
    relative: bool  # Whether the offset counts from the parent's.

    def layout(self, scope: Scope, parent: Layout) -> Layout:
        place = self.place
        start = parent.offset * parent.dtype.itemsize // place.dtype.itemsize if self.relative else 0
        return place.at(place.size, place.stride, start + place.offset)
