"""Programs that passes have edited. The edited program's own answer is the oracle.

REFUNC_EXAMPLES sets how many random ones are tried (a sixth of it), and REFUNC_SEED which.
"""

import copy
import operator
import os
import random
import re

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_no_writes, assert_same_module, aten, calls, module, ops, reloaded, run, trace
from torch import nn
from torch.export import Dim

import refunc
from refunc import passes

COUNT, SEED = int(os.environ.get("REFUNC_EXAMPLES", "300")) // 6, int(os.environ.get("REFUNC_SEED", "0"))


def find(program, target):
    return program.graph.find_nodes(op="call_function", target=target)


def write_row(self, x):
    y = x.sin()
    y[1].mul_(2)
    return y


def write_columns(self, x):
    y = x + 1
    y[:, 1:3].add_(x[:, :1])
    return y


def write_flat(self, x):
    y = x.cos()
    y.reshape(-1)[::3] = 1
    return y


def count_calls(self, x):
    self.total.add_(x.detach().mean())
    return x * self.total


def in_a_region(self, x):
    with torch.no_grad():
        y = F.glu(torch.cat([x, x], 1)[:, :4].tanh()).add_(1)
    return torch.cat([y, x], 1)[:, :6]


def in_a_branch(self, x):
    return torch.cond(x.sum() > 0, lambda y: y.softmax(1).tanh(), lambda y: F.silu(y.neg()), (x.contiguous(),))


LAYERS = [
    write_row, write_columns, write_flat, count_calls, in_a_region, in_a_branch,
    lambda self, x: F.silu(x),
    lambda self, x: x.tanh(),
    lambda self, x: F.glu(x.repeat(1, 2)[:, :8]),
    lambda self, x: x[:, :4],
    lambda self, x: x.t().softmax(0).t(),
    lambda self, x: F.layer_norm(x, x.shape[1:]),
    lambda self, x: x.unsqueeze(1).expand(-1, 2, -1).flatten(1),
    lambda self, x: torch.stack(x.chunk(2, 1)[:1] * 2, 1).flatten(1),
    lambda self, x: x * x.sum(1, keepdim=True).sigmoid(),
    lambda self, x: F.pad(x, (1, 1)),
    lambda self, x: x + x[x > 0].sum(),
    lambda self, x: x.sin().relu_(),
]  # fmt: skip
RETARGETS = {
    aten.sin.default: [aten.cos.default, aten.alias.default, aten.t.default],
    aten.tanh.default: [aten.silu.default, aten.detach.default, torch.sigmoid],
    aten.cos.default: [aten.sin.default, aten.alias.default],
    aten.silu.default: [aten.silu_.default, aten.hardswish.default, F.gelu],
    aten.add.Tensor: [aten.add_.Tensor, aten.gt.Scalar, operator.sub, aten.mul],
    aten.mul.Tensor: [aten.add.Tensor, aten.mul_.Tensor],
    aten.softmax.int: [aten.cumsum.default, aten.log_softmax.int],
    aten.t.default: [aten.clone.default, aten.t_copy.default],
}


def nodes_of(program, rng):
    found = [node for node in calls(program) if torch.is_tensor(node.meta.get("val"))]
    return rng.sample(found, len(found))


def retarget(program, rng):
    node = next(node for node in nodes_of(program, rng) if node.target in RETARGETS)
    node.target = rng.choice(RETARGETS[node.target])


def change_an_argument(program, rng):
    def numbers(node):
        return [
            i
            for i, argument in enumerate(node.args)
            if type(argument) is int or (isinstance(argument, list) and argument and type(argument[-1]) is int)
        ]

    node = next(node for node in nodes_of(program, rng) if numbers(node) and node.target is not operator.getitem)
    index, step = rng.choice(numbers(node)), rng.choice([-2, -1, 1, 2])
    old = node.args[index]
    node.update_arg(index, old + step if type(old) is int else [*old[:-1], old[-1] + step])


