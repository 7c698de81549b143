"""The alias graph: which nodes share a storage that is written, and who reads them.

Vertices are fx nodes. An edge's `kind` is one of
  view    the second node's result lies in the storage of the first
  write   the second node writes to the first
  read    the second node only reads the first
  shares  two inputs lie in one storage
It is grown outward from the writes, so its size does not depend on the rest of the graph.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import networkx as nx
import torch
from torch.fx import Node

from refunc.aliasing import links as sharing
from refunc.aliasing import scan
from refunc.ir.layout import leaves
from refunc.ir.scope import Scope


@dataclass(frozen=True)
class Region:
    """A connected set of aliases that holds a write. All three are in graph order."""

    nodes: tuple[Node, ...]
    writes: tuple[Node, ...]
    readers: tuple[Node, ...]


def alias_graph(scope: Scope, writes: Sequence[Node]) -> nx.DiGraph:
    neighbours: dict[Hashable, list[Node]] = collections.defaultdict(list)
    for node, placement in scope.inputs.items():
        neighbours[placement.memory].append(node)
    kinds: dict[tuple[Node, Node], str] = {}
    parents: dict[Node, Sequence[Node]] = {}
    for write in writes:
        targets = scan.written(scope, write)
        kinds.update({(target, write): "write" for target in targets})
        adopted = leaves(write.args[1:2], Node) if write.target is torch.ops.aten.set_.source_Tensor else []
        parents[write] = [*targets, *adopted, *sharing.sources(scope, write)]

    def parents_of(node: Node) -> Sequence[Node]:
        if node not in parents:
            parents[node] = sharing.sources(scope, node)
        return parents[node]

    members: dict[Node, None] = {}
    pending = list(writes)
    while pending:
        node = pending.pop()
        if node in members:
            continue
        members[node] = None
        pending += parents_of(node)
        for user in node.users:
            joins = node in parents_of(user)
            kinds.setdefault((node, user), "view" if joins else "read")
            if joins:
                pending.append(user)
        if node in scope.inputs:
            for other in neighbours.pop(scope.inputs[node].memory, ()):
                if other is not node:
                    kinds[node, other] = "shares"
                    pending.append(other)
    graph: nx.DiGraph = nx.DiGraph()
    graph.add_nodes_from(members, aliases=True)
    graph.add_nodes_from(writes, writes=True)
    graph.add_edges_from((source, user, {"kind": kind}) for (source, user), kind in kinds.items())
    return graph


def regions(scope: Scope, graph: nx.DiGraph) -> list[Region]:
    joined: nx.Graph = nx.Graph()
    joined.add_nodes_from(node for node, role in graph.nodes(data=True) if "aliases" in role)
    joined.add_edges_from((a, b) for a, b, edge in graph.edges(data=True) if edge["kind"] != "read")
    found = []
    for component in nx.connected_components(joined):
        nodes = sorted(component, key=scope.position.__getitem__)
        readers = {user for node in nodes for user in graph.successors(node)} - component
        writes = (node for node in nodes if graph.nodes[node].get("writes"))
        found.append(Region(tuple(nodes), tuple(writes), tuple(sorted(readers, key=scope.position.__getitem__))))
    return sorted(found, key=lambda region: scope.position[region.writes[0]])
