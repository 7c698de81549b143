"""Operators, their schemas and their kernels."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket


def schema(op: OpOverload) -> Any:
    return op._schema


def aten_op(target: object) -> OpOverload | None:
    """The dispatcher op behind a target, looking through ExecuTorch's edge wrappers."""
    if isinstance(target, OpOverload):
        return target
    inner = getattr(target, "_op", None)
    return inner if isinstance(inner, OpOverload) else None


def overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    """The overloads that the dispatcher knows, which leaves out TorchScript builtins."""
    ops = [getattr(packet, name) for name in packet.overloads()]
    return [op for op in ops if torch._C._dispatch_has_kernel(op.name())]


def has_kernel(op: OpOverload, key: str) -> bool:
    name = op.name()
    return bool(torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key))


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether eager runs the op by calling other ops."""
    own_kernels = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return has_kernel(op, "CompositeImplicitAutograd") and not any(has_kernel(op, k) for k in own_kernels)
