"""An inactive dropout returns its argument, but torch's tracers can take it for a copy.

On torch 2.13, if the argument is non-dense, the tracer then drops a later `contiguous` that eager needs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from refunc import _torch
from refunc.driver.workspace import Graph, module_of
from refunc.ir.layout import layout_of
from refunc.ops import effects, subgraphs

aten = torch.ops.aten


def with_true_dropout_strides(trace: Callable[[], Graph]) -> Graph:
    """What `trace` gives, tried again without the dropouts that misled it if there are any."""
    graph = trace()
    if not any(map(_was_misled, subgraphs.all_modules(module_of(graph)))):
        return graph
    with _InactiveDropout(lambda tensor: None if layout_of(tensor).is_dense else tensor):
        return trace()


def as_undeclared_views() -> contextlib.AbstractContextManager[object]:
    """A context that traces each as `lift`, another view that torch's functionalization takes for a copy."""
    if not _torch.COPIES_FOR_INACTIVE_DROPOUT:
        return contextlib.nullcontext()
    return _InactiveDropout(lambda tensor: None if _torch.is_subclass(tensor) else aten.lift(tensor))


def _was_misled(module: GraphModule) -> bool:
    nodes = module.graph.find_nodes(op="call_function", target=aten.dropout.default)
    return any(
        effects.is_inactive_dropout(node.target, node.args, node.kwargs)
        and layout_of(node.meta["val"]).is_dense
        and not layout_of(node.all_input_nodes[0].meta["val"]).is_dense
        for node in nodes
    )


class _InactiveDropout(TorchFunctionMode):
    """Gives what `instead` does for the argument, unless that is None."""

    def __init__(self, instead: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
        self.instead = instead

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if args and effects.is_inactive_dropout(function, args, kwargs) and isinstance(args[0], torch.Tensor):
            result = self.instead(args[0])
            if result is not None:
                return result
        return function(*args, **kwargs)
