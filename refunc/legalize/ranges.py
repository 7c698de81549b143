"""Whether numbers and tensors fit a narrower dtype, and what stands for the sentinels among those that do not."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, cast

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from refunc import _torch
from refunc._torch import Kwargs, OpOverload
from refunc.errors import Unsupported
from refunc.ir.sizes import Int, depends_on_data, example
from refunc.legalize.calls import packets

aten = torch.ops.aten
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)
_HUGE = 1e9  # Models write minus this, or less, where they mean minus infinity.
_CLAMPS = packets("clamp clamp_min clamp_max clip hardtanh")
COMPARISONS = packets("eq ne lt le gt ge")
FILLS = packets("masked_fill where full full_like new_full fill scalar_tensor constant_pad_nd index_fill scatter")
LEFT_SHIFTS = packets("__lshift__ bitwise_left_shift")
_FACTORS = packets("mul div true_divide")  # Kernels read such a number in float32 at least.
_SUMS = packets("add sub rsub")


def limits(dtype: torch.dtype) -> Any:
    return torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)


def does_not_fit(what: str, dtype: torch.dtype) -> Unsupported:
    bounds = limits(dtype)
    return Unsupported(
        f"{what} does not fit {dtype}, which holds {bounds.min} to {bounds.max}. Leave that dtype out of `narrow`; "
        "or, if the number only stands for an extreme, write it as the `min` or `max` of its own dtype."
    )


def fitted_number(op: OpOverload, number: float, wide: torch.dtype, narrow: torch.dtype) -> float:
    """An argument of a call that computed in `wide`."""
    packet, bounds = op.overloadpacket, limits(narrow)
    if narrow.is_floating_point and packet in _CLAMPS | _SUMS and 0 < abs(number) < bounds.tiny * bounds.eps:
        return math.copysign(bounds.tiny * bounds.eps, number)  # An epsilon is there so as not to be zero.
    if bounds.min <= number <= bounds.max or not math.isfinite(number):
        return number
    is_extreme = number in (limits(wide).min, limits(wide).max)
    if narrow.is_floating_point and packet in _FACTORS and not is_extreme:
        return number
    if not (packet in _CLAMPS or _is_sentinel(packet, number, is_extreme, narrow)):
        raise does_not_fit(f"The number {number}", narrow)
    return bounds.max if number > 0 else bounds.min


def _is_sentinel(packet: object, number: float, is_extreme: bool, narrow: torch.dtype) -> bool:
    if not narrow.is_floating_point:
        return is_extreme and packet in FILLS | COMPARISONS
    return is_extreme or packet in COMPARISONS or (packet in FILLS | _SUMS and abs(number) >= _HUGE)


def fitted_tensor(tensor: Tensor, narrow: torch.dtype, *, saturate: bool = True) -> Tensor:
    """A copy in the narrower dtype. Without `saturate` an integer sentinel does not fit, as in an input's cast."""
    values, bounds, wide = tensor.detach(), limits(narrow), limits(tensor.dtype)
    if not len(outside := misfits(values, narrow)):
        return values.to(narrow)
    sentinels = (outside == wide.min) | (outside == wide.max)
    sentinels = sentinels | (outside <= -_HUGE) if narrow.is_floating_point else sentinels & saturate
    if len(others := outside[~sentinels]):
        raise does_not_fit(f"Its element {others[0].item()}", narrow)
    return values.clamp(bounds.min, bounds.max).where(values.isfinite(), values).to(narrow)


def misfits(values: Tensor, narrow: torch.dtype) -> Tensor:
    """The finite elements that are out of the dtype's range."""
    bounds = limits(narrow)
    if not _has_numbers(values) or all(bounds.min <= end.item() <= bounds.max for end in values.aminmax()):
        return torch.empty(0)
    return values[((values < bounds.min) | (values > bounds.max)) & values.isfinite()]


def _has_numbers(tensor: Tensor) -> bool:
    return not (tensor.is_meta or _torch.is_fake(tensor)) and tensor.layout is torch.strided and tensor.numel() > 0


