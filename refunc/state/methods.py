"""Several methods of one module, exported with one state."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument

from refunc.calls import public
from refunc.decompose.table import Table
from refunc.driver.snapshot import Snapshot
from refunc.driver.workspace import working
from refunc.driver.written_state import declare_buffers, written
from refunc.errors import InputError, UnsupportedWriteError
from refunc.frontends.export import export_programs
from refunc.ir.overlap import may_overlap
from refunc.ir.scope import Placement
from refunc.ops import subgraphs
from refunc.ops.selection import Selection
from refunc.state.shared import Programs, add_placeholders, held, state_of
from refunc.tracing.export import Call


@public
def export_methods(
    mod: torch.nn.Module,
    methods: Mapping[str, Sequence[object] | Mapping[str, object]],
    *,
    dynamic_shapes: Mapping[str, object] | None = None,
    decompositions: Table | None = None,
    keep: Selection | None = None,
) -> dict[str, ExportedProgram]:
    """Export each of these methods of `mod`, as `export` does, and leave `mod` as it was.

    `methods` has each one's example arguments: a tuple, or a dict of keywords. `dynamic_shapes` is keyed by method too.
    A tensor that any method writes is a buffer of every program, under one name, and their modules share it.
    Backward kernels and batch norms in training, which runtimes lack, are lowered unless the table or `keep` has them.
    """
    programs = export_programs(mod, _calls(mod, methods, dynamic_shapes or {}), decompositions, keep)
    with working():
        _share_state(programs, _tensors_of(mod))
    return programs


def _calls(mod: object, methods: object, dynamic_shapes: object) -> dict[str, Call]:
    if not isinstance(mod, torch.nn.Module):
        raise InputError(f"expected a torch.nn.Module to export; got {type(mod).__name__}")
    if not isinstance(methods, Mapping) or not methods:
        raise InputError("`methods` is a dict from the name of each method to its example arguments")
    if not isinstance(dynamic_shapes, Mapping):
        raise InputError(f"`dynamic_shapes` is a dict by method; got {type(dynamic_shapes).__name__}")
    for name in dynamic_shapes:
        if name not in methods:
            raise InputError(f"`dynamic_shapes` is keyed by method, and `{name}` is none of {', '.join(methods)}")
    calls = {}
    for name, examples in methods.items():
        if not (isinstance(name, str) and callable(getattr(mod, name, None))):
            raise InputError(f"{type(mod).__name__} has no method `{name}`")
        if not isinstance(examples, list | tuple | Mapping):
            raise InputError(
                f"the arguments of `{name}` are a tuple, or a dict of keywords; got {type(examples).__name__}"
            )
        args, kwargs = ((), dict(examples)) if isinstance(examples, Mapping) else (tuple(examples), {})
        calls[name] = Call(args, kwargs, dynamic_shapes.get(name))
    return calls


def _tensors_of(mod: torch.nn.Module) -> dict[str, torch.Tensor]:
    """By each of their paths. A weight's first path is its name in `named_parameters`."""
    registered = itertools.chain(
        mod.named_parameters(remove_duplicate=False), mod.named_buffers(remove_duplicate=False)
    )
    return dict(registered) | Snapshot(mod).tensors


def _share_state(programs: Programs, originals: Mapping[str, torch.Tensor]) -> None:
    """`originals` are the model's own tensors, of which each program has copied those that it writes."""
    for program, aliases in _tied_names(programs, originals):
        _merge(program, aliases)
    _check_shared_storage(programs, originals)
    state = {name: tensor.detach() for name, tensor in state_of(programs).items()}
    for program in programs.values():
        present = held(program)
        _add_buffers(program, {name: tensor for name, tensor in state.items() if name not in present})
        for name, tensor in state.items():
            (program.constants if name in program.constants else program.state_dict)[name] = tensor
        declare_buffers(program, state)
        program.validate()


def _tied_names(
    programs: Programs, originals: Mapping[str, torch.Tensor]
) -> list[tuple[ExportedProgram, dict[str, str]]]:
    """For each program, the one name of each written tensor that it holds under other names."""
    used = {name for program in programs.values() for name in held(program)}
    state = {id(originals[name]) for program in programs.values() for name in written(program) if name in originals}
    first: dict[int, str] = {}
    names = {
        name: first.setdefault(id(tensor), name)
        for name, tensor in originals.items()
        if name in used and id(tensor) in state
    }
    return [
        (program, {name: names[name] for name in held(program) if names.get(name, name) != name})
        for program in programs.values()
    ]


def _merge(program: ExportedProgram, aliases: Mapping[str, str]) -> None:
    """Give the program one input, and at most one new value, for each tensor that it has under several names."""
    signature, output = program.graph_signature, program.graph.output_node()
    for alias, name in aliases.items():
        inputs = held(program)
        slot, spec = inputs[alias]
        store = program.state_dict if alias in program.state_dict else program.constants
        tensor = store.pop(alias)
        if name not in inputs:
            spec.target, store[name] = name, tensor
            continue
        if alias in written(program):
            (program.state_dict if name in program.state_dict else program.constants)[name] = tensor
        slot.replace_all_uses_with(inputs[name][0])
        program.graph.erase_node(slot)
        signature.input_specs.remove(spec)
    if aliases:
        kept: dict[object, tuple[OutputSpec, object]] = {}
        for index, (update, value) in enumerate(
            zip(signature.output_specs, subgraphs.results_of(program.graph_module))
        ):
            is_update = update.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
            update.target = aliases.get(str(update.target), update.target) if is_update else update.target
            update.arg.name = getattr(value, "name", update.arg.name)
            kept.setdefault(update.target if is_update else index, (update, value))
        signature.output_specs[:] = [update for update, _ in kept.values()]
        output.args = (tuple(value for _, value in kept.values()),)
        output.meta.pop("val", None)
        program.graph_module.recompile()


def _check_shared_storage(programs: Programs, originals: Mapping[str, torch.Tensor]) -> None:
    """Each buffer has its own storage. A method keeps two that overlap in step only if it has both at hand."""
    readers: dict[Hashable, dict[str, str]] = collections.defaultdict(dict)
    for method, program in programs.items():
        for name, (slot, _) in held(program).items():
            if name in originals and slot.users:
                readers[Placement.of(originals[name]).allocation].setdefault(name, method)
    for method, program in programs.items():
        updated = written(program)
        for name in updated.keys() & originals.keys():
            allocation, layout = Placement.of(originals[name])
            for other, reader in readers[allocation].items():
                if other not in updated and may_overlap(layout, Placement.of(originals[other]).layout):
                    raise UnsupportedWriteError(
                        f"`{method}` writes `{name}`, and `{reader}` reads `{other}`, which lies in the same storage. "
                        "Hold one tensor, and take the views inside the methods."
                    )


def _add_buffers(program: ExportedProgram, tensors: Mapping[str, torch.Tensor]) -> None:
    if tensors:
        first_call = next(node for node in program.graph.nodes if node.op != "placeholder")
        for name, slot in add_placeholders(program.graph_module, first_call, "b_", tensors).items():
            program.graph_signature.input_specs.append(
                InputSpec(InputKind.BUFFER, TensorArgument(slot.name), name, True)
            )
        program.graph_module.recompile()
