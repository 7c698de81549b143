"""The graphs of `aot_export_module` that come from one run of the model."""

import copy
import inspect
import logging

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_no_writes, aten, calls, module, ops
from torch import nn
from torch._decomp import core_aten_decompositions
from torch._functorch.aot_autograd import aot_export_module as stock_aot_export_module
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import refunc
from refunc.frontends import aot

CORE = dict(core_aten_decompositions().items())
FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default
JOINT = {"trace_joint": True, "output_loss_index": 0}


@pytest.fixture
def natively(monkeypatch):
    monkeypatch.setattr(aot, "_by_torch", lambda *args, **kwargs: pytest.fail("torch took over"))


def check(model, *args, kwargs=None, later=None, **options):
    """Outputs, new values and gradients, each found through the signature, are eager's."""
    graph, signature = refunc.aot_export_module(model, args, kwargs=kwargs, **options)
    assert_no_writes(graph)
    graph.graph.lint()
    eager, args, kwargs = copy.deepcopy((model, later or args, kwargs or {}))
    state = {
        **dict(eager.named_parameters(remove_duplicate=False)),
        **dict(eager.named_buffers(remove_duplicate=False)),
    }
    named = {**state, **dict(zip(signature.user_inputs, pytree.tree_leaves((args, kwargs))))}
    torch.manual_seed(1)
    with torch.no_grad():
        results = graph(*named.values())
    got = {getattr(node, "name", None): value for node, value in zip(graph.graph.output_node().args[0], results)}
    torch.manual_seed(1)
    outputs = eager(*args, **kwargs)
    updates = signature.buffers_to_mutate | signature.user_inputs_to_mutate
    torch.testing.assert_close(
        list(results[len(updates) :][: signature.out_spec.num_leaves]), pytree.tree_leaves(outputs)
    )
    torch.testing.assert_close([got[output] for output in updates], [named[name] for name in updates.values()])
    if backward := signature.backward_signature:
        torch.testing.assert_close(got[backward.loss_output], loss := outputs[options["output_loss_index"]])
        loss.backward()
        found = {}
        for output, name in (backward.gradients_to_parameters | backward.gradients_to_user_inputs).items():
            found[id(named[name])] = found.get(id(named[name]), 0) + got[output]
        expected = {id(tensor): tensor.grad for tensor in named.values() if getattr(tensor, "grad", None) is not None}
        torch.testing.assert_close(found, expected)
    return graph, signature


def weights(forward, buffers=None):
    return module(forward, buffers, a=nn.Parameter(torch.randn(3)), b=nn.Parameter(torch.randn(3)))


def layers():
    inner = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True), nn.Dropout())
    return module(lambda self, x: (self.inner(self.inner[0](x)).sum(), x.mul(2)), inner=inner)


@pytest.mark.parametrize("joint", [False, True])
def test_signature_and_meta_are_those_of_torch(joint, natively):
    options = {"trace_joint": joint, "output_loss_index": 0 if joint else None}
    ours, signature = check(model := layers(), x := torch.randn(4, 3), **options)
    theirs, stock = stock_aot_export_module(model, (x,), **options)
    for field in ("parameters", "buffers", "user_inputs", "inputs_to_parameters", "inputs_to_buffers", "in_spec"):
        assert getattr(signature, field) == getattr(stock, field)
    assert [*signature.buffers_to_mutate.values(), signature.out_spec] == [
        *stock.buffers_to_mutate.values(),
        stock.out_spec,
    ]
    assert sorted(ops(ours)) == sorted(name for name in ops(theirs) if name not in ("detach", "alias"))
    if not joint:
        for op in (aten.addmm.default, aten.native_dropout.default, aten.sum.default):
            pairs = zip(*(traced.graph.find_nodes(op="call_function", target=op) for traced in (ours, theirs)))
            for mine, other in pairs:
                assert mine.meta.keys() >= other.meta.keys()
                assert all(mine.meta[key] == other.meta[key] for key in other.meta.keys() - {"val", "stack_trace"})
        for mine, other in zip(*(traced.graph.find_nodes(op="placeholder") for traced in (ours, theirs))):
            assert {**mine.meta, "val": None} == {**other.meta, "val": None}


def test_a_backward_op_has_the_place_of_its_forward_op():
    graph, _ = check(layers(), torch.randn(4, 3), **JOINT)
    (node,) = graph.graph.find_nodes(op="call_function", target=aten.native_batch_norm_backward.default)
    assert list(node.meta["nn_module_stack"]) == ["", "inner", "inner.1"] and "F.batch_norm" in node.stack_trace


