"""Each rewrite rule beside its op, torch's decompositions too.

REFUNC_EVERY=1 adds the calls that every op of PyTorch's operator database makes; by default it is each ninety-sixth.
"""

import contextlib
import dataclasses
import os
import warnings

import pytest
import torch
from legalize.rule_checks import check_rule, expectations, map_tensors, tensors_in
from legalize.samples import calls_of
from oracle import aten
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode

from refunc.legalize.catalog import rules_for
from refunc.legalize.identities import IDENTITIES

EVERY = int(os.environ.get("REFUNC_EVERY", "96"))
DTYPES = (torch.float32, torch.float16, torch.int64, torch.bool)
DTYPES += (torch.bfloat16, torch.float64, torch.int32, torch.uint8, torch.complex64) if EVERY == 1 else ()
ON_CUDA_ONLY = [
    getattr(aten, f"_scaled_dot_product_{name}_attention").default for name in ("flash", "efficient", "cudnn")
]


@pytest.fixture(autouse=True)
def own_kernels():
    # On some CPUs oneDNN's float32 `gelu` takes infinity to NaN, unlike torch's own kernel.
    with warnings.catch_warnings(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        warnings.simplefilter("ignore")
        yield


def outline(call):
    return repr(map_tensors(lambda tensor: (tensor.dtype, tensor.shape, tensor.stride()), call))


def rules_that_hold(op, args, kwargs):
    """Those that apply to the call or to one like it. Any that is wrong fails the test."""
    applied = set()
    for expected, variant, with_gradients in expectations(op, args, kwargs) if rules_for(op) else ():
        for rule in rules_for(op):
            try:
                applied |= {rule} if check_rule(rule, expected, variant, with_gradients) else set()
            except Exception as error:
                raise AssertionError(f"{rule.__name__}, {variant}: {error}\n{outline(args)}, {kwargs}") from error
    return applied


@pytest.mark.parametrize("op", [op for op in IDENTITIES if op not in ON_CUDA_ONLY], ids=str)
def test_every_identity_is_reached_and_equals_its_op(op):
    unreached = set(IDENTITIES[op])
    for dtype in (*DTYPES, torch.bfloat16):
        for call in calls_of(op, dtype) if dtype in DTYPES or unreached else ():
            unreached -= rules_that_hold(op, *call)
    assert [rule.__name__ for rule in unreached] == []


@pytest.mark.parametrize("op", ON_CUDA_ONLY, ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_identities_for_cuda_kernels_equal_attention(op, is_causal):
    heads = torch.randn(3, 2, 2, 4, 8).unbind()
    extra = () if op is ON_CUDA_ONLY[0] else (None, False)
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=is_causal)
    for rule in IDENTITIES[op]:
        torch.testing.assert_close(rule(*heads, *extra, 0.0, is_causal)[0], expected)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = op, args, kwargs or {}
        is_plain = all(tensor.layout is torch.strided and tensor.numel() < 2000 for tensor in tensors_in(call))
        if is_plain and not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags:
            self.calls[outline(call)] = map_tensors(torch.detach, call)
        return op(*args, **kwargs or {})


def database_calls(info, dtype):
    """Forward and backward."""
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=dtype is torch.float32 and info.supports_autograd))
    with Calls() as seen:
        for sample in samples[:: max(1, len(samples) // 8)]:
            with contextlib.suppress(Exception):
                result = tensors_in(info.op(sample.input, *sample.args, **sample.kwargs))[0]
                result.backward(torch.rand_like(result))
    return seen.calls.values()


@pytest.mark.parametrize("info", op_db[::EVERY], ids=lambda info: info.full_name)
def test_rules_equal_their_ops_on_the_operator_database(info):
    calls = [call for dtype in DTYPES if info.supports_dtype(dtype, "cpu") for call in database_calls(info, dtype)]
    if not set().union(*(rules_that_hold(*call) for call in calls)):
        pytest.skip("no rule applies")


@pytest.mark.parametrize(
    ("op", "flag"),
    [
        *((op.default, "lossy") for op in (aten.log1p, aten.expm1, aten.tanh, aten.sigmoid, aten.erfc)),
        *((op, "lossy") for op in (aten.where.self, aten.index_select.default, aten.std.correction, aten.fmod.Scalar)),
        *((op.default, "values_only") for op in (aten.sigmoid, aten.maximum, aten._safe_softmax, aten.embedding)),
    ],
    ids=str,
)
def test_the_checks_catch_a_rule_that_lacks_its_flag(op, flag):
    flagged = [rule for rule in rules_for(op) if getattr(rule, flag) and not rule.in_half]
    assert flagged
    for rule in flagged:
        with pytest.raises(AssertionError, match=r"(result|gradient) \d has"):
            for call in [call for _ in range(4) for call in calls_of(op, torch.float32)]:
                for expectation in expectations(op, *call):
                    check_rule(dataclasses.replace(rule, **{flag: False}), *expectation)
