"""Writes in and around subgraphs and transforms."""

import operator

import pytest
import torch
from oracle import (
    assert_no_writes,
    assert_refused,
    assert_same_call,
    assert_same_module,
    check_export,
    higher_order,
    module,
    ops,
    trace,
)
from torch import nn
from torch._higher_order_ops import map as map_over
from torch._higher_order_ops import scan, while_loop

import refunc
from refunc.ir.scope import Scope
from refunc.removal.exits import CopyBack
from refunc.removal.sweep import remove_writes


def test_writes_around_vmap():
    def escaping(self, x):
        y = x + 1
        first = y[0]
        torch.vmap(lambda row: row.add_(1))(y)
        return first

    model, x = module(lambda self, x: torch.vmap(lambda row: (row * 2).add_(1))(x).mul_(2)), torch.randn(3, 2)
    assert_same_module(model, refunc.export(model, (x,)), (x,))
    with pytest.raises(refunc.RefuncError, match=r"torch\.func transform"):
        refunc.functionalize(torch.export.export(module(escaping), (x,)))
    assert_same_module(module(escaping), refunc.export(module(escaping), (x,)), (x,))


def under_vmap(write):
    def forward(self, x):
        def per_row(row):
            row = row * 2
            write(row, x[0])
            return row

        return torch.vmap(per_row, in_dims=0)(x)

    return module(forward)


@pytest.mark.parametrize(
    "write",
    [
        lambda row, y: row[1:].add_(y[1:]),
        lambda row, y: row.t()[0].mul_(2),
        lambda row, y: row.index_put_((torch.arange(2),), y[0]),
        lambda row, y: row.masked_fill_(y > 0, 1),
    ],
)
def test_write_under_vmap(write):
    model, args = under_vmap(write), (torch.randn(3, 4, 2),)
    program = refunc.export(model, args)
    assert_no_writes(program)
    torch.testing.assert_close(program.module()(*args), model(*args))


@pytest.mark.parametrize(
    "write", [lambda row, y: row.reshape(-1).add_(1), lambda row, y: row.copy_(y), lambda row, y: row.zero_()]
)
def test_write_under_vmap_that_depends_on_batching_is_refused(write):
    with pytest.raises(refunc.UnsupportedWriteError, match=r"Under a torch\.func transform"):
        refunc.functionalize(torch.export.export(under_vmap(write), (torch.randn(3, 4, 2),)))


def test_result_loads_though_a_region_returns_nothing(tmp_path):
    def forward(self, x):
        with torch.autocast("cpu"):
            y = x @ x.t()
            with torch.no_grad():
                self.cache[1].add_(x[0])
        return y, self.cache + 1

    model, args = module(forward, {"cache": torch.zeros(2, 3)}), (torch.randn(2, 3),)
    torch.export.save(refunc.export(model, args), tmp_path / "model.pt2")
    assert_same_module(model, torch.export.load(tmp_path / "model.pt2"), args, args)


def draw_in_a_region(self, x):
    unread = x * 2
    with torch.no_grad():
        unread.normal_()
    return x + torch.rand(3)


def draw_beside_a_result(self, x):
    with torch.no_grad():
        unread, kept = (x * 2).normal_(), x.sin()
    unread.add_(1)
    return kept + torch.rand(3)


def draw_in_a_branch(self, x):
    unread = torch.cond(x.sum() > 0, lambda x: torch.rand_like(x), lambda x: torch.randn_like(x), (x,))
    (unread + 1).add_(1)
    return x + torch.rand(3)


@pytest.mark.parametrize("forward", [draw_in_a_region, draw_beside_a_result, draw_in_a_branch])
def test_unread_draw_in_a_subgraph_still_shifts_later_draws(forward):
    model, args = module(forward), (torch.ones(3),)
    program = torch.export.export(model, args)
    assert_same_module(model, refunc.functionalize(program), args)
    assert_same_module(model, refunc.run_decompositions(program, {}), args)


