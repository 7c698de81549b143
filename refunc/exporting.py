"""From a module or a program to a functional ExportedProgram."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from . import subgraphs, tables
from .api import functionalize
from .entries import Table
from .errors import InputError, UnsupportedWriteError, brief
from .layout import leaves
from .program import private_copy
from .scope import Placement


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
            traced = torch.export.export(mod, tuple(args), kwargs and dict(kwargs), dynamic_shapes=dynamic_shapes)
        except Exception as error:
            raise _export_failure(error) from error
    program = functionalize(traced, decompositions=decompositions)
    signature = program.graph_signature
    for name in (*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()):
        was_constant = name in signature.buffers and name not in traced.graph_signature.buffers
        if was_constant and Placement.of(traced.constants[name]).memory not in protected:  # type: ignore[arg-type]
            raise UnsupportedWriteError(
                f"the model writes to `{name}`, a tensor from outside the module that tracing may have changed. "
                "Register it as a buffer."
            )
        store = program.state_dict if name in program.state_dict else program.constants
        store[name] = private_copy(store[name])  # type: ignore[arg-type]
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
    reachable += [vars(each) for each in reachable if hasattr(each, "__dict__") and not callable(each) and not inspect.ismodule(each)]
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


def run_decompositions(
    program: ExportedProgram, decomp_table: Table | None = None, decompose_custom_triton_ops: bool = False
) -> ExportedProgram:
    """Drop-in for `ExportedProgram.run_decompositions` whose table may hold in-place code.

    refunc removes the writes and applies the caller's own entries. torch then lowers a program that
    is already functional, so the result has the form that its method gives.
    """
    if not isinstance(program, ExportedProgram):
        raise InputError(f"expected an ExportedProgram; got {type(program).__name__}")
    own = tables.own_entries(decomp_table)
    functional = functionalize(program, decompositions=own)
    _detach_no_grad_results(functional)
    table = None if decomp_table is None else tables.for_stock_tracer(decomp_table)
    return functional.run_decompositions(table, decompose_custom_triton_ops)


def _detach_no_grad_results(program: ExportedProgram) -> None:
    """torch inlines a no_grad region and forgets it, so gradients would flow through its results."""
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    tracked = {slot for slot, spec in specs if spec.kind is not InputKind.TOKEN and getattr(slot.meta.get("val"), "requires_grad", False)}
    for node in program.graph.nodes:
        if tracked.isdisjoint(node.all_input_nodes):
            continue
        if subgraphs.name_of(node) != "wrap_with_set_grad_enabled" or node.args[0]:
            tracked.add(node)
            continue
        body = subgraphs.body_of(node.args[1])
        output = body.graph.output_node()

        def detached(result: torch.fx.Node, output: torch.fx.Node = output) -> torch.fx.Node:
            if result.op == "placeholder" or not torch.is_tensor(result.meta.get("val")):
                return result
            with output.graph.inserting_before(output):
                made = output.graph.call_function(torch.ops.aten.detach.default, (result,))
            made.meta.update({key: value for key, value in result.meta.items() if key != "unbacked_bindings"})
            return made

        output.args = torch.fx.node.map_arg(output.args, detached)
        body.recompile()
