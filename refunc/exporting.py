"""From a module to a functional ExportedProgram."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from .api import functionalize
from .entries import Table
from .errors import InputError, UnsupportedWriteError, brief
from .layout import leaves
from .program import private_copy
from .scope import Placement
from .true_dropout import traced_truly


def export(
    mod: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    decompositions: Table | None = None,
) -> ExportedProgram:
    """Export `mod` as a functional program, and leave `mod` as it was.

    A plain tensor attribute that is written becomes a buffer of the same name. The program has its
    own copy of the state that it writes, and shares the rest with `mod`.
    """
    if not isinstance(mod, torch.nn.Module):
        raise InputError(f"expected a torch.nn.Module to export; got {type(mod).__name__}")
    if not isinstance(args, list | tuple):
        raise InputError(f"`args` is a tuple of arguments; got {type(args).__name__}")
    with _plain_tensors_restored(mod) as protected:
        try:
            traced = traced_truly(
                lambda: torch.export.export(mod, tuple(args), kwargs and dict(kwargs), dynamic_shapes=dynamic_shapes)
            )
        except Exception as error:
            raise _export_failure(error) from error
    program = functionalize(traced, decompositions=decompositions)
    signature = program.graph_signature
    for name in (*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()):
        was_constant = name in signature.buffers and name not in traced.graph_signature.buffers
        if was_constant and Placement.of(traced.constants[name]).memory not in protected:
            raise UnsupportedWriteError(
                f"the model writes to `{name}`, a tensor from outside the module that tracing may have changed. "
                "Register it as a buffer."
            )
        store = program.state_dict if name in program.state_dict else program.constants
        store[name] = private_copy(store[name])
    return program


def _export_failure(error: Exception) -> Exception:
    if "fake tensor in the exported program constant" in str(error):
        return UnsupportedWriteError(
            "torch.export lost track of a tensor, as it does after `.data`. "
            "Use the tensor itself under torch.no_grad(), or its .detach()."
        )
    return InputError(f"torch.export could not trace the module ({brief(error)})")


@contextlib.contextmanager
def _plain_tensors_restored(mod: torch.nn.Module) -> Iterator[set[Any]]:
    """torch.export really performs a write to a tensor that is no parameter or buffer. Undo that."""
    reachable: list[Any] = []
    for module in mod.modules():
        reachable += [value for name, value in vars(module).items() if name not in ("_parameters", "_buffers")]
        with contextlib.suppress(TypeError, ValueError):
            closure = inspect.getclosurevars(module.forward)
            reachable += [dict(closure.nonlocals), dict(closure.globals)]
    reachable += [
        vars(each)
        for each in reachable
        if hasattr(each, "__dict__") and not callable(each) and not inspect.ismodule(each)
    ]
    tensors = [each for each in leaves(reachable, torch.Tensor) if each.layout is torch.strided and not each.is_meta]
    saved = {Placement.of(each).memory: (each.untyped_storage(), each.untyped_storage().clone()) for each in tensors}
    try:
        yield set(saved) | {Placement.of(each).memory for each in leaves(reachable, torch.Tensor)}
    finally:
        for storage, backup in saved.values():
            if storage.nbytes() == backup.nbytes() and not torch.equal(_as_bytes(storage), _as_bytes(backup)):
                storage.copy_(backup)


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
