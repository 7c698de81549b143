"""The ops whose real kernels give the same values whatever the strides of their operands are.

tests/aliasing/test_strides.py runs each on permuted, sliced and expanded operands. A name belongs here once that test,
with REFUNC_EVERY=1, passes on every supported torch. Leaving an op out costs only a copy. Many kernels are wrong on
some strides that their fake kernels accept: attention, `sort`, `_embedding_bag`, `native_layer_norm_backward`.
"""

from __future__ import annotations

import functools

import torch

from refunc._torch import OpOverload
from refunc.ops import effects, traits
from refunc.ops.traits import Trait

aten = torch.ops.aten

_POINTWISE = """
    _prelu_kernel _to_copy abs acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp clamp_max clamp_min clip
    clone complex conj_physical copy copysign cos cosh deg2rad digamma div elu elu_backward eq erf erfc erfinv exp exp2
    expm1 fill float_power floor floor_divide fmax fmin fmod frac frexp gcd ge gelu gelu_backward gt hardshrink
    hardsigmoid hardsigmoid_backward hardswish hardtanh hypot i0 igamma igammac isclose isfinite isinf isnan isneginf
    isposinf lcm le leaky_relu leaky_relu_backward lerp lgamma log log10 log1p log2 logaddexp logaddexp2 logical_and
    logical_not logical_or logical_xor logit lt masked_fill maximum minimum mish mish_backward mul nan_to_num
    native_dropout_backward ne neg nextafter polar polygamma pow prelu rad2deg reciprocal relu relu6 remainder round
    rsqrt rsub selu sgn sigmoid sigmoid_backward sign signbit silu silu_backward sin sinc sinh softplus
    softplus_backward softshrink special_entr special_erfcx sqrt square sub tan tanh tanh_backward threshold
    threshold_backward true_divide trunc type_as where xlogy
"""
_REDUCTIONS = """
    _log_softmax _safe_softmax _softmax _softmax_backward_data all amax amin aminmax any argmax argmin count_nonzero
    cummax cummin cumprod cumsum kthvalue linalg_vector_norm log_softmax logcumsumexp logsumexp max mean min nansum norm
    prod softmax std std_mean sum topk var var_mean
"""
_MOVES = """
    bucketize cat col2im constant_pad_nd diag_embed diagonal_scatter embedding embedding_dense_backward flip gather
    im2col index index_add index_copy index_fill index_put index_reduce index_select masked_scatter masked_select
    nonzero one_hot pixel_shuffle pixel_unshuffle put reflection_pad1d reflection_pad2d repeat repeat_interleave
    replication_pad1d replication_pad2d roll scatter scatter_add scatter_reduce searchsorted select_backward
    select_scatter slice_backward slice_scatter stack take take_along_dim tile tril triu unsafe_split
"""
_LAYERS = """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d _fft_c2c _fft_c2r _fft_r2c
    _native_batch_norm_legit _native_batch_norm_legit_no_training adaptive_avg_pool1d adaptive_avg_pool2d addbmm addmm
    addmv addr avg_pool1d avg_pool2d avg_pool2d_backward avg_pool3d baddbmm batch_norm bmm conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d convolution convolution_backward cross_entropy_loss dot dropout
    einsum glu grid_sampler_2d group_norm layer_norm linear matmul max_pool2d max_pool2d_with_indices
    max_pool2d_with_indices_backward mm mse_loss mv native_batch_norm native_layer_norm nll_loss_backward
    nll_loss_forward outer pad rms_norm upsample_bicubic2d upsample_bilinear2d upsample_nearest2d
"""
NAMES = frozenset(f"{_POINTWISE} {_REDUCTIONS} {_MOVES} {_LAYERS}".split())
# They reinterpret memory, which their fake kernels allow for more layouts than the real ones do.
_CASTS = (aten.view.dtype, aten.view_copy.dtype, aten.view_as_complex.default, aten.view_as_complex_copy.default)
_READ_ONE_ELEMENT = (aten.item.default, aten._local_scalar_dense.default)


@functools.cache
def holds_for(op: OpOverload) -> bool:
    """Also for a view, and for an op that reads no more than a shape or one element."""
    if op.namespace != "aten" or op in _CASTS or effects.signature(op).written:
        return op is aten.copy_.default
    if traits.has(op, Trait.READS_STORAGE) or traits.has(op, Trait.READS_STRIDES):
        return False
    if traits.has(op, Trait.READS_SHAPE_ONLY) or traits.has(op, Trait.ASSERTION) or op in _READ_ONE_ELEMENT:
        return True
    is_view = op.is_view or op is aten._unsafe_view.default or torch.Tag.view_copy in op.tags
    return is_view or op.overloadpacket.__name__ in NAMES
