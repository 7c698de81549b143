"""What becomes of writes to a graph's inputs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch.fx import Node

from refunc.errors import refusal
from refunc.ir import overlap
from refunc.ir.lattice import Answer
from refunc.removal.plan import Plan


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
    """For a decomposition, which works on copies: nobody sees the inputs afterwards."""


@dataclass(frozen=True)
class InPlace:
    """For a subgraph whose operands lie in a storage with a kept write: writes to its inputs stay writes."""


Exit: TypeAlias = CopyBack | AsMutations | AsResults | Discarded | InPlace


def check_inputs(plan: Plan, exit: Exit) -> None:
    """Refuse what this exit cannot do to the graph's inputs."""
    for node, root in plan.written_inputs.items():
        write = root.storage.written[root]
        if isinstance(exit, Discarded):
            if node.op == "get_attr":
                raise refusal(
                    write, "It writes to a tensor from outside, which would be state of its own. Write to a clone."
                )
        elif root.storage.base.node in (None, node) and overlap.overlaps_itself(root.layout) is Answer.YES:
            reason = f"It writes to `{node}`, whose elements overlap, so no copy can update it."
            raise refusal(write, f"{reason} Pass in the tensor before it is expanded.")
    for node, write in () if isinstance(exit, Discarded) else plan.reshaped_inputs.items():
        raise refusal(
            write,
            f"It changes the shape, strides or storage of the input `{node.name}`, which a functional graph "
            "cannot do for its caller. Use the out-of-place view, or pass a tensor of the final shape.",
        )
