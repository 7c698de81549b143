"""A whole training step through `export`. Eager is the oracle, over three steps.

REFUNC_EVERY=1 tries every optimizer, fresh and after a step; by default it is each fifth.
"""

import copy
import functools
import os

import pytest
import torch
import torch.nn.functional as F
from cases.training import usual
from oracle import assert_no_writes, aten, calls, module, ops, reloaded
from torch import nn, optim
from torch._decomp import core_aten_decompositions

import refunc

EVERY = int(os.environ.get("REFUNC_EVERY", "5"))


class Lion(optim.Optimizer):
    """An optimizer that torch does not know, which assigns its state and takes a number from a tensor."""

    def __init__(self, weights, lr=0.05):
        super().__init__(weights, {"lr": lr})

    def first(self, weight):
        return {"average": torch.zeros_like(weight), "anchor": weight.clone(), "step": torch.tensor(0.0)}

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            if not state:
                state.update(self.first(weight))
            state["step"] += 1
            rate = self.param_groups[0]["lr"] / float_of(state["step"])
            weight.add_(torch.sign(state["average"] + weight.grad), alpha=-rate).lerp_(state["anchor"], 0.1)
            state["average"] = 0.9 * state["average"] + 0.1 * weight.grad


def float_of(step):
    return step.item() if torch.is_tensor(step) else step


def held(optimizer, **options):
    return lambda weights: optimizer(weights, lr=torch.tensor(0.05), **options)


OPTIMIZERS = {
    "Adam": functools.partial(optim.Adam, lr=0.05, amsgrad=True, weight_decay=0.1),
    "AdamW, foreach": functools.partial(optim.AdamW, lr=0.05, foreach=True),
    "AdamW, fused": functools.partial(optim.AdamW, lr=0.05, fused=True),
    "AdamW, held rate": held(optim.AdamW),
    "SGD, Nesterov": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, maximize=True),
    "SGD, fused": functools.partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "SGD, held rate": held(optim.SGD, momentum=0.5),
    "RMSprop": functools.partial(optim.RMSprop, centered=True, momentum=0.5),
    "RMSprop, held rate": held(optim.RMSprop),
    "Adagrad": functools.partial(optim.Adagrad, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.1),
    "Adagrad, held rate": held(optim.Adagrad, foreach=True),
    "Lion": Lion,
    **{cls.__name__: cls for cls in (optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam)},
    **{cls.__name__: cls for cls in (optim.ASGD, optim.Rprop, optim.Adafactor)},
}


def step_of(optimizer, forward=usual, model=lambda: nn.Linear(4, 4, bias=False)):
    torch.manual_seed(0)
    inner = model()
    return module(forward, model=inner, optimizer=optimizer(inner.parameters()))


def batch(rows=3, *shape):
    return torch.randn(rows, *shape, 4), torch.randn(rows, *shape, 4)


def everything(step):
    gradients = {name: weight.grad for name, weight in step.named_parameters()}
    return copy.deepcopy((step.state_dict(), gradients, step.optimizer.state_dict(), sorted(vars(step))))


def check(make, *, warm=0, data=None, then=lambda program: program, tolerance=None, **options):
    eager, step, data = make(), make(), data or [batch() for _ in range(3)]
    for run in (eager, step) * warm:
        torch.manual_seed(0)
        run(*data[-1])
    before = everything(step)
    program = refunc.export(step, data[0], **options)
    assert str(everything(step)) == str(before)
    assert_no_writes(program)
    exported = (program := then(program)).module()
    for seed, args in enumerate(data):
        losses = [(torch.manual_seed(seed), run(*args))[1] for run in (exported, eager)]
        state = {name: exported.state_dict()[name] for name in eager.state_dict()}
        torch.testing.assert_close((losses[0], state), (losses[1], eager.state_dict()), **(tolerance or {}))
    return program


@pytest.mark.parametrize(("name", "warm"), [(name, warm) for name in OPTIMIZERS for warm in (0, 1)][::EVERY])
def test_step_equals_eager(name, warm):
    program = check(lambda: step_of(OPTIMIZERS[name]), warm=warm)
    assert ("_local_scalar_dense" in ops(program)) == (name == "Lion")  # Only torch's own do without `item`.


def test_state_becomes_buffers_and_the_rate_can_change():
    eager, step = (step_of(OPTIMIZERS["AdamW, held rate"]) for _ in range(2))
    exported = refunc.export(step, batch()).module()
    names = {f"optimizer.state.0.{name}" for name in ("step", "exp_avg", "exp_avg_sq")}
    assert dict(exported.named_buffers()).keys() == names | {"optimizer.param_groups.0.lr", "model.weight"}
    for rate in (0.1, 0.0, 0.3):
        for run in (eager, step):
            run.optimizer.param_groups[0]["lr"].fill_(rate)
        exported(*(args := batch())), eager(*args)
        torch.testing.assert_close(exported.model.weight, eager.model.weight)
    torch.testing.assert_close(exported.get_buffer("optimizer.state.0.step"), torch.tensor(3.0))


def test_bias_correction_has_the_precision_of_python():
    data = [tuple(tensor.double() for tensor in batch()) for _ in range(3)]
    make = functools.partial(step_of, OPTIMIZERS["Adam"], model=lambda: nn.Linear(4, 4, False).double())
    check(make, data=data, tolerance={"rtol": 1e-12, "atol": 1e-12})


def zeroes_last(self, x, y):
    (loss := F.mse_loss(self.model(x), y)).backward()
    nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
    self.optimizer.step()
    self.optimizer.zero_grad()
    return loss.detach()


def never_zeroes(self, x, y):
    (loss := F.mse_loss(self.model(x), y)).backward()
    self.optimizer.step()
    return loss.detach()


