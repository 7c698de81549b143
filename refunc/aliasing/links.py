"""Which storage the results of a node share: certainly, not at all, or unknown.

Stored fake values are not trusted for this: loading a program, or any earlier pass, leaves their
storages out of date. Each op is asked again, by its rule or by running it on fresh fake tensors.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.errors import InputError, brief
from refunc.ir.draft import Value, infos
from refunc.ir.fakes import share_storage
from refunc.ir.layout import Layout, leaves
from refunc.ir.scope import Placement, Scope
from refunc.ops import effects, record, subgraphs
from refunc.ops import view_rules as views
from refunc.ops.effects import Kind
from refunc.ops.step_search import follow
from refunc.ops.subgraphs import Runs
from refunc.ops.view_rules import Step

aten = torch.ops.aten


@dataclass(frozen=True)
class View:
    source: Node
    steps: tuple[Step, ...] = ()
    same_object: bool = False  # Eager returns the argument itself, so `t_` on one changes both.


@dataclass(frozen=True)
class Sibling:
    """A new storage that several results of one node share."""

    placement: Placement


@dataclass(frozen=True)
class Unknown:
    sources: tuple[Node, ...]
    reason: str


Link = View | Sibling | Unknown | None  # None: a storage of its own.


def links(scope: Scope, node: Node) -> Link | list[Link]:
    """A link for the node's result, or one for each of its results."""
    if node.op in ("placeholder", "get_attr", "output"):
        return None
    op = _torch.aten_op(node.target)
    if op is not None and _never_aliases(op):
        return None
    key = links, node
    if key not in scope.cache:
        scope.cache[key] = _links(scope, node, op)
    return scope.cache[key]


def sources(scope: Scope, node: Node) -> list[Node]:
    """The arguments whose storage the node's results may share."""
    if picks_result(scope, node):
        return [node.args[0]]  # type: ignore[list-item]
    found = links(scope, node)
    if found is None:
        return []
    if type(found) is View:
        return [found.source]
    unknown = (source for link in leaves(found, Unknown) for source in link.sources)
    return [*(link.source for link in leaves(found, View)), *unknown]


def picks_result(scope: Scope, node: Node) -> bool:
    """Whether the node takes one tensor, or some, out of several results."""
    if node.target is not operator.getitem or not isinstance(node.args[0], Node):
        return False
    results = scope.info(node.args[0])
    return isinstance(results, list | tuple) and not leaves(node.args[1], Node)


@functools.cache
def _never_aliases(op: OpOverload) -> bool:
    annotated = any(result.alias_info for result in _torch.schema(op).returns)
    return op.namespace == "aten" and not (annotated or op in views.RULES or _torch.is_composite(op))


def _links(scope: Scope, node: Node, op: OpOverload | None) -> Link | list[Link]:
    if op is not None and effects.signature(op).written:
        return _write_links(node, op)
    if "val" not in node.meta and not node.users:
        return None
    if picks_result(scope, node) or not leaves(scope.info(node), Layout):
        return None
    if subgraphs.name_of(node):
        return _subgraph_links(scope, node)
    if op is aten.detach.default and _is_only_handle(scope, node):
        return None
    if op in views.RULES and node.args:
        steps = _primitive_steps(op, scope.infos(node.args), scope.infos(node.kwargs), scope.info(node))
        source: Any = node.args[0]
        return View(source, steps) if isinstance(steps, tuple) else [View(source, each) for each in steps]
    arguments = tuple(each for each in node.all_input_nodes if leaves(scope.info(each), Layout))
    if op is not None and not _torch.is_composite(op):
        declared = any(result.alias_info for result in _torch.schema(op).returns)
        if not declared and not _values_share(node, arguments):
            return None
    if effects.is_transform(node.target):  # vmap and the like wrap and unwrap their tensors.
        return None if _is_only_handle(scope, node) else Unknown(arguments, "it is a torch.func transform")
    if effects.kind_of(node) is Kind.UNKNOWN:
        return Unknown(arguments, "refunc cannot see inside it")
    try:
        return _recorded_links(scope, node, arguments)
    except InputError:
        raise
    except Exception as error:
        return Unknown(arguments, f"it does not run on fake tensors ({brief(error)})")


def _is_only_handle(scope: Scope, node: Node) -> bool:
    """Whether, from here on, only this node sees the storage of its argument, so that it counts as the owner."""

    def op_is(test: Callable[[OpOverload], bool], each: Any) -> bool:
        return (op := _torch.aten_op(getattr(each, "target", None))) is not None and test(op)

    def returns_target(op: OpOverload) -> bool:
        return effects.signature(op).writes_first and not effects.signature(op).metadata

    root: Any = node.args[0]
    while op_is(returns_target, root):
        root = root.args[0]
    if not op_is(_never_aliases, root):
        return False
    handles = [root]
    for user in (user for handle in handles for user in handle.users if user is not node):
        writing = op_is(returns_target, user)
        if scope.position[user] > scope.position[node] or not (writing or op_is(_never_aliases, user)):
            return False
        if writing and user.args[0] in handles:
            handles.append(user)
    return True


