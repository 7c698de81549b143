"""`patch_torch` and `refunc run`, alone and inside the hosts."""

import concurrent.futures
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
from oracle import assert_no_writes, assert_same_module, aten, calls, module, ops, reloaded
from torch import nn
from torch._functorch import aot_autograd
from torch.export import ExportedProgram

import refunc

X = torch.randn(3, 4)
TABLE = {aten.silu.default: lambda x: x.sigmoid().mul_(x)}
STOCK = ExportedProgram.run_decompositions, aot_autograd.aot_export_module


def build(forward):
    torch.manual_seed(0)
    return module(forward, {"state": torch.zeros(3, 4), "other": torch.ones(3, 4)}, linear=nn.Linear(4, 4)).eval()


def exported(forward):
    return torch.export.export(build(forward), (X,))


def gated(self, x):
    return (nn.functional.silu(self.linear(x)),)


def test_blocks_may_overlap_in_threads_and_end_in_any_order():
    entered, left = threading.Event(), threading.Event()

    def later():
        with refunc.patch_torch():
            entered.set()
            left.wait(60)
            return exported(gated).run_decompositions(TABLE)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), refunc.patch_torch():
            result = pool.submit(later)
            entered.wait(60)
            raise KeyError
        left.set()
        assert_no_writes(result.result())
    assert (ExportedProgram.run_decompositions, aot_autograd.aot_export_module) == STOCK


def test_a_name_imported_during_the_patch_is_torchs_afterwards():
    with refunc.patch_torch():
        export = aot_autograd.aot_export_module
        assert_no_writes(export(build(gated), (X,), decompositions=TABLE, trace_joint=False)[0])
    with pytest.raises(AssertionError):
        export(build(gated), (X,), decompositions=TABLE, trace_joint=False)


def test_what_refunc_cannot_take_goes_to_torch_with_a_warning():
    broken = mock.patch.object(refunc._torch, "tensor_metadata", side_effect=KeyError("no such thing"))
    with broken, refunc.patch_torch(), pytest.warns(refunc.RefuncWarning, match="no such thing"):
        result = exported(gated).run_decompositions()
    assert_same_module(build(gated), result, (X,))


def test_what_torch_gets_wrong_is_refused():
    def forward(self, x):
        y = x.sin()
        y.unfold(1, 2, 1).add_(1)
        return y

    with refunc.patch_torch(), pytest.raises(refunc.UnsupportedWriteError, match="Nor can torch"):
        exported(forward).run_decompositions()


def clamp_unseen(self, x):
    y = self.linear(x)
    with torch.no_grad():
        y.clamp_(-0.5, 0.5)
    return y.detach() * 2


def through_a_reshape(self, x):
    y = x.sin()
    y.reshape(-1)[::5].mul_(2)
    return y


def unread_random(self, x):
    torch.rand(2).cos()
    return x + 1


def transposed(self, x):
    y = x.t().sin()
    y[0], y[1] = x[:, 0], x[:, 1]
    return y.cos()


def remember(self, x):
    y = self.state + x
    self.state.copy_(x)
    return y


def broadcast_copy(self, x):
    return torch.zeros(3, 4, dtype=torch.int32).copy_(x[0] * 5).float()[:]


@pytest.mark.parametrize(
    "forward", [clamp_unseen, through_a_reshape, unread_random, transposed, remember, broadcast_copy]
)
def test_for_runtime_leaves_out_what_only_eager_needs(forward):
    eager_only = {"alias", "detach", "nan_to_num", "clone", "sym_stride", "_assert_scalar", "rand"}
    assert eager_only & set(ops(refunc.run_decompositions(exported(forward))))
    result, model = refunc.run_decompositions(exported(forward), for_runtime=True), build(forward)
    assert not eager_only & set(ops(result))
    lowered = reloaded(result).module()
    for x in (X, X + 1):
        torch.testing.assert_close(lowered(x), model(x))


def swap(self, x):
    old = torch.empty_like(x).copy_(self.state)
    self.state.copy_(self.other)
    self.other.copy_(old).add_(x)
    return old


def same_value_twice(self, x):
    self.state.copy_(x)
    self.other.copy_(x)
    return x * 2


@pytest.mark.parametrize("forward", [swap, same_value_twice])
def test_for_runtime_keeps_the_copies_that_state_needs(forward):
    result = refunc.run_decompositions(exported(forward), for_runtime=True)
    assert_same_module(build(forward), result, (X,), (X + 1,), (X * 2,))


