"""What a graph's own constants show before it is narrowed: an integer that overflows, or a sentinel that is a value."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.fx import Node

from refunc import _torch
from refunc.errors import DecompositionError, Unsupported, located
from refunc.ir.layout import Layout, described
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.legalize import ranges
from refunc.legalize.calls import packets
from refunc.legalize.narrow_call import Dtypes, value_names
from refunc.legalize.weights import Weights
from refunc.ops import effects, subgraphs

_MOST_ELEMENTS = 1 << 16  # Of a tensor that is worked out. `ranges.Bounds` answers for larger and dynamic ones.
_UNDEFINED = packets("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_PASS_ON = ranges.FILLS | packets(
    "_to_copy to clone contiguous reshape cat stack repeat flip roll tril triu index index_select gather index_put "
    "slice_scatter select_scatter lift_fresh_copy"
)
_ARITHMETIC = packets("add sub rsub mul div floor_divide remainder fmod neg pow sum cumsum prod")


def check_constants(scope: Scope, dtypes: Dtypes, weights: Weights) -> None:
    """For a functional graph that is still wide."""
    written = set(weights.written.values())
    constants = {slot: tensor for slot, tensor in weights.tensors.items() if slot not in written}
    attributes = (node for node in scope.graph.find_nodes(op="get_attr") if node in scope.inputs)
    constants |= {node: scope.attribute(node) for node in attributes}
    with _torch.isolated():
        _check_integers(scope, dtypes, constants)
        _check_sentinels(scope, dtypes, constants, weights)


def _wide_dtype(node: Node, dtypes: Dtypes) -> torch.dtype | None:
    dtype = getattr(node.meta.get("val"), "dtype", None)
    return dtype if dtype in dtypes else None


def _check_integers(scope: Scope, dtypes: Dtypes, constants: Mapping[Node, Tensor]) -> None:
    if all(wide.is_floating_point for wide in dtypes):
        return
    known: dict[Node, object] = {
        node: tensor.detach()
        for node, tensor in constants.items()
        if _is_small(node) and _torch.holds_plain_data(tensor) and not isinstance(tensor, torch.nn.Parameter)
    }
    for node in scope.graph.nodes:
        if not (_can_compute(node) and all(operand in known for operand in node.all_input_nodes)):
            continue
        args, kwargs = _torch.map_nodes((node.args, node.kwargs), known.__getitem__)
        try:
            known[node] = value = node.target(*args, **kwargs)
        except (RuntimeError, IndexError):  # The result fails in the same way.
            continue
        if (wide := _wide_dtype(node, dtypes)) is None or wide.is_floating_point:
            continue
        if not all(operand.isfinite().all() for operand in leaves(args, Tensor)):
            del known[node]  # Eager leaves that cast open, and a model such as T5 then selects other elements.
        else:
            try:
                ranges.fitted_tensor(value, dtypes[wide])
            except Unsupported as reason:
                raise DecompositionError(f"cannot narrow {located(node)}\n  {reason}") from None


def _can_compute(node: Node) -> bool:
    op = node.target
    if not isinstance(op, _torch.OpOverload):
        return op is operator.getitem
    is_defined = op.overloadpacket not in _UNDEFINED and not effects.is_random(op, node.args, node.kwargs)
    return op.namespace == "aten" and is_defined and not effects.signature(op).written and _is_small(node)


def _is_small(node: Node) -> bool:
    parts = leaves(described(node.meta.get("val")), Layout)
    return bool(parts) and all(
        part.static and part.device.type == "cpu" and part.numel <= _MOST_ELEMENTS for part in parts
    )


def _check_sentinels(scope: Scope, dtypes: Dtypes, constants: Mapping[Node, Tensor], weights: Weights) -> None:
    """The narrow limit masks and loses comparisons as the wide one does. As a result or a term it is another number."""
    seen: set[Node] = set()
    for start, use in _exact_uses(scope, dtypes, weights):
        pending = [start]
        while pending:
            if (node := pending.pop()) in seen or (wide := _wide_dtype(node, dtypes)) is None:
                continue
            seen.add(node)
            op = _torch.aten_op(node.target)
            if (number := _misfit(node, constants.get(node), dtypes[wide])) is not None:
                raise DecompositionError(
                    f"cannot narrow {located(node)}\n  The number {number} does not fit {dtypes[wide]}, and {use}, "
                    f"where the limit of that dtype cannot stand for it. Leave {wide} out of `narrow`, or use a number "
                    "that fits."
                )
            if node.target is operator.getitem or (op and (op.is_view or op.overloadpacket in _PASS_ON)):
                pending += node.all_input_nodes


def _exact_uses(scope: Scope, dtypes: Dtypes, weights: Weights) -> Iterator[tuple[Node, str]]:
    results = [
        result for place, result in enumerate(subgraphs.results_of(scope.module)) if place not in weights.written
    ]
    yield from ((node, "reaches an output") for node in leaves(results, Node))
    for node in scope.graph.nodes:
        op, wide = _torch.aten_op(node.target), _wide_dtype(node, dtypes)
        if op and wide and not wide.is_floating_point and op.overloadpacket in _ARITHMETIC:
            yield from ((operand, f"`{node.name}` computes with it") for operand in node.all_input_nodes)


def _misfit(node: Node, constant: Tensor | None, narrow: torch.dtype) -> float | None:
    op, bounds = _torch.aten_op(node.target), ranges.limits(narrow)
    if constant is not None:
        return next(iter(ranges.misfits(constant.detach(), narrow)[:1].tolist()), None)
    if op is None or op.overloadpacket not in ranges.FILLS:
        return None
    numbers = leaves(list(map(effects.by_name(op, node.args, node.kwargs).get, value_names(op))), (int, float))
    return next((n for n in numbers if math.isfinite(n) and not bounds.min <= n <= bounds.max), None)
