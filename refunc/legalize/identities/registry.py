"""How an identity is stated.

An identity gives its op's values up to rounding, for NaN, infinities, integers, booleans and empty tensors too.
Where it would not, it returns `NotImplemented`. It may call any op, even one that leads back to its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from refunc import _torch
from refunc._torch import OpOverload
from refunc.decompose.fragments import Origin
from refunc.decompose.table import Entry
from refunc.ir.nested import leaves, mapped
from refunc.legalize.identities.common import HALVES, cast
from refunc.ops import effects

Ops = OpOverload | _torch.OpOverloadPacket
IDENTITIES: dict[OpOverload, list[Identity]] = {}


@dataclass(frozen=True, eq=False)
class Identity:
    """Called as a table entry is. Its function gets every argument by position, with the defaults filled in."""

    op: OpOverload
    function: Entry
    lossy: bool = False  # It loses more precision than another order of rounding does.
    values_only: bool = False  # Its gradient may differ from the op's, as at a tie, so it is only for a runtime.
    for_gradient: bool = False  # It spends calls on eager's gradient, so a runtime does without it.
    result: bool = False  # Its function first gets the op's own result, for the shape and the dtype.
    any_dtype: bool = False  # It holds for complex tensors too.

    @property
    def __name__(self) -> str:
        return self.function.__name__.lstrip("_")

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not self.any_dtype and any(map(_is_complex, leaves((args, kwargs), (Tensor, complex, torch.dtype)))):
            return NotImplemented
        spec = effects.signature(self.op)
        named = {**spec.defaults, **effects.by_name(self.op, args, kwargs)}
        own = [self.op(*args, **kwargs)] if self.result else []  # Nothing reads this call, so it reaches no graph.
        return self.function(*own, *(named[name] for name in spec.names))


def lossy_identities() -> set[Origin]:
    """As `meta["decomposed_from"]` names them."""
    return {Origin(str(op), each.__name__) for op, group in IDENTITIES.items() for each in group if each.lossy}


def _is_complex(leaf: object) -> bool:
    return getattr(getattr(leaf, "dtype", leaf), "is_complex", True)


def identity(*ops: Ops, **traits: bool) -> Callable[[Entry], Entry]:
    """State an identity for these overloads, or for each one of a packet that writes nothing. See `Identity`."""

    def register(function: Entry) -> Entry:
        for each in ops:
            for op in [each] if isinstance(each, OpOverload) else _torch.overloads(each):
                if not effects.signature(op).written:
                    IDENTITIES.setdefault(op, []).append(Identity(op, function, **traits))
        return function

    return register


def floating(
    *ops: Ops, lossy: bool = False, values_only: bool = False, for_gradient: bool = False
) -> Callable[[Entry], Entry]:
    """State an identity of several steps on floats. Its function gets its tensors in the dtype of the result.

    Kernels take such steps in float32 at least. Taking them in half precision is a second, lossy identity,
    unless the first is only there to be exact in its gradient.
    """

    def register(function: Entry) -> Entry:
        def computed(widened: bool) -> Entry:
            @functools.wraps(function)
            def run(result: Tensor, *args: object) -> object:
                is_half = result.dtype in HALVES
                if not (result.is_floating_point() and (widened or is_half)):
                    return NotImplemented
                dtype = torch.float32 if widened and is_half else result.dtype
                value = function(*mapped(lambda each: cast(each, dtype) if torch.is_tensor(each) else each, args))
                return value if value is NotImplemented else cast(value, result.dtype)

            run.__name__ += "" if widened else "_in_half"
            return run

        traits = {"values_only": values_only, "for_gradient": for_gradient, "result": True}
        identity(*ops, lossy=lossy, **traits)(computed(widened=True))
        if not for_gradient:
            identity(*ops, lossy=True, **traits)(computed(widened=False))
        return function

    return register
