"""Training steps that look at their weights, gradients and optimizer. Eager is the oracle, over four steps."""

import copy

import pytest
import torch
import torch.nn.functional as F
from cases.training import usual
from oracle import module, reloaded
from torch import nn, optim

import refunc


def momentum(weights):
    return optim.SGD(weights, lr=0.1, momentum=0.9)


def step_of(forward=usual, optimizer=momentum, prepare=lambda step: None):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        step = module(forward, {"scale": torch.tensor(0.5)}, model=model, optimizer=optimizer(model.parameters()))
        prepare(step)
        return step

    return make


class ByNumbers(optim.Optimizer):
    """Adam with a trust ratio, as people write it."""

    def __init__(self, weights, lr=0.05):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            if not state:
                state.update(step=torch.tensor(0.0), mean=torch.zeros_like(weight), square=torch.ones_like(weight))
            state["step"] = state["step"] + 1
            count = state["step"].item()
            state["mean"].lerp_(weight.grad, 0.1)
            state["square"] = 0.99 * state["square"] + 0.01 * weight.grad**2
            size = self.param_groups[0]["lr"] * (1 - 0.99**count) ** 0.5 / (1 - 0.9**count)
            weight.addcdiv_(state["mean"], state["square"].sqrt() + 1e-3, value=-size * weight.norm().item())


class Averaging(optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["mean"] = state["mean"].lerp_(weight.grad, 0.1) if state else weight.grad.clone()
            weight.sub_(state["mean"], alpha=0.1)


def reports_momentum(self, x, y):
    loss = usual(self, x, y)
    return loss, sum(self.optimizer.state[weight]["momentum_buffer"].norm() for weight in self.model.parameters())


def with_a_closure(self, x, y):
    def closure():
        self.optimizer.zero_grad()
        (loss := F.mse_loss(self.model(x), y) * 2**self.scale).backward()
        return loss.detach()

    return self.optimizer.step(closure)


def zeroes_last(self, x, y):
    (loss := F.mse_loss(self.model(x), y)).backward()
    self.optimizer.step()
    self.optimizer.zero_grad()
    return loss.detach()


def steps_in_backward(step):
    for weight in step.model.parameters():
        own = optim.Adam([weight], lr=0.05, eps=1e-3)
        weight.register_post_accumulate_grad_hook(lambda _, own=own: (own.step(), own.zero_grad())[0])


def with_gradients(step):
    for weight in step.parameters():
        weight.grad = torch.ones_like(weight)


def in_half_gradients(step):
    for weight in step.parameters():
        weight.grad_dtype = torch.bfloat16


def freezes_for_a_while(self, x, y):
    self.model[0].requires_grad_(False)
    loss = usual(self, x, y)
    self.model[0].requires_grad_(True)
    return loss + usual(self, x, y)


def makes_its_optimizer(self, x, y):
    optimizer = optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
    optimizer.zero_grad()
    F.mse_loss(self.model(x), y).backward()
    optimizer.step()


def clips_each_sample(self, x, y):
    def loss(weights, row, target):
        return F.mse_loss(torch.func.functional_call(self.model, weights, (row,)), target)

    weights = dict(self.model.named_parameters())
    gradients = torch.vmap(torch.func.grad(loss), (None, 0, 0))({n: w.detach() for n, w in weights.items()}, x, y)
    for name, weight in weights.items():
        weight.grad = gradients[name].clamp(-0.1, 0.1).mean(0)
    self.optimizer.step()


RIGHT = {
    "an optimizer made in the step": step_of(makes_its_optimizer),
    "gradients from torch.func": step_of(clips_each_sample),
    "a lookup by weight": step_of(reports_momentum),
    "a closure": step_of(with_a_closure, lambda weights: optim.Adam(weights, eps=1e-3)),
    "numbers outside torch.optim": step_of(optimizer=ByNumbers),
    "numbers and a tensor rate": step_of(optimizer=lambda weights: ByNumbers(weights, torch.tensor(0.05))),
    "a first state from the rate": step_of(optimizer=lambda weights: optim.ASGD(weights, lr=torch.tensor(0.05))),
    "Adafactor": step_of(optimizer=optim.Adafactor),
    "grad_dtype": step_of(
        lambda self, x, y: (usual(self, x, y), self.model[0].weight.grad * 1), prepare=in_half_gradients
    ),
    "a gradient from before": step_of(zeroes_last, optim.SGD, with_gradients),
    "a step inside backward": step_of(
        lambda self, x, y: F.mse_loss(self.model(x), y).backward(), prepare=steps_in_backward
    ),
    "freezing within the step": step_of(freezes_for_a_while, optim.SGD),
    "autocast": step_of(torch.autocast("cpu", torch.bfloat16, cache_enabled=False)(usual)),
}


def history(run, batches):
    return [copy.deepcopy((run(*batch), dict(run.state_dict()))) for batch in batches]


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.filterwarnings("ignore")
def test_step_equals_eager(name):
    batches = [(torch.randn(6, 4), torch.randn(6, 3)) for _ in range(4)]
    program, expected = refunc.export(step := RIGHT[name](), batches[0]), history(RIGHT[name](), batches)
    for form in (reloaded(program), refunc.run_decompositions(program)):
        for (result, state), (wanted, wanted_state) in zip(history(form.module(), batches), expected):
            torch.testing.assert_close((result, {name: state[name] for name in wanted_state}), (wanted, wanted_state))
    torch.testing.assert_close(history(step, batches), expected, rtol=0, atol=0)


def averages_gradients(self, x, y):
    loss, weights = F.mse_loss(self.model(x), y), list(self.model.parameters())
    for weight, new in zip(weights, torch.autograd.grad(loss, weights)):
        weight.grad = new if weight.grad is None else (weight.grad + new) / 2
    self.optimizer.step()


def thaws(self, x, y):
    usual(self, x, y)
    self.model[0].requires_grad_(True)


def hooks_again(self, x, y):
    self.model[0].weight.register_hook(torch.neg)
    usual(self, x, y)


def held_rate(weights):
    return optim.AdamW(weights, lr=torch.tensor(0.1))


REFUSED = {
    "a first step of its own": (step_of(optimizer=Averaging), "first step differs"),
    "a gradient that starts as None": (step_of(averages_gradients, optim.SGD), "Give each weight a gradient"),
    "requires_grad_": (step_of(thaws, prepare=lambda step: step.model[0].requires_grad_(False)), "requires_grad"),
    "one more hook each time": (step_of(hooks_again), "weight"),
    "a scheduled number": (step_of(prepare=lambda step: optim.lr_scheduler.StepLR(step.optimizer, 1)), "lr=torch"),
    "a scheduled momentum": (
        step_of(optimizer=held_rate, prepare=lambda step: optim.lr_scheduler.OneCycleLR(step.optimizer, 0.2, 10)),
        "cycle_momentum",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_names_the_cause_and_leaves_the_step_alone(name):
    (make, cause), batches = REFUSED[name], [(torch.randn(6, 4), torch.randn(6, 3))] * 2
    with pytest.raises(refunc.UnsupportedWriteError, match=cause):
        refunc.export(step := make(), batches[0])
    torch.testing.assert_close(history(step, batches), history(make(), batches), rtol=0, atol=0)
