"""The search for a cheap way from a call to legal ones.

The graph has two kinds of vertex. A call leads to its ways, of which it needs one. A way, which is one entry for that
call, leads to the illegal calls that it makes, of which it needs all. Recording a way is the costly step, so one that
is not yet recorded counts as cheap, and is recorded only once the cheapest tree holds it.
"""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import networkx as nx

from refunc import _torch
from refunc._torch import OpOverload
from refunc.decompose import defaults
from refunc.decompose.engine import Engine
from refunc.decompose.fragments import Fragment
from refunc.decompose.policy import Policy
from refunc.decompose.request import Request
from refunc.decompose.table import Entry, operator_of
from refunc.errors import DecompositionError, op_name
from refunc.ir.fakes import Fakes
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope
from refunc.ir.sizes import SYMBOLIC
from refunc.legalize import casts
from refunc.legalize.identities import IDENTITIES, Identity
from refunc.legalize.simplify import join_views
from refunc.ops import effects, record, subgraphs

# A view costs 1, and any other call this much and 1 for each element that it gives.
_LAUNCH = 8
# Each outweighs any amount of work, and all of those before it.
_SECOND_CHOICE, _LEFT_IN, _NARROWS_SIZES, _LOSES_PRECISION = (1 << bits for bits in (64, 96, 128, 160))
_SLACK = 4  # A way that costs no more than this many times the op itself is good enough.
_MOST_REPEATS, _MOST_FAILURES = 3, 2


@functools.cache
def entries_for(op: OpOverload, for_runtime: bool) -> list[Entry]:
    """All that is known of how to lower an op. Among equally cheap ways the first wins."""
    identities = [
        each for each in IDENTITIES.get(op, ()) if not (each.for_gradient if for_runtime else each.values_only)
    ]
    return (
        []
        if effects.signature(op).written
        else [*casts.promotions(op), *identities, *defaults.every_way(op), *casts.widenings(op)]
    )


@dataclass(eq=False)
class Goal:
    """A call that is not legal."""

    target: object
    request: Request | None  # None where no table could hold the target.
    path: tuple[object, ...]  # The targets by which it was first reached.
    has_a_lead: bool = False  # Whether a way that leaves its op behind has been recorded.
    solved: bool = False
    way: Way | None = None  # Once it is solved: the way down, if there is one.
    cost: int = 0


@dataclass(eq=False)
class Way:
    goal: Goal
    entry: Entry | None  # None leaves the call in the graph.
    cost: int  # Of its legal calls. Until it is recorded, a guess at all of it.
    recorded: bool = False


