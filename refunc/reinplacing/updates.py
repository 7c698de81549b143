"""Functional calls read as updates: an older tensor, with some of its elements changed.

Each rule says where the result would lie and what would have to be written. None judges whether that is safe.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import Kwargs, Named, OpOverload
from refunc.aliasing.links import Slot
from refunc.aliasing.liveness import Liveness
from refunc.aliasing.strides import JOINS
from refunc.aliasing.views import View
from refunc.ir.commit import REASON
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope
from refunc.ir.sizes import Int, same, same_shape
from refunc.ops import effects, functional_forms, traits, view_rules
from refunc.ops.out_of_place import variant_of
from refunc.ops.steps import Reshape, Select, Step
from refunc.ops.traits import Trait

aten = torch.ops.aten

SCATTERED_VIEWS = {
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}


class Call(NamedTuple):
    """An in-place call. A View stands for each tensor that it writes."""

    op: OpOverload
    named: Kwargs

    @property
    def written(self) -> list[View]:
        return leaves(dict(self.named), View)

    @property
    def operands(self) -> list[Node]:
        return leaves(dict(self.named), Node)


class Piece(NamedTuple):
    """A tensor that ends up in a part of the result. It is copied there unless it lies there already."""

    part: View
    source: Node

    @property
    def call(self) -> Call:
        return Call(aten.copy_.default, {"self": self.part, "src": self.source})


@dataclass(frozen=True)
class Update:
    node: Node
    targets: Mapping[Slot, View]  # Where each result would lie.
    call: Call | None = None
    pieces: Sequence[Piece] = ()
    is_scatter: bool = False  # It copies elements that it does not compute.
    is_region: bool = False  # The node stays, and its subgraph does the writing.
    absorbed: Sequence[Node] = ()  # Operands that only spell the update.
    inner: Node | None = None  # The call just before `node`, if that does the work and `node` only casts its result.


def _named(op: OpOverload, node: Node) -> Named:
    """The arguments, whose types the op's schema vouches for."""
    return effects.by_name(op, node.args, node.kwargs)


def update_of(liveness: Liveness, node: Node) -> Update | None:
    op = _torch.aten_op(node.target)
    if op is None or op.namespace != "aten" or "val" not in node.meta:
        return None
    rule = _RULES.get(op) or (_by_variant if in_place_form(op) else None)
    return rule(liveness, node, op) if rule else None


def replaced_part(scope: Scope, node: Node) -> Piece | None:
    """For a scatter through a view, the part that it replaces and by what."""
    op = _torch.aten_op(node.target)
    if op is aten.where.self:
        return _selected_by_mask(scope, node)
    if op not in SCATTERED_VIEWS:
        return None
    named = _named(op, node)
    base, source = named.pop("self"), named.pop("src")
    steps = view_rules.RULES[SCATTERED_VIEWS[op]](scope.layout(base), scope.layout(source), **scope.infos(named))
    return Piece(View(base, tuple(leaves(steps, Step))), source)


def _operand(call: object, *packets: object) -> Node | None:
    """The first argument, if it is a call of one of these ops."""
    is_match = isinstance(call, Node) and effects.packet_of(call) in packets
    return next(iter(leaves(call.args[:1], Node)), None) if isinstance(call, Node) and is_match else None


def _counts_to(scope: Scope, node: Node, length: int) -> bool:
    if effects.packet_of(node) is not aten.arange or "step" in node.kwargs:
        return False
    return node.args in ((length,), (0, length), (0, length, 1)) and scope.layout(node).dtype is torch.int64


def _selected_by_mask(scope: Scope, node: Node) -> Piece | None:
    """Core ATen's `select_scatter`: where(arange(n).view(...) == index, source.unsqueeze(dim).expand(...), base)."""
    mask, spread, base = (*node.args, None, None, None)[:3]
    shaped, raised = _operand(mask, aten.eq), _operand(spread, aten.expand, aten.expand_copy)
    counted, source = _operand(shaped, aten.view, aten.view_copy), _operand(raised, aten.unsqueeze, aten.unsqueeze_copy)
    if not (shaped and raised and counted and source and isinstance(mask, Node) and isinstance(base, Node)):
        return None
    whole, index, dim = scope.layout(base), mask.args[1], raised.args[1]
    if type(index) is not int or type(dim) is not int or not _is_in_static_range(whole, dim, index):
        return None
    length = int(whole.size[dim := dim % whole.rank])
    along = [length if axis == dim else 1 for axis in range(whole.rank)]
    fits = (
        _counts_to(scope, counted, length)
        and same_shape(scope.layout(shaped).size, along)
        and same_shape(scope.layout(raised).size, [*whole.size[:dim], 1, *whole.size[dim + 1 :]])
        and scope.layout(source).dtype == whole.dtype
    )
    return Piece(View(base, (Select(dim, index),)), source) if fits else None


