"""The aot_export_module drop-in, and the torch.compile backend."""

import contextlib
import copy
import dataclasses
import inspect

import pytest
import torch
import torch.nn.functional as F
from cases import field
from cases.workloads import IN_PLACE_TABLE
from oracle import assert_no_writes, assert_same_call, aten, module, ops, run_aot
from torch import nn
from torch._functorch.aot_autograd import aot_export_module as stock_aot_export_module
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import refunc

MODES = {
    "no_grad": (torch.no_grad, {}),
    "inference_mode": (torch.inference_mode, {}),
    "pre_dispatch": (contextlib.nullcontext, {"pre_dispatch": True}),
}


class Block(nn.Module):
    def __init__(self, inplace=False):
        super().__init__()
        self.project, self.act = nn.Linear(8, 8), nn.ReLU(inplace=inplace)

    def forward(self, x, scale=1.0):
        heads = self.act(self.project(x)).unflatten(-1, (2, 4)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return (F.silu(mixed.transpose(1, 2).view(x.shape)).sum() * scale,)


def assert_decomposed(graph):
    assert_no_writes(graph)
    assert "masked_fill" in ops(graph) and "sigmoid" in ops(graph)
    assert not any("scaled_dot" in name or name == "silu" for name in ops(graph))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("inplace", [False, True])
def test_decompositions_apply_in_every_mode(mode, inplace):
    context, options = MODES[mode]
    model, x = Block(inplace), torch.randn(2, 5, 8)
    with context():
        graph, signature = refunc.aot_export_module(
            model, (x,), decompositions=IN_PLACE_TABLE, trace_joint=False, **options
        )
    assert_decomposed(graph)
    assert "_set_grad_enabled" not in ops(graph)
    assert signature.parameters == ["project.weight", "project.bias"]
    assert_same_call(model, run_aot(graph, signature, model), (x,))


def assert_joint_equals_eager(model, x, table):
    graph, _ = refunc.aot_export_module(model, (x,), decompositions=table, trace_joint=True, output_loss_index=0)
    assert_no_writes(graph)
    (loss,) = model(x)
    torch.testing.assert_close(
        tuple(graph(*model.parameters(), x)), (loss, *torch.autograd.grad(loss, list(model.parameters())))
    )
    return graph


@pytest.mark.parametrize("inplace", [False, True])
def test_joint_graph_has_eager_gradients(inplace):
    assert_decomposed(assert_joint_equals_eager(Block(inplace), torch.randn(2, 5, 8), IN_PLACE_TABLE))


def test_decomposition_for_a_backward_op():
    table = {aten.tanh_backward.default: lambda grad, y: (y * y).neg_().add_(1).mul_(grad)}
    model = module(lambda self, x: (self.linear(x).tanh().sum(),), linear=nn.Linear(3, 3))
    assert "tanh_backward" not in ops(assert_joint_equals_eager(model, torch.randn(2, 3), table))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: -grad)


@pytest.mark.parametrize("then", [torch.relu, torch.relu_])
def test_custom_backward_survives(then):
    model = module(lambda self, x: (F.silu(then(Reversed.apply(self.linear(x)))).sum(),), linear=nn.Linear(3, 3))
    assert_joint_equals_eager(model, torch.randn(2, 3), IN_PLACE_TABLE)


def test_a_gradient_hook_survives_beside_a_write():
    def forward(self, x):
        y = self.linear(x)
        y.register_hook(torch.neg)
        return ((y * 2).relu_().sum(),)

    assert_joint_equals_eager(module(forward, linear=nn.Linear(3, 3)), torch.randn(2, 3), None)


def test_custom_backward_beside_a_write_that_torch_gets_wrong():
    def forward(self, x):
        y = Reversed.apply(self.linear(x)) * 1
        y.unfold(1, 1, 2).mul_(2)
        return (y.sum(),)

    assert_joint_equals_eager(module(forward, linear=nn.Linear(3, 3)), torch.randn(2, 3), None)


