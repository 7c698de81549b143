"""Python state is right or refused, and the model is left as it was either way. Eager is the oracle."""

import argparse
import array
import collections
import functools
import itertools
import random
import threading
import types

import numpy as np
import pytest
import torch
from oracle import module, run_aot

import refunc

pytestmark = pytest.mark.filterwarnings("error::refunc.RefuncWarning")


def model_of(body):
    """Each model has a class, a closure and globals of its own. `body` sets `y`, or else it is twice `x`."""
    lines = "\n        ".join(body.split("; "))
    source = f"""
def make():
    calls, seen = 0, []
    def forward(self, x):
        global TOTAL
        nonlocal calls
        y = x * 2
        {lines}
        return (y,)
    return forward
"""
    namespace = {"__name__": "model", "torch": torch, "np": np, "random": random, "TOTAL": 0}
    namespace["ramp"] = functools.lru_cache(lambda length: torch.arange(length) / 2)
    exec(source, namespace)
    model = module(
        namespace["make"](),
        {"unset": None},
        count=0,
        ready=False,
        last=None,
        log=[],
        window=collections.deque(maxlen=3),
        stats={"calls": 0},
        box=types.SimpleNamespace(shape=(0,)),
        phase=np.zeros(3, np.float32),
        rng=np.random.default_rng(0),
        ticks=itertools.count(),
        table=torch.arange(3),
        gain=torch.nn.Parameter(torch.full((3,), 2.0)),
    )
    model.options, model.local, model.mapping = argparse.Namespace(step=0), threading.local(), collections.UserDict(n=0)
    model.bytes, model.floats = bytearray(1), array.array("f", [0])
    model.tick, model.pop, model.note = itertools.count().__next__, [*range(30)].pop, [].append
    type(model).shared, type(model).total = 0, torch.zeros(3)
    return model


def assert_same_calls(run, eager):
    for call in range(5):
        x = torch.full((3,), call - 1.5)
        outcomes = [(random.seed(call), np.random.seed(call), torch.manual_seed(call), f(x))[-1] for f in (run, eager)]
        assert type(outcomes[0][0]) is torch.Tensor
        torch.testing.assert_close(*outcomes)


def exported(model):
    return refunc.export(model, (torch.randn(3),)).module()


def by_aot(model):
    return run_aot(*refunc.aot_export_module(model, (torch.randn(3),)), model)


HARMLESS = [
    "self.count += 1",
    "self.count += 1; self.last = self.count // 10; f'{self.count:04d}'",
    "self.stats['calls'] += 1; type(self).shared += 1; calls += 1; TOTAL += 1",
    "self.log.append(x); seen.append(y.sum()); self.window.append(1)",
    "self.last = y.detach(); self.unset = x; self.box.shape = tuple(x.shape)",
    "self.last = y if self.last is None else self.last + y",
    "self.phase += 1; self.last = next(self.ticks)",
    "self.last = torch.arange(3.0).exp() if self.last is None else self.last; y = x * self.last",
    "if 3 not in self.stats: self.stats[3] = self.gain.detach().cos(); y = x * self.stats[3]",
    "if not self.ready: self.ready, self.count = True, 5; y = x * self.count",
    "self.table = self.table.to(x.dtype); y = x * self.table",
    "y = x + ramp(3)",
    "self.count = 4; y = x * self.count; self.count += 1",
    "random.seed(3); y = x * random.random()",
    "self.options.step += 1; self.bytes[0] += 1; self.tick(); self.note(x)",
    "self.eval(); y = torch.nn.functional.dropout(x, 0.5, self.training)",
]
# A first call makes this state, and the program starts it ahead.
LAZY = [
    "self.last = x if self.last is None else self.last + x; y = self.last * 2",
    "self.last = (torch.ones(3) if self.last is None else self.last) * 0.5 + x; y = self.last * 2",
    "if self.unset is None: self.unset = self.gain.detach().clone(); y = self.unset.mul_(x) + 1",
    "self.total = self.total + x; y = self.total * 2",
    "type(self).total = self.total + x; y = self.total * 2",
]
REFUSED = {
    "self.count += 1; y = x * self.count": "`count`",
    "self.count += 1; y = x * 3 if self.count > 1000 else y": "`count`",
    "self.count += 1; self.last = self.count // 100; y = x * (1, 2)[self.last > 0]": "`count`|`last`",
    "self.count += 1; y = x * 3 if isinstance(self.count, int) and self.count > 9 else y": "`count`",
    "self.ready = not self.ready; y = x * self.ready": "`ready`",
    "y = x * self.ready; self.ready = True": "`ready`",
    "self.stats['calls'] += 1; y = x.roll(self.stats['calls'] // 7)": "`stats.calls`",
    "type(self).shared += 1; y = x * (self.shared > 9)": "shared",
    "calls += 1; y = x * (calls > 9)": "calls",
    "TOTAL += 1; y = x * (TOTAL > 9)": "TOTAL",
    "self.log.append(1); y = x * (len(self.log) > 9)": "`log",
    "self.window.append(x); y = sum(self.window)": "`window",
    "self.box.shape = (self.box.shape[0] + 1,); y = x * (self.box.shape[0] > 9)": "`box.shape",
    "self.last = x if self.last is None else self.last; y = x - self.last": "`last`",
    "self.last = torch.randn(3) if self.last is None else self.last; y = x * self.last": "`last`",
    "self.last = x if self.last is None else torch.cat([self.last, x]); y = x * self.last.sum()": "`last`",
    "self.phase += 1; y = x + torch.tensor(self.phase)": "`phase",
    "y = x + torch.from_numpy(self.phase).add_(1)": "`phase`",
    "y = x * (next(self.ticks) > 9)": "`ticks`",
    "y = x * (self.tick() > 9)": "`tick`",
    "y = x * (self.pop() > 27)": "`pop",
    "self.options.step += 1; y = x * (self.options.step > 9)": "`options.step`",
    "self.local.n = getattr(self.local, 'n', 0) + 1; y = x * (self.local.n > 9)": "`local.n`",
    "self.mapping['n'] += 1; y = x * (self.mapping['n'] > 9)": "`mapping",
    "self.bytes[0] += 1; y = x * (self.bytes[0] > 9)": "`bytes",
    "self.floats[0] += 1; y = x * (self.floats[0] > 9)": "`floats",
    "y = x * (random.random() > 0.001)": "random",
    "y = x * (np.random.rand() > 0.001)": "numpy.random",
    "y = x * (self.rng.random() > 0.001)": "`rng",
}


