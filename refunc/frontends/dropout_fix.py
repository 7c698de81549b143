"""Tracing a model past a fault of torch 2.13, whose fake inactive dropout is a copy.

Eager's returns its argument. If that has gaps, the tracer drops a later `contiguous` that eager needs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from refunc.driver.workspace import Graph, module_of
from refunc.ir.layout import layout_of
from refunc.ops import subgraphs

aten = torch.ops.aten
_DROPOUTS = (torch.nn.functional.dropout, torch.dropout, aten.dropout, aten.dropout.default)


def traced_truly(trace: Callable[[], Graph]) -> Graph:
    """What `trace` gives, tried again without the dropouts that misled it if there are any."""
    graph = trace()
    if not any(map(_was_misled, subgraphs.all_modules(module_of(graph)))):
        return graph
    with _SkipMisleadingDropout():
        return trace()


def _misleads(
    input: object, p: object = 0.5, train: object = True, *_: object, training: object = True, **options: object
) -> bool:
    return not (p and train and training) and isinstance(input, torch.Tensor) and not layout_of(input).is_dense


def _was_misled(module: GraphModule) -> bool:
    nodes = module.graph.find_nodes(op="call_function", target=aten.dropout.default)
    return any(
        _misleads(node.all_input_nodes[0].meta["val"], *node.args[1:]) and layout_of(node.meta["val"]).is_dense
        for node in nodes
    )


class _SkipMisleadingDropout(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        return args[0] if function in _DROPOUTS and args and _misleads(*args, **kwargs) else function(*args, **kwargs)
