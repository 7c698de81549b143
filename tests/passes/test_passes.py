"""refunc.passes."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases.workloads import IN_PLACE_TABLE
from oracle import assert_no_writes, assert_same_call, assert_same_module, aten, calls, module, ops, trace
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim, ExportedProgram
from torch.fx.passes.infra.pass_base import PassBase, PassResult

import refunc
from refunc import passes

EVERY_PASS = [
    passes.Refunctionalize(),
    passes.Decompose(IN_PLACE_TABLE),
    passes.DecomposeSDPA(),
    passes.ReplaceSafeSoftmax(),
    passes.RemoveInferenceDropout(),
    passes.Pipeline([passes.DecomposeSDPA(), passes.Refunctionalize()]),
]


def busy(x):
    y = F.dropout(F.scaled_dot_product_attention(x, x, x), 0.5, False)
    return F.silu(aten._safe_softmax(y, -1).mul_(2))


def in_a_branch(x):
    return torch.cond(x.sum() > 0, busy, torch.sin, (x,))


def exported(fn, *args, **options):
    return torch.export.export(module(lambda self, *inputs: fn(*inputs)), args, **options)


def runnable(graph):
    return graph.module() if isinstance(graph, ExportedProgram) else graph


@pytest.mark.parametrize("each", EVERY_PASS, ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("fn", [busy, in_a_branch])
@pytest.mark.parametrize("form", [lambda program: program, ExportedProgram.module], ids=["program", "module"])
def test_pass_contract(each, fn, form):
    x = torch.rand(2, 4, 8)
    graph = form(exported(fn, x))
    before = ops(graph)
    for node in calls(graph):
        node.meta["custom"] = {"mine": True}
    result, modified = each(graph)
    assert isinstance(each, PassBase) and isinstance(result, ExportedProgram) == isinstance(graph, ExportedProgram)
    assert modified and ops(result) != before and ops(graph) == before
    assert all(node.meta["custom"] == {"mine": True} for node in calls(result))
    assert_same_call(fn, runnable(result), (x,))
    assert each(result) == PassResult(result, False)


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


@pytest.mark.parametrize("dtype", [None, torch.float64])
@pytest.mark.parametrize("expanded", [False, True])
def test_safe_softmax_becomes_plain(dtype, expanded):
    x = torch.randn(3, 4)
    x[1] = -math.inf
    program = exported(lambda x: aten._safe_softmax(x, -1, dtype), x)
    result = passes.ReplaceSafeSoftmax()(program.run_decompositions() if expanded else program).graph_module
    assert set(ops(result)) - {"_to_copy", "_assert_tensor_metadata"} == {"_softmax"}
    torch.testing.assert_close(result.module()(x), x.softmax(-1, dtype), equal_nan=True)


@pytest.mark.parametrize(("value", "dim", "fill"), [(0.0, -1, 0), (-math.inf, 0, 0), (-math.inf, -1, 1)])
def test_look_alike_of_the_safe_softmax_stays(value, dim, fill):
    def fn(x):
        weights = x.softmax(-1)
        return torch.where((x == value).all(dim, keepdim=True), torch.full_like(weights, fill), weights)

    assert not passes.ReplaceSafeSoftmax()(trace(fn, torch.ones(3, 3))).modified


DROPOUTS = {
    "eval": lambda x: F.dropout(x, 0.5, False),
    "p=0": lambda x: F.dropout(x, 0.0, True),
    "in place": lambda x: F.dropout(x, 0.5, False, inplace=True),
    "2d": lambda x: F.dropout2d(x, 0.5, False),
    "alpha": lambda x: F.alpha_dropout(x, 0.5, False),
    "feature alpha": lambda x: F.feature_alpha_dropout(x, 0.0, True),
    "native": lambda x: torch.native_dropout(x, 0.5, False)[0],
}


@pytest.mark.parametrize("name", DROPOUTS)
@pytest.mark.parametrize("form", ["exported", "lowered", "symbolic"])
def test_inference_dropout_goes(name, form):
    def fn(x):
        return DROPOUTS[name](x.sin()).cos()

    x = torch.randn(2, 3, 4, 4)
    graph = trace(fn, x, mode="symbolic") if form == "symbolic" else exported(fn, x)
    result = passes.RemoveInferenceDropout()(graph.run_decompositions() if form == "lowered" else graph).graph_module
    assert ops(result) == ["sin", "cos"]


def test_python_level_dropout_goes():
    model = module(lambda self, x: F.dropout(self.drop(x.sin()), training=False), drop=nn.Dropout()).eval()
    assert len(passes.RemoveInferenceDropout()(torch.fx.symbolic_trace(model)).graph_module.graph.nodes) == 3


def copying_dropout(x):
    return x.clone()


def with_dropout_clones(fn, x):
    """The graph of `fn`, with each clone marked as tracing marks the one that it leaves for a dropout."""
    graph = trace(fn, x)
    for node in graph.graph.find_nodes(op="call_function", target=aten.clone.default):
        node.meta["torch_fn"] = ("dropout_1", "function.dropout")
    return graph


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.dropout(x, 0.5, True) + 1,
        lambda x: copying_dropout(x).t(),
        lambda x: (y := x + 1, copying_dropout(y)),
        lambda x: copying_dropout(y := x + 1).add_(1) + y,
        lambda x: copying_dropout(y := x + 1) + y.add_(1),
        lambda x: copying_dropout(x[:, :2]).view(-1) + 1,
        lambda x: copying_dropout(x[1:]).as_strided((2,), (1,), 1) + 1,
    ],
    ids=["training", "input as output", "two outputs", "copy is written", "source is written", "strides", "offset"],
)
def test_dropout_that_matters_stays(fn):
    assert not passes.RemoveInferenceDropout()(with_dropout_clones(fn, torch.randn(3, 3))).modified


def test_clone_of_the_models_own_stays():
    assert not passes.RemoveInferenceDropout()(exported(lambda x: x.sin().clone().cos(), torch.ones(2))).modified


def test_only_one_of_two_returned_dropouts_goes():
    def fn(x):
        y = x + 1
        return copying_dropout(y), copying_dropout(y)

    result = passes.RemoveInferenceDropout()(with_dropout_clones(fn, torch.ones(2))).graph_module
    assert ops(result) == ["add", "clone"]
    assert_same_call(fn, result, (torch.ones(2),))


class MakeInPlace(PassBase):
    def call(self, graph_module):
        for node in graph_module.graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = aten.sin_.default
        return PassResult(graph_module, True)


def test_pipeline_runs_a_foreign_pass_on_a_copy():
    program = exported(lambda x: (x + 1).sin(), torch.ones(2)).run_decompositions({})
    result, modified = passes.Pipeline([MakeInPlace(), passes.Refunctionalize()], (torch.ones(2),))(program)
    assert modified and ops(result) == ops(program) == ["add", "sin"] and result.dialect == "ATEN"


def test_pipeline_names_the_pass_that_failed():
    def explode(graph):
        raise ValueError("boom")

    graph = trace(torch.sin, torch.ones(2))
    with pytest.raises(refunc.RefuncError, match=r"pass 2 of 2, explode, failed: ValueError: boom"):
        passes.Pipeline([passes.Refunctionalize(), explode])(graph)
    with pytest.raises(refunc.MismatchError, match=r"pass 1 of 2, MakeInPlace, changed the result: input 0"):
        passes.Pipeline([MakeInPlace(), passes.Refunctionalize()], (torch.ones(2),))(graph)
    with pytest.raises(refunc.RefuncError, match="instance"):
        passes.Pipeline([passes.Refunctionalize])


def test_pass_lifts_a_new_constant():
    model = module(lambda self, x: x.neg())
    table = {aten.neg.default: lambda x: x * torch.tensor([-1.0, -1.0])}
    result = passes.Decompose(table)(torch.export.export(model, (torch.ones(2),))).graph_module
    assert len(result.constants) == 1 and not result.graph.find_nodes(op="get_attr")
    assert_same_module(model, result, (torch.randn(2),))