def _values_share(node: Node, arguments: tuple[Node, ...]) -> bool:
    results = leaves(node.meta.get("val"), torch.Tensor)
    return any(share_storage(result, each.meta.get("val")) for result in results for each in arguments)


def _write_links(node: Node, op: OpOverload) -> Link | list[Link]:
    named = effects.by_name(op, node.args, node.kwargs)
    results: list[Link] = [
        View(named[name], same_object=True) if name and isinstance(named[name], Node) else None
        for name in effects.signature(op).returns
    ]
    return results[0] if len(results) == 1 else results or None


def _primitive_steps(op: Any, args: Any, kwargs: Any, result: Any) -> tuple[Step, ...] | list[tuple[Step, ...]]:
    parent = args[0]
    if op not in views.RULES:
        start = parent.offset * parent.dtype.itemsize // result.dtype.itemsize
        return (views.Anywhere(result.at(result.size, result.stride, result.offset - start), relative=True),)
    steps = views.RULES[op](parent, result, *args[1:], **kwargs)
    return tuple(steps) if isinstance(result, Layout) else [tuple(each) for each in steps]


def _recorded_links(scope: Scope, node: Node, arguments: tuple[Node, ...]) -> Link | list[Link]:
    recording = record.inspect(scope, node)
    filled = dict(zip(recording.inputs, record.variable_sources(scope, node)))
    owners = collections.Counter(value.owner for value in leaves(recording.result, Value))

    def link(value: Any) -> Link:
        if not isinstance(value, Value) or not isinstance(value.info, Layout):
            return None
        if value.owner not in recording.inputs:
            return Sibling(Placement(value.owner, value.info)) if owners[value.owner] > 1 else None
        source = filled.get(value.owner)
        if source is None:
            return Unknown(arguments, "it returns a view of a tensor that is not one of its arguments")
        return View(source, _steps_from_owner(value), same_object=value is value.owner)

    result = recording.result
    return [link(each) for each in result] if isinstance(result, list | tuple) else link(result)


def _steps_from_owner(value: Value) -> tuple[Step, ...]:
    steps: tuple[Step, ...] = ()
    while value.base is not None:
        call, index = value.args if value.target is operator.getitem else (value, None)
        parent = next(each for each in call.inputs if each.owner is value.owner)
        if call.target in views.RULES:
            own = _primitive_steps(call.target, infos(call.args), infos(call.kwargs), call.info)
            steps = (own if index is None else own[index]) + steps  # type: ignore[operator]
        else:
            steps = _primitive_steps(None, [parent.info], {}, value.info) + steps  # type: ignore[operator]
        value = parent
    return steps


@dataclass(frozen=True)
class Location:
    root: Node
    memory: Any
    steps: tuple[Step, ...]
    start: Layout  # Of the root.
    views: tuple[Node, ...]  # The nodes that take the steps.
    doubts: tuple[Node, ...] = ()  # Other nodes whose storage it may share.

    def placement(self, scope: Scope, fallback: Layout) -> Placement:
        return Placement(self.memory, follow(scope, self.start, self.steps) or fallback)


def locate(scope: Scope, node: Node) -> Location:
    """Follow a tensor's views up to the node that owns its storage."""
    climbed: list[tuple[Node, tuple[Step, ...]]] = []
    while True:
        producer, index = node.args if picks_result(scope, node) else (node, None)
        link = links(scope, producer)  # type: ignore[arg-type]
        if isinstance(link, list):
            link = link[index] if isinstance(index, int) else None
        if not isinstance(link, View):
            break
        if effects.kind_of(producer) is not Kind.WRITER:  # type: ignore[arg-type]
            climbed.append((producer, link.steps))  # type: ignore[arg-type]
        node = link.source
    steps = tuple(step for _, each in reversed(climbed) for step in each)
    path = tuple(view for view, _ in reversed(climbed))
    if node in scope.inputs:
        return Location(node, scope.inputs[node].memory, steps, scope.inputs[node].layout, path)
    if isinstance(link, Sibling):
        return Location(node, (producer, link.placement.memory), steps, link.placement.layout, path)
    doubts = link.sources if isinstance(link, Unknown) else ()
    return Location(node, (producer, index), steps, scope.info(node), path, doubts)


def possible_memories(scope: Scope, node: Node) -> set[Any]:
    memories, pending = set(), [node]
    while pending:
        location = locate(scope, pending.pop())
        if location.memory not in memories:
            memories.add(location.memory)
            pending += location.doubts
    return memories