@pytest.mark.parametrize("inplace", [False, True])
def test_keyword_arguments(inplace):
    model, x, kwargs = Block(inplace), torch.randn(2, 5, 8), {"scale": torch.tensor(3.0)}
    graph, signature = refunc.aot_export_module(
        model, (x,), kwargs=kwargs, decompositions=IN_PLACE_TABLE, trace_joint=False
    )
    torch.testing.assert_close(run_aot(graph, signature, model)(x, **kwargs), model(x, **kwargs))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("through", ["flag", "exported module"])
def test_dynamic_shapes(inplace, through):
    model, x = Block(inplace), torch.randn(3, 5, 8)
    if through == "flag":
        given, options = model, {"dynamic_shapes": True}
    else:
        program = torch.export.export(model, (x,), dynamic_shapes=({1: torch.export.Dim("n")},))
        given, options = program.module(check_guards=False), {}
        x = program.graph.find_nodes(op="placeholder")[-1].meta["val"]
    graph, signature = refunc.aot_export_module(
        given, (x,), decompositions=IN_PLACE_TABLE, trace_joint=False, **options
    )
    assert_decomposed(graph)
    assert_same_call(model, run_aot(graph, signature, model), (torch.randn(3, 9, 8),))


def test_chain_from_attention_to_copy():
    """sdpa -> masked_fill_ -> copy_: the failure that refunc exists for."""

    def attention(q, k, v, *unused, **options):
        scores = field.causal_scores(q, k)
        return scores.softmax(-1) @ v

    def kernel(q, k, v, *unused, **options):
        return attention(q, k, v), q.new_zeros(q.shape[:-1])

    table = {
        aten.scaled_dot_product_attention.default: attention,
        aten._scaled_dot_product_flash_attention_for_cpu.default: kernel,
        aten.masked_fill_.Scalar: lambda x, mask, value: x.copy_(torch.where(mask, value, x)),
    }
    model, x = (
        module(lambda self, x: (F.scaled_dot_product_attention(x, x, x, is_causal=True),)),
        torch.randn(1, 2, 4, 8),
    )
    with torch.inference_mode():
        with pytest.raises(AssertionError, match="copy_"):
            stock_aot_export_module(model, (x,), decompositions=table, trace_joint=False)
        graph, _ = refunc.aot_export_module(model, (x,), decompositions=table, trace_joint=False)
    assert "where" in ops(graph)
    assert_no_writes(graph)
    assert_same_call(model, graph, (x,))


def test_decomposition_applies_inside_other_composite_calls():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation=F.silu, batch_first=True)
    model, x = module(lambda self, x: (self.layer(x),), layer=layer), torch.randn(2, 5, 8)
    graph, signature = refunc.aot_export_module(model, (x,), decompositions=IN_PLACE_TABLE, trace_joint=False)
    assert not any("scaled_dot" in name for name in ops(graph))
    assert_same_call(model, run_aot(graph, signature, model), (x,))


@pytest.mark.parametrize(
    "name",
    [
        "table_keyed_by_inplace_op",
        "table_keyed_by_custom_op",
        "custom_op_on_view",
        "batch_norm_training",
        "stacked_kv_cache",
        "cond_writes_buffer",
        "write_inside_no_grad",
        "buffer_saved_then_updated",
    ],
)
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_writes_of_the_model_itself(name, pre_dispatch):
    case, reference = field.CASES[name](), field.CASES[name]().module
    graph, signature = refunc.aot_export_module(
        case.module, case.args, decompositions=case.decompositions, trace_joint=False, pre_dispatch=pre_dispatch
    )
    assert_no_writes(graph)
    assert not case.decompositions or not {"hardswish", "auto_functionalized_v2"} & set(ops(graph))
    for _ in range(2):
        assert_same_call(reference, run_aot(graph, signature, case.module), case.args, aliasing=False)
    torch.testing.assert_close(case.module.state_dict(), reference.state_dict())


