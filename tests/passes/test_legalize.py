import cProfile
import math
import operator
import pstats

import pytest
import torch
import torch.nn.functional as F
from cases.accelerator import ACCELERATOR, OTHER_ACCELERATOR, Backend
from cases.functions import exported
from oracle import assert_no_writes, assert_same_call, assert_same_module, aten, calls, higher_order, module, ops, trace
from torch.export import Dim
from torch.utils import _pytree as pytree

import refunc
from refunc.passes import Legalize


def core(*more, less=()):
    def selects(node):
        packet = getattr(node.target, "overloadpacket", node.target)
        return packet in more or (torch.Tag.core in getattr(node.target, "tags", ()) and packet not in less)

    return selects


def legalized(fn, legal, *inputs, table=None, shapes=None, **options):
    model = module(lambda self, x: fn(x))
    result = Legalize(legal, table, **options)(
        torch.export.export(model, inputs[:1], dynamic_shapes=shapes)
    ).graph_module
    assert_same_module(model, result, *[(x,) for x in inputs], rtol=1e-4, atol=1e-5)
    return result


def test_a_legal_graph_is_returned_as_it_is():
    program = exported(lambda x: F.silu(x).split(1)[0], torch.ones(2))
    assert Legalize([aten.silu, aten.split.Tensor])(program) == (program, False)


def test_legal_nodes_stay_whole_and_the_rest_is_lowered():
    legal = core(aten.linear, less=(aten.gelu, aten._softmax))
    result = legalized(lambda x: F.gelu(F.linear(x, x)).softmax(-1), legal, torch.randn(3, 3))
    assert ops(result)[0] == "linear" and {"erf", "exp"} <= set(ops(result))
    assert not {"gelu", "_softmax", "softmax"} & set(ops(result))


def test_the_callers_decomposition_comes_first_and_gives_way_if_it_leads_nowhere():
    table = {aten.silu.default: lambda x: x.div(x.neg().exp_().add_(1))}
    assert ops(legalized(F.silu, core(), torch.randn(3), table=table)) == ["neg", "exp", "add", "div"]
    assert ops(legalized(F.silu, [aten.sigmoid, aten.mul], torch.randn(3), table=table)) == ["sigmoid", "mul"]


def test_a_fault_in_the_callers_decomposition_is_not_passed_over():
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


def test_empty_like_is_lowered():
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


def on_backend(backend, fn, *args, **options):
    result = backend.lower(exported(fn, *args), **options)
    torch.testing.assert_close(backend.run(result, *args), pytree.tree_leaves(fn(*args)), equal_nan=True)
    return ops(result)


ODD = torch.tensor([[math.nan, math.inf, -math.inf], [0.0, 2.0, 2.0]])


@pytest.mark.parametrize(
    ("fn", "left"),
    [
        (lambda x: x >= x.flip(1), ["flip", "le"]),
        (lambda x: -x[None], ["view", "mul"]),
        (lambda x: x @ x.t(), ["permute", "view", "view", "bmm", "view"]),
        (lambda x: x.mean(0), ["sum", "div"]),
        (lambda x: torch.full_like(x, 3), ["full"]),
        (lambda x: (x < 1) * x, ["lt", "_to_copy", "mul"]),
        (lambda x: (x < 1).cumsum(1), ["lt", "_to_copy", "cumsum"]),
    ],
)
def test_a_lowering_across_core_aten_is_short(fn, left):
    assert on_backend(ACCELERATOR, fn, ODD) == left


@pytest.mark.parametrize("backend", [ACCELERATOR, OTHER_ACCELERATOR], ids=["one", "other"])
def test_odd_values_survive_either_direction(backend):
    def fn(x):
        return x != 2, x <= 0, x.sort(1), x.min(1), x.log1p(), x.tanh(), x.sqrt(), x.clamp(-1, 1), x.long()[1] // -3

    on_backend(backend, fn, ODD, approximate=backend is OTHER_ACCELERATOR)  # It divides by way of `reciprocal`.


