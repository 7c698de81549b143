"""From a module to a functional ExportedProgram."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from refunc import _torch
from refunc.decompose.policy import Policy
from refunc.decompose.table import Table, read_table
from refunc.driver.exported_program import private_copy
from refunc.driver.run import run_stage
from refunc.errors import InputError, RefuncError, UnsupportedWriteError, brief
from refunc.frontends import handover, state_names
from refunc.frontends.dropout_fix import traced_truly
from refunc.frontends.module_state import StateChanges, left_as_it_was
from refunc.ir.modules import state_of
from refunc.ir.nested import leaves
from refunc.ops.selection import Selection, read_selection


def export(
    mod: torch.nn.Module,
    args: Sequence[object],
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: Any = None,
    strict: bool = False,
    preserve_module_call_signature: Sequence[str] = (),
    decompositions: Table | None = None,
    keep: Selection | None = None,
) -> ExportedProgram:
    """Export `mod` as a functional program, and leave `mod` as it was.

    Any other tensor of the model that is written, or assigned, becomes a buffer named by its path. The
    program has its own copy of the state that it writes, and shares the rest with `mod`.
    """
    if not isinstance(mod, torch.nn.Module) or isinstance(mod, torch.jit.ScriptModule):
        raise InputError(f"expected a torch.nn.Module to export; got {type(mod).__name__}")
    if not isinstance(args, list | tuple):
        raise InputError(f"`args` is a tuple of arguments; got {type(args).__name__}")
    policy = Policy(read_table(decompositions), keep=None if keep is None else read_selection(keep, "keep"))
    changes = StateChanges(mod)
    stock = functools.partial(
        torch.export.export,
        mod,
        tuple(args),
        dict(kwargs or {}),
        dynamic_shapes=dynamic_shapes,
        strict=strict,
        preserve_module_call_signature=tuple(preserve_module_call_signature),
    )

    def lowered(promoted: Mapping[str, torch.Tensor]) -> tuple[ExportedProgram, dict[str, torch.Tensor]]:
        """The program, and the tensors that it writes though they are no buffers."""
        traced = traced_truly(lambda: _trace(stock, changes, promoted, strict))
        program = _functional(traced, policy)
        constants = state_names.constants_of(traced)
        return program, {name: constants[name] for name in state_names.written(program) if name in constants}

    program, plain = lowered({})
    paths = state_names.paths_in(mod)
    promoted = {} if strict else state_names.for_buffers(plain, paths, mod)
    if promoted:  # torch computes with a plain tensor for real, and would fix any number taken from it.
        program, plain = lowered(promoted)
    state_names.name_by_path(program, {*promoted, *plain, *state_names.constants_of(program)}, paths)
    for name in state_names.written(program):
        store = program.state_dict if name in program.state_dict else program.constants
        store[name] = private_copy(store[name])
    changes.warn()
    return program


def _functional(traced: ExportedProgram, policy: Policy) -> ExportedProgram:
    try:
        return run_stage(traced, None, policy).graph
    except UnsupportedWriteError as refusal:
        return run_stage(handover.functionalized_by_torch(traced, policy, refusal), None, policy).graph


def _trace(
    stock: Callable[[], ExportedProgram], changes: StateChanges, promoted: Mapping[str, torch.Tensor], strict: bool
) -> ExportedProgram:
    try:
        with left_as_it_was(changes.mod), _writes_undone():
            if strict:  # Dynamo follows the model's state itself.
                return stock()
            changes.borrowed = promoted
            for name, tensor in promoted.items():
                changes.mod.register_buffer(name, tensor)
            with _following(changes):
                return stock()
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
        _overrule_assignments(mod, changes.before.values)
        return results

    with mod.register_forward_pre_hook(begin, prepend=True), mod.register_forward_hook(finish), changes.watch:
        yield


def _overrule_assignments(mod: torch.nn.Module, before: Mapping[str, object]) -> None:
    """torch copies the last value assigned to each buffer of the root, and can get it wrong. Make that a no-op."""
    for name in _torch.buffer_names(mod):
        old = before.get(name)
        if getattr(mod, name) is old:
            continue
        if not isinstance(old, torch.Tensor):
            raise UnsupportedWriteError(
                f"the model gives the buffer `{name}` its first value, which torch.export cannot describe. "
                "Register it with a tensor of its full size."
            )
        setattr(mod, name, old.detach())


class _Backups(TorchFunctionMode):
    """Saves the storage of each real tensor that traced code uses, before its first use."""

    def __init__(self) -> None:
        self.saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if not torch.compiler.is_dynamo_compiling() and _torch.tracing_before_dispatch():
            for tensor in leaves((args, kwargs), torch.Tensor):
                if type(tensor) in (torch.Tensor, torch.nn.Parameter):
                    self._save(tensor)
        return function(*args, **(kwargs or {}))

    def _save(self, tensor: torch.Tensor) -> None:
        with _torch.isolated():
            if _torch.holds_plain_data(tensor) and _torch.storage_id(tensor) not in self.saved:
                whole = _torch.storage_bytes(tensor)
                self.saved[_torch.storage_id(tensor)] = whole, whole.clone()


@contextlib.contextmanager
def _writes_undone() -> Iterator[None]:
    """torch.export really performs some writes to a tensor that is neither a parameter nor a buffer."""
    backups = _Backups()
    try:
        with backups:
            yield
    finally:
        with _torch.isolated():
            for whole, backup in backups.saved.values():
                if not torch.equal(whole, backup):
                    whole.copy_(backup)
