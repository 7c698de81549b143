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


def test_a_decoder_with_a_static_cache_generates_as_eager_and_allocates_no_cache():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=99)
    model = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.cache = model, transformers.StaticCache(config=config, max_cache_len=1024)
            self.cache.early_initialization(1, config.n_head, config.n_embd // config.n_head, model.dtype, "cpu")

        def forward(self, token):
            return self.model(input_ids=token, past_key_values=self.cache, use_cache=True).logits

    def generate(step):
        tokens = [token]
        for _ in range(32):
            tokens.append(step(tokens[-1]).argmax(-1))
        return torch.cat(tokens).tolist()

    table = torch.export.default_decompositions()
    table.pop(torch.ops.aten.scaled_dot_product_attention.default)
    one_cache, token = 1024 * config.n_embd * 4, torch.tensor([[5]])
    lowered = refunc.run_decompositions(refunc.export(Step(), (token,)), table)
    step = refunc.reinplace(lowered).module()
    assert generate(step) == generate(Step())
    assert allocated(lowered.module(), token).largest >= one_cache
    assert allocated(step, token).largest < one_cache / 4
