"""Checking that a graph is functional."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.aliasing import scan
from refunc.aliasing.regions import aliases_of
from refunc.calls import public
from refunc.driver.workspace import module_of, working
from refunc.errors import InputError, NotFunctionalError, UnsupportedWriteError, located
from refunc.ir.scope import Scope
from refunc.ops import effects, subgraphs
from refunc.ops.effects import Kind
from refunc.ops.selection import Selection, Selector, read_selection

Notes = dict[Node, str]  # Writes, each with what the error says after its location.


@public
def verify(graph: GraphModule | ExportedProgram, *, keep: Selection | None = None) -> None:
    """Raise `NotFunctionalError`, listing every write, unless the graph and its subgraphs are functional.

    A GraphModule may end with one `copy_` into each input or attribute. An ExportedProgram may not.
    Writes that `keep` selects are allowed, and so is a `copy_` into a storage that one of them writes.
    """
    module, keeps = module_of(graph), read_selection(() if keep is None else keep, "keep")
    with working():
        offenders = _offenders(Scope(module), keeps, copies_back=not isinstance(graph, ExportedProgram))
    if offenders:
        count = f"{len(offenders)} write" + "s" * (len(offenders) > 1)
        problems = (f"{located(node)}{note}" for node, note in offenders.items())
        raise NotFunctionalError("\n".join([f"the graph is not functional: it has {count}", *problems]))


def _offenders(scope: Scope, keeps: Selector, copies_back: bool) -> Notes:
    found = scan.suspects(scope.module)
    writes = _own_writes(scope, found)
    kept = [node for node in writes if keeps(node)]
    inside = _subgraph_offenders(scope, found.higher_order, keeps)
    allowed = {*kept, *(scan.write_backs(scope.module) if copies_back else ())}
    copies = [node for node in writes.keys() - allowed if _torch.aten_op(node.target) is torch.ops.aten.copy_.default]
    if copies and not inside:  # Whatever a subgraph writes is kept, then.
        kept += (node for node in found.higher_order if node not in writes and scan.inner_writes(node))
    if copies and kept:
        allowed.update(_beside(scope, copies, kept))
    return {node: writes[node] for node in sorted(writes.keys() - allowed, key=lambda n: scope.position[n])} | inside


def _subgraph_offenders(scope: Scope, calls: list[Node], keeps: Selector) -> Notes:
    notes: Notes = {}
    for node in calls:
        flow = subgraphs.flow_of(node)
        for reference in flow.bodies:
            inner = Scope(subgraphs.body_of(reference), scope.fakes, subgraphs.mode_inside(node, scope.mode_at(node)))
            for write, note in _offenders(inner, keeps, copies_back=reference is flow.backward).items():
                notes[write] = f"{note}\n  inside `{node.name}`"
    return notes


def _own_writes(scope: Scope, found: scan.Suspects) -> Notes:
    kernels = (node for node in found.higher_order if subgraphs.rule_of(node).kernel and scan.inner_writes(node))
    notes = dict.fromkeys([*found.writes, *kernels], "")
    for node in found.others:
        try:
            if scan.call_writes(scope, node):
                notes[node] = ""
        except (InputError, UnsupportedWriteError):
            if effects.kind_of(node) is Kind.UNKNOWN:
                notes[node] = "\n  Its effects are unknown."
            elif effects.looks_like_write(node):
                notes[node] = "\n  It could not be run on fake tensors, so this is judged by how it is spelled."
    return notes


def _beside(scope: Scope, copies: list[Node], kept: list[Node]) -> set[Node]:
    """The copies into a storage that a kept write also writes."""
    aliases = aliases_of(scope)
    targets = [target for node in kept for target in aliases.written(node)]
    return set().union(*(component.intersection(copies) for component in aliases.components(targets)))
