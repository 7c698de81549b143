"""The alias graph: the one structure that answers who shares with whom.

Vertices are fx nodes. An edge's `kind` is one of
  view    a result of the second node lies, or may lie, in the storage of the first
  write   the second node writes to the first
  read    the second node only reads the first
  shares  two inputs lie in one storage
An edge's `links` say how each result shares.
The graph grows outward from the nodes asked about, so its size does not depend on the rest of the program.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import networkx as nx
from torch.fx import Node

from refunc.aliasing.links import NOTHING_SHARED, Link, Sharing, Sibling, Slot, Unknown, View, picked
from refunc.ir.layout import Info, Layout
from refunc.ir.scope import Placement, Scope
from refunc.ops import effects
from refunc.ops.effects import Kind
from refunc.ops.step_search import follow
from refunc.ops.steps import Step


@dataclass(frozen=True)
class Location:
    """Where a tensor lies: some views away from the node that owns its storage."""

    root: Node
    allocation: Hashable
    start: Info  # What the root is.
    steps: tuple[Step, ...]
    views: tuple[Node, ...]  # The nodes that take the steps.
    doubts: tuple[Node, ...] = ()  # Other nodes whose storage it may share.

    def placement(self, scope: Scope, fallback: Layout) -> Placement:
        reached = follow(scope, self.start, self.steps) if isinstance(self.start, Layout) else None
        return Placement(self.allocation, reached or fallback)


Edges: TypeAlias = Mapping[Node, Mapping[str, Any]]  # By the node at the other end.
_NO_EDGES: Edges = {}


class _Graph(nx.DiGraph):
    """Gives a vertex's edges without the views that networkx wraps them in, which cost more than the look-up."""

    _pred: Mapping[Node, Edges]
    _succ: Mapping[Node, Edges]

    def edges_into(self, node: Node) -> Edges:
        return self._pred.get(node, _NO_EDGES)

    def edges_from(self, node: Node) -> Edges:
        return self._succ[node]


