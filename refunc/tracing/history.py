"""What the value of a traced tensor rests on, and computing it for real where that is no more than constants."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from refunc import _torch
from refunc._torch import OpOverload
from refunc.ir.draft import Draft, get_attr
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import SYMBOLIC
from refunc.ir.value import Value
from refunc.ops import effects, traits
from refunc.ops.traits import Trait


class Moment(NamedTuple):
    """A tensor as it is once this many calls have been made."""

    value: Value
    time: int


def written_by(call: Value) -> list[Value]:
    if not isinstance(op := call.target, OpOverload):
        return []
    named = effects.by_name(op, call.args, call.kwargs)
    return leaves([named.get(name) for name in effects.written_names(op, named)], Value)


def read_by(call: Value) -> list[Value]:
    """The operands whose values count, and not only their shapes."""
    skips_first = call.target is torch.ops.aten.zero_.default or traits.has(call.target, Trait.READS_SHAPE_ONLY)
    return call.inputs[skips_first:]


def is_random(call: Value) -> bool:
    return isinstance(call.target, OpOverload) and effects.is_random(call.target, call.args, call.kwargs)


class History:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.writes: dict[Value, list[Value]] = collections.defaultdict(list)  # By the owner of the storage.
        self._times: dict[Value, int] = {}

    def note_write(self, call: Value) -> None:
        """A higher-order op may write to any operand."""
        for target in written_by(call) if isinstance(call.target, OpOverload) else call.inputs:
            self.writes[target.owner].append(call)

    def now(self, value: Value) -> Moment:
        return Moment(value, len(self.draft.calls))

    def calls_behind(self, moment: Moment, is_known: Callable[[Value], bool]) -> list[Value] | None:
        """The calls and inputs that make the value, in order. None if it rests on chance, or on an unknown input."""
        times, calls = self._times, self.draft.calls
        times.update(zip(calls[len(times) :], range(len(times), len(calls))))
        found: set[Value] = set()
        pending = [moment]
        while pending:
            value, time = pending.pop()
            pending += (Moment(write, 0) for write in self.writes.get(value.owner, ()) if times[write] < time)
            if value in found:
                continue
            if (value.target is None and not is_known(value)) or is_random(value):
                return None
            found.add(value)
            pending += (Moment(operand, times[value]) for operand in {*read_by(value), *written_by(value)})
        return sorted(found, key=lambda value: times.get(value, -1))

    def compute(self, moment: Moment, inputs: Callable[[Value], torch.Tensor | None]) -> torch.Tensor | None:
        """The real value, from real `inputs` that stay as they are. None if these do not settle it."""
        needed = self.calls_behind(moment, lambda value: inputs(value) is not None)
        if needed is None or not all(map(is_static, needed)):
            return None
        real: dict[Value, Any] = {}
        with _torch.isolated():
            for value in needed:
                if (given := inputs(value) if value.target is None else None) is not None:
                    real[value] = given.detach().clone() if value in self.writes else given.detach()
                else:
                    real[value] = self._call(value, real)
        return real[moment.value]

    def _call(self, call: Value, real: Mapping[Value, object]) -> object:
        def current(leaf: object) -> object:
            if type(leaf) is not Value:
                return leaf
            return real[leaf] if leaf in real else blank(leaf.layout)

        if call.target is get_attr:
            return self.draft.attributes[str(call.args[0])]
        assert call.target is not None
        args, kwargs = mapped(current, (call.args, call.kwargs))
        return call.target(*args, **kwargs)


def blank(layout: Layout) -> torch.Tensor:
    return torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device=layout.device)


def is_static(value: Value) -> bool:
    infos = leaves([value.info, *(operand.info for operand in value.inputs)], (Layout, torch.nn.Module, *SYMBOLIC))
    return all(isinstance(info, Layout) and info.static for info in infos)
