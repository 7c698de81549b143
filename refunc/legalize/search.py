"""The search for a cheap lowering of a call to legal ones.

The graph has two kinds of vertex. A goal, which is an illegal call, leads to its rewrites, of which it needs one. A
rewrite, which is one rule applied to that call, leads to the illegal calls that it makes, of which it needs all.
Recording a rewrite is the costly step, so one that is not yet recorded counts as cheap, and is recorded only once the
cheapest tree holds it.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import networkx as nx
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.decompose.engine import Engine
from refunc.decompose.fragments import Fragment
from refunc.decompose.policy import Policy
from refunc.decompose.request import Request
from refunc.decompose.table import Decomposition, operator_of
from refunc.errors import DecompositionError, op_name
from refunc.ir.fakes import Fakes
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope
from refunc.ir.sizes import SYMBOLIC
from refunc.legalize.calls import trial_node
from refunc.legalize.catalog import Rule
from refunc.legalize.detach import is_detach
from refunc.legalize.rank import RankLimit
from refunc.legalize.rules import Rules
from refunc.legalize.target import Target
from refunc.ops import record, subgraphs
from refunc.simplify.consumers import Consumer
from refunc.simplify.sweep import join_views

# A view costs 1, and any other call this much and 1 for each element that it gives.
_LAUNCH = 8
# Each outweighs any amount of work, and all of those before it.
_SECOND_CHOICE, _LEFT_IN, _NARROWS_SIZES, _IN_HALF, _LOSES_PRECISION = (1 << bits for bits in range(64, 224, 32))
_SLACK = 4  # A rewrite that costs no more than this many times the op itself is good enough.
_MOST_REPEATS = 3  # Of one op, on the path to a call.
_SCOUTS = 2  # The calls of a family that are tried before any is known to have a lowering.


@dataclass(eq=False)
class Goal:
    """A call that is not legal."""

    target: object
    request: Request | None  # None where no table could hold the target.
    path: tuple[object, ...]  # The targets by which it was first reached.
    has_a_lead: bool = False  # Whether a rewrite that leaves its op behind has been recorded.
    is_open: bool = False  # Whether its rules are being tried. Until then it waits for others of its family.
    solved: bool = False
    rewrite: Rewrite | None = None  # Once it is solved: the cheapest that leads to legal calls, if there is one.
    cost: int = 0
    inapplicable: list[Decomposition] = field(default_factory=list)  # The rules that turned the call down.


@dataclass(eq=False)
class Rewrite:
    goal: Goal
    rule: Decomposition | None  # None leaves the call in the graph.
    cost: int  # Of its legal calls. Until it is recorded, a guess at all of it.
    recorded: bool = False
    waits: bool = False  # It stands for all the goal's rules, which are worth trying once its one call has a lowering.


class Search:
    """Tells a builder which rules to try for a call. It serves one run, since calls hold that run's symbols."""

    def __init__(self, target: Target, rules: Rules, policy: Policy, is_nested: Callable[[], bool]) -> None:
        self.target, self.rules, self._policy, self._is_nested = target, rules, policy, is_nested
        # It takes a rule's writes out and goes no further.
        self._one_step = Engine(replace(policy, table={}, fallback=None, router=None, keep=None)).builder
        self.graph: nx.DiGraph[Goal | Rewrite] = nx.DiGraph()
        self._unsolved: nx.DiGraph[Goal | Rewrite] = nx.DiGraph()  # The same, less the rewrites that no longer matter.
        self._goals: dict[Hashable, Goal] = {}
        self._last_winners: dict[Hashable, Decomposition] = {}
        self._families: dict[Hashable, list[Goal]] = defaultdict(list)  # The open goals, by op and dtypes.
        self._lowered: set[Hashable] = set()  # The families with a goal that has a lowering.
        self.recordings = 0
        self._fakes: Fakes | None = None
        self.stuck: dict[Hashable, Goal] = {}  # A call of the caller's graph that has no lowering, for each kind.

    def decomps(self, fakes: Fakes, request: Request) -> Iterator[Decomposition]:
        """The caller's decomposition, then the cheapest rule. The rest only serve to name the op that is missing."""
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
        if goal.rewrite is None and not self._is_nested():
            self.stuck.setdefault(_kind_of(request), goal)
        if goal.rewrite is not None:
            if goal.rewrite.rule is None:
                return
            yield goal.rewrite.rule
        if not self.target.wide_floats:  # Else they would only name calls in float32.
            yield from (rule for rule in self.rules(op) if rule.from_torch)

    def tidy(self, scope: Scope) -> None:
        join_views(scope, self.target.allows)

    def variant(self, rules: Rules | None = None, added: Collection[str] = ()) -> Search:
        """A new search with other rules, or with the ops of these names legal too."""
        rules, selects = rules or self.rules, self.target.selects
        target = Target(
            lambda node: selects(node) or op_name(node.target) in added,
            self.target.dtypes,
            keeps_detach=self.target.keeps_detach and not rules.for_runtime,
            rank_per_op=self.target.rank.per_op,
        )
        consumer = Consumer.RUNTIME if rules.for_runtime else Consumer.EAGER
        search = Search(target, rules, replace(self._policy, legal=target.allows, consumer=consumer), self._is_nested)
        search._fakes = self._fakes
        return search

    def lowers(self, goal: Goal) -> bool:
        """For a goal of the search that this one is a variant of."""
        assert self._fakes is not None
        return goal.request is not None and self._solved(self._fakes, goal.request).rewrite is not None

    def may_fail_for_rank(self, left: Iterable[Node]) -> bool:
        """Whether the selection would take one of these calls, or one that blocked the search, at a lower rank."""
        limit = RankLimit(self.target.selects, per_op=True)
        failed = (goal for goal in self._goals.values() if goal.solved and goal.rewrite is None)
        kinds = {_kind_of(goal.request): goal.request for goal in failed if goal.request}
        nodes = itertools.chain(left, map(self._as_node, kinds.values()))
        return any(
            not (self.target.allows(node) or self.target.selects(node)) and limit.rank_for(node) for node in nodes
        )

    def is_ruled_out(self, goal: Goal) -> bool:
        return bool(self.target.dtypes and goal.request and self.target.rules_out(self._as_node(goal.request)))

    def _as_node(self, request: Request) -> Node:
        assert self._fakes is not None
        return trial_node(request.op, *self._fakes.materialize((*request.call[:2], request.result)))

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
            pending = [rewrite for rewrite in tree if not rewrite.recorded]
            recordable = [rewrite for rewrite in pending if not rewrite.waits]
            for rewrite in recordable:
                self._record(rewrite)
            for rewrite in () if recordable else pending:
                self._open(rewrite.goal)
            for rewrite in () if pending else tree:
                self._settle(rewrite.goal, rewrite, best[rewrite.goal][0])

    def _settle(self, goal: Goal, rewrite: Rewrite | None, cost: int) -> None:
        goal.solved, goal.rewrite, goal.cost = True, rewrite, cost
        if rewrite is not None:
            self._lowered.add(_family_of(goal))
        elif not goal.is_open and self._goals.get(_key_of(goal)) is goal:  # Nearer to the graph it gets another try.
            del self._goals[_key_of(goal)]
        self._unsolved.remove_nodes_from(list(self._unsolved.successors(goal)))
        if rewrite is None:
            self._unsolved.remove_nodes_from(list(self._unsolved.predecessors(goal)))
        elif rewrite.rule is not None and goal.request is not None and cost < _LEFT_IN:
            self._last_winners[_kind_of(goal.request)] = rewrite.rule

    def _goal(self, target: object, request: Request | None, path: tuple[object, ...]) -> Goal:
        """Rules lead to calls on ever new shapes. Far from the graph's own call, a few of each family scout ahead."""
        new = Goal(target, request, (*path, target))
        goal, is_near = self._goals.get(_key_of(new), new), len(new.path) <= 2
        if goal is not new:
            if is_near and not (goal.is_open or goal.solved):
                self._open(goal)
            return goal
        self.graph.add_node(goal)
        self._unsolved.add_node(goal)
        if goal.path.count(target) > _MOST_REPEATS or self.takes_wide_floats(goal):
            return goal
        self._goals[_key_of(goal)] = goal
        scouts = self._families[_family_of(goal)]
        if is_near or len(scouts) < _SCOUTS or _family_of(goal) in self._lowered:
            self._open(goal)
            return goal
        for scout in scouts:
            if not scout.solved:
                waiting = Rewrite(goal, None, _cost(target, request and request.result), waits=True)
                self._unsolved.add_edges_from([(goal, waiting), (waiting, scout, {"weight": 0})])
        return goal

    def _open(self, goal: Goal) -> None:
        goal.is_open = True
        self._families[_family_of(goal)].append(goal)
        self._unsolved.remove_nodes_from(list(self._unsolved.successors(goal)))
        rewrites = [] if goal.request is None else list(self._rewrites(goal, goal.request))
        for graph in (self.graph, self._unsolved):
            graph.add_edges_from((goal, rewrite) for rewrite in rewrites)

    def takes_wide_floats(self, goal: Goal) -> bool:
        """No rewrite can do away with an operand, or with the only result."""
        if not self.target.wide_floats or goal.request is None:
            return False
        result = goal.request.result if isinstance(goal.request.result, Layout) else None
        return any(part.dtype in self.target.wide_floats for part in leaves((goal.request.call, result), Layout))

    def _rewrites(self, goal: Goal, request: Request) -> Iterator[Rewrite]:
        own = _cost(request.op, request.result)
        rules = [self._policy.table[request.op]] if request.op in self._policy.table else []
        if isinstance(request.op, OpOverload):
            dtypes = {part.dtype for part in leaves((request.call, request.result), Layout)}
            rules += (rule for rule in self.rules(request.op) if rule.may_apply(dtypes))
        for rule in rules:
            yield Rewrite(goal, rule, own + _penalty(rule))
        if request.op in self._policy.tolerated:
            yield Rewrite(goal, None, _LEFT_IN, recorded=True)

    def _record(self, rewrite: Rewrite) -> None:
        goal = rewrite.goal
        assert rewrite.rule is not None and goal.request is not None
        self.recordings += 1
        fragment, narrows = self._fragment(goal.request, rewrite.rule)
        if fragment is None:
            goal.inapplicable.append(rewrite.rule)
            self.graph.remove_node(rewrite)
            self._unsolved.remove_node(rewrite)
            return
        rewrite.recorded, rewrite.cost = True, _penalty(rewrite.rule) + narrows * _NARROWS_SIZES
        needs = self._needs(rewrite, fragment)
        edges = [(rewrite, needed, count) for needed, count in needs.items()]
        self.graph.add_weighted_edges_from(edges)
        if any(needed.solved and needed.rewrite is None for needed in needs):
            self._unsolved.remove_node(rewrite)
            return
        self._unsolved.add_weighted_edges_from(edges)
        if not (goal.has_a_lead or any(_packet(needed) is _packet(goal) for needed in needs)):
            goal.has_a_lead, own = True, _cost(goal.target, goal.request.result)
            for other in self.graph.successors(goal):
                other.cost += (_SLACK - 1) * own if isinstance(other, Rewrite) and not other.recorded else 0

    def _needs(self, rewrite: Rewrite, fragment: Fragment) -> Counter[Goal]:
        """The fragment's illegal calls. What the others cost is added to the rewrite."""
        needs = Counter[Goal]()
        for module in subgraphs.all_modules(fragment.scope.module):
            scope = fragment.scope if module is fragment.scope.module else Scope(module, self._fakes)
            for node in module.graph.nodes:
                if not self.target.allows(node):
                    op = operator_of(node.target)
                    request = None if op is None else Request.at(scope, node, op, record.described_call(scope, node))
                    needs[self._goal(op or node.target, request, rewrite.goal.path)] += 1
                elif is_detach(node) and not self.target.takes(node):
                    rewrite.cost += _LEFT_IN
                elif op := _torch.aten_op(node.target):
                    rewrite.cost += _cost(op, scope.info(node))
        return needs

    def _fragment(self, request: Request, rule: Decomposition) -> tuple[Fragment | None, bool]:
        """The rule's own calls, and whether they hold only for some of the sizes that the graph serves."""
        fakes, fragment = self._fakes, None
        assert fakes is not None
        with contextlib.ExitStack() as stack:
            guards = stack.enter_context(_torch.guards_rolled_back(fakes.symbols)) if fakes.has_symbols else []
            # If one of the caller's decompositions is at fault, the builder says so once it needs that one.
            with contextlib.suppress(DecompositionError):
                fragment = self._one_step.build(fakes, request, rule)
        return fragment, not all(_torch.holds_as_traced(fakes.symbols, guard) for guard in guards)


