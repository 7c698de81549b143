"""`refunc.export` gives the program that `torch.export.export` does, and does it without torch's tracer."""

import builtins
import copy
import logging
import math

import pytest
import torch
import torch.nn.functional as F
from cases.architectures import SHALLOW
from oracle import assert_no_writes, module, ops, reloaded
from torch import nn
from torch.export import Dim

import refunc

randn = torch.randn


@pytest.fixture(autouse=True)
def without_falling_back(caplog):
    with caplog.at_level(logging.INFO, "refunc"):
        yield
    assert [record.message for record in caplog.get_records("call") if "torch did a part" in record.message] == []


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 3), nn.BatchNorm1d(3).eval(), nn.Linear(3, 3)
        self.last.weight, self.table = self.first.weight, torch.ones(3)
        self.register_buffer("shift", torch.ones(3), persistent=False)

    def forward(self, input, extra, power=2, *, mask=None):
        y = self.last(self.norm(self.first(self.first(input)))).float() + self.table + self.shift
        left, right = F.dropout(y, 0.5, False).chunk(2, 1)
        return {"left": left**power, "right": right * extra["scale"][0], "count": 3, "nothing": mask}


MIXED_CALL = (randn(4, 3), {"scale": [randn(1)]}, 3), {"mask": None}


def described(node):
    value = node.meta.get("val")
    layout = (str(value.shape), value.dtype, value.requires_grad) if torch.is_tensor(value) else None
    if node.op != "call_function" or layout is None:
        return node.name if node.op == "placeholder" else None, str(node.target), layout
    places = {key: node.meta[key] for key in ("nn_module_stack", "torch_fn", "stack_trace")}
    return node.name, str(node.target), [operand.name for operand in node.all_input_nodes], layout, places


@pytest.mark.parametrize("shapes", [None, ({0: Dim("rows", min=3, max=9)}, {"scale": [None]}, None, None)])
def test_program_has_torchs_signature_names_and_meta(shapes):
    model = Mixed()
    ours, theirs = (
        export(model, *MIXED_CALL, dynamic_shapes=shapes) for export in (refunc.export, torch.export.export)
    )
    assert ours.graph_signature == theirs.graph_signature and ours.range_constraints == theirs.range_constraints
    assert ours.module_call_graph == theirs.module_call_graph and ours.example_inputs[0][0] is MIXED_CALL[0][0]
    for store in ("state_dict", "constants"):
        assert {k: id(v) for k, v in getattr(ours, store).items()} == {
            k: id(v) for k, v in getattr(theirs, store).items()
        }
    assert list(map(described, ours.graph.nodes)) == list(map(described, theirs.graph.nodes))
    for run in (ours.module(), reloaded(ours).module(), torch.export.unflatten(ours)):
        torch.testing.assert_close(run(*MIXED_CALL[0], **MIXED_CALL[1]), model(*MIXED_CALL[0], **MIXED_CALL[1]))


@pytest.mark.parametrize("name", ["llama", "vit"])
def test_a_transformer_has_torchs_ops_and_unflattens(name):
    model, args = SHALLOW[name].model(), SHALLOW[name].args()
    ours, theirs = refunc.export(model, args), refunc.functionalize(torch.export.export(model, args))
    assert {*ops(ours)} <= {*ops(theirs)} and len(ops(ours)) <= len(ops(theirs))
    torch.testing.assert_close(torch.export.unflatten(ours)(*args), model(*args))


def no_grad_and_autocast(self, x):
    y = self.layer(x)
    with torch.no_grad():
        scale = y.abs().mean()
        with torch.autocast("cpu", torch.bfloat16):
            low = self.layer(x) @ y.T
    with torch.autocast("cpu", torch.bfloat16):
        wide = torch.einsum("ij,kj->ik", x, y)
        with torch.autocast("cpu", enabled=False):
            exact = self.layer(x)
    return y * scale + exact, low, wide, y.view(x.size(0) * 3)


def sizes_from_data(self, x):
    picked, count = x[x > 0], (x > 0).sum().item()
    torch._check(count >= 0)
    return picked.sum() + torch.zeros(count).size(0), torch.where(x > 0)[0] + torch.where(x > 0)[1], x.sum().item() * x


def rewritten_number(self, x):
    total = x.sum()
    before = total.item()
    return x * before * total.add_(1).item()


