"""Reading a node's call, and making a node for a call that is in no graph yet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from refunc import _torch
from refunc._torch import Kwargs, Named, Positional
from refunc.ir.fakes import Fakes
from refunc.ir.layout import described
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import SYMBOLIC
from refunc.ops import traits
from refunc.ops.traits import Trait

_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")


def packets(names: str) -> frozenset[object]:
    return frozenset(getattr(torch.ops.aten, name) for name in names.split())


def is_about_shape(node: Node) -> bool:
    """Whether it only reads or checks what a tensor is, and none of its elements."""
    is_bookkeeping = traits.has(node, Trait.SIZE_QUERY) or traits.has(node, Trait.ASSERTION)
    return is_bookkeeping and traits.has(node, Trait.READS_SHAPE_ONLY)


def set_value(node: Node, value: object) -> None:
    node.meta["val"] = value
    for stale in ("tensor_meta", "example_value", "eager_input_vals"):
        node.meta.pop(stale, None)


def first_place_after(node: Node) -> Node:
    """Where a call may go: before the node returned."""
    while (node := node.next).op == "placeholder":
        pass
    return node


def add_call(before: Node, op: Any, args: Positional, kwargs: Named, value: object, origin: Node) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    node.meta.update({key: origin.meta[key] for key in _PROVENANCE if key in origin.meta}, val=value)
    return node


def tensors_at(node: Node) -> list[torch.Tensor]:
    """Those that the node gives and takes."""
    return leaves([call.meta.get("val") for call in (node, *node.all_input_nodes)], torch.Tensor)


def described_arguments(node: Node) -> tuple[Any, Any]:
    return _torch.map_nodes((node.args, node.kwargs), lambda operand: described(operand.meta.get("val")))


def by_position(op: _torch.OpOverload, named: Kwargs) -> tuple[Positional, Named]:
    """The arguments by position as far as that goes, and the rest by keyword."""
    rest, args = dict(named), []
    for argument in _torch.schema(op).arguments:
        if argument.kwarg_only or argument.name not in rest:
            break
        args.append(rest.pop(argument.name))
    return tuple(args), rest


def fakes_of(value: object) -> Fakes:
    return Fakes(next((fake.fake_mode for fake in leaves(value, _torch.FakeTensor)), None))


def trial_node(op: Any, args: Sequence[object], kwargs: Mapping[str, object], result: object) -> Node:
    """A call to ask a selection about, with a placeholder for each fake tensor and symbolic number."""
    graph = Graph()

    def placeholder(leaf: object) -> object:
        if not isinstance(leaf, (torch.Tensor, *SYMBOLIC)):
            return leaf
        slot = graph.placeholder(f"arg{len(graph.nodes)}")
        slot.meta["val"] = leaf
        return slot

    node = graph.call_function(op, *mapped(placeholder, (tuple(args), dict(kwargs))))
    node.meta["val"] = result
    return node
