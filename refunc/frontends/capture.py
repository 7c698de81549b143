"""A stand-in for a module while AOTAutograd traces it.

A module that writes nothing runs as it is, with the entries that torch would miss applied on the
way. At its first write, or if it assigns to a buffer, it is captured as a graph, made functional,
and that graph runs instead.
"""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter
from torch.fx.experimental.proxy_tensor import make_fx

from refunc import _torch
from refunc._torch import pytree
from refunc.aliasing import scan
from refunc.aliasing.regions import find_regions
from refunc.aliasing.storage import Alias
from refunc.decompose.policy import Guards, Policy
from refunc.driver.run import run_stage
from refunc.errors import RefuncError, refusal
from refunc.frontends import tracer_tables
from refunc.frontends.assignment import as_writes
from refunc.frontends.dropout_fix import traced_truly
from refunc.ir.fakes import Fakes, is_symbolic
from refunc.ir.layout import described
from refunc.ir.modes import Mode
from refunc.ir.modules import reassigned, state_of
from refunc.ir.scope import Placement, Scope
from refunc.ops import effects
from refunc.ops.steps import Permute, Reshape, Select, Slice
from refunc.removal.plan import make_plan


class _MustCapture(BaseException):
    """Not an Exception, so that the model's own handlers let it through."""


class Prepared(torch.nn.Module):
    def __init__(self, mod: torch.nn.Module, policy: Policy, *, must_capture: bool, joint: bool) -> None:
        super().__init__()
        _torch.share_state(self, mod)
        # Held in a function, so that the model does not become a child with a prefix of its own.
        self.__dict__["_runner"] = _Runner(mod, policy, must_capture, joint)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.__dict__["_runner"](args, kwargs)


class _Runner:
    def __init__(self, mod: torch.nn.Module, policy: Policy, must_capture: bool, joint: bool) -> None:
        self.mod, self.joint = mod, joint
        self.policy = dataclasses.replace(policy, guards=Guards.TRACER)
        self.entries = tracer_tables.functional_decompositions(policy.table)
        self.undecided = True
        self.must_capture = must_capture
        self.graph: GraphModule | None = None
        self.out_spec: Any = None

    def __call__(self, args: Any, kwargs: Any) -> Any:
        state = state_of(self.mod)
        flat, in_spec = pytree.tree_flatten((state, args, kwargs))
        if self.undecided:
            self.undecided = False
            if not self.must_capture:
                try:
                    results = self._run_module(args, kwargs, watching=True)
                    if not reassigned(state, state_of(self.mod)):
                        return results
                except RefuncError:
                    raise
                except (_MustCapture, Exception):
                    pass  # A failure of the model's own comes again in the capture.
            self.graph = self._capture(flat, in_spec)
        if self.graph is None:
            return self._run_module(args, kwargs, watching=False)
        with torch.fx.traceback.preserve_node_meta(), contextlib.ExitStack() as regions:
            results = _Replay(self.graph, regions).run(*filter(_is_traced, flat))
        return pytree.tree_unflatten(results, self.out_spec)

    def _run_module(self, args: Any, kwargs: Any, *, watching: bool) -> Any:
        if not (watching or self.entries):
            return self.mod(*args, **kwargs)
        with _AboveAutograd(self.entries, watching), _torch.below_autograd():
            return self.mod(*args, **kwargs)

    def _capture(self, flat: list[Any], in_spec: Any) -> GraphModule | None:
        """The model as a functional graph, or None if only the model itself has the right backward."""
        traced = list(filter(_is_traced, flat))
        fakes = Fakes(_torch.active_fake_mode([_torch.bare(each) for each in traced if torch.is_tensor(each)]))
        mode = Mode(grad=torch.is_grad_enabled())
        custom_backward = False
        assigned: list[str] = []

        def model(*inputs: Any) -> Any:
            nonlocal custom_backward
            supply = iter(inputs)
            state, args, kwargs = pytree.tree_unflatten(
                [next(supply) if _is_traced(each) else each for each in flat], in_spec
            )
            before = dict(state)
            if self.joint:  # The backward may need the value that an assignment replaces.
                state.update({name: state[name].clone() for name in assigned})
            results = torch.func.functional_call(self.mod, state, args, kwargs, tie_weights=False)
            outputs, self.out_spec = pytree.tree_flatten(results)
            assigned[:] = reassigned(before, state)
            outputs = as_writes(before, state, outputs)
            custom_backward = self.joint and _has_custom_backward(outputs)
            return outputs

        def trace() -> GraphModule:
            inputs = _like(fakes, traced)
            with fakes.running(is_symbolic(described(inputs))), torch.set_grad_enabled(mode.grad):
                return make_fx(model, pre_dispatch=True, _error_on_data_dependent_ops=False)(*inputs)

        with _torch.isolated(torch_functions=True):
            graph = traced_truly(trace)
            if self.joint and assigned:
                graph = traced_truly(trace)
            if custom_backward:
                _refuse_unless_plain(Scope(graph, fakes))
                return None
        return run_stage(graph, None, self.policy, inplace=True, mode=mode).graph


