"""A model with one write through views, and one in a subgraph."""

import torch
from oracle import module


def forward(self, x):
    y = x + 1
    y.t()[0].mul_(2)
    with torch.no_grad():
        self.total.add_(y.sum())
    return y.sin()


def exported():
    return torch.export.export(module(forward, {"total": torch.zeros(())}), (torch.ones(2, 3),))
