"""`verify`."""

import pytest
import torch
from cases import two_writes
from oracle import trace
from torch import nn

import refunc


def test_verify_lists_every_write_at_every_depth():
    program = two_writes.exported()
    with pytest.raises(refunc.NotFunctionalError, match=r"(?s)2 writes.*mul_.*add_.*inside"):
        refunc.verify(program)


def test_verify_sees_writes_that_no_schema_declares():
    model, x = nn.BatchNorm1d(3), torch.ones(2, 3)
    model.num_batches_tracked = None
    with pytest.raises(refunc.NotFunctionalError, match="batch_norm"):
        refunc.verify(torch.export.export(model, (x,)))
    refunc.verify(torch.export.export(model.eval(), (x,)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x.copy_(y) * 2,
        lambda x, y: (x * 1).copy_(y),
        lambda x, y: x[0].copy_(y[0]),
        lambda x, y: (x.copy_(y), x.copy_(y)),
    ],
    ids=["not last", "not an input", "a view", "twice"],
)
def test_verify_allows_only_one_final_copy_into_an_input(fn):
    args = torch.ones(2), torch.ones(2)
    refunc.verify(trace(lambda x, y: x.copy_(y), *args))
    with pytest.raises(refunc.NotFunctionalError):
        refunc.verify(trace(fn, *args))
