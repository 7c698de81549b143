"""Calls that reach every identity. An op that only takes tensors and numbers gets its calls from its schema."""
# ruff: noqa: E501

import itertools
import math

import torch
from oracle import aten

# An op, and the arguments of its calls. `t(2, 3)` is a tensor of the dtype under test, `i(5, 2, 3)` one of indices
# below 5, and `mask(2, 3)` one of booleans. `x` is `t(4, 5)`.
_TABLE = """
add.Tensor sub.Tensor rsub.Tensor: x, t(5) | x, t(4, 5), alpha=3 | x, 1000.3 | x, 2, alpha=-2 | x, torch.tensor(2.7)
mul.Tensor div.Tensor: x, t(4, 1) | x, 41 | x, 0.25 | x / 1000, torch.tensor(1e6) | x, 1e-7
div.Tensor_mode: x, t(5), rounding_mode=None | x * 99, nonzero(t(4, 5)), rounding_mode="floor" | x * 41, 41, rounding_mode="trunc"
div.Tensor_mode: x * 99, nonzero(t(4, 5)), rounding_mode="trunc" | x, 0.1, rounding_mode="floor" | x, nonzero(t(1)), rounding_mode="floor"
div.Tensor_mode div.Scalar_mode: x, 7, rounding_mode="floor" | x, -3, rounding_mode="trunc" | x, 1, rounding_mode="floor"
remainder.Tensor fmod.Tensor floor_divide.default: x * 99, nonzero(t(4, 5)) | x * 99, torch.tensor(0.37)
remainder.Scalar fmod.Scalar floor_divide.Scalar: x * 99, math.tau | x, -3
remainder.Scalar_Tensor: 7, nonzero(x)
pow.Tensor_Scalar: x, 0.5 | x, -0.5 | x, 3 | x, -2 | x, 0 | x, 1.7
pow.Scalar: 2, x | 1.7, x
ge.Scalar lt.Scalar: x, 300 | x, 0.1
log2.default: 2.0 ** torch.arange(-120, 120) | x
log10.default: 10.0 ** torch.arange(9) | x
round.default: torch.tensor([0.5, 1.5, -2.5, 0.49999997, 2.0**23 + 1]) | x
asin.default acos.default atanh.default: x / 9
clamp.default: x, -1, 3 | x, None, 0.5 | x, 2, 1
clamp.Tensor: t(20, 25), t(25), t(20, 25) | x, None, t(5)
hardtanh.default: x, -1, 3
softplus.default elu.default: x | x, 2, 3
where.self: mask(4, 1), x, t(5) | mask(4, 5), t(), x
masked_fill.Scalar: x, mask(5), 1
masked_fill.Tensor: x, mask(5), t()
masked_scatter.default: x, mask(5), t(21) | x, mask(5) & False, t(0)
_to_copy.default: x | x, dtype=torch.bool | x, dtype=torch.float64
full.default: [2, 3], 2, dtype=x.dtype | [], 0, dtype=x.dtype
new_full.default: x, [2], 3
ones.default zeros.default empty.memory_format: [2, 3], dtype=x.dtype
new_ones.default new_zeros.default: x, [2]
empty_strided.default: [2], [1]
arange.default: 5
arange.start: 2, 5
arange.start_step: 9, 2, -3 | 0.5, 3, 0.3
view.default _unsafe_view.default: x, [2, 10] | t(4, 1, 5), [1, 4, 5, 1]
unsqueeze.default: x, -1
squeeze.dim: t(4, 1), 1
squeeze.dims: t(1, 4, 1), [0, 1]
permute.default: t(2, 3, 4), [2, 0, -2]
expand.default: t(4, 1), [2, 4, 3] | x, [1, 4, 5]
repeat.default: x, [2, 1, 3] | x, [1, 1, 1]
select.int: x, 1, -2
slice.Tensor: x, 1, -4, 3 | x, 0, 1, None, 2 | x, 0, 0, 9 | x, 0, 3, 1
split_with_sizes.default: x, [2, 0, 3], 1
roll.default: x, [1, -7], [0, 1] | x, [3] | x, [4], [0] | t(0, 2), [1], [0]
flip.default: x, [0, -1]
constant_pad_nd.default: x, [2, -1, -1, 1], 1
cat.default: [x, t(0), t(2, 5)]
select_scatter.default: x, t(4), 1, -1
slice_scatter.default: x, t(4, 2), -1, 1, None, 2 | x, t(2, 5), 0, 1, 3
diagonal.default: t(3, 2, 4), -1, 0, 2
unfold.default: x, 1, 3, 2
as_strided.default: x, [3, 2], [2, 7], 1
embedding.default: x, i(4, 2, 3) | x, i(4, 9), 1
index_select.default: x, -1, i(5, 7) | t(), 0, i(1, 1) | t(40, 1), 0, i(40, 50) | x, 0, i(4, 0)
gather.default: x, 1, i(5, 3, 7) | t(), 0, i(1) | t(2, 30), 1, i(30, 2, 20)
index.Tensor _unsafe_index.Tensor: x, [None, i(5, 3) - 2] | t(2, 4, 3, 5), [None, i(4, 2), None, i(5, 3, 1)]
index_put.default _unsafe_index_put.default: x, [i(4, 6) - 2], t(6, 5), True | x, [None, torch.tensor([3, -1, 0])], t(3)
index_put.default: x, [mask(4, 5)], t() | x, [None, mask(5)], t(1), True | t(40), [i(40, 30)], t(30), True | x, [i(4, 0)], t(5)
index_put.default: t(2, 4, 3, 5), [None, i(4, 2), None, i(5, 2)], t(2, 2, 3), True
scatter.src: x, 1, t(3, 5).argsort(1)[:, :4], x | t(), 0, i(1), t()
scatter.value: x, 0, i(4, 2, 3), 1
scatter_add.default: x, 0, i(4, 6, 3), t(7, 4) | t(30, 2), 0, i(30, 20, 2), t(20, 2)
scatter.reduce: x, 0, i(4, 2, 3), x, reduce="add"
scatter.value_reduce: x, 0, i(4, 2, 3), 2, reduce="multiply"
scatter_reduce.two: x, 1, i(5, 3, 4), x, "amax" | x, 0, i(4, 3, 4), x, "mean", include_self=False | x, 0, i(4, 3, 4), x, "sum"
scatter_reduce.two: x, 1, i(5, 3, 4), x, "amin", include_self=False | x, 1, i(5, 3, 4), x, "prod"
index_reduce.default: x, 0, i(4, 4), x.flip(0), "amax"
mm.default: x, t(5, 3) | t(12, 12), t(12, 12) | t(2, 0) * 1, t(0, 3) * 1
bmm.default: t(2, 3, 4), t(2, 4, 5)
addmm.default: t(3), x, t(5, 3) | t(4, 3), x, t(5, 3), beta=0, alpha=2
baddbmm.default: t(5), t(2, 3, 4), t(2, 4, 5), beta=2, alpha=0.125
addbmm.default: t(5), t(2, 3, 4), t(2, 4, 5)
sum.dim_IntList mean.dim: x, [1] | t(2, 3, 4), [0, -1], True | t(0, 3), [0] | t(), None
amax.default amin.default logsumexp.default: x, [1] | t(2, 3, 4), [0, -1], True
argmax.default argmin.default: x | x, 0, True
max.dim min.dim prod.dim_int any.dim cumsum.default cumprod.default: x, 1 | t(), 0
any.dims: x, [0, 1] | x, [] | t(0, 3), [0]
var.correction var_mean.correction std.correction std_mean.correction: x, [1] | x + 1000, correction=0 | t(0, 3), [0] | t(1, 3), [0]
linalg_vector_norm.default: x | x * 0, 2, [1] | x, 0.5, [0] | x, -1, [0] | x, math.inf, [1], True | x, 0 | x, 3, [1] | t(3, 1), 2, [1]
mse_loss.default: x, t(4, 5) | x, t(5), 0 | x, t(4, 5), 2
cosine_similarity.default: x, t(5)
_cdist_forward.default: t(2, 3, 4), t(1, 5, 4), 2.0, None
native_layer_norm.default: x, [5], t(5), t(5), 1e-5 | x * 0 + 3, [4, 5], None, None, 1e-12
rms_norm.default: x, [5], t(5) | x * 0, [5], None, 1e-6
native_group_norm.default: t(2, 6, 3), t(6), t(6), 2, 6, 3, 2, 1e-5
_native_batch_norm_legit_no_training.default: t(2, 3, 4), t(3), None, t(3), t(3).abs(), 0.1, 1e-5
_native_batch_norm_legit_functional.default: t(2, 3, 4), t(3), t(3), t(3), t(3).abs(), True, 0.1, 1e-5
_native_batch_norm_legit.no_stats: x, None, t(5), True, 0.1, 1e-5
_softmax.default _log_softmax.default: x, 0, False | t(0, 3) / 1, 0, False | t(), 0, False
_safe_softmax.default: x, 1 | x + hiding, 1
sort.default: x
sort.stable: t(2, 40).sign(), stable=True, descending=True | x, stable=True, dim=0
topk.default: x, 3 | x, 4, 0, False
kthvalue.default: x, 2
searchsorted.Tensor: x.sort()[0], t(4, 3), right=True | t(6).sort()[0], x | x, t(4, 2), sorter=x.argsort() | t(0), x
searchsorted.Tensor: t(7).sort()[0].index_fill(0, torch.arange(3, 7), math.nan), x
searchsorted.Scalar: x[0].sort()[0], 1
bucketize.Tensor: x, t(3).sort()[0]
bucketize.Scalar: 1, t(3).sort()[0]
isin.Tensor_Tensor: x, x.flip(0)[:2] | x, torch.cat([x[0] / 0 * 0, x[1], t(40)]), invert=True
histc.default: x, 4 | x, 3, -1, 2
convolution.default: t(2, 4, 7), t(6, 2, 3), t(6), [2], [1], [1], False, [0], 2
convolution.default: t(1, 2, 7, 8), t(2, 2, 3, 3), None, [1], [1], [1, 2], False, [0], 1
convolution.default: t(2, 4, 3, 3), t(4, 1, 2, 3), t(2), [2, 1], [1, 0], [1, 2], True, [1, 0], 2
convolution_backward.default: t(2, 6, 3), t(2, 4, 8), t(6, 2, 3), [6], [2], [0], [1], False, [0], 2, [True] * 3
convolution_backward.default: t(2, 3, 5), t(2, 4, 3), t(4, 3, 3), [3], [2], [1], [1], True, [0], 1, [True] * 3
max_pool2d_with_indices.default: t(2, 6, 7), [3, 2], [2], [1], [1, 2], True
max_pool3d_with_indices.default avg_pool3d.default: t(1, 4, 5, 4), [2, 3, 2]
adaptive_max_pool2d.default _adaptive_avg_pool2d.default: t(2, 6, 7), [3, 4] | t(1, 2, 5), [5, 1]
adaptive_max_pool3d.default _adaptive_avg_pool3d.default: t(1, 4, 5, 2), [2, 3, 3]
avg_pool2d.default: t(2, 6, 7), [3, 2], [2], [1], True, False | t(2, 6, 7), [3], [2], [1], True | t(1, 4, 4), [2], [], [0], False, True, 3
max_pool2d_with_indices_backward.default: t(1, 2, 2), t(1, 4, 4), [2], [2], [0], [1], False, torch.tensor([[[0, 3], [9, 10]]])
max_pool3d_with_indices_backward.default: t(1, 1, 1, 1), t(1, 2, 2, 2), [2], [2], [0], [1], False, i(8, 1, 1, 1, 1)
adaptive_max_pool2d_backward.default: t(1, 2, 2), t(1, 3, 3), i(9, 1, 2, 2)
adaptive_max_pool3d_backward.default: t(1, 1, 2, 2), t(1, 1, 3, 3), i(9, 1, 1, 2, 2)
avg_pool2d_backward.default: t(1, 3, 3), t(1, 5, 5), [3], [2], [1], False, False, None
avg_pool3d_backward.default: t(1, 1, 1, 2), t(1, 2, 2, 4), [2], [2], [0], False, True, None
_adaptive_avg_pool2d_backward.default: t(2, 3, 7), t(2, 5, 3)
_adaptive_avg_pool3d_backward.default: t(1, 2, 3, 1), t(1, 4, 4, 2)
upsample_linear1d.default: t(1, 2, 5), [8], True | t(1, 2, 5), [8], False, 1.7
upsample_linear1d.vec: t(1, 2, 5), None, False, [0.5]
upsample_bilinear2d.default: t(1, 2, 3, 7), [5, 4], False
upsample_bilinear2d.vec: t(1, 2, 3, 4), None, False, [2.0, 1.5] | t(1, 2, 3, 4), [1, 7], True, None
upsample_trilinear3d.default: t(1, 1, 2, 3, 2), [3, 2, 5], True
upsample_trilinear3d.vec: t(1, 1, 2, 3, 2), [3, 2, 5], False, None
scaled_dot_product_attention.default: *heads, hiding, enable_gqa=True | *heads, is_causal=True, enable_gqa=True
_scaled_dot_product_attention_math.default: *heads, hiding, enable_gqa=True
_scaled_dot_product_flash_attention_for_cpu.default: *heads, attn_mask=hiding
_scaled_dot_product_flash_attention_for_cpu_backward.default: t(2, 4, 4, 8), *heads, *attended(*heads), 0.0, False
"""
CALLS = {}
for _line in _TABLE.strip().splitlines():
    _names, _calls = _line.split(": ", 1)
    for _name in _names.split():
        CALLS.setdefault(f"aten.{_name}", []).extend(_calls.split(" | "))

