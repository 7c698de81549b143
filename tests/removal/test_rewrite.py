"""The core rewrite, on GraphModules: the answer, and the exact ops that are left."""

import pytest
import torch
import torch.nn.functional as F
from cases import aliasing, workloads
from oracle import assert_no_writes, assert_same_call, assert_surgical, aten, calls, check, module, on_copy, ops, trace
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import refunc


def test_masked_fill_becomes_one_node():
    result = check(lambda x, mask: (x + 1).masked_fill_(mask, 0), torch.randn(3), torch.rand(3) > 0.5)
    assert ops(result) == ["add", "masked_fill"]


def test_strides_that_no_reader_can_see_are_not_restored():
    result = check(lambda x: (x.t() * 1).tril_().sum(), torch.randn(4, 4))
    assert ops(result) == ["t", "mul", "tril", "sum"]


def test_base_that_is_never_read_again_is_not_rebuilt():
    assert ops(check(lambda x: x.clone()[1].add_(1).sum(), torch.randn(3, 4))) == ["clone", "select", "add", "sum"]


def test_whole_copy_becomes_no_node():
    result = check(lambda x: torch.empty(3).copy_(x.sin()).cos(), torch.randn(3))
    assert ops(result) == ["empty", "sin", "cos"]


@pytest.mark.parametrize(
    "program",
    [lambda x: torch.empty(3).copy_(x), lambda x: (y := x + 1, torch.empty(3).copy_(y))],
    ids=["input", "other output"],
)
def test_copy_stays_where_an_output_would_alias(program):
    assert ops(check(program, torch.randn(3)))[-1] == "clone"


@pytest.mark.parametrize("source", [lambda x: x, lambda x: x.view(4, 4), lambda x: x.sin()])
def test_output_is_a_view_of_an_input_that_was_copied_from(source):
    def program(x):
        whole = x.copy_(source(x))
        spare = torch.empty(4, 4).copy_(whole)
        return whole[-1], spare.view(-1), x.add_(1).t()

    check(program, torch.randn(4, 4))


def test_overwritten_writes_are_dropped():
    def write(y):
        y[1].mul_(2)
        y[2].sin_()
        y[1:3].zero_()

    assert not {"mul", "sin", "select_scatter"} & set(ops(check(on_copy(write), torch.randn(4, 3))))
    assert ops(check(on_copy(lambda y: y.exp_().fill_(2)), torch.randn(3))) == ["clone", "fill"]


def test_read_that_a_write_cannot_touch_uses_the_old_base():
    def program(x):
        y = x.clone()
        y[0].add_(1)
        return y[2] * 2, y[0] * 2

    assert "select_scatter" not in ops(check(program, torch.randn(3, 4)))


def test_read_inside_a_written_slice_uses_the_new_value():
    def program(x):
        y = x.clone()
        y[1:4].add_(1)
        return y[2] * 2

    assert ops(check(program, torch.randn(5, 4))) == ["clone", "slice", "add", "select", "mul"]


def whole_copies(graph, numel):
    copying = {"cat", "stack", "select_scatter", "slice_scatter", "clone"}
    made = [node.meta["val"] for node, name in zip(calls(graph), ops(graph)) if name in copying]
    return sum(value.untyped_storage().nbytes() >= numel * 4 for value in made)


def test_rows_of_a_recurrence_cost_one_copy():
    graph, args = workloads.recurrence(40)
    result = refunc.functionalize(graph)
    assert_same_call(graph, result, args)
    assert whole_copies(result, args[0].numel()) == 1


def test_layers_of_a_stacked_cache_cost_one_copy():
    def program(cache, x):
        for layer in range(4):
            cache[layer, :, 2:4] = x
            x = x + cache[layer].mean(1, keepdim=True)
        return x

    cache = torch.zeros(4, 1, 6, 4)
    assert whole_copies(check(program, cache, torch.randn(1, 2, 4)), cache.numel()) == 1


