"""Steps that many identities take. Each calls one plain op, or none where none is needed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from refunc.ir.sizes import Int, known, same, same_shape

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)
Number: TypeAlias = Any  # Plain or symbolic. The stubs of torch do not cover arithmetic on such a union.
Operand: TypeAlias = Tensor | Number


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


def as_tensor(operand: Operand, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The operand in `dtype`, or in that of `like`. A number out of range overflows, as type promotion lets it."""
    dtype = dtype or like.dtype
    if isinstance(operand, Tensor):
        return cast(operand, dtype)
    if fits(operand, dtype):
        return filled(like, operand, dtype=dtype)
    return cast(filled(like, operand, dtype=torch.float64 if dtype.is_floating_point else torch.int64), dtype)


def promoted(a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    """Both as tensors of the dtype that they are compared or combined in."""
    like = a if isinstance(a, Tensor) else b
    assert isinstance(like, Tensor)
    dtype = common_dtype(a, b)
    return as_tensor(a, like, dtype), as_tensor(b, like, dtype)


def common_dtype(a: Operand, b: Operand) -> torch.dtype:
    """`torch.result_type`, which would fix the value of a symbolic number."""
    plain: dict[type, float] = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    return torch.result_type(*(plain.get(type(each), each) for each in (a, b)))  # type: ignore[arg-type]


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
    keeps_rows = same_shape(*([n for n in each if not same(n, 1)] for each in (x.shape, shape)))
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
    """A size that depends on the data may be 0."""
    return all(known(n > 0) or (isinstance(n, torch.SymInt) and bool(n.node.hint)) for n in x.shape)


def reduced_dims(x: Tensor, dims: Sequence[int] | int | None) -> list[int]:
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
