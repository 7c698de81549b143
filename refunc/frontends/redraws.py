"""Random ops that a backward pass repeats, as activation checkpointing does.

Eager rewinds the generator for that, which no graph can do. So the graph reuses the numbers of the forward pass.
To tell when, each random op gives the real generator a new seed, which a rewind brings back.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import torch

from refunc import _torch
from refunc._torch import OpOverload
from refunc.errors import UnsupportedWriteError
from refunc.ir.layout import described, key_of
from refunc.ir.nested import leaves
from refunc.ops import effects, functional_forms

aten = torch.ops.aten
_SEEDS = 1 << 63


def is_random_call(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Attention and recurrent layers count as random ops, even with no dropout."""
    if not effects.is_random(op):
        return False
    named = {**effects.signature(op).defaults, **effects.by_name(op, args, kwargs)}
    return all(named.get(switch, 1) != 0 for switch in ("dropout_p", "dropout", "train", "training"))


class Redraws:
    """Its methods call ops, for the recorder to see. The caller restores the generator afterwards."""

    def __init__(self) -> None:
        self._drawn: dict[int, tuple[Hashable, torch.Tensor | None]] = {}

    def next_seed(self) -> int:
        seed = torch.default_generator.initial_seed()
        torch.default_generator.manual_seed((seed * 3 + 1) % _SEEDS)
        return seed

    def is_repeat(self, seed: int) -> bool:
        return seed in self._drawn and _torch.backward_number() is not None

    def keep(self, seed: int, op: OpOverload, args: Sequence[object], result: object) -> None:
        """The copy is dead code unless the op is repeated."""
        numbers = leaves(result, torch.Tensor)[-1].clone() if _ignores_values(op, args) else None
        self._drawn[seed] = _key(op, args), numbers

    def repeated(self, seed: int, op: OpOverload, args: Sequence[object]) -> object:
        key, numbers = self._drawn[seed]
        if numbers is None or key != _key(op, args):
            raise UnsupportedWriteError(
                f"the backward pass rewinds the generator to repeat {op}, which no graph can do. "
                "Move that op out of the checkpoint, or compute it from torch.rand."
            )
        if op is aten.native_dropout.default:
            (p,) = leaves(args[1], (int, float))
            return aten.native_dropout_backward.default(args[0], numbers, 0.0 if p == 1 else 1 / (1 - p)), numbers
        return aten.copy_.default(args[0], numbers) if effects.signature(op).written else numbers.clone()


def _key(op: OpOverload, args: Sequence[object]) -> Hashable:
    return op, key_of(described(args))


def _ignores_values(op: OpOverload, args: Sequence[object]) -> bool:
    """Whether its last result depends on no tensor's values."""
    tensors = leaves(args, torch.Tensor)
    fills = functional_forms.overwritten_names(op) == ("self",) or op.overloadpacket.__name__.endswith("_like")
    plain = not effects.signature(op).outs and (not tensors or (len(tensors) == 1 and fills))
    return plain or op is aten.native_dropout.default
