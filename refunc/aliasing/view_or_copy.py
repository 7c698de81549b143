"""Calls such as `reshape`, which return a view or a copy as their argument's strides and sizes allow."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import TypeAlias

import torch
from torch.fx import Node

from refunc.aliasing.regions import aliases_of
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope, is_input
from refunc.ir.sizes import Int, example, expression, known, may_be_one, same
from refunc.ops import traits
from refunc.ops.traits import Trait


def chooses(node: Node) -> bool:
    formats = traits.has(node, Trait.SETS_MEMORY_FORMAT) and leaves((node.args, node.kwargs), torch.memory_format)
    return traits.has(node, Trait.VIEW_OR_COPY) or bool(formats)


def choices_in(scope: Scope) -> Set[Node]:
    """Every node that `chooses`, asking about each target once."""
    if choices_in not in scope.cache:
        samples = {id(node.target): node for node in scope.position if node.op.startswith("call")}
        kinds = Trait.VIEW_OR_COPY, Trait.SETS_MEMORY_FORMAT
        targets = {key for key, node in samples.items() if any(traits.has(node, kind) for kind in kinds)}
        scope.cache[choices_in] = (
            {n for n in scope.position if id(n.target) in targets and chooses(n)} if targets else set()
        )
    return scope.cache[choices_in]


def last_read(scope: Scope, nodes: Iterable[Node]) -> float:
    """The position of the last use of any of these. The caller reads an input after all else."""
    return max(
        (math.inf if is_input(node) else scope.position[user] for node in nodes for user in node.users), default=0
    )


def choice_shows(scope: Scope, node: Node) -> bool:
    """Whether a write after this call, to its result or to its argument, is followed by a read of the other."""
    aliases, position = aliases_of(scope), scope.position
    below = {node, *(user for user in aliases.users(node) if aliases.sources(user))}
    whole = set().union(*aliases.components([node, node.all_input_nodes[0]]))
    below &= whole

    def first_write(side: Set[Node]) -> float:
        users = (user for tensor in side for user in tensor.users if tensor in aliases.written(user))
        return min((position[user] for user in users if position[user] > position[node]), default=math.inf)

    return first_write(below) < last_read(scope, whole - below) or first_write(whole - below) < last_read(scope, below)


# What forces a copy, as numbers that all have to be other than 0.
Obstacle: TypeAlias = Sequence[Int]


def obstacles_to_a_view(scope: Scope, node: Node) -> Sequence[Obstacle] | None:
    """For a call that copies as traced, but is a view at sizes where no obstacle stands. None for any other call.

    That happens at size 1, and wherever a size depends on the data, since torch then assumes a copy.
    """
    source, result = scope.info(node.all_input_nodes[0]), scope.info(node)
    if not isinstance(source, Layout) or not isinstance(result, Layout) or source.static or source.empty:
        return None
    if (
        aliases_of(scope).sources(node)
        or _insists(node)
        or (source.dtype, source.device) != (result.dtype, result.device)
    ):
        return None
    formats = traits.has(node, Trait.SETS_MEMORY_FORMAT)
    key = obstacles_to_a_view, source, result, formats
    if key not in scope.cache:
        scope.cache[key] = _undecided(_misfits(source, result) if formats else _breaks(source, result))
    return scope.cache[key]


def _undecided(obstacles: Iterable[Obstacle]) -> list[Obstacle] | None:
    """What is left of the obstacles once all is proved that can be. None if one of them always stands."""
    possible = (obstacle for obstacle in obstacles if not any(same(n, 0) for n in obstacle))
    left: list[Obstacle] = [[n for n in obstacle if not known(n != 0)] for obstacle in possible]
    return left if all(left) else None


def strided_at_size_one(scope: Scope) -> Mapping[Node, Sequence[Obstacle]]:
    """Each `reshape` that copies as traced, but is at size 1 a view that is not contiguous."""
    if strided_at_size_one not in scope.cache:
        choices = choices_in(scope) if scope.fakes.has_symbols else ()
        found = {node: obstacles_to_a_view(scope, node) for node in choices if traits.has(node, Trait.RESHAPES)}
        scope.cache[strided_at_size_one] = {
            node: obstacles
            for node, obstacles in found.items()
            if obstacles is not None and _may_be_strided(scope.layout(node.all_input_nodes[0]), obstacles)
        }
    return scope.cache[strided_at_size_one]


def _may_be_strided(source: Layout, obstacles: Sequence[Obstacle]) -> bool:
    dynamic = [expression(n).free_symbols for n in source.size if may_be_one(n)]
    for count in range(1, len(dynamic) + 1):
        for chosen in itertools.combinations(dynamic, count):
            at_one = functools.partial(example, ones=set().union(*chosen))
            shrunk = source.at(list(map(at_one, source.size)), list(map(at_one, source.stride)), 0)
            if not shrunk.is_contiguous and all(0 in map(at_one, obstacle) for obstacle in obstacles):
                return True
    return False


def _insists(node: Node) -> bool:
    """Whether it is `to` with `copy=True`, the second of its two switches."""
    return bool(node.kwargs.get("copy")) or [argument for argument in node.args if isinstance(argument, bool)][1:] == [
        True
    ]


def _misfits(source: Layout, wanted: Layout) -> Iterator[Obstacle]:
    """A long dimension has another stride than the memory format gives it."""
    return ([source.size[dim] - 1, source.stride[dim] - wanted.stride[dim]] for dim in source.long_dims)


def _breaks(source: Layout, result: Layout) -> Iterator[Obstacle]:
    """Two long dimensions with none between them do not follow on in memory, and the new shape joins them."""
    size, stride = source.size, source.stride
    boundaries = [math.prod(result.size[dim:]) for dim in range(result.rank)]
    for outer, inner in itertools.combinations(source.long_dims, 2):
        adjacent = torch.sym_max(0, 2 - math.prod(size[outer + 1 : inner]))
        joined = (math.prod(size[outer + 1 :]) - boundary for boundary in boundaries)
        yield [size[outer] - 1, size[inner] - 1, adjacent, stride[outer] - size[inner] * stride[inner], *joined]
