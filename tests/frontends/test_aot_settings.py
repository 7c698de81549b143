"""What torch's `aot_export_module` does besides tracing, and what its graph checks."""

import contextlib
import logging

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_no_writes, aten, calls, module, ops
from torch import nn
from torch._functorch import aot_autograd, config
from torch._inductor import config as inductor_config
from torch.fx.experimental.proxy_tensor import make_fx

import refunc

SILU = {aten.silu.default: lambda x: torch.sigmoid(x).mul_(x)}


def graph_of(forward, *args, **options):
    return refunc.aot_export_module(module(forward), args, **{"trace_joint": False} | options)[0]


def targets(graph):
    return [node.target for node in calls(graph)]


@torch.library.custom_op("aot_settings::in_memory_order", mutates_args=())
def in_memory_order(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,)).clone()


@torch.library.custom_op("aot_settings::fill_first", mutates_args=("x",))
def fill_first(x: torch.Tensor) -> None:
    x.as_strided((2,), (1,)).fill_(7)


@torch.library.triton_op("aot_settings::double_sine", mutates_args=())
def double_sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin().mul_(2)


@torch.library.triton_op("aot_settings::halve", mutates_args=("x",))
def halve(x: torch.Tensor) -> None:
    x.mul_(0.5)


in_memory_order.register_fake(lambda x: x.new_empty(x.numel()))


def test_custom_ops_have_the_strides_of_their_eager_inputs():
    def forward(self, x):
        y = (x + 1).t()
        fill_first(y)
        return (in_memory_order(y),)

    def recorded(graph):
        values = torch.utils._pytree.tree_leaves([node.meta.get("eager_input_vals") for node in calls(graph)])
        return [value.stride() for value in values if torch.is_tensor(value)]

    x = torch.randn(3, 4)
    stock, _ = aot_autograd.aot_export_module(module(forward), (x,), trace_joint=False)
    assert recorded(graph_of(forward, x)) == recorded(stock) != []


def test_a_triton_op_gives_way_to_its_body_unless_that_is_switched_off():
    def forward(self, x):
        y = double_sine(x)
        halve(y)
        return (y,)

    x = torch.randn(3)
    graph = graph_of(forward, x)
    assert targets(graph) == [aten.sin.default, aten.mul.Tensor, aten.mul.Tensor]
    torch.testing.assert_close(graph(x), (x.sin(),))
    with config.patch(decompose_custom_triton_ops=False):
        assert torch.ops.aot_settings.double_sine.default in targets(graph_of(forward, x))


def test_selective_decompose_applies_the_table_to_marked_calls_alone():
    def forward(self, x):
        y = F.silu(x)
        with torch.fx.traceback.annotate({"compile_with_inductor": 0}):
            return (F.silu(y),)

    with config.patch(selective_decompose=True), torch.fx.traceback.preserve_node_meta():
        graph = graph_of(forward, torch.randn(3), decompositions=SILU)
    assert targets(graph) == [aten.silu.default, aten.sigmoid.default, aten.mul.Tensor]


def test_a_setting_that_only_torch_honours_is_named_in_the_log(caplog):
    with inductor_config.patch(emulate_precision_casts=True), caplog.at_level(logging.INFO, "refunc"):
        graph = graph_of(lambda self, x: (x.sin(),), torch.ones(3, dtype=torch.bfloat16))
    assert calls(graph)[0].meta["low_precision_pointwise_barrier"]
    assert "emulate_precision_casts" in caplog.text


@pytest.mark.parametrize(
    ("setting", "dtype"),
    [("same_as_forward", torch.bfloat16), ("off", None), ([{"device_type": "cpu", "dtype": torch.half}], torch.half)],
)
def test_the_backward_pass_has_the_autocast_that_is_configured(setting, dtype):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return ((x @ x).square().sum(),)

    x = torch.randn(4, 4, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16), config.patch(backward_pass_autocast=setting):
        graph = graph_of(forward, x, trace_joint=True, output_loss_index=0)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        expected = torch.autograd.grad(forward(None, x), x)
    torch.testing.assert_close(graph(x.detach())[1:], expected)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, y: (x * 2 if x.size(0) > 2 else x * 3,),
        lambda self, x, y: (x * 2 if x.size(0) > 1 else x * 3,),
        lambda self, x, y: (x * 2 if x.size(0) == y.size(0) else x * 3,),
        lambda self, x, y: (x * 2 if (x.size(0) + y.size(0)) % 2 else x * 3,),
        lambda self, x, y: (x * sum(range(y.size(0))),),
        lambda self, x, y: (x[:3].sum() / x[:3].size(0),),
        lambda self, x, y: (torch.stack(x.unbind()).sum(0),),
    ],
)
@pytest.mark.parametrize("by_torch", [False, True])
def test_a_dynamic_graph_is_right_or_rejects_the_sizes(forward, by_torch):
    with config.patch(static_weight_shapes=not by_torch):
        graph = graph_of(forward, torch.ones(4), torch.ones(4), dynamic_shapes=True)
    served = 0
    for first in range(1 + by_torch, 7):
        for second in range(1 + by_torch, 7):
            args = torch.randn(first), torch.randn(second)
            try:
                result = graph(*args)
            except RuntimeError as error:
                assert "traced for" in str(error)
            else:
                torch.testing.assert_close(result, forward(None, *args))
                served += 1
    assert served


