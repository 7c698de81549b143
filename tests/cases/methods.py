"""Modules with several methods. Each case is (a function that makes it, examples, calls, dynamic shapes)."""

import random
import types

import torch
import torch.nn.functional as F
from torch import nn

PLACES = ("buffer", "scratch", "plain", "cache.rows[0]", "frozen.weight", "tied.weight", "trainable")
STATEMENTS = (
    "{a}.mul_(0.5).add_(x)",
    "{a}[1].copy_({b}[0] + x[0])",
    "{a}.copy_({b}.flip(0))",
    "{a}.zero_()",
    "{a}[:, 1:].sub_(x[:, :2])",
    "{a}.mul_(0.999995)",
    "x = x + {a}",
    "x = x * {a}.view(3, 2).sum(1)",
    "x = x + torch.ones(2, 3)",
    "self.buffer = {a} + x",
)
RESULTS = ("x * 2", "x + {a}", "({a}.sum(), x + 1)", "None")


class Holder(nn.Module):
    """Tensors of every kind. Some start with the same bytes as each other, and as a weight that nothing writes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("buffer", torch.ones(2, 3))
        self.register_buffer("scratch", torch.randn(2, 3), persistent=False)
        self.plain, self.cache = torch.ones(2, 3), types.SimpleNamespace(rows=[torch.randn(2, 3)])
        self.frozen, self.tied = nn.Linear(3, 2).requires_grad_(False), nn.Linear(3, 2)
        self.tied.weight = self.frozen.weight
        self.trainable, self.ones = nn.Parameter(torch.randn(2, 3)), nn.Parameter(torch.ones(2, 3))

    def everything(self):
        tensors = self.buffer, self.scratch, self.plain, self.cache.rows[0], self.tied.weight, self.trainable
        return torch.stack(tensors) * self.ones


def random_methods(seed):
    generator, members = random.Random(seed), {}

    def filled(template):
        return template.format(**{key: f"self.{generator.choice(PLACES)}" for key in "ab"})

    for name in ("first", "second"):
        lines = [filled(generator.choice(STATEMENTS)) for _ in range(generator.randint(1, 4))]
        lines += [filled(STATEMENTS[0])] if name == "first" else []
        source = "\n        ".join([f"def {name}(self, x):\n    with torch.no_grad():", *lines])
        exec(
            f"{source}\n    return {filled(generator.choice(RESULTS if name == 'first' else RESULTS[:-1]))}",
            {"torch": torch},
            members,
        )
    torch.manual_seed(seed)
    examples = {"first": (torch.randn(2, 3),), "second": (torch.randn(2, 3),), "everything": ()}
    names = [*generator.choices(list(examples), k=5), "first", "second", "everything"]
    calls = [(name, tuple(map(torch.randn_like, examples[name]))) for name in names]
    return type("Random", (Holder,), members), examples, calls, None


class Chat(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 4), nn.Linear(4, 11)
        self.cache = types.SimpleNamespace(keys=torch.zeros(16, 4), length=torch.zeros(1, dtype=torch.long))

    def prefill(self, tokens):
        self.cache.keys.index_copy_(0, self.cache.length + torch.arange(tokens.size(0)), self.embed(tokens))
        self.cache.length.add_(tokens.size(0))
        return self.head(self.cache.keys.sum(0))

    def reset(self):
        self.cache.keys.zero_()
        self.cache.length.zero_()


class Tuner(nn.Module):
    """A low-rank adapter on a frozen layer, and an embedding that is tied to the head."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.head.weight = self.embed.weight
        self.base = nn.Linear(4, 4).requires_grad_(False)
        nn.init.zeros_(self.base.bias)  # The bytes of the optimizer's first state.
        self.down, self.up = nn.Parameter(torch.randn(4, 1)), nn.Parameter(torch.zeros(1, 4))
        self.optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.01)

    def predict(self, x):
        hidden = self.embed(x)
        return self.head(self.base(hidden) + hidden @ self.down @ self.up)

    def fit(self, x, y):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.predict(x), y)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


class Classifier(nn.Module):
    """It switches its batch norm between the methods."""

    def __init__(self, pooled=2):
        super().__init__()
        features = nn.Conv2d(1, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.AdaptiveAvgPool2d(pooled)
        self.net = nn.Sequential(*features, nn.Flatten(), nn.Linear(3 * pooled**2, 3))
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def predict(self, x):
        return self.net.eval()(x)

    def fit(self, x, y):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.net.train()(x), y)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


_IMAGES = torch.arange(4 * 49.0).view(4, 1, 7, 7).square().sin(), torch.tensor([2, 0, 1, 0])
_TOKENS = [("prefill", (torch.arange(count),)) for count in (4, 2, 3)]
_BATCH = torch.tensor([0, 1, 2, 1]), torch.tensor([2, 0, 1, 0])
CASES = {
    "chat": (
        Chat,
        {"prefill": (torch.arange(3),), "reset": ()},
        [*_TOKENS, ("reset", ()), *_TOKENS],
        {"prefill": ({0: torch.export.Dim("tokens", min=2, max=8)},)},
    ),
    "classifier": (
        Classifier,
        {"fit": _IMAGES, "predict": _IMAGES[:1]},
        [*[("fit", _IMAGES)] * 3, ("predict", _IMAGES[:1])],
        None,
    ),
    "tuner": (
        Tuner,
        {"predict": _BATCH[:1], "fit": _BATCH},
        [("predict", _BATCH[:1]), *[("fit", _BATCH)] * 3, ("predict", _BATCH[1:])],
        None,
    ),
}


def trained(layers, shape):
    """One case that fits these layers by SGD, which unlike Adam shows a gradient of the wrong scale."""

    class Trained(Classifier):
        def __init__(self):
            nn.Module.__init__(self)
            self.net = nn.Sequential(*layers(), nn.Flatten(), nn.LazyLinear(3))
            self.net.eval()(torch.zeros(shape))
            self.optimizer = torch.optim.SGD(self.parameters(), lr=0.3)

    batch = torch.randn(shape, generator=torch.Generator().manual_seed(0)), torch.arange(shape[0]) % 3
    return Trained, {"fit": batch, "predict": batch[:1]}, [*[("fit", batch)] * 2, ("predict", batch[:1])], None


LAYERS = {
    "max pool": trained(lambda: [nn.Conv2d(2, 4, 3, 2, 1), nn.SiLU(), nn.MaxPool2d(2)], (3, 2, 8, 8)),
    "average pool": trained(lambda: [nn.Conv2d(2, 4, 1), nn.AvgPool2d(2), nn.Conv2d(4, 4, 2, groups=2)], (3, 2, 6, 6)),
    "group norm": trained(lambda: [nn.Conv1d(2, 4, 1), nn.GroupNorm(2, 4), nn.LogSigmoid()], (3, 2, 5)),
    "norms": trained(lambda: [nn.Linear(2, 4), nn.RMSNorm(4, 1e-8), nn.BatchNorm1d(5), nn.LayerNorm(4)], (3, 5, 2)),
    "attention": trained(lambda: [nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True)], (3, 5, 8)),
}
