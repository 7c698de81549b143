"""Decomposing the calls that hide a write or a table op: Python-level calls, composite ops, in-place decompositions."""

from __future__ import annotations

from collections.abc import Hashable

from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing import links, scan
from refunc.aliasing.regions import inner_scopes
from refunc.decompose import collectives
from refunc.decompose.builder import Builder
from refunc.decompose.substitution import Replacement, Substitution
from refunc.errors import FakeRunError, Unsupported, blaming
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves
from refunc.ir.scope import Placement, Scope
from refunc.ops import effects, functional_forms, record, subgraphs
from refunc.ops.effects import Kind


def expand(
    builder: Builder, scope: Scope, *, copies_back: bool = False, writes: bool = True, ops_only: bool = False
) -> bool:
    """Afterwards every write is one plain op. With `writes=False`, only table ops are brought to light.

    With `ops_only`, tensor methods, torch's functions and modules become the ops that they call.
    """
    if writes and collectives.functionalize(scope, builder.policy.keep):
        expand(builder, scope.renewed(), copies_back=copies_back, ops_only=ops_only)
        return True
    inside = [expand(builder, inner, writes=writes, ops_only=ops_only) for inner in inner_scopes(scope)]
    chosen = _hidden_writes(builder, scope, copies_back) if writes else set()
    if builder.policy.decomposes:
        chosen |= {node for node in scope.graph.nodes if _hides_decomp(builder, scope, node)}
    if ops_only:
        chosen.update(node for node in scope.graph.nodes if _is_python_call(scope, node))
    if not chosen:
        return any(inside)
    sweep = Substitution(scope)
    return sweep.run(lambda node: _expanded(builder, sweep, node) if node in chosen else None) or any(inside)


def _hidden_writes(builder: Builder, scope: Scope, copies_back: bool) -> set[Node]:
    found = scan.suspects(scope.module)
    chosen = {node for node in found.others if scan.call_writes(scope, node)}
    if found.writes or chosen:
        chosen |= _modules_reading_state(scope, found, chosen)
    for node in set(found.writes).difference(scan.write_backs(scope.module) if copies_back else ()):
        op = _torch.aten_op(node.target)
        if builder.keeps_write(node):
            continue
        if op is not None and (_has_decomp(builder, op) or functional_forms.needs_expansion(op)):
            chosen.add(node)
    return chosen


def _has_decomp(builder: Builder, op: OpOverload) -> bool:
    decomps = builder.decomps(op)
    return bool(decomps) and not (effects.signature(op).metadata and _torch.is_stock_decomp(op, decomps[0]))


def _modules_reading_state(scope: Scope, found: scan.Suspects, writing: set[Node]) -> set[Node]:
    """Module calls whose weights some other node can write, so that their reads must be visible."""

    def memories(node: Node) -> set[Hashable]:
        return {Placement.of(tensor).allocation for tensor in record.module_state(scope, node).values()}

    exposed = {placement.allocation for node, placement in scope.inputs.items() if node.op == "get_attr"}
    exposed = exposed.union(*map(memories, writing))
    return {node for node in found.others if effects.kind_of(node) is Kind.TRACEABLE and memories(node) & exposed}


def _is_python_call(scope: Scope, node: Node) -> bool:
    if type(node.target) is OpOverload or not node.op.startswith("call") or _torch.aten_op(node.target):
        return False
    if node.op == "call_method" or effects.kind_of(node) is Kind.TRACEABLE:
        return True
    is_operator = _torch.home_of(node.target) in ("_operator", "builtins")
    return is_operator and any(isinstance(scope.info(operand), Layout) for operand in node.all_input_nodes)


def _hides_decomp(builder: Builder, scope: Scope, node: Node) -> bool:
    op = _torch.aten_op(node.target)
    if op is not None and (not builder.look_inside or builder.decomps(op) or not _torch.is_composite(op)):
        return False
    if not _gives_known_tensors(scope, node) or not builder.applies_to(node):
        return False
    keep = builder.table.__contains__ if builder.look_inside else lambda op: True
    try:
        recording = record.inspect(scope, node, keep=keep, purpose=id(builder.table))
    except (FakeRunError, Unsupported):
        return False  # It stays whole. If its effects matter, the scan has refused it.
    return builder.policy.legal is not None or any(builder.decomps(op) for op, _ in recording.calls())


def _gives_known_tensors(scope: Scope, node: Node) -> bool:
    """Whether it is a call that computes tensors, and that can be recorded."""
    if not node.op.startswith("call") or subgraphs.name_of(node) or effects.is_transform(node.target):
        return False
    if "val" not in node.meta or links.picked(scope, node) or effects.kind_of(node) is Kind.UNKNOWN:
        return False
    return bool(leaves(scope.info(node), Layout))


def _expanded(builder: Builder, sweep: Substitution, node: Node) -> Replacement | None:
    call, inputs = sweep.call_of(node)
    op = _torch.aten_op(node.target)
    with blaming(node):
        if op is not None and _has_decomp(builder, op):
            fragment = builder.for_node(sweep.scope, node, op, call)
            if fragment is None and functional_forms.needs_expansion(op):
                fragment = builder.for_composite(sweep.scope, node, call)
        else:
            fragment = builder.for_composite(sweep.scope, node, call)
    return None if fragment is None else Replacement(sweep.inline(node, fragment, inputs))
