"""Keeping a composite op whole through a trace, where its decomposition has returned NotImplemented.

Every tracer decomposes such an op. So a custom op with the same schema goes through the trace in its place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container

import torch
from torch.fx import GraphModule

from refunc import _torch
from refunc._torch import OpOverload
from refunc.errors import warn
from refunc.ir.nested import leaves, mapped
from refunc.ops import effects, subgraphs

_LIBRARY = torch.library.Library("refunc_whole", "FRAGMENT")
_ORIGINALS: dict[OpOverload, OpOverload] = {}


def can_stay(op: object) -> bool:
    """As in `run_decompositions`, not if it may write or return a view."""
    return isinstance(op, OpOverload) and _torch.can_decompose(op) and _torch.is_preservable(op)


def call_whole(op: OpOverload, *args: object, **kwargs: object) -> object:
    """A composite op has no derivative, so the gradient is that of its decomposition."""
    whole = functools.partial(_stand_in(op), *args, **kwargs)
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in leaves((args, kwargs), torch.Tensor))):
        return whole()
    decomposed = op(*args, **kwargs)
    if effects.is_random(op, args, kwargs):
        warn(f"{op} was decomposed, since its backward pass needs its random numbers")
        return decomposed
    results = iter(_WithGradientOf.apply(whole, *leaves(decomposed, torch.Tensor)))
    return mapped(lambda leaf: next(results) if torch.is_tensor(leaf) else leaf, decomposed)


def protect(module: GraphModule, ops: Container[object]) -> None:
    """Edit a graph that a tracer is about to run, so that the calls of these ops stay whole."""
    for part in subgraphs.all_modules(module):
        nodes = [node for node in part.graph.nodes if node.target in ops and can_stay(node.target)]
        for node in nodes:
            node.target = _calling_whole(node.target)
        if nodes:
            part.recompile()


def restore(module: GraphModule) -> bool:
    """Put the ops back in a graph that a tracer has made. Returns whether there were any. No code is generated."""
    graphs = [part.graph for part in subgraphs.all_modules(module)] if _ORIGINALS else []
    found = [(node, op) for graph in graphs for stand_in, op in list(_ORIGINALS.items())
             for node in graph.find_nodes(op="call_function", target=stand_in)]  # fmt: skip
    for node, op in found:
        with node.graph.inserting_before(node):
            call = node.graph.create_node("call_function", op, node.args, node.kwargs, op.overloadpacket.__name__)
        call.meta = node.meta | ({"original_aten": op} if "original_aten" in node.meta else {})
        node.replace_all_uses_with(call)
        node.graph.erase_node(node)
    return bool(found)


def _calling_whole(op: OpOverload) -> Callable[..., object]:
    def whole(*args: object, **kwargs: object) -> object:
        return call_whole(op, *args, **kwargs)

    return whole


@functools.cache
def _stand_in(op: OpOverload) -> OpOverload:
    name, schema = str(op).replace(".", "_"), str(_torch.schema(op))
    _LIBRARY.define(
        name + schema[schema.index("(") :], tags=[torch.Tag.nondeterministic_seeded] * effects.is_random(op)
    )
    _LIBRARY.impl(name, op, "CompositeExplicitAutograd")
    torch.library.register_fake(f"refunc_whole::{name}", lambda *args, **kwargs: op(*args, **kwargs), lib=_LIBRARY)
    stand_in = getattr(torch.ops.refunc_whole, name).default
    _ORIGINALS[stand_in] = op
    return stand_in


class _WithGradientOf(torch.autograd.Function):
    """The results of a call, whose gradients go to the tensors given."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, call: Callable[[], object], *_: torch.Tensor) -> object:
        ctx.set_materialize_grads(False)
        return tuple(leaves(call(), torch.Tensor))

    @staticmethod
    def backward(ctx: object, *gradients: torch.Tensor) -> object:
        return None, *gradients
