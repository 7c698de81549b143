"""Writes whose result is undefined in eager, or depends on what the graph does not show."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from refunc._torch import OpOverload
from refunc.aliasing.storage import Alias
from refunc.errors import Unsupported, op_name
from refunc.ir import overlap
from refunc.ir.emit import expanded
from refunc.ir.lattice import Answer
from refunc.ir.nested import leaves
from refunc.ir.sizes import depends_on_data, example, known
from refunc.ops import custom_ops, effects, functional_forms, traits
from refunc.ops.steps import Permute, Select, Slice
from refunc.ops.traits import Trait

aten = torch.ops.aten


class Use(NamedTuple):
    """A tensor that a call reads or writes."""

    alias: Alias
    argument: str
    position: int | None  # In a list argument.
    written: bool


class Doubt(NamedTuple):
    """An overlap that would leave a write undefined, and that only the call can rule out."""

    target: Alias
    operand: Alias | None  # None: the target may overlap itself.
    elementwise: bool = False


class Verdict(NamedTuple):
    in_turn: bool = False  # A foreach op must take its tensors one by one.
    doubts: Sequence[Doubt] = ()


def check(op: OpOverload, uses: Sequence[Use], one_value: bool) -> Verdict:
    """Refuse a write that is undefined. `one_value` says that every operand but the target is a single number."""
    written = () if one_value and traits.has(op, Trait.IDEMPOTENT) else (use.alias for use in uses if use.written)
    in_turn, doubts = False, [Doubt(alias, None) for alias in written if _overlaps_itself(alias)]
    for target, other in _meetings(uses):
        if (
            effects.is_foreach(op)
            and None not in (target.position, other.position)
            and target.position != other.position
        ):
            in_turn = True
        elif doubt := _judge(op, target, other):
            doubts.append(doubt)
    if any(map(_passes_another_dtype, leaves(doubts, Alias))):
        raise Unsupported("It may overlap an argument that is viewed as another dtype. Pass a clone as that argument.")
    return Verdict(in_turn, doubts)


def _meetings(uses: Sequence[Use]) -> Iterator[tuple[Use, Use]]:
    """Each tensor that is written, with each other one that it may overlap."""
    by_storage = collections.defaultdict(list)
    for use in uses:
        by_storage[use.alias.storage].append(use)
    for group in by_storage.values():
        for pair in overlap.neighbours([use.alias.layout for use in group]):
            target, other = sorted((group[index] for index in pair), key=lambda use: not use.written)
            if target.written:
                yield target, other


def _judge(op: OpOverload, target: Use, other: Use) -> Doubt | None:
    answer = _conflict(op, target, other)
    if answer is Answer.YES and not (_may_be_empty(target.alias) or _may_be_empty(other.alias)):
        raise Unsupported(
            f"Its argument `{other.argument}` overlaps the tensor that it writes, so the result "
            "depends on the order of the writes. Pass a clone as that argument."
        )
    elementwise = _is_elementwise(op) and not other.written
    eager_checks = elementwise and target.alias.layout.is_dense and other.alias.layout.is_dense
    return None if answer is Answer.NO or eager_checks else Doubt(target.alias, other.alias, elementwise)


def _passes_another_dtype(alias: Alias) -> bool:
    return any(view.layout.dtype.itemsize != alias.storage.base.layout.dtype.itemsize for view in alias.upwards())


def _may_be_empty(alias: Alias) -> bool:
    """Whether the example itself may be fine, as nothing is written there."""
    return any(depends_on_data(n) or not example(n) for n in alias.layout.size)


def _overlaps_itself(alias: Alias) -> bool:
    """Whether two of its elements may share memory. Raises if they are known to."""
    root = next(view for view in alias.upwards() if view in alias.storage.roots or view.parent is None)
    by_strides = alias.repeats or alias.storage.by_address or not root.layout.is_dense
    answer = overlap.overlaps_itself(alias.layout) if by_strides else Answer.NO
    if answer is Answer.YES and _may_be_empty(alias):
        return True
    if answer is Answer.YES:
        raise Unsupported(
            f"It writes through {_view_chain(alias)}, whose elements overlap, so the result depends on the order "
            "of the writes. Write one part at a time, or use index_add."
        )
    return answer is Answer.UNKNOWN and (alias.repeats or alias.storage.by_address)


def _view_chain(alias: Alias) -> str:
    nodes = (view.node for view in reversed(alias.path()))
    return " -> ".join(op_name(node.target) for node in nodes if node and node.op == "call_function") or "an input"


def check_under_transform(op: OpOverload | None, targets: Iterable[Alias]) -> None:
    """Fake values show neither the real strides under vmap, nor which tensors are batched.

    Eager allows a write only if the result is batched just as its target, and so is a value computed from that target.
    """
    updates = op is not None and op.namespace == "aten" and effects.signature(op).writes_first
    if op is None or not updates or functional_forms.overwritten_names(op) or effects.is_random(op):
        raise Unsupported(
            "Under a torch.func transform such as vmap, only a write that computes from the old value of its "
            "target can be removed exactly. Write it out of place."
        )
    if not all(_is_batchable(view) for target in targets for view in target.path()):
        raise Unsupported(
            "Under a torch.func transform such as vmap, the view that it writes cannot be put back exactly. "
            "Write to the whole tensor, or to a slice with fixed bounds."
        )


def _is_batchable(alias: Alias) -> bool:
    """Whether the step holds for any strides. Under vmap, `slice_scatter` does not clamp its bounds."""
    step = alias.step
    if isinstance(step, Slice) and alias.parent is not None:
        return known(step.start >= 0) and known(step.end <= alias.parent.layout.size[step.dim])
    return step is None or isinstance(step, Select | Permute)


def _is_elementwise(op: OpOverload) -> bool:
    return traits.is_elementwise(op) or effects.is_foreach(op)


def _conflict(op: OpOverload, target: Use, operand: Use) -> Answer:
    """Whether the write spoils an operand that it may overlap."""
    packet = op.overloadpacket
    written, read = target.alias.layout, operand.alias.layout
    if custom_ops.keeps_overlap(op, target.alias.storage.base.layout, written, read, operand.written):
        return Answer.NO
    if operand.written:
        return overlap.overlap(written, read)
    if packet in (aten.fill_, aten.index_fill_, aten.masked_fill_) and read.rank == 0:
        return Answer.NO  # The kernel takes the number out first.
    if _is_elementwise(op) and read.rank <= written.rank:
        answer = overlap.order_matters(written, expanded(read, written.size), copying=packet is aten.copy_)
        return Answer.NO if answer is Answer.UNKNOWN and _are_parallel(target.alias, operand.alias) else answer
    # An op that has an in-place form may as well be given its first argument as `out`.
    has_in_place = op.namespace == "aten" and hasattr(aten, f"{packet.__name__}_")
    first = operand.argument == effects.signature(op).names[0]
    if first and (has_in_place or traits.has(op, Trait.OUT_MAY_BE_SELF)) and written.same_elements(read):
        return Answer.NO
    return overlap.overlap(written, read)


def _are_parallel(a: Alias, b: Alias) -> bool:
    """Whether they differ only in the indices that they select, so that they are equal or apart."""
    paths = a.steps(), b.steps()
    return not (a.repeats or b.repeats or a.storage.by_address or len(paths[0]) != len(paths[1])) and all(
        x.key == y.key or (type(x) is Select and type(y) is Select and x.dim == y.dim) for x, y in zip(*paths)
    )
