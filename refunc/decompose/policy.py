"""What a caller asks of the engine."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from refunc._torch import OpOverload
from refunc.decompose.request import Router
from refunc.decompose.table import Decomposition, Operator
from refunc.ops.selection import Selector
from refunc.simplify.consumers import Consumer


class Composites(enum.Enum):
    """What becomes of composite ops, such as `matmul`."""

    AS_IN_GRAPH = enum.auto()  # KEPT if the graph given holds any, else DECOMPOSED. The driver decides.
    DECOMPOSED = enum.auto()  # Those that a decomposition calls become `mm`, views and so on.
    KEPT = enum.auto()
    SEARCHED = enum.auto()  # Kept, unless one calls an op in the table: a tracer that follows would decompose it too.


class Guards(enum.Enum):
    """Who answers for the shape guards that a decomposition adds."""

    OWN = enum.auto()  # The result checks them. A decomposition seen to fail at an allowed size is refused.
    CHECKED = enum.auto()  # The result checks them, and nothing is refused, as in torch's own lowering.
    TRACER = enum.auto()  # A trace is under way, and records them.


@dataclass(frozen=True)
class Policy:
    table: Mapping[Operator, Decomposition] = field(default_factory=dict)
    composites: Composites = Composites.AS_IN_GRAPH
    guards: Guards = Guards.OWN
    only: Selector | None = None  # Which nodes of the caller's graph to decompose, if not all.
    keep: Selector | None = None  # The writes that stay in place.
    fallback: Callable[[OpOverload], Sequence[Decomposition]] | None = None  # To try after the table's.
    legal: Selector | None = None  # Nodes that stay whole. A decomposition that leaves others yields to the next.
    # Chooses among those, for one run. It is given the policy, and whether the graph at hand is a fragment's.
    router: Callable[[Policy, Callable[[], bool]], Router] | None = None
    inlined: Selector | None = None  # The regions, such as those of no_grad, whose nodes move into the graph around.
    as_torch: bool = False  # The form of torch's lowering: no dead code, its `meta`, and its order of inputs.
    consumer: Consumer = Consumer.EAGER

    @property
    def for_runtime(self) -> bool:
        return self.consumer is Consumer.RUNTIME

    @property
    def tolerated(self) -> Collection[OpOverload]:
        """Ops that are not legal, but may stay where nothing else will do: a runtime may not need the copy."""
        return [torch.ops.aten.clone.default] if self.for_runtime else []

    @property
    def decomposes(self) -> bool:
        return bool(self.table) or self.fallback is not None
