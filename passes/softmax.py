"""Plain softmax for backends that lack the ops of the safe one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from refunc import _torch
from refunc.decompose.engine import Engine
from refunc.decompose.policy import Composites, Policy
from refunc.driver.workspace import Workspace
from refunc.ir.nested import leaves
from refunc.ir.sizes import same_shape
from refunc.ops import effects, subgraphs
from refunc.ops.dead_code import eliminate_dead_code

from .base import GraphPass, Subject, on_copy

aten = torch.ops.aten


class ReplaceSafeSoftmax(GraphPass):
    """Replace `_safe_softmax`, and its expanded eq / logical_not / any / where form, by a plain softmax.

    This changes results: a fully masked row becomes NaN, where the safe softmax gives zeros.
    """

    def call(self, graph: Subject) -> PassResult:
        return on_copy(graph, _replace)


def _plain(tensor: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    return aten._softmax(tensor.to(dtype or tensor.dtype), dim, False)


def _replace(space: Workspace) -> bool:
    replaced = Engine(Policy({aten._safe_softmax.default: _plain}, Composites.DECOMPOSED)).apply_table(
        space.with_values().scope()
    )
    unguarded = [_remove_guards(module) for module in subgraphs.all_modules(space.module)]
    return replaced or any(unguarded)


def _remove_guards(module: GraphModule) -> bool:
    spare: set[Node] = set()
    for node in module.graph.nodes:
        if found := _match(node):
            softmax, guard = found
            node.replace_all_uses_with(softmax)
            spare.update((node, *guard))
    return eliminate_dead_code(module.graph, spare)


def _call(node: object, *packets: object) -> dict[str, Any]:
    """The node's arguments by name, or nothing if it calls none of these ops."""
    op = _torch.aten_op(getattr(node, "target", None))
    if not isinstance(node, Node) or op is None or op.overloadpacket not in packets:
        return {}
    return dict(effects.signature(op).defaults) | effects.by_name(op, node.args, node.kwargs)


def _match(node: Node) -> tuple[Node, list[Node]] | None:
    """For where(whole row is -inf, 0, softmax): the softmax, and the nodes of the guard, users first."""
    where = _call(node, aten.where)
    softmax = _call(where.get("other"), aten._softmax, aten.softmax)
    if not softmax or not _is_zero(where["self"]) or not set(where["other"].users) <= {node, where["self"]}:
        return None
    rows, guard = _row_test(where["condition"])
    test = _call(guard[-1], aten.eq) or _call(guard[-1], aten.isneginf)
    if not test or not rows.get("keepdim") or _number(test.get("other", -math.inf)) != -math.inf:
        return None
    same_input = test["self"] in (softmax["self"], *_uncast(softmax["self"]))
    if not same_input or not _is_only_dim(rows["dim"], softmax["dim"], max(1, node.meta["val"].dim())):
        return None
    guarded, plain = node.meta["val"], where["other"].meta["val"]
    if guarded.dtype != plain.dtype or not same_shape(guarded.shape, plain.shape):
        return None
    return where["other"], [part for part in (where["self"], *guard, test.get("other")) if isinstance(part, Node)]


def _is_only_dim(reduced: int | Sequence[int] | None, wanted: int, rank: int) -> bool:
    return [dim % rank for dim in leaves(reduced, int)] == [wanted % rank]


def _row_test(condition: Node) -> tuple[dict[str, Any], list[Any]]:
    """For all(...) or not any(not ...): the reduction's arguments, and the nodes down to the test of an element."""
    if rows := _call(condition, aten.all):
        return rows, [condition, rows["self"]]
    reduction = _call(condition, aten.logical_not).get("self")
    rows = _call(reduction, aten.any)
    return rows, [condition, reduction, rows.get("self"), _call(rows.get("self"), aten.logical_not).get("self")]


def _uncast(node: Node) -> tuple[object, ...]:
    op = _torch.aten_op(node.target)
    return node.args[:1] if op is not None and op.overloadpacket.__name__ in ("_to_copy", "_to_dim_order_copy") else ()


def _number(value: object) -> object:
    """The one number that a scalar, or a constant-filled tensor, holds."""
    if _call(value, aten.zeros_like):
        return 0
    filled = _call(value, aten.full_like, aten.full, aten.scalar_tensor)
    return filled.get("fill_value", filled.get("s")) if filled else value


def _is_zero(value: object) -> bool:
    return isinstance(number := _number(value), int | float) and number == 0
