"""Removing dropout that does nothing, so that patterns match."""

from __future__ import annotations

import torch
from torch.fx import Node
from torch.fx.passes.infra.pass_base import PassResult

from refunc import _torch
from refunc.aliasing import strides
from refunc.aliasing.regions import inner_scopes
from refunc.driver.workspace import Workspace
from refunc.ir.scope import Scope
from refunc.ops import effects, subgraphs
from refunc.simplify.consumers import unshared

from .base import GraphPass, Subject, on_copy

aten = torch.ops.aten


class RemoveInferenceDropout(GraphPass):
    """Remove every dropout with `p=0` or `train=False`, and the `clone` that tracing leaves for one.

    It never changes aliasing. A clone stays if it or its source is written, if a user depends on its
    strides, or if an output would come to share storage with an input or with another output.
    """

    def call(self, graph: Subject) -> PassResult:
        return on_copy(graph, _remove)


def _remove(space: Workspace) -> bool:
    nodes = [node for module in subgraphs.all_modules(space.module) for node in module.graph.nodes]
    inactive, has_copies = list(filter(_returns_its_input, nodes)), any(map(_is_dropout_copy, nodes))
    for node in inactive:
        _bypass(node, node.all_input_nodes[0])
    return (has_copies and _remove_copies(space.with_values().scope())) or bool(inactive)


def _bypass(node: Node, source: Node) -> None:
    node.replace_all_uses_with(source)
    node.graph.erase_node(node)


def _returns_its_input(node: Node) -> bool:
    if node.op == "call_module":
        module = effects.attribute_of(node)
        is_dropout = type(module).__module__ == torch.nn.Dropout.__module__ and not _torch.has_hooks(module)
        return bool(is_dropout and (not module.training or module.p == 0))
    return node.op == "call_function" and effects.is_inactive_dropout(node.target, node.args, node.kwargs)


def _is_dropout_copy(node: Node) -> bool:
    op = _torch.aten_op(node.target)
    if op is aten.native_dropout.default:
        mask_unused = all(user.op != "output" and (user.args[1] == 0 or not user.users) for user in node.users)
        return mask_unused and effects.is_inactive_dropout(aten.dropout.default, node.args, node.kwargs)
    return op is not None and op.overloadpacket.__name__ in ("clone", "_clone_dim_order") and _came_from_dropout(node)


def _came_from_dropout(node: Node) -> bool:
    """Whether a clone's provenance names dropout. One with no provenance at all may be dropout's too."""
    hints = [str(node.meta.get("original_aten") or ""), str(node.meta.get("torch_fn") or "")]
    hints += [str(source) for _, source in node.meta.get("source_fn_stack", [])[-1:]]
    pending = list(node.meta.get("from_node", ()))
    for source in pending:
        hints.append(str(source.target))
        pending += source.from_node
    if any("dropout" in hint.lower() for hint in hints):
        return True
    return not (
        node.meta.get("torch_fn") or node.meta.get("from_node") or node.meta.get("source_fn_stack") or node.kwargs
    )


def _remove_copies(scope: Scope) -> bool:
    inside = [_remove_copies(inner) for inner in inner_scopes(scope)]
    candidates = {}
    for node in filter(_is_dropout_copy, scope.graph.nodes):
        has_mask = isinstance(scope.info(node), list | tuple)
        copies = [user for user in node.users if user.args[1] == 0] if has_mask else [node]
        if all(_strides_allow(scope, copy, node.all_input_nodes[0]) for copy in copies):
            candidates[node] = copies
    removals = unshared(scope, candidates, lambda node: True)
    for node in removals:
        for pick in [*node.users] if isinstance(scope.info(node), list | tuple) else []:
            _bypass(pick, node.all_input_nodes[0])
        _bypass(node, node.all_input_nodes[0])
    return bool(removals) or any(inside)


def _strides_allow(scope: Scope, copy: Node, source: Node) -> bool:
    actual, expected = scope.layout(source), scope.layout(copy)
    if actual.same_strides(expected) and actual.bits == expected.bits:
        return not strides.has_storage_reader(scope, copy)
    return all(strides.tolerates(scope, user, {copy: actual}) for user in copy.users)
