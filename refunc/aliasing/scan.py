"""Finding the writes in a graph: the one scan that a clean graph pays for."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.errors import FakeRunError, Unsupported, refusal
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope, is_input
from refunc.ops import effects, record, subgraphs
from refunc.ops.effects import Kind, unknown_effects

aten = torch.ops.aten


class Suspects(NamedTuple):
    writes: list[Node]  # Ops that certainly write.
    higher_order: list[Node]
    others: list[Node]  # Python-level and unknown calls.


def suspects(module: GraphModule) -> Suspects:
    found = Suspects([], [], [])
    pure: set[int] = set()  # Hashing an op runs Python code; hashing its id does not.
    for node in module.graph.nodes:
        if id(node.target) in pure:
            continue
        kind = effects.kind_of(node)
        if kind is Kind.PURE:
            if node.op == "call_function":
                pure.add(id(node.target))
        elif kind is Kind.WRITER:
            if (op := _torch.aten_op(node.target)) and effects.call_writes(op, node.args, node.kwargs):
                found.writes.append(node)
        else:
            (found.higher_order if kind is Kind.HIGHER_ORDER else found.others).append(node)
    return found


def write_backs(module: GraphModule) -> list[Node]:
    """The copies into inputs that a functional GraphModule may end with."""
    found: dict[Hashable, Node] = {}
    node = module.graph.output_node().prev
    while _torch.aten_op(node.target) is aten.copy_.default and node.args:
        target = node.args[0]
        if isinstance(target, Node) and target.target is aten.detach.default:  # How an untracked write reaches a leaf.
            target = target.args[0]
        if not (isinstance(target, Node) and is_input(target)) or (target.op, target.target) in found:
            break
        found[target.op, target.target] = node
        node = node.prev
    return list(found.values())


def inner_writes(node: Node, seen: dict[Hashable, bool] | None = None) -> bool:
    """Whether this higher-order node, or a subgraph of it at any depth, may write. `seen` keeps the answers."""
    if (kernel := subgraphs.rule_of(node).kernel) is not None:
        return bool(kernel.written(node))
    seen = {} if seen is None else seen
    for body in map(subgraphs.body_of, subgraphs.flow_of(node).bodies):
        key = inner_writes, body
        if key not in seen:
            found = suspects(body)
            seen[key] = bool(found.writes or found.others) or any(inner_writes(n, seen) for n in found.higher_order)
        if seen[key]:
            return True
    return False


def call_writes(scope: Scope, node: Node) -> bool:
    """Whether a Python-level call writes. Refuses one whose effects are unknown."""
    if not any(leaves(scope.info(operand), Layout) for operand in node.all_input_nodes):
        return False
    if effects.kind_of(node) is Kind.UNKNOWN:
        raise unknown_effects(node)
    try:
        return record.inspect(scope, node).writes
    except (FakeRunError, Unsupported) as error:
        reason = f"Its effects are unknown: it does not run on fake tensors ({error})."
        raise refusal(node, f"{reason} Trace the model with torch.export.") from error
