"""The form of `run_decompositions`, beside that of torch's method."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from cases.functions import exported
from oracle import assert_no_writes, assert_same_module, aten, calls, higher_order, module, ops, reloaded
from torch import nn
from torch._higher_order_ops.out_dtype import out_dtype
from torch.export import Dim

import refunc
from refunc.ops import known_results

DYNAMIC = ({0: Dim.DYNAMIC},)


def lowered(program, *args, **options):
    with mock.patch.object(refunc._torch, "STOCK_RUN_DECOMPOSITIONS", side_effect=AssertionError("a retrace")):
        result = refunc.run_decompositions(program, *args, **options)
    assert_no_writes(result)
    return result


def check(model, *inputs, table=None, shapes=None):
    """Equal to eager, also once saved, with torch's signature and no op outside Core ATen that torch lacks."""
    program, twin = (torch.export.export(copy.deepcopy(model), inputs[0], dynamic_shapes=shapes) for _ in range(2))
    result, stock = lowered(program, table), twin.run_decompositions(table)
    for field in ("input_specs", "output_specs"):
        ours, theirs = ([(s.kind, s.target) for s in getattr(e.graph_signature, field)] for e in (result, stock))
        assert ours == theirs
    assert (result.call_spec, result.dialect) == (stock.call_spec, stock.dialect)
    assert (result.constants.keys(), result.state_dict.keys()) == (stock.constants.keys(), stock.state_dict.keys())
    assert result.range_constraints.items() <= stock.range_constraints.items() or "u0" in str(result.range_constraints)
    added = {node.target for node in calls(result)} - {node.target for node in calls(stock)}
    assert all(torch.Tag.core in op.tags for op in added if hasattr(op, "tags"))
    for variant in (reloaded(result), result):
        assert_same_module(copy.deepcopy(model), variant, *inputs, rtol=1e-4, atol=1e-4)
    return result


@pytest.mark.parametrize("table", [None, {}], ids=["default table", "empty table"])
def test_transformer_layer(table):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    result = check(layer, (torch.randn(2, 5, 8),), (torch.randn(3, 5, 8),), table=table, shapes=DYNAMIC)
    assert ("linear" in ops(result)) == (table is not None)
    assert not {"reshape", "contiguous", "dropout"} & set(ops(result))


