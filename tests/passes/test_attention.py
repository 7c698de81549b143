"""`DecomposeSDPA`."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases.functions import exported, runnable
from oracle import assert_no_writes, assert_same_call, aten, ops, trace
from torch._subclasses import FakeTensorMode
from torch.export import Dim

import refunc
from refunc import passes


def hiding_a_row(*shape):
    mask = torch.rand(shape) > 0.3
    mask[..., 1, :] = False
    return mask


def call(q=(2, 4, 5, 8), kv=(2, 4, 5, 8), dtype=torch.float32, mask=None, **options):
    def build():
        tensors = [torch.randn(shape).to(dtype) for shape in (q, kv, kv)] + ([mask()] if mask else [])
        return lambda q, k, v, *mask: F.scaled_dot_product_attention(q, k, v, *mask, **options), tensors

    return build


ATTENTION = {
    "plain": call(),
    "causal": call(is_causal=True),
    "causal with more keys": call(kv=(2, 4, 7, 8), is_causal=True),
    "causal with fewer keys": call(kv=(2, 4, 3, 8), is_causal=True),
    "negative scale": call(scale=-0.5),
    "zero scale": call(scale=0.0),
    "grouped heads": call(kv=(2, 2, 5, 8), enable_gqa=True),
    "broadcast head": call(kv=(2, 1, 5, 8)),
    "3-D cross-attention": call(q=(2, 3, 8), kv=(2, 5, 8)),
    "2-D": call(q=(3, 8), kv=(5, 8)),
    "5-D": call(q=(2, 2, 2, 3, 8), kv=(2, 1, 2, 5, 8)),
    "boolean mask": call(mask=lambda: hiding_a_row(5, 5)),
    "float mask": call(mask=lambda: torch.randn(2, 1, 5, 5).masked_fill(~hiding_a_row(5, 5), -math.inf)),
    "dropout": call(dropout_p=0.4),
    "float64": call(dtype=torch.float64, is_causal=True),
    "float16": call(dtype=torch.float16, mask=lambda: hiding_a_row(5, 5)),
    "bfloat16": call(dtype=torch.bfloat16, is_causal=True),
}


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("level", ["composite", "kernel"])
def test_attention(name, level):
    fn, args = ATTENTION[name]()
    graph = exported(fn, *args) if level == "composite" else refunc.functionalize(trace(fn, *args))
    result = passes.DecomposeSDPA(allow_unsafe_view=False)(graph).graph_module
    assert_no_writes(result)
    assert not any("scaled_dot" in op for op in ops(result))
    assert "_unsafe_view" not in ops(result) or "_unsafe_view" in ops(graph)
    # Eager's fused kernel rounds its weights to half precision, so the two differ by one rounding.
    close = (
        {"atol": 2 * torch.finfo(args[0].dtype).eps, "rtol": torch.finfo(args[0].dtype).eps}
        if args[0].itemsize == 2
        else {}
    )
    assert_same_call(fn, runnable(result), args, **close)


@pytest.mark.parametrize("options", [{"is_causal": True}, {"enable_gqa": True}, {}], ids=str)
def test_attention_with_dynamic_sizes_and_keywords(options):
    def fn(q, k):
        return F.scaled_dot_product_attention(query=q, value=k * 2, key=k, **options)

    heads = 2 if "enable_gqa" in options else 4
    batch, width = Dim("batch"), Dim("width")
    shapes = (({0: batch, 2: Dim("queries"), 3: width}, {0: batch, 2: Dim("keys"), 3: width}),)
    program = exported(fn, torch.randn(2, 4, 5, 8), torch.randn(2, heads, 6, 8), dynamic_shapes=shapes)
    result = passes.DecomposeSDPA()(program).graph_module
    for n, queries, keys, size in ((3, 9, 4, 16), (1, 1, 7, 4)):
        args = torch.randn(n, 4, queries, size), torch.randn(n, heads, keys, size)
        torch.testing.assert_close(result.module()(*args), fn(*args))


def test_cpu_kernel_gives_its_logsumexp():
    def fn(q, mask):
        return aten._scaled_dot_product_flash_attention_for_cpu(q, q, q, attn_mask=mask)

    args = torch.randn(1, 2, 5, 8), torch.zeros(5, 5).masked_fill(~hiding_a_row(5, 5), -math.inf)
    assert_same_call(fn, passes.DecomposeSDPA()(trace(fn, *args)).graph_module, args)


CUDA_KERNELS = {
    "flash": lambda q, k: aten._scaled_dot_product_flash_attention(q, k, k, is_causal=True)[0],
    "efficient": lambda q, k: aten._scaled_dot_product_efficient_attention(q, k, k, None, False, is_causal=True)[0],
    "cudnn": lambda q, k: aten._scaled_dot_product_cudnn_attention(q, k, k, None, False, is_causal=True)[0],
}


@pytest.mark.parametrize("name", CUDA_KERNELS)
def test_cuda_kernel_traced_on_the_cpu(name):
    q, k = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8)
    with FakeTensorMode() as mode:
        graph = torch.fx.experimental.proxy_tensor.make_fx(CUDA_KERNELS[name])(mode.from_tensor(q), mode.from_tensor(k))
    visible = torch.ones(3, 5, dtype=torch.bool).tril(2 if name == "flash" else 0)
    torch.testing.assert_close(
        passes.DecomposeSDPA()(graph).graph_module(q, k), F.scaled_dot_product_attention(q, k, k, visible)
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", CUDA_KERNELS)
def test_cuda_kernel(name):
    q, k = (torch.randn(1, 2, 64, 64, device="cuda", dtype=torch.float16) for _ in range(2))
    graph = trace(CUDA_KERNELS[name], q, k)
    refunc.compare(graph, passes.DecomposeSDPA()(graph).graph_module, (q, k))
