"""When autograd stands in the way of a write.

A write spoils every saved tensor of its allocation, since views share one version counter. It also gives
the target's history to the result, which is right only where autograd sees the write and all the views.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing.links import picked
from refunc.aliasing.liveness import Liveness, Place, Use
from refunc.aliasing.views import View
from refunc.errors import FakeRunError
from refunc.ir.fakes import is_symbolic, share_storage
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import is_input
from refunc.ops import subgraphs
from refunc.ops.steps import Detach
from refunc.reinplacing import wrappers

aten = torch.ops.aten
_REMEDY = " (for inference, call requires_grad_(False) on the model before it is traced)"


@dataclass
class _History:
    """What autograd knows of one allocation."""

    saver: Node | None = None  # The first call that saves a tensor in it.
    tracked: bool = False  # Some tensor in it needs a gradient.
    obstacle: Node | None = None  # A view that autograd cannot follow across a write.


class Gradients:
    def __init__(self, liveness: Liveness, enabled: bool) -> None:
        self.aliases, self.scope = liveness.aliases, liveness.scope
        self._needed = self._nodes_needing_grad() if enabled and self.scope.grad_inputs else set()
        self._histories: dict[Place, _History] = collections.defaultdict(_History)
        self._saved: dict[Node, set[Node]] = {}

    def note(self, top: Place, owners: Iterable[Node], uses: list[Use]) -> None:
        """These tensors lie in the allocation from now on."""
        if not self._needed:
            return
        history = self._histories[top]
        made = [Use((picked(self.scope, owner) or [owner])[0], owner) for owner in owners]
        savers = [user for user, tensor in made if user in self._saved_by(user)]
        savers += [user for user, tensor in uses if tensor in self._saved_by(user)]
        savers += [history.saver] if history.saver else []
        history.saver = min(savers, key=self.scope.position.__getitem__, default=None)
        history.tracked |= any(tensor in self._needed for _, tensor in made)
        history.obstacle = history.obstacle or self._obstacle(uses)

    def objection(self, node: Node, target: Node, place: Place, uses: list[Use], write_back: Node | None) -> str | None:
        """Why `node`, whose result has these uses, may not write to the place of `target`."""
        if not self._needed:
            return None
        history = self._histories[place.top]
        if history.saver and self.scope.position[history.saver] <= self.scope.position[node]:
            return f"`{history.saver.name}` saves the old value for the backward pass{_REMEDY}"
        if node in self._needed:
            obstacle = history.obstacle or self._obstacle(uses)
        else:  # In place, the result would have the target's history.
            inherits = history.tracked and not self._is_detached(target)
            obstacle = self._first_to_track(node, uses, write_back) if inherits else None
            history.obstacle = history.obstacle or (node if history.tracked else None)
        return (
            f"autograd would not give the same gradients, because of `{obstacle.name}`{_REMEDY}" if obstacle else None
        )

    def _first_to_track(self, node: Node, uses: list[Use], write_back: Node | None) -> Node | None:
        """The call itself, or the first user of its result, that autograd records."""
        if self._tracks(node):
            return node
        tracking = (use for use in uses if use.user is not write_back and self._tracks(use.user))
        return next((user for user, tensor in tracking if not self._is_detached(tensor)), None)

    def _is_detached(self, tensor: Node) -> bool:
        return any(isinstance(step, Detach) for step in self.aliases.locate(tensor).steps)

    def _obstacle(self, uses: list[Use]) -> Node | None:
        def is_plain(user: Node) -> bool:
            links = self.aliases.links(user)
            if not subgraphs.tracks_grad(self.scope, user) or links.keys() - {None}:
                return False
            link = links.get(None)
            return link is None or (isinstance(link, View) and not any(isinstance(s, Detach) for s in link.steps))

        return next((user for user, _ in uses if user.op != "output" and not is_plain(user)), None)

    def _tracks(self, node: Node) -> bool:
        return _torch.aten_op(node.target) is not aten.detach.default and subgraphs.tracks_grad(self.scope, node)

    def _nodes_needing_grad(self) -> set[Node]:
        """Erring on the side of too many. A write passes its need on to all that is read later."""
        nodes, position = set(self.scope.grad_inputs), self.scope.position
        for node in position:
            if "val" not in node.meta or nodes.isdisjoint(node.all_input_nodes):
                continue
            differentiable = any(map(_is_differentiable, leaves(self.scope.info(node), Layout)))
            is_detach = _torch.aten_op(node.target) is aten.detach.default
            if differentiable and (self._tracks(node) or (self.aliases.sources(node) and not is_detach)):
                nodes.add(node)
                for target in self.aliases.written(node):
                    users = self.aliases.users(self.aliases.locate(target).root)
                    nodes.update(user for user in users if position[user] > position[node] and user.op != "output")
        return nodes

    def _saved_by(self, node: Node) -> set[Node]:
        """Which of its arguments a call saves for the backward pass. The node itself stands for its results."""
        if node not in self._saved:
            saves = node in self._needed and self._tracks(node) and not is_input(node)
            harmless = not saves or picked(self.scope, node) or wrappers.is_wrapper(node)
            self._saved[node] = set() if harmless else self._ask_autograd(node)
        return self._saved[node]

    def _ask_autograd(self, node: Node) -> set[Node]:
        op, fakes, everything = _torch.aten_op(node.target), self.scope.fakes, {node, *node.all_input_nodes}
        if op is None or "attention" in op.name():  # Which kernel runs, and so what it saves, is settled later.
            return everything
        infos = {operand: self.scope.info(operand) for operand in node.all_input_nodes}
        tensors = {operand: fakes.materialize(info) for operand, info in infos.items()}
        saved: list[torch.Tensor] = []

        def tracked(leaf: object) -> object:
            if isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex()):
                return leaf.requires_grad_().clone()
            return leaf

        def run() -> object:
            with torch.enable_grad():
                tensors.update(
                    {operand: mapped(tracked, tensors[operand]) for operand in self._needed & tensors.keys()}
                )
                args, kwargs = _torch.map_nodes((node.args, node.kwargs), tensors.__getitem__)
                with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
                    return op(*args, **kwargs)

        try:
            with fakes.quietly():
                tensors[node] = fakes.run(run, symbolic=is_symbolic(list(infos.values())))
        except FakeRunError:
            return everything
        return {
            source
            for source, value in tensors.items()
            if any(share_storage(tensor, kept) for tensor in leaves(value, torch.Tensor) for kept in saved)
        }


def _is_differentiable(layout: Layout) -> bool:
    return layout.dtype.is_floating_point or layout.dtype.is_complex
