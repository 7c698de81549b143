"""Writes that `torch.export.export` performed for real while it traced, so that the program starts one call late."""

from __future__ import annotations

from collections.abc import Collection

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from refunc import _torch
from refunc.errors import warn
from refunc.ops import effects, subgraphs


def warn_of_early_writes(graph: object) -> None:
    if not isinstance(graph, ExportedProgram) or not graph.constants:
        return
    specs = zip(graph.graph.find_nodes(op="placeholder"), graph.graph_signature.input_specs)
    constants = {slot: spec.target for slot, spec in specs if spec.kind is InputKind.CONSTANT_TENSOR}
    if names := [f"`{name}`" for slot, name in constants.items() if _was_advanced(slot, constants)]:
        warn(
            f"the program writes to {', '.join(names)}, which the model did not register as a buffer. Unless strict, "
            "torch.export.export performs such a write while it traces, so the program may start one call late. "
            "Use refunc.export, which puts the value back."
        )


def _was_advanced(constant: Node, constants: Collection[Node]) -> bool:
    pending = [constant]
    for node in pending:
        for user in node.users:
            op = _torch.aten_op(user.target)
            if op is not None and node in effects.written_nodes(user, op):
                if _torch.runs_on_real_tensors(op) and all(n is node or n in constants for n in user.all_input_nodes):
                    return True
                pending.append(user)
            elif subgraphs.name_of(user) and _was_advanced_inside(user, node, constants):
                return True
    return False


def _was_advanced_inside(call: Node, operand: Node, constants: Collection[Node]) -> bool:
    flow = subgraphs.flow_of(call)
    for body in map(subgraphs.body_of, flow.bodies if flow.runs is subgraphs.Runs.ONCE else ()):
        given = dict(zip(body.graph.find_nodes(op="placeholder"), flow.operands))
        inner = [slot for slot, outer in given.items() if outer is operand or outer in constants]
        if any(_was_advanced(slot, inner) for slot, outer in given.items() if outer is operand):
            return True
    return False