def constants(self, x):
    lengths = torch.tensor([1, 2]).cumsum(0)
    lengths[0] += 1
    if self.switch and int(lengths[-1]) == 3:
        return x[:, : lengths.tolist()[0]] * float(self.switch.numpy().sum()) + torch.tensor([x[0, 0], 1.0])
    return x


def branches(self, x):
    return torch.cond(x.sum() > 0, lambda y: self.layer(y).relu_(), lambda y: y.cos(), (x,))


def loops(self, x):
    start = torch.zeros((), dtype=torch.long), x
    return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, self.layer(y)), start)[1]


def inference(self, x):
    with torch.inference_mode():
        y = self.layer(x)[:, :2]
    return y.clone() + self.layer(x)[:, 1:]


FORWARDS = {
    function.__name__: function
    for function in (no_grad_and_autocast, sizes_from_data, rewritten_number, constants, branches, loops, inference)
} | {
    "max of a size": lambda self, x: x.sum(0) * max(x.size(0), 5) * math.pow(x.size(0), 2),
    "max of tensors": lambda self, x: x * max(x.sum(), x.prod()),
    "a size as a result": lambda self, x: (x.size(0) * 2, torch.tensor(x.size(0)) / x.size(0), x),
    "vmap": lambda self, x: torch.vmap(lambda row: self.layer(row).softmax(0))(x),
    "checkpoint": lambda self, x: torch.utils.checkpoint.checkpoint(self.layer, x.sin(), use_reentrant=False),
    "a new parameter": lambda self, x: x * self.layer.weight.data.sum() + self.layer.bias.detach(),
    "a distribution": lambda self, x: torch.distributions.Normal(x, 1.0, validate_args=False).rsample(),
    "printing": lambda self, x: x * len(f"{x} {x.sum():.2f}"[:1]),
    "an index in a tensor": lambda self, x: x[x.sum(1).argmax()] + x[:, self.switch[0].long()].sum(),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FORWARDS)
def test_program_and_its_gradient_equal_eager(name, dynamic):
    model = module(FORWARDS[name], layer=nn.Linear(3, 3), switch=torch.ones(1))
    program = refunc.export(model, (randn(4, 3),), dynamic_shapes=({0: Dim("rows")},) if dynamic else None)
    assert_no_writes(program)
    for form in (program, reloaded(program)):
        x, seen = randn(7 if dynamic else 4, 3), []
        for run in (form.module(), model):
            torch.manual_seed(1)
            results = torch.utils._pytree.tree_leaves(run(x))
            is_trained = torch.is_tensor(results[0]) and results[0].requires_grad
            seen.append(
                (
                    results,
                    torch.autograd.grad(results[0].sum(), run.layer.weight, allow_unused=True) if is_trained else None,
                )
            )
        torch.testing.assert_close(*seen)


def test_a_block_without_autocast_stays_so_under_the_callers():
    model, x = module(no_grad_and_autocast, layer=nn.Linear(3, 3)), randn(4, 3)
    run = refunc.export(model, (x,)).module()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(run(x), model(x))


def test_attention_with_a_trained_bias_has_the_strides_of_its_own_kernel():
    def forward(self, x):
        heads = x.view(1, 4, 2, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, self.bias).transpose(1, 2).contiguous().view(4, 8)

    model, x = module(forward, bias=nn.Parameter(randn(1, 2, 4, 4))), randn(4, 8)
    torch.testing.assert_close(refunc.export(model, (x,)).module()(x), model(x))


def test_a_program_is_exported_again():
    model, x = module(no_grad_and_autocast, layer=nn.Linear(3, 3)), randn(4, 3)
    again = refunc.export(refunc.export(model, (x,)).module(), (x,))
    torch.testing.assert_close(again.module()(x), model(x))