def _penalty(rule: Decomposition) -> int:
    if not isinstance(rule, Rule):  # It is the caller's own.
        return 0
    return _SECOND_CHOICE * rule.second_choice + _IN_HALF * rule.in_half + _LOSES_PRECISION * rule.lossy


def _cost(op: object, result: Info) -> int:
    results = leaves(result, Layout)
    if not results or (isinstance(op, OpOverload) and op.is_view):
        return len(results)
    return _LAUNCH + sum(int(part.example.numel) for part in results)


def _packet(goal: Goal) -> object:
    return getattr(goal.target, "overloadpacket", goal.target)


def _key_of(goal: Goal) -> Hashable:
    return goal.target if goal.request is None else goal.request.key


def _family_of(goal: Goal) -> Hashable:
    return goal.target, goal.request and frozenset(part.dtype for part in leaves(goal.request.call.args, Layout))


def _kind_of(request: Request) -> Hashable:
    """A call, less its sizes."""

    def outline(leaf: object) -> object:
        if isinstance(leaf, Layout):
            return leaf.dtype, leaf.rank, leaf.static, leaf.empty, leaf.is_contiguous
        return type(leaf) if isinstance(leaf, SYMBOLIC) else min(max(leaf, -1), 2) if type(leaf) is int else leaf

    return request.op, request.used, repr(mapped(outline, (request.call.args, request.call.kwargs)))


