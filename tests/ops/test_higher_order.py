"""The rule of each higher-order op."""

import importlib
import operator
import pathlib
import re

import pytest
import torch
from oracle import assert_no_writes, assert_refused, assert_same_call, higher_order, module, ops, trace
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import refunc
from refunc import _torch
from refunc.ops.higher_order.rules import RULES


def test_every_higher_order_op_of_torch_has_a_rule():
    root = pathlib.Path(torch.__file__).parent
    for path in root.rglob("*.py"):
        if "testing" not in path.parts and re.search(
            rb"class \w+\([\w.]*(HigherOrderOperator|BaseHOP)\b", path.read_bytes()
        ):
            importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
    ours = {name for name, op in torch._ops._higher_order_ops.items() if type(op).__module__.startswith("torch.")}
    assert len(ours) > 40
    assert ours - RULES.keys() == set()


def calling(op, arguments, *bodies, **kwargs):
    """A graph of `x` that runs `op` on a tensor and on a row of it, and writes to the first result."""
    root, graph = nn.Module(), torch.fx.Graph()
    for index, body in enumerate(bodies):
        root.add_module(f"body{index}", trace(body, torch.ones(2, 3), torch.ones(3)))
    y = graph.call_function(torch.ops.aten.sin.default, (graph.placeholder("x"),))
    row = graph.call_function(torch.ops.aten.select.int, (y, 0, 1))
    references = [graph.get_attr(f"body{index}") for index in range(len(bodies))]
    result = graph.call_function(
        operator.getitem, (graph.call_function(op, arguments(*references, (y, row)), kwargs), 0)
    )
    graph.output((y, graph.call_function(torch.ops.aten.neg_.default, (result,))))
    return torch.fx.GraphModule(root, graph)


def writes_its_row(whole, row):
    row.add_(1)
    return (whole * 2,)


@pytest.mark.parametrize(
    ("name", "arguments", "kwargs"),
    [
        ("wrap", lambda body, operands: (body, *operands), {}),
        ("invoke_subgraph", lambda body, operands: (body, "key", *operands), {}),
        ("hints_wrapper", lambda body, operands: (body, operands, {}), {"hints": {"fuse": True}}),
        ("strict_mode", lambda body, operands: (body, operands), {}),
        ("run_const_graph", lambda body, operands: (body, operands), {}),
        ("invoke_quant", lambda body, operands: (body, *operands), {"scheme": "nf4"}),
    ],
)
def test_region_writes_an_operand_that_another_one_shows(name, arguments, kwargs):
    graph, x = calling(getattr(higher_order, name), arguments, writes_its_row, **kwargs), torch.randn(2, 3)
    result = refunc.functionalize(graph, (x,))
    assert_no_writes(result)
    assert name in ops(result)
    assert_same_call(graph, result, (x,))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch 2.13 has no switch")
@pytest.mark.parametrize("index", [0, 1])
def test_switch_writes_in_one_branch(index):
    bodies = writes_its_row, lambda whole, row: (whole + row,)
    graph = calling(higher_order.switch, lambda a, b, operands: (index, [a, b], operands), *bodies)
    result = refunc.functionalize(graph, (x := torch.randn(2, 3),))
    assert_no_writes(result)
    assert_same_call(graph, result, (x,))


def test_op_with_no_rule_has_unknown_effects():
    class Novel(torch._ops.HigherOrderOperator):
        def __call__(self, *args):
            raise AssertionError("refunc must not run an op that it does not know")

    graph = calling(
        Novel("refunc_tests_novel"), lambda body, operands: (body, *operands), lambda whole, row: (whole * 2,)
    )
    assert_refused(graph, "effects are unknown", (torch.ones(2, 3),))
    with pytest.raises(refunc.NotFunctionalError, match="effects are unknown"):
        refunc.verify(graph)


def test_wrapper_of_an_op_that_writes_is_not_functional():
    def wrapping(op):
        graph = torch.fx.Graph()
        graph.output(graph.call_function(higher_order.run_and_save_rng_state, (op, graph.placeholder("x"))))
        return torch.fx.GraphModule(nn.Module(), graph)

    refunc.verify(wrapping(torch.ops.aten.rand_like.default))
    with pytest.raises(refunc.NotFunctionalError):
        refunc.verify(wrapping(torch.ops.aten.uniform_.default))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch 2.13 has no pointwise scan on the CPU")
