"""The whole stage on one graph: expand what hides a write, remove the writes, apply the table.

An entry is recorded as a small graph and goes through the same three steps, so what it emits is
functional and decomposed in turn.
"""

from __future__ import annotations

import contextlib

from refunc.decompose import for_runtime
from refunc.decompose.apply import decompose
from refunc.decompose.builder import Builder, Finish
from refunc.decompose.expand import expand
from refunc.decompose.guards import assuming
from refunc.decompose.inline import inline_regions
from refunc.decompose.policy import Guards, Policy
from refunc.decompose.prune import prune
from refunc.ir.scope import Scope
from refunc.removal.exits import CopyBack, Discarded, Exit
from refunc.removal.sweep import Report, Request, remove_writes


class Engine:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.builder = policy, Builder(policy, self._finish)

    def run(self, scope: Scope, exit: Exit) -> Report:
        """Edit the graph, without generating code. A refusal may come after some edits."""
        lean = self.policy.for_runtime
        with self._assuming(scope):
            modified, returned = self._run(
                scope.under(scope.initial_mode._replace(autograd=False)) if lean else scope, exit, lean=lean
            )
        if lean:
            modified |= for_runtime.drop_stride_copies(scope.renewed(), exit, returned)
        if self.policy.as_torch:
            modified |= prune(scope.module)
        return Report(modified, returned)

    def _run(self, scope: Scope, exit: Exit, *, loose_outputs: bool = False, lean: bool = False) -> Report:
        expanded = expand(self.builder, scope, copies_back=isinstance(exit, CopyBack))
        keep = None if isinstance(exit, Discarded) else self.policy.keep
        scope = _after(scope, expanded)
        report = remove_writes(scope, exit, Request(keep, guarded=self.policy.guards is Guards.TRACER))
        scope = _after(scope, report.modified)
        edited = self.policy.inlined is not None and inline_regions(scope, self.policy.inlined)
        if edited and scope.initial_mode.autocast and not self.builder.is_nested:  # The graph holds those casts now.
            scope = scope.under(scope.initial_mode._replace(autocast=()))
        edited |= lean and for_runtime.drop_eager_only_calls(scope.module)
        decomposed = decompose(self.builder, _after(scope, edited), loose_outputs=loose_outputs or lean)
        return Report(expanded or report.modified or edited or decomposed, report.returned)

    def apply_table(self, scope: Scope) -> bool:
        """Only decompose, for a table whose entries return new tensors. Writes stay as they are."""
        with self._assuming(scope):
            expanded = expand(self.builder, scope, writes=False)
            return decompose(self.builder, _after(scope, expanded)) or expanded

    def expand(self, scope: Scope) -> bool:
        """Only the first step: afterwards every write is one plain op."""
        with self._assuming(scope):
            return expand(self.builder, scope)

    def _assuming(self, scope: Scope) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.policy.guards is Guards.TRACER else assuming(scope.fakes)

    def _finish(self, scope: Scope, finish: Finish) -> None:
        if finish is Finish.EXPANDED:
            expand(self.builder, scope)
        else:
            self._run(scope, Discarded(), loose_outputs=finish is Finish.FUNCTIONAL)


def _after(scope: Scope, edited: bool) -> Scope:
    """What is known of a graph holds until it is edited."""
    return scope.renewed() if edited else scope
