"""How each higher-order op hands its operands to its subgraphs."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.ir.modes import Mode
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope, fetch
from refunc.ops import effects

# Their results are always new tensors.
_FRESH = {"auto_functionalized", "auto_functionalized_v2", "with_effects", "out_dtype", "flex_attention"}
_FRESH |= {"executorch_call_delegate", "triton_kernel_wrapper_functional", "associative_scan", "print"}
# Ops that run one subgraph once, and the position of their first operand.
_ONCE = {"wrap_with_set_grad_enabled": 2, "wrap_with_autocast": 5, "invoke_subgraph": 2, "wrap": 1}
_ONCE["tag_activation_checkpoint"] = 1


class Runs(enum.Enum):
    ONCE = enum.auto()
    ONE_BRANCH = enum.auto()
    REPEATEDLY = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Flow:
    """Operands come in the order of the placeholders: carried, then mapped, then shared."""

    runs: Runs
    bodies: tuple[Node, ...]
    operands: tuple[Any, ...] = ()
    carried: int = 0
    mapped: int = 0


def name_of(node: Node) -> str:
    return str(node.target.name()) if isinstance(node.target, _torch.HigherOrderOperator) else ""


def returns_fresh(node: Node) -> bool:
    return name_of(node) in _FRESH


def body_of(reference: Node) -> GraphModule:
    return fetch(reference.graph.owning_module, str(reference.target))  # type: ignore[arg-type]


def flow_of(node: Node) -> Flow:
    name = name_of(node)
    args: Any = node.args
    fetched = (each for each in node.all_input_nodes if each.op == "get_attr")
    bodies = tuple(each for each in fetched if isinstance(body_of(each), GraphModule))
    if name in _ONCE and len(bodies) == 1 and not leaves(node.kwargs, Node):
        return Flow(Runs.ONCE, bodies, tuple(args[_ONCE[name] :]))
    if name == "cond":
        return Flow(Runs.ONE_BRANCH, bodies, tuple(args[3]))
    if name == "while_loop":
        return Flow(Runs.REPEATEDLY, bodies, (*args[2], *args[3]), carried=len(args[2]))
    if name == "scan":
        return Flow(Runs.REPEATEDLY, bodies, (*args[1], *args[2], *args[3]), len(args[1]), len(args[2]))
    if name == "map_impl":
        return Flow(Runs.REPEATEDLY, bodies, (*args[1], *args[2]), mapped=len(args[1]))
    return Flow(Runs.UNKNOWN, bodies)


def mode_inside(node: Node, outside: Mode) -> Mode:
    if name_of(node) == "wrap_with_set_grad_enabled":
        return outside._replace(grad=bool(node.args[0]))
    if name_of(node) == "wrap_with_autocast":
        return outside.with_autocast(*node.args[:3])  # type: ignore[arg-type]
    return outside


def tracks_grad(scope: Scope, node: Node) -> bool:
    """Whether autograd sees what the node, or its subgraph, does."""
    return mode_inside(node, scope.mode_at(node)).grad


def results_of(body: GraphModule) -> list[Any]:
    returned = body.graph.output_node().args[0]
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def higher_order_nodes(module: GraphModule) -> list[Node]:
    references = module.graph.find_nodes(op="get_attr")
    users = (user for each in references if isinstance(body_of(each), GraphModule) for user in each.users)
    return [user for user in dict.fromkeys(users) if name_of(user)]


def all_modules(module: GraphModule) -> Iterator[GraphModule]:
    """The module, then every subgraph that it runs, at any depth."""
    yield module
    bodies = (body_of(each) for node in higher_order_nodes(module) for each in flow_of(node).bodies)
    for body in dict.fromkeys(bodies):
        yield from all_modules(body)


def draws(node: Node) -> bool:
    """Whether the call, or a subgraph of it, takes random numbers."""
    if op := _torch.aten_op(node.target):
        return effects.is_random(op)
    bodies = flow_of(node).bodies if name_of(node) else ()
    return any(draws(inner) for body in bodies for inner in body_of(body).graph.nodes)


def tensor_arguments(node: Node) -> list[Node]:
    bodies = flow_of(node).bodies
    return [each for each in leaves((node.args, node.kwargs), Node) if each not in bodies]
