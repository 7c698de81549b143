"""The one step that leaves out what only eager can observe."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence

import torch
from torch.fx import Graph, Node

from refunc import _torch
from refunc.aliasing import scan, strides
from refunc.aliasing.regions import aliases_of
from refunc.ir import emit
from refunc.ir.commit import REASON
from refunc.ir.scope import Scope
from refunc.ops import effects, subgraphs
from refunc.ops.dead_code import eliminate_dead_code, must_stay
from refunc.ops.effects import Kind
from refunc.simplify.prune import measuring_nodes
from refunc.simplify.sweep import Limits, simplify

aten = torch.ops.aten


class Consumer(enum.Enum):
    """Who the result is for."""

    EAGER = enum.auto()  # It keeps all that eager can observe.
    HOST = enum.auto()  # Under the patch. It keeps what the model wrote, and adds nothing that torch does not.
    RUNTIME = enum.auto()  # It keeps values, dtypes, shapes, state and memory formats.


def drop_unobserved(scope: Scope, consumer: Consumer, state: Sequence[Node], new_values: Collection[Node]) -> bool:
    """Erase the checks of strides, unread random ops, copies and aliases that the consumer has no use for.

    `state` holds the inputs that get the `new_values` after the call.
    """
    graphs = [module.graph for module in subgraphs.all_modules(scope.module)]
    checked = graphs[1:] if consumer is Consumer.HOST else graphs  # The others become a program's input guards.
    modified = any([drop_stride_checks(graph) for graph in checked])  # noqa: C419
    if consumer is Consumer.HOST:
        modified |= _drop_last_draws(scope.graph)
        chosen: set[Node] = set()
    else:
        modified |= any([eliminate_dead_code(graph, generator=False) for graph in graphs])  # noqa: C419
        chosen = {node for graph in graphs for node in _calls(graph, aten.detach.default, aten.alias.default)}
    scope = scope.renewed() if modified else scope
    copies = _needless_copies(scope, consumer, new_values)
    chosen.update(copies, (user for copy in copies for user in copy.users if user.target is aten.permute.default))
    results = scope.graph.output_node().all_input_nodes
    if not (chosen and simplify(scope, Limits(only=chosen.__contains__), state, named=results)):
        return modified
    for graph in graphs:
        eliminate_dead_code(graph)
    return True


def _calls(graph: Graph, *ops: _torch.OpOverload) -> list[Node]:
    return [node for op in ops for node in graph.find_nodes(op="call_function", target=op)]


def stride_checks(graph: Graph) -> list[Node]:
    return list(filter(measuring_nodes(graph).__contains__, _calls(graph, aten._assert_scalar.default)))


def drop_stride_checks(graph: Graph) -> bool:
    for check in (checks := stride_checks(graph)):
        graph.erase_node(check)
    if checks:
        eliminate_dead_code(graph)
    return bool(checks)


def _drop_last_draws(graph: Graph) -> bool:
    """An unread random op stays if a later one is read, whose numbers it decides."""
    count = len(graph.nodes)
    for node in reversed(graph.nodes):
        op = _torch.aten_op(node.target)
        if not node.users and not must_stay(node, generator=False):
            graph.erase_node(node)
        elif effects.is_random(op, node.args, node.kwargs) if op else subgraphs.name_of(node):
            break
    return len(graph.nodes) < count


def _needless_copies(scope: Scope, consumer: Consumer, new_values: Collection[Node]) -> list[Node]:
    """Of those that refunc has made. The sweep still keeps any whose strides a later call needs."""

    def is_needless(copy: Node) -> bool:
        reason = copy.meta.get(REASON)
        if reason not in (emit.STRIDES, emit.APART):
            return reason == emit.RESTORES
        if strides.changes_memory_format(scope.layout(copy.all_input_nodes[0]), scope.layout(copy)):
            return False
        return consumer is Consumer.RUNTIME or _is_only_stored(copy, new_values)

    copies = list(filter(is_needless, _calls(scope.graph, aten.clone.default)))
    pairs = {copy: [copy] for copy in copies}
    return unshared(scope, pairs, lambda copy: consumer is Consumer.HOST and not _is_only_stored(copy, new_values))


def _is_only_stored(node: Node, new_values: Collection[Node]) -> bool:
    """torch gives the source of a `copy_` as the new value of state, whatever its strides."""
    if node not in new_values:
        return bool(node.users) and all(
            user.target is aten.permute.default and _is_only_stored(user, new_values) for user in node.users
        )
    return len(node.users) == 1


def unshared(scope: Scope, copies: Mapping[Node, Sequence[Node]], keeps_apart: Callable[[Node], bool]) -> list[Node]:
    """The calls whose first argument can stand for the copies that they make, though the two then share a storage.

    No write may reach either. A call that `keeps_apart` may not make an output alias an input or another output.
    """
    if not copies:
        return []
    allocations = functools.partial(_allocations, scope)
    written = allocations(_written_tensors(scope))
    visible = allocations([*scope.inputs, *scope.graph.output_node().all_input_nodes])
    merged: dict[Hashable, set[Hashable]] = {}
    chosen = []
    for call in sorted(copies, key=scope.position.__getitem__):
        behind = set().union(*(merged.get(own, {own}) for own in allocations(call.all_input_nodes[:1])))
        escapes = keeps_apart(call) and any(map(aliases_of(scope).escapes, copies[call]))
        if not (written & (behind | allocations(copies[call])) or (escapes and behind & visible)):
            visible |= behind if escapes else set()
            merged.update(dict.fromkeys(allocations(copies[call]), behind))
            chosen.append(call)
    return chosen


def _allocations(scope: Scope, nodes: Iterable[Node]) -> set[Hashable]:
    return {allocation for node in nodes for allocation in aliases_of(scope).allocations(node)}


def _written_tensors(scope: Scope) -> Iterator[Node]:
    """A final copy into an input comes after every read, so it matters only to what is returned."""
    found = scan.suspects(scope.module)
    for write in set(found.writes + found.higher_order) - set(scan.write_backs(scope.module)):
        yield from aliases_of(scope).written(write)
    for call in found.others:
        if effects.looks_like_write(call) or effects.kind_of(call) is Kind.UNKNOWN:
            yield from call.all_input_nodes
