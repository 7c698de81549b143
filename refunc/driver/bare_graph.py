"""An `fx.Graph` with no module around it, as Inductor's hooks give one. Its holder goes on using that very object."""

from __future__ import annotations

import torch
from torch.fx import Graph, GraphModule

from refunc import _torch
from refunc.errors import InputError
from refunc.ir.modules import take_over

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
    _torch.assimilate(graph, edited.graph)
    if owner is not None:
        take_over(owner, edited, graph)


def _check_stands_alone(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op in _FETCHING:
            raise InputError(f"the graph has no owning module to hold `{node.target}`. Pass a GraphModule.")
