"""The drop-in for `ExportedProgram.run_decompositions`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from refunc import _torch
from refunc._torch import OpOverload
from refunc.calls import public
from refunc.decompose import defaults
from refunc.decompose.policy import Composites, Guards, Policy
from refunc.decompose.table import Entry, Table, is_stock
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
    lowering = _Lowering(decomp_table, decompose_custom_triton_ops, for_runtime)
    try:
        return lowering.run(program)
    except UnsupportedWriteError as refusal:
        return lowering.run_after(refusal, program)


class _Lowering:
    def __init__(self, table: Table | None, triton_ops: bool, for_runtime: bool) -> None:
        self._table, self._triton_ops = table, triton_ops
        so_far, self._whole_custom_ops = _torch.unmaterialized(table)
        entries = tracer_tables.originals(so_far)
        own = {op: entry for op, entry in entries.items() if not is_stock(op, entry)}
        # Hosts' tables hold torch's own entries for hundreds of ops that write, and its method never calls them.
        for op in [op for op in entries if isinstance(op, OpOverload) and _torch.schema(op).is_mutable]:
            if op not in own or own[op] is _torch.registered_entry(op):
                del entries[op]
                own.pop(op, None)
        self._own = Policy(
            own, guards=Guards.CHECKED, inlined=lambda node: subgraphs.rule_of(node).inlined, for_runtime=for_runtime
        )
        self._whole = dataclasses.replace(
            self._own, table=entries, composites=Composites.KEPT, fallback=self._unlisted, as_torch=True
        )

    def run(self, program: ExportedProgram) -> ExportedProgram:
        if reason := _needs_a_trace(program):
            functional = run_stage(program, None, self._own, mode=callers_mode()).graph
            with contextlib.suppress(TorchFaultError), failures_explained():  # Then refunc lowers what it can.
                return handover.retraced(
                    functional, reason, self._for_torch(), self._triton_ops, for_runtime=self._own.for_runtime
                )
        result = run_stage(program, None, self._whole, mode=callers_mode()).graph
        # The order of the nodes keeps an effect in place without tokens too. torch's method fails on one in some
        # subgraphs, and leaves stale names in preserved call signatures.
        if any(map(_has_ordered_effect, _targets(result))) and not module_calls.arguments(result.module_call_graph):
            with contextlib.suppress(RuntimeError, TorchFaultError):
                return handover.retraced(result, "it adds the tokens for ordered effects", {})
        return result

    def run_after(self, refusal: UnsupportedWriteError, program: ExportedProgram) -> ExportedProgram:
        if _needs_a_trace(program):  # With an empty table torch would keep composite ops, which a DTensor cannot run.
            return handover.functionalized_by_torch(program, self._own, refusal, self._for_torch(), self._triton_ops)
        return self.run(handover.functionalized_by_torch(program, self._own, refusal))

    def _unlisted(self, op: OpOverload) -> list[Entry]:
        implied = self._whole_custom_ops is not None and op.namespace != "aten" and op not in self._whole_custom_ops
        return defaults.like_torch(op, whole_table=self._table is None or implied, triton_ops=self._triton_ops)

    def _for_torch(self) -> Table | None:
        return None if self._table is None else tracer_tables.for_stock_tracer(self._table)


def _targets(program: ExportedProgram) -> Iterable[object]:
    nodes = (node for each in subgraphs.all_modules(program.graph_module) for node in each.graph.nodes)
    return {id(node.target): node.target for node in nodes if node.op == "call_function"}.values()


def _has_ordered_effect(target: object) -> bool:
    """torch's form threads a token through such calls, from a new input to a new output."""
    return isinstance(target, OpOverload | _torch.HigherOrderOperator) and _torch.has_side_effect(target)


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
