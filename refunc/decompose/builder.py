"""From a call to the fragment that stands for it."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Container, Mapping, Sequence

import torch
from torch.fx import Graph, GraphModule, Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.calls import tally
from refunc.decompose import table
from refunc.decompose.cache import FragmentCache
from refunc.decompose.defaults import QUERIES
from refunc.decompose.fragments import DECOMPOSED_FROM, DecompositionWrite, Fragment, Origin
from refunc.decompose.guards import draft_assertions, no_narrowing
from refunc.decompose.policy import Composites, Guards, Policy
from refunc.decompose.request import Request
from refunc.decompose.table import Decomposition, Operator
from refunc.errors import (
    DecompositionError,
    FakeRunError,
    RefuncError,
    TorchVersionError,
    Unsupported,
    warn,
)
from refunc.ir.fakes import Fakes, is_symbolic
from refunc.ir.layout import Info, key_of
from refunc.ir.modes import Mode
from refunc.ir.modules import recompile_all
from refunc.ir.nested import leaves
from refunc.ir.overlap import may_overlap_itself
from refunc.ir.scope import Scope
from refunc.ir.value import Argument
from refunc.ops import effects, record
from refunc.ops.record import Call, Recording


class Finish(enum.Enum):
    """How far a recording is taken before it stands for a call."""

    EXPANDED = enum.auto()  # Its writes stay, each as one plain op.
    FUNCTIONAL = enum.auto()  # And decomposed. Its results take whatever strides the decompositions give.
    LAID_OUT = enum.auto()  # The same, but its results keep their strides.


class Builder:
    """`finish` runs the stage on a fragment's graph, which asks this builder for more fragments."""

    def __init__(self, policy: Policy, finish: Callable[[Scope, Finish], object]) -> None:
        self.policy, self.table, self._finish = policy, policy.table, finish
        self.keep_composites = policy.composites in (Composites.KEPT, Composites.SEARCHED)
        self.look_inside = policy.composites is Composites.SEARCHED
        self._cache = FragmentCache(searching=policy.legal is not None)
        self._router = policy.router and policy.router(policy, lambda: self.is_nested)
        self._decomps: dict[Operator, Sequence[Decomposition]] = {}
        self.brought: dict[Graph, dict[Node, Sequence[DecompositionWrite]]] = {}  # The writes for each node.

    def decomps(self, op: Operator) -> Sequence[Decomposition]:
        """The decompositions of an op, best first."""
        if op not in self._decomps:
            more = self.policy.fallback(op) if self.policy.fallback and isinstance(op, OpOverload) else ()
            is_listed = op in self.table and (op not in QUERIES or self._is_callers(op, self.table[op]))
            self._decomps[op] = [self.table[op], *more] if is_listed else more
        return self._decomps[op]

    def applies_to(self, node: Node) -> bool:
        if self.policy.legal is not None and self.policy.legal(node):
            return False
        return self.is_nested or self.policy.only is None or self.policy.only(node)

    @property
    def is_nested(self) -> bool:
        """Whether the graph at hand is a fragment's."""
        return bool(self._cache.active)

    def keeps_write(self, node: Node) -> bool:
        return not self.is_nested and self.policy.keep is not None and self.policy.keep(node)

    def for_node(self, scope: Scope, node: Node, op: Operator, call: Call, like: Info = None) -> Fragment | None:
        """The decomposition for a node's op, checked on those results that the graph uses."""
        return self._noted(node, self.for_call(scope.fakes, Request.at(scope, node, op, call), like))

    def _noted(self, node: Node, fragment: Fragment | None) -> Fragment | None:
        if fragment is not None and fragment.brought:
            self.brought.setdefault(node.graph, {})[node] = fragment.brought
            tally().writes += 0 if self.is_nested else len(fragment.brought)
        return fragment

    def for_call(self, fakes: Fakes, request: Request, like: Info = None) -> Fragment | None:
        """The decomposition for a call, with the strides of `like` if given. None keeps the op.

        For an op that writes nothing the fragment is functional. Otherwise it holds the decomposition's writes.
        """
        op, signature, fallback = request.op, (request.key, key_of(like)), None
        routed = self._router is not None and isinstance(op, OpOverload) and not _writes(request)
        for decomp in self._router.decomps(fakes, request) if self._router and routed else self.decomps(op):
            fragment = self._cache.get(
                op, signature, id(decomp), functools.partial(self.build, fakes, request, decomp, like)
            )
            if fragment is not None and (self.policy.legal is None or fragment.holds_only(self._may_stay)):
                return fragment
            if fallback is None and fragment and not _is_prim(op) and fragment.holds_only(self._is_worth_naming):
                fallback = fragment
        return fallback

    def for_composite(self, scope: Scope, node: Node, call: Call) -> Fragment | None:
        """The calls that a Python-level or composite call makes."""
        op, mode = _torch.aten_op(node.target), scope.mode_at(node)
        stays_high_level = not self.look_inside and (op is None or self.keep_composites)

        def function(args: Sequence[object], kwargs: Mapping[str, object], state: object) -> object:
            if op is None or mode.casts(op):
                return record.as_function(scope, node)(args, kwargs, state)
            return _torch.run_composite(op, args, kwargs, symbolic=is_symbolic(call))

        def keep(inner: OpOverload) -> bool:
            return stays_high_level or bool(self.decomps(inner))

        def build() -> Fragment:
            try:
                recording = record.record(scope.fakes, function, call, {}, keep=keep, mode=mode)
            except FakeRunError as error:
                raise Unsupported(f"It does not run on fake tensors ({error}). Use the out-of-place op.") from error
            fragment = Fragment.of(recording)
            self._finish(fragment.scope, Finish.EXPANDED)
            return fragment.finished(self._brought_into(fragment))

        return self._noted(node, self._cache.get(record.callee(scope, node), (mode, key_of(call)), None, build))

    def build(self, fakes: Fakes, request: Request, decomp: Decomposition, like: Info = None) -> Fragment | None:
        """One decomposition's fragment, whether or not it is legal. Nothing is cached."""
        op, writes = request.op, _writes(request)
        try:
            with _torch.decomposition_context(exporting=self.policy.guards is not Guards.TRACER):  # Tracers set it.
                recording = self._recorded(fakes, op, decomp, request.call, request.mode, writes)
            if recording.result is NotImplemented:
                return None
            fragment = self._finished(recording, request, decomp, like)
        except (DecompositionError, TorchVersionError):
            raise
        except (Unsupported, RefuncError) as reason:
            return self._failed(op, decomp, str(reason))
        except FakeRunError as error:
            return self._failed(op, decomp, f"It raised {error}", error.__cause__)
        own = [DecompositionWrite(table.name_of(op, decomp), *write) for write in recording.written_at]
        fragment = fragment.finished([*own, *self._brought_into(fragment)])
        fault = table.misfit(fragment, request.result, request.used)
        return self._failed(op, decomp, fault) if fault else fragment

    def _finished(self, recording: Recording, request: Request, decomp: Decomposition, like: Info) -> Fragment:
        if self.policy.legal is not None:
            recording = dataclasses.replace(recording, result=_only_used(recording.result, request.used))
        fragment, writes = Fragment.of(recording, like, _origin(request.op, decomp)), _writes(request)
        for value, chain in recording.chains.items():
            if value.node is not None:
                value.node.meta[DECOMPOSED_FROM] = tuple(_origin(outer, self.decomps(outer)[0]) for outer in chain)
        finish = Finish.EXPANDED if writes else Finish.FUNCTIONAL if like is None else Finish.LAID_OUT
        self._finish(fragment.scope, finish)
        if self._router is not None and not writes and len(self._cache.active) == 1:
            self._router.tidy(fragment.scope.renewed())
        return fragment

    def _recorded(
        self, fakes: Fakes, op: Operator, decomp: Decomposition, call: Call, mode: Mode, writes: bool
    ) -> Recording:
        function = table.as_write(op, decomp) if writes and isinstance(op, OpOverload) else decomp
        if mode.casts(op):  # The decomposition sees what the kernel would: the op's own casts come first.
            function = op
        for body in leaves(call.args, GraphModule):  # The decomposition may call it, and it has been edited.
            recompile_all(body)
        run = functools.partial(record.record, fakes, args=call.args, kwargs=call.kwargs, keep=self._keeps, mode=mode)
        callers = self._is_callers(op, decomp)
        if not (callers or writes or mode.autocast or self.policy.legal):
            with contextlib.suppress(FakeRunError):  # One by one, below, the decomposition that fails can be left out.
                recording = run(function, through=functools.partial(self._trusted_decomp, op))
                if not recording.writes:  # An inner one may have returned its argument, which a write would reach.
                    return recording
        promised = set(_torch.runtime_checks(fakes.shape_env))
        with no_narrowing(fakes.shape_env if callers and self.policy.guards is Guards.OWN else None):
            recording = run(function)
            # Writes to arguments are dropped later, but an expanded tensor cannot be written at all.
            if not writes and any(map(may_overlap_itself, recording.written_inputs())):
                recording = run(table.on_dense_arguments(function))
        if callers and self.policy.guards is not Guards.TRACER:
            _assert_new_checks(recording, promised)
        return recording

    def _failed(
        self, op: Operator, decomp: Decomposition, reason: str, cause: BaseException | None = None
    ) -> Fragment | None:
        """Where one of torch's own decompositions fails, as on a size that depends on the data, the op may stay."""
        error = table.failure(op, decomp, reason)
        is_core = isinstance(op, OpOverload) and torch.Tag.core in op.tags
        if self._is_callers(op, decomp) or not (is_core or self.policy.fallback):
            raise error from cause
        if not is_core and self.policy.legal is None:
            warn(f"{op} was kept, since {error}")
        return None

    def _brought_into(self, fragment: Fragment) -> list[DecompositionWrite]:
        return [write for writes in self.brought.pop(fragment.scope.graph, {}).values() for write in writes]

    def _trusted_decomp(self, outer: Operator, op: OpOverload) -> Decomposition | None:
        """One of torch's decompositions runs inside another, as under its tracer, which saves a fragment for each."""
        decomps = self.decomps(op)
        return None if not decomps or op is outer or self._is_callers(op, decomps[0]) else decomps[0]

    def _may_stay(self, node: Node) -> bool:
        assert self.policy.legal is not None
        return self.policy.legal(node) or _torch.aten_op(node.target) in self.policy.tolerated

    def _is_worth_naming(self, node: Node) -> bool:
        """Where no lowering succeeds, the ATen op tells a backend more than the prim that it leads to."""
        return not _is_prim(_torch.aten_op(node.target)) or not self.applies_to(node)

    def _is_callers(self, op: Operator, decomp: Decomposition) -> bool:
        return self.table.get(op) is decomp and not table.is_stock(op, decomp)

    def _keeps(self, composite: OpOverload) -> bool:
        return self.keep_composites or bool(self.decomps(composite))


def _assert_new_checks(recording: Recording, promised: Container[object]) -> None:
    """Those on symbols that the recording does not know are inside a subgraph, which checks them itself."""
    known, checks = recording.known_symbols, _torch.runtime_checks(recording.draft.fakes.shape_env)
    draft_assertions(
        recording.draft, [check for check in checks if check not in promised and check.free_symbols <= known]
    )


def _is_prim(op: object) -> bool:
    return isinstance(op, OpOverload) and op.namespace == "prims"


def _origin(op: Operator, decomp: Decomposition) -> Origin:
    return Origin(str(op), table.name_of(op, decomp))


def _writes(request: Request) -> bool:
    return isinstance(request.op, OpOverload) and effects.call_writes(request.op, *request.call[:2])


def _only_used(results: Argument, used: Container[object] | None) -> Argument:
    """What only an unread result needs does not have to be legal."""
    if used is None or not isinstance(results, list | tuple):
        return results
    return tuple(result if index in used else None for index, result in enumerate(results))
