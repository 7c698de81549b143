"""Random programs against eager. REFUNC_EXAMPLES sets how many the main test runs; the others scale with it."""

import os

import torch
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from oracle import assert_no_writes, assert_same_module, check, copies, module, tensors
from programs import MOVES, NO_GRADIENT, STATIC_ONLY, programs
from torch.fx.experimental.proxy_tensor import make_fx

import refunc

EXAMPLES = int(os.environ.get("REFUNC_EXAMPLES", "300"))
DENSE = ("contiguous", "permuted")
# Sums over another layout round in another order, and a program can multiply the difference.
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def seeded(share):
    options = settings(
        max_examples=int(EXAMPLES * share),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
    )
    return lambda test: seed(int(os.environ.get("REFUNC_SEED", "0")))(options(test))


@seeded(1)
@given(programs())
def test_graph_equals_eager(program):
    program = program.rehearsed(program.inputs())
    check(lambda *inputs: program(*inputs), *program.inputs(), **CLOSE)


def accepts(program, args):
    """Whether torch's own program runs. Its guards may narrow the sizes, and 2.13 mistraces a few dropouts."""
    try:
        program.module()(*copies(args))
    except (AssertionError, RuntimeError):
        return False
    return True


@seeded(0.15)
@given(programs(without=STATIC_ONLY, forms=DENSE))
def test_one_exported_program_serves_a_second_size(program):
    first, second = program.inputs(2), program.inputs(5)
    program = program.rehearsed(first, second, program.inputs(1))
    model = module(lambda self, *inputs: program(*inputs))
    shapes = (tuple({0: torch.export.Dim.AUTO} for _ in first),)
    exported = torch.export.export(model, copies(first), dynamic_shapes=shapes)
    assume(accepts(exported, first))
    shape_env = exported.graph.find_nodes(op="placeholder")[0].meta["val"].fake_mode.shape_env
    guards = list(shape_env.guards)
    result = refunc.functionalize(exported)
    assert shape_env.guards == guards
    assert_no_writes(result)
    assert_same_module(model, result, *([first, second] if accepts(exported, second) else [first]), **CLOSE)


@seeded(0.25)
@given(programs(without=MOVES))
def test_exported_program_with_buffers_equals_eager(program):
    state, *args = program.inputs()
    args = tuple(copies(args))
    program = program.rehearsed((state, *args))

    def build():
        return module(lambda self, *inputs: program(self.state, *inputs), {"state": copies(state)})

    result = refunc.export(build(), copies(args))
    assert_no_writes(result)
    assert_same_module(build(), result, args, args, **CLOSE)


def tracked(inputs):
    leaves = [each.requires_grad_() for each in copies(inputs)]
    return leaves, [leaf * 1 for leaf in leaves]


def gradients(fn, inputs):
    leaves, args = tracked(inputs)
    results = [each for each in (*tensors(fn(*args)), *args) if each.requires_grad]
    loss = sum((each * torch.linspace(1, 2, each.numel()).view(each.shape)).sum() for each in results)
    return torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)


@seeded(0.5)
@given(programs(without=NO_GRADIENT | MOVES.keys(), forms=DENSE))
def test_gradients_equal_eager(program):
    inputs = program.inputs()
    program = program.rehearsed(inputs, prepare=lambda each: tracked(each)[1])
    while program.steps:  # Eager's backward fails where a write spoils a saved tensor.
        try:
            gradients(program, inputs)
            break
        except RuntimeError:
            program.steps.pop()
    graph = make_fx(lambda *each: program(*each), tracing_mode="fake", pre_dispatch=True)(*tracked(inputs)[1])
    result = refunc.functionalize(graph)
    assert_no_writes(result)
    torch.testing.assert_close(gradients(result, inputs), gradients(program, inputs), **CLOSE)
