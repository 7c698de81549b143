"""Whether layouts of one storage have elements in common: yes, no or unknown.

The answers come from bounds and strides, so their cost does not depend on the size of a tensor.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import sympy
import torch

from refunc import _torch
from refunc.ir import lattice
from refunc.ir.lattice import Answer, Term
from refunc.ir.layout import Layout
from refunc.ir.sizes import Int, example, expression, same


def overlap(a: Layout, b: Layout) -> Answer:
    if a.empty or b.empty:
        return Answer.NO
    unit = math.gcd(a.dtype.itemsize, b.dtype.itemsize)
    spans: list[tuple[Int, Int, Int]] = [(step, 0, count - 1) for count, step in _axes(a, unit)]
    spans += [(step, 1 - count, 0) for count, step in _axes(b, unit)]
    return _can_sum(b.offset * (b.dtype.itemsize // unit) - a.offset * (a.dtype.itemsize // unit), spans)


def overlaps_itself(layout: Layout) -> Answer:
    if layout.is_dense:
        return Answer.NO
    axes = sorted(_axes(layout, layout.dtype.itemsize), key=lambda axis: example(axis[1]))
    # Two elements meet, and this is the outermost axis along which they differ.
    answers = {
        _can_sum(0, [(step, 1, count - 1), *((inner, 1 - n, n - 1) for n, inner in axes[:index])])
        for index, (count, step) in enumerate(axes)
    }
    return next((answer for answer in (Answer.YES, Answer.UNKNOWN) if answer in answers), Answer.NO)


def may_overlap(a: Layout, b: Layout) -> bool:
    return overlap(a, b) is not Answer.NO


def may_overlap_itself(layout: Layout) -> bool:
    return overlaps_itself(layout) is not Answer.NO


def order_matters(target: Layout, operand: Layout, *, copying: bool) -> Answer:
    """Whether an elementwise write reads, for one element, what it changes for another.

    `operand` is broadcast to the target's shape already.
    """
    if target.same_elements(operand):
        return Answer.NO
    meeting = overlap(target, operand)
    if meeting is Answer.NO or operand.dtype != target.dtype:
        return meeting
    copying = copying and operand.bits == target.bits
    if copying and _is_spread_over(operand, target):
        return Answer.NO
    if meeting is Answer.UNKNOWN:
        return meeting
    answer = _crosses(target.example, operand.example, copying)
    return Answer.UNKNOWN if answer is Answer.NO and not (target.static and operand.static) else answer


def _is_spread_over(operand: Layout, target: Layout) -> bool:
    """Whether it is one part of the target, broadcast. Copying that part onto itself changes nothing."""
    spread = [dim for dim in target.long_dims if not same(operand.stride[dim], target.stride[dim])]
    if not all(same(operand.stride[dim], 0) for dim in spread):
        return False
    shift, spans = operand.offset - target.offset, [(target.stride[d], 0, target.size[d] - 1) for d in spread]
    return same(shift, 0) or (target.static and type(shift) is int and _can_sum(shift, spans) is Answer.YES)


def _crosses(target: Layout, operand: Layout, copying: bool) -> Answer:
    dims = target.long_dims
    terms = [Term(target.stride[d], 0, target.size[d] - 1) for d in dims]
    terms += [Term(operand.stride[d], 1 - target.size[d], 0) for d in dims]

    def is_harmful(choice: Sequence[int]) -> bool:
        written, reading = choice[: len(dims)], [-index for index in choice[len(dims) :]]
        moved = sum(index * (operand.stride[d] - target.stride[d]) for index, d in zip(written, dims))
        return list(written) != reading and not (copying and moved == target.offset - operand.offset)

    return lattice.solve(example(operand.offset - target.offset), terms, is_harmful)


def within(inner: Layout, parts: Sequence[Layout]) -> Answer:
    """Whether every element of `inner` lies in one of `parts`, at the example's sizes."""
    if inner.empty or any(part.same_elements(inner) for part in parts):
        return Answer.YES
    if any(layout.depends_on_data for layout in (inner, *parts)):
        return Answer.UNKNOWN
    inner, parts = inner.example, [part.example for part in parts]
    reached, end = _bytes_of(inner)
    for start, stop in sorted(_bytes_of(part) for part in parts if part.is_dense):
        reached = max(reached, stop) if start <= reached else reached
    return Answer.YES if reached >= end or any(_stays_on_elements(inner, part) for part in parts) else Answer.NO


