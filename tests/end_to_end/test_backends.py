"""ExecuTorch and ONNX Runtime, for real. `make test-backends` installs them."""

import copy

import pytest
import torch
from cases.decoder import Decoder
from cases.functions import exported
from cases.workloads import IN_PLACE_TABLE
from oracle import assert_same_call, aten, module, ops
from torch.export import Dim
from torch.fx.passes.infra.pass_base import PassBase, PassResult

import refunc
from refunc import passes


@pytest.fixture
def exir():
    return pytest.importorskip("executorch.exir")


def on_device(edge):
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
    from executorch.runtime import Runtime

    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["cache"])])
    program = Runtime.get().load_program(edge.to_executorch(config).buffer)
    method = program.load_method("forward")
    return lambda *args, keep_alive=program: method.execute(args)[0].clone()


@pytest.mark.parametrize("first", [passes.Decompose(IN_PLACE_TABLE), passes.DecomposeSDPA()], ids=["table", "pass"])
def test_decoder_with_a_cache_runs_as_a_pte(exir, first):
    model = Decoder().eval()
    steps = [(torch.randint(50, (1, 2)), torch.arange(start, start + 2)) for start in range(0, 10, 2)]
    pipeline = passes.Pipeline([first, passes.RemoveInferenceDropout(), passes.Refunctionalize()], steps[0])
    program = pipeline(torch.export.export(copy.deepcopy(model), steps[0])).graph_module
    run = on_device(exir.to_edge(program))
    for args in steps:
        torch.testing.assert_close(run(*args), model(*args), rtol=1e-4, atol=1e-5)


class LeaveWrite(PassBase):
    """Replaces each sine by an in-place call, as a careless pass might."""

    def __init__(self, write):
        self.write = write

    def call(self, graph_module):
        for node in list(graph_module.graph.nodes):
            if getattr(node.target, "_op", None) is aten.sin.default:
                with graph_module.graph.inserting_before(node):
                    node.replace_all_uses_with(self.write(graph_module.graph.call_function, *node.args))
                graph_module.graph.erase_node(node)
        graph_module.recompile()
        return PassResult(graph_module, True)


def through_a_view(call, y):
    call(aten.mul_.Tensor, (call(aten.select.int, (call(aten.t.default, (y,)), 0, 1)), 3.0))
    return y


WRITES = {
    "mul_": (lambda call, y: call(aten.mul_.Tensor, (y, y)), lambda y: y * y),
    "gt_": (lambda call, y: call(aten.gt_.Scalar, (y, 1)), lambda y: (y > 1).float()),
    "silu_": (lambda call, y: call(aten.silu_.default, (y,)), torch.nn.functional.silu),
    "fill_": (lambda call, y: call(aten.fill_.Scalar, (y, 2)), lambda y: y * 0 + 2),
    "view": (through_a_view, lambda y: y * torch.tensor([1, 3, 1])),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("hook", ["transform", "transform_passes"])
def test_refunctionalize_on_the_edge_dialect(exir, hook, name):
    write, meaning = WRITES[name]
    x = torch.randn(2, 3)
    program = torch.export.export(module(lambda self, x: (x + 1).sin().cos()), (x,))
    steps = [LeaveWrite(write), passes.Refunctionalize()]
    if hook == "transform":
        edge = exir.to_edge(program).transform(steps)
    else:
        edge = exir.to_edge_transform_and_lower(program, transform_passes=steps)
    refunc.verify(edge.exported_program())
    torch.testing.assert_close(on_device(edge)(x), meaning(x + 1).cos())


def test_safe_softmax_guard_goes_on_the_edge_dialect(exir):
    x = torch.randn(2, 3)
    edge = exir.to_edge(torch.export.export(module(lambda self, x: aten._safe_softmax(x, -1)), (x,)))
    edge = edge.transform([passes.ReplaceSafeSoftmax()])
    assert len(ops(edge.exported_program())) == 1
    torch.testing.assert_close(on_device(edge)(x), x.softmax(-1))


def test_stateless_decoder_runs_in_onnxruntime_at_a_second_length():
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")
    model, length = Decoder(cached=False).eval(), Dim("length", max=32)
    args = torch.randint(50, (1, 5)), torch.arange(5)
    program = refunc.export(model, args, dynamic_shapes=({1: length}, {0: length}), decompositions=IN_PLACE_TABLE)
    session = onnxruntime.InferenceSession(torch.onnx.export(program, verbose=False).model_proto.SerializeToString())
    ids, positions = torch.randint(50, (1, 11)), torch.arange(11)
    (logits,) = session.run(None, {"ids": ids.numpy(), "positions": positions.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(ids, positions), rtol=1e-4, atol=1e-5)


def append_write(op, *numbers):
    def write(graph):
        output = graph.graph.output_node()
        result = output.args[0][0]
        with graph.graph.inserting_before(output):
            graph.graph.call_function(op, (result, *numbers)).meta["val"] = result.meta["val"]
        graph.recompile()
        return PassResult(graph, True)

    return write


def test_a_wholly_delegated_program_stays_in_the_edge_dialect(exir):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    x = torch.randn(2, 3)
    edge = exir.to_edge_transform_and_lower(exported(torch.sigmoid, x), partitioner=[XnnpackPartitioner()])
    edge = edge.transform([append_write(aten.neg_.default), passes.Refunctionalize()])
    torch.testing.assert_close(on_device(edge)(x), -x.sigmoid())


@pytest.mark.parametrize("skipped", [False, True])
@pytest.mark.parametrize("fn", [torch.cos, lambda x: x.double().cos().float()], ids=["no sign of it", "with a cast"])
def test_a_cast_suits_either_setting_of_dim_order(exir, fn, skipped):
    x, config = torch.randn(2, 3), exir.EdgeCompileConfig(_skip_dim_order=skipped)
    edge = exir.to_edge(exported(fn, x), compile_config=config)
    edge = edge.transform([append_write(aten.gt_.Scalar, 0), passes.Refunctionalize()])
    torch.testing.assert_close(on_device(edge)(x), fn(x).gt_(0))


def test_refunc_runs_inside_the_custom_pass_hook_of_inductor():
    table, seen = {aten.tanh.default: lambda x: (x * 2).sigmoid_().mul_(2).sub_(1)}, []

    def hook(graph):
        passes.Decompose(table)(graph)
        seen.append(ops(graph.owning_module))

    def step(x, total):
        return total.add_(x.tanh()) * 2

    options = {"post_grad_custom_post_pass": hook}
    assert_same_call(step, torch.compile(step, options=options), (torch.randn(4), torch.randn(4)))
    assert len(seen) == 1 and "sigmoid" in seen[0] and "tanh" not in seen[0]
