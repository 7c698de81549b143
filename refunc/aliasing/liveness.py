"""Where each tensor lies, and which reads of those elements are still to come.

The views of one allocation form a tree of places, and each read is filed under the place that it reads.
A write then looks only at the branches that it may overlap, however many other parts are in use.
A result can be moved to the place of an older tensor, which is what writing in place does.
"""

from __future__ import annotations

import bisect
import collections
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch.fx import Node

from refunc import _torch
from refunc.aliasing import assumptions, view_or_copy
from refunc.aliasing.graph import AliasGraph
from refunc.aliasing.links import Sibling, Slot, picked
from refunc.aliasing.views import View, ViewTree
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves
from refunc.ir.overlap import may_overlap, may_overlap_itself
from refunc.ir.sizes import known
from refunc.ops import effects, traits
from refunc.ops.effects import Kind
from refunc.ops.step_search import steps_between
from refunc.ops.steps import Anywhere, Bounds, Detach, Step, Strided
from refunc.ops.traits import Trait


class Use(NamedTuple):
    user: Node
    tensor: Node


class Read(NamedTuple):
    time: int
    user: Node
    tensor: Node
    spared: Place | None = None  # The part that a scatter replaces, and so does not read.


@dataclass(eq=False)
class Place(ViewTree["Place", Layout | None]):
    """Some elements of one allocation, within those of the parent. The top has no layout, and stands for any."""

    node: Node | None = None  # For a child of the top, the input or result that lies there.
    _children: dict[Hashable, Place] = field(default_factory=dict)
    _ranges: dict[int, list[tuple[int, Place]]] = field(default_factory=dict)  # By dimension, in order of start.
    _widest: int = 0
    _others: list[Place] = field(default_factory=list)
    _reads: list[Read] = field(default_factory=list)
    _until: int = -1  # The last read here or below.

    @property
    def top(self) -> Place:
        return self.path()[-1]

    def route(self) -> View | None:
        """This place, as a view of the tensor that owns the allocation."""
        owner = self.path()[-2].node if self.parent else None
        return None if owner is None else View(owner, self.steps())

    def is_same(self, other: Place) -> bool:
        """Two inputs that share storage in the example need not do so in a call, so they never count."""
        if self.layout is None or other.layout is None:
            return False
        return self is other or (self.path()[-2] is other.path()[-2] and self.layout.same_elements(other.layout))

    def is_within(self, other: Place) -> bool:
        return any(map(other.is_same, self.path()))

    def may_meet(self, other: Place) -> bool:
        """For two places of one allocation."""
        return self.layout is None or other.layout is None or may_overlap(self.layout, other.layout)

    def child(self, layout: Layout, step: Step | None = None, name: Hashable = None) -> Place:
        key = (layout, name) if step is None else step.key
        if key not in self._children:
            made = self._children[key] = Place(layout, self, step)
            if (extent := self._extent(step)) is None:
                self._others.append(made)
            else:
                dim, start, end = extent
                bisect.insort(self._ranges.setdefault(dim, []), (start, made), key=lambda pair: pair[0])
                self._widest = max(self._widest, end - start)
        return self._children[key]

    def file(self, read: Read) -> None:
        self._reads.append(read)
        for place in self.path():
            place._until = max(place._until, read.time)

    def reads_from(self, now: int) -> Iterator[Read]:
        """The reads, at this time or later, that a write to this place would spoil. Time may not go back."""
        path = self.path()
        towards = {place.parent: place for place in path}
        pending = [path[-1]]
        for place in pending:
            if place._until >= now and (place in path or self.may_meet(place)):
                place._reads = [read for read in place._reads if read.time >= now]
                yield from (read for read in place._reads if not (read.spared and self.is_within(read.spared)))
                pending += place._children_near(towards.get(place))

    def _extent(self, step: Step | None) -> Bounds | None:
        """The bounds of a step from here, if disjoint bounds mean disjoint elements."""
        return step.bounds if step and step.bounds and self.is_injective else None

    @cached_property
    def is_injective(self) -> bool:
        """Whether it shows no element twice. A slice of such a tensor does not, whatever is known of its bounds."""
        inherited = (
            self.parent is not None and self.step is not None and self.step.invertible and self.parent.is_injective
        )
        return self.layout is not None and (
            (inherited and not isinstance(self.step, Strided)) or not may_overlap_itself(self.layout)
        )

    def _children_near(self, child: Place | None) -> Iterator[Place]:
        yield from self._others
        extent = child and self._extent(child.step)
        for dim, ranges in self._ranges.items():
            if extent and extent.dim == dim:
                bounds = extent.start - self._widest + 1, extent.end
                first, last = (bisect.bisect_left(ranges, bound, key=lambda pair: pair[0]) for bound in bounds)
                ranges = ranges[first:last]
            yield from (place for _, place in ranges)


