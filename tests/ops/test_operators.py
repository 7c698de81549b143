"""Every in-place and out= op in PyTorch's operator database, in settings that stress a functional form.

REFUNC_EVERY=1 runs every op; by default it is each twelfth.
"""

import itertools
import os
import random
import warnings

import pytest
import torch
from oracle import assert_no_writes, assert_same_call, copies, trace
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import refunc

EVERY = int(os.environ.get("REFUNC_EVERY", "12"))
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
# Eager picks its sampler by the target's layout, which no pure op can repeat; see notes/limits.md.
NOT_REPEATABLE = {("normal.in_place", "window"), ("normal.in_place", "input window")}
# These eager kernels ignore the strides of `out`, and scramble their result or corrupt the heap.
IGNORE_STRIDES = ("nn.functional.gelu", "narrow_copy", "nn.functional.avg_pool3d", "lu_unpack", "linalg.lu")
NOT_REPEATABLE |= {(name, "permuted out") for name in IGNORE_STRIDES}


# The refusals that notes/limits.md lists, by setting.
MAY_REFUSE = {"operand is the target": "order of the writes", "input": "changes the shape", "larger out": "batch_norm"}


def transposed(tensor):
    flip = list(range(tensor.dim()))[::-1]
    return tensor.permute(flip).clone(memory_format=torch.contiguous_format).permute(flip)


def spread(tensor):
    """A base with gaps, of which `base[..., 1]` equals the tensor."""
    return torch.stack([tensor, tensor], -1)


def widened(tensor):
    return tensor.double() if tensor.dtype is torch.float32 else tensor


# Each takes (the op, the sample's tensors) and gives a program and its inputs.
IN_PLACE = {
    "contiguous": lambda op, x, *rest: (lambda x, *r: op(x.clone(), *r), (x, *rest)),
    "permuted": lambda op, x, *rest: (lambda x, *r: op(transposed(x), *r), (x, *rest)),
    "window": lambda op, x, *rest: (lambda x, *r: (op((base := spread(x))[..., 1], *r) * 1, base), (x, *rest)),
    "input": lambda op, x, *rest: (lambda x, *r: op(x, *r), (transposed(x), *rest)),
    "input window": lambda op, x, *rest: (lambda base, *r: op(base[..., 1], *r) * 1, (spread(x), *rest)),
    "permuted operands": lambda op, x, *rest: (lambda x, *r: op(x.clone(), *r), (x, *map(transposed, rest))),
    "wider operands": lambda op, x, *rest: (lambda x, *r: op(x.clone(), *r), (x, *map(widened, rest))),
    "operand is the target": lambda op, x, *rest: (lambda x, *r: op(y := x.clone(), y, *r[1:]), (x, *rest)),
    "operand beside the target": lambda op, x, *rest: (
        lambda x, *r: (op((b := spread(x))[..., 1], b[..., 0], *r[1:]) * 1, b),
        (x, *rest),
    ),
}
OUTS = {
    "out": lambda like: torch.zeros(like.shape, dtype=like.dtype),
    "permuted out": lambda like: transposed(torch.zeros(like.shape, dtype=like.dtype)),
    "wider out": lambda like: widened(torch.zeros(like.shape, dtype=like.dtype)),
    "empty out": lambda like: torch.zeros(0, dtype=like.dtype),
    "larger out": lambda like: torch.zeros(like.numel() + 3, dtype=like.dtype),
}


def samples(info, count=2):
    dtypes = sorted(info.supported_dtypes("cpu"), key=str)
    found = (
        list(itertools.islice(info.sample_inputs("cpu", torch.float32 if torch.float32 in dtypes else dtypes[0]), 60))
        if dtypes
        else []
    )
    random.Random(info.full_name).shuffle(found)
    found.sort(
        key=lambda sample: not torch.is_tensor(sample.input) or sample.input.dim() < 2 or sample.input.numel() < 2
    )
    return found[:count]


