"""What `for_runtime=True` leaves out.

A runtime has values, dtypes, shapes and state. It has no autograd, no strides but the example's, no aliases
between results, and no generator that it shares with the caller.
"""

from __future__ import annotations

import heapq
import operator
from collections.abc import Collection, Hashable, Sequence

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.aliasing import stride_readers
from refunc.aliasing.regions import aliases_of
from refunc.decompose.apply import written_in_place
from refunc.decompose.prune import measuring_nodes
from refunc.errors import FakeRunError
from refunc.ir import emit
from refunc.ir.commit import REASON
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ops import subgraphs
from refunc.ops.dead_code import eliminate_dead_code
from refunc.removal.exits import AsMutations, Exit

aten = torch.ops.aten
_SAME_VALUE = (aten.detach.default, aten.alias.default)


def drop_eager_only_calls(module: GraphModule) -> bool:
    """Erase each `detach` and `alias`, each check of strides, and the random ops that nothing reads."""
    modified = False
    for each in list(subgraphs.all_modules(module)):
        graph, measuring = each.graph, measuring_nodes(each.graph)
        for node in (node for op in _SAME_VALUE for node in graph.find_nodes(op="call_function", target=op)):
            if _may_stand_for(node.all_input_nodes[0], node):
                node.replace_all_uses_with(node.all_input_nodes[0])
        for check in filter(
            measuring.__contains__, graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
        ):
            graph.erase_node(check)
            modified = True
        modified |= eliminate_dead_code(graph, generator=False)
    return modified


def drop_stride_copies(scope: Scope, exit: Exit, returned: Sequence[Node]) -> bool:
    """Erase the copies that refunc made for strides or to keep results apart, unless a `view` needs one."""
    clones = scope.graph.find_nodes(op="call_function", target=aten.clone.default)
    clones = [node for node in clones if node.meta.get(REASON) in (emit.STRIDES, emit.APART)]
    if not clones:
        return False
    state = [*returned, *(exit.declared if isinstance(exit, AsMutations) else ())]
    standing, layouts = _needless(scope, clones, written_in_place(scope) | {scope.inputs[n].allocation for n in state})
    for node, info in layouts.items():
        node.meta["val"] = scope.fakes.materialize(info)
        node.meta.pop("tensor_meta", None)
    for node, source in standing.items():
        node.replace_all_uses_with(source)
        scope.graph.erase_node(node)
    return bool(standing)


def _needless(
    scope: Scope, clones: list[Node], written: Collection[Hashable]
) -> tuple[dict[Node, Node], dict[Node, Info]]:
    """What stands for each clone that can go, and the layouts that change. It edits nothing."""
    layouts: dict[Node, Info] = {}
    standing: dict[Node, Node] = {}
    outputs = set(scope.graph.output_node().all_input_nodes)  # A signature knows each by its name.
    for node in sorted(clones, key=scope.position.__getitem__):
        source = standing.get(node.all_input_nodes[0], node.all_input_nodes[0])
        if {source, node} <= outputs or _is_written(scope, (source, node), written):
            continue
        if (changed := _without_copy(scope, node, layouts)) is not None:
            layouts |= changed
            standing[node] = source
            outputs.update([source] if node in outputs else ())
    return standing, layouts


def _is_output(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)


def _may_stand_for(source: Node, node: Node) -> bool:
    """A signature knows an output by its name, and a subgraph may not return its operand."""
    return not _is_output(node) or (source.op == "call_function" and not _is_output(source))


def _is_written(scope: Scope, nodes: Sequence[Node], written: Collection[Hashable]) -> bool:
    return bool(written) and any(not aliases_of(scope).allocations(node).isdisjoint(written) for node in nodes)


def _without_copy(scope: Scope, clone: Node, layouts: dict[Node, Info]) -> dict[Node, Info] | None:
    """The layouts that change if the clone goes. None if some call needs it."""
    source, own = (layouts.get(each) or scope.info(each) for each in (clone.all_input_nodes[0], clone))
    assert isinstance(source, Layout) and isinstance(own, Layout)
    # A copy that seems to change nothing is there because the real strides may differ from the fake ones.
    unsure = clone.meta[REASON] == emit.STRIDES and source.same_strides(own)
    trials = [_spread(scope, clone, each, layouts) for each in stride_readers.candidates(source, unsure)]
    return None if None in trials else trials[0]


def _spread(scope: Scope, start: Node, layout: Layout, known: dict[Node, Info]) -> dict[Node, Info] | None:
    changed: dict[Node, Info] = {}
    queue, seen = [(scope.position[start], start)], {start}

    def info(node: Node) -> Info:
        return changed.get(node) or known.get(node) or scope.info(node)

    while queue:
        node = heapq.heappop(queue)[1]
        try:
            result = (
                layout if node is start else _result(scope, node, *_torch.map_nodes((node.args, node.kwargs), info))
            )
        except FakeRunError:
            return None
        if leaves(result, Layout) != leaves(info(node), Layout):
            changed[node] = result
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(queue, (scope.position[user], user))
    return changed


def _result(scope: Scope, node: Node, args: Sequence[Info], kwargs: dict[str, Info]) -> Info:
    if node.op == "output" or _torch.is_tracepoint(node):
        return scope.info(node)
    if isinstance(args[0], list | tuple) and node.target is operator.getitem:
        return operator.getitem(*args)
    if stride_readers.minds_strides(node) or node.meta.get("unbacked_bindings") or not callable(node.target):
        raise FakeRunError(f"{node} depends on the strides")
    return scope.fakes.infer(node.target, args, kwargs).result
