"""The whole stage on one graph: expand what hides a write, remove the writes, apply the table.

A decomposition is recorded as a small graph and goes through the same three steps, so what it emits is
functional and decomposed in turn.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from torch.fx import Node

from refunc.decompose.apply import decompose
from refunc.decompose.builder import Builder, Finish
from refunc.decompose.expand import expand
from refunc.decompose.guards import assuming
from refunc.decompose.inline import inline_regions
from refunc.decompose.policy import Guards, Policy
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ops import subgraphs
from refunc.removal.exits import AsMutations, CopyBack, Discarded, Exit
from refunc.removal.sweep import Report, Request, remove_writes
from refunc.simplify.consumers import Consumer, drop_unobserved
from refunc.simplify.prune import prune


class Engine:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.builder = policy, Builder(policy, self._finish)

    def run(self, scope: Scope, exit: Exit, returned: Sequence[Node] = ()) -> Report:
        """Edit the graph, without generating code. A refusal may come after some edits.

        `returned` are the inputs whose new values an earlier run has made the last outputs.
        """
        consumer = self.policy.consumer
        scope = scope if consumer is Consumer.EAGER else scope.under(scope.initial_mode._replace(autograd=False))
        with self._assuming(scope):
            modified, returned = self._run(scope, exit, returned, loose_outputs=consumer is not Consumer.EAGER)
        modified |= self._drop_unobserved(scope, exit, returned)
        if self.policy.as_torch:
            modified |= prune(scope.module)
        return Report(modified, returned)

    def _run(self, scope: Scope, exit: Exit, returned: Sequence[Node] = (), *, loose_outputs: bool) -> Report:
        expanded = expand(
            self.builder, scope, copies_back=isinstance(exit, CopyBack), ops_only=isinstance(exit, AsMutations)
        )
        keep = None if isinstance(exit, Discarded) else self.policy.keep
        scope = _after(scope, expanded)
        report = remove_writes(scope, exit, Request(keep, guarded=self.policy.guards is Guards.TRACER))
        scope = _after(scope, report.modified)
        edited = self.policy.inlined is not None and inline_regions(scope, self.policy.inlined)
        if edited and scope.initial_mode.autocast and not self.builder.is_nested:  # The graph holds those casts now.
            scope = scope.under(scope.initial_mode._replace(autocast=()))
        returned = [*returned, *report.returned]
        edited |= self._drop_unobserved(scope, exit, returned)  # What goes need not be lowered.
        decomposed = decompose(self.builder, _after(scope, edited), loose_outputs=loose_outputs)
        return Report(expanded or report.modified or edited or decomposed, returned)

    def _drop_unobserved(self, scope: Scope, exit: Exit, returned: Sequence[Node]) -> bool:
        if self.policy.consumer is Consumer.EAGER or isinstance(exit, Discarded):
            return False
        declared, results = exit.declared if isinstance(exit, AsMutations) else (), subgraphs.results_of(scope.module)
        new_values = set(leaves([results[: len(declared)], results[len(results) - len(returned) :]], Node))
        return drop_unobserved(scope.renewed(), self.policy.consumer, [*declared, *returned], new_values)

    def apply_table(self, scope: Scope) -> bool:
        """Only decompose, for a table whose decompositions return new tensors. Writes stay as they are."""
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
