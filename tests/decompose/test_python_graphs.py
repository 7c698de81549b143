"""Graphs from symbolic_trace and Dynamo, whose calls are not ATen ops."""

import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_no_writes, assert_same_call, assert_same_module, module
from torch import nn

import refunc


def method(x):
    y = x * 2
    y[0].add_(1)
    return y.view(-1)


def operators(x):
    y = x + 1
    row = y.T[1]
    y += 1
    y[0] = 5
    y[y > 2] = 0
    return row * 1, y


def functions(x):
    y = torch.zeros_like(x)
    torch.add(x, 1, out=y)
    a, b = y.chunk(2)
    F.relu(a, inplace=True)
    torch.sigmoid_(b)
    return torch.cat(y.split(1)), y.shape[0]


def metadata(x):
    y = x * 2
    first = y[0] * 1
    y.t_()
    y[0].zero_()
    return first, y


def writes_its_input(x):
    return x.mul_(2)[1:].sum()


def dynamo_graph(fn, *args, dynamic=False):
    seen = []
    torch._dynamo.reset()
    torch.compile(
        fn, backend=lambda graph, inputs: seen.append((graph, inputs)) or graph, fullgraph=True, dynamic=dynamic
    )(*copy.deepcopy(args))
    return seen[0][0]


@pytest.mark.parametrize("fn", [method, functions, metadata, writes_its_input])
def test_symbolic_trace(fn):
    x = torch.randn(4, 3)
    graph = torch.fx.symbolic_trace(fn)
    with pytest.raises(refunc.NotFunctionalError):
        refunc.verify(graph)
    result = refunc.functionalize(graph, (x,))
    assert_no_writes(result)
    assert_same_call(fn, result, (x,))
    assert not any("val" in node.meta for node in graph.graph.nodes)


@pytest.mark.parametrize("fn", [method, operators, functions, metadata, writes_its_input])
def test_dynamo(fn):
    x = torch.randn(4, 3)
    graph = dynamo_graph(fn, x)
    result = refunc.functionalize(graph)
    assert_no_writes(result)
    assert_same_call(graph, result, (x,))


def test_calls_that_do_not_write_keep_their_targets():
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Tanh())
    result = refunc.functionalize(torch.fx.symbolic_trace(model), (torch.randn(2, 3),))
    assert [node.target for node in result.graph.nodes][1:-1] == ["0", torch.ops.aten.relu.default, "2"]


def test_module_that_updates_its_buffers():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(inplace=True)), torch.randn(4, 3)
    result = refunc.functionalize(torch.fx.symbolic_trace(copy.deepcopy(model)), (x,))
    assert_no_writes(result)
    assert_same_module(model, result, (x,), (x,))


def test_module_call_sees_a_write_to_its_weight():
    def forward(self, x):
        self.linear.weight.mul_(2)
        return self.linear(x)

    model, x = module(forward, linear=nn.Linear(3, 3).requires_grad_(False)), torch.randn(2, 3)
    result = refunc.functionalize(torch.fx.symbolic_trace(copy.deepcopy(model)), (x,))
    assert_same_module(model, result, (x,), (x,))


def test_table_applies_to_python_level_calls():
    graph = torch.fx.symbolic_trace(lambda x: F.silu(x) + 1)
    table = {torch.ops.aten.silu.default: lambda x: x.sigmoid().mul_(x)}
    result = refunc.functionalize(graph, (torch.ones(2),), decompositions=table)
    assert "sigmoid" in result.code and "silu" not in result.code


def test_calling_convention_is_kept():
    model = module(lambda self, pair, *, scale: {"sum": (pair[0] + pair[1]).mul_(scale)})
    args, kwargs = ([torch.ones(2), torch.ones(2)],), {"scale": torch.tensor(3.0)}
    result = refunc.functionalize(torch.export.export(model, args, kwargs).module())
    assert_no_writes(result)
    assert result(*args, **kwargs)["sum"].tolist() == [6, 6]
