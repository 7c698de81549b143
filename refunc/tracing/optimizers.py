"""Optimizers in a traced training step. In torch's own, arithmetic on Python numbers becomes part of the graph."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from refunc._torch import Args, Function, Kwargs
from refunc.decompose.attention import widened
from refunc.errors import UnsupportedWriteError
from refunc.ir.nested import leaves

_SCALED = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
# Each of these multiplies its second argument by that keyword.
_FACTORS = {
    getattr(home, name + suffix): keyword
    for name, keyword in _SCALED.items()
    for home, suffix in ((torch, ""), (Tensor, ""), (Tensor, "_"))
}
_PLUMBING = ("torch._tensor", "torch.overrides", __name__)


@contextlib.contextmanager
def around_steps(setting: Callable[[Optimizer], contextlib.AbstractContextManager[object]]) -> Iterator[None]:
    """Each step that this thread takes runs in that context, whoever holds the optimizer."""
    thread, steps = threading.get_ident(), list[contextlib.ExitStack]()

    def starts(optimizer: Optimizer, *_: object) -> None:
        if threading.get_ident() == thread:
            steps.append(unfinished.enter_context(contextlib.ExitStack()))
            steps[-1].enter_context(setting(optimizer))

    def ends(*_: object) -> None:
        if threading.get_ident() == thread:
            steps.pop().close()

    with (
        contextlib.ExitStack() as unfinished,
        register_optimizer_step_pre_hook(starts),
        register_optimizer_step_post_hook(ends),
    ):
        yield


def rates(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """The options that are tensors, such as a learning rate."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return leaves([value for group in groups for name, value in group.items() if name != "params"], Tensor)


def check_schedule(optimizer: Optimizer, held: Iterable[object]) -> None:
    """A scheduler that runs between the calls reaches the program only through a tensor."""
    has_scheduler = any(isinstance(value, LRScheduler) and value.optimizer is optimizer for value in held)
    for group in optimizer.param_groups:
        if "max_momentum" in group:
            raise UnsupportedWriteError(
                "a scheduler changes the optimizer's momentum, which is a Python number and so fixed in the graph. "
                "Give the scheduler `cycle_momentum=False`."
            )
        if (has_scheduler or "initial_lr" in group) and not isinstance(group.get("lr"), Tensor):
            raise UnsupportedWriteError(
                "a scheduler changes the learning rate, which is a Python number and so fixed in the graph. "
                "Give the optimizer `lr=torch.tensor(...)`, and call the scheduler outside the step."
            )


@contextlib.contextmanager
def traceable(optimizer: Optimizer) -> Iterator[None]:
    """For one step: choose the code that needs no number from a tensor."""
    is_sgd, groups = isinstance(optimizer, torch.optim.SGD), optimizer.param_groups
    with contextlib.ExitStack() as stack:
        for group in groups:
            settings = {"foreach": False} if not (is_sgd or group.get("fused")) else {}
            settings |= {"capturable": True} if isinstance(optimizer, torch.optim.RAdam | torch.optim.ASGD) else {}
            for name in settings.keys() & group.keys():
                stack.callback(group.__setitem__, name, group[name])
                group[name] = settings[name]
            if is_sgd and group.get("fused") and group["momentum"] != 0 and group["dampening"] == 0:
                _start_momentum(optimizer, group["params"])
        is_double = any(weight.dtype.to_real() is torch.float64 for group in groups for weight in group["params"])
        with _Arithmetic(torch.float64 if is_double else torch.float32):
            yield


def _start_momentum(optimizer: Optimizer, weights: Sequence[Tensor]) -> None:
    """The fused kernel has a flag for the first step, which equals a step from no momentum."""
    for weight in weights:
        if weight.requires_grad and optimizer.state[weight].get("momentum_buffer") is None:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight.detach())


class _Arithmetic(TorchFunctionMode):
    """Each number that one of torch's optimizers takes from a tensor stays a tensor, of this dtype."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._exponents: dict[int, tuple[Tensor, Tensor]] = {}  # For a power, its natural logarithm.

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        first, second = (*args, None, None)[:2]
        kwargs = kwargs or {}
        if not (isinstance(first, Tensor) and _is_called_by_an_optimizer()):
            return function(*args, **kwargs)
        if function is Tensor.item and first.is_floating_point():
            return first.to(self._dtype).reshape(())
        if function is Tensor.__rpow__ and first.dim() == 0 and isinstance(second, float) and second > 0:
            power = (exponent := first.to(self._dtype) * math.log(second)).exp()
            self._exponents[id(power)] = power, exponent
            return power
        if function is Tensor.__rsub__ and id(first) in self._exponents and second == 1:
            return -self._exponents[id(first)][1].expm1()  # In float32, 1 - 0.999**step would have 4 digits.
        if isinstance(factor := kwargs.get(keyword := _FACTORS.get(function, "")), Tensor) and torch.is_tensor(second):
            return _with_factor(functools.partial(function, **_without(kwargs, keyword)), factor, *args)
        return function(*args, **kwargs)


def _is_called_by_an_optimizer() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("torch.optim.")


def _without(kwargs: Mapping[str, object], keyword: str) -> dict[str, object]:
    return {name: given for name, given in kwargs.items() if name != keyword}


def _with_factor(function: Function, factor: Tensor, first: Tensor, second: Tensor, *rest: object) -> Tensor:
    """As in the kernel, half precision is rounded only at the end."""
    wide = widened(second)
    result = function(first, wide * (factor.to(wide.dtype) if wide.is_floating_point() else factor), *rest)
    return result if result is first or wide is second else result.to(torch.result_type(first, second))