def bound(function, sample):
    """The function on the sample's tensors alone, and those tensors."""
    leaves, spec = pytree.tree_flatten(
        ((sample.input, *sample.args), sample.kwargs), lambda x: isinstance(x, torch.Size)
    )

    def call(*tensors, **extra):
        supply = iter(tensors)
        args, kwargs = spec.unflatten([next(supply) if torch.is_tensor(leaf) else leaf for leaf in leaves])
        return function(*args, **kwargs, **extra)

    return call, [leaf.detach().clone() for leaf in leaves if torch.is_tensor(leaf)]


def settings(info):
    for sample in samples(info):
        if info.inplace_variant and torch.is_tensor(sample.input):
            call, tensors = bound(info.inplace_variant, sample)
            for name, setting in IN_PLACE.items():
                if len(tensors) > 1 or "operand" not in name:
                    yield (name, "fake", lambda setting=setting, call=call, tensors=tensors: setting(call, *tensors))
            yield "window", "symbolic", lambda call=call, tensors=tensors: IN_PLACE["window"](call, *tensors)
        if info.supports_out:
            for name in OUTS:
                yield (name, "fake", lambda name=name, sample=sample: with_outs(*bound(info, sample), OUTS[name]))


def with_outs(call, tensors, make):
    like = call(*copies(tensors))

    def program(*inputs):
        outs = make(like) if torch.is_tensor(like) else tuple(map(make, like))
        call(*inputs, out=outs)
        return outs

    return program, tuple(tensors)


def faithful_graph(build, mode):
    """The graph and its inputs, or None where eager or the tracer fails, so that there is nothing to judge."""
    try:
        program, inputs = build()
        graph = trace(program, *inputs, mode=mode)
        assert_same_call(program, graph, inputs, rtol=0, atol=0)
    except Exception:
        return None
    return graph, inputs


OPS = [
    info
    for info in op_db
    if (info.inplace_variant or info.supports_out) and not info.name.startswith(("empty", "resize", "sparse"))
]


@pytest.mark.parametrize("info", OPS[::EVERY], ids=lambda info: info.full_name)
def test_operator(info):
    judged, failures = 0, []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, mode, build in settings(info):
            if (info.full_name, name) in NOT_REPEATABLE or not (case := faithful_graph(build, mode)):
                continue
            graph, inputs = case
            judged += 1
            try:
                result = refunc.functionalize(graph)
                assert_no_writes(result)
                assert_same_call(graph, result, inputs, **({} if inputs and inputs[0].itemsize == 1 else CLOSE))
            except Exception as error:
                if not (isinstance(error, refunc.RefuncError) and MAY_REFUSE.get(name, "\0") in str(error)):
                    failures.append(f"{name}, {mode}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
    assert not failures, "\n".join(failures)
    if not judged:
        pytest.skip("torch cannot trace this op's writing forms")


# Not as_strided: eager drops the gradient of elements that lie outside its argument.
DIFFERENTIABLE = [
    info for info in OPS if info.inplace_variant and info.supports_inplace_autograd and info.name != "as_strided"
]


@pytest.mark.parametrize("info", DIFFERENTIABLE[::EVERY], ids=lambda info: info.full_name)
def test_operator_gradient(info):
    compared = 0
    for sample in (
        sample for sample in samples(info, 60) if not sample.broadcasts_input and sample.input.is_floating_point()
    ):
        call, tensors = bound(info.inplace_variant, sample)
        program, inputs = IN_PLACE["window"](call, *map(widened, tensors))  # `float_power_` takes only float64.

        def gradient(fn, inputs=inputs):
            torch.manual_seed(0)
            x = inputs[0].clone().requires_grad_()
            return torch.autograd.grad(sum(result.sum() for result in fn(x, *inputs[1:])), x)

        if compared < 2 and (case := faithful_graph(lambda program=program, inputs=inputs: (program, inputs), "fake")):
            try:
                expected = gradient(case[0])
            except RuntimeError:
                continue  # Eager has no gradient to compare with.
            torch.testing.assert_close(gradient(refunc.functionalize(case[0])), expected, equal_nan=True, **CLOSE)
            compared += 1
    assert compared
