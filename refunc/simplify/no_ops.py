"""Calls that give the values of one of their arguments, and views that one call can stand for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import Kwargs, OpOverload, Positional
from refunc.ir.layout import Layout
from refunc.ir.sizes import is_plain_number, same, same_shape
from refunc.ops import effects, traits
from refunc.ops.traits import Trait

aten = torch.ops.aten
Layouts = Callable[[Node], Layout]


class Spelling(NamedTuple):
    op: OpOverload
    args: Positional


def _ops(names: str) -> list[OpOverload]:
    packets = (getattr(aten, name) for name in names.split())
    return [op for packet in packets for op in _torch.overloads(packet) if not effects.signature(op).written]


_TAKE_A_SHAPE = (aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.view_copy.default)
# They keep the elements in their order. Those that may copy come with the op that stands for them.
_RESHAPES: dict[OpOverload, OpOverload | None] = {
    **dict.fromkeys([aten.view.default, *_ops("_unsafe_view unsqueeze squeeze unflatten view_as")]),
    **dict.fromkeys(_ops("reshape flatten reshape_as"), aten.reshape.default),
    **dict.fromkeys([aten.view_copy.default, *_ops("unsqueeze_copy squeeze_copy")], aten.view_copy.default),
}
_PERMUTES = frozenset(_ops("permute transpose t permute_copy"))


def named_arguments(node: Node, op: OpOverload) -> Kwargs:
    return {**effects.signature(op).defaults, **effects.by_name(op, node.args, node.kwargs)}


def _order(node: Node, op: OpOverload, rank: int) -> list[int]:
    """For a call that permutes."""
    named, order = named_arguments(node, op), list(range(rank))
    if "dims" in named:
        return [dim % rank for dim in named["dims"]]
    if rank > 1:
        a, b = named.get("dim0", 0), named.get("dim1", 1)
        order[a], order[b] = order[b], order[a]
    return order


def _adds_nothing(named: Kwargs, result: Layout) -> bool:
    """Adding 0 would take the sign from -0."""
    return is_plain_number(named["other"], 0) and not (result.dtype.is_floating_point or result.dtype.is_complex)


def _scales_by_one(named: Kwargs, result: Layout) -> bool:
    """Complex arithmetic makes NaN of an infinite part."""
    return is_plain_number(named["other"], 1) and not (named.get("rounding_mode") or result.dtype.is_complex)


# For each op, when a result of the shape and dtype of its first argument also has its values.
_KEEPS_VALUES: dict[OpOverload, Callable[[Kwargs, Layout], bool]] = {
    **dict.fromkeys(
        [
            *_ops("clone contiguous alias alias_copy detach detach_copy lift_fresh_copy _to_copy to type_as"),
            *_ops("expand expand_as expand_copy broadcast_to repeat slice slice_copy narrow"),
        ],
        lambda named, result: True,
    ),
    **dict.fromkeys(_ops("mul div"), _scales_by_one),
    **dict.fromkeys(_ops("add sub"), _adds_nothing),
    aten.pow.Tensor_Scalar: lambda named, result: is_plain_number(named["exponent"], 1),
    aten.constant_pad_nd.default: lambda named, result: all(is_plain_number(n, 0) for n in named["pad"]),
    aten.flip.default: lambda named, result: all(same(result.size[dim], 1) for dim in named["dims"] if result.rank),
    aten.dropout.default: lambda named, result: effects.is_inactive_dropout(aten.dropout.default, (), named),
}
# Those that this module has anything to say about.
OPS = frozenset(
    [*_RESHAPES, *_KEEPS_VALUES, *_PERMUTES, aten.cat.default, aten.copy.default, aten.slice_scatter.default]
)


def _candidate(node: Node, op: OpOverload, result: Layout, layout: Layouts) -> object:
    if op in _RESHAPES or traits.has(op, Trait.MARKS_GRADIENT):
        return node.args[0]
    if op in _KEEPS_VALUES:
        return node.args[0] if _KEEPS_VALUES[op](named_arguments(node, op), result) else None
    if op in _PERMUTES:
        return node.args[0] if _order(node, op, result.rank) == list(range(result.rank)) else None
    if op is aten.cat.default:
        parts = [piece for piece in node.all_input_nodes if not layout(piece).empty]
        return parts[0] if len(parts) == 1 else None
    return named_arguments(node, op)["src"] if op in (aten.copy.default, aten.slice_scatter.default) else None


def passed_through(node: Node, op: OpOverload, layout: Layouts) -> Node | None:
    """The argument whose values, shape and dtype the call gives, if any."""
    result = layout(node)
    source = _candidate(node, op, result, layout) if node.args else None
    if not isinstance(source, Node) or not isinstance(given := layout(source), Layout):
        return None
    alike = (given.dtype, given.device, given.bits) == (result.dtype, result.device, result.bits)
    return source if alike and given.opaque is result.opaque and same_shape(given.size, result.size) else None


def joined(node: Node, op: OpOverload, layout: Layouts) -> Iterator[Spelling]:
    """Single calls that would do the work of the node and of its argument, best first."""
    parent = node.args[0] if node.args else None
    if not (isinstance(parent, Node) and parent.args and (inner := _torch.aten_op(parent.target))):
        return
    if op in _RESHAPES and inner in _RESHAPES:
        yield from _reshapes(node, parent, op, inner, layout(node))
    elif op in _PERMUTES and inner in _PERMUTES:
        first, second = _order(parent, inner, layout(node).rank), _order(node, op, layout(node).rank)
        permute = aten.permute_copy.default if aten.permute_copy.default in (op, inner) else aten.permute.default
        yield Spelling(permute, (parent.args[0], [first[dim] for dim in second]))
    elif op is inner and op in (aten.expand.default, aten.expand_copy.default):
        yield Spelling(op, (parent.args[0], _expansion(node, parent)))
    elif op is inner and op in (aten.slice.Tensor, aten.slice_copy.Tensor):
        yield from _slices(node, parent, op, layout)


def _reshapes(node: Node, parent: Node, op: OpOverload, inner: OpOverload, result: Layout) -> Iterator[Spelling]:
    if shape := node.args[1:2] if op in _TAKE_A_SHAPE else _spelled(result):
        copying = _RESHAPES[op] or _RESHAPES[inner]
        ops = [copying] if copying else [aten.view.default, *{op, inner}.intersection([aten._unsafe_view.default])]
        yield from (Spelling(view, (parent.args[0], *shape)) for view in ops)


def _spelled(result: Layout) -> list[Sequence[int]]:
    """The shape, if that needs no new node: one dynamic size may be left to the view."""
    shape = [n if isinstance(n, int) else -1 for n in result.size]
    return [shape] if shape.count(-1) == 0 or (shape.count(-1) == 1 and 0 not in shape) else []


def _expansion(node: Node, parent: Node) -> list[object]:
    outer, inner = (list(named_arguments(call, aten.expand.default)["size"]) for call in (node, parent))
    return [
        old if is_plain_number(new, -1) else new for new, old in zip(outer, [None] * (len(outer) - len(inner)) + inner)
    ]


def _slices(node: Node, parent: Node, op: OpOverload, layout: Layouts) -> Iterator[Spelling]:
    """For two slices of one static dimension."""
    whole, cuts = layout(parent.all_input_nodes[0]), [named_arguments(call, op) for call in (parent, node)]
    dim, other = (cut["dim"] % whole.rank for cut in cuts)
    numbers = [cut[name] for cut in cuts for name in ("start", "end", "step")]
    size = whole.size[dim]
    if dim == other and isinstance(size, int) and not any(isinstance(number, Node) for number in numbers):
        kept = range(size)[slice(*numbers[:3])][slice(*numbers[3:])]
        yield Spelling(op, (parent.args[0], dim, kept.start, kept.stop, kept.step))
