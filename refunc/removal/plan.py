"""From the alias graph to plain data: which alias each node sees, and which it writes.

Nothing is edited here. A node's meaning can change on the way (`t_`, `resize_`), so the plan
records, for each visit, what its arguments are at that moment.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing import hazards, links
from refunc.aliasing.links import Link, Sibling, Slot, Unknown, View
from refunc.aliasing.regions import Region, aliases_of
from refunc.aliasing.storage import Alias, NeedsFlatBase, StaleValues, Storage, Storages
from refunc.errors import Unsupported, located, refusal
from refunc.ir import overlap
from refunc.ir.draft import Draft
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope
from refunc.ops import effects, view_rules
from refunc.ops.steps import Anywhere
from refunc.removal.resized_outs import resized_outs

aten = torch.ops.aten


@dataclass(frozen=True, slots=True)
class Result:
    """A result of a write that is not a tensor."""

    write: Node
    index: int


@dataclass(slots=True)
class Visit:
    """A node whose arguments may have to change. Each binding is an Alias, a Result, or a list of them."""

    node: Node
    operands: dict[Node, Any]
    results: Any = None  # For a write, and for a view that has to stay where it is.
    writes: bool = False
    targets: dict[Node, Alias] = field(default_factory=dict)  # Where the data goes, by invertible steps.
    moved: tuple[Storage, ...] = ()  # Storages in which some tensor changes its metadata.
    in_turn: bool = False


@dataclass(frozen=True)
class Plan:
    visits: list[Visit]
    storages: list[Storage]
    views: set[Node]  # Nodes that only take a view.
    aliases: dict[Node, Any]  # What each node stands for at the end.
    reshaped_inputs: dict[Node, Node]  # Inputs left with other metadata, and the write to blame.


class _Tensor:
    """A tensor object of the eager program. Several nodes can be the same object."""

    __slots__ = ("alias", "moved_by")

    def __init__(self, alias: Alias) -> None:
        self.alias = alias
        self.moved_by: Node | None = None


def _binding(held: Any) -> Any:
    if type(held) is _Tensor:
        return held.alias
    return mapped(lambda leaf: leaf.alias if type(leaf) is _Tensor else leaf, held)


def make_plan(scope: Scope, regions: Sequence[Region]) -> Plan:
    flat_lengths: dict[Any, Any] = {}
    while True:
        try:
            return _Planner(scope, regions, Storages(scope, flat_lengths)).run()
        except NeedsFlatBase as need:
            flat_lengths[need.key] = need.length


class _Planner:
    def __init__(self, scope: Scope, regions: Sequence[Region], storages: Storages) -> None:
        self.scope, self.storages = scope, storages
        self.members = {n for r in regions for n in r.nodes}
        self.writing = {n for r in regions for n in r.writes}
        self.readers = {n for r in regions for n in r.readers}
        self.scratch = Draft(scope)  # For asking what a call gives. It is never committed.
        self.held: dict[Node, Any] = {}
        self.visits: list[Visit] = []
        self.views: set[Node] = set()
        self.writes: set[Node] = set()
        self.same_objects: dict[_Tensor, list[_Tensor]] = {}  # A no-op `contiguous` returns its argument.

    def run(self) -> Plan:
        inputs = self._define_inputs()
        for node in sorted(self.members | self.readers, key=self.scope.position.__getitem__):
            if node in self.held:
                continue
            operands = {each: _binding(self.held[each]) for each in node.all_input_nodes if each in self.held}
            try:
                if node in self.writing:
                    self._write(node, operands)
                elif node in self.members:
                    self._member(node, operands)
                else:
                    self.visits.append(Visit(node, operands))
            except Unsupported as reason:
                raise refusal(node, reason) from None
        reshaped = {}
        for node, first in inputs.items():
            last, write = self.held[node].alias, self.held[node].moved_by
            if write and not (last.storage is first.storage and last.layout.same_elements(first.layout)):
                reshaped[node] = write
        aliases = {node: _binding(held) for node, held in self.held.items()}
        return Plan(self.visits, self.storages.all, self.views, aliases, reshaped)

    def _define_inputs(self) -> dict[Node, Alias]:
        groups: dict[Hashable, list[Node]] = collections.defaultdict(list)
        for node, placement in self.scope.inputs.items():
            if node in self.members:
                groups[placement.allocation].append(node)
        defined: dict[Node, Alias] = {}
        for nodes in groups.values():
            try:
                roots = self.storages.create([(node, None, self.scope.inputs[node].layout) for node in nodes])
            except Unsupported as reason:
                raise refusal(nodes[0], reason) from None
            defined.update(zip(nodes, roots))
        objects: dict[Hashable, _Tensor] = {}
        for node, root in defined.items():
            self.held[node] = objects.setdefault((node.op, node.target), _Tensor(root))
        return defined

    def _member(self, node: Node, operands: dict[Node, Any]) -> None:
        if links.picked(self.scope, node):
            self._pick(node)
            return
        found = aliases_of(self.scope).links(node)
        views = leaves(found, View)
        only_views = views and len(views) == (1 if None in found else len(self.scope.parts(node)))
        is_view = bool(only_views) and effects.kind_of(node) is not effects.Kind.HIGHER_ORDER
        movable = is_view and len(operands) == 1
        self.held[node] = self._results(node, found, movable)
        if is_view:
            self.views.add(node)
        if operands and not movable:
            self.visits.append(Visit(node, operands, _binding(self.held[node]) if views else None))

    def _pick(self, node: Node) -> None:
        results: Any = node.args[0]
        held = self.held[node] = self.held[results][node.args[1]]
        if type(held) is _Tensor and held.alias.node is results and held.alias.picker is None:
            held.alias.picker = node
        is_root = type(held) is _Tensor and held.alias in held.alias.storage.roots
        if results in self.writes or results in self.views or not (is_root or held is None):
            self.views.add(node)

    def _results(self, node: Node, found: Mapping[Slot, Link], movable: bool) -> Any:
        info = self.scope.info(node)
        if not isinstance(info, list | tuple):
            return self._result(node, None, info, found.get(None), movable)
        each_link = [found.get(index) or found.get(None) for index in range(len(info))]
        siblings: dict[Hashable, list[tuple[Node, int, Layout]]] = collections.defaultdict(list)
        held: list[Any] = []
        for index, (each, link) in enumerate(zip(info, each_link)):
            if isinstance(link, Sibling):
                siblings[link.placement.allocation].append((node, index, link.placement.layout))
            held.append(None if isinstance(link, Sibling) else self._result(node, index, each, link, movable))
        for group in siblings.values():
            for root in self.storages.create(group):
                held[root.index] = _Tensor(root)  # type: ignore[index]
        return held

    def _result(self, node: Node, index: int | None, info: Any, link: Link | None, movable: bool) -> Any:
        if isinstance(link, View):
            source = self.held[link.source]
            if link.same_object and node in self.writes:
                return source
            alias = self.storages.extend(source.alias, link.steps)
            alias.node, alias.index = node, index
            alias.source = source.alias if movable else None
            tensor = _Tensor(alias)
            if link.same_object:
                if not alias.layout.example.same_strides(info.example) and not source.moved_by:
                    raise StaleValues
                self.same_objects.setdefault(source, [source]).append(tensor)
                self.same_objects[tensor] = self.same_objects[source]
            return tensor
        if isinstance(info, list | tuple) and leaves(info, Layout):
            raise Unsupported("It returns nested lists of tensors. Return them flat.")
        if not isinstance(info, Layout):
            return Result(node, index or 0) if node in self.writes else None
        (root,) = self.storages.create([(node, index, info)])
        if isinstance(link, Unknown):
            doubt = f"The tensor written may have other aliases, through {located(node)}\n  {link.reason}."
            for alias in [root, *leaves([_binding(self.held[each]) for each in link.sources], Alias)]:
                alias.storage.doubt = doubt
        return _Tensor(root)

    def _write(self, node: Node, operands: dict[Node, Any]) -> None:
        self.writes.add(node)
        visit = Visit(node, operands, writes=True)
        self.visits.append(visit)
        op = _torch.aten_op(node.target)
        targets = aliases_of(self.scope).written(node)
        if any(type(self.held[target]) is not _Tensor for target in targets):
            raise Unsupported("It writes to a whole list that another call returned. Pass the tensors one by one.")
        if op is not None and effects.signature(op).metadata:
            self._change_metadata(visit, op, targets[0])
            targets = []
        elif op is not None and effects.signature(op).outs:
            self._resize_outs(visit, op)
        for target in targets:
            visit.targets[target] = self._writable(self.held[target].alias)
        if self.scope.mode_at(node).transforms:
            hazards.check_under_transform(op, visit.targets.values())
        if op is not None and targets:
            visit.in_turn = self._check_hazards(visit, op)
        found = aliases_of(self.scope).links(node)
        self.held[node] = self._results(node, found, movable=False)
        visit.results = _binding(self.held[node])
        for alias in visit.targets.values():
            if alias.storage.doubt:
                raise Unsupported(f"{alias.storage.doubt} Write to a clone.")

    def _writable(self, alias: Alias) -> Alias:
        storage = alias.storage
        if alias.layout.opaque is not None:
            raise Unsupported("It writes to a sparse, nested or quantized tensor. Use the out-of-place op.")
        storage.writes += 1
        for root in storage.roots:
            if len(storage.roots) == 1 or overlap.may_overlap(root.layout, alias.layout):
                storage.written[root] = None
        return self.storages.place(storage, alias.layout, alias.detached) if alias.repeats else alias

    def _check_hazards(self, visit: Visit, op: OpOverload) -> bool:
        node = visit.node
        seen = leaves(node.args, Node) + leaves(node.kwargs, Node)
        storages = [alias.storage for alias in leaves(list(map(visit.operands.get, seen)), Alias)]
        if len(set(storages)) == len(storages) and all(alias.layout.is_dense for alias in visit.targets.values()):
            return False
        named = effects.by_name(op, node.args, node.kwargs)
        written = effects.written_names(op, named)
        uses, one_value = [], True
        for name, argument in named.items():
            for position, each in enumerate(leaves(argument, Node)):
                listed = position if each is not argument else None
                aliases = [self.held[each].alias] if name in written else leaves(visit.operands.get(each), Alias)
                uses += [hazards.Use(alias, name, listed, name in written) for alias in aliases]
                info = self.scope.info(each)
                one_value &= name in written or not isinstance(info, Layout) or info.example.span <= 1
        return hazards.check(op, uses, one_value)

    def _move(self, visit: Visit, target: Node, alias: Alias) -> None:
        tensor = self.held[target]
        visit.moved += (tensor.alias.storage, alias.storage)
        for each in self.same_objects.get(tensor, [tensor]):
            each.alias, each.moved_by = alias, visit.node

    def _change_metadata(self, visit: Visit, op: OpOverload, target: Node) -> None:
        node, alias = visit.node, self.held[target].alias
        if op is aten.set_.source_Tensor:
            moved = self.held[node.all_input_nodes[-1]].alias
        elif op is aten.detach_.default and _is_literal(alias):
            moved = alias
        elif op in view_rules.RULES:
            args, kwargs = self.scope.infos((node.args[1:], node.kwargs))
            steps = view_rules.RULES[op](alias.layout, self.scope.info(node), *args, **kwargs)
            moved = self.storages.extend(alias, steps, growing=op.overloadpacket in (aten.resize_, aten.resize_as_))
        else:
            raise Unsupported("It changes a tensor's storage in a way that no view can express. Use a new tensor.")
        self._move(visit, target, moved)

    def _resize_outs(self, visit: Visit, op: OpOverload) -> None:
        resized = resized_outs(self.scratch, visit.node, op, visit.operands)
        for index, (target, layout) in enumerate(resized.items()):
            alias = self.held[target].alias
            storage = alias.storage
            if storage.base.layout.empty or (not storage.viewed and len(storage.roots) == 1):
                (moved,) = self.storages.create([(visit.node, index, layout)])
            else:
                moved = self.storages.extend(alias, [Anywhere(layout, relative=True)], growing=True)
            self._move(visit, target, moved)


def _is_literal(alias: Alias) -> bool:
    return alias.node is not None and alias.node.target is aten.lift_fresh_copy.default