def _is_in_static_range(layout: Layout, dim: int, index: int) -> bool:
    return layout.rank > 0 and type(length := layout.size[dim]) is int and 0 <= index < length


Rule = Callable[[Liveness, Node, OpOverload], "Update | None"]
_RULES: dict[OpOverload, Rule] = {}


def _update_by(*ops: OpOverload) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _is_like(result: object, target: Layout) -> bool:
    return isinstance(result, Layout) and result.dtype == target.dtype and result.device == target.device and (
        same_shape(result.size, target.size)
    )  # fmt: skip


@_update_by(*SCATTERED_VIEWS, aten.where.self)
def _scatter(liveness: Liveness, node: Node, op: OpOverload) -> Update | None:
    scope = liveness.scope
    piece = replaced_part(scope, node)
    if piece is None or not _is_like(scope.info(node), scope.layout(piece.part.source)):
        return None
    masks = leaves(node.args[:2], Node) if op is aten.where.self else []
    for _ in range(2):  # Up to the arange, and to the unsqueezed source.
        masks += [operand for mask in masks for operand in mask.all_input_nodes if operand is not piece.source]
    return Update(node, {None: View(piece.part.source)}, pieces=[piece], is_scatter=True, absorbed=masks)


@_update_by(aten._to_copy.default)
def _cast(liveness: Liveness, node: Node, op: OpOverload) -> Update | None:
    """An in-place call casts its result to the dtype of its target, as `gt_` does."""
    inner, scope = node.prev, liveness.scope
    variant = _torch.aten_op(inner.target)
    if node.args != (inner,) or len(inner.users) > 1 or variant is None or torch.Tag.pointwise not in variant.tags:
        return None
    if not in_place_form(variant) or not torch.can_cast(scope.layout(inner).dtype, scope.layout(node).dtype):
        return None
    if scope.layout(inner).dtype is not torch.bool and not scope.layout(inner).dtype.is_floating_point:
        return None
    update = _by_variant(liveness, inner, variant, scope.parts(node))
    added = REASON in node.meta  # By the removal of a write. A cast of the user's own is not worth a write.
    return update and dataclasses.replace(update, node=node, is_scatter=added, absorbed=[inner], inner=inner)


@_update_by(aten.clone.default)
def _clone(liveness: Liveness, node: Node, op: OpOverload) -> Update | None:
    return Update(node, {None: View(node.all_input_nodes[0])})


@_update_by(*JOINS)
def _join(liveness: Liveness, node: Node, op: OpOverload) -> Update | None:
    """A join is an update of the tensor in which one of its pieces lies at the right position already."""
    named, result = _named(op, node), liveness.scope.layout(node)
    sources, dim = named["tensors"], named.get("dim", 0) % result.rank
    if not isinstance(sources, list | tuple):
        return None
    layouts = [liveness.scope.layout(source) for source in sources]
    stacking = op is aten.stack.default
    if any(layout.dtype != result.dtype or layout.rank != result.rank - stacking for layout in layouts):
        return None
    positions: list[tuple[Step, ...]] = []
    start: Int = 0
    for index, layout in enumerate(layouts):
        if stacking:
            positions.append((Select(dim, index),))
        else:
            positions.append(
                tuple(view_rules.slicing(result, dim, start, start + layout.size[dim], 1, layout.size[dim]))
            )
            start = start + layout.size[dim]
    for source, steps in zip(sources, positions):
        if whole := _whole_around(liveness, source, steps, result):
            pieces = [Piece(View(whole.source, whole.steps + steps), it) for steps, it in zip(positions, sources)]
            return Update(node, {None: whole}, pieces=pieces, is_scatter=True)
    return None


