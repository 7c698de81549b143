"""From a module to a functional ExportedProgram."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from refunc import _torch
from refunc.calls import public
from refunc.decompose.policy import Policy
from refunc.decompose.table import Table, read_table
from refunc.driver.exported_program import private_copy
from refunc.driver.run import run_stage
from refunc.errors import InputError, RefuncError, UnsupportedWriteError, brief
from refunc.frontends import handover, optimizers, state_names, tracer_tables, training
from refunc.frontends.dropout_fix import traced_truly
from refunc.frontends.module_state import StateChanges
from refunc.ir.modules import state_of
from refunc.ops.selection import Selection, read_selection


@public
def export(
    mod: torch.nn.Module,
    args: Sequence[object],
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: Any = None,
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
    policy = Policy(read_table(decompositions), keep=None if keep is None else read_selection(keep, "keep"))
    changes = StateChanges(mod, training.TrainingWatch())
    stock = functools.partial(
        torch.export.export,
        mod,
        tuple(args),
        dict(kwargs or {}),
        dynamic_shapes=dynamic_shapes,
        preserve_module_call_signature=tuple(preserve_module_call_signature),
        prefer_deferred_runtime_asserts_over_guards=prefer_deferred_runtime_asserts_over_guards,
    )
    program = None
    with contextlib.suppress(training.Stop):
        program = _exported(stock, changes, policy, strict=strict)
    if program is None:
        if strict or preserve_module_call_signature:
            raise InputError("a training step takes neither `strict=True` nor `preserve_module_call_signature`")
        step = training.Training(changes, decompositions)
        with step.prepared(lambda: _trace(stock, changes, {}, strict=False)) as state:
            policy = tracer_tables.for_recorded(decompositions, training=True, keep=policy.keep, guards=policy.guards)
            program = _exported(stock, changes, policy, trained=state)
        changes.fixed = step.fixed
    changes.warn()
    return program


def _exported(
    stock: Callable[..., ExportedProgram],
    changes: StateChanges,
    policy: Policy,
    *,
    strict: bool = False,
    trained: Sequence[torch.Tensor] | None = None,
) -> ExportedProgram:
    """For a training step, `trained` is the state beside the module's own."""
    mod = changes.mod

    def lowered(promoted: Mapping[str, torch.Tensor]) -> tuple[ExportedProgram, dict[str, torch.Tensor]]:
        """The program, and the tensors that it writes though they are no buffers."""
        with optimizers.around_steps(training.stop) if trained is None and not strict else contextlib.nullcontext():
            traced = traced_truly(lambda: _trace(stock, changes, promoted, strict))
        if trained is not None:
            training.freeze(traced)
        program = _functional(traced, policy)
        constants = state_names.constants_of(traced)
        return program, {name: constants[name] for name in state_names.written(program) if name in constants}

    if strict:
        _check_for_dynamo(stock, changes)
    paths = state_names.paths_in(mod)
    held = {str(index): tensor for index, tensor in enumerate(trained or ())}
    promoted = state_names.for_buffers(held, paths, mod)
    program, plain = lowered(promoted)
    if plain and not strict:  # torch computes with a plain tensor for real, and would fix any number taken from it.
        promoted = state_names.for_buffers(held | plain, paths, mod)
        program, plain = lowered(promoted)
    state_names.name_by_path(program, {*promoted, *plain, *state_names.constants_of(program)}, paths)
    for name in state_names.written(program):
        store = program.state_dict if name in program.state_dict else program.constants
        store[name] = private_copy(store[name])
    return program


def _functional(traced: ExportedProgram, policy: Policy) -> ExportedProgram:
    try:
        return run_stage(traced, None, policy).graph
    except UnsupportedWriteError as refusal:
        return run_stage(handover.functionalized_by_torch(traced, policy, refusal), None, policy).graph


def _check_for_dynamo(stock: Callable[..., ExportedProgram], changes: StateChanges) -> None:
    """A strict export drops what the model does to itself, so another trace has to show that."""
    with contextlib.suppress(RefuncError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _trace(stock, changes, {}, strict=False)
    if changes.assigned:
        raise UnsupportedWriteError(
            f"the model assigns `{changes.assigned[0]}`, which a strict export forgets. "
            "Write into it with copy_, or export with strict=False."
        )


def _trace(
    stock: Callable[..., ExportedProgram], changes: StateChanges, promoted: Mapping[str, torch.Tensor], strict: bool
) -> ExportedProgram:
    try:
        with changes.undone():
            if strict:
                return stock(strict=True)
            changes.borrowed = promoted
            for name, tensor in promoted.items():
                changes.mod.register_buffer(name, tensor)
            with _following(changes):
                return stock(strict=False)
    except RefuncError:
        raise
    except Exception as error:
        if _torch.lost_a_tensor(error):
            raise UnsupportedWriteError(
                "torch.export lost track of a tensor, as it does under torch.func.grad. "
                "Use refunc.aot_export_module, or compute that tensor with ordinary ops."
            ) from error
        raise InputError(f"torch.export could not trace the module ({brief(error)})") from error


@contextlib.contextmanager
def _following(changes: StateChanges) -> Iterator[None]:
    """The hooks run inside torch's trace, where the model's weights are fake and its changes are not yet undone."""
    mod, real, depth = changes.mod, state_of(changes.mod), 0

    def begin(*_: object) -> None:
        nonlocal depth
        depth += 1
        if depth == 1:
            # torch swaps the registered tensors alone, though the model's objects may hold the very same ones.
            changes.watch.stand_ins = {id(real[name]): fake for name, fake in state_of(mod).items() if name in real}
            changes.begin()

    def finish(_mod: object, _args: object, results: object) -> object:
        nonlocal depth
        depth -= 1
        if depth:
            return results
        results = changes.finish(results)
        _overrule_assignments(changes)
        return results

    with mod.register_forward_pre_hook(begin, prepend=True), mod.register_forward_hook(finish), changes.watch:
        yield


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
