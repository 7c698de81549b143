"""One training step as a graph, recorded while torch.export is at work on the same module."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node
from torch.optim import Optimizer

from refunc import _torch
from refunc._torch import pytree
from refunc.decompose.engine import Engine
from refunc.decompose.policy import Composites, Guards, Policy
from refunc.driver.snapshot import Snapshot
from refunc.errors import FakeRunError, InputError, Unsupported
from refunc.frontends import aot_errors, handover, optimizers
from refunc.frontends.early_entries import EarlyEntries
from refunc.frontends.module_state import StateChanges
from refunc.frontends.optimizers import StepWatch
from refunc.frontends.trace import Tracer, carry_hooks
from refunc.ir.fakes import Fakes
from refunc.ir.modes import Mode
from refunc.ir.modules import state_of
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ir.sizes import SYMBOLIC
from refunc.ops import subgraphs
from refunc.removal.exits import AsMutations

Call = tuple[Sequence[object], Mapping[str, object]]


@dataclass
class Step:
    """What is to be recorded. Its tensors are real."""

    outer: StateChanges  # It follows torch's trace.
    forward: Callable[..., object]
    early: EarlyEntries
    weights: Mapping[str, torch.Tensor]  # All that may get a gradient.
    before_step: Callable[[Optimizer], object]
    zeroed: list[str] = field(default_factory=list)  # The weights whose old gradient the step discards.
    carried: dict[str, torch.Tensor] = field(default_factory=dict)  # The gradients that one step leaves for the next.


class StepGraph:
    """Its outputs are the step's, and then those that `more` gives once the step is over."""

    def __init__(self, step: Step, call: Call, more: Callable[[], Sequence[object]] = list) -> None:
        mod, theirs = step.outer.mod, step.outer.watch.stand_ins
        held = {id(each): theirs.get(id(each), each) for each in Snapshot(mod).tensors.values()} | theirs
        given = leaves(pytree.tree_leaves(call), (torch.Tensor, *SYMBOLIC))
        self.inputs = list({id(each): each for each in (*held.values(), *given)}.values())  # torch's fakes, or real.
        if any(map(_torch.is_subclass, self.inputs)):
            raise InputError("a training step cannot be traced through a tensor subclass. Use refunc.backend.")
        self.fakes = Fakes(_torch.active_fake_mode(leaves(self.inputs, _torch.FakeTensor)))
        self._own = dict(zip(map(id, self.inputs), handover.like(self.fakes, self.inputs)))
        self._step, self._watch = step, StepWatch()
        self._watch.stand_ins = dict(zip(held, leaves([self._own[id(each)] for each in held.values()], torch.Tensor)))
        for weight in step.weights.values():
            carry_hooks(weight, self._watch.stand_ins[id(weight)])
        self.out_spec = pytree.tree_structure(())
        self.left: list[str] = []  # The weights that have a gradient at the end.
        self.changes = StateChanges(mod, self._watch)
        self.changes.borrowed = step.outer.borrowed
        tracer = Tracer(mod, self._watch, self.fakes, step.early, differentiates=True)
        try:
            with self.changes.undone(), torch.enable_grad(), _torch.assignments_hidden_from_export():
                self.module = tracer.graph(lambda: self._run(call, more), list(self._own.values()))
        except FakeRunError as error:
            raise aot_errors.explained(error.__cause__ or error, "the training step") from error.__cause__
        except Unsupported as reason:
            raise InputError(f"could not trace the training step. {reason}") from reason
        self.slots = dict(zip(map(id, self.inputs), self.module.graph.find_nodes(op="placeholder")))

    def _run(self, call: Call, more: Callable[[], Sequence[object]]) -> list[object]:
        watch, mod = self._watch, self.changes.mod
        _torch.swap_in(mod, {name: watch.stand_ins[id(each)] for name, each in state_of(mod).items()})
        args, kwargs = pytree.tree_map(lambda each: self._own.get(id(each), each), call)
        with watch, optimizers.around_steps(self._starts, watch.stepping.pop):
            self.changes.begin()
            with self._gradients():
                results = self._step.forward(*args, **kwargs)
            results, extra = self.changes.finish((results, more()))
        outputs, self.out_spec = pytree.tree_flatten(results)
        return [watch.stand_ins.get(id(each), each) for each in (*outputs, *extra)]

    def _starts(self, optimizer: Optimizer) -> None:
        self._step.before_step(optimizer)
        self._watch.stepping.append(optimizer)

    @contextlib.contextmanager
    def _gradients(self) -> Iterator[None]:
        """Give the weights the gradients that they start with, and store those that the next step needs."""
        step, fakes = self._step, self._watch.stand_ins
        weights = {name: fakes[id(each)] for name, each in step.weights.items()}
        stores = {name: fakes[id(each)] for name, each in step.carried.items()}
        for name in (*step.zeroed, *stores):
            weights[name].grad = stores[name] if name in stores else torch.zeros_like(weights[name])
        yield
        self.left = [name for name, each in weights.items() if each.grad is not None]
        for name, store in stores.items():
            if (last := weights[name].grad) is None:
                store.zero_()
            elif last is not store:
                store.copy_(last.detach())

    def functionalize(self) -> dict[Hashable, Node]:
        """Remove the writes. Returns each output by its position, and each input's new value by its placeholder."""
        count = len(subgraphs.results_of(self.module))
        engine = Engine(Policy({}, Composites.DECOMPOSED, Guards.TRACER))
        with _torch.isolated():
            written = engine.run(Scope(self.module, self.fakes, Mode(grad=False)), AsMutations()).returned
        results = zip([*range(count), *written], subgraphs.results_of(self.module))
        return {label: each for label, each in results if isinstance(each, Node)}
