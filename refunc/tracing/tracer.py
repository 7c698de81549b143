"""One run of a model on fake tensors."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from refunc import _torch
from refunc._torch import Branch, pytree
from refunc.driver.snapshot import Snapshot
from refunc.driver.workspace import working
from refunc.errors import InputError, UnsupportedWriteError
from refunc.ir.fakes import Fakes
from refunc.ir.modes import callers_mode
from refunc.ir.modules import state_of
from refunc.ir.nested import leaves
from refunc.tracing import assignments, module_calls, optimizers, randomness
from refunc.tracing.functions import FunctionMode, HasBackward, check_none_caught
from refunc.tracing.leaks import Leaks
from refunc.tracing.pre_dispatch import PreDispatchRecorder
from refunc.tracing.provenance import Provenance
from refunc.tracing.recorder import ModelRecorder
from refunc.tracing.trace import Level, Setting, Trace, allocation


@contextlib.contextmanager
def callers_setting() -> Iterator[None]:
    """For the whole of a trace: the caller's grad mode, autocast and function modes, and none of its tracers."""
    mode = callers_mode(grad=torch.is_grad_enabled())
    with working(), _torch.function_modes_on(), torch.set_grad_enabled(mode.grad), mode.autocasting():
        yield


class Tracer:
    """`call` runs the model on arguments like `examples`, which are (args, kwargs) with fake tensors.

    `originals` are the caller's own, flat. Use it inside `callers_setting` and `undone`.
    """

    def __init__(
        self,
        mod: torch.nn.Module,
        call: Callable[[Any, Any], object],
        examples: object,
        fakes: Fakes,
        setting: Setting,
        originals: Sequence[object] = (),
    ) -> None:
        self.mod, self.fakes, self.setting, self._call = mod, fakes, setting, call
        self._examples, self._in_spec = pytree.tree_flatten(examples)
        self._originals = originals or self._examples
        self.state = {id(tensor): tensor for tensor in state_of(mod).values()}
        self.variables = set(map(allocation, self.state.values()))  # Their values may differ at a later call.
        self.optimizers: list[Optimizer] = []  # Those that have stepped.
        tensors = leaves([self._examples, self.state], torch.Tensor)
        self._devices = sorted({tensor.device.type for tensor in tensors} - {"meta"} or {"cpu"})
        self.roots = _global_generators()  # What the model uses and does not hold, by path.
        self.branches: list[Branch] = []  # The caller adds each one on a dynamic size.
        self._snapshots: list[Snapshot] = []
        self._leaks = Leaks()

    def snapshot(self) -> Snapshot:
        """Within `undone`, it also takes in what the model turns out to use and not to hold."""
        with _torch.unobserved():
            self._snapshots.append(snapshot := Snapshot(self.mod, everything=True))
            for path, root in self.roots.items():
                snapshot.add(path, root)
        return snapshot

    def _meet(self, stranger: object) -> None:
        is_traced = isinstance(stranger, torch.Tensor) and (
            _torch.is_fake_inside(stranger) or _torch.is_transformed(stranger)
        )
        if not is_traced and stranger not in self._snapshots[-1]:
            self.roots[path := f"({type(stranger).__name__} {len(self.roots)})"] = stranger
            with _torch.unobserved():
                for snapshot in self._snapshots:
                    snapshot.add(path, stranger)

    @contextlib.contextmanager
    def undone(self) -> Iterator[Snapshot]:
        """Afterwards the model is as it was."""
        start, dtype = self.snapshot(), torch.get_default_dtype()
        for optimizer in (value for value in start.values.values() if isinstance(value, Optimizer)):
            self._note_rates(optimizer)
        try:
            yield start
        finally:
            with _torch.isolated():
                torch.set_default_dtype(dtype)
                start.restore()
                self._snapshots.clear()
                self._leaks.make_real()

    def _note_rates(self, optimizer: Optimizer) -> None:
        """A scheduler changes them between the calls."""
        with _torch.unobserved():
            self.variables.update(allocation(rate) for rate in optimizers.rates([optimizer]))

    def run(self, before: Snapshot, stands_for: Mapping[int, torch.Tensor] | None = None) -> Trace:
        """The model is left as the call leaves it. Raises `FakeRunError` if that fails.

        `before` is how it is now. `stands_for` is the `replaced` of an earlier run.
        """
        setting, fakes, has_backward = self.setting, self.fakes, self.setting.level is Level.JOINT
        provenance = Provenance(self.mod, setting.method, "L__self__" * setting.as_export, inspect.currentframe())
        is_above = setting.level is Level.PRE_DISPATCH
        self.branches.clear()
        kind: Any = functools.partial(PreDispatchRecorder, self._devices) if is_above else ModelRecorder
        with randomness.monitored(torch.default_generator) as generator:
            random_ops = randomness.RandomOps(generator, has_backward=has_backward)
            recorder = kind(
                fakes, provenance, random_ops, self._is_constant, has_backward=has_backward, disguises=setting.disguises
            )
            recorder.stands_for, recorder.shows_state_only = stands_for or {}, setting.shows_state_only
            try:
                symbolic = recorder.symbolic and not is_above
                trace, after = fakes.run(lambda: self._record(recorder, before), symbolic=symbolic)
            finally:
                leftovers = self._leaks.add_run(recorder.history, recorder.inputs, recorder.close())
                if fakes.shape_env is not None:
                    fakes.shape_env.pending_fresh_unbacked_symbols.clear()
        trace.leftovers = leftovers
        if any(leftover() not in after for leftover, _ in trace.leftovers.values()) and not trace.changes:
            trace.changes.append("")  # Something out of sight holds it.
        return trace

    def _is_constant(self, tensor: torch.Tensor) -> bool:
        return _torch.holds_plain_data(tensor) and allocation(tensor) not in self.variables

    def _record(self, recorder: ModelRecorder, before: Snapshot) -> tuple[Trace, Snapshot]:
        """The trace, and the model as it is afterwards."""
        setting = self.setting
        with _torch.isolated():
            given = [recorder.argument(*pair) for pair in zip(self._examples, self._originals)]
        args, kwargs = pytree.tree_unflatten([argument for argument, _ in given], self._in_spec)
        containers, dtype = Snapshot([args, list(kwargs.values())]), torch.get_default_dtype()
        gradients = {path: tensor for path, tensor in before.tensors.items() if path.endswith(".grad")}
        scratch = set() if setting.shares_state else set(map(id, gradients.values()))
        functions = FunctionMode(recorder, self._meet, scratch, as_export=setting.as_export)
        facts = _Facts(recorder, self.state, setting.shares_state)
        with self._modes(recorder, functions):
            disguise = self._leaks.disguised() if setting.disguises else contextlib.nullcontext()
            with module_calls.noted(self.mod, setting.preserved, recorder) as calls, disguise:
                results = self._call(args, kwargs)
            with _torch.unobserved():
                _check_run(recorder, functions, dtype, before)
                assignments.check_arguments(containers, results)
                after = self.snapshot() if any(before.changed_owners()) else before
                changes = assignments.changes_between(before, after, results, facts)
            outputs, spec = pytree.tree_flatten(assignments.write_assigned(before, changes.written, results, facts))
            gone = filter(facts.was_read, _set_to_none(gradients, after))
            discarded = [recorder.traced(gradient.zero_()).owner for gradient in gone]
            values = list(map(recorder.output, outputs))
        old = before.tensors if changes.written else {}
        return Trace(
            history=recorder.history,
            arguments=[value for _, value in given],
            inputs=recorder.inputs,
            literals=set(recorder.literals),
            fixed={allocation(recorder.inputs[value]) for value in recorder.fixed - recorder.literals.keys()},
            outputs=values,
            out_spec=spec,
            module_calls=calls,
            changes=changes.others,
            assigned=list(changes.written),
            replaced={id(new): facts.first(old[path]) for path, new in changes.written.items()},
            discarded=discarded,
            branches=list(self.branches),
        ), after

    @contextlib.contextmanager
    def _modes(self, recorder: ModelRecorder, functions: FunctionMode) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_torch.modes_restored())
            if isinstance(recorder, PreDispatchRecorder):
                stack.enter_context(_torch.below_autograd())
            else:
                stack.enter_context(torch.set_grad_enabled(recorder.has_backward))
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                stack.enter_context(_torch.python_dispatcher())  # It gives the ops that torch's tracers do.
            stack.enter_context(optimizers.around_steps(lambda optimizer: self._step(optimizer, recorder)))
            stack.enter_context(_torch.data_dependent_errors(self.fakes.shape_env, functions.note_error))
            for mode in (recorder, self.setting.around(), functions):
                stack.enter_context(mode)
            yield

    @contextlib.contextmanager
    def _step(self, optimizer: Optimizer, recorder: ModelRecorder) -> Iterator[None]:
        if not self.setting.as_export:
            raise InputError(
                "the model steps an optimizer, whose state this signature cannot describe. Use refunc.export."
            )
        if not recorder.has_backward:
            raise HasBackward
        optimizers.check_schedule(optimizer, self._snapshots[0].values.values())
        self._meet(optimizer)
        self._note_rates(optimizer)
        self.optimizers += [optimizer] * (optimizer not in self.optimizers)
        # A count that starts as a literal would be fixed in the first step, and in no other.
        allowed, recorder.may_fix = recorder.may_fix, False
        with optimizers.traceable(optimizer):
            yield
        recorder.may_fix = allowed


