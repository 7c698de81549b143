"""From a module to a functional ExportedProgram."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from refunc.decompose.table import Table
from refunc.driver.exported_program import private_copy
from refunc.driver.run import functionalize
from refunc.errors import InputError, UnsupportedWriteError, brief
from refunc.frontends.dropout_fix import traced_truly
from refunc.frontends.module_state import as_buffers, assignments_noted, writes_undone
from refunc.ir.fakes import share_storage


def export(
    mod: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    decompositions: Table | None = None,
) -> ExportedProgram:
    """Export `mod` as a functional program, and leave `mod` as it was.

    A plain tensor attribute that is written, or assigned, becomes a buffer of the same name. The
    program has its own copy of the state that it writes, and shares the rest with `mod`.
    """
    if not isinstance(mod, torch.nn.Module) or isinstance(mod, torch.jit.ScriptModule):
        raise InputError(f"expected a torch.nn.Module to export; got {type(mod).__name__}")
    if not isinstance(args, list | tuple):
        raise InputError(f"`args` is a tuple of arguments; got {type(args).__name__}")

    def trace() -> ExportedProgram:
        try:
            with writes_undone():
                return torch.export.export(mod, tuple(args), kwargs and dict(kwargs), dynamic_shapes=dynamic_shapes)
        except Exception as error:
            raise _export_failure(error) from error

    with assignments_noted(mod) as replaced:
        traced = traced_truly(trace)
    read = list(traced.constants.values())
    if carried := [name for name, old in replaced.items() if any(share_storage(old, each) for each in read)]:
        with as_buffers(mod, carried):
            traced = traced_truly(trace)
    program = functionalize(traced, decompositions=decompositions)
    signature = program.graph_signature
    for name in (*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()):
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