def test_nodes_of_a_graph_keep_their_meta(natively):
    program = torch.export.export(layers(), (x := torch.randn(4, 3),)).module(check_guards=False)
    for node in calls(program):
        node.meta["custom"] = {"from": node.name}
    graph, _ = refunc.aot_export_module(program, (x,))
    found = graph.graph.find_nodes(op="call_function", target=aten.addmm.default)
    assert [node.meta["custom"] for node in found] == [{"from": "linear"}, {"from": "linear_1"}]


@pytest.mark.parametrize("table", [None, CORE], ids=["no table", "core"])
def test_joint_graph_serves_other_sizes(table, natively):
    model = weights(lambda self, x: ((x[1:, :, None] * self.a).transpose(0, 1).flatten(0, 1).softmax(0).std(),))
    check(model, torch.randn(4, 4), later=(torch.randn(7, 5),), dynamic_shapes=True, decompositions=table, **JOINT)


def test_joint_graph_takes_what_torch_refuses(natively):
    def forward(self, mask, x, power, *, shift, scale):
        return {"logits": (y := x * self.a + shift)}, y.pow(power).sum() * scale, None

    args, kwargs = (None, torch.randn(3), 2), {"scale": 0.5, "shift": torch.randn(3, requires_grad=True)}
    _, signature = check(weights(forward), *args, kwargs=kwargs, trace_joint=True, output_loss_index=1)
    assert list(signature.backward_signature.gradients_to_parameters.values()) == ["a"]


def in_a_view(self, x):
    y = x * self.a
    y[1:, ::2].mul_(self.b[::2]).tanh_()
    return (y.sum(),)


def reshaped_detach(self, x):
    y = x * self.a
    other = y.detach().t_()
    return (y[0].sum() * other[0].sum(),)


def branches(self, x):
    return (torch.cond(x.sum() > 0, lambda y: y.sin() * self.b, lambda y: y.cos(), (x * self.a,)).sum(),)


def noisy(x):
    return (
        F.dropout1d(F.dropout(x, 0.2).add_(torch.rand(3)).square(), 0.3)
        * F.rrelu(x, training=True)
        * x.sigmoid().bernoulli()
    )


def penalty(self, x):
    (slope,) = torch.autograd.grad((x * self.a).tanh().sum(), self.a, create_graph=True)
    return (slope.square().sum(),)


def partly_in_inference_mode(self, x):
    with torch.inference_mode():
        rows = x[1] + x[2]
    return ((rows.clone() * self.a).sum(),)


