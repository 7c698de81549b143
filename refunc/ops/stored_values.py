"""Noticing, for far less than a propagation costs, that a node's `meta["val"]` may not follow from its arguments.

Each distinct call runs once, on meta tensors. Dynamic sizes get large numbers that differ from the example's, so that
two formulas which only agree there are told apart.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.ir.layout import Layout, described
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope
from refunc.ir.sizes import SYMBOLIC
from refunc.ops import effects, traits
from refunc.ops.known_results import known_result
from refunc.ops.traits import Trait

_META = torch.device("meta")
_COMPARED = (Layout, int, float)


class Screen:
    """For one graph, while its values stay as they are."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._symbolic = scope, scope.fakes.has_symbols
        self._sizes: dict[sympy.Symbol, sympy.Integer] = {}
        self._samples: dict[Hashable, object] = {}
        self._info = functools.cache(self._sampled) if self._symbolic else scope.info
        self._verdicts: dict[Hashable, bool] = {}
        self._casting = bool(scope.initial_mode.autocast or scope.modes.switches)

    def passes(self, node: Node) -> bool:
        """False is only a doubt, which the fake kernel has to settle."""
        if self._casting and self._scope.mode_at(node).autocast:
            return False
        info = self._at_example if self._symbolic and traits.has(node, Trait.LOOPS_OVER_SIZES) else self._info
        args, stored = _torch.map_nodes(node.args, info), info(node)
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            in_range = isinstance(args[1], int) and -len(args[0]) <= args[1] < len(args[0])
            return in_range and leaves(args[0][args[1]], _COMPARED) == leaves(stored, _COMPARED)
        kwargs = node.kwargs and _torch.map_nodes(node.kwargs, info)
        key = id(node.target), args, kwargs or None, stored if type(stored) is Layout else node, *map(type, args)
        try:
            return self._verdicts[key]
        except KeyError:
            verdict = self._verdicts[key] = _gives(node, args, kwargs, stored)
            return verdict
        except (TypeError, NotImplementedError):  # A list of results, a slice and a script object have no hash.
            return _gives(node, args, kwargs, stored)

    def _at_example(self, node: Node) -> object:
        return mapped(lambda leaf: getattr(leaf, "example", leaf), self._scope.info(node))

    def _sampled(self, node: Node) -> object:
        info = self._scope.info(node)
        return self._sample(info) if type(info) is Layout else mapped(self._sample, info)

    def _sample(self, leaf: Any) -> Any:
        key: Any = (
            leaf.node.expr if isinstance(leaf, SYMBOLIC) else leaf if type(leaf) is Layout and not leaf.static else None
        )
        if key is None:
            return leaf
        if key not in self._samples:
            if type(leaf) is Layout:
                self._samples[key] = leaf.at(*mapped(self._sample, (leaf.size, leaf.stride, leaf.offset)))
            else:
                value = key.xreplace({symbol: self._size(symbol) for symbol in sorted(key.free_symbols, key=str)})
                kind = int if isinstance(leaf, torch.SymInt) else float if isinstance(leaf, torch.SymFloat) else bool
                self._samples[key] = kind(value) if value.is_finite or kind is bool else None
        return self._samples[key]

    def _size(self, symbol: sympy.Symbol) -> sympy.Integer:
        if symbol not in self._sizes:
            shape_env, count = self._scope.fakes.symbols, len(self._sizes)
            bounds, example = shape_env.var_to_range[symbol], _torch.at_example(shape_env, symbol)
            size = (example if example.is_Integer else sympy.Integer(8)) * (1009 + 6 * count)
            bounded = bounds.upper.is_Integer and size > bounds.upper
            self._sizes[symbol] = max(bounds.lower, bounds.upper - count) if bounded else size
        return self._sizes[symbol]


def _gives(node: Node, args: Any, kwargs: Any, stored: object) -> bool:
    op, layouts = _torch.aten_op(node.target), leaves((args, kwargs, stored), Layout)
    if op is None:
        return (
            not layouts
            and isinstance(stored, int | float)
            and _is_arithmetic(node)
            and _outcome(node.target, args, kwargs) == stored
        )
    devices = {each.device for each in layouts} | set(leaves((args, kwargs), torch.device))
    if op.namespace != "aten" or len(devices) > 1 or any(each.opaque is not None for each in layouts):
        return False
    result = _known(op, args) or _on_meta(op, *_frozen((args, tuple(kwargs.items()))), torch.get_default_dtype())
    if not (found := leaves(result, Layout)):
        return result == stored
    wanted = leaves(stored, Layout)
    return len(found) == len(wanted) and all(map(Layout.same_elements, found, wanted))


def _known(op: OpOverload, args: Sequence[object]) -> object:
    composite = op is torch.ops.aten.batch_norm.default
    known = known_result(torch.ops.aten.native_batch_norm.default if composite else op, args, leaves(args, Layout))
    return known and (known.result[0] if composite else known.result)


def _is_arithmetic(node: Node) -> bool:
    return node.op == "call_function" and effects.kind_of(node) is effects.Kind.PURE


def _frozen(value: object) -> Any:
    """With a hash, which tells 1 from 1.0."""
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return _Typed(type(value), value) if isinstance(value, float | bool | complex) else value


@dataclass(frozen=True)
class _Typed:
    kind: type
    value: object


@functools.lru_cache(maxsize=1 << 12)
def _on_meta(op: OpOverload, args: Any, kwargs: Any, default_dtype: torch.dtype) -> object:
    """The answer outlasts the graph, since a host lowers one program many times."""

    def given(leaf: object) -> object:
        if not isinstance(leaf, Layout):
            return leaf.value if isinstance(leaf, _Typed) else _META if isinstance(leaf, torch.device) else leaf
        whole = torch.empty(leaf.offset + leaf.span, dtype=leaf.dtype, device=_META)
        return _torch.set_lazy_bits(whole.as_strided(leaf.size, leaf.stride, leaf.offset), *leaf.bits)

    options = {"device": _META} if "pin_memory" in effects.signature(op).names else {}
    return described(_outcome(lambda: op(*mapped(given, args), **dict(mapped(given, kwargs)) | options), (), {}))


def _outcome(function: Any, args: Any, kwargs: Any) -> object:
    try:
        return function(*args, **kwargs)
    except Exception:
        return NotImplemented
