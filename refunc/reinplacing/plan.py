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
    arrived: Sequence[WriteBack]  # Their state is updated in place, so they copy nothing.
    finished: Sequence[WriteBack]  # Those of them that go. The rest keep a region from looking like dead code.
    infos: dict[Node, Info]  # Of the nodes whose layout or storage changes.
    kept: Sequence[KeptCopy]
    inner: Sequence[Plan]

    def walk(self) -> Iterator[Plan]:
        """This plan, then those of the subgraphs at any depth."""
        yield self
        for inner in self.inner:
            yield from inner.walk()


def plan_writes(aliases: AliasGraph, write_backs: Sequence[WriteBack], runtime: Runtime) -> Plan:
    scope, goals, regions = aliases.scope, find_goals(aliases, write_backs), _Regions(aliases, runtime)
    given_up = dict.fromkeys(goals.unreached, "its new value is not computed by updating the old one")
    sweep, kept = _settle(
        lambda: Sweep(Liveness(aliases), runtime, goals, write_backs, given_up, regions.in_place), write_backs, given_up
    )
    kept |= {write_back.state: f"it is written back, as {reason}" for write_back, reason in given_up.items()}
    arrived = [write_back for write_back in write_backs if write_back not in given_up]
    entered = {decision.update.node: decision.update.targets for decision in sweep.updates if decision.update.is_region}
    holding = {write_back for node, write_back in goals.leads if node in entered}
    return Plan(
        aliases,
        sweep.updates,
        arrived,
        [write_back for write_back in arrived if write_back not in holding],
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
        broken = {node: f"`{result.name}` keeps its copy" for result, nodes in sweep.promises.items() for node in nodes}
        stuck = [
            write_back for write_back in write_backs if write_back not in given_up and not sweep.has_arrived(write_back)
        ]
        if not stuck and not broken:
            return sweep, {node: first_reasons[node] for node in sweep.reasons}
        barred |= broken
        position = sweep.scope.position
        failed = sorted((lead for lead in sweep.goals.leads if lead[0] in sweep.reasons), key=lambda x: -position[x[0]])
        causes = {write_back: f"`{node.name}` keeps its copy" for node, write_back in failed}
        given_up |= {write_back: causes.get(write_back, "its new value lies elsewhere") for write_back in stuck}


class _Regions:
    """Plans for no_grad and autocast regions, in which some results are written back to operands."""

    def __init__(self, aliases: AliasGraph, runtime: Runtime) -> None:
        self._aliases, self._runtime = aliases, runtime
        self._plans: dict[tuple[Node, frozenset[Slot]], Plan] = {}

    def plan(self, node: Node, slots: Collection[Slot]) -> Plan:
        key = node, frozenset(slots)
        if key not in self._plans:
            inner, updated = region_of(self._aliases, node) or (self._aliases, [])
            self._plans[key] = plan_writes(
                inner, [write_back for write_back in updated if write_back.slot in key[1]], self._runtime
            )
        return self._plans[key]

    def all_plans(self, entered: Mapping[Node, Collection[Slot]]) -> list[Plan]:
        """Those of these regions, then those of the other subgraphs."""
        inner = {plan.aliases.scope.module: plan for plan in map(self.plan, entered, entered.values())}
        others = (
            self._runtime.aliases(scope) for scope in inner_scopes(self._aliases.scope) if scope.module not in inner
        )
        return [*inner.values(), *(plan_writes(aliases, (), self._runtime) for aliases in others)]

    def in_place(self, node: Node, slots: Collection[Slot]) -> Collection[Slot]:
        while len(arrived := [write_back.slot for write_back in self.plan(node, slots).arrived]) < len(slots):
            slots = list(arrived)
        return slots


def _bytes_of(info: Info) -> int:
    return sum(example(tensor.numel) * tensor.dtype.itemsize for tensor in leaves(info, Layout))
