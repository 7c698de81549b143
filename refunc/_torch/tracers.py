"""AOTAutograd, Dynamo and torch.export."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule


def is_custom_backward(grad_fn: object) -> bool:
    return isinstance(grad_fn, torch.autograd.function.BackwardCFunction)


def dispatch_keys_restorer() -> Callable[[], Any]:
    """Capture this thread's dispatch keys, as a factory of contexts that put them back."""
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return lambda: torch._C._ForceDispatchKeyGuard(included, excluded)


def tracing_before_dispatch() -> bool:
    return bool(torch._ops._len_torch_dispatch_stack_pre_dispatch())


def caller_is_autocasting() -> bool:
    """For use inside __torch_dispatch__, where autocast is masked."""
    with torch.overrides.enable_reentrant_dispatch():
        return bool(torch._C._is_any_autocast_enabled())


def stock_aot_export_module(*args: Any, **kwargs: Any) -> Any:
    from torch._functorch.aot_autograd import aot_export_module

    return aot_export_module(*args, **kwargs)


def aot_backend(compiler: Callable[..., Any], decompositions: Any) -> Callable[..., Any]:
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def boxed(module: GraphModule, inputs: Any) -> Any:
        compiled = compiler(module, inputs)
        return compiled if getattr(compiled, "_boxed_call", False) else make_boxed_func(compiled)

    return aot_autograd(fw_compiler=boxed, decompositions=decompositions)
