"""The stage itself."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from torch.export import ExportedProgram
from torch.fx import GraphModule

from refunc import _torch
from refunc.aliasing import scan
from refunc.calls import public
from refunc.decompose.attention import fit_for_graph
from refunc.decompose.engine import Engine
from refunc.decompose.policy import Composites, Policy
from refunc.decompose.table import Table, read_table
from refunc.driver import exported_program
from refunc.driver.early_writes import warn_of_early_writes
from refunc.driver.workspace import Graph, Workspace, module_of, undone_on_failure, working
from refunc.ir.modes import DEFAULT_MODE, Mode
from refunc.ops import effects, subgraphs
from refunc.ops.selection import Selection, read_selection
from refunc.removal.sweep import Report

Then = Callable[[Workspace, Engine, Report], bool]


@dataclass(frozen=True)
class StageResult(Generic[Graph]):
    graph: Graph
    modified: bool


@public
def functionalize(
    graph: Graph,
    example_inputs: object = None,
    *,
    decompositions: Table | None = None,
    inplace: bool = False,
    keep: Selection | None = None,
) -> Graph:
    """Apply the table, if any, and remove every write but those in `keep`. Returns the type that it was given.

    A GraphModule that wrote to an input or attribute ends with one `copy_` for each; an
    ExportedProgram declares them in its signature. The result shares its weights with `graph`.

    `example_inputs` is needed only where nodes have no `meta["val"]`. With `inplace=True` the graph
    given is edited and returned. A `RefuncError` leaves it as it was either way.
    """
    policy = Policy(read_table(decompositions), keep=None if keep is None else read_selection(keep, "keep"))
    warn_of_early_writes(graph)
    return run_stage(graph, example_inputs, policy, inplace=inplace).graph


def run_stage(
    graph: Graph,
    example_inputs: object,
    policy: Policy,
    *,
    inplace: bool = False,
    mode: Mode = DEFAULT_MODE,
    trusted: bool = False,
    then: Then | None = None,
) -> StageResult[Graph]:
    """`functionalize`, which also says whether anything changed. A fresh trace's values are `trusted`.

    `then` may edit the private copy further, and returns whether it did.
    """
    module = module_of(graph)
    with working(), exported_program.declared_facts(graph):
        idle = not (policy.decomposes or then) and is_plainly_functional(graph)
        if idle and inplace and graph is module and example_inputs is None:
            return StageResult(graph, False)
        with undone_on_failure(module) if inplace and graph is module else contextlib.nullcontext():
            space = Workspace(graph, example_inputs, mode, inplace=inplace)
            if idle:
                space = space.with_values() if space.program is not None and not trusted else space  # For the verifier.
                return StageResult(space.result(functional=True), False)
            report = _edit(space, policy, trusted, then)
            return StageResult(space.result(report.returned, functional=True), report.modified)


def _edit(space: Workspace, policy: Policy, trusted: bool, then: Then | None) -> Report:
    if policy.as_torch and space.program is not None:
        _trace_through_functions(space.module)
    engine = Engine(fit_for_graph(_settled(policy, space.original), module_of(space.original)))
    report = space.run(engine, trusted=trusted)
    return report._replace(modified=True) if then is not None and then(space, engine, report) else report


def _trace_through_functions(module: GraphModule) -> None:
    """torch's method runs any Python function that a pass has made the target of a node."""
    for body in subgraphs.all_modules(module):
        for node in scan.suspects(body).others:
            target, is_unknown = node.target, effects.kind_of(node) is effects.Kind.UNKNOWN
            if is_unknown and callable(target) and not isinstance(target, _torch.HigherOrderOperator):
                node.target = functools.update_wrapper(effects.Traceable(target), target, ["__name__"], ())


def is_plainly_functional(graph: GraphModule | ExportedProgram) -> bool:
    """Whether one scan shows that there is nothing to do."""
    found = scan.suspects(module_of(graph))
    if found.others or any(map(scan.inner_writes, found.higher_order)):
        return False
    return len(found.writes) == (0 if isinstance(graph, ExportedProgram) else len(scan.write_backs(graph)))


def _settled(policy: Policy, graph: GraphModule | ExportedProgram) -> Policy:
    """Decompositions may add composite ops only to a graph that still holds some, or Python-level calls."""
    if policy.composites is not Composites.AS_IN_GRAPH:
        return policy
    high_level = isinstance(graph, ExportedProgram) or bool(scan.suspects(graph).others)
    ops = filter(None, {_torch.aten_op(node.target) for node in graph.graph.nodes})
    kept = high_level or any(op not in policy.table and _torch.is_composite(op) for op in ops)
    return dataclasses.replace(policy, composites=Composites.KEPT if kept else Composites.DECOMPOSED)
