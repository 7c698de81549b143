"""From the regions of the alias graph to plain data: which alias each node sees, and which it writes.

Nothing is edited here. A node's meaning can change on the way (`t_`, `resize_`), so the plan
records, for each visit, what its arguments are at that moment.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing import hazards, links
from refunc.aliasing.graph import AliasGraph
from refunc.aliasing.hazards import Verdict
from refunc.aliasing.links import Link, Sibling, Slot, Unknown
from refunc.aliasing.regions import Region, aliases_of
from refunc.aliasing.storage import Alias, Storage, Storages
from refunc.aliasing.views import View
from refunc.errors import Unsupported, located, refusal
from refunc.ir import overlap
from refunc.ir.draft import Draft
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves
from refunc.ir.scope import INPUT_OPS, Scope
from refunc.ir.sizes import known
from refunc.ops import effects, functional_forms, traits, view_rules
from refunc.ops.resized_outs import resized_outs
from refunc.ops.step_search import follow
from refunc.ops.steps import Anywhere, Detach, Reinterpret, Select, Step, Verbatim
from refunc.ops.traits import Trait

aten = torch.ops.aten


@dataclass(frozen=True, slots=True)
class Result:
    """A result of a write that is not a tensor."""

    write: Node
    index: int


# What a node stands for. None is anything that is no tensor.
Binding: TypeAlias = "Alias | Result | list[Binding] | None"
_SAFE = Verdict()


@dataclass(slots=True)
class Visit:
    """A node whose arguments may have to change."""

    node: Node
    operands: dict[Node, Binding]
    results: Binding = None  # For a write, and for a view that has to stay where it is.
    writes: bool = False
    targets: dict[Node, Alias] = field(default_factory=dict)  # Where the data goes, by invertible steps.
    moved: tuple[Storage, ...] = ()  # Storages in which some tensor changes its metadata.
    verdict: Verdict = _SAFE


@dataclass(frozen=True)
class Plan:
    visits: list[Visit] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    views: set[Node] = field(default_factory=set)  # Nodes that only take a view.
    aliases: dict[Node, Binding] = field(default_factory=dict)  # What each node stands for at the end.
    reshaped_inputs: dict[Node, Node] = field(default_factory=dict)  # Inputs left with other metadata, and by what.

    @cached_property
    def written_inputs(self) -> dict[Node, Alias]:
        return {
            root.node: root for storage in self.storages if storage.external for root in storage.written if root.node
        }


class _Tensor:
    """A tensor object of the eager program. Several nodes can be the same object."""

    __slots__ = ("alias", "moved_by")

    def __init__(self, alias: Alias) -> None:
        self.alias = alias
        self.moved_by: Node | None = None


_Held: TypeAlias = "_Tensor | Result | list[_Held] | None"


def _binding(held: _Held) -> Binding:
    if isinstance(held, _Tensor):
        return held.alias
    return [_binding(item) for item in held] if isinstance(held, list) else held


def make_plan(scope: Scope, regions: Sequence[Region]) -> Plan | None:
    """None if a view's meta["val"] does not fit the strides of its argument.

    Each region has a planner of its own. They advance together, as a write in one may read from another.
    """
    plan, aliases = Plan(), aliases_of(scope)
    scratch = Draft(scope)  # For asking what a call gives. It is never committed.
    planners = [_Planner(aliases, region, plan, scratch) for region in regions]
    planner_of = {node: planner for planner in planners for node in planner.region.nodes}
    readers = {node for region in regions for node in region.readers}
    for node in sorted(planner_of.keys() | readers, key=scope.position.__getitem__):
        if node.op in INPUT_OPS:
            continue
        planner = planner_of.get(node)
        operands = {
            operand: _binding(planner_of[operand].held[operand])
            for operand in aliases.graph.predecessors(node)
            if operand in planner_of
        }
        if planner is None:
            plan.visits.append(Visit(node, operands))
            continue
        try:
            planner.visit(node, operands)
        except Unsupported as reason:
            raise refusal(node, reason) from None
        if planner.stale:
            return None
    for planner in planners:
        planner.finish()
    return plan


class _Planner:
    """Follows the edges of one region, in graph order."""

    def __init__(self, aliases: AliasGraph, region: Region, plan: Plan, scratch: Draft) -> None:
        self.aliases, self.scope, self.region, self.plan, self.scratch = aliases, aliases.scope, region, plan, scratch
        self.storages = Storages(self.scope)
        self.writes = set(region.writes)
        self.held: dict[Node, _Held] = {}
        self.same_objects: dict[_Tensor, list[_Tensor]] = {}  # A no-op `contiguous` returns its argument.
        self.stale = False
        self.inputs = self._define_inputs()

    def visit(self, node: Node, operands: dict[Node, Binding]) -> None:
        if node in self.writes:
            self._write(node, operands)
        elif pick := links.picked(self.scope, node):
            self._pick(node, *pick)
        else:
            self._member(node, operands)

    def finish(self) -> None:
        for node, first in self.inputs.items():
            last, write = self._tensor(node).alias, self._tensor(node).moved_by
            if write and not (last.storage is first.storage and last.layout.same_elements(first.layout)):
                self.plan.reshaped_inputs[node] = write
        self.plan.storages.extend(self.storages.all)
        for node, held in self.held.items():
            self.plan.aliases[node] = _binding(held)

    def _tensor(self, node: Node) -> _Tensor:
        held = self.held[node]
        if not isinstance(held, _Tensor):
            raise Unsupported("It takes a whole list that another call returned. Pass the tensors one by one.")
        return held

    def _define_inputs(self) -> dict[Node, Alias]:
        inputs = self.scope.inputs
        groups: dict[Hashable, list[Node]] = {}
        for node in self.region.nodes:
            if node.op not in INPUT_OPS:
                continue
            self.held[node] = None
            if node in inputs:
                groups.setdefault(inputs[node].allocation, []).append(node)
        defined: dict[Node, Alias] = {}
        for nodes in groups.values():
            try:
                defined.update(zip(nodes, self.storages.create([(node, None, inputs[node].layout) for node in nodes])))
            except Unsupported as reason:
                raise refusal(nodes[0], reason) from None
        objects: dict[Hashable, _Tensor] = {}
        for node, root in defined.items():
            self.held[node] = objects.setdefault((node.op, node.target), _Tensor(root))
        return defined

    def _member(self, node: Node, operands: dict[Node, Binding]) -> None:
        found = self.aliases.links(node)
        views = [link for link in found.values() if type(link) is View]
        only_views = views and len(views) == (1 if None in found else len(self.scope.parts(node)))
        is_view = bool(only_views) and effects.kind_of(node) is not effects.Kind.HIGHER_ORDER
        movable = is_view and len(operands) == 1
        self.held[node] = self._results(node, found, movable)
        if is_view:
            self.plan.views.add(node)
        if operands and not movable:
            self.plan.visits.append(Visit(node, operands, _binding(self.held[node]) if views else None))

    def _pick(self, node: Node, results: Node, index: int | slice) -> None:
        every = self.held[results]
        held = self.held[node] = every[index] if isinstance(every, list) else None
        if type(held) is _Tensor and held.alias.node is results and held.alias.picker is None:
            held.alias.picker = node
        is_root = type(held) is _Tensor and held.alias in held.alias.storage.roots
        if results in self.writes or results in self.plan.views or not (is_root or held is None):
            self.plan.views.add(node)

    def _results(self, node: Node, found: Mapping[Slot, Link], movable: bool) -> _Held:
        info = self.scope.info(node)
        if not isinstance(info, list | tuple):
            return self._result(node, None, info, found.get(None), movable)
        siblings: dict[Hashable, list[tuple[Node, int, Layout]]] = collections.defaultdict(list)
        held: list[_Held] = []
        for index, part in enumerate(info):
            link = found.get(index) or found.get(None)
            if isinstance(link, Sibling):
                siblings[link.placement.allocation].append((node, index, link.placement.layout))
            held.append(None if isinstance(link, Sibling) else self._result(node, index, part, link, movable))
        for group in siblings.values():
            for (_, index, _), root in zip(group, self.storages.create(group)):
                held[index] = _Tensor(root)
        return held

    def _result(self, node: Node, index: Slot, info: Info, link: Link | None, movable: bool) -> _Held:
        if isinstance(link, View):
            return self._view(node, index, info, link, movable)
        if isinstance(info, list | tuple) and leaves(info, Layout):
            raise Unsupported("It returns nested lists of tensors. Return them flat.")
        if not isinstance(info, Layout):
            return Result(node, index or 0) if node in self.writes else None
        (root,) = self.storages.create([(node, index, info)])
        if isinstance(link, Unknown):
            doubt = f"The tensor written may have other aliases, through {located(node)}\n  {link.reason}."
            for alias in [root, *leaves([_binding(self.held[source]) for source in link.sources], Alias)]:
                alias.storage.doubt = doubt
        return _Tensor(root)

    def _view(self, node: Node, index: Slot, info: Info, link: View, movable: bool) -> _Tensor:
        source = self._tensor(link.source)
        if link.same_object and node in self.writes:
            return source
        inexact = source.alias.inexact and not link.same_object
        steps = _for_any_shape(self.scope, node, index, source.alias.layout, link.steps) if inexact else link.steps
        alias = self._extended(source.alias, steps)
        alias.node, alias.index = node, index
        alias.source = source.alias if movable else None
        tensor = _Tensor(alias)
        if link.same_object:
            # torch 2.13 gives an inactive dropout the strides of a copy, and all later values follow from that.
            traced = info.example if isinstance(info, Layout) and not source.moved_by else alias.layout.example
            self.stale |= len(alias.storage.roots) == 1 and not alias.layout.example.same_strides(traced)
            self.same_objects.setdefault(source, [source]).append(tensor)
            self.same_objects[tensor] = self.same_objects[source]
        return tensor

    def _extended(self, alias: Alias, steps: Sequence[Step], *, growing: bool = False) -> Alias:
        extended = self.storages.extend(alias, steps, growing=growing)
        self.stale |= extended is None
        return extended or alias

    def _write(self, node: Node, operands: dict[Node, Binding]) -> None:
        visit = Visit(node, operands, writes=True)
        self.plan.visits.append(visit)
        op, targets = _torch.aten_op(node.target), self.aliases.written(node)
        if op is not None:
            spec = effects.signature(op)
            if spec.metadata:
                self._change_metadata(visit, op, targets.pop())
            elif not functional_forms.has_form(op):
                raise functional_forms.no_form(op)
            elif spec.outs:
                self._resize_outs(visit, op)
        for target in targets:
            visit.targets[target] = self._writable(node, self._tensor(target).alias)
        if self.scope.mode_at(node).transforms:
            hazards.check_under_transform(op, visit.targets.values())
        if op is not None and targets:
            effects.check_sizes(self.scope, node, op)
            visit.verdict = self._check_hazards(visit, op)
        link = self.aliases.link(node, None)
        if type(link) is View and link.same_object:
            self.held[node] = self.held[link.source]
        else:
            self.held[node] = self._results(node, self.aliases.links(node), movable=False)
        visit.results = _binding(self.held[node])
        for alias in visit.targets.values():
            if alias.storage.doubt:
                raise Unsupported(f"{alias.storage.doubt} Write to a clone.")

    def _writable(self, write: Node, alias: Alias) -> Alias:
        storage = alias.storage
        if alias.layout.opaque is not None:
            raise Unsupported("It writes to a sparse, nested or quantized tensor. Use the out-of-place op.")
        storage.writes += 1
        for root in storage.roots:
            if len(storage.roots) == 1 or overlap.may_overlap(root.layout, alias.layout):
                storage.written[root] = write
        return self.storages.place(storage, alias.layout, alias.detached) if alias.repeats else alias

    def _check_hazards(self, visit: Visit, op: OpOverload) -> Verdict:
        node = visit.node
        seen = leaves((node.args, node.kwargs) if node.kwargs else node.args, Node)
        given = leaves(list(map(visit.operands.get, seen)), Alias)
        if len({alias.storage for alias in given if alias.layout.is_dense}) == len(given):
            return _SAFE
        named = effects.by_name(op, node.args, node.kwargs)
        written = effects.written_names(op, named)
        uses, one_value = [], True
        for name, argument in named.items():
            for position, operand in enumerate(leaves(argument, Node)):
                listed = position if operand is not argument else None
                aliases = (
                    [self._tensor(operand).alias] if name in written else leaves(visit.operands.get(operand), Alias)
                )
                uses += [hazards.Use(alias, name, listed, name in written) for alias in aliases]
                info = self.scope.info(operand)
                one_value &= name in written or not isinstance(info, Layout) or known(info.span <= 1)
        return hazards.check(op, uses, one_value)

    def _move(self, visit: Visit, target: Node, alias: Alias) -> None:
        tensor = self._tensor(target)
        visit.moved += (tensor.alias.storage, alias.storage)
        for same in self.same_objects.get(tensor, [tensor]):
            same.alias, same.moved_by = alias, visit.node

    def _change_metadata(self, visit: Visit, op: OpOverload, target: Node) -> None:
        node, alias = visit.node, self._tensor(target).alias
        if op is aten.set_.source_Tensor:
            moved = self._tensor(node.all_input_nodes[-1]).alias
        elif op is aten.detach_.default and is_literal(alias.node):
            moved = alias
        elif op in view_rules.RULES:
            args, kwargs = self.scope.infos((node.args[1:], node.kwargs))
            steps = leaves(view_rules.RULES[op](alias.layout, self.scope.info(node), *args, **kwargs), Step)
            moved = self._extended(alias, steps, growing=op.overloadpacket in (aten.resize_, aten.resize_as_))
        else:
            raise Unsupported("It changes a tensor's storage in a way that no view can express. Use a new tensor.")
        self._move(visit, target, moved)

    def _resize_outs(self, visit: Visit, op: OpOverload) -> None:
        layouts = {operand: bound.layout for operand, bound in visit.operands.items() if isinstance(bound, Alias)}
        for index, (target, layout) in enumerate(resized_outs(self.scratch, visit.node, op, layouts).items()):
            alias = self._tensor(target).alias
            storage = alias.storage
            if storage.base.layout.empty or (not storage.viewed and len(storage.roots) == 1):
                (moved,) = self.storages.create([(visit.node, index, layout)])
            else:
                moved = self._extended(alias, [Anywhere(layout, relative=True)], growing=True)
            self._move(visit, target, moved)


def _for_any_shape(scope: Scope, node: Node, index: Slot, source: Layout, steps: Sequence[Step]) -> Sequence[Step]:
    """The steps of a view, in a form that does not rest on the traced shape of its argument."""
    if steps and isinstance(last := steps[-1], Select) and traits.has(node, Trait.PICKS_COMPONENT):
        return (*steps[:-1], Select(-1, last.index))
    result = follow(scope, source, steps)
    special = any(isinstance(step, Anywhere | Detach | Reinterpret) for step in steps)
    op = _torch.aten_op(node.target)
    whole = op is aten.alias.default or (op is aten.slice.Tensor and node.args[2:] == (0, sys.maxsize))
    return steps if special or whole or not (result and op) else (Verbatim(node, index, result),)


def is_literal(node: Node | None) -> bool:
    """What `torch.tensor` makes. It has no history for the `detach_` that follows it to cut."""
    return node is not None and node.target is aten.lift_fresh_copy.default
