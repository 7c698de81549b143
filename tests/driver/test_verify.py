"""`verify`."""

import contextlib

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


@torch.library.custom_op("refunc_tests::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x)


@pytest.mark.parametrize(
    ("fn", "functional"),
    [
        (lambda x, y: torch.ops.refunc_tests.accumulate(x + 1, y), False),
        (lambda x, y: torch.ops.aten.add(x, y, out=x + 1), False),
        (lambda x, y: torch.native_batch_norm(x, None, None, y, y, True, 0.1, 1e-5), False),
        (lambda x, y: torch.nn.functional.relu(x + y, True), False),
        (lambda x, y: torch.ops.aten.add(x, y), True),
        (lambda x, y: torch.native_batch_norm(x, None, None, y, y, False, 0.1, 1e-5), True),
        (lambda x, y: torch.linalg.norm(torch.nn.functional.gelu(torch.sort(x @ y)[0].t())), True),
    ],
)
def test_verify_judges_a_graph_with_no_values(fn, functional):
    with contextlib.nullcontext() if functional else pytest.raises(refunc.NotFunctionalError):
        refunc.verify(torch.fx.symbolic_trace(fn))


def test_verify_does_not_trust_an_observer_that_it_cannot_run():
    graph = torch.fx.Graph()
    graph.output(graph.call_module("observer", (graph.placeholder("x"),)))
    with pytest.raises(refunc.NotFunctionalError, match="could not be run"):
        refunc.verify(torch.fx.GraphModule({"observer": torch.ao.quantization.MinMaxObserver()}, graph))


@pytest.mark.parametrize(
    ("other", "accepted"),
    [
        (lambda kept, apart, x: kept[1].copy_(x), True),
        (lambda kept, apart, x: kept[1].mul_(x), False),
        (lambda kept, apart, x: apart[1].copy_(x), False),
    ],
    ids=["copy into the storage", "other write to it", "copy into another storage"],
)
def test_verify_accepts_kept_writes_and_copies_beside_them(other, accepted):
    def program(x):
        kept, apart = x.repeat(2, 1), x.repeat(2, 1)
        other(kept, apart, x)
        accumulate(kept[0], apart[0])
        return kept + apart

    graph, keep = trace(program, torch.ones(2)), [torch.ops.refunc_tests.accumulate]
    with contextlib.nullcontext() if accepted else pytest.raises(refunc.NotFunctionalError, match="1 write"):
        refunc.verify(graph, keep=keep)
    refunc.verify(refunc.functionalize(graph, keep=keep), keep=keep)
