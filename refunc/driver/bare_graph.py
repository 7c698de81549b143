"""An `fx.Graph` with no module around it, as Inductor's hooks give one. Its holder goes on using that very object."""

from __future__ import annotations

import torch
from torch.fx import Graph, GraphModule, Node

from refunc import _torch
from refunc.errors import InputError
from refunc.ir.modules import recompile_all

_FETCHING = ("get_attr", "call_module")


def module_for(graph: Graph) -> GraphModule:
    """A module around a copy of the graph."""
    if graph.owning_module is not None:
        module = _torch.module_around(graph.owning_module, _torch.copy_graph(graph))
        module.recompile()
        return module
    _check_stands_alone(graph)
    return GraphModule(torch.nn.Module(), _torch.copy_graph(graph))


def write_into(graph: Graph, edited: GraphModule) -> None:
    """Make `graph` what its edited copy has become. A node that was kept stays the same object."""
    owner = graph.owning_module
    if owner is None:
        _check_stands_alone(edited.graph)
    stale = {(node.name, node.op, node.target): node for node in graph.nodes}
    placed: dict[Node, Node] = {}
    for node in edited.graph.nodes:
        args, kwargs = _torch.map_nodes((node.args, node.kwargs), placed.__getitem__)
        kept = stale.pop((node.name, node.op, node.target), None)
        if kept is None:
            kept = _torch.add_node(graph, node.name, node.op, node.target, args, kwargs, node.type)
        else:
            kept.args, kept.kwargs = args, kwargs
            if (last := next(iter(reversed(graph.nodes)))) is not kept:
                last.append(kept)
        kept.meta, placed[node] = node.meta, kept
    for node in reversed(stale.values()):
        graph.erase_node(node)
    if owner is not None:
        vars(owner).update(vars(edited))
        _torch.adopt_graph(owner, graph)
        recompile_all(owner)


def _check_stands_alone(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op in _FETCHING:
            raise InputError(f"the graph has no owning module to hold `{node.target}`. Pass a GraphModule.")
