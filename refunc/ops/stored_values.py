"""Noticing, for far less than a propagation costs, that a node's `meta["val"]` may not follow from its arguments.

Each distinct call runs once, on meta tensors. Dynamic sizes get large numbers that differ from the example's, so that
two formulas which only agree there are told apart.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import Args, Kwargs, OpOverload
from refunc.ir.fakes import Inferred, infer_on_meta
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope
from refunc.ir.sizes import SYMBOLIC
from refunc.ops import effects, traits
from refunc.ops.known_results import known_result
from refunc.ops.traits import Trait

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

    def _sample(self, leaf: object) -> Any:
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


def _gives(node: Node, args: Args, kwargs: Kwargs, stored: object) -> bool:
    op, layouts = _torch.aten_op(node.target), leaves((args, kwargs, stored), Layout)
    if op is None:
        return not layouts and isinstance(stored, int | float) and _computes(node, args, kwargs, stored)
    devices = {layout.device for layout in layouts} | set(leaves((args, kwargs), torch.device))
    if op.namespace != "aten" or len(devices) > 1 or any(layout.opaque is not None for layout in layouts):
        return False
    options = {"device": torch.device("meta")} if "pin_memory" in effects.signature(op).names else {}
    if (inferred := _known(op, args) or infer_on_meta(op, args, {**kwargs, **options})) is None:
        return False
    result = inferred.result
    if not (found := leaves(result, Layout)):
        return result == stored
    wanted = leaves(stored, Layout)
    return len(found) == len(wanted) and all(map(Layout.same_elements, found, wanted))


def _known(op: OpOverload, args: Sequence[object]) -> Inferred | None:
    composite = op is torch.ops.aten.batch_norm.default
    known = known_result(torch.ops.aten.native_batch_norm.default if composite else op, args, leaves(args, Layout))
    return known._replace(result=known.result[0]) if known and composite else known


def _computes(node: Node, args: Args, kwargs: Kwargs, stored: object) -> bool:
    """For arithmetic on sizes."""
    with contextlib.suppress(Exception):
        is_pure = callable(node.target) and effects.kind_of(node) is effects.Kind.PURE
        return is_pure and node.target(*args, **kwargs) == stored  # type: ignore[operator]
    return False
