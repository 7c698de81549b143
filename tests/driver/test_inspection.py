"""analyze, verify and compare."""

import networkx as nx
import pytest
import torch
from oracle import aten, module, trace
from torch import nn

import refunc


def forward(self, x):
    y = x + 1
    y.t()[0].mul_(2)
    with torch.no_grad():
        self.total.add_(y.sum())
    return y.sin()


@pytest.fixture
def program():
    return torch.export.export(module(forward, {"total": torch.zeros(())}), (torch.ones(2, 3),))


def test_analysis_describes_each_write_with_the_callers_nodes(program):
    text = str(program)
    analysis = refunc.analyze(program)
    first, second = analysis.writes
    assert first.node in program.graph.nodes and str(program) == text
    assert (first.node.name, first.base.name, [view.name for view in first.path]) == ("mul_", "add", ["t", "select"])
    assert first.source.code == "y.t()[0].mul_(2)" and second.base.name == "b_total"
    assert [node.name for node in analysis.regions[0].nodes] == ["add", "t", "select", "mul_"]
    assert isinstance(analysis.graph, nx.DiGraph)
    assert analysis.graph.edges[first.path[-1], first.node]["kind"] == "write"
    assert "t > select" in str(analysis) and "test_inspection.py" in str(analysis)
    assert "<svg" in analysis._repr_html_()
    assert str(refunc.analyze(refunc.functionalize(program))) == "no writes"


def test_analysis_of_python_level_calls():
    graph = torch.fx.symbolic_trace(lambda x: (x + 1).t().add_(1))
    (write,) = refunc.analyze(graph, (torch.ones(2, 2),)).writes
    assert (write.node.target, write.base.name, [view.name for view in write.path]) == ("add_", "add", ["t"])


def test_verify_lists_every_write_at_every_depth(program):
    with pytest.raises(refunc.NotFunctionalError, match=r"(?s)2 writes.*mul_.*add_.*inside"):
        refunc.verify(program)


def test_verify_sees_writes_that_no_schema_declares():
    model, x = nn.BatchNorm1d(3), torch.ones(2, 3)
    model.num_batches_tracked = None
    with pytest.raises(refunc.NotFunctionalError, match="batch_norm"):
        refunc.verify(torch.export.export(model, (x,)))
    refunc.verify(torch.export.export(model.eval(), (x,)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x.copy_(y) * 2,
        lambda x, y: (x * 1).copy_(y),
        lambda x, y: x[0].copy_(y[0]),
        lambda x, y: (x.copy_(y), x.copy_(y)),
    ],
    ids=["not last", "not an input", "a view", "twice"],
)
def test_verify_allows_only_one_final_copy_into_an_input(fn):
    args = torch.ones(2), torch.ones(2)
    refunc.verify(trace(lambda x, y: x.copy_(y), *args))
    with pytest.raises(refunc.NotFunctionalError):
        refunc.verify(trace(fn, *args))


@pytest.mark.parametrize(
    ("candidate", "match"),
    [
        (lambda x: x * 2.001, "output 0"),
        (lambda x: (x * 2).double(), "dtype"),
        (lambda x: (x.t() * 2).contiguous().t(), "strides"),
        (lambda x: x.mul_(2).clone(), "input 0"),
        (lambda x: (x * 2, x), "2 outputs"),
        (lambda x: x.view(7), "candidate fails"),
    ],
)
def test_compare_names_the_first_difference(candidate, match):
    with pytest.raises(refunc.MismatchError, match=match):
        refunc.compare(lambda x: x * 2, candidate, (torch.randn(2, 3),))


def test_compare_sees_a_buffer_and_touches_nothing(program):
    eager, x = module(forward, {"total": torch.zeros(())}), torch.ones(2, 3)
    rng = torch.get_rng_state()
    refunc.compare(eager, refunc.functionalize(program), (x,))
    refunc.compare(lambda x: x.uniform_(), lambda x: x.copy_(aten.uniform(x)), (x,))
    with pytest.raises(refunc.MismatchError, match="buffer `total`"):
        refunc.compare(module(forward, {"total": torch.ones(())}), program, (x,))
    assert eager.total == program.state_dict["total"] == 0 and x.eq(1).all()
    assert torch.equal(rng, torch.get_rng_state())


def test_compare_keeps_inputs_aliased():
    base = torch.zeros(3)
    with pytest.raises(refunc.MismatchError):
        refunc.compare(lambda a, b: (a.add_(1), b * 1)[1], lambda a, b: (b * 1, a.add_(1))[0], (base, base[1:]))
