"""What becomes a write, and why a copy stays."""

import pytest
import torch
from oracle import assert_same_module, aten, copies, higher_order, module, ops, reloaded, trace
from round_trips import assert_same_calls, check_back
from torch.export import Dim

import refunc
from refunc import passes
from refunc.driver.reinplace import kept_copies

POSITIONS = torch.tensor([2, 0, 1])


@torch.library.custom_op("reinplacing::bump", mutates_args=("x",))
def bump(x: torch.Tensor, by: torch.Tensor) -> None:
    x.add_(by)


@torch.library.custom_op("reinplacing::bump_all", mutates_args=("xs",))
def bump_all(xs: list[torch.Tensor]) -> torch.Tensor:
    for x in xs:
        x.mul_(2)
    return xs[0].sum()


bump_all.register_fake(lambda xs: xs[0].new_empty(()))


def noise(*shapes):
    torch.manual_seed(0)
    return tuple(torch.randn(shape) for shape in shapes)


def back_of(fn, *args):
    """For a function that is written in functional form."""
    graph = trace(fn, *args)
    return check_back(fn, graph, args, true_values=True), [kept.reason for kept in kept_copies(graph)]


def there_and_back(fn, *args):
    return check_back(fn, refunc.functionalize(trace(fn, *args)), args, true_values=True)


def old_value_is_returned(a, b):
    y = a * 1
    return y, y.index_put([POSITIONS], b)


def earlier_view_is_read_later(a, b):
    row = a[0]
    y = a.index_put([POSITIONS], b)
    total = row + y[0]
    a.copy_(y)
    return total


def target_is_read_only(a, b):
    return a[1].index_put([POSITIONS], b[0])


def operand_is_the_target(a, b):
    a.copy_(a.index_put([POSITIONS], a))


def operand_is_shifted(a, b):
    a.copy_(a.slice_scatter(a[1:] + a[:-1], 0, 1))


def operand_is_transposed(a, b):
    a.copy_(a + a.t())


def result_is_returned_and_written_back(a, b):
    y = a.index_add(0, POSITIONS, b)
    a.copy_(y)
    return y


def result_outlives_another_write_back(a, b):
    y = a.index_put([POSITIONS], b * 2)
    a.copy_(b)
    return y


def result_goes_to_another_input(a, b):
    y = a.index_put([POSITIONS], b * 2)
    b.copy_(y)


def source_is_a_later_value(a, b):
    row = a[0] + 1
    a.copy_(a.select_scatter(row * b[0] - row, 0, 0))


def result_has_other_strides(a, b):
    return (a * 1).t().expand(2, 3, 3)[0].slice_scatter(b[:1], 0, 0, 1).t().index_put([POSITIONS], b).view(-1)


def join_is_viewed_as_contiguous(a, b):
    y = (a * 1).t()
    return torch.cat([y[:2], b[:1]]).view(-1)


def inputs_are_swapped(a, b):
    new_a, new_b = b + 1, a + 1
    a.copy_(new_a)
    b.copy_(new_b)


def target_repeats(a, b):
    return (a[0] * 1).expand(3, 3).index_put([POSITIONS[:1]], b[0])


def outputs_would_share(a, b):
    y = a * 1
    return y[0], y[1].index_put([POSITIONS], b[0])


def result_is_read_by_address(a, b):
    y = a + 1
    first = y.as_strided((2,), (1,), 0) * 1
    a.copy_(y)
    return first


def result_is_written_later(a, b):
    y = a * 1
    z = y.index_put([POSITIONS], b)
    z.add_(1)
    return z


def pieces_move(a, b):
    a.copy_(torch.cat([a[:1], b[:1], a[1:2]]))


TRAPS = {
    old_value_is_returned: "the old value is an output",
    earlier_view_is_read_later: "`add` reads the old value later, through `select`",
    target_is_read_only: "is an input, and this value is not written back",
    operand_is_the_target: "its operand `a_1` may overlap",
    operand_is_shifted: "its operand `slice_2` may overlap",
    operand_is_transposed: "its operand `t` may overlap",
    result_is_returned_and_written_back: "the next call would change",
    result_outlives_another_write_back: "not written back",
    result_goes_to_another_input: "not written back",
    source_is_a_later_value: "`sub` reads the old value later",
    result_has_other_strides: None,
    join_is_viewed_as_contiguous: "`view` could tell",
    inputs_are_swapped: "not computed by updating the old one",
    target_repeats: "may show an element twice",
    outputs_would_share: "share its storage with another output",
    result_is_read_by_address: "`as_strided` could tell",
    result_is_written_later: "`add_` may write to the result",
    pieces_move: "may overlap",
}


