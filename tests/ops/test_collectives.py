"""Collectives that write, on a process group of two that lives in this process."""

import pytest
import torch
from oracle import assert_no_writes, assert_refused, assert_same_call, module, ops, trace
from torch.utils import _pytree as pytree

import refunc

dist = pytest.importorskip("torch.distributed")
fake_pg = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
functional = torch.ops._c10d_functional


@pytest.fixture(scope="module", autouse=True)
def group():
    dist.init_process_group("fake", rank=0, world_size=2, store=fake_pg.FakeStore())
    yield
    dist.destroy_process_group()


def name():
    return dist.group.WORLD.group_name


def waited(*tensors):
    return list(map(functional.wait_tensor, tensors))


@pytest.mark.parametrize(
    ("collective", "expected"),
    [
        (lambda y, x: dist.all_reduce(y[0], dist.ReduceOp.MAX), "all_reduce"),
        (lambda y, x: dist.broadcast(y, 1), "broadcast"),
        (lambda y, x: dist.all_gather_into_tensor(y.view(-1), x), "all_gather_into_tensor"),
        (lambda y, x: dist.all_gather([y[0], y[1]], x), "all_gather_into_tensor"),
        (lambda y, x: dist.reduce_scatter_tensor(y[1, :2], x), "reduce_scatter_tensor"),
        (lambda y, x: dist.reduce_scatter(y[1], [x, x * 3]), "reduce_scatter_tensor"),
        (lambda y, x: dist.all_to_all_single(y[0], x, [2, 2], [2, 2]), "all_to_all_single"),
        (lambda y, x: waited(functional.all_reduce_(y[1], "sum", name())), "all_reduce"),
        (lambda y, x: waited(*functional.all_reduce_coalesced_([y[0], x], "sum", name())), "all_reduce"),
        (
            lambda y, x: waited(functional.all_gather_into_tensor_out(x, 2, name(), out=y.view(-1))),
            "all_gather_into_tensor",
        ),
    ],
)
def test_collective_becomes_the_functional_one(collective, expected):
    def step(x):
        y = torch.stack([x * 2, x * 5])
        column = y[:, 0]
        collective(y, x)
        return y.add_(1), column * 1

    x = torch.randn(4)
    graph = trace(step, x)
    with pytest.raises(refunc.NotFunctionalError):
        refunc.verify(graph)
    result = refunc.functionalize(graph, inplace=True)
    assert_no_writes(result)
    assert {expected, "wait_tensor"} <= set(ops(result))
    assert not result.graph.find_nodes(op="get_attr")
    assert_same_call(step, result, (x,))


def test_reduction_and_group_are_handed_on():
    def step(x):
        dist.all_reduce(x, dist.ReduceOp.MIN)
        dist.broadcast(x, 1)
        return x

    graph = refunc.functionalize(trace(step, torch.ones(4))).graph
    (reduce,) = graph.find_nodes(op="call_function", target=functional.all_reduce.default)
    (broadcast,) = graph.find_nodes(op="call_function", target=functional.broadcast.default)
    assert (reduce.args[1:], broadcast.args[1:]) == (("min", name()), (1, name()))
    assert broadcast.args[0].args == (reduce,)


def test_wait_stays_where_the_graph_has_it():
    def step(x):
        started = functional.all_reduce_(x * 2, "sum", name())
        other = x.sin()
        return functional.wait_tensor(started).div_(2) + other

    result = refunc.functionalize(trace(step, torch.ones(4)))
    assert ops(result) == ["mul", "all_reduce", "sin", "wait_tensor", "div", "add"]
    assert_same_call(step, result, (torch.randn(4),))


def test_collective_with_no_functional_form_is_refused():
    def step(x):
        dist.reduce(x, 0)
        return x

    assert_refused(trace(step, torch.ones(4)), "no functional form of this collective")


@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
@pytest.mark.parametrize(
    "collective", [lambda y, x: dist.all_reduce(y), lambda y, x: dist.all_gather([y[0], y[1]], x * 3)]
)
def test_gradient_passes_a_collective_as_in_eager(collective):
    def step(x):
        y = torch.stack([x * 2, x * 5])
        collective(y, x)
        return y.sin().sum()

    x = torch.randn(4, requires_grad=True)
    result = refunc.functionalize(trace(step, x))
    torch.testing.assert_close(*(torch.autograd.grad(run(x), x) for run in (result, step)))


def test_a_tensor_parallel_model_is_lowered_to_plain_ops_and_collectives():
    from torch.distributed.tensor import init_device_mesh, parallel
    from torch.distributed.tensor._dtensor_spec import DTensorSpec

    if DTensorSpec not in pytree.SUPPORTED_NODES:
        pytree.register_constant(DTensorSpec)
    layers = {name: torch.nn.Linear(6, 6, bias=name == "down") for name in ("gate", "up", "down")}
    model = module(lambda self, x: self.down(self.gate(x).sigmoid().mul_(self.up(x))) + x, **layers)
    plan = {"gate": parallel.ColwiseParallel(), "up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan, src_data_rank=None)
    program = refunc.run_decompositions(torch.export.export(model, (torch.randn(3, 6),)))
    assert_no_writes(program)
    assert ops(program).count("all_reduce") == 1
    with torch.no_grad():
        torch.testing.assert_close(program.module()(x := torch.randn(3, 6)), model(x))