_MOVES = packets("_to_copy clone repeat flip neg abs lift_fresh_copy index_select gather index")
_Bound = tuple[tuple[str, ...], Callable[..., Int | None]]
_BOUNDS: dict[object, _Bound] = {
    **dict.fromkeys(_MOVES, (("self",), abs)),
    **dict.fromkeys(_SUMS, (("self", "other"), operator.add)),
    **dict.fromkeys(
        LEFT_SHIFTS,
        (("self", "other"), lambda value, places: value * 2**places if type(places) is int and places < 64 else None),
    ),
    aten.mul: (("self", "other"), operator.mul),
    aten.pow: (("self", "exponent"), lambda base, power: base**power if type(power) is int and power < 64 else None),
    aten.full: (("fill_value",), abs),
    aten.arange: (("start", "end"), lambda start, end: torch.sym_max(start, end - 1)),
}


class Bounds:
    """How large the integers get that follow from constants and sizes alone. Of the others nothing is known.

    What holds only for some values of a dynamic size is added to `assumed`.
    """

    def __init__(self, assumed: list[sympy.Basic]) -> None:
        self.assumed, self._checked = assumed, set[sympy.Basic]()
        self.magnitudes: dict[Node, Int | None] = {}

    def note_constant(self, node: Node, tensor: Tensor | None) -> None:
        """None stands for state. A constant that holds a sentinel has no bound either."""
        self.magnitudes[node] = None
        if tensor is not None and tensor.dtype in INTEGERS and _has_numbers(tensor):
            largest = max(abs(int(end)) for end in tensor.aminmax())
            self.magnitudes[node] = largest if largest < limits(tensor.dtype).max else None

    def note_call(self, node: Node, op: OpOverload, values: Mapping[str, object], *, is_narrowed: bool) -> None:
        """`values` are the arguments that take part as such."""
        dtype = node.meta["val"].dtype
        if dtype not in INTEGERS and not (is_narrowed and (op.is_view or op.overloadpacket in (*_MOVES, aten.arange))):
            return
        given = {"start": 0} | {name: self._magnitude(value, dtype) for name, value in values.items()}
        names, bound = _BOUNDS[aten.clone] if op.is_view else _BOUNDS.get(op.overloadpacket, (("",), abs))
        known = [given.get(name) for name in names]
        result = None if any(size is None for size in known) else bound(*known)
        self.magnitudes[node] = result if dtype in INTEGERS else None
        for size in (result, *given.values()) if is_narrowed else ():
            self.require(size, dtype, "A value")

    def _magnitude(self, value: object, dtype: torch.dtype) -> Int | None:
        if isinstance(value, Node):
            size = value.meta.get("val")
            return abs(cast(int, size)) if isinstance(size, int | torch.SymInt) else self.magnitudes.get(value)
        return abs(value) if type(value) is int and abs(value) < limits(dtype).max else None

    def require(self, size: Int | None, dtype: torch.dtype, what: str) -> None:
        if size is None or depends_on_data(size):
            return
        largest = int(limits(dtype).max)
        if example(size) > largest:
            raise does_not_fit(f"{what}, {example(size)},", dtype)
        if isinstance(size, torch.SymInt) and (condition := sympy.Le(size.node.expr, largest)) not in self._checked:
            self._checked.add(condition)
            self.assumed += [] if _torch.always_holds(size.node.shape_env, condition) else [condition]

    def fitted_slice(self, named: Kwargs, dtype: torch.dtype) -> dict[str, int]:
        """An end beyond the dtype's range means "all of it", and so does the dtype's own if the size fits."""
        bounds = limits(dtype)
        ends = {name: named[name] for name in ("start", "end") if type(named.get(name)) is int}
        fitted = {name: min(max(end, bounds.min), bounds.max) for name, end in ends.items()}
        if fitted == ends:
            return {}
        self.require(named["self"].meta["val"].shape[named.get("dim", 0)], dtype, "The size")
        return fitted
