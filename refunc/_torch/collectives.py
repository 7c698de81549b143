"""The objects that a traced `c10d` call is given."""

from __future__ import annotations

import importlib

import torch


def group_of(boxed: object) -> tuple[str, int] | None:
    """The name and size of a traced process group. Functional collectives can run on fake tensors from here on."""
    if not isinstance(boxed, torch.ScriptObject):
        return None
    importlib.import_module("torch.distributed._functional_collectives")
    group = torch.distributed.ProcessGroup.unbox(boxed)
    return group.group_name, group.size()


def reduction_of(boxed: object) -> str | None:
    """The name that functional collectives know a traced reduction by."""
    from torch.distributed._functional_collectives import REDUCE_OP_TO_STR

    kind = torch.distributed.ReduceOp.RedOpType(boxed.op()) if hasattr(boxed, "op") else None
    return None if kind is None or kind.name == "PREMUL_SUM" else REDUCE_OP_TO_STR[kind]  # Its factor would be lost.
