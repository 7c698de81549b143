"""The fewest ops that a backend would have to add for a graph that cannot be lowered."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import networkx as nx
import torch

from refunc import _torch
from refunc.errors import op_name
from refunc.legalize.search import Goal, Rewrite, Search

_KEPT = 24  # The problem is NP-hard, so each call keeps only its smallest sets.
_MOST_RECORDINGS = 500  # After these, a call that is not solved yet counts as one to add.
_MOST_RETRIES = 5
Additions = list[frozenset[str]]


def fewest_ops(search: Search, stuck: Collection[Goal], graph: nx.DiGraph[Goal | Rewrite]) -> list[str]:
    """`graph` holds the `failures`. The result is empty if every set found would hold a prim, or a wide dtype."""
    found = _smallest_set(search, graph, stuck)
    # A call that the search gave up on may need no op of its own, once the others are there.
    unsure = {op_name(goal.target) for goal in graph if isinstance(goal, Goal) and not graph.out_degree(goal)}
    for name in sorted(unsure.intersection(found)) if 1 < len(found) <= _MOST_RETRIES else ():
        fewer = [other for other in found if other != name]
        wider = search.variant(added=fewer)
        if all(op_name(goal.target) in fewer or wider.lowers(goal) for goal in stuck):
            found = fewer
    return found


def _smallest_set(search: Search, graph: nx.DiGraph[Goal | Rewrite], stuck: Collection[Goal]) -> list[str]:
    ranks: dict[str, int] = {}
    for goal in sorted((vertex for vertex in graph if isinstance(vertex, Goal)), key=lambda goal: len(goal.path)):
        is_core = torch.Tag.core in getattr(goal.target, "tags", ())
        ranks.setdefault(op_name(goal.target), len(goal.path) + (0 if is_core else 100))

    def smallest(sets: Iterable[frozenset[str]]) -> Additions:
        """Among sets of one size, core ops come first, and then those near the graph's own."""
        kept: Additions = []
        for names in sorted(set(sets), key=lambda ops: (len(ops), sum(map(ranks.__getitem__, ops)), sorted(ops))):
            if len(kept) < _KEPT and not any(other <= names for other in kept):
                kept.append(names)
        return kept

    def for_all(goals: Iterable[Goal | Rewrite]) -> Additions:
        combined: Additions = [frozenset()]
        for goal in goals:
            combined = smallest(a | b for a in combined for b in options[goal])
        return combined

    options: dict[Goal | Rewrite, Additions] = {vertex: [] for vertex in graph}
    itself = {goal: _itself(search, goal) for goal in graph if isinstance(goal, Goal)}
    pending = dict.fromkeys(nx.dfs_postorder_nodes(graph))
    while pending:
        del pending[vertex := next(iter(pending))]
        if isinstance(vertex, Rewrite):
            sets = for_all(graph.successors(vertex))
        else:
            below = (names for rewrite in graph.successors(vertex) for names in options[rewrite])
            sets = smallest([*options[vertex], *itself[vertex], *below])
        if sets != options[vertex]:
            options[vertex] = sets
            pending.update(dict.fromkeys(graph.predecessors(vertex)))
    return sorted(next(iter(for_all(stuck)), ()))


def _itself(search: Search, goal: Goal) -> Additions:
    is_prim = isinstance(goal.target, _torch.OpOverload) and goal.target.namespace == "prims"
    return [] if is_prim or search.is_ruled_out(goal) else [frozenset([op_name(goal.target)])]


def failures(search: Search, stuck: Collection[Goal]) -> nx.DiGraph[Goal | Rewrite]:
    """The calls with no lowering, and their rewrites. The search left each at its first such call; this goes on."""
    graph: nx.DiGraph[Goal | Rewrite] = nx.DiGraph()
    graph.add_nodes_from(stuck)
    pending, limit = list(stuck), search.recordings + _MOST_RECORDINGS
    for goal in pending:
        for rewrite in list(search.graph.successors(goal)) if goal.solved else ():
            graph.add_edge(goal, rewrite)
            for call in search.graph.successors(rewrite):
                assert isinstance(call, Goal)
                if search.recordings < limit:
                    search.solve(call)
                if call.rewrite is None:
                    pending += [] if call in graph else [call]
                    graph.add_edge(rewrite, call)
    return graph
