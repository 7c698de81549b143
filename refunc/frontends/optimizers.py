"""Optimizers in a traced training step, whose arithmetic on Python numbers has to become part of the graph."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from refunc.decompose.attention import widened
from refunc.errors import InputError
from refunc.frontends.trace import ModelWatch

_SCALED = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
# Each of these multiplies its second argument by that keyword.
_FACTORS = {
    getattr(home, name + suffix): keyword
    for name, keyword in _SCALED.items()
    for home, suffix in ((torch, ""), (torch.Tensor, ""), (torch.Tensor, "_"))
}


@contextlib.contextmanager
def around_steps(before: Callable[[Optimizer], object], after: Callable[[], object] = int) -> Iterator[None]:
    """Call these at each step that this thread takes, whoever holds the optimizer."""
    thread = threading.get_ident()

    def starts(optimizer: Optimizer, *_: object) -> None:
        if threading.get_ident() == thread:
            before(optimizer)

    def ends(*_: object) -> None:
        if threading.get_ident() == thread:
            after()

    with register_optimizer_step_pre_hook(starts), register_optimizer_step_post_hook(ends):
        yield


class StepWatch(ModelWatch):
    """An optimizer computes its step size in Python numbers. Here each stays a tensor, of Python's precision."""

    def __init__(self) -> None:
        super().__init__()
        self.stepping: list[Optimizer] = []

    def real(self, tensor: torch.Tensor) -> None:
        if tensor.requires_grad:
            raise InputError(
                "the step uses a tensor that requires a gradient, but that the module does not hold. "
                "Make it a parameter, or make its model a submodule."
            )
        super().real(tensor)

    def run(self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        first, second = (*args, None, None)[:2]
        if self.stepping and isinstance(first, torch.Tensor) and first.is_floating_point():
            if function is torch.Tensor.item:
                return first.double().reshape(())
            if function is torch.Tensor.__rpow__ and first.dim() == 0:  # In float32, 1 - 0.999**step has 4 digits.
                return super().run(function, (first.double(), second), kwargs)
        factor = kwargs.get(keyword := _FACTORS.get(function, ""))
        if isinstance(factor, torch.Tensor) and isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
            rest = {key: each for key, each in kwargs.items() if key != keyword}
            return _with_factor(functools.partial(function, **rest), factor, first, second, *args[2:])
        return super().run(function, args, kwargs)


def _with_factor(
    function: Callable[..., Any], factor: torch.Tensor, first: torch.Tensor, second: torch.Tensor, *rest: object
) -> torch.Tensor:
    """As in the kernel, half precision is rounded only at the end."""
    wide = widened(second)
    result = function(first, wide * (factor.to(wide.dtype) if wide.is_floating_point() else factor), *rest)
    return result if result is first or wide is second else result.to(torch.result_type(first, second))


def make_traceable(optimizer: Optimizer) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Choose the code that needs no number from a tensor. Returns weights of SGD, and the momentum that equals none."""
    fresh = []
    for group in optimizer.param_groups:
        if "foreach" in group and not group.get("fused"):
            group["foreach"] = False
        if isinstance(optimizer, torch.optim.RAdam | torch.optim.ASGD):
            group["capturable"] = True
        if isinstance(optimizer, torch.optim.SGD) and group["momentum"] != 0 and group["dampening"] == 0:
            fresh += [each for each in group["params"] if optimizer.state[each].get("momentum_buffer") is None]
    return [(each, torch.zeros_like(each.detach())) for each in fresh if each.requires_grad]
