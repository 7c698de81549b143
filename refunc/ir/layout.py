"""Where a tensor's elements lie, as plain data. Nothing here adds a shape guard."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import torch

from refunc import _torch
from refunc.ir.nested import mapped
from refunc.ir.sizes import SYMBOLIC, Int, Symbolic, depends_on_data, example, same, same_shape, simplified


def key_of(value: object) -> Hashable:
    """A cache key that tells 1, 1.0 and True apart, and 0.0 from -0.0, and takes SymInts."""
    kind: Hashable = id(type(value))
    if type(value) is int or type(value) is Layout or value is None:
        return value
    if type(value) is float:
        return kind, repr(value)
    if isinstance(value, (list, tuple)):
        return tuple([key_of(item) for item in value])
    if isinstance(value, dict):
        return tuple([(name, key_of(item)) for name, item in value.items()])
    if isinstance(value, SYMBOLIC):
        return kind, value.node.expr
    if isinstance(value, complex | bool | slice | float):
        return kind, repr(value)
    return value if isinstance(value, Hashable) and not torch.is_tensor(value) else (kind, id(value))


@dataclass(frozen=True, eq=False)
class Layout:
    """A tensor without its data. Build one with `layout` or `layout_of`, which share equal ones."""

    size: tuple[Int, ...]
    stride: tuple[Int, ...]
    offset: Int
    dtype: torch.dtype
    device: torch.device
    conj: bool = False
    neg: bool = False
    opaque: torch.Tensor | None = field(default=None, repr=False)  # A sparse or nested tensor, kept whole.

    @cached_property
    def _key(self) -> Hashable:
        return key_of((self.size, self.stride, self.offset, self.dtype, self.device, self.bits, self.opaque))

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self._key == other._key)

    @property
    def bits(self) -> tuple[bool, bool]:
        return self.conj, self.neg

    @property
    def rank(self) -> int:
        return len(self.size)

    @cached_property
    def static(self) -> bool:
        return all(type(n) is int for n in (*self.size, *self.stride, self.offset))

    @property
    def depends_on_data(self) -> bool:
        return not self.static and any(map(depends_on_data, (*self.size, *self.stride, self.offset)))

    @cached_property
    def numel(self) -> Int:
        return math.prod(self.size)

    @cached_property
    def empty(self) -> bool:
        return any(same(n, 0) for n in self.size)

    @cached_property
    def span(self) -> Int:
        """The distance from the first element to one past the last."""
        return 0 if self.empty else 1 + sum((n - 1) * step for n, step in zip(self.size, self.stride))

    @cached_property
    def long_dims(self) -> tuple[int, ...]:
        """The dimensions whose strides matter."""
        return () if self.empty else tuple(d for d, n in enumerate(self.size) if not same(n, 1))

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The dimensions from outermost to innermost in memory."""
        by_stride = iter(sorted(self.long_dims, key=lambda d: -example(self.stride[d])))
        return tuple(next(by_stride) if d in self.long_dims else d for d in range(self.rank))

    @cached_property
    def dense(self) -> Layout:
        """The layout of a fresh copy that keeps the order of the dimensions."""
        packed = self.packed(self.order)
        if self.same_strides(packed):
            return layout(self.size, self.stride, 0, self.dtype, self.device)
        return packed

    @cached_property
    def contiguous(self) -> Layout:
        return self.packed(range(self.rank))

    @cached_property
    def is_dense(self) -> bool:
        return self.same_strides(self.dense)

    @cached_property
    def is_contiguous(self) -> bool:
        return self.same_strides(self.contiguous)

    @cached_property
    def example(self) -> Layout:
        if self.static:
            return self
        return self.at(list(map(example, self.size)), list(map(example, self.stride)), example(self.offset))

    def packed(self, order: Sequence[int]) -> Layout:
        stride: list[Int] = [1] * self.rank
        step: Int = 1
        for dim in reversed(order):
            stride[dim] = step
            step = step * (self.size[dim] or 1 if type(self.size[dim]) is int else self.size[dim])
        return layout(self.size, stride, 0, self.dtype, self.device)

    def at(self, size: Sequence[Int], stride: Sequence[Int], offset: Int) -> Layout:
        """Other elements of the same storage."""
        return layout(size, stride, offset, self.dtype, self.device, self.conj, self.neg)

    def fresh(self, size: Sequence[Int], dtype: torch.dtype | None = None) -> Layout:
        """A new contiguous tensor on the same device."""
        return layout(size, [0] * len(size), 0, dtype or self.dtype, self.device).contiguous

    def same_strides(self, other: Layout) -> bool:
        return self is other or all(same(self.stride[d], other.stride[d]) for d in self.long_dims)

    def same_elements(self, other: Layout) -> bool:
        """Whether, in one storage, the two are the same tensor."""
        return self is other or (
            self.dtype == other.dtype
            and self.bits == other.bits
            and same_shape(self.size, other.size)
            and self.same_strides(other)
            and same(self.offset, other.offset)
        )


# What a node or a call gives, with a Layout in place of each tensor. A module is a subgraph.
Info: TypeAlias = (
    "Layout | Symbolic | int | float | complex | torch.nn.Module | Sequence[Info] | dict[str, Info] | None"
)

_shared = functools.lru_cache(maxsize=1 << 14)(Layout)


def layout(
    size: Sequence[Int],
    stride: Sequence[Int],
    offset: Int,
    dtype: torch.dtype,
    device: torch.device,
    conj: bool = False,
    neg: bool = False,
) -> Layout:
    try:
        return _shared(tuple(size), tuple(stride), offset, dtype, device, conj, neg)
    except TypeError:  # SymInts do not hash.
        size, stride = tuple(map(simplified, size)), tuple(map(simplified, stride))
        return Layout(size, stride, simplified(offset), dtype, device, conj, neg)


def layout_of(tensor: torch.Tensor) -> Layout:
    device = tensor.fake_device if isinstance(tensor, _torch.FakeTensor) else tensor.device
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        size = () if tensor.is_nested else tuple(tensor.shape)
        return Layout(size, (0,) * len(size), 0, tensor.dtype, device, opaque=tensor)
    offset = tensor.storage_offset()
    return layout(tensor.shape, tensor.stride(), offset, tensor.dtype, device, tensor.is_conj(), tensor.is_neg())


def described(value: object) -> Any:
    """The value with a Layout in place of each tensor."""
    if isinstance(value, torch.Tensor):
        return layout_of(value)
    return mapped(lambda leaf: layout_of(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)
