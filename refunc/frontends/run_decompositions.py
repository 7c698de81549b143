"""The drop-in for `ExportedProgram.run_decompositions`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from refunc import _torch
from refunc.calls import public
from refunc.decompose import defaults
from refunc.decompose.policy import Composites, Guards, Policy
from refunc.decompose.table import Entry, Operator, Table, is_stock
from refunc.driver import module_calls
from refunc.driver.early_writes import warn_of_early_writes
from refunc.driver.run import run_stage
from refunc.errors import InputError, TorchFaultError, UnsupportedWriteError, op_name
from refunc.frontends import handover, tracer_tables
from refunc.frontends.aot_errors import failures_explained
from refunc.ir.modes import SWITCHES, callers_mode
from refunc.ops import effects, subgraphs
from refunc.ops.higher_order.rules import FUNCTIONALIZED, rule_for


@public
def run_decompositions(
    program: ExportedProgram,
    decomp_table: Table | None = None,
    decompose_custom_triton_ops: bool = False,
    *,
    for_runtime: bool = False,
) -> ExportedProgram:
    """Drop-in for `ExportedProgram.run_decompositions` whose table may hold in-place code.

    The result has the form that torch's method gives, but nothing is traced again, so the nodes that
    need no lowering keep their names and `meta`. With `for_runtime`, it keeps nothing that only eager's gradients,
    strides or generator need.
    """
    if not isinstance(program, ExportedProgram):
        raise InputError(f"expected an ExportedProgram; got {type(program).__name__}")
    warn_of_early_writes(program)
    decomp_table = None if decomp_table is None else _applicable(decomp_table)
    own = Policy(
        tracer_tables.own_entries(decomp_table), guards=Guards.CHECKED, inlined=_is_inlined, for_runtime=for_runtime
    )
    try:
        return _lowered(program, own, decomp_table, decompose_custom_triton_ops)
    except UnsupportedWriteError as refusal:
        if _needs_a_trace(program):  # With an empty table it would keep composite ops, which a DTensor cannot run.
            return handover.functionalized_by_torch(
                program, own, refusal, _for_torch(decomp_table), decompose_custom_triton_ops
            )
        functional = handover.functionalized_by_torch(program, own, refusal)
    return _lowered(functional, own, decomp_table, decompose_custom_triton_ops)


def _lowered(program: ExportedProgram, own: Policy, table: Table | None, triton_ops: bool) -> ExportedProgram:
    """`own` holds the entries that are not torch's."""
    if reason := _needs_a_trace(program):
        functional = run_stage(program, None, own, mode=callers_mode()).graph
        with contextlib.suppress(TorchFaultError), failures_explained():  # Then refunc lowers what it can.
            return handover.retraced(functional, reason, _for_torch(table), triton_ops)
    policy = dataclasses.replace(
        own,
        table=tracer_tables.originals(table),
        composites=Composites.KEPT,
        fallback=functools.partial(defaults.like_torch, whole_table=table is None, triton_ops=triton_ops),
        as_torch=True,
    )
    result = run_stage(program, None, policy, mode=callers_mode()).graph
    # The order of the nodes keeps an effect in place without tokens too. torch's method fails on one in some
    # subgraphs, and leaves stale names in preserved call signatures.
    if any(map(_has_ordered_effect, _targets(result))) and not _preserves_calls(result):
        with contextlib.suppress(RuntimeError, TorchFaultError):
            return handover.retraced(result, "it adds the tokens for ordered effects", {})
    return result


def _for_torch(table: Table | None) -> Table | None:
    return None if table is None else tracer_tables.for_stock_tracer(table)


def _is_inlined(region: Node) -> bool:
    return subgraphs.rule_of(region).inlined


def _applicable(table: Table) -> Table:
    """Without torch's own entries for ops that write. Hosts' tables hold hundreds, and its method never calls them."""

    def is_unused(op: Operator, entry: Entry) -> bool:
        if not (isinstance(op, _torch.OpOverload) and _torch.schema(op).is_mutable):
            return False
        return is_stock(op, entry) or entry is _torch.registered_entry(op)

    return {op: entry for op, entry in tracer_tables.originals(table).items() if not is_unused(op, entry)}


def _nodes(program: ExportedProgram) -> list[Node]:
    return [node for each in subgraphs.all_modules(program.graph_module) for node in each.graph.nodes]


def _targets(program: ExportedProgram) -> Iterable[object]:
    return {id(node.target): node.target for node in _nodes(program) if node.op == "call_function"}.values()


def _preserves_calls(program: ExportedProgram) -> bool:
    return bool(module_calls.arguments(program.module_call_graph))


def _has_ordered_effect(target: object) -> bool:
    """torch's form threads a token through such calls, from a new input to a new output."""
    return isinstance(target, _torch.OpOverload | _torch.HigherOrderOperator) and _torch.has_side_effect(target)


def _needs_a_trace(program: ExportedProgram) -> str | None:
    """What the program holds that only a trace takes apart: see notes/lowering.md."""
    if any(spec.kind in (InputKind.CUSTOM_OBJ, InputKind.TOKEN) for spec in program.graph_signature.input_specs):
        return "the program takes a script object or a token"
    inputs = (slot.meta.get("val") for slot in program.graph.find_nodes(op="placeholder"))
    weights = (*program.state_dict.values(), *program.constants.values())  # Loading leaves their class out of `meta`.
    if any(map(_torch.is_subclass, (*inputs, *weights))):
        return "the program holds a tensor subclass"
    for target in _targets(program):
        rule = rule_for(target)
        if rule.opaque and rule is not FUNCTIONALIZED if rule else effects.is_transform(target) or target in SWITCHES:
            return f"the program calls {op_name(target)}"
    return None
