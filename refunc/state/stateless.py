"""Programs whose state goes in as an argument and comes out as a result."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import overload

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Node

from refunc import _torch
from refunc._torch import pytree
from refunc.calls import public
from refunc.decompose.policy import Policy
from refunc.driver.exported_program import private_copy
from refunc.driver.run import run_stage
from refunc.driver.signature import input_specs, mutations
from refunc.driver.training_kernels import without_training_kernels
from refunc.driver.workspace import working
from refunc.errors import InputError, UnsupportedWriteError
from refunc.ops import subgraphs
from refunc.state.near_identities import with_constants_kept
from refunc.state.shared import add_placeholders, by_method, held, state_of

State = dict[str, torch.Tensor]
_UPDATES = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION


@overload
def stateless(programs: ExportedProgram) -> tuple[ExportedProgram, State]: ...
@overload
def stateless(programs: Mapping[str, ExportedProgram]) -> tuple[dict[str, ExportedProgram], State]: ...
@public
def stateless(programs: ExportedProgram | Mapping[str, ExportedProgram]) -> tuple[object, State]:
    """A program, or a dict of them, for a runtime that keeps no state; and that state, by name, at its first value.

    Each new program is called as `result, written = program(state, *args)`. It takes the whole dict and leaves it
    as it was. `written` has the new value of each tensor that it updates.
    """
    copies = {method: _portable_copy(program) for method, program in by_method(programs).items()}
    with working():
        state = {name: private_copy(tensor.detach()) for name, tensor in state_of(copies).items()}
        pure = {method: _passing_state(method, program, state) for method, program in copies.items()}
    return pure if isinstance(programs, Mapping) else pure["forward"], state


def _portable_copy(program: ExportedProgram) -> ExportedProgram:
    """Functional, and with nothing that an exporter for inference would fail on, or drop."""
    return with_constants_kept(without_training_kernels(run_stage(program, None, Policy()).graph, lambda node: False))


def _passing_state(method: str, program: ExportedProgram, state: State) -> ExportedProgram:
    """It takes over the graph of `program`."""
    if program.graph_signature.input_tokens:
        _torch.remove_tokens(program)
    module, (root, *children) = program.graph_module, program.module_call_graph
    results, updates = _outputs(method, program)
    specs, positions = _take_state(program, state), [*results, *updates.values()]
    values = tuple(map(subgraphs.results_of(module).__getitem__, positions))
    outputs = [program.graph_signature.output_specs[position] for position in positions]
    module.graph.output_node().args = (values,)
    module.graph.output_node().meta.pop("val", None)
    signature = ExportGraphSignature(
        [specs[slot] for slot in module.graph.find_nodes(op="placeholder")], list(map(_user_output, outputs, values))
    )
    assert root.signature is not None
    calls = [ModuleCallEntry("", _with_state(root.signature, state, updates))]
    calls += [ModuleCallEntry(child.fqn) for child in children]
    examples = program.example_inputs and ((dict(state), *program.example_inputs[0]), program.example_inputs[1])
    kept = {spec.target for spec in signature.input_specs}
    weights = {name: tensor for name, tensor in program.state_dict.items() if name not in state}
    constants = {name: value for name, value in program.constants.items() if name in kept}
    pure = _torch.new_program(
        module,
        signature,
        state_dict=weights,
        constants=constants,
        range_constraints=program.range_constraints,
        module_call_graph=calls,
        example_inputs=examples,
        verifiers=program.verifiers,
    )
    _torch.carry_guards(program, pure, shift=len(state))
    return pure


def _outputs(method: str, program: ExportedProgram) -> tuple[list[int], dict[str, int]]:
    """The positions of the user's outputs, and of the new value of each tensor of the state."""
    module, specs = program.graph_module, program.graph_signature.output_specs
    if other := next((spec.kind for spec in specs if spec.kind not in (OutputKind.USER_OUTPUT, *_UPDATES)), None):
        raise InputError(f"`{method}` is a joint program, with a {other.name}. Export the whole training step instead.")
    results = [position for position, spec in enumerate(specs) if spec.kind is OutputKind.USER_OUTPUT]
    returned, inputs, updates = subgraphs.results_of(module), input_specs(program, module), {}
    for position, slot, value in mutations(program, module):
        if (name := inputs[slot].target) is not None:
            updates[name] = position
        elif not any(returned[result] is value for result in results):
            raise UnsupportedWriteError(
                f"`{method}` writes to its argument `{slot.name}`, and a stateless program could not pass that on. "
                "Return that argument, hold the tensor in the module, or write to a clone."
            )
    return results, updates


def _take_state(program: ExportedProgram, state: State) -> dict[Node, InputSpec]:
    """Put the whole state before the user's inputs, in the place of the program's own. Returns each input's spec."""
    module, own = program.graph_module, held(program)
    specs = input_specs(program, module)
    first = next(node for node in module.graph.nodes if node not in specs or specs[node].kind is InputKind.USER_INPUT)
    for name, slot in add_placeholders(module, first, "state_", state).items():
        specs[slot] = InputSpec(InputKind.USER_INPUT, TensorArgument(slot.name), None)
        if name in own:
            own[name][0].replace_all_uses_with(slot)
            module.graph.erase_node(own[name][0])
    return specs


def _user_output(spec: OutputSpec, value: object) -> OutputSpec:
    argument = dataclasses.replace(spec.arg, name=getattr(value, "name", spec.arg.name))
    return OutputSpec(OutputKind.USER_OUTPUT, argument, None)


def _with_state(signature: ModuleCallSignature, state: State, updates: Mapping[str, object]) -> ModuleCallSignature:
    """The structure of the arguments and the results, and the names by which input guards know the arguments."""
    args, kwargs = signature.in_spec.children()
    names, first = signature.forward_arg_names, "state"
    while names and first in names:
        first += "_"
    in_spec = pytree.treespec_tuple([pytree.treespec_tuple([pytree.tree_structure(state), *args.children()]), kwargs])
    out_spec = pytree.treespec_tuple([signature.out_spec, pytree.tree_structure(dict(updates))])
    return ModuleCallSignature([], [], in_spec, out_spec, None if names is None else [first, *names])
