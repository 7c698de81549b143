"""Whether a node must stay though nothing reads its result, and erasing those that need not."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

from torch.fx import Graph, GraphModule, Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.ir.modes import SWITCHES
from refunc.ops import effects, subgraphs
from refunc.ops.effects import Kind


def must_run(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], *, generator: bool = True) -> bool:
    """`must_stay`, for a call that is no node yet."""
    if generator and effects.is_random(op, args, kwargs):
        return True
    return not _torch.schema(op).returns or effects.call_writes(op, args, kwargs) or _torch.has_side_effect(op)


def must_stay(node: Node, *, generator: bool = True) -> bool:
    """Whether the node matters even if nothing reads its result. `generator` says that advancing it does."""
    if op := _torch.aten_op(node.target):
        return must_run(op, node.args, node.kwargs, generator=generator) or node.is_impure(impure_random=False)
    if node.op == "get_attr":
        return False
    if node.is_impure() or effects.is_transform(node.target) or node.target in SWITCHES:
        return True
    if effects.kind_of(node) is not Kind.HIGHER_ORDER:
        return effects.kind_of(node) is not Kind.PURE
    if bodies := subgraphs.flow_of(node).bodies:
        calls = (
            inner for body in bodies for inner in subgraphs.body_of(body).graph.nodes if inner.op.startswith("call")
        )
        return any(must_stay(call, generator=generator) for call in calls)
    return node.meta.get("val") is None or subgraphs.rule_of(node).kernel is not None


def live_nodes(graph: Graph, stays: Callable[[Node], bool] = must_stay) -> set[Node]:
    """The nodes that stay, and all that they read."""
    live: set[Node] = set()
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.users) or stays(node):
            live.add(node)
    return live


def eliminate_dead_code(graph: Graph, among: Container[Node] | None = None, *, generator: bool = True) -> bool:
    """Erase what nothing needs, or only those of it `among` some nodes. Returns whether there was any."""
    count = len(graph.nodes)
    for node in reversed(graph.nodes):
        if not node.users and (among is None or node in among) and not must_stay(node, generator=generator):
            graph.erase_node(node)
    return len(graph.nodes) < count


def lost_to_torch(module: GraphModule, *, retrace: bool) -> Node | None:
    """A node that must stay, and that torch takes for dead code: in a retrace, or else in `ExportedProgram.module`.

    A retrace runs every call, and only loses the random ops.
    """
    for body in subgraphs.all_modules(module):
        kept = live_nodes(body.graph, (lambda node: must_stay(node, generator=False)) if retrace else Node.is_impure)
        if lost := next((node for node in body.graph.nodes if node not in kept and must_stay(node)), None):
            return lost
    return None
