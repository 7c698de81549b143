"""Removing the writes from one graph: a forward sweep over the plan, drafted and then committed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from refunc.aliasing import scan, subgraph_links
from refunc.aliasing.regions import aliases_of, find_regions
from refunc.aliasing.storage import Alias
from refunc.errors import Unsupported, refusal
from refunc.ir.commit import Renamed, commit
from refunc.ir.scope import Scope
from refunc.ops import subgraphs
from refunc.removal import boundary
from refunc.removal.contents import Contents
from refunc.removal.environment import Environment
from refunc.removal.exits import AsResults, CopyBack, Exit
from refunc.removal.plan import make_plan
from refunc.removal.reads import read
from refunc.removal.writes import write


class Report(NamedTuple):
    renamed: Renamed
    returned: Sequence[Node] = ()  # The inputs whose new values were added to the outputs.


def remove_writes(scope: Scope, exit: Exit, found: scan.Suspects | None = None, watched: Sequence[str] = ()) -> Report:
    """Rewrite the graph and its subgraphs, without generating code.

    A refusal leaves the graph as it was, unless a subgraph has been rewritten by then.
    `watched` names nodes whose value must stay in the graph under some name.
    """
    found = found or scan.suspects(scope.module)
    writes, changed = list(found.writes), False
    for node in filter(scan.inner_writes, found.higher_order):
        if subgraph_links.written_operands(aliases_of(scope), node):
            writes.append(node)
            continue
        for reference in subgraphs.flow_of(node).bodies:
            inner = subgraph_links.inner_scope(aliases_of(scope), node, subgraphs.body_of(reference))
            changed |= remove_writes(inner, AsResults()).renamed is not None
    if isinstance(exit, CopyBack):
        finished = len(writes) == len(scan.write_backs(scope.module))
    else:
        finished = not writes and not (isinstance(exit, AsResults) and (exit.inputs or exit.dropped))
    if finished:
        return Report({} if changed else None)
    env = Environment(scope, make_plan(scope, find_regions(scope, writes)))
    operands = _sweep(env, set(watched))
    try:
        returned = boundary.finish(env, operands, exit)
    except Unsupported as reason:
        if not writes:
            raise
        raise refusal(writes[-1], reason) from None
    return Report(commit(env.draft), returned)


def _sweep(env: Environment, watched: set[str]) -> dict[Node, Any]:
    """Draft every visit but the output's. Returns the output's operands."""
    for visit in env.plan.visits:
        node = visit.node
        if node.op == "output":
            return visit.operands
        env.draft.at(node)
        try:
            if not visit.writes:
                read(env, visit)
                continue
            write(env, visit, remove_writes)
            if node.name in watched and type(visit.results) is Alias:
                value = env.draft.replaced[node] = env.value(node, visit.results, Contents.read_exactly)
                value.live = True
        except Unsupported as reason:
            raise refusal(node, reason) from None
    return {}
