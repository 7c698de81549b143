"""The dispatcher's thread-local state, and the calls that switch it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch import predispatch
from torch.utils._python_dispatch import _disable_current_modes

_Key = torch._C.DispatchKey
_AUTOGRAD_KEYS = functools.reduce(
    lambda keys, key: keys | torch._C.DispatchKeySet(key),
    (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.AutogradNestedTensor),
    torch._C.DispatchKeySet(_Key.ADInplaceOrView),
)

_DEFAULT_INCLUDED = torch._C.DispatchKeySet(_Key.BackendSelect) | torch._C.DispatchKeySet(_Key.ADInplaceOrView)

_DEFAULT_EXCLUDED = functools.reduce(
    lambda keys, name: keys | torch._C.DispatchKeySet(getattr(_Key, name)),
    [name for name in dir(_Key) if name.startswith("Autocast")],
    torch._C.DispatchKeySet(_Key.AutocastCPU),
)

SET_GRAD_ENABLED = torch._C._set_grad_enabled

ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast

EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast

# The calls that enter (1) and leave (-1) a torch.func transform such as vmap.
TRANSFORM_NESTING = {
    getattr(home, name): 1 if "increment" in name else -1
    for home in (predispatch, torch._C._functorch)
    for name in dir(home)
    if name.endswith("crement_nesting")
}


@contextlib.contextmanager
def isolated(*, torch_functions: bool = False) -> Iterator[None]:
    """Hide the caller's tracing, autocast and inference modes, and restore them afterwards."""
    with (
        _disable_current_modes(),
        contextlib.nullcontext() if torch_functions else torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._ForceDispatchKeyGuard(_DEFAULT_INCLUDED, _DEFAULT_EXCLUDED),
    ):
        yield


def below_autograd() -> Any:
    """A context in which a dispatch mode sees composite ops whole."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD_KEYS)
