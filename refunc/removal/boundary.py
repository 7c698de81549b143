"""The end of a rewritten graph: its outputs, and what becomes of writes to its inputs.

Inside a functional graph nobody can tell a value from a copy of it. Outside they can, so outputs
get eager's strides, and share storage just where eager's do.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from refunc.aliasing import links as sharing
from refunc.aliasing.storage import Alias, Storage
from refunc.errors import refusal
from refunc.ir import emit, overlap
from refunc.ir.draft import Value
from refunc.ir.layout import Layout, leaves, mapped
from refunc.removal.contents import Memory
from refunc.removal.environment import State

aten = torch.ops.aten


@dataclass(frozen=True)
class Exit:
    """By default, each written input is copied back. `returned` picks some to add to the outputs instead."""

    returned: Callable[[list[Node]], list[Node]] | None = None
    dropped: Container[int] = ()  # Positions of outputs to leave out.
    parameters: Container[Node] = ()  # Leaves, whose new value needs no gradient.
    private_inputs: bool = False  # Nobody sees the inputs afterwards.


def finish(state: State, operands: dict[Node, Any], exit: Exit) -> list[Node]:
    """Stage the end of the graph. Returns the inputs whose new values were added to the outputs."""
    if not exit.private_inputs:
        for node, write in state.plan.reshaped_inputs.items():
            raise refusal(
                write,
                f"It changes the shape, strides or storage of the input `{node.name}`, which a functional graph "
                "cannot do for its caller. Use the out-of-place view, or pass a tensor of the final shape.",
            )
    output = state.scope.graph.output_node()
    state.stage.at(output)
    written = {root.node: root for storage in state.plan.storages if storage.external for root in storage.written}
    boundary = _Boundary(state, operands, copy_back=exit.returned is None)
    if exit.returned is None:
        results = boundary.outputs(output.args)
        copies = boundary.copy_back(list(written.values()))
        results = mapped(lambda leaf: copies.get(leaf, leaf) if type(leaf) is Value else leaf, results)
        state.stage.rewire(output, results, {})
        return []
    returned = exit.returned(sorted(written, key=state.scope.position.__getitem__))  # type: ignore[arg-type]
    results = output.args[0]
    if isinstance(results, list | tuple):
        results = [each for index, each in enumerate(results) if index not in exit.dropped]
    results = boundary.outputs(results)
    finals = [boundary.final_value(node, node in exit.parameters) for node in returned]
    if finals and not isinstance(results, list):
        results = [] if 0 in exit.dropped else [results]
    state.stage.rewire(output, ((*results, *finals) if isinstance(results, list) else results,), {})
    return returned


class _Boundary:
    def __init__(self, state: State, operands: dict[Node, Any], copy_back: bool) -> None:
        self.state, self.stage, self.operands = state, state.stage, operands
        self.copying_back = copy_back
        self.owners: dict[Hashable, object] = dict.fromkeys(each.memory for each in state.scope.inputs.values())
        self.bases: dict[Storage, Value] = {}
        self.roots = {root.node: root for s in state.plan.storages if s.external for root in s.roots}
        self.counts: collections.Counter[Storage] = collections.Counter()

    def outputs(self, results: Any) -> Any:
        nodes = list(dict.fromkeys(leaves(results, Node)))
        changed = [node for node in nodes if not self.state.untouched(self.operands.get(node))]
        aliases = dict.fromkeys(leaves([self.operands[node] for node in changed], Alias))
        self.counts.update(alias.storage for alias in aliases)
        for node in set(nodes).difference(changed):
            if "val" in node.meta and leaves(self.state.scope.info(node), Layout):
                self.owners.update(dict.fromkeys(sharing.possible_memories(self.state.scope, node)))
        values = {node: self.state.value(node, self.operands.get(node), self._output) for node in nodes}
        return mapped(lambda leaf: values[leaf] if isinstance(leaf, Node) else leaf, results)

    def _output(self, memory: Memory, alias: Alias) -> Value:
        storage = alias.storage
        with self.stage.after(self.stage.now, memory.last_write):
            own_history = alias.detached is not None and self.state.scope.grad_inputs and memory.read(alias).grad
            if storage.external and (self.copying_back or not storage.written) and not own_history:
                # A view of the input itself sees the write-back, and aliases the input as eager's does.
                roots = [each for each in alias.path() if each in storage.roots]
                if roots:
                    return memory.view_of(self.state.root_value(roots[0]), alias, roots[0])
            if self.counts[storage] == 1 and alias.layout.is_dense:
                return self._owned(memory.read_exactly(alias), storage, alias.layout)
            if storage not in self.bases:
                self.bases[storage] = self._owned(memory.exact_base(), storage, storage.base.layout)
            return memory.view_of(self.bases[storage], alias)

    def _owned(self, value: Value, owner: object, layout: Layout) -> Value:
        """The value, or a copy if it lies in an input or in an output that eager keeps apart from it."""
        if all(self.owners.setdefault(memory, owner) is owner for memory in self.state.memories_of(value)):
            return value
        copied = emit.copy(self.stage, value, layout.dense)
        return emit.restride(self.stage, copied, layout if layout.is_dense else layout.dense)

    def final_value(self, node: Node, is_parameter: bool) -> Value:
        """A node of its own with the input's last contents."""
        root = self.roots.get(node)
        layout = self.state.scope.info(node)
        if root is None or root.storage not in self.state.memories:
            return emit.copy(self.stage, self.stage.existing(node), layout.dense)
        memory = self.state.memories[root.storage]
        self._check_writable(root, memory)
        with self.stage.after(self.stage.now, memory.last_write):
            value = memory.without_gradient(root) if is_parameter else memory.read(root)
            value = emit.restride(self.stage, value, layout.dense)
            return self._owned(value, root.storage if len(root.storage.roots) == 1 else root, layout.dense)

    def copy_back(self, roots: list[Alias]) -> dict[Value, Value]:
        """End the graph with one copy per written input. Returns the copy that stands for each."""
        staged = []
        for root in roots:
            base = root.storage.base
            if base is not root and base.node is not None:
                continue  # Copying the base covers it.
            memory = self.state.memories[root.storage]
            self._check_writable(root, memory)
            with self.stage.after(self.stage.now, memory.last_write):
                target = self.state.root_value(root)
                value = memory.read(root) if memory.tracked else memory.without_gradient(root)
                if not self.state.written_inputs.isdisjoint(self.state.memories_of(value)):
                    value = emit.copy(self.stage, value, value.info.dense)
                if target.grad and not memory.tracked:
                    target = emit.detach(self.stage, target)
                    value = emit.detach(self.stage, value) if value.grad else value
            staged.append((memory, target, value))
        copies = {}
        for memory, target, value in staged:
            self.stage.origin = memory.last_write
            copies[target] = self.stage.call(aten.copy_.default, (target, value), {}, target.info, target)
            copies[target].live = True
        return copies

    @staticmethod
    def _check_writable(root: Alias, memory: Memory) -> None:
        if memory.last_write is not None and overlap.overlaps_itself(root.layout):
            reason = f"It writes to `{root.node}`, whose elements overlap, so no copy can update it."
            raise refusal(memory.last_write, f"{reason} Pass in the tensor before it is expanded.")
