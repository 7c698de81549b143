"""`export_methods` and `stateless`, in torch. tests/end_to_end/test_backends.py has the runtimes."""

import os
import types

import pytest
import torch
from cases.methods import CASES, LAYERS, Chat, Tuner, random_methods
from oracle import module, ops, reloaded
from runtimes import assert_runs_as_eager, in_torch, passed_along
from torch import nn

import refunc

SEEDS = range(
    start := int(os.environ.get("REFUNC_SEED", "0")), start + int(os.environ.get("REFUNC_EXAMPLES", "300")) // 50
)


def with_methods(**members):
    model = module(None)
    for name, value in members.items():
        setattr(type(model) if isinstance(value, types.FunctionType) else model, name, value)
    return model


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("runtime", [in_torch, passed_along])
def test_random_methods_equal_eager_over_a_sequence_of_calls(runtime, seed):
    assert_runs_as_eager(*random_methods(seed)[:3], runtime)


@pytest.mark.parametrize("name", ["chat", "tuner", "classifier", "norms"])
def test_models_equal_eager_over_a_sequence_of_calls(name):
    make, examples, calls, shapes = (CASES | LAYERS)[name]
    assert_runs_as_eager(make, examples, calls, in_torch if name == "tuner" else passed_along, dynamic_shapes=shapes)


def test_training_kernels_that_runtimes_lack_are_lowered_unless_the_table_has_them():
    make, examples, _, _ = CASES["classifier"]
    whole = {torch.ops.aten.convolution_backward.default: lambda *args: NotImplemented}
    left = set(ops(refunc.export_methods(make(), {"fit": examples["fit"]}, decompositions=whole)["fit"]))
    assert "convolution_backward" in left
    assert not left & {"_native_batch_norm_legit_functional", "_adaptive_avg_pool2d_backward", "nll_loss_forward"}


def test_export_lowers_the_training_kernels_that_executorch_lacks_unless_they_are_kept():
    make, examples, _, _ = CASES["classifier"]
    step, norm = type("Step", (make,), {"forward": make.fit})(), torch.ops.aten._native_batch_norm_legit_functional
    kernels = {"convolution_backward", "_native_batch_norm_legit_functional", "_adaptive_avg_pool2d_backward"}
    assert kernels & set(ops(refunc.export(step, examples["fit"]))) == {"convolution_backward"}
    assert kernels - set(ops(refunc.export(step, examples["fit"], keep=[norm]))) == {"_adaptive_avg_pool2d_backward"}


def test_every_program_has_the_whole_state_as_buffers_under_one_name():
    programs = refunc.export_methods(model := Tuner(), CASES["tuner"][1])
    written = set(programs["fit"].graph_signature.buffers_to_mutate.values())
    assert {"embed.weight", "down", "optimizer.state.0.exp_avg"} <= written and "head.weight" not in written
    assert not programs["predict"].graph_signature.buffers_to_mutate
    for name in written:
        assert name in programs["predict"].graph_signature.buffers
        assert programs["predict"].state_dict[name] is programs["fit"].state_dict[name]
    assert programs["fit"].state_dict["down"].data_ptr() != model.down.data_ptr() and not model.optimizer.state


def test_one_method_accumulates_gradients_and_another_applies_them():
    def accumulate(self, x):
        self.layer(x).square().sum().backward()

    def apply_gradients(self, x):
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        return self.layer(x).detach()

    def make(with_gradients=True):
        layer = nn.Linear(3, 3)
        for weight in layer.parameters() if with_gradients else ():
            weight.grad = torch.zeros_like(weight)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        return with_methods(accumulate=accumulate, apply_gradients=apply_gradients, layer=layer, optimizer=optimizer)

    examples = dict.fromkeys(("accumulate", "apply_gradients"), (torch.ones(2, 3),))
    calls = [(name, examples[name]) for name in ("accumulate", "accumulate", "apply_gradients") * 2]
    assert_runs_as_eager(make, examples, calls, in_torch)
    with pytest.raises(refunc.UnsupportedWriteError, match="Give each weight a gradient"):
        refunc.export_methods(make(with_gradients=False), examples)


def test_keywords_and_input_guards_outlast_stateless():
    def step(self, state, *, other):
        self.total.add_(state if state.size(0) % 2 else -state.sum())
        return state.mul_(2), other + self.total

    model, shapes = with_methods(step=step, total=torch.zeros(1)), {"state": {0: torch.export.Dim.AUTO}, "other": None}
    examples = {"state": torch.ones(4), "other": torch.ones(3)}
    pure, state = refunc.stateless(refunc.export_methods(model, {"step": examples}, dynamic_shapes={"step": shapes}))
    run, x = reloaded(pure["step"]).module(), torch.ones(6)
    expected = (x * 2, torch.full((3,), -5.0)), {"total": torch.full((1,), -6.0)}
    torch.testing.assert_close(run(state, other=torch.ones(3), state=x), expected)
    with pytest.raises(AssertionError, match="Guard failed"):
        run(state, other=torch.ones(3), state=torch.ones(5))


