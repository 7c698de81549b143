"""Attention as matrix products and a softmax."""

from __future__ import annotations

import torch
from torch.fx import Node
from torch.fx.passes.infra.pass_base import PassResult

from refunc import _torch
from refunc.decompose.engine import Engine
from refunc.decompose.policy import Composites, Policy
from refunc.decompose.table import Decomposition, Operator
from refunc.legalize.identities import IDENTITIES

from .base import GraphPass, Subject, on_copy

aten = torch.ops.aten


class DecomposeSDPA(GraphPass):
    """Replace scaled_dot_product_attention, and its CPU and CUDA kernels, by functional primitives.

    A call with a mask gets `_safe_softmax`, so a fully masked row gives zeros, as in eager.
    With `allow_unsafe_view=False` the new nodes use `view` in place of `_unsafe_view`.
    A CUDA kernel stays if a backward kernel uses its bookkeeping results.
    """

    def __init__(self, *, allow_unsafe_view: bool = True) -> None:
        self._table = _DECOMPOSITIONS | ({} if allow_unsafe_view else {aten._unsafe_view.default: aten.view.default})

    def call(self, graph: Subject) -> PassResult:
        engine = Engine(Policy(self._table, Composites.DECOMPOSED, only=_is_replaceable))
        return on_copy(graph, lambda space: engine.apply_table(space.with_values().scope()))


def _is_replaceable(node: Node) -> bool:
    op = _torch.aten_op(node.target)
    if op in _RESULTS_COMPUTED:
        computed = range(_RESULTS_COMPUTED[op])
        return all(user.op != "output" and (not user.users or user.args[1] in computed) for user in node.users)
    return op is not aten._unsafe_view.default


# How many leading results of each CUDA kernel its identity gives.
_RESULTS_COMPUTED: dict[_torch.OpOverload, int] = {
    aten._scaled_dot_product_flash_attention.default: 2,
    aten._scaled_dot_product_efficient_attention.default: 1,
    aten._scaled_dot_product_cudnn_attention.default: 1,
}
_KERNELS = (
    aten.scaled_dot_product_attention.default,
    aten._scaled_dot_product_attention_math.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    *_RESULTS_COMPUTED,
)
_DECOMPOSITIONS: dict[Operator, Decomposition] = {op: IDENTITIES[op][0] for op in _KERNELS}
