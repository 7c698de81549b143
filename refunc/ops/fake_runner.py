"""The dispatch mode that runs ops on fake tensors, and asks the fake kernel once for each distinct call."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from refunc import _torch
from refunc._torch import Args, Kwargs, OpOverload
from refunc.ir.fakes import Fakes, Inferred, share_storage
from refunc.ir.layout import Layout, described, key_of
from refunc.ir.modes import DEFAULT_MODE, Mode
from refunc.ir.nested import leaves, mapped
from refunc.ops import effects, traits
from refunc.ops.dead_code import must_run
from refunc.ops.known_results import can_repeat, known_result, result_by_rule
from refunc.ops.traits import Trait

aten = torch.ops.aten
DEVICE = torch.ops.prim.device.default
_QUERIES = {DEVICE, torch.ops.prim.layout.default}
_DATA_DEPENDENT = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


class Handling(NamedTuple):
    """All that is asked of an op, for one look-up at each call."""

    op: OpOverload
    query: bool  # It is answered, and not recorded.
    composite: bool
    reshapes: bool  # It may change the layout of an argument.
    may_matter: bool  # Whether `must_run` can hold for a call of it.
    repeatable: bool  # The layouts of the arguments decide those of the results.


_HANDLINGS: dict[int, Handling] = {}  # Hashing an op runs Python code; hashing its id does not.


def handling_of(op: OpOverload) -> Handling:
    if id(op) not in _HANDLINGS:
        spec = effects.signature(op)
        reshapes = spec.metadata or bool(spec.outs)
        _HANDLINGS[id(op)] = Handling(
            op,
            query=op in _QUERIES or traits.has(op, Trait.SIZE_QUERY) or op.namespace == "profiler",
            composite=_torch.is_composite(op) and op is not aten.detach_.default,
            reshapes=reshapes,
            may_matter=bool(spec.hidden) or op.namespace != "aten" or must_run(op, (), {}),
            repeatable=op.namespace == "aten" and not reshapes and not any(tag in op.tags for tag in _DATA_DEPENDENT),
        )
    return _HANDLINGS[id(op)]


class Argument(Inferred):
    """For a call that returns the very tensor that it was given."""


class FakeRunner(_torch.TorchDispatchMode):
    def __init__(self, fakes: Fakes, symbolic: bool, mode: Mode) -> None:
        super().__init__()
        self.fakes, self.symbolic, self.mode = fakes, symbolic, mode
        self._guards_count = not _torch.suppresses_guards(fakes.shape_env)

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if op is DEVICE and type(args[0]) is _torch.FakeTensor:
            return _torch.device_for_dispatch(args[0])
        handling, kwargs = handling_of(op), kwargs or {}
        if handling.composite and not handling.query:
            return self.decompose(op, args, kwargs)
        tensors = leaves((args, kwargs), torch.Tensor)
        if handling.query or not handling.repeatable or any(map(_torch.carries_facts, tensors)):
            return op(*args, **kwargs)
        key = self.call_key(op, key_of(described(args)), kwargs, key_of(described(tuple(kwargs.values()))))
        return self.run(op, args, kwargs, tensors, key)[0]

    def call_key(self, op: OpOverload, args: Hashable, names: Mapping[str, object], keywords: Hashable) -> Hashable:
        return id(op), self._guards_count, args, tuple(names), keywords

    def decompose(self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """Autocast is masked in here. In eager it sees the calls inside, unless it has cast for the op as a whole."""
        outer = self.mode
        self.mode = DEFAULT_MODE if outer.casts(op) else outer
        try:
            with self.mode.autocasting(), self:
                return _torch.run_composite(op, args, kwargs, symbolic=self.symbolic)
        finally:
            self.mode = outer

    def kernel(self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return op(*args, **kwargs)

    def run(
        self,
        op: OpOverload,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        tensors: Sequence[torch.Tensor],
        key: Hashable,
    ) -> tuple[object, Inferred]:
        """A call whose `key` has been met before needs only new fake tensors. None is never met."""
        cache = self.fakes.cache
        if key and (known := cache.get(key) or result_by_rule(op, args, kwargs) or known_result(op, args, tensors)):
            cache[key] = known
            return self._repeated(known, None if known.shares is None else tensors[known.shares]), known
        result = self.kernel(op, args, kwargs)
        inferred = _inferred(result, tensors)
        is_repeatable = key and (type(inferred) is Argument or can_repeat(result, tensors, inferred.shares))
        if is_repeatable and not self._rests_on_data(op, inferred):
            cache[key] = inferred
        return result, inferred

    def _repeated(self, known: Inferred, within: torch.Tensor | None) -> object:
        if type(known) is Argument:
            return within
        with _torch.undispatched():
            if type(known.result) is Layout:
                return self.fakes.tensor(known.result, within)
            return mapped(lambda layout: layout and self.fakes.tensor(layout, within), known.result)

    def _rests_on_data(self, op: OpOverload, inferred: Inferred) -> bool:
        """No tag says so of a composite op, and a fake tensor may remember the size from an earlier call."""
        shape_env = self.fakes.shape_env
        if shape_env is None:
            return False
        hidden = handling_of(op).composite and any(part.depends_on_data for part in leaves(inferred.result, Layout))
        return hidden or bool(shape_env.pending_fresh_unbacked_symbols)


def _inferred(result: object, tensors: Sequence[torch.Tensor]) -> Inferred:
    first = next(iter(leaves(result, torch.Tensor)), None)
    same = next((index for index, tensor in enumerate(tensors) if tensor is first), None)
    if same is not None:
        return (Argument if result is first else Inferred)(described(result), same)
    return Inferred(
        described(result), next((i for i, tensor in enumerate(tensors) if share_storage(tensor, first)), None)
    )
