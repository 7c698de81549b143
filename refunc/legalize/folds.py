"""A call on tensors of high rank, as calls on the same elements with some dimensions merged.

A result of high rank is only ever drafted as a `reshape`, which the next fold looks through. So it reaches the graph
only if a call that is not folded reads it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from refunc._torch import Named, OpOverload
from refunc.errors import Unsupported
from refunc.ir.draft import Draft
from refunc.ir.emit import inverse_order
from refunc.ir.layout import Layout, key_of
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import Int, same, same_shape
from refunc.ir.value import Value
from refunc.legalize.calls import by_position
from refunc.ops import effects

aten = torch.ops.aten
Shape = Sequence[Int]
Groups = list[list[int]]  # The dimensions that each dimension of the folded tensor holds.
Fold = Callable[["Folder", OpOverload, Named, list[Shape]], list[Value]]

_FOLDS: dict[object, Fold] = {}
_RESHAPE = aten.reshape.default
RESHAPES = frozenset(
    [_RESHAPE, aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.flatten.using_ints]
)
# Folds call these, whether or not the backend has them. What it lacks is lowered afterwards.
HELPERS = RESHAPES | {aten.permute.default, aten.expand.default, aten.clone.default}


def fold_for(op: OpOverload) -> Fold | None:
    if op.namespace != "aten" or effects.signature(op).written:
        return None
    if op not in _FOLDS and torch.Tag.pointwise in op.tags:
        return _elementwise
    return _FOLDS.get(op) or _FOLDS.get(op.overloadpacket)


def _folds(*ops: str | OpOverload) -> Callable[[Fold], Fold]:
    """A string names packets."""

    def register(fold: Fold) -> Fold:
        for op in ops:
            _FOLDS.update(
                dict.fromkeys([getattr(aten, name) for name in op.split()] if type(op) is str else [op], fold)
            )
        return fold

    return register


class Folder:
    """Drafts calls whose tensors have at most `rank` dimensions. It raises `Unsupported` where it cannot."""

    def __init__(self, draft: Draft, rank: int) -> None:
        self.draft, self.rank = draft, rank

    def call(self, op: OpOverload, named: Named, shapes: Sequence[Shape]) -> list[Value]:
        """The call as it is, with its results in these shapes."""
        args, kwargs = by_position(
            op, _swapped(named, {x: self.reshape(x, x.layout.size) for x in _tensors(named) if x.target is _RESHAPE})
        )
        if any(value.layout.rank > self.rank for value in _tensors(named)):
            raise Unsupported("Its dimensions do not merge.")
        result = self.draft.infer(op, *args, **kwargs)
        parts = [result] if result.is_tensor else [self.draft.item(result, i) for i in range(len(result.parts))]
        if any(part.layout.rank > self.rank for part in parts):
            raise Unsupported("Its dimensions do not merge.")
        return [self.reshape(part, shape) for part, shape in zip(parts, shapes)]

    def reshape(self, x: Value, shape: Shape, *, read: bool = False) -> Value:
        """The strides of a result of high rank are worked out only if it is going to be `read`."""
        while x.target is _RESHAPE:
            x = x.inputs[0]
        if same_shape(x.layout.size, shape):
            return x
        if len(shape) > self.rank and not read:
            return self.draft.call(_RESHAPE, (x, ()), {}, x.layout.fresh(shape))
        key = _RESHAPE, x, key_of(shape)
        if key not in self.draft.memo:
            self.draft.memo[key] = self.draft.infer(_RESHAPE, x, list(shape))
        return self.draft.memo[key]

    def merged(self, x: Value, groups: Groups) -> Value:
        return self.reshape(x, _sizes(x.layout.size, groups))

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        shape = x.layout.size
        current = [dim for dim in range(len(shape)) if not same(shape[dim], 1)]
        for step in _steps(current, [dim for dim in order if dim in current], self.rank):
            moved = _runs(current, step)
            groups = sorted(moved, key=lambda run: current.index(run[0]))
            x, current = self.reshape(x, _sizes(shape, groups)), step
            x = self._rearranged(x, aten.permute.default, [groups.index(run) for run in moved])
        return self.reshape(x, [shape[dim] for dim in order])

    def expand(self, x: Value, shape: Shape) -> Value:
        """As many dimensions at a time as the rank allows."""
        current = _padded(x.layout.size, len(shape))
        while growing := [dim for dim, size in enumerate(shape) if not same(current[dim], size)]:
            for count in range(len(growing), 0, -1):
                grown = [shape[dim] if dim in growing[-count:] else size for dim, size in enumerate(current)]
                labels = [None if same(new, 1) else same(old, new) for old, new in zip(current, grown)]
                groups = _grouped(labels, self.rank) or (_grouped(labels, 3) if count == 1 else None)
                if groups:
                    break
            assert groups
            x = self._rearranged(self.reshape(x, _sizes(current, groups)), aten.expand.default, _sizes(grown, groups))
            current = grown
        return self.reshape(x, shape)

    def _rearranged(self, x: Value, op: OpOverload, argument: Shape) -> Value:
        """With only matrices, a third dimension that stays as it is becomes the rows of an `index_select`."""
        if x.layout.rank <= self.rank:
            return self.draft.infer(op, x, list(argument))
        if self.rank < 2:
            raise Unsupported("A vector has nothing to permute.")
        count = x.layout.size[0] * x.layout.size[1]
        rows = self.draft.infer(aten.arange.start_step, 0, count, 1, dtype=torch.int64, device=x.layout.device)
        rows = self.draft.infer(op, self.reshape(rows, x.layout.size[:2]), list(argument[:2]))
        return self.draft.infer(
            aten.index_select.default, self.merged(x, [[0, 1], [2]]), 0, self.merged(rows, [[0, 1]])
        )

    def along(
        self,
        op: OpOverload,
        named: Named,
        shapes: list[Shape],
        dims: Sequence[int],
        spelled: Callable[[list[int], int], Named],
        *,
        together: bool = False,
    ) -> list[Value]:
        """For an op that treats alike all dimensions but `dims`, which may merge if it takes them `together`.

        `spelled` gives the arguments that name those dimensions, from their new places and the new rank.
        """
        rank = max(value.layout.rank for value in _tensors(named))
        operands = [value for value in _tensors(named) if value.layout.rank == rank]

        def label(dim: int) -> Hashable:
            sizes = [value.layout.size[dim] for value in operands]
            if dim in dims:
                return "named" if together else dim
            return dim if not all(same(size, sizes[0]) for size in sizes) else None if same(sizes[0], 1) else "other"

        labels, order = list(map(label, range(rank))), list(range(rank))
        if _grouped(labels, self.rank) is None:
            order.sort(key=lambda dim: labels[dim] not in (None, "other"))
        if (groups := _grouped([labels[dim] for dim in order], self.rank)) is None:
            raise Unsupported("Its dimensions do not merge.")
        folded = {value: self.merged(self.permute(value, order), groups) for value in operands}
        places = [place for place, group in enumerate(groups) if order[group[0]] in dims]
        permuted = [[shape[dim] for dim in order] if len(shape) == rank else shape for shape in shapes]
        results = self.call(op, _swapped(named, folded) | spelled(places, len(groups)), permuted)
        return [self.permute(x, inverse_order(order)) if len(shape) == rank else x for x, shape in zip(results, shapes)]


def _tensors(named: Named) -> list[Value]:
    return [value for value in leaves(named, Value) if type(value.info) is Layout]


def _swapped(named: Named, values: Mapping[Value, Value]) -> Named:
    return mapped(lambda leaf: values.get(leaf, leaf) if type(leaf) is Value else leaf, named)


def _padded(shape: Shape, rank: int) -> list[Int]:
    return [*[1] * (rank - len(shape)), *shape]


def _sizes(shape: Shape, groups: Groups) -> list[Int]:
    return [math.prod(shape[dim] for dim in group) for group in groups]


def _grouped(labels: Sequence[Hashable], rank: int) -> Groups | None:
    """Merges no more than it must. A dimension labelled None has size 1, and neighbours with one label may merge."""
    groups = [[dim] for dim in range(len(labels))]
    while len(groups) > rank:
        kinds = [labels[group[0]] for group in groups]
        if None in kinds:
            del groups[kinds.index(None)]
        elif True in (alike := [left == right for left, right in itertools.pairwise(kinds)]):
            place = alike.index(True)
            groups[place] += groups.pop(place + 1)
        else:
            return None
    return groups


def _runs(before: Sequence[int], after: Sequence[int]) -> Groups:
    """`after`, cut into the runs of dimensions that move together."""
    follows, runs = dict(itertools.pairwise(before)), list[list[int]]()
    for dim in after:
        if runs and follows.get(runs[-1][-1]) == dim:
            runs[-1].append(dim)
        else:
            runs.append([dim])
    return runs


def _steps(start: list[int], goal: list[int], rank: int) -> list[list[int]]:
    """Orders that lead to `goal`, as few as `rank` allows. The smallest step moves one run to the front."""
    runs = _runs(start, goal)
    places = [start.index(run[0]) for run in runs]
    staying = next(count for count in range(len(runs), -1, -1) if _ascends(places[len(runs) - count :]))
    orders, steps = [start], [start]
    for run in reversed(runs[: len(runs) - staying]):
        orders.append(run + [dim for dim in orders[-1] if dim not in run])
    while steps[-1] != goal:
        later = [order for order in orders[orders.index(steps[-1]) :] if order != steps[-1]]
        steps.append(next((order for order in reversed(later) if len(_runs(steps[-1], order)) <= rank), later[0]))
    return steps[1:]


def _ascends(numbers: list[int]) -> bool:
    return numbers == sorted(numbers)


def _argument(op: OpOverload, named: Named, name: str) -> Any:
    return named.get(name, effects.signature(op).defaults.get(name))


def _without_memory_format(named: Named) -> Named:
    """The formats for channels name a rank."""
    return named | {"memory_format": torch.contiguous_format} if named.get("memory_format") else named


@_folds(*RESHAPES)
def _reshape(folder: Folder, op: OpOverload, named: Named, shapes: list[Shape]) -> list[Value]:
    return [folder.reshape(named["self"], shapes[0])]


@_folds(aten.permute.default)
def _permute(folder: Folder, op: OpOverload, named: Named, shapes: list[Shape]) -> list[Value]:
    return [folder.permute(named["self"], [dim % len(shapes[0]) for dim in named["dims"]])]


@_folds(aten.expand.default)
def _expand(folder: Folder, op: OpOverload, named: Named, shapes: list[Shape]) -> list[Value]:
    return [folder.expand(named["self"], shapes[0])]


@_folds("full zeros ones rand randn", aten.empty.memory_format)
def _factory(folder: Folder, op: OpOverload, named: Named, shapes: list[Shape]) -> list[Value]:
    groups = _grouped(["any"] * len(shapes[0]), folder.rank)
    assert groups is not None
    return folder.call(op, _without_memory_format(named) | {"size": _sizes(shapes[0], groups)}, shapes)


@_folds("_to_copy copy alias detach masked_fill full_like zeros_like ones_like empty_like rand_like randn_like")
def _elementwise(folder: Folder, op: OpOverload, named: Named, shapes: list[Shape]) -> list[Value]:
    """Where operands broadcast in too many places, the largest is expanded first. Scalars keep out of it."""
    shape = shapes[0]
    sizes = {value: _padded(value.layout.size, len(shape)) for value in _tensors(named) if value.layout.rank}
    partial = sorted((x for x in sizes if not same_shape(sizes[x], shape)), key=lambda x: x.layout.example.numel)
    folded = {value: value for value in sizes}

    def label(dim: int) -> Hashable:
        return None if same(shape[dim], 1) else tuple(same(own[dim], 1) for own in sizes.values())

    while (groups := _grouped(list(map(label, range(len(shape)))), folder.rank)) is None:
        largest = partial.pop()
        folded[largest], sizes[largest] = folder.expand(largest, shape), list(shape)
    for value, own in sizes.items():
        merged = _sizes(own, groups)
        is_aligned = same_shape(_padded(value.layout.size, len(merged)), merged)
        folded[value] = value if is_aligned and folded[value] is value else folder.reshape(folded[value], merged)
    return folder.call(op, _without_memory_format(_swapped(named, folded)), shapes)


@_folds(
    "cat slice slice_copy select select_copy narrow split split_with_sizes split_with_sizes_copy unbind slice_scatter",
    "cumsum cumprod cummax cummin logcumsumexp softmax _softmax log_softmax _log_softmax topk sort",
    "_softmax_backward_data _log_softmax_backward_data index_select index_add",
    "gather scatter scatter_add scatter_reduce",
)
def _along_one(folder: Folder, op: OpOverload, named: Named, shapes: list[Shape]) -> list[Value]:
    dim = _argument(op, named, "dim") % max(value.layout.rank for value in _tensors(named))
    return folder.along(op, named, shapes, [dim], lambda places, _: {"dim": places[0]})


@_folds(
    "sum nansum mean prod amax amin max min argmax argmin any all var std var_mean logsumexp linalg_vector_norm flip"
)
def _along_several(folder: Folder, op: OpOverload, named: Named, shapes: list[Shape]) -> list[Value]:
    x, name = named["self"], "dims" if op.overloadpacket is aten.flip else "dim"
    given = _argument(op, named, name)
    if given is None or given in ([], ()):  # That means all dimensions, or none.
        return folder.call(op, named | {"self": folder.reshape(x, [x.layout.numel])}, shapes)
    dims, is_one = [dim % x.layout.rank for dim in leaves(given, int)], isinstance(given, int)
    return folder.along(op, named, shapes, dims, lambda new, _: {name: new[0] if is_one else new}, together=True)


@_folds(aten.constant_pad_nd.default)
def _pad(folder: Folder, op: OpOverload, named: Named, shapes: list[Shape]) -> list[Value]:
    """All dimensions at once if the rank allows, and otherwise one at a time."""
    x, pairs = named["self"], zip(named["pad"][::2], named["pad"][1::2])
    pads = {dim: pair for dim, pair in zip(reversed(range(x.layout.rank)), pairs) if pair != (0, 0)}

    def spelled(dims: list[int], places: list[int], rank: int) -> Named:
        by_place = dict(zip(places, map(pads.__getitem__, dims)))
        inward = reversed(range(min(places, default=rank - 1), rank))
        return {"pad": [count for place in inward for count in by_place.get(place, (0, 0))]}

    fits = _grouped([dim if dim in pads else "other" for dim in range(x.layout.rank)], folder.rank)
    for dims in [sorted(pads)] if fits else [[dim] for dim in pads]:
        shape = [shapes[0][dim] if dim in dims else size for dim, size in enumerate(x.layout.size)]
        (x,) = folder.along(op, named | {"self": x}, [shape], dims, functools.partial(spelled, dims))
    return [x]


@_folds(
    "layer_norm native_layer_norm rms_norm linear matmul tril triu scaled_dot_product_attention",
    "avg_pool2d max_pool2d max_pool2d_with_indices adaptive_avg_pool2d _adaptive_avg_pool2d",
)
def _batched(folder: Folder, op: OpOverload, named: Named, shapes: list[Shape]) -> list[Value]:
    """The op works on the last dimensions, and all those before them are a batch."""
    last = len(named["normalized_shape"]) if "normalized_shape" in named else 1 if op is aten.linear.default else 2
    operands = [named["input"]] if op is aten.linear.default else [x for x in _tensors(named) if x.layout.rank > last]
    batch = operands[0].layout.size[:-last] if operands else ()
    if not all(same_shape(value.layout.size[:-last], batch) for value in operands) or last >= folder.rank:
        raise Unsupported("Its batch dimensions do not merge.")
    merged = _sizes(batch, _grouped(["batch"] * len(batch), folder.rank - last) or [])
    folded = {value: folder.reshape(value, [*merged, *value.layout.size[-last:]]) for value in operands}
    return folder.call(op, _swapped(named, folded), shapes)


@_folds(
    "group_norm native_group_norm batch_norm _native_batch_norm_legit_no_training _native_batch_norm_legit_functional"
)
def _per_channel(folder: Folder, op: OpOverload, named: Named, shapes: list[Shape]) -> list[Value]:
    x = named["input"]
    if (groups := _grouped(["batch", "channel", *["space"] * (x.layout.rank - 2)], folder.rank)) is None:
        raise Unsupported("It needs a batch, channels and one more dimension.")
    return folder.call(op, named | {"input": folder.merged(x, groups)}, shapes)
