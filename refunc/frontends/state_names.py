"""Naming a program's tensors by where the model keeps them: `cache.layers.0.keys`, not `lifted_tensor_1`."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from refunc.aliasing import scan
from refunc.aliasing.regions import aliases_of
from refunc.driver.snapshot import Snapshot
from refunc.driver.workspace import working
from refunc.ir.scope import Scope

_RESERVED = {*dir(torch.fx.GraphModule({}, torch.fx.Graph()))}


def constants_of(program: ExportedProgram) -> dict[str, torch.Tensor]:
    specs = (spec for spec in program.graph_signature.input_specs if spec.kind is InputKind.CONSTANT_TENSOR)
    return {str(spec.target): program.constants[str(spec.target)] for spec in specs}


def written(program: ExportedProgram) -> list[str]:
    """The state that the program updates: by its signature, or by a write that was kept."""
    signature, aliases = program.graph_signature, aliases_of(Scope(program.graph_module))
    found = scan.suspects(program.graph_module)
    with working():
        writes = [*found.writes, *filter(scan.inner_writes, found.higher_order)]
        roots = {aliases.locate(target).root for node in writes for target in aliases.written(node)}
    specs = zip(program.graph.find_nodes(op="placeholder"), signature.input_specs)
    kept = [spec.target for slot, spec in specs if slot in roots and spec.target]
    return list(dict.fromkeys([*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values(), *kept]))


def paths_in(mod: torch.nn.Module) -> dict[int, str]:
    """For the id of each tensor, the first of its paths that a module could have."""
    usable = {path: tensor for path, tensor in Snapshot(mod).tensors.items() if _is_usable(path)}
    return {id(tensor): path for path, tensor in reversed(usable.items())}


def _is_usable(path: str) -> bool:
    return all(re.fullmatch(r"\w+", part, re.ASCII) and part not in _RESERVED for part in path.split("."))


def for_buffers(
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


def name_by_path(program: ExportedProgram, targets: Collection[str], paths: Mapping[int, str]) -> None:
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
