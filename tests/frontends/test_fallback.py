"""What the frontends leave to torch, and what they never do."""

import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_no_writes, assert_same_call, aten, module, ops, run_aot
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor

import refunc


def compiled(function, table=None, **options):
    graphs = []

    def compiler(graph, example_inputs):
        refunc.verify(graph)
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    return torch.compile(function, backend=refunc.backend(compiler, decompositions=table), **options), graphs


def through_aot(function, x, **options):
    model = module(lambda self, x: function(x))
    graph, signature = refunc.aot_export_module(model, (x,), **options)
    assert_no_writes(graph)
    assert_same_call(model, run_aot(graph, signature, model), (x + 1,), aliasing=False)
    return graph


TRANSFORMS = {
    "vmap": torch.vmap(lambda row: row.sin().mul_(2)),
    "grad": torch.func.grad(lambda a: a.sin().sum()),
    "jvp": lambda x: torch.func.jvp(torch.sin, (x,), (torch.ones_like(x),))[1],
    "jacrev": lambda x: torch.func.jacrev(torch.sin)(x).sum((0, 1)),
    "functionalize": torch.func.functionalize(lambda a: a.clone().add_(1)),
}


def with_gaps(x):
    y = x.cos()
    y.unfold(1, 1, 2).mul_(2)
    return y


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("write", [lambda x: x.cos().relu_(), with_gaps], ids=["plain", "one that torch gets wrong"])
def test_a_transform_beside_a_write(name, write):
    through_aot(lambda x: (TRANSFORMS[name](x) + write(x),), torch.randn(3, 4))


def test_flex_attention_beside_a_write():
    through_aot(lambda q: (flex_attention(q, q, q).relu_(),), torch.randn(1, 2, 8, 16))


def test_a_score_function_that_indexes_a_tensor_needs_no_fallback():
    def forward(self, q):
        self.bias.index_fill_(0, torch.arange(2), q.sum())
        return flex_attention(q, q, q, score_mod=lambda score, b, h, i, j: score + self.bias[j]).relu_()

    model, q = module(forward, {"bias": torch.zeros(8)}), torch.randn(1, 2, 8, 16)
    program = refunc.export(model, (q,), keep=[aten.index_fill_])
    refunc.verify(program, keep=[aten.index_fill_])
    assert len(refunc.analyze(program).writes) == 1
    refunc.compare(model, program, (q,))
    refunc.compare(model, refunc.functionalize(program), (q,))


DECOMPOSITIONS = {
    aten.linear.default: lambda x, weight, bias=None: (x @ weight.t()).mul_(1).sin(),
    aten.relu_.default: lambda x: x.clamp(min=0).sigmoid(),
}


@torch.compiler.allow_in_graph
def unseen(x):
    return F.linear(x, x)


@pytest.mark.parametrize("route", ["aot_export_module", "backend"])
def test_decompositions_still_apply_when_torch_takes_over(route):
    def function(x):
        return (unseen(torch.vmap(torch.sin)(x)).relu_(),)

    x = torch.randn(3, 3, requires_grad=route == "backend")
    expected = (x.sin() @ x.sin().t()).sin().clamp(min=0).sigmoid()
    if route == "backend":
        (actual,) = compiled(function, DECOMPOSITIONS, fullgraph=True)[0](x)
        torch.testing.assert_close(*(torch.autograd.grad(output.sum(), x) for output in (actual, expected)))
    else:
        (actual,) = refunc.aot_export_module(module(lambda self, x: function(x)), (x,), decompositions=DECOMPOSITIONS)[
            0
        ](x)
    torch.testing.assert_close(actual, expected)


def shifted(y):
    y[:, 1:].add_(y[:, :-1])


def through_dropout(y):
    F.dropout(y, training=False).add_(1)


