"""Removing the writes from one graph.

`_plan_removal` edits nothing: it follows the aliases of each region, refuses what
cannot be done, and sweeps forward to draft the calls. `commit` then obeys the draft, and cannot refuse.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from torch.fx import Node

from refunc.aliasing import assumptions, scan, subclasses, subgraph_links, view_or_copy
from refunc.aliasing.assumptions import Assumptions
from refunc.aliasing.regions import Region, aliases_of, find_regions
from refunc.calls import tally
from refunc.errors import FakeRunError, InputError, Unsupported, refusal
from refunc.ir.commit import commit
from refunc.ir.draft import Draft
from refunc.ir.scope import Scope
from refunc.ops import subgraphs
from refunc.ops.propagate import refresh_values
from refunc.ops.selection import Selector
from refunc.removal import boundary, checks, control_flow, gradients, kept, sometimes_views
from refunc.removal.environment import Environment
from refunc.removal.exits import AsResults, CopyBack, Discarded, Exit, InPlace, check_inputs
from refunc.removal.plan import Binding, make_plan
from refunc.removal.reads import read
from refunc.removal.writes import write


class Report(NamedTuple):
    modified: bool
    returned: Sequence[Node] = ()  # The inputs whose new values were added to the outputs.


class Removal(NamedTuple):
    draft: Draft
    returned: Sequence[Node]


@dataclass(frozen=True)
class Request:
    keep: Selector | None = None  # The writes that stay in place.
    guarded: bool = False  # Whether the host checks strides and sizes at each call, so that the result need not.


@dataclass(frozen=True)
class _Prepared:
    """What the edits before the removal have left."""

    modified: bool = False
    pinned: Sequence[Region] = ()  # Their writes stay.
    settled: Set[Node] = frozenset()  # Copies that the graph now follows where they are views.


_PLAIN, _UNPREPARED = Request(), _Prepared()


def remove_writes(scope: Scope, exit: Exit, request: Request = _PLAIN) -> Report:
    """Rewrite a private copy of a graph and its subgraphs, without generating code."""
    scope, prepared = _prepare(scope, exit, request)
    staying = {node for region in prepared.pinned for node in region.writes}
    found = scan.suspects(scope.module)
    higher_order = [node for node in found.higher_order if node not in staying]
    writers, bodies = control_flow.sort_out(scope, higher_order, _for_subgraphs(request))
    writes = [node for node in found.writes if node not in staying] + writers
    if not _is_finished(scope, exit, writes):
        plan = functools.partial(_plan_removal, exit=exit, writes=writes, request=request, prepared=prepared)
        removal = plan(scope) or plan(_refreshed(scope)) or _stale()
    elif bodies:
        removal = Removal(Draft(scope), ())
    else:
        return Report(prepared.modified)
    removal.draft.replaced_attributes |= bodies
    commit(removal.draft)
    tally().writes += 0 if isinstance(exit, Discarded) else sum(not subgraphs.name_of(node) for node in writes)
    return Report(True, removal.returned)


def _for_subgraphs(request: Request) -> control_flow.Rewrite:
    return functools.partial(remove_writes, request=request)


def _prepare(scope: Scope, exit: Exit, request: Request) -> tuple[Scope, _Prepared]:
    """Add the writes that other sizes need, and turn those beside a kept write into an op and a `copy_`."""
    prepared = _UNPREPARED
    if scope.fakes.has_symbols and not isinstance(exit, Discarded) and view_or_copy.choices_in(scope):
        followers = sometimes_views.Followers(scope, _writes_of(scope), guarded=request.guarded)
        if followers.draft.calls:
            commit(followers.draft)
            prepared = _Prepared(True, settled=followers.settled)
            scope = scope.renewed()
    if request.keep is not None:
        modified = _rewrite_pinned(scope, exit, request, request.keep) or prepared.modified
        scope = scope.renewed()
        pinned = kept.pinned_regions(scope, _writes_of(scope), request.keep, inputs_too=isinstance(exit, InPlace))
        prepared = _Prepared(modified, pinned, prepared.settled)
    return scope, prepared


def _refreshed(scope: Scope) -> Scope:
    with scope.fakes.quietly():
        refresh_values(scope.renewed())
    return scope.renewed()


def _stale() -> NoReturn:
    raise InputError("a view's meta['val'] does not fit the strides of its argument. Trace the graph again.")


def _writes_of(scope: Scope) -> list[Node]:
    found = scan.suspects(scope.module)
    return found.writes + [node for node in found.higher_order if aliases_of(scope).written(node)]


def _is_finished(scope: Scope, exit: Exit, writes: Sequence[Node]) -> bool:
    if isinstance(exit, CopyBack):
        return set(writes) <= set(scan.write_backs(scope.module))
    return not writes and not (isinstance(exit, AsResults) and (exit.inputs or exit.dropped))


def _rewrite_pinned(scope: Scope, exit: Exit, request: Request, keep: Selector) -> bool:
    regions = kept.pinned_regions(scope, _writes_of(scope), keep, inputs_too=isinstance(exit, InPlace))
    draft = kept.draft_copies(scope, regions, keep)
    changed = False
    for node in filter(subgraphs.name_of, (call for region in regions for call in region.writes)):
        for reference in subgraphs.flow_of(node).bodies:
            inner = subgraph_links.inner_scope(aliases_of(scope), node, subgraphs.body_of(reference))
            changed |= _for_subgraphs(request)(inner, InPlace()).modified
    if draft.replaced:
        commit(draft)
    return bool(draft.replaced) or changed


def _plan_removal(
    scope: Scope,
    exit: Exit,
    writes: Sequence[Node],
    request: Request,
    prepared: _Prepared,
) -> Removal | None:
    """None if the graph's fake values are out of date."""
    regions = find_regions(scope, writes)
    subclasses.check(scope, regions)
    plan = make_plan(scope, regions)
    if plan is None:
        return None
    check_inputs(plan, exit)
    env = Environment(scope, plan)
    gradients.check_detached(scope, plan, env.draft.needs_grad)
    env.kept = {
        allocation
        for region in prepared.pinned
        for node in region.nodes
        for allocation in aliases_of(scope).allocations(node)
    }
    env.draft.values_change = bool(env.kept)
    assumed = Assumptions()
    if not (request.guarded or isinstance(exit, Discarded)):  # A decomposition is recorded anew for each layout.
        assumed = assumptions.of_regions(scope, regions, plan.storages, prepared.settled)
        for storage in plan.storages if scope.fakes.has_symbols else ():
            storage.strides_vary = storage.owner in view_or_copy.strided_at_size_one(scope)
    try:
        first_write = env.draft.origin = next(iter(writes), None)  # The checks take its provenance.
        checks.draft_assumptions(env.draft, assumed)
        operands = _sweep(env, _for_subgraphs(request))
        env.draft.at(scope.graph.output_node())
        env.draft.origin = first_write
        checks.draft_copy_checks(env.draft, assumed)
        return Removal(env.draft, boundary.finish(env, operands, exit))
    except (Unsupported, FakeRunError) as error:
        reason = f"Its functional form fails on fake tensors ({error}). Give a decomposition for it."
        node = env.draft.origin or scope.graph.output_node()
        blamed = writes[-1] if writes and node.op == "output" else node
        raise refusal(blamed, error if isinstance(error, Unsupported) else reason) from error.__cause__


def _sweep(env: Environment, rewrite: control_flow.Rewrite) -> dict[Node, Binding]:
    """Draft every visit but the output's. Returns the output's operands."""
    for visit in env.plan.visits:
        node = visit.node
        if node.op == "output":
            return visit.operands
        env.draft.at(node)
        if visit.writes:
            write(env, visit, rewrite)
        else:
            read(env, visit)
    return {}
