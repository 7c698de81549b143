"""The error for a graph that cannot be lowered: what is left, why, and what would help."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator, Sequence

import networkx as nx
import torch
from torch.fx import Node

from refunc._torch import OpOverload
from refunc.calls import logger
from refunc.decompose.fragments import DECOMPOSED_FROM
from refunc.decompose.table import Decomposition
from refunc.errors import DecompositionError, op_name, source_line
from refunc.ir.layout import Layout, described
from refunc.ir.nested import leaves
from refunc.ir.scope import is_input
from refunc.legalize.calls import described_arguments, tensors_at
from refunc.legalize.catalog import rules_for
from refunc.legalize.detach import is_detach
from refunc.legalize.missing import failures, fewest_ops
from refunc.legalize.narrow import touches
from refunc.legalize.rules import Rules
from refunc.legalize.search import Goal, Rewrite, Search

_MOST_SIGNATURES = 3
_OPTIONS = {
    "for_runtime": "which gives up gradients, strides and aliases",
    "approximate": "which allows rules that lose precision",
}


class NoLoweringError(DecompositionError):
    """Some calls cannot be lowered to a backend's ops."""

    unreachable: list[str]  # The ops that are left.
    additions: list[str]  # Empty if no set was found.
    reasons: list[str]  # Those that are no missing op, such as a rank, as sentences.
    options: list[str]  # The options of `Legalize` that would lower some of them.


def no_lowering(search: Search, left: Sequence[Node], *, shows_operands: bool) -> NoLoweringError:
    """`shows_operands` is for a selection that may judge a call by more than its op."""
    left = _causes(search, left)
    groups: dict[str, list[Node]] = {}
    for node in left:
        groups.setdefault(op_name(node.target), []).append(node)
    lines = [f"cannot legalize the graph: {len(groups)} of its ops cannot be lowered to those in `ops`"]
    for name, nodes in groups.items():
        lines += _described(name, nodes, shows_operands)
    roots = {_chain(node)[0] for node in left}
    stuck = [goal for goal in search.stuck.values() if op_name(goal.target) in roots]
    blocked = failures(search, stuck)
    _log_attempts(search, blocked)
    reasons = {node: reason for node in left if (reason := _reason(search, node))}
    options, lowered = _options_that_help(search, stuck, blocked)
    additions = _additions(search, [node for node in left if node not in reasons], stuck, blocked)
    lines += dict.fromkeys(reasons.values())
    if len(reasons) < len(left):
        lines.append("Add each to `ops`, or give a decomposition for it, or for an op before it, in `decompositions`.")
    lines += [_advice(options, lowered, stuck)] if options else []
    lines += [f"The fewest ops found that would be enough: {', '.join(additions)}"] if additions else []
    error = NoLoweringError("\n".join(lines))
    error.unreachable, error.additions, error.options = list(groups), additions, options
    error.reasons = list(dict.fromkeys(reasons.values()))
    return error


def _causes(search: Search, left: Sequence[Node]) -> Sequence[Node]:
    """Without the calls that only wait for a sweep, and the casts around a call that insists on a wide float."""
    target, cast = search.target, torch.ops.aten._to_copy.default
    rejected = [node for node in left if not target.allows(node)] or left
    return [node for node in rejected if not (node.target is cast and touches(node, target.wide_floats))] or rejected


def _described(name: str, nodes: list[Node], shows_operands: bool) -> Iterator[str]:
    yield f"  {name}, {len(nodes)} call{'s' * (len(nodes) > 1)}"
    signatures = (_signature(described_arguments(node), described(node.meta.get("val"))) for node in nodes)
    for signature in list(dict.fromkeys(signatures))[:_MOST_SIGNATURES] if shows_operands else ():
        yield f"    rejected as {signature}"
    if source := next(filter(None, map(source_line, nodes)), None):
        yield f"    {source}"
    if chain := next((_chain(node) for node in nodes if DECOMPOSED_FROM in node.meta), None):
        yield "    from " + " > ".join(chain)


def _signature(arguments: object, result: object) -> str:
    def listed(tensors: object) -> str:
        parts = (f"{str(part.dtype).removeprefix('torch.')}{list(part.size)}" for part in leaves(tensors, Layout))
        return ", ".join(list(dict.fromkeys(parts))[: 2 * _MOST_SIGNATURES])

    rank = max((part.rank for part in leaves((arguments, result), Layout)), default=0)
    return f"({listed(arguments)}) -> {listed(result)}, of rank {rank}"


def _chain(node: Node) -> list[str]:
    return [*(step.op for step in node.meta.get(DECOMPOSED_FROM, ())), op_name(node.target)]


