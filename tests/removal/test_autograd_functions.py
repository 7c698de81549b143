"""A custom autograd.Function that writes, as Dynamo hands it over: one higher-order op with two subgraphs."""

import pytest
import torch
from oracle import ops

import refunc


class Observes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        state[0].add_(x.abs().amax())
        ctx.save_for_backward(state * 1)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return (grad * 3).mul_(ctx.saved_tensors[0][0]), None


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        x.mul_(2)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * 5, None


class TracksGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        ctx.save_for_backward(state)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        (state,) = ctx.saved_tensors
        state[1].add_(grad.abs().amax())
        return grad * state[1], None


def step_with(function):
    def step(x, state):
        y = x.cos()
        return function.apply(y, state).sin() + y

    return step


def trained(step, seen=None, inplace=False):
    def backend(graph, inputs):
        seen.append(refunc.functionalize(graph, inplace=inplace))
        return seen[-1]

    torch.compiler.reset()
    run = step if seen is None else torch.compile(step, backend=backend, fullgraph=True)
    x, state = torch.linspace(-1, 2, 4, requires_grad=True), torch.ones(2)
    outputs = []
    for _ in range(2):
        outputs.append(run(x, state))
        outputs[-1].square().sum().backward()
    return outputs, x.grad, state


@pytest.mark.parametrize("function", [Observes, InPlace, TracksGradient])
def test_outputs_gradients_and_state_equal_eager(function):
    seen = []
    torch.testing.assert_close(trained(step_with(function), seen), trained(step_with(function)))
    (result,) = seen
    refunc.verify(result)
    assert "autograd_function_apply" in ops(result)
    assert [name for name in ops(result) if name.endswith("_")] == ([] if function is InPlace else ["copy_"])


def test_tensor_written_in_both_passes_is_refused():
    with pytest.raises(Exception, match="forward pass writes as well"):
        trained(lambda x, state: TracksGradient.apply(x, state.mul_(0.5)), [])


class KeepsOnCtx(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale, ctx.result = scale, x * 2
        return ctx.result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale[0] * ctx.result, None


def test_backward_sees_a_later_write_to_an_input_that_it_keeps():
    def step(x, state):
        return KeepsOnCtx.apply(x, state) + state.add_(1)[0]

    torch.testing.assert_close(trained(step, []), trained(step))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("written", [0, 1], ids=["operand", "result"])
def test_later_write_to_an_intermediate_that_it_keeps_is_refused(written, inplace):
    def step(x, state):
        scale = state * 1
        y = KeepsOnCtx.apply(x, scale)
        (scale, y)[written].add_(1)
        return y + scale[0]

    with pytest.raises(Exception, match="keeps a tensor on `ctx`"):
        trained(step, [], inplace)
