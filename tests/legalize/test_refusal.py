"""What a refusal says, and what is refused so that no gradient is wrong."""

import logging

import pytest
import torch
import torch.nn.functional as F
from cases.functions import exported
from cases.limits import core, touched
from oracle import aten, module, ops
from torch import nn

import refunc
from refunc.passes import Legalize


def refusal(fn, x, selects, **options):
    with pytest.raises(refunc.RefuncError) as caught:
        Legalize(selects, **options)(exported(fn, x))
    return str(caught.value)


def test_it_names_the_dtype_and_rank_that_a_function_rejects():
    def floats_only(node):
        return node.target is aten.erf.default and all(tensor.is_floating_point() for tensor in touched(node))

    text = refusal(torch.erf, torch.arange(6).view(2, 3), floats_only)
    assert "rejected as (int64[2, 3]) -> float32[2, 3], of rank 2" in text


def test_it_names_an_option_only_if_that_helps():
    x, few = torch.rand(3), [aten.add, aten.log]
    text = refusal(lambda x: x.log1p().erf(), x, few)
    assert "With approximate=True, which allows" in text and "lowering for aten.log1p.default." in text
    assert "With for_runtime=True" in refusal(lambda x: x.index_fill(0, torch.tensor([0]), 5), x, core)


def test_the_log_lists_each_rule_and_the_call_that_blocked_it(caplog):
    with caplog.at_level(logging.DEBUG, "refunc"):
        refusal(lambda x: F.silu(x).log1p(), torch.rand(3), [aten.mul])
    assert "cannot lower aten.silu.default(float32[3])" in caplog.text
    assert "is blocked by aten.sigmoid.default(float32[3])" in caplog.text
    assert "does not apply to these arguments" in caplog.text and "needs approximate=True" in caplog.text


def without_grad(x):
    with torch.no_grad():
        return x * 2


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x + (x.round() - x).detach(),
        lambda self, x: x.detach().sin().detach() * x,
        lambda self, x: self.weight.detach() * x,
        lambda self, x: without_grad(self.weight) * x,
        lambda self, x: torch.cond(x.sum() > 0, lambda x: x.detach() * x, torch.sin, (x,)),
    ],
)
def test_a_detach_that_stops_a_gradient_is_not_dropped(forward):
    program = torch.export.export(module(forward, weight=nn.Parameter(torch.ones(3))), (torch.rand(3),))
    selects = lambda node: core(node) and "grad" not in str(node.target)  # noqa: E731
    with pytest.raises(refunc.RefuncError, match="A gradient can reach"):
        Legalize(selects)(program)
    assert "detach" not in ops(Legalize(selects, for_runtime=True)(program).graph_module)


def test_a_custom_gradient_does_not_become_that_of_its_forward():
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, gradient: gradient)

    program = refunc.export(module(lambda self, x: Rounded.apply(x) * x), (torch.rand(3, requires_grad=True),))
    with pytest.raises(refunc.RefuncError, match="A gradient can reach a custom gradient"):
        Legalize(core, torch.export.default_decompositions())(program)
    assert ops(Legalize(core, for_runtime=True)(program).graph_module) == ["round", "mul"]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x * torch.tensor(2.0),
        lambda self, x: x * self.scale.detach(),
        lambda self, x: x * self.frozen.detach(),
        lambda self, x: x[x.detach().argmax(0, True)] * (x > 0).float().detach(),
        lambda self, x: (x * torch.ones_like(x).detach(), x.long().detach())[0],
    ],
)
def test_a_detach_with_nothing_to_stop_goes(forward):
    model = module(forward, {"scale": torch.rand(3)}, frozen=nn.Parameter(torch.rand(3), requires_grad=False))
    x = torch.rand(3, requires_grad=True)
    result = Legalize(core)(torch.export.export(model, (x,))).graph_module
    assert "detach" not in ops(result)
    torch.testing.assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in (result.module(), model)))
