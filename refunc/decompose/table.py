"""Decomposition tables: reading one, calling a decomposition, and checking what it returns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from refunc import _torch
from refunc._torch import OpOverload
from refunc.decompose.fragments import Fragment
from refunc.errors import DecompositionError, InputError, Unsupported
from refunc.ir.fakes import share_storage
from refunc.ir.layout import Info, Layout, described, layout_of
from refunc.ir.nested import leaves, mapped
from refunc.ir.overlap import may_overlap_itself
from refunc.ir.sizes import same_shape
from refunc.ops import effects

Decomposition = Callable[..., Any]
Operator = OpOverload | _torch.HigherOrderOperator
Table = Mapping[Any, Decomposition]


def read_table(table: Table | None) -> dict[Operator, Decomposition]:
    """The table with one key per overload. A decomposition for an overload wins over one for its packet."""
    if table is None:
        return {}
    if not isinstance(table, Mapping):
        raise InputError(f"a decomposition table maps ops to functions; got {type(table).__name__}")
    packets: dict[Operator, Decomposition] = {}
    exact: dict[Operator, Decomposition] = {}
    for key, decomp in table.items():
        if not callable(decomp):
            raise InputError(f"the table's value for {key} is not a function; got {type(decomp).__name__}")
        if (op := operator_of(key)) is not None:
            exact[op] = decomp
        elif isinstance(key, _torch.OpOverloadPacket):
            packets.update({op: decomp for op in _torch.overloads(key) if not effects.signature(op).outs})
        elif not isinstance(key, _torch.OperatorBase):  # LiteRT adds a bare one, so that its table is not empty.
            raise InputError(f"the table key {key!r} is not an operator. Use one such as torch.ops.aten.silu.default.")
    return packets | exact


def is_key(key: object) -> bool:
    return operator_of(key) is not None or isinstance(key, _torch.OpOverloadPacket)


def operator_of(target: object) -> Operator | None:
    """The key under which a table would hold a decomposition for this target."""
    return target if isinstance(target, _torch.HigherOrderOperator) else _torch.aten_op(target)


def is_stock(op: Operator, decomp: Decomposition) -> bool:
    return isinstance(op, OpOverload) and _torch.is_stock_decomp(op, decomp)


def name_of(op: Operator, decomp: Decomposition) -> str:
    if isinstance(decomp, functools.partial):
        return "composite kernel" if is_stock(op, decomp) else name_of(op, decomp.func)
    return getattr(decomp, "__name__", type(decomp).__name__)


def failure(op: Operator, decomp: Decomposition, reason: object) -> DecompositionError:
    return DecompositionError(f"the decomposition `{name_of(op, decomp)}` for {op} cannot be used\n  {reason}")


def as_write(op: OpOverload, decomp: Decomposition) -> Decomposition:
    """A decomposition for an op that writes: whatever it returns for a written argument ends up there."""
    spec = effects.signature(op)

    def writing(*args: object, **kwargs: object) -> object:
        result = decomp(*args, **kwargs)
        if result is NotImplemented or not any(spec.returns):
            return result
        named = effects.by_name(op, args, kwargs)
        results = [result] if len(spec.returns) == 1 else list(result)
        for index, name in enumerate(spec.returns):
            if name is not None:
                if torch.is_tensor(results[index]) and not share_storage(results[index], named[name]):
                    if fault := _misfit(described(results[index]), described(named[name])):
                        raise Unsupported(fault)
                    torch.ops.aten.copy_.default(named[name], results[index])
                results[index] = named[name]
        return results[0] if len(results) == 1 else tuple(results)

    return writing


def on_dense_arguments(decomp: Decomposition) -> Decomposition:
    """The decomposition, on copies of the arguments whose elements repeat."""

    def spread(leaf: object) -> object:
        return leaf.clone() if isinstance(leaf, torch.Tensor) and may_overlap_itself(layout_of(leaf)) else leaf

    return lambda *args, **kwargs: decomp(*mapped(spread, args), **mapped(spread, kwargs))


def misfit(fragment: Fragment, expected: Info, used: Container[object] | None) -> str | None:
    """Why the decomposition's result cannot stand for the op's. `used` limits which of several results count."""
    return _misfit(fragment.result, expected, used, any_size=fragment.data_dependent)


def _misfit(
    actual: Info, expected: Info, used: Container[object] | None = None, *, any_size: bool = False
) -> str | None:
    if actual is expected:
        return None
    if isinstance(expected, list | tuple):
        if not isinstance(actual, list | tuple) or len(actual) != len(expected):
            return f"It returns {_summary(actual)}, but the op returns {len(expected)} results."
        pairs = (pair for index, pair in enumerate(zip(actual, expected)) if used is None or index in used)
        return next(filter(None, (_misfit(*pair, any_size=any_size) for pair in pairs)), None)
    return _tensor_misfit(actual, expected, any_size) if isinstance(expected, Layout) else None


def _tensor_misfit(actual: Info, expected: Layout, any_size: bool) -> str | None:
    if not isinstance(actual, Layout):
        return f"It returns {_summary(actual)}, but the op returns a tensor."
    if actual.rank != expected.rank or not (any_size or same_shape(actual.example.size, expected.example.size)):
        return f"It returns the shape {list(actual.size)}, but the op gives {list(expected.size)}."
    for field in ("dtype", "device"):
        if getattr(actual, field) != getattr(expected, field):
            return f"It returns the {field} {getattr(actual, field)}, but the op gives {getattr(expected, field)}."
    return None


def _summary(result: Info) -> str:
    if isinstance(result, list | tuple):
        return f"{len(result)} results"
    return "one tensor" if leaves(result, Layout) else repr(result)
