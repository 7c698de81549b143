"""What every pass promises."""

import pytest
import torch
import torch.nn.functional as F
from cases.functions import exported, runnable
from cases.workloads import IN_PLACE_TABLE
from oracle import assert_same_call, aten, calls, ops, trace
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassBase, PassResult

import refunc
from refunc import passes

EVERY_PASS = [
    passes.Refunctionalize(),
    passes.Decompose(IN_PLACE_TABLE),
    passes.DecomposeSDPA(),
    passes.ReplaceSafeSoftmax(),
    passes.RemoveInferenceDropout(),
    passes.Pipeline([passes.DecomposeSDPA(), passes.Refunctionalize()]),
]


def busy(x):
    y = F.dropout(F.scaled_dot_product_attention(x, x, x), 0.5, False)
    return F.silu(aten._safe_softmax(y, -1).mul_(2))


def in_a_branch(x):
    return torch.cond(x.sum() > 0, busy, torch.sin, (x,))


@pytest.mark.parametrize("graph_pass", EVERY_PASS, ids=lambda graph_pass: type(graph_pass).__name__)
@pytest.mark.parametrize("fn", [busy, in_a_branch])
@pytest.mark.parametrize("form", [lambda program: program, ExportedProgram.module], ids=["program", "module"])
def test_pass_contract(graph_pass, fn, form):
    x = torch.rand(2, 4, 8)
    graph = form(exported(fn, x))
    before = ops(graph)
    for node in calls(graph):
        node.meta["custom"] = {"mine": True}
    result, modified = graph_pass(graph)
    assert isinstance(graph_pass, PassBase) and isinstance(result, ExportedProgram) == isinstance(
        graph, ExportedProgram
    )
    assert modified and ops(result) != before and ops(graph) == before
    assert all(node.meta["custom"] == {"mine": True} for node in calls(result))
    assert_same_call(fn, runnable(result), (x,))
    assert graph_pass(result) == PassResult(result, False)


@pytest.mark.parametrize("graph_pass", EVERY_PASS, ids=lambda graph_pass: type(graph_pass).__name__)
@pytest.mark.parametrize("fn", [busy, in_a_branch])
def test_a_bare_graph_is_edited_in_place(graph_pass, fn):
    x = torch.rand(2, 4, 8)
    owner = exported(fn, x).module()
    graph, nodes, expected = (
        owner.graph,
        {node.name: node for node in owner.graph.nodes},
        graph_pass(owner).graph_module,
    )
    assert graph_pass(graph) == PassResult(graph, True) and owner.graph is graph
    graph.lint()
    assert ops(owner) == ops(expected) and all(nodes.get(node.name, node) is node for node in graph.nodes)
    assert_same_call(fn, owner, (x,))
    assert graph_pass(graph) == PassResult(graph, False)


def test_a_graph_with_no_module_has_nowhere_to_keep_a_constant():
    graph = trace(lambda x: x.neg().relu_(), torch.ones(2)).graph
    graph.owning_module = None
    before = str(graph)
    with pytest.raises(refunc.RefuncError, match="no owning module"):
        passes.Decompose({aten.neg.default: lambda x: x * torch.tensor([-1.0, -1.0])})(graph)
    assert str(graph) == before
    assert passes.Refunctionalize()(graph).modified
    assert ops(torch.fx.GraphModule({}, graph)) == ["neg", "relu"]
