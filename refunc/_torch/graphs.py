"""Graphs, modules and programs."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._export.verifier import Verifier
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from refunc._torch.operators import Named, Positional

# `map_arg` is annotated as if its function could return only what a node may hold.
map_nodes: Callable[[Any, Callable[[Node], Any]], Any] = map_arg


def copy_graph(graph: Graph) -> Graph:
    """As deepcopy, which however renames a node called `input` and drops what Dynamo sets on nodes."""
    copied = Graph(tracer_cls=graph._tracer_cls, tracer_extras=graph._tracer_extras)
    copied._codegen = copy.deepcopy(graph._codegen)
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        args, kwargs = map_arg(node.args, copies.__getitem__), map_arg(node.kwargs, copies.__getitem__)
        made = copies[node] = add_node(copied, node.name, node.op, node.target, args, kwargs, node.type)
        made.meta.update(node.meta)
        if "custom" in node.meta:
            made.meta["custom"] = copy.copy(node.meta["custom"])
        vars(made).update(vars(node))
    return copied


def assimilate(graph: Graph, edited: Graph) -> None:
    """Make `graph` what its edited copy has become. A node that was kept stays the same object."""
    stale = {node.name: node for node in graph.nodes}
    placed: dict[Node, Node] = {}
    last = graph._root
    for node in edited.nodes:
        args, kwargs = map_arg(node._args, placed.__getitem__), map_arg(node._kwargs, placed.__getitem__)
        kept = stale.get(node.name)
        if kept is None or kept.op != node.op or (kept.target is not node.target and kept.target != node.target):
            kept = add_node(graph, node.name, node.op, node.target, args, kwargs, node.type, before=last._next)
        else:
            del stale[node.name]
            kept._update_args_kwargs(args, kwargs)
            if last._next is not kept:
                last._next._prepend(kept)
        kept.meta = node.meta
        last = placed[node] = kept
    for node in reversed(stale.values()):
        graph.erase_node(node)


def checkpoint(graph: Graph) -> Callable[[], None]:
    """A function that puts the graph back as it is now, with the same nodes, however far an edit has got."""
    saved = [
        (node, node.name, node.op, node.target, node._args, node._kwargs, node.meta.copy()) for node in graph.nodes
    ]
    owner = graph.owning_module

    def restore() -> None:
        graph._find_nodes_lookup_table, graph._len = type(graph._find_nodes_lookup_table)(), len(saved)
        graph._root._prev = graph._root._next = graph._root
        graph._insert, graph.owning_module = graph._root.prepend, owner
        for node, *_ in saved:
            node._input_nodes.clear()
        for node, name, op, target, args, kwargs, meta in saved:
            node.name, node.op, node.target, node.meta, node._erased = name, op, target, meta, False
            node._prev = node._next = node
            node.users.clear()
            node._update_args_kwargs(args, kwargs)
            graph._root._prepend(node)
            graph._find_nodes_lookup_table.insert(node)

    return restore


def add_node(
    graph: Graph,
    name: str,
    op: str,
    target: Any,
    args: Positional,
    kwargs: Named,
    annotation: object = None,
    before: Node | None = None,
) -> Node:
    """`Graph.create_node` under exactly this name, without its costly scan of the arguments."""
    node = Node(graph, name, op, target, args, kwargs, annotation)
    for hook in getattr(graph.owning_module, "_create_node_hooks", ()):
        hook(node)
    graph._graph_namespace._used_names.add(name)
    graph._graph_namespace.associate_name_with_obj(name, node)
    (before or graph._root)._prepend(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


def unused_name(graph: Graph, target: Any) -> str:
    stem = target.overloadpacket.__name__ if isinstance(target, OpOverload) else graph._target_to_str(target)
    return graph._graph_namespace.create_name(stem, None)


def module_around(module: GraphModule, graph: Graph) -> GraphModule:
    """A module like `module` around `graph`: it shares the weights, and is not compiled yet."""
    copied = type(module).__new__(type(module))
    type(copied).__name__ = type(module).__name__
    for name, value in vars(module).items():
        vars(copied)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    adopt_graph(copied, graph)
    return copied


def adopt_graph(module: GraphModule, graph: Graph) -> None:
    """Set the graph without generating code."""
    vars(module)["_graph"] = graph
    graph.owning_module = module


def container_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A copy of a plain module whose children can be replaced without touching the original."""
    copied = copy.copy(module)
    copied._modules = dict(module._modules)
    return copied


def child_modules(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def notify_replaced(module: GraphModule, old: Node, new: Node, user: Node) -> None:
    hook: Any
    for hook in module._replace_hooks:
        hook(old=old, new=new.name, user=user)


def carry_guards(source: ExportedProgram, result: ExportedProgram, shift: int = 0) -> None:
    """Keep the input guards, which a shape environment need not know. `shift` new arguments come before the old."""

    def moved(match: re.Match[str]) -> str:
        return str(int(match[0]) + shift)

    result._guards_code = [re.sub(r"(?<=L\['flat_args'\]\[)\d+", moved, code) for code in source._guards_code]


def remove_tokens(program: ExportedProgram) -> None:
    """Turn each `with_effects` into its plain call, whose place then keeps the order."""
    from torch.export._remove_effect_tokens_pass import _remove_effect_tokens

    tokens, output = len(program.graph_signature.output_tokens), program.graph.output_node()
    signatures = [entry.signature for entry in program.module_call_graph if entry.signature]
    arguments = [argument for signature in signatures for argument in (*signature.inputs, *signature.outputs)]

    def follow(old: Node, new: str, user: Node) -> None:
        for argument in arguments:
            argument.name = new if argument.name == old.name else argument.name

    with program.graph_module._set_replace_hook(follow):
        _remove_effect_tokens(program)
    if "val" in output.meta:
        output.meta["val"] = output.meta["val"][tokens:]


def compile_lock() -> contextlib.AbstractContextManager[object]:
    """Dynamo's own, since a backend is called under it and a decomposition may ask for it."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def training_verifier() -> type[Verifier]:
    from torch._export.verifier import TrainingIRVerifier

    return TrainingIRVerifier


def aot_autograd_module() -> object:
    """Where `aot_export_module` is looked up."""
    from torch._functorch import aot_autograd

    return aot_autograd


def node_source(node: Node, pass_name: str) -> object:
    """An entry of `meta["from_node"]`. Given the node, some versions would copy its whole history."""
    from torch.fx.traceback import NodeSource, NodeSourceAction

    source = NodeSource(None, pass_name, NodeSourceAction.CREATE)
    source.node_info = NodeSource.NodeInfo(node.name, str(node.target), id(node.graph))
    source.from_node = list(node.meta.get("from_node", ()))
    return source


def tensor_metadata(tensor: torch.Tensor) -> object:
    from torch.fx.passes.shape_prop import _extract_tensor_metadata

    return _extract_tensor_metadata(tensor)
