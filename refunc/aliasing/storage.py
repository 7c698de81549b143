"""Storages, and the tensors in them as paths of steps from a base."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import networkx as nx
import torch
from torch.fx import Node

from refunc.aliasing.views import ViewTree
from refunc.errors import Unsupported
from refunc.ir import overlap
from refunc.ir.lattice import Answer
from refunc.ir.layout import Layout
from refunc.ir.scope import Scope, is_input
from refunc.ir.sizes import Int, example, known
from refunc.ops import traits
from refunc.ops.step_search import box, box_as_in_example, steps_between
from refunc.ops.steps import Anywhere, Detach, Permute, Reinterpret, Reshape, Select, Slice, Squeeze, Step, Verbatim
from refunc.ops.traits import Trait

_PLAIN = (Select, Slice, Permute, Reshape)
_MOST_PLAIN_STEPS = 8


@dataclass(eq=False)
class Alias(ViewTree["Alias", Layout]):
    """One tensor in a storage: its base, or a view step from another alias."""

    storage: Storage = field(kw_only=True)
    # The node that computes it: a view of `source` that can be rewired, or a root.
    node: Node | None = None
    index: int | None = None  # Which of that node's results,
    picker: Node | None = None  # and a getitem node that takes it out.
    source: Alias | None = None
    depth: int = 0  # How many plain steps in a row lead to it.
    absolute: bool = False  # That node counts from the start of the storage.
    repeats: bool = False  # The path holds a step that cannot be undone exactly.
    detached: Alias | None = None  # The last detach on the path.

    @property
    def above(self) -> Alias:
        """The parent, for any alias but the base."""
        assert self.parent is not None
        return self.parent


@dataclass(eq=False)
class Storage:
    """Roots are the tensors that the graph gives in this storage. The base holds them all.

    Where no root does, the base is a flat tensor that exists only in the plan.
    """

    base: Alias = field(init=False)
    roots: list[Alias] = field(default_factory=list)
    written: dict[Alias, Node] = field(default_factory=dict)  # The roots that a write may reach, and the last one.
    external: bool = False  # Its roots are inputs of the graph.
    writes: int = 0
    viewed: bool = False
    by_address: bool = False  # Some alias is given by its place in memory, so the roots' strides matter.
    by_offset: bool = False  # That place counts from the start of the storage, so their offset matters too.
    stepped: bool = False  # Some alias is a step away that needs a fixed rank.
    shaped_by_example: bool = False  # Such a step starts from an alias that has another shape at size 1.
    strides_vary: bool = False  # At size 1 its base has other strides than its layout says.
    doubt: str | None = None  # Why it may have aliases that the plan does not know.

    @property
    def owner(self) -> Node:
        """The node that gives the first root."""
        node = self.roots[0].node
        assert node is not None
        return node


Root = tuple[Node, int | None, Layout]


class Storages:
    """The storages of one region."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.all: list[Storage] = []

    def create(self, roots: Sequence[Root]) -> list[Alias]:
        """An alias for each of some tensors that lie in one allocation."""
        if len(roots) == 1:
            return self._storage(roots).roots
        made = (root for group in self._overlapping_groups(roots) for root in self._storage(group).roots)
        by_origin = {(root.node, root.index): root for root in made}
        return [by_origin[node, index] for node, index, _ in roots]

    def _from_caller(self, roots: Sequence[Root]) -> bool:
        """Whether only the example tells how they alias."""
        return is_input(roots[0][0]) and not self._scope.is_subgraph

    def _overlapping_groups(self, roots: Sequence[Root]) -> list[list[Root]]:
        """Tensors that share an allocation but no element, like packed weights, are independent."""
        graph: nx.Graph[int] = nx.empty_graph(len(roots))
        sampled = self._from_caller(roots)
        graph.add_edges_from(overlap.neighbours([layout.example if sampled else layout for _, _, layout in roots]))
        return [[roots[index] for index in sorted(group)] for group in nx.connected_components(graph)]

    def _storage(self, roots: Sequence[Root]) -> Storage:
        storage = Storage(external=is_input(roots[0][0]))
        self.all.append(storage)
        storage.roots = [Alias(layout, storage=storage, node=node, index=index) for node, index, layout in roots]
        storage.base = largest = storage.roots[0]
        if len(roots) > 1:
            storage.base = largest = max(storage.roots, key=_example_bytes)
        for root in storage.roots:
            if root is largest:
                continue
            alike = root.layout.dtype == largest.layout.dtype and root.layout.bits == largest.layout.bits
            box = box_as_in_example(largest.layout, root.layout) if alike and self._from_caller(roots) else None
            if box is None:
                root.parent = self.place(storage, root.layout, None)
            else:  # It is the same part of the larger input at every size, which the result checks.
                root.layout, root.parent = box.layout, self._follow(largest, box.steps)
        return storage

    def extend(self, alias: Alias, steps: Iterable[Step], *, growing: bool = False) -> Alias | None:
        """A new alias, `steps` away from `alias`. None if its strides do not allow them."""
        start = alias
        for step in steps:
            layout = step.layout(self._scope, _as_in_eager(alias) if isinstance(step, Anywhere) else alias.layout)
            if layout is None:
                return None
            if isinstance(step, Anywhere):
                _check_reach(alias.storage, layout, growing)
                alias = self.place(alias.storage, layout, alias.detached)
                alias = Alias(layout, alias, storage=alias.storage, detached=alias.detached, absolute=True)
                alias.repeats, alias.storage.by_address = overlap.may_overlap_itself(layout), True
                alias.storage.by_offset |= not step.relative
                continue
            if type(step) is Detach and alias.repeats and not overlap.may_overlap_itself(layout):
                alias = self.place(alias.storage, layout, alias.detached)  # Writes must pass this very step.
            alias = _stepped(alias, step, layout)
            if alias.depth > _MOST_PLAIN_STEPS and not alias.repeats:
                alias = self._shortened(alias)
        alias.storage.viewed = True
        return _stepped(alias, None, alias.layout) if alias is start else alias

    def _shortened(self, alias: Alias) -> Alias:
        """A write costs one scatter for each step, so a long chain of slices becomes one."""
        top = next(view for view in alias.upwards() if not view.depth)
        steps = box(top.layout, alias.layout)
        if steps is None or len(steps) >= alias.depth:
            alias.depth = 0
            return alias
        return _stepped(self._follow(top, steps), None, alias.layout)

    def _follow(self, alias: Alias, steps: Iterable[Step]) -> Alias:
        """As `extend`, for steps that were found from the layouts, and so fit."""
        alias.storage.viewed = True
        for step in steps:
            layout = step.layout(self._scope, alias.layout)
            assert layout is not None
            alias = _stepped(alias, step, layout)
        return alias

    def place(self, storage: Storage, layout: Layout, detached: Alias | None) -> Alias:
        """The alias with this layout, reached from the base by steps that can all be undone."""
        if detached and not detached.repeats:
            steps = steps_between(self._scope, detached.layout, layout)
            if steps is not None:
                return self._follow(detached, steps)
        steps = steps_between(self._scope, storage.base.layout, layout)
        if steps is None:
            self._put_flat_base_under(storage, layout)
            steps = self._steps_from_flat(storage.base, layout)
        return self._follow(storage.base, [Detach(), *steps] if detached else steps)

    def _put_flat_base_under(self, storage: Storage, layout: Layout) -> None:
        old, first = storage.base, storage.roots[0].layout
        length = _length_of([old.layout, *(root.layout for root in storage.roots), layout], first.dtype)
        storage.base = Alias(first.fresh([length]), storage=storage)
        old.parent = self._follow(storage.base, self._steps_from_flat(storage.base, old.layout))

    def _steps_from_flat(self, flat: Alias, layout: Layout) -> list[Step]:
        steps = steps_between(self._scope, flat.layout, layout)
        if steps is None:
            raise Unsupported("Its elements do not line up with those of its base. Write to a clone.")
        return steps