@pytest.mark.parametrize("training", [False, True])
def test_convolution_serves_a_large_batch(training):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)).train(training)
    check(model, (torch.randn(2, 2, 4, 4),), (torch.randn(40, 2, 4, 4),), shapes=DYNAMIC)


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 1), (1, 3, 4, 5), (2, 3, 1, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shortcut_for_batch_norm_gives_what_the_fake_kernel_gives(shape, dtype):
    op = aten._native_batch_norm_legit_no_training.default
    with torch._subclasses.FakeTensorMode():
        tensors = [torch.empty(shape, dtype=dtype), *(torch.empty(3, dtype=dtype) for _ in range(4))]
        results = op(*tensors, 0.1, 1e-5)
    known = known_results.known_result(op, (*tensors, 0.1, 1e-5), tensors).result
    assert [(e.size, e.stride, e.dtype) for e in known] == [(e.shape, e.stride(), e.dtype) for e in results]


@pytest.mark.parametrize("shape", [(2, 3), (1, 3, 4, 5)])
def test_shortcuts_for_batch_norm_in_training_give_what_eager_gives(shape):
    x, *channels = torch.randn(shape), *(torch.rand(3) for _ in range(5))
    calls = {
        aten._native_batch_norm_legit_functional.default: (x, *channels[:4], True, 0.1, 1e-5),
        aten.native_batch_norm_backward.default: (x, x, *channels, True, 1e-5, [True] * 3),
    }
    for op, args in calls.items():
        known = known_results.known_result(op, args, list(filter(torch.is_tensor, args))).result
        assert [(e.size, e.stride, e.dtype) for e in known] == [(e.shape, e.stride(), e.dtype) for e in op(*args)]


def test_an_op_taken_out_of_the_default_table_stays():
    table = torch.export.default_decompositions()
    del table[aten.linear.default]
    assert ops(check(nn.Sequential(nn.Linear(3, 3), nn.SiLU()), (torch.randn(2, 3),), table=table))[0] == "linear"


def test_untouched_nodes_keep_name_and_meta_and_new_ones_name_their_decomposition():
    program = exported(lambda x: F.silu(x.cos()), torch.randn(3))
    (cos,) = program.graph.find_nodes(op="call_function", target=aten.cos.default)
    cos.name, cos.meta["device"] = "mine", "npu"
    kept, *new = calls(lowered(program))
    assert (kept.name, kept.meta["device"]) == ("mine", "npu") and "decomposed_from" not in kept.meta
    assert [node.meta["decomposed_from"] for node in new] == [(("aten.silu.default", "silu"),)] * 2


def test_attention_needs_one_copy_and_a_later_view_holds():
    def forward(self, x):
        heads = x.view(2, 5, 2, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).view(10, 8)

    model, x = module(forward), torch.randn(2, 5, 8)
    result = lowered(torch.export.export(model, (x,)))
    assert_same_module(model, result, (x,))
    after_products = ops(result)[len(ops(result)) - ops(result)[::-1].index("bmm") :]
    assert after_products.count("clone") == 1


@pytest.mark.parametrize("table", [None, {}], ids=["default table", "empty table"])
def test_autocast_becomes_casts(table):
    def forward(self, x):
        with torch.autocast("cpu"):
            y = torch.inner(self.layer(x), x.bfloat16()).relu_()
            with torch.autocast("cpu", enabled=False):
                exact = x @ x
            return y, exact, torch.inner(x, x)

    model, x = module(forward, layer=nn.Linear(4, 4)), torch.randint(4, (4, 4)).float()
    result = lowered(torch.export.export(model, (x,)), table)
    assert "wrap_with_autocast" not in ops(result) and len(list(result.graph_module.modules())) == 1
    assert_same_module(model, result, (x,))


def test_no_grad_is_inlined_and_still_stops_gradients():
    def forward(self, x):
        with torch.no_grad():
            scale = self.weight.sin().mul_(2)
        return x * scale * self.weight

    model, x = module(forward, weight=nn.Parameter(torch.randn(3))), torch.ones(3)
    result = lowered(torch.export.export(model, (x,)), {})
    assert "wrap_with_set_grad_enabled" not in ops(result)
    assert_same_module(model, reloaded(result), (x,), (-x,))
    torch.testing.assert_close(*(torch.autograd.grad(e(x).sum(), e.weight) for e in (result.module(), model)))


def test_dead_code_goes_but_a_draw_and_a_check_stay():
    @torch.library.custom_op("lowering::require_finite", mutates_args=())
    def require_finite(tensor: torch.Tensor) -> None:
        if not tensor.isfinite().all():
            raise ValueError("not finite")

    require_finite.register_fake(lambda tensor: None)

    def forward(self, x):
        x.tan(), torch.rand(3), require_finite(x.clone().log_())
        return x + torch.rand(3)

    program = torch.export.export(module(forward), (torch.ones(3),))
    assert "tan" not in ops(lowered(program))
    for result in (lowered(program), refunc.functionalize(program)):
        assert_same_module(module(forward), result, (torch.ones(3),))
        with pytest.raises(ValueError, match="not finite"):
            result.module()(-torch.ones(3))


def test_a_fill_from_a_tensor_keeps_its_gradient():
    def fn(x):
        return x.sin().fill_(x.sum()) * x

    x = torch.randn(3, requires_grad=True)
    result = lowered(exported(fn, x)).module()
    torch.testing.assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in (result, fn)))


@pytest.mark.parametrize("table", [None, {}])
def test_split_at_indices_in_a_tensor(table):
    model, x = module(lambda self, x, at: x.tensor_split(at)), torch.arange(5.0)
    result = lowered(torch.export.export(model, (x, torch.tensor([1, 3]))), table)
    assert "tensor_split" not in ops(result)
    for variant in (reloaded(result), result.run_decompositions()):
        assert_same_module(model, variant, (x, torch.tensor([2, 4])))


def test_a_uniform_draw_can_be_loaded():
    model, x = module(lambda self, x: torch.empty_like(x).uniform_() + x), torch.ones(3)
    assert_same_module(model, reloaded(lowered(torch.export.export(model, (x,)))), (x,))


