"""From a trace to an ExportedProgram with torch.export's signature, names and `meta`."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
)
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc._torch import Named, pytree
from refunc.driver.provenance import add_tensor_meta
from refunc.errors import Unsupported
from refunc.ir.fake_inputs import FakeInputs
from refunc.ir.modules import state_of
from refunc.ir.value import Argument, Value
from refunc.ops import subgraphs
from refunc.tracing import optimizers, state_names
from refunc.tracing.regions import wrap_regions
from refunc.tracing.trace import Level, Trace, allocation
from refunc.tracing.tracer import Tracer

_PREFIXES = {InputKind.PARAMETER: "p_", InputKind.BUFFER: "b_", InputKind.CONSTANT_TENSOR: "c_"}


class _Weight(NamedTuple):
    kind: InputKind
    target: str
    tensor: torch.Tensor
    persistent: bool | None


def program_of(trace: Trace, tracer: Tracer, inputs: _torch.ExportInputs) -> ExportedProgram:
    """It still writes, and its module has no code. The stage makes a whole program of it."""
    used = trace.used_inputs()
    weights = [*_registered(tracer.mod), *_unregistered(trace, tracer, used)]
    specs = _add_inputs(trace, tracer, weights, used, inputs)
    module = trace.module()
    _torch.insert_runtime_assertions(module, tracer.fakes.symbols)
    add_tensor_meta(module, tracer.fakes, "placeholder", "call_function")
    wrap_regions(module)
    outputs = [
        OutputSpec(OutputKind.USER_OUTPUT, _torch.argument_spec(out), None) for out in subgraphs.results_of(module)
    ]
    signature = ExportGraphSignature(specs, outputs)
    stores: dict[bool, Named] = {True: {}, False: {}}
    for kind, target, tensor, persistent in weights:
        stores[kind is InputKind.PARAMETER or bool(persistent)][target] = tensor
    if isinstance(tracer.mod, GraphModule):
        module.meta.update(tracer.mod.meta)
    calls = _module_call_graph(trace, tracer.mod, module, inputs)
    return inputs.program(module, signature, stores[True], stores[False], calls)


def _registered(mod: torch.nn.Module) -> Iterator[_Weight]:
    """As in torch, under each of their names."""
    yield from (_Weight(InputKind.PARAMETER, *item, None) for item in mod.named_parameters(remove_duplicate=False))
    temporary = _torch.non_persistent_buffers(mod)
    for name, buffer in mod.named_buffers(remove_duplicate=False):
        yield _Weight(InputKind.BUFFER, name, buffer, name not in temporary)


def _unregistered(trace: Trace, tracer: Tracer, used: Mapping[Value, torch.Tensor]) -> Iterator[_Weight]:
    """The other tensors that are used: buffers if they can change, and then constants."""
    tensors = {id(tensor): tensor for tensor in used.values() if id(tensor) not in tracer.state}
    are_literals = tensors.keys() <= {id(trace.inputs[value]) for value in trace.literals}
    paths = {} if are_literals else state_names.paths_in(tracer.mod, tracer.optimizers) | trace.new_state
    changing = trace.written.union(map(allocation, optimizers.rates(tracer.optimizers)))
    taken, numbered = set(state_of(tracer.mod)), map("lifted_tensor_{}".format, itertools.count())
    for tensor in sorted(tensors.values(), key=lambda tensor: allocation(tensor) not in changing):
        if _torch.is_fake(tensor) and id(tensor) not in paths:
            raise Unsupported("It uses a fake tensor that no op has made.")
        target = paths.get(id(tensor), "")
        while not target or target in taken:
            target = next(numbered)
        taken.add(target)
        is_buffer = allocation(tensor) in changing
        yield _Weight(InputKind.BUFFER if is_buffer else InputKind.CONSTANT_TENSOR, target, tensor, is_buffer or None)


def _add_inputs(
    trace: Trace,
    tracer: Tracer,
    weights: list[_Weight],
    used: Mapping[Value, torch.Tensor],
    inputs: _torch.ExportInputs,
) -> list[InputSpec]:
    graph, fake, specs = trace.history.draft.scope.graph, FakeInputs(tracer.fakes), []
    values, frozen = collections.defaultdict(list), dict[int, torch.Tensor]()
    for value, tensor in used.items():
        values[id(tensor)].append(value)
    names = [_torch.input_name(graph, name) for name in inputs.names]  # The caller's names come first.
    for index, (kind, target, tensor, persistent) in enumerate(weights):
        name = _torch.input_name(graph, _PREFIXES[kind] + re.sub(r"[^a-z0-9]", "_", target.lower()))
        slot = trace.add_input("placeholder", name, values[id(tensor)])  # As in torch, a tied weight's last name wins.
        if tracer.setting.level is Level.JOINT and tensor.requires_grad:  # The program computes its own gradients.
            tensor = frozen.setdefault(id(tensor), _frozen(tensor))
            weights[index] = _Weight(kind, target, tensor, persistent)
        slot.meta["val"] = fake(tensor)
        specs.append(InputSpec(kind, _torch.argument_spec(slot), target, persistent))
    for name, argument, example in zip(names, trace.arguments, pytree.tree_leaves(inputs.fakes)):
        slot = trace.add_input("placeholder", name, [argument])
        slot.meta["val"] = example
        specs.append(InputSpec(InputKind.USER_INPUT, _torch.argument_spec(slot), None))
    return specs


def _frozen(tensor: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(tensor.detach(), False) if isinstance(tensor, torch.nn.Parameter) else tensor.detach()


def _module_call_graph(
    trace: Trace, mod: torch.nn.Module, module: GraphModule, inputs: _torch.ExportInputs
) -> list[ModuleCallEntry]:
    def specs(values: Sequence[Argument]) -> list[Any]:
        nodes = [value.node if isinstance(value, Value) else value for value in values]
        if any(isinstance(node, Node) and node not in present for node in nodes):
            raise Unsupported("A module whose call signature is to be preserved has its values inside a region.")
        return [_torch.argument_spec(node) if isinstance(node, Node) else ConstantArgument("", node) for node in nodes]  # type: ignore[arg-type]

    present = set(module.graph.nodes) if trace.module_calls else set()
    signatures: dict[str, ModuleCallSignature | None] = dict.fromkeys(dict(mod.named_modules(remove_duplicate=False)))
    signatures[""] = ModuleCallSignature([], [], inputs.in_spec, trace.out_spec, inputs.argument_names)
    for call in trace.module_calls:
        signatures[call.name] = ModuleCallSignature(
            specs(call.inputs), specs(call.outputs), call.in_spec, call.out_spec
        )
    return [ModuleCallEntry(name, signature) for name, signature in signatures.items()]