class Search:
    """Tells a builder which entries to try for a call. It serves one run, since calls hold that run's symbols."""

    def __init__(self, policy: Policy, is_nested: Callable[[], bool]) -> None:
        self._policy, self._is_nested = policy, is_nested
        # It takes an entry's writes out and goes no further.
        self._one_step = Engine(replace(policy, table={}, fallback=None, router=None, keep=None)).builder
        self.graph: nx.DiGraph[Goal | Way] = nx.DiGraph()
        self._unsolved: nx.DiGraph[Goal | Way] = nx.DiGraph()  # The same, less the ways that no longer matter.
        self._goals: dict[Hashable, Goal] = {}
        self._last_winners: dict[Hashable, Entry] = {}
        self._outcomes: dict[Hashable, Counter[bool]] = defaultdict(Counter)  # Whether a family's calls had a way.
        self.recordings = 0
        self._fakes: Fakes | None = None
        self.stuck: dict[Hashable, Goal] = {}  # A call of the caller's graph that has no way down, for each kind.

    def entries(self, fakes: Fakes, request: Request) -> Iterator[Entry]:
        """The caller's entry, then the cheapest. The rest only serve to name the op that is missing."""
        op = request.op
        assert isinstance(op, OpOverload)
        if op in self._policy.table:
            yield self._policy.table[op]
        goal = self._goals.get(request.key)
        if goal is None or not goal.solved:
            kind = _kind_of(request)
            if kind in self._last_winners:  # Most calls differ from an earlier one only in their sizes.
                yield self._last_winners[kind]
            goal = self.stuck.get(kind) or self._solved(fakes, request)
        if goal.way is None and not self._is_nested():
            self.stuck.setdefault(_kind_of(request), goal)
        if goal.way is None or goal.way.entry is not None:
            yield from [goal.way.entry] if goal.way and goal.way.entry else ()
            yield from defaults.every_way(op)

    def tidy(self, scope: Scope) -> None:
        assert self._policy.legal is not None
        join_views(scope, self._policy.legal)

    def would_do(self, added: Collection[str], stuck: Iterable[Goal]) -> bool:
        """Whether these calls would have a way down if the ops of these names were legal too."""
        legal, fakes = self._policy.legal, self._fakes
        assert legal is not None and fakes is not None
        wider = replace(self._policy, legal=lambda node: legal(node) or op_name(node.target) in added)
        search, requests = Search(wider, self._is_nested), (each.request for each in stuck if each.request)
        return all(op_name(each.op) in added or search._solved(fakes, each).way for each in requests)

    def _solved(self, fakes: Fakes, request: Request) -> Goal:
        if self._fakes is None:  # What it caches of symbolic calls would hide their guards from the builder.
            self._fakes = Fakes(fakes.mode) if fakes.has_symbols else fakes
        goal = self._goal(request.op, request, ())
        self.solve(goal)
        return goal

    def solve(self, root: Goal) -> None:
        while not root.solved:
            reached = list(nx.dfs_preorder_nodes(self._unsolved, root))
            best = _cheapest(self._unsolved, reached)
            for goal in reached:
                if isinstance(goal, Goal) and not goal.solved and goal not in best:
                    self._settle(goal, None, 0)
            tree = _tree(self._unsolved, root, best)
            pending = [way for way in tree if not way.recorded]
            for way in pending:
                self._record(way)
            for way in () if pending else tree:
                self._settle(way.goal, way, best[way.goal][0])

    def _settle(self, goal: Goal, way: Way | None, cost: int) -> None:
        goal.solved, goal.way, goal.cost = True, way, cost
        self._outcomes[_family_of(goal)][way is not None] += 1
        self._unsolved.remove_nodes_from(list(self._unsolved.successors(goal)))
        if way is None:
            self._unsolved.remove_nodes_from(list(self._unsolved.predecessors(goal)))
        elif way.entry is not None and goal.request is not None and cost < _LEFT_IN:
            self._last_winners[_kind_of(goal.request)] = way.entry

    def _goal(self, target: object, request: Request | None, path: tuple[object, ...]) -> Goal:
        key = target if request is None else request.key
        if key in self._goals:
            return self._goals[key]
        goal = Goal(target, request, (*path, target))
        ways = []
        if not self._is_hopeless(goal):
            self._goals[key] = goal
            ways = [] if request is None else list(self._ways(goal, request))
        for graph in (self.graph, self._unsolved):
            graph.add_node(goal)
            graph.add_edges_from((goal, way) for way in ways)
        return goal

    def _is_hopeless(self, goal: Goal) -> bool:
        """Identities lead to calls on ever new shapes. Far from the graph's own call, the search stops trying those."""
        if goal.path.count(goal.target) > _MOST_REPEATS:
            return True
        outcomes = self._outcomes[_family_of(goal)]
        return len(goal.path) > 2 and not outcomes[True] and outcomes[False] >= _MOST_FAILURES

    def _ways(self, goal: Goal, request: Request) -> Iterator[Way]:
        own = _cost(request.op, request.result)
        entries = [self._policy.table[request.op]] if request.op in self._policy.table else []
        entries += entries_for(request.op, self._policy.for_runtime) if isinstance(request.op, OpOverload) else ()
        for entry in entries:
            yield Way(goal, entry, own + _penalty(request.op, entry, self._policy.for_runtime))
        if request.op in self._policy.tolerated:
            yield Way(goal, None, _LEFT_IN, recorded=True)

    def _record(self, way: Way) -> None:
        assert way.entry is not None and way.goal.request is not None
        self.recordings += 1
        fragment, narrows = self._fragment(way.goal.request, way.entry)
        if fragment is None:
            self.graph.remove_node(way)
            self._unsolved.remove_node(way)
            return
        penalty = _penalty(way.goal.target, way.entry, self._policy.for_runtime)
        way.recorded, way.cost = True, penalty + narrows * _NARROWS_SIZES
        needs = self._needs(way, fragment)
        self.graph.add_weighted_edges_from((way, goal, count) for goal, count in needs.items())
        if any(goal.solved and goal.way is None for goal in needs):
            self._unsolved.remove_node(way)
            return
        self._unsolved.add_weighted_edges_from((way, goal, count) for goal, count in needs.items())
        if not (way.goal.has_a_lead or any(_packet(goal) is _packet(way.goal) for goal in needs)):
            way.goal.has_a_lead, own = True, _cost(way.goal.target, way.goal.request.result)
            for other in self.graph.successors(way.goal):
                other.cost += (_SLACK - 1) * own if isinstance(other, Way) and not other.recorded else 0

    def _needs(self, way: Way, fragment: Fragment) -> Counter[Goal]:
        """The fragment's illegal calls. What the others cost is added to the way."""
        assert self._policy.legal is not None
        needs = Counter[Goal]()
        for module in subgraphs.all_modules(fragment.scope.module):
            scope = fragment.scope if module is fragment.scope.module else Scope(module, self._fakes)
            for node in module.graph.nodes:
                if not self._policy.legal(node):
                    op = operator_of(node.target)
                    request = None if op is None else Request.at(scope, node, op, record.described_call(scope, node))
                    needs[self._goal(op or node.target, request, way.goal.path)] += 1
                elif op := _torch.aten_op(node.target):
                    way.cost += _cost(op, scope.info(node))
        return needs

    def _fragment(self, request: Request, entry: Entry) -> tuple[Fragment | None, bool]:
        """The entry's own calls, and whether they hold only for some of the sizes that the graph serves."""
        fakes, fragment = self._fakes, None
        assert fakes is not None
        with contextlib.ExitStack() as stack:
            guards = stack.enter_context(_torch.guards_rolled_back(fakes.symbols)) if fakes.has_symbols else []
            # If one of the caller's entries is at fault, the builder says so once it needs that entry.
            with contextlib.suppress(DecompositionError):
                fragment = self._one_step.build(fakes, request, entry)
        return fragment, not all(_torch.holds_as_traced(fakes.symbols, guard) for guard in guards)


