"""The rewrite rules that the options of `Legalize` allow."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from refunc import _torch
from refunc._torch import Args, OpOverload
from refunc.decompose.table import Decomposition
from refunc.ir.nested import leaves
from refunc.legalize.calls import packets
from refunc.legalize.catalog import Rule, rules_for
from refunc.legalize.detach import stops_gradients
from refunc.legalize.identities import Identity
from refunc.legalize.narrow_call import Dtypes, with_dtypes
from refunc.ops import traits

aten = torch.ops.aten
_BATCH_NORMS = (aten._native_batch_norm_legit_no_training.default,)
# Besides pointwise ops and views. None sums squares or counts positions, for which half precision is too little.
_SAFE_IN_HALF = packets(
    "_to_copy mm bmm mv cat full full_like zeros_like ones_like new_zeros new_ones new_full scalar_tensor empty "
    "new_empty lift_fresh_copy"
)
# A step of torch's decomposition overflows long before the result does.
_OVERFLOW_IN_HALF = packets("hardswish sinc soft_margin_loss softplus")


@dataclass(frozen=True)
class Rules:
    for_runtime: bool
    approximate: bool
    half: torch.dtype | None = None  # What stands for float32, if that is narrowed.

    def __call__(self, op: OpOverload) -> Sequence[Rule]:
        """Among equally cheap rules the first wins."""
        return _allowed(op, self)


@functools.cache
def _allowed(op: OpOverload, options: Rules) -> list[Rule]:
    if stops_gradients(op) and not options.for_runtime:
        return []
    rules = rules_for(op)
    if options.half:
        widening = [rule for rule in rules if _widens(rule)]
        rules = [*rules, *(_in_half(rule, options.half) for rule in widening if not rule.in_half)]
    allows = {"for_runtime": options.for_runtime, "approximate": options.approximate, "half": bool(options.half)}
    return [rule for rule in rules if rule.serves(**allows)]


def _widens(rule: Rule) -> bool:
    """A composite kernel leaves that to the ops that it calls. Most of refunc's own rules have a form in half."""
    if isinstance(rule, Identity):
        return rule.op in _BATCH_NORMS
    return rule.from_torch and not _torch.is_composite(rule.op)


def _in_half(rule: Rule, half: torch.dtype) -> Rule:
    """torch's decompositions compute in float32. A pointwise one does as well without, but for its rounding."""

    narrowed = without_wide_floats(rule.function, {torch.float32: half}, _is_safe_in_half)

    @functools.wraps(narrowed)
    def function(*args: object, **kwargs: object) -> object:
        is_half = any(tensor.dtype is half for tensor in leaves((args, kwargs), torch.Tensor))
        return narrowed(*args, **kwargs) if is_half else NotImplemented

    lossy = rule.lossy or rule.op.overloadpacket in _OVERFLOW_IN_HALF
    return dataclasses.replace(rule, function=function, in_half=True, lossy=lossy)


def _is_safe_in_half(ops: list[OpOverload]) -> bool:
    """A sum may come last, since it then overflows only where the result does."""
    steps = ops[:-1] if ops and ops[-1].overloadpacket in (aten.sum, aten.mean) else ops
    return all(op.is_view or op.overloadpacket in _SAFE_IN_HALF or traits.is_elementwise(op) for op in steps)


def without_wide_floats(
    decomposition: Decomposition, dtypes: Dtypes, may_call: Callable[[list[OpOverload]], bool] = lambda ops: True
) -> Decomposition:
    """The decomposition, which gets the narrow dtype wherever it asks for a wide one."""

    def narrowed(*args: object, **kwargs: object) -> object:
        with _Narrowing(dtypes) as mode:
            result = decomposition(*args, **kwargs)
        return result if may_call(mode.called) else NotImplemented

    narrowed.__name__ = getattr(decomposition, "__name__", "decomposition")
    return narrowed


class _Narrowing(_torch.TorchDispatchMode):
    def __init__(self, dtypes: Dtypes) -> None:
        super().__init__()
        self._dtypes, self.called = dtypes, list[OpOverload]()

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        args, named = with_dtypes((args, kwargs or {}), self._dtypes)
        is_cast = op in (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
        if is_cast and named.keys() <= {"dtype"} and [*args[1:], *named.values()] == [args[0].dtype]:
            return args[0]
        result = op(*args, **named)
        self.called += [op] if leaves(result, torch.Tensor) else []
        return result
