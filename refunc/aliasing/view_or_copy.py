"""Calls such as `reshape`, which return a view or a copy as their argument's strides and sizes allow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence, Set

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing.regions import aliases_of
from refunc.errors import FakeRunError
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope, is_input
from refunc.ir.sizes import Int, may_be_one
from refunc.ir.value import Value
from refunc.ops import effects, record

# By name, so that methods count too. Each returns a view or a copy, as its argument's strides allow.
_VIEW_OR_COPY = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}

_MOST_SYMBOLS = 4


def stem_of(node: Node) -> str:
    """The name of the op or method, without its overload."""
    return effects.called_name(node).partition(".")[0] if node.op in ("call_function", "call_method") else ""


def chooses(node: Node) -> bool:
    name = stem_of(node)
    return name in _VIEW_OR_COPY or (name == "to" and bool(leaves((node.args, node.kwargs), torch.memory_format)))


def last_read(scope: Scope, nodes: Iterable[Node]) -> float:
    """The position of the last use of any of these. The caller reads an input after all else."""
    return max(
        (math.inf if is_input(each) else scope.position[user] for each in nodes for user in each.users), default=0
    )


def choice_shows(scope: Scope, node: Node) -> bool:
    """Whether a write after this call, to its result or to its argument, is followed by a read of the other."""
    aliases, position = aliases_of(scope), scope.position
    below = {node, *(user for user in aliases.users(node) if aliases.sources(user))}
    whole = set().union(*aliases.components([node, node.all_input_nodes[0]]))
    below &= whole

    def first_write(side: Set[Node]) -> float:
        users = (user for each in side for user in each.users if each in aliases.written(user))
        return min((position[user] for user in users if position[user] > position[node]), default=math.inf)

    return first_write(below) < last_read(scope, whole - below) or first_write(whole - below) < last_read(scope, below)


def sizes_that_make_a_view(scope: Scope, node: Node) -> Iterator[list[torch.SymInt]]:
    """For a call that copies: each smallest set of dynamic sizes that, all being 1, would make it a view."""
    source = scope.info(node.all_input_nodes[0])
    if not isinstance(source, Layout) or source.depends_on_data or aliases_of(scope).sources(node):
        return
    sizes = [n for n in source.size if isinstance(n, torch.SymInt) and may_be_one(n)][:_MOST_SYMBOLS]
    found: list[set[int]] = []
    for chosen in (set(each) for k in range(len(sizes)) for each in itertools.combinations(range(len(sizes)), k + 1)):
        if not any(smaller < chosen for smaller in found) and _is_view_at(scope, node, [sizes[i] for i in chosen]):
            found.append(chosen)
            yield [sizes[i] for i in chosen]


def _is_view_at(scope: Scope, node: Node, ones: Sequence[torch.SymInt]) -> bool:
    def number(n: Int) -> int:
        return n if isinstance(n, int) else _torch.value_where_one(n, ones)

    def sampled(info: object) -> object:
        if isinstance(info, Layout):
            return info.at(list(map(number, info.size)), list(map(number, info.stride)), 0)
        return number(info) if isinstance(info, torch.SymInt) else info

    call = mapped(sampled, record.described_call(scope, node))
    try:
        recording = record.record(scope.fakes, record.as_function(scope, node), call, {})
    except FakeRunError:
        return False  # The graph does not serve these sizes.
    return any(each.owner in recording.inputs for each in leaves(recording.result, Value))
