"""Conditions on sizes that a decomposition rests on."""

import pytest
import torch
from oracle import assert_same_module, aten, module, reloaded, trace
from torch.export import Dim

import refunc

NEGATE = module(lambda self, x: -x)


def program(**options):
    return torch.export.export(NEGATE, (torch.ones(7, 9),), dynamic_shapes=({0: Dim("h"), 1: Dim("w")},), **options)


def hidden(x):
    return x * 0 if (x.shape[0] ** 2 + x.shape[1] * 7) % 9973 == 984 else x * -1


GRAPHS = {
    "program": program,
    "strict": lambda: program(strict=True),
    "loaded": lambda: reloaded(program()),
    "module": lambda: trace(torch.neg, torch.ones(7, 9), mode="symbolic"),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_guard_that_is_not_proved_is_checked_at_the_call(name):
    result = refunc.functionalize(GRAPHS[name](), decompositions={aten.neg.default: hidden})
    for run in [result] if name == "module" else [result.module(), reloaded(refunc.functionalize(result)).module()]:
        assert torch.equal(run(torch.ones(5, 4)), -torch.ones(5, 4))
        with pytest.raises((AssertionError, RuntimeError), match="9973"):
            run(torch.ones(30, 12))


def test_the_drop_in_checks_what_functionalize_refuses():
    table = {aten.neg.default: lambda x: x * -1 if x.shape[0] < 9 else x}
    with pytest.raises(refunc.RefuncError, match="branch on a dynamic size"):
        refunc.functionalize(program(), decompositions=table)
    result = refunc.run_decompositions(given := program(), table)
    assert_same_module(NEGATE, result, (torch.randn(8, 2),))
    with pytest.raises(AssertionError, match="Guard failed"):
        result.module()(torch.ones(9, 2))
    assert_same_module(NEGATE, refunc.run_decompositions(given), (torch.randn(30, 2),))


@pytest.mark.parametrize("test", [lambda n: n < 9, lambda n: n % 7 == 0, lambda n: (n + 127) // 128 == 1])
def test_a_guard_left_by_torch_is_neither_a_fact_nor_a_limit(test):
    table, given = {aten.neg.default: lambda x: x * -1 if test(x.shape[0]) else x}, program()
    given.run_decompositions(table)
    with pytest.raises(refunc.RefuncError, match="branch on a dynamic size"):
        refunc.functionalize(given, decompositions=table)
    assert_same_module(NEGATE, refunc.run_decompositions(given), (torch.randn(200, 2),))


def test_a_decomposition_computes_a_size_that_no_argument_holds():
    model = module(lambda self, x: -x[: x.shape[0] // 2])
    table = {aten.neg.default: lambda x: torch.cat([x[: x.shape[0] // 2], x[x.shape[0] // 2 :]]) * -1}
    given = torch.export.export(model, (torch.ones(12),), dynamic_shapes=({0: Dim.AUTO},))
    assert_same_module(model, refunc.run_decompositions(given, table), (torch.randn(12),), (torch.randn(23),))


def test_what_a_decomposition_promises_of_a_size_in_the_data_is_checked():
    def first_three(x):
        torch._check(x.shape[0] <= 3)
        return x * -1

    model = module(lambda self, x: -x[x > 0])
    given = torch.export.export(model, (torch.arange(-2.0, 3),))
    for _ in range(2):
        result = refunc.functionalize(given, decompositions={aten.neg.default: first_three})
        assert_same_module(model, result, (torch.arange(-2.0, 3),))
        with pytest.raises(RuntimeError, match="holds only where"):
            result.module()(torch.ones(5))
    assert_same_module(model, given.run_decompositions(), (torch.ones(5),))


def test_a_guard_beside_a_size_that_a_decomposition_finds_in_the_data():
    def select(x, mask):
        return x[mask.nonzero().squeeze(1)] if x.shape[0] != 77 else x

    model = module(lambda self, x: x.masked_select(x > 0) * 2)
    given = torch.export.export(model, (torch.randn(6),), dynamic_shapes=({0: Dim.DYNAMIC},))
    result = refunc.run_decompositions(given, {aten.masked_select.default: select})
    assert_same_module(model, reloaded(result).run_decompositions(), (torch.randn(9),))
