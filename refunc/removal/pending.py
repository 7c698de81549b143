"""Writes that have not been put back into their base yet, as a tree of views.

A write replaces the value of one cell. It reaches the base only when some read needs it there, so
a read of the same view gets the value just written, a read of a disjoint view gets the old base,
and a run of disjoint writes is merged in one go.

Invariant: the edits under one cell are pairwise disjoint.
"""

from __future__ import annotations

import bisect
from collections.abc import Hashable
from typing import Any

from torch.fx import Node

from refunc.ir.draft import Draft
from refunc.ir.value import Value
from refunc.ops.steps import Slice, Step
from refunc.removal.merge import merged


class Cell:
    __slots__ = ("edits", "live", "part", "ranges", "step", "value", "write")

    def __init__(self, value: Value, step: Any = None, part: bool = False) -> None:
        self.value = value  # Out of date wherever an edit lies.
        self.step = step
        self.part = part  # Whether it is one part of a base that has more writes to take.
        self.edits: dict[Hashable, Cell] = {}
        self.ranges: list[tuple[int, int, Cell]] = []  # The edits in order, if all are ranges of one dimension.
        self.write: Node | None = None  # The write that set `value`.
        self.live = True

    def enter(self, step: Any) -> tuple[Cell, Step | None]:
        """The deepest edit that holds the view `step`, and the step that is left to take from it."""
        cell = self
        while step.key not in cell.edits:
            touched = cell.touched_by(step)
            if len(touched) != 1 or not cell._comparable(step) or type(touched[0].step) is not Slice:
                return cell, step
            start, end = touched[0].step.start, touched[0].step.end
            if not start <= step.bounds[0] <= step.bounds[1] <= end:
                return cell, step
            cell, step = touched[0], step.shifted(start)
        return cell.edits[step.key], None

    def touched_by(self, step: Any) -> list[Cell]:
        """The edits that the view may overlap."""
        if not self._comparable(step):
            return list(self.edits.values())
        start, end = step.bounds
        first = bisect.bisect_right(self.ranges, start, key=lambda entry: entry[1])
        last = bisect.bisect_left(self.ranges, end, key=lambda entry: entry[0])
        return [cell for _, _, cell in self.ranges[first:last]]

    def _comparable(self, step: Any) -> bool:
        return bool(self.ranges) and step.bounds is not None and step.dim == self.ranges[0][2].step.dim

    def forget_within(self, step: Any) -> None:
        """Drop the edits that an overwrite of this view makes pointless."""
        if self._comparable(step):
            start, end = step.bounds
            for cell in self.touched_by(step):
                if start <= cell.step.bounds[0] and cell.step.bounds[1] <= end:
                    del self.edits[cell.step.key]
                    del self.ranges[bisect.bisect_left(self.ranges, cell.step.bounds[0], key=lambda entry: entry[0])]
                    cell.clear()
                    cell.live = False

    def add(self, step: Any, value: Value, many_writes: bool) -> Cell:
        """Start an edit, which must be disjoint from the others."""
        cell = self.edits[step.key] = Cell(value, step, self.part or (many_writes and not step.whole))
        if step.bounds is not None:
            start, end = step.bounds
            bisect.insort(self.ranges, (start, end, cell), key=lambda entry: entry[0])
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
                    edits = [edit for _, _, edit in cell.ranges] or list(cell.edits.values())
                    cell.write = max((edit.write for edit in edits if edit.write), key=position.__getitem__)
                    with draft.after(position[cell.write] - 1, cell.write):
                        cell.value = merged(draft, cell.value, [(edit.step, edit.value) for edit in edits], cell.part)
            self.clear()
        return self.value
