"""Bad input gets an error that names the cause, and nothing is edited."""

import gc

import pytest
import torch
from oracle import aten, module, trace
from torch import nn

import refunc


def assert_refused(graph, match, *args, **options):
    top = getattr(graph, "graph_module", graph)
    before = [(node, node.format_node(), dict(node.meta)) for node in top.graph.nodes]
    state = torch.get_rng_state(), torch.is_grad_enabled()
    with pytest.raises(refunc.RefuncError, match=match) as caught:
        refunc.functionalize(graph, *args, inplace=True, **options)
    assert [(node, node.format_node(), node.meta.keys()) for node in top.graph.nodes] == [
        (n, t, m.keys()) for n, t, m in before
    ]
    assert torch.equal(torch.get_rng_state(), state[0]) and torch.is_grad_enabled() == state[1]
    return str(caught.value)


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


def test_refusal_names_the_node_the_op_the_line_and_a_remedy():
    def forward(self, x):
        windows = x.clone().mul_(2).unfold(0, 3, 1)
        return windows.add_(1)

    message = assert_refused(torch.export.export(module(forward), (torch.ones(5),)), "overlap")
    for part in ("`add_`", "aten.add_.Tensor", "test_errors.py:", "return windows.add_(1)", "unfold", "index_add"):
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


def mystery(tensor):
    raise AssertionError("refunc must not run a function that it does not know")


def test_call_with_unknown_effects():
    graph = torch.fx.Graph()
    graph.output(graph.call_function(mystery, (graph.placeholder("x"),)))
    given = torch.fx.GraphModule(nn.Module(), graph)
    assert_refused(given, "(?s)mystery.*effects are unknown", (torch.ones(2),))
    with pytest.raises(refunc.NotFunctionalError, match="effects are unknown"):
        refunc.verify(given)


def test_branch_that_may_return_its_operand():
    def program(x):
        y = x + 1
        torch.ops.higher_order.cond(x.sum() > 0, lambda y: (y,), lambda y: (y * 2,), (y,))[0].add_(1)
        return y

    assert_refused(trace(program, torch.ones(2)), "depends on the data")


def broken(x):
    raise ValueError("no luck")


@pytest.mark.parametrize(
    ("entry", "match"),
    [
        (broken, "ValueError: no luck"),
        (lambda x: x[0], "shape"),
        (lambda x: x.double(), "dtype"),
        (lambda x: None, "None"),
    ],
)
def test_entry_that_fails(entry, match):
    model, x = module(lambda self, x: (nn.functional.silu((x + 1).mul_(2)),)), torch.ones(2, 3)
    table, pattern = {aten.silu.default: entry}, f"(?s)`{entry.__name__}` for aten.silu.default.*{match}"
    assert_refused(trace(model, x), pattern, decompositions=table)
    with pytest.raises(refunc.RefuncError, match=pattern):
        refunc.run_decompositions(torch.export.export(model, (x,)), table)
    with pytest.raises(refunc.RefuncError, match=pattern):
        refunc.aot_export_module(model, (x,), decompositions=table, trace_joint=False)


def test_entry_with_state_of_its_own():
    calls = torch.zeros(2)
    table = {aten.sin.default: lambda x: x + calls.add_(1)}
    assert_refused(trace(torch.sin, torch.ones(2)), "tensor from outside", decompositions=table)
    assert not calls.any()


@pytest.mark.parametrize("table", [[aten.silu.default], {"silu": torch.sigmoid}, {aten.silu.default: 3}])
def test_something_that_is_no_table(table):
    assert_refused(trace(torch.sin, torch.ones(2)), "table", decompositions=table)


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
