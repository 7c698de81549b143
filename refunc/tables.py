"""Making a table safe for torch's own tracers."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

import torch

from . import _torch, effects, entries
from ._torch import OpOverload
from .decompose import Lowering
from .entries import Entry, Table, read_table
from .errors import Unsupported
from .fakes import Fakes
from .layout import SYMBOLIC, described, leaves


def functional_decompositions(table: Table) -> dict[Any, Entry]:
    """The same table, with each entry safe for any stock torch entry point.

    When a tracer calls an entry, it is recorded on fake tensors, its writes are removed, its result
    gets the strides of the op's, and the outcome is replayed. Equal calls are recorded once.
    """
    originals = {op: getattr(entry, "refunc_original", entry) for op, entry in read_table(table).items()}
    recorder = _Recordings(originals)
    # An entry for an op that writes is meant to write. Tracers that functionalize do so after it, or never call it.
    wrapped = {op: entry if effects.signature(op).written else _wrap(recorder, op, entry) for op, entry in originals.items()}
    return {key: entry for key, entry in table.items() if isinstance(key, _torch.HigherOrderOperator)} | wrapped


def for_stock_tracer(table: Table | None) -> dict[Any, Entry]:
    """As `functional_decompositions`, but torch's default entries, which need no help, stay as they are."""
    everything = read_table(table)
    stock = {op: entry for op, entry in everything.items() if _torch.is_stock_entry(op, entry)}
    return functional_decompositions({op: entry for op, entry in everything.items() if op not in stock}) | stock


def own_entries(table: Table | None) -> dict[OpOverload, Entry]:
    """The entries that are not torch's defaults."""
    entries_ = {op: getattr(entry, "refunc_original", entry) for op, entry in read_table(table).items()}
    return {op: entry for op, entry in entries_.items() if not _torch.is_stock_entry(op, entry)}


def missed_by_tracers(table: Table | None) -> dict[OpOverload, Entry]:
    """The entries that AOTAutograd never calls, as their ops are gone before it consults a table."""
    return {op: e for op, e in own_entries(table).items() if _torch.can_decompose(op) or effects.signature(op).written}


class _Recordings:
    """Recordings hold symbols, so they are kept apart for each fake mode."""

    def __init__(self, table: dict[OpOverload, Entry]) -> None:
        self._table = table
        self._mode: Any = lambda: None
        self._lowerings: dict[bool, tuple[Lowering, Fakes]] = {}

    def under(self, mode: Any, keep_composites: bool) -> tuple[Lowering, Fakes]:
        if self._mode() is not mode:
            self._mode, self._lowerings = (lambda: None) if mode is None else weakref.ref(mode), {}
        if keep_composites not in self._lowerings:
            self._lowerings[keep_composites] = Lowering(self._table, keep_composites, live_trace=True), Fakes(mode)
        return self._lowerings[keep_composites]


def _wrap(recordings: _Recordings, op: OpOverload, entry: Entry) -> Entry:
    @functools.wraps(entry)
    def functional(*args: Any, **kwargs: Any) -> Any:
        inputs = leaves((args, kwargs), (torch.Tensor, *SYMBOLIC))
        mode = _torch.active_fake_mode([_torch.bare(each) for each in inputs if torch.is_tensor(each)])
        # Below functionalization a composite op could bring writes of its own, so there none is kept.
        lowering, fakes = recordings.under(mode, any(isinstance(each, _torch.FunctionalTensor) for each in inputs))
        call = described((args, kwargs))
        with _torch.isolated():
            fragment = _repaired(lowering, fakes, op, *call)
        return NotImplemented if fragment is None else fragment.replay(inputs)

    functional.refunc_original = entry  # type: ignore[attr-defined]
    return functional


def _repaired(lowering: Lowering, fakes: Fakes, op: OpOverload, args: Any, kwargs: Any) -> Any:
    expected = None
    with contextlib.suppress(Exception):  # An op that is always decomposed needs no fake kernel.
        expected = fakes.infer(op, args, kwargs).result
    writes = effects.call_writes(op, args, kwargs)
    fragment = lowering.fragment(fakes, op, args, kwargs, like=None if writes else expected)
    if fragment is None:
        return None
    try:
        # Later results are often placeholders, even in torch's own entries.
        entries.check_result(fragment.result, expected, used=[0], any_size=fragment.data_dependent)
    except Unsupported as reason:
        raise entries.failure(op, lowering.table[op], reason) from None
    return fragment
