"""Which elements a view reaches: the steps from a node to it, alone or in the tree of all views of a storage."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from torch.fx import Node

from refunc.ir.layout import Layout
from refunc.ops.steps import Detach, Step

_Self = TypeVar("_Self", bound="ViewTree")
_Layout = TypeVar("_Layout", bound=Layout | None)


@dataclass(frozen=True)
class View:
    """A view of a tensor of the graph. It need not have a node of its own."""

    source: Node
    steps: tuple[Step, ...] = ()
    same_object: bool = False  # Eager returns the argument itself, so `t_` on one changes both.


@dataclass(eq=False)
class ViewTree(Generic[_Self, _Layout]):
    """One view in such a tree. Removing writes and putting them back each add what they track."""

    layout: _Layout
    parent: _Self | None = None
    step: Step | None = None  # None where it shows just what its parent shows.
    inexact: bool = field(init=False, default=False)  # At size 1 it has another shape than its layout says.

    def __post_init__(self) -> None:
        if self.parent is not None:
            above = self.parent.layout
            self.inexact = self.parent.inexact or bool(self.step and above and self.step.deciding_sizes(above))

    def upwards(self: _Self) -> Iterator[_Self]:
        """This view, then each one above it."""
        view: _Self | None = self
        while view is not None:
            yield view
            view = view.parent

    def path(self: _Self) -> list[_Self]:
        return list(self.upwards())

    def steps(self) -> tuple[Step, ...]:
        """From the top down, without those that only cut off gradients."""
        return tuple(view.step for view in reversed(self.path()) if view.step and type(view.step) is not Detach)
