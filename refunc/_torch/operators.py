"""Operators, their schemas and their kernels."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

OperatorBase = torch._ops.OperatorBase
# The arguments of a call. The op's schema gives their types.
Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Positional = tuple[Any, ...]  # As a node keeps them.
Named = dict[str, Any]  # Values by name: a call's arguments, a `meta`, or a program's state.
Function = Callable[..., Any]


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


def op_named(name: str) -> OpOverload:
    """The op whose `name()` this is."""
    from torch._library.utils import lookup_op

    return lookup_op(name)


def home_of(function: object) -> str:
    """The module that defines a function, or the class of a method."""
    return getattr(function, "__module__", None) or getattr(getattr(function, "__objclass__", None), "__module__", "")


def is_transform(function: object) -> bool:
    """Whether it is one of the calls that vmap, grad and the like are traced as."""
    return home_of(function).startswith(("torch._functorch.predispatch", "torch._C._functorch"))


def is_size_arithmetic(function: object) -> bool:
    """Whether it computes or checks symbolic numbers."""
    home, name = home_of(function), getattr(function, "__name__", "")
    named_so = home == "torch" and name.startswith(("sym_", "_sym_", "_check", "_assert"))
    return named_so or home.startswith("torch.fx.experimental.sym")


def is_tensor_function(function: object) -> bool:
    """Whether it belongs to torch's API for tensors, where a write shows in the name or in an argument."""
    homes = ("torch", "torch.functional", "torch.nn.functional", "torch._tensor", "torch._C", "torch._C._nn")
    return home_of(function) in (*homes, "torch._C._fft", "torch._C._linalg", "torch._C._special")


def only_checks_inputs(module: object) -> bool:
    """Whether it is the module with which `ExportedProgram.module()` checks its inputs."""
    return type(module).__name__ == "GuardsFn"


@contextlib.contextmanager
def fake_failures_unlogged() -> Iterator[None]:
    """The fake mode prints a traceback for a kernel that fails, though the caller only asked whether it would."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def has_own_derivative(op: OpOverload) -> bool:
    """For an op that writes. `torch.library.custom_op` gives each one an autograd kernel, but no formula."""
    from torch._library.custom_ops import OPDEFS

    keys = ("Autograd", "AutogradCPU", "AutogradCUDA", "CompositeImplicitAutograd")
    return op.name() not in OPDEFS and any(has_kernel(op, key) for key in keys)
