"""Removing the writes from one graph: a forward sweep over the plan, staged and then committed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from refunc.aliasing import links as sharing
from refunc.aliasing import scan
from refunc.aliasing.regions import alias_graph
from refunc.aliasing.storage import Alias
from refunc.errors import Unsupported, refusal
from refunc.ir.commit import Renamed, commit
from refunc.ir.scope import Scope
from refunc.ops import subgraphs
from refunc.removal import boundary
from refunc.removal.boundary import Exit
from refunc.removal.contents import Memory
from refunc.removal.environment import State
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
        if scan.written_operands(scope, node):
            writes.append(node)
            continue
        for reference in subgraphs.flow_of(node).bodies:
            inner = sharing.inner_scope(scope, node, subgraphs.body_of(reference))
            changed |= remove_writes(inner, Exit(returned=lambda _: [])).renamed is not None
    if exit.returned is None:
        finished = len(writes) == len(scan.write_backs(scope.module))
    else:
        finished = not writes and not exit.dropped and not exit.returned([])
    if finished:
        return Report({} if changed else None)
    state = State(scope, make_plan(scope, alias_graph(scope, writes)))
    operands = _sweep(state, set(watched))
    try:
        returned = boundary.finish(state, operands, exit)
    except Unsupported as reason:
        if not writes:
            raise
        raise refusal(writes[-1], reason) from None
    return Report(commit(state.stage), returned)


def _sweep(state: State, watched: set[str]) -> dict[Node, Any]:
    """Stage every visit but the output's. Returns the output's operands."""
    for visit in state.plan.visits:
        node = visit.node
        if node.op == "output":
            return visit.operands
        state.stage.at(node)
        try:
            if not visit.writes:
                read(state, visit)
                continue
            write(state, visit, remove_writes)
            if node.name in watched and type(visit.results) is Alias:
                value = state.stage.replaced[node] = state.value(node, visit.results, Memory.read_exactly)
                value.live = True
        except Unsupported as reason:
            raise refusal(node, reason) from None
    return {}
