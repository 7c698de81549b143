"""The end of a rewritten graph: its outputs, and what becomes of writes to its inputs.

Inside a functional graph nobody can tell a value from a copy of it. Outside they can, so outputs
get eager's strides, and share storage just where eager's do.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence

import torch
from torch.fx import Node

from refunc._torch import map_nodes
from refunc.aliasing.regions import aliases_of
from refunc.aliasing.storage import Alias, Storage
from refunc.errors import TorchFaultError, refusal
from refunc.ir import emit
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.value import Arguments, Value
from refunc.removal.contents import Contents
from refunc.removal.environment import Environment
from refunc.removal.exits import AsMutations, AsResults, CopyBack, Discarded, Exit
from refunc.removal.plan import Binding

aten = torch.ops.aten
_TWO_HISTORIES = (
    "It gives a gradient to a `detach` that is returned, and that shares its storage with an input or another output. "
    "Without a write, one storage cannot have two histories. Return a clone of it."
)


def finish(env: Environment, operands: dict[Node, Binding], exit: Exit) -> list[Node]:
    """Draft the end of the graph. Returns the inputs whose new values were added to the outputs."""
    output = env.scope.graph.output_node()
    env.draft.at(output)
    written = sorted(env.plan.written_inputs, key=env.scope.position.__getitem__)
    boundary = _Boundary(env, operands, exit)
    if isinstance(exit, CopyBack):
        args = boundary.outputs(output.args)
        copies = boundary.copy_back([env.plan.written_inputs[node] for node in written])
        env.draft.rewire(output, mapped(lambda leaf: copies.get(leaf, leaf) if type(leaf) is Value else leaf, args), {})
        return []
    returned = list(exit.inputs) if isinstance(exit, AsResults) else []
    if isinstance(exit, AsMutations):
        returned = [node for node in written if node not in exit.declared]
    given = output.args[0]
    results = list(given) if isinstance(given, list | tuple) else [given]
    if isinstance(exit, AsResults):
        results = [result for index, result in enumerate(results) if index not in exit.dropped]
    values = (*boundary.outputs(results), *map(boundary.final_value, returned))
    single = not isinstance(given, list | tuple) and len(results) == len(values) == 1
    env.draft.rewire(output, (values[0] if single else values,), {})
    return returned


class _Boundary:
    def __init__(self, env: Environment, operands: dict[Node, Binding], exit: Exit) -> None:
        self.env, self.draft, self.operands = env, env.draft, operands
        self.exit = exit
        self.owners: dict[Hashable, object] = dict.fromkeys(
            placement.allocation for placement in env.scope.inputs.values()
        )
        self.bases: dict[Storage, Value] = {}
        self.roots = {root.node: root for s in env.plan.storages if s.external for root in s.roots}
        self.counts: collections.Counter[Storage] = collections.Counter()

    def outputs(self, results: Sequence[object]) -> Arguments:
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
            shows_input = storage.external and (isinstance(self.exit, CopyBack) or not storage.written)
            own_history = alias.detached is not None and self.env.scope.grad_inputs and contents.read(alias).grad
            if own_history and not isinstance(self.exit, Discarded) and (shows_input or self.counts[storage] > 1):
                raise TorchFaultError(refusal(contents.last_write or storage.owner, _TWO_HISTORIES))
            view = self._view_of_input(contents, alias) if shows_input and not own_history else None
            return view or self._apart_from_inputs(contents, alias)

    def _view_of_input(self, contents: Contents, alias: Alias) -> Value | None:
        """It sees the write-back, and aliases the input as eager's does."""
        root = next(filter(alias.storage.roots.__contains__, alias.upwards()), None)
        return (
            self._as_in_the_graph(alias) if root is None else contents.view_of(self.env.root_value(root), alias, root)
        )

    def _apart_from_inputs(self, contents: Contents, alias: Alias) -> Value:
        storage = alias.storage
        if self.counts[storage] == 1 and alias.layout.is_dense:
            return self._owned(contents.read_exactly(alias), storage, alias.layout)
        if storage not in self.bases:
            self.bases[storage] = self._owned(contents.exact_base(), storage, storage.base.layout)
        return contents.view_of(self.bases[storage], alias)

    def _as_in_the_graph(self, alias: Alias) -> Value | None:
        """For a view that no steps reach from an input, as by `as_strided`: the graph's own calls."""
        chain = []
        while alias.source is not None and alias.node is not None and alias.node.op == "call_function":
            chain.append(alias)
            alias = alias.source
        if alias not in alias.storage.roots:
            return None
        value = self.env.root_value(alias)
        for view in reversed(chain):
            value = self._taken_again(view, value)
        return value

    def _taken_again(self, view: Alias, source: Value) -> Value:
        draft, node = self.draft, view.node
        assert node is not None and callable(node.target)
        args, kwargs = map_nodes(
            (node.args, node.kwargs), lambda n: source if n in draft.aliased else draft.existing(n)
        )
        made = draft.call(node.target, args, kwargs, draft.scope.info(node), source)
        return made if view.index is None else draft.item(made, view.index)

    def _owned(self, value: Value, owner: object, layout: Layout) -> Value:
        """The value, or a copy if it lies in an input or in an output that eager keeps apart from it."""
        if all(self.owners.setdefault(allocation, owner) is owner for allocation in self.env.allocations_of(value)):
            return value
        copied = emit.copy(self.draft, value, layout.dense, emit.APART)
        return emit.restride(self.draft, copied, layout if layout.is_dense else layout.dense)

    def final_value(self, node: Node) -> Value:
        """A node of its own with the input's last contents."""
        root = self.roots.get(node)
        layout = self.env.scope.layout(node)
        if root is None or root.storage not in self.env.followed:
            return emit.copy(self.draft, self.draft.existing(node), layout.dense, emit.APART)
        contents = self.env.followed[root.storage]
        is_parameter = isinstance(self.exit, AsMutations) and node in self.exit.parameters
        with self.draft.after(self.draft.now, contents.last_write):
            value = contents.without_gradient(root) if is_parameter else contents.read(root)
            if not (
                isinstance(self.exit, AsMutations)
                and value.layout.same_strides(layout.dense)
                and not any(value.layout.bits)
            ):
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
            with self.draft.after(self.draft.now, contents.last_write):
                target = self.env.root_value(root)
                value = contents.read(root) if contents.history.tracked else contents.without_gradient(root)
                if not self.env.written_inputs.isdisjoint(self.env.allocations_of(value)):
                    value = emit.copy(
                        self.draft, value, value.layout.dense, "its source is an input that is written back too"
                    )
                if target.grad and not contents.history.tracked:
                    target = emit.detach(self.draft, target)
                    value = emit.detach(self.draft, value) if value.grad else value
            drafted.append((contents, target, value))
        copies = {}
        for contents, target, value in drafted:
            self.draft.origin = contents.last_write
            copies[target] = self.draft.call(aten.copy_.default, (target, value), {}, target.layout, target)
            copies[target].live, copies[target].reason = True, "hands the new value back to the caller's tensor"
        return copies
