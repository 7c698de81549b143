"""ExportedPrograms: what their inputs are, and building one around an edited graph."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Container, Mapping, Sequence

import sympy
import torch
from torch.export import ExportedProgram, ModuleCallEntry
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    TensorArgument,
)
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc._torch import Named
from refunc.aliasing import scan
from refunc.decompose import guards
from refunc.driver import input_overlap
from refunc.driver.constants import hoist_constants, tensor_attributes
from refunc.driver.signature import declare_outputs, input_specs, mutations, order_inputs
from refunc.errors import InputError
from refunc.ir.layout import layout_of
from refunc.ir.scope import Placement, Scope, fake_mode_of
from refunc.ops import subgraphs
from refunc.ops.dead_code import lost_to_torch
from refunc.removal.exits import AsMutations, Exit


def state_examples(program: ExportedProgram, module: GraphModule) -> dict[Node, object]:
    state = {**program.constants, **program.state_dict}
    return {slot: state[spec.target] for slot, spec in input_specs(program, module).items() if spec.target in state}


def user_examples(program: ExportedProgram, module: GraphModule, given: object) -> dict[Node, object]:
    """The example for each user input: those given, as args or as (args, kwargs), or the program's own."""
    slots = [slot for slot, spec in input_specs(program, module).items() if spec.kind is InputKind.USER_INPUT]
    examples = program.example_inputs if given is None else given
    if given is not None and not isinstance(given, torch.Tensor | list | tuple):
        raise InputError(f"`example_inputs` is a tuple of the program's arguments; got {type(given).__name__}")
    flat = [] if examples is None else _torch.pytree.tree_leaves(_keywords_in_order(program, examples))
    if given is not None and len(flat) != len(slots):
        raise InputError(f"the program takes {len(slots)} inputs, but `example_inputs` has {len(flat)}")
    return dict(zip(slots, flat)) if len(flat) == len(slots) else {}


def _keywords_in_order(program: ExportedProgram, examples: object) -> object:
    in_spec = program.call_spec.in_spec
    if isinstance(examples, tuple) and len(examples) == 2 and isinstance(examples[1], dict) and in_spec is not None:
        names = in_spec.child(1).context
        if examples[1].keys() == set(names):
            return examples[0], {name: examples[1][name] for name in names}
    return examples


def exit_for(program: ExportedProgram, module: GraphModule) -> Exit:
    """Written inputs become outputs, unless the signature already gives them a last value."""
    specs = input_specs(program, module)
    return AsMutations(
        declared={mutation.state for mutation in mutations(program, module)},
        parameters={slot for slot, spec in specs.items() if spec.kind is InputKind.PARAMETER},
    )


def rebuilt(
    program: ExportedProgram,
    scope: Scope,
    calls: list[ModuleCallEntry],
    mutated: Sequence[Node] = (),
    dropped: Collection[int] = (),
    *,
    functional: bool,
    ordered: bool = False,
) -> ExportedProgram:
    """`program` around an edited copy of its graph, whose last outputs are the new values of `mutated`.

    The outputs at the `dropped` positions are state that the graph now writes itself.
    With `ordered`, the inputs are put in torch's order.
    """
    module = scope.module
    specs = {
        slot: dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=slot.name))
        for slot, spec in input_specs(program, module).items()
    }
    state, constants = dict(program.state_dict), dict(program.constants)
    for slot in mutated:
        if specs[slot].kind is InputKind.CONSTANT_TENSOR:
            specs[slot] = dataclasses.replace(specs[slot], kind=InputKind.BUFFER, persistent=True)
            state[str(specs[slot].target)] = constants.pop(str(specs[slot].target))
    overlap_guards = input_overlap.guards_for(program, scope, set(mutated))
    _separate(scope, {slot: specs[slot] for slot in mutated}, state, constants)
    assumed = scope.fakes.assumed
    guards.assert_in_graph(scope, [guard for guard in assumed if not _torch.checks_on_call(scope.fakes.symbols, guard)])
    hoist_constants(module, scope.fakes)
    _make_loadable(module)
    _lift_constants(scope, specs, constants, taken={*state, *constants})
    if ordered:
        order_inputs(module, specs)
    signature = ExportGraphSignature(
        [specs[slot] for slot in module.graph.find_nodes(op="placeholder")],
        declare_outputs(program, module, specs, mutated, dropped),
    )
    for child in module.modules():
        if child is not module and isinstance(child, GraphModule):
            child.recompile()
    verifiers = _verifiers(list(program.verifiers), module, functional)
    ranges = dict(program.range_constraints) | _new_ranges(scope, program.range_constraints)
    result = _torch.new_program(
        module,
        signature,
        state_dict=state,
        constants=constants,
        range_constraints=ranges,
        module_call_graph=calls,
        example_inputs=program.example_inputs,
        verifiers=verifiers,
    )
    if signature.input_tokens and result.dialect == "TRAINING":  # There `.module()` would take a token for an argument.
        _torch.remove_tokens(result)
    _torch.carry_guards(program, result)
    _torch.add_guard_code(result, overlap_guards)
    if assumed:
        _torch.add_input_guards(result, scope.fakes.symbols, assumed)
    return result


