"""Each identity beside its op, on the calls that PyTorch's operator database makes, forward and backward.

REFUNC_EVERY=1 runs every op; by default it is each forty-eighth.
"""

import contextlib
import math
import os
import warnings

import pytest
import torch
from oracle import aten
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from refunc.legalize import casts
from refunc.legalize.identities import IDENTITIES

EVERY = int(os.environ.get("REFUNC_EVERY", "48"))
DTYPES = (torch.float32, torch.float16, torch.int64, torch.uint8, torch.bool, torch.complex64)
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, -2.5, 1.0, 1.0, 1e-4, -1.0, 8.0, 100.0, -100.0]
TOLERANCES = {torch.float16: (4e-3, 2e-3), torch.float32: (2e-5, 1e-5), torch.float64: (1e-9, 1e-9)}
UNDEFINED = (aten.empty, aten.empty_strided)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = filter(torch.is_tensor, pytree.tree_leaves((args, kwargs)))
        if not op._schema.is_mutable and all(each.layout is torch.strided and each.numel() < 5000 for each in tensors):
            self.calls.append((op, *pytree.tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}))))
        return op(*args, **kwargs or {})


def calls_of(info, dtype):
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=dtype is torch.float32 and info.supports_autograd))
    with Calls() as seen:
        for sample in samples[:: max(1, len(samples) // 12)]:
            with contextlib.suppress(Exception):
                result = pytree.tree_leaves(info.op(sample.input, *sample.args, **sample.kwargs))[0]
                result.backward(torch.rand_like(result))
    return {repr(pytree.tree_map_only(torch.Tensor, outline, call)): call for call in seen.calls}.values()


def outline(tensor):
    return tensor.shape, tensor.stride(), tensor.dtype


def with_special_values(tensor):
    if not tensor.is_floating_point():
        return tensor
    special = torch.tensor(SPECIAL, dtype=tensor.dtype)[torch.randint(len(SPECIAL), tensor.shape)]
    return torch.empty_like(tensor).copy_(torch.where(torch.rand(tensor.shape) < 0.3, special, tensor))


def variants(op, args, kwargs):
    """The call, and the same with NaN, infinities, zeros and ties, in every tensor or in the first alone."""
    yield args, kwargs
    if "backward" in op.name() or "attention" in op.name():
        return
    if op is aten.native_layer_norm.default and math.prod(args[1]) == 1:
        return  # With no variance, the kernel's own rounding error grows with the values.
    position = int(op.overloadpacket is aten.searchsorted)  # Its edges have to stay sorted.
    special = pytree.tree_map_only(torch.Tensor, with_special_values, args)
    yield (*args[:position], *special[position : position + 1], *args[position + 1 :]), kwargs
    if op.overloadpacket not in (aten.searchsorted, aten.bucketize, aten.convolution) and "norm" not in op.name():
        yield special, kwargs


def specified(op, results):
    """Less what the identities state as open: the order of equal values, and a mean beside a variance of NaN."""
    results = pytree.tree_leaves(results)
    if op in (aten.var_mean.correction, aten.native_layer_norm.default):
        results[1] = results[1].where(~results[0 if len(results) == 2 else 2].isnan(), 0)
    return results[: 1 if op in (aten.topk.default, aten.kthvalue.default) else None]


def check(op, entry, args, kwargs, expected):
    try:
        actual = entry(*args, **kwargs)
    except (RuntimeError, NotImplementedError) as error:
        if "not implemented for" in str(error):  # The CPU lacks a kernel for this dtype.
            return False
        raise
    if actual is NotImplemented:
        return False
    for found, wanted in zip(specified(op, actual), specified(op, expected)):
        if wanted is not None and op.overloadpacket not in UNDEFINED:
            rtol, atol = TOLERANCES.get(wanted.real.dtype if wanted.is_complex() else wanted.dtype, (0, 0))
            finite = wanted[wanted.isfinite()]
            if finite.numel() and torch.Tag.pointwise not in op.tags:  # A sum is only as exact as its largest term.
                atol *= max(1, finite.abs().max().item()) if atol else 0
            if getattr(entry, "lossy", False):
                rtol, atol = 30 * rtol, 30 * atol
            torch.testing.assert_close(found, wanted, rtol=rtol, atol=atol, equal_nan=True)
    return True


def check_call(op, *call):
    """Returns how many identities applied."""
    applied = 0
    entries = [*IDENTITIES.get(op, ()), *casts.promotions(op), *casts.widenings(op)]
    for args, kwargs in variants(op, *call) if entries else ():
        try:
            expected = op(*args, **kwargs)
        except Exception:
            continue
        for entry in entries:
            try:
                applied += check(op, entry, args, kwargs, expected)
            except Exception as error:
                raise AssertionError(f"{entry.__name__} for {op} on {args}, {kwargs}") from error
    return applied


@pytest.mark.parametrize("info", op_db[::EVERY], ids=lambda info: info.full_name)
def test_identities_equal_their_ops(info):
    torch.manual_seed(0)
    # On some CPUs oneDNN's float32 `gelu` takes infinity to NaN, unlike torch's own kernel.
    with warnings.catch_warnings(), torch.backends.mkldnn.flags(enabled="gelu" not in info.name, allow_tf32=None):
        warnings.simplefilter("ignore")
        for dtype in DTYPES:
            for call in calls_of(info, dtype) if info.supports_dtype(dtype, "cpu") else ():
                check_call(*call)


X, ROWS, WHOLE = torch.randn(4, 5), torch.tensor([3, -1, 0]), torch.tensor([-7, 0, 2**40 + 1, 9])
HEADS, GROUPS = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8)
MASK = torch.zeros(3, 5).index_fill(0, torch.tensor(1), -math.inf)
ATTENDED = aten._scaled_dot_product_flash_attention_for_cpu(HEADS, GROUPS, GROUPS + 1, attn_mask=MASK)
OUTSIDE_THE_DATABASE = [
    (aten._unsafe_index.Tensor, (X, [None, ROWS]), {}),
    (aten._unsafe_index_put.default, (X, [ROWS], X[:3], True), {}),
    (aten.index_put.default, (X, [X > 0], X[0, 0]), {}),
    (aten.index_put.default, (X, [None, X[0] > 0], X[0, :1], True), {}),
    (aten.index_put.default, (HEADS, [None, ROWS[:2], None, ROWS[:2]], torch.randn(2, 2, 3), True), {}),
    (aten.index.Tensor, (HEADS, [None, ROWS, ROWS[1:, None]]), {}),
    (aten.slice_scatter.default, (X, X[:, :2] + 1, -1, 1, None, 2), {}),
    (aten._foreach_add.List, ([X, ROWS], [X[0], ROWS]), {"alpha": 3}),
    (aten._foreach_addcdiv.ScalarList, ([X, X[0]], [X, X[1]], [X[2], X[3]], [0.5, -2]), {}),
    (aten._foreach_maximum.Scalar, ([X, WHOLE], 1), {}),
    (aten._foreach_norm.Scalar, ([X, HEADS],), {}),
    (aten._foreach_pow.ScalarAndTensor, (2.0, [X]), {}),
    (aten._foreach_copy.default, ([X], [WHOLE[:, None]]), {}),
    (aten._cdist_forward.default, (HEADS, GROUPS[:, :1], 2.0, None), {}),
    (aten.__lshift__.Scalar, (WHOLE, 3), {}),
    (aten.__rshift__.Scalar, (WHOLE, 2), {}),
    (aten.ge.Scalar, (WHOLE.to(torch.uint8), 300), {}),
    (aten.gt.Scalar, (WHOLE, 0.5), {}),
    (aten.amin.default, (torch.tensor([-(2**63), 5]), [0]), {}),
    (aten.mul.Tensor, (X.half() / 1000, torch.tensor(1e6)), {}),
    (aten.log2.default, (2.0 ** torch.arange(-120, 120),), {}),
    (aten.round.default, (torch.tensor([0.5, 1.5, -2.5, 0.49999997, 2.0**23 + 1]),), {}),
    (aten.sort.stable, (torch.randint(3, (2, 300)).float(),), {"stable": True, "descending": True}),
    (aten._native_batch_norm_legit_no_training.default, (HEADS, X[:, 0], None, X[:, 1], X[:, 2].abs(), 0.1, 1e-5), {}),
    (aten.scaled_dot_product_attention.default, (HEADS, GROUPS, GROUPS, MASK), {"enable_gqa": True}),
    (
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
        (HEADS.cos(), HEADS, GROUPS, GROUPS + 1, *ATTENDED, 0.0, False),
        {"attn_mask": MASK},
    ),
]


@pytest.mark.parametrize("call", OUTSIDE_THE_DATABASE, ids=lambda call: str(call[0]))
def test_calls_that_the_database_lacks(call):
    torch.manual_seed(0)
    assert check_call(*call)


@pytest.mark.parametrize("op", [aten.log1p.default, aten.expm1.default, aten.tanh.default, aten.sigmoid.default])
def test_only_the_lossy_identities_lose_small_values(op):
    x = torch.tensor([-80.0 if op is aten.sigmoid.default else -0.9, -1e-20, 1e-7, 3e-4, 0.7])
    for each in IDENTITIES[op]:
        if (found := each(x)) is not NotImplemented:
            assert torch.allclose(found, op(x), rtol=1e-6, atol=0) != each.lossy, each.__name__
