"""`ReplaceSafeSoftmax`."""

import math

import pytest
import torch
from cases.functions import exported
from oracle import aten, ops, trace

from refunc import passes


@pytest.mark.parametrize("dtype", [None, torch.float64])
@pytest.mark.parametrize("expanded", [False, True])
def test_safe_softmax_becomes_plain(dtype, expanded):
    x = torch.randn(3, 4)
    x[1] = -math.inf
    program = exported(lambda x: aten._safe_softmax(x, -1, dtype), x)
    result = passes.ReplaceSafeSoftmax()(program.run_decompositions() if expanded else program).graph_module
    assert set(ops(result)) - {"_to_copy", "_assert_tensor_metadata"} == {"_softmax"}
    torch.testing.assert_close(result.module()(x), x.softmax(-1, dtype), equal_nan=True)


@pytest.mark.parametrize(("value", "dim", "fill"), [(0.0, -1, 0), (-math.inf, 0, 0), (-math.inf, -1, 1)])
def test_look_alike_of_the_safe_softmax_stays(value, dim, fill):
    def fn(x):
        weights = x.softmax(-1)
        return torch.where((x == value).all(dim, keepdim=True), torch.full_like(weights, fill), weights)

    assert not passes.ReplaceSafeSoftmax()(trace(fn, torch.ones(3, 3))).modified
