"""Pending writes, against doing each write at once on a real tensor."""

import random

import pytest
import torch
from oracle import aten
from torch.fx import Graph, GraphModule

from refunc.aliasing.storage import Storages
from refunc.ir.commit import commit
from refunc.ir.draft import Draft
from refunc.ir.layout import layout_of
from refunc.ir.scope import Scope
from refunc.ops.steps import Permute, Select, Slice
from refunc.removal.contents import Contents


def random_view(r, tensor):
    dim = r.choice([0, 0, tensor.dim() - 1])
    start = r.randrange(tensor.size(dim))
    end, step = r.randint(start + 1, tensor.size(dim)), r.choice([1, 1, 1, 2])
    if tensor.dim() > 1 and r.random() < 0.4:
        return (Select(dim, start), tensor.select(dim, start)) if r.random() < 0.8 else (Permute((1, 0)), tensor.t())
    view = aten.slice(tensor, dim, start, end, step)
    return Slice(dim, start, end, step, view.size(dim)), view


def assert_edits_are_disjoint(cell):
    for descendant in cell.descendants():
        assert len(descendant.edits) <= 1 or len(descendant.ranges) == len(descendant.edits)
        bounds = [bounds for bounds, _ in descendant.ranges]
        assert all(a.end <= b.start and a.dim == b.dim for a, b in zip(bounds, bounds[1:]))  # noqa: RUF007


@pytest.mark.parametrize("seed", range(40))
def test_every_read_sees_what_a_real_tensor_holds(seed):
    r, given = random.Random(seed), torch.arange(48.0).view(8, 6)
    graph = Graph()
    slot = graph.placeholder("base")
    marker = graph.call_function(aten.alias.default, (slot,))
    output = graph.output(())
    module = GraphModule(torch.nn.Module(), graph)
    scope = Scope(module)
    slot.meta["val"] = scope.fakes.tensor(layout_of(given))
    draft, storages = Draft(scope), Storages(scope)
    draft.at(output)
    (base,) = storages.create([(slot, None, layout_of(given))])
    base.storage.writes = 2
    contents, views = Contents(draft, base.storage, draft.existing(slot)), [(base, given.clone())]
    reads, expected = [], []
    for turn in range(40):
        alias, real = r.choice([views[0], r.choice(views)])
        step, real = random_view(r, real)
        views.append((storages.extend(alias, [step]), real))
        alias, real = r.choice([views[-1], views[-1], r.choice(views)])
        if r.random() < 0.65:
            contents.write(alias, draft.infer(aten.add.Tensor, contents.read(alias), 100 * turn), marker)
            real.add_(100 * turn)
        else:
            reads.append(contents.read(alias))
            expected.append(real.clone())
        assert_edits_are_disjoint(contents.root)
    draft.rewire(output, ((*reads, contents.read(base)),), {})
    commit(draft)
    module.recompile()
    torch.testing.assert_close(module(given), (*expected, views[0][1]), rtol=0, atol=0)
