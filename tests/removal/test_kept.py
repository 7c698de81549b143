"""`keep=`: chosen writes stay in place and in order."""

import pytest
import torch
from oracle import assert_refused, assert_same_call, assert_same_module, aten, module, ops, trace

import refunc

KEEP = [aten.index_copy_]


def update(cache, x):
    return cache.index_copy_(0, torch.arange(1), x[None])


def kept(program, *args, keep=KEEP):
    result = refunc.functionalize(trace(program, *args), keep=keep)
    assert_same_call(program, result, args)
    refunc.verify(result, keep=keep)
    assert refunc.functionalize(result, keep=keep).code == result.code
    return [name for name in ops(result) if name.endswith("_")]


@pytest.mark.parametrize("keep", [KEEP, [aten.index_copy_.default], lambda node: "index" in node.name])
def test_only_the_chosen_write_stays(keep):
    assert kept(lambda c, x: update(c, x.sin().relu_()).sum(), torch.zeros(3, 2), torch.randn(2), keep=keep) == [
        "index_copy_"
    ]


def test_another_write_to_the_storage_becomes_a_functional_op_and_a_copy():
    def program(cache, x):
        row = cache[0].add_(1)
        update(cache, x)
        return row.mul_(2) + 1

    assert kept(program, torch.zeros(3, 2), torch.randn(2)) == ["copy_", "index_copy_", "copy_"]


def test_copy_of_kept_state_is_taken_before_it_changes():
    def program(cache, x):
        before = torch.empty(3, 2).copy_(cache)
        update(cache, x)
        return before * 2

    assert kept(program, torch.zeros(3, 2), torch.randn(2)) == ["index_copy_"]


def test_kept_write_in_a_region_beside_state_that_is_declared():
    def forward(self, x):
        with torch.no_grad():
            update(self.cache, x)
            self.cache.mul_(2)
        self.calls.add_(1)
        return self.cache * self.calls

    def build():
        return module(forward, {"cache": torch.ones(3, 2), "calls": torch.zeros(())})

    result = refunc.functionalize(torch.export.export(build(), (torch.ones(2),)), keep=KEEP)
    assert list(result.graph_signature.buffers_to_mutate.values()) == ["calls"]
    assert [name for name in ops(result) if name.endswith("_")] == ["index_copy_", "copy_"]
    assert_same_module(build(), result, (torch.randn(2),), (torch.randn(2),))


def test_change_of_shape_beside_a_kept_write_is_refused():
    assert_refused(trace(lambda x: update(x * 1, x[0]).t_(), torch.ones(2, 2)), "Add it to `keep`", keep=KEEP)


@pytest.mark.parametrize("keep", ["index_copy_", [3], 3])
def test_something_that_is_no_selection(keep):
    assert_refused(trace(torch.sin, torch.ones(2)), "`keep`", keep=keep)


def test_a_kept_write_into_a_tensor_literal():
    model, x = module(lambda self, x: update(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), x).sum(1)), torch.randn(2)
    program = refunc.export(model, (x,), keep=KEEP)
    assert [name for name in ops(program) if name.endswith("_")] == ["index_copy_"]
    assert_same_module(model, program, (x,), (x + 1,))
