"""What a runtime can do in place, and how a write is spelled for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from refunc import _torch
from refunc._torch import Named, OpOverload
from refunc.aliasing.graph import AliasGraph
from refunc.aliasing.liveness import Place
from refunc.aliasing.regions import aliases_of
from refunc.aliasing.views import View
from refunc.ir.draft import Draft
from refunc.ir.layout import Info
from refunc.ir.nested import mapped
from refunc.ir.scope import Scope
from refunc.ir.value import Value
from refunc.ops import effects
from refunc.ops.selection import Selector
from refunc.ops.steps import Anywhere
from refunc.reinplacing.updates import Call

aten = torch.ops.aten
Values = Callable[[Node], Value]  # What stands for each node of the graph by now.


class Runtime:
    """torch itself, or a runtime with views like torch's and the in-place calls that `selects` accepts."""

    has_autograd = True
    has_strides = True  # A view is an alias, so that a result takes on the strides of its target.
    state_only = False

    def __init__(self, selects: Selector | None = None) -> None:
        self._selects = selects

    def aliases(self, scope: Scope) -> AliasGraph:
        return aliases_of(scope)

    def lack(self, scope: Scope, call: Call, places: Mapping[View, Place]) -> str | None:
        """Why the runtime cannot make this call."""
        if self._selects is None or self._selects(_as_node(scope, call, places)):
            return None
        return f"the runtime lacks {call.op}"

    def can_take(self, place: Place) -> bool:
        """Whether `view` can give a tensor for this place."""
        return True

    def view(self, draft: Draft, values: Values, part: View, place: Place) -> Value:
        """Draft the part as a tensor, with the contents that it has by now."""
        if part not in draft.memo:
            value = values(part.source)
            for step in part.steps:
                value = _strided(draft, value, step) if isinstance(step, Anywhere) else step.apply(draft, value)
            draft.memo[part] = value
        return draft.memo[part]

    def read(self, draft: Draft, values: Values, node: Node) -> Value | None:
        """Draft a cheaper form of a call that reads an updated view, if the runtime has one."""
        return None

    def write(self, draft: Draft, values: Values, call: Call, places: Mapping[View, Place], results: Info) -> Value:
        """Draft the call. `results` are those that it has besides its target."""

        def value(leaf: object) -> object:
            if isinstance(leaf, View):
                return self.view(draft, values, leaf, places[leaf])
            return values(leaf) if isinstance(leaf, Node) else leaf

        args, kwargs = arranged(call.op, mapped(value, dict(call.named)))
        target = args[0] if any(effects.signature(call.op).returns) else None
        drafted = draft.call(call.op, args, kwargs, target.info if target else results, target)
        drafted.live = True
        return drafted


def arranged(op: OpOverload, named: Mapping[str, object]) -> tuple[list[Any], Named]:
    """The arguments by position as far as they go without a gap, then by keyword."""
    kwargs, args = dict(named), []
    for argument in _torch.schema(op).arguments:
        if argument.kwarg_only or argument.name not in kwargs:
            break
        args.append(kwargs.pop(argument.name))
    return args, kwargs


def _strided(draft: Draft, value: Value, step: Anywhere) -> Value:
    place = step.place
    args = value, list(place.size), list(place.stride), None if step.relative else place.offset
    return draft.call(aten.as_strided.default, args, {}, step.layout(draft.scope, value.layout), value)


def _as_node(scope: Scope, call: Call, places: Mapping[View, Place]) -> Node:
    """The call in a graph of its own, with fake values, for a selection to look at."""
    graph = Graph()

    def slot(leaf: object) -> object:
        if not isinstance(leaf, View | Node):
            return leaf
        node = graph.placeholder((leaf.source if isinstance(leaf, View) else leaf).name)
        node.meta["val"] = scope.fakes.materialize(places[leaf].layout if isinstance(leaf, View) else scope.info(leaf))
        return node

    args, kwargs = arranged(call.op, mapped(slot, dict(call.named)))
    node = graph.call_function(call.op, tuple(args), kwargs)
    node.meta["val"] = args[0].meta["val"] if any(effects.signature(call.op).returns) else None
    return node
