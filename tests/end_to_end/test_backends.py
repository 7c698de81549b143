"""ExecuTorch and ONNX Runtime, for real. `make test-backends` installs them."""

import contextlib
import copy
import os

import pytest
import torch
from cases.decoder import Decoder
from cases.functions import exported
from cases.methods import CASES, LAYERS, Tuner, random_methods
from cases.workloads import IN_PLACE_TABLE
from oracle import assert_same_call, aten, module, ops, reloaded
from runtimes import assert_runs_as_eager, in_executorch, in_onnx_runtime, loaded_methods
from torch.export import Dim
from torch.fx.passes.infra.pass_base import PassBase, PassResult

import refunc
from refunc import passes


@pytest.fixture
def exir():
    return pytest.importorskip("executorch.exir")


def on_device(edge, config=None):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(edge.to_executorch(config).buffer)
    method = program.load_method("forward")
    return lambda *args, keep_alive=program: method.execute(args)[0].clone()


@pytest.mark.parametrize("first", [passes.Decompose(IN_PLACE_TABLE), passes.DecomposeSDPA()], ids=["table", "pass"])
def test_decoder_with_a_cache_runs_as_a_pte(exir, first):
    model = Decoder().eval()
    steps = [(torch.randint(50, (1, 2)), torch.arange(start, start + 2)) for start in range(0, 10, 2)]
    pipeline = passes.Pipeline([first, passes.RemoveInferenceDropout(), passes.Refunctionalize()], steps[0])
    program = pipeline(torch.export.export(copy.deepcopy(model), steps[0])).graph_module
    run = on_device(exir.to_edge(program), refunc.executorch_config(program))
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


EVERY = os.environ.get("REFUNC_EVERY") == "1"
WITH_STATE = {"chat": CASES["chat"], "tuner": CASES["tuner"]} | (CASES | LAYERS if EVERY else {})
WITH_STATE |= {f"random {seed}": random_methods(seed) for seed in range(40 if EVERY else 1)}


@pytest.mark.parametrize("runtime", [in_executorch, in_onnx_runtime])
@pytest.mark.parametrize("name", WITH_STATE)
def test_methods_share_their_state_in_a_runtime(exir, name, runtime):
    make, examples, calls, shapes = WITH_STATE[name]
    assert_runs_as_eager(make, examples, calls, runtime, dynamic_shapes=shapes)


def decaying():
    """Its state has the bytes of a constant, and takes a value that requires a gradient."""

    def forward(self, x):
        with torch.no_grad():
            self.gain.mul_(0.5)
        return self.total.add_(x * self.weight).view(3, 1) * self.gain

    gain, weight = (torch.nn.Parameter(torch.full((3,), 8.0), trainable) for trainable in (False, True))
    return module(forward, {"total": torch.full((3,), 8.0)}, gain=gain, weight=weight)


@pytest.mark.parametrize("by", ["refunc.export", "the patch"])
def test_written_state_is_right_in_executorch_with_no_option(exir, by):
    x, eager = torch.ones(3), decaying()
    with refunc.patch_torch() if by == "the patch" else contextlib.nullcontext():
        export = torch.export.export if by == "the patch" else refunc.export
        call = loaded_methods({"forward": export(decaying(), (x,))})
    for _ in range(3):
        torch.testing.assert_close(call("forward", x), eager(x))


@pytest.mark.parametrize("name", LAYERS if EVERY else ["group norm", "norms"])
def test_a_step_trains_in_executorch_with_no_option(exir, name):
    make, examples, _, _ = LAYERS[name]
    eager, step = (torch.manual_seed(0) and type("Step", (make,), {"forward": make.fit})() for _ in range(2))
    call = loaded_methods({"forward": refunc.export(step, examples["fit"])})
    for _ in range(3):
        torch.testing.assert_close(call("forward", *examples["fit"]), eager(*examples["fit"]), rtol=1e-4, atol=1e-4)


def test_trained_weights_are_stored_once_and_read_back_by_name(exir):
    from executorch.exir.passes import MemoryPlanningPass
    from executorch.runtime import Runtime

    model, examples = Tuner(), CASES["tuner"][1]
    model.optimizer = torch.optim.SGD(model.embed.parameters(), lr=0.1)
    model.requires_grad_(False).embed.requires_grad_()
    programs = {name: reloaded(program) for name, program in refunc.export_methods(model, examples).items()}
    config = refunc.executorch_config(programs, memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False))
    file = exir.to_edge(programs).to_executorch(config).buffer
    assert file.count(model.embed.weight.detach().numpy().tobytes()) == 1
    loaded = Runtime.get().load_program(file)
    methods = {name: loaded.load_method(name) for name in programs}
    torch.testing.assert_close(methods["fit"].execute(examples["fit"])[0], model.fit(*examples["fit"]))
    torch.testing.assert_close(methods["predict"]._method.get_attribute("embed.weight"), model.embed.weight)


def test_a_delegate_that_copies_shared_state_is_refused(exir):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    model = module(lambda self, x: torch.nn.functional.linear(x, self.gain), {"gain": torch.ones(3, 3)})
    type(model).halve = lambda self: self.gain.div_(2).sum()
    programs = refunc.export_methods(model, {"forward": (torch.ones(1, 3),), "halve": ()})
    edge = exir.to_edge_transform_and_lower(programs, partitioner={"forward": [XnnpackPartitioner()]})
    with pytest.raises(refunc.UnsupportedWriteError, match="a delegate of `forward` has its own copy of `gain`"):
        edge.to_executorch(refunc.executorch_config(programs))


def test_under_the_patch_onnx_refuses_only_state_that_a_later_call_would_read():
    pytest.importorskip("onnxscript")
    with refunc.patch_torch():
        torch.onnx.export(torch.export.export(torch.nn.BatchNorm1d(3), (torch.randn(4, 3),)), verbose=False)
        with pytest.raises(torch.onnx.OnnxExporterError, match=r"refunc\.stateless"):
            torch.onnx.export(decaying(), (torch.ones(3),), verbose=False)
