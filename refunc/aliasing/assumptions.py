"""What the aliasing of some regions rests on, that only the example shows: strides, and sizes other than 1."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing import size_one, strides, view_or_copy
from refunc.aliasing.regions import Region, aliases_of
from refunc.aliasing.storage import Storage
from refunc.aliasing.view_or_copy import Obstacle
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ir.sizes import SYMBOLIC, Int
from refunc.ops import effects, traits
from refunc.ops.traits import Trait

aten = torch.ops.aten
_MOST_EXAMINED = 64  # In one region. Past that, asking whether each choice shows would cost more than the checks.


@dataclass(frozen=True)
class Assumptions:
    """Each holds for the example."""

    strides: dict[Node, Layout] = field(default_factory=dict)  # Of inputs, and of calls whose fake kernels may err.
    offsets: dict[Node, int] = field(default_factory=dict)  # Of inputs, in their storage.
    distances: list[tuple[Node, Node, Int]] = field(default_factory=list)  # From one input to another in its storage.
    not_one: list[tuple[torch.SymInt, Node]] = field(default_factory=list)  # Each with its `squeeze`.
    copies: dict[Node, Sequence[Obstacle]] = field(default_factory=dict)  # Calls that must not become views.


def of_regions(scope: Scope, regions: Sequence[Region], storages: Sequence[Storage], settled: Set[Node]) -> Assumptions:
    """`settled` are the calls whose aliasing at other sizes the graph follows by itself."""
    found = Assumptions()
    deciding = [storage.owner for storage in storages if storage.by_address and storage.writes]
    for node in _choices_that_show(scope, regions):
        deciding.append(node.all_input_nodes[0])
        if node not in settled and (obstacles := view_or_copy.obstacles_to_a_view(scope, node)) is not None:
            found.copies[node] = obstacles
    if deciding:
        _note_strides(scope, deciding, found)
    for storage in storages:
        _note_offset(storage, found)
        if len(storage.roots) > 1:
            _note_shared_inputs(scope, storage, found)
    found.not_one.extend(size_one.squeezed_before_writes(scope, storages))
    return found


def _note_strides(scope: Scope, deciding: Sequence[Node], found: Assumptions) -> None:
    """What the strides of these tensors rest on."""
    strided = view_or_copy.strided_at_size_one(scope)
    found.strides.update({node: scope.layout(node) for node, _ in inputs_behind(scope, deciding)})
    for node in _behind(deciding):
        if node in strided:
            found.copies[node] = strided[node]
        if strides.has_doubtful_strides(node, scope.info) and isinstance(layout := scope.info(node), Layout):
            found.strides[node] = layout


def _choices_that_show(scope: Scope, regions: Sequence[Region]) -> Iterator[Node]:
    unexamined = set(view_or_copy.choices_in(scope))
    for region in regions if unexamined else ():
        choices = [node for node in (*region.nodes, *region.readers) if node in unexamined]
        unexamined.difference_update(choices)
        yield from (n for n in choices if len(choices) > _MOST_EXAMINED or view_or_copy.choice_shows(scope, n))


def _note_offset(storage: Storage, found: Assumptions) -> None:
    offset = storage.roots[0].layout.offset
    if storage.by_offset and storage.writes and storage.owner.op == "placeholder" and isinstance(offset, int):
        found.offsets[storage.owner] = offset


def stride_message(node: Node) -> str:
    if node.op != "placeholder":
        return f"{node} has other strides than its fake value, and they decide which tensors a write reaches: clone it"
    return f"the input {node} must have strides like the example's, as they decide which tensors a write reaches"


def has_checked_strides(node: Node) -> bool:
    checks = node.graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
    return any(stride_message(node) in check.args for check in checks)


def following_inputs(scope: Scope) -> Set[Node]:
    """The nodes whose strides may change with those of the caller's arguments."""
    if following_inputs not in scope.cache:
        found = scope.cache[following_inputs] = set()
        for node in scope.position:
            if node.op == "placeholder":
                if node in scope.inputs and len(scope.inputs[node].layout.long_dims) > 1:
                    found.add(node)
            elif not found.isdisjoint(node.all_input_nodes) and not found.isdisjoint(stride_sources(node)):
                found.add(node)
    return scope.cache[following_inputs]


def stride_sources(node: Node) -> Sequence[Node]:
    formats = leaves((node.args, node.kwargs), torch.memory_format)
    if traits.has(node, Trait.FIXED_STRIDES) or set(formats) - {torch.preserve_format}:
        return ()
    op = _torch.aten_op(node.target)
    if op is not None and effects.signature(op).writes_first:
        return node.all_input_nodes[:1]
    return [operand for operand in node.all_input_nodes if not isinstance(operand.meta.get("val"), SYMBOLIC)]


def _behind(nodes: Sequence[Node]) -> list[Node]:
    """These nodes, and all whose strides theirs follow."""
    found = list(dict.fromkeys(nodes))
    seen = set(found)
    for node in found:
        found += [source for source in stride_sources(node) if source not in seen]
        seen.update(stride_sources(node))
    return found


def inputs_behind(scope: Scope, nodes: Iterable[Node]) -> Iterator[tuple[Node, Node]]:
    """The arguments whose strides those of these nodes follow, each with such a node."""
    seen: set[Node] = set()
    for start in nodes:
        root = aliases_of(scope).locate(start).root
        if root.op == "placeholder" and root in scope.inputs:  # Even one dimension may be non-dense.
            yield root, start
        pending = [start]
        while pending:
            node = pending.pop()
            if node not in seen and node in following_inputs(scope):
                seen.add(node)
                pending += stride_sources(node)
                if node.op == "placeholder":
                    yield node, start


def _note_shared_inputs(scope: Scope, storage: Storage, found: Assumptions) -> None:
    """Inputs that overlap must do so in the same way at another size."""
    first = storage.roots[0]
    if storage.external and not scope.is_subgraph and not all(r.layout.static for r in storage.roots):
        for root in storage.roots:
            if root.node is not None and root.node.op == "placeholder":
                found.strides[root.node] = root.layout
                if root is not first and root.layout.dtype == first.layout.dtype:
                    found.distances.append((storage.owner, root.node, root.layout.offset - first.layout.offset))
