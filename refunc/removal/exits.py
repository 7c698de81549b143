"""What becomes of writes to a graph's inputs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch.fx import Node


@dataclass(frozen=True)
class CopyBack:
    """For a GraphModule: it ends with one `copy_` into each written input."""


@dataclass(frozen=True)
class AsMutations:
    """For an ExportedProgram: the last value of each written input is one more output."""

    declared: Collection[Node] = ()  # Inputs whose last value is an output already.
    parameters: Collection[Node] = ()  # Leaves, whose new value needs no gradient.


@dataclass(frozen=True)
class AsResults:
    """For a subgraph: the last values of these inputs are more results, whether or not it writes them."""

    inputs: Sequence[Node] = ()
    dropped: Collection[int] = ()  # Positions of results to leave out.


@dataclass(frozen=True)
class Discarded:
    """For a table entry, which works on copies: nobody sees the inputs afterwards."""


Exit: TypeAlias = CopyBack | AsMutations | AsResults | Discarded
