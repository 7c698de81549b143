"""The writes in a graph, and what the stage does about them, found on a private copy."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import networkx as nx
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from refunc.aliasing import scan
from refunc.aliasing.regions import Region, aliases_of, find_regions, inner_scopes
from refunc.decompose.engine import Engine
from refunc.decompose.policy import Composites, Guards, Policy
from refunc.decompose.table import Table, read_table
from refunc.driver.reinplace import KeptCopy, kept_copies
from refunc.driver.run import is_plainly_functional, run_stage
from refunc.driver.workspace import Workspace, module_of, working
from refunc.errors import SourceLine, op_name, source_line
from refunc.ir.commit import REASON
from refunc.ir.scope import Scope
from refunc.ir.sizes import example
from refunc.ir.value import Target
from refunc.ops import subgraphs
from refunc.ops.steps import PUTS_BACK

Subject: TypeAlias = GraphModule | ExportedProgram
# A key in the meta of a private copy. New nodes inherit it with the rest of their provenance.
ORIGINAL = "refunc_original"


@dataclass(frozen=True)
class Write:
    node: Node
    base: Node  # The node that owns the storage.
    path: tuple[Node, ...]  # The views from `base` down to the tensor written.
    source: SourceLine | None
    # For a write that a table would bring: the decomposition's name, and the op that writes.
    # `node` and `base` are then the call that it replaces.
    entry: str | None = None
    op: Target | None = None


def by_cause(writes: Sequence[Write]) -> tuple[list[Write], list[Write]]:
    """The graph's own writes, and those of a table."""
    return [write for write in writes if write.entry is None], [write for write in writes if write.entry is not None]


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def tagged_copy(graph: Subject, example_inputs: object) -> Workspace:
    """A private copy in which each node knows the node that it came from."""
    space = Workspace(graph, example_inputs)
    given = dict(module_of(graph).named_modules(remove_duplicate=False))
    for name, copied in space.module.named_modules():
        if isinstance(copied, GraphModule):
            for node, original in zip(copied.graph.nodes, given[name].graph.nodes):
                node.meta[ORIGINAL] = original
    return space


def originals(nodes: Iterable[Node]) -> tuple[Node, ...]:
    return tuple(dict.fromkeys(node.meta[ORIGINAL] for node in nodes))


def _writes_by_scope(scope: Scope, copies_back: bool) -> Iterator[tuple[Scope, list[Node]]]:
    found = scan.suspects(scope.module)
    nodes = found.writes + [node for node in found.higher_order if aliases_of(scope).written(node)]
    if len(nodes) > (len(scan.write_backs(scope.module)) if copies_back else 0):
        yield scope, sorted(nodes, key=scope.position.__getitem__)
    for inner in inner_scopes(scope):
        yield from _writes_by_scope(inner, copies_back=False)


def _describe(scope: Scope, node: Node) -> Iterator[Write]:
    original = node.meta[ORIGINAL]
    for target in aliases_of(scope).written(node) or node.all_input_nodes[:1]:
        location = aliases_of(scope).locate(target)
        path = tuple(view for view in originals(location.views) if view is not original)
        yield Write(original, location.root.meta[ORIGINAL], path, source_line(original))


@dataclass(frozen=True)
class Change:
    region: Region
    after: list[Node]
    added: list[Node]
    copies: list[Node]

    @property
    def copied_bytes(self) -> int:
        values = (node.meta["val"] for node in self.copies)
        return sum(example(value.numel()) * value.dtype.itemsize for value in values)

    @property
    def pattern(self) -> Hashable:
        """Equal for the regions that repeated layers make."""
        region = self.region
        return tuple(
            tuple(op_name(n.target) if n.op.startswith("call") else n.op for n in part)
            for part in (region.nodes, self.added)
        ), tuple(map(source_line, region.writes))


def changes(regions: Sequence[Region], graph: Subject, example_inputs: object) -> list[Change]:
    """Run the stage on a private copy, and sort its nodes by region."""
    with working():
        space = tagged_copy(graph, example_inputs)
        old = {node for module in subgraphs.all_modules(space.module) for node in module.graph.nodes}
        Engine(Policy(composites=Composites.KEPT)).run(space.with_values().scope(), space.exit)
    nodes = [node for module in subgraphs.all_modules(space.module) for node in module.graph.nodes]
    position = {node: index for index, node in enumerate(nodes)}
    descendants: dict[Any, list[Node]] = collections.defaultdict(list)
    for node in nodes:
        descendants[node.meta.get(ORIGINAL)].append(node)
    return [_change(region, descendants, old, position) for region in regions]


