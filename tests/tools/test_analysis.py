"""`analyze`."""

import networkx as nx
import pytest
import torch
from cases import two_writes

import refunc


def test_analysis_describes_each_write_with_the_callers_nodes():
    program = two_writes.exported()
    text = str(program)
    analysis = refunc.analyze(program)
    first, second = analysis.writes
    assert first.node in program.graph.nodes and str(program) == text
    assert (first.node.name, first.base.name, [view.name for view in first.path]) == ("mul_", "add", ["t", "select"])
    assert first.source.code == "y.t()[0].mul_(2)" and second.base.name == "b_total"
    assert [node.name for node in analysis.regions[0].nodes] == ["add", "t", "select", "mul_"]
    assert isinstance(analysis.graph, nx.DiGraph)
    assert analysis.graph.edges[first.path[-1], first.node]["kind"] == "write"
    assert "t > select" in str(analysis) and "two_writes.py" in str(analysis)
    assert "<svg" in analysis._repr_html_()
    assert str(refunc.analyze(refunc.functionalize(program))) == "no writes"


def test_analysis_of_python_level_calls():
    graph = torch.fx.symbolic_trace(lambda x: (x + 1).t().add_(1))
    (write,) = refunc.analyze(graph, (torch.ones(2, 2),)).writes
    assert (write.node.target, write.base.name, [view.name for view in write.path]) == ("add_", "add", ["t"])


def test_decisions_give_the_form_the_scatters_and_each_copy_with_its_reason():
    def program(x):
        y = x.sin()
        y[0].mul_(2)
        return y, torch.empty(3).copy_(x[0])

    graph = torch.export.export(two_writes.module(lambda self, x: program(x)), (torch.ones(2, 3),))
    _, scaled, copied = refunc.analyze(graph).decisions().splitlines()
    assert scaled.split() == ["mul_", "aten.mul.Tensor", "aten.select_scatter.default", "-"]
    assert "aten.clone.default: an output must not share storage" in copied


@pytest.mark.parametrize("ask", [refunc.Analysis.decisions, refunc.Analysis.copies, refunc.Analysis._repr_html_])
def test_an_analysis_refuses_once_its_graph_has_been_edited(ask):
    program = torch.export.export(torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU(inplace=True)), (torch.ones(2),))
    analysis = refunc.analyze(program)
    assert ask(analysis)
    refunc.functionalize(program, inplace=True)
    with pytest.raises(refunc.RefuncError, match="edited since"):
        ask(analysis)
