"""A decomposition runs as it would under torch's own call."""

import pytest
import torch
from oracle import assert_same_module, aten, calls, module
from torch.overrides import TorchFunctionMode

import refunc

X = torch.randn(3)
MODEL = module(lambda self, x: (x.sin() + 1,))


class Negate(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return -result if function is torch.sin else result


def by_aot(table):
    return refunc.aot_export_module(MODEL, (X,), decompositions=table)[0]


def by_export(table):
    return refunc.export(MODEL, (X,), decompositions=table).module()


def by_lowering(table):
    return refunc.run_decompositions(torch.export.export(MODEL, (X,)), table).module()


def by_torch(table):
    return torch.export.export(MODEL, (X,)).run_decompositions(refunc.functional_decompositions(table)).module()


each_route = pytest.mark.parametrize("route", [by_aot, by_export, by_lowering, by_torch])


@each_route
def test_a_function_mode_that_the_decomposition_enters_works(route):
    def decomp(x, y, alpha=1):
        with Negate():
            return torch.sin(x).sub_(y)

    torch.testing.assert_close(route({aten.add.Tensor: decomp})(X)[0], -X.sin().sin() - 1)


@each_route
def test_annotations_reach_the_nodes(route):
    def decomp(x):
        shifted = x - torch.pi / 2
        with torch.fx.traceback.annotate({"unit": "vector"}):
            return shifted.cos_()

    with torch.fx.traceback.preserve_node_meta():
        result = route({aten.sin.default: decomp})
    assert [node.target for node in calls(result) if node.meta.get("custom", {}).get("unit")] == [aten.cos.default]


def test_is_exporting_follows_the_entry_point():
    seen = []
    table = {aten.sin.default: lambda x: seen.append(torch.compiler.is_exporting()) or (x - torch.pi / 2).cos()}
    assert_same_module(MODEL, by_lowering(table), (X,))
    assert set(seen) == {True} and not torch.compiler.is_exporting()
    seen.clear()
    torch.compile(MODEL, backend=refunc.backend(lambda graph, inputs: graph, decompositions=table))(X)
    assert set(seen) == {False}
