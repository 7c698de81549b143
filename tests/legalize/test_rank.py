"""A limit on rank."""

import copy

import pytest
import torch
import torch.nn.functional as F
from cases.accelerator import ACCELERATOR
from cases.functions import exported
from cases.limits import assert_within, core, touched, up_to_rank
from oracle import assert_same_call, aten, calls, module, ops, reloaded, trace
from torch import nn
from torch.export import Dim

import refunc
from refunc.passes import Legalize, Simplify


def lowered(program, selects, for_runtime=True):
    result = Legalize(selects, for_runtime=for_runtime)(program).graph_module
    assert_within(result, selects)
    return result


def window_attention(x):
    batch, height, width, channels = x.shape
    windows = x.view(batch, height // 2, 2, width // 2, 2, channels).permute(0, 1, 3, 2, 4, 5).reshape(-1, 4, channels)
    windows = (windows @ windows.mT).softmax(-1) @ windows
    return windows.view(batch, height // 2, width // 2, 2, 2, channels).permute(0, 1, 3, 2, 4, 5).reshape(x.shape)


def test_window_attention_at_every_size_takes_one_permute_each_way():
    shapes = (({0: Dim("batch"), 1: 2 * Dim("rows", min=2), 2: 2 * Dim("columns", min=2)},),)
    program = exported(window_attention, torch.randn(2, 6, 8, 3), dynamic_shapes=shapes)
    result = reloaded(lowered(program, up_to_rank(4)))
    assert ops(result).count("permute") == 3 and ops(result).count("clone") == 2
    for x in (torch.randn(3, 4, 10, 3), torch.randn(1, 8, 4, 3)):
        torch.testing.assert_close(result.module()(x), window_attention(x))


@pytest.mark.parametrize(("rank", "permutes"), [(5, 1), (4, 2), (3, 3)])
def test_a_permute_that_is_still_too_wide_is_split(rank, permutes):
    def shuffle(x):
        return F.pixel_shuffle(x.view(2, 12, 5, 7), 2).flatten(1)

    result = lowered(exported(shuffle, x := torch.randn(2, 420)), up_to_rank(rank))
    assert torch.equal(result.module()(x), shuffle(x)) and ops(result).count("permute") <= permutes + (rank == 3)
    assert max(tensor.numel() for node in calls(result) for tensor in touched(node)) == x.numel()


WIDE = {
    "layer_norm": (lambda x: F.layer_norm(x, (2, 2)), "native_layer_norm"),
    "group_norm": (lambda x: F.group_norm(x, 3), "native_group_norm"),
    "softmax": (lambda x: x.softmax(2), "_softmax"),
    "variance": (lambda x: x.var((1, 3), keepdim=True), "var"),
    "gelu": (F.gelu, "gelu"),
    "linear": (lambda x: F.linear(x, x[0, 0, 0], x[0, 0, 0, 0]), "addmm"),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), "bmm"),
    "einsum": (lambda x: torch.einsum("abcde,aecdf->fbca", x[:, :2], x[:, 1:]), "bmm"),
}


@pytest.mark.parametrize(("layer", "kept"), WIDE.values(), ids=WIDE)
def test_a_layer_keeps_its_op_and_its_gradient(layer, kept):
    def fn(x):
        return layer(x.view(2, 3, 2, 2, 2)).flatten()

    x = torch.randn(48, requires_grad=True)
    result = lowered(exported(fn, x), up_to_rank(3), for_runtime=False)
    assert kept in ops(result)
    values = [call(x) for call in (result.module(), fn)]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value.sin().sum(), x) for value in values), rtol=1e-4, atol=1e-4)


def test_a_convolution_in_three_dimensions_and_its_weight():
    model = module(lambda self, x: self.conv(x.view(1, 2, 4, 5, 5)).flatten(1, 2), conv=nn.Conv3d(2, 3, 3, padding=1))
    result = lowered(torch.export.export(model, (x := torch.randn(8, 25),)), up_to_rank(4))
    torch.testing.assert_close(result.module()(x), model(x))
    assert model.conv.weight.dim() == 5 and result.state_dict["conv.weight"].dim() == 4


def test_state_of_high_rank_is_stored_with_merged_dimensions():
    def forward(self, x):
        self.cache[1, :, :, 1:] += x
        return self.cache.sum(0)

    model, x = module(forward, {"cache": torch.ones(2, 2, 3, 4, 2)}), torch.randn(2, 3, 3, 2)
    program = torch.export.export(copy.deepcopy(model), (x,))
    result = lowered(program, up_to_rank(4))
    refunc.compare(program, result, (x,), for_runtime=True)
    run = reloaded(result).module()
    for _ in range(2):
        torch.testing.assert_close(run(x), model(x))
    with pytest.raises(refunc.RefuncError, match="`b_cache` has rank 5"):
        Legalize(up_to_rank(4))(program)


def test_a_limit_on_one_op_alone():
    def fn(x):
        return x.permute(4, 2, 0, 3, 1).exp().cumsum(0)

    selects = up_to_rank(4, lambda node: core(node) and "index" not in node.name, only={aten.permute, aten.exp})
    result = lowered(exported(fn, x := torch.randn(2, 3, 2, 3, 2)), selects)
    torch.testing.assert_close(result.module()(x), fn(x))


def test_a_write_that_the_backend_has_is_not_lost_behind_a_fold():
    def fn(x):
        y = x.sin()
        y.view(2, 2, 2, 2, 2).permute(4, 2, 0, 3, 1)[0].add_(1)
        return y

    selects = up_to_rank(4, lambda node: core(node) or node.target is aten.add_.Tensor)
    assert_same_call(fn, lowered(trace(fn, x := torch.randn(32)), selects, for_runtime=False), (x,))
    assert "add_" in ops(lowered(trace(lambda x: F.silu(x).add_(1), x), selects))


def test_a_branch_is_folded_too():
    def shuffle(x):
        return x.view(2, 3, 2, 3, 2).permute(4, 2, 0, 3, 1).flatten()

    def fn(x):
        return torch.cond(x.sum() > 0, shuffle, lambda x: shuffle(-x), (x,))

    x = torch.rand(72)
    result = lowered(exported(fn, x), up_to_rank(4)).module()
    assert torch.equal(result(x), fn(x)) and torch.equal(result(-x), fn(-x))


def test_a_backend_with_no_copy_and_no_strides():
    selects = up_to_rank(4, ACCELERATOR)
    result = Simplify(selects)(lowered(exported(window_attention, x := torch.randn(2, 4, 6, 3)), selects)).graph_module
    torch.testing.assert_close(ACCELERATOR.run(result, x), [window_attention(x)])


@pytest.mark.parametrize(
    ("fn", "shape", "said"),
    [(torch.sin, (2, 3, 2, 3, 2), "input `inputs_0` has rank 5"), (lambda x: x[None] + 1, (2, 3, 2, 3), "A result")],
)
def test_inputs_and_outputs_keep_their_shapes(fn, shape, said):
    with pytest.raises(refunc.RefuncError, match=f"{said}.* no view above rank 4"):
        Legalize(up_to_rank(4), for_runtime=True)(exported(fn, torch.randn(shape)))