def _stays_on_elements(inner: Layout, part: Layout) -> bool:
    (first, end), (start, stop) = _bytes_of(inner), _bytes_of(part)
    if first < start or end > stop:
        return False
    axes = sorted((axis for axis in _axes(part, 1) if axis[1]), key=lambda axis: axis[1])
    own = [(step, 0, count - 1) for count, step in _axes(inner, 1)]
    filled: Int = 1
    solid = True
    for index, (count, step) in enumerate(axes):
        if step > filled:
            solid = False
            holes = [(1, filled + 1 - step, 0), (step, 2 - count, 0), *((s, 1 - n, 0) for n, s in axes[index + 1 :])]
            if _can_sum(start + filled - first, own + holes) is not Answer.NO:
                return False
        elif step < filled and not solid:
            return False
        filled += (count - 1) * step
    return True


def neighbours(layouts: Sequence[Layout]) -> Iterator[tuple[int, int]]:
    """The positions of each pair that may overlap, without trying every pair."""
    pairs: Iterator[tuple[int, int]] = itertools.combinations(range(len(layouts)), 2)
    if len(layouts) > 2:
        stretches = [ranges for ranges in (_stretches(layouts), _phases(layouts)) if ranges]
        pairs = _meeting(min(stretches, key=_crowding)) if stretches else pairs
    return (pair for pair in pairs if may_overlap(layouts[pair[0]], layouts[pair[1]]))


Stretch = tuple[int, int]


def _stretches(layouts: Sequence[Layout]) -> list[Stretch] | None:
    return list(map(_bytes_of, layouts)) if all(layout.static for layout in layouts) else None


def _phases(layouts: Sequence[Layout]) -> list[Stretch] | None:
    """Where each lies within a row, if all are columns of one matrix."""
    rows = []
    for layout in layouts:
        if not layout.long_dims:
            return None
        outer = max(layout.long_dims, key=lambda dim: example(layout.stride[dim]))
        row = layout.at([1 if dim == outer else n for dim, n in enumerate(layout.size)], layout.stride, layout.offset)
        if not row.static:
            return None
        rows.append((example(layout.stride[outer]) * layout.dtype.itemsize, *_bytes_of(row)))
    period = math.gcd(*(step for step, _, _ in rows))
    if not period or any(start % period + stop - start > period for _, start, stop in rows):
        return None
    return [(start % period, start % period + stop - start) for _, start, stop in rows]


def _crowding(stretches: Sequence[Stretch]) -> float:
    extent = max(stop for _, stop in stretches) - min(start for start, _ in stretches)
    return sum(stop - start for start, stop in stretches) / max(1, extent)


def _meeting(stretches: Sequence[Stretch]) -> Iterator[tuple[int, int]]:
    reaching: list[int] = []
    for index in sorted(range(len(stretches)), key=stretches.__getitem__):
        reaching = [other for other in reaching if stretches[other][1] > stretches[index][0]]
        yield from ((other, index) for other in reaching)
        reaching.append(index)


def _bytes_of(layout: Layout) -> Stretch:
    """From the first byte to one past the last."""
    return example(layout.offset) * layout.dtype.itemsize, example(layout.offset + layout.span) * layout.dtype.itemsize


def _axes(layout: Layout, unit: int) -> list[tuple[Int, Int]]:
    """The count and the step of each long dimension, in units of so many bytes."""
    width = layout.dtype.itemsize // unit
    return [(layout.size[dim], layout.stride[dim] * width) for dim in layout.long_dims] + [(width, 1)] * (width > 1)


def _can_sum(total: Int, spans: Sequence[tuple[Int, Int, Int]]) -> Answer:
    symbolic = next((n for n in (total, *itertools.chain(*spans)) if isinstance(n, torch.SymInt)), None)
    if symbolic is None:
        return lattice.solve(example(total), list(itertools.starmap(Term, spans)))
    shape_env = symbolic.node.shape_env
    goal, terms = sympy.expand(expression(total)), [Term(*map(expression, span)) for span in spans]
    given: list[sympy.Expr] = [goal, *itertools.chain(*terms)]
    sample = [_torch.at_example(shape_env, n) for n in given]
    if all(n.is_number for n in sample):
        value, *numbers = map(int, sample)
        sampled = list(map(Term, numbers[::3], numbers[1::3], numbers[2::3]))
        answer = lattice.solve(value, sampled) if all(term.low <= term.high for term in sampled) else Answer.NO
        if answer is Answer.YES or not any(n.free_symbols for n in given):
            return answer

    @functools.cache
    def positive(number: sympy.Expr) -> bool:
        return _torch.always_holds(shape_env, sympy.Gt(sympy.expand(number), 0))

    return Answer.NO if lattice.refute(goal, terms, positive) else Answer.UNKNOWN
