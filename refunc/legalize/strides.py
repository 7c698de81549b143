"""Which strides matter once a graph is meant for a runtime.

A backend without `clone` has no strides, and its `view` only gives the same elements a new shape. In torch, such a
`view` may fail.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing import stride_readers
from refunc.errors import FakeRunError
from refunc.ir import emit
from refunc.ir.layout import Info, Layout, key_of
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ir.sizes import Int, same, same_shape
from refunc.ops import subgraphs, traits
from refunc.ops.traits import Trait

aten = torch.ops.aten
VIEWS = (aten.view.default, aten._unsafe_view.default, aten.view_as.default)


@functools.cache
def _takes_any_strides(op: OpOverload) -> bool:
    if traits.has(op, Trait.REQUIRES_STRIDES):
        return False
    is_general = op.is_view or _torch.is_composite(op) or traits.has(op, Trait.SIZE_QUERY) or op in VIEWS
    tags = (torch.Tag.core, torch.Tag.pointwise, torch.Tag.view_copy, torch.Tag.reduction)
    return is_general or op is aten.copy_.default or any(tag in op.tags for tag in tags)


def _reads_strides(scope: Scope, node: Node, view_needs_them: Callable[[Node], bool]) -> bool:
    if node.op == "output":
        return scope.is_subgraph  # Branches and iterations have to agree.
    op = _torch.aten_op(node.target)
    if op is None:
        picks = node.target is operator.getitem and not isinstance(scope.info(node.all_input_nodes[0]), Layout)
        return not (picks or _torch.is_tracepoint(node))
    if op in VIEWS:
        return view_needs_them(node) and _merges(scope.layout(node.all_input_nodes[0]), scope.layout(node))
    if op is aten._assert_tensor_metadata.default:
        return node.kwargs.get("stride", node.args[2] if len(node.args) > 2 else None) is not None
    return stride_readers.minds_strides(node) or not _takes_any_strides(op) or "unbacked_bindings" in node.meta


def _merges(parent: Layout, view: Layout) -> bool:
    return not same_shape(*([n for n in each.size if not same(n, 1)] for each in (parent, view)))


def _sets_strides(node: Node) -> bool:
    formats = leaves((node.args, node.kwargs), torch.memory_format)
    return (traits.has(node, Trait.CONTIGUOUS_RESULT) and traits.has(node, Trait.FIXED_STRIDES)) or (
        node.target in (aten.clone.default, aten._to_copy.default) and torch.contiguous_format in formats
    )


def pinned_nodes(scope: Scope, view_needs_them: Callable[[Node], bool]) -> set[Node]:
    """The nodes whose strides a later call may depend on."""
    pinned: set[Node] = set()
    for node in reversed(scope.graph.nodes):
        if (node in pinned and not _sets_strides(node)) or (
            node.all_input_nodes and _reads_strides(scope, node, view_needs_them)
        ):
            pinned.update(each for each in node.all_input_nodes if leaves(scope.info(each), Layout))
    return pinned


def view_of(scope: Scope, parent: Layout, size: tuple[Int, ...]) -> Layout | None:
    """None if torch has no such view of these strides."""
    if parent.is_contiguous:
        return parent.at(size, parent.fresh(size).stride, parent.offset)
    key = view_of, parent, key_of(size)
    if key not in scope.fakes.cache:
        scope.fakes.cache[key] = emit.view_layout(scope, aten.view.default, parent, list(size))
    return scope.fakes.cache[key]


def result_of(scope: Scope, node: Node, info: Callable[[Node], Info]) -> Info:
    """What the call gives for arguments of these layouts. None if torch rejects them."""
    op, parent, own = _torch.aten_op(node.target), info(node.all_input_nodes[0]), info(node)
    if op is None:
        return parent[node.args[1]] if node.target is operator.getitem else None  # type: ignore[index]
    if op in VIEWS and isinstance(parent, Layout) and isinstance(own, Layout):
        return view_of(scope, parent, own.size)
    try:
        return scope.fakes.infer(op, *_torch.map_nodes((node.args, node.kwargs), info)).result
    except FakeRunError:
        return None


def impossible_views(module: GraphModule) -> list[Node]:
    """The views that only a backend without strides can take."""
    found: list[Node] = []
    for each in subgraphs.all_modules(module):
        scope = Scope(each)
        views = (node for op in VIEWS for node in each.graph.find_nodes(op="call_function", target=op))
        found += (node for node in views if "val" in node.meta and result_of(scope, node, scope.info) is None)
    return found