PROGRAMS = {
    "inference mode": partly_in_inference_mode,
    "one gradient for two": lambda self, x: (((self.a + self.b) * x).sum(),),
    "a write in a view": in_a_view,
    "a reshaped detach": reshaped_detach,
    "a checkpoint": lambda self, x: (checkpoint(lambda y: y.sin() * self.b, x * self.a, use_reentrant=False).sum(),),
    "a checkpoint that draws": lambda self, x: (checkpoint(noisy, x * self.a, use_reentrant=False).sum(),),
    "a gradient penalty": penalty,
    "vmap": lambda self, x: (torch.vmap(lambda row: row.dot(self.a).mul_(2))(x).sum(),),
    "an op that checks": lambda self, x: (torch.linalg.inv(x[:3] + self.a.diag()).sum(),),
    "a written input": lambda self, x: ((x.add_(1) * self.a).sum(),),
    "cond": branches,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_joint_graph_equals_eager(name, natively):
    check(weights(PROGRAMS[name]), torch.randn(4, 3), **JOINT)


def test_a_recurrent_layer(natively):
    check(module(lambda self, x: (self.layer(x)[0].sum(),), layer=nn.LSTM(3, 2)), torch.randn(2, 1, 3), **JOINT)


def test_shared_weights_and_modules(natively):
    model = module(lambda self, x: (self.c(self.b(self.a(x))).cos().sum(),), a=nn.BatchNorm1d(3), c=nn.LayerNorm(3))
    model.b, model.c.weight = model.a, model.a.weight
    model.c.bias.register_hook(torch.neg)
    graph, signature = refunc.aot_export_module(model, (x := torch.randn(4, 3),), **JOINT)
    inputs = (
        *dict(model.named_parameters(remove_duplicate=False)).values(),
        *dict(model.named_buffers(remove_duplicate=False)).values(),
    )
    torch.testing.assert_close(graph(*inputs, x)[-1], torch.autograd.grad(model(x), model.c.bias)[0])
    assert len(signature.buffers_to_mutate) == 6
    model.c.bias = nn.Parameter(torch.zeros(3))
    check(model, x, **JOINT)


def attending(**options):
    def forward(self, q, kv):
        return (F.scaled_dot_product_attention(q * self.a, kv * self.b, kv, **options).sin().sum(),)

    return weights(forward), torch.randn(2, 4, 5, 3), torch.randn(2, 2 if "enable_gqa" in options else 4, 5, 3)


HIDES_A_ROW = torch.ones(5, 5, dtype=torch.bool).tril(-1)


@pytest.mark.parametrize("options", [{"is_causal": True, "enable_gqa": True}, {"attn_mask": HIDES_A_ROW, "scale": 0.3}])
def test_attention_has_right_gradients_under_the_core_table(options, natively):
    assert "_scaled_dot_product_flash_attention_for_cpu" in ops(check(*attending(**options), **JOINT)[0])
    assert not any("attention" in name for name in ops(check(*attending(**options), decompositions=CORE, **JOINT)[0]))


@pytest.mark.parametrize(
    "table", [CORE, {FLASH: lambda q, *a, **k: (CORE[FLASH](q, *a, **k)[0], q.new_zeros(q.shape[:-1]))}]
)
def test_attention_has_right_gradients_under_every_entry_point(table):
    model, *args = attending(is_causal=True)
    assert FLASH not in {node.target for node in calls(check(model, *args, decompositions=table, **JOINT)[0])}
    stock, _ = stock_aot_export_module(model, args, decompositions=refunc.functional_decompositions(table), **JOINT)
    torch.testing.assert_close(
        stock(model.a, model.b, *args)[1:], torch.autograd.grad(model(*args), (model.a, model.b))
    )
    torch.compiler.reset()
    fast = torch.compile(model, backend=refunc.backend(lambda graph, _: graph, decompositions=table), fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(run(*args), (model.a, model.b)) for run in (fast, model)))


@torch.library.custom_op("refunc_tests::unfaked", mutates_args=())
def unfaked(x: torch.Tensor) -> torch.Tensor:
    return x + 1


class Rewinds(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.state = torch.get_rng_state()
        return x.sigmoid().bernoulli()

    @staticmethod
    def backward(ctx, grad):
        torch.set_rng_state(ctx.state)
        return grad.sigmoid().bernoulli()


class ForwardOnly(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)


FAILURES = {
    "a backward method": lambda self, x: (ForwardOnly.apply(self.a).sum(),),
    "has no derivative": lambda self, x: (torch.special.zeta(self.a, x).sum(),),
    "Save its result": lambda self, x: (Rewinds.apply(self.a).sum(),),
    "mean": lambda self, x: (x * self.a,),
    "not detached": lambda self, x: (x.sum(),),
    "dynamic_shapes=True": lambda self, x: (self.a[x > 0].sum(),),
    "register_fake": lambda self, x: ((unfaked(x) * self.a).sum(),),
    "custom_op": lambda self, x: ((self.a * x.numpy().sum()).sum(),),
    "runs on these arguments": lambda self, x: ((x[:2] * self.a).sum(),),
}


@pytest.mark.parametrize("remedy", FAILURES)
def test_remedy_fits_the_cause(remedy, caplog):
    caplog.set_level(logging.CRITICAL, "torch")
    with pytest.raises(refunc.RefuncError, match=remedy) as caught:
        refunc.aot_export_module(weights(FAILURES[remedy]), (torch.randn(3),), **JOINT)
    assert ("custom_op" in str(caught.value)) == (remedy == "custom_op")


def test_an_optimizer_or_a_lazy_module_is_refused():
    model = weights(lambda self, x: (self.optimizer.step(), x + self.a)[1:])
    model.optimizer = torch.optim.SGD(model.parameters())
    for given, remedy in ((model, r"refunc\.export"), (nn.LazyLinear(3), "Run the model once")):
        with pytest.raises(refunc.RefuncError, match=remedy):
            refunc.aot_export_module(given, (torch.randn(3),))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 cannot script a module")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_submodule_keeps_its_weights(natively):
    model = module(lambda self, x: (self.layer(x).sum(),), layer=torch.jit.script(nn.Linear(3, 3)))
    graph, _ = refunc.aot_export_module(model, (x := torch.randn(3),), **JOINT)
    (loss,) = model(x)
    torch.testing.assert_close(graph(*model.parameters(), x), (loss, *torch.autograd.grad(loss, [*model.parameters()])))


def test_sizes_that_depend_on_the_data(natively):
    model = weights(lambda self, x: ((x * self.a)[x > 0].square().sum() * x.max().item(),))
    check(model, torch.randn(4, 3), later=(torch.randn(6, 3),), dynamic_shapes=True, **JOINT)


def test_export_takes_every_keyword_of_torch():
    ours, theirs = (inspect.signature(function).parameters for function in (refunc.export, torch.export.export))
    assert [(p.name, p.kind, p.default) for p in ours.values() if p.name in theirs] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]
    model, shapes = module(lambda self, x: x.view(-1, 2).cos().add_(1)), ({0: torch.export.Dim("n", min=4)},)
    program = refunc.export(
        model, (torch.ones(6),), dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=True
    )
    refunc.compare(model, program, (torch.randn(10),))
    with pytest.raises(RuntimeError):
        program.module()(torch.randn(7))