def users_through_views(scope: Scope, node: Node) -> Iterator[Node]:
    """The users of the node, and of everything that may be a view of it."""
    pending, seen = [node], {node}
    for each in pending:
        for user in each.users:
            yield user
            if user not in seen and each in sources(scope, user):
                seen.add(user)
                pending.append(user)


def escapes(scope: Scope, node: Node) -> bool:
    """Whether the node, or a view of it, is an output or the argument of a write."""
    return any(user.op == "output" or effects.kind_of(user) is Kind.WRITER for user in users_through_views(scope, node))


def inner_scope(scope: Scope, node: Node, body: torch.fx.GraphModule) -> Scope:
    """The scope of a subgraph, in which placeholders alias as the node's operands do."""
    flow = subgraphs.flow_of(node)
    slots = body.graph.find_nodes(op="placeholder")
    own = {
        slot: Placement(slot, Placement.of(val).layout)
        for slot in slots
        if torch.is_tensor(val := slot.meta.get("val"))
    }
    outer = {
        slot: locate(scope, operand).placement(scope, own[slot].layout)
        for slot, operand in list(zip(slots, flow.operands))[flow.carried + flow.mapped :]
        if slot in own and isinstance(operand, Node)
    }
    counts = collections.Counter(placement.memory for placement in outer.values())
    shared = {slot: placement for slot, placement in outer.items() if counts[placement.memory] > 1}
    mode = subgraphs.mode_inside(node, scope.mode_at(node))
    return Scope(body, scope.fakes, mode, own | shared, own if scope.grad_inputs else ())


def inner_scopes(scope: Scope) -> list[Scope]:
    """A scope for each subgraph that the graph runs itself."""
    nodes = subgraphs.higher_order_nodes(scope.module)
    users = {subgraphs.body_of(each): node for node in nodes for each in subgraphs.flow_of(node).bodies}
    return [inner_scope(scope, node, body) for body, node in users.items()]


def _subgraph_links(scope: Scope, node: Node) -> Link | list[Link]:
    if subgraphs.returns_fresh(node):
        return None
    flow = subgraphs.flow_of(node)
    tensors = tuple(each for each in subgraphs.tensor_arguments(node) if leaves(scope.info(each), Layout))
    if flow.runs is Runs.UNKNOWN:
        if flow.bodies and _forward_results_are_new(scope, node):
            return None
        return Unknown(tensors, "refunc has no rule for this higher-order op")
    bodies = flow.bodies[-1:] if flow.runs is Runs.REPEATEDLY else flow.bodies
    per_body = [_result_links(scope, node, subgraphs.body_of(each)) for each in bodies]
    merged: list[Link] = []
    for index, options in enumerate(zip(*per_body)):
        stacked = flow.runs is Runs.REPEATEDLY and index >= flow.carried
        if stacked or all(link is None for link in options):
            merged.append(None)
        elif flow.runs is Runs.ONCE or (flow.runs is Runs.ONE_BRANCH and len(set(options)) == 1):
            merged.append(options[0])
        else:
            merged.append(Unknown(tensors, "whether its result is one of its operands depends on the data"))
    return merged if isinstance(scope.info(node), list | tuple) else merged[0]


def _forward_results_are_new(scope: Scope, node: Node) -> bool:
    """For a custom autograd.Function, whose forward returns its results and then what it saves."""
    if subgraphs.name_of(node) != "autograd_function_apply":
        return False
    inner = inner_scope(scope, node, subgraphs.body_of(subgraphs.flow_of(node).bodies[0]))
    results = [
        each for each in leaves(subgraphs.results_of(inner.module)[0], Node) if isinstance(inner.info(each), Layout)
    ]
    places = [locate(inner, each) for each in results]
    distinct = len({place.memory for place in places}) == len(places)
    return distinct and not any(place.doubts or place.root in inner.inputs for place in places)


def _result_links(scope: Scope, node: Node, body: torch.fx.GraphModule) -> list[Link]:
    inner = inner_scope(scope, node, body)
    operands = dict(zip(body.graph.find_nodes(op="placeholder"), subgraphs.flow_of(node).operands))
    results = subgraphs.results_of(body)
    tensors = [each for each in results if isinstance(each, Node) and isinstance(inner.info(each), Layout)]
    places = {each: locate(inner, each) for each in tensors}
    counts = collections.Counter(places[each].memory for each in tensors)

    def link(result: Any) -> Link:
        if result not in tensors:
            return None
        place = places[result]
        if place.doubts or place.root.op == "get_attr":
            return Unknown(tuple(leaves(list(operands.values()), Node)), "its subgraph may return a view")
        if place.root in operands:
            return View(operands[place.root], place.steps, same_object=not place.steps)
        return Sibling(place.placement(inner, inner.info(result))) if counts[place.memory] > 1 else None

    return [link(result) for result in results]