def test_a_size_of_one_that_was_meant_to_be_dynamic_is_checked():
    graph = graph_of(lambda self, x: (x.view(x.size(0), -1),), torch.ones(1, 4), dynamic_shapes=True)
    assert graph(torch.ones(1, 6))[0].shape == (1, 6)
    with pytest.raises(RuntimeError, match=r"traced for .*arg0_1\.size\(0\)"):
        graph(torch.ones(2, 4))


def test_a_graph_that_assumes_nothing_has_no_check():
    graph = graph_of(lambda self, x: (x.sin() if x.dim() > 0 else x,), torch.ones(4, 3), dynamic_shapes=True)
    assert len(ops(graph)) == 1


def test_the_kernel_that_a_convolution_would_choose_is_not_checked():
    model = module(lambda self, x: (self.conv(x),), conv=nn.Conv2d(3, 2, 1))
    graph, _ = refunc.aot_export_module(model, (torch.randn(2, 3, 4, 4),), trace_joint=False, dynamic_shapes=True)
    x = torch.randn(20, 3, 5, 6)
    torch.testing.assert_close(graph(*model.parameters(), x), model(x))


@pytest.mark.parametrize(
    ("example", "other"), [(2, 3), (0.5, 1.5), (True, False), (None, torch.ones(2)), ("a", "b"), (float("nan"), 1.0)]
)
@pytest.mark.parametrize("by_torch", [False, True])
def test_a_python_value_that_was_fixed_is_checked(example, other, by_torch):
    x = torch.ones(2)
    with inductor_config.patch(emulate_precision_casts=by_torch):
        graph = graph_of(lambda self, x, option: (x * len(repr(option)),), x, example)
    torch.testing.assert_close(graph(x, example), (x * len(repr(example)),))
    with pytest.raises(RuntimeError, match="arg1_1 was fixed at its example"):
        graph(x, other)


def test_dynamic_shapes_are_advised_only_to_a_caller_who_has_not_asked_for_them():
    def forward(self, scores, labels):
        return (F.ctc_loss(scores, labels, [6, 6], [3, 2]),)

    with pytest.raises(refunc.RefuncError, match="pass dynamic_shapes=True"):
        graph_of(lambda self, x: (x.nonzero(),), torch.ones(3))
    with pytest.raises(refunc.RefuncError) as caught:
        graph_of(forward, torch.randn(6, 2, 4), torch.ones(2, 3, dtype=torch.long), dynamic_shapes=True)
    assert "dynamic_shapes" not in str(caught.value)


@pytest.mark.parametrize("as_graph", [False, True])
@pytest.mark.filterwarnings("error::refunc.RefuncWarning")
def test_the_patch_serves_a_joint_graph_with_descriptors(as_graph):
    table = SILU | {aten.linear.default: lambda x, weight, bias: (x[:, None] * weight).sum(-1).add_(bias)}
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.SiLU())
    model, x = module(lambda self, x: (self.layers(x),), layers=layers), torch.randn(3, 4)
    given = make_fx(model, pre_dispatch=True)(x) if as_graph else model
    with contextlib.ExitStack() as stack, refunc.patch_torch():
        joint = aot_autograd.aot_export_joint_with_descriptors(stack, given, (x,), decompositions=table)
        assert_no_writes(joint.graph_module)
        assert not {aten.silu.default, aten.addmm.default} & set(targets(joint.graph_module))
        assert joint.params_spec == [name for name, _ in given.named_parameters()]
        run = aot_autograd.aot_compile_joint_with_descriptors(joint)
    weights, steps = list(given.parameters()), int(layers[1].num_batches_tracked)
    results = [run(*weights, *given.buffers(), x)[0], model(x)[0]]
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sin().sum(), weights)) for y in results), atol=1e-3, rtol=0)
    assert layers[1].num_batches_tracked == steps + 2
