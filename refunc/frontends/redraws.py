"""Random ops that a backward pass repeats, as activation checkpointing does.

Eager rewinds the generator for that, which no graph can do. So the graph reuses the numbers of the forward pass.
To tell when, each random op gives the real generator a new seed, which a rewind brings back.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from refunc import _torch
from refunc._torch import OpOverload
from refunc.errors import UnsupportedWriteError
from refunc.ir.layout import described, key_of
from refunc.ir.nested import leaves, mapped
from refunc.ops import effects, functional_forms, traits
from refunc.ops.record import Call
from refunc.ops.traits import Trait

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
        self._drawn: dict[int, tuple[Hashable, Any, list[torch.Tensor]]] = {}

    def next_seed(self) -> int:
        seed = torch.default_generator.initial_seed()
        torch.default_generator.manual_seed((seed * 3 + 1) % _SEEDS)
        return seed

    def is_repeat(self, seed: int) -> bool:
        return seed in self._drawn and _torch.backward_number() is not None

    def keep(self, seed: int, op: OpOverload, call: Call, result: object) -> None:
        """The copies are dead code unless the op is repeated."""
        self._drawn[seed] = _key(op, call), _copied(result), _copied(_written(op, call))

    def repeated(self, seed: int, op: OpOverload, call: Call) -> object:
        key, result, values = self._drawn[seed]
        if key == _key(op, call) and op is aten.native_dropout.default:
            (p,), mask = leaves(call.args[1], (int, float)), result[1].clone()
            return aten.native_dropout_backward.default(call.args[0], mask, 0.0 if p == 1 else 1 / (1 - p)), mask
        if key != _key(op, call) or not (_torch.is_recomputing() or _ignores_values(op, call)):
            raise UnsupportedWriteError(
                f"a custom backward rewinds the generator to repeat {op}, which no graph can do. "
                "Save its result in the forward pass, or compute it from torch.rand."
            )
        written = [target.copy_(value) for target, value in zip(_written(op, call), values)]
        return written[0] if any(effects.signature(op).returns) else _copied(result)


def _copied(values: object) -> Any:
    return mapped(lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf, values)


def _written(op: OpOverload, call: Call) -> list[torch.Tensor]:
    named = effects.by_name(op, call.args, call.kwargs)
    return leaves([named.get(name) for name in effects.signature(op).written], torch.Tensor)


def _key(op: OpOverload, call: Call) -> Hashable:
    return op, key_of(described(call))


def _ignores_values(op: OpOverload, call: Call) -> bool:
    tensors = leaves(call, torch.Tensor)
    fills = functional_forms.overwritten_names(op) or traits.has(op, Trait.READS_SHAPE_ONLY)
    return not tensors or (len(tensors) == 1 and bool(fills))
