"""What the stage would work on, as data that can be printed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import networkx as nx
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.aliasing import scan, subgraph_links
from refunc.aliasing.regions import Region, aliases_of, find_regions, inner_scopes
from refunc.decompose.engine import Engine
from refunc.decompose.policy import Composites, Policy
from refunc.driver.workspace import Workspace, module_of
from refunc.errors import SourceLine, op_name, source_line
from refunc.ir.scope import Scope
from refunc.ops import subgraphs

# A key in the meta of a private copy. New nodes inherit it with the rest of their provenance.
ORIGINAL = "refunc_original"


@dataclass(frozen=True)
class Write:
    node: Node
    base: Node  # The node that owns the storage.
    path: tuple[Node, ...]  # The views from `base` down to the tensor written.
    source: SourceLine | None


@dataclass(frozen=True, repr=False)
class Analysis:
    """The writes in a graph and its subgraphs, the regions to redo, and the alias graph."""

    writes: tuple[Write, ...]
    regions: tuple[Region, ...]
    graph: nx.DiGraph
    _subject: tuple[Any, Any] = field(compare=False)

    def __repr__(self) -> str:
        if not self.writes:
            return "no writes"
        rows = [("write", "op", "storage", "through", "source")]
        for write in self.writes:
            through = " > ".join(view.name for view in write.path) or "-"
            rows.append(
                (write.node.name, op_name(write.node.target), write.base.name, through, str(write.source or "-"))
            )
        widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, f"{counted(len(self.writes), 'write')} in {counted(len(self.regions), 'region')}"])

    def _repr_html_(self) -> str:
        from refunc.tools.report import report_body  # The report runs the whole stage, which is built on this module.

        return report_body(self, *self._subject)


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def analyze(graph: GraphModule | ExportedProgram, example_inputs: Any = None) -> Analysis:
    """Find the writes and the subgraphs that they affect. Edits nothing; the nodes are those of `graph`."""
    module = module_of(graph)
    writes: list[Write] = []
    found: list[Region] = []
    whole: nx.DiGraph = nx.DiGraph()
    with _torch.isolated():
        space = tagged_copy(graph, example_inputs)
        if any(each.writes or each.others for each in map(scan.suspects, subgraphs.all_modules(module))):
            scope = space.with_values().scope()
            Engine(Policy(composites=Composites.KEPT)).expand(scope)
            for inner, nodes in _writes_by_scope(scope.renewed(), space.program is None):
                own = find_regions(inner, nodes)
                writes += [write for node in nodes if not subgraphs.name_of(node) for write in _describe(inner, node)]
                found += [Region(*map(_originals, (r.nodes, r.writes, r.readers))) for r in own]
                for region in own:
                    whole.add_nodes_from(_originals(region.nodes), aliases=True)
                    whole.add_nodes_from(_originals(region.writes), writes=True)
                    edges = aliases_of(inner).graph.out_edges(region.nodes, data="kind")
                    whole.add_edges_from((a.meta[ORIGINAL], b.meta[ORIGINAL], {"kind": kind}) for a, b, kind in edges)
    whole.remove_edges_from(list(nx.selfloop_edges(whole)))
    return Analysis(tuple(dict.fromkeys(writes)), tuple(found), whole, (graph, example_inputs))


def tagged_copy(graph: Any, example_inputs: Any) -> Workspace:
    """A private copy in which each node knows the node that it came from."""
    space = Workspace(graph, example_inputs)
    originals = dict(module_of(graph).named_modules(remove_duplicate=False))
    for name, twin in space.module.named_modules():
        if isinstance(twin, GraphModule):
            for node, original in zip(twin.graph.nodes, originals[name].graph.nodes):
                node.meta[ORIGINAL] = original
    return space


def _originals(nodes: Any) -> tuple[Node, ...]:
    return tuple(dict.fromkeys(node.meta[ORIGINAL] for node in nodes))


def _writes_by_scope(scope: Scope, copies_back: bool) -> Iterator[tuple[Scope, list[Node]]]:
    found = scan.suspects(scope.module)
    nodes = found.writes + [
        node for node in found.higher_order if subgraph_links.written_operands(aliases_of(scope), node)
    ]
    if len(nodes) > (len(scan.write_backs(scope.module)) if copies_back else 0):
        yield scope, sorted(nodes, key=scope.position.__getitem__)
    for inner in inner_scopes(scope):
        yield from _writes_by_scope(inner, copies_back=False)


def _describe(scope: Scope, node: Node) -> Iterator[Write]:
    original = node.meta[ORIGINAL]
    for target in aliases_of(scope).written(node) or node.all_input_nodes[:1]:
        location = aliases_of(scope).locate(target)
        path = tuple(each for each in _originals(location.views) if each is not original)
        yield Write(original, location.root.meta[ORIGINAL], path, source_line(original))