def _stepped(parent: Alias, step: Step | None, layout: Layout) -> Alias:
    alias = Alias(layout, parent, step, storage=parent.storage, repeats=parent.repeats, detached=parent.detached)
    if step is None:
        alias.depth = parent.depth
    elif type(step) is Detach:
        alias.detached = alias
    elif type(step) not in (Squeeze, Verbatim):
        from_the_end = type(step) is Select and step.dim < 0
        alias.storage.shaped_by_example |= parent.inexact and not (isinstance(step, Reinterpret) or from_the_end)
        alias.depth = parent.depth + 1 if type(step) in _PLAIN else 0
        # Negating a complex number twice can change the sign of a zero, so only the part written may be negated.
        alias.repeats |= not step.invertible or (layout.neg and layout.dtype.is_complex)
        alias.storage.stepped = True
    return alias


def _as_in_eager(alias: Alias) -> Layout:
    """Its layout, with the right offset even where it is empty."""
    layout = alias.layout
    past = sum(
        view.step.overshoot(view.above.layout, view.layout) * view.layout.dtype.itemsize
        for view in alias.upwards()
        if view.step
    )
    return layout.at(layout.size, layout.stride, layout.offset - past // layout.dtype.itemsize)


def _check_reach(storage: Storage, layout: Layout, growing: bool) -> None:
    uninitialized = not storage.external and (growing or traits.has(storage.owner, Trait.ALLOCATES_NON_DENSE))
    if not uninitialized and overlap.within(layout, [root.layout for root in storage.roots]) is Answer.NO:
        raise Unsupported(
            f"It reaches storage outside `{storage.owner}`, which the graph cannot see as a tensor. "
            "Pass in the whole tensor, and take the slice inside the graph."
        )


def _example_bytes(root: Alias) -> int:
    return example(root.layout.numel) * root.layout.dtype.itemsize


def _length_of(layouts: Sequence[Layout], dtype: torch.dtype) -> Int:
    """How many elements of `dtype` hold all these layouts."""
    length: Int = 0
    for layout in layouts:
        end = -(-(layout.offset + layout.span) * layout.dtype.itemsize // dtype.itemsize)
        length = end if known(end >= length) else torch.sym_max(length, end)
    return length
