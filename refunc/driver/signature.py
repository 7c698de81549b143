"""What a program says that it writes: reading the mutations in its signature, and declaring them anew."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import GraphModule, Node

from refunc.ops import subgraphs

_KINDS = {
    InputKind.PARAMETER: OutputKind.PARAMETER_MUTATION,
    InputKind.BUFFER: OutputKind.BUFFER_MUTATION,
    InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION,
}


class Mutation(NamedTuple):
    position: int  # Among the outputs.
    state: Node  # The input that is written.
    value: Node


def input_specs(program: ExportedProgram, module: GraphModule) -> dict[Node, InputSpec]:
    """`module` is the program's, or a copy of it. So it is throughout this file."""
    return dict(zip(module.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs))


def mutations(program: ExportedProgram, module: GraphModule, added: Sequence[Node] = ()) -> list[Mutation]:
    """Those that the program declares, then those of `added`, whose new values are the module's last outputs."""
    slots = {_as_output(spec): slot for slot, spec in input_specs(program, module).items()}
    declared = [slots.get((spec.kind, spec.target)) for spec in program.graph_signature.output_specs]
    pairs = enumerate(zip([*declared, *added], subgraphs.results_of(module)))
    return [Mutation(index, slot, value) for index, (slot, value) in pairs if slot and isinstance(value, Node)]


def declare_outputs(
    program: ExportedProgram,
    module: GraphModule,
    specs: Mapping[Node, InputSpec],
    added: Sequence[Node] = (),
    dropped: Collection[int] = (),
) -> list[OutputSpec]:
    """Put the module's outputs in torch's order, without those at the `dropped` positions, and give their specs."""
    outputs = [*program.graph_signature.output_specs]
    outputs += [OutputSpec(kind, TensorArgument(""), target) for kind, target in (_as_output(specs[n]) for n in added)]
    pairs = [pair for index, pair in enumerate(zip(outputs, subgraphs.results_of(module))) if index not in dropped]
    pairs.sort(key=lambda pair: (pair[0].kind is not OutputKind.TOKEN, pair[0].kind not in _KINDS.values()))
    output = module.graph.output_node()
    output.args = (tuple(result for _, result in pairs),)
    if (added or dropped) and "val" in output.meta:
        output.meta["val"] = tuple(
            result.meta.get("val") if isinstance(result, Node) else result for _, result in pairs
        )
    return [
        dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=getattr(result, "name", spec.arg.name)))
        for spec, result in pairs
    ]


def order_inputs(module: GraphModule, specs: Mapping[Node, InputSpec]) -> None:
    """Tokens, parameters, buffers, constants, and then the user's."""
    ranks = {InputKind.TOKEN: 0, InputKind.PARAMETER: 1, InputKind.BUFFER: 2, InputKind.USER_INPUT: 4}
    slots = module.graph.find_nodes(op="placeholder")
    ordered = sorted(slots, key=lambda slot: ranks.get(specs[slot].kind, 3))
    if ordered != slots:
        first_call = next(node for node in module.graph.nodes if node.op != "placeholder")
        for slot in ordered:
            first_call.prepend(slot)


def _as_output(spec: InputSpec) -> tuple[OutputKind, str | None]:
    return _KINDS.get(spec.kind, OutputKind.BUFFER_MUTATION), spec.target or spec.arg.name
