"""Applying staged edits to the graph, in one pass. Nothing here refuses."""

from __future__ import annotations

import copy
import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from refunc import _torch
from refunc.ir.draft import ATTRIBUTE, Stage, Value, swapped
from refunc.ir.layout import Layout, leaves, mapped

# These describe a node's own value or op. The rest of `meta` is provenance.
_NOT_PROVENANCE = frozenset(
    {"val", "example_value", "tensor_meta", "unbacked_bindings", "original_aten", "eager_input_vals", "spec"}
)


# The new name of each node that an edit replaced, or None if there was no edit.
Renamed = dict[str, str] | None


def composed(first: Renamed, second: Renamed) -> Renamed:
    if first is None or second is None:
        return second if first is None else first
    return second | {old: second.get(new, new) for old, new in first.items()}


def commit(stage: Stage) -> dict[str, str]:
    """Edit the graph, without generating code. Returns the new name of each replaced node."""
    nodes = list(stage.scope.position)
    calls = _needed_calls(stage)
    reused = {value.reuses for value in calls}
    idle = {node for node in stage.spare if not node.users}
    following = nodes[0]
    anchor = -1
    for value in sorted(calls, key=lambda value: value.anchor):
        if value.anchor != anchor:
            anchor = value.anchor
            following = nodes[anchor + 1]
        if value.reuses is not None:
            value.node = value.reuses
            _set_arguments(stage, value.node, value.args, value.kwargs)
        else:
            value.node = _create(stage, value, following)
    for node, (args, kwargs) in stage.rewired.items():
        _set_arguments(stage, node, args, kwargs)
    _erase(stage, reused, idle)
    return {old.name: new.node.name for old, new in stage.replaced.items() if new and new.node}


def _needed_calls(stage: Stage) -> list[Value]:
    for value in leaves(list(stage.rewired.values()), Value):
        value.live = True
    for value in reversed(stage.calls):
        if value.live:
            for each in value.inputs:
                each.live = True
    return [value for value in stage.calls if value.live]


def _nodes(arguments: Any) -> Any:
    return swapped(arguments, "node")


def _set_arguments(stage: Stage, node: Node, args: Any, kwargs: Any) -> None:
    args = _nodes(tuple(args))
    if node.op == "output":
        # `mapped` makes plain tuples, and the graph may return named ones.
        old, new = leaves(node.args, Node), leaves(args, Node)
        if len(old) == len(new):
            supply = iter(new)
            args = torch.fx.node.map_arg(node.args, lambda _: next(supply))
            for before, after in zip(old, new):
                _torch.notify_replaced(stage.scope.module, before, after, node)
    node.args = args
    if kwargs or node.kwargs:
        node.kwargs = _nodes(kwargs)


def _create(stage: Stage, value: Value, following: Node) -> Node:
    graph, target = stage.scope.graph, value.target
    device = stage.scope.modes.after(value.anchor).casts(target)
    if target is ATTRIBUTE or device:
        with graph.inserting_before(following):
            node = _without_autocast(stage, value, device) if device else _fetch(stage, value.args[0])
    else:
        args, kwargs = _nodes(value.args), _nodes(value.kwargs)
        node = _torch.add_node(
            graph, _torch.unused_name(graph, target), "call_function", target, args, kwargs, before=following
        )
    _describe(stage, value, node)
    return node


def _fetch(stage: Stage, path: str) -> Node:
    if path in stage.attributes:
        setattr(stage.scope.module, path, stage.attributes[path])
    return stage.scope.graph.create_node("get_attr", path)


def _describe(stage: Stage, value: Value, node: Node) -> None:
    if value.origin is not None:
        for key, entry in value.origin.meta.items():
            if key not in _NOT_PROVENANCE:
                node.meta[key] = copy.copy(entry) if type(entry) in (dict, list) else entry
    if not isinstance(value.info, torch.nn.Module):
        node.meta["val"] = _fake_value(stage, value)
    if value.bindings:
        node.meta["unbacked_bindings"] = value.bindings


def _fake_value(stage: Stage, value: Value) -> Any:
    if value.target is operator.getitem:
        return value.args[0].node.meta["val"][value.args[1]]
    if value.target is torch.ops.aten.copy_.default and "val" in value.args[0].node.meta:
        return value.args[0].node.meta["val"]
    if value.base is None and type(value.info) is Layout:
        return stage.fakes.tensor(value.info)
    within = None
    if value.base is not None and value.base.node is not None:
        within = next(iter(leaves(value.base.node.meta.get("val"), torch.Tensor)), None)
    return mapped(lambda leaf: stage.fakes.tensor(leaf, within) if type(leaf) is Layout else leaf, value.info)


def _without_autocast(stage: Stage, value: Value, device: str) -> Node:
    """Autocast leaves `addmm_` alone but would cast `addmm`, so the call gets a region of its own."""
    inner = Graph()
    slots = {each: inner.placeholder(f"arg{i}") for i, each in enumerate(dict.fromkeys(value.inputs))}
    for each, slot in slots.items():
        slot.meta["val"] = stage.fakes.materialize(each.info)
    args, kwargs = mapped(lambda leaf: slots[leaf] if type(leaf) is Value else leaf, (value.args, value.kwargs))
    call = inner.call_function(value.target, args, kwargs)
    _describe(stage, value, call)
    several = isinstance(value.info, list | tuple)
    results = [_item(call, index) for index in range(len(value.info))] if several else [call]
    inner.output(tuple(results))
    body = stage.attribute(GraphModule(torch.nn.Module(), inner), None, "uncast")
    fetched = _fetch(stage, body.args[0])
    operands = (device, None, False, None, fetched, *(each.node for each in slots))
    region = stage.scope.graph.call_function(_torch.higher_order("wrap_with_autocast"), operands)
    region.meta.update(call.meta, val=tuple(result.meta["val"] for result in results))
    return region if several else _item(region, 0)


def _item(results: Node, index: int) -> Node:
    node = results.graph.call_function(operator.getitem, (results, index))
    node.meta.update(results.meta, val=results.meta["val"][index])
    return node


def _erase(stage: Stage, reused: set[Node | None], idle: set[Node]) -> None:
    """Erase replaced nodes, and the views that only they needed. Other dead code is the caller's."""
    candidates = sorted((stage.replaced.keys() | stage.spare) - reused, key=stage.scope.position.__getitem__)
    broken = stage.replaced.keys() - reused
    for node in candidates:
        if node not in broken and not broken.isdisjoint(node.all_input_nodes):
            broken.add(node)
    for node in reversed(candidates):
        if node in broken or not (node.users or node in idle):
            stage.scope.graph.erase_node(node)
