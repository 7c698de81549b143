"""The `no_grad` and autocast blocks of a trace above autograd, as the higher-order ops that torch.export gives."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from refunc import _torch
from refunc._torch import Positional
from refunc.ops import record

REGIONS = "refunc_regions"  # In the `meta` of a node, until it is wrapped: the regions around it, outermost first.


class Region(NamedTuple):
    op: str
    args: Positional

    @classmethod
    def of_grad_mode(cls, enabled: bool) -> Region:
        return cls("wrap_with_set_grad_enabled", (enabled,))

    @classmethod
    def of_autocast(cls, device: str) -> Region:
        """As autocast is now."""
        state = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), torch.is_autocast_cache_enabled()
        return cls("wrap_with_autocast", (device, *state))


def wrap_regions(module: GraphModule) -> None:
    """Move each run of nodes in one region into a subgraph. No code is generated."""
    for region, run in [(region, list(run)) for region, run in itertools.groupby(_regions(module), lambda row: row[0])]:
        inside: dict[Node, None] = {}
        for _, node in run if region else ():
            if record.computes_size(node) and inside.keys().isdisjoint(node.all_input_nodes):
                node.meta.pop(REGIONS, None)  # A size belongs to no region, and later nodes may share it.
            else:
                inside[node] = None
        if region and inside:
            _wrap(module, list(inside), region)


def switch_regions(module: GraphModule) -> None:
    """Enter and leave each region by a call, as AOTAutograd's graphs do."""
    graph, entered = module.graph, list[tuple[Region, Node]]()

    def switch(function: Callable[..., object], *args: Any) -> Node:
        (node := graph.call_function(function, args)).meta["val"] = None
        return node

    for node in list(graph.nodes):
        regions = node.meta.pop(REGIONS, () if node.op == "output" else [region for region, _ in entered])
        with graph.inserting_before(node):
            while [region for region, _ in entered] != list(regions[: len(entered)]):
                region, start = entered.pop()
                is_autocast = start.target is _torch.ENTER_AUTOCAST
                switch(_torch.EXIT_AUTOCAST, start) if is_autocast else switch(
                    _torch.SET_GRAD_ENABLED, not region.args[0]
                )
            for region in regions[len(entered) :]:
                function = _torch.ENTER_AUTOCAST if region.op == "wrap_with_autocast" else _torch.SET_GRAD_ENABLED
                entered.append((region, switch(function, *region.args)))


def _regions(module: GraphModule) -> Iterator[tuple[Region | None, Node]]:
    """Each call with its outermost region, which it no longer names. An assertion goes with the call before it."""
    regions: tuple[Region, ...] = ()
    for node in module.graph.nodes:
        if node.op not in ("placeholder", "output"):
            regions = node.meta.pop(REGIONS, regions)
            if regions:
                node.meta[REGIONS] = regions[1:]
            yield (regions[0] if regions else None), node


def _wrap(module: GraphModule, nodes: Sequence[Node], region: Region) -> None:
    graph, inside = module.graph, set(nodes)
    operands = list(dict.fromkeys(arg for node in nodes for arg in node.all_input_nodes if arg not in inside))
    results = [node for node in nodes if not inside.issuperset(node.users)]
    name = next(name for i in itertools.count(1) if not hasattr(module, name := f"submod_{i}"))
    module.add_module(name, _body(module, nodes, operands, results))
    shared = {"nn_module_stack": _enclosing_modules(nodes)}
    op = _torch.higher_order(region.op)
    with graph.inserting_before(nodes[-1].next):
        body = graph.create_node("get_attr", name)
        call = graph.call_function(op, (*region.args, body, *operands))
        body.meta.update(shared)
        call.meta.update(shared, val=tuple(result.meta["val"] for result in results))
        call.meta["torch_fn"] = region.op, f"{type(op).__name__}.{region.op}"
        for index, result in enumerate(results):
            picked = graph.call_function(operator.getitem, (call, index))
            picked.meta = {key: item for key, item in result.meta.items() if key not in (REGIONS, "unbacked_bindings")}
            picked.meta["nn_module_stack"] = dict(shared["nn_module_stack"])
            result.replace_all_uses_with(picked, lambda user: user not in inside)
    for node in reversed(nodes):
        graph.erase_node(node)


def _enclosing_modules(nodes: Sequence[Node]) -> dict[str, object]:
    """Those that all the calls are in. An assertion is in none."""
    stacks = (node.meta["nn_module_stack"].items() for node in nodes if "stack_trace" in node.meta)
    return dict(rows[0] for rows in itertools.takewhile(lambda rows: rows.count(rows[0]) == len(rows), zip(*stacks)))


def _body(module: GraphModule, nodes: Sequence[Node], operands: Sequence[Node], results: Sequence[Node]) -> GraphModule:
    body = record.module_without_code(graph := Graph())
    copies = {
        operand: _torch.add_node(graph, operand.name, "placeholder", operand.name, (), {}) for operand in operands
    }
    for operand, slot in copies.items():
        slot.meta["val"] = operand.meta.get("val")
    for node in nodes:
        args, kwargs = _torch.map_nodes((node.args, node.kwargs), copies.__getitem__)
        copies[node] = _torch.add_node(graph, node.name, node.op, node.target, args, kwargs)
        copies[node].meta.update(node.meta)
        if node.op == "get_attr":
            setattr(body, str(node.target), getattr(module, str(node.target)))
    graph.output(tuple(copies[result] for result in results))
    wrap_regions(body)
    return body
