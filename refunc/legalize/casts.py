"""The same call on other operands, for a backend that has the op but rejects its dtypes, numbers or broadcasting."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from refunc import _torch
from refunc._torch import OpOverload
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import same, same_shape
from refunc.legalize.calls import by_position, packets
from refunc.legalize.identities.common import (
    HALVES,
    as_tensor,
    aten,
    cast,
    common_dtype,
    fits,
    rounded,
    spread,
)
from refunc.legalize.identities.registry import Rule
from refunc.ops import effects

_COMPARISONS = packets("eq ne lt le gt ge")
# In half precision these read a second operand of one element at its own precision. All others round it first.
_SCALING = packets("mul div floor_divide")
_ARITHMETIC = packets("add sub mul div")
# Their operands are first brought to the dtype of the result.
_PROMOTING = (
    _ARITHMETIC
    | _SCALING
    | packets(
        "rsub pow maximum minimum fmax fmin remainder fmod atan2 hypot copysign bitwise_and bitwise_or "
        "bitwise_xor clamp clamp_min clamp_max where cat sum cumsum prod cumprod"
    )
)
_LOGICAL = packets("logical_and logical_or logical_xor logical_not")
# These only move or order values, so any dtype that holds the values will do.
_MOVING = _COMPARISONS | packets(
    "view reshape permute expand slice select unsqueeze squeeze cat flip repeat constant_pad_nd split_with_sizes clone "
    "index index_select gather embedding slice_scatter select_scatter where full maximum minimum amax amin argmax "
    "argmin topk sort"
)
# An overflow in a narrow integer is what is left of the result in a wide one.
_WRAPPING = packets("add sub mul neg abs sum cumsum mm bmm bitwise_and bitwise_or bitwise_xor index_put scatter_add")
_SELECTORS = ("condition", "mask", "index", "indices")
_VALUES = ("self", "other", "exponent")
_NUMBERS = (bool, int, float, torch.SymInt, torch.SymFloat)
# From an overload that takes a number to the one that takes a tensor.
_WITH_TENSORS = {
    "Scalar": "Tensor",
    "Scalar_Tensor": "Tensor",
    "Scalar_mode": "Tensor_mode",
    "Tensor_Scalar": "Tensor_Tensor",
}

Named = dict[str, object]


def promotions(op: OpOverload) -> list[Rule]:
    """Rules that spell out what the call does to its operands, and then call the op or another overload of it."""
    if op.namespace != "aten" or effects.is_random(op):
        return []
    packet, found = op.overloadpacket, list[Callable[[OpOverload, Named], object]]()
    if packet in _PROMOTING | _COMPARISONS | _LOGICAL or torch.Tag.pointwise in op.tags:
        found.append(_promoted)
    if _with_tensors(op) is not None:
        found += [_other_overload] * (packet in _ARITHMETIC) + [_numbers_as_tensors]
    if packet in _PROMOTING | _COMPARISONS | _LOGICAL and torch.Tag.pointwise in op.tags:
        found.append(_broadcast)
    return [_as_rule(op, rewrite) for rewrite in found]


def widenings(op: OpOverload) -> list[Rule]:
    """Rules that call the op in a wider dtype, where that gives the same."""
    applies = op.overloadpacket in _MOVING | _WRAPPING or _takes_any_float(op)
    if not applies or op in (aten._to_copy.default, aten.view.dtype) or effects.is_random(op):
        return []
    small = (torch.bool, torch.uint8, torch.int8, torch.int16)
    narrower = {_in_float32: (*HALVES, *small), _in_int32: small, _in_int64: (*small, torch.int32)}
    return [_as_rule(op, rewrite, dtypes) for rewrite, dtypes in narrower.items()]


def _takes_any_float(op: OpOverload) -> bool:
    """`grid_sampler_2d` rounds its coordinates, which shows."""
    return torch.Tag.core in op.tags and op.overloadpacket not in packets("as_strided empty_strided grid_sampler_2d")


def _as_rule(
    op: OpOverload, rewrite: Callable[[OpOverload, Named], object], dtypes: Collection[torch.dtype] = ()
) -> Rule:
    @functools.wraps(rewrite)
    def by_name(*args: object, **kwargs: object) -> object:
        return rewrite(op, effects.by_name(op, args, kwargs))

    return Rule(op, by_name, dtypes=dtypes)


def _called(op: OpOverload, named: Mapping[str, object]) -> Tensor:
    args, kwargs = by_position(op, named)
    return op(*args, **kwargs)


def _operands(named: Named) -> list[Tensor]:
    return leaves([value for name, value in named.items() if name not in _SELECTORS], Tensor)


def _converted(named: Named, convert: Callable[[Tensor], Tensor]) -> Named:
    def converted(leaf: object) -> object:
        return convert(leaf) if isinstance(leaf, Tensor) else leaf

    return {name: value if name in _SELECTORS else mapped(converted, value) for name, value in named.items()}


def _reads_scalar(op: OpOverload, named: Named, result: Tensor) -> bool:
    other = named.get("other")
    is_scalar = not isinstance(other, Tensor) or same(other.numel(), 1)
    return op.overloadpacket in _SCALING and result.dtype in HALVES and is_scalar


def _rounds_quotient(op: OpOverload, named: Named) -> bool:
    """Then one more rounding on the way may change the result by a whole step."""
    return op.overloadpacket is aten.floor_divide or bool(named.get("rounding_mode"))


def _computed_in(op: OpOverload, named: Named, result: Tensor) -> torch.dtype | None:
    """The dtype that type promotion gives the operands."""
    packet, operands = op.overloadpacket, _operands(named)
    if packet in _COMPARISONS:
        return common_dtype(named["self"], named["other"])  # type: ignore[arg-type]
    if packet in _LOGICAL:
        return torch.bool
    other = named.get("other")
    if _reads_scalar(op, named, result) and isinstance(other, Tensor) and other.dtype is not result.dtype:
        return torch.float32
    if packet in _PROMOTING:
        return result.dtype
    of_integers = len(operands) == 1 and not (operands[0].is_floating_point() or operands[0].is_complex())
    return result.dtype if of_integers and isinstance(result, Tensor) and result.is_floating_point() else None


def _promoted(op: OpOverload, named: Named) -> object:
    result = _called(op, named)
    dtype = _computed_in(op, named, result)
    if dtype is None or all(tensor.dtype is dtype for tensor in _operands(named)):
        return NotImplemented
    return cast(_called(op, _converted(named, lambda tensor: cast(tensor, dtype))), result.dtype)


def _with_tensors(op: OpOverload) -> OpOverload | None:
    """For an op of two operands, the overload that takes both as tensors."""
    if op.overloadpacket not in _PROMOTING | _COMPARISONS or torch.Tag.pointwise not in op.tags:
        return None
    overload = op.__name__.partition(".")[2]
    name = "Tensor_Tensor" if op is aten.pow.Scalar else _WITH_TENSORS.get(overload, overload)
    is_binary = effects.signature(op).names[1:2] in (("other",), ("exponent",))
    return getattr(op.overloadpacket, name, None) if is_binary else None


def _other_overload(op: OpOverload, named: Named) -> object:
    """Both `add.Tensor` and `add.Scalar` take a number."""
    if not isinstance(named["other"], _NUMBERS) or not isinstance(named["self"], Tensor):
        return NotImplemented
    other = _with_tensors(op)
    if other is op:
        other = getattr(op.overloadpacket, op.__name__.partition(".")[2].replace("Tensor", "Scalar"))
    assert other is not None
    return _called(other, named)


def _numbers_as_tensors(op: OpOverload, named: Named) -> object:
    names = effects.signature(op).names[:2]
    numbers = [named[name] for name in names if not isinstance(named[name], Tensor)]
    if not numbers or _is_root(op, named):
        return NotImplemented
    result, other = _called(op, named), _with_tensors(op)
    dtype = _computed_in(op, named, result)
    assert dtype is not None and other is not None
    if _reads_scalar(op, named, result) and (
        _rounds_quotient(op, named) or not _is_normal(named["other"], result.dtype)
    ):
        dtype = dtype if isinstance(named["other"], Tensor) else torch.float32
    tensors = {name: as_tensor(named[name], result, dtype) for name in names}  # type: ignore[arg-type]
    return cast(_called(other, named | tensors), result.dtype)


def _is_normal(number: object, dtype: torch.dtype) -> bool:
    limits = torch.finfo(dtype)
    return isinstance(number, int | float) and (number == 0 or limits.tiny <= abs(number) <= limits.max)


def _broadcast(op: OpOverload, named: Named) -> object:
    """Operands of one dtype, since the rank of a tensor has a say in type promotion."""
    result, tensors = _called(op, named), leaves(named, Tensor)
    if _rounds_quotient(op, named) and _reads_scalar(op, named, result):
        return NotImplemented
    shape = result.shape
    if (
        all(same_shape(tensor.shape, shape) for tensor in tensors)
        or len({tensor.dtype for tensor in _operands(named)}) > 1
    ):
        return NotImplemented
    return _called(op, mapped(lambda leaf: spread(leaf, shape) if isinstance(leaf, Tensor) else leaf, named))


def _are_numbers_in(dtype: torch.dtype, op: OpOverload, named: Named) -> bool:
    """Whether an integer or boolean dtype holds the numbers that take part as values."""
    valued = (argument.name for argument in _torch.schema(op).arguments if str(argument.type) in ("number", "Tensor"))
    numbers = [named[name] for name in valued if isinstance(named.get(name), _NUMBERS)]
    in_range = all(isinstance(n, int) and (n in (0, 1) if dtype is torch.bool else fits(n, dtype)) for n in numbers)
    return in_range and not isinstance(named.get("alpha"), bool)


def _is_root(op: OpOverload, named: Named) -> bool:
    """Some kernels take a root for this exponent, and that has another value at -inf."""
    return op is aten.pow.Tensor_Scalar and isinstance(named["exponent"], float) and abs(named["exponent"]) == 0.5


def _holds(wide: torch.dtype, narrow: torch.dtype, op: OpOverload, named: Named) -> bool:
    """Whether the call gives the same in the wider dtype."""
    packet = op.overloadpacket
    if narrow.is_floating_point or narrow.is_complex:
        return narrow in HALVES and wide is torch.float32 and not (_rounds_quotient(op, named) or _is_root(op, named))
    if not _are_numbers_in(narrow, op, named) or narrow.itemsize >= wide.itemsize:
        return False
    if wide.is_floating_point:
        return packet in _MOVING or (narrow is torch.bool and packet in (aten.add, aten.mul, aten.index_put))
    return packet in _MOVING or packet in _WRAPPING or (packet is aten.bitwise_not and narrow is not torch.bool)


def _widened_to(wide: torch.dtype, op: OpOverload, named: Named) -> object:
    asked = named.get("dtype")
    dtypes = {tensor.dtype for tensor in _operands(named)} | ({asked} if isinstance(asked, torch.dtype) else set())
    if not dtypes - {wide} or not all(_holds(wide, dtype, op, named) for dtype in dtypes - {wide}):
        return NotImplemented
    if len(dtypes) > 1 and (torch.Tag.pointwise in op.tags or not dtypes <= {*HALVES, wide}):
        return NotImplemented  # Promotion comes first.
    results = _called(op, named)
    named = _with_rounded_numbers(op, named, next(iter(dtypes - {wide})))
    found = _called(op, _converted(named, lambda tensor: cast(tensor, wide)) | ({"dtype": wide} if asked else {}))
    return _cast_like(found, results)


def _with_rounded_numbers(op: OpOverload, named: Named, dtype: torch.dtype) -> Named:
    if dtype not in HALVES or op.overloadpacket not in (_PROMOTING | _COMPARISONS) - _SCALING:
        return named
    return {name: rounded(value, dtype) if name in _VALUES else value for name, value in named.items()}


def _cast_like(found: Tensor, results: object) -> object:
    if isinstance(results, list | tuple):
        return [part if like is None else cast(part, like.dtype) for part, like in zip(found, results)]
    return cast(found, results.dtype) if isinstance(results, Tensor) else NotImplemented


def _in_float32(op: OpOverload, named: Named) -> object:
    return _widened_to(torch.float32, op, named)


def _in_int32(op: OpOverload, named: Named) -> object:
    return _widened_to(torch.int32, op, named)


def _in_int64(op: OpOverload, named: Named) -> object:
    return _widened_to(torch.int64, op, named)
