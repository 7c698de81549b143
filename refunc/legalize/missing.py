"""The error for a graph with no way down, and the fewest ops that a backend would have to add for it."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import networkx as nx
import torch
from torch.fx import Node

from refunc import _torch
from refunc.decompose.fragments import DECOMPOSED_FROM
from refunc.errors import DecompositionError, op_name, source_line
from refunc.legalize.search import Goal, Search, Way

_KEPT = 24  # The problem is NP-hard, so each call keeps only its smallest sets.
_MOST_RECORDINGS = 500  # After these, a call that is not solved yet counts as one to add.
_MOST_RETRIES = 5
Additions = list[frozenset[str]]


class NoWayDown(DecompositionError):
    """Some calls cannot be lowered to a backend's ops."""

    unreachable: list[str]  # The ops that are left.
    additions: list[str]  # Empty if no set was found.


def no_way_down(search: Search, left: list[Node]) -> NoWayDown:
    groups: dict[str, list[Node]] = {}
    for node in left:
        groups.setdefault(op_name(node.target), []).append(node)
    lines = [f"cannot legalize the graph: no way leads from {len(groups)} of its ops to those in `ops`"]
    for name, nodes in groups.items():
        lines.append(f"  {name}, {len(nodes)} call{'s' * (len(nodes) > 1)}")
        if source := next(filter(None, map(source_line, nodes)), None):
            lines.append(f"    {source}")
        if chain := next((_chain(node) for node in nodes if DECOMPOSED_FROM in node.meta), None):
            lines.append("    from " + " > ".join(chain))
    lines.append("Add each to `ops`, or give an entry for it, or for an op before it, in `decompositions`.")
    if additions := _additions(search, left):
        lines.append(f"The fewest ops found that would open a way: {', '.join(additions)}")
    error = NoWayDown("\n".join(lines))
    error.unreachable, error.additions = list(groups), additions
    return error


def _chain(node: Node) -> list[str]:
    return [*(step.op for step in node.meta.get(DECOMPOSED_FROM, ())), op_name(node.target)]


def _additions(search: Search, left: list[Node]) -> list[str]:
    """What the search never failed on, such as `cond`, has to be added itself."""
    chains = [_chain(node) for node in left]
    roots = {chain[0] for chain in chains}
    stuck = [goal for goal in search.stuck.values() if op_name(goal.target) in roots]
    found, searched = _fewest_ops(search, stuck), {op_name(goal.target) for goal in stuck}
    return sorted({*found, *(chain[-1] for chain in chains if chain[0] not in searched)}) if found or not stuck else []


def _fewest_ops(search: Search, stuck: Collection[Goal]) -> list[str]:
    """Empty if every set that is found would hold a prim."""
    graph = _failures(search, stuck)
    found = _smallest_set(graph, stuck)
    # A call that the search gave up on may need no op of its own, once the others are there.
    unsure = {op_name(each.target) for each in graph if isinstance(each, Goal) and not graph.out_degree(each)}
    for name in sorted(unsure.intersection(found)) if 1 < len(found) <= _MOST_RETRIES else ():
        if search.would_do(fewer := [each for each in found if each != name], stuck):
            found = fewer
    return found


def _smallest_set(graph: nx.DiGraph[Goal | Way], stuck: Collection[Goal]) -> list[str]:
    ranks: dict[str, int] = {}
    for goal in sorted((each for each in graph if isinstance(each, Goal)), key=lambda goal: len(goal.path)):
        is_core = torch.Tag.core in getattr(goal.target, "tags", ())
        ranks.setdefault(op_name(goal.target), len(goal.path) + (0 if is_core else 100))

    def smallest(sets: Iterable[frozenset[str]]) -> Additions:
        """Among sets of one size, core ops come first, and then those near the graph's own."""
        kept: Additions = []
        for each in sorted(set(sets), key=lambda ops: (len(ops), sum(map(ranks.__getitem__, ops)), sorted(ops))):
            if len(kept) < _KEPT and not any(other <= each for other in kept):
                kept.append(each)
        return kept

    def for_all(goals: Iterable[Goal | Way]) -> Additions:
        combined: Additions = [frozenset()]
        for goal in goals:
            combined = smallest(a | b for a in combined for b in options[goal])
        return combined

    options: dict[Goal | Way, Additions] = {vertex: [] for vertex in graph}
    pending = dict.fromkeys(nx.dfs_postorder_nodes(graph))
    while pending:
        del pending[vertex := next(iter(pending))]
        if isinstance(vertex, Way):
            sets = for_all(graph.successors(vertex))
        else:
            below = (each for way in graph.successors(vertex) for each in options[way])
            sets = smallest([*options[vertex], *_itself(vertex), *below])
        if sets != options[vertex]:
            options[vertex] = sets
            pending.update(dict.fromkeys(graph.predecessors(vertex)))
    return sorted(next(iter(for_all(stuck)), ()))


def _itself(goal: Goal) -> Additions:
    is_prim = isinstance(goal.target, _torch.OpOverload) and goal.target.namespace == "prims"
    return [] if is_prim else [frozenset([op_name(goal.target)])]


def _failures(search: Search, stuck: Collection[Goal]) -> nx.DiGraph[Goal | Way]:
    """The calls with no way down, and their ways. The search left a way at its first such call; this goes on."""
    graph: nx.DiGraph[Goal | Way] = nx.DiGraph()
    graph.add_nodes_from(stuck)
    pending, limit = list(stuck), search.recordings + _MOST_RECORDINGS
    for goal in pending:
        for way in list(search.graph.successors(goal)) if goal.solved else ():
            graph.add_edge(goal, way)
            for call in search.graph.successors(way):
                assert isinstance(call, Goal)
                if search.recordings < limit:
                    search.solve(call)
                if call.way is None:
                    pending += [] if call in graph else [call]
                    graph.add_edge(way, call)
    return graph
