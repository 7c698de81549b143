"""A stand-in for a module while AOTAutograd traces it.

The module is captured as a graph and made functional, and that graph runs instead. One that cannot be
captured runs as it is after all, if torch can be trusted with its writes.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.fx import GraphModule, Interpreter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import Target

from refunc import _torch
from refunc._torch import Positional, pytree
from refunc.decompose.policy import Guards, Policy
from refunc.driver.run import run_stage
from refunc.errors import FakeRunError, InputError, UnsupportedWriteError
from refunc.fallback import gate
from refunc.fallback.dropout_fix import with_true_dropout_strides
from refunc.fallback.module_state import StateChanges
from refunc.ir.fake_inputs import like
from refunc.ir.fakes import Fakes, is_symbolic
from refunc.ir.layout import described
from refunc.ir.modes import Mode
from refunc.ir.modules import state_of
from refunc.ir.nested import leaves
from refunc.tracing import kept_composites
from refunc.tracing.early_decompositions import EarlyDecompositions

_TRANSFORMED = "only torch can trace through vmap, grad and the like here."
_CUSTOM_BACKWARD = "only torch's trace keeps a hook, or the backward of a custom autograd.Function."
_BACKWARD_WRITES = (
    "the backward of a custom autograd.Function writes to a buffer or an input, which the signature of a joint "
    "graph cannot describe. Use refunc.backend."
)


class Prepared(torch.nn.Module):
    def __init__(self, runner: Runner) -> None:
        super().__init__()
        _torch.share_state(self, runner.changes.mod)
        self.runner = runner  # No module, so that the model does not become a child with a prefix of its own.

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.runner(args, kwargs)


class Runner:
    """torch calls the model several times. The first call decides how all of them run."""

    def __init__(self, changes: StateChanges, policy: Policy, *, pre_dispatch: bool, joint: bool) -> None:
        self.changes, self.pre_dispatch, self.joint = changes, pre_dispatch, joint
        self.policy = dataclasses.replace(policy, guards=Guards.TRACER)
        self.early = EarlyDecompositions(policy.table)
        self.undecided = True
        self.graph: GraphModule | None = None
        self.out_spec = pytree.tree_structure(())
        self.custom_backward = False

    def __call__(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        call = state_of(self.changes.mod), args, kwargs
        if self.undecided:
            self.undecided = False
            self.graph = self._functional_graph(*pytree.tree_flatten(call))
            if self.graph is not None and not self.pre_dispatch:
                kept_composites.protect(self.graph, self.early.decomps)
        if self.graph is None:
            with self.early.applied():
                return self._run(*call)
        with torch.fx.traceback.preserve_node_meta(), contextlib.ExitStack() as regions:
            results = _Replay(self.graph, regions).run(*filter(_is_traced, pytree.tree_leaves(call)))
        return pytree.tree_unflatten(results, self.out_spec)

    def _run(self, state: Mapping[str, torch.Tensor], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """One call of the model with these weights, whose assignments become writes. The model is put back."""
        mod, changes = self.changes.mod, self.changes
        with changes.undone(), changes.monitor:
            _torch.swap_in(mod, state)
            changes.begin()
            if self.joint:  # The backward may need the value that an assignment replaces.
                _torch.swap_in(mod, {path: state[path].clone() for path in changes.assigned if path in state})
            return changes.finish(mod(*args, **kwargs))

    def _functional_graph(self, flat: list[object], in_spec: pytree.TreeSpec) -> GraphModule | None:
        """None if the model's writes are left to torch."""
        traced = list(filter(_is_traced, flat))
        fakes = Fakes(_torch.active_fake_mode(list(map(_torch.bare, leaves(traced, torch.Tensor)))))
        mode = Mode(grad=torch.is_grad_enabled())

        def model(*inputs: object) -> list[object]:
            supply = iter(inputs)
            call = pytree.tree_unflatten([next(supply) if _is_traced(leaf) else leaf for leaf in flat], in_spec)
            outputs, self.out_spec = pytree.tree_flatten(self._run(*call))
            self.custom_backward = self.joint and (self.changes.monitor.hooked or gate.has_custom_backward(outputs))
            return outputs

        def with_decomps(*inputs: object) -> object:
            with self.early.applied():
                return model(*inputs)

        refused = None
        try:
            graph = self._capture(model, traced, fakes, mode)
            if not (self.changes.monitor.transformed or self.custom_backward):
                return run_stage(graph, None, self.policy, inplace=True, mode=mode).graph
            cause = _CUSTOM_BACKWARD if self.custom_backward else _TRANSFORMED
        except (UnsupportedWriteError, InputError) as error:
            refused, cause = error, ""
        except FakeRunError as error:
            cause = f"the model cannot be captured ({error})."
        try:
            aten_trace = gate.AtenTrace(with_decomps, traced, fakes)
        except FakeRunError as error:
            raise refused or error.__cause__ or error from None
        if aten_trace.backward_updates_inputs:
            raise UnsupportedWriteError(_BACKWARD_WRITES)
        # The ATen trace has neither the model's backward nor its composite ops.
        if not (refused or mode.grad or self.pre_dispatch) and aten_trace.fault():
            return run_stage(aten_trace.graph, None, self.policy, inplace=True, mode=mode).graph
        gate.allow(refused or cause, aten_trace)
        return None

    def _capture(self, model: Callable[..., object], traced: list[object], fakes: Fakes, mode: Mode) -> GraphModule:
        def trace() -> GraphModule:
            inputs = like(fakes, traced)
            tracer = make_fx(model, pre_dispatch=True, _error_on_data_dependent_ops=False)
            with torch.set_grad_enabled(mode.grad), _torch.modes_restored():
                return fakes.run(lambda: tracer(*inputs), symbolic=is_symbolic(described(inputs)))

        with _torch.isolated(torch_functions=True):
            known = self.changes.assigned
            graph = with_true_dropout_strides(trace)
            return with_true_dropout_strides(trace) if self.joint and self.changes.assigned != known else graph


class _Replay(Interpreter):
    """A pre-dispatch tracer records the calls that enter and leave autocast, but does not run them."""

    def __init__(self, module: GraphModule, regions: contextlib.ExitStack) -> None:
        super().__init__(module)
        self._regions = regions  # It leaves those that a failure has left open.

    def call_function(self, target: Target, args: Positional, kwargs: _torch.Named) -> object:
        if target is _torch.ENTER_AUTOCAST:
            region = self._regions.enter_context(contextlib.ExitStack())
            region.enter_context(torch.autocast(*args))
            return region
        if target is _torch.EXIT_AUTOCAST:
            return args[0].close()
        return super().call_function(target, args, kwargs)


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor | torch.SymInt)
