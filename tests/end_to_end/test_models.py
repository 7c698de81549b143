"""Whole models."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import transformers
from cases import workloads
from cases.decoder import Decoder
from oracle import assert_no_writes, assert_same_module, module, ops, run_aot
from torch import nn
from torch.export import Dim

import refunc


def pretrained(name, kind):
    model = kind.from_pretrained(name, attn_implementation="sdpa", dtype=torch.float32).eval()
    return module(
        lambda self, ids: self.model(input_ids=ids, **({"use_cache": False} if "gpt" in name else {})).logits,
        model=model,
    ), (torch.randint(1000, (1, 12)),)


MODELS = {
    "llama": lambda: workloads.llama_module(2),
    "distilgpt2": lambda: pretrained("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
    "distilbert": lambda: pretrained("distilbert/distilbert-base-uncased", transformers.AutoModelForMaskedLM),
}


@pytest.fixture(scope="module", params=MODELS)
def language_model(request):
    model, args = MODELS[request.param]()
    with torch.no_grad():
        expected = model(*args)
    return (torch.export.export(module(lambda self, ids: (self.inner(ids),), inner=model), args), args, expected)


@pytest.mark.parametrize("route", ["no_grad", "inference_mode", "pre_dispatch", "run_decompositions"])
def test_language_model_with_in_place_decompositions(language_model, route):
    program, args, expected = language_model
    used = {node.target for node in program.graph.nodes} & workloads.IN_PLACE_TABLE.keys()
    table = {op: mock.Mock(side_effect=decomp) for op, decomp in workloads.IN_PLACE_TABLE.items()}
    if route == "run_decompositions":
        result = refunc.run_decompositions(program, table)
        call = result.module()
    else:
        given = program.module(check_guards=False)
        with getattr(torch, route, contextlib.nullcontext)():
            result, signature = refunc.aot_export_module(
                given, args, decompositions=table, trace_joint=False, pre_dispatch=route == "pre_dispatch"
            )
        call = run_aot(result, signature, given)
    assert used and all(table[op].called for op in used)
    assert not any("scaled_dot" in op or op == "silu" for op in ops(result))
    assert_no_writes(result)
    with torch.no_grad():
        torch.testing.assert_close(call(*args)[0], expected, rtol=1e-4, atol=1e-4)


def generate(step, prompt, count=16):
    tokens, ids, start = [], prompt, 0
    with torch.no_grad():
        for _ in range(count):
            logits = step(ids, torch.arange(start, start + ids.shape[1]))
            start += ids.shape[1]
            ids = logits[:, -1:].argmax(-1)
            tokens.append(ids.item())
    return tokens


def test_decoder_with_a_cache_generates_eager_tokens():
    model, prompt, length = Decoder().eval(), torch.randint(50, (1, 5)), Dim("length", min=1, max=16)
    program = refunc.export(
        model,
        (prompt, torch.arange(5)),
        dynamic_shapes=({1: length}, {0: length}),
        decompositions=workloads.IN_PLACE_TABLE,
    )
    assert_no_writes(program)
    expected = generate(model, prompt)
    assert len(set(expected)) > 4 and generate(program.module(), prompt) == expected


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.path = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.Conv2d(8, 8, 3, padding=1),
            nn.BatchNorm2d(8),
        )

    def forward(self, x):
        y = self.path(x)
        y += x
        return y.relu_()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_resnet_in_training_has_eager_statistics_and_gradients(layout):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), Residual(), Residual())
    batches = [(torch.randn(4, 3, 8, 8).contiguous(memory_format=layout),) for _ in range(3)]
    program = refunc.export(copy.deepcopy(model), batches[0])
    assert_no_writes(program)
    assert_same_module(model, program, *batches)
    gradients = [
        torch.autograd.grad(run(*batches[0]).sum(), run.get_parameter("0.weight")) for run in (program.module(), model)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("fused", [False, True])
def test_adamw_step(fused):
    from torch.optim.adamw import adamw

    def step(self, *grads):
        state = [[getattr(self, f"{kind}{i}") for i in range(2)] for kind in ("p", "m", "v", "t")]
        options = {
            "beta1": 0.9,
            "beta2": 0.999,
            "lr": 0.01,
            "weight_decay": 0.1,
            "eps": 1e-8,
            "amsgrad": False,
            "maximize": False,
        }
        with torch.no_grad():
            adamw(state[0], list(grads), state[1], state[2], [], state[3], foreach=False, fused=fused, **options)
        return state[0][0].sum()

    buffers = {f"{kind}{i}": torch.zeros(() if kind == "t" else (3, 2 + i)) for kind in "mvt" for i in range(2)}
    model = module(step, buffers, p0=nn.Parameter(torch.randn(3, 2)), p1=nn.Parameter(torch.randn(3, 3)))
    grads = [(torch.randn(3, 2), torch.randn(3, 3)) for _ in range(3)]
    program = refunc.export(model, grads[0])
    assert_no_writes(program)
    assert_same_module(model, program, *grads)
