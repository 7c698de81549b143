"""The one state of several programs: each tensor that any of them writes, by name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import GraphModule, Node

from refunc.driver.signature import input_specs
from refunc.driver.written_state import tensor_named, written
from refunc.errors import InputError
from refunc.ir.fakes import Fakes
from refunc.ir.layout import layout_of
from refunc.ir.scope import fake_mode_of

Programs = Mapping[str, ExportedProgram]


def by_method(programs: object) -> dict[str, ExportedProgram]:
    """One program is the method `forward`."""
    methods: dict[str, Any] = dict(programs) if isinstance(programs, Mapping) else {"forward": programs}
    for method, program in methods.items():
        if not isinstance(program, ExportedProgram):
            where = f" for `{method}`" if isinstance(programs, Mapping) else ""
            raise InputError(f"expected an ExportedProgram, or a dict of them; got {type(program).__name__}{where}")
    return methods


def held(program: ExportedProgram) -> dict[str, tuple[Node, InputSpec]]:
    """The inputs that are tensors of the model. A literal is none, and its name means nothing to another program."""
    kinds = InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR
    return {
        str(spec.target): (slot, spec)
        for slot, spec in input_specs(program, program.graph_module).items()
        if spec.kind in kinds and not (spec.kind is kinds[2] and str(spec.target).startswith("lifted_tensor_"))
    }


def state_of(programs: Programs) -> dict[str, torch.Tensor]:
    """Each tensor is that of the first program that writes it. All must agree on its shape and dtype."""
    writers: dict[str, str] = {}
    for method, program in programs.items():
        for name in written(program):
            writers.setdefault(name, method)
    state = {name: tensor_named(programs[method], name) for name, method in writers.items()}
    for method, program in programs.items():
        for name in held(program).keys() & state.keys():
            first, other = _described(state[name]), _described(tensor_named(program, name))
            if first != other:
                raise InputError(
                    f"the methods `{writers[name]}` and `{method}` disagree on `{name}`: it is {first} in the one "
                    f"and {other} in the other. Allocate it once, before either is exported."
                )
    return state


def _described(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} with shape {list(tensor.shape)}"


def add_placeholders(
    module: GraphModule, before: Node, prefix: str, tensors: Mapping[str, torch.Tensor]
) -> dict[str, Node]:
    """One for each tensor, named after it."""
    fakes, slots = Fakes(fake_mode_of(module)), {}
    with module.graph.inserting_before(before):
        for name, tensor in tensors.items():
            slot = slots[name] = module.graph.placeholder(prefix + re.sub(r"\W", "_", name).lower())
            slot.target, slot.meta["val"] = slot.name, fakes.tensor(layout_of(tensor))
    return slots
