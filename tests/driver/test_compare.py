"""`compare`."""

import concurrent.futures
import time

import pytest
import torch
from cases import two_writes
from oracle import aten, module

import refunc


@pytest.mark.parametrize(
    ("candidate", "match"),
    [
        (lambda x: x * 2.001, "output 0"),
        (lambda x: (x * 2).double(), "dtype"),
        (lambda x: (x.t() * 2).contiguous().t(), "strides"),
        (lambda x: x.mul_(2).clone(), "input 0"),
        (lambda x: (x * 2, x), "2 outputs"),
        (lambda x: x.view(7), "candidate fails"),
    ],
)
def test_compare_names_the_first_difference(candidate, match):
    with pytest.raises(refunc.MismatchError, match=match):
        refunc.compare(lambda x: x * 2, candidate, (torch.randn(2, 3),))


def test_compare_sees_a_buffer_and_touches_nothing():
    program = two_writes.exported()
    eager, x = module(two_writes.forward, {"total": torch.zeros(())}), torch.ones(2, 3)
    rng = torch.get_rng_state()
    refunc.compare(eager, refunc.functionalize(program), (x,))
    refunc.compare(lambda x: x.uniform_(), lambda x: x.copy_(aten.uniform(x)), (x,))
    with pytest.raises(refunc.MismatchError, match="buffer `total`"):
        refunc.compare(module(two_writes.forward, {"total": torch.ones(())}), program, (x,))
    assert eager.total == program.state_dict["total"] == 0 and x.eq(1).all()
    assert torch.equal(rng, torch.get_rng_state())


def test_compare_keeps_inputs_aliased():
    base = torch.zeros(3)
    with pytest.raises(refunc.MismatchError):
        refunc.compare(lambda a, b: (a.add_(1), b * 1)[1], lambda a, b: (b * 1, a.add_(1))[0], (base, base[1:]))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_half_precision_complex_outputs_are_compared():
    refunc.compare(torch.Tensor.chalf, torch.Tensor.chalf, (torch.ones(2),))
    with pytest.raises(refunc.MismatchError):
        refunc.compare(torch.Tensor.chalf, lambda x: (x * 2).chalf(), (torch.ones(2),))


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (lambda x: {"a": x, "b": -x}, lambda x: {"b": x, "a": -x}),
        (lambda x: {"a": x}, lambda x: {"b": x}),
        (lambda x: ((x, x), x), lambda x: (x, (x, x))),
        (lambda x: {"a": x, "b": x}, lambda x: (x, x)),
    ],
)
def test_another_structure_is_a_mismatch(reference, candidate):
    with pytest.raises(refunc.MismatchError, match="output"):
        refunc.compare(reference, candidate, (torch.ones(2),))


def test_keys_may_come_in_any_order_and_a_graph_may_be_flat():
    def reference(x):
        return {"a": x + 1, "b": -x}

    refunc.compare(reference, lambda x: {"b": -x, "a": x + 1}, (torch.ones(2),))
    refunc.compare(reference, torch.fx.symbolic_trace(lambda x: (x + 1, -x)), (torch.ones(2),))


def test_threads_take_turns_with_the_generator():
    def slow(x):
        time.sleep(0.01)
        return torch.rand_like(x)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: refunc.compare(slow, slow, (torch.ones(2),)), range(12)))
    assert not torch.are_deterministic_algorithms_enabled()
