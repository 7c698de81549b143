"""Bad input gets an error that names the cause, and nothing is edited."""

import gc

import pytest
import torch
from oracle import assert_refused, trace
from torch import nn

import refunc


@pytest.mark.parametrize("function", [refunc.functionalize, refunc.analyze, refunc.verify, refunc.run_decompositions])
@pytest.mark.parametrize("thing", [None, "model.pt2", nn.Linear(2, 2), torch.fx.Graph()])
def test_something_that_is_no_graph(function, thing):
    with pytest.raises(refunc.RefuncError, match=f"got {type(thing).__name__}"):
        function(thing)


def test_no_fake_values_and_no_example_inputs():
    assert_refused(torch.fx.symbolic_trace(lambda x: x.add_(1)), "example_inputs")


@pytest.mark.parametrize(
    ("inputs", "match"),
    [
        ((), "takes 1 inputs"),
        ((torch.ones(3), torch.ones(3)), "takes 1 inputs"),
        ((torch.ones(4),), r"shape \[4\]"),
        ((torch.ones(3).double(),), "float64"),
        ((3,), "not a tensor"),
        ("x", "tuple"),
    ],
)
def test_inputs_that_do_not_fit(inputs, match):
    assert_refused(trace(lambda x: x.add_(1), torch.ones(3)), match, inputs)


def test_inputs_that_an_untyped_graph_cannot_take():
    assert_refused(torch.fx.symbolic_trace(lambda x, y: x.add_(y)), "do not fit.*add_", (torch.ones(2), torch.ones(3)))


def test_callers_modes_are_untouched_and_do_not_matter():
    graph = trace(lambda x: (x @ x).addmm_(x, x), torch.ones(2, 2))
    expected = refunc.functionalize(graph).code
    for context in (
        torch.inference_mode(),
        torch.autocast("cpu"),
        torch.device("meta"),
        torch._subclasses.FakeTensorMode(),
    ):
        with context:
            state = (torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu"), torch.is_grad_enabled())
            result = refunc.functionalize(graph)
            assert state == (
                torch.is_inference_mode_enabled(),
                torch.is_autocast_enabled("cpu"),
                torch.is_grad_enabled(),
            )
        assert result.code == expected


@pytest.mark.parametrize("enabled", [True, False])
def test_garbage_collector_is_left_as_it_was_after_a_refusal(enabled):
    graph = trace(lambda x: x.clone().unfold(0, 2, 1).add_(1), torch.ones(4))
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(refunc.UnsupportedWriteError):
            refunc.functionalize(graph)
        assert gc.isenabled() is enabled
    finally:
        gc.enable()
