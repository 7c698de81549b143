"""Storages, and the tensors in them as paths of steps from a base."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import networkx as nx
import torch
from torch.fx import Node

from refunc.errors import InputError, Unsupported
from refunc.ir import overlap
from refunc.ir.lattice import Answer
from refunc.ir.layout import Layout
from refunc.ir.scope import Scope, is_input
from refunc.ir.sizes import Int, example, known
from refunc.ops.step_search import steps_between
from refunc.ops.steps import Anywhere, Detach, Step

aten = torch.ops.aten

_ALLOCATE_GAPS = (aten.empty_strided.default, aten.new_empty_strided.default)


@dataclass(eq=False, slots=True)
class Alias:
    """One way of seeing a storage: its base, or a step from another alias."""

    storage: Storage
    layout: Layout
    parent: Alias | None = None
    step: Step | None = None  # None where it shows just what its parent shows.
    # The node that computes it: a view of `source` that can be rewired, or a root.
    node: Node | None = None
    index: int | None = None  # Which of that node's results,
    picker: Node | None = None  # and a getitem node that takes it out.
    source: Alias | None = None
    absolute: bool = False  # That node counts from the start of the storage.
    repeats: bool = False  # The path holds a step that cannot be undone.
    detached: Alias | None = None  # The last detach on the path.

    def path(self) -> Iterator[Alias]:
        """This alias, then each one above it."""
        alias: Alias | None = self
        while alias is not None:
            yield alias
            alias = alias.parent


@dataclass(eq=False)
class Storage:
    """Roots are the tensors that the graph gives in this storage. The base holds them all.

    Where no root does, the base is a flat tensor that exists only in the plan.
    """

    base: Alias = field(init=False)
    roots: list[Alias] = field(default_factory=list)
    written: dict[Alias, None] = field(default_factory=dict)  # The roots that some write reaches.
    writes: int = 0
    viewed: bool = False
    doubt: str | None = None  # Why it may have aliases that the plan does not know.

    @property
    def external(self) -> bool:
        return is_input(self.roots[0].node)

    @property
    def key(self) -> tuple[Node | None, int | None]:
        return self.roots[0].node, self.roots[0].index


class StaleValues(InputError):
    """torch 2.13 gives an inactive dropout the strides of a copy, and all later values follow from that."""

    def __init__(self) -> None:
        super().__init__("a view's meta['val'] does not fit the strides of its argument. Trace the graph again.")


class NeedsFlatBase(Exception):
    """Planning must start again, with a flat base of this length under the storage."""

    def __init__(self, storage: Storage, length: Int) -> None:
        self.key, self.length = storage.key, length


Root = tuple[Node, int | None, Layout]


class Storages:
    def __init__(self, scope: Scope, flat_lengths: dict[tuple[Node | None, int | None], Int]) -> None:
        self._scope = scope
        self._flat_lengths = flat_lengths
        self.all: list[Storage] = []

    def create(self, roots: Sequence[Root]) -> list[Alias]:
        """An alias for each of some tensors that lie in one allocation."""
        if len(roots) == 1:
            return self._storage(roots).roots
        made = (root for group in _overlapping_groups(roots) for root in self._storage(group).roots)
        by_origin = {(root.node, root.index): root for root in made}
        return [by_origin[node, index] for node, index, _ in roots]

    def _storage(self, roots: Sequence[Root]) -> Storage:
        storage = Storage()
        self.all.append(storage)
        storage.roots = [Alias(storage, layout, node=node, index=index) for node, index, layout in roots]
        storage.base = first = storage.roots[0]
        if len(roots) > 1:
            storage.base = max(storage.roots, key=lambda root: example(root.layout.numel) * root.layout.dtype.itemsize)
        if storage.key in self._flat_lengths:
            storage.base = Alias(storage, first.layout.fresh([self._flat_lengths[storage.key]]))
        for root in storage.roots:
            if root is not storage.base:
                root.parent = self.place(storage, root.layout, None)
        return storage

    def extend(self, alias: Alias, steps: Iterable[Step], *, growing: bool = False) -> Alias:
        """A new alias, `steps` away from `alias`."""
        start = alias
        for step in steps:
            layout = step.layout(self._scope, alias.layout)
            if layout is None:
                raise StaleValues
            if isinstance(step, Anywhere):
                alias = self.place(alias.storage, layout, alias.detached, growing=growing)
                alias = Alias(alias.storage, layout, alias, detached=alias.detached, absolute=True)
            else:
                if type(step) is Detach and alias.repeats and not overlap.may_overlap_itself(layout):
                    alias = self.place(alias.storage, layout, alias.detached)  # Writes must pass this very step.
                repeats = alias.repeats or not step.invertible
                alias = Alias(alias.storage, layout, alias, step, repeats=repeats, detached=alias.detached)
                if type(step) is Detach:
                    alias.detached = alias
        alias.storage.viewed = True
        if alias is start:
            return Alias(alias.storage, alias.layout, alias, repeats=alias.repeats, detached=alias.detached)
        return alias

    def place(self, storage: Storage, layout: Layout, detached: Alias | None, *, growing: bool = False) -> Alias:
        """The alias with this layout, reached from the base by steps that can all be undone."""
        parts = [root.layout for root in storage.roots]
        uninitialized = growing or getattr(storage.roots[0].node, "target", None) in _ALLOCATE_GAPS
        if (storage.external or not uninitialized) and overlap.within(layout, parts) is Answer.NO:
            raise Unsupported(
                f"It reaches storage outside `{storage.roots[0].node}`, which the graph cannot see as a tensor. "
                "Pass in the whole tensor, and take the slice inside the graph."
            )
        if detached and not detached.repeats:
            steps = steps_between(self._scope, detached.layout, layout)
            if steps is not None:
                return self.extend(detached, steps)
        steps = steps_between(self._scope, storage.base.layout, layout)
        if steps is None:
            length = _length_of([storage.base.layout, *parts, layout], parts[0].dtype)
            if storage.key in self._flat_lengths and example(length) <= example(self._flat_lengths[storage.key]):
                raise Unsupported("Its elements do not line up with those of its base. Write to a clone.")
            raise NeedsFlatBase(storage, length)
        return self.extend(storage.base, [Detach(), *steps] if detached else steps)


def _length_of(layouts: Sequence[Layout], dtype: torch.dtype) -> Int:
    """How many elements of `dtype` hold all these layouts."""
    length = 0
    for each in layouts:
        end = -(-(each.offset + each.span) * each.dtype.itemsize // dtype.itemsize)
        length = end if known(end >= length) else torch.sym_max(length, end)
    return length


def _overlapping_groups(roots: Sequence[Root]) -> list[list[Root]]:
    """Tensors that share an allocation but no element, like packed weights, are independent."""
    graph: nx.Graph = nx.Graph()
    graph.add_nodes_from(range(len(roots)))
    graph.add_edges_from(overlap.neighbours([layout.example for _, _, layout in roots]))
    return [[roots[index] for index in sorted(group)] for group in nx.connected_components(graph)]
