"""From a call to the fragment that stands for it."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable

from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing import links
from refunc.decompose import table
from refunc.decompose.cache import FragmentCache
from refunc.decompose.fragments import Fragment
from refunc.decompose.guards import no_new_guards
from refunc.decompose.policy import Composites, Guards, Policy
from refunc.errors import DecompositionError, FakeRunError, RefuncError, Unsupported
from refunc.ir.fakes import Fakes, is_symbolic
from refunc.ir.layout import Info, key_of
from refunc.ir.modes import DEFAULT_MODE, Mode
from refunc.ir.nested import leaves
from refunc.ir.overlap import may_overlap_itself
from refunc.ir.scope import Scope
from refunc.ops import effects, record
from refunc.ops.record import Call


class Finish(enum.Enum):
    """How far a recording is taken before it stands for a call."""

    EXPANDED = enum.auto()  # Its writes stay, each as one plain op.
    FUNCTIONAL = enum.auto()  # And decomposed. Its results take whatever strides the entries give.
    LAID_OUT = enum.auto()  # The same, but its results keep their strides.


class Builder:
    """`finish` runs the stage on a fragment's graph, which asks this builder for more fragments."""

    def __init__(self, policy: Policy, finish: Callable[[Scope, Finish], object]) -> None:
        self.policy, self.table, self._finish = policy, policy.table, finish
        self.keep_composites = policy.composites in (Composites.KEPT, Composites.SEARCHED)
        self.look_inside = policy.composites is Composites.SEARCHED
        self._cache = FragmentCache()

    def applies_to(self, node: Node) -> bool:
        return bool(self._cache.active) or self.policy.only is None or self.policy.only(node)

    def for_node(self, scope: Scope, node: Node, op: OpOverload, call: Call, like: Info = None) -> Fragment | None:
        """The entry for a node's op, checked on those results that the graph uses."""
        fragment = self.for_call(scope.fakes, op, call, mode=scope.mode_at(node), like=like)
        if fragment is not None and "val" in node.meta:
            picks = [user for user in node.users if links.picked(scope, user)]
            used = [user.args[1] for user in picks if user.users] if len(picks) == len(node.users) else None
            table.check(op, self.table[op], fragment, scope.info(node), used)
        return fragment

    def for_call(
        self, fakes: Fakes, op: OpOverload, call: Call, *, mode: Mode = DEFAULT_MODE, like: Info = None
    ) -> Fragment | None:
        """The entry for `op` on described arguments, with the strides of `like` if given. None keeps the op.

        For an op that writes nothing the fragment is functional. Otherwise it holds the entry's writes.
        """
        mode = Mode(autocast=mode.autocast)
        named = dict(effects.signature(op).defaults) | effects.by_name(op, call.args, call.kwargs)
        # The order of the keywords is the order of the fragment's inputs.
        order = tuple(name for name, value in call.kwargs.items() if leaves(value, record.VARIABLE))
        build = functools.partial(self._build, fakes, op, call, mode, like)
        return self._cache.get(op, (mode, key_of(named), order, key_of(like)), build)

    def opened(self, scope: Scope, node: Node, call: Call) -> Fragment | None:
        """The calls that a Python-level or composite call makes."""
        op, mode = _torch.aten_op(node.target), scope.mode_at(node)
        stays_high_level = not self.look_inside and (op is None or self.keep_composites)
        function = record.as_function(scope, node)
        if op is not None and not mode.casts(op):
            symbolic = is_symbolic(call)
            function = lambda args, kwargs, _: _torch.run_composite(op, args, kwargs, symbolic=symbolic)  # noqa: E731

        def keep(inner: OpOverload) -> bool:
            return stays_high_level or inner in self.table

        def build() -> Fragment:
            try:
                with self._guarded(scope.fakes):
                    fragment = Fragment.of(record.record(scope.fakes, function, call, {}, keep=keep, mode=mode))
            except FakeRunError as error:
                raise Unsupported(f"It does not run on fake tensors ({error}). Use the out-of-place op.") from error
            self._finish(fragment.scope, Finish.EXPANDED)
            return fragment.renewed()

        return self._cache.get(record.callee(scope, node), (Finish.EXPANDED, mode, key_of(call)), build)

    def _build(self, fakes: Fakes, op: OpOverload, call: Call, mode: Mode, like: Info) -> Fragment | None:
        entry = self.table[op]
        writes = effects.call_writes(op, call.args, call.kwargs)
        # Under autocast the entry sees what the kernel would: the op's own casts come first.
        function = op if mode.casts(op) else table.as_write(op, entry) if writes else entry
        run = functools.partial(record.record, fakes, args=call.args, kwargs=call.kwargs, keep=self._keeps, mode=mode)
        try:
            with self._guarded(fakes):
                recording = run(function)
                # Writes to arguments are dropped below, but an expanded tensor cannot be written at all.
                if not writes and any(map(may_overlap_itself, recording.written_inputs())):
                    recording = run(table.on_dense_arguments(function))
            if recording.result is NotImplemented:
                return None
            fragment = Fragment.of(recording, like)
            finish = Finish.EXPANDED if writes else Finish.FUNCTIONAL if like is None else Finish.LAID_OUT
            self._finish(fragment.scope, finish)
        except DecompositionError:
            raise
        except (Unsupported, RefuncError) as reason:
            raise table.failure(op, entry, reason) from None
        except FakeRunError as error:
            raise table.failure(op, entry, f"It raised {error}") from error.__cause__
        return fragment.renewed()

    def _guarded(self, fakes: Fakes) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.policy.guards is Guards.TRACER else no_new_guards(fakes.shape_env)

    def _keeps(self, composite: OpOverload) -> bool:
        return self.keep_composites or composite in self.table
