"""ExportedPrograms: the signature, state, subgraphs, custom ops and dynamic sizes."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    assert_no_writes,
    assert_same_module,
    assert_surgical,
    check_export,
    module,
    ops,
    reloaded,
)
from torch import nn
from torch.export import Dim
from torch.export.experimental import _export_forward_backward

import refunc


def test_writes_go_into_the_signature():
    def forward(self, x):
        with torch.no_grad():
            self.weight.mul_(2)
        self.count.add_(1)
        return x.add_(self.count) * self.weight

    result = check_export(
        forward, (torch.ones(2),), buffers={"count": torch.zeros(2)}, weight=nn.Parameter(torch.ones(2))
    )
    assert [(spec.kind.name, spec.target) for spec in result.graph_signature.output_specs] == [
        ("PARAMETER_MUTATION", "weight"),
        ("BUFFER_MUTATION", "count"),
        ("USER_INPUT_MUTATION", "x"),
        ("USER_OUTPUT", None),
    ]


def test_names_meta_composites_and_ranges_survive():
    model = module(lambda self, x: self.linear(x).relu_().flatten(), linear=nn.Linear(3, 3))
    program = torch.export.export(model, (torch.ones(4, 3),), dynamic_shapes=({0: Dim("n", max=9)},))
    for node in program.graph.nodes:
        node.meta["mine"] = node.name
    text = str(program)
    result = refunc.functionalize(program)
    assert str(program) == text
    assert_surgical(program, result, views_stay=True)
    assert ops(result) == ["linear", "relu", "flatten"]
    assert result.range_constraints == program.range_constraints


def test_inplace_edits_the_program_given():
    program = torch.export.export(module(lambda self, x: x.add_(1) * 2), (torch.ones(2),))
    assert refunc.functionalize(program, inplace=True) is program
    assert_no_writes(program)
    assert program.module()(torch.ones(2)).tolist() == [4, 4]


def test_loaded_program_has_no_aliasing_in_its_values():
    def forward(self, x):
        self.whole.view(2, 2).t()[0].add_(x)
        return self.head * 2

    whole = torch.zeros(4)
    model = module(forward, {"whole": whole, "head": whole[:2]})
    result = refunc.functionalize(reloaded(torch.export.export(model, (torch.ones(2),))))
    assert_same_module(model, result, (torch.ones(2),), (torch.ones(2),))


def test_one_value_into_two_buffers():
    def forward(self, x):
        doubled = x * 2
        self.a.copy_(doubled), self.b.copy_(doubled)
        return doubled

    check_export(forward, (torch.randn(2),), buffers={"a": torch.zeros(2), "b": torch.zeros(2)})


def test_preserved_call_signature_follows_a_replaced_node():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True), nn.Linear(2, 2))
    program = torch.export.export(model, (torch.ones(2),), preserve_module_call_signature=("1",))
    torch.testing.assert_close(
        torch.export.unflatten(refunc.functionalize(program))(torch.ones(2)), model(torch.ones(2))
    )


def test_new_write_in_a_program_with_tokens_and_mutations():
    def forward(self, x):
        torch.ops.aten._print("step")
        self.total.add_(x)
        return x.sin()

    model = module(forward, {"total": torch.zeros(2)})
    program = torch.export.export(copy.deepcopy(model), (torch.ones(2),)).run_decompositions({})
    next(node for node in program.graph.nodes if "sin" in node.name).target = torch.ops.aten.sin_.default
    result = refunc.functionalize(program)
    assert [spec.kind.name for spec in result.graph_signature.output_specs] == [
        "TOKEN",
        "BUFFER_MUTATION",
        "USER_INPUT_MUTATION",
        "USER_OUTPUT",
    ]
    x = torch.ones(2)
    assert torch.equal(result.module()(x), x) and torch.equal(x, torch.ones(2).sin())


def test_joint_program():
    model, x = module(lambda self, x: F.silu(self.linear(x)).sum(), linear=nn.Linear(3, 3)), torch.randn(2, 3)
    joint = _export_forward_backward(torch.export.export(model, (x,)))
    result = refunc.functionalize(
        joint, decompositions={torch.ops.aten.sigmoid.default: lambda x: x.neg().exp_().add_(1).reciprocal_()}
    )
    assert "exp" in ops(result) and [s.kind for s in result.graph_signature.output_specs] == [
        s.kind for s in joint.graph_signature.output_specs
    ]
    torch.testing.assert_close(*(program.graph_module(*model.parameters(), x) for program in (result, joint)))


def test_buffers_that_overlap_stay_in_step():
    flat = torch.zeros(5)
    check_export(
        lambda self, x: self.a.add_(x) + self.b.mul_(2), (torch.randn(3),), buffers={"a": flat[:3], "b": flat[2:]}
    )


def test_user_inputs_that_alias_in_the_example():
    x = torch.randn(4)
    check_export(lambda self, a, b: a.add_(1).sum() + b.mul_(2), (x, x[1:]))


def recompiled(module):
    module.recompile()
    return module


USES_OF_THE_CODE = {
    "a call": lambda module: module,
    "a copy": copy.copy,
    "a deep copy": copy.deepcopy,
    "a pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "a symbolic trace": torch.fx.symbolic_trace,
    "Dynamo": lambda module: torch.compile(module, backend="eager", fullgraph=True),
    "Dynamo, as a child": lambda module: torch.compile(torch.nn.Sequential(module), backend="eager", fullgraph=True),
    "an export": lambda module: refunc.export(module, (torch.ones(3),)).module(),
    "torch's export": lambda module: torch.export.export(module, (torch.ones(3),)).module(),
    "a recompile": recompiled,
}


@pytest.mark.parametrize("use", USES_OF_THE_CODE)
def test_the_first_use_of_a_programs_graph_module_finds_its_code(use):
    x = torch.randn(3)
    program = refunc.export(torch.nn.Tanh(), (x,))
    torch.testing.assert_close(USES_OF_THE_CODE[use](program.graph_module)(x), (x.tanh(),))
    assert "aten.tanh" in program.graph_module.code


def test_a_programs_graph_module_shows_its_code_and_signature():
    first, second = (refunc.export(torch.nn.Tanh(), (torch.randn(3),)).graph_module for _ in range(2))
    assert "aten.tanh" in first.code
    assert len(inspect.signature(second.forward).parameters) == 1
