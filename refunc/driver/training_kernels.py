"""Lowering the kernels of a training step that runtimes lack, and that torch's default table leaves."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.decompose.engine import Engine
from refunc.driver.legalize import Legalization, Options
from refunc.driver.run import Then
from refunc.driver.workspace import Workspace
from refunc.legalize.rules import Rules
from refunc.ops import subgraphs
from refunc.ops.selection import Selector
from refunc.removal.sweep import Report

aten = torch.ops.aten

# These read a second result of their forward kernel, which torch's decomposition or ONNX's translation only fakes.
_FORWARD = {
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (
        aten._scaled_dot_product_flash_attention_for_cpu.default
    ),
    aten.nll_loss_backward.default: aten.nll_loss_forward.default,
}


def runs_in_executorch(node: Node) -> bool:
    """For a training kernel: whether the portable library has it, or the table that `to_edge` applies."""
    if node.target is aten.convolution_backward.default:
        return node.all_input_nodes[0].meta["val"].dim() == 4 and not node.args[7]  # It is not transposed.
    return node.target in (aten.max_pool2d_with_indices_backward.default, aten.nll_loss_backward.default)


def without_training_kernels(program: ExportedProgram, keep: Selector) -> ExportedProgram:
    """An op that has no exact lowering stays, for the runtime to take or to name. So do those in `keep`."""
    lowering = _lowering(program.graph_module, keep)
    return program if lowering is None else lowering.run(program, trusted=True).graph


def lowering_training_kernels(keep: Selector) -> Then:
    """The same at the end of a stage, which saves a copy of the graph and a program."""

    def lower(space: Workspace, _: Engine, report: Report) -> bool:
        lowering = _lowering(space.module, keep)
        return lowering is not None and Engine(lowering.policy).run(space.scope(), space.exit, report.returned).modified

    return lower


def _lowering(module: GraphModule, keep: Selector) -> Legalization | None:
    """Core ATen ops take the kernels' place, with `detach` and those that the graph has already."""
    ops = [op for op in subgraphs.targets_in(module) if isinstance(op, OpOverload)]
    graphs = [part.graph for part in subgraphs.all_modules(module)]

    def has_calls_to_lower(op: OpOverload) -> bool:
        return not all(keep(node) for graph in graphs for node in graph.find_nodes(op="call_function", target=op))

    kernels = set(filter(has_calls_to_lower, filter(_is_training_kernel, ops)))
    staying = {*ops, aten.detach.default} - kernels - set(map(_FORWARD.get, kernels))

    def is_legal(node: Node) -> bool:
        if not isinstance(op := node.target, OpOverload):
            return True
        return op in staying or (keep(node) if _is_training_kernel(op) else torch.Tag.core in op.tags)

    return Legalization(Options(is_legal, {}, Rules(False, False), {})) if kernels else None


def _is_training_kernel(op: OpOverload) -> bool:
    if op in _FORWARD or op is aten._native_batch_norm_legit_functional.default:
        return True
    if op.namespace != "aten" or "_backward" not in op.__name__:
        return False
    return _torch.default_decomp(op) is None or _torch.can_decompose(op)
