"""The steps that each view op takes. Adding a view op is one rule here; one without is placed by its layout."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from refunc._torch import OpOverload
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves
from refunc.ir.sizes import Int, known, may_be_one, same, same_shape, simplified
from refunc.ops.steps import (
    Anywhere,
    Detach,
    Diagonal,
    Permute,
    Reinterpret,
    Repeating,
    Reshape,
    Select,
    Slice,
    Squeeze,
    Step,
)

aten = torch.ops.aten


# A rule maps (parent, result, the op's other arguments) to steps; for a list result, to a list of them.
Rule = Callable[..., Sequence[Step] | Sequence[Sequence[Step]]]
RULES: dict[object, Rule] = {}
_R = TypeVar("_R", bound=Rule)


def _steps_of(*ops: OpOverload) -> Callable[[_R], _R]:
    def register(rule: _R) -> _R:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


@_steps_of(aten.alias.default, aten.lift.default, aten.lift_fresh.default)
def _alias(parent: Layout, result: Layout) -> list[Step]:
    return []


@_steps_of(aten.detach.default, aten.detach_.default)
def _detach(parent: Layout, result: Layout) -> list[Step]:
    return [Detach()]


@_steps_of(
    aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default,
    aten.unsqueeze.default, aten.unsqueeze_.default,
)  # fmt: skip
def reshaping(parent: Layout, result: Layout, *_: object, **__: object) -> list[Step]:
    return [] if same_shape(parent.size, result.size) else [Reshape(result.size)]


SQUEEZES = (
    aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims,
    aten.squeeze_.default, aten.squeeze_.dim, aten.squeeze_.dims,
)  # fmt: skip


def squeezed_dims(parent: Layout, dim: int | Sequence[int] | None = None) -> tuple[int, ...]:
    return tuple(range(parent.rank) if dim is None else (d % parent.rank for d in leaves(dim, int) if parent.rank))


@_steps_of(*SQUEEZES)
def _squeeze(parent: Layout, result: Layout, dim: int | Sequence[int] | None = None) -> list[Step]:
    dims = squeezed_dims(parent, dim)
    return [Squeeze(result.size, dims)] if any(may_be_one(parent.size[d]) for d in dims) else reshaping(parent, result)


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
    if type(index) is int and type(length := parent.size[dim]) is int:
        index %= length
    return [Select(dim, index)]


@_steps_of(aten.slice.Tensor)
def _slice(
    parent: Layout, result: Layout, dim: int = 0, start: Int | None = None, end: Int | None = None, step: Int = 1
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
def _split(parent: Layout, results: list[Layout], sizes: object, dim: int = 0) -> list[list[Step]]:
    dim %= parent.rank
    pieces = []
    start: Int = 0
    for result in results:
        pieces.append(slicing(parent, dim, start, start + result.size[dim], 1, result.size[dim]))
        start = start + result.size[dim]
    return pieces


@_steps_of(aten.unbind.int)
def _unbind(parent: Layout, results: list[Layout], dim: int = 0) -> list[list[Step]]:
    return [[Select(dim % parent.rank, index)] for index in range(len(results))]


@_steps_of(aten.diagonal.default)
def _diagonal(parent: Layout, result: Layout, offset: int = 0, dim1: int = 0, dim2: int = 1) -> list[Step]:
    return [Diagonal(aten.diagonal.default, (offset, dim1 % parent.rank, dim2 % parent.rank))]


@_steps_of(aten.expand.default)
def _expand(parent: Layout, result: Layout, *_: object, **__: object) -> list[Step]:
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
def _as_strided(
    parent: Layout, result: Layout, size: Sequence[Int], stride: Sequence[Int], storage_offset: Int | None = None
) -> list[Step]:
    return [Anywhere(parent.at(size, stride, 0 if storage_offset is None else storage_offset), storage_offset is None)]


@_steps_of(aten.resize_.default, aten.resize_as_.default)
def resizing(
    parent: Layout, result: Layout, *_: object, memory_format: torch.memory_format | None = None, **__: object
) -> list[Step]:
    if memory_format is None and same_shape(parent.size, result.size):
        return []
    stride = result.contiguous.stride if memory_format is None else result.stride
    return [Anywhere(parent.at(result.size, stride, 0), relative=True)]