@pytest.mark.parametrize("trap", TRAPS, ids=lambda trap: trap.__name__)
def test_trap(trap):
    args = noise((3, 3), (3, 3))
    _, reasons = back_of(trap, *args)
    assert TRAPS[trap] is None or any(TRAPS[trap] in reason for reason in reasons), reasons

    def exported():
        return refunc.export(module(lambda self, b: trap(self.a, b), {"a": args[0].clone()}), copies(args[1:]))

    given, back = exported().module(), refunc.reinplace(exported()).module()
    assert_same_calls(given, back, args[1:])
    torch.testing.assert_close(back.a, given.a)


def test_a_kept_copy_has_its_node_and_its_bytes():
    graph = trace(earlier_view_is_read_later, *noise((3, 3), (3, 3)))
    nodes = {node.name: node for node in graph.graph.nodes}
    assert [(kept.node, kept.bytes) for kept in kept_copies(graph)] == [(nodes["index_put"], 36), (nodes["a_1"], 36)]


def test_plain_arithmetic_on_intermediates_is_left_alone():
    graph = trace(lambda x: (x.sin() + 1).relu() * x, *noise(3))
    assert passes.Reinplace()(graph) == (graph, False)


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda x, y: x.mul_(2).add_(y), ["mul_", "add_"]),
        (lambda x, y: x.mul_(x), ["mul_"]),
        (lambda x, y: x.gt_(y), ["gt_"]),
        (lambda x, y: x[:, 1].add_(y[0]), ["select", "select", "add_"]),
        (lambda x, y: x[1:].copy_(y[:2]), ["slice", "slice", "copy_"]),
        (lambda x, y: x.diagonal().fill_(2), ["diagonal", "fill_"]),
        (lambda x, y: x[:, 1].uniform_(), ["select", "uniform_"]),
        (lambda x, y: x.t()[0].mul_(3), ["t", "select", "mul_"]),
        (lambda x, y: torch._foreach_add_([x, y], 1), ["_foreach_add_"]),
        (lambda x, y: bump(x, y), ["bump"]),
        (lambda x, y: (bump(x[0], y[0]), bump(x[2], y[0])), ["select", "select", "bump"] * 2),
        (lambda x, y: y.add_(bump_all([x[0], x[1]])), ["select", "select", "bump_all", "add_"]),
    ],
)
def test_a_write_to_an_input_comes_back_with_no_copy(write, expected):
    def program(x, y):
        write(x, y)

    assert ops(there_and_back(program, *noise((3, 3), (3, 3)))) == expected


@pytest.mark.parametrize("lowered", [False, True])
def test_a_stacked_cache_is_written_layer_by_layer(lowered):
    def forward(self, x, position):
        for layer in range(3):
            self.cache[layer][:, position] = x
            bump(self.cache[layer], x[0, 0])
            x = x + self.cache[layer].sum(1, keepdim=True)
        return x

    def build():
        return module(forward, {"cache": noise((3, 2, 5))[0]})

    args = (*noise((2, 1)), torch.tensor([3]))
    functional = torch.export.export(build(), args).run_decompositions() if lowered else refunc.export(build(), args)
    text = str(functional.graph)
    back = refunc.reinplace(functional)
    assert str(functional.graph) == text and functional.graph_signature.buffers_to_mutate
    assert not back.graph_signature.buffers_to_mutate
    assert set(ops(back)) <= {"select", "slice", "index_put_", "bump", "sum", "add"}
    assert_same_module(build(), reloaded(back), args, args)
    assert not passes.Reinplace()(back).modified
    assert_same_module(build(), refunc.functionalize(back), args, args)


def test_the_first_wrapper_of_torch_is_unwrapped_too():
    def program(x, y):
        x.copy_(higher_order.auto_functionalized(torch.ops.reinplacing.bump.default, x=x, by=y)[1])

    assert ops(back_of(program, *noise(3, 3))[0]) == ["bump"]


