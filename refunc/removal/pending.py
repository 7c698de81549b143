"""Writes that have not been put back into their base yet, as a tree of views.

A write replaces the value of one cell. It reaches the base only when some read needs it there, so
a read of the same view gets the value just written, a read of a disjoint view gets the old base,
and a run of disjoint writes is merged in one go.

Invariant: the edits under one cell are pairwise disjoint.
"""

from __future__ import annotations

import bisect
import sys
from collections.abc import Hashable

import torch
from torch.fx import Node

from refunc.ir import emit
from refunc.ir.draft import Draft
from refunc.ir.sizes import Int, known
from refunc.ir.value import Target, Value
from refunc.ops.steps import PUTS_BACK, Bounds, Select, Slice, Step

aten = torch.ops.aten


class Cell:
    __slots__ = ("edits", "live", "part", "ranges", "step", "value", "write")

    def __init__(self, value: Value, step: Step | None = None, part: bool = False) -> None:
        self.value = value  # Out of date wherever an edit lies.
        self.step = step  # From the cell above; None for the base.
        self.part = part  # Whether it is one part of a base that has more writes to take.
        self.edits: dict[Hashable, Cell] = {}
        self.ranges: list[tuple[Bounds, Cell]] = []  # The edits in order, if all are ranges of one dimension.
        self.write: Node | None = None  # The write that set `value`.
        self.live = True

    def enter(self, step: Step) -> tuple[Cell, Step | None]:
        """The deepest edit that holds the view `step`, and the step that is left to take from it."""
        cell = self
        while step.key not in cell.edits:
            near = cell._near(step)
            if step.bounds is None or near is None or len(near) != 1:
                return cell, step
            bounds, inner = cell.ranges[near[0]]
            if type(inner.step) is not Slice or not _holds(bounds, step.bounds):
                return cell, step
            cell, step = inner, step.shifted(bounds.start)
        return cell.edits[step.key], None

    def touches(self, step: Step) -> bool:
        """Whether the view may overlap an edit."""
        near = self._near(step)
        return bool(self.edits if near is None else near)

    def _near(self, step: Step) -> range | None:
        """The positions of the ranges that the view overlaps, or None if it cannot be compared with them."""
        if not self.ranges or (bounds := step.bounds) is None or bounds.dim != self.ranges[0][0].dim:
            return None
        if bounds.start >= self.ranges[-1][0].end:  # Most runs of writes go forward.
            return range(0)
        first = bisect.bisect_right(self.ranges, bounds.start, key=lambda pair: pair[0].end)
        return range(first, bisect.bisect_left(self.ranges, bounds.end, key=lambda pair: pair[0].start))

    def forget_within(self, step: Step) -> None:
        """Drop the edits that an overwrite of this view makes pointless."""
        for index in reversed(self._near(step) or ()):
            bounds, cell = self.ranges[index]
            if step.bounds and cell.step and _holds(step.bounds, bounds):
                del self.edits[cell.step.key], self.ranges[index]
                cell.clear()
                cell.live = False

    def add(self, step: Step, value: Value, many_writes: bool) -> Cell:
        """Start an edit, which must be disjoint from the others."""
        cell = self.edits[step.key] = Cell(value, step, self.part or (many_writes and not step.whole))
        if step.bounds is not None:
            bisect.insort(self.ranges, (step.bounds, cell), key=lambda pair: pair[0])
        return cell

    def descendants(self) -> list[Cell]:
        """This cell and all under it, each before its own edits."""
        cells = [self]
        for cell in cells:
            cells += cell.edits.values()
        return cells

    def clear(self) -> None:
        if self.edits:
            for cell in self.descendants()[1:]:
                cell.live = False
            self.edits, self.ranges = {}, []

    def settle(self, draft: Draft) -> Value:
        """Put every edit below back into this cell's value."""
        if self.edits:
            position = draft.scope.position
            for cell in reversed(self.descendants()):
                if cell.edits:
                    cell.write = max(
                        (edit.write for edit in cell.edits.values() if edit.write), key=position.__getitem__
                    )
                    with draft.after(position[cell.write] - 1, cell.write):
                        cell.value = _merged(draft, cell)
            self.clear()
        return self.value


def _holds(outer: Bounds, inner: Bounds) -> bool:
    return outer.start <= inner.start and inner.end <= outer.end


def _merged(draft: Draft, cell: Cell) -> Value:
    """The cell's value with each edit in place, at the cost of one copy."""
    parent, edits = cell.value, cell.ranges
    # A scatter copies all the storage under its operand, which for a part is far more than the part.
    wasteful = cell.part and parent.base is not None
    if len(cell.edits) == 1 and not (wasteful and edits):
        (edit,) = cell.edits.values()
        assert edit.step is not None
        return edit.step.scatter(draft, parent, edit.value)
    dim = edits[0][0].dim
    length = parent.layout.size[dim]
    if type(length) is int and length <= 2 * len(edits) and all(type(edit.step) is Select for _, edit in edits):
        rows = {bounds.start: edit.value for bounds, edit in edits}
        pieces = [rows.get(index) or Select(dim, index).apply(draft, parent) for index in range(length)]
        return _joined(draft, aten.stack.default, pieces, dim, parent)
    return _concatenated(draft, parent, edits)


def _concatenated(draft: Draft, parent: Value, edits: list[tuple[Bounds, Cell]]) -> Value:
    """One `cat` of the edits and of the parent's stretches between them."""
    dim = edits[0][0].dim
    pieces, done = [], 0
    for (_, start, end), edit in edits:
        pieces += [_stretch(draft, parent, dim, done, start)] if start > done else []
        value, size = edit.value, edit.value.layout.size
        pieces.append(emit.reshape(draft, value, [*size[:dim], 1, *size[dim:]]) if type(edit.step) is Select else value)
        done = end
    if done < sys.maxsize and not known(parent.layout.size[dim] <= done):
        pieces.append(_stretch(draft, parent, dim, done, sys.maxsize))
    return _joined(draft, aten.cat.default, pieces, dim, parent)


def _stretch(draft: Draft, parent: Value, dim: int, start: int, end: int) -> Value:
    length = parent.layout.size[dim]

    def clamped(index: int) -> Int:
        if known(index <= length):
            return index
        return length if index == sys.maxsize or known(index >= length) else torch.sym_min(index, length)

    return Slice(dim, start, end, 1, clamped(end) - clamped(start)).apply(draft, parent)


def _joined(draft: Draft, op: Target, pieces: list[Value], dim: int, parent: Value) -> Value:
    result = draft.call(op, (pieces, dim), {}, parent.layout.contiguous)
    result.reason = PUTS_BACK
    # From channels-last pieces the result is channels-last too.
    static = (piece.layout for piece in pieces if piece.layout.static)
    if parent.layout.rank in (4, 5) and not any(info.stride == info.contiguous.stride for info in static):
        result.unsure = not all(piece.layout.dense.is_contiguous and not piece.unsure for piece in pieces)
    return result