def test_a_backend_that_computes_in_float32_alone_gets_casts():
    def legal(node):
        return node.target is aten._to_copy.default or (core()(node) and node.meta["val"].dtype is torch.float32)

    def fn(x):
        return (x.t() @ x).exp(), (x > 0).flip(0)

    program = exported(fn, x := torch.randn(2, 3).bfloat16())
    result = Legalize(lambda node: legal(node) or node.target is aten.gt.Scalar)(program).graph_module
    refunc.compare(fn, result, (x,))


def test_a_backend_that_takes_no_numbers_gets_tensors():
    def legal(node):
        is_binary = node.target in (aten.mul.Tensor, aten.eq.Tensor)
        return all(isinstance(operand, torch.fx.Node) for operand in node.args) if is_binary else node.target in others

    others = aten.full.default, aten._to_copy.default
    assert ops(legalized(lambda x: -x == 2, legal, torch.tensor([-2, 2]))) == ["full", "mul", "full", "eq"]


def test_an_identity_that_loses_precision_is_used_on_request_and_comes_last():
    x, few = torch.tensor([1e-3, 3.0]), [aten.add, aten.log]
    assert "where" in ops(legalized(torch.log1p, core(less=(aten.log1p,)), x, approximate=True))
    assert ops(legalized(torch.log1p, few, x, approximate=True)) == ["add", "log"]
    with pytest.raises(refunc.RefuncError, match="log1p"):
        legalized(torch.log1p, few, x)


def test_a_callers_decomposition_may_lead_into_a_cycle_of_identities():
    table = {aten.ge.Tensor: lambda a, b: b <= a}
    result = legalized(lambda x: x >= x.flip(0), [aten.flip, aten.lt, aten.eq, aten.bitwise_or], ODD, table=table)
    assert ops(result) == ["flip", "lt", "eq", "bitwise_or"]


def test_what_only_an_unread_result_needs_may_be_missing():
    assert on_backend(Backend("", "amax"), lambda x: x.max(1).values, ODD) == ["amax"]


def test_the_error_names_the_fewest_ops_to_add():
    few = [aten.flip, aten.bitwise_and, aten.bitwise_not, aten.full]
    program = exported(lambda x: (x > 0, x >= x.flip(0), x <= 1, x != 2), ODD)
    with pytest.raises(refunc.RefuncError, match=r"fewest ops.*: aten\.[gl]e\.Tensor$") as caught:
        Legalize(few)(program)
    added = operator.attrgetter(str(caught.value).split()[-1])(torch.ops)
    refunc.compare(program, Legalize([*few, added])(program).graph_module, (ODD,))


def test_gradients_are_kept_unless_it_is_for_a_runtime():
    def fn(x):
        return x.relu() + x.sigmoid() + x.clamp(max=0)

    x = torch.tensor([-200.0, 0.0, 3.0], requires_grad=True)
    exact = Legalize(ACCELERATOR)(exported(fn, x)).graph_module
    torch.testing.assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in (exact.module(), fn)))
    assert len(ops(Legalize(ACCELERATOR, for_runtime=True)(exported(fn, x)).graph_module)) < len(ops(exact))


SINGULAR = {
    **{
        fn.__name__: fn for fn in (F.normalize, F.relu6, F.selu, F.celu, F.softplus, F.mish, F.hardswish, F.hardsigmoid)
    },
    "norm": lambda x: x.norm(0.5, -1),
    "hardtanh": lambda x: F.hardtanh(x, -200, 3),
    "sinc": lambda x: (x / 7).sinc(),
    "std": lambda x: x.std(-1),
    "std_mean": lambda x: sum(torch.std_mean(x, -1)),
    "clamp": lambda x: x[1:].clamp(x[0], x[0] + 3),
    "clamp_min": lambda x: x[1:].clamp_min(x[0]),
    "clamp_max": lambda x: x[1:].clamp_max(x[0]),
}


