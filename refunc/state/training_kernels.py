"""Lowering the kernels of a training step that runtimes lack, and that torch's default table leaves."""

from __future__ import annotations

from collections.abc import Container

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.calls import logger
from refunc.errors import RefuncError
from refunc.ops import subgraphs
from refunc.passes import Legalize

aten = torch.ops.aten
# These read a second result of their forward kernel, which torch's decomposition or ONNX's translation only fakes.
_FORWARD = {
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (
        aten._scaled_dot_product_flash_attention_for_cpu.default
    ),
    aten.nll_loss_backward.default: aten.nll_loss_forward.default,
}


def without_training_kernels(program: ExportedProgram, but: Container[object] = ()) -> ExportedProgram:
    """An op that has no exact lowering stays, for the runtime to take or to name."""
    for op in _ops_in(program):
        if _is_training_kernel(op) and op not in but:
            try:
                program = _without(program, op)
            except RefuncError as error:
                logger.info("%s stays whole: %s", op, error)
    return program


def _ops_in(program: ExportedProgram) -> list[OpOverload]:
    nodes = (node for part in subgraphs.all_modules(program.graph_module) for node in part.graph.nodes)
    return list({id(node.target): node.target for node in nodes if isinstance(node.target, OpOverload)}.values())


def _without(program: ExportedProgram, kernel: OpOverload) -> ExportedProgram:
    """Core ATen ops take its place, with `detach` and those that the program has already."""
    staying = {*_ops_in(program), aten.detach.default} - {kernel, _FORWARD.get(kernel)}

    def is_legal(node: Node) -> bool:
        op = node.target
        return (
            not isinstance(op, OpOverload)
            or op in staying
            or (torch.Tag.core in op.tags and not _is_training_kernel(op))
        )

    return Legalize(is_legal)(program).graph_module


def _is_training_kernel(op: OpOverload) -> bool:
    if op in _FORWARD or op is aten._native_batch_norm_legit_functional.default:
        return True
    is_in_table = _torch.default_decomp(op) is not None and not _torch.can_decompose(op)
    return op.namespace == "aten" and "_backward" in op.__name__ and not is_in_table