def test_view_made_in_a_region_is_written_outside():
    def forward(self, x):
        y = x + 1
        with torch.no_grad():
            y.mul_(2)
            column, fresh = y.t()[0], x * 3
            piece = fresh[1]
        column.add_(1), piece.neg_()
        return y, fresh

    assert "wrap_with_set_grad_enabled" in ops(check_export(forward, (torch.randn(2, 3),)))


def test_two_aliases_enter_nested_regions():
    def forward(self, x):
        y = x + 1
        row = y[0]
        with torch.no_grad(), torch.autocast("cpu"):
            y.add_(1)
            seen = row * 2
        return y, seen

    check_export(forward, (torch.randn(2, 3),))


def test_autocast_does_not_reach_the_twin_of_a_write():
    def forward(self, x):
        with torch.autocast("cpu"):
            return (x + 1).addmm_(x, x), x @ x

    check_export(forward, (torch.randn(4, 4),))
    graph = trace(module(forward), torch.randn(4, 4), pre_dispatch=True)
    assert_same_call(graph, refunc.functionalize(graph), (torch.randn(4, 4),))


@pytest.mark.parametrize("form", ["program", "lowered", "inline switches"])
def test_gradient_passes_a_write_under_no_grad(form):
    def forward(self, x):
        y = self.linear(x)
        with torch.no_grad():
            y[0].clamp_(min=0)
            scale = y.sum()
        return (y * y).sum() * scale

    model, x = module(forward, linear=nn.Linear(3, 3)), torch.randn(2, 3)
    program = torch.export.export(model, (x,))
    result = {
        "program": lambda: refunc.functionalize(program).module(),
        "lowered": lambda: refunc.run_decompositions(program, {}).module(),
        "inline switches": lambda: refunc.functionalize(trace(model, x, mode="real", pre_dispatch=True)),
    }[form]()
    torch.testing.assert_close(*(torch.autograd.grad(run(x), model.linear.weight) for run in (result, model)))


def test_nested_cond_writes_a_view_of_a_buffer():
    def forward(self, x):
        def record(x):
            def inner(x):
                self.total[1:].add_(x[1:])
                return x + 1

            return torch.cond(x[0] > 1, inner, lambda x: (x + 1).mul_(2), (x,))

        return torch.cond(x.sum() > 0, record, lambda x: x - self.total, (x,)) + self.total

    with torch.no_grad():
        check_export(
            forward,
            (torch.full((3,), 2.0),),
            (torch.full((3,), 0.5),),
            (-torch.ones(3),),
            buffers={"total": torch.zeros(3)},
        )


def test_while_loop_writes_a_buffer():
    def forward(self, x, turns):
        def body(i, x):
            self.total.add_(x)
            return i + 1, (x + 1).mul_(2)

        with torch.no_grad():
            return while_loop(lambda i, x: i < turns, body, (torch.tensor(0), x))[1]

    check_export(
        forward, (torch.randn(3), torch.tensor(3)), (torch.randn(3), torch.tensor(0)), buffers={"total": torch.zeros(3)}
    )


def test_while_loop_writes_its_carried_input_on_the_first_turn_only():
    def forward(self, x, turns):
        with torch.no_grad():
            return while_loop(lambda i, x: i < turns, lambda i, x: (i + 1, x.add_(1) * 2), (torch.tensor(0), x))[1]

    check_export(forward, (torch.randn(3), torch.tensor(3)), (torch.randn(3), torch.tensor(0)))


def test_scan_and_map_with_writes_of_their_own():
    def forward(self, x):
        carry, rows = scan(lambda c, row: ((c + row).mul_(2), (row * 2).neg_()), x[0] * 1, x)
        return carry, map_over(lambda row: (row + 1).relu_(), rows)

    with torch.no_grad():
        check_export(forward, (torch.randn(3, 2),))


