"""Deciding which updates become writes, in a graph and its subgraphs. It edits nothing.

State is updated in place all the way to its write-back, or not at all: a sweep that leaves some state
half way is repeated without it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from refunc.aliasing.graph import AliasGraph
from refunc.aliasing.links import Slot
from refunc.aliasing.liveness import Liveness
from refunc.aliasing.regions import inner_scopes
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves
from refunc.ir.sizes import example
from refunc.reinplacing.goals import WriteBack, find_goals, region_of
from refunc.reinplacing.runtime import Runtime
from refunc.reinplacing.sweep import InPlace, Sweep


@dataclass(frozen=True)
class KeptCopy:
    """A copy that stays, and why."""

    node: Node  # The update, or for a write-back the input that it goes to.
    reason: str
    bytes: int  # At the sizes of the example.


@dataclass(frozen=True)
class Plan:
    aliases: AliasGraph
    updates: Sequence[InPlace]
    arrived: Sequence[WriteBack]  # Nothing is left for them to copy,
    finished: Sequence[WriteBack]  # and these go. The others keep a region from looking like dead code.
    infos: dict[Node, Info]  # Of the nodes whose layout or storage changes.
    kept: Sequence[KeptCopy]
    inner: Sequence[Plan]

    def walk(self) -> Iterator[Plan]:
        """This plan, then those of the subgraphs at any depth."""
        yield self
        for each in self.inner:
            yield from each.walk()


def plan_writes(aliases: AliasGraph, write_backs: Sequence[WriteBack], runtime: Runtime) -> Plan:
    scope, goals, regions = aliases.scope, find_goals(aliases, write_backs), _Regions(aliases, runtime)
    given_up = dict.fromkeys(goals.unreached, "its new value is not computed by updating the old one")
    sweep, kept = _settle(
        lambda: Sweep(Liveness(aliases), runtime, goals, write_backs, given_up, regions.in_place), write_backs, given_up
    )
    kept |= {each.state: f"it is written back, as {reason}" for each, reason in given_up.items()}
    arrived = [each for each in write_backs if each not in given_up]
    entered = {each.update.node: each.update.targets for each in sweep.updates if each.update.is_region}
    holding = {each for node, each in goals.leads if node in entered}
    return Plan(
        aliases,
        sweep.updates,
        arrived,
        [each for each in arrived if each not in holding],
        sweep.relayout.infos,
        [KeptCopy(node, reason, _bytes_of(scope.info(node))) for node, reason in kept.items()],
        regions.all_plans(entered),
    )


def _settle(
    new_sweep: Callable[[], Sweep], write_backs: Sequence[WriteBack], given_up: dict[WriteBack, str]
) -> tuple[Sweep, dict[Node, str]]:
    """Sweep until no state is left half way, adding to `given_up`. Each copy that stays comes with its first reason."""
    barred: dict[Node, str] = {}
    first_reasons: dict[Node, str] = {}
    while True:
        sweep = new_sweep()
        sweep.run(barred)
        first_reasons = sweep.reasons | first_reasons
        broken = {node: f"`{each.name}` keeps its copy" for each, nodes in sweep.promises.items() for node in nodes}
        stuck = [each for each in write_backs if each not in given_up and not sweep.has_arrived(each)]
        if not stuck and not broken:
            return sweep, {node: first_reasons[node] for node in sweep.reasons}
        barred |= broken
        position = sweep.scope.position
        failed = sorted((lead for lead in sweep.goals.leads if lead[0] in sweep.reasons), key=lambda x: -position[x[0]])
        causes = {each: f"`{node.name}` keeps its copy" for node, each in failed}
        given_up |= {each: causes.get(each, "its new value lies elsewhere") for each in stuck}


class _Regions:
    """Plans for no_grad and autocast regions, in which some results are written back to operands."""

    def __init__(self, aliases: AliasGraph, runtime: Runtime) -> None:
        self._aliases, self._runtime = aliases, runtime
        self._plans: dict[tuple[Node, frozenset[Slot]], Plan] = {}

    def plan(self, node: Node, slots: Collection[Slot]) -> Plan:
        key = node, frozenset(slots)
        if key not in self._plans:
            inner, updated = region_of(self._aliases, node) or (self._aliases, [])
            self._plans[key] = plan_writes(inner, [each for each in updated if each.slot in key[1]], self._runtime)
        return self._plans[key]

    def all_plans(self, entered: Mapping[Node, Collection[Slot]]) -> list[Plan]:
        """Those of these regions, then those of the other subgraphs."""
        inner = {plan.aliases.scope.module: plan for plan in map(self.plan, entered, entered.values())}
        others = (self._runtime.aliases(each) for each in inner_scopes(self._aliases.scope) if each.module not in inner)
        return [*inner.values(), *(plan_writes(each, (), self._runtime) for each in others)]

    def in_place(self, node: Node, slots: Collection[Slot]) -> Collection[Slot]:
        while len(arrived := [each.slot for each in self.plan(node, slots).arrived]) < len(slots):
            slots = list(arrived)
        return slots


def _bytes_of(info: Info) -> int:
    return sum(example(each.numel) * each.dtype.itemsize for each in leaves(info, Layout))
