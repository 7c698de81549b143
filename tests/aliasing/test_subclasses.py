"""The stage does not take a tensor subclass for plain memory."""

import pytest
import torch
from oracle import assert_no_writes, assert_refused, module, reloaded
from torch.testing._internal.two_tensor import TwoTensor

import refunc


def exported(write):
    def forward(self, x):
        y = x * 1
        write(self.pair, y)
        return y + self.pair

    return torch.export.export(module(forward, {"pair": TwoTensor(torch.ones(2), torch.zeros(2))}), (torch.ones(2),))


@pytest.mark.parametrize(
    "write",
    [lambda pair, y: pair.copy_(y), lambda pair, y: pair[0].add_(1), lambda pair, y: pair.a.mul_(2)],
    ids=["whole", "view", "inner tensor"],
)
def test_write_to_a_subclass_is_refused(write):
    assert_refused(exported(write), "TwoTensor|inside a tensor subclass")


def test_write_beside_a_subclass_is_removed():
    assert_no_writes(refunc.functionalize(exported(lambda pair, y: y.relu_())))


def test_the_subclass_weights_of_a_loaded_program_are_taken_apart():
    weight = torch.nn.Parameter(TwoTensor(torch.randn(3, 3), torch.randn(3, 3)), requires_grad=False)
    model = module(lambda self, x: (x @ self.weight + self.shift).b.relu_(), {"shift": weight[0] * 2}, weight=weight)
    x = torch.randn(2, 3)
    with torch.serialization.safe_globals([TwoTensor]):
        lowered = refunc.run_decompositions(reloaded(torch.export.export(model, (x,))))
    assert not any(isinstance(weight, TwoTensor) for weight in lowered.state_dict.values())
    torch.testing.assert_close(lowered.module()(x), model(x))
