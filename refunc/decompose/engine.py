"""The whole stage on one graph: expand what hides a write, remove the writes, apply the table.

An entry is recorded as a small graph and goes through the same three steps, so what it emits is
functional and decomposed in turn.
"""

from __future__ import annotations

import contextlib
import functools

from refunc.decompose.apply import decompose
from refunc.decompose.builder import Builder, Finish
from refunc.decompose.expand import expand
from refunc.decompose.guards import assuming
from refunc.decompose.inline import inline_regions
from refunc.decompose.policy import Guards, Policy
from refunc.decompose.prune import prune
from refunc.ir.commit import Renamed, composed
from refunc.ir.scope import Scope
from refunc.removal.exits import CopyBack, Discarded, Exit
from refunc.removal.sweep import Report, Request, remove_writes


class Engine:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.builder = policy, Builder(policy, self._finish)

    def run(self, scope: Scope, exit: Exit) -> Report:
        """Edit the graph, without generating code. A refusal may come after some edits."""
        with self._assuming(scope):
            renamed, returned = self._run(scope, exit)
        if self.policy.prune:
            renamed = composed(renamed, prune(scope.module))
        return Report(renamed, returned)

    def _run(self, scope: Scope, exit: Exit, *, loose_outputs: bool = False) -> Report:
        renamed = expand(self.builder, scope, copies_back=isinstance(exit, CopyBack))
        keep = None if isinstance(exit, Discarded) else self.policy.keep
        scope = _after(scope, renamed)
        report = remove_writes(scope, exit, Request(keep, guarded=self.policy.guards is Guards.TRACER))
        scope = _after(scope, report.renamed)
        inlined = None if self.policy.inlined is None else inline_regions(scope, self.policy.inlined)
        decomposed = decompose(self.builder, _after(scope, inlined), loose_outputs=loose_outputs)
        return Report(functools.reduce(composed, (report.renamed, inlined, decomposed), renamed), report.returned)

    def apply_table(self, scope: Scope) -> Renamed:
        """Only decompose, for a table whose entries return new tensors. Writes stay as they are."""
        with self._assuming(scope):
            opened = expand(self.builder, scope, writes=False)
            return composed(opened, decompose(self.builder, _after(scope, opened)))

    def expand(self, scope: Scope) -> Renamed:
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


def _after(scope: Scope, edit: Renamed) -> Scope:
    """What is known of a graph holds until it is edited."""
    return scope if edit is None else scope.renewed()
