"""What every alias holds at the current point of the rewrite."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node

from refunc.aliasing import links as sharing
from refunc.aliasing.storage import Alias, Storage
from refunc.ir import emit
from refunc.ir.draft import Stage, Value
from refunc.ir.layout import leaves, mapped
from refunc.ir.scope import Scope
from refunc.ops import subgraphs
from refunc.removal.contents import Memory
from refunc.removal.plan import Plan, Result, Visit

aten = torch.ops.aten


class State:
    def __init__(self, scope: Scope, plan: Plan) -> None:
        self.scope, self.plan = scope, plan
        self.stage = Stage(scope)
        self.stage.spare |= plan.views
        self.stage.aliased = plan.aliases
        self.stage.needs_grad = _nodes_needing_grad(scope, plan)
        self.memories: dict[Storage, Memory] = {}  # Until its first write, a storage is left as it is.
        self.results: dict[Node, list[Any]] = {}
        self.written_inputs = {
            scope.inputs[root.node].memory for s in plan.storages if s.external for root in s.written if root.node
        }

    def memory(self, storage: Storage) -> Memory:
        if storage not in self.memories:
            self.begin(storage, [self.root_value(root) for root in storage.roots])
        return self.memories[storage]

    def begin(self, storage: Storage, values: list[Value]) -> None:
        """Start following a storage whose roots hold these values."""
        base = storage.base
        if base.node is not None:
            self.memories[storage] = Memory(self.stage, storage, values[storage.roots.index(base)])
            return
        options = {"dtype": base.layout.dtype, "device": base.layout.device}
        flat = self.stage.call(aten.full.default, (list(base.layout.size), 0), options, base.layout)
        memory = self.memories[storage] = Memory(self.stage, storage, flat)
        for root, value in zip(storage.roots, values):
            if not root.layout.empty:
                memory.write(root, value, self.stage.origin)
        memory.tracked = False

    def root_value(self, root: Alias) -> Value:
        node, stage = root.node, self.stage
        assert node is not None
        if root.index is not None:
            early = root.picker is not None and self.scope.position[root.picker] <= stage.now
            return stage.item(stage.existing(node), root.index, root.picker if early else None)
        if node.op == "get_attr" and self.scope.position[node] > stage.now:
            return stage.fetch(str(node.target), root.layout)
        return stage.existing(node)

    def untouched(self, binding: Any) -> bool:
        if type(binding) is Alias:
            return binding.storage not in self.memories
        return not any(
            type(each) is Result or each.storage in self.memories for each in leaves(binding, (Alias, Result))
        )

    def value(self, node: Node, binding: Any, how: Any = Memory.read) -> Any:
        """What the argument `node` holds now, where `how` reads one alias from its memory."""
        if type(binding) is Alias and binding.storage in self.memories:
            return how(self.memories[binding.storage], binding)
        if binding is None or self.untouched(binding):
            return self.stage.unchanged(node)

        def element(each: Any) -> Any:
            if type(each) is Result:
                return self.results[each.write][each.index]
            return each and how(self.memory(each.storage), each)

        return mapped(element, binding)

    def memories_of(self, value: Value) -> set[Hashable]:
        """The allocations that a value may lie in."""
        owner = value.owner
        while owner.base is not None:
            owner = owner.base
        if owner.node is not None:
            return sharing.possible_memories(self.scope, owner.node)
        if owner.target == "get_attr":
            return {placement.memory for node, placement in self.scope.inputs.items() if node.target == owner.args[0]}
        return {owner}

    def safe_to_save(self, value: Any) -> Any:
        """A copy, if backward may need the value and the write-back to an input would spoil it."""
        if type(value) is not Value or self.written_inputs.isdisjoint(self.memories_of(value)):
            return value
        return emit.copy(self.stage, value, value.info.dense)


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
            viewed = sharing.sources(scope, node) if node.target is not aten.detach.default else ()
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
