"""Under the patch, `run_decompositions` keeps what the model wrote, and adds nothing that torch's method does not."""

import contextlib
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from oracle import (
    assert_same_call,
    assert_same_module,
    aten,
    calls,
    copies,
    long_strides,
    module,
    ops,
    reloaded,
    run,
    sharing,
)
from programs import CLOSE, DENSE, NO_GRADIENT, programs, seeded
from torch import nn
from torch.export import Dim

import refunc

X, IMAGE = torch.randn(3, 4), torch.randn(2, 3, 4, 5)
LAST = {"memory_format": torch.channels_last}


def build(forward):
    torch.manual_seed(0)
    buffers = {"state": torch.zeros(3, 4), "cache": torch.zeros(2, 3, 8, 5)}
    return module(forward, buffers, linear=nn.Linear(4, 4), conv=nn.Conv2d(3, 3, 1))


def patched(program, table=None):
    with warnings.catch_warnings(), refunc.patch_torch():
        warnings.simplefilter("error", refunc.RefuncWarning)
        return program.run_decompositions(table)


def stored_and_returned(self, x):
    self.state.copy_(y := x.sin())
    return y


def accumulated(self, x):
    return self.state.add_(x) * 2


def stored_transposed(self, x):
    self.state.copy_(x.view(4, 3).t())
    return x + 1


def cached(self, x):
    self.cache[:, :, 2:6] = x
    return F.scaled_dot_product_attention(x, self.cache, self.cache)


def masked_in_place(self, x):
    return x.t().sin().masked_fill_(x.t() > 0, 0) + 1


def channels_last_network(self, x):
    y = self.conv(x.to(**LAST)).relu_()
    return F.interpolate(y.add_(self.conv(y)), scale_factor=2).mean((2, 3))


def layer_drop(self, x):
    torch.rand([])
    return x + 1


@pytest.mark.parametrize("table", [None, {}], ids=["default", "empty"])
@pytest.mark.parametrize(
    ("forward", "x"),
    [
        *((forward, X) for forward in (accumulated, stored_transposed, masked_in_place, layer_drop)),
        *((forward, IMAGE) for forward in (cached, channels_last_network)),
    ],
)
def test_it_has_no_more_ops_than_torchs(forward, x, table):
    program = torch.export.export(build(forward), (x,))
    ours, theirs = patched(program, table), program.run_decompositions(table)
    assert len(ops(ours)) <= len(ops(theirs)), (ops(ours), ops(theirs))
    refunc.compare(build(forward), ours, (x,), for_runtime=True)


def test_a_result_that_is_stored_too_outlasts_the_next_call():
    """This takes one copy more than torch's form, whose `module()` returns the buffer itself."""
    lowered = patched(torch.export.export(build(stored_and_returned), (X,))).module()
    first, _ = lowered(X), lowered(X + 1)
    torch.testing.assert_close(first, X.sin())


def gradients(fn, args):
    leaves = [arg.clone().requires_grad_() for arg in args]
    total = sum(output.sin().sum() for output in fn(*(leaf * 1 for leaf in leaves))) + sum(map(torch.sum, leaves))
    return torch.autograd.grad(total, leaves)


