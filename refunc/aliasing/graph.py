"""The alias graph: which tensors share a storage, and which calls write or read them.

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
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import networkx as nx
from torch.fx import Node

from refunc.aliasing.links import NOTHING_SHARED, Link, Sharing, Sibling, Slot, Unknown, picked
from refunc.aliasing.views import View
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


class AliasGraph:
    """Get one with `aliases_of`. `describe` tells what one call does."""

    def __init__(self, scope: Scope, describe: Callable[[AliasGraph, Node], Sharing]) -> None:
        self.scope, self.describe = scope, describe
        self.graph: nx.DiGraph[Node] = nx.DiGraph()
        self._siblings: dict[Node, dict[Slot, Link]] = {}  # Results that share only with each other.
        self._described: set[Node] = set()
        self._components: dict[Node, set[Node]] = {}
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
        steps = tuple(step for _, hop in reversed(climbed) for step in hop)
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

        def views(source: Node) -> Iterator[Node]:
            return (user for user, edge in self.graph.succ[source].items() if "links" in edge)

        self.component(node)
        below = (view for _, view in nx.generic_bfs_edges(self.graph, node, views))
        return (user for alias in itertools.chain([node], below) for user in alias.users)

    def escapes(self, node: Node) -> bool:
        """Whether the node, or a view of it, is an output or the argument of a write."""
        return any(user.op == "output" or effects.kind_of(user) is Kind.WRITER for user in self.users(node))

    def components(self, nodes: Iterable[Node]) -> list[set[Node]]:
        return list({id(component): component for component in map(self.component, nodes)}.values())

    def component(self, start: Node) -> set[Node]:
        """The nodes that share storage with this one, or write to it. They and their readers join the graph."""
        if start not in self._components:
            found, pending = {start}, [start]
            for node in pending:  # This is what makes the graph grow, so no search of networkx's can do it.
                self._explore(node)
                for other, edge in itertools.chain(self.graph.pred[node].items(), self.graph.succ[node].items()):
                    if edge["kind"] != "read" and other not in found:
                        found.add(other)
                        pending.append(other)
            self._components.update(dict.fromkeys(found, found))
        return self._components[start]

    def _result(self, node: Node) -> tuple[Node, Slot]:
        results, index = picked(self.scope, node) or (node, None)
        return results, index % len(self.scope.parts(results)) if isinstance(index, int) else None

    def _edges_into(self, node: Node) -> Iterable[tuple[Node, Mapping[str, Any]]]:
        if node not in self._described:
            self._describe(node)
        return self.graph.pred[node].items() if node in self.graph else ()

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
        for neighbor in (node, *node.users):
            if neighbor not in self._described:
                self._describe(neighbor)
        if node not in self.graph:
            self.graph.add_node(node)
        known = self.graph.succ[node]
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
