"""From a module to a functional ExportedProgram."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from refunc import _torch
from refunc._torch import pytree
from refunc.calls import public
from refunc.decompose.policy import Policy
from refunc.decompose.table import Table, read_table
from refunc.driver import written_state
from refunc.driver.exported_program import private_copy
from refunc.driver.input_overlap import user_inputs
from refunc.driver.run import run_stage
from refunc.driver.training_kernels import lowering_training_kernels, runs_in_executorch
from refunc.errors import FakeRunError, InputError, RefuncError, Unsupported, UnsupportedWriteError, check_torch_version
from refunc.fallback import gate
from refunc.fallback.export import TorchExport
from refunc.ir.modules import recompile_all
from refunc.ir.sizes import SYMBOLIC
from refunc.ops.selection import Selection, read_selection
from refunc.tracing import kept_composites, tables
from refunc.tracing.custom_gradients import source_in
from refunc.tracing.early_decompositions import EarlyDecompositions
from refunc.tracing.errors import explained
from refunc.tracing.export import Call, Traced, traced
from refunc.tracing.functions import Differentiates, HasBackward
from refunc.tracing.trace import Level, Setting, allocation


@public
def export(
    mod: torch.nn.Module,
    args: Sequence[object],
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: _torch.DynamicShapes = None,
    strict: bool = False,
    preserve_module_call_signature: Sequence[str] = (),
    prefer_deferred_runtime_asserts_over_guards: bool = False,
    decompositions: Table | None = None,
    keep: Selection | None = None,
) -> ExportedProgram:
    """Export `mod` as a functional program, and leave `mod` as it was.

    Any other tensor of the model that is written, or assigned, becomes a buffer named by its path. The
    program has its own copy of the state that it writes, and shares the rest with `mod`.
    """
    if not isinstance(mod, torch.nn.Module) or _torch.is_scripted(mod):
        raise InputError(f"expected a torch.nn.Module to export; got {type(mod).__name__}")
    if not isinstance(args, list | tuple):
        raise InputError(f"`args` is a tuple of arguments; got {type(args).__name__}")
    call = Call(args, kwargs or {}, dynamic_shapes, prefer_deferred_runtime_asserts_over_guards)
    setting = Setting(Level.PRE_DISPATCH, as_export=True, preserved=tuple(preserve_module_call_signature))
    method = _Method(mod, call, setting, decompositions, keep)
    return method.strict_program() if strict else method.program(method.trace(set()))


def export_programs(
    mod: torch.nn.Module, calls: Mapping[str, Call], decompositions: Table | None, keep: Selection | None
) -> dict[str, ExportedProgram]:
    """A program for each method, in which every assignment to a tensor is a write, as another may read it."""
    settings = {name: Setting(Level.PRE_DISPATCH, name, as_export=True, shares_state=True) for name in calls}
    methods = {name: _Method(mod, call, settings[name], decompositions, keep) for name, call in calls.items()}
    traces: dict[str, Traced | Exception] = {}
    written: set[int] = set()
    while pending := [name for name in methods if name not in traces or _has_fixed(traces[name], written)]:
        with _naming(name := pending[0]):
            traces[name] = result = methods[name].trace(written)
        written |= result.trace.written if isinstance(result, Traced) else set()
    own = {name: result for name, result in traces.items() if isinstance(result, Traced)}
    for first, second in itertools.permutations(own, 2):
        if own[first].trace.changes:
            with _naming(f"{second}` after `{first}"):
                own[first].attempt.check_beside(own[second])
    programs = {}
    for name, method in methods.items():
        with _naming(name):
            programs[name] = method.program(traces[name])
    return programs


def _has_fixed(result: Traced | Exception, written: set[int]) -> bool:
    return isinstance(result, Traced) and not written.isdisjoint(result.trace.fixed)


@contextlib.contextmanager
def _naming(method: str) -> Iterator[None]:
    try:
        yield
    except RefuncError as error:
        raise type(error)(f"in `{method}`: {error}") from error.__cause__


class _Method:
    def __init__(
        self, mod: torch.nn.Module, call: Call, setting: Setting, table: Table | None, keep: Selection | None
    ) -> None:
        self._mod, self._call, self._setting, self._table = mod, call, setting, table
        self._policy = Policy(read_table(table), keep=None if keep is None else read_selection(keep, "keep"))

    def trace(self, variables: set[int]) -> Traced | Exception:
        """Or else the reason to fall back to torch."""
        try:
            return traced(self._mod, self._call, self._setting, variables)
        except HasBackward:
            pass
        except (FakeRunError, Unsupported) as reason:
            check_torch_version(reason)
            return reason
        return self._trace_step(variables)

    def _trace_step(self, variables: set[int]) -> Traced:
        if self._setting.preserved:
            raise InputError("a training step takes neither `strict=True` nor `preserve_module_call_signature`")
        early = EarlyDecompositions(tables.missed_by_tracers(self._table))
        setting = dataclasses.replace(self._setting, level=Level.JOINT, around=early.applied)
        try:
            return traced(self._mod, self._call, setting, variables)
        except FakeRunError as error:
            raise explained(error.__cause__ or error, "the training step") from error.__cause__
        except Unsupported as reason:
            raise InputError(f"could not trace the training step. {reason} refunc.backend may take it.") from reason

    def program(self, result: Traced | Exception) -> ExportedProgram:
        if isinstance(result, Exception):
            gate.allow(str(result), None)
            try:
                return self._by_torch(strict=False)
            except HasBackward:
                result = self._trace_step(set())
            except RefuncError as refusal:
                result = self._as_step_or_raise(result, refusal)
        policy, program = self._policy, result.program
        if is_step := result.attempt.tracer.setting.level is Level.JOINT:
            kept_composites.restore(program.graph_module)
            policy = tables.for_recorded(self._table, training=True, keep=policy.keep, guards=policy.guards)
        program = self._finished(self._functional(program, policy, trusted=True, is_step=is_step))
        result.attempt.inputs.verify_additional(program)
        return program

    def _as_step_or_raise(self, reason: Exception, refusal: RefuncError) -> Traced:
        """A step may take its gradients from torch.func, on which torch's tracer fails before it meets the update."""
        if isinstance(reason, Differentiates):
            with contextlib.suppress(RefuncError):
                step = self._trace_step(set())
                if not step.trace.written.isdisjoint(map(allocation, self._mod.parameters())):
                    return step
        raise refusal

    def strict_program(self) -> ExportedProgram:
        """Dynamo drops what the model does to itself, so another trace has to show that."""
        result = self.trace(set())
        if isinstance(result, Traced) and result.attempt.tracer.setting.level is Level.JOINT:
            raise InputError("a training step takes neither `strict=True` nor `preserve_module_call_signature`")
        if isinstance(result, Traced) and (assigned := [*result.trace.assigned, *result.trace.new_state.values()]):
            raise UnsupportedWriteError(
                f"the model assigns `{assigned[0]}`, which a strict export forgets. "
                "Write into it with copy_, or export with strict=False."
            )
        gate.allow("strict=True asks for Dynamo", None)
        source = source_in(result.program.graph_module) if isinstance(result, Traced) else None
        return self._by_torch(strict=True, custom_gradient=source)

    def _by_torch(self, *, strict: bool, custom_gradient: str | None = None) -> ExportedProgram:
        call, setting = self._call, self._setting
        exporter = TorchExport(
            self._mod,
            setting.method,
            call.args,
            call.kwargs,
            shares_state=setting.shares_state,
            custom_gradient=custom_gradient,
            dynamic_shapes=call.dynamic_shapes,
            strict=strict,
            preserve_module_call_signature=setting.preserved,
            prefer_deferred_runtime_asserts_over_guards=call.defers_guards,
        )
        return self._finished(exporter.program(lambda program: self._functional(program, self._policy)))

    def _functional(
        self, program: ExportedProgram, policy: Policy, *, trusted: bool = False, is_step: bool = False
    ) -> ExportedProgram:
        then = lowering_training_kernels(self._keeps_kernel) if is_step or self._setting.shares_state else None
        try:
            return run_stage(program, None, policy, trusted=trusted, then=then).graph
        except UnsupportedWriteError as refusal:
            recompile_all(program.graph_module)
            return run_stage(gate.functionalized_by_torch(program, policy, refusal), None, policy, then=then).graph

    def _keeps_kernel(self, node: Node) -> bool:
        """One program has to run in ExecuTorch as it is, and several methods in any runtime."""
        is_wanted = node.target in self._policy.table or bool(self._policy.keep and self._policy.keep(node))
        return is_wanted or (not self._setting.shares_state and runs_in_executorch(node))

    def _finished(self, program: ExportedProgram) -> ExportedProgram:
        for name in written_state.written(program):
            store = program.state_dict if name in program.state_dict else program.constants
            store[name] = private_copy(store[name])
        written_state.declare_for_runtime(program)
        _torch.add_guard_code(program, _input_checks(program, pytree.tree_leaves((self._call.args, self._call.kwargs))))
        return program


def _input_checks(program: ExportedProgram, examples: Sequence[object]) -> list[str]:
    """torch checks only the sizes that the example has, and takes 1, 1.0 and True for the same number."""
    checks = []
    for index, (slot, example) in enumerate(zip(user_inputs(program, program.graph_module), examples)):
        argument = _torch.guarded_argument(index)
        if example is None:
            checks.append(f"{argument} is None or isinstance({argument}, torch.fx.Proxy)")
        elif isinstance(example, torch.Tensor):
            checks += f"{argument}.dtype == {example.dtype}", f"{argument}.dim() == {example.dim()}"
        elif type(example) in (bool, int, float) and not isinstance(slot.meta.get("val"), SYMBOLIC):
            is_traced = f"torch.compiler.is_compiling() or not isinstance({argument}, (int, float))"
            checks.append(f"{is_traced} or str({argument}) == '{example}'")
    return checks
