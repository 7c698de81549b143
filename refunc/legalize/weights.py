"""A graph's own tensors, which `Legalize` may store in a narrower dtype or with fewer dimensions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from refunc import _torch
from refunc.ir.layout import described
from refunc.ir.scope import Scope, fetch
from refunc.legalize.calls import add_call, first_place_after, set_value
from refunc.ops import subgraphs

aten = torch.ops.aten


@dataclass(frozen=True)
class Weights:
    """What a program's signature says of its placeholders. A GraphModule holds its tensors as attributes instead."""

    tensors: Mapping[Node, torch.Tensor] = field(default_factory=dict)  # Parameters, buffers and constants.
    written: Mapping[int, Node] = field(
        default_factory=dict
    )  # Inputs, by the position of the output that is their new value.


def like_weight(weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(values, weight.requires_grad) if isinstance(weight, torch.nn.Parameter) else values


def merge_leading_dimensions(scope: Scope, weights: Weights, rank_for: Callable[[Node], int | None]) -> None:
    """Give each weight the rank that `rank_for` asks for, and its readers a `reshape` of it.

    Attributes are replaced, unless the graph writes them. Placeholders only get their new shape.
    """
    output, attributes = scope.graph.output_node(), scope.graph.find_nodes(op="get_attr")
    for node in (*weights.tensors, *(node for node in attributes if node in scope.inputs)):
        namesakes = [other for other in attributes if other.target == node.target] if node.op == "get_attr" else [node]
        if len(namesakes) > 1 or (rank := rank_for(node)) is None:
            continue
        wide = described(node.meta["val"]).contiguous
        merged = wide.fresh(
            [*[wide.fresh(wide.size[: wide.rank - rank + 1]).numel], *wide.size[wide.rank - rank + 1 :]]
        )
        if node.op == "get_attr":
            tensor = fetch(scope.module, str(node.target))
            values = tensor.detach().reshape(merged.size).contiguous()
            _torch.replace_attribute(scope.module, str(node.target), like_weight(tensor, values))
        users = list(node.users)
        view = add_call(
            first_place_after(node), aten.reshape.default, (node, list(wide.size)), {}, scope.fakes.tensor(wide), node
        )
        set_value(node, scope.fakes.tensor(merged))
        for user in users:
            user.replace_input_with(node, view)
        for place in (place for place, slot in weights.written.items() if slot is node):
            results = subgraphs.results_of(scope.module)
            arguments, value = (results[place], list(merged.size)), scope.fakes.tensor(merged)
            results[place] = add_call(output, aten.reshape.default, arguments, {}, value, view)
            output.args = (tuple(results),)
