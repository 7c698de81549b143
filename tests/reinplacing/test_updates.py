"""Each in-place form does what its twin does, on torch's own sample inputs."""

import itertools

import pytest
import torch
from oracle import assert_same_call, assert_same_module, aten, copies, module, ops, reloaded, trace
from torch.testing._internal.common_methods_invocations import op_db

import refunc
from refunc.reinplacing.updates import in_place_form


def test_in_place_forms():
    assert in_place_form(aten.add.Tensor) is aten.add_.Tensor
    assert in_place_form(aten.__and__.Tensor) is aten.__iand__.Tensor
    assert in_place_form(aten.polygamma.default) is aten.polygamma_.default
    for op in (aten.t.default, aten.dropout.default, aten.bernoulli.default, aten.pow.Scalar, aten.mm.default):
        assert in_place_form(op) is None


def updating(info, sample):
    return lambda state: state.copy_(info.op(state, *sample.args, **sample.kwargs))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_update_of_state_equals_its_functional_form():
    written = set()
    for info in (info for info in op_db if info.inplace_variant and torch.float32 in info.supported_dtypes("cpu")):
        for sample in itertools.islice(info.sample_inputs("cpu", torch.float32), 1, 2):
            step = updating(info, sample)
            expected, actual = copies(sample.input), copies(sample.input)
            try:
                graph = trace(step, sample.input)
                torch.manual_seed(0)
                graph(expected)
            except (RuntimeError, AttributeError, AssertionError):  # The result has another shape, or does not trace.
                continue
            back = refunc.reinplace(graph)
            torch.manual_seed(0)
            back(actual)
            torch.testing.assert_close(
                actual, expected, equal_nan=True, msg=lambda text, info=info: f"{info.name}: {text}"
            )
            written |= {name for name in ops(back) if name.endswith("_")}
    assert len(written) > 80


ADAM = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8, "amsgrad": False, "maximize": False}
SGD = {"weight_decay": 0.1, "momentum": 0.9, "lr": 0.1, "dampening": 0.0, "nesterov": False, "maximize": False}


def fused_adam(a, b, *state):
    steps = [torch.ones(()), torch.ones(())]
    aten._fused_adam_([a, b], [a.sin(), b.cos()], state[:2], state[2:], [], steps, **ADAM)
    return a.sum() + b.sum()


def fused_sgd(*state, op=aten._fused_sgd_):
    return op(state[:2], state[2:4], state[4:], is_first_step=False, **SGD)


def optimizer_state():
    return [tensor for _ in range(3) for tensor in (torch.rand(3, 4), torch.rand(5, 2).t())]


@pytest.mark.parametrize("step", [fused_adam, fused_sgd])
def test_a_fused_optimizer_updates_all_its_lists(step):
    args = optimizer_state()
    back = refunc.reinplace(refunc.functionalize(trace(step, *args)))
    assert [name for name in ops(back) if name.endswith("_")] == [f"_{step.__name__}_"]
    assert_same_call(step, back, args)


def test_a_fused_optimizer_in_a_program():
    def forward(self, x):
        with torch.no_grad():
            return fused_adam(*self.buffers()) * x

    model, x = module(forward, {f"state_{i}": tensor for i, tensor in enumerate(optimizer_state())}), torch.randn(3)
    back = reloaded(refunc.reinplace(refunc.run_decompositions(refunc.export(model, (x,)), {})))
    assert "_fused_adam_" in ops(back) and not back.graph_signature.buffers_to_mutate
    assert_same_module(model, back, (x,), (x + 1,))


def reads_an_old_value(*state):
    new = [result for results in fused_sgd(*state, op=aten._fused_sgd) for result in results]
    change = new[5] - state[5]
    for old, value in zip(state, new):
        old.copy_(value)
    return change


def forgets_a_list(*state):
    for old, new in zip(state, fused_sgd(*state, op=aten._fused_sgd)[0]):
        old.copy_(new)


def swaps_two_lists(*state):
    first, second, third = fused_sgd(*state, op=aten._fused_sgd)
    for old, new in zip(state, (*first, *third, *second)):
        old.copy_(new)


def has_gaps(*wide):
    state = [tensor[:, ::2] for tensor in wide]
    for old, new in zip(state, (result for results in fused_sgd(*state, op=aten._fused_sgd) for result in results)):
        old.copy_(new)


@pytest.mark.parametrize("step", [reads_an_old_value, forgets_a_list, swaps_two_lists, has_gaps])
def test_a_fused_optimizer_keeps_its_copies(step):
    args = [torch.rand(3, 4) for _ in range(6)]
    back = refunc.reinplace(refunc.functionalize(trace(step, *args)))
    assert "_fused_sgd" in ops(back)
    assert_same_call(step, back, args)
