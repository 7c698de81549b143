"""What is true of an op, and no schema or tag says. Each op has one row, and every pass asks here.

A key is an op's qualified name, as a build of torch may lack the op. With an overload, it speaks for that one alone.
"""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload


class Trait(enum.Enum):
    # Aliasing.
    VIEW_OR_COPY = enum.auto()  # It returns either, as its argument's strides allow.
    RESHAPES = enum.auto()  # And the view may have any strides.
    SETS_MEMORY_FORMAT = enum.auto()  # And the view is the argument itself.
    NEW_RESULT = enum.auto()  # Though it is composite, it never returns a view of an argument.
    UNDECLARED_VIEW = enum.auto()  # It may return a view, though its schema does not say so and no rule says which.
    DROPOUT = enum.auto()  # It returns its argument if `p` is 0 or `train` is false.
    MARKS_GRADIENT = enum.auto()  # It returns its argument, and only autograd can tell.
    CHANGES_METADATA = enum.auto()
    ALLOCATES_NON_DENSE = enum.auto()
    PICKS_COMPONENT = enum.auto()  # Of complex numbers.
    # What the layout of its result follows.
    FIXED_RANK = enum.auto()  # Its shape is its own, whatever those of its arguments are.
    FIXED_STRIDES = enum.auto()
    SPELLS_SHAPE = enum.auto()  # An argument repeats the shape of its tensor.
    FAKE_STRIDES_DIFFER = enum.auto()  # From the real ones, for operands that are not contiguous.
    CHOOSES_KERNEL = enum.auto()  # By a global setting, and each kernel has strides of its own.
    # What it reads.
    SIZE_QUERY = enum.auto()
    READS_SHAPE_ONLY = enum.auto()
    READS_STRIDES = enum.auto()
    READS_STORAGE = enum.auto()  # It counts from the start of the storage.
    TAKES_STRIDES = enum.auto()  # It finds its elements by strides that it is given.
    LOOPS_OVER_SIZES = enum.auto()  # Even on meta tensors, it takes as long as its input is.
    ASSERTION = enum.auto()
    # How it writes.
    OVERWRITES = enum.auto()  # The old value does not matter.
    IDEMPOTENT = enum.auto()  # With scalar arguments, doing it twice to an element is doing it once.
    ELEMENTWISE = enum.auto()  # Though it is not tagged pointwise.
    OUT_MAY_BE_SELF = enum.auto()
    BACKWARD_IGNORES_SELF = enum.auto()
    NO_DERIVATIVE = enum.auto()  # Though the op that writes has one, which is zero.
    SCATTERS = enum.auto()  # It changes a few elements, and copies all the others.
    SAMPLES_IN_MEMORY_ORDER = enum.auto()  # Also for a non-dense tensor, unlike `normal`.
    NO_FUNCTIONAL_FORM = enum.auto()  # It changes autograd or allocator state, which no value can stand for.
    # The strides of its `out` variant. Most give a resized `out` those of a new result.
    CONTIGUOUS_RESULT = enum.auto()  # From contiguous operands, on fake and real tensors alike.
    COPIES_INTO_OUT = enum.auto()
    COPIES_INTO_NONEMPTY_OUT = enum.auto()


class HiddenWrite(NamedTuple):
    """Arguments that an op writes whatever its schema says, and only if the argument `switch` is true."""

    arguments: tuple[str, ...]
    switch: str | None = None


STATISTICS = ("running_mean", "running_var")
T = Trait


def _writes(*arguments: str) -> tuple[HiddenWrite, Trait]:
    """For an op outside ATen, which may return what it wrote."""
    return HiddenWrite(arguments), T.UNDECLARED_VIEW


