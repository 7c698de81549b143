"""`aot_export_module` over PyTorch's operator database: eager's answer wherever torch's call gives it.

REFUNC_EVERY=1 runs every op; by default it is each ninetieth.
"""

import os
import warnings

import pytest
import torch
from oracle import assert_no_writes, module
from torch._decomp import core_aten_decompositions
from torch._functorch.aot_autograd import aot_export_module as stock_aot_export_module
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import refunc

EVERY = int(os.environ.get("REFUNC_EVERY", "90"))
DEFINED = [info for info in op_db if "empty" not in info.name]  # Those give whatever the memory held.
CORE = dict(core_aten_decompositions().items())
WAYS = [(False, None, None), (False, CORE, True), (True, None, True), (True, CORE, None)]  # Joint, table, dynamic.


def model_for(info, sample, joint):
    flat, spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def forward(self, *tensors):
        supply = iter(tensors)
        args, kwargs = pytree.tree_unflatten([next(supply) if torch.is_tensor(e) else e for e in flat], spec)
        results = tuple(filter(torch.is_tensor, pytree.tree_leaves(info.op(*args, **kwargs))))
        return (sum(each.sin().abs().sum() for each in results if each.requires_grad),) if joint else results

    return module(forward), [each for each in flat if torch.is_tensor(each)]


def fresh(tensors):
    torch.manual_seed(42)  # The database's random ops set this seed themselves.
    return [each.detach().clone().requires_grad_(each.requires_grad) for each in tensors]


def in_eager(model, tensors, joint):
    """The outputs, the inputs afterwards, and the gradient of each input that has one."""
    outputs = model(*(inputs := fresh(tensors)))
    if joint:
        outputs[0].backward()
    return list(outputs), inputs, {index: each.grad for index, each in enumerate(inputs) if each.grad is not None}


def by_graph(export, model, tensors, joint, table, dynamic):
    options = {"trace_joint": joint, "output_loss_index": 0 if joint else None, "dynamic_shapes": dynamic}
    graph, signature = export(model, fresh(tensors), decompositions=table, **options)
    assert_no_writes(graph)
    inputs, tokens = [each.detach() for each in fresh(tensors)], [torch.empty(0)] * len(signature.input_tokens)
    results = dict(zip((each.name for each in graph.graph.output_node().args[0]), graph(*tokens, *inputs)))
    for output, name in signature.user_inputs_to_mutate.items():
        inputs[signature.user_inputs.index(name)] = results[output]
    found = signature.backward_signature.gradients_to_user_inputs if joint else {}
    gradients = {signature.user_inputs.index(name): results[output] for output, name in found.items()}
    return [results[name] for name in signature.user_outputs], inputs, gradients


def assert_right(expected, *call):
    torch.testing.assert_close(by_graph(*call), expected, rtol=1e-3, atol=1e-4, equal_nan=True)


def torch_is_right(expected, *call):
    try:
        assert_right(expected, stock_aot_export_module, *call)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("info", DEFINED[::EVERY], ids=lambda info: info.full_name)
def test_graph_equals_eager_wherever_that_of_torch_does(info):
    dtypes = [each for each in (torch.float32, torch.int64, torch.complex64) if info.supports_dtype(each, "cpu")]
    judged = 0
    for turn, (joint, table, dynamic) in enumerate(WAYS if dtypes else ()):
        if joint and not (info.supports_autograd and dtypes[0].is_floating_point):
            continue
        samples = list(info.sample_inputs("cpu", dtypes[0], requires_grad=joint))
        model, tensors = model_for(info, samples[-1 - turn * len(samples) // len(WAYS)], joint)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                expected = in_eager(model, tensors, joint)
            except Exception:
                continue
            try:
                assert_right(expected, refunc.aot_export_module, model, tensors, joint, table, dynamic)
                judged += 1
            except Exception:
                if torch_is_right(expected, model, tensors, joint, table, dynamic):
                    raise
    if not judged:
        pytest.skip("torch's call does not give eager's answer either")
