"""Removing dropout that does nothing, so that patterns match."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import torch
from torch.fx import Node
from torch.fx.passes.infra.pass_base import PassResult

from refunc import _torch
from refunc.aliasing import scan, stride_readers
from refunc.aliasing.regions import aliases_of, inner_scopes
from refunc.driver.workspace import Workspace
from refunc.ir.scope import Scope
from refunc.ops import effects, subgraphs

from .base import GraphPass, Subject, on_copy

aten = torch.ops.aten
_STEMS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_FUNCTIONS = {getattr(torch, stem + suffix) for stem in _STEMS for suffix in ("", "_")}
_FUNCTIONS |= {getattr(aten, stem + suffix) for stem in _STEMS for suffix in ("", "_")}
# For each function of torch.nn.functional, its default for `training`.
_FUNCTIONAL = {getattr(torch.nn.functional, f"dropout{rank}"): True for rank in ("", "1d", "2d", "3d")}
_FUNCTIONAL |= {torch.nn.functional.alpha_dropout: False, torch.nn.functional.feature_alpha_dropout: False}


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


def _is_inactive(node: Node, default_training: bool | None = None) -> bool:
    named = dict(zip(("input", "p", "train"), node.args)) | dict(node.kwargs)
    return bool(named.get("p") == 0) or named.get("train", named.get("training", default_training)) is False


def _returns_its_input(node: Node) -> bool:
    if node.op == "call_module":
        module = effects.attribute_of(node)
        is_dropout = type(module).__module__ == torch.nn.Dropout.__module__ and not _torch.has_hooks(module)
        return bool(is_dropout and (not module.training or module.p == 0))
    op = _torch.aten_op(node.target)
    if node.op != "call_function" or (op.overloadpacket if op else node.target) not in (*_FUNCTIONS, *_FUNCTIONAL):
        return False
    return _is_inactive(node, _FUNCTIONAL.get(node.target))


def _is_dropout_copy(node: Node) -> bool:
    op = _torch.aten_op(node.target)
    if op is aten.native_dropout.default:
        mask_unused = all(user.op != "output" and (user.args[1] == 0 or not user.users) for user in node.users)
        return mask_unused and _is_inactive(node)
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
    found = scan.suspects(scope.module)
    inside = [_remove_copies(inner) for inner in inner_scopes(scope)]

    def allocations(nodes: Iterable[Node]) -> set[Hashable]:
        return {allocation for node in nodes for allocation in aliases_of(scope).allocations(node)}

    # A final copy into an input comes after every read, so it matters only to what is returned.
    writes = set(found.writes + found.higher_order) - set(scan.write_backs(scope.module))
    targets = [target for write in writes for target in aliases_of(scope).written(write)]
    targets += [
        each
        for node in found.others
        if effects.looks_like_write(node) or effects.kind_of(node) is effects.Kind.UNKNOWN
        for each in node.all_input_nodes
    ]
    written = allocations(targets)
    visible = allocations([*scope.inputs, *scope.graph.output_node().all_input_nodes])
    merged: dict[Hashable, set[Hashable]] = {}
    removals = []
    for node in filter(_is_dropout_copy, scope.graph.nodes):
        source = node.all_input_nodes[0]
        copies = (
            [user for user in node.users if user.args[1] == 0] if isinstance(scope.info(node), list | tuple) else [node]
        )
        behind = set().union(*(merged.get(allocation, {allocation}) for allocation in allocations([source])))
        escapes = any(aliases_of(scope).escapes(each) for each in copies)
        if written & (behind | allocations(copies)) or (escapes and behind & visible):
            continue
        if all(_strides_allow(scope, each, source) for each in copies):
            visible |= behind if escapes else set()
            merged.update(dict.fromkeys(allocations(copies), behind))
            removals.append(node)
    for node in removals:
        for each in [*node.users] if isinstance(scope.info(node), list | tuple) else []:
            _bypass(each, node.all_input_nodes[0])
        _bypass(node, node.all_input_nodes[0])
    return bool(removals) or any(inside)


def _strides_allow(scope: Scope, copy: Node, source: Node) -> bool:
    actual, expected = scope.layout(source), scope.layout(copy)
    if actual.same_strides(expected) and actual.bits == expected.bits:
        return not stride_readers.has_storage_reader(scope, copy)
    return all(stride_readers.tolerates(scope, user, {copy: actual}) for user in copy.users)
