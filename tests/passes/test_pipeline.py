"""`Pipeline`."""

import pytest
import torch
from cases.functions import exported
from oracle import aten, module, ops, trace
from torch import nn
from torch.fx.passes.infra.pass_base import PassBase, PassResult

import refunc
from refunc import passes


class MakeInPlace(PassBase):
    def call(self, graph_module):
        for node in graph_module.graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = aten.sin_.default
        return PassResult(graph_module, True)


def test_pipeline_runs_a_foreign_pass_on_a_copy():
    program = exported(lambda x: (x + 1).sin(), torch.ones(2)).run_decompositions({})
    result, modified = passes.Pipeline([MakeInPlace(), passes.Refunctionalize()], (torch.ones(2),))(program)
    assert modified and ops(result) == ops(program) == ["add", "sin"] and result.dialect == "ATEN"


def test_pipeline_names_the_pass_that_failed():
    def explode(graph):
        raise ValueError("boom")

    graph = trace(torch.sin, torch.ones(2))
    with pytest.raises(refunc.RefuncError, match=r"pass 2 of 2, explode, failed: ValueError: boom"):
        passes.Pipeline([passes.Refunctionalize(), explode])(graph)
    with pytest.raises(refunc.MismatchError, match=r"pass 1 of 2, MakeInPlace, changed the result: input 0"):
        passes.Pipeline([MakeInPlace(), passes.Refunctionalize()], (torch.ones(2),))(graph)
    with pytest.raises(refunc.RefuncError, match="instance"):
        passes.Pipeline([passes.Refunctionalize])


def layered():
    model = module(lambda self, x: self.layer(x) * self.scale, {"scale": torch.ones(2)}, layer=nn.Linear(2, 2))
    graph = torch.fx.symbolic_trace(model)
    for node in graph.graph.nodes:
        node.meta["tags"] = []
    return graph


def first(graph):
    return next(iter(graph.graph.nodes))


EDITS = {
    "node meta": (lambda g: first(g).meta.update(device="npu"), lambda g: "device" in first(g).meta),
    "inside node meta": (lambda g: first(g).meta["tags"].append(1), lambda g: first(g).meta["tags"]),
    "module meta": (lambda g: g.meta.update(seen=True), lambda g: "seen" in g.meta),
    "new buffer": (lambda g: g.register_buffer("extra", torch.ones(1)), lambda g: hasattr(g, "extra")),
    "replaced buffer": (lambda g: setattr(g, "scale", g.scale * 3), lambda g: g.scale[0] == 3),
    "written buffer": (lambda g: g.scale[:1].mul_(3), lambda g: g.scale[0] == 3),
    "written data": (lambda g: g.layer.weight.data.zero_(), lambda g: not g.layer.weight.any()),
    "assigned data": (lambda g: setattr(g.layer.bias, "data", torch.zeros(2)), lambda g: not g.layer.bias.any()),
    "frozen": (lambda g: g.layer.requires_grad_(False), lambda g: not g.layer.weight.requires_grad),
    "child": (lambda g: setattr(g.layer, "bias", None), lambda g: g.layer.bias is None),
    "mode of a child": (lambda g: g.layer.eval(), lambda g: not g.layer.training),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_reaches_the_result_and_not_the_graph_given(name):
    (edit, is_edited), graph = EDITS[name], layered()
    result, modified = passes.Pipeline([lambda graph: (edit(graph), None)[1]])(graph)
    assert modified and is_edited(result) and not is_edited(graph)


def test_weights_that_a_function_only_reads_stay_shared():
    def read(graph):
        graph(torch.ones(2))
        graph.recompile()

    def scale(graph):
        graph.scale.add_(graph.layer.weight.detach().sum())

    graph = layered()
    assert passes.Pipeline([read])(graph) == PassResult(graph, False)
    assert passes.Pipeline([scale])(graph).graph_module.layer.weight is graph.layer.weight


def test_a_tag_on_the_nodes_of_a_program_is_kept():
    program = exported(torch.sin, torch.ones(2))
    result, modified = passes.Pipeline([lambda graph: first(graph).meta.update(device="npu")])(program)
    assert modified and first(result).meta["device"] == "npu" and "device" not in first(program).meta
    assert not passes.Pipeline([lambda graph: graph])(program).modified
