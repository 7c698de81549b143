"""The alias graph of a scope, and its regions: the components that hold a write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from refunc.aliasing import links, subgraph_links
from refunc.aliasing.graph import AliasGraph
from refunc.ir.scope import Scope
from refunc.ops import subgraphs


@dataclass(frozen=True)
class Region:
    """A connected set of aliases that holds a write. All three are in graph order."""

    nodes: tuple[Node, ...]
    writes: tuple[Node, ...]
    readers: tuple[Node, ...]


def aliases_of(scope: Scope) -> AliasGraph:
    if AliasGraph not in scope.cache:
        scope.cache[AliasGraph] = AliasGraph(scope, _describe)
    return scope.cache[AliasGraph]


def _describe(aliases: AliasGraph, node: Node) -> links.Sharing:
    if subgraphs.name_of(node):
        return subgraph_links.of_higher_order(aliases, node)
    return links.of_call(aliases.scope, node)


def inner_scopes(scope: Scope) -> list[Scope]:
    """A scope for each subgraph that the graph runs itself."""
    nodes = subgraphs.higher_order_nodes(scope.module)
    users = {subgraphs.body_of(reference): node for node in nodes for reference in subgraphs.flow_of(node).bodies}
    return [subgraph_links.inner_scope(aliases_of(scope), node, body) for body, node in users.items()]


def find_regions(scope: Scope, writes: Sequence[Node]) -> list[Region]:
    aliases, position, writing = aliases_of(scope), scope.position.__getitem__, set(writes)
    found = []
    for component in aliases.components(writes):
        nodes = sorted(component, key=position)
        readers = {user for node in nodes for user in aliases.graph.successors(node)} - component
        found.append(
            Region(tuple(nodes), tuple(filter(writing.__contains__, nodes)), tuple(sorted(readers, key=position)))
        )
    return sorted(found, key=lambda region: position(region.writes[0]))
