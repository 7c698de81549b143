"""One test for each workaround: torch still has the fault, or the error text, that it is for.

When one fails on a new release, mark it with `until`. Once it runs on none, delete what its docstring names.
"""

import copy
import pathlib
import re

import pytest
import torch
from oracle import aten, module, ops, reloaded
from torch import nn
from torch.export import Dim, export

from refunc import _torch

X = torch.arange(6.0).view(2, 3)


def until(version):
    return pytest.mark.skipif(torch.__version__ >= version, reason=f"torch {version} has mended it")


def retraced(forward, *args, table=None, **buffers):
    return export(module(forward, buffers), args).run_decompositions({} if table is None else table)


def differs(forward, *args):
    results = []
    for run in (module(forward), retraced(forward, *args).module()):
        torch.manual_seed(0)
        given = copy.deepcopy(args)
        results.append([run(*given), *(tensor._base if tensor._is_view() else tensor for tensor in given)])
    return not all(map(torch.equal, *results))


def test_a_decomposition_that_writes_stops_torch():
    """All of refunc."""
    with pytest.raises(AssertionError):
        retraced(lambda self, x: aten.silu(x), X, table={aten.silu.default: lambda x: x.sigmoid().mul_(x)})


def then(write):
    return lambda self, x: (write(y := x + 1), y)[1]


@pytest.mark.parametrize(
    "forward",
    [
        then(lambda y: y.unfold(1, 1, 2).add_(1)),
        then(lambda y: y[:1].expand(2, 3).fill_(2)),
        then(lambda y: y.t().bernoulli_(0.5).normal_()),
        then(lambda y: torch._foreach_add_([y, y], 1)),
    ],
    ids=["unfold", "expand", "random", "overlap"],
)
def test_functionalization_is_silently_wrong(forward):
    """The matching line of `fallback/torch_faults`."""
    assert differs(forward, X)


def test_a_retrace_drops_an_unread_random_op():
    """`dead_code.lost_to_torch`, for a retrace."""
    assert "rand" not in ops(retraced(lambda self, x: (torch.rand(2), x + 1)[1], X))


def test_write_backs_are_done_in_turn():
    """`gate._writes_back_in_turn`."""

    def forward(self, x):
        self.b.copy_(self.a)
        return self.a.add_(x) + 0

    lowered = retraced(forward, X, a=torch.zeros(2, 3), b=torch.ones(2, 3)).module()
    lowered(X)
    assert lowered.b.any()


def test_a_retrace_forgets_no_grad():
    """`fallback/no_grad`."""
    assert retraced(lambda self, x: torch.no_grad()(torch.sin)(x), X).module()(X.clone().requires_grad_()).requires_grad


def test_an_inactive_dropout_is_taken_for_a_copy():
    """`fallback/dropout_fix`, `_torch.COPIES_FOR_INACTIVE_DROPOUT` and `Trait.DROPOUT`."""
    program = export(module(lambda self, x: torch.dropout(x[:, :2], 0.5, False)), (X,))
    assert program.graph.output_node().args[0][0].meta["val"].is_contiguous() == _torch.COPIES_FOR_INACTIVE_DROPOUT


@until("2.14")
def test_a_constant_of_a_decomposition_is_lost():
    """`fragments._constant`."""
    with pytest.raises(Exception, match=r"lifted_tensor|constant"):
        table = {aten.sin.default: lambda x: x * aten.lift_fresh_copy(CONSTANT)}
        retraced(lambda self, x: x.sin(), X, table=table).module()(X)


CONSTANT = torch.ones(3)


@until("2.16")
def test_an_expanded_index_in_int32_is_misread():
    """`aliasing/strides.int32_row_index`."""
    with pytest.raises(RuntimeError, match="expected scalar type Long"):
        torch.zeros(4, 16).scatter_add(0, torch.arange(4).int()[:, None].expand(4, 16), torch.ones(4, 16))


def test_export_performs_a_write_to_a_plain_tensor():
    """`driver/early_writes`, and the backups of `fallback/call_monitor`."""
    model = module(lambda self, x: x + self.count.add_(1), count=torch.zeros(()))
    export(model, (X,))
    assert model.count == 1


def test_export_forgets_an_assignment_to_data():
    """`tracing/functions.check_call`."""

    def forward(self, x):
        self.last.data = x + 1
        return x * 2

    lowered = export(module(forward, {"last": torch.zeros(2, 3)}), (X,)).module()
    lowered(X)
    assert not lowered.last.any()


def test_a_uniform_with_no_bound_cannot_be_loaded():
    """Half of `exported_program._make_loadable`."""
    program = export(module(lambda self, x: aten.uniform.default(x, to=2.0)), (X,))
    (node,) = program.graph.find_nodes(op="call_function", target=aten.uniform.default)
    node.args = node.args[:1]
    with pytest.raises(Exception, match=r"from|deserializ"):
        reloaded(program)


@until("2.15")
def test_a_region_with_no_result_cannot_be_loaded():
    """The other half."""
    with pytest.raises(Exception, match="missing val"):
        reloaded(export(module(then(torch.no_grad()(lambda y: y[0].add_(1)))), (X,)))


def test_a_size_of_1_passes_the_guards():
    """`aliasing/size_one`, and the wider ranges of `_torch.always_holds`."""
    program = export(module(lambda self, x: x.squeeze(0)), (X,), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert program.module()(X[:1]).shape == (3,)


def test_loading_forgets_which_values_share_storage():
    """Asking each op again in `aliasing/links`."""
    x, row = (node.meta["val"] for node in list(reloaded(export(module(lambda self, x: x[0]), (X,))).graph.nodes)[:2])
    assert _torch.storage_id(x) != _torch.storage_id(row)


def test_copy_has_no_derivative():
    """The decompositions for `copy` and `fill` in `decompose/defaults`."""
    with pytest.raises(RuntimeError, match=r"not implemented"):
        aten.copy(X, X.clone().requires_grad_()).sum().backward()


def test_copying_a_graph_renames_input():
    """`_torch.copy_graph`."""
    graph = export(nn.Tanh(), (X,)).graph
    assert next(iter(graph.nodes)).name == "input" != next(iter(copy.deepcopy(graph).nodes)).name


def test_the_error_texts_are_still_torchs():
    """The matching member of `_torch.AotLimit`, or `_torch.lost_a_tensor`."""
    root = pathlib.Path(torch.__file__).parent
    folders = "_functorch", "_library", "_subclasses", "autograd", "export", "fx"
    files = (path for folder in folders for path in (root / folder).rglob("*.py"))
    source = re.sub(r'"\s+f?"', "", "".join(path.read_text(encoding="utf-8") for path in files))
    texts = [
        *(text for limit in _torch.AotLimit for text in limit.value),
        "fake tensor in the exported program constant",
    ]
    kernels = [
        path.read_bytes()
        for path in (root / "lib").glob("*")
        if re.match(r"lib(c10|torch_cpu|torch_python)\.", path.name)
    ]
    assert [
        text for text in texts if text not in source and not any(text.encode() in kernel for kernel in kernels)
    ] == []
