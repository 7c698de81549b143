"""Decomposition tables: reading one, calling an entry, and checking what it returns."""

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

Entry = Callable[..., Any]
Operator = OpOverload | _torch.HigherOrderOperator
Table = Mapping[Any, Entry]


def read_table(table: Table | None) -> dict[Operator, Entry]:
    """The table with one key per overload. An entry for an overload wins over one for its packet."""
    if table is None:
        return {}
    if not isinstance(table, Mapping):
        raise InputError(f"a decomposition table maps ops to functions; got {type(table).__name__}")
    packets: dict[Operator, Entry] = {}
    exact: dict[Operator, Entry] = {}
    for key, entry in table.items():
        if not callable(entry):
            raise InputError(f"the table entry for {key} is not a function; got {type(entry).__name__}")
        if (op := operator_of(key)) is not None:
            exact[op] = entry
        elif isinstance(key, _torch.OpOverloadPacket):
            packets.update({op: entry for op in _torch.overloads(key) if not effects.signature(op).outs})
        else:
            raise InputError(f"the table key {key!r} is not an operator. Use one such as torch.ops.aten.silu.default.")
    return packets | exact


def operator_of(target: object) -> Operator | None:
    """The key under which a table would hold an entry for this target."""
    return target if isinstance(target, _torch.HigherOrderOperator) else _torch.aten_op(target)


def is_stock(op: Operator, entry: Entry) -> bool:
    return isinstance(op, OpOverload) and _torch.is_stock_entry(op, entry)


def name_of(op: Operator, entry: Entry) -> str:
    if isinstance(entry, functools.partial):
        return "composite kernel" if is_stock(op, entry) else name_of(op, entry.func)
    return getattr(entry, "__name__", type(entry).__name__)


def failure(op: Operator, entry: Entry, reason: object) -> DecompositionError:
    return DecompositionError(f"the table entry `{name_of(op, entry)}` for {op} cannot be used\n  {reason}")


def as_write(op: OpOverload, entry: Entry) -> Entry:
    """An entry for an op that writes: whatever it returns for a written argument ends up there."""
    spec = effects.signature(op)

    def writing(*args: object, **kwargs: object) -> object:
        result = entry(*args, **kwargs)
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


def on_dense_arguments(entry: Entry) -> Entry:
    """The entry, on copies of the arguments whose elements repeat."""

    def spread(leaf: object) -> object:
        return leaf.clone() if isinstance(leaf, torch.Tensor) and may_overlap_itself(layout_of(leaf)) else leaf

    return lambda *args, **kwargs: entry(*mapped(spread, args), **mapped(spread, kwargs))


def misfit(fragment: Fragment, expected: Info, used: Container[object] | None) -> str | None:
    """Why the entry's result cannot stand for the op's. `used` limits which of several results count."""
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
    if not isinstance(expected, Layout):
        return None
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