def test_as_strided_is_undone_by_plain_ops():
    result = check(on_copy(lambda y: y.as_strided((2, 2), (4, 1), 5).add_(1)), torch.randn(4, 4))
    checks = {"sym_stride", "sub", "eq", "_assert_scalar"}  # The elements that it means depend on the input's strides.
    left = sorted(name for name in ops(result) if name not in checks)
    assert left == ["add", "as_strided", "clone", "slice", "slice_scatter", "slice_scatter"]


def test_row_of_a_window_whose_rows_overlap():
    def write(y):
        row = y.as_strided((2, 3), (1, 1), 6)[0]
        row.add_(1)
        row[2].mul_(3)

    check(on_copy(write), torch.randn(4, 4))


def test_written_input_ends_with_one_copy():
    result = check(lambda x: x.add_(1).mul_(2).sum(), torch.randn(3))
    assert ops(result) == ["add", "mul", "sum", "copy_"]


def test_written_attribute_ends_with_one_copy():
    model = module(lambda self, x: self.total.add_(x).add_(1) * 2, {"total": torch.zeros(3)})
    result = refunc.functionalize(torch.export.export(model, (torch.ones(3),)).module())
    assert_no_writes(result)
    assert result(torch.ones(3)).tolist() == [4, 4, 4]
    assert result.total.tolist() == [2, 2, 2]


