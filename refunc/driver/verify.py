"""Checking that a graph is functional."""

from __future__ import annotations

from collections.abc import Iterator

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.aliasing import scan
from refunc.driver.workspace import module_of
from refunc.errors import InputError, NotFunctionalError, UnsupportedWriteError, located
from refunc.ir.scope import Scope
from refunc.ops import effects, subgraphs
from refunc.ops.effects import Kind


def verify(graph: GraphModule | ExportedProgram) -> None:
    """Raise `NotFunctionalError`, listing every write, unless the graph and its subgraphs are functional.

    A GraphModule may end with one `copy_` into each input or attribute. An ExportedProgram may not.
    """
    module = module_of(graph)
    subgraphs.check_nesting(module)
    with _torch.isolated():
        offenders = _offenders(Scope(module), copies_back=not isinstance(graph, ExportedProgram))
        problems = [f"{located(node)}{note}" for node, note in offenders]
    if problems:
        count = f"{len(problems)} write" + "s" * (len(problems) > 1)
        raise NotFunctionalError("\n".join([f"the graph is not functional: it has {count}", *problems]))


def _offenders(scope: Scope, copies_back: bool) -> Iterator[tuple[Node, str]]:
    found = scan.suspects(scope.module)
    allowed = set(scan.write_backs(scope.module) if copies_back else ())
    notes = {node: "" for node in found.writes if node not in allowed}
    notes |= {node: "" for node in found.higher_order if subgraphs.rule_of(node).kernel and scan.inner_writes(node)}
    for node in found.others:
        try:
            if scan.call_writes(scope, node):
                notes[node] = ""
        except (InputError, UnsupportedWriteError):
            if effects.kind_of(node) is Kind.UNKNOWN:
                notes[node] = "\n  Its effects are unknown."
            elif effects.looks_like_write(node):
                notes[node] = ""
    yield from sorted(notes.items(), key=lambda item: scope.position[item[0]])
    for node in found.higher_order:
        flow = subgraphs.flow_of(node)
        for reference in flow.bodies:
            inner = Scope(subgraphs.body_of(reference), scope.fakes, subgraphs.mode_inside(node, scope.mode_at(node)))
            for each, note in _offenders(inner, copies_back=reference is flow.backward):
                yield each, f"{note}\n  inside `{node.name}`"