def test_without_a_table_or_a_write_it_is_stock():
    model, x = Block(), torch.randn(2, 5, 8)
    ours, stock = (
        export(model, (x,), trace_joint=False) for export in (refunc.aot_export_module, stock_aot_export_module)
    )
    assert ours[0].code == stock[0].code and dataclasses.asdict(ours[1]) == dataclasses.asdict(stock[1])
    assert list(inspect.signature(refunc.aot_export_module).parameters) == list(
        inspect.signature(stock_aot_export_module).parameters
    )


def test_written_inputs_that_alias_are_refused():
    x = torch.randn(4)
    with pytest.raises(refunc.RefuncError, match="share storage"):
        refunc.aot_export_module(module(lambda self, a, b: (a.add_(1).sum() + b,)), (x, x[1:]), trace_joint=False)


def test_fake_model_and_inputs():
    with FakeTensorMode(shape_env=ShapeEnv()):
        model, x = Block(inplace=True), torch.randn(2, 5, 8)
    assert_decomposed(refunc.aot_export_module(model, (x,), decompositions=IN_PLACE_TABLE, trace_joint=False)[0])


def compiled(model, table=IN_PLACE_TABLE, **options):
    seen = []

    def compiler(graph, example_inputs):
        assert_no_writes(graph)
        seen.append(graph)
        return graph

    torch._dynamo.reset()
    return torch.compile(model, backend=refunc.backend(compiler, decompositions=table), fullgraph=True, **options), seen


@pytest.mark.parametrize("dynamic", [False, True])
def test_backend_trains_a_step_with_eager_gradients(dynamic):
    eager = nn.Sequential(nn.BatchNorm1d(5), Block(inplace=True))
    model = copy.deepcopy(eager)
    fast, seen = compiled(model, dynamic=dynamic)
    x = torch.randn(3, 5, 8)
    for run in (eager, fast):
        run(x)[0].backward()
    assert len(seen) == 2
    assert_decomposed(seen[0])
    torch.testing.assert_close(
        [p.grad for p in model.parameters()], [p.grad for p in eager.parameters()], rtol=1e-4, atol=1e-5
    )
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize(
    "inner",
    [Reversed.apply, lambda x: torch.utils.checkpoint.checkpoint(lambda x: x.sin().mul_(2), x, use_reentrant=False)],
    ids=["custom function", "checkpoint"],
)
def test_backend_writes_to_the_result_of_a_subgraph(inner):
    def fn(x):
        return inner(x).relu_().sum()

    x = torch.randn(5, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(run(x), x) for run in (compiled(fn)[0], fn)))


@pytest.mark.parametrize(
    "name",
    [
        "unfold_with_gaps",
        "custom_op_on_view",
        "masked_fill_on_input_view",
        "stacked_kv_cache",
        "cond_writes_buffer",
        "parameter_rescaled",
        "boolean_mask_assignment",
    ],
)
def test_backend_in_inference(name):
    case = field.CASES[name]()
    fast, seen = compiled(case.module)
    assert_same_call(field.CASES[name]().module, fast, case.args)
    assert seen


def test_backend_takes_writes_around_vmap():
    def model(x):
        return torch.vmap(lambda row: (row * 2).sin_())(x.clone().add_(1))

    def compiler(graph, example_inputs):
        refunc.verify(graph)
        return graph

    assert_same_call(
        model, torch.compile(model, backend=refunc.backend(compiler), fullgraph=True), (torch.randn(3, 2),)
    )


def average(self, x):
    self.a = 0.5 * self.a + x
    return (x * 2,)


