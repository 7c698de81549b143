"""Higher-order ops that are not torch's, and users' kernels."""

import operator

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_no_writes, assert_same_call, aten, calls, module, ops, trace
from torch._higher_order_ops.base_hop import BaseHOP
from torch._higher_order_ops.utils import autograd_not_implemented
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensorMode

import refunc

X = torch.randn(2, 3)


class Fused(BaseHOP):
    def __call__(self, subgraph, *operands, tile=None):
        return super().__call__(subgraph, *operands, tile=tile)


class Launch(HigherOrderOperator):
    def __call__(self, x):
        return super().__call__(x)


def vendor_op(name, kernel, functional):
    op = Launch(name)
    op.py_impl(torch._C.DispatchKey.CompositeExplicitAutograd)(kernel)
    op.py_impl(torch._C.DispatchKey.Autograd)(autograd_not_implemented(op, deferred_error=True))
    op.py_impl(FakeTensorMode)(lambda mode, x: mode.from_tensor(torch.empty(x.shape)))
    op.py_functionalize_impl(functional)
    return op


def passed_on(context, x):
    with context.redispatch_to_next():
        return context.wrap_tensors(doubling(context.unwrap_tensors(x)))


fused = Fused("vendor_fused")
doubling = vendor_op("vendor_doubling", lambda x: x * 2, passed_on)
bumping = vendor_op("vendor_bumping", lambda x: x.add_(1) * 2, lambda context, x: x.add_(1) * 2)


def with_inserted(call):
    """A program in which a pass has put `call(graph, x)` in the place of `cos`."""
    program = torch.export.export(module(lambda self, x: ((y := x.sin()).cos().relu_(), y)), (X,))
    (cos,) = program.graph.find_nodes(op="call_function", target=aten.cos.default)
    with program.graph.inserting_before(cos):
        made = call(program.graph, cos.args[0])
    made.meta.update(cos.meta)
    cos.replace_all_uses_with(made)
    program.graph.erase_node(cos)
    program.graph_module.recompile()
    return program


def test_the_subgraph_of_a_base_hop_is_lowered():
    def call(graph, x):
        graph.owning_module.body = trace(lambda y: (F.silu(y.mul_(2)).add_(1),), X)
        results = graph.call_function(fused, (graph.get_attr("body"), x), {"tile": 8})
        return graph.call_function(operator.getitem, (results, 0))

    result = refunc.run_decompositions(with_inserted(call))
    assert_no_writes(result)
    assert {"vendor_fused", "sigmoid"} <= set(ops(result))
    assert_same_call(lambda x: ((F.silu(y := x.sin() * 2) + 1).relu(), y), result.module(), (X,))


def test_an_op_with_a_functionalization_rule_is_kept():
    program = with_inserted(lambda graph, x: graph.call_function(doubling, (x,)))
    result = refunc.functionalize(program)
    assert doubling in [node.target for node in calls(result)]
    assert_same_call(program.module(), result.module(), (X,))


def test_a_rule_that_writes_shows_that_the_op_does():
    program = with_inserted(lambda graph, x: graph.call_function(bumping, (x,)))
    with pytest.raises(refunc.UnsupportedWriteError, match="effects are unknown"):
        refunc.functionalize(program)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="CuTeDSL kernels came with torch 2.16")
def test_a_cutedsl_kernel_gets_its_functional_form(monkeypatch):
    from torch._higher_order_ops import cutedsl_kernel_wrap as cute

    info = cute.CuteDSLHostFnInfo(("source", "result", "stream"), "stream", frozenset(), {}, {})
    monkeypatch.setattr(cute, "get_host_fn_info", lambda fn: info)  # It would need the DSL.
    table = cute.cutedsl_kernel_side_table
    indices = (
        table.add_kernel(cute.CuteDSLKernel(lambda source, result, stream: None, ("result",))),
        table.add_constant_args({}),
    )

    def program(x):
        y = torch.zeros(2, 3)
        cute.cutedsl_kernel_wrapper_mutation(*indices, {"source": x, "result": y[0]})
        return y

    result = refunc.functionalize(trace(program, X))
    assert_no_writes(result)
    (kernel,) = result.graph.find_nodes(op="call_function", target=cute.cutedsl_kernel_wrapper_functional)
    assert list(kernel.kwargs["tensors_to_clone"]) == ["result"]
    assert ops(result)[-1] == "select_scatter"
