"""Lowering a graph to the ops that a backend has."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.pass_base import PassResult

from refunc import _torch
from refunc.aliasing import scan
from refunc.calls import logger
from refunc.decompose.fragments import DECOMPOSED_FROM
from refunc.decompose.policy import Composites, Policy
from refunc.decompose.table import Table, read_table
from refunc.driver.run import is_plainly_functional, run_stage
from refunc.driver.workspace import Workspace, module_of, working
from refunc.ir.commit import REASON
from refunc.ir.layout import Layout, described
from refunc.ir.nested import leaves
from refunc.legalize.identities import lossy_identities
from refunc.legalize.missing import no_way_down
from refunc.legalize.search import Search, entries_for
from refunc.legalize.simplify import Limits
from refunc.ops import effects, subgraphs, traits
from refunc.ops.selection import Selection, read_selection
from refunc.ops.traits import Trait

from .base import GraphPass, Subject, on_copy, pass_result
from .simplify import simplify_copy

_CLONE = torch.ops.aten.clone.default


class Legalize(GraphPass):
    """Lower every node outside `ops` until only those are left, or raise an error that lists what is not.

    The entries in `decompositions` come first. For any other call it searches refunc's identities, casts and
    torch's decompositions for a cheap way down. `getitem`, size arithmetic and assertions are always legal.
    With `for_runtime` the result keeps values, dtypes, shapes and state, but not gradients, strides or aliases.
    """

    def __init__(self, ops: Selection, decompositions: Table | None = None, *, for_runtime: bool = False) -> None:
        self._selects = read_selection(ops, "ops")
        self.policy = Policy(
            read_table(decompositions),
            Composites.KEPT,
            keep=self._selects,
            fallback=lambda op: entries_for(op, for_runtime),
            legal=self._is_legal,
            router=Search,
            tolerated=[_CLONE] if for_runtime else [],
            inlined=lambda region: not self._selects(region),
            for_runtime=for_runtime,
        )

    def call(self, graph: Subject) -> PassResult:
        if not self.policy.for_runtime and self._is_finished(graph):
            return pass_result(graph, False)
        searches: list[Search] = []

        def kept_search(policy: Policy, is_nested: Callable[[], bool]) -> Search:
            searches.append(Search(policy, is_nested))
            return searches[-1]

        stage = run_stage(graph, None, dataclasses.replace(self.policy, router=kept_search))
        result, left = stage.graph, self.illegal_nodes(stage.graph)
        if any(REASON in node.meta and DECOMPOSED_FROM not in node.meta for node in left):
            # An entry gave back its argument, and the copy that keeps the two apart came too late to be lowered.
            result = run_stage(result, None, self.policy, trusted=True).graph
            left = self.illegal_nodes(result)
        if left and all(_torch.aten_op(node.target) in self.policy.tolerated for node in left):
            result = self._without_copies(result)
            left = self.illegal_nodes(result)
        if left:
            with working():
                raise no_way_down(searches[-1], left)
        _log_losses(result, self.policy.for_runtime)
        return pass_result(result, True) if stage.modified or result is not stage.graph else pass_result(graph, False)

    def _is_finished(self, graph: Subject) -> bool:
        """A selection may read the fake values, so they have to be true first."""
        with working():
            space = Workspace(graph)
            if all("val" in slot.meta for slot in space.module.graph.find_nodes(op="placeholder")):
                space.with_values()
        writes_inputs = space.program is not None and scan.write_backs(space.module)
        return not (writes_inputs and self.illegal_nodes(graph)) and not self.illegal_nodes(space.module)

    def _without_copies(self, graph: Subject) -> Subject:
        """Where the backend has no call that copies."""
        limits = Limits(self._is_legal, only=lambda node: not self._is_legal(node))
        is_safe = is_plainly_functional(graph)
        return on_copy(graph, lambda space: simplify_copy(space, limits)).graph_module if is_safe else graph

    def _is_legal(self, node: Node) -> bool:
        return _is_bookkeeping(node) or self._selects(node)

    def illegal_nodes(self, graph: Subject) -> list[Node]:
        module = module_of(graph)
        closing = set(() if isinstance(graph, ExportedProgram) else scan.write_backs(module))
        nodes = (node for each in subgraphs.all_modules(module) for node in each.graph.nodes)
        return [node for node in nodes if not (node in closing or self._is_legal(node))]


def _is_bookkeeping(node: Node) -> bool:
    if not node.op.startswith("call"):
        return True
    if op := _torch.aten_op(node.target):
        return traits.has(op, Trait.SIZE_QUERY) or traits.has(op, Trait.ASSERTION)
    if node.target is operator.getitem:  # On a tensor it is indexing.
        return not isinstance(described(node.all_input_nodes[0].meta.get("val")), Layout)
    gives_no_tensor = not leaves(described(node.meta.get("val")), Layout) and ("val" in node.meta or not node.users)
    return gives_no_tensor and effects.kind_of(node) is effects.Kind.PURE


def _log_losses(graph: Subject, for_runtime: bool) -> None:
    nodes = (node for each in subgraphs.all_modules(module_of(graph)) for node in each.graph.nodes)
    steps = {step for chain in {node.meta.get(DECOMPOSED_FROM, ()) for node in nodes} for step in chain}
    for step in sorted(steps.intersection(lossy_identities())):
        logger.warning("Legalize: %s was lowered by `%s`, which loses precision", *step)
    if not for_runtime and any(step.op == str(torch.ops.aten.detach.default) for step in steps):
        logger.warning("Legalize: aten.detach.default is not in `ops`, and what stands for it passes gradients")
