"""torch.export, for a model that refunc's tracer cannot see into, with the model's state followed as that would."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from refunc import _torch
from refunc.driver import written_state
from refunc.driver.snapshot import Snapshot
from refunc.errors import InputError, RefuncError, UnsupportedWriteError, brief
from refunc.fallback.dropout_fix import with_true_dropout_strides
from refunc.fallback.module_state import StateChanges
from refunc.ir.modules import state_of
from refunc.tracing import assignments, state_names
from refunc.tracing.custom_gradients import mark_results


class TorchExport:
    """`options` are those of `torch.export.export`. `custom_gradient` names one that another trace has found."""

    def __init__(
        self,
        mod: torch.nn.Module,
        method: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        *,
        shares_state: bool,
        custom_gradient: str | None,
        **options: Any,
    ) -> None:
        self._mod, self._method, self._examples, self._options = mod, method, (tuple(args), dict(kwargs)), options
        self._changes = StateChanges(mod, stops_at_backward=True, shares_state=shares_state)
        self._root, self._custom_gradient = mod, custom_gradient
        if method != "forward":
            self._root = torch.nn.Module()
            _torch.share_state(self._root, mod)
            self._root.forward = getattr(mod, method)

    def program(self, functional: Callable[[ExportedProgram], ExportedProgram]) -> ExportedProgram:
        """Each tensor that the model holds is named by its path, and those that it writes are buffers."""
        paths, promoted = state_names.paths_in(self._mod), dict[str, torch.Tensor]()
        while True:
            traced = with_true_dropout_strides(functools.partial(self._trace, promoted))
            program, constants = functional(traced), _constants_of(traced)
            plain = {name: constants[name] for name in written_state.written(program) if name in constants}
            if promoted or not plain or self._options["strict"]:
                break
            # torch computes with a plain tensor for real, and would fix any number taken from it.
            promoted = _as_buffers(plain, paths, self._mod)
        self._changes.check_later_calls(*self._examples, self._method)
        self._copy_generators(program)
        _name_by_path(program, {*promoted, *plain, *_constants_of(program)}, paths)
        return program

    def _trace(self, promoted: Mapping[str, torch.Tensor]) -> ExportedProgram:
        changes, is_strict = self._changes, self._options["strict"]
        try:
            with changes.undone(), contextlib.nullcontext() if is_strict else self._following(promoted):
                program = torch.export.export(self._root, *_torch.apart(self._examples), **self._options)
        except RefuncError:
            raise
        except Exception as error:
            if _torch.lost_a_tensor(error):
                raise UnsupportedWriteError(
                    "torch.export lost track of a tensor, as it does under torch.func.grad. "
                    "Use refunc.aot_export_module, or compute that tensor with ordinary ops."
                ) from error
            text = f"{type(error).__name__}: {error}" if _torch.is_about_dynamic_shapes(error) else brief(error)
            raise InputError(f"torch.export could not trace the module ({text})") from error
        program.example_inputs = self._examples
        if source := self._lost_gradient():
            mark_results(program, source)
        return program

    def _lost_gradient(self) -> str | None:
        monitor = self._changes.monitor
        if monitor.custom_function and torch.is_grad_enabled():
            return f"the backward of {monitor.custom_function}"
        return "a hook on a gradient" if monitor.hooked else self._custom_gradient

    @contextlib.contextmanager
    def _following(self, promoted: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """The hooks run inside torch's trace, where the model's weights are fake and its changes are not yet undone."""
        changes, mod, arguments = self._changes, self._mod, list[Snapshot]()
        changes.borrowed = promoted
        for name, tensor in promoted.items():
            mod.register_buffer(name, tensor)
        real = state_of(mod)

        def begin(_mod: object, args: object, kwargs: Mapping[str, object]) -> None:
            arguments.append(Snapshot([args, list(kwargs.values())]))
            if len(arguments) == 1:
                # torch swaps the registered tensors alone, though the model's objects may hold the very same ones.
                changes.monitor.stand_ins = {
                    id(real[name]): fake for name, fake in state_of(mod).items() if name in real
                }
                changes.begin()

        def finish(_mod: object, _args: object, results: object) -> object:
            given = arguments.pop()
            if not arguments:
                assignments.check_arguments(given, results)
                results = changes.finish(results)
                _overrule_assignments(changes)
            return results

        first = self._root.register_forward_pre_hook(begin, prepend=True, with_kwargs=True)
        with first, self._root.register_forward_hook(finish), changes.monitor:
            yield

    def _copy_generators(self, program: ExportedProgram) -> None:
        """The program advances them, so it gets its own."""
        held = [monitored.generator for monitored in self._changes.generators]
        copies = [held[0], *(generator.clone_state() for generator in held[1:])]  # The first is the default one.
        for name, constant in program.constants.items():
            for generator, copy in zip(held, copies) if isinstance(constant, torch.Generator) else ():
                if _torch.is_same_generator(constant, generator):
                    program.constants[name] = copy


def _overrule_assignments(changes: StateChanges) -> None:
    """torch copies the last value assigned to each buffer of the root, and can get it wrong. Make that a no-op."""
    mod = changes.mod
    for name in _torch.buffer_names(mod):
        old = changes.before.values.get(name)
        if getattr(mod, name) is old:
            continue
        if not isinstance(old, torch.Tensor):
            raise UnsupportedWriteError(
                f"the model gives the buffer `{name}` its first value, which torch.export cannot describe. "
                "Register it with a tensor of its full size."
            )
        is_written = name in changes.assigned and not old.requires_grad
        setattr(mod, name, old if is_written else old.detach())  # It must be the result of a call.


def _constants_of(program: ExportedProgram) -> dict[str, torch.Tensor]:
    specs = (spec for spec in program.graph_signature.input_specs if spec.kind is InputKind.CONSTANT_TENSOR)
    return {str(spec.target): program.constants[str(spec.target)] for spec in specs}


def _as_buffers(
    tensors: Mapping[str, torch.Tensor], paths: Mapping[int, str], mod: torch.nn.Module
) -> dict[str, torch.Tensor]:
    """The tensors under names that `mod` can take as buffers."""
    named: dict[str, torch.Tensor] = {}
    for target, tensor in tensors.items():
        name = "state_" + re.sub(r"\W", "_", paths.get(id(tensor), target))
        while name in named or hasattr(mod, name):
            name += "_"
        named[name] = tensor
    return named


def _name_by_path(program: ExportedProgram, targets: Collection[str], paths: Mapping[int, str]) -> None:
    signature, renamed = program.graph_signature, {}
    for spec in signature.input_specs:
        if spec.target is None or spec.target not in targets:
            continue
        store = program.state_dict if spec.target in program.state_dict else program.constants
        path = paths.get(id(store[spec.target]))
        if path and path not in program.state_dict and path not in program.constants:
            store[path] = store.pop(spec.target)
            renamed[spec.target], spec.target = path, path
    for output in signature.output_specs:
        if output.kind is OutputKind.BUFFER_MUTATION and output.target in renamed:
            output.target = renamed[output.target]