def test_stateless_takes_programs_that_torch_exported_one_by_one():
    writer = module(lambda self, x: self.total.add_(x) * 2, {"total": torch.ones(2)})
    reader = module(lambda self: self.total + 1, {"total": torch.ones(2)})
    programs = {"add": torch.export.export(writer, (torch.ones(2),)), "get": torch.export.export(reader, ())}
    before = [str(program) for program in programs.values()]
    call = passed_along(programs)
    torch.testing.assert_close([call("add", torch.ones(2)), call("get")], [torch.full((2,), n) for n in (4.0, 3.0)])
    assert before == [str(program) for program in programs.values()] and writer.total.sum() == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_constants_near_an_identity_become_vectors_and_keep_their_values(dtype):
    def forward(self, x, count):
        total = x.sum()
        return x + 1e-8, total * 0.999995, torch.sub(x, x, alpha=1.000001), count + 1e-9, x - self.eps, x * 0.5

    model, args = module(forward, {"eps": torch.tensor(1e-9)}), (torch.tensor([0, 3], dtype=dtype), torch.arange(2))
    pure, state = refunc.stateless(refunc.export(model, args))
    results, _ = pure.module()(state, *args)
    torch.testing.assert_close(results, model(*args), rtol=0.1, atol=0 if dtype is torch.float64 else 1e-12)
    arithmetic = [node for node in pure.graph.nodes if node.name.startswith(("add", "sub", "mul"))]
    assert [node.args[1] for node in arithmetic if isinstance(node.args[1], float)] == [0.5]


def test_a_program_with_nothing_at_risk_keeps_its_ops():
    program = refunc.export_methods(Chat(), {"prefill": (torch.arange(3),)})["prefill"]
    assert ops(refunc.stateless(program)[0]) == ops(program)


def test_a_written_weight_is_a_buffer_unless_it_is_left_to_autograd():
    def forward(self, x):
        with torch.no_grad():
            self.clipped.clamp_(-1, 1)
            self.average.lerp_(self.clipped, 0.1)
        return x * self.clipped + self.average.detach()

    model = module(forward, clipped=nn.Parameter(torch.randn(2)), average=nn.Parameter(torch.randn(2)))
    program = refunc.export(model, (torch.ones(2),))
    assert (program.graph_signature.parameters, program.graph_signature.buffers) == (("clipped",), ("average",))
    with pytest.raises(refunc.RefuncError, match="`clipped` is written, but is no buffer"):
        refunc.executorch_config(program)


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        ({"generate": ()}, {}, "Chat has no method `generate`"),
        ({"prefill": torch.arange(3)}, {}, "arguments of `prefill` are a tuple"),
        ({"reset": ()}, {"dynamic_shapes": {"tokens": None}}, "`tokens` is none of reset"),
        (["reset"], {}, "is a dict"),
    ],
)
def test_bad_arguments_are_named(methods, options, message):
    with pytest.raises(refunc.RefuncError, match=message):
        refunc.export_methods(Chat(), methods, **options)


@pytest.mark.parametrize("use", [refunc.stateless, refunc.executorch_config])
@pytest.mark.parametrize("other", [torch.ones(3), torch.ones(2, dtype=torch.float64)])
def test_methods_that_disagree_on_a_tensor_are_named(use, other):
    models = [module(lambda self: self.total.add_(1), {"total": total}) for total in (torch.ones(2), other)]
    with pytest.raises(refunc.RefuncError, match="`one` and `two` disagree on `total`"):
        use({name: refunc.export(model, ()) for name, model in zip(("one", "two"), models)})


def test_a_view_that_another_method_would_not_see_written_is_refused():
    whole = torch.zeros(2, 3)
    model = with_methods(
        whole=whole, row=whole[0], put=lambda self, x: self.whole.add_(x), get=lambda self: self.row + 1
    )
    try:
        call = in_torch(refunc.export_methods(model, {"put": (torch.ones(3),), "get": ()}))
    except refunc.UnsupportedWriteError as error:
        assert "`put` writes `whole`, and `get` reads `row`" in str(error)
    else:
        call("put", torch.ones(3))
        torch.testing.assert_close(call("get"), torch.full((3,), 2.0))


def test_a_write_to_an_argument_that_is_not_returned_is_refused_by_stateless():
    program = refunc.export(module(lambda self, cache: cache.add_(1).sum()), (torch.ones(2),))
    with pytest.raises(refunc.UnsupportedWriteError, match="writes to its argument `cache`"):
        refunc.stateless(program)
