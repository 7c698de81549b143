"""The whole stage on one graph: expand what hides a write, remove the writes, apply the table.

An entry is recorded as a small graph and goes through the same three steps, so what it emits is
functional and decomposed in turn.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing import links
from refunc.aliasing.storage import StaleValues
from refunc.decompose import table
from refunc.decompose.apply import decompose
from refunc.decompose.builder import FragmentCache
from refunc.decompose.expand import expand
from refunc.decompose.fragments import Fragment
from refunc.decompose.guards import no_new_guards
from refunc.decompose.policy import Composites, Guards, Policy
from refunc.errors import DecompositionError, FakeRunError, RefuncError, Unsupported
from refunc.ir.commit import Renamed, composed
from refunc.ir.fakes import Fakes
from refunc.ir.layout import key_of
from refunc.ir.modes import DEFAULT_MODE, Mode
from refunc.ir.nested import leaves
from refunc.ir.overlap import may_overlap_itself
from refunc.ir.scope import Scope
from refunc.ops import effects, record
from refunc.ops.propagate import refresh_values
from refunc.removal.exits import CopyBack, Discarded, Exit
from refunc.removal.sweep import Report, remove_writes


class Engine:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.table = policy, policy.table
        self.keep_composites = policy.composites in (Composites.KEPT, Composites.SEARCHED)
        self.look_inside = policy.composites is Composites.SEARCHED
        self.cache = FragmentCache()

    def run(self, scope: Scope, exit: Exit, watched: Sequence[str] = (), *, loose_outputs: bool = False) -> Report:
        """Edit the graph, without generating code. A refusal may come after some edits."""
        renamed = expand(self, scope, copies_back=isinstance(exit, CopyBack))
        watched = [(renamed or {}).get(name, name) for name in watched]
        try:
            report = remove_writes(scope.renewed(), exit, watched=watched)
        except StaleValues:
            with scope.fakes.quietly():
                refresh_values(scope.renewed())
            report = remove_writes(scope.renewed(), exit, watched=watched)
        renamed = composed(renamed, report.renamed)
        return Report(composed(renamed, decompose(self, scope.renewed(), loose_outputs=loose_outputs)), report.returned)

    def apply_table(self, scope: Scope) -> Renamed:
        """Only decompose, for a table whose entries return new tensors. Writes stay as they are."""
        opened = expand(self, scope, writes=False)
        return composed(opened, decompose(self, scope.renewed()))

    def applies_to(self, node: Node) -> bool:
        return bool(self.cache.active) or self.policy.only is None or self.policy.only(node)

    def guarded(self, fakes: Fakes) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.policy.guards is Guards.TRACER else no_new_guards(fakes.shape_env)

    def fragment_for(self, scope: Scope, node: Node, args: Any, kwargs: Any, like: Any = None) -> Fragment | None:
        """The entry for a node's op, checked on those results that the graph uses."""
        op: Any = _torch.aten_op(node.target)
        fragment = self.fragment(scope.fakes, op, args, kwargs, mode=scope.mode_at(node), like=like)
        if fragment is not None and "val" in node.meta:
            picks = [user for user in node.users if links.picked(scope, user)]
            used = [user.args[1] for user in picks if user.users] if len(picks) == len(node.users) else None
            table.check(op, self.table[op], fragment, scope.info(node), used)
        return fragment

    def fragment(
        self, fakes: Fakes, op: OpOverload, args: Any, kwargs: Any, *, mode: Mode = DEFAULT_MODE, like: Any = None
    ) -> Fragment | None:
        """The entry for `op` on described arguments, with the strides of `like` if given. None keeps the op.

        For an op that writes nothing the fragment is functional. Otherwise it holds the entry's writes.
        """
        mode = Mode(autocast=mode.autocast)
        named = dict(effects.signature(op).defaults) | effects.by_name(op, args, kwargs)
        # The order of the keywords is the order of the fragment's inputs.
        order = tuple(name for name, value in kwargs.items() if leaves(value, record.VARIABLE))
        build = functools.partial(self._build, fakes, op, args, kwargs, mode, like)
        return self.cache.get(op, (mode, key_of(named), order, key_of(like)), build)

    def _build(self, fakes: Fakes, op: OpOverload, args: Any, kwargs: Any, mode: Mode, like: Any) -> Fragment | None:
        entry = self.table[op]
        writes = effects.call_writes(op, args, kwargs)
        # Under autocast the entry sees what the kernel would: the op's own casts come first.
        function = op if mode.casts(op) else table.as_write(op, entry) if writes else entry
        run = functools.partial(record.record, fakes, args=args, kwargs=kwargs, keep=self._keeps, mode=mode)
        try:
            with self.guarded(fakes):
                recording = run(function)
                # Writes to arguments are dropped below, but an expanded tensor cannot be written at all.
                if not writes and any(map(may_overlap_itself, recording.written_inputs())):
                    recording = run(table.on_dense_arguments(function))
            if recording.result is NotImplemented:
                return None
            fragment = Fragment.of(recording, like)
            if writes:
                expand(self, fragment.scope)
            else:
                self.run(fragment.scope, Discarded(), loose_outputs=like is None)
        except DecompositionError:
            raise
        except (Unsupported, RefuncError) as reason:
            raise table.failure(op, entry, reason) from None
        except FakeRunError as error:
            raise table.failure(op, entry, f"It raised {error}") from error.__cause__
        return fragment.renewed()

    def _keeps(self, composite: OpOverload) -> bool:
        return self.keep_composites or composite in self.table