def _reason(search: Search, node: Node) -> str | None:
    target, tensors = search.target, tensors_at(node)
    if is_detach(node) and target.keeps_detach:
        what = "a `detach` or a `no_grad` region" if "detach" in op_name(node.target) else "a custom gradient"
        return (
            f"A gradient can reach {what}, and no other op stops it. "
            f"Add {op_name(node.target)} to `ops`, or pass for_runtime=True if the result is not differentiated."
        )
    if target.rules_out(node):
        wide = next(tensor.dtype for tensor in tensors if tensor.dtype in target.dtypes)
        return f"{op_name(node.target)} needs {wide} here, which `narrow` rules out, so it has to be lowered."
    widest = max(tensors, key=torch.Tensor.dim, default=None)
    if widest is None or not target.allows(node) or not 0 < (limit := target.rank.reached(widest)) < widest.dim():
        return None
    source = node.all_input_nodes[0]
    is_given = is_input(source) and described(source.meta["val"]).rank > limit
    what = f"The input `{source.name}`" if is_given else "A result of the graph, or an operand of a subgraph,"
    return f"{what} has rank {widest.dim()}, and `ops` takes no view above rank {limit}. Reshape it outside the graph."


def _options_that_help(
    search: Search, stuck: list[Goal], blocked: nx.DiGraph[Goal | Rewrite]
) -> tuple[list[str], list[Goal]]:
    """Their names, and the calls that they would lower. More calls are better, and then fewer options."""
    off = [name for name in _OPTIONS if not getattr(search.rules, name)]
    ops = {goal.target for goal in blocked if isinstance(goal, Goal) and isinstance(goal.target, OpOverload)}
    best: tuple[list[str], list[Goal]] = [], []
    for names in [*([name] for name in off), *([off] if len(off) > 1 else [])]:
        rules = dataclasses.replace(search.rules, **dict.fromkeys(names, True))  # type: ignore[arg-type]
        if len(best[1]) < len(stuck) and any(_adds_a_rule(search.rules, rules, op) for op in ops):
            lowered = list(filter(search.variant(rules).lowers, stuck))
            best = (names, lowered) if len(lowered) > len(best[1]) else best
    return best


def _advice(names: list[str], lowered: list[Goal], stuck: list[Goal]) -> str:
    which = "them" if len(lowered) == len(stuck) else ", ".join(dict.fromkeys(op_name(goal.target) for goal in lowered))
    passed = ", and ".join(f"{name}=True, {_OPTIONS[name]}" for name in names)
    return f"With {passed}, there is a lowering for {which}."


def _adds_a_rule(old: Rules, new: Rules, op: OpOverload) -> bool:
    may_stay = op is torch.ops.aten.clone.default and new.for_runtime != old.for_runtime
    return may_stay or not set(new(op)) <= set(old(op))


def _additions(search: Search, left: list[Node], stuck: list[Goal], blocked: nx.DiGraph[Goal | Rewrite]) -> list[str]:
    """What the search never failed on, such as `cond`, has to be added itself."""
    found, searched = fewest_ops(search, stuck, blocked), {op_name(goal.target) for goal in stuck}
    unsearched = (chain[-1] for chain in map(_chain, left) if chain[0] not in searched)
    return sorted({*found, *unsearched}) if found or not stuck else []


def _log_attempts(search: Search, blocked: nx.DiGraph[Goal | Rewrite]) -> None:
    for goal in blocked if logger.isEnabledFor(logging.DEBUG) else ():
        if isinstance(goal, Goal) and not search.takes_wide_floats(goal):
            attempts = dict.fromkeys(_attempts(search, goal, blocked)) or ["it has no rewrite rule"]
            logger.debug("Legalize: cannot lower %s\n  %s", _call(goal), "\n  ".join(attempts))


def _attempts(search: Search, goal: Goal, blocked: nx.DiGraph[Goal | Rewrite]) -> Iterator[str]:
    if not isinstance(goal.target, OpOverload):
        return
    for rewrite in blocked.successors(goal):
        assert isinstance(rewrite, Rewrite)
        calls = (_call(needed) for needed in blocked.successors(rewrite) if isinstance(needed, Goal))
        yield f"`{_name(rewrite.rule)}` is blocked by {next(calls, 'a call that the search gave up on')}"
    yield from (f"`{_name(rule)}` does not apply to these arguments" for rule in goal.inapplicable)
    allowed = search.rules(goal.target)
    if allowed and not (goal.inapplicable or blocked.out_degree(goal)):
        yield "the search gave up before its rules"
    for rule in rules_for(goal.target):
        if rule not in allowed and not rule.for_gradient:
            needs_runtime = rule.values_only and not search.rules.for_runtime
            yield f"`{_name(rule)}` needs {'for_runtime' if needs_runtime else 'approximate'}=True"


def _call(goal: Goal) -> str:
    return op_name(goal.target) + (_signature(goal.request.call, goal.request.result) if goal.request else "")


def _name(rule: Decomposition | None) -> str:
    return getattr(rule, "__name__", type(rule).__name__)