def test_row_chosen_by_item():
    def forward(self, x, position):
        self.cache[position.item()] = x
        return self.cache * 2

    model, inputs = module(forward, {"cache": torch.zeros(4, 3)}), [(torch.randn(3), torch.tensor(i)) for i in (1, -1)]
    assert_same_module(model, lowered(torch.export.export(copy.deepcopy(model), inputs[0])), *inputs)


def test_one_constant_mask_used_twice():
    model = module(lambda self, x, y: (x[:, self.keep].mul_(2), y[:, self.keep]), keep=torch.arange(6) < 4)
    args = torch.randn(2, 6), torch.randn(2, 6)
    assert_same_module(model, lowered(torch.export.export(model, args)), args)


def test_preserved_call_signature_can_be_unflattened():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Flatten(0), nn.SiLU(inplace=True)), torch.randn(2, 3)
    result = lowered(torch.export.export(model, (x,), preserve_module_call_signature=("0", "1", "2")))
    torch.testing.assert_close(torch.export.unflatten(result)(x), model(x))


@pytest.mark.parametrize("effect", [lambda x: aten._print("seen"), lambda x: higher_order.print("seen"), torch.inverse])
def test_a_call_with_an_effect_gets_the_tokens_of_torch(effect):
    model, x = module(lambda self, x: (effect(x), F.silu(x).mul_(2))[1]), torch.eye(2)
    result = refunc.run_decompositions(torch.export.export(model, (x,)))
    assert result.graph_signature.input_tokens and "silu" not in ops(result)
    assert_same_module(model, result, (x,))


def test_an_effect_in_a_subgraph_stays_where_torch_cannot_give_it_a_token(capfd):
    @torch.compiler.nested_compile_region
    def region(x):
        aten._print("seen")
        return x.cos().mul_(2)

    model, x = module(lambda self, x: region(region(x))), torch.eye(2)
    result = refunc.run_decompositions(torch.export.export(model, (x,), strict=True))
    assert_same_module(model, result, (x,))
    capfd.readouterr()
    result.module()(x)
    assert capfd.readouterr().out.split() == ["seen", "seen"]


@pytest.mark.parametrize("lower", [refunc.run_decompositions, lambda p, t: refunc.functionalize(p, decompositions=t)])
class TestHigherOrderOps:
    def test_decomposition_keyed_by_one(self, lower):
        model, x = module(lambda self, x: out_dtype(aten.mm.default, torch.int32, x, x)), torch.ones(4, 4).char()
        table = {out_dtype: lambda op, dtype, a, b: op(a.to(dtype), b.to(dtype)).add_(0)}
        result = lower(torch.export.export(model, (x,)), table)
        assert "out_dtype" not in ops(result)
        assert_same_module(model, result, (x,))

    def test_decomposition_for_cond_calls_its_branches(self, lower):
        def both(chosen, first, second, operands):
            return tuple(torch.where(chosen, *pair) for pair in zip(first(*operands), second(*operands)))

        model = module(lambda self, x: torch.cond(x.sum() > 0, lambda x: x.sin().mul_(2), torch.cos, (x,)))
        result = lower(torch.export.export(model, (torch.ones(3),)), {higher_order.cond: both})
        assert "cond" not in ops(result)
        assert_same_module(model, result, (torch.ones(3),), (-torch.ones(3),))

    def test_decompositions_that_branch_and_loop(self, lower):
        def silu(x):
            return torch.cond(x.sum() > 0, lambda: x.sigmoid().mul_(x), lambda: x / (1 + (-x).exp()), ())

        def total(x):
            start = torch.zeros((), dtype=torch.int64), x.new_zeros(())
            return torch.while_loop(lambda i, _: i < x.size(0), lambda i, t: (i + 1, t + x[i[None]][0]), start)[1]

        model = module(lambda self, x: F.silu(F.silu(x)).sum())
        program = torch.export.export(model, (torch.ones(3),), dynamic_shapes=DYNAMIC)
        result = lower(program, {aten.silu.default: silu, aten.sum.default: lambda x: NotImplemented})
        assert ops(result).count("cond") == 2 and "silu" not in ops(result)
        looping = lower(program, {aten.sum.default: total})
        assert "while_loop" in ops(looping)
        for variant in (result, looping, reloaded(looping)):
            assert_no_writes(variant)
            assert_same_module(model, variant, (torch.ones(3),), (-torch.rand(7),))