@pytest.mark.parametrize(
    ("lower", "body"), [*itertools.product((exported, by_aot), HARMLESS), *zip([exported] * 9, LAZY)]
)
def test_state_that_one_graph_can_serve_is_accepted_in_silence(lower, body):
    assert_same_calls(lower(model := model_of(body)), model_of(body))
    assert_same_calls(model, model_of(body))


@pytest.mark.parametrize("lower", [exported, by_aot])
@pytest.mark.parametrize("body", REFUSED)
def test_state_that_reaches_a_later_call_is_refused_by_name(body, lower):
    with pytest.raises(refunc.UnsupportedWriteError, match=REFUSED[body]):
        lower(model := model_of(body))
    if "randn" not in body:
        assert_same_calls(model, model_of(body))


def test_what_nothing_reads_is_put_back_too():
    exported(model := model_of("; ".join(HARMLESS[:5])))
    assert (model.count, model.last, model.log, model.stats, model.shared) == (0, None, [], {"calls": 0}, 0)


def test_a_cache_out_of_sight_is_left_with_a_real_tensor():
    library = types.ModuleType("torch.library_code")
    exec("import torch\nTABLES = {}\ndef table(n): return TABLES.setdefault(n, torch.arange(n) / 2)", vars(library))
    model = module(lambda self, x: (x + library.table(3),))
    run = exported(model)
    torch.testing.assert_close(library.TABLES, {3: torch.arange(3) / 2})
    assert_same_calls(run, model)


def test_a_table_that_follows_a_dynamic_size_is_accepted():
    def forward(self, x):
        if self.table is None or self.table.size(0) < x.size(0):
            self.table = torch.arange(x.size(0)).sqrt()
        return x * self.table[: x.size(0)]

    model = module(forward, table=None)
    run = refunc.export(model, (torch.randn(3),), dynamic_shapes=({0: torch.export.Dim("length")},)).module()
    for x in (torch.randn(6), torch.randn(2), torch.randn(9)):
        torch.testing.assert_close(run(x), model(x))


@pytest.mark.parametrize("keep", [lambda n: n, lambda n: torch.full((), n), lambda n: torch.ones(n).sum()])
def test_a_dynamic_size_of_the_first_call_is_refused(keep):
    def forward(self, x):
        if self.first is None:
            self.first = keep(x.size(0))
        return (x * self.first,)

    model, x = module(forward, first=None), torch.randn(3)
    with pytest.raises(refunc.UnsupportedWriteError, match="`first`"):
        refunc.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("length")},))
    with pytest.raises(refunc.UnsupportedWriteError, match="`first`"):
        refunc.aot_export_module(model, (x,), dynamic_shapes=True)


