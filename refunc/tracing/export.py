"""Tracing one method of a module as torch.export would, or as a training step if it has a backward pass."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from refunc import _torch
from refunc._torch import Args, Kwargs, pytree
from refunc.errors import FakeRunError, InputError, RefuncError, Unsupported, brief, check_torch_version
from refunc.ir.fakes import Fakes
from refunc.ir.modules import state_of
from refunc.tracing import later_calls
from refunc.tracing.program import program_of
from refunc.tracing.trace import Setting, Trace
from refunc.tracing.tracer import Tracer, callers_setting

_BRANCHING_BUILTINS = {"max", "min", "pow"}


class Call(NamedTuple):
    args: Sequence[object]
    kwargs: Mapping[str, object]
    dynamic_shapes: _torch.DynamicShapes = None
    defers_guards: bool = False  # As `prefer_deferred_runtime_asserts_over_guards`.


class Traced(NamedTuple):
    program: ExportedProgram  # As `program_of` gives it.
    trace: Trace
    attempt: Attempt


def traced(mod: torch.nn.Module, call: Call, setting: Setting, variables: set[int]) -> Traced:
    """Raises `FakeRunError` or `Unsupported` where only torch's tracer can help, and `HasBackward`.

    `variables` has more allocations whose values are not to be fixed.
    """
    _check_tensors(mod, call)
    with contextlib.suppress(FakeRunError, Unsupported):
        return Attempt(mod, call, dataclasses.replace(setting, disguises=True), variables).run()
    return Attempt(mod, call, setting, variables).run()


def _check_tensors(mod: torch.nn.Module, call: Call) -> None:
    arguments = pytree.tree_leaves((call.args, call.kwargs))
    if any(map(torch.nn.parameter.is_lazy, state_of(mod).values())):
        raise InputError("the model has a lazy module that has no weights yet. Run the model once.")
    for argument in arguments:
        if isinstance(argument, torch.nn.Module | torch.ScriptObject) or _torch.is_subclass(argument):
            raise Unsupported(f"An argument is a {type(argument).__name__}.")
        if isinstance(argument, torch.Tensor) and _torch.overrides_torch_function(type(argument)):
            raise InputError(
                f"an argument is a {type(argument).__name__}, whose `__torch_function__` no tracer calls. "
                "Pass `as_subclass(torch.Tensor)` of it, and call that code in the model."
            )
    if not _torch.is_dim_spec(call.dynamic_shapes):
        raise Unsupported(f"The dynamic shapes are a {type(call.dynamic_shapes).__name__}.")


class Attempt:
    """The first one hides the trace from the model.

    The second has torch.export's own setting, for code that asks for it: fake tensors show as such, which Dynamo
    needs for `torch.cond`, and `max` and `min` take symbols and tensors.
    """

    def __init__(self, mod: torch.nn.Module, call: Call, setting: Setting, variables: set[int]) -> None:
        self._setting, self._is_plain = setting, setting.disguises
        self._needs_builtins = False
        function = getattr(mod, setting.method)
        with _torch.isolated(), _failures_noted():
            self.inputs = _torch.ExportInputs(function, tuple(call.args), dict(call.kwargs), *call[2:])

        def run(args: Args, kwargs: Kwargs) -> object:
            if setting.method != "forward":
                return function(*args, **kwargs)
            if isinstance(mod, GraphModule):  # Its nodes keep their `meta`.
                return _torch.interpret_again(mod, *args, *kwargs.values())
            return mod(*args, **kwargs)

        originals = pytree.tree_leaves(self.inputs.examples)
        self.tracer = Tracer(mod, run, self.inputs.fakes, Fakes(self.inputs.mode), setting, originals)
        self.tracer.variables |= variables

    @contextlib.contextmanager
    def setting(self) -> Iterator[None]:
        with self.inputs.setting(), contextlib.nullcontext() if self._is_plain else _torch.symbolic_builtins():
            yield

    def run(self) -> Traced:
        shape_env = self.tracer.fakes.symbols
        with callers_setting():
            with _torch.conditions_of_trace(shape_env, self._note_branch) as conditions, self.setting():
                trace = later_calls.trace_for_all_calls(self.tracer, may_add_state=True)
            if self._needs_builtins and self._is_plain:
                raise Unsupported("`max` or `min` has branched on a size.")
            with _torch.isolated(), _failures_noted():
                program = program_of(trace, self.tracer, self.inputs)
        _torch.add_input_guards(program, shape_env, conditions)
        return Traced(program, trace, self)

    def _note_branch(self, branch: _torch.Branch) -> None:
        self._needs_builtins |= branch.holds is not sympy.true and not _BRANCHING_BUILTINS.isdisjoint(
            branch.code.co_names
        )
        self.tracer.branches.append(branch)

    def check_beside(self, other: Traced) -> None:
        with callers_setting(), self.setting(), _failures_noted():
            later_calls.check_other_method(self.tracer, other.attempt.tracer, other.trace.new_state.values())


@contextlib.contextmanager
def _failures_noted() -> Iterator[None]:
    try:
        yield
    except (RefuncError, Unsupported, FakeRunError):
        raise
    except Exception as error:
        check_torch_version(error)
        raise FakeRunError(brief(error)) from error
