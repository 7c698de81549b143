"""Lowering a graph to the ops that a backend has."""

from __future__ import annotations

import collections
import operator

from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.pass_base import PassResult

from refunc import _torch
from refunc.aliasing import scan
from refunc.decompose import defaults
from refunc.decompose.fragments import DECOMPOSED_FROM
from refunc.decompose.policy import Composites, Policy
from refunc.decompose.table import Table, read_table
from refunc.driver.run import run_stage
from refunc.driver.workspace import module_of
from refunc.errors import DecompositionError, op_name, source_line
from refunc.ir.layout import Layout, described
from refunc.ir.nested import leaves
from refunc.ops import effects, subgraphs, traits
from refunc.ops.selection import Selection, read_selection
from refunc.ops.traits import Trait

from .base import GraphPass, Subject, pass_result


class Legalize(GraphPass):
    """Lower every node outside `ops` until only those are left, or raise an error that lists what is not.

    The entries in `decompositions` come first, then composite kernels and the decompositions that torch
    has registered. `getitem`, size arithmetic and assertions are always legal.
    """

    def __init__(self, ops: Selection, decompositions: Table | None = None) -> None:
        self._selects = read_selection(ops, "ops")
        self.policy = Policy(
            read_table(decompositions),
            Composites.KEPT,
            keep=self._selects,
            fallback=defaults.every_way,
            legal=self._is_legal,
            inlined=lambda region: not self._selects(region),
        )

    def call(self, graph: Subject) -> PassResult:
        if not self._illegal(graph):
            return pass_result(graph, False)
        result = run_stage(graph, None, self.policy).graph
        if left := self._illegal(result):
            raise DecompositionError(_listing(left))
        return pass_result(result, True)

    def _is_legal(self, node: Node) -> bool:
        return _is_bookkeeping(node) or self._selects(node)

    def _illegal(self, graph: Subject) -> list[Node]:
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


def _listing(left: list[Node]) -> str:
    groups: dict[str, list[Node]] = collections.defaultdict(list)
    for node in left:
        groups[op_name(node.target)].append(node)
    lines = [f"cannot legalize the graph: no way leads from {len(groups)} of its ops to those in `ops`"]
    for name, nodes in groups.items():
        lines.append(f"  {name}, {len(nodes)} call{'s' * (len(nodes) > 1)}")
        if source := next(filter(None, map(source_line, nodes)), None):
            lines.append(f"    {source}")
        if chain := next((node.meta[DECOMPOSED_FROM] for node in nodes if DECOMPOSED_FROM in node.meta), None):
            lines.append("    from " + " > ".join([*(step.op for step in chain), name]))
    return "\n".join(
        [*lines, "Add each to `ops`, or give an entry for it, or for an op before it, in `decompositions`."]
    )
