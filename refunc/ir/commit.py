"""Applying drafted edits to the graph, in one pass. Nothing here refuses."""

from __future__ import annotations

import copy
import operator

import torch
from torch.fx import Graph, GraphModule, Node

from refunc import _torch
from refunc.ir.draft import Draft, get_attr
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.value import Arguments, Keywords, Value, swapped

REASON = "refunc_reason"  # In the meta of a new node that only moves data: why it is there.
# These describe a node's own value or op. The rest of `meta` is provenance.
_NOT_PROVENANCE = frozenset(
    {"val", "example_value", "tensor_meta", "unbacked_bindings", "original_aten", "eager_input_vals", "spec", REASON}
)


def commit(draft: Draft) -> None:
    """Edit the graph, without generating code."""
    nodes = list(draft.scope.position)
    calls = needed_calls(draft)
    reused = {value.reuses for value in calls}
    idle = {node for node in draft.spare if not node.users}
    following = nodes[0]
    anchor = -1
    for value in sorted(calls, key=lambda value: value.anchor):
        if value.anchor != anchor:
            anchor = value.anchor
            following = nodes[anchor + 1]
        if value.reuses is not None:
            value.node = value.reuses
            _set_arguments(draft, value.node, value.args, value.kwargs)
        else:
            value.node = _create(draft, value, following)
    for node, (args, kwargs) in draft.rewired.items():
        _set_arguments(draft, node, args, kwargs)
    _erase(draft, reused, idle)
    for path, content in draft.replaced_attributes.items():
        draft.scope.module.set_submodule(path, content)


def needed_calls(draft: Draft) -> list[Value]:
    for value in leaves(list(draft.rewired.values()), Value):
        value.live = True
    for value in reversed(draft.calls):
        if value.live:
            for operand in value.inputs:
                operand.live = True
    return [value for value in draft.calls if value.live]


def _set_arguments(draft: Draft, node: Node, given: Arguments, kwargs: Keywords) -> None:
    args = swapped(tuple(given), "node")
    if node.op == "output":
        # `mapped` makes plain tuples, and the graph may return named ones.
        old, new = leaves(node.args, Node), leaves(args, Node)
        if len(old) == len(new) and node.args != ((),):  # A graph that is being recorded has no results yet.
            supply = iter(new)
            args = torch.fx.node.map_arg(node.args, lambda _: next(supply))
            for before, after in zip(old, new):
                _torch.notify_replaced(draft.scope.module, before, after, node)
    node.args = args
    if kwargs or node.kwargs:
        node.kwargs = swapped(kwargs, "node")


def _create(draft: Draft, value: Value, following: Node) -> Node:
    graph, target = draft.scope.graph, value.target
    device = draft.scope.modes.after(value.anchor).casts(target)
    if target is get_attr or device:
        with graph.inserting_before(following):
            node = _without_autocast(draft, value, device) if device else _fetch(draft, str(value.args[0]))
    else:
        args, kwargs = swapped(value.args, "node"), swapped(value.kwargs, "node")
        node = _torch.add_node(
            graph, _torch.unused_name(graph, target), "call_function", target, args, kwargs, before=following
        )
    _describe(draft, value, node)
    return node


def _fetch(draft: Draft, path: str) -> Node:
    if path in draft.attributes:
        setattr(draft.scope.module, path, draft.attributes[path])
    return draft.scope.graph.create_node("get_attr", path)


def _describe(draft: Draft, value: Value, node: Node) -> None:
    if value.origin is not None:
        for key, item in value.origin.meta.items():
            if key not in _NOT_PROVENANCE:
                node.meta[key] = copy.copy(item) if type(item) in (dict, list) else item
    if not isinstance(value.info, torch.nn.Module):
        node.meta["val"] = _fake_value(draft, value, node)
    if value.annotations:
        node.meta["custom"] = {**node.meta.get("custom", {}), **value.annotations}
    if value.reason:
        node.meta[REASON] = value.reason
    if value.bindings:
        node.meta["unbacked_bindings"] = value.bindings


def _fake_value(draft: Draft, value: Value, node: Node) -> object:
    if value.target is operator.getitem:
        return node.all_input_nodes[0].meta["val"][node.args[1]]
    if value.target is torch.ops.aten.copy_.default and "val" in node.all_input_nodes[0].meta:
        return node.all_input_nodes[0].meta["val"]
    if value.base is None and type(value.info) is Layout:
        return draft.fakes.tensor(value.info)
    within = None
    if value.base is not None and value.base.node is not None:
        within = next(iter(leaves(value.base.node.meta.get("val"), torch.Tensor)), None)
    return mapped(lambda leaf: draft.fakes.tensor(leaf, within) if type(leaf) is Layout else leaf, value.info)


def _without_autocast(draft: Draft, value: Value, device: str) -> Node:
    """Autocast leaves `addmm_` alone but would cast `addmm`, so the call gets a region of its own."""
    inner = Graph()
    slots = {operand: inner.placeholder(f"arg{i}") for i, operand in enumerate(dict.fromkeys(value.inputs))}
    for operand, slot in slots.items():
        slot.meta["val"] = draft.fakes.materialize(operand.info)
    args, kwargs = mapped(lambda leaf: slots[leaf] if type(leaf) is Value else leaf, (value.args, value.kwargs))
    assert value.target is not None
    call = inner.call_function(value.target, args, kwargs)
    _describe(draft, value, call)
    several = isinstance(value.info, list | tuple)
    results = [_item(call, index) for index in range(len(value.parts))] if several else [call]
    inner.output(tuple(results))
    body = draft.attribute(GraphModule(torch.nn.Module(), inner), None, "uncast")
    fetched = _fetch(draft, str(body.args[0]))
    operands = (device, None, False, None, fetched, *(operand.node for operand in slots))
    region = draft.scope.graph.call_function(_torch.higher_order("wrap_with_autocast"), operands)
    region.meta.update(call.meta, val=tuple(result.meta["val"] for result in results))
    return region if several else _item(region, 0)


def _item(results: Node, index: int) -> Node:
    node = results.graph.call_function(operator.getitem, (results, index))
    node.meta.update(results.meta, val=results.meta["val"][index])
    return node


def _erase(draft: Draft, reused: set[Node | None], idle: set[Node]) -> None:
    """Erase replaced nodes, and the views that only they needed. Other dead code is the caller's."""
    candidates = sorted((draft.replaced.keys() | draft.spare) - reused, key=draft.scope.position.__getitem__)
    broken = draft.replaced.keys() - reused
    for node in candidates:
        if node not in broken and not broken.isdisjoint(node.all_input_nodes):
            broken.add(node)
    for node in reversed(candidates):
        if node in broken or not (node.users or node in idle):
            draft.scope.graph.erase_node(node)
