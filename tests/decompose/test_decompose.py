"""Tables, through `functionalize` and through torch's own entry points."""

import pytest
import torch
import torch.nn.functional as F
from cases.workloads import IN_PLACE_TABLE
from oracle import assert_no_writes, assert_same_call, assert_same_module, aten, module, ops, run_aot, trace
from torch._decomp import decomposition_table, get_decompositions
from torch._functorch.aot_autograd import aot_export_module as stock_aot_export_module
from torch._inductor.decomposition import select_decomp_table
from torch.export import Dim

import refunc


def decomposed(fn, table, *args):
    result = refunc.functionalize(trace(fn, *args), decompositions=table)
    assert_no_writes(result)
    assert_same_call(fn, result, args)
    return result


def test_in_place_decomposition_comes_out_as_if_written_by_hand():
    assert ops(decomposed(aten.silu.default, IN_PLACE_TABLE, torch.randn(3))) == ["sigmoid", "mul"]


def test_decomposition_works_on_a_copy_of_an_argument_that_it_writes():
    table = {aten.silu.default: lambda x: x.mul_(x.sigmoid())}
    assert ops(decomposed(lambda x: F.silu(x) + x, table, torch.randn(3))) == ["sigmoid", "mul", "add"]
    decomposed(lambda x: F.silu(x.expand(2, 3)) + x, table, torch.randn(3))


def test_what_a_decomposition_and_the_stage_emit_goes_through_the_table():
    table = {**IN_PLACE_TABLE, aten.sigmoid.default: lambda x: x.neg().exp_().add_(1).reciprocal_()}
    table[aten.reciprocal.default] = lambda x: torch.ones_like(x).div_(x)
    assert ops(decomposed(aten.silu.default, table, torch.randn(3))) == ["neg", "exp", "add", "ones_like", "div", "mul"]


def test_equal_calls_trace_the_decomposition_once():
    seen = []
    decomposed(
        lambda x: F.silu(F.silu(F.silu(x))), {aten.silu: lambda x: seen.append(1) or x.sigmoid() * x}, torch.randn(3)
    )
    assert len(seen) == 1


def test_decomposition_may_decline():
    assert ops(decomposed(aten.silu.default, {aten.silu.default: lambda x: NotImplemented}, torch.randn(3))) == ["silu"]


def test_strides_of_a_decomposition_are_restored_only_where_they_show():
    table = {aten.neg.default: lambda x: x.contiguous() * -1}
    decomposed(lambda x: (-x.t()).t().view(-1), table, torch.randn(2, 3))
    assert ops(decomposed(lambda x: (-x.t()).sum(), table, torch.randn(2, 3))) == ["t", "clone", "mul", "sum"]


def test_decomposition_that_returns_its_argument_makes_no_output_alias():
    decomposed(lambda x: (x * 1, x.add_(1)), {aten.mul.Tensor: lambda x, one: x}, torch.randn(3))


def test_decomposition_for_a_write_may_return_the_new_value():
    decomposed(lambda x: x[0].neg_().sum() + x, {aten.neg_.default: lambda x: x * -1}, torch.randn(2, 3))


@pytest.mark.parametrize(
    "table",
    [
        {aten.neg.default: lambda x: x.clone().neg_()},
        {aten.neg.default: lambda x: x * -1, aten.mul.Tensor: lambda x, y: -x},
        {aten.neg.default: lambda x: (-x[None])[0]},
    ],
    ids=["through a write", "through another op", "never repeating"],
)
def test_table_that_cycles_ends_and_says_so(table):
    with pytest.warns(UserWarning, match="cycle.*aten.neg.default"):
        assert ops(decomposed(torch.neg, table, torch.randn(3))) == ["neg"]


def test_decomposition_may_call_its_op_on_a_simpler_case():
    table = {aten.neg.default: lambda x: NotImplemented if x.dim() == 1 else (-x.view(-1)).view(x.shape)}
    assert ops(decomposed(torch.neg, table, torch.randn(2, 3))) == ["view", "neg", "view"]


def dynamic_program(forward, x):
    return torch.export.export(module(forward), (x,), dynamic_shapes=({0: Dim("n")},))


def test_decomposition_that_branches_on_a_dynamic_size_is_refused():
    program = dynamic_program(lambda self, x: -x, torch.randn(5))
    shape_env = program.graph.find_nodes(op="placeholder")[0].meta["val"].fake_mode.shape_env
    before = list(shape_env.guards), dict(shape_env.replacements), dict(shape_env.var_to_range)
    for _ in range(2):
        with pytest.raises(refunc.RefuncError, match="branch on a dynamic size"):
            refunc.functionalize(program, decompositions={aten.neg.default: lambda x: x * -1 if len(x) < 9 else x})
    assert before == (shape_env.guards, shape_env.replacements, shape_env.var_to_range)


