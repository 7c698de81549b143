"""The subgraphs of higher-order nodes, and how each node hands its operands to them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from refunc import _torch
from refunc.errors import InputError
from refunc.ir.modes import Mode
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ops import effects
from refunc.ops.higher_order.rule import Rule
from refunc.ops.higher_order.rule import Runs as Runs
from refunc.ops.higher_order.rules import rule_for

MAX_NESTING = 64  # Each level takes some of Python's stack, here and in torch.


@dataclass(frozen=True)
class Flow:
    """Operands come in the order of the placeholders: carried, then mapped, then shared."""

    runs: Runs
    bodies: tuple[Node, ...]
    operands: tuple[Argument, ...] = ()
    carried: int = 0
    mapped: int = 0

    @property
    def backward(self) -> Node | None:
        """The subgraph that runs in the backward pass. It does not take the operands."""
        return self.bodies[-1] if self.runs is Runs.WITH_BACKWARD else None

    @property
    def forward(self) -> tuple[Node, ...]:
        """The subgraphs that the call itself runs."""
        return self.bodies[:-1] if self.backward else self.bodies

    @property
    def producers(self) -> tuple[Node, ...]:
        """The subgraphs whose results it returns, which leaves out the condition of a loop."""
        return self.bodies[-1:] if self.runs is Runs.REPEATEDLY else self.forward

    @property
    def takes_more_operands(self) -> bool:
        """Whether `with_operand` gives every subgraph one more input."""
        return self.runs in (Runs.ONCE, Runs.ONE_BRANCH, Runs.REPEATEDLY)


def name_of(node: Node) -> str:
    """The name of a higher-order op, and for any other node the empty string."""
    return str(node.target.name()) if isinstance(node.target, _torch.HigherOrderOperator) else ""


def rule_of(node: Node) -> Rule:
    return rule_for(node.target) or Rule()


def body_of(reference: Node) -> GraphModule:
    body = effects.attribute_of(reference)
    assert isinstance(body, GraphModule)
    return body


def flow_of(node: Node) -> Flow:
    rule = rule_of(node)
    if rule.runs is Runs.SEALED:
        return Flow(Runs.UNKNOWN, ())
    bodies = effects.subgraph_references(node)
    carried, mapped, shared = rule.groups(node.args)
    operands = (*carried, *mapped, *shared)
    flow = Flow(rule.runs, bodies, operands, len(carried), len(mapped))
    slots = (body_of(reference).graph.find_nodes(op="placeholder") for reference in flow.forward)
    # Operands that are given by keyword, or that one subgraph takes as a list, cannot be told by their position.
    return (
        flow
        if bodies and all(len(placeholders) == len(operands) for placeholders in slots)
        else Flow(Runs.UNKNOWN, bodies)
    )


def with_operand(node: Node, operand: Node) -> tuple[Argument, ...]:
    """The node's arguments, with one more operand after the others."""
    rule = rule_of(node)
    carried, mapped, shared = rule.groups(node.args)
    return tuple(rule.regrouped(node.args, carried, mapped, [*shared, operand]))


def mode_inside(node: Node, outside: Mode) -> Mode:
    rule = rule_of(node)
    mode = outside.entering(node) if rule.autocast else outside
    return mode if rule.grad is None else mode._replace(grad=rule.grad(node))


def tracks_grad(scope: Scope, node: Node) -> bool:
    """Whether autograd sees what the node, or its subgraph, does."""
    if (op := _torch.aten_op(node.target)) and effects.writes_unseen_by_autograd(op):
        return False
    rule, outside = rule_for(node.target), scope.mode_at(node)
    return outside.grad if rule is None or rule.grad is None or rule.runs is Runs.WITH_BACKWARD else rule.grad(node)


def results_of(body: GraphModule) -> list[Argument]:
    return as_list(body.graph.output_node().args[0])


def as_list(results: Argument) -> list[Argument]:
    return list(results) if isinstance(results, list | tuple) else [results]


def higher_order_nodes(module: GraphModule) -> list[Node]:
    """The nodes that run subgraphs."""
    references = filter(effects.is_subgraph, module.graph.find_nodes(op="get_attr"))
    return [
        user for user in dict.fromkeys(user for reference in references for user in reference.users) if name_of(user)
    ]


def all_modules(module: GraphModule) -> Iterator[GraphModule]:
    """The module, then every subgraph that it runs, at any depth, once each."""
    pending, seen = [module], set()
    while pending:
        if (current := pending.pop()) not in seen:
            seen.add(current)
            yield current
            pending += reversed(_bodies(current))


def targets_in(module: GraphModule) -> list[object]:
    """What the module and its subgraphs call, once each. Hashing an op runs Python code; hashing its id does not."""
    nodes = (node for part in all_modules(module) for node in part.graph.nodes)
    return list({id(node.target): node.target for node in nodes if node.op == "call_function"}.values())


def check_nesting(module: GraphModule) -> None:
    level = {module}
    for _ in range(MAX_NESTING + 1):
        level = {body for outer in level for body in _bodies(outer)}
        if not level:
            return
    raise InputError(
        f"the graph nests subgraphs more than {MAX_NESTING} deep. Flatten the branches or regions, "
        "for one by using torch.where, or a loop in place of a chain of conditions."
    )


def _bodies(module: GraphModule) -> list[GraphModule]:
    return [body_of(reference) for node in higher_order_nodes(module) for reference in flow_of(node).bodies]


def tensor_arguments(node: Node) -> list[Node]:
    return [argument for argument in leaves((node.args, node.kwargs), Node) if not effects.is_subgraph(argument)]
