import pytest
import torch
import torch.nn.functional as F
from cases.accelerator import ACCELERATOR
from cases.functions import exported
from hypothesis import given
from oracle import assert_same_module, aten, calls, is_write, module, ops, reloaded, run, trace
from programs import CLOSE, programs, seeded
from torch.export import Dim
from torch.export.experimental import _export_forward_backward

import refunc
from refunc.passes import Legalize, Pipeline, Simplify


def assert_true_values(graph, *args):
    """Each `meta["val"]` has the shape and the strides that a run gives."""

    class Checking(torch.fx.Interpreter):
        def run_node(self, node):
            value = super().run_node(node)
            if torch.is_tensor(value) and node.op == "call_function":
                stored = node.meta["val"]
                assert stored.shape == value.shape
                assert all(n == 1 or a == b for n, a, b in zip(value.shape, stored.stride(), value.stride())), node
            return value

    Checking(graph).run(*args)


def simplified(fn, *args, legal=None):
    graph = trace(fn, *args)
    code, result = graph.code, Simplify(legal)(graph).graph_module
    assert graph.code == code and Simplify(legal)(result) == (result, False)
    refunc.compare(fn, result, args, for_runtime=True)
    assert_true_values(result, *args)
    return ops(result)


X = torch.randn(2, 3, 4)


@pytest.mark.parametrize(
    ("fn", "left"),
    [
        (lambda x: (x.cos(), x.sin())[1], ["sin"]),
        (lambda x: x.sin().exp() + x.sin().exp(), ["sin", "exp", "add"]),
        (lambda x: x.max(1)[0] + x.max(1)[0], ["max", "getitem", "add"]),
        (lambda x: (torch.cat([x.clone()[:].expand(2, -1, 4).detach()]) * 1 / 1.0).sin(), ["sin"]),
        (lambda x: F.pad(x.to(x.dtype, copy=True).permute(0, 1, 2), (0, 0)).sin(), ["sin"]),
        (lambda x: x.view(6, 4).unsqueeze(0).view(-1).unsqueeze(1), ["view"]),
        (lambda x: x.view(6, 4).view(2, 3, 4).sin(), ["sin"]),
        (lambda x: x.transpose(0, 1).permute(2, 0, 1), ["permute"]),
        (lambda x: x.transpose(0, 1).transpose(1, 0).sin(), ["sin"]),
        (lambda x: x[..., 1:][..., ::2], ["slice"]),
        (lambda x: x.mT.contiguous().sin(), ["transpose", "sin"]),
    ],
)
def test_what_is_left(fn, left):
    assert simplified(fn, X) == left


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.long() * 1.0,
        lambda x: x.div(1, rounding_mode="floor"),
        lambda x: (x * -0.0 + 0).reciprocal(),
        lambda x: x[..., :3].permute(0, 2, 1),
        lambda x: (x * 0.0, x * -0.0, (n := x.long()) + 1, n + 1.0),
        lambda x: x + (torch.ones(4) + 1),
    ],
)
def test_calls_that_only_look_idle_stay(fn):
    assert simplified(fn, X) == ops(trace(fn, X))


def test_random_ops_and_effects_stay_apart():
    def fn(x):
        for _ in range(2):
            aten._assert_async.msg(x.abs().sum() > 0, "all zero")
        return torch.rand_like(x) - torch.rand_like(x)

    left = simplified(fn, X)
    assert (left.count("rand_like"), left.count("_assert_async"), left.count("abs")) == (2, 2, 1)


