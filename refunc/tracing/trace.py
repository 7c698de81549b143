"""What a trace is asked for, and what it gives."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc._torch import Branch, pytree
from refunc.ir.commit import commit, needed_calls
from refunc.ir.value import Argument, Value
from refunc.tracing import module_calls
from refunc.tracing.history import History
from refunc.tracing.leaks import Made


class Level(enum.Enum):
    PRE_DISPATCH = enum.auto()  # Above autograd, with composite ops whole.
    INFERENCE = enum.auto()  # Below it, without gradients.
    JOINT = enum.auto()  # Below it, with a backward pass.


@dataclass(frozen=True)
class Setting:
    level: Level
    method: str = "forward"
    as_export: bool = False  # It traces as torch.export does, and not as AOTAutograd.
    disguises: bool = False  # The model's fake tensors have the classes that its real ones would.
    shows_state_only: bool = False  # No graph is made of it, so it takes tensor subclasses and generators.
    shares_state: bool = False  # Another method may read what this one assigns.
    preserved: Sequence[str] = ()  # The modules whose calls are noted.
    around: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


@dataclass
class Trace:
    history: History
    arguments: list[Value | None]  # None for a constant.
    inputs: dict[Value, torch.Tensor]  # The tensors that the model holds, and its literals.
    literals: set[Value]
    fixed: set[int]  # The allocations whose values Python code has read.
    outputs: list[Argument]
    out_spec: pytree.TreeSpec
    module_calls: list[module_calls.Call]
    changes: list[str]  # The paths of what it has changed, but for assigned tensors.
    assigned: list[str]  # The paths of those.
    replaced: dict[int, torch.Tensor]  # By the id of each assigned tensor, the old one.
    discarded: list[Value]  # The gradients that it has read, and then set to None.
    branches: list[Branch]  # On dynamic sizes.
    leftovers: Made = field(default_factory=dict)  # The fake tensors that outlive it.
    new_state: dict[int, str] = field(default_factory=dict)  # Names for the inputs that a first call would make.

    @property
    def written(self) -> set[int]:
        """The allocations."""
        return {allocation(self.inputs[value]) for value in self.history.writes if value in self.inputs}

    def used_inputs(self) -> dict[Value, torch.Tensor]:
        draft = self.history.draft
        draft.rewire(draft.scope.graph.output_node(), (tuple(self.outputs),), {})
        needed_calls(draft)
        return {value: tensor for value, tensor in self.inputs.items() if value.live}

    def add_input(self, op: str, name: str, values: Sequence[Value | None]) -> Node:
        """A placeholder, or the fetch of an attribute, for these values."""
        graph = self.history.draft.scope.graph
        node = _torch.add_node(graph, name, op, name, (), {}, before=graph.output_node())
        for value in filter(None, values):
            value.node = node
        return node

    def module(self) -> GraphModule:
        """Once each used input has its node. No code is generated."""
        draft = self.history.draft
        commit(draft)
        draft.calls.clear()  # The draft is part of a cycle, which would leave all of them to the collector.
        return draft.scope.module


def allocation(tensor: torch.Tensor) -> int:
    """The same for real tensors that share a storage."""
    return _torch.storage_id(tensor) if _torch.holds_plain_data(tensor) else id(tensor)
