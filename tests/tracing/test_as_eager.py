"""The model cannot tell that it is traced, or it is refused."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from oracle import assert_same_module, module, ops, reloaded
from torch import nn

import refunc

randn = torch.randn


class Tagged(torch.Tensor):
    """With torch's own `__torch_function__`, so that results have the class too."""


class Marked(nn.Parameter):
    pass


def model_with(forward):
    layers = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
    model = module(forward, {"start": torch.ones(3)}, layers=layers, head=layers[1], gain=Marked(randn(3)))
    model.gain.scale, model.by_weight = 4.0, {layers[0].weight: 3.0}
    return model


QUESTIONS = {
    "class of a weight": lambda self, x: type(self.head.weight) is nn.Parameter and isinstance(self.gain, Marked),
    "class of a result": lambda self, x: type(x) is type(x * self.gain) is type(self.start) is torch.Tensor,
    "identity of a module": lambda self, x: self.layers[1] is self.head,
    "identity after a no-op": lambda self, x: self.gain.float() is self.gain and x.contiguous() is x,
    "attribute of a weight": lambda self, x: getattr(self.gain, "scale", 1.0),
    "lookup by a weight": lambda self, x: self.by_weight.get(self.layers[0].weight, 1.0),
    "gradient": lambda self, x: self.gain.grad is None,
    "requires_grad": lambda self, x: sum(2**i * t.requires_grad for i, t in enumerate(results_of_each_kind(self, x))),
    "is_leaf": lambda self, x: (x * 2).is_leaf + 2 * (x * self.gain).is_leaf,
    "grad_fn": lambda self, x: (x * 2).grad_fn is None and (x * self.gain).grad_fn is not None,
    "base": lambda self, x: (y := x * 2)[0]._base is y,
    "version": lambda self, x: (x * 2).add_(1)._version,
    "text of a constant": lambda self, x: float(f"{torch.tensor(2.26):.1f}") + len(str(torch.ones(2))),
    "seed": lambda self, x: torch.initial_seed(),
}


def results_of_each_kind(self, x):
    y, filled = x * self.gain, torch.zeros(3)
    filled[0] = y[0]
    with torch.no_grad():
        untracked = y * 2
    return x, y, y.detach(), y > 0, torch.ones_like(y), y.double(), untracked, filled, self.gain.t()


@pytest.mark.parametrize("name", QUESTIONS)
def test_the_model_gets_eagers_answer(name):
    model, x = model_with(lambda self, x: x * (1.0 + QUESTIONS[name](self, x))), randn(3)
    torch.testing.assert_close(refunc.export(model, (x,)).module()(x), model(x))


@pytest.mark.parametrize("make", [lambda x: x.as_subclass(Tagged), nn.Parameter])
def test_an_argument_keeps_its_class(make):
    def forward(self, x):
        return x + isinstance(x, Tagged | nn.Parameter) + 2 * isinstance(x.sin(), Tagged) + 4 * hasattr(x, "note")

    model, x = module(forward), make(randn(3))
    x.note = "kept"
    torch.testing.assert_close(refunc.export(model, (x,)).module()(x).tolist(), model(x).tolist())


def test_the_callers_autocast_is_part_of_the_program():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.LayerNorm(3), nn.Linear(3, 2)), randn(2, 3)
    with torch.autocast("cpu", torch.bfloat16):
        program, expected = refunc.export(model, (x,)), model(x)
    for form in (program, reloaded(program), refunc.run_decompositions(program)):
        torch.testing.assert_close(form.module()(x), expected)


def in_double(self, x):
    torch.set_default_dtype(torch.float64)
    ramp = torch.linspace(0, 1, 3) + torch.tensor(0.1)
    torch.set_default_dtype(torch.float32)
    return x + ramp + torch.linspace(0, 1, 3)


def reuses_an_array(self, x):
    offsets = np.zeros(3, np.float32)
    x = x + torch.from_numpy(offsets)
    offsets += 1
    return x * torch.tensor(offsets)


def falls_back_from_a_view(self, x):
    try:
        return x.expand(2, 3).view(6) * 1
    except (RuntimeError, ValueError):
        return x.repeat(2)


