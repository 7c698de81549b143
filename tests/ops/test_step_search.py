"""Steps between layouts, and their scatters, against as_strided on real tensors."""

import random

import torch
from torch.fx import Graph, GraphModule

from refunc.ir import overlap
from refunc.ir.commit import commit
from refunc.ir.draft import Draft
from refunc.ir.layout import layout_of
from refunc.ir.scope import Scope
from refunc.ops.step_search import follow, steps_between


def there_and_back(base, target):
    """A graph that takes the view and scatters its negation back, with the steps that it took."""
    graph = Graph()
    slot = graph.placeholder("base")
    output = graph.output(())
    module = GraphModule(torch.nn.Module(), graph)
    scope = Scope(module)
    slot.meta["val"] = scope.fakes.tensor(layout_of(base))
    steps = steps_between(scope, layout_of(base), layout_of(target))
    assert follow(scope, layout_of(base), steps).same_elements(layout_of(target))
    draft = Draft(scope)
    draft.at(output)
    chain = [draft.existing(slot)]
    for step in steps:
        chain.append(step.apply(draft, chain[-1]))
    value = draft.infer(torch.ops.aten.neg.default, chain[-1])
    for step, parent in zip(steps[::-1], chain[-2::-1]):
        value = step.scatter(draft, parent, value)
    draft.rewire(output, ((chain[-1], value),), {})
    commit(draft)
    module.recompile()
    return module, steps


def test_steps_reach_the_same_elements_and_put_them_back():
    r, kinds = random.Random(0), set()
    for _ in range(400):
        order = r.sample(range(3), 3)
        base = torch.arange(1.0, 73.0).view(3, 4, 6).permute(order)
        size = [r.randint(1, 3) for _ in range(r.randint(0, 3))]
        stride, offset = [r.choice([1, 2, 3, 5, 6, 12, 24]) for _ in size], r.randrange(30)
        if offset + sum((n - 1) * step for n, step in zip(size, stride)) >= base.numel():
            continue
        target = base.as_strided(size, stride, offset)
        if overlap.may_overlap_itself(layout_of(target)):
            continue
        module, steps = there_and_back(base, target)
        kinds |= {type(step).__name__ for step in steps}
        view, updated = module(base.clone())
        assert torch.equal(view, target)
        target.neg_()
        assert torch.equal(updated, base)
    assert kinds == {"Select", "Slice", "Permute", "Reshape", "Strided"}
