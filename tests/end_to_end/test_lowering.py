"""Whole architectures lowered to Core ATen, or to a backend's ops, and handed to a runtime."""

import os

import pytest
import torch
from cases.architectures import SHALLOW
from oracle import assert_no_writes, aten, calls, ops, reloaded

import refunc
from refunc.passes import Legalize

EVERY_ONE = os.environ.get("REFUNC_EVERY") == "1"
CASES = [(name, dynamic) for name in SHALLOW for dynamic in (False, True)]
SOME = [("gpt2", True), ("wav2vec2", True), ("resnet", False), ("mamba", False)]
LACKING = {aten.gelu, aten._softmax, aten.addmm, aten.slice_scatter}
WHOLE = {aten.linear, aten.scaled_dot_product_attention}


def packets(program):
    """Of the ops that give tensors."""
    made = (node for node in calls(program) if isinstance(node.meta.get("val"), torch.Tensor | tuple | list))
    return {node.target.overloadpacket for node in made if isinstance(node.target, torch._ops.OpOverload)}


def is_core(node):
    return torch.Tag.core in getattr(node.target, "tags", ())


def assert_same(run, model, args):
    with torch.no_grad():
        torch.testing.assert_close(tuple(run(*args)), model(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "dynamic"), CASES if EVERY_ONE else SOME)
def test_architecture_is_lowered_and_legalized(name, dynamic):
    architecture = SHALLOW[name]
    program = architecture.export(model := architecture.model(), dynamic)
    core = refunc.run_decompositions(program)
    fewer = Legalize(lambda node: is_core(node) and node.target.overloadpacket not in LACKING)(program).graph_module
    more = Legalize(lambda node: is_core(node) or getattr(node.target, "overloadpacket", None) in WHOLE)(program)
    assert packets(fewer).isdisjoint(LACKING) and packets(core).isdisjoint(WHOLE)
    assert ops(more.graph_module).count("linear") == ops(program).count("linear")
    for result in (reloaded(core), fewer, more.graph_module):
        assert_no_writes(result)
        assert_same(result.module(), model, architecture.args(int(dynamic)))


@pytest.fixture(scope="module", params=list(SHALLOW) if EVERY_ONE else ["gpt2"])
def lowered(request):
    architecture = SHALLOW[request.param]
    model = architecture.model()
    return refunc.run_decompositions(architecture.export(model, dynamic=True)), model, architecture.args(1)


def test_result_runs_in_onnxruntime(lowered):
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    program, model, args = lowered
    assert_same(torch.onnx.export(program, verbose=False), model, args)


@pytest.mark.parametrize("name", list(SHALLOW) if EVERY_ONE else ["gpt2"])
def test_result_runs_as_a_pte(name):
    exir = pytest.importorskip("executorch.exir")
    from executorch.runtime import Runtime

    architecture = SHALLOW[name]
    model = architecture.model()
    program = refunc.run_decompositions(architecture.export(model, dynamic=False))
    loaded = Runtime.get().load_program(exir.to_edge(program).to_executorch().buffer)
    assert_same(loaded.load_method("forward").execute, model, architecture.args())


@pytest.mark.skipif(not EVERY_ONE, reason="it takes a minute of the C++ compiler; REFUNC_EVERY=1 runs it")
def test_result_compiles_with_aotinductor(lowered, tmp_path):
    program, model, args = lowered
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    assert_same(torch._inductor.aoti_load_package(package), model, args)