def test_only_a_callers_own_decomposition_for_a_write_applies():
    registered = torch._decomp.decomposition_table[aten.sigmoid_.default]
    program = exported(lambda self, x: x.sin().sigmoid_())
    assert ops(refunc.run_decompositions(program, {aten.sigmoid_.default: registered})) == ["sin", "sigmoid"]
    own = {aten.sigmoid_.default: lambda x: x.neg_().exp_().add_(1).reciprocal_()}
    assert "exp" in ops(refunc.run_decompositions(program, own))


def test_meta_is_what_torch_gives():
    program = exported(gated)
    ours, theirs = (calls(lower(program)) for lower in (refunc.run_decompositions, STOCK[0]))
    for key in ("original_aten", "tensor_meta"):
        assert [str(node.meta[key]) for node in ours] == [str(node.meta[key]) for node in theirs]
    sources = [node.meta["from_node"][-1] for node in ours]
    assert [(source.name, source.graph_id) for source in sources] == [
        (name, id(program.graph)) for name in ("linear", "linear", "silu", "silu")
    ]


SCRIPT = """
import sys, torch
print(sys.argv, __name__, __file__, sys.path[0])
if "patched" in sys.argv[-1]:
    program = torch.export.export(torch.nn.SiLU(), (torch.ones(2),))
    program.run_decompositions({torch.ops.aten.silu.default: lambda x: x.sigmoid().mul_(x)})
    sys.exit(7)
1 / 0
"""


def run(folder, *words):
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr[done.stderr.find("Traceback") :]


def test_a_script_runs_as_under_python(tmp_path):
    (tmp_path / "ship.py").write_text(SCRIPT)
    assert run(tmp_path, "-m", "refunc", "run", "ship.py", "-h") == run(tmp_path, "ship.py", "-h")
    assert run(tmp_path, "-m", "refunc", "run", "-m", "ship", "--patched")[0] == 7


def test_executorch_ships_no_more_than_with_torch():
    exir = pytest.importorskip("executorch.exir")

    def kernels(forward):
        plan = exir.to_edge(exported(forward)).to_executorch().executorch_program.execution_plan[0]
        return [plan.operators[instruction.instr_args.op_index].name for instruction in plan.chains[0].instructions]

    for forward in (gated, clamp_unseen, remember):
        stock = kernels(forward)
        with refunc.patch_torch():
            assert len(kernels(forward)) <= len(stock)


def test_onnx_takes_its_own_op_for_an_in_place_one():
    onnxruntime = pytest.importorskip("onnxruntime")

    def forward(self, x):
        return x.exp().rsqrt_().sigmoid_()

    with refunc.patch_torch():
        proto = torch.onnx.export(exported(forward), verbose=False).model_proto
    assert proto.graph.node[-1].op_type == "Sigmoid"
    (found,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": X.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), forward(None, X))


def with_a_constant(self, x):
    scales = torch.tensor([1.0, 2, 3, 4])
    scales[1] = 5
    return x * scales


def test_no_fake_value_holds_data():
    program = exported(with_a_constant)
    result = refunc.run_decompositions(program)
    before, after = (variant.graph.find_nodes(op="placeholder")[-2].meta["val"] for variant in (program, result))
    assert before.constant is not None and after.constant is None


def test_xnnpack_takes_a_partition_of_constants():
    exir = pytest.importorskip("executorch.exir")
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.runtime import Runtime

    with refunc.patch_torch():
        edge = exir.to_edge_transform_and_lower(exported(with_a_constant), partitioner=[XnnpackPartitioner()])
    loaded = Runtime.get().load_program(edge.to_executorch().buffer)
    torch.testing.assert_close(loaded.load_method("forward").execute([X])[0], with_a_constant(None, X))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_is_lowered_to_the_core_op_that_has_a_derivative(mode):
    model, args = nn.EmbeddingBag(5, 3, mode=mode), (torch.tensor([1, 2, 4, 2]), torch.tensor([0, 3]))
    result = refunc.run_decompositions(torch.export.export(model, args))
    assert calls(result)[0].target is aten._embedding_bag.default
    ours, eager = (torch.autograd.grad(run(*args).sin().sum(), run.weight) for run in (result.module(), model))
    torch.testing.assert_close(ours, eager)
