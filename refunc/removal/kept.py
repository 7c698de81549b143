"""Regions in which a chosen write stays in place. Their other writes become a functional op and a `copy_`."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import Named, OpOverload
from refunc.aliasing import scan
from refunc.aliasing.links import picked
from refunc.aliasing.regions import Region, aliases_of, find_regions
from refunc.errors import Unsupported, blaming
from refunc.ir import emit
from refunc.ir.draft import Draft
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope, is_input
from refunc.ir.sizes import same_shape
from refunc.ir.value import Value
from refunc.ops import effects, functional_forms, subgraphs, traits
from refunc.ops.selection import Selector
from refunc.ops.traits import Trait
from refunc.removal.plan import is_literal

aten = torch.ops.aten


def pinned_regions(scope: Scope, writes: Sequence[Node], keep: Selector, *, inputs_too: bool) -> list[Region]:
    return [
        region
        for region in find_regions(scope, writes)
        if any(_holds_kept(write, keep) for write in region.writes) or (inputs_too and any(map(is_input, region.nodes)))
    ]


def _holds_kept(write: Node, keep: Selector) -> bool:
    if not subgraphs.name_of(write):
        return keep(write)
    modules = (
        module for body in subgraphs.flow_of(write).bodies for module in subgraphs.all_modules(subgraphs.body_of(body))
    )
    return any(keep(node) for module in modules for node in scan.suspects(module).writes)


def draft_copies(scope: Scope, regions: Sequence[Region], keep: Selector) -> Draft:
    draft = Draft(scope)
    draft.values_change = True
    current: dict[Node, Value | list[Value | None]] = {}

    def value_of(node: Node) -> Value | list[Value | None]:
        return current[node] if node in current else draft.existing(node)

    writes = {write for region in regions for write in region.writes if not keep(write)}
    draft.needs_grad = _reached_by_gradients(scope, regions)
    for node in scope.position:
        draft.at(node)
        op, pick = _torch.aten_op(node.target), picked(scope, node) if node.target is operator.getitem else None
        if node in writes and op is not None and op is not aten.copy_.default:
            with blaming(node):
                results = _as_copies(draft, op, _torch.map_nodes(effects.by_name(op, node.args, node.kwargs), value_of))
            current[node] = results[0] if len(results) == 1 and results[0] else results
            draft.replaced[node] = results[0] if len(results) == 1 else None
        elif pick and isinstance(every := current.get(pick[0]), list):
            current[node] = draft.replaced[node] = leaves(every[pick[1]], Value)[0]
        elif not current.keys().isdisjoint(node.all_input_nodes):
            draft.rewire(node, *_torch.map_nodes((node.args, node.kwargs), value_of))
    return draft


def _reached_by_gradients(scope: Scope, regions: Sequence[Region]) -> set[Node]:
    """A write hands its gradient to every alias, so what follows it in its region counts too."""
    reached, written = set(scope.grad_inputs), set[Node]()
    aliases = {write: region.nodes for region in regions for write in region.writes}
    for node in scope.position if reached else ():
        if any(operand in reached or operand in written for operand in node.all_input_nodes) and subgraphs.tracks_grad(
            scope, node
        ):
            reached.add(node)
            if node in aliases and node not in written:
                written.update([node, *aliases[node]])
    return reached


def _as_copies(draft: Draft, op: OpOverload, named: Named) -> list[Value | None]:
    spec = effects.signature(op)
    remedy = "Its storage has a kept write. Add it to `keep`, or write it out of place."
    target = named.get("self")
    if op is aten.detach_.default and isinstance(target, Value) and is_literal(target.node):
        return [target]
    if spec.metadata:
        raise Unsupported(f"It changes a tensor's shape or strides, which no `copy_` can do. {remedy}")
    if op.namespace != "aten" and _share_storage(draft.scope, leaves(named, Value)):
        raise Unsupported(f"Some of its arguments share storage, which copies of them would not. {remedy}")
    form = functional_forms.compute(draft, op, named | _safe_to_save(draft, op, named))
    copies = {}
    for name in effects.written_names(op, named):
        for target, value in zip(leaves(named.get(name), Value), leaves(form.written.get(name), Value)):
            if not same_shape(target.layout.size, value.layout.size):
                raise Unsupported(f"It resizes `{name}`, which no `copy_` can do. {remedy}")
            copies[name] = draft.call(aten.copy_.default, (target, value), {}, target.layout, target)
            copies[name].live = True
    return [copies[name] if name else result for name, result in zip(spec.returns, form.results)]


def _share_storage(scope: Scope, values: Sequence[Value]) -> bool:
    allocations = [
        aliases_of(scope).locate(value.node).allocation for value in values if value.node and value.is_tensor
    ]
    return len(set(allocations)) < len(allocations)


def _safe_to_save(draft: Draft, op: OpOverload, named: Named) -> Named:
    """Copies of the targets, if backward may need their old values, which the `copy_` spoils."""
    unsaved = functional_forms.overwritten_names(op) or traits.has(op, Trait.BACKWARD_IGNORES_SELF)
    if (
        unsaved
        or op.namespace != "aten"
        or "self" not in effects.signature(op).written
        or draft.origin not in draft.needs_grad
    ):
        return {}
    reason = "backward needs it, and it is written in place"
    return {"self": mapped(lambda target: emit.copy(draft, target, target.layout.dense, reason), named["self"])}