def _change(
    region: Region, descendants: Mapping[Node, list[Node]], old: set[Node], position: Mapping[Node, int]
) -> Change:
    """`descendants` holds the nodes of the result that stem from each of the caller's."""
    added = [
        node for write in region.writes for node in descendants[write] if node not in old or node.target != write.target
    ]
    related = (node for member in (*region.nodes, *region.readers) for node in descendants[member])
    after = {*added, *(node for node in related if node.name == node.meta[ORIGINAL].name)}
    copies = [node for node in added if REASON in node.meta and torch.is_tensor(node.meta.get("val"))]
    return Change(region, sorted(after, key=position.__getitem__), added, copies)


def find(graph: Subject, example_inputs: object) -> tuple[tuple[Write, ...], tuple[Region, ...], nx.DiGraph[Node]]:
    """The writes, the regions and their alias graph, in terms of the caller's nodes."""
    writes: list[Write] = []
    regions: list[Region] = []
    whole: nx.DiGraph[Node] = nx.DiGraph()
    with working():
        space = tagged_copy(graph, example_inputs)
        scans = map(scan.suspects, subgraphs.all_modules(space.module))
        if not any(suspects.writes or suspects.others or suspects.higher_order for suspects in scans):
            return (), (), whole
        scope = space.with_values().scope()
        Engine(Policy(composites=Composites.KEPT)).expand(scope)
        for inner, nodes in _writes_by_scope(scope.renewed(), space.program is None):
            direct = (node for node in nodes if not subgraphs.name_of(node) or not subgraphs.flow_of(node).bodies)
            writes += [write for node in direct for write in _describe(inner, node)]
            for region in find_regions(inner, nodes):
                regions.append(Region(*map(originals, (region.nodes, region.writes, region.readers))))
                whole.add_nodes_from(regions[-1].nodes, aliases=True)
                whole.add_nodes_from(regions[-1].writes, writes=True)
                for source in region.nodes:
                    for user, edge in aliases_of(inner).graph.succ[source].items():
                        whole.add_edge(source.meta[ORIGINAL], user.meta[ORIGINAL], kind=edge["kind"])
    whole.remove_edges_from(list(nx.selfloop_edges(whole)))
    return tuple(dict.fromkeys(writes)), tuple(regions), whole


def brought_by(table: Table, graph: Subject, example_inputs: object) -> tuple[Write, ...]:
    """The writes that the table's decompositions would bring."""
    policy = Policy(read_table(table), Composites.KEPT, Guards.CHECKED)
    with working():
        space, engine = tagged_copy(graph, example_inputs), Engine(policy)
        engine.run(space.with_values().scope(), space.exit)
    found = (pair for writes in engine.builder.brought.values() for pair in writes.items())
    return tuple(
        Write(node.meta[ORIGINAL], node.meta[ORIGINAL], (), write.source, write.entry, write.target)
        for node, writes in found
        if ORIGINAL in node.meta
        for write in writes
    )


def kept(graph: Subject, example_inputs: object) -> list[KeptCopy]:
    """The copies that `reinplace` would leave, once the graph's writes have been removed."""
    if is_plainly_functional(graph):
        return kept_copies(graph, example_inputs)
    return kept_copies(run_stage(graph, example_inputs, Policy()).graph)


@dataclass(frozen=True)
class Decision:
    """What takes the place of one write. The nodes but `write` are those of a private copy."""

    write: Node
    form: tuple[Node, ...]  # Its functional form, with the views and sizes that it needs.
    scatters: tuple[Node, ...]
    copies: tuple[tuple[Node, str], ...]  # Each with its reason.


def decisions(found: Sequence[Change]) -> Iterator[Decision]:
    for change in found:
        by_write = collections.defaultdict(list)
        for node in change.added:
            by_write[node.meta[ORIGINAL]].append((node, node.meta.get(REASON)))
        for write in change.region.writes:
            yield Decision(
                write,
                tuple(node for node, reason in by_write[write] if reason is None),
                tuple(node for node, reason in by_write[write] if reason == PUTS_BACK),
                tuple((node, reason) for node, reason in by_write[write] if reason not in (None, PUTS_BACK)),
            )
