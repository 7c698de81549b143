"""`analyze`: a graph's writes, and what `functionalize` would do about them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import networkx as nx
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from refunc.aliasing.regions import Region
from refunc.calls import public
from refunc.decompose.table import Table
from refunc.driver.workspace import module_of
from refunc.errors import InputError, op_name
from refunc.ops import subgraphs
from refunc.tools import findings
from refunc.tools.findings import Subject, Write, counted
from refunc.tools.report import report_body


@dataclass(frozen=True, repr=False)
class Analysis:
    """The writes in a graph and its subgraphs, the regions to redo, and the alias graph."""

    writes: tuple[Write, ...]
    regions: tuple[Region, ...]
    graph: nx.DiGraph[Node]
    _given: tuple[Subject, object] = field(compare=False)
    _as_analyzed: list[object] = field(compare=False)

    def __repr__(self) -> str:
        if not self.writes:
            return "no writes"
        own, brought = findings.by_cause(self.writes)
        lines = []
        if own:
            rows: list[Sequence[str]] = [("write", "op", "storage", "through", "source")]
            for write in own:
                through = " > ".join(view.name for view in write.path) or "-"
                rows.append((write.node.name, op_name(write.node.target), write.base.name, through, _source(write)))
            lines += [_table(rows), f"{counted(len(own), 'write')} in {counted(len(self.regions), 'region')}"]
        if brought:
            rows = [("node", "decomposition", "op", "source")]
            rows += [(write.node.name, str(write.entry), op_name(write.op), _source(write)) for write in brought]
            lines += [_table(rows), f"{counted(len(brought), 'write')} from the table"]
        return "\n".join(lines)

    @property
    def _subject(self) -> tuple[Subject, object]:
        if _listing(self._given[0]) != self._as_analyzed:
            raise InputError("the graph has been edited since it was analyzed. Call `analyze` again.")
        return self._given

    @public
    def decisions(self) -> str:
        """A table of each write's functional form, its scatters, and each copy with its reason."""
        rows = [("write", "functional form", "scatters", "copies")]
        for decision in findings.decisions(findings.changes(self.regions, *self._subject)):
            copies = "; ".join(f"{_ops([node])}: {reason}" for node, reason in decision.copies)
            rows.append((decision.write.name, _ops(decision.form), _ops(decision.scatters), copies or "-"))
        return _table(rows) if self.regions else "no writes"

    @public
    def copies(self) -> str:
        """A table of the copies that `reinplace` would leave, each with its bytes and its reason."""
        rows = [(copy.node.name, f"{copy.bytes:,}", copy.reason) for copy in findings.kept(*self._subject)]
        return _table([("copy", "bytes", "why it stays"), *rows]) if rows else "no copy stays"

    def _repr_html_(self, title: str = "") -> str:
        return report_body(self.writes, self.regions, *self._subject, title)


def _listing(graph: Subject) -> list[object]:
    modules = subgraphs.all_modules(module_of(graph))
    return [(node, node.target, node.args, node.kwargs) for module in modules for node in module.graph.nodes]


def _source(write: Write) -> str:
    return str(write.source or "-")


def _ops(nodes: Sequence[Node]) -> str:
    return ", ".join(op_name(node.target) for node in nodes) or "-"


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@public
def analyze(
    graph: GraphModule | ExportedProgram, example_inputs: object = None, *, decompositions: Table | None = None
) -> Analysis:
    """Find the writes and the subgraphs that they affect. Edits nothing; the nodes are those of `graph`.

    With `decompositions`, the writes that those would bring are listed too, each with the function's name.
    """
    writes, regions, aliases = findings.find(graph, example_inputs)
    if decompositions is not None:
        writes += findings.brought_by(decompositions, graph, example_inputs)
    return Analysis(writes, regions, aliases, (graph, example_inputs), _listing(graph))
