"""What a model does to itself while one of torch's tracers runs it.

They forget most assignments, fix Python values as they find them, and leave the model changed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from refunc import _torch
from refunc._torch import pytree
from refunc.driver.snapshot import Snapshot
from refunc.errors import FakeRunError, Unsupported, UnsupportedWriteError
from refunc.fallback.call_monitor import CallMonitor
from refunc.ir.fake_inputs import FakeInputs
from refunc.ir.fakes import Fakes
from refunc.ir.nested import leaves
from refunc.tracing import assignments, functions, randomness
from refunc.tracing.later_calls import trace_for_all_calls
from refunc.tracing.trace import Level, Setting
from refunc.tracing.tracer import Tracer, callers_setting

_T = TypeVar("_T")


class StateChanges:
    """Follows the calls of one model. Each is `begin`, the call under `watch`, then `finish`, all inside `undone`."""

    def __init__(self, mod: torch.nn.Module, *, stops_at_backward: bool = False, shares_state: bool = False) -> None:
        self.mod, self.monitor, self._shares_state = mod, CallMonitor(stops_at_backward=stops_at_backward), shares_state
        self.borrowed: Collection[str] = ()  # Buffers that are not the model's own, and only stand in for its tensors.
        self.assigned: list[str] = []  # The paths of the tensors that were assigned, and that a later call reads.
        self.others: list[str] = []  # The paths of what else has changed.
        self.generators: list[randomness.MonitoredGenerator] = []

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Afterwards, put back the model's attributes at any depth, the data of its tensors, and the grad mode."""
        with _torch.unobserved():
            before = Snapshot(self.mod, everything=True)
        own = {id(value): value for value in before.values.values() if isinstance(value, torch.Generator)}
        generators = list(map(randomness.MonitoredGenerator, (torch.default_generator, *own.values())))
        self.generators = generators
        try:
            with _torch.modes_restored():
                yield
        finally:
            self.monitor.active = False
            with _torch.unobserved():
                before.restore()
            self.monitor.undo_writes()
            for generator in generators:
                generator.restore()

    def begin(self) -> None:
        with _torch.unobserved():
            self.before, self.monitor.read = Snapshot(self.mod, everything=True), {}
            self._versions = {
                id(tensor): _torch.version_of(self.traced(tensor)) for tensor in self.before.tensors.values()
            }
        for generator in self.generators:
            generator.advance()
        self.monitor.active = True

    def finish(self, results: _T) -> _T:
        """Copy each assigned tensor into the one that it has replaced. Returns the results, kept from those copies."""
        functions.check_none_caught(self.monitor.errors)
        for generator in self.generators:
            generator.check()
        with _torch.unobserved():
            after = Snapshot(self.mod, everything=True)
            for path in self.borrowed:
                after.values.pop(path, None)
            changes = assignments.changes_between(self.before, after, results, self)
        self.assigned = list(changes.written)
        self.others = [path for path in changes.others if path not in self.borrowed]
        # A new attribute of another kind is most often a cached property.
        is_state = (torch.Tensor, int, float, list)
        self._certain = [
            path for path in self.others if path in self.before.values or isinstance(after.values[path], is_state)
        ]
        results = assignments.write_assigned(self.before, changes.written, results, self)
        self.monitor.active = False
        return results

    def traced(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.monitor.stand_ins.get(id(tensor), tensor)

    def matters(self, tensor: torch.Tensor) -> bool:
        return self._shares_state or not _torch.holds_plain_data(tensor)

    def was_read(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self.monitor.read

    def was_written(self, tensor: torch.Tensor) -> bool:
        return _torch.version_of(self.traced(tensor)) != self._versions[id(tensor)]

    def check_later_calls(self, args: Sequence[object], kwargs: Mapping[str, object], method: str = "forward") -> None:
        """Refuse if they would depend on the Python state that the model changes. Only refunc's tracer can tell."""
        lasting = [*(monitored.generator for monitored in self.generators), *leaves((args, kwargs), torch.Generator)]
        for used in self.monitor.generators:
            if not any(_torch.is_same_generator(used, generator) for generator in lasting):
                raise UnsupportedWriteError(
                    "the model makes a generator on each call, which no graph can do. Keep one in the module."
                )
        if not self.others:
            return
        call, fakes = self.mod if method == "forward" else getattr(self.mod, method), Fakes(None)
        setting = Setting(Level.JOINT, method, as_export=True, shows_state_only=True)
        try:
            with callers_setting():
                with _torch.isolated():
                    examples = pytree.tree_map_only(torch.Tensor, FakeInputs(fakes).without_gradient, (args, kwargs))
                trace_for_all_calls(
                    Tracer(self.mod, lambda args, kwargs: call(*args, **kwargs), examples, fakes, setting)
                )
        except (FakeRunError, Unsupported) as error:
            if self._certain:
                raise UnsupportedWriteError(
                    f"the model changes `{self._certain[0]}`, and refunc cannot tell whether a later call depends on "
                    "that. Keep that state in a buffer of fixed shape, or change it outside the model."
                ) from error
