"""Copies that eager does not make at size 1, as `x.t().contiguous()` does not for a single row.

The two tensors stay apart in the graph. After a write to either, the other takes its contents if that size is 1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing import view_or_copy
from refunc.aliasing.regions import aliases_of
from refunc.ir import emit, overlap
from refunc.ir.draft import Draft
from refunc.ir.scope import Scope
from refunc.ir.value import Keywords, Value
from refunc.ops import effects

aten = torch.ops.aten


@dataclass(eq=False)
class _Component:
    last_read: float
    copies: list[Node]  # The calls that may copy into it, or out of it.
    fixed: bool  # No tensor in it changes its shape, and it may be written.


class Followers:
    """Drafts those writes. `settled` are the calls that need no check afterwards."""

    def __init__(self, scope: Scope, writes: Sequence[Node]) -> None:
        self._scope, self._aliases, self.draft = scope, aliases_of(scope), Draft(scope)
        self.draft.values_change = True
        self._components: dict[Node, _Component] = {}
        self._sizes = functools.cache(lambda node: list(view_or_copy.sizes_that_make_a_view(scope, node)))
        self._unsettled: set[Node] = set()
        self._followed: set[Node] = set()
        for write in sorted(writes, key=scope.position.__getitem__):
            self.draft.at(write.next)
            self.draft.origin = write
            for copy, source, target in list(self._spread(self._component(write), None, scope.position[write])):
                self._follow(copy, self.draft.existing(source), self.draft.existing(target))
        self.settled = self._followed - self._unsettled

    def _component(self, node: Node) -> _Component:
        if node not in self._components:
            (nodes,) = self._aliases.components([node])
            near = dict.fromkeys(each for member in nodes for each in (member, *member.users))
            copies = [each for each in near if view_or_copy.chooses(each) and not self._aliases.sources(each)]
            ops = filter(None, (_torch.aten_op(each.target) for each in nodes))
            fixed = not any(effects.signature(op).metadata for op in ops) and nodes.isdisjoint(self._scope.grad_inputs)
            copies.sort(key=self._scope.position.__getitem__)
            found = _Component(view_or_copy.last_read(self._scope, nodes), copies, fixed)
            self._components.update(dict.fromkeys(nodes, found))
        return self._components[node]

    def _spread(self, written: _Component, through: Node | None, now: int) -> Iterator[tuple[Node, Node, Node]]:
        """Each copy that a write must pass, with its two ends, as far as something reads what lies beyond."""
        for copy in written.copies:
            if copy is through or self._scope.position[copy] > now:
                continue
            argument = copy.all_input_nodes[0]
            source, target = (copy, argument) if self._component(copy) is written else (argument, copy)
            beyond = self._component(target)
            if beyond is written:  # One call writes to both.
                self._unsettled.add(copy)
                continue
            further = list(self._spread(beyond, copy, now)) if len(beyond.copies) > 1 and self._sizes(copy) else []
            if not (further or beyond.last_read > now) or not self._sizes(copy):
                continue
            if written.fixed and beyond.fixed and not overlap.may_overlap_itself(self._scope.layout(target)):
                yield from [(copy, source, target), *further]
            else:
                self._unsettled.add(copy)

    def _follow(self, copy: Node, source: Value, target: Value) -> None:
        draft, like = self.draft, target.layout
        options: Keywords = {"dtype": torch.int64, "device": like.device}
        counts = (
            draft.call(aten.scalar_tensor.default, (math.prod(sizes),), options, like.fresh([], torch.int64))
            for sizes in self._sizes(copy)
        )
        tests = (draft.infer(aten.eq.Scalar, count, 1) for count in counts)
        shared = functools.reduce(functools.partial(draft.infer, aten.logical_or.default), tests)
        contents = emit.reshape(draft, source, like.size)
        chosen = draft.infer(aten.where.self, shared, contents, target)
        draft.call(aten.copy_.default, (target, chosen), {}, like, target).live = True
        self._followed.add(copy)