_BY_TYPE = {
    "Tensor": ["t(20, 25)"],
    "number": ["3", "0.3"],
    "bool": ["False"],
    "List[Tensor]": ["[t(4, 5), t(5)]"],
    "List[number]": ["[2, 3]"],
}


def _from_schema(op):
    required = [argument for argument in op._schema.arguments if not argument.has_default_value()]
    choices = [_BY_TYPE.get(str(argument.type), []) for argument in required]
    if op.name().startswith("aten::_foreach") and str(required[-1].type) == "Tensor":
        choices[-1] = ["t()"]
    return [", ".join(arguments) for arguments in itertools.product(*choices)]


def calls_of(op, dtype):
    """Those that can be built in this dtype. The op may still reject them."""

    def t(*shape):
        return torch.rand(shape) < 0.5 if dtype is torch.bool else (torch.randn(shape) * 3).to(dtype)

    names = {
        "torch": torch,
        "math": math,
        "t": t,
        "i": lambda limit, *shape: torch.randint(limit, shape),
        "mask": lambda *shape: torch.rand(shape) < 0.5,
        "nonzero": lambda x: x + (x == 0),
        "attended": aten._scaled_dot_product_flash_attention_for_cpu,
        "call": lambda *args, **kwargs: (args, kwargs),
        "x": t(4, 5),
    }
    if dtype.is_floating_point:
        names["hiding"] = torch.zeros(4, 5, dtype=dtype).index_fill(0, torch.tensor(1), -math.inf)
        names["heads"] = t(2, 4, 4, 8) / 3, t(2, 2, 5, 8) / 3, t(2, 2, 5, 8)
    for text in CALLS.get(str(op)) or _from_schema(op):
        try:
            yield eval(f"call({text})", names)
        except (RuntimeError, NameError):
            assert dtype is not torch.float32, text