@seeded(0.04)
@given(programs(without=NO_GRADIENT | {"dropout"}, forms=DENSE))
def test_values_strides_aliases_and_gradients_are_eagers_wherever_torchs_are(program):
    program, args = program.rehearsed(program.inputs()), program.inputs()
    exported = torch.export.export(module(lambda self, *inputs: program(*inputs)), copies(args))
    with refunc.patch_torch(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ours = exported.run_decompositions({}).module()
    torch.testing.assert_close(run(ours, args), run(program, args), **CLOSE)
    observations = (
        lambda fn: [long_strides(output) for output in run(fn, args)[0]],
        lambda fn: [first < len(args) for first in sharing(run(fn, args)[::-1])],
        lambda fn: gradients(fn, args),
    )
    theirs = functools.cache(lambda: exported.run_decompositions({}).module())
    for observe in observations:
        if not agree(observe, ours, program):
            assert not agree(observe, theirs(), program)


def agree(observe, graph, eager):
    with contextlib.suppress(AssertionError, RuntimeError):
        torch.testing.assert_close(observe(graph), observe(eager), **CLOSE)
        return True
    return False


def test_a_straight_through_estimator_trains():
    def forward(self, x):
        y = self.linear(x).mul_(2)
        return y + (y.round() - y.detach()).detach()

    model = build(forward)
    lowered = patched(torch.export.export(build(forward), (X,)), {}).module()
    torch.testing.assert_close(*(torch.autograd.grad(fn(X).sum(), fn.linear.weight) for fn in (lowered, model)))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: torch.empty_like(x).copy_(x),
        lambda self, x: (y := x.sin(), torch.empty_like(x).copy_(y)),
        lambda self, x: torch.empty(x.shape, **LAST).copy_(x * 2),
        lambda self, x: torch.empty(2, 5, 3, 4, **LAST).copy_(x.permute(0, 3, 1, 2)),
        lambda self, x: torch.empty(x.shape).copy_(x.to(**LAST)).sin(),
    ],
)
def test_the_models_copies_stay(forward):
    assert_same_call(build(forward), patched(torch.export.export(build(forward), (IMAGE,))).module(), (IMAGE,))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x + torch.empty(x.shape).copy_(x.to(**LAST)),
        lambda self, x: torch.empty(x.shape, **LAST).copy_(x * 2).sin(),
    ],
)
def test_executorch_gets_the_models_memory_formats(forward):
    exir, runtime = pytest.importorskip("executorch.exir"), pytest.importorskip("executorch.runtime")
    with refunc.patch_torch():
        file = exir.to_edge(torch.export.export(module(forward), (IMAGE,))).to_executorch().buffer
    loaded = runtime.Runtime.get().load_program(file)
    method = loaded.load_method("forward")
    assert_same_call(module(forward), lambda x: method.execute([x])[0].clone(), (IMAGE,))


def test_an_unread_random_op_stays_before_one_that_is_read():
    def forward(self, x):
        torch.rand(5)
        return x + torch.rand(4)

    assert_same_module(build(forward), patched(torch.export.export(build(forward), (X,))), (X,))


class Gate:
    def __call__(self, y):
        return y.sigmoid().mul_(y)


@pytest.mark.parametrize("has_value", [True, False])
@pytest.mark.parametrize(
    "target", [Gate(), functools.partial(Gate()), lambda y: (y.t().contiguous() * y.t().sigmoid()).t()]
)
def test_a_python_function_as_a_target_is_traced_through(target, has_value):
    model = build(lambda self, x: F.silu(x).reshape(-1))
    program = torch.export.export(model, (X,))
    (node,) = program.graph.find_nodes(op="call_function", target=aten.silu.default)
    node.target = target
    if not has_value:
        del node.meta["val"]
    lowered = patched(program)
    assert all(isinstance(node.target, torch._ops.OpOverload) for node in calls(lowered))
    assert_same_module(model, lowered, (X,))


@pytest.mark.parametrize("key", [torch._ops.OperatorBase(), None, torch.sin])
def test_a_key_that_is_no_op_is_ignored(key):
    program = torch.export.export(build(accumulated), (X,))
    assert ops(patched(program, {key: lambda: None})) == ops(patched(program, {}))


@pytest.mark.parametrize("table", [torch.export.default_decompositions, torch._decomp.core_aten_decompositions])
def test_torchs_own_tables_have_no_cycle(table):
    model = build(lambda self, x: x.reshape(x.numel() // 2, 2).sum(1) * x.size(0))
    program = torch.export.export(model, (X,), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert_same_module(model, patched(program, table()), (X,), (torch.randn(5, 4),))


@pytest.mark.parametrize("shapes", [None, ({2: Dim.DYNAMIC},)], ids=["static", "dynamic"])
def test_strides_that_a_write_rests_on_are_checked_by_no_op(shapes):
    def forward(self, x):
        y = x.sin()
        y.contiguous(**LAST)[0] = 1  # Only for a channels-last argument is this a view.
        return y

    lowered = patched(patched(torch.export.export(build(forward), (IMAGE,), dynamic_shapes=shapes), {}))
    assert ops(lowered) == ["sin"]
    for program in (lowered, reloaded(lowered)):
        assert_same_module(build(forward), program, (IMAGE,))
        with pytest.raises(AssertionError, match="must be those of the examples"):
            program.module()(IMAGE.to(**LAST))