def insert_a_call(program, rng):
    node = nodes_of(program, rng)[0]
    users = list(node.users)
    with node.graph.inserting_after(node):
        made = rng.choice(
            [
                lambda: node.graph.call_function(aten._to_copy.default, (node,), {"dtype": torch.float64}),
                lambda: node.graph.call_function(aten.to.dtype, (node, torch.float64)),
                lambda: node.graph.call_method("double", (node,)),
                lambda: node.graph.call_method("contiguous", (node,)),
                lambda: node.graph.call_function(torch.cat, ([node, node], -1)),
            ]
        )()
    made.meta.update(node.meta if rng.random() < 0.5 else {})
    made.meta.pop("unbacked_bindings", None)
    for user in users:
        user.replace_input_with(node, made)
    if node.graph is program.graph:
        program.graph_signature.replace_all_uses(node.name, made.name)


def swap_a_weight(program, rng):
    rows = rng.choice([4, 6, 10])
    weight = torch.randn(6, rows).t() if rng.random() < 0.5 else torch.randn(rows, 6)
    program.state_dict.update({"linear.weight": nn.Parameter(weight), "linear.bias": nn.Parameter(torch.randn(rows))})


def replace_a_pattern(program, rng):
    replacement = rng.choice([lambda x: x.sigmoid().mul_(x), lambda x: torch.cat([x, -x], -1)[..., : x.size(-1) + 2]])
    op = rng.choice([aten.silu.default, aten.tanh.default])
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        next(iter(torch.fx.replace_pattern(program.graph_module, lambda x: op(x), replacement)))


EDITS = [retarget, change_an_argument, insert_a_call, swap_a_weight, replace_a_pattern]
LOWERINGS = [
    refunc.run_decompositions,
    lambda program: refunc.run_decompositions(program, {}),
    lambda program: refunc.run_decompositions(program, for_runtime=True),
    refunc.functionalize,
    lambda program: refunc.reinplace(refunc.functionalize(program)),
]


def answers(program, inputs):
    candidate = copy.deepcopy(program.module())
    return [run(candidate, args) for args in inputs], candidate.total


def edited_program(rng):
    """A program that still runs after some edits, its inputs, and its answers."""
    layers, dynamic = rng.choices(LAYERS, k=rng.randint(2, 4)), rng.random() < 0.3

    def forward(self, x):
        x = self.linear(x)
        for layer in layers:
            x = layer(self, x)
        return x

    model, inputs = (
        module(forward, {"total": torch.ones(())}, linear=nn.Linear(6, 6)),
        [(torch.randn(n, 6),) for n in (4, 7 if dynamic else 4)],
    )
    program = torch.export.export(model, inputs[0], dynamic_shapes=({0: Dim.AUTO},) if dynamic else None)
    program = reloaded(program) if rng.random() < 0.15 else program
    found = None
    for edit in rng.choices(EDITS, k=6):
        before = [(node, node.target, node.args) for node in calls(program)], dict(program.state_dict)
        try:
            edit(program, rng)
            for submodule in program.graph_module.modules():
                submodule.recompile()
            found = answers(program, inputs)
        except StopIteration:
            continue
        except Exception as error:
            if edit in (insert_a_call, replace_a_pattern) or isinstance(error, SystemError):  # These cannot be undone.
                return None
            for node, target, args in before[0]:
                if node.target is not target or node.args is not args:
                    node.target, node.args = target, args
            program.state_dict.update(before[1])
            for submodule in program.graph_module.modules():
                submodule.recompile()
        if found and rng.random() < 0.5:
            break
    return found and (program, inputs, found)


