"""Writes that are refused, because eager leaves them undefined or the graph cannot do them."""

import pytest
import torch
from oracle import assert_refused, module, trace


def test_refusal_names_the_node_the_op_the_line_and_a_remedy():
    def forward(self, x):
        windows = x.clone().mul_(2).unfold(0, 3, 1)
        return windows.add_(1)

    message = assert_refused(torch.export.export(module(forward), (torch.ones(5),)), "overlap")
    for part in ("`add_`", "aten.add_.Tensor", "test_hazards.py:", "return windows.add_(1)", "unfold", "index_add"):
        assert part in message


@pytest.mark.parametrize(
    "write",
    [
        lambda y: y[1:, :2].add_(y[:-1, :2]),
        lambda y: y[:, 0].add_(y[0, 0]),
        lambda y: y.add_(y.t()),
        lambda y: y[0].expand(2, 4).add_(1),
        lambda y: torch.mm(y, y, out=y),
    ],
)
def test_write_that_eager_leaves_undefined(write):
    assert_refused(trace(lambda x: write(x.clone().mul_(2)), torch.ones(4, 4)), "order of the writes")


def test_input_cannot_be_reshaped():
    assert_refused(trace(lambda x: x.t_() + 1, torch.ones(2, 3)), "changes the shape.*input")
