"""The stage itself."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.export import ExportedProgram
from torch.fx import GraphModule

from refunc import _torch
from refunc.aliasing import scan
from refunc.aliasing.storage import StaleValues
from refunc.decompose.engine import Engine
from refunc.decompose.policy import Composites, Policy
from refunc.decompose.table import Table, read_table
from refunc.driver import edge_dialect
from refunc.driver.workspace import Graph, Workspace, module_of
from refunc.ir.modes import DEFAULT_MODE, Mode
from refunc.ir.scope import Scope
from refunc.ops import functional_forms, propagate
from refunc.removal.exits import CopyBack
from refunc.removal.sweep import remove_writes


class StageResult(NamedTuple):
    graph: Any
    modified: bool


def functionalize(
    graph: Graph, example_inputs: Any = None, *, decompositions: Table | None = None, inplace: bool = False
) -> Graph:
    """Apply the table, if any, and remove every write. Returns the type that it was given.

    A GraphModule that wrote to an input or attribute ends with one `copy_` for each; an
    ExportedProgram declares them in its signature. The result shares its weights with `graph`.

    `example_inputs` is needed only where nodes have no `meta["val"]`. With `inplace=True` the graph
    given is edited and returned. A `RefuncError` leaves it as it was either way.
    """
    return run_stage(graph, example_inputs, Policy(read_table(decompositions)), inplace=inplace).graph


def run_stage(
    graph: Any,
    example_inputs: Any,
    policy: Policy,
    *,
    inplace: bool = False,
    mode: Mode = DEFAULT_MODE,
) -> StageResult:
    """`functionalize`, which also says whether anything changed."""
    module = module_of(graph)
    found = scan.suspects(module)
    is_program = isinstance(graph, ExportedProgram)
    plain = not policy.table and _is_plain(found)
    clean = plain and _only_write_backs(graph, found)
    direct = inplace and plain and not is_program and example_inputs is None
    if direct and clean:
        return StageResult(graph, False)
    with _torch.isolated(), _collector_paused():
        if direct and _needs_no_preparation(module, found):
            with contextlib.suppress(StaleValues):  # They are worked out again on a copy, below.
                remove_writes(Scope(module, mode=mode), CopyBack(), found)
                module.recompile()
                return StageResult(graph, True)
        space = Workspace(graph, example_inputs, mode)
        if clean:
            return StageResult(space.result(functional=True, inplace=inplace), False)
        if policy.composites is Composites.AS_IN_GRAPH:
            kept = is_program or _is_high_level(module, policy.table)
            policy = dataclasses.replace(policy, composites=Composites.KEPT if kept else Composites.OPENED)
        report = Engine(policy).run(space.with_values().scope(), space.exit, space.watched)
        return StageResult(
            space.result(report.returned, report.renamed, functional=True, inplace=inplace), report.renamed is not None
        )


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """What the stage allocates lives until it ends, so each full collection would walk the heap for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def is_plainly_functional(graph: Any) -> bool:
    """Whether one scan shows that there is nothing to do."""
    found = scan.suspects(module_of(graph))
    return _is_plain(found) and _only_write_backs(graph, found)


def _is_plain(found: scan.Suspects) -> bool:
    return not (found.others or any(map(scan.inner_writes, found.higher_order)))


def _only_write_backs(graph: Any, found: scan.Suspects) -> bool:
    return len(found.writes) == (0 if isinstance(graph, ExportedProgram) else len(scan.write_backs(graph)))


def _needs_no_preparation(module: GraphModule, found: scan.Suspects) -> bool:
    """Whether one drafted rewrite is all, so that no private copy is needed to keep a refusal harmless."""
    ops: set[Any] = {_torch.aten_op(target) for target in {id(n.target): n.target for n in found.writes}.values()}
    return not (
        any(map(functional_forms.needs_expansion, ops))
        or propagate.lacks_values(module)
        or edge_dialect.is_edge(module)
    )


def _is_high_level(module: GraphModule, table: dict[Any, Any]) -> bool:
    """Whether the graph still holds composite or Python-level calls, so that entries may add more."""
    ops = {_torch.aten_op(node.target) for node in module.graph.nodes}
    return bool(scan.suspects(module).others) or any(op and op not in table and _torch.is_composite(op) for op in ops)