def in_two_halves(self, x, y):
    self.optimizer.zero_grad(set_to_none=False)
    for part in (slice(1), slice(1, None)):
        F.mse_loss(self.model(x[part]), y[part]).backward()
    nn.utils.clip_grad_value_(self.model.parameters(), 0.1)
    self.optimizer.step()
    return self.model(x).detach()


def by_hand(self, x, y):
    (gradient,) = torch.autograd.grad(loss := self.model(x).tanh().sub(y).exp().mean(), self.model.weight)
    self.model.weight.data -= 0.1 * gradient
    return loss.detach()


@pytest.mark.parametrize(("forward", "warm"), [(zeroes_last, 0), (never_zeroes, 0), (in_two_halves, 1), (by_hand, 0)])
def test_other_loops(forward, warm):
    program = check(lambda: step_of(OPTIMIZERS["SGD, Nesterov"], forward), warm=warm)
    assert ("gradients.model.weight" in program.state_dict) == (forward is never_zeroes)


def test_tied_frozen_and_unused_weights_dropout_and_a_dynamic_batch():
    def model():
        layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4, bias=False))
        layers[3].weight, layers.unused = layers[0].weight, nn.Parameter(torch.ones(2))
        layers[0].bias.requires_grad_(False)
        layers[1].weight.register_hook(torch.neg)
        return layers

    shapes = ({0: (rows := torch.export.Dim("rows", min=2))}, {0: rows})
    make = functools.partial(
        step_of, functools.partial(optim.SGD, lr=0.1, momentum=0.5, weight_decay=0.1), usual, model
    )
    check(make, data=[batch(5), batch(7), batch(3)], dynamic_shapes=shapes, then=reloaded)


def test_attention_trains_in_core_ops_and_in_place():
    def model():
        return module(lambda self, x: F.scaled_dot_product_attention(self.query(x), x, x), query=nn.Linear(4, 4))

    make, data = lambda: step_of(optim.SGD, usual, model), [batch(2, 2, 3) for _ in range(3)]
    program = check(make, data=data, decompositions=core_aten_decompositions())
    assert [node.target for node in calls(program) if torch.Tag.core not in node.target.tags] == []
    assert not refunc.reinplace(program).graph_signature.parameters_to_mutate
    assert not any("attention" in name for name in ops(check(make, data=data, then=refunc.run_decompositions)))


def test_a_recurrent_layer_which_caches_its_weights():
    check(lambda: step_of(optim.SGD, model=lambda: module(lambda self, x: self.cell(x)[0], cell=nn.LSTM(4, 4))))


def test_two_optimizers_half_precision_and_an_assigned_buffer():
    def forward(self, x, y):
        self.critic.zero_grad()
        self.judge(self.model(x).detach().bfloat16()).mean().backward()
        self.critic.step()
        self.average = 0.9 * self.average + usual(self, x, y)
        return {"average": self.average}

    def make():
        step = step_of(OPTIMIZERS["SGD, Nesterov"], forward)
        step.judge, step.average = nn.Linear(4, 1, dtype=torch.bfloat16), nn.Buffer(torch.tensor(0.0))
        step.critic = optim.Adam(step.judge.parameters(), 0.1)
        return step

    signature = check(make, then=refunc.reinplace).graph_signature
    assert not any("critic" in name for name in signature.buffers_to_mutate.values())


def test_an_optimizer_that_the_module_does_not_hold():
    def make():
        optimizer = (step := step_of(OPTIMIZERS["RMSprop"])).optimizer
        outer = module(lambda self, x, y: usual(step, x, y), model=step.model)
        type(outer).optimizer = property(lambda self: optimizer)
        return outer

    check(make)


def test_a_decomposition_for_a_composite_op_gives_the_gradient_too():
    table = {aten.linear.default: lambda x, weight, bias=None: (x @ weight.t()).mul_(2)}
    step, eager, args = step_of(optim.SGD), step_of(optim.SGD), batch()
    eager.model.register_forward_hook(lambda _, inputs, output: output * 2)
    exported = refunc.export(step, args, decompositions=table).module()
    torch.testing.assert_close((exported(*args), exported.model.weight), (eager(*args), eager.model.weight))


class CountsInPython(Lion):
    def first(self, weight):
        return super().first(weight) | {"step": 0}


class SkipsItsFirstStep(Lion):
    def step(self):
        if self.state:
            return super().step()
        for weight in self.param_groups[0]["params"]:
            self.state[weight].update(self.first(weight.detach()))


def scheduled():
    step = step_of(held(optim.SGD), lambda self, x, y: (usual(self, x, y), self.schedule.step())[0])
    step.schedule = optim.lr_scheduler.ExponentialLR(step.optimizer, 0.5)
    return step


def branching(self, x, y):
    return loss if (loss := usual(self, x, y)) > 0 else -loss


REFUSED = {
    "dampening": (lambda: step_of(functools.partial(optim.SGD, momentum=0.9, dampening=0.5)), "Run one step before"),
    "another first step": (lambda: step_of(SkipsItsFirstStep), "Run one step before"),
    "a count in Python": (lambda: step_of(CountsInPython), r"`optimizer\.state\.0\.step`, and a later call depends"),
    "a scheduler": (scheduled, "scheduler outside"),
    "a branch": (lambda: step_of(optim.SGD, branching), "torch.where"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_gives_the_remedy_and_leaves_the_step_alone(name):
    make, remedy = REFUSED[name]
    before = everything(step := make())
    with pytest.raises(refunc.RefuncError, match=remedy):
        refunc.export(step, batch())
    assert str(everything(step)) == str(before)