def test_decomposition_that_computes_with_a_dynamic_size():
    table = {aten.mean.default: lambda x: x.sum().div_(x.shape[0] * x.shape[1])}
    program = refunc.functionalize(dynamic_program(lambda self, x: x.mean(), torch.randn(5, 2)), decompositions=table)
    assert_same_module(module(lambda self, x: x.mean()), program, (torch.randn(9, 2),))


def test_decomposition_with_a_data_dependent_size():
    model, x = (
        module(lambda self, x: x.masked_select(x > 0).mul_(2).sum() + x.masked_select(x < 0).shape[0]),
        torch.randn(6),
    )
    table = {aten.masked_select.default: lambda x, mask: x[mask.nonzero().squeeze_(1)]}
    program = refunc.export(model, (x,), decompositions=table)
    assert "masked_select" not in ops(program)
    assert_same_module(model, program.run_decompositions(), (x,), (-x.abs(),))


def test_decomposition_under_autocast_sees_the_cast_arguments():
    def forward(self, x):
        with torch.autocast("cpu"):
            return torch.addmm(x, x, x).float()

    x = torch.randint(4, (3, 3)).float()
    program = refunc.export(module(forward), (x,), decompositions={aten.addmm.default: lambda c, a, b: a.mm(b).add_(c)})
    assert "addmm" not in ops(program)
    assert_same_module(module(forward), program, (x,))