@pytest.mark.parametrize("fn", SINGULAR.values(), ids=SINGULAR)
def test_gradients_at_zeros_bounds_and_overflows(fn):
    x = torch.tensor([[0.0, 0.0, 0.0], [-200.0, 0.0, 6.0], [200.0, 3.0, -1.0], [-3.0, 1.0, 2.0]], requires_grad=True)
    result = Legalize(ACCELERATOR)(exported(fn, x)).graph_module.module()
    torch.testing.assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in (result, fn)))


def test_a_detach_that_a_gradient_can_reach_is_kept_or_refused():
    x = torch.randn(3, requires_grad=True)
    program = exported(lambda x: x.detach() * x, x)
    kept = Legalize([aten.mul, aten.view, aten.detach])(program).graph_module.module()
    torch.testing.assert_close(torch.autograd.grad(kept(x).sum(), x), (x,))
    Legalize([aten.mul, aten.view], for_runtime=True)(program)
    with pytest.raises(refunc.RefuncError, match=r"A gradient can reach.*for_runtime=True"):
        Legalize([aten.mul, aten.view], torch.export.default_decompositions())(program)


def test_strides_and_aliases_are_kept_without_clone():
    def fn(x):
        return x.t().reshape(-1), x.long().ceil(), x.t().cumsum(0).neg()

    result = Legalize(ACCELERATOR)(trace(fn, ODD[1:].repeat(2, 1))).graph_module
    assert_same_call(fn, result, (torch.randn(2, 3),))
    whole = torch.arange(3)
    assert_same_call(torch.ceil, Legalize(ACCELERATOR)(trace(torch.ceil, whole)).graph_module, (whole,))


def test_a_runtime_needs_no_call_that_copies():
    backend = Backend("sin", "permute view")
    assert on_backend(backend, lambda x: x.t().reshape(-1).sin(), ODD) == ["permute", "view", "sin"]


def test_a_squeeze_of_a_dynamic_size_is_right_or_checked():
    model = module(lambda self, x: x.squeeze(0) + 1)
    result = ACCELERATOR.lower(torch.export.export(model, (ODD,), dynamic_shapes=({0: Dim.AUTO},))).module()
    assert result(torch.ones(5, 3)).shape == (5, 3)
    with pytest.raises((RuntimeError, AssertionError), match=r"!= 1|other than 1"):
        result(torch.ones(1, 3))


def test_a_joint_graph_of_convolution_pooling_and_attention():
    def gradients(x, weight):
        y = F.max_pool2d(F.conv2d(x, weight, stride=2, padding=1, groups=2), 2)
        loss = F.scaled_dot_product_attention(y, y, y, is_causal=True).square().sum()
        return torch.autograd.grad(loss, (x, weight))

    torch.manual_seed(0)
    args = torch.randn(2, 4, 8, 8).requires_grad_(), torch.randn(2, 2, 3, 3).div(4).requires_grad_()
    graph = trace(gradients, *args)
    assert {"convolution_backward", "_scaled_dot_product_flash_attention_for_cpu_backward"} <= set(ops(graph))
    found = ACCELERATOR.run(ACCELERATOR.lower(graph), *args)
    torch.testing.assert_close(found, list(gradients(*args)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "fn", [lambda x: torch.stack(x.unbind(0)), lambda x: x.chunk(len(x)), lambda x: torch._foreach_neg(x.split(1))]
)
def test_many_results_take_linear_time(fn):
    def calls_made(rows):
        program, profile = exported(fn, torch.ones(rows, 2)), cProfile.Profile()
        profile.runcall(Legalize(core(less=(aten.split_with_sizes,))), program)
        return pstats.Stats(profile).total_calls

    _, few, many = map(calls_made, (2, 30, 120))  # The first run fills caches.
    assert many < 4.4 * few


def test_a_reference_with_other_arguments_than_its_op_is_not_used():
    on_backend(
        ACCELERATOR, lambda x, y: F.nll_loss(x, y, reduction="sum"), torch.randn(3, 2), torch.tensor([0, -100, 1])
    )
