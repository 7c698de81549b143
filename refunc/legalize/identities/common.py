"""Steps that many identities take. Each calls one plain op, or none where none is needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from refunc import _torch
from refunc.ir.sizes import Int, example, known, same, same_shape

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)
Number: TypeAlias = Any  # Plain or symbolic. The stubs of torch do not cover arithmetic on such a union.
Operand: TypeAlias = Tensor | Number
Dims: TypeAlias = Sequence[int] | int | None
Split: TypeAlias = Callable[[Callable[..., Tensor], Sequence[Tensor], int, int], Tensor]  # As `in_pieces`.

_GROWTH, _MOST_PIECES = 4, 64


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else aten._to_copy.default(x, dtype=dtype)


def widened(x: Tensor) -> Tensor:
    """Kernels compute in float32 where they are given half precision."""
    return cast(x, torch.float32) if x.dtype in HALVES else x


def is_integer(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex() or x.dtype is torch.bool)


def filled(like: Tensor, value: Number, shape: Sequence[Int] = (), dtype: torch.dtype | None = None) -> Tensor:
    return aten.full.default(list(shape), value, dtype=dtype or like.dtype, device=like.device)


def fits(number: Number, dtype: torch.dtype) -> bool:
    """Whether `full` takes the number for this dtype."""
    if dtype is torch.bool or dtype.is_complex:
        return True
    if not isinstance(number, int | float):
        return dtype.itemsize >= 4
    if dtype.is_floating_point:
        return not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max
    return torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def rounded(number: Number, dtype: torch.dtype) -> Number:
    """What type promotion makes of a number. One that is out of range overflows."""
    if dtype is torch.bool or dtype.is_complex or not isinstance(number, int | float) or not math.isfinite(number):
        return number
    if not dtype.is_floating_point:
        least, bits = torch.iinfo(dtype).min, torch.iinfo(dtype).bits
        return (int(number) - least) % 2**bits + least
    limits = torch.finfo(dtype)
    step = max(2.0 ** (math.frexp(number)[1] - 1), limits.tiny) * limits.eps
    size = abs(round(number / step) * step)
    return math.copysign(size if size <= limits.max else math.inf, number)


def as_tensor(operand: Operand, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The operand in `dtype`, or in that of `like`."""
    dtype = dtype or like.dtype
    if isinstance(operand, Tensor):
        return cast(operand, dtype)
    if fits(operand, dtype):
        return filled(like, operand, dtype=dtype)
    if isinstance(operand, int | float):
        return filled(like, rounded(operand, dtype), dtype=dtype)
    return cast(filled(like, operand, dtype=torch.float32 if dtype.is_floating_point else torch.int64), dtype)


def promoted(a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    """Both as tensors of the dtype that they are compared or combined in."""
    like = a if isinstance(a, Tensor) else b
    assert isinstance(like, Tensor)
    dtype = common_dtype(a, b)
    return as_tensor(a, like, dtype), as_tensor(b, like, dtype)


def common_dtype(a: Operand, b: Operand) -> torch.dtype:
    """`torch.result_type`, which would fix the value of a symbolic number."""
    plain: dict[type, float] = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    return torch.result_type(*(plain.get(type(operand), operand) for operand in (a, b)))  # type: ignore[arg-type]


def choose(condition: Tensor, yes: Operand, no: Operand) -> Tensor:
    return aten.where.self(condition, *promoted(yes, no))


def truth(x: Tensor) -> Tensor:
    return cast(x, torch.bool)


def positions(like: Tensor, count: Int, trailing: int = 0) -> Tensor:
    """0, 1, 2 and so on, before this many dimensions of size 1."""
    numbers = aten.arange.start_step(0, count, 1, dtype=torch.int64, device=like.device)
    return shaped(numbers, [count, *[1] * trailing])


def shaped(x: Tensor, shape: Sequence[Int]) -> Tensor:
    if same_shape(x.shape, shape):
        return x
    keeps_rows = same_shape(*([n for n in sizes if not same(n, 1)] for sizes in (x.shape, shape)))
    return (aten.view if keeps_rows else aten.reshape).default(x, list(shape))


def spread(x: Tensor, shape: Sequence[Int]) -> Tensor:
    return x if same_shape(x.shape, shape) else aten.expand.default(x, list(shape))


def moved(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.dim()))
    order.insert(target % x.dim(), order.pop(source))
    return x if order == sorted(order) else aten.permute.default(x, order)


