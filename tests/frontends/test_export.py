"""`refunc.export`, and state that torch.export does not track."""

import types

import pytest
import torch
from oracle import assert_no_writes, assert_same_module, aten, module, ops, reloaded

import refunc


def test_plain_attribute_becomes_a_buffer_and_the_module_is_untouched():
    model = module(lambda self, x: x * self.calls.add_(1) * self.scale, calls=torch.zeros(1), scale=torch.ones(1))
    program = refunc.export(model, (torch.ones(2),))
    program.module()(torch.ones(2))
    assert program.graph_signature.buffers == ("calls",) and list(program.constants) == ["scale"]
    assert model.calls.item() == 0 and not list(model.buffers())


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_assigned_plain_attribute_becomes_a_buffer():
    def forward(self, x):
        self.total, self.last = self.total + x, x * 2
        return self.total * 2

    model, args = module(forward, total=(total := torch.zeros(3)), last=torch.zeros(5)), (torch.randn(3),)
    program = refunc.export(model, args)
    assert list(program.graph_signature.buffers_to_mutate.values()) == ["total"]
    assert vars(model)["total"] is total and not model.state_dict() and not model._forward_hooks
    exported = program.module()
    for _ in range(3):
        torch.testing.assert_close(exported(*args), model(*args))


def test_tensor_deep_inside_an_object_is_state_too_and_is_left_as_it_was():
    cache = types.SimpleNamespace(layers=[types.SimpleNamespace(length=torch.zeros(()))])
    model, args = module(lambda self, x: x * self.cache.layers[0].length.add_(1), cache=cache), (torch.randn(3),)
    exported = refunc.export(model, args).module()
    assert cache.layers[0].length == 0
    for _ in range(3):
        torch.testing.assert_close(exported(*args), model(*args))


@pytest.mark.parametrize("shapes", [None, ({0: torch.export.Dim("rows")},)])
def test_inactive_dropout_of_a_slice_is_reshaped_by_a_copy(shapes):
    def forward(self, x):
        y = x.sin().relu_()
        return torch.dropout(y[:, :2], 0.5, False).reshape(-1).add_(1), y

    model = module(forward)
    program = refunc.export(model, (torch.randn(3, 4),), dynamic_shapes=shapes)
    assert_no_writes(program)
    assert_same_module(model, program, (torch.randn(5 if shapes else 3, 4),))


def assert_calls_agree(build, calls=3, **options):
    model, eager = build(), build()
    program = refunc.export(model, (torch.randn(3),), **options)
    assert_no_writes(program)
    refunc.compare(model, program, (torch.randn(3),))
    for exported in (program.module(), reloaded(refunc.export(model, (torch.randn(3),), **options)).module()):
        eager = build()
        for _ in range(calls):
            x = torch.randn(3)
            torch.testing.assert_close(exported(x), eager(x))
    return program


def swaps(self, x):
    self.a, self.b = self.b.add_(x), self.a
    return self.a - self.b


def remembers(self, x):
    change, self.a = x - self.a, x
    return change


def returns_the_old_value(self, x):
    old, self.a = self.a, x * 2
    return old


def accumulates(self, x):
    self.a += 1
    self.a = self.a + x
    return self.a


@pytest.mark.filterwarnings("ignore:The tensor attribute", "error::refunc.RefuncWarning")
@pytest.mark.parametrize("forward", [swaps, remembers, returns_the_old_value, accumulates])
@pytest.mark.parametrize("home", ["buffer", "buffer of a child", "attribute", "object"])
def test_an_assignment_is_carried_to_the_next_call(forward, home):
    def build():
        state = {"a": torch.ones(3), "b": torch.zeros(3)}
        return {
            "buffer": lambda: module(forward, state),
            "buffer of a child": lambda: module(lambda self, x: self.inner(x), inner=module(forward, state)),
            "attribute": lambda: module(forward, **state),
            "object": lambda: module(lambda self, x: forward(self.all[0], x), all=[types.SimpleNamespace(**state)]),
        }[home]()

    name = {"buffer of a child": "inner.a", "object": "all.0.a"}.get(home, "a")
    assert name in assert_calls_agree(build).graph_signature.buffers_to_mutate.values()


def test_a_number_taken_from_written_state_is_not_fixed():
    def forward(self, x):
        y = x * self.cache.length.item()
        self.cache.length.add_(1)
        return y

    assert_calls_agree(lambda: module(forward, cache=types.SimpleNamespace(length=torch.ones((), dtype=torch.long))))


@pytest.mark.parametrize("strict", [False, True])
def test_a_tensor_inside_an_object_is_named_by_its_path(strict):
    def build():
        cache = Cache({"first": Cache(torch.zeros(3))})
        return module(lambda self, x: self.cache.keys["first"].keys.add_(x) * 2, cache=cache)

    assert assert_calls_agree(build, strict=strict).graph_signature.buffers == ("cache.keys.first.keys",)


class Cache:
    __slots__ = ("keys", "seen")

    def __init__(self, keys):
        self.keys, self.seen = keys, 0


def test_a_write_through_data_is_a_write():
    assert_calls_agree(lambda: module(lambda self, x: self.a.data.mul_(0.5).add_(x) * self.a, {"a": torch.ones(3)}))


