"""Each runtime turns a dict of programs into a function that calls one of them by name, and keeps their state."""

import copy

import pytest
import torch
from oracle import reloaded
from torch.utils import _pytree as pytree

import refunc


def in_torch(programs):
    modules = {name: program.module() for name, program in programs.items()}
    return lambda name, *args, **kwargs: modules[name](*args, **kwargs)


def passed_along(programs):
    pure, state = refunc.stateless(programs)
    modules = {name: reloaded(program).module() for name, program in pure.items()}
    assert all(spec.kind.name == "USER_OUTPUT" for p in pure.values() for spec in p.graph_signature.output_specs)

    def call(name, *args, **kwargs):
        before = copy.deepcopy(state)
        result, written = modules[name](state, *args, **kwargs)
        torch.testing.assert_close(state, before, rtol=0, atol=0)
        state.update(written)
        return result

    return call


def loaded_methods(programs, config=None):
    exir, runtime = pytest.importorskip("executorch.exir"), pytest.importorskip("executorch.runtime")
    loaded = runtime.Runtime.get().load_program(exir.to_edge(programs).to_executorch(config).buffer)
    methods = {name: loaded.load_method(name) for name in programs}

    def call(name, *args, keep_alive=loaded, **kwargs):
        results = methods[name].execute(pytree.tree_leaves((args, kwargs)))
        return pytree.tree_unflatten(results, programs[name].call_spec.out_spec)

    return call


def in_executorch(programs, **options):
    pytest.importorskip("executorch.exir")
    return loaded_methods(programs, refunc.executorch_config(programs, **options))


def in_onnx_runtime(programs):
    onnxruntime = pytest.importorskip("onnxruntime")
    pure, state = refunc.stateless(programs)
    models = {name: torch.onnx.export(program, verbose=False).model_proto for name, program in pure.items()}
    sessions = {name: onnxruntime.InferenceSession(model.SerializeToString()) for name, model in models.items()}

    def call(name, *args, **kwargs):
        inputs = zip(sessions[name].get_inputs(), pytree.tree_leaves((state, args, kwargs)), strict=True)
        outputs = map(torch.as_tensor, sessions[name].run(None, {spec.name: value.numpy() for spec, value in inputs}))
        places = pure[name].graph.output_node().args[0]  # ONNX has no output for a None.
        flat = [None if place is None else next(outputs) for place in places]
        result, written = pytree.tree_unflatten(flat, pure[name].call_spec.out_spec)
        state.update(written)
        return result

    return call


def assert_runs_as_eager(make, examples, calls, runtime, **options):
    """`calls` are (method, args). The model that is exported must stay as it was. Returns the programs."""
    eager, model = (torch.manual_seed(0) and make() for _ in range(2))
    before = copy.deepcopy(model.state_dict())
    programs = refunc.export_methods(model, examples, **options)
    call = runtime(programs)
    for name, args in calls:
        expected = getattr(eager, name)(*copy.deepcopy(args))
        with torch.no_grad():
            torch.testing.assert_close(call(name, *copy.deepcopy(args)), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    return programs