@torch.library.custom_op("refunc_test::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand(x.view(-1).shape)


noise.register_fake(lambda x: x.new_empty(x.numel()))


def test_a_custom_op_is_not_merged_and_keeps_its_strides():
    left = simplified(lambda x: noise(x.mT.contiguous()) - noise(x.mT.contiguous()), X)
    assert left == ["transpose", "clone", "noise", "noise", "sub"]


def flattened(x):
    return x.mT.contiguous().sin().view(-1)


def test_a_copy_that_a_view_needs_stays_where_the_backend_has_strides():
    assert simplified(flattened, X) == simplified(flattened, X, legal=[aten.clone, aten.view])
    assert "clone" in simplified(flattened, X)
    assert simplified(flattened, X, legal=[aten.reshape]) == ["transpose", "sin", "reshape"]


def test_a_backend_without_strides_loses_that_copy():
    lowered = Legalize(ACCELERATOR, for_runtime=True)(trace(flattened, X)).graph_module
    refunc.compare(flattened, lowered, (X,))
    result = Pipeline([Simplify(ACCELERATOR)], (X,))(lowered).graph_module
    assert ops(result) == ["permute", "sin", "view"]
    torch.testing.assert_close(ACCELERATOR.run(result, X), [flattened(X)])


def test_a_copy_stays_before_a_call_that_reads_storage():
    assert "clone" in simplified(lambda x: x[1:].clone().as_strided((2, 2), (1, 2), 1), X, legal=[aten.as_strided])


def test_it_emits_only_ops_of_the_backend():
    def fn(x):
        return x.transpose(0, 1).transpose(1, 2).unsqueeze(0).unsqueeze(0)

    assert simplified(fn, X, legal=[aten.transpose, aten.unsqueeze]) == ops(trace(fn, X))


def stateful():
    def forward(self, x):
        old = self.a.clone()
        self.b.copy_(self.a)
        self.a.add_(x)
        self.c.copy_(x * 2)
        self.d.copy_(x * 2)
        return old.view(1, 3), x.clone()

    return module(forward, {name: torch.ones(3) for name in "abcd"})


@pytest.mark.parametrize("lower", [refunc.run_decompositions, refunc.functionalize, ACCELERATOR.lower])
def test_state_keeps_its_old_and_its_new_values(lower):
    inputs = [(torch.randn(3),), (torch.randn(3),)]
    result = Simplify()(lower(torch.export.export(stateful(), inputs[0]))).graph_module
    assert_same_module(stateful(), reloaded(result), *inputs)


def test_a_result_does_not_become_the_state():
    model = module(lambda self, x: self.total.add_(x).clone(), {"total": torch.zeros(3)})
    result = Simplify()(refunc.functionalize(torch.export.export(model, (torch.ones(3),)))).graph_module.module()
    assert [outputs[0].item() for outputs in [result(torch.ones(3)) for _ in range(2)]] == [1, 2]


def test_a_copy_of_an_input_that_is_overwritten_stays():
    def fn(x):
        return x.clone()[0], x.add_(1).sum()

    result = Simplify()(refunc.functionalize(trace(fn, X))).graph_module
    refunc.compare(fn, result, (X,))


def test_a_graph_that_writes_is_refused():
    with pytest.raises(refunc.RefuncError, match=r"not functional(.|\n)*add_"):
        Simplify()(trace(lambda x: x.clone().add_(1), X))


def test_branches_are_simplified_and_keep_their_results_apart():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: (x.clone(), x.sin() * 1 + x.sin()), lambda x: (x.cos(), x.cos()), (x,))

    result = Simplify()(exported(fn, X)).graph_module
    assert [ops(result).count(name) for name in ("clone", "sin", "mul", "cos")] == [1, 1, 0, 2]
    for x in (X.abs(), -X.abs()):
        refunc.compare(fn, result.run_decompositions(), (x,))


def test_a_view_that_is_idle_only_at_the_traced_size_stays():
    model = module(lambda self, x: (x[:4].view(-1, 3, 1).view(-1, 3).sin(), x.squeeze(0).view(-1, 3), x[:4].cos()))
    program = torch.export.export(model, (torch.randn(6, 3),), dynamic_shapes=({0: Dim.AUTO},))
    result = Simplify()(program).graph_module
    assert len(calls(result)) < len(calls(program))
    assert_same_module(model, result, (torch.randn(9, 3),))
    model = module(lambda self, x: x.squeeze(0).view(-1, 3) + 1)
    program = torch.export.export(model, (torch.randn(6, 3),), dynamic_shapes=({0: Dim.AUTO},))
    refunc.compare(program, Simplify()(program).graph_module, (torch.randn(1, 3),))


def test_sizes_that_depend_on_the_data_keep_their_sources():
    def fn(x):
        return (x > 0).nonzero().sum() + (x > 0).nonzero().clone().sum()

    result = Simplify()(exported(fn, X)).graph_module
    assert ops(result).count("gt") == 1 and "clone" not in ops(result)
    refunc.compare(fn, reloaded(result), (X.flip(0) - 0.5,))


@pytest.mark.parametrize("lower", [Simplify(), Legalize(ACCELERATOR, for_runtime=True), Legalize(ACCELERATOR)])
def test_equal_gradients_keep_an_output_each(lower):
    weights = {name: torch.nn.Parameter(torch.randn(4)) for name in ("first", "second")}
    model = module(lambda self, x: (x + self.first + self.second).square().sum(), **weights)
    result = lower(_export_forward_backward(torch.export.export(model, (X,)))).graph_module
    assert len({spec.arg.name for spec in result.graph_signature.output_specs}) == 3


def test_a_pipeline_inside_a_pipeline_may_change_strides():
    inner = Pipeline([Pipeline([Simplify()])])
    assert ops(Pipeline([inner], (X,))(trace(lambda x: x.mT.contiguous() + 1, X)).graph_module) == ["transpose", "add"]


def test_unread_calls_that_draw_nothing_are_dead():
    def fn(x):
        F.dropout(x, 0.5, training=False), F.alpha_dropout(x, 0.5), F.scaled_dot_product_attention(x, x, x)
        F.dropout(x, 0.5)
        return x + 1

    assert ops(refunc.run_decompositions(exported(fn, X), {})) == ["native_dropout", "add"]


@seeded(0.08)
@given(programs(without={"uniform_", "bernoulli_"}))
def test_random_programs_keep_their_values(program):
    program, args = program.rehearsed(program.inputs()), program.inputs()
    graph = trace(lambda *inputs: program(*inputs), *args)
    functional = refunc.functionalize(graph)
    lean = Legalize(lambda node: not is_write(node), for_runtime=True)
    for result in (Simplify()(functional).graph_module, lean(graph).graph_module):
        torch.testing.assert_close(run(result, args), run(program, args), **CLOSE)
