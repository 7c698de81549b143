"""Models with large state: eager's answers, with no copy of the state."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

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


@pytest.mark.parametrize("name", ["kv_custom_op", "stacked_custom_op"])
def test_keeping_the_cache_op_is_enough(name):
    eager, args = WORKLOADS[name]()
    kept = reloaded(refunc.export(eager, args, keep=[torch.ops.workloads.update_cache])).module()
    assert_same_module(eager, kept, args, args, rtol=1e-4, atol=1e-4)
    assert allocated(kept, *args).peak <= allocated(eager, *args).peak + 2**20


@pytest.mark.parametrize("name", ["cache_only_stacked", "stacked_slice", "stacked_custom_op", "embedding"])
def test_what_torch_lowered_loses_its_copies_too(name):
    eager, args = WORKLOADS[name]()
    table = torch.export.default_decompositions()
    table.pop(torch.ops.aten.scaled_dot_product_attention.default)  # Its expansion scales a copy of the keys.
    back = refunc.reinplace(torch.export.export(WORKLOADS[name]()[0], args).run_decompositions(table)).module()
    assert_same_module(eager, back, args, args, rtol=1e-4, atol=1e-4)
    assert allocated(back, *args).largest < 2**20


def test_the_decoder_of_the_notes_allocates_no_cache(monkeypatch):
    """With REFUNC_PRETRAINED=1 it downloads the model that the notes name. Otherwise a small one stands in."""
    transformers = pytest.importorskip("transformers")
    if not os.environ.get("REFUNC_PRETRAINED"):
        torch.manual_seed(0)
        small = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=99))
        tokens = SimpleNamespace(input_ids=[5, 7, 11])
        monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda name: small)
        monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: lambda text: tokens)
    notes = (Path(__file__).parents[2] / "notes" / "reinplace.md").read_text(encoding="utf-8")
    exec(re.search(r"^```py\n(.*?)^```", notes, re.M | re.S)[1], example := {})
    one_cache, token = 1024 * example["model"].config.n_embd * 4, torch.tensor([[1]])
    assert allocated(example["lowered"].module(), token).largest >= one_cache
    assert allocated(example["step"], token).largest < one_cache / 4
