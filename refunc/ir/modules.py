"""Modules: their state, and copies that share the weights."""

from __future__ import annotations

import torch
from torch.fx import Graph, GraphModule

from refunc import _torch


def copy_module(module: GraphModule, *, own_graph: bool = True) -> GraphModule:
    """A copy whose graphs, at every depth, can be edited. Call `recompile_all` before running it.

    Without `own_graph`, it takes over the outermost graph itself.
    """
    copied = _torch.module_around(module, _torch.copy_graph(module.graph) if own_graph else module.graph)
    _copy_subgraphs(copied)
    return copied


def _copy_subgraphs(module: torch.nn.Module) -> None:
    children = _torch.child_modules(module)
    for name, child in children.items():
        if isinstance(child, GraphModule):
            children[name] = copy_module(child)
        elif child is not None and any(isinstance(descendant, GraphModule) for descendant in child.modules()):
            children[name] = _torch.container_copy(child)
            _copy_subgraphs(children[name])


def recompile_all(module: GraphModule) -> None:
    """Each graph once, though most GraphModules recompile their own children."""
    containers = (descendant for descendant in module.modules() if not _torch.recompiles_its_children(descendant))
    for submodule in (module, *(child for container in containers for child in container.children())):
        if isinstance(submodule, GraphModule):
            submodule.recompile()


def take_over(module: GraphModule, edited: GraphModule, graph: Graph) -> None:
    """Make `module` what its edited copy has become, around `graph`."""
    vars(module).update(vars(edited))
    _torch.adopt_graph(module, graph)
    recompile_all(module)


def state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }
