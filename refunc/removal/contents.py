"""The contents of one written storage, as the rewrite moves through the graph."""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence

from torch.fx import Node

from refunc._torch import map_nodes
from refunc.aliasing.storage import Alias, Storage
from refunc.ir import emit
from refunc.ir.draft import Draft
from refunc.ir.layout import Info
from refunc.ir.nested import mapped
from refunc.ir.sizes import same
from refunc.ir.value import Value
from refunc.ops.steps import Slice, Step
from refunc.removal.gradients import History
from refunc.removal.pending import Cell

Values = dict[Alias, Value]


class Contents:
    def __init__(self, draft: Draft, storage: Storage, initial: Value) -> None:
        self.draft, self.storage = draft, storage
        self.initial = initial
        self.root = Cell(initial)
        self.last_write: Node | None = None
        self.history = History(draft, self.root)
        self._cells: dict[Alias, Cell] = {storage.base: self.root}
        self._known: Values = {}  # Valid until the next write.
        self._templates: Values = {storage.base: initial}
        self._views: dict[tuple[Hashable, Value], Value] = {}

    def read(self, alias: Alias) -> Value:
        """The cheapest value with the alias's contents. Its strides may be other than eager's."""
        if self.history.before is not None and self.history.restore(self.last_write):
            self._known = {}
        if alias is self.storage.base:
            return self.root.settle(self.draft)
        top, chain = self._climb(alias, self._known)
        if top in self._known:
            return self._descend(top, chain, self._known)
        cell, taken = self._cells[top], 0
        for index, view in enumerate(chain):
            if view.step is None:
                continue
            inner, step = cell.enter(view.step)
            if step is None:
                cell = self._cells[view] = inner
                top, taken = view, index + 1
                continue
            if inner.touches(step):
                inner.settle(self.draft)
            # Above this step the values are out of date under other edits, so they are not kept.
            partial = {top: cell.value}
            if inner is cell:
                self._descend(top, chain[taken : index + 1], partial)
            else:
                partial = {view: self._step(step, inner.value)}
            self._descend(view, chain[index + 1 :], partial)
            self._known.update((below, partial[below]) for below in chain[index:])
            return partial[alias]
        self._known[top] = cell.settle(self.draft)
        return self._descend(top, chain[taken:], self._known)

    def read_exactly(self, alias: Alias, *, with_storage: bool = False) -> Value:
        """A value with eager's strides and, if asked, eager's place in a like storage."""
        if alias.layout.is_dense and not with_storage:
            with self.draft.after(self.draft.anchor, self.last_write):
                value = self.read(alias)
                if not alias.inexact or emit.has_strides(value, alias.layout):  # Giving strides takes a fixed rank.
                    return emit.restride(self.draft, value, alias.layout)
        return self.view_of(self.exact_base(with_storage=with_storage), alias)

    def read_with_strides(self, alias: Alias) -> Value:
        """For a call that may depend on its arguments' strides in any way."""
        value = self.read(alias)
        return value if emit.has_strides(value, alias.layout) else self.read_exactly(alias)

    def exact_base(self, *, with_storage: bool = False) -> Value:
        value, wanted = self.read(self.storage.base), self.storage.base.layout
        with self.draft.after(value.anchor, self.last_write):
            if wanted.is_dense and (not with_storage or same(wanted.offset, 0)):
                if with_storage and value.base is not None and value is not self.initial:
                    return emit.copy(self.draft, value, wanted)
                return emit.restride(self.draft, value, wanted)
            if value is self.initial or not wanted.rank:
                return value
            return self._laid_over_initial(value)

    def _laid_over_initial(self, value: Value) -> Value:
        """A scatter keeps the strides, offset and storage of its operand, whatever they are at the call."""
        key, length = ("in place", value), self.storage.base.layout.size[0]
        if key not in self._views:
            self._views[key] = Slice(0, 0, length, 1, length).scatter(self.draft, self.initial, value)
        return self._views[key]

    def view_of(self, base: Value, alias: Alias, top: Alias | None = None) -> Value:
        """The alias as a view of `base`, which stands for `top` or for the storage's base."""
        top = top or self.storage.base
        chain = alias.path()
        values = {top: base}
        for view in reversed(chain[: chain.index(top)]):
            if view.step is None and view.source and view.source is view.parent:
                # The call returns its argument, and is skipped: a later tracer may turn a dropout into a copy.
                values[view] = values[view.source]
            else:
                values[view] = self._view(view, values, rewire=True)
        return values[alias]

    def template(self, alias: Alias) -> Value:
        """A value with the alias's layout and any contents, which depends on no write."""
        top, chain = self._climb(alias, self._templates, cells=False)
        return self._descend(top, chain, self._templates, rewire=False)

    def write(self, alias: Alias, value: Value, node: Node | None, *, tracked: bool = True) -> None:
        if self.storage.strides_vary and alias is self.storage.base and alias.layout.rank:
            value = self._laid_over_initial(value)
        self.history.note_write(alias, value, self.last_write, tracked=tracked)
        self.last_write, self._known = node, {}
        if alias is self.storage.base:
            self.root.clear()
            self.root.value, self.root.write = value, node
            return
        top, chain = self._climb(alias, ())
        cell = self._cells[top]
        values = {top: cell.value}
        last = next((view for view in reversed(chain) if view.step is not None), None)
        for view in chain:
            if view.step is not None:
                cell = self._open(cell, view, view.step, values, value if view is last else None)
            self._cells[view], values[view] = cell, cell.value
        cell.clear()
        cell.value, cell.write = value, node

    def _open(self, cell: Cell, alias: Alias, taken: Step, values: Values, replacement: Value | None) -> Cell:
        """The edit for an alias, started if need be."""
        inner, step = cell.enter(taken)
        if step is None:
            return inner
        if replacement is not None:
            inner.forget_within(step)
        if inner.touches(step):
            inner.settle(self.draft)
            values.clear()
        if replacement is not None or inner is not cell:
            return inner.add(step, replacement or self._step(step, inner.value), self.storage.writes > 1)
        values[alias.above] = cell.value
        return cell.add(step, self._view(alias, values, rewire=True), self.storage.writes > 1)

    def assume(self, alias: Alias, value: Value) -> None:
        """Note a node that holds the alias's present contents."""
        self._known[alias] = value

    def without_gradient(self, alias: Alias) -> Value:
        """The contents, sparing the nodes that carry a gradient past writes under no_grad."""
        base = self.history.without_gradient()
        return self.read(alias) if base is None else self.view_of(base, alias)

    def _climb(self, alias: Alias, known: Container[Alias], *, cells: bool = True) -> tuple[Alias, list[Alias]]:
        """The nearest alias above that has a value or an edit, and the aliases from there down."""
        chain = []
        while alias not in known and not (cells and alias in self._cells and self._cells[alias].live):
            chain.append(alias)
            alias = alias.above
        return alias, chain[::-1]

    def _descend(self, top: Alias, chain: Sequence[Alias], values: Values, *, rewire: bool = True) -> Value:
        value = values[top]
        for view in chain:
            value = values[view] = self._view(view, values, rewire)
        return value

    def _view(self, alias: Alias, values: Values, rewire: bool) -> Value:
        parent = values[alias.above]
        source = values.get(alias.source) if alias.source else None
        value = self._own_node(alias, source, rewire) if source else None
        if value is None:
            return parent if alias.step is None else self._step(alias.step, parent)
        if alias.step is not None and alias.source is alias.parent:
            self._views.setdefault((alias.step.key, parent), value)
        return value

    def _step(self, step: Step, parent: Value) -> Value:
        key = step.key, parent
        if key not in self._views:
            with self.draft.after(parent.anchor, self.last_write):
                self._views[key] = step.apply(self.draft, parent)
        return self._views[key]

    def _own_node(self, alias: Alias, source: Value, rewire: bool) -> Value | None:
        """The graph's own node for this view, taken of `source`, if that node can be had."""
        draft, node = self.draft, alias.node
        assert node is not None and alias.source is not None
        wanted = alias.source.layout
        of_dense_base = alias.source is self.storage.base and wanted.is_dense
        if alias.absolute and not (of_dense_base and same(source.layout.offset, wanted.offset)):
            return None
        if (node, source) not in self._views:
            viewed = next(operand for operand in node.all_input_nodes if operand in draft.aliased)
            if source.node is viewed and node not in draft.reused:
                result = draft.unchanged(node)
                result.base = source.owner
            elif rewire and (rewired := self._rewired(alias, viewed, source)):
                result = rewired
            else:
                return None
            self._views[node, source] = result
        result = self._views[node, source]
        return result if alias.index is None else draft.item(result, alias.index, alias.picker)

    def _rewired(self, alias: Alias, viewed: Node, source: Value) -> Value | None:
        """The alias's node with `source` in place of `viewed`, if it is free and `source` can be made to fit."""
        draft, node = self.draft, alias.node
        assert node is not None and alias.source is not None
        wanted, position = alias.source.layout, draft.scope.position[node]
        if node in draft.claimed or source.anchor >= position:
            return None
        with draft.after(source.anchor, self.last_write):
            fitting = emit.restride(draft, source, wanted) if wanted.is_dense and not alias.source.inexact else source
        if not emit.has_strides(fitting, wanted) or fitting.anchor >= position:
            return None
        if alias.absolute and not same(fitting.layout.offset, wanted.offset):
            return None
        args, kwargs = map_nodes((node.args, node.kwargs), lambda n: fitting if n is viewed else draft.existing(n))
        return draft.reuse(node, args, kwargs, self._layout_over(alias, fitting), fitting)

    def _layout_over(self, alias: Alias, source: Value) -> Info:
        """What the alias's node gives for a source that lies elsewhere in its storage than the traced one."""
        assert alias.node is not None and alias.source is not None
        traced = alias.source.layout
        shift = (source.layout.offset - traced.offset) * traced.dtype.itemsize
        own = alias.layout if alias.index is None else self.draft.scope.info(alias.node)
        if same(shift, 0):
            return own
        return mapped(
            lambda layout: layout.at(layout.size, layout.stride, layout.offset + shift // layout.dtype.itemsize), own
        )
