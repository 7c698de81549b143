"""`Reinplace.for_executorch()` in the real runtime. `make test-backends` installs it."""

import copy

import pytest
import torch
from oracle import assert_same_module, module, ops
from torch.export import Dim

import refunc
from refunc.passes import Reinplace


def by_index(self, x, position):
    self.cache[:, :, :, position] = x
    return self.cache.sum(3)


def by_index_copy(self, x, position):
    self.cache[1].index_copy_(2, position.abs(), x.expand(1, 2, -1, 3))
    return self.cache[1] * 2


def layer_by_layer(self, x, position):
    for layer in range(3):
        self.cache[layer][:, :, position] = x
        x = x + self.cache[layer].index_select(2, position.abs())[0, 0]
    return x


def by_slice(self, x, position):
    self.cache[0, :, 1:, 2:4] = x
    self.cache[2, 0, 0, 5] = x[0]
    return self.cache.sum(0)


def from_a_start(self, x, position):
    start = position.abs().min().item()
    torch._check(start >= 0)
    torch._check(start + x.shape[0] <= 6)
    self.cache[1].narrow(2, start, x.shape[0]).copy_(x)
    return self.cache.sum(0)


def by_number(self, x, position):
    self.cache[:, :, :, position] = 2.0
    return self.cache.sum(3)


def accumulating(self, x, position):
    self.cache[0, 0, 0].index_add_(0, position.abs(), x)
    return self.cache.sum(0)


def read_before_and_after(self, x, position):
    old = self.cache.clone()
    self.cache[:, :, :, position] = x
    return self.cache - old


def replaced(self, x, position):
    self.cache.copy_(torch.ops.aten.slice_scatter(self.cache, x[0].expand(3, 1, 2, 6, 3), 0))
    return self.cache.sum(3)


def scaled(self, x, position):
    self.cache.mul_(0.5)
    self.cache[:, :, :, position] = x
    return self.cache.sum(3)


IN_PLACE = [
    by_index,
    by_index_copy,
    layer_by_layer,
    by_slice,
    from_a_start,
    by_number,
    accumulating,
    read_before_and_after,
]
CALLS = [(torch.full((2, 3), float(n)).cumsum(1), torch.tensor(at)) for n, at in enumerate(([1, 4], [-1, 0], [2, 3]))]


def build(forward):
    return module(forward, {"cache": torch.arange(108.0).view(3, 1, 2, 6, 3)})


def on_device(edge, *passes):
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
    from executorch.runtime import Runtime

    program = edge.to_executorch(ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["cache"]), *passes]))
    file = Runtime.get().load_program(program.buffer)
    method = file.load_method("forward")
    kernels = {op.name.removeprefix("aten::") for op in program.executorch_program.execution_plan[0].operators}
    return (lambda *args, keep_alive=file: method.execute(args)[0].clone()), kernels


@pytest.mark.filterwarnings("ignore:Mutation on a buffer")
@pytest.mark.parametrize("forward", [*IN_PLACE, replaced, scaled])
def test_pte_equals_eager(forward):
    exir = pytest.importorskip("executorch.exir")
    eager = build(forward)
    run, kernels = on_device(exir.to_edge(refunc.export(eager, CALLS[0])), Reinplace.for_executorch())
    for args in CALLS:
        torch.testing.assert_close(run(*args), eager(*args))
    assert {name for name in kernels if name.endswith("_")} == {"index_put_" if forward in IN_PLACE else "copy_"}


@pytest.mark.filterwarnings("ignore:Mutation on a buffer")
def test_an_edge_program_with_a_dynamic_length():
    exir = pytest.importorskip("executorch.exir")
    eager, length = build(layer_by_layer), Dim("length", max=6)
    edge = exir.to_edge(refunc.export(eager, CALLS[0], dynamic_shapes=({0: length}, {0: length})))
    program = Reinplace.for_executorch()(edge.exported_program()).graph_module
    run, kernels = on_device(exir.EdgeProgramManager(program, None, exir.EdgeCompileConfig(_check_ir_validity=False)))
    for args in (*CALLS, (torch.ones(3, 3), torch.tensor([5, 0, 2]))):
        torch.testing.assert_close(run(*args), eager(*args))
    assert "copy_" not in kernels


@pytest.mark.parametrize("forward", IN_PLACE)
def test_an_aten_program_gets_only_the_portable_kernels(forward):
    back = Reinplace.for_executorch()(refunc.export(build(forward), CALLS[0])).graph_module
    assert {name for name in ops(back) if name.endswith("_")} == {"index_put_"}
    assert_same_module(build(forward), back, *copy.deepcopy(CALLS))
