"""The copies that torch's real kernels need, and that no rule can know of from fake tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Node

from refunc.aliasing import assumptions, scan, strides
from refunc.aliasing.regions import inner_scopes
from refunc.ir.layout import Layout, described
from refunc.ir.nested import leaves
from refunc.ir.overlap import may_overlap_itself
from refunc.ir.scope import Scope
from refunc.ir.sizes import same
from refunc.legalize.calls import add_call, trial_node

aten = torch.ops.aten
_CONTIGUOUS = {"memory_format": torch.contiguous_format}


def copy_expanded_indices(scope: Scope) -> bool:
    """The copies may still have to be lowered."""
    modified = any([copy_expanded_indices(inner) for inner in inner_scopes(scope)])  # noqa: C419
    for node in list(scope.position):
        index = strides.int32_row_index(node)
        if index is not None and may_overlap_itself(layout := described(index.meta["val"])):
            copy = scope.fakes.materialize(layout.contiguous)
            node.replace_input_with(index, add_call(node, aten.clone.default, (index,), dict(_CONTIGUOUS), copy, node))
            modified = True
    return modified


def copy_before_unsure_views(scope: Scope, takes: Callable[[Node], bool]) -> bool:
    """A rule picks `view` by fake strides, though the kernel before it may give others."""
    unsure: set[Node] = set()
    views: list[Node] = []
    for node in scope.position:
        follows = not unsure.isdisjoint(node.all_input_nodes) and not unsure.isdisjoint(
            assumptions.stride_sources(node)
        )
        if follows and node.target is aten.view.default and _is_like_a_copy(scope.layout(node.all_input_nodes[0])):
            views.append(node)
        elif follows or _may_be_permuted(scope, node):
            unsure.add(node)
    if not views or len(scan.suspects(scope.module).writes) > len(scan.write_backs(scope.module)):
        return False  # A copy would stand between a write and its readers.
    modified = False
    for view in views:
        source = view.all_input_nodes[0]
        copy = scope.fakes.materialize(scope.layout(source).contiguous)
        if takes(trial_node(aten.clone.default, (source.meta["val"],), _CONTIGUOUS, copy)):
            view.update_arg(0, add_call(view, aten.clone.default, (source,), dict(_CONTIGUOUS), copy, view))
            modified = True
    return modified


def _is_like_a_copy(layout: Layout) -> bool:
    return layout.is_contiguous and same(layout.offset, 0)


def _may_be_permuted(scope: Scope, node: Node) -> bool:
    """Operands that are only sliced or expanded give a contiguous result either way."""
    if not strides.has_doubtful_strides(node, scope.info):
        return False
    return not all(layout.dense.is_contiguous for layout in leaves(list(map(scope.info, node.all_input_nodes)), Layout))
