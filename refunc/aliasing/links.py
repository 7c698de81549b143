"""The links of one call: which storage each result shares, certainly, not at all, or unknown.

Stored fake values are not trusted for this: loading a program, or any earlier pass, leaves their
storages out of date. Each op is asked again, by its rule or by running it on fresh fake tensors.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing.views import View
from refunc.errors import FakeRunError, Unsupported
from refunc.ir.fakes import share_storage
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves
from refunc.ir.scope import Placement, Scope
from refunc.ir.value import Value, swapped
from refunc.ops import effects, record, traits, view_rules
from refunc.ops.effects import Kind
from refunc.ops.higher_order.rules import rule_for
from refunc.ops.steps import Anywhere, Step
from refunc.ops.traits import Trait

aten = torch.ops.aten


@dataclass(frozen=True)
class Sibling:
    """A new storage that several results of one node share."""

    placement: Placement


@dataclass(frozen=True)
class Unknown:
    sources: tuple[Node, ...]
    reason: str


Link: TypeAlias = View | Sibling | Unknown
Slot: TypeAlias = int | None  # Which of a node's results. None is the only one, or all of them.


@dataclass(frozen=True, slots=True)
class Sharing:
    """What one call does to storages. A result that has no link has a storage of its own."""

    links: Mapping[Slot, Link] = field(default_factory=dict)
    written: Sequence[Node] = ()
    adopted: Sequence[Node] = ()  # Arguments whose storage the written tensor takes, as by `set_`.


NOTHING_SHARED = Sharing()


def of_call(scope: Scope, node: Node) -> Sharing:
    """For any node but a higher-order op."""
    op = _torch.aten_op(node.target)
    if not node.op.startswith("call") or (op is not None and _is_inert(op)):
        return NOTHING_SHARED
    if op is not None and node.args and _returns_target(op) and isinstance(target := node.args[0], Node):
        return Sharing({None: View(target, same_object=True)}, (target,))
    written = effects.written_nodes(node, op) if op is not None else ()
    adopted = leaves(node.args[1:2], Node) if op is aten.set_.source_Tensor else ()
    return Sharing(by_slot(_links(scope, node, op)), written, adopted)


def by_slot(found: Link | list[Link | None] | None) -> dict[Slot, Link]:
    if isinstance(found, list):
        return {index: link for index, link in enumerate(found) if link is not None}
    return {} if found is None else {None: found}


@functools.cache
def _returns_target(op: OpOverload) -> bool:
    """Like most writes: it changes the data of its first argument alone, and returns it."""
    spec = effects.signature(op)
    return spec.writes_first and spec.returns == spec.written and not spec.metadata


@functools.cache
def _is_inert(op: OpOverload) -> bool:
    return _never_aliases(op) and not effects.signature(op).written and not effects.signature(op).hidden


def picked(scope: Scope, node: Node) -> tuple[Node, int | slice] | None:
    """For a node that takes one tensor, or some, out of several results: their node, and which."""
    if node.target is not operator.getitem:
        return None
    results, index = node.args
    if isinstance(results, Node) and isinstance(index, int | slice) and not leaves(index, Node):
        return (results, index) if isinstance(scope.info(results), list | tuple) else None
    return None


@functools.cache
def _never_aliases(op: OpOverload) -> bool:
    if traits.has(op, Trait.NEW_RESULT):
        return True
    annotated = any(result.alias_info for result in _torch.schema(op).returns)
    annotated |= effects.signature(op).hides_view
    return op.namespace == "aten" and not (annotated or op in view_rules.RULES or _torch.is_composite(op))


def _links(scope: Scope, node: Node, op: OpOverload | None) -> Link | list[Link | None] | None:
    if op is not None and effects.signature(op).written:
        return _write_links(node, op)
    if _owns_its_results(scope, node, op):
        return None
    if op in view_rules.RULES and node.args:
        return _links_by_rule(scope, node, op)
    arguments = tuple(operand for operand in node.all_input_nodes if leaves(scope.info(operand), Layout))
    if op is not None and effects.signature(op).hides_view:
        doubt = Unknown(arguments, "it may return a view, though its schema does not say so")
        return doubt if effects.may_return_view(scope, node, op) else None
    if op is not None and not (
        _torch.is_composite(op) or _torch.declares_aliasing(op) or _values_share(node, arguments)
    ):
        return None
    return _links_by_running(scope, node, arguments)


def _links_by_rule(scope: Scope, node: Node, op: object) -> Link | list[Link | None] | None:
    every = _steps_by_rule(op, scope.infos(node.args), scope.infos(node.kwargs), scope.info(node))
    views: list[Link | None] = [View(node.all_input_nodes[0], steps) for steps in every]
    return views[0] if isinstance(scope.info(node), Layout) else views


def _owns_its_results(scope: Scope, node: Node, op: OpOverload | None) -> bool:
    if (op is not None and _never_aliases(op)) or ("val" not in node.meta and not node.users):
        return True
    if picked(scope, node) or not leaves(scope.info(node), Layout):
        return True
    return _is_only_pick_by_name(node) or (op is aten.detach.default and _is_only_handle(scope, node))


def _links_by_running(scope: Scope, node: Node, arguments: tuple[Node, ...]) -> Link | list[Link | None] | None:
    if effects.is_transform(node.target):  # vmap and the like wrap and unwrap their tensors.
        return None if _is_only_handle(scope, node) else Unknown(arguments, "it is a torch.func transform")
    if effects.kind_of(node) is Kind.UNKNOWN:
        return Unknown(arguments, "refunc cannot see inside it")
    try:
        return _recorded_links(scope, node, arguments)
    except (FakeRunError, Unsupported) as error:
        return Unknown(arguments, f"it does not run on fake tensors ({error})")


def _is_only_pick_by_name(node: Node) -> bool:
    """Whether it alone takes a new tensor out of a dict, as a Triton kernel's functional form returns one."""
    if node.target is not operator.getitem or not isinstance(node.args[1], str):
        return False
    results = node.all_input_nodes[0]
    rule = rule_for(results.target)
    is_new = rule is not None and rule.returns is not None and rule.returns(results) == ()
    return is_new and all(
        user is node or (user.target is node.target and user.args != node.args) for user in results.users
    )


