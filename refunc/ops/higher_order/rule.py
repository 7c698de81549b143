"""What refunc must know of a higher-order op."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from torch.fx import Node

from refunc.ir.draft import Draft
from refunc.ir.value import Value

_T = TypeVar("_T")


class Runs(enum.Enum):
    """How an op runs its subgraphs."""

    ONCE = enum.auto()
    ONE_BRANCH = enum.auto()
    REPEATEDLY = enum.auto()  # The last one is the body. One before it is the condition.
    WITH_BACKWARD = enum.auto()  # The first returns its results and what it saves. The second is its derivative.
    UNKNOWN = enum.auto()  # refunc does not know how, so they may write no operand, and gain no result.
    SEALED = enum.auto()  # On copies, so their writes do not show outside.


class Written(NamedTuple):
    target: Node
    value: Value
    tracked: bool  # Whether autograd sees the write.


class Outcome(NamedTuple):
    """What the functional form of a higher-order op gives."""

    written: list[Written]
    results: list[Value | None]  # None where the result is a view of an operand.


class Kernel(Protocol):
    """Code that refunc cannot see into, and that says which arguments it writes."""

    def written(self, node: Node) -> list[Node]: ...

    def functional_form(self, draft: Draft, node: Node, values: Mapping[Node, Value]) -> Outcome: ...


@dataclass(frozen=True)
class Rule:
    """Numbers are positions in the node's `args`. Subgraphs take carried, then mapped, then shared operands."""

    runs: Runs = Runs.UNKNOWN
    carried: int | None = None  # Each turn of a loop gives these to the next.
    mapped: int | None = None  # Each turn takes one row of these.
    shared: int | slice | None = None  # A slice, if they are the last arguments and not a list of their own.
    # The arguments that it returns as they are, in the order of its results: none if all are new, and None if
    # that cannot be told. Without this function, its results are those of its subgraphs.
    returns: Callable[[Node], Sequence[object] | None] | None = None
    grad: Callable[[Node], bool] | None = None  # The grad mode of its subgraphs, if it sets one.
    autocast: bool = False  # Its first arguments are those of `torch.autocast`, for its subgraph.
    inlined: bool = False  # torch's lowering leaves no trace of it.
    wraps: int | None = None  # An op that it calls on the other arguments.
    copies_for_op: bool = False  # It runs an op that writes on copies, and returns them.
    cache_key: int | None = None  # The name under which compilers keep its subgraph.
    to_carry: str | None = None  # The op that it becomes, if it has to carry a value and cannot.
    kernel: Kernel | None = None
    opaque: bool = False  # Where `returns` gives None, the call has unknown effects.

    def groups(self, args: Sequence[_T]) -> list[list[_T]]:
        """The carried, mapped and shared operands."""
        groups = (() if place is None else args[place] for place in (self.carried, self.mapped, self.shared))
        return [list(group) if isinstance(group, Sequence) else [group] for group in groups]

    def regrouped(self, args: Sequence[_T], *groups: Sequence[_T]) -> list[_T | Sequence[_T]]:
        """`args`, with these as the carried, mapped and shared operands."""
        new: list[_T | Sequence[_T]] = list(args)
        for place, group in zip((self.carried, self.mapped, self.shared), groups):
            if isinstance(place, slice):
                new[place] = group
            elif place is not None:
                new[place] = list(group) if isinstance(args[place], list) else tuple(group)
        return new
