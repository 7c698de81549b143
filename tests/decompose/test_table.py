"""Tables and decompositions that cannot be used."""

import pytest
import torch
from oracle import assert_refused, aten, module, trace
from torch import nn

import refunc


def broken(x):
    raise ValueError("no luck")


@pytest.mark.parametrize(
    ("decomp", "match"),
    [
        (broken, "ValueError: no luck"),
        (lambda x: x[0], "shape"),
        (lambda x: x.double(), "dtype"),
        (lambda x: None, "None"),
    ],
)
def test_decomposition_that_fails(decomp, match):
    model, x = module(lambda self, x: (nn.functional.silu((x + 1).mul_(2)),)), torch.ones(2, 3)
    table, pattern = {aten.silu.default: decomp}, f"(?s)`{decomp.__name__}` for aten.silu.default.*{match}"
    assert_refused(trace(model, x), pattern, decompositions=table)
    with pytest.raises(refunc.RefuncError, match=pattern):
        refunc.run_decompositions(torch.export.export(model, (x,)), table)
    with pytest.raises(refunc.RefuncError, match=pattern):
        refunc.aot_export_module(model, (x,), decompositions=table, trace_joint=False)


def test_decomposition_with_state_of_its_own():
    calls = torch.zeros(2)
    table = {aten.sin.default: lambda x: x + calls.add_(1)}
    assert_refused(trace(torch.sin, torch.ones(2)), "tensor from outside", decompositions=table)
    assert not calls.any()


@pytest.mark.parametrize("table", [[aten.silu.default], {"silu": torch.sigmoid}, {aten.silu.default: 3}])
def test_something_that_is_no_table(table):
    assert_refused(trace(torch.sin, torch.ones(2)), "table", decompositions=table)