def by_backend(model, x, table):
    seen = []
    torch.compiler.reset()
    fast = torch.compile(
        model, backend=refunc.backend(lambda graph, _: seen.append(graph) or graph, decompositions=table)
    )
    return fast(x), seen[0]


def by_aot(model, x, table, **options):
    graph, _ = refunc.aot_export_module(model, (x,), decompositions=table, **options)
    return graph(*model.parameters(), x), graph


def by_program(lower):
    return lambda model, x, table: ((program := lower(model, (x,), table)).module()(x), program)


ROUTES = {
    "backend": by_backend,
    "aot_export_module": by_aot,
    "pre_dispatch": lambda *call: by_aot(*call, pre_dispatch=True),
    "export": by_program(lambda model, args, table: refunc.export(model, args, decompositions=table)),
    "functional_decompositions": by_program(
        lambda model, args, table: torch.export.export(model, args).run_decompositions(
            refunc.functional_decompositions(table)
        )
    ),
}
# The backend has a kernel for a linear layer with a bias only.
PICKY = {aten.linear.default: lambda x, weight, bias=None: (x @ weight.t()).mul_(1) if bias is None else NotImplemented}


def two_layers():
    return module(lambda self, x: (self.a(self.b(x)).relu_().sum(),), a=nn.Linear(3, 3), b=nn.Linear(3, 3, bias=False))


@pytest.mark.parametrize("route", ROUTES)
def test_a_decomposition_that_declines_keeps_a_composite_op(route):
    result, graph = ROUTES[route](model := two_layers(), x := torch.randn(2, 3), PICKY)
    assert [node.target for node in calls(graph) if "linear" in str(node.target)] == [aten.linear.default]
    torch.testing.assert_close(result, model(x))
    if route == "backend":
        torch.testing.assert_close(
            *(torch.autograd.grad(output, [*model.parameters()]) for output in (result, model(x)))
        )


def test_a_composite_op_that_is_kept_has_its_gradient(natively):
    graph, _ = check(two_layers(), torch.randn(2, 3), decompositions=PICKY, **JOINT)
    assert ops(graph).count("linear") == 1 and "addmm" not in ops(graph)


TRANSFORMS = {
    "vmap": lambda f: torch.vmap(f),
    "grad": lambda f: torch.func.grad(lambda x: f(x).square().sum()),
    "jvp": lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),))[1],
}


@pytest.mark.parametrize("route", ["backend", "aot_export_module"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_decomposition_for_a_composite_op_applies_inside_a_transform(route, name):
    def decomp(x, weight, bias=None):
        return (x @ weight.t()).mul_(2).sin()

    def model_with(linear):
        transformed = lambda x, weight: TRANSFORMS[name](lambda y: linear(y, weight))(x)  # noqa: E731
        unseen = torch.compiler.allow_in_graph(transformed)
        return module(lambda self, x: (unseen(x, self.weight).relu_(),), weight=weight)

    weight, x = nn.Parameter(torch.randn(3, 3), False), torch.randn(4, 3)
    result, _ = ROUTES[route](model_with(F.linear), x, {aten.linear.default: decomp})
    torch.testing.assert_close(result, model_with(decomp)(x))
