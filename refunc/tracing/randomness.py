"""What a model does to the generator while it is traced.

No graph can seed or rewind it. Fake kernels draw nothing, so the real generator is advanced once for each random op,
and any other change to its state is the model's. A backward pass may rewind it to repeat an op, as activation
checkpointing does: the graph then reuses the numbers of the forward pass.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from refunc import _torch
from refunc._torch import OpOverload
from refunc.errors import UnsupportedWriteError
from refunc.ir.layout import described, key_of
from refunc.ir.nested import leaves, mapped
from refunc.ops import effects, functional_forms, traits
from refunc.ops.traits import Trait

aten = torch.ops.aten
_Args = Sequence[object]
_Kwargs = Mapping[str, object]


class MonitoredGenerator:
    def __init__(self, generator: torch.Generator) -> None:
        self.generator, self._given = generator, generator.get_state()
        self.advance()  # So that seeding shows, even with the seed that it has just been given.

    @property
    def position(self) -> Hashable:
        with _torch.isolated():
            return hash(tuple(self.generator.get_state().tolist()))

    def draw(self) -> None:
        with _torch.isolated():
            torch.rand((), generator=self.generator, device=self.generator.device)

    def advance(self) -> None:
        self.draw()
        self._expected = self.position

    def check(self) -> None:
        if self.position != self._expected:
            raise UnsupportedWriteError(
                "the model seeds or rewinds a generator, which no graph can do. Seed it before each call of the "
                "program, or draw the numbers once and use them again."
            )

    def restore(self) -> None:
        self.generator.set_state(self._given)


@contextlib.contextmanager
def monitored(generator: torch.Generator) -> Iterator[MonitoredGenerator]:
    """It refuses at the end if the body has moved the generator, and in any case puts it back."""
    monitor = MonitoredGenerator(generator)
    try:
        yield monitor
        monitor.check()
    finally:
        monitor.restore()


class RandomOps:
    """Its methods call ops, for the recorder to see."""

    def __init__(self, generator: MonitoredGenerator, *, has_backward: bool) -> None:
        self._generator, self._has_backward = generator, has_backward
        self._drawn: dict[Hashable, tuple[Hashable, Any, list[torch.Tensor]]] = {}
        self._latest: Hashable = None

    def replayed(self, op: OpOverload, args: _Args, kwargs: _Kwargs) -> object:
        """The result, if the call repeats an earlier one. Otherwise NotImplemented, and `keep` has to follow."""
        self._latest = self._generator.position if self._has_backward else None
        if self._latest not in self._drawn or _torch.backward_number() is None:
            self._generator.check()
            return NotImplemented
        key, result, values = self._drawn[self._latest]
        self._generator.draw()
        if key == _key(op, args, kwargs) and op is aten.native_dropout.default:
            (p,), mask = leaves(args[1], (int, float)), result[1].clone()
            return aten.native_dropout_backward.default(args[0], mask, 0.0 if p == 1 else 1 / (1 - p)), mask
        if key != _key(op, args, kwargs) or not (_torch.is_recomputing() or _ignores_values(op, args, kwargs)):
            raise UnsupportedWriteError(
                f"a custom backward rewinds the generator to repeat {op}, which no graph can do. "
                "Save its result in the forward pass, or compute it from torch.rand."
            )
        written = [target.copy_(value) for target, value in zip(_written(op, args, kwargs), values)]
        return written[0] if any(effects.signature(op).returns) else _copied(result)

    def keep(self, op: OpOverload, args: _Args, kwargs: _Kwargs, result: object) -> None:
        """The copies are dead code unless the op is repeated."""
        self._generator.advance()
        if self._has_backward:
            self._drawn[self._latest] = _key(op, args, kwargs), _copied(result), _copied(_written(op, args, kwargs))

    def close(self) -> None:
        self._drawn.clear()


def _copied(values: object) -> Any:
    return mapped(lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf, values)


def _written(op: OpOverload, args: _Args, kwargs: _Kwargs) -> list[torch.Tensor]:
    named = effects.by_name(op, args, kwargs)
    return leaves([named.get(name) for name in effects.signature(op).written], torch.Tensor)


def _key(op: OpOverload, args: _Args, kwargs: _Kwargs) -> Hashable:
    return op, key_of(described((args, kwargs)))


def _ignores_values(op: OpOverload, args: _Args, kwargs: _Kwargs) -> bool:
    tensors = leaves((args, kwargs), torch.Tensor)
    fills = functional_forms.overwritten_names(op) or traits.has(op, Trait.READS_SHAPE_ONLY)
    return not tensors or (len(tensors) == 1 and bool(fills))