class AliasGraph:
    """Get one with `aliases_of`. `describe` tells what one call does."""

    def __init__(self, scope: Scope, describe: Callable[[AliasGraph, Node], Sharing]) -> None:
        self.scope, self.describe = scope, describe
        self.graph = _Graph()
        self._siblings: dict[Node, dict[Slot, Link]] = {}  # Results that share only with each other.
        self._described: set[Node] = set()
        self._explored: set[Node] = set()
        self._allocations: dict[Node, frozenset[Hashable]] = {}

    def sources(self, node: Node) -> list[Node]:
        """The arguments whose storage the node's results may share."""
        return [source for source, edge in self._edges_into(node) if "links" in edge]

    def written(self, node: Node) -> list[Node]:
        """The arguments that an op, or the subgraphs of a higher-order op, write to."""
        return [source for source, edge in self._edges_into(node) if edge["kind"] == "write"]

    def links(self, node: Node) -> dict[Slot, Link]:
        """The link of each result that has one. A `getitem` has none: ask for that of the result that it picks."""
        found = {slot: link for _, edge in self._edges_into(node) for slot, link in edge.get("links", {}).items()}
        return found | self._siblings[node] if node in self._siblings else found

    def link(self, node: Node, slot: Slot) -> Link | None:
        for _, edge in self._edges_into(node):
            if "links" in edge and (link := edge["links"].get(slot) or edge["links"].get(None)):
                return link
        return self._siblings.get(node, {}).get(slot)

    def locate(self, node: Node) -> Location:
        """Follow a tensor's views up to the node that owns its storage."""
        climbed: list[tuple[Node, tuple[Step, ...]]] = []
        producer, slot = self._result(node)
        while isinstance(link := self.link(producer, slot), View):
            if effects.kind_of(producer) is not Kind.WRITER:
                climbed.append((producer, link.steps))
            node = link.source
            producer, slot = self._result(node)
        steps = tuple(step for _, each in reversed(climbed) for step in each)
        views = tuple(view for view, _ in reversed(climbed))
        if node in self.scope.inputs:
            return Location(node, *self.scope.inputs[node], steps, views)
        if isinstance(link, Sibling):
            return Location(node, (producer, link.placement.allocation), link.placement.layout, steps, views)
        doubts = link.sources if isinstance(link, Unknown) else ()
        return Location(node, (producer, slot), self.scope.info(node), steps, views, doubts)

    def allocations(self, node: Node) -> frozenset[Hashable]:
        """Every allocation that a tensor may lie in."""
        if node not in self._allocations:
            found, pending = set(), [node]
            while pending:
                location = self.locate(pending.pop())
                if location.allocation not in found:
                    found.add(location.allocation)
                    pending += location.doubts
            self._allocations[node] = frozenset(found)
        return self._allocations[node]

    def users(self, node: Node) -> Iterator[Node]:
        """The users of the node, and of everything that may be a view of it."""
        pending, seen = [node], {node}
        for each in pending:
            self._explore(each)
            for user, edge in list(self.graph.edges_from(each).items()):
                if edge["kind"] != "shares":
                    yield user
                if "links" in edge and user not in seen:
                    seen.add(user)
                    pending.append(user)

    def escapes(self, node: Node) -> bool:
        """Whether the node, or a view of it, is an output or the argument of a write."""
        return any(user.op == "output" or effects.kind_of(user) is Kind.WRITER for user in self.users(node))

    def components(self, nodes: Iterable[Node]) -> list[set[Node]]:
        """The sets of nodes that share storage with these, or write to it. Their readers join the graph too."""
        found: list[set[Node]] = []
        seen: set[Node] = set()
        for start in nodes:
            if start in seen:
                continue
            seen.add(start)
            component = [start]
            for node in component:  # The graph grows on the way, so networkx cannot do this search.
                self._explore(node)
                for edges in (self.graph.edges_into(node), self.graph.edges_from(node)):
                    for other in edges:
                        if other not in seen and edges[other]["kind"] != "read":
                            seen.add(other)
                            component.append(other)
            found.append(set(component))
        return found

    def _result(self, node: Node) -> tuple[Node, Slot]:
        results, index = picked(self.scope, node) or (node, None)
        return results, index % len(self.scope.parts(results)) if isinstance(index, int) else None

    def _edges_into(self, node: Node) -> Iterable[tuple[Node, Mapping[str, Any]]]:
        if node not in self._described:
            self._describe(node)
        return self.graph.edges_into(node).items()

    def _describe(self, node: Node) -> None:
        """Add the edges by which the node shares with its arguments, or writes to them."""
        sharing = self.describe(self, node)
        self._described.add(node)
        if sharing is NOTHING_SHARED:
            return
        links: dict[Node, dict[Slot, Link]] = {source: {} for source in sharing.adopted}
        if node.target is operator.getitem and (pick := picked(self.scope, node)):
            links[pick[0]] = {}
        for slot, link in sharing.links.items():
            if isinstance(link, Sibling):
                self._siblings.setdefault(node, {})[slot] = link
            else:
                for source in (link.source,) if isinstance(link, View) else link.sources:
                    links.setdefault(source, {})[slot] = link
        written = dict.fromkeys(sharing.written)
        for source in written | links:
            own = {"links": links[source]} if source in links else {}
            self.graph.add_edge(source, node, kind="write" if source in written else "view", **own)

    def _explore(self, node: Node) -> None:
        """Add every edge of the node."""
        if node in self._explored:
            return
        self._explored.add(node)
        for each in (node, *node.users):
            if each not in self._described:
                self._describe(each)
        if node not in self.graph:
            self.graph.add_node(node)
        known = self.graph.edges_from(node)
        for user in node.users:
            if user not in known:
                self.graph.add_edge(node, user, kind="read")
        if node in self.scope.inputs:
            for other in self._inputs_by_allocation.pop(self.scope.inputs[node].allocation, ()):
                if other is not node:
                    self.graph.add_edge(node, other, kind="shares")

    @cached_property
    def _inputs_by_allocation(self) -> dict[Hashable, list[Node]]:
        groups = collections.defaultdict(list)
        for node, placement in self.scope.inputs.items():
            groups[placement.allocation].append(node)
        return groups
