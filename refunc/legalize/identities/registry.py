"""How an identity is stated.

An identity gives its op's values up to rounding, for NaN, infinities, integers, booleans and empty tensors too.
Where it would not, it returns `NotImplemented`. It may call any op, even one that leads back to its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass

import torch
from torch import Tensor

from refunc import _torch
from refunc._torch import OpOverload
from refunc.decompose.table import Decomposition, name_of
from refunc.ir.nested import leaves, mapped
from refunc.legalize.identities.common import HALVES, cast, in_pieces
from refunc.ops import effects

Ops = OpOverload | _torch.OpOverloadPacket
IDENTITIES: dict[OpOverload, list[Identity]] = {}


@dataclass(frozen=True, eq=False)
class Rule:
    """A rewrite rule for an op, called as a decomposition is."""

    op: OpOverload
    function: Decomposition
    lossy: bool = False  # It loses more precision than another order of rounding does, or fails on NaN or infinities.
    in_half: bool = False  # It rounds to half precision between its steps, where the kernel keeps float32.
    values_only: bool = False  # Its gradient may differ from the op's, as at a tie, so it is only for a runtime.
    for_gradient: bool = False  # It spends calls on eager's gradient, so a runtime does without it.
    second_choice: bool = False  # Any other exact rule comes first, whatever it costs.
    from_torch: bool = False  # It is one of torch's decompositions.
    dtypes: Collection[torch.dtype] = ()  # If given, it only applies where an operand or a result has one of these.

    @property
    def __name__(self) -> str:
        return name_of(self.op, self.function).lstrip("_") + "_in_half" * self.in_half

    def serves(self, *, for_runtime: bool, approximate: bool = False, half: bool = False) -> bool:
        """`half` says that the caller has asked to compute in half precision."""
        if self.for_gradient if for_runtime else self.values_only:
            return False
        return approximate or not (self.lossy or (self.in_half and not half))

    def may_apply(self, dtypes: Set[torch.dtype]) -> bool:
        """To a call whose operands and results have these dtypes. It saves trying the rule."""
        needed = HALVES if self.in_half else self.dtypes
        return not (needed and dtypes.isdisjoint(needed))

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.function(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class Identity(Rule):
    """One of refunc's own rules. Its function gets every argument by position, with the defaults filled in."""

    result: bool = False  # Its function first gets the op's own result, for the shape and the dtype.
    any_dtype: bool = False  # It holds for complex tensors too.

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not self.any_dtype and any(map(_is_complex, leaves((args, kwargs), (Tensor, complex, torch.dtype)))):
            return NotImplemented
        spec = effects.signature(self.op)
        named = {**spec.defaults, **effects.by_name(self.op, args, kwargs)}
        own = [self.op(*args, **kwargs)] if self.result else []  # Nothing reads this call, so it reaches no graph.
        return self.function(*own, *(named[name] for name in spec.names))


def _is_complex(leaf: object) -> bool:
    return getattr(getattr(leaf, "dtype", leaf), "is_complex", True)


def identity(*ops: Ops, using: Sequence[object] = (), **traits: bool) -> Callable[[Decomposition], Decomposition]:
    """State an identity for these overloads, or for each one of a packet that writes nothing. See `Identity`.

    The function first gets what is in `using`, so that it can stand for several identities.
    """

    def register(function: Decomposition) -> Decomposition:
        bound = functools.partial(function, *using) if using else function
        for named in ops:
            for op in [named] if isinstance(named, OpOverload) else _torch.overloads(named):
                if not effects.signature(op).written:
                    IDENTITIES.setdefault(op, []).append(Identity(op, bound, dtypes=(), **traits))
        return function

    return register


def floating(
    *ops: Ops, using: Sequence[object] = (), result: bool = False, **traits: bool
) -> Callable[[Decomposition], Decomposition]:
    """State an identity of several steps on floats. Its function gets its tensors in the dtype to compute in.

    Kernels take such steps in float32 at least. Taking them in half precision is a second identity, `in_half`.
    """

    def register(function: Decomposition) -> Decomposition:
        @functools.wraps(function)
        def run(in_half: bool, is_pointwise: bool, results: Tensor | Sequence[Tensor], *args: object) -> object:
            dtype = leaves(results, Tensor)[0].dtype
            if not dtype.is_floating_point or (in_half and dtype not in HALVES):
                return NotImplemented
            wide = torch.float32 if dtype in HALVES and not in_half else dtype

            def converted(leaf: object) -> object:
                return cast(cast(leaf, dtype) if is_pointwise else leaf, wide) if isinstance(leaf, Tensor) else leaf

            values = function(*using, *[results][:result], *mapped(converted, args))
            if values is NotImplemented or isinstance(results, Tensor):
                return values if values is NotImplemented else cast(values, dtype)
            return tuple(cast(value, like.dtype) for value, like in zip(values, results))

        is_pointwise = isinstance(ops[0], OpOverload) and torch.Tag.pointwise in ops[0].tags
        for in_half in (False, True):
            identity(*ops, using=[in_half, is_pointwise], result=True, in_half=in_half, **traits)(run)
        return function

    return register


def tabulating(*ops: Ops, using: Sequence[object] = (), **traits: bool) -> Callable[[Decomposition], Decomposition]:
    """State an identity that builds a large table. Its function first gets `in_pieces`, or what stands in for that.

    The pieces need `slice` and `cat`, so building the table at once is a second identity.
    """

    def register(function: Decomposition) -> Decomposition:
        identity(*ops, using=[in_pieces, *using], **traits)(function)
        return identity(*ops, using=[lambda compute, cut, *_: compute(*cut), *using], second_choice=True, **traits)(
            function
        )

    return register
