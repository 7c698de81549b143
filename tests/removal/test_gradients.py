"""Gradients and signs that a scatter or a cast could lose."""

import pytest
import torch
from oracle import module

import refunc


def on_a_copy(write):
    def forward(self, x):
        y = x * 1
        write(y)
        return y

    return module(forward)


@pytest.mark.parametrize(
    "write",
    [
        lambda y: y[1:3].mul_(2j),
        lambda y: y[:, 1].mul_(y[:, 2].clone()),
        lambda y: y.diagonal(1).mul_(3),
        lambda y: y.conj()[0].add_(1j),
    ],
    ids=["slice", "select", "diagonal", "conjugate"],
)
def test_write_to_part_of_a_complex_tensor_keeps_its_gradient(write):
    x, model = torch.randn(4, 4, dtype=torch.complex64, requires_grad=True), on_a_copy(write)
    runs = refunc.export(model, (x,)).module(), model
    torch.testing.assert_close(*(torch.autograd.grad(run(x).abs().sum(), x) for run in runs))


def test_comparison_in_place_leaves_a_gradient_of_zero():
    x = torch.randn(3, requires_grad=True)
    result = refunc.export(on_a_copy(lambda y: y.eq_(0)), (x,)).module()
    assert not torch.autograd.grad(result(x).sum(), x)[0].any()


@pytest.mark.parametrize(
    ("write", "x"),
    [
        (lambda y: y.detach().mul_(0), torch.tensor([-1 - 1j])),
        (lambda y: y.copy_(torch._neg_view(torch.zeros(2, dtype=torch.int32))), torch.ones(2)),
        (lambda y: (torch._neg_view(y).add_(1), y.view(torch.complex64).as_strided((1,), (1,)).mul_(2)), torch.ones(8)),
        (lambda y: ((v := torch._neg_view(y))[1:3].zero_(), v[1].add_(3)), torch.full((8, 6), 1j)),
    ],
)
def test_zero_keeps_its_sign(write, x):
    model = on_a_copy(write)
    assert repr(refunc.export(model, (x,)).module()(x).tolist()) == repr(model(x).tolist())


def test_a_returned_detach_cannot_keep_both_its_storage_and_its_gradient():
    def program(x, w, shared):
        y = x.sin()
        detached = y.detach().add_(w)
        return (y, detached) if shared else (detached,)

    args = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    with pytest.raises(refunc.UnsupportedWriteError, match="Return a clone"):
        refunc.export(module(lambda self, x, w: program(x, w, True)), args)
    (result,) = refunc.export(module(lambda self, x, w: program(x, w, False)), args).module()(*args)
    assert torch.autograd.grad(result.sum(), args[1])[0].tolist() == [1, 1]


def test_no_grad_holds_where_torch_removes_the_writes():
    def forward(self, x, writes):
        y = x.sin()
        with torch.no_grad():
            scale = y.clamp_(max=0.5) if writes else y.cos()
        rows = torch.vmap(lambda row: row.clone().view(3, 1).mul_(2).view(3))(y)
        return (rows * scale).sum()

    x = torch.randn(2, 3, requires_grad=True)
    model = module(lambda self, x: forward(self, x, False))
    torch.testing.assert_close(
        *(torch.autograd.grad(run(x), x) for run in (refunc.export(model, (x,)).module(), model))
    )
    with pytest.raises(refunc.UnsupportedWriteError, match="differentiate this write"):
        refunc.run_decompositions(torch.export.export(module(lambda self, x: forward(self, x, True)), (x,)))


def assert_same_gradients(model, result, calls=1):
    for seed in range(calls):
        found = []
        for run in (result, model):
            torch.manual_seed(seed)
            x = torch.randn(3, requires_grad=True)
            found.append((y := run(x), torch.autograd.grad(y.sum(), x)))
        torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    "sample", [lambda y: y.normal_(), lambda y: y.bernoulli_(0.5), lambda y: y[1:].bernoulli_(y[:2].sigmoid())]
)
def test_sampling_in_place_leaves_a_gradient_of_zero(sample):
    model = on_a_copy(sample)
    assert_same_gradients(model, refunc.export(model, (torch.randn(3, requires_grad=True),)).module())


@pytest.mark.parametrize("keep", [None, [torch.ops.aten.add_]])
def test_a_foreach_op_gives_no_history_to_a_buffer(keep):
    def forward(self, x):
        y = x.sin()
        torch._foreach_mul_([y, self.count.add_(1)], 0.5)
        return y * self.count.clone()

    model, twin = (module(forward, {"count": torch.ones(3)}) for _ in range(2))
    result = refunc.export(twin, (torch.randn(3, requires_grad=True),), keep=keep).module()
    assert_same_gradients(model, result, calls=2)
    assert not result.count.requires_grad


def test_a_write_beside_a_kept_one_saves_its_old_value():
    def forward(self, x):
        y = torch.ones(2, 3)
        y[0].add_(x)
        return y.mul_(x).pow_(2)

    program = torch.export.export(model := module(forward), (torch.randn(3, requires_grad=True),))
    assert_same_gradients(model, refunc.functionalize(program, keep=[torch.ops.aten.add_]).module())
