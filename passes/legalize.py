"""Lowering a graph to the ops that a backend has."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch
from torch.fx import Node
from torch.fx.passes.infra.pass_base import PassResult

from refunc import _torch
from refunc.aliasing import scan
from refunc.decompose.fragments import DECOMPOSED_FROM
from refunc.decompose.policy import Policy
from refunc.decompose.table import Table, read_table
from refunc.driver.legalize import Legalization, Options
from refunc.driver.run import is_plainly_functional
from refunc.driver.workspace import Workspace, working
from refunc.ir.commit import REASON
from refunc.legalize.narrow_call import read_narrow
from refunc.legalize.refusal import no_lowering
from refunc.legalize.rules import Rules
from refunc.ops.selection import OpSet, Selection, read_selection
from refunc.simplify.sweep import Limits

from .base import GraphPass, Subject, on_copy, pass_result
from .simplify import simplify_copy


class Legalize(GraphPass):
    """Lower every node outside `ops` until only those are left, or raise an error that lists what is not.

    The functions in `decompositions` come first. For any other call it searches refunc's rewrite rules and torch's
    decompositions for a cheap lowering. Where `ops` rejects a call for its rank, dimensions are merged.
    `getitem`, size arithmetic and assertions are always legal.

    With `for_runtime` the result keeps values, dtypes, shapes and state, but not gradients, strides or aliases.
    With `approximate` it may also use rules that lose precision, or fail on NaN and infinities. They come last.
    `narrow` maps a dtype to the narrower one that stands for it inside the graph, weights included. Inputs and
    outputs keep their dtypes, by one cast each.
    """

    def __init__(
        self,
        ops: Selection,
        decompositions: Table | None = None,
        *,
        for_runtime: bool = False,
        approximate: bool = False,
        narrow: Mapping[torch.dtype, torch.dtype] | None = None,
    ) -> None:
        self.for_runtime, self.narrow = for_runtime, read_narrow(narrow)
        rules = Rules(for_runtime, approximate, self.narrow.get(torch.float32))
        self._options = Options(read_selection(ops, "ops"), read_table(decompositions), rules, self.narrow)

    @property
    def policy(self) -> Policy:
        return Legalization(self._options).policy

    def illegal_nodes(self, graph: Subject) -> list[Node]:
        return Legalization(self._options).illegal_nodes(graph)

    def call(self, graph: Subject) -> PassResult:
        if not (self.for_runtime or self.narrow) and self._is_finished(graph):
            return pass_result(graph, False)
        return _legalized(graph, self._options)

    def _is_finished(self, graph: Subject) -> bool:
        """A selection may read the fake values, so they have to be true first."""
        with working():
            space = Workspace(graph)
            if all("val" in slot.meta for slot in space.module.graph.find_nodes(op="placeholder")):
                space.with_values()
        writes_inputs = space.program is not None and scan.write_backs(space.module)
        return not (writes_inputs and self.illegal_nodes(graph)) and not self.illegal_nodes(space.module)


def _legalized(graph: Subject, options: Options) -> PassResult:
    run = Legalization(options)
    stage = run.run(graph)
    if run.has_lost_writes and options.keeps_writes:
        return _legalized(graph, dataclasses.replace(options, keeps_writes=False))
    result, left = _with_copies_settled(stage.graph, run)
    if not left:
        return pass_result(result, True) if stage.modified or result is not stage.graph else pass_result(graph, False)
    assert run.search is not None
    with working():
        if options.rank_per_op or not run.search.may_fail_for_rank(left):
            raise no_lowering(
                run.search, left, shows_operands=bool(options.dtypes) or not isinstance(options.selects, OpSet)
            )
    return _legalized(graph, dataclasses.replace(options, rank_per_op=True))


def _with_copies_settled(graph: Subject, run: Legalization) -> tuple[Subject, list[Node]]:
    """The graph, and its illegal calls."""
    left = run.illegal_nodes(graph)
    if any(REASON in node.meta and DECOMPOSED_FROM not in node.meta for node in left):
        # A rule gave back its argument, and the copy that keeps the two apart came too late to be lowered.
        graph = Legalization(run.options).run(graph, trusted=True).graph
        left = run.illegal_nodes(graph)
    if left and all(_torch.aten_op(node.target) in run.policy.tolerated for node in left):
        graph = _without_copies(graph, run)
        left = run.illegal_nodes(graph)
    return graph, left


def _without_copies(graph: Subject, run: Legalization) -> Subject:
    """Where the backend has no call that copies."""
    limits = Limits(run.target.takes, only=lambda node: not run.target.takes(node))

    def simplified(space: Workspace) -> bool:
        run.target.outermost = space.module.graph
        return simplify_copy(space, limits)

    return on_copy(graph, simplified).graph_module if is_plainly_functional(graph) else graph
