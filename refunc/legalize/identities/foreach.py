"""The ops on lists of tensors that optimizers call, as one call for each tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from refunc.legalize.identities.common import Operand, aten, promoted
from refunc.legalize.identities.registry import identity

_LIKE_THEIR_OPS = """
    abs ceil clamp_max clamp_min cos div erf exp expm1 floor lerp log log1p mul neg pow reciprocal round rsqrt sigmoid
    sign sin sqrt tanh trunc
"""


def _added(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, b, alpha=1: op(a, b, alpha=alpha)


def _scaled(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, a, b, value: op(x, a, b, value=value)


def _copy(target: Tensor, source: Operand, _: bool) -> Tensor:
    return aten.copy.default(target, source)


def _register(name: str, call: Callable[..., Tensor], overloads: Sequence[str] = ()) -> None:
    packet = getattr(aten, f"_foreach_{name}")

    @identity(*[getattr(packet, overload) for overload in overloads] or [packet], any_dtype=True)
    def _one_by_one(*args: object) -> list[Tensor]:
        count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
        return [call(*row) for row in zip(*(arg if isinstance(arg, list | tuple) else [arg] * count for arg in args))]


for _name in _LIKE_THEIR_OPS.split():
    _register(_name, getattr(torch, _name))
_register("add", _added(torch.add))
_register("sub", _added(torch.sub))
_register("addcmul", _scaled(torch.addcmul), ("Scalar", "ScalarList"))
_register("addcdiv", _scaled(torch.addcdiv), ("Scalar", "ScalarList"))
_register("maximum", lambda a, b: torch.maximum(*promoted(a, b)))
_register("minimum", lambda a, b: torch.minimum(*promoted(a, b)))
_register("norm", lambda x, order, dtype: torch.linalg.vector_norm(x, order, dtype=dtype))
_register("zero", torch.zeros_like)
_register("copy", _copy)
