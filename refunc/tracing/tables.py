"""Making a table safe for torch's own tracers."""

from __future__ import annotations

import contextlib
import threading

import torch

from refunc import _torch
from refunc._torch import OpOverload
from refunc.decompose import attention
from refunc.decompose.engine import Engine
from refunc.decompose.fragments import Fragment
from refunc.decompose.policy import Composites, Guards, Policy
from refunc.decompose.request import Request
from refunc.decompose.table import Decomposition, Operator, Table, is_stock, read_table
from refunc.errors import FakeRunError
from refunc.ir.fakes import Fakes
from refunc.ir.layout import described
from refunc.ir.nested import leaves
from refunc.ir.sizes import SYMBOLIC
from refunc.ops import effects, traits
from refunc.ops.record import Call
from refunc.ops.selection import Selector
from refunc.ops.traits import Trait


def functional_decompositions(table: Table) -> dict[Operator, Decomposition]:
    """The same table, with each decomposition safe for any stock torch entry point.

    When a tracer calls one, it is recorded on fake tensors, its writes are removed, its result
    gets the strides of the op's, and the outcome is replayed. Equal calls are recorded once.
    """
    decomps = originals(table)
    recorder = _Recordings(attention.fit_for_training(decomps))
    # That of an op that writes is meant to write. Tracers that functionalize do so after it, or never call it.
    return {
        op: decomp
        if not isinstance(op, OpOverload) or effects.signature(op).written
        else _FunctionalDecomposition(recorder, op, decomp)
        for op, decomp in decomps.items()
    }


def for_stock_tracer(table: Table | None, *, training: bool = False) -> dict[Operator, Decomposition]:
    """As `functional_decompositions`, but torch's default decompositions, which need no help, stay as they are."""
    everything = attention.fit_for_training(originals(table)) if training else read_table(table)
    stock = {op: decomp for op, decomp in everything.items() if is_stock(op, decomp)}
    return functional_decompositions({op: decomp for op, decomp in everything.items() if op not in stock}) | stock


def own_decomps(table: Table | None) -> dict[Operator, Decomposition]:
    """The decompositions that are not torch's defaults."""
    return {op: decomp for op, decomp in originals(table).items() if not is_stock(op, decomp)}


def for_recorded(
    table: Table | None, *, training: bool, keep: Selector | None = None, guards: Guards = Guards.TRACER
) -> Policy:
    """How to apply the table to the plain ops of a model's run, so that the result is like a tracer's."""
    given = originals(table).items()
    decomps = {op: decomp for op, decomp in given if not (is_stock(op, decomp) and _is_never_asked_for(op))}
    decomps = attention.fit_for_training(decomps) if training else decomps
    # With a fallback, an op stays where one of torch's own decompositions does not fit it.
    fallback = (lambda op: ()) if decomps else None
    return Policy(decomps, Composites.DECOMPOSED, guards, keep=keep, fallback=fallback, as_torch=True)


def _is_never_asked_for(op: Operator) -> bool:
    return (isinstance(op, OpOverload) and bool(effects.signature(op).written)) or traits.has(op, Trait.SIZE_QUERY)


def missed_by_tracers(table: Table | None, *, pre_dispatch: bool = False) -> dict[Operator, Decomposition]:
    """The decompositions that AOTAutograd never calls, as their ops are gone before it consults a table."""

    def is_missed(op: Operator) -> bool:
        if not isinstance(op, OpOverload):
            return True  # A tracer that did call it would keep its writes.
        decomposed = _torch.can_decompose(op) and not (pre_dispatch and _torch.is_preservable(op))
        return decomposed or bool(effects.signature(op).written)

    return {op: decomp for op, decomp in own_decomps(table).items() if is_missed(op)}


def originals(table: Table | None) -> dict[Operator, Decomposition]:
    return {op: e.original if isinstance(e, _FunctionalDecomposition) else e for op, e in read_table(table).items()}


class _Recordings(threading.local):
    """Recordings hold symbols, so only those for the latest fake mode are kept."""

    def __init__(self, table: dict[Operator, Decomposition]) -> None:
        self._table = table
        self.running: set[OpOverload] = set()
        self._mode: _torch.FakeTensorMode | None = None
        self._engines: dict[bool, tuple[Engine, Fakes]] = {}

    def under(self, mode: _torch.FakeTensorMode | None, keep_composites: bool) -> tuple[Engine, Fakes]:
        if self._mode is not mode:
            self._mode, self._engines = mode, {}
        if keep_composites not in self._engines:
            composites = Composites.KEPT if keep_composites else Composites.DECOMPOSED
            self._engines[keep_composites] = (Engine(Policy(self._table, composites, Guards.TRACER)), Fakes(mode))
        return self._engines[keep_composites]


class _FunctionalDecomposition:
    def __init__(self, recordings: _Recordings, op: OpOverload, original: Decomposition) -> None:
        self.recordings, self.op, self.original = recordings, op, original
        self.__name__ = getattr(original, "__name__", type(original).__name__)

    def __call__(self, *args: object, **kwargs: object) -> object:
        running = self.recordings.running
        if self.op in running:  # A replay has kept it on purpose, or its own fake kernel asks.
            return NotImplemented
        inputs = leaves((args, kwargs), (torch.Tensor, *SYMBOLIC))
        mode = _torch.active_fake_mode([_torch.bare(leaf) for leaf in inputs if torch.is_tensor(leaf)])
        # Decomposed below functionalization, a composite op could bring writes of its own.
        above = _torch.tracing_before_dispatch() or any(isinstance(leaf, _torch.FunctionalTensor) for leaf in inputs)
        call = Call(*described((args, kwargs)))
        running.add(self.op)
        try:
            with _torch.isolated():
                fragment = _repaired(*self.recordings.under(mode, keep_composites=above), self.op, call)
            return NotImplemented if fragment is None else fragment.replay(inputs)
        finally:
            running.discard(self.op)


def _repaired(engine: Engine, fakes: Fakes, op: OpOverload, call: Call) -> Fragment | None:
    expected = None
    with contextlib.suppress(FakeRunError):  # An op that is always decomposed needs no fake kernel.
        expected = fakes.infer(op, call.args, call.kwargs).result
    writes = effects.call_writes(op, call.args, call.kwargs)
    # Later results are often placeholders, even in torch's own decompositions.
    return engine.builder.for_call(fakes, Request.of(op, call, expected, (0,)), None if writes else expected)
