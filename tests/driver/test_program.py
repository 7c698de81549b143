"""ExportedPrograms: the signature, state, subgraphs, custom ops and dynamic sizes."""

import copy
import operator
import types

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_no_writes, assert_same_call, assert_same_module, assert_surgical, module, ops, reloaded, trace
from torch import nn
from torch._higher_order_ops import map as map_over
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim
from torch.export.experimental import _export_forward_backward

import refunc

higher_order = torch.ops.higher_order


def check_export(forward, *calls, buffers=None, dynamic_shapes=None, lowered=True, **attributes):
    """Every form of the result equals eager over these calls. Returns the first."""

    def build():
        return module(forward, copy.deepcopy(buffers), **copy.deepcopy(attributes))

    def exported():
        return torch.export.export(build(), copy.deepcopy(calls[0]), dynamic_shapes=dynamic_shapes)

    forms = [refunc.functionalize(exported()), reloaded(refunc.functionalize(exported()))]
    forms += [refunc.functionalize(exported()).run_decompositions()] if lowered else []
    for form in forms:
        assert_no_writes(form)
        assert form.dialect == "ATEN"
        assert_same_module(build(), form, *calls, *calls)
    assert str(refunc.functionalize(forms[0]).graph) == str(forms[0].graph)
    return forms[0]


def test_writes_go_into_the_signature():
    def forward(self, x):
        with torch.no_grad():
            self.weight.mul_(2)
        self.count.add_(1)
        return x.add_(self.count) * self.weight

    result = check_export(
        forward, (torch.ones(2),), buffers={"count": torch.zeros(2)}, weight=nn.Parameter(torch.ones(2))
    )
    assert [(spec.kind.name, spec.target) for spec in result.graph_signature.output_specs] == [
        ("PARAMETER_MUTATION", "weight"),
        ("BUFFER_MUTATION", "count"),
        ("USER_INPUT_MUTATION", "x"),
        ("USER_OUTPUT", None),
    ]


def test_names_meta_composites_and_ranges_survive():
    model = module(lambda self, x: self.linear(x).relu_().flatten(), linear=nn.Linear(3, 3))
    program = torch.export.export(model, (torch.ones(4, 3),), dynamic_shapes=({0: Dim("n", max=9)},))
    for node in program.graph.nodes:
        node.meta["mine"] = node.name
    text = str(program)
    result = refunc.functionalize(program)
    assert str(program) == text
    assert not assert_surgical(program, result)
    assert ops(result) == ["linear", "relu", "flatten"]
    assert result.range_constraints == program.range_constraints


def test_inplace_edits_the_program_given():
    program = torch.export.export(module(lambda self, x: x.add_(1) * 2), (torch.ones(2),))
    assert refunc.functionalize(program, inplace=True) is program
    assert_no_writes(program)
    assert program.module()(torch.ones(2)).tolist() == [4, 4]


def test_loaded_program_has_no_aliasing_in_its_values():
    def forward(self, x):
        self.whole.view(2, 2).t()[0].add_(x)
        return self.head * 2

    whole = torch.zeros(4)
    model = module(forward, {"whole": whole, "head": whole[:2]})
    result = refunc.functionalize(reloaded(torch.export.export(model, (torch.ones(2),))))
    assert_same_module(model, result, (torch.ones(2),), (torch.ones(2),))


def test_one_value_into_two_buffers():
    def forward(self, x):
        doubled = x * 2
        self.a.copy_(doubled), self.b.copy_(doubled)
        return doubled

    check_export(forward, (torch.randn(2),), buffers={"a": torch.zeros(2), "b": torch.zeros(2)})


