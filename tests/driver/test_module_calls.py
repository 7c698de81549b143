"""Preserved call signatures: `unflatten` builds the submodules from them, so a stale name is a wrong answer."""

import copy
import warnings

import pytest
import torch
from oracle import aten, module, reloaded

import refunc

pytestmark = pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")


def fills_a_row(self, x):
    y = x.sin()
    y[0] = x[1]
    return y


def updates_a_slice_of_its_state(self, x):
    self.state[1] += x[0]
    return self.state * x


def calls_another_twice(self, x):
    y = self.inner(x)
    y[1].neg_()
    return self.inner(y)


def writes_before(self, x):
    y = x * 1
    y[2] = 5
    return self.sub(y), y


def writes_after(self, x):
    y = self.sub(x * 1)
    first = y[0] * 3
    y[1].add_(1)
    return y, first


def without_gradients(self, x):
    with torch.no_grad():
        return self.sub(x * 1)


SUBMODULES = {
    "row": fills_a_row,
    "argument": lambda self, x: x.mul_(2).cos(),
    "state": lambda self, x: self.state.add_(x) * 2,
    "slice of state": updates_a_slice_of_its_state,
    "nested": calls_another_twice,
}
CALLERS = {"before": writes_before, "after": writes_after, "state": lambda self, x: self.sub(x * 1) + self.sub.state[1]}
STEPS = {
    "functionalize": refunc.functionalize,
    "lower": refunc.run_decompositions,
    "there and back": lambda program: refunc.reinplace(refunc.functionalize(program)),
}


def exported(caller, submodule, **options):
    model = module(caller, sub=module(submodule, {"state": torch.ones(3, 4)}, inner=module(fills_a_row)))
    names = ("sub", "sub.inner") if submodule is calls_another_twice else ("sub",)
    example = (torch.randn(3, 4),)
    return model, torch.export.export(copy.deepcopy(model), example, preserve_module_call_signature=names, **options)


def preserved(program):
    return [entry.fqn for entry in program.module_call_graph if entry.signature]


def assert_unflattens(model, program):
    unflattened = torch.export.unflatten(program)
    for x in torch.randn(3, 3, 4):
        torch.testing.assert_close(unflattened(x), model(x))


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("submodule", SUBMODULES)
def test_a_signature_names_the_values_at_the_call(submodule, caller, step):
    model, program = exported(CALLERS[caller], SUBMODULES[submodule])
    before = repr(program.module_call_graph)
    result = STEPS[step](program)
    assert preserved(result) == preserved(program) and repr(program.module_call_graph) == before
    assert_unflattens(model, result)


def test_state_passes_from_one_call_to_the_next():
    model, program = exported(lambda self, x: self.sub(self.sub(x)), SUBMODULES["state"])
    result = refunc.functionalize(reloaded(program))
    assert preserved(result) == ["", "sub", "sub@1"]
    assert_unflattens(model, result)


def test_a_signature_that_cannot_hold_is_dropped_with_a_warning():
    model, program = exported(lambda self, x: (self.sub(y := x * 1), y[0] + 1), lambda self, x: x[0].mul_(2).cos())
    with pytest.warns(refunc.RefuncWarning, match="signature of `sub` is not preserved"):
        result = refunc.functionalize(program)
    assert preserved(result) == [""]
    assert_unflattens(model, result)


def test_dynamic_sizes_do_not_count_as_crossing():
    def reshapes(self, x):
        return fills_a_row(self, x).reshape(x.shape[0] * 2, 2)

    sizes = ({0: torch.export.Dim.AUTO},)
    model, program = exported(lambda self, x: self.sub(x.view(x.shape[0], 4)), reshapes, dynamic_shapes=sizes)
    with warnings.catch_warnings():
        warnings.simplefilter("error", refunc.RefuncWarning)
        result = refunc.run_decompositions(program)
    torch.testing.assert_close(torch.export.unflatten(result)(x := torch.randn(5, 4)), model(x))


def test_a_call_inside_a_region():
    model, program = exported(without_gradients, fills_a_row)
    assert preserved(refunc.functionalize(program)) == ["", "sub"]
    with pytest.warns(refunc.RefuncWarning, match="signature of `sub` is not preserved"):
        result = refunc.run_decompositions(program)
    assert "tracepoint" in program.graph_module.print_readable(False) and "tracepoint" not in str(result.graph)
    assert_unflattens(model, result)


def inverts(self, x):
    aten._print("inverting")
    return x[:, :3].add(9 * torch.eye(3)).inverse()


@pytest.mark.parametrize("step", STEPS)
def test_a_call_with_effects(step):
    model, program = exported(writes_after, lambda self, x: inverts(self, self.state.add_(x)))
    assert_unflattens(model, STEPS[step](program))


def test_names_follow_the_calls_that_lose_their_tokens():
    _, program = exported(lambda self, x: self.sub(x), lambda self, x: inverts(self, self.state.add_(x)))
    with_tokens = program.run_decompositions({})
    assert with_tokens.graph_signature.input_tokens
    result = reloaded(refunc.reinplace(with_tokens))
    names = {node.name for node in result.graph.nodes}
    assert all(spec.name in names for spec in result.module_call_graph[1].signature.outputs)