@pytest.mark.parametrize("learns", [lambda x, y: sum(x[row] for row in range(x.size(0))), torch.dot])
def test_what_the_first_call_learns_of_the_sizes_is_no_difference(learns):
    def forward(self, x, y):
        self.count += 1
        return torch.arange(x.size(0)) * torch.arange(y.size(0)).sum() * learns(x, y)

    model, args = module(forward, count=0), (torch.randn(3), torch.randn(3))
    program = refunc.export(model, args, dynamic_shapes=({0: torch.export.Dim.AUTO},) * 2)
    torch.testing.assert_close(program.module()(*args), model(*args))


def test_a_count_beside_a_size_that_depends_on_the_data_is_accepted():
    body = "self.count += 1; n = (x > 0).sum().item(); torch._check(n >= 0); y = torch.zeros(n) + 1"
    assert_same_calls(exported(model_of(body)), model_of(body))


def test_a_dynamic_size_that_each_call_notes_anew_is_accepted():
    def forward(self, x):
        self.length, self.ramp = x.size(0), torch.arange(x.size(0))
        return (x * self.length + self.ramp,)

    model = module(forward, length=0, ramp=None)
    run = refunc.export(model, (torch.randn(3),), dynamic_shapes=({0: torch.export.Dim("length")},)).module()
    for x in (torch.randn(6), torch.randn(2)):
        torch.testing.assert_close(run(x), model(x))


@pytest.mark.parametrize("reads", [False, True])
def test_state_is_checked_where_torch_traces_the_model(reads):
    def forward(self, x):
        self.count += 1
        return torch.func.jvp(torch.sin, (x,), (x,))[1] * (self.count if reads else 2)

    model, x = module(forward, count=0), torch.randn(3)
    if reads:
        with pytest.raises(refunc.UnsupportedWriteError, match="`count`"):
            refunc.export(model, (x,))
    else:
        torch.testing.assert_close(refunc.export(model, (x,)).module()(x), x.cos() * x * 2)
    assert model.count == 0


@pytest.mark.parametrize("change", ["self.count = 2", "self.last = y"])
def test_python_state_that_another_method_reads_is_refused(change):
    model = model_of(change)
    type(model).other = lambda self, x: x * self.count + (0 if self.last is None else self.last)
    with pytest.raises(refunc.UnsupportedWriteError, match="`other` after `forward`"):
        refunc.export_methods(model, dict.fromkeys(("forward", "other"), (torch.randn(3),)))


def test_state_that_a_first_call_makes_is_refused_if_another_method_resets_it():
    model = model_of(LAZY[0])
    type(model).reset = lambda self: setattr(self, "last", None)
    with pytest.raises(refunc.UnsupportedWriteError, match="`reset` after `forward`"):
        refunc.export_methods(model, {"forward": (torch.randn(3),), "reset": ()})


class Accumulating(torch.nn.Linear):
    def __init__(self, has_gradients):
        torch.manual_seed(0)
        super().__init__(3, 1, bias=False)
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        self.weight.grad = torch.zeros_like(self.weight) if has_gradients else None

    def accumulate(self, x):
        self(x).square().sum().backward()
        return x * 1

    def apply_gradients(self, x):
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        return self(x).detach()


def test_gradients_pass_from_one_method_to_another_once_they_exist():
    examples = dict.fromkeys(("accumulate", "apply_gradients"), (torch.randn(3),))
    with pytest.raises(refunc.UnsupportedWriteError, match="Give each weight a gradient"):
        refunc.export_methods(Accumulating(False), examples)
    eager, programs = Accumulating(True), refunc.export_methods(Accumulating(True), examples)
    modules = {name: program.module() for name, program in programs.items()}
    for name in ["accumulate", "accumulate", "apply_gradients"] * 2:
        torch.testing.assert_close(modules[name](x := torch.randn(3)), getattr(eager, name)(x))


def test_a_number_from_a_view_of_written_state_is_not_fixed():
    def make():
        def forward(self, x):
            y = x * self.first.item()
            self.counts += 1
            return (y,)

        return module(forward, counts=(counts := torch.ones(2)), first=counts[0])

    assert_same_calls(exported(make()), make())
