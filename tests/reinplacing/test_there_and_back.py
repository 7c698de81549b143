"""Writes are removed and put back, and eager is the oracle.

REFUNC_EXAMPLES sets how many random programs the main test runs; the others scale with it. With `-s` it prints
how many of the copies that functionalization added are left.
"""

import collections

import pytest
import torch
from cases.aliasing import CASES
from hypothesis import assume, given
from oracle import assert_same_module, copies, module, ops, tensors, trace
from programs import CLOSE, DENSE, MOVES, NO_GRADIENT, STATIC_ONLY, programs, seeded
from round_trips import assert_same_calls, check_back, count_copies
from torch.fx.experimental.proxy_tensor import make_fx

import refunc


@pytest.mark.parametrize("name", CASES)
def test_aliasing_case(name):
    case = CASES[name]
    check_back(case, refunc.functionalize(trace(case, *case.inputs())), case.inputs())


def test_random_programs_come_back_with_few_copies():
    counts = collections.Counter()

    @seeded(1)
    @given(programs())
    def there_and_back(program):
        program = program.rehearsed(program.inputs())
        graph = trace(lambda *inputs: program(*inputs), *program.inputs())
        functional = refunc.functionalize(graph)
        back = check_back(program, functional, program.inputs(), **CLOSE)
        counts["programs"] += 1
        counts["added"] += max(0, count_copies(functional) - count_copies(graph))
        counts["left"] += max(0, count_copies(back) - count_copies(graph))

    there_and_back()
    print(f"\n{counts['programs']} programs: {counts['left']} of {counts['added']} added copies are left")
    assert counts["left"] <= 0.3 * counts["added"]


@seeded(0.3)
@given(programs(without=MOVES))
def test_what_torch_made_functional(program):
    program = program.rehearsed(program.inputs())
    try:
        functional = trace(torch.func.functionalize(lambda *inputs: program(*inputs)), *program.inputs())
        functional(*program.inputs())
    except (RuntimeError, ValueError):  # torch's own functionalization fails on some views.
        assume(False)
    check_back(functional, functional, program.inputs(), **CLOSE)


@seeded(0.15)
@given(programs(without=MOVES))
def test_exported_program_with_a_buffer(program):
    state, *args = program.inputs()
    args = tuple(copies(args))
    program = program.rehearsed((state, *args))

    def build():
        return module(lambda self, *inputs: program(self.state, *inputs), {"state": copies(state)})

    back = refunc.reinplace(refunc.export(build(), copies(args)))
    assert_same_calls(refunc.export(build(), copies(args)).module(), copies(back.module()), args, **CLOSE)
    assert_same_module(build(), back, args, args, **CLOSE)


@seeded(0.1)
@given(programs(without=STATIC_ONLY, forms=DENSE))
def test_one_program_serves_other_sizes(program):
    first, *others = (program.inputs(grow) for grow in (2, 5, -2))
    program = program.rehearsed(first, program.inputs(5), program.inputs(1))
    shapes = (tuple({0: torch.export.Dim.AUTO} for _ in first),)
    model = module(lambda self, *inputs: program(*inputs))
    functional = refunc.functionalize(torch.export.export(model, copies(first), dynamic_shapes=shapes))
    shape_env = functional.graph.find_nodes(op="placeholder")[0].meta["val"].fake_mode.shape_env
    guards = list(shape_env.guards)
    back = refunc.reinplace(functional).module()
    assert shape_env.guards == guards
    for args in (first, *others):
        try:
            functional.module()(*copies(args))
        except (AssertionError, RuntimeError, IndexError):
            continue  # The program given does not serve this size.
        assert_same_calls(functional.module(), back, args, **CLOSE)


def gradients(fn, inputs):
    leaves = [tensor.requires_grad_() for tensor in copies(inputs)]
    args = [leaf * 1 for leaf in leaves]
    results = [tensor for tensor in (*tensors(fn(*args)), *args) if tensor.requires_grad]
    loss = sum((result * torch.linspace(1, 2, result.numel()).view(result.shape)).sum() for result in results)
    return torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)


@seeded(0.4)
@given(programs(without=NO_GRADIENT - {"unbind", "chunk", "split"} | MOVES.keys(), forms=DENSE))
def test_gradients_are_those_of_the_functional_graph(program):
    inputs = program.inputs()
    program = program.rehearsed(inputs)
    graph = make_fx(lambda *args: program(*args), tracing_mode="fake", pre_dispatch=True)(*copies(inputs))
    for slot in graph.graph.find_nodes(op="placeholder"):
        slot.meta["val"].requires_grad_()
    try:
        functional = refunc.functionalize(graph)
        expected = gradients(functional, inputs)
    except (refunc.RefuncError, RuntimeError):
        assume(False)
    torch.testing.assert_close(gradients(refunc.reinplace(functional), inputs), expected, equal_nan=True, **CLOSE)


def test_an_input_still_needs_its_gradient_once_the_values_are_worked_out_again():
    def program(x):
        return x.unbind()[0].add_(1) * 2

    graph, inputs = trace(program, torch.randn(3, 4)), (torch.randn(4, 3).t(),)
    graph.graph.find_nodes(op="placeholder")[0].meta["val"].requires_grad_()
    functional = refunc.functionalize(graph, inputs)
    torch.testing.assert_close(gradients(refunc.reinplace(functional), inputs), gradients(functional, inputs))


def test_a_run_of_row_writes_comes_back_as_it_was():
    def rows(x):
        for index in range(40):
            x[index].add_(index)

    args = (torch.randn(40, 3),)
    back = check_back(rows, refunc.functionalize(trace(rows, *args)), args)
    assert ops(back) == ["select", "add_"] * 40
