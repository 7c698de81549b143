"""The evidence that an op takes any strides, and what happens at the ops for which there is none.

REFUNC_EVERY=1 runs the whole operator database; by default it is each fortieth entry.
"""

import os

import pytest
import torch
import torch.nn.functional as F
from cases.layouts import OnOtherLayouts
from oracle import assert_same_call, assert_same_module, aten, check, module, ops, trace
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_methods_invocations import op_db

import refunc
from refunc import passes
from refunc.ops import any_strides, traits
from refunc.ops.traits import Trait

EVERY = int(os.environ.get("REFUNC_EVERY", "40"))


def is_named(op):
    return op.overloadpacket.__name__ in any_strides.NAMES and any_strides.holds_for(op)


def call_what_only_lowering_emits():
    for shape in ((2, 3, 4), (2, 3, 4, 5)):
        x, per_channel = torch.randn(shape), torch.rand(4, 3).unbind()
        aten._native_batch_norm_legit_no_training(x, *per_channel, 0.1, 1e-5)
        aten.copy(x, torch.randn(shape))
        for op in (aten.add, aten.sub, aten.mul, aten.div, aten.rsub):
            op.Scalar(x, 2)


def test_each_named_op_is_right_on_any_strides():
    torch.manual_seed(0)
    kernels = OnOtherLayouts(is_named)
    with kernels:
        call_what_only_lowering_emits()
    for info in op_db[::EVERY]:
        if not info.name.startswith(("linalg", "sparse", "svd", "pca", "jiterator")) or "vector_norm" in info.name:
            kernels.run(info)
    reached = {op.overloadpacket.__name__ for op, _ in kernels.calls}
    known = (Trait.FAKE_STRIDES_DIFFER, Trait.DROPOUT)
    unknown = {op: how for op, how in kernels.wrong_fake_strides.items() if not any(traits.has(op, t) for t in known)}
    unreached = any_strides.NAMES - reached if EVERY == 1 else set()
    assert (kernels.wrong_values, unknown, unreached) == ({}, {}, set()) and len(reached) > 10


def test_the_evidence_can_fail():
    kernels = OnOtherLayouts(lambda op: True)
    with kernels:
        aten.as_strided_copy(torch.randn(3, 4), (12,), (1,))
    assert aten.as_strided_copy.default in kernels.wrong_values


def stored(value):
    return torch.zeros(value.shape, dtype=value.dtype).copy_(value)


def attention(q, k):
    keys = stored(k.mT)
    return F.scaled_dot_product_attention(q, keys, keys)


def layer_norm_backward(x, statistics):
    mean, scale = stored(statistics[:, :1]), stored(statistics[:, 1:])
    return aten.native_layer_norm_backward(x.cos(), x, [4], mean, scale, None, None, [True, False, False])[0]


def bags(weight, indices):
    return aten._embedding_bag(weight, stored(indices[::2]), torch.tensor([0, 2]), False, 2)[0]


FRAGILE = [
    (attention, torch.randn(1, 2, 3, 4), torch.randn(1, 2, 4, 5)),
    (layer_norm_backward, torch.randn(3, 4), torch.rand(3, 2)),
    (bags, torch.randn(9, 3), torch.arange(8)),
    (lambda x: aten.native_group_norm(stored(x.mT), None, None, 2, 4, 3, 2, 1e-5)[0], torch.randn(2, 3, 4)),
    (lambda x: aten._pdist_forward(stored(x.mT)), torch.randn(3, 4)),
]


@pytest.mark.parametrize("case", FRAGILE)
def test_a_kernel_that_minds_strides_gets_eagers(case):
    fn, *args = case
    result = refunc.functionalize(trace(fn, *args))
    for graph in (result, passes.Simplify()(result).graph_module, refunc.reinplace(result)):
        assert_same_call(fn, graph, args)
    program = torch.export.export(module(lambda self, *args: fn(*args)), tuple(args))
    assert_same_call(fn, refunc.run_decompositions(program, {}, for_runtime=True).module(), args)


def test_a_kernel_that_takes_any_strides_gets_no_copy():
    assert "clone" not in ops(check(lambda x, y: stored(x.t()) @ y, torch.randn(3, 4), torch.randn(3, 2)))


def test_operands_keep_their_memory_format():
    def fn(x, y):
        return x + stored(y.permute(0, 3, 1, 2))

    assert "clone" in ops(check(fn, torch.randn(2, 3, 4, 5), torch.randn(2, 4, 5, 3)))


@pytest.mark.parametrize("traced", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
@pytest.mark.parametrize("lowered", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_attention_keeps_the_strides_of_the_kernel_that_was_traced(traced, lowered):
    def forward(self, x):
        heads = x.view(2, 5, 2, 4).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads)
        return mixed.transpose(1, 2).contiguous().view(2, 5, 8), mixed.contiguous().view(4, 20)

    model, args = module(forward), (torch.randn(2, 5, 8),)
    with sdpa_kernel(traced):
        program = torch.export.export(model, args)
    with sdpa_kernel(lowered):
        results = refunc.run_decompositions(program), passes.DecomposeSDPA()(program).graph_module
    for result in results:
        assert_same_module(model, result, args)


def test_a_write_that_rests_on_mispredicted_strides_is_checked():
    def forward(self, a, b):
        y = torch.copysign(a.t(), b)
        y.reshape(-1)[0] = 5
        return y.sum()

    args = torch.randn(3, 4), torch.randn(4, 3)
    result = refunc.functionalize(torch.export.export(module(forward), args))
    try:
        assert_same_module(module(forward), result, args)
    except RuntimeError as error:
        assert "other strides than its fake value" in str(error)