def test_plain_attribute_becomes_a_buffer_and_the_module_is_untouched():
    model = module(lambda self, x: x * self.calls.add_(1) * self.scale, calls=torch.zeros(1), scale=torch.ones(1))
    program = refunc.export(model, (torch.ones(2),))
    program.module()(torch.ones(2))
    assert program.graph_signature.buffers == ("calls",) and list(program.constants) == ["scale"]
    assert model.calls.item() == 0 and not list(model.buffers())


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_assigned_plain_attribute_becomes_a_buffer():
    def forward(self, x):
        self.total, self.last = self.total + x, x * 2
        return self.total * 2

    model, args = module(forward, total=(total := torch.zeros(3)), last=torch.zeros(5)), (torch.randn(3),)
    program = refunc.export(model, args)
    assert list(program.graph_signature.buffers_to_mutate.values()) == ["total"]
    assert vars(model)["total"] is total and not model.state_dict() and not model._forward_hooks
    exported = program.module()
    for _ in range(3):
        torch.testing.assert_close(exported(*args), model(*args))


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_replacing_a_tensor_in_a_list_is_refused():
    def forward(self, x):
        self.totals[0] = self.totals[0] + x
        return self.totals[0] * 2

    with pytest.raises(refunc.UnsupportedWriteError, match=r"`totals\[0\]`"):
        refunc.export(module(forward, totals=[torch.zeros(3)]), (torch.randn(3),))


def test_tensor_deep_inside_an_object_is_state_too_and_is_left_as_it_was():
    cache = types.SimpleNamespace(layers=[types.SimpleNamespace(length=torch.zeros(()))])
    model, args = module(lambda self, x: x * self.cache.layers[0].length.add_(1), cache=cache), (torch.randn(3),)
    exported = refunc.export(model, args).module()
    assert cache.layers[0].length == 0
    for _ in range(3):
        torch.testing.assert_close(exported(*args), model(*args))


def test_preserved_call_signature_follows_a_replaced_node():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True), nn.Linear(2, 2))
    program = torch.export.export(model, (torch.ones(2),), preserve_module_call_signature=("1",))
    torch.testing.assert_close(
        torch.export.unflatten(refunc.functionalize(program))(torch.ones(2)), model(torch.ones(2))
    )


def test_new_write_in_a_program_with_tokens_and_mutations():
    def forward(self, x):
        torch.ops.aten._print("step")
        self.total.add_(x)
        return x.sin()

    model = module(forward, {"total": torch.zeros(2)})
    program = torch.export.export(copy.deepcopy(model), (torch.ones(2),)).run_decompositions({})
    next(node for node in program.graph.nodes if "sin" in node.name).target = torch.ops.aten.sin_.default
    result = refunc.functionalize(program)
    assert [spec.kind.name for spec in result.graph_signature.output_specs] == [
        "TOKEN",
        "BUFFER_MUTATION",
        "USER_INPUT_MUTATION",
        "USER_OUTPUT",
    ]
    x = torch.ones(2)
    assert torch.equal(result.module()(x), x) and torch.equal(x, torch.ones(2).sin())


def test_joint_program():
    model, x = module(lambda self, x: F.silu(self.linear(x)).sum(), linear=nn.Linear(3, 3)), torch.randn(2, 3)
    joint = _export_forward_backward(torch.export.export(model, (x,)))
    result = refunc.functionalize(
        joint, decompositions={torch.ops.aten.sigmoid.default: lambda x: x.neg().exp_().add_(1).reciprocal_()}
    )
    assert "exp" in ops(result) and [s.kind for s in result.graph_signature.output_specs] == [
        s.kind for s in joint.graph_signature.output_specs
    ]
    torch.testing.assert_close(*(each.graph_module(*model.parameters(), x) for each in (result, joint)))


def test_buffers_that_overlap_stay_in_step():
    flat = torch.zeros(5)
    check_export(
        lambda self, x: self.a.add_(x) + self.b.mul_(2), (torch.randn(3),), buffers={"a": flat[:3], "b": flat[2:]}
    )


def test_user_inputs_that_alias_in_the_example():
    x = torch.randn(4)
    check_export(lambda self, a, b: a.add_(1).sum() + b.mul_(2), (x, x[1:]))


