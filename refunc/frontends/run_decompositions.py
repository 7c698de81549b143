"""The drop-in for `ExportedProgram.run_decompositions`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Mapping

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from refunc import _torch
from refunc._torch import OpOverload
from refunc.calls import public
from refunc.decompose import defaults
from refunc.decompose.policy import Composites, Guards, Policy
from refunc.decompose.table import Decomposition, Operator, Table, is_key, is_stock
from refunc.driver import module_calls
from refunc.driver.early_writes import warn_of_early_writes
from refunc.driver.run import is_plainly_functional, run_stage
from refunc.driver.stride_guards import guards_for_checks
from refunc.driver.workspace import Workspace
from refunc.errors import InputError, RefuncError, TorchFaultError, UnsupportedWriteError, brief, op_name
from refunc.fallback import gate
from refunc.fallback.no_grad import all_but_gradient_stops, marks_as_copies
from refunc.ir.modes import SWITCHES, callers_mode
from refunc.ops import effects, subgraphs, traits
from refunc.ops.higher_order.rules import FUNCTIONALIZED, rule_for
from refunc.ops.traits import Trait
from refunc.simplify.consumers import Consumer, drop_stride_checks
from refunc.tracing import tables
from refunc.tracing.errors import failures_explained

aten = torch.ops.aten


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
    consumer = Consumer.RUNTIME if for_runtime else Consumer.EAGER
    return _Lowering(decomp_table, decompose_custom_triton_ops, consumer).lower(program)


def run_for_host(program: ExportedProgram, table: Table | None, triton_ops: bool) -> ExportedProgram:
    """What `patch_torch` puts in the place of torch's method. It falls back to that method, where that is right."""
    try:
        return _Lowering(table, triton_ops, Consumer.HOST).lower(program)
    except TorchFaultError:
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, RefuncError) else f"refunc failed with {brief(error)}"
    cause = reason if is_plainly_functional(program) else RefuncError(reason)
    return gate.retraced(program, cause, table, triton_ops, Consumer.HOST)


class _Lowering:
    def __init__(self, table: Table | None, triton_ops: bool, consumer: Consumer) -> None:
        self._table, self._triton_ops = table, triton_ops
        decomps, self._whole_custom_ops = _decomps_of(table, consumer)
        own = {op: decomp for op, decomp in decomps.items() if not is_stock(op, decomp)}
        self._own = Policy(
            own, guards=Guards.CHECKED, inlined=lambda node: subgraphs.rule_of(node).inlined, consumer=consumer
        )
        self._whole = dataclasses.replace(
            self._own, table=decomps, composites=Composites.KEPT, fallback=self._unlisted, as_torch=True
        )
        self._keeps_detach = table is not None and aten.detach.default not in decomps

    def lower(self, program: ExportedProgram) -> ExportedProgram:
        warn_of_early_writes(program)
        try:
            return self.run(program)
        except UnsupportedWriteError as refusal:
            return self.run_after(refusal, program)

    def run(self, program: ExportedProgram) -> ExportedProgram:
        if reason := _needs_a_trace(program):
            functional = run_stage(program, None, self._own, mode=callers_mode()).graph
            with contextlib.suppress(TorchFaultError), failures_explained():  # Then refunc lowers what it can.
                return gate.retraced(functional, reason, self._for_torch(), self._triton_ops, self._own.consumer)
        result = self._in_torchs_form(program)
        # The order of the nodes keeps an effect in place without tokens too. torch's method fails on one in some
        # subgraphs, and leaves stale names in preserved call signatures.
        has_effects = any(map(_has_ordered_effect, subgraphs.targets_in(result.graph_module)))
        if has_effects and not module_calls.arguments(result.module_call_graph):
            with contextlib.suppress(RuntimeError, TorchFaultError):
                return gate.retraced(result, "it adds the tokens for ordered effects", {})
        return result

    def _in_torchs_form(self, program: ExportedProgram) -> ExportedProgram:
        consumer, guards = self._own.consumer, list[str]()
        trains = consumer is Consumer.EAGER and program.graph_signature.backward_signature is None

        def finish(space: Workspace, *_: object) -> bool:
            if consumer is Consumer.HOST:
                guards.extend(guards_for_checks(program, space.module))
                return drop_stride_checks(space.module.graph)
            wants_core = not self._keeps_detach and aten.copy.default not in self._whole.table
            return trains and wants_core and marks_as_copies(space.scope())

        only = all_but_gradient_stops() if trains and aten.detach.default not in self._own.table else None
        policy = dataclasses.replace(self._whole, only=only)
        result = run_stage(program, None, policy, mode=callers_mode(), then=finish).graph
        _torch.add_guard_code(result, guards)
        for body in subgraphs.all_modules(result.graph_module):
            _torch.record_eager_inputs(body)
        return result

    def run_after(self, refusal: UnsupportedWriteError, program: ExportedProgram) -> ExportedProgram:
        if _needs_a_trace(program):  # With an empty table torch would keep composite ops, which a DTensor cannot run.
            return gate.functionalized_by_torch(program, self._own, refusal, self._for_torch(), self._triton_ops)
        return self.run(gate.functionalized_by_torch(program, self._own, refusal))

    def _unlisted(self, op: OpOverload) -> list[Decomposition]:
        if traits.has(op, Trait.MARKS_GRADIENT) and self._keeps_detach and self._own.consumer is Consumer.EAGER:
            return []
        implied = self._whole_custom_ops is not None and op.namespace != "aten" and op not in self._whole_custom_ops
        return defaults.like_torch(op, whole_table=self._table is None or implied, triton_ops=self._triton_ops)

    def _for_torch(self) -> Table | None:
        return None if self._table is None else tables.for_stock_tracer(self._table)


def _decomps_of(
    table: Table | None, consumer: Consumer
) -> tuple[dict[Operator, Decomposition], Collection[object] | None]:
    """Those that torch's method would call, and the custom ops that the table keeps if it stands for all others."""
    so_far, whole_custom_ops = _torch.unmaterialized(table)
    if consumer is Consumer.HOST and isinstance(so_far, Mapping):  # torch's method never looks at other keys.
        so_far = {key: decomp for key, decomp in so_far.items() if is_key(key)}

    def is_called(op: Operator, decomp: Decomposition) -> bool:
        """Hosts' tables hold torch's own decompositions of hundreds of ops that write."""
        writes = isinstance(op, OpOverload) and _torch.schema(op).is_mutable
        return not (writes and (is_stock(op, decomp) or decomp is _torch.registered_decomp(op)))  # type: ignore[arg-type]

    return {op: decomp for op, decomp in tables.originals(so_far).items() if is_called(op, decomp)}, whole_custom_ops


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
    for target in subgraphs.targets_in(program.graph_module):
        rule = rule_for(target)
        if rule.opaque and rule is not FUNCTIONALIZED if rule else effects.is_transform(target) or target in SWITCHES:
            return f"the program calls {op_name(target)}"
    return None
