"""What every alias holds at the current point of the rewrite."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node

from refunc.aliasing.regions import aliases_of
from refunc.aliasing.storage import Alias, Storage
from refunc.ir import emit
from refunc.ir.draft import Draft, get_attr
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope
from refunc.ir.value import Value
from refunc.ops import subgraphs
from refunc.removal.contents import Contents
from refunc.removal.plan import Plan, Result, Visit

aten = torch.ops.aten


class Environment:
    def __init__(self, scope: Scope, plan: Plan) -> None:
        self.scope, self.plan = scope, plan
        self.draft = Draft(scope)
        self.draft.spare |= plan.views
        self.draft.aliased = plan.aliases
        self.draft.needs_grad = _nodes_needing_grad(scope, plan)
        self.followed: dict[Storage, Contents] = {}  # Until its first write, a storage is left as it is.
        self.results: dict[Node, list[Any]] = {}
        self.written_inputs = {
            scope.inputs[root.node].allocation for s in plan.storages if s.external for root in s.written if root.node
        }

    def contents(self, storage: Storage) -> Contents:
        if storage not in self.followed:
            self.begin(storage, [self.root_value(root) for root in storage.roots])
        return self.followed[storage]

    def begin(self, storage: Storage, values: list[Value]) -> None:
        """Start following a storage whose roots hold these values."""
        base = storage.base
        if base.node is not None:
            self.followed[storage] = Contents(self.draft, storage, values[storage.roots.index(base)])
            return
        options = {"dtype": base.layout.dtype, "device": base.layout.device}
        flat = self.draft.call(aten.full.default, (list(base.layout.size), 0), options, base.layout)
        contents = self.followed[storage] = Contents(self.draft, storage, flat)
        for root, value in zip(storage.roots, values):
            if not root.layout.empty:
                contents.write(root, value, self.draft.origin)
        contents.tracked = False

    def root_value(self, root: Alias) -> Value:
        node, draft = root.node, self.draft
        assert node is not None
        if root.index is not None:
            early = root.picker is not None and self.scope.position[root.picker] <= draft.now
            return draft.item(draft.existing(node), root.index, root.picker if early else None)
        if node.op == "get_attr" and self.scope.position[node] > draft.now:
            return draft.fetch(str(node.target), root.layout)
        return draft.existing(node)

    def untouched(self, binding: Any) -> bool:
        if type(binding) is Alias:
            return binding.storage not in self.followed
        return not any(
            type(each) is Result or each.storage in self.followed for each in leaves(binding, (Alias, Result))
        )

    def value(self, node: Node, binding: Any, how: Any = Contents.read) -> Any:
        """What the argument `node` holds now, where `how` reads one alias from its contents."""
        if type(binding) is Alias and binding.storage in self.followed:
            return how(self.followed[binding.storage], binding)
        if binding is None or self.untouched(binding):
            return self.draft.unchanged(node)

        def element(each: Any) -> Any:
            if type(each) is Result:
                return self.results[each.write][each.index]
            return each and how(self.contents(each.storage), each)

        return mapped(element, binding)

    def allocations_of(self, value: Value) -> set[Hashable]:
        """The allocations that a value may lie in."""
        owner = value.owner
        while owner.base is not None:
            owner = owner.base
        if owner.node is not None:
            return aliases_of(self.scope).allocations(owner.node)
        if owner.target is get_attr:
            return {
                placement.allocation for node, placement in self.scope.inputs.items() if node.target == owner.args[0]
            }
        return {owner}

    def safe_to_save(self, value: Any) -> Any:
        """A copy, if backward may need the value and the write-back to an input would spoil it."""
        if type(value) is not Value or self.written_inputs.isdisjoint(self.allocations_of(value)):
            return value
        return emit.copy(self.draft, value, value.layout.dense)


def _nodes_needing_grad(scope: Scope, plan: Plan) -> set[Node]:
    """Every node that a gradient may flow into, erring on the side of too many."""
    writes = {visit.node: visit for visit in plan.visits if visit.writes}
    nodes: set[Any] = set(scope.grad_inputs)
    if not nodes and scope.initial_mode.grad and any(_is_hidden_from_autograd(scope, each) for each in writes.values()):
        nodes = set(scope.graph.find_nodes(op="placeholder"))  # Such a write is there for gradients' sake.
    if not nodes:
        return nodes
    storages: set[Storage] = set()
    for node in scope.position:
        if node.target is aten.detach.default or not subgraphs.tracks_grad(scope, node):
            viewed = aliases_of(scope).sources(node) if node.target is not aten.detach.default else ()
            reached = node in plan.aliases and not nodes.isdisjoint(viewed)
        else:
            reached = any(
                each in nodes
                or (storages and any(a.storage in storages for a in leaves(plan.aliases.get(each), Alias)))
                for each in node.all_input_nodes
            )
        if reached:
            nodes.add(node)
            if node in writes:
                storages.update(alias.storage for alias in writes[node].targets.values())
    return nodes


def _is_hidden_from_autograd(scope: Scope, write: Visit) -> bool:
    """Whether it changes an intermediate tensor through a detach, or under no_grad."""
    for alias in write.targets.values():
        if alias.detached or scope.modes.switches or subgraphs.name_of(write.node):
            unseen = alias.detached or not subgraphs.tracks_grad(scope, write.node)
            if unseen and not alias.storage.external:
                return True
    return False