@pytest.mark.parametrize("shapes", [None, ({0: torch.export.Dim("rows")},)])
def test_inactive_dropout_of_a_slice_is_reshaped_by_a_copy(shapes):
    def forward(self, x):
        y = x.sin().relu_()
        return torch.dropout(y[:, :2], 0.5, False).reshape(-1).add_(1), y

    model = module(forward)
    program = refunc.export(model, (torch.randn(3, 4),), dynamic_shapes=shapes)
    assert_no_writes(program)
    assert_same_module(model, program, (torch.randn(5 if shapes else 3, 4),))


def test_writes_around_vmap():
    def escaping(self, x):
        y = x + 1
        first = y[0]
        torch.vmap(lambda row: row.add_(1))(y)
        return first

    model, x = module(lambda self, x: torch.vmap(lambda row: (row * 2).add_(1))(x).mul_(2)), torch.randn(3, 2)
    assert_same_module(model, refunc.export(model, (x,)), (x,))
    with pytest.raises(refunc.RefuncError, match=r"torch\.func transform"):
        refunc.export(module(escaping), (x,))


@pytest.mark.parametrize(
    "write", [lambda row, y: row[1:].add_(1), lambda row, y: row.copy_(y), lambda row, y: row.zero_()]
)
def test_write_under_vmap_that_depends_on_batching_is_refused(write):
    def forward(self, x):
        def each(row):
            row = row * 2
            write(row, x[0])
            return row

        return torch.vmap(each)(x)

    with pytest.raises(refunc.UnsupportedWriteError, match="only a pointwise write"):
        refunc.export(module(forward), (torch.randn(3, 2),))


# Regions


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
    torch.testing.assert_close(*(torch.autograd.grad(each(x), model.linear.weight) for each in (result, model)))


# Control flow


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


# Custom ops


@torch.library.custom_op("refunc_tests::bump_", mutates_args=("tensors", "spare"))
def bump_(tensors: list[torch.Tensor], spare: torch.Tensor | None, by: float = 1.0) -> torch.Tensor:
    for each in (*tensors, *([] if spare is None else [spare])):
        each.add_(by)
    return tensors[0] * 2


bump_.register_fake(lambda tensors, spare, by=1.0: torch.empty_like(tensors[0]))


@pytest.mark.parametrize("with_spare", [False, True])
def test_custom_op_that_writes_and_returns(with_spare):
    def forward(self, x):
        y = x + 1
        return bump_([y[0], self.total], y[1] if with_spare else None).mul_(2), y

    assert "auto_functionalized_v2" in ops(
        check_export(forward, (torch.randn(2, 3),), buffers={"total": torch.zeros(3)})
    )


# Dynamic sizes


def test_writes_at_dynamic_positions():
    def forward(self, x):
        y = x.clone()
        half = x.shape[0] // 2
        y[half:].mul_(2)
        y[-1].zero_()
        y.view(-1)[::2].add_(1)
        y[0] = 3
        y[1] = 4
        return y.t()

    check_export(forward, (torch.randn(6, 3),), (torch.randn(11, 3),), dynamic_shapes=({0: Dim.DYNAMIC},))


def test_write_at_a_position_from_the_data():
    def forward(self, x, position):
        start = position.item()
        torch._check(start >= 0)
        torch._check(start <= 6)
        self.cache[start : start + 2] = x
        self.cache[start].mul_(2)
        return self.cache[: start + 2].sum()

    check_export(
        forward, (torch.randn(2), torch.tensor(1)), (torch.randn(2), torch.tensor(5)), buffers={"cache": torch.zeros(8)}
    )


def test_write_through_a_view_of_a_data_dependent_size():
    def forward(self, x):
        positions = (x > 0).nonzero()
        positions[:, 0].add_(5)
        positions.t()[1].neg_()
        return positions

    check_export(forward, (torch.randn(3, 4),), (torch.randn(3, 4),), (-torch.ones(3, 4),))
