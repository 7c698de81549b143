"""`Decompose` and `Refunctionalize`."""

import torch
from oracle import assert_same_module, aten, module

from refunc import passes


def test_pass_lifts_a_new_constant():
    model = module(lambda self, x: x.neg())
    table = {aten.neg.default: lambda x: x * torch.tensor([-1.0, -1.0])}
    result = passes.Decompose(table)(torch.export.export(model, (torch.ones(2),))).graph_module
    assert len(result.constants) == 1 and not result.graph.find_nodes(op="get_attr")
    assert_same_module(model, result, (torch.randn(2),))
