"""torch's higher-order ops, and its wrappers for custom ops."""

from __future__ import annotations

from typing import Any

from torch._ops import HigherOrderOperator, OpOverload


def has_side_effect(op: OpOverload) -> bool:
    from torch._higher_order_ops.effects import has_effects

    return bool(has_effects(op))


def auto_functionalizer(op: OpOverload) -> HigherOrderOperator | None:
    from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, can_auto_functionalize

    return auto_functionalized_v2 if can_auto_functionalize(op) else None


def higher_order(name: str) -> Any:
    import torch._higher_order_ops.wrap

    return getattr(torch.ops.higher_order, name)