@pytest.mark.parametrize(("kind", "layer"), [("lstm", nn.LSTM), ("gru", nn.GRU)])
def test_recurrent_layer_keeps_a_dynamic_length(kind, layer):
    from torch.export import _patches

    model = module(lambda self, x: self.rnn(x)[0].relu_(), rnn=layer(3, 4).requires_grad_(False))
    with getattr(_patches, f"register_{kind}_while_loop_decomposition")():
        program = torch.export.export(model, (torch.randn(5, 2, 3),), dynamic_shapes=DYNAMIC)
        whole = lowered(program, {})
    opened = lowered(whole, {getattr(aten, kind).input: getattr(_patches, f"{kind}_while_loop_impl")})
    assert kind in ops(whole) and "while_loop" in ops(opened)
    for result in (whole, opened):
        assert_same_module(model, result, (torch.randn(8, 2, 3),), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("unread", [lambda x: torch.rand(2), lambda x: torch.randn_like(x).exp().sum().neg()])
def test_an_unread_random_op_stays_beside_a_vmap(unread):
    def forward(self, x):
        rows = torch.vmap(lambda row: row.cumsum(0))(x)
        unread(x)
        return rows + torch.rand(3)

    args = (torch.randn(2, 3),)
    assert_same_module(module(forward), refunc.run_decompositions(torch.export.export(module(forward), args)), args)


def test_narrow_at_a_start_from_the_data_becomes_a_slice():
    model, x = module(lambda self, x, start: x.narrow(0, start.item(), 2) + 1), torch.randn(8)
    result = lowered(torch.export.export(model, (x, torch.tensor(1))))
    assert "narrow" not in ops(result)
    assert_same_module(model, lowered(reloaded(result)), *((x, torch.tensor(start)) for start in (0, 6, -2, -5)))


def test_a_condition_on_the_data_keeps_its_symbol():
    model = module(lambda self, x: x.sum() * torch.sym_ite((x.sum() > 0).item(), 2, 3))
    program = torch.export.export(model, (torch.ones(2),))
    result = lowered(program)
    assert result.range_constraints == program.range_constraints
    assert [reloaded(result).module()(torch.full((2,), n)) for n in (1.0, -1.0)] == [4, -6]


def test_the_range_of_a_size_that_a_decomposition_brings_holds_every_value():
    def total(x, dtype=None):
        return x[x != 0].cumsum(0).abs().mul(0).sum(0) + x.sum(0)

    model, shapes = module(lambda self, x: x.sum()), ({0: Dim("length", max=9)},)
    result = lowered(torch.export.export(model, (torch.ones(4),), dynamic_shapes=shapes), {aten.sum.default: total})
    (found,) = (bounds for symbol, bounds in result.range_constraints.items() if str(symbol).startswith("u"))
    assert found.lower <= 0 and found.upper >= 9
    assert_same_module(model, result, (torch.zeros(3),), (torch.ones(9),))


def test_constants_come_after_the_buffers():
    model = module(lambda self, x: x * self.scale + self.steps.add_(x), scale=torch.ones(2), steps=torch.zeros(2))
    result = lowered(torch.export.export(model, (torch.ones(2),)))
    assert [spec.kind.name for spec in result.graph_signature.input_specs] == [
        "BUFFER",
        "CONSTANT_TENSOR",
        "USER_INPUT",
    ]


def test_the_default_table_is_not_materialized_but_counts_for_custom_ops():
    with torch.library._scoped_library("lowering", "FRAGMENT") as library:
        for name in ("kept", "gone"):
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, lambda x: x.sin(), "CompositeImplicitAutograd")
        model, table = (
            module(lambda self, x: torch.ops.lowering.kept(torch.ops.lowering.gone(x))),
            torch.export.default_decompositions(),
        )
        del table[torch.ops.lowering.kept.default]
        assert ops(lowered(torch.export.export(model, (torch.ones(2),)), table)) == ["sin", "kept"]
        assert not table.has_materialized