@pytest.mark.parametrize("seed", range(SEED, SEED + COUNT))
def test_lowering_gives_the_answer_of_the_edited_program(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    program, inputs, expected = next(filter(None, (edited_program(rng) for _ in range(50))))
    try:
        result = rng.choice(LOWERINGS)(program)
    except refunc.RefuncError:  # As for branches that now give different dtypes.
        with pytest.raises(Exception, match=r"cond|branch"):
            program.run_decompositions()
        return
    try:
        found = answers(result, inputs)
    except AssertionError as guard:  # An edit such as `x[:6]` on a dynamic size makes a tracer assume which is less.
        with pytest.raises(AssertionError, match=re.escape(str(guard))):
            answers(program.run_decompositions(), inputs)
        found, expected = answers(result, inputs[:1]), answers(program, inputs[:1])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_an_edit_that_agrees_at_the_example_is_noticed():
    program = torch.export.export(
        module(lambda self, x: x[1:].repeat(1, 2)), (torch.randn(5, 2),), dynamic_shapes=({0: Dim.DYNAMIC},)
    )
    (node,) = find(program, aten.slice.Tensor)
    node.args = (node.args[0], 0, 1, 5)
    program.graph_module.recompile()
    assert_same_module(program.module(), refunc.run_decompositions(program), (torch.randn(9, 2),))


def test_a_write_lands_in_the_dtype_that_a_pass_gave():
    graph = trace(lambda x: x.to(torch.float16).add_(x), torch.ones(3))
    (cast,) = find(graph, aten._to_copy.default)
    cast.kwargs = {"dtype": torch.float64}
    graph.recompile()
    x = torch.full((3,), 1 / 3)
    torch.testing.assert_close(refunc.functionalize(graph)(x), graph(x), rtol=0, atol=0)


def test_inplace_keeps_the_nodes_of_an_edited_graph():
    graph = trace(lambda x: write_row(None, x), torch.ones(3, 2))
    nodes, (sin,) = graph.graph, find(graph, aten.sin.default)
    assert refunc.functionalize(graph, inplace=True).graph is nodes
    assert find(graph, aten.sin.default) == [sin]


@pytest.mark.parametrize("lower", [*LOWERINGS, lambda program: passes.DecomposeSDPA()(program).graph_module])
def test_an_embedding_of_another_width_and_dtype(lower):
    def forward(self, ids):
        y = self.table(ids)[None, None]
        return F.scaled_dot_product_attention(y, y, y).mul_(2)

    ids = torch.tensor([1, 0, 2])
    program = torch.export.export(module(forward, table=nn.Embedding(3, 4)), (ids,))
    program.state_dict["table.weight"] = nn.Parameter(torch.randn(3, 16, dtype=torch.float64))
    assert_same_module(program.module(), lower(program), (ids,))


def test_a_module_and_a_constant_that_a_pass_inserted():
    x = torch.randn(2, 3)
    program = torch.export.export(module(lambda self, x: x.sin() + 1), (x,))
    graph, (sin,), (add,) = program.graph, find(program, aten.sin.default), find(program, aten.add.Tensor)
    program.graph_module.norm, program.graph_module.shift = nn.LayerNorm(3), torch.arange(3.0)
    with graph.inserting_before(add):
        add.args = (graph.call_module("norm", (sin,)), graph.get_attr("shift"))
    result = refunc.run_decompositions(program)
    assert_no_writes(result)
    assert "native_layer_norm" in ops(result)
    torch.testing.assert_close(reloaded(result).module()(x), F.layer_norm(x.sin(), [3]) + torch.arange(3.0))


def test_an_edit_that_breaks_the_graph_is_named():
    program = torch.export.export(nn.Linear(4, 3), (torch.randn(2, 4),))
    program.state_dict["weight"] = nn.Parameter(torch.randn(3, 5))
    with pytest.raises(refunc.RefuncError, match="fails at `linear`"):
        refunc.run_decompositions(program)


def test_a_graph_traced_under_the_callers_autocast_keeps_its_dtypes():
    model, x = module(lambda self, x: self.linear(x).add_(x), linear=nn.Linear(3, 3)), torch.randn(2, 3)
    with torch.autocast("cpu", torch.bfloat16):
        program = torch.export.export(model, (x,))
        assert_same_module(model, refunc.functionalize(program), (x,))
        lowered, expected = refunc.run_decompositions(program), model(x)
    torch.testing.assert_close(lowered.module()(x), expected)


def test_legalize_selects_by_the_dtypes_that_a_pass_gave():
    def takes(node):
        return node.target is aten._to_copy.default or node.meta["val"].dtype is torch.float32

    graph = trace(lambda x: x.to(torch.float32).sin(), torch.ones(3, dtype=torch.int32))
    assert not passes.Legalize(takes)(graph).modified
    find(graph, aten._to_copy.default)[0].kwargs = {"dtype": torch.float64}
    with pytest.raises(refunc.RefuncError, match=r"aten\.sin"):
        passes.Legalize(takes)(graph)