def _is_only_handle(scope: Scope, node: Node) -> bool:
    """Whether the node owns its argument's storage, as in `x.sin().detach()`, where nothing else reads it later."""

    def returns_target(call: Node) -> bool:
        return (op := _torch.aten_op(call.target)) is not None and _returns_target(op)

    def is_new(call: Node) -> bool:
        return (op := _torch.aten_op(call.target)) is not None and _never_aliases(op)

    root = node.args[0]
    while isinstance(root, Node) and returns_target(root):
        root = root.args[0]
    if not isinstance(root, Node) or not is_new(root):
        return False
    handles = [root]
    for user in (user for handle in handles for user in handle.users if user is not node):
        if scope.position[user] > scope.position[node] or not (returns_target(user) or is_new(user)):
            return False
        if returns_target(user) and user.args[0] in handles:
            handles.append(user)
    return True


def _values_share(node: Node, arguments: tuple[Node, ...]) -> bool:
    results = leaves(node.meta.get("val"), torch.Tensor)
    return any(share_storage(result, argument.meta.get("val")) for result in results for argument in arguments)


def _write_links(node: Node, op: OpOverload) -> Link | list[Link | None] | None:
    named = effects.by_name(op, node.args, node.kwargs)
    returned = (named.get(name or "") for name in effects.signature(op).returns)
    results: list[Link | None] = [
        View(argument, same_object=True) if isinstance(argument, Node) else None for argument in returned
    ]
    return results[0] if len(results) == 1 else results or None


def _steps_by_rule(
    op: object, args: Sequence[Info], kwargs: Mapping[str, Info], result: Info
) -> list[tuple[Step, ...]]:
    """The steps to each result."""
    steps = view_rules.RULES[op](args[0], result, *args[1:], **kwargs)
    return [tuple(leaves(to_result, Step)) for to_result in ([steps] if isinstance(result, Layout) else steps)]


def _recorded_links(scope: Scope, node: Node, arguments: tuple[Node, ...]) -> Link | list[Link | None] | None:
    recording = record.inspect(scope, node)
    filled = dict(zip(recording.inputs, record.variable_sources(scope, node)))
    owners = collections.Counter(value.owner for value in leaves(recording.result, Value))
    by_call: dict[Value, list[tuple[Step, ...]]] = {}  # A split's rule runs once, and not for each of its results.

    def link(value: object) -> Link | None:
        if not isinstance(value, Value) or not isinstance(value.info, Layout):
            return None
        if value.owner not in recording.inputs:
            return Sibling(Placement(value.owner, value.info)) if owners[value.owner] > 1 else None
        source = filled.get(value.owner)
        if source is None:
            return Unknown(arguments, "it returns a view of a tensor that is not one of its arguments")
        return View(source, _steps_from_owner(value, by_call), same_object=value is value.owner)

    result = recording.result
    return [link(part) for part in result] if isinstance(result, list | tuple) else link(result)


def _steps_from_owner(value: Value, by_call: dict[Value, list[tuple[Step, ...]]]) -> tuple[Step, ...]:
    steps: tuple[Step, ...] = ()
    while value.base is not None:
        call, index = (value.inputs[0], leaves(value.args, int)[0]) if value.target is operator.getitem else (value, 0)
        parent = next(operand for operand in call.inputs if operand.owner is value.owner)
        if call.target in view_rules.RULES:
            if call not in by_call:
                args, kwargs = swapped((call.args, call.kwargs), "info")
                by_call[call] = _steps_by_rule(call.target, args, kwargs, call.info)
            steps = by_call[call][index] + steps
        else:
            own = value.layout
            start = parent.layout.offset * parent.layout.dtype.itemsize // own.dtype.itemsize
            steps = (Anywhere(own.at(own.size, own.stride, own.offset - start), relative=True), *steps)
        value = parent
    return steps