FAULTS = {
    "unfold": lambda y: y.unfold(1, 1, 2).mul_(2),
    "overlapping operand": shifted,
    "draws": lambda y: y.t().bernoulli_(0.5),
    "wider out": lambda y: y.copy_(torch.sum(y * 1e8, 0, out=torch.empty(4, dtype=torch.float64))),
    "one tensor twice": lambda y: torch._foreach_add_([y, y], 1),
    "strides": lambda y: y.copy_(y.t().tril_().as_strided((4,), (1,)).clone()),
    "dropout": through_dropout,
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_write_that_torch_gets_wrong_is_refused_inside_an_unseen_call(name):
    @torch.compiler.allow_in_graph
    def write(x):
        y = x.cos()
        FAULTS[name](y)
        return y

    fast, x = compiled(lambda x: write(x), fullgraph=True)[0], torch.randn(3, 4)
    if name == "dropout" and torch.__version__ >= "2.14":
        assert_same_call(write, fast, (x,))
        return
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="Nor can torch take over") as caught:
        fast(x)
    assert isinstance(caught.value.inner_exception, refunc.UnsupportedWriteError)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_ordinary_block_trains_beside_an_unseen_call(dynamic):
    def forward(self, x):
        y = self.quiet(self.linear(self.norm(x.to(memory_format=torch.channels_last)).relu_()))
        y += x
        return unseen(F.dropout(y.transpose(1, 2), 0.0).flatten(0, 2)).sum()

    layers = {"norm": torch.nn.BatchNorm2d(2), "linear": torch.nn.Linear(4, 4), "quiet": torch.nn.Dropout().eval()}
    eager, model = (module(forward, **copy.deepcopy(layers)) for _ in range(2))
    x = torch.randn(3, 2, 5, 4)
    for run in (eager, compiled(model, fullgraph=True, dynamic=dynamic)[0]):
        run(x).backward()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    torch.testing.assert_close(model.linear.weight.grad, eager.linear.weight.grad, rtol=1e-4, atol=1e-3)


class Tracks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, calls, peak):
        calls.add_(1)
        ctx.peak = peak
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.peak.add_(grad.abs().amax())
        return grad.mul_(2), None, None


class TracksLater(Tracks):
    @staticmethod
    def forward(ctx, x, calls, peak):
        ctx.peak = peak
        return x * 2


def tracking(apply):
    state = {"calls": torch.zeros(1), "peak": torch.zeros(1)}
    weight = torch.nn.Parameter(torch.ones(3))
    return module(lambda self, x: (apply(x * self.weight, self.calls, self.peak).sin().sum(),), state, weight=weight)


@pytest.mark.parametrize("apply", [Tracks.apply, torch.compiler.allow_in_graph(lambda *args: Tracks.apply(*args))])
def test_a_custom_function_writes_in_both_directions(apply):
    eager, model, x = tracking(apply), tracking(apply), torch.randn(3)
    for run in (eager, compiled(model, fullgraph=True)[0]) * 2:
        run(x)[0].backward()
    torch.testing.assert_close((model.state_dict(), model.weight.grad), (eager.state_dict(), eager.weight.grad))


def clips(self, x):
    with torch.no_grad():
        self.weight.clamp_(-0.1, 0.1)
    return ((x * self.weight).sum(),)


@pytest.mark.parametrize("apply", [Tracks.apply, TracksLater.apply])
def test_a_joint_graph_updates_what_a_custom_backward_writes(apply):
    model, x = tracking(apply), torch.randn(3)
    graph, signature = refunc.aot_export_module(model, (x,), trace_joint=True, output_loss_index=0)
    *updates, loss, gradient = graph(model.weight.detach(), model.calls, model.peak, x)
    (expected := model(x)[0]).backward()
    torch.testing.assert_close((loss, gradient), (expected, model.weight.grad))
    assert "peak" in signature.buffers_to_mutate.values()
    torch.testing.assert_close(updates, list(map(model.get_buffer, signature.buffers_to_mutate.values())))


