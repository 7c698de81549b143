"""One pass over the graph, in order, that judges each update.

It is done in place only if, given the writes decided so far,
  1. no read of the elements that it changes is still to come;
  2. its target is the graph's to change: an intermediate, or state on its way to being written back;
  3. no output comes to share storage with an input or with another output;
  4. nobody can tell the strides of the target from those that the result had;
  5. autograd gives the same gradients, and the runtime has the call.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing import scan
from refunc.aliasing.links import Slot
from refunc.aliasing.liveness import Liveness, Place, Read, Use
from refunc.aliasing.views import View
from refunc.errors import UnsupportedWriteError
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves
from refunc.ir.scope import is_input
from refunc.ops import effects, subgraphs, traits
from refunc.ops.effects import Kind
from refunc.reinplacing import wrappers
from refunc.reinplacing.goals import Goals, WriteBack, find_update
from refunc.reinplacing.gradients import Gradients
from refunc.reinplacing.runtime import Runtime
from refunc.reinplacing.strides import InPlaceLayouts, keeps_layout, samples_alike
from refunc.reinplacing.updates import Call, Update, ignores_values, replaced_part

aten = torch.ops.aten
# Of some results of a region, those that its subgraph can compute in place.
WithinRegion = Callable[[Node, Collection[Slot]], Collection[Slot]]


@dataclass(frozen=True)
class InPlace:
    """An update that becomes these writes. There are none if all its pieces lie where they belong."""

    update: Update
    calls: Sequence[Call]
    places: Mapping[View, Place]


class _Trial(NamedTuple):
    decision: InPlace
    results: Mapping[Node, View]  # The nodes that stand for its results, and where each would lie.
    uses: Mapping[Node, list[Use]]  # Of each of those.


@dataclass
class _Allocation:
    is_input: bool
    is_returned: bool = False
    writes: list[tuple[Node, Place]] = field(default_factory=list)  # Those that the graph has already.


class Sweep:
    def __init__(
        self,
        liveness: Liveness,
        runtime: Runtime,
        goals: Goals,
        write_backs: Sequence[WriteBack],
        given_up: Mapping[WriteBack, str],
        within_region: WithinRegion,
    ) -> None:
        self.liveness, self.aliases, self.scope = liveness, liveness.aliases, liveness.scope
        self.runtime, self.goals, self.given_up, self.within_region = runtime, goals, given_up, within_region
        self.states = {liveness.place_of(write_back.state): write_back for write_back in write_backs}
        self.declared = {write_back.state: write_back for write_back in write_backs if write_back.node.op == "output"}
        self.gradients = Gradients(liveness, runtime.has_autograd)
        self.relayout = InPlaceLayouts(self.aliases)
        self.allocations: dict[Place, _Allocation] = {}
        self.updates: list[InPlace] = []
        self.reasons: dict[Node, str] = {}
        self.moved: set[Node] = set()
        self.promises: dict[Node, list[Node]] = {}  # Wrappers that must go, and the updates that count on it.
        self.times_returned = collections.Counter(leaves(self.scope.graph.output_node().args, Node))

    def run(self, barred: Mapping[Node, str]) -> None:
        for node in self.scope.position:
            if node in barred:
                self.reasons[node] = barred[node]
            elif node in self.goals.updates:
                update = find_update(self.liveness, node)
                if reason := self._try(update) if update else "none of its pieces lies where it belongs":
                    self.reasons[node] = reason
            elif self._is_needless_in_place(node) and (update := find_update(self.liveness, node)):
                self._try(update)

    def has_arrived(self, write_back: WriteBack) -> bool:
        return self.liveness.place_of(write_back.source).is_same(self.liveness.place_of(write_back.state))

    def _is_needless_in_place(self, node: Node) -> bool:
        """A clone that only serves a wrapper, or that follows a join and gives back strides that were never lost."""
        if node.target is not aten.clone.default or not node.users:
            return False
        if wrappers.served_by(self.scope, node):
            return True
        old, new = self.scope.layout(node.all_input_nodes[0]), self.relayout.infos.get(node.all_input_nodes[0])
        return isinstance(new, Layout) and not new.same_strides(old) and new.same_strides(self.scope.layout(node))

    def _try(self, update: Update) -> str | None:
        """Do the update in place, or say why not."""
        if update.is_region:
            return self._try_region(update)
        return self._settle(self._trial(update))

    def _try_region(self, update: Update) -> str | None:
        """Each result of a region is judged alone, and then those that pass together."""

        def only(slots: Iterable[Slot]) -> _Trial:
            return self._trial(dataclasses.replace(update, targets={slot: update.targets[slot] for slot in slots}))

        node, place_of = update.node, self.liveness.place_of
        wanted = [slot for slot, part in update.targets.items() if self._write_back(node, place_of(part.source))]
        reasons = {slot: next(self._objections(only([slot])), None) for slot in wanted}
        slots = self.within_region(node, [slot for slot in wanted if not reasons[slot]])
        if len(slots) < len(wanted):
            self.reasons[node] = next(filter(None, reasons.values()), "its subgraph keeps a copy")
        return self._settle(only(slots)) if slots else None

    def _trial(self, update: Update) -> _Trial:
        liveness = self.liveness
        parts = [*update.targets.values(), *(piece.part for piece in update.pieces)]
        parts += update.call.written if update.call else []
        places = {part: liveness.place_of(part.source, part.steps) for part in parts}
        calls = [update.call] if update.call else []
        calls += [
            piece.call for piece in update.pieces if not liveness.place_of(piece.source).is_same(places[piece.part])
        ]
        pickers = liveness.pickers(update.node) or {}
        results = {pick: target for slot, target in update.targets.items() for pick in pickers.get(slot, ())}
        return _Trial(InPlace(update, calls, places), results, {result: liveness.uses([result]) for result in results})

    def _settle(self, trial: _Trial) -> str | None:
        if reason := next(self._objections(trial), None):
            return reason
        node, places = trial.decision.update.node, trial.decision.places
        self.updates.append(trial.decision)
        self.promises.pop(node, None)
        if self.runtime.has_strides:
            for wrapper in {*self.relayout.promised, *wrappers.served_by(self.scope, node)}:
                self.promises.setdefault(wrapper, []).append(node)
            self.liveness.layouts |= {n: info for n, info in self.relayout.accept().items() if isinstance(info, Layout)}
        for result, target in trial.results.items():
            self.liveness.move(result, places[target])
            self.moved.add(result)
        for result, target in trial.results.items():
            self._admit(places[target].top, [result], trial.uses[result])
        return None

    def _objections(self, trial: _Trial) -> Iterator[str]:
        update, places = trial.decision.update, trial.decision.places
        for target in update.targets.values():
            yield from self._against_target(update.node, target, places[target])
        if update.is_region:
            times = collections.Counter(subgraphs.tensor_arguments(update.node))
            for part in update.targets.values():
                yield from self._against_write(update, part, places[part], is_operand=times[part.source] > 1)
        for call in trial.decision.calls:
            operands, times = set(call.operands), collections.Counter(part.source for part in call.written)
            for part in call.written:
                # A wrapper's arguments share their one copy of a base. Those of an ATen op each have their own.
                again = part.source in operands or (times[part.source] > 1 and not subgraphs.name_of(update.node))
                yield from self._against_write(update, part, places[part], is_operand=again)
            if lack := self.runtime.lack(self.scope, call, places):
                yield lack
        returned: set[Place] = set()
        for result, target in trial.results.items():
            place, uses = places[target], trial.uses[result]
            yield from self._against_result(update.node, place, uses, returned)
            write_back = self._write_back(update.node, place)
            if reason := self.gradients.objection(
                update.node, target.source, place, uses, write_back.node if write_back else None
            ):
                yield reason
        yield from self._against_layouts(update.node, {result: places[part] for result, part in trial.results.items()})

    def _against_target(self, node: Node, target: View, place: Place) -> Iterator[str]:
        route, layout = place.route(), place.layout
        if route is None or layout is None or not self.liveness.is_certain(target.source):
            yield f"it is not known what shares the storage of `{target.source.name}`"
            return
        owner, write_back = route.source, self._write_back(node, place)
        allocation = self._open(place.top, owner)
        if not place.is_injective or any(layout.bits):
            yield f"`{target.source.name}` may show an element twice, or is a lazy conjugate"
        if not allocation.is_input:
            if self.runtime.state_only:
                yield "the runtime plans the memory of intermediates itself"
        elif write_back is None:
            yield f"`{owner.name}` is an input, and this value is not written back to it"
        elif write_back in self.given_up:
            yield f"`{owner.name}` is not updated in place, as {self.given_up[write_back]}"
        other = self._other_write(node, place)
        if other and (write_back is None or self._time(other) <= self._time(write_back.node)):
            yield f"`{other.name}` may write to the same storage"

    def _against_write(self, update: Update, part: View, place: Place, *, is_operand: bool) -> Iterator[str]:
        """`is_operand` says that the call takes the tensor that it writes a second time."""
        node, layout, write_back = update.inner or update.node, place.layout, self._write_back(update.node, place)
        if layout is None or not place.is_injective or not place.is_within(self.liveness.place_of(part.source)):
            yield f"the elements that it changes may repeat, or lie outside `{part.source.name}`"
            return
        op = _torch.aten_op(node.target)
        is_random = op is not None and effects.is_random(op, node.args, node.kwargs)
        if is_random and not samples_alike(node, layout, self.scope.layout(node)):
            yield "its random numbers follow the strides of its target"
        yield from self._against_reads(node, part, place, write_back, is_operand)

    def _against_reads(
        self, node: Node, part: View, place: Place, write_back: WriteBack | None, is_operand: bool
    ) -> Iterator[str]:
        """Those of the elements that the call changes, from the call itself on."""
        elementwise = (op := _torch.aten_op(node.target)) is not None and traits.is_elementwise(op)
        for read in place.reads_from(self._time(node)):
            if read.user is node:
                is_target = read.tensor is part.source and not is_operand
                if not (is_target or (elementwise and self.liveness.place_of(read.tensor).is_same(place))):
                    yield f"its operand `{read.tensor.name}` may overlap the elements that it changes"
            elif not (write_back and self._sees(read, write_back)):
                if read.user.op == "output":
                    yield f"the old value is an output, through `{read.tensor.name}`"
                else:
                    yield f"`{read.user.name}` reads the old value later, through `{read.tensor.name}`"

    def _sees(self, read: Read, write_back: WriteBack) -> bool:
        """Whether it is a read of the state itself, that comes late enough to find the new value in any case."""
        return read.time > self._time(write_back.node) and self.aliases.locate(read.tensor).root not in self.moved

    def _against_result(self, node: Node, place: Place, uses: list[Use], returned: set[Place]) -> Iterator[str]:
        allocation, write_back = self.allocations[place.top], self._write_back(node, place)
        other = self._other_write(node, place)
        for user, tensor in uses:
            if self._may_write(Use(user, tensor)):
                yield f"`{user.name}` may write to the result"
            elif user.op == "output":
                is_declared = write_back is not None and write_back.source is tensor and write_back.node is user
                if allocation.is_input and self.times_returned[tensor] > is_declared:
                    yield "the result is an output too, which the next call would change"
                elif not allocation.is_input and (allocation.is_returned or place.top in returned):
                    yield "the result would share its storage with another output"
            elif other and self._time(user) >= self._time(other):
                yield f"`{user.name}` reads the result after `{other.name}` has written to its target"
        if any(use.user.op == "output" for use in uses):
            returned.add(place.top)

    def _against_layouts(self, node: Node, places: Mapping[Node, Place]) -> Iterator[str]:
        if not all(map(self.runtime.can_take, places.values())):
            yield "the runtime cannot take this view of the state again"
        if not self.runtime.has_strides:
            if not all(self.scope.layout(result).is_contiguous for result in places):
                yield "the result is not contiguous"
            return
        moved = {result: place.layout for result, place in places.items() if place.layout}
        into_state = [self.allocations[place.top].is_input for place in places.values()]
        shifted = any(into_state) and not keeps_layout(node)  # An input may come at any offset.
        if objector := self.relayout.objector(moved, shifted=shifted, returned=not all(into_state)):
            whose = "the caller" if objector.op == "output" else f"`{objector.name}`"
            yield f"{whose} could tell that the result has the strides or the offset of its target"

    def _write_back(self, node: Node, place: Place) -> WriteBack | None:
        """The write-back of the state that holds this place, if the node leads to it."""
        found = next((self.states[outer] for outer in place.path() if outer in self.states), None)
        return found if (node, found) in self.goals.leads else None

    def _other_write(self, node: Node, place: Place) -> Node | None:
        """The first write that the graph has to these elements, besides the write-back that `node` leads to."""
        writes, own = list(self.allocations[place.top].writes), self._write_back(node, place)
        if own and (entry := (own.node, self.liveness.place_of(own.state))) in writes:
            writes.remove(entry)
        return min((write for write, where in writes if where.may_meet(place)), key=self._time, default=None)

    def _time(self, node: Node) -> int:
        return self.scope.position[node]

    def _open(self, top: Place, owner: Node) -> _Allocation:
        if top not in self.allocations:
            allocation = self.allocations[top] = _Allocation(is_input(owner))
            owners = self.liveness.owners(owner)
            declared = (self.declared[tensor] for tensor in owners if tensor in self.declared)
            allocation.writes += [
                (write_back.node, self.liveness.place_of(write_back.state)) for write_back in declared
            ]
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
                spares = piece and piece.part.source is tensor and leaves(user.args, Node).count(tensor) == 1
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
