"""`RemoveInferenceDropout`."""

import pytest
import torch
import torch.nn.functional as F
from cases.functions import exported
from oracle import assert_same_call, aten, module, ops, trace
from torch import nn

from refunc import passes

DROPOUTS = {
    "eval": lambda x: F.dropout(x, 0.5, False),
    "p=0": lambda x: F.dropout(x, 0.0, True),
    "in place": lambda x: F.dropout(x, 0.5, False, inplace=True),
    "2d": lambda x: F.dropout2d(x, 0.5, False),
    "alpha": lambda x: F.alpha_dropout(x, 0.5, False),
    "feature alpha": lambda x: F.feature_alpha_dropout(x, 0.0, True),
    "native": lambda x: torch.native_dropout(x, 0.5, False)[0],
}


@pytest.mark.parametrize("name", DROPOUTS)
@pytest.mark.parametrize("form", ["exported", "lowered", "symbolic"])
def test_inference_dropout_goes(name, form):
    def fn(x):
        return DROPOUTS[name](x.sin()).cos()

    x = torch.randn(2, 3, 4, 4)
    graph = trace(fn, x, mode="symbolic") if form == "symbolic" else exported(fn, x)
    result = passes.RemoveInferenceDropout()(graph.run_decompositions() if form == "lowered" else graph).graph_module
    assert ops(result) == ["sin", "cos"]


def test_python_level_dropout_goes():
    model = module(lambda self, x: F.dropout(self.drop(x.sin()), training=False), drop=nn.Dropout()).eval()
    assert len(passes.RemoveInferenceDropout()(torch.fx.symbolic_trace(model)).graph_module.graph.nodes) == 3


def copying_dropout(x):
    return x.clone()


def with_dropout_clones(fn, x):
    """The graph of `fn`, with each clone marked as tracing marks the one that it leaves for a dropout."""
    graph = trace(fn, x)
    for node in graph.graph.find_nodes(op="call_function", target=aten.clone.default):
        node.meta["torch_fn"] = ("dropout_1", "function.dropout")
    return graph


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.dropout(x, 0.5, True) + 1,
        lambda x: copying_dropout(x).t(),
        lambda x: (y := x + 1, copying_dropout(y)),
        lambda x: copying_dropout(y := x + 1).add_(1) + y,
        lambda x: copying_dropout(y := x + 1) + y.add_(1),
        lambda x: copying_dropout(x[:, :2]).view(-1) + 1,
        lambda x: copying_dropout(x[1:]).as_strided((2,), (1,), 1) + 1,
    ],
    ids=["training", "input as output", "two outputs", "copy is written", "source is written", "strides", "offset"],
)
def test_dropout_that_matters_stays(fn):
    assert not passes.RemoveInferenceDropout()(with_dropout_clones(fn, torch.randn(3, 3))).modified


def test_clone_of_the_models_own_stays():
    assert not passes.RemoveInferenceDropout()(exported(lambda x: x.sin().clone().cos(), torch.ones(2))).modified


def test_only_one_of_two_returned_dropouts_goes():
    def fn(x):
        y = x + 1
        return copying_dropout(y), copying_dropout(y)

    result = passes.RemoveInferenceDropout()(with_dropout_clones(fn, torch.ones(2))).graph_module
    assert ops(result) == ["add", "clone"]
    assert_same_call(fn, result, (torch.ones(2),))