# Ops that have the same traits share a row. A name with no namespace is ATen's.
TABLE: dict[str, tuple[Trait | HiddenWrite, ...]] = {
    "reshape": (T.VIEW_OR_COPY, T.RESHAPES, T.FIXED_RANK),
    "reshape_as flatten": (T.VIEW_OR_COPY, T.RESHAPES),
    "ravel": (T.VIEW_OR_COPY,),
    "contiguous": (T.VIEW_OR_COPY, T.SETS_MEMORY_FORMAT, T.FIXED_STRIDES),
    "to": (T.SETS_MEMORY_FORMAT,),
    "view": (T.FIXED_RANK, T.SPELLS_SHAPE),
    "expand": (T.SPELLS_SHAPE,),
    "_unsafe_view item": (T.FIXED_RANK,),
    "dropout feature_dropout alpha_dropout feature_alpha_dropout": (T.DROPOUT,),
    "dropout_ feature_dropout_ alpha_dropout_ feature_alpha_dropout_": (T.DROPOUT,),
    "refunc::custom_gradient": (T.MARKS_GRADIENT,),
    "gru lstm rnn_tanh rnn_relu": (T.LOOPS_OVER_SIZES,),
    "real imag": (T.PICKS_COMPONENT,),
    "t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ resize_as_ set_": (T.CHANGES_METADATA,),
    "as_strided_ resize_": (T.CHANGES_METADATA, T.TAKES_STRIDES),
    "as_strided as_strided_copy as_strided_scatter": (T.READS_STORAGE, T.TAKES_STRIDES),
    "_reshape_alias _reshape_alias_copy storage_offset": (T.READS_STORAGE,),
    "stride is_contiguous sym_is_contiguous is_set_to": (T.READS_STRIDES,),
    "sym_size": (T.SIZE_QUERY, T.READS_SHAPE_ONLY, T.FIXED_RANK),
    "sym_numel": (T.SIZE_QUERY, T.READS_SHAPE_ONLY),
    "sym_stride": (T.SIZE_QUERY, T.READS_STRIDES),
    "sym_storage_offset": (T.SIZE_QUERY, T.READS_STORAGE),
    "_assert_tensor_metadata": (T.ASSERTION, T.READS_SHAPE_ONLY),
    "_assert_async _assert_scalar _functional_assert_async _functional_assert_scalar": (T.ASSERTION,),
    "sym_constrain_range sym_constrain_range_for_size": (T.ASSERTION,),
    "empty_like zeros_like ones_like full_like rand_like randn_like": (T.READS_SHAPE_ONLY,),
    "new_empty new_zeros new_ones new_full": (T.READS_SHAPE_ONLY, T.FIXED_RANK, T.FIXED_STRIDES),
    "empty_strided": (T.ALLOCATES_NON_DENSE,),
    "new_empty_strided": (T.ALLOCATES_NON_DENSE, T.FIXED_STRIDES),
    "mm bmm addmm baddbmm index_select": (T.FIXED_STRIDES, T.CONTIGUOUS_RESULT),
    "linear embedding": (T.FIXED_STRIDES, T.NEW_RESULT),
    "conv1d conv2d conv3d layer_norm group_norm": (T.NEW_RESULT,),
    "cat stack": (T.CONTIGUOUS_RESULT,),
    "cumsum": (T.CONTIGUOUS_RESULT, T.OUT_MAY_BE_SELF),
    "softmax _softmax": (T.FIXED_STRIDES, T.OUT_MAY_BE_SELF),
    "cumprod tril triu sort log_softmax _log_softmax linalg_cholesky_ex linalg_inv_ex": (T.OUT_MAY_BE_SELF,),
    "copysign div.Scalar div.Tensor_mode div.Scalar_mode floor_divide xlogy pow.Scalar": (T.FAKE_STRIDES_DIFFER,),
    "logaddexp logical_and logical_or logical_xor native_dropout_backward roll pad": (T.FAKE_STRIDES_DIFFER,),
    "_native_batch_norm_legit_no_training": (T.FAKE_STRIDES_DIFFER,),
    "scaled_dot_product_attention": (T.CHOOSES_KERNEL,),
    "copy_": (T.OVERWRITES, T.IDEMPOTENT, T.ELEMENTWISE),
    "prims::copy_to": (T.OVERWRITES, T.ELEMENTWISE),
    "fill_ zero_": (T.OVERWRITES, T.IDEMPOTENT),
    "_foreach_zero_ _foreach_copy_": (T.OVERWRITES,),
    "relu_ abs_ clamp_ clamp_min_ clamp_max_ hardtanh_ floor_ ceil_ round_ trunc_ sign_": (T.IDEMPOTENT,),
    "copy masked_fill where bernoulli bernoulli_": (T.ELEMENTWISE,),
    "masked_fill_": (T.ELEMENTWISE, T.BACKWARD_IGNORES_SELF),
    "add_ sub_ neg_ addcmul_ addcdiv_ addmm_ scatter_ scatter_add_": (T.BACKWARD_IGNORES_SELF,),
    "index_put_ index_copy_ index_add_ index_fill_": (T.BACKWARD_IGNORES_SELF,),
    "index_put index_copy index_add index_fill index_reduce put": (T.SCATTERS,),
    "scatter scatter_add scatter_reduce masked_scatter": (T.SCATTERS,),
    "uniform_ uniform.default": (T.SAMPLES_IN_MEMORY_ORDER,),
    "bernoulli.p": (T.SAMPLES_IN_MEMORY_ORDER, T.NO_DERIVATIVE),
    "normal_functional bernoulli.Tensor": (T.NO_DERIVATIVE,),
    "requires_grad_ retain_grad set_data record_stream": (T.NO_FUNCTIONAL_FORM,),
    "cholesky cholesky_solve _fft_c2c _fft_c2r _fft_r2c": (T.COPIES_INTO_OUT,),
    "fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_fftfreq fft_rfftfreq": (T.COPIES_INTO_OUT,),
    "fft_rfft fft_rfft2 fft_rfftn fft_irfft fft_irfft2 fft_irfftn": (T.COPIES_INTO_OUT,),
    "fft_hfft fft_hfft2 fft_hfftn fft_ihfft fft_ihfft2 fft_ihfftn": (T.COPIES_INTO_OUT,),
    "cholesky_inverse linalg_eig linalg_householder_product ormqr geqrf": (T.COPIES_INTO_NONEMPTY_OUT,),
    # Views that no schema declares.
    "set dequantize _nested_compute_contiguous_strides_offsets prims::device_put": (T.UNDECLARED_VIEW,),
    "inductor::_alloc_from_pool inductor::_reinterpret_tensor symm_mem::get_remote_tensors": (T.UNDECLARED_VIEW,),
    "_c10d_functional::wait_tensor _c10d_functional::wait_tensors": (T.UNDECLARED_VIEW,),
    "_c10d_functional::_wrap_tensor_autograd c10d_functional::wait_tensor": (T.UNDECLARED_VIEW,),
    # Writes that no schema declares.
    "batch_norm native_batch_norm": (HiddenWrite(STATISTICS, "training"), T.FAKE_STRIDES_DIFFER, T.NEW_RESULT),
    "_native_batch_norm_legit": (HiddenWrite(STATISTICS, "training"), T.FAKE_STRIDES_DIFFER),
    "_batch_norm_impl_index cudnn_batch_norm miopen_batch_norm": (HiddenWrite(STATISTICS, "training"),),
    "instance_norm": (HiddenWrite(STATISTICS, "use_input_stats"),),
    "batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts": (HiddenWrite(STATISTICS),),
    "c10d::_allgather_base_ c10d::_reduce_scatter_base_ c10d::gather_into_tensor_": _writes("output_tensor"),
    "c10d::allgather_ c10d::alltoall_ c10d::gather_ c10d::reduce_scatter_ c10d::scatter_": _writes("output_tensors"),
    "c10d::allgather_coalesced_": _writes("output_lists"),
    "c10d::allgather_into_tensor_coalesced_ c10d::reduce_scatter_tensor_coalesced_": _writes("outputs"),
    "c10d::allreduce_ c10d::allreduce_coalesced_ c10d::broadcast_ c10d::reduce_": _writes("tensors"),
    "c10d::recv_ c10d::recv_any_source_ _c10d_functional::batch_p2p_ops": _writes("tensors"),
    "c10d::alltoall_base_": _writes("output"),
    "_c10d_functional::irecv symm_mem::nccl_put_with_signal": _writes("tensor"),
    "fsdp::all_gather_copy_in": _writes("all_gather_output"),
    "inductor::accumulate_grad_": _writes("variable", "variable_grad"),
    "inductor::resize_storage_bytes_": (*_writes("variable"), T.NO_FUNCTIONAL_FORM),
    "symm_mem::nvshmem_put_with_signal": _writes("tensor", "sigpad"),
    "symm_mem::one_shot_all_reduce_copy": _writes("symm_buffer"),
}
BY_NAME = {name if "::" in name else f"aten::{name}": row for names, row in TABLE.items() for name in names.split()}


