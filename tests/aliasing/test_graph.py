"""The alias graph, against the storages of real tensors."""

import pytest
import torch
from cases import aliasing
from oracle import copies, trace

from refunc.aliasing import scan
from refunc.aliasing.regions import aliases_of, find_regions
from refunc.ir.scope import Scope
from refunc.removal.plan import make_plan


@pytest.mark.parametrize("case", aliasing.CASES.values(), ids=aliasing.CASES)
def test_tensors_in_one_real_storage_are_in_one_component(case):
    graph = trace(case, *case.inputs())
    interpreter = torch.fx.Interpreter(graph, garbage_collect_values=False)
    interpreter.run(*copies(case.inputs()))
    real = {node: value for node, value in interpreter.env.items() if torch.is_tensor(value) and node.op != "output"}
    components = aliases_of(Scope(graph)).components(real)
    component_of = {node: index for index, component in enumerate(components) for node in component}
    seen = {}
    for node, value in real.items():
        assert seen.setdefault(value.untyped_storage()._cdata, component_of[node]) == component_of[node], node


def test_regions_and_the_plan_follow_the_edges():
    graph = trace(lambda x: ((y := x.sin())[0].add_(1), x.cos().neg_(), y.exp()), torch.ones(2, 3))
    scope = Scope(graph)
    regions = find_regions(scope, scan.suspects(graph).writes)
    assert [[node.name for node in region.nodes] for region in regions] == [["sin", "select", "add_"], ["cos", "neg_"]]
    sin, reader = regions[0].nodes[0], regions[0].readers[0]

    def operands():
        return next(visit.operands for visit in make_plan(scope, regions).visits if visit.node is reader)

    assert list(operands()) == [sin]
    aliases_of(scope).graph.remove_edge(sin, reader)
    assert not operands()
