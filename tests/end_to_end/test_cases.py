"""The collected programs in cases/, through each entry point."""

from unittest import mock

import pytest
import torch
from cases import aliasing, field
from oracle import assert_no_writes, assert_same_call, assert_same_module, check, module, reloaded, run_aot, trace
from torch.utils import _pytree as pytree

import refunc

REMEDIES = {"as_strided_past_input": "Pass in the whole tensor"}
each_aliasing_case = pytest.mark.parametrize("case", aliasing.CASES.values(), ids=aliasing.CASES)


def as_model(case):
    return module(lambda self, *args: tuple(pytree.tree_leaves(case(*args))))


@each_aliasing_case
def test_aliasing_case_as_a_graph(case):
    check(case, *case.inputs())


@each_aliasing_case
def test_aliasing_case_with_symbolic_sizes(case):
    # The graph is the reference: this tracer turns an inactive dropout into a clone.
    check(trace(case, *case.inputs(), mode="symbolic"), *case.inputs(), mode="symbolic")


@each_aliasing_case
def test_aliasing_case_as_a_program(case):
    program = torch.export.export(as_model(case), case.inputs())
    for result in (refunc.functionalize(program), refunc.run_decompositions(program, {})):
        assert_no_writes(result)
        assert_same_module(as_model(case), result, case.inputs())


@each_aliasing_case
def test_aliasing_case_through_aot_export(case):
    model = as_model(case)
    graph, signature = refunc.aot_export_module(model, case.inputs(), trace_joint=False)
    assert_no_writes(graph)
    assert_same_call(model, run_aot(graph, signature, model), case.inputs(), aliasing=False)


def export(case, table=None):
    table = case.decompositions if table is None else table
    return refunc.export(case.module, case.args, dynamic_shapes=case.dynamic_shapes, decompositions=table)


@pytest.mark.filterwarnings("ignore:the decomposition table has a cycle")
@pytest.mark.parametrize("name", [name for name in field.CASES if name not in REMEDIES])
@pytest.mark.parametrize(
    "then", [lambda p: p, reloaded, lambda p: p.run_decompositions()], ids=["as is", "saved", "lowered"]
)
def test_field_case_equals_eager_over_two_calls(name, then):
    case = field.CASES[name]()
    spies = {op: mock.Mock(side_effect=decomp) for op, decomp in (case.decompositions or {}).items()}
    program = export(case, spies)
    assert_no_writes(program)
    assert not spies or any(spy.called for spy in spies.values())
    # The module that was exported is the reference, which shows that it was left as it was.
    assert_same_module(case.module, then(program), case.args, case.other_args or case.args)


@pytest.mark.parametrize("name", REMEDIES)
def test_field_case_is_refused_with_a_remedy(name):
    with pytest.raises(refunc.UnsupportedWriteError, match=REMEDIES[name]):
        export(field.CASES[name]())
