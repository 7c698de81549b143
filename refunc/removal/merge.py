"""Putting disjoint edits back into one tensor at the cost of one copy."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from refunc.ir import emit
from refunc.ir.draft import Draft
from refunc.ir.sizes import Int, known
from refunc.ir.value import Value
from refunc.ops.steps import Select, Slice

aten = torch.ops.aten
Edit = tuple[Any, Value]


def merged(draft: Draft, parent: Value, edits: Sequence[Edit], is_part: bool) -> Value:
    """`parent` with each edit in place. Several edits are ranges of one dimension, in order."""
    # A scatter copies all the storage under its operand, which for a part is far more than the part.
    wasteful = is_part and parent.base is not None
    if len(edits) == 1 and not (wasteful and edits[0][0].bounds):
        step, value = edits[0]
        return step.scatter(draft, parent, value)
    dim = edits[0][0].dim
    length = parent.info.size[dim]
    if type(length) is int and length <= 2 * len(edits) and all(type(step) is Select for step, _ in edits):
        rows = {step.index: value for step, value in edits}
        pieces = [rows.get(index) or Select(dim, index).apply(draft, parent) for index in range(length)]
        return _joined(draft, aten.stack.default, pieces, dim, parent)
    pieces, done = [], 0
    for step, value in edits:
        start, end = step.bounds
        pieces += [_stretch(draft, parent, dim, done, start)] if start > done else []
        size = value.info.size
        pieces.append(emit.reshape(draft, value, [*size[:dim], 1, *size[dim:]]) if type(step) is Select else value)
        done = end
    if done < sys.maxsize and not known(length <= done):
        pieces.append(_stretch(draft, parent, dim, done, sys.maxsize))
    return _joined(draft, aten.cat.default, pieces, dim, parent)


def _stretch(draft: Draft, parent: Value, dim: int, start: int, end: int) -> Value:
    length = parent.info.size[dim]

    def clamped(index: int) -> Int:
        if known(index <= length):
            return index
        return length if index == sys.maxsize or known(index >= length) else torch.sym_min(index, length)

    return Slice(dim, start, end, 1, clamped(end) - clamped(start)).apply(draft, parent)


def _joined(draft: Draft, op: Any, pieces: list[Value], dim: int, parent: Value) -> Value:
    result = draft.call(op, (pieces, dim), {}, parent.info.contiguous)
    # From channels-last pieces the result is channels-last too.
    static = (piece.info for piece in pieces if piece.info.static)
    if parent.info.rank in (4, 5) and not any(info.stride == info.contiguous.stride for info in static):
        result.unsure = not all(piece.info.dense.is_contiguous and not piece.unsure for piece in pieces)
    return result
