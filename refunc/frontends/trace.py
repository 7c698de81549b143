"""One run of a model on fake tensors, as a graph of the ops that reach the kernels.

The recorder sits below autograd, autocast and vmap. So it sees a backward pass like any other code, and
the graph holds eager's own writes, for the stage to remove.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch.fx import Graph, GraphModule, Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.driver.workspace import working
from refunc.errors import Unsupported
from refunc.frontends.dropout_fix import is_inactive_dropout
from refunc.frontends.early_entries import EarlyEntries
from refunc.frontends.provenance import Provenance
from refunc.frontends.redraws import Redraws, is_random_call
from refunc.frontends.watch import Watch
from refunc.ir.commit import commit
from refunc.ir.draft import Draft
from refunc.ir.fakes import Fakes
from refunc.ir.layout import key_of, layout_of
from refunc.ir.modes import DEFAULT_MODE, callers_mode
from refunc.ir.nested import mapped
from refunc.ir.sizes import SYMBOLIC
from refunc.ir.value import Target, Value
from refunc.ops import record
from refunc.ops.recorder import Handling, Recorder

_LITERALS = (
    int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format, *SYMBOLIC,
)  # fmt: skip


class ModelWatch(Watch):
    def run(self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if function is torch.lstm and torch.is_grad_enabled():
            # oneDNN's kernel gives what its backward needs only in grad mode, where no joint graph is run.
            with _torch.entry_setting(exporting=False):
                return super().run(function, args, kwargs)
        return args[0] if is_inactive_dropout(function, args, kwargs) else super().run(function, args, kwargs)


@contextlib.contextmanager
def apart(function_modes: Callable[[], contextlib.AbstractContextManager[object]]) -> Iterator[None]:
    """The setting of a trace: the caller's autocast, and none of its tracers."""
    mode = callers_mode()
    with working(), function_modes(), mode.autocasting():
        yield


def carry_hooks(real: object, fake: object) -> None:
    """A hook on a weight changes its gradient in eager."""
    if isinstance(real, torch.Tensor) and isinstance(fake, torch.Tensor) and real.requires_grad:
        for hook in _torch.gradient_hooks(real):
            fake.register_hook(hook)


class Tracer:
    """With `differentiates`, the graph is to hold its own backward pass, and so has no use for a `detach`."""

    def __init__(
        self, root: torch.nn.Module, watch: Watch, fakes: Fakes, early: EarlyEntries, *, differentiates: bool
    ) -> None:
        self.root, self.watch, self.fakes, self.early = root, watch, fakes, early
        self.differentiates = differentiates

    def graph(self, function: Callable[[], Sequence[object]], inputs: Sequence[object]) -> GraphModule:
        """The calls that `function` makes on these fake inputs. No code is generated.

        Raises `FakeRunError` if the function fails, and `Unsupported` for what a graph of ops cannot hold.
        """
        graph = Graph()
        slots = [self._placeholder(graph, each) for each in inputs]
        draft = record.draft_on(graph, self.fakes)
        recorder = _ModelRecorder(draft, self, Provenance(self.root, inspect.currentframe()))
        for each, slot in reversed([*zip(inputs, slots)]):
            recorder.bind(each, draft.existing(slot))

        def recorded() -> Sequence[object]:
            # The Python dispatcher gives the ops that torch's tracers do, such as `native_dropout`.
            one_thread = torch.autograd.set_multithreading_enabled(False)
            with one_thread, _torch.python_dispatcher(), recorder, self.early.applied(), _torch.modes_restored():
                return function()

        try:
            with torch.random.fork_rng(devices=[]):
                results = self.fakes.run(recorded, symbolic=recorder.symbolic)
        finally:
            if self.fakes.shape_env is not None:
                self.fakes.shape_env.pending_fresh_unbacked_symbols.clear()
        with _torch.isolated():
            draft.rewire(graph.output_node(), (mapped(recorder.result_of, tuple(results)),), {})
            commit(draft)
        draft.calls.clear()  # The draft is part of a cycle, which would leave all of them to the collector.
        return draft.scope.module

    def _placeholder(self, graph: Graph, example: object) -> Node:
        name = f"arg{len(graph.nodes)}_1"
        slot = _torch.add_node(graph, name, "placeholder", name, (), {})
        if isinstance(example, torch.Tensor):  # A tensor of its own, which autograd and `t_` leave alone.
            slot.meta["val"] = self.fakes.tensor(layout_of(example), example)
        elif isinstance(example, SYMBOLIC):
            slot.meta["val"] = example
        return slot


class _ModelRecorder(Recorder):
    def __init__(self, draft: Draft, tracer: Tracer, provenance: Provenance) -> None:
        def keep(op: OpOverload) -> bool:
            return False

        subgraph = functools.partial(record.subgraph, draft.fakes, keep, DEFAULT_MODE)
        super().__init__(draft, draft.fakes.has_symbols, DEFAULT_MODE, keep, None, subgraph)
        self.watch, self.differentiates, self.provenance = tracer.watch, tracer.differentiates, provenance
        self.redraws = Redraws()

    def call(self, handling: Handling, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if torch.is_inference_mode_enabled():  # There a new fake tensor could not become a view of an older one.
            with _torch.outside_inference_mode():
                return self.call(handling, args, kwargs)
        self.draft.origin = cast(Node, self.provenance.origin(self.watch.call))
        op = handling.op
        if not (handling.may_matter and self.differentiates and is_random_call(op, args, kwargs)):
            return super().call(handling, args, kwargs)
        seed = self.redraws.next_seed()
        if self.redraws.is_repeat(seed):
            with self:
                return self.redraws.repeated(seed, op, record.Call(args, kwargs))
        result = super().call(handling, args, kwargs)
        with self:
            self.redraws.keep(seed, op, record.Call(args, kwargs), result)
        return result

    def skips_detach(self, value: Value) -> bool:
        return (self.differentiates and value.node is None) or super().skips_detach(value)

    def note_write(self, op: Target) -> None:
        """The node's own `meta` has its line."""

    def key_of(self, constant: object) -> Hashable:
        if not isinstance(constant, _LITERALS):
            raise Unsupported(f"No graph of plain ops can hold a {type(constant).__name__}.")
        return key_of(constant)

    def constant(self, tensor: torch.Tensor) -> Value:
        if _torch.is_subclass(tensor) or tensor.requires_grad:
            raise Unsupported("It uses a tensor that is no input, and that cannot be taken for a constant.")
        return self.draft.attribute(tensor, layout_of(tensor), "_tensor_constant")

    def result_of(self, leaf: Any) -> object:
        if not isinstance(leaf, torch.Tensor):
            self.key_of(leaf)
        return self.value_of(leaf)