@pytest.mark.parametrize("forward", [in_double, reuses_an_array, falls_back_from_a_view])
def test_program_equals_eager(forward):
    assert_same_module(model := module(forward), refunc.export(model, (randn(3),)), (randn(3),))


def catching(read):
    def forward(self, x):
        try:
            return x * read(x)
        except Exception:
            return x * 1

    return forward


def changes_an_array_in_use(self, x):
    shared = torch.from_numpy(offsets := np.zeros(3, np.float32))
    offsets += 1
    return x + shared


def rewinds(self, x):
    with torch.random.fork_rng(devices=[]):
        return x + randn(3)


def divides_in_double(self, x):
    torch.set_default_dtype(torch.float64)
    return x + torch.arange(3) / 7


REFUSED = {
    "a caught branch": (catching(lambda x: 2 if x.max() > 1 else 3), "catches an error"),
    "a caught branch on a number": (catching(lambda x: 2 if x.max().item() > 1 else 3), "catches an error"),
    "a caught array": (catching(lambda x: float(x.numpy().sum())), "catches an error"),
    "an array in use": (changes_an_array_in_use, "changes an array"),
    "a seed": (lambda self, x: x + (torch.manual_seed(0), randn(3))[1], "seeds or rewinds"),
    "a seed for later": (lambda self, x: (x + randn(3), torch.manual_seed(5))[0], "seeds or rewinds"),
    "a rewind": (rewinds, "seeds or rewinds"),
    "its own seed": (lambda self, x: x + randn(3, generator=self.source.manual_seed(3)), "seeds or rewinds"),
    "a new generator": (lambda self, x: x + randn(3, generator=torch.Generator()), "makes a generator"),
    "a default dtype": (divides_in_double, "default dtype"),
    "a resized buffer": (lambda self, x: self.scratch.resize_(3).copy_(x) * 2, "full size"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_names_the_cause_and_changes_nothing(name):
    forward, cause = REFUSED[name]
    model, x = module(forward, {"scratch": torch.empty(0)}, source=torch.Generator().manual_seed(3)), randn(3)
    torch.manual_seed(0)
    states = torch.get_rng_state(), model.source.get_state()
    with pytest.raises(refunc.RefuncError, match=cause):
        refunc.export(model, (x,))
    torch.testing.assert_close((torch.get_rng_state(), model.source.get_state()), states)
    assert torch.get_default_dtype() is torch.float32 and model.scratch.numel() == 0


def test_a_generator_of_the_models_own_is_the_programs_state():
    def forward(self, x):
        self.calls += 1
        return x + randn(3, generator=self.source)

    model = module(forward, source=torch.Generator().manual_seed(3), calls=0)
    assert_same_module(model, refunc.export(model, (randn(3),)), (randn(3),), (randn(3),))


class Round(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


class Replace(torch.autograd.Function):
    forward = staticmethod(lambda ctx, value, path: value)
    backward = staticmethod(lambda ctx, grad: (None, grad))


class Step(torch.autograd.Function):
    backward = staticmethod(lambda ctx, grad: grad)

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.copy_(x > 0)


def hooked(y):
    y.register_hook(torch.neg)
    return y * 2


CUSTOM = {
    "a result": Round.apply,
    "written afterwards": lambda y: Round.apply(y).add_(1) + y,
    "written in part": lambda y: Round.apply(y).index_fill_(0, torch.tensor(0), 1).t().add_(1),
    "twice": lambda y: Round.apply(Round.apply(y)),
    "its argument": lambda y: Reverse.apply(y) * 2,
    "another's gradient": lambda y: Replace.apply(y.detach().floor(), y),
    "in place": lambda y: Step.apply(y) * 2,
    "a hook": hooked,
}


@pytest.mark.parametrize("name", CUSTOM)
def test_a_custom_gradient_is_never_silently_lost(name):
    model, x = module(lambda self, x: CUSTOM[name](self.layer(x)), layer=nn.Linear(3, 3)), randn(2, 3)
    program = refunc.export(model, (x,))
    for form in (program, reloaded(program)):
        torch.testing.assert_close(result := form.module()(x), model(x))
        with pytest.raises(refunc.RefuncError, match="cannot be differentiated"):
            result.sum().backward()
    for lowered in (program.run_decompositions(), refunc.run_decompositions(program, for_runtime=True)):
        torch.testing.assert_close(lowered.module()(x), model(x))
        assert "custom_gradient" not in ops(lowered)


def noisy(self, x):
    return self.custom(self.layer(x)) * randn((), generator=self.source) + self.layer.bias[0]


def with_backward_hook():
    layer = nn.Linear(3, 3)
    layer.register_full_backward_hook(lambda _, gradients, __: (-gradients[0],))
    return layer


@pytest.mark.parametrize("custom", [*CUSTOM.values(), with_backward_hook()], ids=[*CUSTOM, "a module's hook"])
def test_a_custom_gradient_is_not_lost_where_torch_traces(custom):
    model = module(noisy, layer=nn.Linear(3, 3), custom=custom, source=torch.Generator().manual_seed(3))
    torch.testing.assert_close(result := refunc.export(model, (x := randn(2, 3),)).module()(x), model(x))
    with pytest.raises(refunc.RefuncError, match="cannot be differentiated"):
        result.sum().backward()


def test_a_custom_gradient_is_not_lost_in_a_strict_export():
    model, x = (
        module(lambda self, x: (y := Round.apply(self.layer(x)) + self.layer.bias, y, 3), layer=nn.Linear(3, 3)),
        randn(2, 3),
    )
    torch.testing.assert_close(results := reloaded(refunc.export(model, (x,), strict=True)).module()(x), model(x))
    with pytest.raises(refunc.RefuncError, match="the backward of Round"):
        results[0].sum().backward()


def test_a_function_that_no_gradient_passes_leaves_no_mark():
    def forward(self, x):
        with torch.no_grad():
            frozen = Round.apply(self.layer(x))
        return self.layer(Round.apply(x)) + frozen

    assert "custom_gradient" not in ops(refunc.export(module(forward, layer=nn.Linear(3, 3)), (randn(2, 3),)))


def test_a_weight_that_forward_freezes_gets_no_gradient():
    def forward(self, x):
        y = x * self.gain
        self.gain.requires_grad_(False)
        y = y * self.gain
        self.gain.requires_grad_(True)
        return y + self.gain

    model, x = module(forward, gain=nn.Parameter(randn(3))), randn(3)
    run = refunc.export(model, (x,)).module()
    torch.testing.assert_close(*(torch.autograd.grad(candidate(x).sum(), candidate.gain) for candidate in (run, model)))


@dataclasses.dataclass
class Cache:
    keys: list


torch.export.register_dataclass(Cache, serialized_type_name="tests.Cache")


def extends(self, x, cache):
    cache.keys[0] = torch.cat([cache.keys[0], x])
    return cache.keys[0].sum(), cache


def test_a_cache_that_is_updated_and_returned_is_exported():
    model, args = module(extends), (randn(3), Cache([randn(2)]))
    total, cache = refunc.export(model, args).module()(*args)
    expected = model(*copy.deepcopy(args))
    torch.testing.assert_close((total, cache.keys, args[1].keys[0].numel()), (expected[0], expected[1].keys, 2))


def test_a_cache_that_is_updated_and_not_returned_is_refused():
    with pytest.raises(refunc.RefuncError, match="one of its arguments"):
        refunc.export(module(lambda self, *args: extends(self, *args)[0]), (randn(3), Cache([randn(2)])))


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: (x * (x.data_ptr() == x.sin().data_ptr()),), "memory"),
        (lambda self, x: (x + randn(3, generator=torch.Generator().manual_seed(1)),), "makes a generator"),
    ],
)
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_aot_export_module_refuses_an_address_and_a_new_generator(forward, cause, pre_dispatch):
    with pytest.raises(refunc.RefuncError, match=cause):
        refunc.aot_export_module(module(forward), (randn(3),), pre_dispatch=pre_dispatch)
