"""What calls write, and calls whose effects are unknown."""

import pytest
import torch
from oracle import assert_refused
from torch import nn

import refunc


def mystery(tensor):
    raise AssertionError("refunc must not run a function that it does not know")


def test_call_with_unknown_effects():
    graph = torch.fx.Graph()
    graph.output(graph.call_function(mystery, (graph.placeholder("x"),)))
    given = torch.fx.GraphModule(nn.Module(), graph)
    assert_refused(given, "(?s)mystery.*effects are unknown", (torch.ones(2),))
    with pytest.raises(refunc.NotFunctionalError, match="effects are unknown"):
        refunc.verify(given)