def _whole_around(liveness: Liveness, piece: Node, steps: tuple[Step, ...], result: Layout) -> View | None:
    place = liveness.place_of(piece)
    for above in place.path()[1:] if place.layout and not place.layout.empty else ():
        whole, route = above.layout, above.route()
        if whole and route and whole.dtype == result.dtype and same(whole.numel, result.numel):
            reshaping = () if same_shape(whole.size, result.size) else (Reshape(result.size),)
            if liveness.descend(above, (*reshaping, *steps)).is_same(place):
                return View(route.source, (*route.steps, *reshaping))
    return None


@functools.cache
def in_place_form(op: OpOverload) -> OpOverload | None:
    """The overload that writes its first argument, or only lists of tensors, and whose variant is this one."""
    name = op.overloadpacket.__name__.removesuffix("_functional")
    packet = getattr(aten, f"__i{name[2:]}" if name.startswith("__") else f"{name}_", None)
    for overload in _torch.overloads(packet) if isinstance(packet, _torch.OpOverloadPacket) else ():
        spec = effects.signature(overload)
        variant = variant_of(overload) if (spec.writes_first or _writes_lists(overload)) and not spec.metadata else None
        # A composite may sample in another order than its variant, or return its argument.
        unlike = _torch.is_composite(op) and (spec.random or torch.Tag.maybe_aliasing_or_mutating in op.tags)
        if variant is not None and variant.op is op and not unlike:
            return overload
    return None


def _writes_lists(op: OpOverload) -> bool:
    """As the fused optimizers do. Their variants return a list for each."""
    spec, arguments = effects.signature(op), _torch.schema(op).arguments
    lists = {argument.name for argument in arguments if isinstance(argument.type, torch.ListType)}
    return len(spec.written) > 1 and lists.issuperset(spec.written) and not (spec.returns or spec.outs)


def ignores_values(node: Node, tensor: Node) -> bool:
    """Whether a call such as `fill` or `copy_` takes from this argument only its layout."""
    op = _torch.aten_op(node.target)
    if (
        op is None
        or op.namespace != "aten"
        or node.args[:1] != (tensor,)
        or tensor in leaves((node.args[1:], node.kwargs), Node)
    ):
        return False
    writing = op if effects.signature(op).writes_first else in_place_form(op)
    return writing is not None and bool(functional_forms.overwritten_names(writing))


def _by_variant(liveness: Liveness, node: Node, op: OpOverload, results: Sequence[Info] = ()) -> Update | None:
    scope, writing = liveness.scope, in_place_form(op)
    assert writing is not None
    named, written = _as_arguments_of(writing, op, node), effects.signature(writing).written
    several = isinstance(named[written[0]], list | tuple)
    targets = [tensor for name in written for tensor in named[name]] if several else [named[written[0]]]
    if liveness.aliases.sources(node) or scope.mode_at(node).casts(op):
        return None
    if not _can_hold(scope.infos(targets), leaves(results or scope.parts(node), Layout), fused=len(written) > 1):
        return None
    named |= {name: mapped(View, named[name]) for name in written}
    parts = leaves([named[name] for name in written], View)
    slots: dict[Slot, View] = dict(enumerate(parts)) if several else {None: parts[0]}
    return Update(node, slots, Call(writing, named), is_scatter=traits.has(op, Trait.SCATTERS))


def _as_arguments_of(writing: OpOverload, op: OpOverload, node: Node) -> Named:
    variant, defaults = variant_of(writing), effects.signature(op).defaults
    assert variant is not None
    differing = (name for name, own, _ in variant.parameters if own in variant.defaults and name in defaults)
    given = {name: defaults[name] for name in differing} | _named(op, node)
    return {own: given[name] for name, own, _ in variant.parameters if name in given}


def _can_hold(targets: Sequence[Info], results: Sequence[Layout], *, fused: bool) -> bool:
    """A fused kernel takes memory for flat, as the copies of its out-of-place variant are."""
    return len(targets) == len(results) and all(
        isinstance(target, Layout) and _is_like(result, target) and (target.is_dense or not fused)
        for target, result in zip(targets, results)
    )