def along(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return aten.index.Tensor(x, [*[None] * (dim % x.dim()), index])


def resized(shape: Sequence[Int], dim: int, *sizes: Int) -> list[Int]:
    """The shape with these sizes in the place of one."""
    dim %= len(shape)
    return [*shape[:dim], *sizes, *shape[dim + 1 :]]


def is_empty(x: Tensor) -> bool:
    return any(same(n, 0) for n in x.shape)


def has_elements(x: Tensor) -> bool:
    """In the example. A size that depends on the data may be 0."""
    return all(known(n > 0) or (isinstance(n, torch.SymInt) and bool(n.node.hint)) for n in x.shape)


def may_be_zero(n: Int) -> bool:
    """torch traces as if a dynamic size were at least 2, and forgets whether the caller has allowed 0."""
    if isinstance(n, int) or not known(n > 0):
        return not known(n > 0)
    shape_env, size = n.node.shape_env, n.node.expr
    unchecked = (symbol for symbol in size.free_symbols if shape_env.var_to_range[symbol].lower <= 2)
    return not all(_torch.always_holds(shape_env, size.subs(symbol, 0) > 0) for symbol in unchecked)


def padded(x: Tensor, before: Sequence[Int], after: Sequence[Int], value: Number = 0) -> Tensor:
    """In its last dimensions."""
    pads = [n for pair in zip(before[::-1], after[::-1]) for n in pair]
    return x if all(same(n, 0) for n in pads) else aten.constant_pad_nd.default(x, pads, value)


def never_empty(x: Tensor, dims: Dims, neutral: Number) -> Tensor:
    """With one more element in each of these dimensions that may have none, for a reduction that needs one."""
    dims = reduced_dims(x, dims)
    return padded(x, [0] * x.dim(), [int(dim in dims and may_be_zero(n)) for dim, n in enumerate(x.shape)], neutral)


def greatest(x: Tensor, dims: Dims) -> Tensor:
    """`amax` that keeps its dimensions, and takes empty ones."""
    return aten.amax.default(never_empty(x, dims, extreme(x.dtype, largest=False)), reduced_dims(x, dims), True)


def cropped(x: Tensor, shape: Sequence[Int]) -> Tensor:
    """In its last dimensions."""
    for dim, size in enumerate(shape, x.dim() - len(shape)):
        x = x if same(x.shape[dim], size) else aten.slice.Tensor(x, dim, 0, size)
    return x


def count_of(x: Tensor, dims: Dims) -> Int:
    return math.prod(x.shape[dim] for dim in reduced_dims(x, dims))


def pieces_for(elements: Int, *tensors: Tensor) -> int:
    """Into how many pieces an intermediate must go, for each to stay within a few times the largest of the tensors."""
    return -(-example(elements) // (_GROWTH * max(64, *(example(tensor.numel()) for tensor in tensors))))


def in_pieces(compute: Callable[..., Tensor], cut: Sequence[Tensor], dim: int, count: int) -> Tensor:
    """`compute(*cut)`, on about this many slices of a static dimension, one after the other."""
    size = cut[0].shape[dim]
    if not isinstance(size, int) or min(size, count) <= 1:
        return compute(*cut)
    step = max(size // count, -(-size // _MOST_PIECES))
    pieces = ([aten.slice.Tensor(x, dim, start, start + step) for x in cut] for start in range(0, size, step))
    return aten.cat.default([compute(*piece) for piece in pieces], dim)


def reduced_dims(x: Tensor, dims: Dims) -> list[int]:
    """None and an empty list both mean all."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.dim() for dim in dims) if dims and x.dim() else list(range(x.dim()))


def extreme(dtype: torch.dtype, largest: bool) -> Number:
    if dtype is torch.bool:
        return largest
    if dtype.is_floating_point:
        return math.inf if largest else -math.inf
    return torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


def reversed_order(x: Tensor) -> Tensor:
    """Values that sort the other way round. It is its own inverse, and overflows for no integer."""
    return aten.neg.default(x) if x.is_floating_point() else aten.bitwise_not.default(x)