class Liveness:
    """The places of one graph's tensors. Allocations are known by the tops of their trees."""

    def __init__(self, aliases: AliasGraph) -> None:
        self.aliases, self.scope = aliases, aliases.scope
        self.layouts: dict[Node, Layout] = {}  # Of the results whose strides have changed.
        self._tops: dict[Hashable, Place] = collections.defaultdict(lambda: Place(None))
        self._homes: dict[Node, Place] = {}  # Of the tensors that are no views.
        self._owners: dict[Hashable, list[Node]] = collections.defaultdict(list)
        self._listed: set[Node] = set()
        for node, placement in self.scope.inputs.items():
            self._owners[placement.allocation].append(node)

    def move(self, result: Node, place: Place) -> None:
        self._homes[result] = place

    def place_of(self, tensor: Node, steps: Iterable[Step] = ()) -> Place:
        """The place of a tensor, or of a view that these steps would take of it."""
        location = self.aliases.locate(tensor)
        if location.root not in self._homes:
            start = self.layouts.get(location.root, location.start)
            if not isinstance(start, Layout):  # One of a slice of results.
                return self._tops[location.allocation]
            name = location.root if location.root.op == "placeholder" else None
            home = self._homes[location.root] = self._tops[location.allocation].child(start, name=name)
            home.node = min(home.node or location.root, location.root, key=self.scope.position.__getitem__)
        return self.descend(self._homes[location.root], (*location.steps, *steps))

    def descend(self, place: Place, steps: Iterable[Step]) -> Place:
        for step in steps:
            if (source := place.layout) is None or isinstance(step, Detach):
                continue
            layout = step.layout(self.scope, source)
            if layout is None or place.inexact:
                place = place.top
            elif isinstance(step, Anywhere):
                sure = source.static or known(source.numel > 0)  # See `Step.overshoot`.
                place = self._anywhere(place.path()[-2], layout) if sure else place.top
            else:  # Undoing a permutation or a reshape leads back up, which keeps the tree shallow.
                above = place.path() if step.whole else ()
                same = (ancestor for ancestor in above if ancestor.layout and ancestor.layout.same_elements(layout))
                place = next(same, None) or place.child(layout, step)
        return place

    def _anywhere(self, home: Place, layout: Layout) -> Place:
        fixed = home.layout is not None and home.layout.static and layout.static
        steps = steps_between(self.scope, home.layout, layout) if home.layout and fixed else None
        return home.top.child(layout, name=home) if steps is None else self.descend(home, steps)

    def owners(self, root: Node) -> list[Node]:
        """The inputs, or the results of one call, that lie in the allocation of `root` and are no views."""
        allocation = self.aliases.locate(root).allocation
        if (pick := picked(self.scope, root)) and pick[0] not in self._listed:
            self._listed.add(pick[0])
            for user in filter(self.is_tensor, pick[0].users):
                if picked(self.scope, user):
                    self._owners[self.aliases.locate(user).allocation].append(user)
        return self._owners.get(allocation) or [root]

    def pickers(self, node: Node) -> dict[Slot, list[Node]] | None:
        """The `getitem` nodes that take each of a call's results. None if something uses several at once.

        If the op returns several lists, their tensors are numbered as one list.
        """
        if self.is_tensor(node):
            return {None: [node]}
        found: dict[Slot, list[Node]] = {}
        parts = self.scope.parts(node)
        returns_lists = _torch.aten_op(node.target) and all(isinstance(part, list | tuple) for part in parts)
        for user in node.users:
            pick = picked(self.scope, user)
            if pick is None or not isinstance(pick[1], int):
                return None
            slot = pick[1] % len(parts)
            if not returns_lists:
                found.setdefault(slot, []).append(user)
            elif (inner := self.pickers(user)) is None:
                return None
            else:
                before = len(leaves(parts[:slot], Layout))
                for index, nodes in inner.items():
                    found.setdefault(before + (index or 0), []).extend(nodes)
        return found

    def is_tensor(self, node: Node) -> bool:
        return node in self.scope.inputs or ("val" in node.meta and isinstance(self.scope.info(node), Layout))

    def is_certain(self, tensor: Node) -> bool:
        """Whether all that shares the tensor's storage is known, so that it may be written."""
        location = self.aliases.locate(tensor)
        pick = picked(self.scope, location.root)
        if pick and isinstance(pick[1], int):
            link = self.aliases.link(pick[0], pick[1] % len(self.scope.parts(pick[0])))
            if isinstance(link, Sibling):
                return False
        if any(map(self._may_be_either, (location.root, *location.views))) or self._is_subclass(location.root):
            return False
        return not location.doubts and isinstance(location.start, Layout) and location.start.opaque is None

    def _may_be_either(self, node: Node) -> bool:
        """Whether a call such as `reshape` may give a view in one call and a copy in another."""
        if not view_or_copy.chooses(node) or not self.is_tensor(source := node.all_input_nodes[0]):
            return False
        sizes = [n for n in self.scope.layout(source).size if not isinstance(n, int)]
        if sizes and not self.aliases.sources(node):
            return True
        return not all(
            assumptions.has_checked_strides(graph_input)
            for graph_input, _ in assumptions.inputs_behind(self.scope, [source])
        )

    def _is_subclass(self, node: Node) -> bool:
        return _torch.is_subclass(self.scope.attribute(node) if node.op == "get_attr" else node.meta.get("val"))

    def uses(self, owners: Iterable[Node]) -> list[Use]:
        """Each use of these tensors, and of all that may be a view of them."""
        owners = list(owners)
        allocations = {self.aliases.locate(owner).allocation for owner in owners}
        pending, seen = owners, set(owners)
        found = [Use(user, pick[0]) for pick in map(self._whole_list, owners) if pick for user in pick[1]]
        for tensor in pending:
            for user in tensor.users:
                found.append(Use(user, tensor))
                shares = tensor in self.aliases.sources(user)
                several = shares and self.is_tensor(user) and not self.is_tensor(tensor)
                apart = several and allocations.isdisjoint(self.aliases.allocations(user))
                if ((shares and not apart) or self._may_become_view(user, tensor)) and user not in seen:
                    seen.add(user)
                    pending.append(user)
        return found

    def _may_become_view(self, user: Node, tensor: Node) -> bool:
        return user.args[:1] == (tensor,) and not self.aliases.sources(user) and self._may_be_either(user)

    def _whole_list(self, owner: Node) -> tuple[Node, list[Node]] | None:
        """The call that `owner` is one result of, and the users that take its results whole."""
        pick = picked(self.scope, owner)
        if pick is None:
            return None
        key = Liveness._whole_list, pick[0]
        if key not in self.scope.cache:
            self.scope.cache[key] = [u for u in pick[0].users if not (picked(self.scope, u) and self.is_tensor(u))]
        return pick[0], self.scope.cache[key]

    def reads_data(self, user: Node) -> bool:
        """Whether a call looks at the elements of its arguments, which a view does not."""
        if picked(self.scope, user) or traits.has(user, Trait.READS_SHAPE_ONLY):
            return False
        if _torch.aten_op(user.target) is None or effects.kind_of(user) is not Kind.PURE:
            return True
        links = self.aliases.links(user)
        return len(links) < len(self.scope.parts(user)) or not all(isinstance(link, View) for link in links.values())

    def place_used(self, use: Use, top: Place) -> Place:
        """The elements of this allocation that a use may touch."""
        if traits.has(use.user, Trait.READS_STORAGE) and not self.aliases.sources(use.user):
            return top
        if not self.is_tensor(use.tensor):
            return top
        place = self.place_of(use.tensor)
        return place if place.top is top else top