def loop_graph(op, body, slots, groups):
    """A graph that runs `body` under a looping op, which torch's front ends refuse to trace if it writes."""
    root, graph = nn.Module(), torch.fx.Graph()
    root.body = trace(body, *slots)
    inputs = [[graph.placeholder(f"x{i}_{j}") for j in range(count)] for i, count in enumerate(groups)]
    loop = graph.call_function(op, (graph.get_attr("body"), *inputs))
    count = len(root.body.graph.output_node().args[0])
    graph.output([graph.call_function(operator.getitem, (loop, i)) for i in range(count)])
    return torch.fx.GraphModule(root, graph)


def test_scan_writes_every_kind_of_operand():
    def body(carry, row, total):
        total.add_(row.mul_(2))
        return carry.add_(total) * 2, row + 1

    def unrolled(carry, rows, total):
        """The reference, as the scan of torch 2.14 hands its body a copy of the first row."""
        results = []
        for row in rows:
            carry, result = body(carry, row, total)
            results.append(result)
        return carry, torch.stack(results)

    graph = loop_graph(higher_order.scan, body, [torch.ones(2) for _ in range(3)], (1, 1, 1))
    args = (torch.randn(2), torch.randn(3, 2), torch.randn(2))
    result = refunc.functionalize(graph, args)
    assert_no_writes(result)
    assert_same_call(unrolled, result, args)


def test_map_that_writes_a_shared_operand_becomes_a_scan():
    graph = loop_graph(
        higher_order.map_impl, lambda row, total: (total.add_(row.neg_()) * 2,), [torch.ones(2), torch.ones(2)], (1, 1)
    )
    args = (torch.randn(3, 2), torch.randn(2))
    result = refunc.functionalize(graph, args)
    assert "scan" in ops(result)
    assert_no_writes(result)
    assert_same_call(graph, result, args)


def test_branch_that_may_return_its_operand():
    def program(x):
        y = x + 1
        torch.ops.higher_order.cond(x.sum() > 0, lambda y: (y,), lambda y: (y * 2,), (y,))[0].add_(1)
        return y

    assert_refused(trace(program, torch.ones(2)), "depends on the data")


def nested_regions(depth):
    graph = trace(lambda x: ((x + 1).neg_(),), torch.ones(2))
    for _ in range(depth):
        outer = torch.fx.Graph()
        (x := outer.placeholder("x")).meta["val"] = value = next(iter(graph.graph.nodes)).meta["val"]
        (call := outer.call_function(higher_order.wrap, (outer.get_attr("inner"), x))).meta["val"] = (value,)
        (result := outer.call_function(operator.getitem, (call, 0))).meta["val"] = value
        outer.output((result,))
        inner, graph = graph, torch.fx.GraphModule({"inner": nn.Module()}, outer)
        graph.inner = inner  # Afterwards, or each level would compile all those below it again.
    return graph


def test_nesting_has_a_limit():
    graph = nested_regions(64)
    assert_same_call(graph, result := refunc.functionalize(graph), (torch.randn(2),))
    assert_no_writes(result)
    assert_refused(nested_regions(65), "more than 64 deep")


def test_refusal_leaves_an_earlier_subgraph_as_it_was():
    def program(x):
        (y,) = higher_order.cond(x.sum() > 0, lambda x: ((x + 1).neg_(),), lambda x: (x * 2,), (x,))
        return y.expand(2, 2).add_(1)

    graph = trace(program, torch.ones(2))
    before = [(node, node.target) for node in graph.true_graph_0.graph.nodes]
    with pytest.raises(refunc.UnsupportedWriteError, match="overlap"):
        remove_writes(Scope(graph), CopyBack())
    assert [(node, node.target) for node in graph.true_graph_0.graph.nodes] == before


def test_write_to_a_constant_that_a_subgraph_returns_is_refused():
    state = torch.ones(2)
    body = trace(lambda: (state[1:],), mode="real")
    graph = torch.fx.Graph()
    x, call = graph.placeholder("x"), graph.call_function(higher_order.wrap, (graph.get_attr("body"),))
    result = graph.call_function(operator.getitem, (call, 0))
    graph.output(graph.call_function(torch.ops.aten.add_.Tensor, (result, x)))
    assert_refused(torch.fx.GraphModule({"body": body}, graph), "may return a view", (torch.ones(1),))