def joins(self, x):
    self.a.add_(x)
    self.b = self.a
    return x + 1


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (joins, "come to share"),
        (lambda self, x: setattr(self, "b", self.b + x) or self.tied * x, "no longer share"),
        (lambda self, x: setattr(self, "a", torch.cat([self.a, x])) or x + 1, "another shape"),
        (lambda self, x: setattr(self.a, "data", x * 2) or x + self.a, r"`\.data`"),
    ],
)
def test_an_assignment_that_no_copy_stands_for_is_refused(forward, reason):
    state = {"a": torch.ones(3), "b": (b := torch.zeros(3)), "tied": b, "unset": None}
    model = module(forward, state)
    with pytest.raises(refunc.UnsupportedWriteError, match=reason):
        refunc.export(model, (torch.randn(3),))
    assert all(getattr(model, name) is tensor for name, tensor in state.items())


ENTRY_POINTS = {"export": refunc.export, "aot_export_module": refunc.aot_export_module}


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_a_failure_leaves_the_grad_mode_and_a_child_with_two_names(entry):
    def forward(self, x):
        self.second(self.first(x)).relu_()
        torch.set_grad_enabled(False)
        raise ValueError("boom")

    model = module(forward, first=(layer := torch.nn.Linear(2, 2)), second=layer)
    weight = layer.weight
    with pytest.raises(refunc.RefuncError, match="boom"):
        ENTRY_POINTS[entry](model, (torch.ones(2),), **({} if entry == "export" else {"pre_dispatch": True}))
    assert torch.is_grad_enabled() and layer.weight is weight


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_an_observer_is_refused_until_it_has_sized_its_buffers(entry):
    from torch.ao.quantization.fake_quantize import default_fused_per_channel_wt_fake_quant

    model = module(lambda self, x: (self.observer(x),), observer=default_fused_per_channel_wt_fake_quant())
    x = torch.randn(4, 3)
    with pytest.raises(refunc.UnsupportedWriteError, match="Run the model once"):
        ENTRY_POINTS[entry](model, (x,))
    model(x)
    if entry == "export":
        refunc.compare(model, refunc.export(model, (x,)), (x * 3,))


def test_preserved_signatures_can_be_unflattened():
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU(inplace=True)), torch.randn(2, 3)
    program = refunc.export(model, (x,), preserve_module_call_signature=("0",))
    torch.testing.assert_close(torch.export.unflatten(program)(x), model(x))
    assert [entry.fqn for entry in program.module_call_graph if entry.signature] == ["", "0"]


def test_a_kept_write_does_not_reach_the_model():
    model = module(lambda self, x: self.total.add_(x).sin().mul_(2), total=torch.zeros(3))
    program = refunc.export(model, (torch.ones(3),), keep=[aten.add_])
    assert "add_" in ops(program) and "mul_" not in ops(program)
    refunc.compare(model, program, (torch.ones(3),))
    program.module()(torch.ones(3))
    assert not model.total.any()


@pytest.mark.parametrize("guard", [torch.enable_grad, torch.no_grad])
def test_a_write_that_torch_performed_while_tracing_is_named(guard):
    def forward(self, x):
        with guard():
            return self.steps.add_(1) + self.total.add_(x)

    model = module(forward, steps=torch.zeros(()), total=torch.zeros(3))
    program = torch.export.export(model, (torch.ones(3),))
    assert model.steps == 1 and not model.total.any()
    with pytest.warns(refunc.RefuncWarning, match=r"writes to `steps`, which.*refunc\.export"):
        refunc.passes.Refunctionalize()(program)


def test_a_buffer_that_an_object_holds_too_is_one_buffer():
    def build():
        keys = torch.zeros(3)
        return module(lambda self, x: self.cache.keys.add_(x) * 2, {"first_keys": keys}, cache=Cache(keys))

    program = assert_calls_agree(build)
    assert program.graph_signature.buffers == ("first_keys",) and not program.constants


def test_a_strict_export_does_not_forget_state_in_silence():
    def counts(self, x):
        self.calls += 1
        return x * self.calls

    with pytest.raises(refunc.UnsupportedWriteError, match="assigns `a`, which a strict export forgets"):
        refunc.export(module(remembers, {"a": torch.ones(3)}), (torch.ones(3),), strict=True)
    with pytest.raises(refunc.UnsupportedWriteError, match="`calls`"):
        refunc.export(module(counts, calls=0), (torch.ones(3),), strict=True)


def test_an_assignment_costs_no_node():
    model = module(lambda self, x: setattr(self, "a", self.a + x) or self.a * 2, {"a": torch.ones(3)})
    assert ops(refunc.export(model, (torch.ones(3),))) == ["add", "mul"]


def test_aot_export_module_refuses_a_plain_tensor_and_leaves_its_data():
    model = module(lambda self, x: (x * self.calls.add_(1),), calls=torch.zeros(()))
    with pytest.raises(refunc.RefuncError, match="Register it as a buffer"):
        refunc.aot_export_module(model, (torch.ones(3),))
    assert model.calls == 0
