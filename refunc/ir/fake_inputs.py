"""Fake tensors in the place of a caller's own."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import torch

from refunc import _torch
from refunc.ir.fakes import Fakes
from refunc.ir.scope import Placement


class FakeInputs:
    """Its tensors share storages, and require gradients, as the examples do."""

    def __init__(self, fakes: Fakes) -> None:
        self._fakes = fakes
        self._storages: dict[Hashable, torch.Tensor] = {}

    def __call__(self, example: object) -> Any:
        """Anything but a tensor stands for itself."""
        if not isinstance(example, torch.Tensor):
            return example
        made = _torch.with_inner_tensors(example, self.without_gradient)
        if example.requires_grad and not made.requires_grad:
            return made.requires_grad_() if example.is_leaf else _torch.as_intermediate(made)
        return made

    def without_gradient(self, tensor: torch.Tensor) -> torch.Tensor:
        allocation, layout = Placement.of(_torch.bare(tensor))
        made = self._storages[allocation] = self._fakes.tensor(layout, self._storages.get(allocation))
        _torch.carry_item(tensor, made)
        return made


def like(fakes: Fakes, examples: Iterable[object]) -> list[Any]:
    with fakes.quietly():
        return list(map(FakeInputs(fakes), examples))
