"""The dispatcher's thread-local state, and the calls that switch it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes

_Key = torch._C.DispatchKey
_AUTOGRAD_KEYS = functools.reduce(
    lambda keys, key: keys | torch._C.DispatchKeySet(key),
    (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.AutogradNestedTensor),
    torch._C.DispatchKeySet(_Key.ADInplaceOrView),
)

_DEFAULT_INCLUDED = torch._C.DispatchKeySet(_Key.BackendSelect) | torch._C.DispatchKeySet(_Key.ADInplaceOrView)

_AUTOCAST_KEYS = functools.reduce(
    lambda keys, name: keys | torch._C.DispatchKeySet(getattr(_Key, name)),
    [name for name in dir(_Key) if name.startswith("Autocast")],
    torch._C.DispatchKeySet(_Key.AutocastCPU),
)

_TRANSFORM_KEYS = torch._C.DispatchKeySet(_Key.FuncTorchDynamicLayerFrontMode).add(_Key.FuncTorchDynamicLayerBackMode)


SET_GRAD_ENABLED = torch._C._set_grad_enabled

ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast

EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast

# The calls that enter (1) and leave (-1) a torch.func transform such as vmap.
TRANSFORM_NESTING = {
    getattr(home, name): 1 if "increment" in name else -1
    for home in (getattr(torch._functorch, "predispatch", None), torch._C._functorch)
    for name in dir(home)
    if name.endswith("crement_nesting")
}


@contextlib.contextmanager
def isolated(*, torch_functions: bool = False, autocast: bool = False) -> Iterator[None]:
    """Hide the caller's tracing, autocast and inference modes, and restore them afterwards."""
    excluded = _autocast_keys_off() if autocast else _AUTOCAST_KEYS
    with (
        _disable_current_modes(),
        contextlib.nullcontext() if torch_functions else torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._ForceDispatchKeyGuard(_DEFAULT_INCLUDED, excluded),
    ):
        yield


@contextlib.contextmanager
def modes_restored() -> Iterator[None]:
    """Leave the grad mode, autocast and torch.func transforms that the body entered and, failing, did not leave."""
    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    grad = torch.is_grad_enabled()
    with torch._C._PreserveDispatchKeyGuard():
        try:
            yield
        finally:
            if torch.is_grad_enabled() != grad:  # A tracer would record even a call that changes nothing.
                torch.set_grad_enabled(grad)
            torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """As `torch.use_deterministic_algorithms`, which however imports and configures Inductor."""
    was_on = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        torch._C._set_deterministic_algorithms(True, warn_only=warned or not was_on)
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=warned)


def unobserved() -> contextlib.AbstractContextManager[object]:
    """A context whose calls no torch function mode sees."""
    return torch._C.DisableTorchFunction()


def is_observed() -> bool:
    return torch._C._is_torch_function_mode_enabled()


def is_transforming() -> bool:
    """Whether a torch.func transform, or forward-mode differentiation, is under way."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_differentiating() -> bool:
    """Whether a transform is under way that needs autograd, unlike vmap."""
    kinds = [layer.key().name for layer in torch._C._functorch.get_interpreter_stack() or ()]
    return "Grad" in kinds or "Jvp" in kinds or torch.autograd.forward_ad._current_level >= 0


def autocast_depth() -> int:
    """How many autocast blocks are open, enabled or not."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def above_autocast() -> contextlib.AbstractContextManager[object]:
    """A context in which a dispatch mode sees each op as it was called, and no cast."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS)


def attention_kernels() -> tuple[bool, ...]:
    """Which ones `sdpa_kernel` has left on."""
    return (
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
    )


def below_autograd() -> contextlib.AbstractContextManager[object]:
    """A context in which a dispatch mode sees composite ops whole."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD_KEYS)


def dispatch_keys_restorer() -> Callable[[], contextlib.AbstractContextManager[object]]:
    """A factory of contexts for use inside __torch_dispatch__: today's dispatch keys, with the caller's autocast."""
    included = torch._C._dispatch_tls_local_include_set() - _TRANSFORM_KEYS  # A mode runs below them.
    excluded = torch._C._dispatch_tls_local_exclude_set() - _AUTOCAST_KEYS

    def restored() -> contextlib.AbstractContextManager[object]:
        with torch.overrides.enable_reentrant_dispatch():
            off = _autocast_keys_off()
        return torch._C._ForceDispatchKeyGuard(included, excluded | off)

    return restored


def _autocast_keys_off() -> torch._C.DispatchKeySet:
    return torch._C._dispatch_tls_local_exclude_set() & _AUTOCAST_KEYS


def inference_mode_switches() -> tuple[Callable[..., object], Callable[..., object]]:
    """The calls with which Dynamo's graphs enter and leave `inference_mode`."""
    return torch.autograd.grad_mode._enter_inference_mode, torch.autograd.grad_mode._exit_inference_mode


@contextlib.contextmanager
def own_function_modes() -> Iterator[None]:
    """Within `isolated`: the torch function modes that the body enters work, and the caller's stay hidden."""
    hidden = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with torch._C._EnableTorchFunction():  # type: ignore[attr-defined]
            yield
    finally:
        for mode in reversed(hidden):
            torch._C._push_on_torch_function_stack(mode)
