"""Keeping constants such as Adam's `+ 1e-8` and AdamW's `* 0.99999` from ONNX's optimizer.

It takes a scalar within 1e-8 of 0, or within 1e-5 of 1, for that number, and drops the call. It leaves a tensor of
one dimension alone, so such a constant becomes one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.decompose.policy import Guards, Policy
from refunc.decompose.table import Table
from refunc.driver.run import run_stage
from refunc.driver.signature import input_specs
from refunc.driver.written_state import written
from refunc.ir.nested import leaves
from refunc.ops import effects, subgraphs

aten = torch.ops.aten
_ARITHMETIC = {
    overload: packet.Tensor
    for packet in (aten.add, aten.sub, aten.mul, aten.div)
    for overload in (packet.Tensor, packet.Scalar)
}
# ONNX has these as ops of its own, with the constant as an attribute.
_WHOLE = (aten.layer_norm, aten.native_layer_norm, aten.clamp, aten.clamp_min, aten.clamp_max)


def with_constants_kept(program: ExportedProgram) -> ExportedProgram:
    constant = _constant_nodes(program)
    nodes = [node for part in subgraphs.all_modules(program.graph_module) for node in part.graph.nodes]
    at_risk = [node for node in nodes if _is_at_risk(node, constant)]
    if not at_risk:
        return program
    names = {node.name for node in at_risk}
    table: Table = {op: functools.partial(_with_vector_constants, op) for op in _ARITHMETIC}
    policy = Policy(table, guards=Guards.CHECKED, only=lambda node: node.name in names, fallback=_opened)
    return run_stage(program, None, policy).graph


def _is_near_identity(number: object) -> bool:
    """The margins are twice the optimizer's, for the rounding to float32."""
    return isinstance(number, float) and (0 < abs(number) <= 2e-8 or 0 < abs(number - 1) <= 2e-5)


def _constant_nodes(program: ExportedProgram) -> set[Node]:
    """Those that an optimizer can fold. In a subgraph, any may be."""
    module, state = program.graph_module, set(written(program).values())
    varying = {slot for slot, spec in input_specs(program, module).items() if spec.kind is InputKind.USER_INPUT} | state
    for node in module.graph.nodes:
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    return {node for part in subgraphs.all_modules(module) for node in part.graph.nodes} - varying


def _is_at_risk(node: Node, constant: set[Node]) -> bool:
    if not isinstance(node.target, OpOverload):
        return False
    if any(map(_is_near_identity, leaves((node.args, node.kwargs, _defaults(node.target)), float))):
        return True
    scalars = (operand for operand in node.all_input_nodes if _is_float_scalar(operand.meta.get("val")))
    return node.target in _ARITHMETIC and not constant.isdisjoint(scalars)


@functools.cache
def _defaults(op: OpOverload) -> list[object]:
    return [argument.default_value for argument in _torch.schema(op).arguments]


def _is_float_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() == 0 and value.is_floating_point()


def _with_vector_constants(op: OpOverload, left: object, right: object, alpha: object = 1) -> object:
    operands = [left, right, alpha]
    if not any(_is_near_identity(operand) or _is_float_scalar(operand) for operand in operands):
        return NotImplemented
    dtype, tensors = op(left, right).dtype, leaves(operands, torch.Tensor)
    # Eager scales half precision by a number in float32.
    precise = torch.promote_types(dtype, torch.float32) if op.overloadpacket in (aten.mul, aten.div) else dtype

    def vector(operand: Any) -> Any:
        if torch.is_tensor(operand):
            return (operand if operand.dim() else operand.unsqueeze(0)).to(precise)
        return torch.full([1], operand, dtype=precise, device=tensors[0].device)

    scaled = vector(right) if type(alpha) is int and alpha == 1 else vector(right) * vector(alpha)
    result = _ARITHMETIC[op](vector(left), scaled).to(dtype)
    return result if any(tensor.dim() for tensor in tensors) else result.squeeze(0)


def _opened(op: OpOverload) -> list[Callable[..., object]]:
    """An op that is given such a constant gives way to its decomposition, in which the arithmetic shows."""
    decomposition = _torch.default_decomp(op) or _torch.registered_decomp(op)
    if decomposition is None or op in _ARITHMETIC or op.overloadpacket in _WHOLE or effects.signature(op).written:
        return []

    def if_at_risk(*args: object, **kwargs: object) -> object:
        numbers = leaves((args, kwargs, _defaults(op)), float)
        return decomposition(*args, **kwargs) if any(map(_is_near_identity, numbers)) else NotImplemented

    return [if_at_risk]
