"""The oracle of the way back: two calls, with the first one's outputs looked at after the second."""

import torch
from oracle import calls, copies, long_strides, ops, sharing, tensors, whole_storage
from torch.utils import _pytree as pytree

import refunc

COPIES = {"clone", "copy", "copy_", "_to_copy", "cat", "stack", "index_put", "auto_functionalized_v2"}
COPIES |= {"select_scatter", "slice_scatter", "diagonal_scatter", "as_strided_scatter"}


def count_copies(graph):
    return sum(name in COPIES for name in ops(graph))


def two_calls(fn, args):
    args = copies(args)
    torch.manual_seed(7)
    with torch.no_grad():
        return pytree.tree_leaves([fn(*args), fn(*args)]), args


def assert_same_calls(reference, candidate, args, **tolerance):
    expected, actual = two_calls(reference, args), two_calls(candidate, args)
    close = {"equal_nan": True, **tolerance}
    torch.testing.assert_close(actual[0], expected[0], **close)
    assert list(map(long_strides, tensors(actual))) == list(map(long_strides, tensors(expected)))
    torch.testing.assert_close(*(list(map(whole_storage, tensors(run[1]))) for run in (actual, expected)), **close)
    assert sharing(actual) == sharing(expected)


def assert_true_values(graph, args):
    """Each node's fake value has the shape and the strides of the real one."""

    class Checker(torch.fx.Interpreter):
        def run_node(self, node):
            real = super().run_node(node)
            if node.op == "call_function" and (node.is_impure() or node.name not in made):
                for fake, tensor in zip(tensors(node.meta["val"]), tensors(real), strict=True):
                    assert (fake.shape, long_strides(fake)) == (tensor.shape, long_strides(tensor)), node
            return real

    made = {node.name for node in calls(graph) if not getattr(node.target, "is_view", False)}
    Checker(graph).run(*copies(args))


def check_back(reference, functional, args, *, true_values=False, **tolerance):
    """Put the writes back into a GraphModule, and hold the result against `reference`. Returns the result."""
    code, before = functional.code, {node.name: node for node in functional.graph.nodes}
    back = refunc.reinplace(functional)
    assert functional.code == code == functional.graph.python_code("self").src
    back.graph.lint()
    for node in back.graph.nodes:
        if node.name in before:
            assert node.target == before[node.name].target
        else:
            assert node.users or node.is_impure(), f"{node.name} is dead"
    assert_same_calls(reference, back, args, **tolerance)
    if true_values:
        assert_true_values(back, args)
    return back