WRITES = {
    "prims.copy_to": lambda y: torch.ops.prims.copy_to(y[0], y[1] * 2),
    "fill_diagonal_": lambda y: y.fill_diagonal_(3),
    "fill_diagonal_, wrapped": lambda y: y.view(8, 2).fill_diagonal_(3, wrap=True),
    "fill_diagonal_, 4-D": lambda y: y.view(2, 2, 2, 2).fill_diagonal_(3),
    "imag of conj": lambda y: torch.view_as_complex(y.view(4, 2, 2)).conj().imag.add_(1),
    "conj": lambda y: torch.view_as_complex(y.view(4, 2, 2)).conj().mul_(1j),
    "narrower dtype": lambda y: y.view(torch.int16)[:, ::2].zero_(),
    "strided in another dtype": lambda y: y.view(torch.int16).as_strided((3,), (4,), 2).zero_(),
    "einsum": lambda y: torch.einsum("ij->ji", y)[0].add_(1),
    "type_as": lambda y: y.type_as(y).add_(1),
    "unsafe_split": lambda y: y.unsafe_split(2)[1].add_(1),
    "tensor_split": lambda y: y.tensor_split([1, 3], 1)[1].neg_(),
    "broadcast_tensors": lambda y: torch.broadcast_tensors(y[0], y * 2)[0][1].add_(1),
    "fill an expand": lambda y: y[1].expand(3, 4).fill_(2),
    "row onto column": lambda y: y[:, 0].copy_(y[0]),
    "column onto column": lambda y: y[:, 0].add_(y[:, 1]),
    "onto itself": lambda y: y.mul_(y),
    "out is the operand": lambda y: torch.cumsum(y, 0, out=y),
    "foreach twice on one tensor": lambda y: torch._foreach_add_([y, y[0]], 1.0),
    "foreach reads an earlier target": lambda y: torch._foreach_add_([y[0], y[1]], [y[2], y[0]]),
    "foreach copy": lambda y: torch._foreach_copy_([y[0], y[1]], [y[2] * 2, y[3].double()]),
    "foreach zero": lambda y: torch._foreach_zero_([y[0], y[2]]),
    "shrink": lambda y: y.resize_(2, 3).add_(1),
    "as_strided_": lambda y: y.as_strided_((2, 2), (1, 4), 1).add_(1),
    "set_": lambda y: torch.empty(0).set_(y[1]).add_(1),
    "squeeze_": lambda y: y[:1].squeeze_(0).add_(1),
    "detach_": lambda y: y.detach_().add_(1),
    "dropout_ on a transpose": lambda y: F.dropout(y.t(), 0.5, inplace=True),
    "rrelu_": lambda y: F.rrelu(y, training=True, inplace=True),
    "rand into a transpose": lambda y: torch.rand(4, 4, out=y.t()),
    "randint into a transpose": lambda y: torch.randint(9, (4, 4), out=y.t()),
    "bernoulli into a transpose": lambda y: torch.bernoulli(torch.full((4, 4), 0.5), out=y.t()),
    "arange into a column": lambda y: torch.arange(4, out=y[:, 1]),
    "sort into two views": lambda y: torch.sort(y[2] * 1, out=(y[0], torch.empty(4, dtype=torch.long))),
    "polygamma_": lambda y: y.abs_().polygamma_(2),
    "update statistics": lambda y: torch.batch_norm_update_stats(y[2:] * 2, y[0], y[1], 0.3),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_kind_of_write(name, pre_dispatch):
    program, x = on_copy(WRITES[name]), torch.randn(4, 4)
    result = refunc.functionalize(trace(program, x, pre_dispatch=pre_dispatch))
    assert_no_writes(result)
    assert_same_call(program, result, (x,))


def test_growing_resize_keeps_the_data_and_the_aliases():
    def program(x):
        y = x.clone()
        head = y[:2]
        y.resize_(8)[4:].fill_(7)
        y[0] = 5
        return y, head * 1

    check(program, torch.randn(4))


def test_out_accumulates_in_its_own_dtype():
    def program(x):
        return torch.sum(x, 0, out=torch.empty((), dtype=torch.float64))

    assert check(program, torch.tensor([1e8, 1, -1e8]))(torch.tensor([1e8, 1, -1e8])) == 1


def test_resized_out_gets_the_strides_that_the_kernel_picks():
    check(lambda x: torch.sin(x.t(), out=torch.empty(0)), torch.randn(3, 4))


def test_write_through_a_detach_keeps_the_gradient_even_if_traced_without_one():
    def program(x):
        y = x * 2
        y.detach().mul_(3)
        return (y * x).sum()

    x = torch.randn(3, requires_grad=True)
    # Below dispatch, torch 2.14 records a detach as an alias.
    result = refunc.functionalize(trace(program, x.detach(), pre_dispatch=True))
    assert_no_writes(result)
    assert_same_call(program, result, (x.detach(),))
    torch.testing.assert_close(*(torch.autograd.grad(run(x), x) for run in (result, program)))


def test_written_detach_of_an_input_still_aliases_it():
    def program(x, y):
        z = y * 2
        z.detach().add_(1)
        return x.detach().add_(z)

    check(program, torch.randn(3), torch.randn(3))


def test_output_and_its_written_detach_still_alias():
    def program(x):
        y = x * 2
        return y.detach().add_(x), y

    check(program, torch.randn(3))


def test_detached_tensor_keeps_a_history_of_its_own():
    def program(x, w):
        y = x * 2
        d = y.detach()
        d[0].mul_(w)
        total = y.sum()
        y.add_(1)
        return total + (d * d).sum()

    args = torch.randn(2, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    result = refunc.functionalize(trace(program, *args, pre_dispatch=True))
    torch.testing.assert_close(*(torch.autograd.grad(run(*args), args) for run in (result, program)))


def test_detached_window_keeps_a_history_of_its_own():
    def program(x, w):
        return (x * 2).unfold(0, 2, 3).detach().add_(w).square().sum() + x.sum()

    args = torch.randn(5, requires_grad=True), torch.randn(2, requires_grad=True)
    result = refunc.functionalize(trace(program, *args, pre_dispatch=True))
    torch.testing.assert_close(*(torch.autograd.grad(run(*args), args) for run in (result, program)))


def test_gradient_into_a_detached_expansion_is_refused():
    graph = trace(
        lambda x: (x * 2).expand(2, 3).detach()[0].add_(x), torch.ones(3, requires_grad=True), pre_dispatch=True
    )
    with pytest.raises(refunc.UnsupportedWriteError, match="Detach the part"):
        refunc.functionalize(graph)


def test_fused_optimizer_step():
    def step(p, g, m, v, count):
        options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
        torch._fused_adamw_([p], [g], [m], [v], [], [count], **options, amsgrad=False, maximize=False)

    check(step, *(torch.rand(4) for _ in range(4)), torch.tensor(1.0))


def test_equal_looking_scalars_do_not_share_a_cached_form():
    def program(x, n):
        return ((n + 0).mul_(True), (x + 0).mul_(0.0), 1 / (x + 0).mul_(-0.0), (x + 0).add_(1), (x + 0).add_(1.0))

    check(program, torch.rand(3), torch.arange(3))


@pytest.mark.parametrize(
    "inputs",
    [
        lambda b: (b, b[1:]),
        lambda b: (b[:3], b[2:]),
        lambda b: (b[:, 0], b[1]),
        lambda b: (b, b.t()),
        lambda b: (b[0], b[1]),
    ],
    ids=["inside", "overlapping", "crossing", "transposed", "disjoint"],
)
def test_inputs_that_alias_each_other(inputs):
    def program(a, b):
        a.add_(1)
        seen = b * 1
        b.mul_(2)
        return seen, a * 1

    check(program, *inputs(torch.randn(4, 4)))


def test_example_inputs_can_show_aliasing_that_the_trace_did_not():
    def program(a, b):
        return a.add_(1).sum() + b.sum()

    base = torch.randn(4)
    graph = trace(program, torch.randn(4), torch.randn(2))
    assert_same_call(program, refunc.functionalize(graph, (base, base[2:])), (base, base[2:]))


def test_result_is_right_for_an_input_at_another_offset():
    def program(x):
        x.unfold(0, 2, 3).add_(1)
        return x.unfold(0, 2, 1).sum(0)

    check(program, torch.randn(8), other_args=(torch.randn(20)[5:13],))


def test_metadata_write_is_seen_through_the_old_node():
    graph = torch.fx.Graph()
    y = graph.call_function(aten.clone.default, (graph.placeholder("x"),))
    same = graph.call_function(aten.contiguous.default, (y,))
    graph.call_function(aten.t_.default, (same,))
    graph.output(graph.call_function(aten.select.int, (y, 0, 1)))
    given, x = torch.fx.GraphModule(nn.Module(), graph), torch.randn(2, 3)
    assert_same_call(given, refunc.functionalize(given, (x,)), (x,))


def test_write_added_by_a_later_pass_without_a_fake_value():
    graph = refunc.functionalize(trace(lambda x: (x + 1).mul_(2).view(-1).sum(), torch.randn(2, 3)))
    view = next(node for node in graph.graph.nodes if node.target is aten.view.default)
    with graph.graph.inserting_after(view):
        graph.graph.call_function(aten.neg_.default, (view.args[0],))
    graph.recompile()
    assert_same_call(graph, refunc.functionalize(graph), (torch.randn(2, 3),))


def test_dead_code_of_the_caller_stays():
    def program(x):
        y = x + 1
        y.t(), y.sin()
        return y.add_(1)

    assert ops(check(program, torch.randn(2, 2))) == ["add", "t", "sin", "add"]


@pytest.mark.parametrize("case", aliasing.CASES.values(), ids=aliasing.CASES)
def test_new_nodes_have_true_values_and_the_provenance_of_a_write(case):
    graph = trace(case, *case.inputs())
    writes = {write.node.name for write in refunc.analyze(graph).writes}
    for node in graph.graph.nodes:
        node.meta.update(stack_trace=node.name, custom={"from": node.name})
    result = refunc.functionalize(graph)
    new = [node for node in calls(result) if node.name not in {old.name for old in graph.graph.nodes}]
    real = torch.fx.Interpreter(result, garbage_collect_values=False)
    real.run(*case.inputs())
    for node in new:
        assert node.meta["stack_trace"] in writes and node.meta["custom"] == {"from": node.meta["stack_trace"]}
        fake, value = node.meta["val"], real.env[node]
        if torch.is_tensor(value):
            assert (fake.shape, fake.dtype) == (value.shape, value.dtype)
            assert [s for s, n in zip(fake.stride(), fake.shape) if n > 1] == [
                s for s, n in zip(value.stride(), value.shape) if n > 1
            ]
            for operand in node.all_input_nodes:
                if torch.is_tensor(real.env[operand]):
                    assert torch._C._is_alias_of(fake, operand.meta["val"]) == torch._C._is_alias_of(
                        value, real.env[operand]
                    )


def test_llama_keeps_every_other_node_and_gains_none():
    graph, args = workloads.llama(2)
    code = graph.code
    result = refunc.functionalize(graph)
    assert_no_writes(result)
    assert_same_call(graph, result, args)
    assert_surgical(graph, result, views_stay=True)
    assert len(result.graph.nodes) == len(graph.graph.nodes)
    assert graph.graph.python_code("self").src == code
    assert refunc.functionalize(result).code == result.code


def test_inplace_edits_the_graph_given():
    for graph in (trace(lambda x: (x + 1).mul_(2), torch.ones(2)), torch.fx.symbolic_trace(lambda x: (x + 1).mul_(2))):
        inputs = None if "aten" in graph.code else (torch.ones(2),)
        assert refunc.functionalize(graph, inputs, inplace=True) is graph
        assert_no_writes(graph)
        assert graph(torch.ones(2)).tolist() == [4, 4]


def test_chain_of_5000_views():
    def write(y):
        for index in range(5000):
            y = y.t() if index % 2 else y[:, :].view(y.shape) if y.is_contiguous() else y.transpose(0, 1)
        y[0].add_(1)

    program, x = on_copy(write), torch.randn(2, 3)
    assert_same_call(program, refunc.functionalize(trace(program, x)), (x,))


def test_graph_of_100000_nodes():
    graph = torch.fx.Graph()
    node = graph.placeholder("x")
    value = node.meta["val"] = trace(lambda x: x, torch.zeros(2)).graph.find_nodes(op="placeholder")[0].meta["val"]
    for index in range(100_000):
        node = graph.call_function(aten.add_.Tensor if index % 10 == 9 else aten.add.Tensor, (node, 1))
        node.meta["val"] = value
    graph.output(node)
    result = refunc.functionalize(torch.fx.GraphModule(nn.Module(), graph), inplace=True)
    assert_no_writes(result)
    assert result(torch.zeros(2)).tolist() == [100_000, 100_000]


def test_weights_are_shared_and_may_be_on_the_meta_device():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(1 << 16, 1 << 16), nn.BatchNorm1d(1 << 16), nn.ReLU(inplace=True))
        program = torch.export.export(model, (torch.empty(2, 1 << 16),))
    result = refunc.functionalize(program)
    assert_no_writes(result)
    assert all(result.state_dict[name] is tensor for name, tensor in program.state_dict.items())
    unlifted = program.module()
    assert refunc.functionalize(unlifted).get_parameter("0.weight") is unlifted.get_parameter("0.weight")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_training_step():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)).cuda()

    x = torch.randn(2, 3, 8, 8, device="cuda")
    refunc.compare(build(), refunc.export(build(), (x,)), (x,))


def test_a_trace_on_real_tensors_with_an_item():
    def step(x, count):
        return x.mul_(count.add_(1).item())

    args = torch.randn(3), torch.ones(())
    graph = make_fx(step, _error_on_data_dependent_ops=False)(torch.randn(3), torch.ones(()))
    assert_same_call(step, refunc.functionalize(graph, args), args)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[-1].as_strided([3], [2], 4)[-1],
        lambda x: x[0, 2:].as_strided([3], [2]).view(1, 3).detach(),
        lambda x: x.as_strided([4], [2], 4).chunk(2)[1],
    ],
)
def test_a_view_across_the_gaps_of_an_input_is_returned_as_one(view):
    check(lambda x: view(x).add_(1), torch.randn(4, 8)[:, ::2])
