"""Value numbering of traces: the same calls on the same values get the same number, in one trace or in several."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Mapping

import torch

from refunc._torch import HigherOrderOperator, OpOverload
from refunc.ir.draft import get_attr
from refunc.ir.layout import Layout, key_of
from refunc.ir.nested import mapped
from refunc.ir.sizes import same_shape
from refunc.ir.value import Value
from refunc.ops import traits
from refunc.ops.dead_code import must_run
from refunc.ops.traits import Trait
from refunc.tracing.history import History, Moment, is_random, read_by, written_by

_ZEROS = ("zeros", "zeros_like", "new_zeros", "zero")
_COPIES = ("clone", "copy", "lift_fresh_copy")


class Terms:
    def __init__(self) -> None:
        self._numbers: dict[tuple[Hashable, tuple[int, ...]], int] = {}
        self._terms: list[tuple[Hashable, tuple[int, ...]]] = []
        self.heads: dict[Value, Hashable] = {}  # Each call without its operands, as a trace may be numbered again.

    def number(self, head: Hashable, *operands: int) -> int:
        number = self._numbers.setdefault((head, operands), len(self._terms))
        if number == len(self._terms):
            self._terms.append((head, operands))
        return number

    def zeros(self, layout: Layout) -> int:
        return self.number(("zeros", key_of(layout.size), layout.dtype))

    def part(self, view: int, whole: int) -> int:
        """What has just been put into a view is what it shows."""
        head, operands = self._terms[whole]
        return operands[2] if head == "put" and operands[0] == view else self.number("view", view, whole)

    def within(self, numbers: Iterable[int], expansions: Mapping[int, int]) -> set[int]:
        """All the terms that these are made of. One in `expansions` also leads to the term given there."""
        found, pending = set(), list(numbers)
        while pending:
            if (number := pending.pop()) not in found:
                found.add(number)
                pending += [*self._terms[number][1], expansions.get(number, number)]
        return found

    def match(self, pairs: Iterable[tuple[int, int]], unknowns: set[int]) -> dict[int, int]:
        """For each unknown in the first term of a pair, what the second has in its place."""
        bound: dict[int, int] = {}
        seen, pending = set(), list(pairs)
        while pending:
            pattern, term = pair = pending.pop()
            if pattern in unknowns:
                bound.setdefault(pattern, term)
            elif pattern != term and pair not in seen and self._terms[pattern][0] == self._terms[term][0]:
                seen.add(pair)
                pending += zip(self._terms[pattern][1], self._terms[term][1])
        return bound


class Numbering:
    """The numbers of one trace. A storage has one for its contents, and a view one for its way there."""

    def __init__(self, terms: Terms, history: History, inputs: Mapping[Value, int]) -> None:
        self.effects: list[int] = []  # The random ops, and the calls that matter though nothing reads them.
        self.moments: dict[int, Moment] = {}  # Where each number is first read.
        self._terms, self._history = terms, history
        self._contents, self._views = dict(inputs), dict[Value, int]()
        for self._time, call in enumerate(history.draft.calls):
            self._take(call)
        self._time = len(history.draft.calls)

    def read(self, value: Value) -> int:
        """After the last call, it gives the last value."""
        number = self._contents[value.owner]
        if value in self._views:
            number = self._terms.part(self._views[value], number)
        if number not in self.moments:
            self.moments[number] = Moment(value, self._time)
        return number

    def _take(self, call: Value) -> None:
        targets = written_by(call) if call.live else []
        source = next((operand for operand in call.inputs if operand.owner is call.base), None)
        if source is not None:
            self._take_view(call, source)
            if not targets:
                return
        number = self._result(call)
        if source is None:
            self._contents[call] = number
        for index, target in enumerate(targets):
            is_result = len(targets) == 1 and source is target
            self._write(target, number if is_result else self._terms.number(("written", index), number))
        if is_random(call) or (call.live and not targets and _has_effect(call)):
            self.effects.append(number)

    def _take_view(self, call: Value, source: Value) -> None:
        if not (call.is_tensor and source.is_tensor and call.layout == source.layout):
            others = [self.read(operand) for operand in call.inputs if operand is not source]
            self._views[call] = self._terms.number(
                self._head(call), self._views.get(source, self._terms.number("whole")), *others
            )
        elif source in self._views:
            self._views[call] = self._views[source]

    def _write(self, target: Value, number: int) -> None:
        if target in self._views:
            number = self._terms.number("put", self._views[target], self._contents[target.owner], number)
        self._contents[target.owner] = number

    def _head(self, call: Value) -> Hashable:
        if call not in self._terms.heads:
            self._terms.heads[call] = self._new_head(call)
        return self._terms.heads[call]

    def _new_head(self, call: Value) -> Hashable:
        if call.target is get_attr:
            return getattr(self._history.draft.attributes[str(call.args[0])], "code", None)
        constants = key_of(mapped(_without_identity, (call.args, call.kwargs)))
        return (
            _name(call.target),
            constants,
            call.is_tensor and call.layout.dtype,
            is_random(call) and len(self.effects),
        )

    def _result(self, call: Value) -> int:
        """Copies and sums with zeros are seen through, as a first call makes state where a later one adds to it."""
        terms, name, operands = self._terms, _name(call.target), read_by(call)
        if name in _ZEROS and call.is_tensor and not call.layout.depends_on_data:
            return terms.zeros(call.layout)
        if name in _COPIES and _is_like(operands[-1], call):
            return self.read(operands[-1])
        numbers = list(map(self.read, operands))
        if name in ("add", "mul") and call.is_tensor and numbers[:1] == [terms.zeros(call.layout)]:
            if name == "mul" and len(operands) == 1:
                return numbers[0]
            if (
                name == "add"
                and len(operands) == 2
                and _is_like(operands[1], call)
                and call.kwargs.get("alpha", 1) == 1
            ):
                return numbers[1]
        shape = len(operands) < len(call.inputs) and self._shape_of(call)
        return terms.number((self._head(call), shape), *numbers)

    def _shape_of(self, call: Value) -> Hashable:
        """Each trace has symbols of its own for the sizes that depend on the data."""
        first = call.inputs[0]
        if first.layout.depends_on_data or (call.is_tensor and call.layout.depends_on_data):
            return self.read(first)
        return (key_of(call.layout.size if call.is_tensor else call.info),)


def _without_identity(leaf: object) -> object:
    """An op is given a new Python object for a generator each time."""
    return type(leaf) if isinstance(leaf, Value | torch.Generator) else leaf


@functools.cache
def _name(target: object) -> object:
    """An op and its in-place variant have one."""
    return target.overloadpacket.__name__.rstrip("_") if _is_aten(target) else target  # type: ignore[attr-defined]


def _is_aten(target: object) -> bool:
    return isinstance(target, OpOverload) and target.namespace == "aten"


def _is_like(a: Value, b: Value) -> bool:
    return a.is_tensor and a.layout.dtype is b.layout.dtype and same_shape(a.layout.size, b.layout.size)


def _has_effect(call: Value) -> bool:
    if not isinstance(call.target, OpOverload):
        return isinstance(call.target, HigherOrderOperator)
    return must_run(call.target, call.args, call.kwargs) and not traits.has(call.target, Trait.ASSERTION)