def _penalty(op: object, entry: Entry, for_runtime: bool) -> int:
    """torch's decompositions take less care than the identities do: over gradients, and for compilers over extremes."""
    if isinstance(entry, Identity):
        return _LOSES_PRECISION * entry.lossy
    if not isinstance(op, OpOverload):
        return 0
    identities = [each for each in entries_for(op, for_runtime) if isinstance(each, Identity)]
    is_for_compilers = bool(identities) and entry is _torch.registered_entry(op) is not _torch.default_entry(op)
    loses_gradient = any(each.for_gradient for each in identities) and entry in defaults.every_way(op)
    return _SECOND_CHOICE * (is_for_compilers or loses_gradient)


def _cost(op: object, result: Info) -> int:
    results = leaves(result, Layout)
    if not results or (isinstance(op, OpOverload) and op.is_view):
        return len(results)
    return _LAUNCH + sum(int(each.example.numel) for each in results)


def _packet(goal: Goal) -> object:
    return getattr(goal.target, "overloadpacket", goal.target)


def _family_of(goal: Goal) -> Hashable:
    return goal.target, goal.request and frozenset(each.dtype for each in leaves(goal.request.call.args, Layout))


def _kind_of(request: Request) -> Hashable:
    """A call, less its sizes."""

    def outline(leaf: object) -> object:
        if isinstance(leaf, Layout):
            return leaf.dtype, leaf.rank, leaf.static, leaf.empty, leaf.is_contiguous
        return type(leaf) if isinstance(leaf, SYMBOLIC) else min(max(leaf, -1), 2) if type(leaf) is int else leaf

    return request.op, request.used, repr(mapped(outline, (request.call.args, request.call.kwargs)))


Best = Mapping[Goal, tuple[int, Way | None]]


def _cheapest(graph: nx.DiGraph[Goal | Way], vertices: Iterable[Goal | Way]) -> Best:
    """Dijkstra's algorithm from the leaves up, in which a way is ready once all of its calls are. Cycles never are."""
    totals: dict[Way, int] = {}
    waiting: dict[Way, int] = {}
    order = dict(zip(vertices, itertools.count()))
    ready: list[tuple[int, int, Goal, Way | None]] = []
    for vertex, place in order.items():
        if isinstance(vertex, Way):
            totals[vertex], waiting[vertex] = vertex.cost, graph.out_degree(vertex)
            ready += [] if waiting[vertex] else [(vertex.cost, place, vertex.goal, vertex)]
        elif vertex.way is not None:
            ready.append((vertex.cost, place, vertex, None))
    heapq.heapify(ready)
    best: dict[Goal, tuple[int, Way | None]] = {}
    while ready:
        cost, _, goal, way = heapq.heappop(ready)
        if goal in best:
            continue
        best[goal] = cost, way
        for user, edge in graph.pred[goal].items():
            if isinstance(user, Way) and user in waiting:
                totals[user] += cost * edge["weight"]
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(ready, (totals[user], order[user], user.goal, user))
    return best


def _tree(graph: nx.DiGraph[Goal | Way], root: Goal, best: Best) -> list[Way]:
    """The cheapest way for the root, and for each unsolved call below it."""

    def chosen(vertex: Goal | Way) -> Iterable[Goal | Way]:
        if isinstance(vertex, Way):
            return graph.successors(vertex)
        return filter(None, best.get(vertex, (0, None))[1:])  # type: ignore[arg-type]

    return [each for _, each in nx.generic_bfs_edges(graph, root, chosen) if isinstance(each, Way)]
