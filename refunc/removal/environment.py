"""What every alias holds at the current point of the rewrite."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence, Set
from typing import TypeAlias, TypeVar

import torch
from torch.fx import Node

from refunc.aliasing.regions import aliases_of
from refunc.aliasing.storage import Alias, Storage
from refunc.ir import emit
from refunc.ir.draft import Draft, get_attr
from refunc.ir.scope import Scope
from refunc.ir.value import Keywords, Value
from refunc.removal import gradients
from refunc.removal.contents import Contents
from refunc.removal.plan import Binding, Plan, Result

aten = torch.ops.aten


Held: TypeAlias = "Value | list[Held] | None"
Reading: TypeAlias = Callable[[Contents, Alias], Value]
_T = TypeVar("_T")


class Environment:
    def __init__(self, scope: Scope, plan: Plan) -> None:
        self.scope, self.plan = scope, plan
        self.draft = Draft(scope)
        self.draft.spare |= plan.views
        self.draft.aliased = plan.aliases
        self.draft.needs_grad = gradients.nodes_needing_grad(scope, plan)
        self.followed: dict[Storage, Contents] = {}  # Until its first write, a storage is left as it is.
        self.results: dict[Node, Sequence[Value | None]] = {}
        self.written_inputs = {scope.inputs[node].allocation for node in plan.written_inputs}
        self.kept: Set[Hashable] = frozenset()  # Allocations that are still written in place.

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
        options: Keywords = {"dtype": base.layout.dtype, "device": base.layout.device}
        flat = self.draft.call(aten.full.default, (list(base.layout.size), 0), options, base.layout)
        contents = self.followed[storage] = Contents(self.draft, storage, flat)
        for root, value in zip(storage.roots, values):
            if not root.layout.empty:
                contents.write(root, value, self.draft.origin)
        contents.history.tracked = False

    def root_value(self, root: Alias) -> Value:
        node, draft = root.node, self.draft
        assert node is not None
        if root.index is not None:
            early = root.picker is not None and self.scope.position[root.picker] <= draft.now
            return draft.item(draft.existing(node), root.index, root.picker if early else None)
        if node.op == "get_attr" and self.scope.position[node] > draft.now:
            return draft.fetch(str(node.target), root.layout)
        return draft.existing(node)

    def untouched(self, binding: Binding) -> bool:
        if type(binding) is Alias:
            return binding.storage not in self.followed
        return all(map(self.untouched, binding)) if isinstance(binding, list) else binding is None

    def value(self, node: Node, binding: Binding, how: Reading = Contents.read) -> Held:
        """What the argument `node` holds now, where `how` reads one alias from its contents."""
        if type(binding) is Alias and binding.storage in self.followed:
            return how(self.followed[binding.storage], binding)
        if binding is None or self.untouched(binding):
            return self.draft.unchanged(node)

        def element(item: Binding) -> Held:
            if isinstance(item, Result):
                return self.results[item.write][item.index]
            if isinstance(item, Alias):
                return how(self.contents(item.storage), item)
            return None if item is None else list(map(element, item))

        return element(binding)

    def allocations_of(self, value: Value) -> Set[Hashable]:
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

    def safe_to_save(self, value: _T) -> _T | Value:
        """A copy, if backward may need the value and the write-back to an input would spoil it."""
        if (
            not isinstance(value, Value)
            or not value.is_tensor
            or self.written_inputs.isdisjoint(self.allocations_of(value))
        ):
            return value
        return emit.copy(self.draft, value, value.layout.dense, "backward needs it, and the input is written later")
