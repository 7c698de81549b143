"""torch's own examples for export and for higher-order ops, through every entry point that torch takes them through.

A share of them runs by default. With REFUNC_ALL_EXAMPLES=1 all do, which takes several minutes.
"""

import copy
import os
import zlib

import pytest
import torch
from oracle import assert_no_writes, run_aot
from torch._export.db.examples import all_examples
from torch._functorch.aot_autograd import aot_export_module
from torch.testing._internal.hop_db import hop_db
from torch.utils import _pytree as pytree

import refunc

pytestmark = pytest.mark.filterwarnings("ignore")
SHARE = 1 if os.environ.get("REFUNC_ALL_EXAMPLES") else 24


class Flat(torch.nn.Module):
    """An example as a function of its tensors, with a write to a view before and after it if asked."""

    def __init__(self, function, args, kwargs, writes):
        super().__init__()
        self.function, self.writes = function, writes
        leaves, self.spec = pytree.tree_flatten((args, kwargs))
        self.constants = [None if torch.is_tensor(leaf) else (leaf,) for leaf in leaves]
        self.inputs = lambda: tuple(leaf.detach().clone() for leaf in leaves if torch.is_tensor(leaf))

    def forward(self, *tensors):
        supply = iter([self.written(tensor) for tensor in tensors])
        args, kwargs = pytree.tree_unflatten(
            [constant[0] if constant else next(supply) for constant in self.constants], self.spec
        )
        results = pytree.tree_leaves(self.function(*args, **kwargs))
        return tuple(self.written(result, own=True) for result in results if isinstance(result, torch.Tensor))

    def written(self, tensor, own=False):
        if self.writes and tensor.is_floating_point():
            tensor = tensor if own else tensor.clone()
            tensor.unsqueeze(0)[0].mul_(0.5)
        return tensor


def of_export_db(case):
    return lambda: (copy.deepcopy(case.model), case.example_args, case.example_kwargs)


def of_hop_db(info):
    def build():
        sample = next(iter(info.sample_inputs("cpu", torch.float32, requires_grad=False)))
        first = sample.input if isinstance(sample.input, tuple) else (sample.input,)
        return info.op, (*first, *sample.args), sample.kwargs

    return build


EXAMPLES = {name: of_export_db(case) for name, case in all_examples().items()}
EXAMPLES |= {f"{info.name}-{info.variant_test_name}": of_hop_db(info) for info in hop_db}


def exported(model):
    try:
        return torch.export.export(model, model.inputs())
    except Exception:
        return torch.export.export(model, model.inputs(), strict=True)


def checked(graph, *_):
    assert_no_writes(graph)
    return graph


def export(model):
    try:
        torch.export.export(copy.deepcopy(model), model.inputs())
    except Exception:
        return refunc.export(model, model.inputs(), strict=True)
    return refunc.export(model, model.inputs())


def through_aot(function, model, check=lambda graph: graph):
    graph, signature = function(model, model.inputs(), trace_joint=False)
    return run_aot(check(graph), signature, model)


def verified(graph, _):
    refunc.verify(graph)
    return graph


# For each entry point, refunc's call and torch's.
ROUTES = {
    "functionalize": (
        lambda model: checked(refunc.functionalize(exported(model))).module(),
        lambda model: exported(model).run_decompositions({}).module(),
    ),
    "export": (
        lambda model: checked(export(model)).module(),
        lambda model: exported(model).run_decompositions({}).module(),
    ),
    "run_decompositions": (
        lambda model: checked(refunc.run_decompositions(exported(model))).module(),
        lambda model: exported(model).run_decompositions().module(),
    ),
    "reinplace": (
        lambda model: refunc.reinplace(refunc.run_decompositions(exported(model))).module(),
        lambda model: exported(model).run_decompositions().module(),
    ),
    "aot_export_module": (
        lambda model: through_aot(refunc.aot_export_module, model, checked),
        lambda model: through_aot(aot_export_module, model),
    ),
    "backend": (
        lambda model: torch.compile(model, backend=refunc.backend(verified)),
        lambda model: torch.compile(model, backend="aot_eager"),
    ),
}
CASES = [(name, route, writes) for name in EXAMPLES for route in ROUTES for writes in (False, True)]


def beside_eager(name, writes, lower):
    def build():
        torch.compiler.reset()
        torch.manual_seed(0)
        return Flat(*EXAMPLES[name](), writes)

    def results(model, run):
        torch.manual_seed(1)
        inputs = model.inputs()
        with torch.no_grad():
            return list(run(*inputs)), inputs

    eager = build()
    expected = results(eager, eager)
    model = build()
    return results(model, lower(model)), expected


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "route", "writes"), [c for c in CASES if zlib.crc32(repr(c).encode()) % SHARE == 0])
def test_example(name, route, writes):
    ours, torchs = ROUTES[route]
    try:
        results = beside_eager(name, writes, ours)
    except Exception:
        try:
            assert_close(*beside_eager(name, writes, torchs))
        except Exception as error:
            pytest.skip(f"torch's own call fails too: {type(error).__name__}")
        raise
    assert_close(*results)  # Whatever torch does.
