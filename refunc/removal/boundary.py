"""The end of a rewritten graph: its outputs, and what becomes of writes to its inputs.

Inside a functional graph nobody can tell a value from a copy of it. Outside they can, so outputs
get eager's strides, and share storage just where eager's do.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node

from refunc.aliasing.regions import aliases_of
from refunc.aliasing.storage import Alias, Storage
from refunc.errors import Unsupported, refusal
from refunc.ir import emit, overlap
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.value import Value
from refunc.removal.contents import Contents
from refunc.removal.environment import Environment
from refunc.removal.exits import AsMutations, AsResults, CopyBack, Discarded, Exit

aten = torch.ops.aten


def finish(env: Environment, operands: dict[Node, Any], exit: Exit) -> list[Node]:
    """Draft the end of the graph. Returns the inputs whose new values were added to the outputs."""
    if not isinstance(exit, Discarded):
        for node, write in env.plan.reshaped_inputs.items():
            raise refusal(
                write,
                f"It changes the shape, strides or storage of the input `{node.name}`, which a functional graph "
                "cannot do for its caller. Use the out-of-place view, or pass a tensor of the final shape.",
            )
    output = env.scope.graph.output_node()
    env.draft.at(output)
    written = {root.node: root for storage in env.plan.storages if storage.external for root in storage.written}
    boundary = _Boundary(env, operands, copy_back=isinstance(exit, CopyBack))
    if isinstance(exit, CopyBack):
        results = boundary.outputs(output.args)
        copies = boundary.copy_back(list(written.values()))
        results = mapped(lambda leaf: copies.get(leaf, leaf) if type(leaf) is Value else leaf, results)
        env.draft.rewire(output, results, {})
        return []
    if isinstance(exit, Discarded) and any(node.op == "get_attr" for node in written):
        raise Unsupported("It writes to a tensor from outside, which would be state of its own. Write to a clone.")
    returned = list(exit.inputs) if isinstance(exit, AsResults) else []
    if isinstance(exit, AsMutations):
        returned = sorted(written.keys() - exit.declared, key=env.scope.position.__getitem__)
    dropped = exit.dropped if isinstance(exit, AsResults) else ()
    results = output.args[0]
    if isinstance(results, list | tuple):
        results = [each for index, each in enumerate(results) if index not in dropped]
    results = boundary.outputs(results)
    finals = [
        boundary.final_value(node, isinstance(exit, AsMutations) and node in exit.parameters) for node in returned
    ]
    if finals and not isinstance(results, list):
        results = [] if 0 in dropped else [results]
    env.draft.rewire(output, ((*results, *finals) if isinstance(results, list) else results,), {})
    return returned


class _Boundary:
    def __init__(self, env: Environment, operands: dict[Node, Any], copy_back: bool) -> None:
        self.env, self.draft, self.operands = env, env.draft, operands
        self.copying_back = copy_back
        self.owners: dict[Hashable, object] = dict.fromkeys(each.allocation for each in env.scope.inputs.values())
        self.bases: dict[Storage, Value] = {}
        self.roots = {root.node: root for s in env.plan.storages if s.external for root in s.roots}
        self.counts: collections.Counter[Storage] = collections.Counter()

    def outputs(self, results: Any) -> Any:
        nodes = list(dict.fromkeys(leaves(results, Node)))
        changed = [node for node in nodes if not self.env.untouched(self.operands.get(node))]
        aliases = dict.fromkeys(leaves([self.operands[node] for node in changed], Alias))
        self.counts.update(alias.storage for alias in aliases)
        for node in set(nodes).difference(changed):
            if "val" in node.meta and leaves(self.env.scope.info(node), Layout):
                self.owners.update(dict.fromkeys(aliases_of(self.env.scope).allocations(node)))
        values = {node: self.env.value(node, self.operands.get(node), self._output) for node in nodes}
        return mapped(lambda leaf: values[leaf] if isinstance(leaf, Node) else leaf, results)

    def _output(self, contents: Contents, alias: Alias) -> Value:
        storage = alias.storage
        with self.draft.after(self.draft.now, contents.last_write):
            own_history = alias.detached is not None and self.env.scope.grad_inputs and contents.read(alias).grad
            if storage.external and (self.copying_back or not storage.written) and not own_history:
                # A view of the input itself sees the write-back, and aliases the input as eager's does.
                roots = [each for each in alias.path() if each in storage.roots]
                if roots:
                    return contents.view_of(self.env.root_value(roots[0]), alias, roots[0])
            if self.counts[storage] == 1 and alias.layout.is_dense:
                return self._owned(contents.read_exactly(alias), storage, alias.layout)
            if storage not in self.bases:
                self.bases[storage] = self._owned(contents.exact_base(), storage, storage.base.layout)
            return contents.view_of(self.bases[storage], alias)

    def _owned(self, value: Value, owner: object, layout: Layout) -> Value:
        """The value, or a copy if it lies in an input or in an output that eager keeps apart from it."""
        if all(self.owners.setdefault(each, owner) is owner for each in self.env.allocations_of(value)):
            return value
        copied = emit.copy(self.draft, value, layout.dense)
        return emit.restride(self.draft, copied, layout if layout.is_dense else layout.dense)

    def final_value(self, node: Node, is_parameter: bool) -> Value:
        """A node of its own with the input's last contents."""
        root = self.roots.get(node)
        layout = self.env.scope.info(node)
        if root is None or root.storage not in self.env.followed:
            return emit.copy(self.draft, self.draft.existing(node), layout.dense)
        contents = self.env.followed[root.storage]
        self._check_writable(root, contents)
        with self.draft.after(self.draft.now, contents.last_write):
            value = contents.without_gradient(root) if is_parameter else contents.read(root)
            value = emit.restride(self.draft, value, layout.dense)
            return self._owned(value, root.storage if len(root.storage.roots) == 1 else root, layout.dense)

    def copy_back(self, roots: list[Alias]) -> dict[Value, Value]:
        """End the graph with one copy per written input. Returns the copy that stands for each."""
        drafted = []
        for root in roots:
            base = root.storage.base
            if base is not root and base.node is not None:
                continue  # Copying the base covers it.
            contents = self.env.followed[root.storage]
            self._check_writable(root, contents)
            with self.draft.after(self.draft.now, contents.last_write):
                target = self.env.root_value(root)
                value = contents.read(root) if contents.tracked else contents.without_gradient(root)
                if not self.env.written_inputs.isdisjoint(self.env.allocations_of(value)):
                    value = emit.copy(self.draft, value, value.layout.dense)
                if target.grad and not contents.tracked:
                    target = emit.detach(self.draft, target)
                    value = emit.detach(self.draft, value) if value.grad else value
            drafted.append((contents, target, value))
        copies = {}
        for contents, target, value in drafted:
            self.draft.origin = contents.last_write
            copies[target] = self.draft.call(aten.copy_.default, (target, value), {}, target.layout, target)
            copies[target].live = True
        return copies

    @staticmethod
    def _check_writable(root: Alias, contents: Contents) -> None:
        if contents.last_write is not None and overlap.may_overlap_itself(root.layout):
            reason = f"It writes to `{root.node}`, whose elements overlap, so no copy can update it."
            raise refusal(contents.last_write, f"{reason} Pass in the tensor before it is expanded.")
