"""Deciding which updates become writes. It edits nothing.

The graph is swept once, in order. An update is done in place only if, given the writes decided so far,
  1. no read of the elements that it changes is still to come;
  2. its target is the graph's to change: an intermediate, or state on its way to being written back;
  3. no output comes to share storage with an input or with another output;
  4. nobody can tell the strides of the target from those that the result had;
  5. autograd gives the same gradients, and the runtime has the call.
State is updated in place all the way to its write-back, or not at all.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing import scan
from refunc.aliasing.liveness import Liveness, Place, Read, Use
from refunc.errors import UnsupportedWriteError
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves
from refunc.ir.overlap import may_overlap_itself
from refunc.ir.scope import Scope, is_input
from refunc.ir.sizes import example
from refunc.ops import effects
from refunc.ops.effects import Kind
from refunc.ops.steps import Detach
from refunc.reinplacing.goals import Goals, WriteBack, find_goals, find_update
from refunc.reinplacing.gradients import Gradients
from refunc.reinplacing.runtime import Runtime
from refunc.reinplacing.strides import Relayout, keeps_layout
from refunc.reinplacing.updates import Call, Part, Update, ignores_values, replaced_part

aten = torch.ops.aten
_ELEMENTWISE = {aten.copy, aten.masked_fill}  # Besides those that are tagged pointwise.


@dataclass(frozen=True)
class KeptCopy:
    """A copy that stays, and why."""

    node: Node  # The update, or for a write-back the input that it goes to.
    reason: str
    bytes: int  # At the sizes of the example.


@dataclass(frozen=True)
class InPlace:
    """An update that becomes these writes. There are none if all its pieces lie where they belong."""

    update: Update
    calls: Sequence[Call]
    places: Mapping[Part, Place]


@dataclass
class Plan:
    updates: list[InPlace] = field(default_factory=list)
    finished: list[WriteBack] = field(default_factory=list)  # Nothing is left for them to copy.
    infos: dict[Node, Info] = field(default_factory=dict)  # Of the nodes whose layout or storage changes.
    kept: list[KeptCopy] = field(default_factory=list)


def plan_writes(scope: Scope, write_backs: Sequence[WriteBack], runtime: Runtime) -> Plan:
    aliases = runtime.aliases(scope)
    goals = find_goals(aliases, write_backs)
    given_up = dict.fromkeys(goals.unreached, "its new value is not computed by updating the old one")
    reasons: dict[Node, str] = {}
    barred: dict[Node, str] = {}
    while True:
        sweep = _Sweep(Liveness(aliases), runtime, goals, write_backs, given_up)
        sweep.run(barred)
        broken = {
            node: f"`{wrapper.name}` keeps its copy" for wrapper, nodes in sweep.promises.items() for node in nodes
        }
        barred |= broken
        stuck = [each for each in write_backs if each not in given_up and not sweep.has_arrived(each)]
        reasons = sweep.reasons | {node: reasons[node] for node in reasons.keys() & sweep.reasons.keys()}
        if not stuck and not broken:
            break
        blamed = {goals.updates.get(node): node for node in reversed(sweep.reasons)}
        for each in stuck:
            cause = blamed.get(each)
            given_up[each] = f"`{cause.name}` keeps its copy" if cause else "its new value lies elsewhere"
    kept = {node: reasons[node] for node in sweep.reasons}
    kept |= {each.state: f"it is written back, as {reason}" for each, reason in given_up.items()}
    return Plan(
        sweep.updates,
        [each for each in write_backs if each not in given_up],
        sweep.relayout.infos,
        [KeptCopy(node, reason, _bytes_of(scope.info(node))) for node, reason in kept.items()],
    )


def _bytes_of(info: Info) -> int:
    return sum(example(each.numel) * each.dtype.itemsize for each in leaves(info, Layout))


@dataclass
class _Allocation:
    is_input: bool
    is_returned: bool = False
    writes: list[tuple[Node, Place]] = field(default_factory=list)  # Those that the graph has already.


class _Sweep:
    def __init__(
        self,
        liveness: Liveness,
        runtime: Runtime,
        goals: Goals,
        write_backs: Sequence[WriteBack],
        given_up: Mapping[WriteBack, str],
    ) -> None:
        self.liveness, self.aliases, self.scope = liveness, liveness.aliases, liveness.scope
        self.runtime, self.goals, self.given_up = runtime, goals, given_up
        self.declared = {each.state: each for each in write_backs if each.node.op == "output"}
        self.gradients = Gradients(liveness, runtime.has_autograd)
        self.relayout = Relayout(self.aliases)
        self.allocations: dict[Place, _Allocation] = {}
        self.updates: list[InPlace] = []
        self.reasons: dict[Node, str] = {}
        self.moved: set[Node] = set()
        self.promises: dict[Node, list[Node]] = {}  # Wrappers that must go, and the updates that count on it.
        output = self.scope.graph.output_node()
        self.times_returned = dict.fromkeys(output.all_input_nodes, 0)
        for node in leaves(output.args, Node):
            self.times_returned[node] += 1

    def run(self, barred: Mapping[Node, str]) -> None:
        for node in self.scope.position:
            if node in barred:
                self.reasons[node] = barred[node]
            elif node in self.goals.updates:
                update = find_update(self.liveness, node)
                if reason := self._try(update) if update else "none of its pieces lies where it belongs":
                    self.reasons[node] = reason
            elif self._only_restores_strides(node) and (update := find_update(self.liveness, node)):
                self._try(update)

    def has_arrived(self, write_back: WriteBack) -> bool:
        return self.liveness.place_of(write_back.source).is_same(self.liveness.place_of(write_back.state))

    def _only_restores_strides(self, node: Node) -> bool:
        """A clone that follows a join gives back the strides that, in place, were never lost."""
        if node.target is not aten.clone.default or not node.users:
            return False
        old, new = self.scope.layout(node.all_input_nodes[0]), self.relayout.infos.get(node.all_input_nodes[0])
        return isinstance(new, Layout) and not new.same_strides(old) and new.same_strides(self.scope.layout(node))

    def _try(self, update: Update) -> str | None:
        """Do the update in place, or say why not."""
        node, liveness = update.node, self.liveness
        parts = [*update.targets.values(), *(piece.part for piece in update.pieces)]
        parts += update.call.written if update.call else []
        places = {part: liveness.place_of(part.base, part.steps) for part in parts}
        calls = [update.call] if update.call else []
        calls += [each.call for each in update.pieces if not liveness.place_of(each.source).is_same(places[each.part])]
        pickers = liveness.pickers(node) or {}
        results = {each: target for slot, target in update.targets.items() for each in pickers.get(slot, ())}
        uses = {result: liveness.uses([result]) for result in results}
        decision = InPlace(update, calls, places)
        if reason := next(self._objections(decision, results, uses), None):
            return reason
        self.updates.append(decision)
        self.promises.pop(node, None)
        if self.runtime.has_strides:
            for wrapper in self.relayout.promised:
                self.promises.setdefault(wrapper, []).append(node)
            liveness.layouts |= {n: info for n, info in self.relayout.accept().items() if isinstance(info, Layout)}
        for result, target in results.items():
            liveness.move(result, places[target])
            self.moved.add(result)
        for result, target in results.items():
            self._admit(places[target].top, [result], uses[result])
        return None

    def _objections(
        self, decision: InPlace, results: Mapping[Node, Part], uses: Mapping[Node, list[Use]]
    ) -> Iterator[str]:
        node, places = decision.update.node, decision.places
        for target in decision.update.targets.values():
            yield from self._against_target(node, target, places[target])
        for call in decision.calls:
            for part in call.written:
                yield from self._against_write(decision.update, call, part, places[part])
            if lack := self.runtime.lack(self.scope, call, places):
                yield lack
        returned: set[Place] = set()
        for result, target in results.items():
            yield from self._against_result(node, places[target], uses[result], returned)
            detached = any(isinstance(step, Detach) for step in self.aliases.locate(target.base).steps)
            if reason := self.gradients.objection(node, places[target].top, detached, uses[result]):
                yield reason
        moved = {result: layout for result, target in results.items() if (layout := places[target].layout)}
        shifted = not keeps_layout(node) and any(self.allocations[each.top].is_input for each in places.values())
        if self.runtime.has_strides and (objector := self.relayout.objector(moved, shifted)):
            whose = "the caller" if objector.op == "output" else f"`{objector.name}`"
            yield f"{whose} could tell that the result has the strides or the offset of its target"
        elif not self.runtime.has_strides and not all(self.scope.layout(each).is_contiguous for each in results):
            yield "the result is not contiguous"
        if not all(self.runtime.can_take(places[target]) for target in results.values()):
            yield "the runtime cannot take this view of the state again"

    def _against_target(self, node: Node, target: Part, place: Place) -> Iterator[str]:
        route, layout = place.route(), place.layout
        if route is None or layout is None or not self.liveness.is_certain(target.base):
            yield f"it is not known what shares the storage of `{target.base.name}`"
            return
        owner = route[0]
        allocation = self._open(place.top, owner)
        if may_overlap_itself(layout) or any(layout.bits):
            yield f"`{target.base.name}` may show an element twice, or is a lazy conjugate"
        write_back = self.goals.updates.get(node)
        if not allocation.is_input:
            if self.runtime.state_only:
                yield "the runtime plans the memory of intermediates itself"
        elif write_back is None or not place.is_within(self.liveness.place_of(write_back.state)):
            yield f"`{owner.name}` is an input, and this value is not written back to it"
        elif write_back in self.given_up:
            yield f"`{owner.name}` is not updated in place, as {self.given_up[write_back]}"
        other = self._other_write(node, place)
        if other and (not allocation.is_input or self._time(other) <= self._deadline(node)):
            yield f"`{other.name}` may write to the same storage"

    def _against_write(self, update: Update, call: Call, part: Part, place: Place) -> Iterator[str]:
        node, layout, write_back = update.inner or update.node, place.layout, self.goals.updates.get(update.node)
        if layout is None or may_overlap_itself(layout) or not place.is_within(self.liveness.place_of(part.base)):
            yield f"the elements that it changes may repeat, or lie outside `{part.base.name}`"
            return
        if effects.is_random(call.op) and not (layout.is_dense and layout.same_strides(self.scope.layout(node))):
            yield "its draws follow the strides of its target"
        op = _torch.aten_op(node.target)
        elementwise = op is not None and (torch.Tag.pointwise in op.tags or op.overloadpacket in _ELEMENTWISE)
        times_written = sum(each.base is part.base for each in call.written)
        for read in place.reads_from(self._time(node)):
            if read.user is not node:
                sees_write_back = (
                    write_back and self.allocations[place.top].is_input and read.time > self._deadline(update.node)
                )
                if not sees_write_back or self.aliases.locate(read.tensor).root in self.moved:
                    later = "the old value is an output" if read.user.op == "output" else None
                    yield later or f"`{read.user.name}` reads the old value later, through `{read.tensor.name}`"
            elif read.tensor is part.base and part.base not in call.operands:
                if times_written > 1 and op is not None:
                    yield f"it updates `{part.base.name}` twice"
            elif not (elementwise and self.liveness.place_of(read.tensor).is_same(place)):
                yield f"its operand `{read.tensor.name}` may overlap the elements that it changes"

    def _against_result(self, node: Node, place: Place, uses: list[Use], returned: set[Place]) -> Iterator[str]:
        allocation, write_back = self.allocations[place.top], self.goals.updates.get(node)
        other = self._other_write(node, place)
        for use in uses:
            user = use.user
            if self._may_write(use):
                yield f"`{user.name}` may write to the result"
            elif user.op == "output":
                is_source = allocation.is_input and write_back is not None and write_back[1:3] == (use.tensor, user)
                if self.times_returned[use.tensor] > is_source:
                    if allocation.is_input:
                        yield "the result is an output too, which the next call would change"
                    elif allocation.is_returned or place.top in returned:
                        yield "the result would share its storage with another output"
            elif other and self._time(user) >= self._time(other):
                yield f"`{user.name}` reads the result after `{other.name}` has written to its target"
        if any(use.user.op == "output" for use in uses):
            returned.add(place.top)

    def _other_write(self, node: Node, place: Place) -> Node | None:
        """The first write that the graph has to these elements, besides the write-back that `node` leads to."""
        allocation, own = self.allocations[place.top], self.goals.updates.get(node)
        state = own and self.liveness.place_of(own.state)
        writes = list(allocation.writes)
        if own and state and (own.node, state) in writes:
            writes.remove((own.node, state))
        return min((write for write, where in writes if where.may_meet(place)), key=self._time, default=None)

    def _deadline(self, node: Node) -> float:
        write_back = self.goals.updates.get(node)
        return self._time(write_back.node) if write_back else math.inf

    def _time(self, node: Node) -> int:
        return self.scope.position[node]

    def _open(self, top: Place, owner: Node) -> _Allocation:
        if top not in self.allocations:
            allocation = self.allocations[top] = _Allocation(is_input(owner))
            owners = self.liveness.owners(owner)
            declared = (self.declared[each] for each in owners if each in self.declared)
            allocation.writes += [(each.node, self.liveness.place_of(each.state)) for each in declared]
            self._admit(top, owners, self.liveness.uses(owners))
        return self.allocations[top]

    def _admit(self, top: Place, owners: list[Node], uses: list[Use]) -> None:
        """File the uses of tensors that lie in this allocation."""
        allocation, liveness = self.allocations[top], self.liveness
        self.gradients.note(top, owners, uses)
        for use in uses:
            user, tensor = use
            allocation.is_returned |= user.op == "output"
            if self._may_write(use):
                allocation.writes.append((user, liveness.place_used(use, top)))
            if liveness.reads_data(user) and not ignores_values(user, tensor):
                place, piece = liveness.place_used(use, top), replaced_part(self.scope, user)
                spares = piece and piece.part.base is tensor and leaves(user.args, Node).count(tensor) == 1
                spared = liveness.place_of(tensor, piece.part.steps) if piece and spares else None
                place.file(Read(self._time(user), user, tensor, spared))

    def _may_write(self, use: Use) -> bool:
        kind = effects.kind_of(use.user)
        if kind is Kind.TRACEABLE:
            try:
                return scan.call_writes(self.scope, use.user)
            except UnsupportedWriteError:
                return True
        return kind is Kind.UNKNOWN or (kind is not Kind.PURE and use.tensor in self.aliases.written(use.user))
