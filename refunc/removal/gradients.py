"""What autograd sees of the writes, and keeping the gradients that eager has."""

from __future__ import annotations

from collections.abc import Container

import torch
from torch.fx import Node

from refunc.aliasing.regions import aliases_of
from refunc.aliasing.storage import Alias, Storage
from refunc.errors import refusal
from refunc.ir import emit
from refunc.ir.draft import Draft
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ir.value import Value
from refunc.ops import subgraphs, traits
from refunc.ops.traits import Trait
from refunc.removal.pending import Cell
from refunc.removal.plan import Plan, Visit

aten = torch.ops.aten


def nodes_needing_grad(scope: Scope, plan: Plan) -> set[Node]:
    """Every node that a gradient may flow into, erring on the side of too many."""
    writes = {visit.node: visit for visit in plan.visits if visit.writes}
    nodes, mode = set(scope.grad_inputs), scope.initial_mode
    if not nodes and mode.autograd and mode.grad and any(_is_hidden_from_autograd(scope, w) for w in writes.values()):
        nodes = set(scope.graph.find_nodes(op="placeholder"))  # Such a write is there for gradients' sake.
    storages: set[Storage] = set()
    for node in scope.position if nodes else ():
        if _is_reached(scope, plan, node, nodes, storages):
            nodes.add(node)
            if node in writes:
                storages.update(alias.storage for alias in writes[node].targets.values())
    return nodes


def _is_reached(scope: Scope, plan: Plan, node: Node, nodes: set[Node], storages: set[Storage]) -> bool:
    if traits.has(node, Trait.READS_SHAPE_ONLY) or node.target is aten.detach.default:
        return False
    if not subgraphs.tracks_grad(scope, node):
        return node in plan.aliases and not nodes.isdisjoint(aliases_of(scope).sources(node))
    aliases = (alias for operand in node.all_input_nodes for alias in leaves(plan.aliases.get(operand), Alias))
    return not nodes.isdisjoint(node.all_input_nodes) or (
        bool(storages) and any(a.storage in storages for a in aliases)
    )


def _is_hidden_from_autograd(scope: Scope, write: Visit) -> bool:
    """Whether it changes an intermediate tensor through a detach, or under no_grad."""
    for alias in write.targets.values():
        if alias.detached or scope.modes.switches or subgraphs.name_of(write.node):
            unseen = alias.detached or not subgraphs.tracks_grad(scope, write.node)
            if unseen and not alias.storage.external:
                return True
    return False


def check_detached(scope: Scope, plan: Plan, needs_grad: Container[Node]) -> None:
    """Refuse a write that would lose the history of a detached tensor."""
    for visit in plan.visits if scope.grad_inputs else ():
        for target, alias in visit.targets.items():
            given = visit.operands[target]
            bypassed = isinstance(given, Alias) and given.detached is not alias.detached
            sources = (operand for operand in visit.node.all_input_nodes if operand is not target)
            if (
                bypassed
                and subgraphs.tracks_grad(scope, visit.node)
                and any(source in needs_grad for source in sources)
            ):
                reason = "It gives a gradient to a detached tensor whose elements overlap. Detach the part written."
                raise refusal(visit.node, reason)


class History:
    """Carries the gradient of one storage past the writes that autograd does not see."""

    def __init__(self, draft: Draft, root: Cell) -> None:
        self._draft, self._root = draft, root
        self.tracked = False  # Whether autograd has seen a write.
        self.before: Value | None = None  # The base before some writes that autograd has not seen.
        self._after: Value | None = None  # The base after them, without a gradient.
        self._forked: Alias | None = None  # A detached alias whose pending edits carry a gradient.

    def note_write(self, alias: Alias, value: Value, last_write: Node | None, *, tracked: bool) -> None:
        if tracked:
            if self.before is not None:
                self.restore(last_write)
            self.tracked, self._after = True, None
        elif self.before is None:
            before = self._root.settle(self._draft)
            self.before, self._after = before if before.grad else None, None
        if self._forked and alias.detached is not self._forked:
            self._root.settle(self._draft)  # This hands the detached tensor its history before it is overwritten.
        self._forked = alias.detached if value.grad or alias.detached is self._forked else None

    def restore(self, last_write: Node | None) -> bool:
        """Give the base its gradient back, once autograd is looking again. Returns whether its value changed."""
        draft = self._draft
        if self.before is None or not draft.scope.modes.after(draft.now).grad:
            return False
        self._after = self._root.settle(draft)
        with draft.after(draft.now, last_write):
            self._root.value = emit.untracked(draft, self.before, self._after)
        self.before = None
        return True

    def without_gradient(self) -> Value | None:
        """The base, sparing the nodes that carry a gradient past writes under no_grad. None if there are none."""
        return self._after if self.before is None else self._root.settle(self._draft)
