"""Models with large state: eager's answers, with no copy of the state."""

import pytest
import torch
from cases.stateful import WORKLOADS, allocated
from oracle import assert_same_module, reloaded

import refunc


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_takes_no_more_memory_than_eager(name):
    eager, args = WORKLOADS[name]()
    back = reloaded(refunc.reinplace(refunc.export(eager, args))).module()
    assert_same_module(eager, back, args, args, rtol=1e-4, atol=1e-4)
    assert allocated(back, *args).peak <= allocated(eager, *args).peak + 2**20


@pytest.mark.parametrize("name", ["cache_only_stacked", "stacked_slice", "stacked_custom_op", "embedding"])
def test_what_torch_lowered_loses_its_copies_too(name):
    eager, args = WORKLOADS[name]()
    table = torch.export.default_decompositions()
    table.pop(torch.ops.aten.scaled_dot_product_attention.default)  # Its expansion scales a copy of the keys.
    back = refunc.reinplace(torch.export.export(WORKLOADS[name]()[0], args).run_decompositions(table)).module()
    assert_same_module(eager, back, args, args, rtol=1e-4, atol=1e-4)
    assert allocated(back, *args).largest < 2**20
