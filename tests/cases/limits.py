"""Selections with a limit on rank or on dtypes, and a check that a graph keeps to them."""

import operator

import torch
from oracle import aten, calls, tensors

TO_32_BITS = {torch.int64: torch.int32, torch.float64: torch.float32}
TO_HALF = {torch.float32: torch.float16}


def touched(node):
    return tensors([call.meta.get("val") for call in (node, *node.all_input_nodes)])


def core(node):
    return torch.Tag.core in getattr(node.target, "tags", ()) or isinstance(node.target, torch._ops.HigherOrderOperator)


def up_to_rank(rank, selects=core, only=None):
    """With `only`, the limit holds for those packets alone."""

    def is_legal(node):
        is_limited = only is None or getattr(node.target, "overloadpacket", None) in only
        return selects(node) and not (is_limited and any(tensor.dim() > rank for tensor in touched(node)))

    return is_legal


def assert_within(graph, selects, narrow=()):
    """A wide dtype may appear only in a cast of an input, or to an output."""
    for node in calls(graph):
        if node.target in (operator.getitem, aten.copy_.default) or not tensors(node.meta.get("val")):
            continue
        if any(tensor.dtype in narrow for tensor in touched(node)):
            assert node.target is aten._to_copy.default, node.format_node()
            is_wide = node.meta["val"].dtype in narrow
            assert all(user.op == "output" for user in node.users) if is_wide else node.args[0].op == "placeholder"
        else:
            assert selects(node), node.format_node()