CONSTANTS = {
    "scalar": lambda x: torch.maximum(x, torch.tensor(0.0)),
    "small": lambda x: torch.maximum(x, torch.tensor([1.0, 2.0, 3.0]).mul_(0)),
    "large": lambda x: torch.maximum(x, torch.tensor([[0.0] * 3] * 40).amax(0)),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_constant_in_a_decomposition(name):
    model, x, table = (module(lambda self, x: (x.relu(),)), torch.randn(3), {aten.relu.default: CONSTANTS[name]})
    program = torch.export.export(model, (x,))
    results = [refunc.functionalize(program, decompositions=table), refunc.run_decompositions(program, table)]
    if name != "large":
        results.append(program.run_decompositions(refunc.functional_decompositions(table)))
    for result in results:
        assert "relu" not in ops(result)
        assert_same_module(model, result, (x,))
    assert_same_call(model, refunc.aot_export_module(model, (x,), decompositions=table, trace_joint=False)[0], (x,))


def test_wrapped_table_suits_every_stock_entry_point():
    model = module(lambda self, x: (F.silu(F.scaled_dot_product_attention(x, x, x, is_causal=True)),))
    x, table = torch.randn(1, 2, 4, 8), refunc.functional_decompositions(IN_PLACE_TABLE)
    assert table.keys() == IN_PLACE_TABLE.keys()
    program = torch.export.export(model, (x,), dynamic_shapes=({2: Dim("n")},)).run_decompositions(table)
    assert_same_module(model, program, (torch.randn(1, 2, 7, 8),))
    graphs = [
        stock_aot_export_module(model, (x,), decompositions=table, trace_joint=False, pre_dispatch=pre_dispatch)[0]
        for pre_dispatch in (False, True)
    ]
    graphs += [trace(model, x, mode=mode, decomposition_table=table) for mode in ("real", "fake", "symbolic")]
    for graph in graphs:
        assert "silu" not in ops(graph)
        assert_no_writes(graph)
        assert_same_call(model, graph, (x,))
    torch.testing.assert_close(table[aten.silu.default](x), F.silu(x))


def matrix():
    return torch.rand(4, 4) + 0.1


def statistics():
    return torch.zeros(4), torch.ones(4)


# One call of each op whose decomposition in torch's own tables emits a write.
# Not combinations: torch cannot export that op, whatever the table.
LEAKING = {
    aten.complex.default: lambda x: torch.complex(x, x + 1),
    aten.polar.default: lambda x: torch.polar(x, x + 1),
    aten.constant_pad_nd.default: lambda x: torch.constant_pad_nd(x, (1, 2, -1, 1), 0.5),
    aten.diagonal_scatter.default: lambda x: torch.diagonal_scatter(x, x[0] * 2),
    aten._native_batch_norm_legit_no_training.default: lambda x: aten._native_batch_norm_legit_no_training(
        x, None, None, *statistics(), 0.1, 1e-5
    )[0],
    aten.native_batch_norm.default: lambda x: (
        aten.native_batch_norm(x, None, None, *(s := statistics()), True, 0.1, 1e-5)[0] + s[0]
    ),
    aten._pad_circular.default: lambda x: aten._pad_circular(x[None], [1, 2]),
    aten.instance_norm.default: lambda x: F.instance_norm(x[None], *(s := statistics())) + s[1],
    aten.linalg_matrix_power.default: lambda x: torch.linalg.matrix_power(x, 0),
    aten.scaled_dot_product_attention.default: lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    aten._scaled_dot_product_attention_math.default: lambda x: aten._scaled_dot_product_attention_math(
        x, x, x, None, 0.5
    )[0],
    aten.cosine_embedding_loss.default: lambda x: F.cosine_embedding_loss(x, x.t(), torch.ones(4)),
    aten.hinge_embedding_loss.default: lambda x: F.hinge_embedding_loss(x, torch.ones(4, 4)),
    aten.cosine_similarity.default: lambda x: F.cosine_similarity(x, x.t()),
    aten.margin_ranking_loss.default: lambda x: F.margin_ranking_loss(x[0], x[1], torch.ones(4)),
    aten.isclose.default: lambda x: torch.isclose(x, x.t(), equal_nan=True),
    aten.linear.default: lambda x: F.linear(x[0], x),
    aten.nanmean.default: lambda x: x.nanmean(0),
    aten.quantile.default: lambda x: x.quantile(x[0] / 2, 0),
    aten.quantile.scalar: lambda x: x.quantile(0.3, 0),
    aten.nanquantile.default: lambda x: x.nanquantile(x[0] / 2, 0),
    aten.nanquantile.scalar: lambda x: x.nanquantile(0.3, 0),
    aten.poisson_nll_loss.default: lambda x: F.poisson_nll_loss(x, x * 3, full=True),
    aten.rms_norm.default: lambda x: F.rms_norm(x, [4]),
    aten.rrelu.default: lambda x: F.rrelu(x - 0.5),
    aten.stft.default: lambda x: aten.stft.default(x.flatten(), 4, 2, 4, x[0], False, None, True),
    aten.stft.center: lambda x: aten.stft.center(x.flatten(), 4, 2, 4, x[0], True, "reflect", False, None, True),
}


@pytest.fixture(scope="module")
def torch_tables():
    return [decomposition_table, dict(torch.export.default_decompositions().items()), dict(select_decomp_table())]


@pytest.mark.filterwarnings("ignore:the decomposition table has a cycle")
@pytest.mark.parametrize("op", LEAKING, ids=str)
def test_torch_decomposition_that_emits_a_write(op, torch_tables):
    model, x = module(lambda self, x: (LEAKING[op](x),)), matrix()
    decomps = {id(table[op]): table[op] for table in torch_tables if op in table}
    assert decomps
    for decomp in decomps.values():
        graph, signature = refunc.aot_export_module(model, (x,), decompositions={op: decomp}, trace_joint=False)
        program = torch.export.export(model, (x,))
        results = [
            refunc.run_decompositions(program, {op: decomp}),
            refunc.functionalize(program, decompositions={op: decomp}),
        ]
        for result in (graph, *results):
            assert_no_writes(result)
        assert_same_call(model, run_aot(graph, signature, model), (x,), aliasing=False)
        for result in results:
            assert_same_module(model, result, (x,))


def test_whole_default_table_leaves_core_ops():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    x = torch.randn(2, 5, 8)
    result = refunc.export(layer, (x,), decompositions=torch.export.default_decompositions())
    assert not {"linear", "scaled_dot_product_attention", "layer_norm", "t"} & set(ops(result))
    assert_same_module(layer, result, (x,))


def test_packet_keys_and_torch_helpers():
    table = get_decompositions([aten.hardswish, aten.hardswish_])
    assert "hardswish" not in ops(decomposed(lambda x: F.hardswish(x * 2, inplace=True), table, torch.randn(3)))


def test_a_kept_write_reaches_what_it_reached_before_the_table():
    def fn(x):
        y = x.sin()
        before, row, other = y * 1, y[0], x.cos()[0]
        row.relu_()
        return before + y + other

    table = {aten.mul.Tensor: lambda x, one: x, aten.select.int: lambda x, dim, i: x.narrow(dim, i, 1).sum(dim)}
    result = refunc.passes.Decompose(table, keep=[aten.relu_])(trace(fn, torch.ones(2, 3))).graph_module
    assert [ops(result).count(name) for name in ("relu_", "select", "mul", "clone")] == [1, 1, 0, 1]
    assert_same_call(fn, result, (torch.randn(2, 3),))
