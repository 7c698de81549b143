"""Finding the decomposition, and the node, at which a result parts from the graph given."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Callable, Mapping, Sequence

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from refunc.decompose.fragments import DECOMPOSED_FROM
from refunc.decompose.policy import Policy
from refunc.decompose.table import name_of
from refunc.driver.compare import compare
from refunc.driver.run import run_stage
from refunc.driver.workspace import module_of
from refunc.errors import MismatchError, located
from refunc.ops import subgraphs


def decomposition_at_fault(
    graph: GraphModule | ExportedProgram, policy: Policy, args: Sequence[object], kwargs: Mapping[str, object] | None
) -> str:
    """Lines that name the first decomposition and node to change the result, found by bisection. Empty if none does."""
    met: dict[tuple[str, object], Node] = {}

    def meets(node: Node) -> bool:
        met.setdefault((node.name, node.target), node)
        return True

    def differs(trial: Policy) -> bool:
        try:
            compare(graph, run_stage(graph, None, trial).graph, args, kwargs, for_runtime=policy.for_runtime)
        except MismatchError:
            return True
        return False

    result = module_of(run_stage(graph, None, policy).graph)
    nodes = (node for module in subgraphs.all_modules(result) for node in module.graph.nodes)
    depths = {step.op: depth for node in nodes for depth, step in enumerate(node.meta.get(DECOMPOSED_FROM, ()))}
    # A decomposition that leaves no node, as one that returns its argument, may be at fault too.
    ops = sorted(policy.table, key=lambda op: depths.get(str(op), 0))

    def with_decomps(count: int) -> Policy:
        return dataclasses.replace(policy, table={op: policy.table[op] for op in ops[:count]})

    count = _least(len(ops), lambda count: differs(with_decomps(count)))
    if not count:
        return ""
    op, narrowed = ops[count - 1], with_decomps(count)
    found = f"\n  The decomposition `{name_of(op, policy.table[op])}` for {op} is at fault"
    run_stage(graph, None, dataclasses.replace(narrowed, only=meets))

    def with_nodes(count: int) -> Policy:
        chosen = set(list(met)[:count])
        return dataclasses.replace(narrowed, only=lambda node: (node.name, node.target) in chosen)

    count = _least(len(met), lambda count: differs(with_nodes(count)))
    return f"{found}, at {located(list(met.values())[count - 1])}" if count else f"{found}."


def _least(most: int, differs: Callable[[int], bool]) -> int:
    """The least count up to `most` that makes a difference, or 0 if none does."""
    count = bisect.bisect_left(range(most + 1), True, key=differs)
    return count if count <= most else 0