def has(subject: object, trait: Trait) -> bool:
    """For an op or a node. A tensor method, or a function of torch's, has the traits of the ATen op of its name."""
    if isinstance(subject, Node):
        if subject.op not in ("call_function", "call_method"):
            return False
        subject = subject.target
    return trait in _row(subject)


def hidden_write(op: OpOverload) -> HiddenWrite | None:
    return next((fact for fact in _row(op) if isinstance(fact, HiddenWrite)), None)


@functools.cache
def is_elementwise(op: OpOverload) -> bool:
    """Whether each element of its result depends only on the same element of its operands."""
    stem = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"), None)
    related = _torch.overloads(stem) if op.namespace == "aten" and isinstance(stem, _torch.OpOverloadPacket) else []
    return has(op, T.ELEMENTWISE) or any(torch.Tag.pointwise in overload.tags for overload in (op, *related))


@functools.lru_cache(maxsize=1 << 12)
def _row(target: object) -> tuple[Trait | HiddenWrite, ...]:
    if op := _torch.aten_op(target):
        name = _torch.schema(op).name
        return BY_NAME.get(name, ()) + BY_NAME.get(f"{name}.{_torch.schema(op).overload_name or 'default'}", ())
    if isinstance(target, _torch.OpOverloadPacket):
        return BY_NAME.get(str(target).replace(".", "::"), ())
    if isinstance(target, str) or _torch.is_tensor_function(target):
        return BY_NAME.get(f"aten::{getattr(target, '__name__', target)}", ())
    return ()