@pytest.mark.parametrize("rows", [1, 3])
def test_associative_scan_returns_its_operand_if_it_has_one_row(rows):
    def forward(self, x):
        y = x.sin()
        return y, associative_scan(lambda a, b: a + b, y, 0, combine_mode="pointwise").add_(1)

    args = (torch.randn(rows, 4),)
    program = torch.export.export(module(forward), args)
    assert_same_call(program.module(), refunc.functionalize(program).module(), args, aliasing=False)


def test_flex_attention_with_a_mask_built_in_forward():
    def forward(self, query, groups):
        mask = create_block_mask(lambda b, h, q, k: groups[q] == groups[k], None, None, 8, 8, "cpu", BLOCK_SIZE=4)
        return flex_attention(query, query, query, lambda score, b, h, q, k: (score * 2).add_(q - k), mask).relu_()

    model, query = module(forward), torch.randn(1, 2, 8, 16)
    program = refunc.export(model, (query, torch.arange(8) // 3))
    assert_no_writes(program)
    torch.testing.assert_close(program.module()(query, torch.arange(8) // 5), model(query, torch.arange(8) // 5))


@pytest.fixture(scope="module")
def double():
    triton = pytest.importorskip("triton")
    if not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of torch, though no GPU")
    global tl
    import triton.language as tl

    @triton.jit
    def kernel(source, target, count: tl.constexpr):
        places = tl.arange(0, count)
        tl.store(target + places, tl.load(source + places) * 2)

    return lambda source, target: torch.library.wrap_triton(kernel)[(1,)](source, target, 4)


def on_fake_cuda(forward):
    with FakeTensorMode():
        x = torch.empty(2, 4, device="cuda")
    return torch.export.export(module(forward), (x,))


def test_triton_kernel_writes_a_row(double):
    def forward(self, x):
        y = torch.zeros_like(x)
        double(x.sum(0), torch.select(y, 0, 1))
        return y

    program = on_fake_cuda(forward)
    with pytest.raises(refunc.NotFunctionalError, match="triton_kernel_wrapper_mutation"):
        refunc.verify(program)
    result = refunc.functionalize(program)
    refunc.verify(result)
    (scatter,) = result.graph.output_node().args[0]
    assert scatter.target is torch.ops.aten.select_scatter.default
    call, name = scatter.args[1].args
    assert (call.target, name) == (higher_order.triton_kernel_wrapper_functional, "target")


def test_triton_kernel_whose_arguments_overlap_is_refused(double):
    def forward(self, x):
        y = x.sin().view(-1)
        double(y.narrow(0, 0, 4), y.narrow(0, 2, 4))
        return y

    assert_refused(on_fake_cuda(forward), "overlaps another of its arguments")


def test_write_to_the_result_of_a_functional_triton_kernel(double):
    def forward(self, x):
        y = torch.zeros_like(x)
        double(x.cos(), y)
        return y.sin()

    program = refunc.functionalize(on_fake_cuda(forward))
    (sine,) = program.graph.output_node().args[0]
    sine.target = torch.ops.aten.sin_.default
    (sine,) = refunc.functionalize(program).graph.output_node().args[0]
    assert (sine.target, sine.args[0].args[1]) == (torch.ops.aten.sin.default, "target")


def test_triton_kernel_that_takes_one_tensor_twice_is_never_left_to_torch_in_silence(double, monkeypatch):
    def forward(self, x):
        double(y := x.sin(), y)
        return y

    program = on_fake_cuda(forward)
    monkeypatch.setattr(_torch, "written_by_kernel", lambda op, call: ["source", "target"])  # As with no GPU.
    with pytest.raises(refunc.UnsupportedWriteError, match="two copies"):
        refunc.run_decompositions(program, {})
    monkeypatch.setattr(_torch, "written_by_kernel", lambda op, call: ["target"])
    with pytest.warns(refunc.RefuncWarning, match="one tensor twice"):
        refunc.verify(refunc.run_decompositions(program, {}))
