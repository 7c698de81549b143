"""Random training steps: models, optimizers, options and loop bodies, against four steps in eager.

REFUNC_EXAMPLES=300 is the default, and a twentieth of it is how many run. REFUNC_SEED moves them.
"""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_no_writes, module, reloaded
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import refunc

COUNT, SEED = int(os.environ.get("REFUNC_EXAMPLES", "300")) // 20, int(os.environ.get("REFUNC_SEED", "0"))
WIDTH = 4


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, weight: x * weight)
    backward = staticmethod(lambda ctx, grad: (grad.clamp(-0.1, 0.1), grad.sum(0)))


def tied():
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def with_weight(forward, **members):
    return lambda: module(forward, weight=nn.Parameter(torch.randn(WIDTH)), **copy.deepcopy(members))


def hooked():
    (layer := nn.Linear(WIDTH, WIDTH)).weight.register_hook(lambda grad: grad * 0.5)
    return layer


def averages(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
    return (x - self.mean) * self.weight


LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True)),
    lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.Dropout(0.3),
    lambda: nn.GRUCell(WIDTH, WIDTH),
    nn.GELU,
    tied,
    hooked,
    with_weight(lambda self, x: x + 1),
    with_weight(lambda self, x: Clipped.apply(x, self.weight)),
    with_weight(lambda self, x: checkpoint(lambda y: F.dropout(y * self.weight, 0.2).sin(), x, use_reentrant=False)),
    with_weight(lambda self, x: x + self.weight[x.argmax(1, keepdim=True)]),
    with_weight(averages, mean=torch.zeros(WIDTH)),
]
SWITCH = (False, True)
COMMON = {"weight_decay": (0, 0.1), "maximize": (False, False, True), "foreach": (None, True, False)}
OPTIMIZERS = {
    optim.SGD: {**COMMON, "momentum": (0, 0.9), "nesterov": SWITCH, "fused": (None, None, True)},
    optim.Adam: {
        **COMMON,
        "amsgrad": SWITCH,
        "betas": ((0.9, 0.999), (0.0, 0.9)),
        "eps": (1e-3,),
        "fused": (None, True),
    },
    optim.AdamW: {**COMMON, "amsgrad": SWITCH, "eps": (1e-3,)},
    optim.RMSprop: {**COMMON, "centered": SWITCH, "momentum": (0, 0.5), "eps": (1e-2,)},
    optim.Adagrad: {**COMMON, "lr_decay": (0, 0.1), "initial_accumulator_value": (0.1,)},
    optim.Adadelta: COMMON,
    optim.Adamax: {**COMMON, "eps": (1e-3,)},
    optim.NAdam: {**COMMON, "decoupled_weight_decay": SWITCH, "eps": (1e-3,)},
    optim.RAdam: {**COMMON, "betas": ((0.9, 0.999), (0.9, 0.8)), "eps": (1e-3,)},
    optim.ASGD: {**COMMON, "t0": (1e6, 1.0)},
}
ZEROING = [
    "self.optimizer.zero_grad()",
    "self.optimizer.zero_grad(set_to_none=False)",
    "self.model.zero_grad()",
    "pass",
]
LOSSES = [
    "F.mse_loss(self.model(x), y)",
    "F.cross_entropy(self.model(x), y.argmax(1))",
    "self.model(x).sub(y).sin().mean() + 0.1 * sum(w.square().sum() for w in weights if type(w) is nn.Parameter)",
    "F.smooth_l1_loss(self.model(x), y) + self.model(y).tanh().mean()",
]
BACKWARDS = [
    "loss.backward()",
    "(loss / 2).backward(retain_graph=True); (loss / 2).backward()",
    "loss.backward(inputs=weights[:2])",
    "for w, g in zip(weights, torch.autograd.grad(loss, weights, allow_unused=True)): w.grad = g",
]
BETWEEN = [
    "pass",
    "logged.append(nn.utils.clip_grad_norm_(weights, 0.5))",
    "nn.utils.clip_grad_value_(weights, 0.05)",
    "weights[0].grad = weights[0].grad + 0.01 * torch.randn_like(weights[0])",
]
AFTER = [
    "pass",
    "self.steps += 1; self.losses.append(loss.detach())",
    "logged += [w.grad.norm() for w in weights if w.grad is not None]",
    "weights[0].data.clamp_(-0.4, 0.4)",
    "with torch.no_grad(): self.average.lerp_(weights[0].mean(), 0.1)",
    "logged.append(self.model(x).detach())",
]


def draw_optimizer(rng, weights):
    while True:
        cls = rng.choice(list(OPTIMIZERS))
        options = {name: rng.choice(choices) for name, choices in OPTIMIZERS[cls].items()}
        groups = (
            weights if rng.random() < 0.7 else [{"params": weights[:1], "weight_decay": 0}, {"params": weights[1:]}]
        )
        try:
            return cls(
                groups, lr=torch.tensor(0.03) if rng.random() < 0.3 and not options["foreach"] else 0.03, **options
            )
        except (ValueError, RuntimeError):  # Those options do not go together.
            continue


def draw_step(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(make() for make in rng.choices(LAYERS, k=rng.randint(1, 3))))
    zero = rng.choice(ZEROING)
    lines = [
        f"loss = {rng.choice(LOSSES)}",
        rng.choice(BACKWARDS),
        rng.choice(BETWEEN),
        "self.optimizer.step()",
        rng.choice(AFTER),
    ]
    lines.insert(rng.choice([0, 0, 1, len(lines)]), zero)
    body = [
        "logged, weights = [], [w for w in self.model.parameters() if w.requires_grad]",
        *lines,
        "return loss.detach(), logged",
    ]
    exec("def forward(self, x, y):\n    " + "\n    ".join(body), namespace := {"torch": torch, "nn": nn, "F": F})
    optimizer = draw_optimizer(rng, list(model.parameters()))
    step = module(
        namespace["forward"], {"average": torch.zeros(())}, model=model, optimizer=optimizer, steps=0, losses=[]
    )
    return step, "\n".join([str(model), str(optimizer), *lines])


def observed(run, batches):
    torch.manual_seed(1)
    return [copy.deepcopy((run(*batch), dict(run.state_dict()))) for batch in batches]


@pytest.mark.parametrize("seed", range(SEED * COUNT, (SEED + 1) * COUNT))
@pytest.mark.filterwarnings("ignore")
def test_step_equals_eager(seed):
    (step, text), (eager, _), rng = draw_step(seed), draw_step(seed), random.Random(-seed)
    print(text)
    is_dynamic, rows = rng.random() < 0.25, torch.export.Dim("rows", min=3)
    batches = [
        (torch.randn(size, WIDTH), torch.randn(size, WIDTH)) for size in ((5, 7, 6, 8) if is_dynamic else [6] * 4)
    ]
    for run in (step, eager) * rng.randint(0, 1):
        observed(run, batches[:1])
    program = refunc.export(step, batches[0], dynamic_shapes=({0: rows}, {0: rows}) if is_dynamic else None)
    assert_no_writes(program)
    assert torch.float64 not in {getattr(node.meta.get("val"), "dtype", None) for node in program.graph.nodes}
    program = rng.choice([lambda same: same, reloaded, refunc.run_decompositions, refunc.reinplace])(program)
    expected = observed(eager, batches)
    for (results, state), (wanted, wanted_state) in zip(observed(program.module(), batches), expected):
        torch.testing.assert_close(results, wanted, rtol=1e-3, atol=1e-4)
        torch.testing.assert_close({name: state[name] for name in wanted_state}, wanted_state, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(observed(step, batches), expected, rtol=0, atol=0)  # The export has left no trace.
