"""Exporting a whole training step.

torch.export cannot trace a backward pass. So while it runs, the module's `forward` is replaced by one that
records the step as plain ops, and then replays those for torch. A first export, which is never finished,
rehearses the step to learn which state it needs.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

import torch
from torch.export import ExportedProgram
from torch.optim import Optimizer

from refunc import _torch
from refunc.decompose.table import Table
from refunc.driver.snapshot import Snapshot
from refunc.errors import InputError, UnsupportedWriteError
from refunc.frontends import declined, first_step, optimizers, tracer_tables
from refunc.frontends.early_entries import EarlyEntries
from refunc.frontends.first_step import Noting, Place
from refunc.frontends.module_state import StateChanges
from refunc.frontends.step_graph import Call, Step, StepGraph
from refunc.frontends.trace import apart
from refunc.frontends.watch import Watch
from refunc.ir.modules import recompile_all, state_of

_SCHEDULES = (Optimizer, torch.optim.lr_scheduler.LRScheduler)


class Stop(BaseException):
    """The only way out of a trace. No Exception, so that the model's own handlers let it through."""


def stop(_: object = None) -> NoReturn:
    raise Stop


class TrainingWatch(Watch):
    """Stops torch's trace of a module that turns out to train."""

    def run(self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        final = function is torch.autograd.grad and not (kwargs.get("create_graph") or _torch.is_transforming())
        if final or function in (torch.Tensor.backward, torch.autograd.backward):
            raise Stop
        return super().run(function, args, kwargs)


class Training:
    def __init__(self, changes: StateChanges, table: Table | None) -> None:
        self.mod, held = changes.mod, Snapshot(changes.mod)
        self.real = state_of(self.mod)
        self.optimizers = list(dict.fromkeys(each for each in held.values.values() if isinstance(each, Optimizer)))
        self.initial: list[tuple[Place, object]] = []  # What a first step would put in their state.
        self.fixed: list[str] = []  # The Python state that the step changes.
        paths = {id(each): path for path, each in reversed([*self.real.items(), *held.tensors.items()])}
        tensors = {paths[id(each)]: each for each in held.tensors.values()}
        weights = {path: each for path, each in tensors.items() if each.requires_grad and each.is_leaf}
        for path in (path for path, each in weights.items() if _torch.has_accumulation_hooks(each)):
            raise InputError(f"`{path}` has a hook that runs once its gradient is in. Call that code after backward.")
        early = EarlyEntries(tracer_tables.missed_by_tracers(table))
        self.step = Step(changes, self.mod.forward, early, weights, self._meet)

    @contextlib.contextmanager
    def prepared(self, attempt: Callable[[], object]) -> Iterator[list[torch.Tensor]]:
        """A context in which torch.export can trace the module. It gives the tensors that are to become buffers."""
        with torch.no_grad():
            with self._as_forward(self._rehearse), contextlib.suppress(Stop):
                attempt()
            with self._as_forward(self._replay), self._set_up():
                own = set(map(id, self.real.values()))
                held = Snapshot([*self.optimizers, self.step.carried]).tensors.values()
                yield list({id(each): each for each in held if id(each) not in own}.values())

    @contextlib.contextmanager
    def _as_forward(self, function: Callable[[Call], object]) -> Iterator[None]:
        before = Snapshot(self.mod)
        try:
            self.mod.forward = functools.wraps(self.step.forward)(lambda *args, **kwargs: function((args, kwargs)))
            yield
        finally:
            before.restore()

    @contextlib.contextmanager
    def _set_up(self) -> Iterator[None]:
        """Let the module hold the optimizers and the carried gradients, with all that is known of their state."""
        before, held = Snapshot([self.mod, *self.optimizers]), set(map(id, Snapshot(self.mod).values.values()))
        try:
            self._attach("gradients", self.step.carried)
            for optimizer in self.optimizers:
                states = {weight: Noting(state) for weight, state in optimizer.state.items()}
                optimizer.state = collections.defaultdict(Noting, states)
                for weight, momentum in optimizers.make_traceable(optimizer):
                    first_step.put(Place(optimizer, weight, "momentum_buffer"), momentum)
                if id(optimizer) not in held:
                    self._attach("optimizer", optimizer)
            for place, value in self.initial:
                first_step.put(place, value)
            yield
        finally:
            before.restore()

    def _attach(self, name: str, value: object) -> None:
        while hasattr(self.mod, name):
            name += "_"
        setattr(self.mod, name, value)

    def _meet(self, optimizer: Optimizer) -> None:
        """One that the module does not hold shows only when it steps, and then the rehearsal starts again."""
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
            raise Stop

    def _rehearse(self, call: Call) -> NoReturn:
        known, fakes = None, self.step.outer.watch.stand_ins
        real = {id(fakes.get(id(each), each)): each for each in (*self.real.values(), *self.step.weights.values())}
        while known != len(self.optimizers):
            known = len(self.optimizers)
            with apart(_torch.own_function_modes), contextlib.suppress(Stop), self._set_up():
                record = functools.partial(StepGraph, self.step, call)
                self.initial, graph = first_step.learn_state(record, self.optimizers, real)
                self._learn_gradients(call, graph.left)
        raise Stop

    def _learn_gradients(self, call: Call, left: Sequence[str]) -> None:
        """A gradient that is there when the step starts is state, unless the step discards it."""
        weights, carried = self.step.weights, self.step.carried
        given = {name: each.grad for name, each in weights.items() if each.grad is not None}
        probes = {name: torch.empty_like(weights[name].detach()) for name in (*left, *given)}
        if not probes:
            return
        carried.update(probes)
        (graph := StepGraph(self.step, call)).functionalize()
        carried.clear()
        for name, probe in probes.items():
            readers = first_step.readers(graph.slots[id(probe)])
            if not readers:
                self.step.zeroed.append(name)
            elif (name in given and name in graph.left) or readers == {torch.ops.aten.add.Tensor}:
                carried[name] = given[name] if name in given else probe.zero_()
            else:
                raise UnsupportedWriteError(
                    f"the step reads the gradient of `{name}` before it computes one, and that is None at some calls "
                    "only. Call zero_grad and backward before the optimizer steps."
                )

    def _replay(self, call: Call) -> object:
        with apart(_torch.own_function_modes):
            graph = StepGraph(self.step, call)
            self.fixed = [path for path in graph.changes.fixed if not _torch.is_optimizer_flag(path)]
            self._check_numbers()
            declined.restore(graph.module)
            for each in _torch.child_modules(graph.module).values():
                recompile_all(each)
        return _torch.pytree.tree_unflatten(_torch.interpret_again(graph.module, *graph.inputs), graph.out_spec)

    def _check_numbers(self) -> None:
        owners = tuple(f"{path}." for path, each in Snapshot(self.mod).values.items() if isinstance(each, _SCHEDULES))
        for path in (path for path in self.fixed if path.startswith(owners)):
            raise UnsupportedWriteError(
                f"the step changes `{path}`, which is no tensor, so every call of the graph would act as the first. "
                "Keep that state in a tensor. Call a scheduler outside the step, on a learning rate that is a tensor."
            )


def freeze(program: ExportedProgram) -> None:
    """The program computes its own gradients, so autograd has no business with its weights."""
    frozen: dict[int, torch.Tensor] = {}
    for store in (program.state_dict, program.constants):
        for name, each in store.items():
            if isinstance(each, torch.Tensor) and each.requires_grad:
                plain = (
                    torch.nn.Parameter(each.detach(), False) if isinstance(each, torch.nn.Parameter) else each.detach()
                )
                store[name] = frozen.setdefault(id(each), plain)
    for slot in program.graph.find_nodes(op="placeholder"):
        if isinstance(fake := slot.meta.get("val"), torch.Tensor) and fake.is_leaf:
            fake.requires_grad_(False)
        if slot.meta.get("tensor_meta") is not None:
            slot.meta["tensor_meta"] = slot.meta["tensor_meta"]._replace(requires_grad=False)