def test_a_written_parameter_is_refused_in_a_joint_graph():
    model = module(clips, weight=torch.nn.Parameter(torch.ones(3)))
    with pytest.raises(refunc.UnsupportedWriteError, match="parameter"):
        refunc.aot_export_module(model, (torch.randn(3),), trace_joint=True, output_loss_index=0)


@pytest.mark.parametrize("route", ["export", "backend"])
def test_a_write_to_a_tensor_subclass(route):
    def build():
        return module(
            lambda self, x: self.cache[1].add_(x).sum() + self.cache,
            {"cache": TwoTensor(torch.zeros(2, 3), torch.ones(2, 3))},
        )

    def parts(result):
        return result.a, result.b

    eager, x = build(), torch.randn(3)
    if route == "export":
        model = module(lambda self, x: self.inner(x).b, inner=build())
        run, expected = refunc.export(model, (x,)).module(), lambda x: eager(x).b
    else:
        fast = compiled(build(), fullgraph=True)[0]
        run, expected = lambda x: parts(fast(x)), lambda x: parts(eager(x))
    for _ in range(2):
        torch.testing.assert_close(run(x), expected(x))


@pytest.mark.parametrize("write", [lambda x: x.t_().mul_(2), lambda x: x.set_(x * 2).add_(1) * 1], ids=["t_", "set_"])
def test_the_backend_reshapes_an_input(write):
    assert_same_call(write, compiled(write)[0], (torch.randn(2, 3),), aliasing=False)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_float_that_changes(dynamic):
    def function(x, scale):
        y = x.sin()
        y[1:].mul_(scale).add_(scale * 2).clamp_(max=scale)
        return y

    fast, graphs = compiled(function, dynamic=dynamic)
    for size, scale in ((3, 0.5), (4, 0.25), (5, 0.1), (6, 2.0)):
        assert_same_call(function, fast, (torch.randn(size), scale))
    assert "mul" in ops(graphs[-1])


def test_forward_enters_inference_mode():
    forward = torch.inference_mode()(lambda self, x: self.total[0].add_(x) + self.total.view(-1).sum())
    eager, model = (module(forward, {"total": torch.zeros(2, 3)}) for _ in range(2))
    fast = compiled(model)[0]
    for _ in range(2):
        assert_same_call(eager, fast, (torch.randn(3),))


def test_settings_reach_a_compiler_that_takes_them():
    seen = []
    backend = refunc.backend(lambda graph, inputs, mode=None: seen.append(mode) or graph)
    torch.compile(lambda x: x.sin().relu_(), backend=backend, mode="tiled")(torch.ones(2))
    with pytest.warns(refunc.RefuncWarning, match="takes no `options`"):
        torch.compile(lambda x: x.cos().relu_(), backend=backend, options={"tile": 4})(torch.ones(2))
    assert seen == ["tiled", None]


def test_an_error_of_the_compiler_stays_its_own():
    def compiler(graph, example_inputs):
        raise NotImplementedError("no sine here")

    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as caught:
        torch.compile(lambda x: x.sin(), backend=refunc.backend(compiler))(torch.ones(2))
    assert type(caught.value.inner_exception) is NotImplementedError


def test_the_backend_gives_a_buffer_another_storage():
    def forward(self, x):
        self.last.data = self.last + x
        return self.last * 2

    eager, model = (module(forward, {"last": torch.ones(3)}) for _ in range(2))
    fast = compiled(model, fullgraph=True)[0]
    for _ in range(2):
        assert_same_call(eager, fast, (torch.randn(3),))
    torch.testing.assert_close(model.last, eager.last)


def test_the_backend_writes_to_the_result_of_a_loop():
    def function(x):
        return torch.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y + 1), (torch.tensor(0), x.sin()))[1].add_(1)

    assert_same_call(function, compiled(function, fullgraph=True)[0], (torch.randn(3),))