def declared_facts(graph: object) -> contextlib.AbstractContextManager[None]:
    """A context in which what is known of a program's sizes is what the program itself checks."""
    if isinstance(graph, ExportedProgram) and (mode := fake_mode_of(graph.graph_module)) and mode.shape_env:
        return _torch.declared_facts_only(graph, mode.shape_env)
    return contextlib.nullcontext()


def _make_loadable(module: GraphModule) -> None:
    """torch saves, but cannot load, a subgraph call with an empty tuple of results, and a `uniform` with no `from`."""
    for part in subgraphs.all_modules(module):
        for node in subgraphs.higher_order_nodes(part):
            if not node.users and node.meta.get("val") == ():
                node.meta["val"] = None
        for node in part.graph.find_nodes(op="call_function", target=torch.ops.aten.uniform.default):
            if len(node.args) == 1 and "from" not in node.kwargs:
                node.args = (*node.args, 0.0)


def _verifiers(
    given: list[type[_torch.Verifier]], module: GraphModule, functional: bool
) -> list[type[_torch.Verifier]]:
    modules = list(subgraphs.all_modules(module))
    if any(scan.suspects(part).writes for part in modules):  # They are kept, or a later pass is to remove them.
        is_edge = any(_torch.is_edge_call(node) for part in modules for node in part.graph.nodes)
        return [_torch.lenient_edge_verifier() if is_edge else _torch.training_verifier()]
    if not functional or lost_to_torch(module, retrace=False):
        return given  # Outside the training dialect, `.module()` would drop such a call.
    return [_torch.Verifier if verifier is _torch.training_verifier() else verifier for verifier in given]


def _separate(scope: Scope, mutated: Mapping[Node, InputSpec], *stores: Named) -> None:
    """Give each written input a storage of its own: the graph keeps them in step, and torch rejects the sharing."""
    allocations = [placement.allocation for placement in scope.inputs.values()]
    if len(set(allocations)) == len(allocations):
        return
    for slot, spec in mutated.items():
        if allocations.count(scope.inputs[slot].allocation) > 1:
            traced = slot.meta["val"]
            slot.meta["val"] = scope.fakes.tensor(layout_of(traced)).requires_grad_(traced.requires_grad)
            for store in stores:
                if spec.target in store:
                    store[spec.target] = private_copy(store[spec.target])


def private_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, offset and class."""
    layout = Placement.of(tensor).layout
    flat = tensor.detach().new_zeros(layout.offset + layout.span)
    copied = flat.as_strided(layout.size, layout.stride, layout.offset).copy_(tensor.detach()).detach()
    return torch.nn.Parameter(copied, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else copied


def _lift_constants(scope: Scope, specs: dict[Node, InputSpec], constants: Named, taken: set[str]) -> None:
    graph = scope.graph
    lifted: dict[object, Node] = {}
    first_user_input = next((slot for slot, spec in specs.items() if spec.kind is InputKind.USER_INPUT), None)
    for node in tensor_attributes(scope.module):
        tensor = scope.attribute(node)
        if node.target not in lifted:
            target = next(name for i in range(len(taken) + 1) if (name := f"lifted_tensor_{i}") not in taken)
            taken.add(target)
            with graph.inserting_before(first_user_input or next(n for n in graph.nodes if n.op != "placeholder")):
                slot = lifted[node.target] = graph.placeholder(f"c_{target}")
            slot.target, slot.meta["val"] = slot.name, scope.fakes.tensor(layout_of(tensor))
            specs[slot] = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(slot.name), target)
            constants[target] = tensor
        node.replace_all_uses_with(lifted[node.target])
        graph.erase_node(node)


def _new_ranges(scope: Scope, known: Container[sympy.Symbol]) -> dict[sympy.Symbol, _torch.ValueRanges]:
    """The ranges of the data-dependent sizes that decompositions brought in."""
    shape_env = scope.fakes.shape_env
    bound = (symbol for node in scope.graph.nodes for symbol in node.meta.get("unbacked_bindings") or ())
    return {s: shape_env.var_to_range[s] for s in bound if s not in known and shape_env and s in shape_env.var_to_range}
