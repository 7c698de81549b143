"""What lowering to a set of ops asks of torch."""

from __future__ import annotations

import copy

import torch
from torch._ops import HigherOrderOperator


def registered_op_names() -> list[str]:
    """Those of the dispatcher, such as `aten::add.Tensor`. A default overload has no suffix."""
    return list(torch._C._dispatch_get_all_op_names())


def higher_order_ops() -> dict[str, HigherOrderOperator]:
    from torch._ops import _higher_order_ops

    return dict(_higher_order_ops)


def replace_attribute(module: torch.nn.Module, path: str, tensor: torch.Tensor) -> None:
    """In a copy of a module, which still shares its plain submodules with the original."""
    *parents, name = path.split(".")
    for parent in parents:
        module._modules[parent] = child = copy.copy(getattr(module, parent))
        vars(child).update({key: dict(vars(child)[key]) for key in ("_modules", "_parameters", "_buffers")})
        module = child
    setattr(module, name, tensor)