class _Replay(Interpreter):
    """A pre-dispatch tracer records the calls that enter and leave autocast, but does not run them."""

    def __init__(self, module: GraphModule, regions: contextlib.ExitStack) -> None:
        super().__init__(module)
        self._regions = regions  # It leaves those that a failure has left open.

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is _torch.ENTER_AUTOCAST:
            region = self._regions.enter_context(contextlib.ExitStack())
            region.enter_context(torch.autocast(*args))
            return region
        if target is _torch.EXIT_AUTOCAST:
            return args[0].close()
        return super().call_function(target, args, kwargs)


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | torch.SymInt)


def _like(fakes: Fakes, traced: list[Any]) -> list[Any]:
    """Plain fake tensors that alias, and require gradients, as the traced ones do."""
    storages: dict[Any, torch.Tensor] = {}
    made = []
    for each in traced:
        if torch.is_tensor(each):
            memory, layout = Placement.of(_torch.bare(each))
            fake = fakes.tensor(layout, storages.get(memory))
            each = storages[memory] = fake.requires_grad_(each.requires_grad)
        made.append(each)
    return made


def _has_custom_backward(outputs: list[Any]) -> bool:
    pending = [each.grad_fn for each in outputs if torch.is_tensor(each)]
    seen = set()
    while pending:
        function = pending.pop()
        if function is not None and function not in seen:
            seen.add(function)
            pending += [following for following, _ in function.next_functions]
    return any(map(_torch.is_custom_backward, seen))


def _refuse_unless_plain(scope: Scope) -> None:
    """Let through only the writes that torch's own functionalization gets right."""
    plan = make_plan(scope, find_regions(scope, scan.suspects(scope.module).writes))
    for visit in plan.visits:
        op = _torch.aten_op(visit.node.target)
        plain_op = op is not None and not effects.is_random(op) and not effects.signature(op).outs
        for alias in map(visit.operands.__getitem__, visit.targets):
            if not (plain_op and _is_plain_view(alias)):
                raise refusal(
                    visit.node,
                    "The model has a custom autograd.Function, so a joint graph must leave this write to torch, "
                    "which can get it wrong. Write it out of place, or use torch.library.custom_op for the Function.",
                )


def _is_plain_view(alias: Alias) -> bool:
    plain = Select | Slice | Permute | Reshape | None
    steps = all(isinstance(each.step, plain) and not each.absolute for each in alias.path())
    return steps and alias.storage.base.layout.is_contiguous


class _AboveAutograd(_torch.TorchDispatchMode):
    """Sees each op before autograd does, which a dispatch mode ordinarily cannot.

    The model runs with autograd's dispatch keys masked, and they come back inside the handler.
    """

    supports_higher_order_operators = True

    def __init__(self, entries: dict[Any, Any], watching: bool) -> None:
        super().__init__()
        self.entries, self.watching = entries, watching
        self.with_autograd = _torch.dispatch_keys_restorer()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        plain = isinstance(op, _torch.OpOverload)
        if self.watching and (not plain or effects.call_writes(op, args, kwargs) or _torch.caller_is_autocasting()):
            raise _MustCapture
        with self.with_autograd():
            result = self.entries[op](*args, **kwargs) if op in self.entries else NotImplemented
            if result is NotImplemented and plain and self.entries and _torch.is_composite(op):
                with _AboveAutograd(self.entries, watching=False), _torch.below_autograd():
                    result = op.decompose(*args, **kwargs)
            return op(*args, **kwargs) if result is NotImplemented else result
