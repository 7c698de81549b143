"""The steps that lead from one layout to another in the same storage.

This places every view that has no inverse of its own: as_strided, a part of an expand or an
unfold, one input inside another. It prefers slices, permutes and reshapes, which every backend has.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from refunc.ir import overlap
from refunc.ir.lattice import Answer
from refunc.ir.layout import Layout
from refunc.ir.scope import Scope
from refunc.ir.sizes import example, known, same, same_shape
from refunc.ops import view_rules
from refunc.ops.steps import Reinterpret, Reshape, Select, Step, Strided

aten = torch.ops.aten


def steps_between(scope: Scope, base: Layout, target: Layout) -> list[Step] | None:
    """None if `target` is not within `base`, or `base` is non-dense in a way that plain steps cannot follow."""
    if base.same_elements(target):
        return []
    if base.bits != target.bits or base.dtype != target.dtype:
        return _retyped(scope, base, target)
    if target.empty:
        return [*_flattening(base), Strided(target.size, target.stride, 0)] if base.is_dense else None
    if (steps := box(base, target)) is not None:
        return steps
    if not base.is_dense or overlap.within(target, [base]) is Answer.NO:
        return None
    flatten = _flattening(base)
    flat = base.at([base.numel], [1], base.offset)
    return flatten + (
        _box_in_flat(scope, flat, target) or [Strided(target.size, target.stride, target.offset - base.offset)]
    )


def follow(scope: Scope, start: Layout, steps: Sequence[Step]) -> Layout | None:
    current: Layout | None = start
    for step in steps:
        current = current and step.layout(scope, current)
    return current


def _flattening(base: Layout) -> list[Step]:
    return view_rules.permuting(base, None, base.order) + ([] if base.rank == 1 else [Reshape((base.numel,))])


def _retyped(scope: Scope, base: Layout, target: Layout) -> list[Step] | None:
    if base.dtype == target.dtype:  # The flips come last, so that they touch no other element.
        plain = steps_between(scope, base, base.at(target.size, target.stride, target.offset))
        return None if plain is None else plain + _flips(base.conj != target.conj, base.neg != target.neg)
    steps = _flips(*base.bits)
    if not base.is_dense:
        return None
    steps += _flattening(base)
    if base.dtype.is_complex and base.dtype.to_real() == target.dtype:
        steps += [Reinterpret(aten.view_as_real.default), Reshape((base.numel * 2,))]
    else:
        width = max(1, target.dtype.itemsize // base.dtype.itemsize)
        skip = -base.offset % width  # A wider dtype needs an aligned start and a whole number of elements.
        length = (base.numel - skip) // width * width
        steps += view_rules.slicing(base.fresh([base.numel]), 0, skip, skip + length, 1, length)
        if target.dtype.is_complex and target.dtype.to_real() == base.dtype:
            steps += [Reshape((length // 2, 2)), Reinterpret(aten.view_as_complex.default)]
        else:
            steps += [Reinterpret(aten.view.dtype, (target.dtype,))]
    steps += _flips(*target.bits)
    retyped = follow(scope, base, steps)
    rest = steps_between(scope, retyped, target) if retyped else None
    return None if rest is None else steps + rest


def _flips(conj: bool, neg: bool) -> list[Step]:
    return [Reinterpret(op) for op, on in zip((aten._conj.default, aten._neg_view.default), (conj, neg)) if on]


def box(base: Layout, target: Layout) -> list[Step] | None:
    """Slices, a permute and a reshape that lead to `target` at every size."""
    found = box_as_in_example(base, target)
    if found is not None and found.inside and found.layout.same_elements(target):
        return found.steps
    return _reordering(base, target)


class Box(NamedTuple):
    steps: list[Step]
    layout: Layout  # What they give, at any size.
    inside: bool  # Whether it is proved to stay within the base.


def box_as_in_example(base: Layout, target: Layout) -> Box | None:
    """Slice each dimension of `base` where the example does, then reorder what is left."""
    if overlap.may_overlap_itself(base.example) or overlap.may_overlap_itself(target.example):
        return None
    outer_first = {dim: example(base.stride[dim]) for dim in base.order if dim in base.long_dims}
    running, starts = _running_along(outer_first, target), _starts(outer_first, example(target.offset - base.offset))
    if running is None or starts is None:
        return None
    steps: list[Step] = []
    size, strides, own_strides, inside = list(base.size), list(base.stride), list(target.stride), True
    for dim in sorted(outer_first, reverse=True):
        own, step = running.get(dim, (None, 1))
        length = 1 if own is None else target.size[own]
        end = starts[dim] + (length - 1) * step + 1
        if starts[dim] < 0 or example(end) > example(base.size[dim]):
            return None
        inside = inside and known(end <= base.size[dim])
        if own is None:
            steps.append(Select(dim, starts[dim]))
            del size[dim], strides[dim]
        else:
            steps += view_rules.slicing(base, dim, starts[dim], end, step, length)
            size[dim] = length
            strides[dim] = own_strides[own] = strides[dim] * step
    offset = base.offset + sum(start * base.stride[dim] for dim, start in starts.items())
    reached = target.at(target.size, own_strides, offset)
    reordering = _reordering(base.at(size, strides, offset), reached)
    return None if reordering is None else Box(steps + reordering, reached, inside)


def _running_along(base_strides: Mapping[int, int], target: Layout) -> dict[int, tuple[int, int]] | None:
    """For a dimension of the base: the dimension of `target` that runs along it, and its step."""
    running: dict[int, tuple[int, int]] = {}
    for dim in target.long_dims:
        along = next((d for d, stride in base_strides.items() if 0 < stride <= example(target.stride[dim])), None)
        if along is None or along in running or example(target.stride[dim]) % base_strides[along]:
            return None
        running[along] = dim, example(target.stride[dim]) // base_strides[along]
    return running


def _starts(base_strides: Mapping[int, int], offset: int) -> dict[int, int] | None:
    """The index of the element at this offset. None if the offset falls between elements."""
    starts = {}
    for dim, stride in base_strides.items():
        starts[dim], offset = divmod(offset, stride or 1)
    return None if offset else starts


def _reordering(base: Layout, target: Layout) -> list[Step] | None:
    """The same elements, with the dimensions in another order or with other short dimensions."""
    if not same(base.offset, target.offset) or len(base.long_dims) != len(target.long_dims):
        return None
    picked: list[int] = []
    for dim in target.long_dims:
        matching = (
            d
            for d in base.long_dims
            if d not in picked and same(base.size[d], target.size[dim]) and same(base.stride[d], target.stride[dim])
        )
        if (match := next(matching, None)) is None:
            return None
        picked.append(match)
    supply = iter(picked)
    dims = [next(supply) if d in base.long_dims else d for d in range(base.rank)]
    reshape = [] if same_shape([base.size[d] for d in dims], target.size) else [Reshape(target.size)]
    return [*view_rules.permuting(base, None, dims), *reshape]


def _box_in_flat(scope: Scope, flat: Layout, target: Layout) -> list[Step] | None:
    if not (flat.static and target.static) or overlap.may_overlap_itself(target):
        return None
    return box(flat, target) or _box_in_reshape(scope, flat, target)


def _box_in_reshape(scope: Scope, flat: Layout, target: Layout) -> list[Step] | None:
    """Reshape a stretch of the flat base so that the target's strides are among its own."""
    dims = [dim for dim in target.order if dim in target.long_dims]
    strides = [example(target.stride[dim]) for dim in dims] + [1]
    if not dims or any(outer % inner for outer, inner in itertools.pairwise(strides)):
        return None
    length = target.size[dims[0]] * strides[0]
    start = min(example(target.offset - flat.offset), example(flat.numel - length))
    if start < 0:
        return None
    size = [target.size[dims[0]], *(outer // inner for outer, inner in itertools.pairwise(strides) if outer > inner)]
    steps = [*view_rules.slicing(flat, 0, start, start + length, 1, length), Reshape(tuple(size))]
    grouped = follow(scope, flat, steps)
    inner = box(grouped, target) if grouped else None
    return None if inner is None else steps + inner