def swap(self, x):
    self.a, self.b = self.b, self.a
    self.a.add_(x)
    return self.a, self.b


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("forward", [average, swap])
def test_assignment_to_a_buffer_is_a_mutation(forward, pre_dispatch):
    eager, model = (module(forward, {"a": torch.ones(3), "b": torch.zeros(3)}) for _ in range(2))
    args = (torch.randn(3),)
    graph, signature = refunc.aot_export_module(model, args, trace_joint=False, pre_dispatch=pre_dispatch)
    assert_no_writes(graph)
    for _ in range(3):
        assert_same_call(eager, run_aot(graph, signature, model), args, aliasing=False)
        torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_joint_graph_takes_the_gradient_from_before_an_assignment():
    def forward(self, x):
        y = x * self.weight * self.scale
        self.scale = self.scale + y.detach()
        return (y.sum(),)

    model = module(forward, {"scale": torch.full((3,), 2.0)}, weight=torch.nn.Parameter(torch.ones(3)))
    x = torch.randn(3)
    graph, _ = refunc.aot_export_module(model, (x,), trace_joint=True, output_loss_index=0)
    scale, _, gradient = graph(model.weight.detach(), model.scale, x)
    torch.testing.assert_close((gradient,), torch.autograd.grad(model(x), model.weight))
    torch.testing.assert_close(scale, model.scale)


def test_buffer_that_grows_by_assignment_is_refused():
    def forward(self, x):
        self.cache = torch.cat([self.cache, x])
        return (x + 1,)

    model = module(forward, {"cache": (cache := torch.ones(3))})
    with pytest.raises(refunc.UnsupportedWriteError, match="`cache`"):
        refunc.aot_export_module(model, (torch.ones(3),), trace_joint=False)
    assert model.cache is cache


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_autocast_region_keeps_its_dtypes(pre_dispatch):
    def forward(self, x):
        with torch.autocast("cpu"):
            return (x @ x).float().addmm_(x, x), x @ x

    model, args = module(forward), (torch.randn(3, 3),)
    graph, signature = refunc.aot_export_module(model, args, trace_joint=False, pre_dispatch=pre_dispatch)
    assert_no_writes(graph)
    assert_same_call(model, run_aot(graph, signature, model), args)


@pytest.mark.parametrize("route", ["export", "aot_export_module", "backend", "dynamic backend"])
def test_contiguous_after_an_inactive_dropout_of_a_slice_still_copies(route):
    def forward(self, x):
        y = x.sin()
        return torch.nn.functional.dropout(y[:, :2], training=False).contiguous().add_(1), y

    model, args = module(forward), (torch.randn(3, 4),)
    backend = refunc.backend(lambda graph, _: graph)
    torch.compiler.reset()
    result = {
        "export": lambda: refunc.export(model, args).module(),
        "aot_export_module": lambda: run_aot(*refunc.aot_export_module(model, args, trace_joint=False), model),
        "backend": lambda: torch.compile(model, backend=backend, fullgraph=True),
        "dynamic backend": lambda: torch.compile(model, backend=backend, fullgraph=True, dynamic=True),
    }[route]()
    assert_same_call(model, result, args)


def test_inactive_dropout_of_an_input_sees_a_later_write():
    model = module(lambda self, x: (torch.dropout(x, 0.5, False)[1], x.add_(1) * 2))
    args = (torch.randn(2, 3),)
    assert_same_call(
        model, run_aot(*refunc.aot_export_module(model, args, trace_joint=False), model), args, aliasing=False
    )


@torch.library.custom_op("refunc_tests::append_row", mutates_args={"cache"})
def append_row(cache: torch.Tensor, row: torch.Tensor) -> None:
    cache[0].add_(row)


@pytest.mark.parametrize("op", [torch.ops.refunc_tests.append_row, aten.index_copy_], ids=str)
def test_backend_keeps_the_writes_selected(op):
    def forward(self, x):
        append_row(self.a, x.sin().mul_(2))
        self.b[1].index_copy_(0, torch.arange(3), x)
        return self.a.sum() + self.b.sum()

    def compiler(graph, example_inputs):
        refunc.verify(graph, keep=[op])
        seen.extend(ops(graph))
        return graph

    eager, model = (module(forward, {"a": torch.zeros(2, 3), "b": torch.zeros(2, 4)}) for _ in range(2))
    torch.compiler.reset()
    seen, fast = [], torch.compile(model, backend=refunc.backend(compiler, keep=[op]), fullgraph=True)
    for _ in range(2):
        assert_same_call(eager, fast, (torch.randn(3),))
    assert {"append_row", "index_copy_", "mul_"} & set(seen) == {op.__name__}
