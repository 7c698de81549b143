"""The writes that torch's own functionalization gets wrong without an error."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import networkx as nx
import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing.graph import AliasGraph
from refunc.errors import located
from refunc.ir import overlap
from refunc.ir.lattice import Answer
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves
from refunc.ir.sizes import same
from refunc.ops import effects, subgraphs, traits
from refunc.ops.effects import Kind
from refunc.ops.traits import Trait

aten = torch.ops.aten
_OVERLAP = "An operand overlaps the tensor that it writes, and torch reads the old values. Pass a clone."


def faults(aliases: AliasGraph, writes: Sequence[Node]) -> Iterator[tuple[Node, str]]:
    """Each write of a graph of plain ops that torch would get wrong, with the reason."""
    writing = set(writes)
    for component in aliases.components(writes):
        own = sorted(component & writing, key=aliases.scope.position.__getitem__)
        for node in own:
            op = _torch.aten_op(node.target)
            if op is None or not effects.signature(op).metadata:
                found = (_fault(aliases, node, op, target) for target in aliases.written(node))
                yield from ((node, fault) for fault in found if fault)
        for view in filter(_is_undeclared_view, component - writing):
            if write := _write_across(aliases, component, view, own):
                yield write, "torch takes an inactive dropout, or an op such as `lift`, for a copy. Write to a clone."
        if _lie_awkwardly([aliases.scope.inputs[node].layout for node in component if node in aliases.scope.inputs]):
            yield own[0], "torch misplaces inputs that share a storage in this way. Pass the whole tensor."
        if _depends_on_strides(aliases, component, own[0]):
            yield own[0], "torch does not keep the strides that `as_strided` depends on here. Use slices instead."


def doubts(module: GraphModule) -> Iterator[str]:
    """What torch gets right only if a kernel, which nobody can see into, is of the usual kind."""
    for node in module.graph.nodes:
        if any(subgraphs.tensor_arguments(node).count(target) > 1 for target in _written_by_kernel(node)):
            yield (
                f"{located(node)}\n  The kernel takes one tensor twice, and torch lets it write to a copy. The result "
                "is wrong if it reads through one argument what it has written through the other."
            )


def _written_by_kernel(node: Node) -> list[Node]:
    kernel = subgraphs.rule_of(node).kernel if subgraphs.name_of(node) else None
    return kernel.written(node) if kernel else []


def _layout(aliases: AliasGraph, node: Node) -> Layout | None:
    info = aliases.scope.info(node)
    return info if isinstance(info, Layout) and info.opaque is None else None


def _fault(aliases: AliasGraph, node: Node, op: OpOverload | None, target: Node) -> str | None:
    layout = _layout(aliases, target)
    checks = () if layout is None else (_fault_of_view, _fault_of_op, _fault_of_operands)
    return next(filter(None, (check(aliases, node, op, target) for check in checks)), None)


def _fault_of_view(aliases: AliasGraph, node: Node, op: OpOverload | None, target: Node) -> str | None:
    scope, location = aliases.scope, aliases.locate(target)
    if any(effects.packet_of(view) is aten.unfold for view in location.views):
        return "torch zeroes the elements that `unfold` skips. Write to a slice instead."
    passed = filter(None, (_layout(aliases, view) for view in (target, *location.views)))
    if any(map(overlap.may_overlap_itself, passed)):
        return "It writes through elements that overlap, which torch adds up. Write one part at a time."
    if location.root in scope.inputs and any(traits.has(view, Trait.TAKES_STRIDES) for view in location.views):
        given = [placement.layout for placement in scope.inputs.values() if placement.allocation == location.allocation]
        if overlap.within(location.placement(scope, scope.layout(target)).layout, given) is Answer.NO:
            return "torch drops what is written outside an input. Pass in the whole tensor."
    return None


def _fault_of_op(aliases: AliasGraph, node: Node, op: OpOverload | None, target: Node) -> str | None:
    if op is None:
        twice = _written_by_kernel(node).count(target) > 1
        return "torch gives the kernel two copies of that tensor, and keeps one. Pass a clone." if twice else None
    layout, spec = aliases.scope.layout(target), effects.signature(op)
    in_order = layout.is_contiguous or (traits.has(op, Trait.SAMPLES_IN_MEMORY_ORDER) and layout.dense.is_contiguous)
    if spec.random and not in_order:
        return "torch gives a tensor with these strides other random numbers. Fill a contiguous one."
    operands = filter(None, (_layout(aliases, operand) for operand in node.all_input_nodes))
    if spec.outs and "dtype" in spec.names and any(operand.dtype != layout.dtype for operand in operands):
        return "torch computes it in the dtype of the operand, not of `out`. Cast the operand first."
    return None


def _fault_of_operands(aliases: AliasGraph, node: Node, op: OpOverload | None, target: Node) -> str | None:
    layout, allocation = aliases.scope.layout(target), aliases.locate(target).allocation
    in_a_list = any(isinstance(argument, list | tuple) and target in argument for argument in node.args[:1])
    if in_a_list and leaves(node.args, Node).count(target) > 1:
        return _OVERLAP
    for other in node.all_input_nodes:
        if other is not target and (own := _layout(aliases, other)) and aliases.locate(other).allocation == allocation:
            harmless = op and not in_a_list and other not in aliases.written(node) and layout.same_elements(own)
            if not harmless and overlap.may_overlap(layout, own):
                return _OVERLAP
    return None


def _is_undeclared_view(node: Node) -> bool:
    op = _torch.aten_op(node.target)
    return op is not None and op is not aten._unsafe_view.default and not _torch.declares_aliasing(op)


def _write_across(aliases: AliasGraph, component: set[Node], view: Node, writes: Sequence[Node]) -> Node | None:
    """A write on one side of the view that shows on the other."""
    if not aliases.sources(view):
        return None
    position = aliases.scope.position
    below = {view, *nx.descendants(aliases.graph.subgraph(component), view)}
    for near, far in ((below, component - below), (component - below, below)):
        last_use = max((position[user] for node in far for user in node.users if user is not view), default=0)
        if not far.isdisjoint(aliases.scope.inputs):
            last_use = len(position)
        for write in writes:
            if position[view] < position[write] < last_use and not near.isdisjoint(aliases.written(write)):
                return write
    return None


def _depends_on_strides(aliases: AliasGraph, component: set[Node], first_write: Node) -> bool:
    position = aliases.scope.position
    readers = {user for node in component for user in node.users if position[user] > position[first_write]}
    if not any(traits.has(node, Trait.TAKES_STRIDES) for node in component | readers):
        return False
    for node in component:
        layout = _layout(aliases, node)
        if layout and not aliases.sources(node) and not (layout.is_contiguous and same(layout.offset, 0)):
            return True
        if (
            layout
            and not traits.has(node, Trait.TAKES_STRIDES)
            and effects.kind_of(node) is Kind.WRITER
            and not layout.dense.is_contiguous
        ):
            return True
    return False


def _lie_awkwardly(inputs: Sequence[Layout]) -> bool:
    """Whether several inputs share a storage that none of them starts, or one of them is non-dense."""
    return len(inputs) > 1 and not (
        all(layout.is_dense for layout in inputs) and any(same(layout.offset, 0) for layout in inputs)
    )
