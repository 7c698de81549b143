"""One graph has to serve every call. Where a call changes the model's Python state, a second call shows whether it can.

The second call is traced on what the first has left, and the two traces are compared:

- A Python value that changes again is replaced by one that must not be read.
- A tensor that the first call has left is the constant that it was, or else unknown.
- A dynamic size of the first call is a constant only if the second call checks the sizes, as for a table that grows.
- If the results rest on an unknown tensor, it is state, as an optimizer's is. The second trace then serves all calls,
  provided that on some first value of that state it computes what the first trace does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence

import torch

from refunc import _torch
from refunc.driver.holders import BUILTIN_METHODS
from refunc.driver.snapshot import Snapshot
from refunc.errors import FakeRunError, RefuncError, Unsupported, UnsupportedWriteError
from refunc.ir.layout import key_of
from refunc.ir.sizes import SYMBOLIC, same_shape
from refunc.ir.value import Value
from refunc.tracing import state_names
from refunc.tracing.errors import state_refusal
from refunc.tracing.history import Moment, blank, is_static
from refunc.tracing.terms import Numbering, Terms
from refunc.tracing.trace import Trace, allocation
from refunc.tracing.tracer import Tracer
from refunc.tracing.unread import Unread

_COPY = torch.ops.aten.copy_.default


def trace_for_all_calls(tracer: Tracer, *, may_add_state: bool = False) -> Trace:
    """It leaves the model as it was."""
    equated = _torch.equated_sizes(tracer.fakes.shape_env)
    try:
        return _settled(tracer, may_add_state)
    except UnsupportedWriteError:
        if _torch.equated_sizes(tracer.fakes.shape_env) == equated:
            raise
    return _settled(tracer, may_add_state)  # The first call had symbols for sizes that the second knew better.


def _settled(tracer: Tracer, may_add_state: bool) -> Trace:
    with tracer.undone() as start:
        first = _first_call(tracer, start)
        return _SecondCall(tracer, start, first).settled(may_add_state) if first.changes else first


def check_other_method(tracer: Tracer, other: Tracer, its_state: Collection[str]) -> None:
    """Refuse if the other method would compute something else once the first has been called.

    `its_state` names the state that the other's own first call makes.
    """
    with other.undone() as start:
        alone = _first_call(other, start)
        start.restore()
        with tracer.undone() as start:
            _SecondCall(tracer, start, _first_call(tracer, start)).compare_with(other, alone, its_state)


def _first_call(tracer: Tracer, start: Snapshot) -> Trace:
    """An iterator cannot be put back, so not even the first call gets it."""
    iterators = [path for path, value in start.values.items() if _is_iterator(value) and start.can_put(path)]
    while True:
        with _unread(start, iterators, lambda read: state_refusal(start, read, start)):
            trace = tracer.run(tracer.snapshot() if iterators else start)
        if not (stale := trace.fixed & trace.written):
            return trace
        tracer.variables |= stale  # Python code has taken a number from what turns out to be state.
        start.restore()


def _is_iterator(value: object) -> bool:
    cls = type(value.__self__ if isinstance(value, BUILTIN_METHODS) else value)
    return cls.__module__ in ("builtins", "itertools") and "__next__" in vars(cls)


@contextlib.contextmanager
def _unread(snapshot: Snapshot, paths: Sequence[str], refusal: Callable[[list[str]], Exception]) -> Iterator[None]:
    """Refuse if the body reads the values at these paths, or fails on what it has computed from them."""
    stand_ins = {path: Unread(snapshot.values[path]) for path in paths}
    for path, stand_in in stand_ins.items():
        snapshot.put(path, stand_in)
    try:
        yield
    except (FakeRunError, Unsupported) as error:
        if used := [path for path, stand_in in stand_ins.items() if stand_in.was_read or stand_in.was_used]:
            raise refusal(used) from error
        raise
    if read := [path for path, stand_in in stand_ins.items() if stand_in.was_read]:
        raise refusal(read)


class _Call:
    """A trace with its numbers. `given` has those of the inputs that are not simply themselves."""

    def __init__(self, terms: Terms, trace: Trace, given: Mapping[Value, int]) -> None:
        inputs = {value: terms.number(("argument", index)) for index, value in enumerate(trace.arguments) if value}
        for value, tensor in trace.inputs.items():
            inputs[value] = terms.number(_contents(tensor) if value in trace.literals else ("held", id(tensor)))
        self.numbering = numbering = Numbering(terms, trace.history, inputs := {**inputs, **given})
        outputs = [numbering.read(out) if type(out) is Value else terms.number(key_of(out)) for out in trace.outputs]
        written = [value for value in trace.history.writes if value in inputs and value not in given]
        self.results: dict[Hashable, int] = {
            **dict(enumerate([*outputs, *numbering.effects, terms.number(str(trace.out_spec))])),
            **{(inputs[value],): numbering.read(value) for value in written if numbering.read(value) != inputs[value]},
        }


def _contents(literal: torch.Tensor) -> Hashable:
    with _torch.isolated():
        return literal.dtype, literal.shape, repr(literal.tolist()) if _torch.has_data(literal) else None


class _SecondCall:
    def __init__(self, tracer: Tracer, start: Snapshot, first: Trace) -> None:
        self._tracer, self._start, self._first = tracer, start, first
        self._between = tracer.snapshot()
        self._changing: list[str] = []
        self._state: dict[Value, tuple[int, str]] = {}  # By what the first call made: its first value, and its name.
        self._terms = terms = Terms()
        self._one = _Call(terms, first, {value: terms.zeros(value.layout) for value in first.discarded})
        self._lasting = set(tracer.roots)  # What only a later call meets is its own, as an optimizer that it makes.
        self._second = self._run(tracer)
        while changing := {place for path in self._unreliable() for place in self._places(path)} - {*self._changing}:
            self._changing += changing
            self._second = self._run(tracer)

    @property
    def _checks_sizes(self) -> bool:
        return self._second.branches != self._first.branches

    def _unreliable(self) -> Iterator[str]:
        """The paths of the values that not every later call finds as the first one has left them."""
        passing = self._tracer.roots.keys() - self._lasting
        yield from (path for path in self._second.changes if path.partition(".")[0] not in passing)
        if self._tracer.fakes.has_symbols and not self._checks_sizes:
            yield from (path for path, value in self._between.values.items() if isinstance(value, SYMBOLIC))

    def _refusal(self, read: Sequence[str] = ()) -> RefuncError:
        """It names the changes within the values that were read, if that is known."""
        changes = self._first.changes
        within = [path for path in changes if f"{path}.".startswith(tuple(f"{place}." for place in read))]
        values = [place for place in read if not isinstance(self._between.values.get(place), torch.Tensor)]
        return state_refusal(self._between, within or values or changes, self._start)

    def _run(self, tracer: Tracer) -> Trace:
        self._between.restore()
        try:
            with _unread(self._between, self._changing, self._refusal):
                return tracer.run(tracer.snapshot(), self._first.replaced)
        except (FakeRunError, Unsupported) as error:
            raise self._refusal() from error

    def _places(self, path: str | None) -> list[str]:
        """Where to put a stand-in for the value at this path: for a container that grows, wherever that is held."""
        if not path:
            return []
        if self._between.can_put(path):
            return [path]
        while path and not self._between.can_put(path):
            path = self._between.parent(path) if path in self._between.values else path.rpartition(".")[0]
        if not path:
            raise self._refusal()
        holder = self._between.values[path]
        return [
            other for other, value in self._between.values.items() if value is holder and self._between.can_put(other)
        ]

    def _leftovers_in(self, trace: Trace) -> dict[Value, Value]:
        """For each input of a later trace that the first call has made, what it was there."""
        made = self._first.leftovers
        return {value: made[id(tensor)][1] for value, tensor in trace.inputs.items() if id(tensor) in made}

    def _constants_in(self, trace: Trace) -> dict[Value, int]:
        first, written = self._first, self._first.written | trace.written

        def is_constant(value: Value) -> bool:
            return allocation(first.inputs[value]) not in written if value in first.inputs else not value.is_tensor

        def is_reliable(made: Value) -> bool:
            calls = first.history.calls_behind(first.history.now(made), is_constant)
            return calls is not None and (self._checks_sizes or all(map(is_static, calls)))

        return {
            value: self._one.numbering.read(made)
            for value, made in self._leftovers_in(trace).items()
            if value not in trace.history.writes and is_reliable(made)
        }

    def _unknowns_in(self, trace: Trace, constants: Mapping[Value, int]) -> dict[Value, int]:
        left = self._leftovers_in(trace)
        return {value: self._terms.number(("unknown", value)) for value in left if value not in constants}

    def settled(self, may_add_state: bool) -> Trace:
        first, second, terms, one = self._first, self._second, self._terms, self._one
        constants = self._constants_in(second)
        unknowns = self._unknowns_in(second, constants)
        two = _Call(terms, second, constants | unknowns)
        if two.results == one.results:
            return first
        if not may_add_state or first.discarded or two.results.keys() != one.results.keys():
            raise self._refusal()
        state, matched = self._state_in(two, unknowns)
        for guesses in (matched, {}):
            starts = {value: self._first_value(value, guesses.get(number)) for value, number in unknowns.items()}
            two = _Call(terms, second, constants | {value: number for value, (number, _) in starts.items()})
            if two.results == one.results and all(two.numbering.read(value) == state[value] for value in state):
                return self._with_state(starts)
        raise self._refusal()

    def _state_in(self, two: _Call, unknowns: Mapping[Value, int]) -> tuple[dict[Value, int], dict[int, int]]:
        """The unknowns that the results rest on, as the first call leaves them. And a guess at each first value."""
        one, left = self._one, self._leftovers_in(self._second)
        updates = {number: two.numbering.read(value) for value, number in unknowns.items()}
        reached = self._terms.within(two.results.values(), updates)
        state = {value: one.numbering.read(left[value]) for value, number in unknowns.items() if number in reached}
        pairs = [(two.results[key], result) for key, result in one.results.items()]
        pairs += [(updates[unknowns[value]], last) for value, last in state.items()]
        return state, self._terms.match(pairs, set(updates))

    def _first_value(self, value: Value, number: int | None) -> tuple[int, torch.Tensor]:
        """The term given and its real value, if that is known before any call. Otherwise zeros."""
        layout, zeros = value.layout, self._terms.zeros(value.layout)
        if not layout.static:
            raise self._refusal()
        moment = None if number is None or number == zeros else self._one.numbering.moments[number]
        if moment and moment.value.is_tensor and moment.value.layout.dtype is layout.dtype:
            real = self._real(moment) if same_shape(moment.value.layout.size, layout.size) else None
            if number is not None and real is not None:
                return number, blank(layout).copy_(real)
        return zeros, blank(layout).zero_()

    def _real(self, moment: Moment) -> torch.Tensor | None:
        return self._first.history.compute(moment, self._first.inputs.get)

    def _with_state(self, starts: Mapping[Value, tuple[int, torch.Tensor]]) -> Trace:
        first, second = self._first, self._second
        self._between.restore()
        names, left = state_names.paths_in(self._tracer.mod, self._tracer.optimizers), self._leftovers_in(second)
        owners = [made.owner for made in left.values()]
        updated = (
            left[value].owner
            for value in left
            if any(w.target is not _COPY for w in second.history.writes.get(value, ()))
        )
        if len(set(owners)) < len(owners) or first.inputs.keys() & owners or {*first.arguments} & {*updated}:
            raise self._refusal()  # Tensors that share a storage would each get one of their own.
        for value, made in left.items():
            real = starts[value][1] if value in starts else self._real(first.history.now(made))
            if real is None:
                raise self._refusal()
            second.new_state[id(real)] = name = names.get(id(second.inputs[value]), "")
            self._state |= {made: (starts[value][0], name)} if value in starts else {}
            second.inputs[value] = real
        second.changes = first.changes
        return second

    def compare_with(self, other: Tracer, alone: Trace, its_state: Collection[str]) -> None:
        """State that the first call makes has to be left alone by the other method, or be its state too."""
        self.settled(may_add_state=True)
        after = self._run(other)
        left, constants = self._leftovers_in(after), self._constants_in(after)
        paths = state_names.paths_in(self._tracer.mod, self._tracer.optimizers)
        in_place = {made: paths.get(key) for key, (_, made) in self._first.leftovers.items()}
        for made, (_, name) in self._state.items():
            if name not in its_state and (made in left.values() or in_place[made] != name):
                raise self._refusal()
        starts = {value: self._state[made][0] for value, made in left.items() if made in self._state}
        given = constants | self._unknowns_in(after, constants) | starts
        if _Call(self._terms, after, given).results != _Call(self._terms, alone, {}).results:
            raise self._refusal()
