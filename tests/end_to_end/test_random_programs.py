"""Random programs against eager. REFUNC_EXAMPLES sets how many the main test runs; the others scale with it."""

import dataclasses

import torch
from hypothesis import assume, given, reject
from oracle import assert_no_writes, assert_same_call, assert_same_module, check, copies, module, run, tensors
from programs import (
    AT_INDEX,
    CLOSE,
    CONTROL_FLOW,
    DENSE,
    MOST_INDEX,
    MOVES,
    NO_GRADIENT,
    STATIC_ONLY,
    programs,
    seeded,
)
from torch.fx.experimental.proxy_tensor import make_fx

import refunc

RANDOM = {"uniform_", "bernoulli_"}


@seeded(1)
@given(programs())
def test_graph_equals_eager(program):
    program = program.rehearsed(program.inputs())
    check(lambda *inputs: program(*inputs), *program.inputs(), **CLOSE)


@seeded(0.3)
@given(programs(without={"bits"}, dtypes=(torch.float64, torch.int32, torch.complex64)))
def test_other_dtypes(program):
    program = program.rehearsed(program.inputs())
    check(lambda *inputs: program(*inputs), *program.inputs(), **CLOSE)


def with_index(program):
    """A model whose first argument holds the program's index."""

    def forward(self, position, *inputs):
        index = position.item()
        torch._check(index >= 0)
        torch._check(index <= MOST_INDEX)
        return dataclasses.replace(program, index=index)(*inputs)

    return module(forward)


def serves(graph, model, program, args):
    """Whether eager is defined on this call, and torch's own program agrees with it. Its guards may not let it run."""
    position, *inputs = args
    if dataclasses.replace(program, index=int(position)).rehearsed(inputs).steps != program.steps:
        return False
    try:
        assert_same_call(model, graph, args, aliasing=False)
    except (AssertionError, RuntimeError, IndexError):
        return False
    return True


def check_calls(program, example, calls, dynamic=False):
    """Export at the example, then hold the result against eager on every call that the graph given serves."""
    program = program.rehearsed(example)
    model, first = with_index(program), (torch.tensor(program.index), *example)
    shapes = (None, tuple({0: torch.export.Dim.AUTO} for _ in example)) if dynamic else None
    try:
        exported = torch.export.export(model, copies(first), dynamic_shapes=shapes)
    except Exception:
        reject()  # torch cannot trace every use of an index.
    graph = exported.module()
    assume(serves(graph, model, program, first))
    shape_env = exported.graph.find_nodes(op="placeholder")[0].meta["val"].fake_mode.shape_env
    guards = list(shape_env.guards)
    result = refunc.functionalize(exported)
    assert shape_env.guards == guards
    assert_no_writes(result)
    later = [(torch.tensor(index), *inputs) for index, inputs in calls]
    assert_same_module(model, result, first, *(args for args in later if serves(graph, model, program, args)), **CLOSE)


@seeded(0.15)
@given(programs(without=STATIC_ONLY - {"diagonal", "squeeze"}, forms=(*DENSE, "offset", "alias")))
def test_one_exported_program_serves_many_sizes(program):
    check_calls(program, program.inputs(2), [(1, program.inputs(grow)) for grow in (-3, -2, -1, 0, 5)], dynamic=True)


@seeded(0.1)
@given(programs(without=MOVES.keys() | {"as_strided"}, also=AT_INDEX))
def test_indices_that_are_known_only_at_run_time(program):
    check_calls(program, program.inputs(), [(index, program.inputs()) for index in range(MOST_INDEX + 1)])


@seeded(0.02)
@given(programs(without=MOVES, also=CONTROL_FLOW))
def test_control_flow(program):
    torch.compiler.reset()
    check_calls(program, program.inputs(), [(index, program.inputs()) for index in (0, 2)])


@seeded(0.15)
@given(programs(without=MOVES.keys() | RANDOM, forms=("contiguous",)))
def test_other_strides_give_the_values_of_the_graph_given_or_raise(program):
    other = dataclasses.replace(program, layouts=[(shape, "permuted") for shape, _ in program.layouts]).inputs()
    program = program.rehearsed(program.inputs(), other)
    exported = torch.export.export(module(lambda self, *inputs: program(*inputs)), program.inputs())
    result = refunc.functionalize(exported).module()
    try:
        expected = run(exported.module(), other)
    except RuntimeError:
        reject()  # The graph given does not take these strides.
    try:
        actual = run(result, other)
    except RuntimeError as error:
        assert "must have strides like" in str(error) or "view size is not compatible" in str(error)
    else:
        torch.testing.assert_close(actual, expected, equal_nan=True, **CLOSE)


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
    leaves = [tensor.requires_grad_() for tensor in copies(inputs)]
    return leaves, [leaf * 1 for leaf in leaves]


def gradients(fn, inputs):
    leaves, args = tracked(inputs)
    results = [tensor for tensor in (*tensors(fn(*args)), *args) if tensor.requires_grad]
    loss = sum((result * torch.linspace(1, 2, result.numel()).view(result.shape)).sum() for result in results)
    return torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)


@seeded(0.5)
@given(programs(without=NO_GRADIENT | MOVES.keys(), forms=DENSE))
def test_gradients_equal_eager(program):
    inputs = program.inputs()
    program = program.rehearsed(inputs, prepare=lambda tensor: tracked(tensor)[1])
    while program.steps:  # Eager's backward fails where a write spoils a saved tensor.
        try:
            gradients(program, inputs)
            break
        except RuntimeError:
            program.steps.pop()
    graph = make_fx(lambda *args: program(*args), tracing_mode="fake", pre_dispatch=True)(*tracked(inputs)[1])
    result = refunc.functionalize(graph)
    assert_no_writes(result)
    torch.testing.assert_close(gradients(result, inputs), gradients(program, inputs), **CLOSE)
