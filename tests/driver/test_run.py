"""Bad input gets an error that names the cause, and nothing is edited."""

import concurrent.futures
import copy
import gc
import inspect
import itertools
import os
import pathlib
import signal
import sys

import pytest
import torch
from cases import workloads
from oracle import assert_refused, assert_same_call, trace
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


def two_writes(x):
    y = nn.functional.silu(x)
    y[0].mul_(2)
    y.t()[1:].add_(1)
    return y


@pytest.mark.parametrize("table", [None, workloads.IN_PLACE_TABLE])
def test_interrupt_leaves_the_old_graph_or_the_new_one(table):
    x, home = torch.randn(5, 4), str(pathlib.Path(refunc.__file__).parent)
    given = trace(two_writes, x)
    either = {given.code, refunc.functionalize(given, decompositions=table).code}
    for stop in itertools.count(1, 97 if table is None else 331):
        graph, calls = copy.deepcopy(given), itertools.count(1)

        def interrupt(frame, event, _, stop=stop, calls=calls):
            code = frame.f_code
            ours = event == "call" and code.co_filename.startswith(home) and not code.co_flags & inspect.CO_GENERATOR
            if ours and next(calls) == stop:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            refunc.functionalize(graph, decompositions=table, inplace=True)
            break
        except KeyboardInterrupt:
            assert graph.graph.python_code("self").src in either
        finally:
            sys.setprofile(None)
    assert stop > 500


def test_signal_during_the_edit_leaves_the_old_graph(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    graph = trace(two_writes, torch.randn(5, 4))
    expected, signals = graph.code, [signal.SIGINT]
    graph._register_create_node_hook(lambda node: signals and os.kill(os.getpid(), signals.pop()))
    with pytest.raises(KeyboardInterrupt):
        refunc.functionalize(graph, inplace=True)
    assert graph.code == graph.graph.python_code("self").src == expected
    graph.graph.lint()
    assert_same_call(two_writes, refunc.functionalize(graph, inplace=True), (torch.randn(5, 4),))


def test_two_threads_share_one_graph():
    graph, interval = trace(two_writes, torch.randn(5, 4), mode="symbolic"), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            runs = [
                pool.submit(refunc.functionalize, graph, decompositions=workloads.IN_PLACE_TABLE) for _ in range(20)
            ]
    finally:
        sys.setswitchinterval(interval)
    assert len({future.result().code for future in runs}) == 1
