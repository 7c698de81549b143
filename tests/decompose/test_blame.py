"""Naming the decomposition that brings a write, or that changes a result."""

import pytest
import torch
import torch.nn.functional as F
from cases.functions import exported
from oracle import aten

import refunc
from refunc import passes


def my_silu(x):
    gate = torch.sigmoid(x)
    return gate.mul_(x)


def my_sigmoid(x):
    return (-x).exp_().add(1).reciprocal()


def test_analyze_lists_the_writes_of_each_decomposition():
    program = exported(lambda x: F.silu(x.cos().relu_()), torch.ones(2))
    analysis = refunc.analyze(program, decompositions={aten.silu: my_silu, aten.sigmoid: my_sigmoid})
    assert [(write.node.name, write.entry, write.op) for write in analysis.writes] == [
        ("relu_", None, None),
        ("silu", "my_silu", aten.mul_.Tensor),
        ("silu", "my_sigmoid", aten.exp_.default),
    ]
    assert analysis.writes[1].node.graph is program.graph
    for text in (str(analysis), analysis._repr_html_()):
        assert "in my_silu: return gate.mul_(x)" in text and "my_sigmoid" in text


def wrong_for_rows(x):
    return my_sigmoid(x) + (x.dim() == 2)


@pytest.mark.parametrize("make", [passes.Decompose, lambda table: passes.Legalize(LEGAL, table)])
def test_a_pipeline_names_the_decomposition_and_the_node(make):
    table = {aten.silu: my_silu, aten.sigmoid: wrong_for_rows, aten.tan: lambda x: x.sin() / x.cos()}
    x = torch.rand(3)
    program = exported(lambda x: F.silu(F.silu(x.tan())[None]).tan(), x)
    with pytest.raises(refunc.MismatchError, match=r"`wrong_for_rows` for aten.sigmoid.* at `silu_1`"):
        passes.Pipeline([make(table)], (x,))(program)


LEGAL = [aten.neg, aten.exp, aten.add, aten.reciprocal, aten.mul, aten.div, aten.sin, aten.cos, aten.unsqueeze]
