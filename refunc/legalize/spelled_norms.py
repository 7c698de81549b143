"""Norms that a model spells out, such as `x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)`, made fit for float16.

There the square of 256 overflows, long before the root of a mean of squares would. So the values are divided by their
largest first, and the result is scaled back. A mean of squares with no root gets the same.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc._torch import Named, OpOverload
from refunc.ir.fakes import is_symbolic
from refunc.ir.layout import described
from refunc.legalize.calls import add_call, fakes_of, packets
from refunc.ops import effects, subgraphs

aten = torch.ops.aten
_HALF = torch.finfo(torch.float16)
_POWERS = {aten.sqrt.default: 0.5, aten.rsqrt.default: -0.5, aten.square.default: 2}
_SUMS, _FLOORS = packets("mean sum"), packets("clamp clamp_min")


class _Norm(NamedTuple):
    last: Node  # The root, or else the reduction.
    floor: Node | None  # The call that adds eps, or clamps at it.
    eps: float
    reduction: Node  # A variance, or a mean or sum of squares.
    square: Node | None


def rescale_norms(module: GraphModule) -> bool:
    """In a functional graph with fake values. Returns whether it found any."""
    nodes = [node for body in subgraphs.all_modules(module) for node in body.graph.nodes]
    found = False
    for node in reversed(nodes):  # A root comes before its reduction, which may be dead by its turn.
        if node.users and (norm := _norm_at(node)):
            found = True
            node.replace_all_uses_with(_rescaled(norm))
            for step in dict.fromkeys(filter(None, (node, norm.floor, norm.reduction, norm.square))):
                if not step.users:
                    step.graph.erase_node(step)
    return found


def _packet(node: object) -> object:
    return getattr(_torch.aten_op(node.target), "overloadpacket", None) if isinstance(node, Node) else None


def _named(node: Node) -> Named:
    op = _torch.aten_op(node.target)
    assert op is not None
    return {**effects.signature(op).defaults, **effects.by_name(op, node.args, node.kwargs)}


def _exponent(node: object) -> object:
    """The power to which the call raises its first operand, if that is what it does."""
    if not isinstance(node, Node) or (op := _torch.aten_op(node.target)) is None:
        return None
    if op is aten.mul.Tensor:
        return 2 if node.args[0] is node.args[1] else None
    return _named(node)["exponent"] if op is aten.pow.Tensor_Scalar else _POWERS.get(op)


def _eps(node: Node) -> float | None:
    if _packet(node) is aten.add and _named(node)["alpha"] == 1:
        eps = _named(node)["other"]
    else:
        eps = _named(node)["min"] if _packet(node) in _FLOORS and _named(node).get("max") is None else None
    return eps if isinstance(eps, int | float) and 0 <= eps <= 1 else None


def _norm_at(last: Node) -> _Norm | None:
    floor, eps, reduction = None, None, last
    if _exponent(last) in (0.5, -0.5):
        eps = _eps(operand := last.all_input_nodes[0])
        floor, reduction = (None, operand) if eps is None else (operand, operand.all_input_nodes[0])
    elif _packet(last) is not aten.mean:
        return None
    is_sum = _packet(reduction) in _SUMS and _exponent(reduction.args[0]) == 2
    if not (is_sum or _packet(reduction) is aten.var):
        return None
    norm = _Norm(last, floor, eps or 0, reduction, reduction.all_input_nodes[0] if is_sum else None)
    values = (norm.square or reduction).all_input_nodes[0].meta["val"]
    return norm if values.is_floating_point() and values.dtype is last.meta["val"].dtype and values.dim() else None


def _rescaled(norm: _Norm) -> Node:
    last, fakes = norm.last, fakes_of(norm.last.meta["val"])

    def call(op: OpOverload, *args: object, **kwargs: object) -> Node:
        given = _torch.map_nodes((args, kwargs), lambda operand: operand.meta["val"])
        value = fakes.run(lambda: op(*given[0], **given[1]), symbolic=is_symbolic(described(given)))
        return add_call(last, op, args, kwargs, value, last)

    def again(node: Node, operand: Node) -> Node:
        op, first = _torch.aten_op(node.target), node.all_input_nodes[0]
        assert op is not None
        return call(op, *(operand if arg is first else arg for arg in node.args), **node.kwargs)

    named, x = _named(norm.reduction), (norm.square or norm.reduction).all_input_nodes[0]
    dims = named.get("dim") or list(range(x.meta["val"].dim()))
    if norm.square is None:
        x = call(aten.sub.Tensor, x, call(aten.mean.dim, x, dims, True))
    least = norm.eps and max(math.sqrt(norm.eps), 2 / _HALF.max)  # Its reciprocal has to fit too.
    largest = call(aten.amax.default, call(aten.abs.default, x), dims, True)
    unit = call(aten.clamp.default, largest, max(least, _HALF.tiny), _HALF.max)
    scaled = call(aten.div.Tensor, x, unit)
    total = again(norm.reduction, again(norm.square, scaled) if norm.square else scaled)
    unit = unit if named.get("keepdim") else call(aten.squeeze.dims, unit, dims)
    if norm.floor is not None:
        ratio = call(aten.mul.Tensor, call(aten.reciprocal.default, unit), least)
        combine = aten.add.Tensor if _packet(norm.floor) is aten.add else aten.maximum.default
        total = call(combine, total, call(aten.mul.Tensor, ratio, ratio))
    if last is norm.reduction:
        return call(aten.mul.Tensor, call(aten.mul.Tensor, total, unit), unit)
    return call(aten.mul.Tensor if _exponent(last) == 0.5 else aten.div.Tensor, again(last, total), unit)
