"""What calls write, and calls whose effects are unknown."""

import copy

import pytest
import torch
from oracle import assert_refused, assert_same_call, assert_same_module, aten, trace
from torch import nn
from torch.ao.quantization.fake_quantize import default_fused_per_channel_wt_fake_quant

import refunc
from refunc.ops import traits

HIDDEN_WRITERS = {name: row[0] for name, row in traits.BY_NAME.items() if isinstance(row[0], traits.HiddenWrite)}


def mystery(tensor):
    raise AssertionError("refunc must not run a function that it does not know")


def test_call_with_unknown_effects():
    graph = torch.fx.Graph()
    graph.output(graph.call_function(mystery, (graph.placeholder("x"),)))
    given = torch.fx.GraphModule(nn.Module(), graph)
    assert_refused(given, "(?s)mystery.*effects are unknown", (torch.ones(2),))
    with pytest.raises(refunc.NotFunctionalError, match="effects are unknown"):
        refunc.verify(given)


@pytest.mark.parametrize(
    "alias", [aten.lift.default, lambda y: aten.set.source_Tensor(torch.empty(0), y), aten.dequantize.self]
)
def test_write_through_an_undeclared_view_is_right_or_refused(alias):
    def program(x):
        y = x.sin()
        alias(y).add_(1)
        return y

    x = torch.ones(3)
    assert not torch.equal(program(x), x.sin())
    graph = trace(program, x, mode="real")
    if alias is aten.lift.default:
        assert_same_call(program, refunc.functionalize(graph), (x,))
    else:
        assert_refused(graph, "its schema does not say so")


def test_hidden_writers_name_arguments_of_their_ops():
    for name, (arguments, switch) in HIDDEN_WRITERS.items():
        for schema in torch._C._jit_get_schemas_for_operator(name):
            if not schema.overload_name:
                assert {*arguments, switch} - {None} <= {argument.name for argument in schema.arguments}, name


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no collectives")
def test_every_collective_named_as_a_write_is_known_as_one():
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::") and name.endswith("_")}
    assert names - HIDDEN_WRITERS.keys() == {"c10d::monitored_barrier_"}


def test_observer_that_sizes_its_buffers_on_first_use():
    model, args = default_fused_per_channel_wt_fake_quant(), (torch.randn(4, 3),)
    assert_refused(torch.export.export(model, args), "Call the model once")
    model(*args)
    assert_same_module(model, refunc.functionalize(torch.export.export(copy.deepcopy(model), args)), (args[0] * 5,))
