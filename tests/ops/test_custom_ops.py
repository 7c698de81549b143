"""Custom ops that write."""

import contextlib

import pytest
import torch
from oracle import (
    assert_no_writes,
    assert_refused,
    assert_same_call,
    assert_same_module,
    check,
    check_export,
    module,
    ops,
    reloaded,
    trace,
)
from torch._dynamo.decorators import leaf_function

import refunc


@torch.library.custom_op("refunc_tests::bump_", mutates_args=("tensors", "spare"))
def bump_(tensors: list[torch.Tensor], spare: torch.Tensor | None, by: float = 1.0) -> torch.Tensor:
    for tensor in (*tensors, *([] if spare is None else [spare])):
        tensor.add_(by)
    return tensors[0] * 2


bump_.register_fake(lambda tensors, spare, by=1.0: torch.empty_like(tensors[0]))


@pytest.mark.parametrize("with_spare", [False, True])
def test_custom_op_that_writes_and_returns(with_spare):
    def forward(self, x):
        y = x + 1
        return bump_([y[0], self.total], y[1] if with_spare else None).mul_(2), y

    assert "auto_functionalized_v2" in ops(
        check_export(forward, (torch.randn(2, 3),), buffers={"total": torch.zeros(3)})
    )


@torch.library.custom_op("refunc_tests::shift_then_scale", mutates_args=("first", "second"))
def shift_then_scale(first: torch.Tensor, second: torch.Tensor) -> None:
    first.add_(1)
    second.mul_(3)


@torch.library.custom_op("refunc_tests::double_then_add", mutates_args=("total",))
def double_then_add(total: torch.Tensor, other: torch.Tensor, dtype: torch.dtype, times: int) -> None:
    total.mul_(2).add_(other.to(dtype) * times)


library = torch.library.Library("refunc_tests", "FRAGMENT")
library.define("triple_(Tensor(a!) x) -> Tensor(a!)")
library.impl("triple_", lambda x: x.mul_(3), "CPU")
library.impl("triple_", lambda x: x, "Meta")


@pytest.mark.parametrize(
    "write",
    [
        lambda y: shift_then_scale(y, y),
        lambda y: shift_then_scale(y[1], y[:, 2]),
        lambda y: shift_then_scale(y[0], y[2].view(torch.int32)),
        lambda y: double_then_add(y, y, torch.float32, 2),
        lambda y: double_then_add(y[1:], y[:-1], torch.float64, y.shape[1]),
        lambda y: torch.ops.refunc_tests.triple_(y[0]).add_(1),
    ],
    ids=["twice", "crossing", "other dtype", "read and written", "read overlaps", "returns its target"],
)
def test_arguments_share_as_in_eager(write):
    def forward(self, x):
        y = x + 1
        write(y)
        return y

    calls = (torch.randn(3, 4),), (torch.randn(3, 6),)
    check_export(forward, *calls, dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))


def test_writes_to_rows_chain_on_the_whole_tensor():
    def step(cache):
        for layer in (0, 2):
            shift_then_scale(cache[layer], cache[layer + 1])
        return cache[1] * 1

    result = check(step, torch.randn(4, 3))
    assert ops(result) == ["clone", *["auto_functionalized_v2", "getitem"] * 2, "select", "mul", "copy_"]
    for other in (torch.randn(5, 3)[1:], torch.randn(3, 4).t()):
        assert_same_call(step, result, (other,))


@pytest.mark.parametrize("parts", [lambda y: (y, y), lambda y: (y[0], y[2]), lambda y: (y.detach()[1], y[:, 0])])
def test_gradient_passes_a_custom_write_as_in_eager(parts):
    def step(x):
        y = x * 2
        shift_then_scale(*parts(y))
        return (y.sin() + x).sum()

    torch.compiler.reset()
    x, compiled = torch.randn(4, 3, requires_grad=True), torch.compile(step, backend=refunc.backend(lambda g, _: g))
    torch.testing.assert_close(*(torch.autograd.grad(run(x), x) for run in (compiled, step)))


def test_custom_write_with_a_derivative_is_refused_where_a_gradient_flows():
    library.define("double_(Tensor(a!) x) -> ()")
    for key in ("Autograd", "CPU", "Meta"):
        library.impl("double_", torch.library.fallthrough_kernel if key == "Autograd" else lambda x: None, key)
    model = module(lambda self, x: torch.ops.refunc_tests.double_(y := x * 2) or y)
    assert_no_writes(refunc.functionalize(torch.export.export(model, (torch.ones(2),))))
    assert_refused(torch.export.export(model, (torch.ones(2, requires_grad=True),)), "lose the derivative")


def test_leaf_function_that_writes_a_row():
    @leaf_function(mutates_args={"tensor"})
    def bump(tensor):
        tensor.add_(1)
        return (tensor * 2,)

    bump.register_fake(lambda tensor: (torch.empty_like(tensor),))

    def model(x):
        y = x.sin()
        return bump(y[1].mul_(2))[0].neg_() + y

    def compiler(graph, inputs):
        assert_no_writes(graph)
        return graph

    x = torch.randn(3, 4)
    torch.testing.assert_close(torch.compile(model, backend=refunc.backend(compiler), fullgraph=True)(x), model(x))


def test_arguments_that_overlap_beside_a_kept_write_are_right_or_refused():
    def step(x):
        y = x.sin().relu_()
        shift_then_scale(y, y)
        return y

    x = torch.randn(3)
    with contextlib.suppress(refunc.UnsupportedWriteError):
        assert_same_call(step, refunc.functionalize(trace(step, x), keep=[torch.ops.aten.relu_]), (x,))


@torch.library.custom_op("refunc_tests::rotate_", mutates_args=("rows",))
def rotate_(rows: torch.Tensor) -> None:
    rows.copy_(rows.flip(-1))


@pytest.mark.parametrize("part", [lambda y: y[:, 1:4], lambda y: y[1], lambda y: y.t()[2:]])
def test_reinplace_leaves_no_clone_around_a_custom_op(part):
    def forward(self, x):
        y = x.sin()
        rotate_(part(y))
        return y.sum(0)

    x = torch.randn(3, 5)
    back = refunc.reinplace(reloaded(refunc.export(module(forward), (x,))))
    assert "rotate_" in ops(back) and "clone" not in ops(back)
    assert_same_module(module(forward), back, (x,), (torch.randn(5, 3).t(),))
