"""The state that a program writes, declared so that a runtime keeps it.

ExecuTorch writes back only buffers, and starts one at its value only if its placeholder asks for that.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from refunc import _torch
from refunc.aliasing import scan
from refunc.aliasing.regions import aliases_of
from refunc.driver.signature import input_specs, mutations, order_inputs
from refunc.driver.workspace import working
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ops import subgraphs

aten = torch.ops.aten
STARTS_AT_ITS_VALUE = "et_init_buffer"


def written(program: ExportedProgram) -> dict[str, Node]:
    """The placeholder of each tensor that the program holds and updates, by its signature or by a kept write."""
    module = program.graph_module
    slots, found = {mutation.state for mutation in mutations(program, module)}, scan.suspects(module)
    if writes := [*found.writes, *filter(scan.inner_writes, found.higher_order)]:
        with working():
            aliases = aliases_of(Scope(module))
            slots |= {aliases.locate(target).root for node in writes for target in aliases.written(node)}
    return {spec.target: slot for slot, spec in input_specs(program, module).items() if slot in slots and spec.target}


def tensor_named(program: ExportedProgram, name: str) -> torch.Tensor:
    tensor = program.state_dict[name] if name in program.state_dict else program.constants[name]
    assert isinstance(tensor, torch.Tensor)
    return tensor


def declare_for_runtime(program: ExportedProgram) -> None:
    """Make buffers of all that the program writes, but for the weights that a caller may still differentiate."""
    state = written(program)
    weights = {slot for name, slot in state.items() if tensor_named(program, name).requires_grad}
    trained = weights and weights & sources_of_results(program, _gradient_operands)
    declare_buffers(program, [name for name, slot in state.items() if slot not in trained])


def declare_buffers(program: ExportedProgram, names: Collection[str]) -> None:
    """Edit the program so that these of its tensors are buffers that start at their values, and need no gradient."""
    names, signature = set(names), program.graph_signature
    specs = input_specs(program, program.graph_module)
    for slot, spec in specs.items():
        if spec.target not in names:
            continue
        tensor = tensor_named(program, spec.target)
        if spec.kind is not InputKind.BUFFER:
            spec.kind, spec.persistent = InputKind.BUFFER, True
            program.constants.pop(spec.target, None)
        store = program.state_dict if spec.persistent else program.constants
        store[spec.target] = tensor.detach() if tensor.requires_grad or type(tensor) is torch.nn.Parameter else tensor
        slot.meta[STARTS_AT_ITS_VALUE] = True
        without_gradient(slot)
    for output in signature.output_specs:
        if output.kind is OutputKind.PARAMETER_MUTATION and output.target in names:
            output.kind = OutputKind.BUFFER_MUTATION
    if names:
        put_inputs_in_order(program)


def without_gradient(slot: Node) -> None:
    """A trace leaves a buffer requiring a gradient if its new value does, and ExecuTorch then fails to write it."""
    if slot.meta["val"].requires_grad:
        with _torch.isolated():
            slot.meta["val"] = slot.meta["val"].detach()
    if slot.meta.get("tensor_meta") is not None:
        slot.meta["tensor_meta"] = slot.meta["tensor_meta"]._replace(requires_grad=False)


def put_inputs_in_order(program: ExportedProgram) -> None:
    module = program.graph_module
    specs = input_specs(program, module)
    order_inputs(module, specs)
    slots = module.graph.find_nodes(op="placeholder")
    if slots != list(specs):
        program.graph_signature.input_specs[:] = [specs[slot] for slot in slots]
        module.recompile()


def user_results(program: ExportedProgram) -> list[object]:
    outputs = zip(program.graph_signature.output_specs, subgraphs.results_of(program.graph_module))
    return [result for spec, result in outputs if spec.kind is OutputKind.USER_OUTPUT]


def sources_of_results(program: ExportedProgram, operands: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The nodes from which the user's outputs follow, if a node follows from its `operands`."""
    found = set(leaves(user_results(program), Node))
    for node in reversed(program.graph.nodes):
        if node in found:
            found.update(operands(node))
    return found


def value_operands(node: Node) -> Iterable[Node]:
    """In training, a batch norm's output does not depend on the running statistics that it updates."""
    call = node.all_input_nodes[0] if node.target is operator.getitem else None
    if call and call.target is aten._native_batch_norm_legit_functional.default and call.args[5] and node.args[1] == 0:
        return leaves(call.args[:3], Node)
    return node.all_input_nodes


def _gradient_operands(node: Node) -> Iterable[Node]:
    is_no_grad = node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]
    has_floats = any(
        value.is_floating_point() or value.is_complex() for value in leaves([node.meta.get("val")], torch.Tensor)
    )
    return node.all_input_nodes if has_floats and not is_no_grad and node.target is not aten.detach.default else ()
