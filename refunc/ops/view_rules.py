"""Views as steps that can be taken again and undone, and the steps that each view op takes.

A step is logical: it means the same on a tensor with any strides. Adding a view op is one rule
at the end of this file; an op without one is handled by its geometry.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch

from refunc.ir import emit
from refunc.ir.draft import Stage, Value
from refunc.ir.layout import Int, Layout, key_of, known, same, same_shape, simplified
from refunc.ir.scope import Scope

aten = torch.ops.aten


class Step:
    invertible: ClassVar[bool] = True
    whole: ClassVar[bool] = False  # The view holds every element of its parent.

    @cached_property
    def key(self) -> Any:
        return type(self), key_of(tuple(vars(self).values()))

    @property
    def bounds(self) -> tuple[int, int] | None:
        """The range of one dimension that it fills, if that is fixed and has no gaps."""
        return None

    def layout(self, scope: Scope, parent: Layout) -> Layout | None:
        raise NotImplementedError

    def apply(self, stage: Stage, parent: Value) -> Value:
        raise NotImplementedError

    def scatter(self, stage: Stage, parent: Value, updated: Value) -> Value:
        """The parent, with `updated` in the place of this view."""
        raise NotImplementedError


def _scatter(stage: Stage, op: Any, parent: Value, updated: Value, *args: Any) -> Value:
    if 0 in parent.info.example.stride:  # A broadcast value has no room for distinct elements.
        parent = emit.restride(stage, parent, parent.info.contiguous)
    result = stage.infer(op, parent, updated, *args) if any(parent.info.bits) else None
    result = result or stage.call(op, (parent, updated, *args), {}, parent.info)
    result.unsure = parent.unsure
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
    def bounds(self) -> tuple[int, int] | None:
        return (self.index, self.index + 1) if type(self.index) is int and self.index >= 0 else None

    def shifted(self, by: int) -> Select:
        return Select(self.dim, self.index - by)

    def layout(self, scope: Scope, parent: Layout) -> Layout:
        size, stride = list(parent.size), list(parent.stride)
        start = _from_start(self.index, size.pop(self.dim))
        offset = parent.offset + start * stride.pop(self.dim)
        return parent.at(size, stride, offset)

    def apply(self, stage: Stage, parent: Value) -> Value:
        result = self.layout(stage.scope, parent.info)
        return stage.call(aten.select.int, (parent, self.dim, self.index), {}, result, parent)

    def scatter(self, stage: Stage, parent: Value, updated: Value) -> Value:
        return _scatter(stage, aten.select_scatter.default, parent, updated, self.dim, self.index)


@dataclass(frozen=True, eq=False)
class Slice(Step):
    dim: int
    start: Int
    end: Int
    step: Int
    length: Int

    @property
    def bounds(self) -> tuple[int, int] | None:
        fixed = all(type(n) is int and n >= 0 for n in (self.start, self.end, self.step))
        return (self.start, self.end) if fixed and self.step == 1 and self.start < self.end else None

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

    def apply(self, stage: Stage, parent: Value) -> Value:
        return stage.call(aten.slice.Tensor, (parent, *self._args), {}, self.layout(stage.scope, parent.info), parent)

    def scatter(self, stage: Stage, parent: Value, updated: Value) -> Value:
        return _scatter(stage, aten.slice_scatter.default, parent, updated, *self._args)


@dataclass(frozen=True, eq=False)
class Permute(Step):
    dims: tuple[int, ...]
    whole = True

    def layout(self, scope: Scope, parent: Layout) -> Layout:
        return emit.permuted(parent, self.dims)

    def apply(self, stage: Stage, parent: Value) -> Value:
        return emit.permute(stage, parent, self.dims)

    def scatter(self, stage: Stage, parent: Value, updated: Value) -> Value:
        return emit.permute(stage, updated, emit.inverse_order(self.dims))


@dataclass(frozen=True, eq=False)
class Reshape(Step):
    size: tuple[Int, ...]
    whole = True

    def layout(self, scope: Scope, parent: Layout) -> Layout | None:
        if parent.is_contiguous:
            return parent.at(self.size, parent.fresh(self.size).stride, parent.offset)
        return emit.view_layout(scope, aten.view.default, parent, list(self.size))

    def apply(self, stage: Stage, parent: Value) -> Value:
        return emit.reshape(stage, parent, self.size)

    def scatter(self, stage: Stage, parent: Value, updated: Value) -> Value:
        return emit.reshape(stage, updated, parent.info.size, like=self.layout(stage.scope, parent.info))


@dataclass(frozen=True, eq=False)
class Detach(Step):
    """Each detached tensor has a history of its own, so no two of these steps are equal."""

    whole = True

    @cached_property
    def key(self) -> Any:
        return self

    def layout(self, scope: Scope, parent: Layout) -> Layout:
        return parent

    def apply(self, stage: Stage, parent: Value) -> Value:
        history = stage.memo.get(self)
        return emit.detach(stage, parent) if history is None else emit.untracked(stage, history, parent)

    def scatter(self, stage: Stage, parent: Value, updated: Value) -> Value:
        if updated.grad and stage.scope.grad_inputs:  # It costs the aliasing, so not on a mere guess.
            stage.memo[self] = updated
        return emit.untracked(stage, parent, updated)


@dataclass(frozen=True, eq=False)
class _Call(Step):
    """A step that calls one view op."""

    op: Any
    args: tuple[Any, ...] = ()

    def layout(self, scope: Scope, parent: Layout) -> Layout | None:
        return emit.view_layout(scope, self.op, parent, *self.args)

    def apply(self, stage: Stage, parent: Value) -> Value:
        return emit.view(stage, self.op, parent, *self.args)


class Diagonal(_Call):
    def scatter(self, stage: Stage, parent: Value, updated: Value) -> Value:
        return _scatter(stage, aten.diagonal_scatter.default, parent, updated, *self.args)


class Reinterpret(_Call):
    """The same bytes as another dtype, or under a lazy conjugation or negation."""

    whole = True

    def scatter(self, stage: Stage, parent: Value, updated: Value) -> Value:
        if self.op is aten.view.dtype:  # Autograd does not look through it.
            return emit.untracked(stage, parent, _bitcast(stage, updated, parent.info.dtype))
        to_real, to_complex = aten.view_as_real.default, aten.view_as_complex.default
        return emit.view(stage, {to_real: to_complex, to_complex: to_real}.get(self.op, self.op), updated)

    def apply(self, stage: Stage, parent: Value) -> Value:
        return _bitcast(stage, parent, *self.args) if self.op is aten.view.dtype else super().apply(stage, parent)


def _bitcast(stage: Stage, value: Value, dtype: torch.dtype) -> Value:
    resolved = emit.restride(stage, value, value.info.dense) if any(value.info.bits) else value
    return emit.view(stage, aten.view.dtype, resolved, dtype)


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

    def apply(self, stage: Stage, parent: Value) -> Value:
        flat = (
            parent
            if emit.has_strides(parent, parent.info.contiguous)
            else emit.copy(stage, parent, parent.info.contiguous)
        )
        result = self.layout(stage.scope, flat.info)
        # Slicing first keeps the offset relative, so it is right wherever an input lies in its storage.
        if not same(self.start, 0):
            flat = Slice(0, self.start, sys.maxsize, 1, flat.info.size[0] - self.start).apply(stage, flat)
        return stage.call(aten.as_strided.default, (flat, list(self.size), list(self.stride)), {}, result, flat)

    def scatter(self, stage: Stage, parent: Value, updated: Value) -> Value:
        # index_put, unlike as_strided_scatter, has the right gradient and needs no particular storage.
        def arange(*bounds: Int, length: Int) -> Value:
            options = {"device": parent.info.device}
            return stage.call(aten.arange.start_step, bounds, options, parent.info.fresh([length], torch.int64))

        index = arange(self.start, self.start + 1, length=1)
        index = emit.reshape(stage, index, [])
        for length, stride in zip(self.size, self.stride):
            offsets = stage.infer(aten.mul.Tensor, arange(0, length, length=length), stride)
            index = stage.infer(aten.add.Tensor, emit.reshape(stage, index, [*index.info.size, 1]), offsets)
        return stage.infer(aten.index_put.default, parent, [index], updated)


@dataclass(frozen=True, eq=False)
class Anywhere(Step):
    """A view given by its place in the storage, as by as_strided. Planning turns it into real steps."""

    place: Layout
    relative: bool  # Whether the offset counts from the parent's.

    def layout(self, scope: Scope, parent: Layout) -> Layout:
        place = self.place
        start = parent.offset * parent.dtype.itemsize // place.dtype.itemsize if self.relative else 0
        return place.at(place.size, place.stride, start + place.offset)


# A rule maps (parent, result, the op's other arguments) to steps; for a list result, to a list of them.
Rule = Callable[..., Sequence[Any]]
RULES: dict[Any, Rule] = {}
_R = TypeVar("_R", bound=Rule)


def _steps_of(*ops: Any) -> Callable[[_R], _R]:
    def register(rule: _R) -> _R:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


@_steps_of(aten.alias.default, aten.lift_fresh.default)
def _alias(parent: Layout, result: Layout) -> list[Step]:
    return []


@_steps_of(aten.detach.default, aten.detach_.default)
def _detach(parent: Layout, result: Layout) -> list[Step]:
    return [Detach()]


@_steps_of(
    aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default,
    aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default,
    aten.squeeze_.default, aten.squeeze_.dim, aten.squeeze_.dims, aten.unsqueeze_.default,
)  # fmt: skip
def reshaping(parent: Layout, result: Layout, *_: Any, **__: Any) -> list[Step]:
    return [] if same_shape(parent.size, result.size) else [Reshape(result.size)]


@_steps_of(aten.permute.default)
def permuting(parent: Layout, result: Layout | None, dims: Sequence[int]) -> list[Step]:
    dims = [dim % parent.rank for dim in dims]
    return [] if dims == sorted(dims) else [Permute(tuple(dims))]


@_steps_of(aten.transpose.int, aten.transpose_.default, aten.t.default, aten.t_.default)
def _transpose(parent: Layout, result: Layout, dim0: int = 0, dim1: int = -1) -> list[Step]:
    dims = list(range(parent.rank))
    if dims:
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return permuting(parent, result, dims)


@_steps_of(aten.select.int)
def _select(parent: Layout, result: Layout, dim: int, index: Int) -> list[Step]:
    dim, index = dim % parent.rank, simplified(index)
    if type(index) is int and type(parent.size[dim]) is int:
        index %= parent.size[dim]
    return [Select(dim, index)]


@_steps_of(aten.slice.Tensor)
def _slice(
    parent: Layout, result: Layout, dim: int = 0, start: Int = None, end: Int = None, step: Int = 1
) -> list[Step]:
    dim %= parent.rank
    start, end = simplified(0 if start is None else start), simplified(sys.maxsize if end is None else end)
    return slicing(parent, dim, start, end, simplified(step), result.size[dim])


def slicing(parent: Layout, dim: int, start: Int, end: Int, step: Int, length: Int) -> list[Step]:
    full = parent.size[dim]
    if all(type(n) is int for n in (start, end, step, full)):
        start, end, step = slice(start, end, step).indices(full)
    if same(start, 0) and same(step, 1) and (same(end, sys.maxsize) or known(end >= full)):
        return []
    return [Slice(dim, start, end, step, length)]


@_steps_of(
    aten.split.Tensor, aten.unsafe_split.Tensor, aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default
)
def _split(parent: Layout, results: list[Layout], sizes: Any, dim: int = 0) -> list[list[Step]]:
    dim %= parent.rank
    pieces, start = [], 0
    for result in results:
        pieces.append(slicing(parent, dim, start, start + result.size[dim], 1, result.size[dim]))
        start = start + result.size[dim]
    return pieces


@_steps_of(aten.unbind.int)
def _unbind(parent: Layout, results: list[Layout], dim: int = 0) -> list[list[Step]]:
    return [[Select(dim % parent.rank, index)] for index in range(len(results))]


@_steps_of(aten.diagonal.default)
def _diagonal(parent: Layout, result: Layout, offset: int = 0, dim1: int = 0, dim2: int = 1) -> list[Step]:
    return [Diagonal(aten.diagonal.default, (offset, dim1, dim2))]


@_steps_of(aten.expand.default)
def _expand(parent: Layout, result: Layout, *_: Any, **__: Any) -> list[Step]:
    if same(parent.numel, result.numel) and not parent.empty:
        return reshaping(parent, result)
    return [Repeating(aten.expand.default, (list(result.size),))]


@_steps_of(aten.unfold.default)
def _unfold(parent: Layout, result: Layout, dimension: int, size: int, step: int) -> list[Step]:
    return [Repeating(aten.unfold.default, (dimension, size, step))]


@_steps_of(aten.view.dtype)
def _view_dtype(parent: Layout, result: Layout, dtype: torch.dtype) -> list[Step]:
    return [Reinterpret(aten.view.dtype, (dtype,))]


for _op in (aten.view_as_real.default, aten.view_as_complex.default, aten._conj.default, aten._neg_view.default):
    _steps_of(_op)(lambda parent, result, op=_op: [Reinterpret(op)])


@_steps_of(aten.as_strided.default, aten.as_strided_.default)
def _as_strided(parent: Layout, result: Layout, size: Any, stride: Any, storage_offset: Int = None) -> list[Step]:
    relative = storage_offset is None
    return [Anywhere(parent.at(size, stride, 0 if relative else storage_offset), relative)]


@_steps_of(aten.resize_.default, aten.resize_as_.default)
def resizing(parent: Layout, result: Layout, *_: Any, memory_format: Any = None, **__: Any) -> list[Step]:
    if memory_format is None and same_shape(parent.size, result.size):
        return []
    stride = result.contiguous.stride if memory_format is None else result.stride
    return [Anywhere(parent.at(result.size, stride, 0), relative=True)]