def test_sizes_and_positions_may_be_dynamic():
    def forward(self, x, start):
        first = start.item()
        torch._check(first >= 0)
        torch._check(first + x.shape[0] <= 8)
        for layer in range(2):
            self.cache[layer].narrow(0, first, x.shape[0]).copy_(x + layer)
        return self.cache.sum(1)

    def build():
        return module(forward, {"cache": torch.zeros(2, 8, 3)})

    calls = [(*noise((n, 3)), torch.tensor(start)) for n, start in ((2, 1), (4, 4), (1, 0))]
    back = refunc.reinplace(refunc.export(build(), calls[0], dynamic_shapes=({0: Dim("n", max=7)}, None)))
    assert ops(back).count("copy_") == 2 and not back.graph_signature.buffers_to_mutate
    assert_same_module(build(), reloaded(back), *calls)


def test_a_view_that_lies_elsewhere_at_size_one_keeps_its_copy():
    def forward(self, x):
        y = x * 1
        return y.select_scatter(y[0] + 1, 0, 0) + y[:2][-1]

    model = module(forward)
    functional = refunc.export(model, noise((4, 3)), dynamic_shapes=({0: Dim.AUTO},))
    assert_same_module(model, refunc.reinplace(functional), noise((4, 3)), noise((1, 3)))


def test_state_in_attributes_is_written():
    def build():
        return module(lambda self, x: self.total.add_(x)[1:].sum(), {"total": torch.zeros(3)})

    back = refunc.reinplace(refunc.export(build(), noise(3)).module())
    assert ops(back) == ["add_", "slice", "sum"]
    assert_same_module(build(), back, noise(3), noise(3))


def test_a_kept_write_and_the_write_backs_before_it_stay_in_order():
    def program(x, y):
        x.mul_(2)
        bump(x, y)
        x[0].sub_(y[1])
        return x * 1

    args = noise((3, 3), (3, 3))
    back = check_back(program, refunc.functionalize(trace(program, *args), keep=[torch.ops.reinplacing.bump]), args)
    assert ops(back)[:2] == ["mul_", "bump"]


def test_a_cache_is_written_from_trainable_weights():
    def forward(self, x):
        self.cache[1] = x * self.weight
        return self.cache.sum(0)

    def build():
        return module(forward, {"cache": torch.zeros(2, 3)}, weight=torch.nn.Parameter(torch.ones(3)))

    back, eager = refunc.reinplace(refunc.export(build(), noise(3))).module(), build()
    assert "select_scatter" not in ops(back)
    torch.testing.assert_close(*(torch.autograd.grad(run(*noise(3)).sum(), run.weight) for run in (back, eager)))


def test_a_scatter_in_a_branch_is_written_but_not_its_operand():
    def edit(x):
        return x.index_put([torch.arange(1)], x[1] + 1).sin().select_scatter(x[0], 0, 2)

    model = module(lambda self, x: torch.cond(x.sum() > 0, edit, torch.cos, (x,)))
    back = refunc.reinplace(refunc.export(model, noise((3, 3))))
    assert {"index_put", "copy_"} <= set(ops(back)) and "select_scatter" not in ops(back)
    assert_same_module(model, reloaded(back), (torch.ones(3, 3),), (-torch.ones(3, 3),))


def test_parameters_are_updated_inside_a_no_grad_region():
    def forward(self, gradient):
        with torch.no_grad():
            self.mean.lerp_(gradient, 0.1)
            self.weight[1:].sub_(self.mean[1:])
            bigger = gradient + 1
        return bigger * 2

    def build():
        return module(forward, {"mean": torch.zeros(3)}, weight=torch.nn.Parameter(torch.ones(3)))

    args = noise(3)
    back = refunc.reinplace(refunc.export(build(), args))
    assert {"lerp_", "sub_", "add"} <= set(ops(back)) and "slice_scatter" not in ops(back)
    assert_same_module(build(), reloaded(back), args, args)


def test_a_tensor_that_autograd_saved_keeps_its_copy():
    def program(x):
        return x.exp().index_put([POSITIONS[:1]], x[1]), (x * 2).index_put([POSITIONS[:1]], x[1])

    (x,) = noise(3)
    graph = trace(program, x.requires_grad_())
    back = refunc.reinplace(graph)
    assert [name for name in ops(back) if "put" in name] == ["index_put", "index_put_"]
    assert "`exp` saves" in kept_copies(graph)[0].reason
    torch.testing.assert_close(*(torch.autograd.grad(sum(fn(x)).sum(), x) for fn in (back, program)))