Best = Mapping[Goal, tuple[int, Rewrite | None]]


def _cheapest(graph: nx.DiGraph[Goal | Rewrite], vertices: Iterable[Goal | Rewrite]) -> Best:
    """Dijkstra's algorithm from the leaves up: a rewrite is ready once all of its calls are. Cycles never are."""
    totals: dict[Rewrite, int] = {}
    waiting: dict[Rewrite, int] = {}
    order = dict(zip(vertices, itertools.count()))
    ready: list[tuple[int, int, Goal, Rewrite | None]] = []
    for vertex, place in order.items():
        if isinstance(vertex, Rewrite):
            totals[vertex], waiting[vertex] = vertex.cost, graph.out_degree(vertex)
            ready += [] if waiting[vertex] else [(vertex.cost, place, vertex.goal, vertex)]
        elif vertex.rewrite is not None:
            ready.append((vertex.cost, place, vertex, None))
    heapq.heapify(ready)
    best: dict[Goal, tuple[int, Rewrite | None]] = {}
    while ready:
        cost, _, goal, rewrite = heapq.heappop(ready)
        if goal in best:
            continue
        best[goal] = cost, rewrite
        for user, edge in graph.pred[goal].items():
            if isinstance(user, Rewrite) and user in waiting:
                totals[user] += cost * edge["weight"]
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(ready, (totals[user], order[user], user.goal, user))
    return best


def _tree(graph: nx.DiGraph[Goal | Rewrite], root: Goal, best: Best) -> list[Rewrite]:
    """The cheapest rewrite for the root, and for each unsolved call below it."""

    def chosen(vertex: Goal | Rewrite) -> Iterable[Goal | Rewrite]:
        if isinstance(vertex, Rewrite):
            return graph.successors(vertex)
        return filter(None, best.get(vertex, (0, None))[1:])  # type: ignore[arg-type]

    return [vertex for _, vertex in nx.generic_bfs_edges(graph, root, chosen) if isinstance(vertex, Rewrite)]
