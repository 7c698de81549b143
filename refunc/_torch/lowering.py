"""What lowering to a set of ops asks of torch."""

from __future__ import annotations

import torch
from torch._ops import HigherOrderOperator


def registered_op_names() -> list[str]:
    """Those of the dispatcher, such as `aten::add.Tensor`. A default overload has no suffix."""
    return list(torch._C._dispatch_get_all_op_names())


def higher_order_ops() -> dict[str, HigherOrderOperator]:
    from torch._ops import _higher_order_ops

    return dict(_higher_order_ops)
