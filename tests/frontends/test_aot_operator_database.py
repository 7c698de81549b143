"""`aot_export_module` over PyTorch's operator database: eager's answer, or a refusal where torch's call fails too.

REFUNC_EVERY=1 runs every op; by default it is each ninetieth.
"""

import functools
import os
from unittest import mock

import pytest
import torch
from oracle import assert_no_writes, module
from torch._decomp import core_aten_decompositions
from torch._functorch.aot_autograd import aot_export_module as stock_aot_export_module
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import refunc

EVERY = int(os.environ.get("REFUNC_EVERY", "90"))
DEFINED = [info for info in op_db if "empty" not in info.name]  # Those give whatever the memory held.
SEE_STRIDES = ("as_strided", "resize")  # Their samples address the storage of a dense tensor.
CORE = dict(core_aten_decompositions().items())
SETTINGS = [(False, None, None), (False, CORE, True), (True, None, True), (True, CORE, None)]  # Joint, table, dynamic.
LAYOUTS = {
    "dense": lambda tensor: tensor.clone(),
    "permuted": lambda tensor: reverse_dims(reverse_dims(tensor).clone(memory_format=torch.contiguous_format)),
    "sliced": lambda tensor: tensor.new_zeros((*tensor.shape, 2))[..., 1].copy_(tensor),
}


def reverse_dims(tensor):
    return tensor.permute(list(reversed(range(tensor.dim()))))


def unseeded(op, *args, **kwargs):
    """The database seeds the generator around each random op, which no graph can do."""
    return op(*args, **kwargs)


def model_for(info, sample, joint):
    flat, spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def forward(self, *tensors):
        supply = iter(tensors)
        args, kwargs = pytree.tree_unflatten([next(supply) if torch.is_tensor(leaf) else leaf for leaf in flat], spec)
        with mock.patch.object(common_methods_invocations, "wrapper_set_seed", unseeded):
            results = tuple(filter(torch.is_tensor, pytree.tree_leaves(info.op(*args, **kwargs))))
        return (
            (sum(result.abs().sin().square().sum() for result in results if result.requires_grad),)
            if joint
            else results
        )

    return module(forward), list(filter(torch.is_tensor, flat))


def fresh(tensors, layout):
    torch.manual_seed(42)
    copies = [LAYOUTS[layout if tensor.layout is torch.strided else "dense"](tensor.detach()) for tensor in tensors]
    return [copied.detach().requires_grad_(tensor.requires_grad) for copied, tensor in zip(copies, tensors)]


def in_eager(model, inputs, joint):
    """The outputs, the inputs afterwards, and the gradient of each input that has one."""
    outputs = model(*inputs)
    if joint:
        outputs[0].backward()
    return list(outputs), inputs, {index: given.grad for index, given in enumerate(inputs) if given.grad is not None}


def by_graph(export, model, make_inputs, joint, table, dynamic):
    options = {"trace_joint": joint, "output_loss_index": 0 if joint else None, "dynamic_shapes": dynamic}
    graph, signature = export(model, make_inputs(), decompositions=table, **options)
    assert_no_writes(graph)
    inputs, tokens = [given.detach() for given in make_inputs()], [torch.empty(0)] * len(signature.input_tokens)
    results = dict(zip((node.name for node in graph.graph.output_node().args[0]), graph(*tokens, *inputs)))
    for output, name in signature.user_inputs_to_mutate.items():
        inputs[signature.user_inputs.index(name)] = results[output]
    found = signature.backward_signature.gradients_to_user_inputs if joint else {}
    gradients = {signature.user_inputs.index(name): results[output] for output, name in found.items()}
    return [results[name] for name in signature.user_outputs], inputs, gradients


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True)


def torch_is_right(expected, *call):
    try:
        assert_close(by_graph(stock_aot_export_module, *call), expected)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("info", DEFINED[::EVERY], ids=lambda info: info.full_name)
@pytest.mark.filterwarnings("ignore")
def test_graph_equals_eager_or_is_refused_where_torch_fails_too(info):
    dtypes = [dtype for dtype in (torch.float32, torch.int64, torch.complex64) if info.supports_dtype(dtype, "cpu")]
    layouts = ["dense"] if info.name.startswith(SEE_STRIDES) else list(LAYOUTS)
    judged = 0
    for turn, (joint, table, dynamic) in enumerate(SETTINGS if dtypes else ()):
        if joint and not (info.supports_autograd and dtypes[0].is_floating_point):
            continue
        samples = list(info.sample_inputs("cpu", dtypes[0], requires_grad=joint))
        model, tensors = model_for(info, samples[-1 - turn * len(samples) // len(SETTINGS)], joint)
        make_inputs = functools.partial(fresh, tensors, layouts[(turn + DEFINED.index(info)) % len(layouts)])
        call = model, make_inputs, joint, table, dynamic
        try:
            expected = in_eager(model, make_inputs(), joint)
        except Exception:
            continue
        try:
            actual = by_graph(refunc.aot_export_module, *call)
        except refunc.RefuncError:
            if torch_is_right(expected, *call):
                raise
        else:
            assert_close(actual, expected)
            judged += 1
    if not judged:
        pytest.skip("eager rejects the samples, or no tracer can take them")