class _Facts:
    """The `TensorFacts` of one run."""

    def __init__(self, recorder: ModelRecorder, state: Container[int], is_shared: bool) -> None:
        self._recorder, self._state, self._is_shared = recorder, state, is_shared

    def first(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._recorder.stands_for.get(id(tensor), tensor)

    def traced(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._recorder.stand_ins.get(id(tensor), tensor)

    def matters(self, tensor: torch.Tensor) -> bool:
        first = self.first(tensor)
        return id(first) in self._state or (self._is_shared and first.is_leaf and not _torch.is_fake(first))

    def was_read(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._recorder.stand_ins and self._recorder.traced(tensor).owner in self._recorder.inputs

    def was_written(self, tensor: torch.Tensor) -> bool:
        return self.was_read(tensor) and self._recorder.traced(tensor).owner in self._recorder.history.writes


def _set_to_none(tensors: Mapping[str, torch.Tensor], after: Snapshot) -> list[torch.Tensor]:
    return [old for path, old in tensors.items() if after.values.get(path, old) is None]


def _check_run(recorder: ModelRecorder, functions: FunctionMode, dtype: torch.dtype, before: Snapshot) -> None:
    check_none_caught(functions.errors)
    if torch.get_default_dtype() is not dtype:
        raise UnsupportedWriteError("the model leaves the default dtype changed, which no graph does. Set it outside.")
    if recorder.reshaped():
        raise UnsupportedWriteError(
            "the model changes the shape or strides of one of its tensors in place, which no graph signature can "
            "describe. Allocate it at its full size."
        )
    for array in recorder.written_arrays():
        held = (path for path, value in before.values.items() if isinstance(value, type(array)))
        for path in (path for path in held if sys.modules["numpy"].may_share_memory(array, before.values[path])):
            raise UnsupportedWriteError(f"the model writes to the array `{path}` through a tensor. Make it a buffer.")


def _global_generators() -> dict[str, object]:
    """Python's, and NumPy's if the process has it. Their functions are bound methods."""
    modules: dict[str, Any] = {"random": random} | (
        {"numpy.random": sys.modules["numpy"].random} if "numpy" in sys.modules else {}
    )
    return {f"({name})": module.random.__self__ for name, module in modules.items()}
