"""Giving a node that only reads the cheapest values that it cannot tell from eager's."""

from __future__ import annotations

import functools

from torch.fx import Node

from refunc import _torch
from refunc.aliasing import strides, view_or_copy
from refunc.aliasing.storage import Alias
from refunc.ir import emit
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ir.sizes import same_shape
from refunc.ir.value import Value
from refunc.ops import effects, traits
from refunc.ops.traits import Trait
from refunc.removal.contents import Contents
from refunc.removal.environment import Environment, Held, Reading
from refunc.removal.plan import Binding, Visit


def read(env: Environment, visit: Visit) -> None:
    node, draft = visit.node, env.draft
    if all(map(env.untouched, visit.operands.values())):
        for operand in visit.operands:
            draft.unchanged(operand)
        return
    values = _arguments(env, visit)
    if node in draft.needs_grad and env.written_inputs:
        for operand, value in values.items():
            if type(value) is Value and value.node is not operand and value.layout.is_dense:
                values[operand] = env.safe_to_save(value)
    draft.rewire(node, *_torch.map_nodes((node.args, node.kwargs), lambda operand: values.get(operand, operand)))
    for alias in leaves(visit.results, Alias):
        if alias.node is node and alias.parent is not None and alias.storage in env.followed:
            _keep_view(env, visit, alias, values)


def _keep_view(env: Environment, visit: Visit, alias: Alias, arguments: dict[Node, Held]) -> None:
    """A view that stays where it is holds the right contents until the next write."""
    storage = alias.storage
    viewed = [
        arguments[operand] for operand, bound in visit.operands.items() if getattr(bound, "storage", None) is storage
    ]
    if len(viewed) == 1 and all(root is alias or root.node is not visit.node for root in storage.roots):
        value = env.draft.existing(visit.node)
        if alias.index is not None:
            value = env.draft.item(value, alias.index, alias.picker)
        value.base = leaves(viewed, Value)[0].owner
        env.followed[storage].assume(alias, value)


def _arguments(env: Environment, visit: Visit) -> dict[Node, Held]:
    node, packet = visit.node, effects.packet_of(visit.node)

    def each_by(how: Reading) -> dict[Node, Held]:
        return {operand: env.value(operand, bound, how) for operand, bound in visit.operands.items()}

    if traits.has(node, Trait.READS_STORAGE):
        return each_by(functools.partial(Contents.read_exactly, with_storage=True))
    if traits.has(node, Trait.READS_SHAPE_ONLY) and len(visit.operands) == 1 and node.args[0] in visit.operands:
        return each_by(_read_shape)
    if packet is None or _may_become_a_view(env.scope, node):
        return each_by(Contents.read_with_strides)
    values = each_by(Contents.read)
    changed = {operand: value for operand, value in values.items() if not _fits(value, visit.operands[operand])}
    return values if not changed or _tolerates(env.scope, node, changed) else each_by(_read_for_kernel)


def _may_become_a_view(scope: Scope, node: Node) -> bool:
    """A `reshape` that copies here may be a view at size 1, and then shows its argument's strides."""
    return node in view_or_copy.choices_in(scope) and view_or_copy.obstacles_to_a_view(scope, node) is not None


def _tolerates(scope: Scope, node: Node, changed: dict[Node, Held]) -> bool:
    values = {operand: value for operand, value in changed.items() if type(value) is Value}
    if len(values) < len(changed):
        return False
    op = _torch.aten_op(node.target)
    makers = (value.owner.target for value in values.values() if value.unsure)
    if op is not None and _torch.is_composite(op) and any(traits.has(m, Trait.FAKE_STRIDES_DIFFER) for m in makers):
        return False  # Lowering it picks its views by the fake strides.
    options = {operand: _possible_layouts(value) for operand, value in values.items()}
    turns = range(max(map(len, options.values())))
    return all(strides.tolerates(scope, node, {n: o[i % len(o)] for n, o in options.items()}) for i in turns)


def _possible_layouts(value: Value) -> list[Layout]:
    layout = value.layout
    return [layout, layout.contiguous, layout.packed(range(layout.rank)[::-1])] if value.unsure else [layout]


def _fits(value: Held, binding: Binding) -> bool:
    if type(binding) is not Alias or type(value) is not Value:
        return all(map(_fits, leaves(value, Value), leaves(binding, Alias))) if isinstance(value, list) else True
    info = value.layout
    wanted = binding.layout
    return not value.unsure and (
        info is wanted or (info.bits == wanted.bits and same_shape(info.stride, wanted.stride))
    )


def _read_shape(contents: Contents, alias: Alias) -> Value:
    if alias.parent is not None and not contents.root.edits and _fits(value := contents.read(alias), alias):
        return value
    value = contents.template(alias)
    return value if emit.has_strides(value, alias.layout) else contents.read_exactly(alias)


def _read_for_kernel(contents: Contents, alias: Alias) -> Value:
    value = contents.read(alias)
    if not emit.has_strides(value, alias.layout):
        return contents.read_exactly(alias)
    # The strides of short dimensions decide whether a tensor counts as channels-last.
    ambiguous = alias.layout.rank in (4, 5) and alias.layout.is_dense and not _fits(value, alias)
    return emit.copy(contents.draft, value, alias.layout) if ambiguous else value
