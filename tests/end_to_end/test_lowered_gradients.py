"""`run_decompositions` keeps what stops a gradient, whatever torch's table says of it."""

import pytest
import torch
from oracle import assert_same_module, module, ops
from torch import nn

import refunc
from refunc.passes import Simplify

X = torch.randn(3, 4)


def build(forward):
    torch.manual_seed(0)
    return module(forward, linear=nn.Linear(4, 4))


def straight_through(self, x):
    y = self.linear(x)
    return y + (y.round() - y).detach()


def scaled_unseen(self, x):
    y = self.linear(x)
    with torch.no_grad():
        scale = y.abs().max()
        y.clamp_(-0.5, 0.5)
    return y / scale


def in_a_branch(self, x):
    return torch.cond(x.sum() > -99, lambda y: y * y.detach(), lambda y: y * y, (self.linear(x),))


def left_to_torch(self, x):
    return torch.vmap(torch.dot)(straight_through(self, x), x)


@pytest.mark.parametrize("table", [lambda: None, torch.export.default_decompositions])
@pytest.mark.parametrize("forward", [straight_through, scaled_unseen, in_a_branch, left_to_torch])
def test_gradients_are_eagers(forward, table):
    lowered = refunc.run_decompositions(torch.export.export(build(forward), (X,)), table()).module()
    gradients = (torch.autograd.grad(fn(X).sin().sum(), fn.linear.weight) for fn in (lowered, build(forward)))
    torch.testing.assert_close(*gradients)


def test_a_detach_that_no_gradient_reaches_is_lowered():
    program = torch.export.export(build(lambda self, x: self.linear(x.detach()).argmax(1).detach()), (X,))
    assert "detach" not in ops(refunc.run_decompositions(program))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y * 1.5

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_the_mark_of_a_custom_gradient_stays_where_detach_does():
    program = refunc.export(build(lambda self, x: Reverse.apply(self.linear(x)) + 1), (X,))
    lowered = refunc.run_decompositions(program, {})
    with pytest.raises(refunc.RefuncError, match="cannot be differentiated"):
        lowered.module()(X).sum().backward()
    for result in (Simplify()(lowered).graph_module, refunc.run_decompositions(program, {}, for_runtime=True)):
        assert ops(result) == ["linear", "mul", "add"]


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return (y > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize(("function", "left"), [(Reverse, "copy"), (Sign, "custom_gradient")])
def test_a_custom_gradient_is_refused_under_the_default_table_too(function, left):
    model = build(lambda self, x: function.apply(y := self.linear(x)) + y)
    program = refunc.export(model, (X,))
    lowered = refunc.run_decompositions(program)
    assert_same_module(model, lowered, (X,))
    assert left in ops(lowered) and left not in ops(refunc.run_decompositions(program, for_runtime=True))
    with pytest.raises((RuntimeError, refunc.RefuncError), match=r"cannot be differentiated|derivative for aten::copy"):
        lowered.module()(X).sum().backward()


@pytest.mark.parametrize("lower", [refunc.functionalize, refunc.run_decompositions])
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x + torch.randn(4, generator=self.source),
        lambda self, x: x + x.clone().normal_(generator=self.source),
        lambda self, x: x.abs().multinomial(2, generator=self.source),
    ],
)
def test_a_generator_among_the_constants(forward, lower):
    def make():
        return module(forward, source=torch.Generator().manual_seed(3))

    assert_same_module(make(), lower(torch.export.export(make(), (X,))), (X,), (X,))
