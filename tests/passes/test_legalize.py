import pytest
import torch
import torch.nn.functional as F
from cases.functions import exported
from oracle import assert_no_writes, assert_same_call, assert_same_module, aten, calls, higher_order, module, ops, trace
from torch.export import Dim

import refunc
from refunc.passes import Legalize


def core(*more, less=()):
    def selects(node):
        packet = getattr(node.target, "overloadpacket", node.target)
        return packet in more or (torch.Tag.core in getattr(node.target, "tags", ()) and packet not in less)

    return selects


def legalized(fn, legal, *inputs, table=None, shapes=None):
    model = module(lambda self, x: fn(x))
    result = Legalize(legal, table)(torch.export.export(model, inputs[:1], dynamic_shapes=shapes)).graph_module
    assert_same_module(model, result, *[(x,) for x in inputs], rtol=1e-4, atol=1e-5)
    return result


def test_a_legal_graph_is_returned_as_it_is():
    program = exported(lambda x: F.silu(x).split(1)[0], torch.ones(2))
    assert Legalize([aten.silu, aten.split.Tensor])(program) == (program, False)


def test_legal_nodes_stay_whole_and_the_rest_finds_a_way_down():
    legal = core(aten.linear, less=(aten.gelu, aten._softmax))
    result = legalized(lambda x: F.gelu(F.linear(x, x)).softmax(-1), legal, torch.randn(3, 3))
    assert ops(result)[0] == "linear" and {"erf", "exp"} <= set(ops(result))
    assert not {"gelu", "_softmax", "softmax"} & set(ops(result))


def test_the_callers_entry_comes_first_and_gives_way_if_it_leads_nowhere():
    table = {aten.silu.default: lambda x: x.div(x.neg().exp_().add_(1))}
    assert ops(legalized(F.silu, core(), torch.randn(3), table=table)) == ["neg", "exp", "add", "div"]
    assert ops(legalized(F.silu, [aten.sigmoid, aten.mul], torch.randn(3), table=table)) == ["sigmoid", "mul"]


def test_a_fault_in_the_callers_entry_is_not_passed_over():
    with pytest.raises(refunc.RefuncError, match=r"aten\.sigmoid\.default cannot be used"):
        legalized(F.silu, [aten.mul], torch.randn(3), table={aten.sigmoid.default: lambda x: x[0]})


def writes(x):
    y = x.sin()
    y[1:-1, 1].mul_(2)
    y[-2:] = x[0].double()
    y[:, ::2] += 1
    y[0], y[1] = x[1], x[0]
    y.diagonal().neg_()
    return y


@pytest.mark.parametrize("less", [(), (aten.slice_scatter, aten.select_scatter, aten.copy)], ids=["core", "no scatter"])
def test_what_refunc_emits_is_lowered_too(less):
    result = legalized(writes, core(less=less), torch.randn(6, 3), torch.randn(9, 3), shapes=({0: Dim.AUTO},))
    assert_no_writes(result)
    assert all(
        core(less=less)(n) for n in calls(result) if torch.is_tensor(n.meta.get("val")) and "getitem" not in n.name
    )


def test_a_registered_decomposition_that_writes():
    result = legalized(lambda x: F.pad(x, (1, 2)), core(less=(aten.constant_pad_nd,)), torch.randn(2, 3))
    assert_no_writes(result)
    assert "constant_pad_nd" not in ops(result)


def test_a_write_that_the_backend_has_stays():
    assert ops(legalized(lambda x: F.silu(x).relu_(), core(aten.relu_), torch.randn(3))) == ["sigmoid", "mul", "relu_"]


def test_regions_are_inlined_and_branches_lowered():
    def fn(x):
        with torch.no_grad():
            y = F.silu(x)
        return torch.cond(y.sum() > 0, lambda y: F.silu(y), lambda y: F.mish(y), (y,))

    result = legalized(fn, core(higher_order.cond), torch.ones(3), -torch.ones(3))
    assert not {"silu", "mish", "wrap_with_set_grad_enabled"} & set(ops(result))


def test_a_graph_module_keeps_its_closing_copy():
    def fn(x):
        return F.silu(x.add_(1))

    result = Legalize([aten.add, aten.sigmoid, aten.mul])(trace(fn, torch.ones(2))).graph_module
    assert ops(result) == ["add", "sigmoid", "mul", "copy_"]
    assert_same_call(fn, result, (torch.randn(2),))


def test_one_error_lists_what_is_left():
    def forward(self, x):
        return F.gelu(F.gelu(x)).cumsum(0)

    program = torch.export.export(module(forward), (torch.ones(3),))
    with pytest.raises(refunc.RefuncError) as caught:
        Legalize([aten.mul, aten.add])(program)
    text = str(caught.value)
    assert "aten.erf.default, 2 calls" in text and "from aten.gelu.default > aten.erf.default" in text
    assert "F.gelu(F.gelu(x))" in text and "aten.cumsum.default" in text and "prims" not in text
    assert ops(program) == ["gelu", "gelu", "cumsum"]


def test_empty_like_finds_a_way_down():
    def filled(x):
        return torch.empty_like(x.t()).index_put((torch.arange(3),), x.t())

    assert "empty" in ops(legalized(filled, core(), torch.randn(2, 3)))


@pytest.mark.parametrize(
    ("fn", "lacking"),
    [
        (lambda x: F.layer_norm(x, (4,)), aten.native_layer_norm),
        (lambda x: x.mean(1), aten.mean),
        (torch.sigmoid, aten.sigmoid),
        (lambda x: x.max() - x.min(), aten.max),
    ],
)
def test_a_decomposition_that_ends_in_prims_leads_back_to_aten(fn, lacking):
    legal = core(less=(lacking,))
    result = legalized(fn, legal, torch.randn(3, 4), torch.randn(5, 4), shapes=({0: Dim.AUTO},))
    assert all(legal(node) for node in calls(result) if torch.is_tensor(node.meta["val"]))