def test_each_call_of_a_preserved_module_has_torchs_signature():
    model = module(lambda self, x: self.inner(self.inner(x).sin()), inner=nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    options = {"args": (randn(2, 3),), "preserve_module_call_signature": ("inner",)}
    assert refunc.export(model, **options).module_call_graph == torch.export.export(model, **options).module_call_graph


def test_a_model_without_data_is_exported():
    with torch.device("meta"):
        model, x = Mixed(), randn(4, 3)
    assert "linear" in ops(refunc.export(model, (x, {"scale": [x[0, :1]]})))


def test_nothing_is_patched_while_the_model_runs():
    def forward(self, x):
        assert (builtins.max, torch.Tensor.__add__) == before and torch.compiler.is_exporting()
        return x + 1

    before = builtins.max, torch.Tensor.__add__
    assert ops(refunc.export(module(forward), (randn(2),))) == ["add"]


def test_dynamic_shapes_has_torchs_errors_and_leaves_the_example_alone(caplog):
    x = randn(4, 3)
    before = copy.copy(vars(x))
    with pytest.raises(refunc.RefuncError, match=r"(?s)Constraints violated.*rows"):
        refunc.export(module(lambda self, x: x + torch.ones(4, 3)), (x,), dynamic_shapes=({0: Dim("rows")},))
    with pytest.raises(refunc.RefuncError, match="dynamic_shapes"):
        refunc.export(module(lambda self, x: x + 1), (x,), dynamic_shapes={"y": None})
    assert vars(x) == before
    caplog.clear()


LATER = {
    "another dtype": (lambda self, x, y: x / 255 if x.dtype == torch.uint8 else x * 1, (randn(3, 2).byte(), None)),
    "another rank": (lambda self, x, y: x * x.dim(), (randn(3, 2, 1), None)),
    "a tensor for None": (lambda self, x, y: x * 2 if y is None else x * y, (randn(3, 2), randn(2))),
    "one row": (lambda self, x, y: x - x.mean(0) if x.size(0) > 1 else x * 1, (randn(1, 2), None)),
    "no row": (lambda self, x, y: x.sum(0) if x.size(0) == 0 else x.amax(0), (randn(0, 2), None)),
    "no row, as a truth value": (lambda self, x, y: x.mean(0) if x.numel() else x.sum(0), (randn(0, 2), None)),
}


@pytest.mark.parametrize("name", LATER)
def test_a_call_that_takes_another_branch_fails_an_input_check(name):
    (forward, later), shapes = LATER[name], ({0: Dim("rows", max=8)}, None)
    program = refunc.export(model := module(forward), (randn(3, 2), None), dynamic_shapes=shapes)
    for form in (program, reloaded(program), refunc.run_decompositions(program)):
        torch.testing.assert_close(form.module()(x := randn(5, 2), None), model(x, None))
        with pytest.raises(AssertionError, match="Guard failed"):
            form.module()(*later)


@pytest.mark.parametrize(("example", "later"), [(1, 1.0), (1.0, 1), (True, 1), (0.0, -0.0)])
def test_an_equal_number_of_another_kind_fails_an_input_check(example, later):
    model, x = module(lambda self, x, factor: x * factor), torch.tensor([True, False])
    program = refunc.export(model, (x, example))
    for run in (
        program.module(),
        reloaded(program).module(),
        torch.export.export(program.module(), (x, example)).module(),
    ):
        torch.testing.assert_close(run(x, example), model(x, example))
    with pytest.raises(AssertionError, match="Guard failed"):
        program.module()(x, later)


@pytest.mark.parametrize(
    "tracer", [torch.fx.symbolic_trace, torch.compile(backend="eager", fullgraph=True, dynamic=True)]
)
def test_input_checks_do_not_stop_another_tracer(tracer):
    model, args = module(lambda self, x, count, factor, mask: x * count * factor), (randn(3), 2, 0.5, None)
    torch.testing.assert_close(tracer(refunc.export(model, args).module())(*args), model(*args))


def test_a_branch_at_size_zero_is_checked_by_aot_export_module():
    model = module(lambda self, x: (x.mean(0) if x.size(0) else x.sum(0),))
    graph, _ = refunc.aot_export_module(model, (randn(3, 2),), dynamic_shapes=True)
    torch.testing.assert_close(graph(x := randn(1, 2)), model(x))
    with pytest.raises(RuntimeError, match="traced for"):
        graph(randn(0, 2))


def test_sizes_that_take_no_branch_are_served():
    run = refunc.export(model := nn.Linear(2, 2), (randn(3, 2),), dynamic_shapes=({0: Dim("rows")},)).module()
    for rows in (0, 1, 9):
        torch.testing.assert_close(run(x := randn(rows, 2)), model(x))


def test_one_example_for_two_arguments_and_a_buffer_gives_three_inputs():
    model = module(lambda self, a, b: a - 2 * b + self.start, {"start": randn(3)})
    run, args = refunc.export(model, (model.start, model.start)).module(), (randn(3), randn(3))
    torch.testing.assert_close(run(*args), model(*args))
