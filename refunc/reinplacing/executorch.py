"""ExecuTorch's portable runtime.

Its only in-place kernels are `copy_` and an `index_put_` that takes one 1-D index, not negative, and values of
the full shape. Its views are copies. So each write goes straight to the state that holds the view, and a view
of the new contents is taken afresh.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing.graph import AliasGraph
from refunc.aliasing.links import Sharing
from refunc.aliasing.liveness import Place
from refunc.aliasing.regions import aliases_of
from refunc.aliasing.views import View
from refunc.ir.draft import Draft
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ir.sizes import Int, example, known, same, same_shape
from refunc.ir.value import Argument, Target, Value
from refunc.ops import view_rules
from refunc.ops.selection import Selector
from refunc.ops.steps import Reshape, Select, Slice, Step
from refunc.reinplacing.runtime import Runtime, Values
from refunc.reinplacing.updates import Call

aten = torch.ops.aten
_ALONG_ONE_DIM = (aten.index_copy_.default, aten.index_fill_.int_Scalar, aten.index_fill_.int_Tensor)
_VIEW_COPIES = {
    aten.select_copy.int: aten.select.int,
    aten.slice_copy.Tensor: aten.slice.Tensor,
    aten.view_copy.default: aten.view.default,
    aten.unsqueeze_copy.default: aten.unsqueeze.default,
    aten.squeeze_copy.dims: aten.squeeze.dims,
    aten.alias_copy.default: aten.alias.default,
}


class _Box(NamedTuple):
    """A view that takes one range of each dimension of its state."""

    state: Node
    whole: Layout
    starts: Sequence[Int]
    lengths: Sequence[Int]

    def is_full(self, dim: int) -> bool:
        return same(self.lengths[dim], self.whole.size[dim])


class _Indexed(NamedTuple):
    dim: int  # Of the view.
    positions: Node


class Portable(Runtime):
    has_autograd = False
    has_strides = False
    state_only = True

    def __init__(self, selects: Selector | None, is_edge: bool) -> None:
        super().__init__(selects)
        self._is_edge = is_edge

    def aliases(self, scope: Scope) -> AliasGraph:
        """A copied view counts as a view: it names the part to write, and ExecuTorch turns some into aliases."""
        if Portable not in scope.cache:
            describe = aliases_of(scope).describe
            scope.cache[Portable] = AliasGraph(
                scope, lambda graph, node: _as_view(graph.scope, node) or describe(graph, node)
            )
        return scope.cache[Portable]

    def lack(self, scope: Scope, call: Call, places: Mapping[View, Place]) -> str | None:
        if call.op not in (aten.copy_.default, aten.index_put_.default, *_ALONG_ONE_DIM):
            return f"the runtime lacks {call.op}"
        place = places[call.named["self"]]
        box, view = _box_of(place), place.layout
        if box is None or view is None:
            return "the runtime can write only to ranges of contiguous state"
        source = scope.infos(_source_of(call))
        if isinstance(source, Layout) and source.dtype != view.dtype:
            return "the runtime's writes do not convert dtypes"
        if lack := super().lack(scope, call, places):
            return lack
        if call.op is aten.copy_.default:
            return None
        indexed = _indexed(scope, call)
        if indexed is None or call.named.get("accumulate"):
            return "the runtime's index_put_ takes one 1-D integer index, and does not accumulate"
        dim = _dim_of_state(box, view, indexed.dim)
        return None if dim is not None and box.is_full(dim) else "the runtime can index only a whole dimension of state"

    def view(self, draft: Draft, values: Values, part: View, place: Place) -> Value:
        route = place.route()
        assert route is not None
        value, layout = values(route.source), place.path()[-2].layout
        for step in route.steps:
            layout = layout and step.layout(draft.scope, layout)
            assert layout is not None
            if isinstance(step, Select):
                value = self._call(draft, aten.select_copy.int, value, step.dim, step.index, size=layout.size)
            elif isinstance(step, Slice):
                bounds = step.dim, step.start, step.end, step.step
                value = self._call(draft, aten.slice_copy.Tensor, value, *bounds, size=layout.size)
            else:
                value = self._reshaped(draft, value, layout.size)
        return value

    def can_take(self, place: Place) -> bool:
        route = place.route()
        return route is not None and all(isinstance(step, Select | Slice | Reshape) for step in route.steps)

    def read(self, draft: Draft, values: Values, node: Node) -> Value | None:
        """To pick a few positions of one layer, pick them from all layers first. A layer is a copy here."""
        if _torch.aten_op(node.target) is not aten.index_select.default or len(node.args) != 3:
            return None
        layer, index = (values(operand) for operand in leaves(node.args, Node))
        dim, result = node.args[1], draft.scope.layout(node)
        if _torch.aten_op(layer.target) is not aten.select_copy.int or not isinstance(dim, int) or not result.rank:
            return None
        state, along, position = layer.args
        if not isinstance(state, Value) or state.node is None or not isinstance(along, int):
            return None
        size = [*result.size[:along], state.layout.size[along], *result.size[along:]]
        if math.prod(map(example, size)) >= example(layer.layout.numel):
            return None
        dim %= result.rank
        picked = self._call(draft, aten.index_select.default, state, dim + (dim >= along), index, size=size)
        return self._call(draft, aten.select_copy.int, picked, along, position, size=result.size)

    def write(self, draft: Draft, values: Values, call: Call, places: Mapping[View, Place], results: Info) -> Value:
        place = places[call.named["self"]]
        box, view = _box_of(place), place.layout
        assert box is not None and view is not None
        state, size, lengths = values(box.state), list(view.size), list(box.lengths)
        partial = [dim for dim in range(box.whole.rank) if not box.is_full(dim)]
        if indexed := _indexed(draft.scope, call):
            dim = _dim_of_state(box, view, indexed.dim) or 0
            index = self._from_start(draft, values(indexed.positions), lengths[dim])
            size[indexed.dim] = lengths[dim] = index.layout.size[0]
        source = self._as_tensor(draft, _torch.map_nodes(_source_of(call), values), view.fresh(size))
        source = self._reshaped(draft, self._broadcast(draft, source, size), lengths)
        if not indexed and not partial:
            return self._write(draft, aten.copy_.default, state, source)
        if not indexed:
            dim = min(partial, key=lambda axis: example(lengths[axis]) / example(box.whole.size[axis]))
            bounds, counts = (box.starts[dim], box.starts[dim] + lengths[dim]), view.fresh([lengths[dim]], torch.int64)
            index = draft.call(self._spelled(aten.arange.start_step), bounds, {}, counts)
        if rest := [axis for axis in partial if axis != dim]:  # The values must span the other dimensions.
            spanning = [lengths[dim] if axis == dim else n for axis, n in enumerate(box.whole.size)]
            old = self._call(draft, aten.index_select.default, state, dim, index, size=spanning)
            source = self._inserted(draft, old, source, box, rest)
        return self._write(draft, aten.index_put_.default, state, [*[None] * dim, index], source)

    def _as_tensor(self, draft: Draft, source: Argument, like: Layout) -> Value:
        if isinstance(source, Value) and source.is_tensor:
            return source
        return draft.call(self._spelled(aten.full.default), (list(like.size), source), {"dtype": like.dtype}, like)

    def _inserted(self, draft: Draft, old: Value, new: Value, box: _Box, dims: Sequence[int]) -> Value:
        if not dims:
            return new
        dim, size = dims[0], list(old.layout.size)
        bounds = dim, box.starts[dim], box.starts[dim] + box.lengths[dim]
        size[dim] = box.lengths[dim]
        inner = self._inserted(
            draft, self._call(draft, aten.slice_copy.Tensor, old, *bounds, size=size), new, box, dims[1:]
        )
        return self._call(draft, aten.slice_scatter.default, old, inner, *bounds, size=old.layout.size)

    def _from_start(self, draft: Draft, index: Value, length: Int) -> Value:
        negative = draft.call(
            self._spelled(aten.lt.Scalar), (index, 0), {}, index.layout.fresh(index.layout.size, torch.bool)
        )
        wrapped = self._call(draft, aten.add.Scalar, index, length, size=index.layout.size)
        return draft.call(self._spelled(aten.where.self), (negative, wrapped, index), {}, wrapped.layout)

    def _broadcast(self, draft: Draft, value: Value, size: Sequence[Int]) -> Value:
        if same(value.layout.numel, value.layout.fresh(size).numel):
            return value
        value = self._reshaped(draft, value, value.layout.size[-len(size) :])
        return self._call(draft, aten.expand_copy.default, value, list(size), size=size)

    def _reshaped(self, draft: Draft, value: Value, size: Sequence[Int]) -> Value:
        fits = same_shape(value.layout.size, size)
        return value if fits else self._call(draft, aten.view_copy.default, value, list(size), size=size)

    def _call(self, draft: Draft, op: OpOverload, like: Value, *args: Argument, size: Sequence[Int]) -> Value:
        return draft.call(self._spelled(op), (like, *args), {}, like.layout.fresh(size))

    def _write(self, draft: Draft, op: OpOverload, state: Value, *args: Argument) -> Value:
        drafted = draft.call(op, (state, *args), {}, state.layout, state)
        drafted.live = True
        return drafted

    def _spelled(self, op: OpOverload) -> Target:
        name, _, overload = op.__name__.partition(".")
        return _torch.edge_op("aten", name, overload) if self._is_edge else op


def _as_view(scope: Scope, node: Node) -> Sharing | None:
    op = _torch.aten_op(node.target)
    if op not in _VIEW_COPIES or not node.args:
        return None
    rule = view_rules.RULES[_VIEW_COPIES[op]]
    parent, *args = scope.infos(node.args)
    steps = rule(parent, scope.layout(node), *args, **scope.infos(node.kwargs))
    return Sharing({None: View(node.all_input_nodes[0], tuple(leaves(steps, Step)))})


def _source_of(call: Call) -> Node | complex:
    return next(call.named[name] for name in ("src", "values", "source", "value") if name in call.named)


def _indexed(scope: Scope, call: Call) -> _Indexed | None:
    if call.op in _ALONG_ONE_DIM:
        given = [
            _Indexed(call.named["dim"] % max(1, scope.layout(call.named["self"].source).rank), call.named["index"])
        ]
    else:
        given = [_Indexed(dim, index) for dim, index in enumerate(call.named.get("indices", ())) if index is not None]
    if len(given) != 1:
        return None
    index = scope.layout(given[0].positions)
    return given[0] if index.rank == 1 and index.dtype in (torch.int64, torch.int32) else None


def _box_of(place: Place) -> _Box | None:
    route, whole = place.route(), place.path()[-2].layout
    if route is None or whole is None or not whole.is_contiguous:
        return None
    box = _Box(route.source, whole, [0] * whole.rank, whole.size)
    for below in place.path()[-3::-1]:
        parent = below.parent.layout if below.parent else None
        if parent is None or below.layout is None or (narrowed := _narrowed(box, parent, below.step)) is None:
            return None
        box = narrowed
    return box


def _narrowed(box: _Box, parent: Layout, step: Step | None) -> _Box | None:
    """The box that one more view step reaches, if it is one."""
    if isinstance(step, Reshape) and same_shape(_long_sizes(parent.size), _long_sizes(step.size)):
        return box
    if not isinstance(step, Select | Slice) or (isinstance(step, Slice) and not same(step.step, 1)):
        return None
    start, length = (step.index, 1) if isinstance(step, Select) else (step.start, step.length)
    dim = _dim_of_state(box, parent, step.dim)
    if not known(start >= 0):
        return None
    if dim is None:
        return box if same(length, 1) else None
    starts, lengths = list(box.starts), list(box.lengths)
    starts[dim], lengths[dim] = starts[dim] + start, length
    return box._replace(starts=starts, lengths=lengths)


def _long_sizes(size: Sequence[Int]) -> list[Int]:
    return [n for n in size if not same(n, 1)]


def _dim_of_state(box: _Box, view: Layout, dim: int) -> int | None:
    """The dimension that runs along this one of a view. None for one of size 1."""
    along = dict(zip(view.long_dims, (axis for axis, n in enumerate(box.lengths) if not same(n, 1))))
    return along.get(dim)