def test_inputs_that_share_storage_in_the_example_keep_their_copy():
    def forward(self, a, b):
        y = a + 1
        total = b * 2
        a.copy_(y)
        return total

    (x,) = noise(4)
    graph = trace(lambda a, b: forward(None, a, b), x, x[1:])
    assert "add_" not in ops(check_back(graph, graph, (x, x[1:])))


def test_a_reshape_that_may_be_a_view_at_other_strides_is_not_written():
    def program(x):
        return x.reshape(-1).index_put([POSITIONS], x[0])

    (x,) = noise((3, 3))
    back = refunc.reinplace(refunc.export(module(lambda self, x: program(x)), (x.t(),)))
    assert_same_calls(program, back.module(), (x,))


def test_ops_selects_the_calls_that_the_runtime_has():
    def program(a, b):
        a.index_put_([POSITIONS], b)
        b.mul_(2)

    args = noise((3, 3), (3, 3))
    graph = refunc.functionalize(trace(program, *args))
    for chosen in ([aten.index_put_], lambda node: len(node.args) > 2 and node.args[0].meta["val"].dim() == 2):
        back = refunc.reinplace(graph, ops=chosen)
        assert [name for name in ops(back) if name.endswith("_")] == ["index_put_", "copy_"]
        assert_same_calls(program, back, args)
    assert kept_copies(graph, ops=[aten.index_put_])[0].reason == "the runtime lacks aten.mul_.Tensor"
    assert not passes.Reinplace(ops=[])(graph).modified


def with_tokens():
    def forward(self, x):
        aten._print("before")
        self.first.add_(torch.linalg.inv(x))
        aten._print("after")
        self.second[0] = self.first[1]
        return self.second.sin()

    model, x = module(forward, {"first": torch.zeros(2, 2), "second": torch.ones(2, 2)}), torch.eye(2) + 1
    program = refunc.run_decompositions(refunc.export(model, (x,)), {})
    assert program.graph_signature.input_tokens
    return model, program, x


def by_keeping(program):
    (total,) = program.graph.find_nodes(op="call_function", target=aten.add.Tensor)
    total.target, total.args = aten.add_.Tensor, total.args[::-1]
    return refunc.functionalize(program, keep=[aten.add_])


@pytest.mark.parametrize("step", [refunc.reinplace, by_keeping], ids=["reinplace", "keep"])
def test_ordered_effects_stay_in_order_beside_writes(step, capfd):
    model, program, x = with_tokens()
    result = step(program)
    assert refunc.analyze(result).writes and program.graph_signature.input_tokens
    assert_same_module(model, reloaded(result).module(), (x,), (x,), rtol=1e-5, atol=1e-6)
    capfd.readouterr()
    with pytest.raises(torch.linalg.LinAlgError):
        result.module()(torch.zeros(2, 2))
    assert capfd.readouterr().out.split() == ["before"]


def test_bad_arguments_are_named():
    graph = trace(torch.sin, *noise(3))
    with pytest.raises(refunc.RefuncError, match="`ops` is a collection"):
        refunc.reinplace(graph, ops="add_")
    with pytest.raises(refunc.RefuncError, match="Export or trace it first"):
        refunc.reinplace(torch.nn.ReLU())
    with pytest.raises(refunc.RefuncError, match="no fake values"):
        refunc.reinplace(torch.fx.symbolic_trace(torch.nn.ReLU()))


def test_a_slice_whose_length_has_no_stated_maximum_is_written_in_place():
    def forward(self, x):
        self.history[:, 1 : 1 + x.size(1)] += x
        return self.history.sum(1)

    def build():
        return module(forward, {"history": torch.zeros(2, 12)})

    program = refunc.export(build(), (torch.ones(2, 3),), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    back = refunc.reinplace(program)
    assert not back.graph_signature.buffers_to_mutate
    assert_same_module(build(), back, (torch.ones(2, 3),), (torch.ones(2, 7),))


def test_a_custom_op_on_a_row_of_a_dynamic_batch_leaves_no_copy():
    def forward(self, x):
        y = x.sin()
        bump(y[1], x[0])
        return y

    back = refunc.reinplace(refunc.export(module(forward), noise((3, 4)), dynamic_shapes=({0: torch.export.Dim.AUTO},)))
    assert ops(back) == ["sin", "select", "select", "bump"]
    assert_same_module(module(forward), back, noise((2, 4)), noise((5, 4)))
