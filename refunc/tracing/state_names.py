"""Naming a program's tensors by where the model keeps them: `cache.layers.0.keys`, not `lifted_tensor_1`."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch

from refunc import _torch
from refunc.driver.snapshot import Snapshot

_RESERVED = {*dir(torch.fx.GraphModule({}, torch.fx.Graph()))}


def paths_in(mod: torch.nn.Module, optimizers: Iterable[torch.optim.Optimizer] = ()) -> dict[int, str]:
    """For the id of each tensor, the first of its paths that a module could have.

    A gradient is named after its weight. An optimizer that the module does not hold gets a path too.
    """
    with _torch.unobserved():
        snapshot = Snapshot(mod)

        def unused(name: str) -> str:
            return unused(f"{name}_") if name in snapshot.values else name

        for optimizer in optimizers:
            snapshot.add(unused("optimizer"), optimizer)
        tensors = {**dict(mod.named_parameters()), **snapshot.tensors}
        paths = {id(tensor): path for path, tensor in reversed(tensors.items()) if _is_usable(path)}
        weights = (tensor for tensor in tensors.values() if tensor.is_leaf and id(tensor) in paths)
        prefix = unused("gradients")
        return {
            id(weight.grad): f"{prefix}.{paths[id(weight)]}" for weight in weights if weight.grad is not None
        } | paths


def _is_usable(path: str) -> bool:
    return all(re.fullmatch(r"\w+", part, re.ASCII) and part not in _RESERVED for part in path.split("."))
