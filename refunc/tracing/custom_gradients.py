"""`refunc::custom_gradient`, which marks a tensor whose gradient is Python code that no program holds.

It returns its argument. Differentiating it raises an error, where torch's program would silently give the derivative
of the forward pass. It is a composite op, so that a lowering for a runtime takes it out.
Importing refunc registers it.
"""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import TensorArgument
from torch.fx import GraphModule, Node

from refunc.errors import RefuncError
from refunc.ops import subgraphs

_LIBRARY = torch.library.Library("refunc", "FRAGMENT")
_LIBRARY.define("custom_gradient(Tensor(a) self, Tensor[] inputs, str source) -> Tensor(a)")


class _Refuses(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(source: str, tensor: Tensor, *inputs: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[object, ...], output: Tensor) -> None:
        ctx.source = inputs[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RefuncError(
            f"this program cannot be differentiated: its model has {ctx.source}, which export does not keep. "
            "Export the whole training step, or give a custom op that gradient with torch.library.register_autograd."
        )


def _kernel(tensor: Tensor, inputs: list[Tensor], source: str) -> Tensor:
    is_traced = type(tensor) not in (Tensor, torch.nn.Parameter)
    return torch.ops.aten.alias.default(tensor) if is_traced else _Refuses.apply(source, tensor, *inputs)


_LIBRARY.impl("custom_gradient", _kernel, "CompositeImplicitAutograd")
CUSTOM_GRADIENT = torch.ops.refunc.custom_gradient.default


def source_in(module: GraphModule) -> str | None:
    """What the first mark stands for."""
    graphs = (part.graph for part in subgraphs.all_modules(module))
    marks = (node for graph in graphs for node in graph.find_nodes(op="call_function", target=CUSTOM_GRADIENT))
    return next((str(mark.args[2]) for mark in marks), None)


def mark_results(program: ExportedProgram, source: str) -> None:
    """For a graph of torch's, which no longer shows where the gradient was."""
    graph, results = program.graph, subgraphs.results_of(program.graph_module)
    for index, (spec, result) in enumerate(zip(program.graph_signature.output_specs, results)):
        if not isinstance(result, Node) or result.op == "placeholder":
            continue
        if isinstance(value := result.meta["val"], Tensor) and (value.is_floating_point() or value.is_complex()):
            with graph.inserting_before(graph.output_node()):
                results[index] = mark = graph.call_function(CUSTOM_GRADIENT, (result, [], source))
            mark.meta.update((key, item) for key, item in result.meta.items() if key != "unbacked_bindings")
            spec.arg = TensorArgument(mark.name)
    graph.output_node().args = (tuple(results),)


def running_functions() -> list[tuple[type, list[object]]]:
    """Each `autograd.Function` whose `forward` is on the stack, with the variables that it has there."""
    classes = {inspect.unwrap(cls.forward).__code__: cls for cls in _subclasses(torch.autograd.Function)}
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code in classes)
    return [(classes[frame.f_code], list(frame.f_locals.values())) for frame in frames]


def _subclasses(cls: Any) -> Iterator[Any]:
    for child in cls.__subclasses__():
        yield from [child] if inspect.isfunction(inspect.unwrap(child.forward)) else ()
        yield from _subclasses(child)
