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
        *(torch.autograd.grad(each(x), x) for each in (refunc.export(model, (x,)).module(), model))
    )
    with pytest.raises(refunc.UnsupportedWriteError, match="differentiate this write"):
        refunc.export(module(lambda self, x: forward(self, x, True)), (x,))
