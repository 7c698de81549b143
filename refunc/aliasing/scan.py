"""Finding the writes in a graph: the one scan that a clean graph pays for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.aliasing import links as sharing
from refunc.errors import InputError, UnsupportedWriteError, brief, refusal
from refunc.ir.layout import Layout, leaves
from refunc.ir.scope import Scope, is_input
from refunc.ops import effects, record, subgraphs
from refunc.ops.effects import Kind
from refunc.ops.subgraphs import Runs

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
            if effects.call_writes(_torch.aten_op(node.target), node.args, node.kwargs):  # type: ignore[arg-type]
                found.writes.append(node)
        else:
            (found.higher_order if kind is Kind.HIGHER_ORDER else found.others).append(node)
    return found


def write_backs(module: GraphModule) -> list[Node]:
    """The copies into inputs that a functional GraphModule may end with."""
    found: dict[Any, Node] = {}
    node = module.graph.output_node().prev
    while _torch.aten_op(node.target) is aten.copy_.default and node.args:
        target: Any = node.args[0]
        if target.target is aten.detach.default:  # How a write under no_grad reaches a leaf.
            target = target.args[0]
        if not is_input(target) or (target.op, target.target) in found:
            break
        found[target.op, target.target] = node
        node = node.prev
    return list(found.values())


def inner_writes(node: Node) -> bool:
    """Whether a subgraph of this higher-order node may write, at any depth."""
    bodies = (subgraphs.body_of(each) for each in subgraphs.flow_of(node).bodies)
    scans = (suspects(module) for body in bodies for module in subgraphs.all_modules(body))
    return any(found.writes or found.others for found in scans)


def call_writes(scope: Scope, node: Node) -> bool:
    """Whether a Python-level call writes. Refuses one whose effects are unknown."""
    if not any(leaves(scope.info(each), Layout) for each in node.all_input_nodes):
        return False
    if effects.kind_of(node) is Kind.UNKNOWN:
        raise unknown_effects(node)
    try:
        return record.inspect(scope, node).writes
    except InputError:
        raise
    except Exception as error:
        reason = f"Its effects are unknown: it does not run on fake tensors ({brief(error)})."
        raise refusal(node, f"{reason} Trace the model with torch.export.") from error


def unknown_effects(node: Node) -> UnsupportedWriteError:
    return refusal(
        node,
        "Its effects are unknown: refunc cannot see inside it, so it may write to its arguments or "
        "return a view. Trace through it, or register it with torch.library.custom_op.",
    )


def written(scope: Scope, node: Node) -> list[Node]:
    """The arguments that an op, or the subgraphs of a higher-order op, write to."""
    op = _torch.aten_op(node.target)
    if op is not None:
        return effects.written_nodes(node, op)
    operands = subgraphs.flow_of(node).operands
    return [operands[index] for index in written_operands(scope, node)]


def written_operands(scope: Scope, node: Node) -> list[int]:
    key = written_operands, node
    if key not in scope.cache:
        scope.cache[key] = sorted(set(_written_slots(scope, node))) if inner_writes(node) else []
    return scope.cache[key]


def _written_slots(scope: Scope, node: Node) -> Iterator[int]:
    flow = subgraphs.flow_of(node)
    for reference in flow.bodies:
        inner = sharing.inner_scope(scope, node, subgraphs.body_of(reference))
        found = suspects(inner.module)
        targets = [target for write in found.writes + found.higher_order for target in written(inner, write)]
        memories = {memory for target in targets for memory in sharing.possible_memories(inner, target)}
        slots = inner.graph.find_nodes(op="placeholder")
        for source, placement in inner.inputs.items():
            if placement.memory not in memories:
                continue
            if source.op == "get_attr":
                raise refusal(node, f"Its subgraph writes to the constant `{source.target}`. Pass it as an operand.")
            if flow.runs is Runs.UNKNOWN:
                reason = "Its subgraph writes to an operand, and refunc has no rule for this higher-order op."
                raise refusal(node, f"{reason} Write to a clone inside it, and return that.")
            if flow.runs is Runs.REPEATEDLY and reference is not flow.bodies[-1]:
                raise refusal(node, "Its condition writes to an operand. Move the write into the loop's body.")
            yield slots.index(source)
