"""`self.buffer = value` in a model, which AOTAutograd silently forgets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from refunc.errors import UnsupportedWriteError
from refunc.ir.fakes import share_storage
from refunc.ir.modules import reassigned
from refunc.ir.sizes import same_shape


def as_writes(before: Mapping[str, Any], after: Mapping[str, Any], outputs: list[Any]) -> list[Any]:
    """Copy each new tensor into the one that it replaced. Returns the outputs, kept from those copies."""
    names = reassigned(before, after)

    def spared(value: Any) -> Any:
        return value.clone() if any(share_storage(value, before[name]) for name in names) else value

    for name in names:
        old, new = before[name], after.get(name)
        if not (torch.is_tensor(new) and new.dtype == old.dtype and same_shape(new.shape, old.shape)):
            raise UnsupportedWriteError(
                f"the model replaces `{name}` by a value of another shape or dtype, which no graph signature can "
                "describe. Allocate it at its full size and write into it, or return the new value."
            )
    outputs, values = list(map(spared, outputs)), [spared(after[name]) for name in names]
    for name, value in zip(names, values):
        before[name].detach().copy_(value.detach())
    return outputs
