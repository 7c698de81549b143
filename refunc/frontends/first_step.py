"""The state of an optimizer that has not run yet.

Its first step makes that state, then updates it. One graph serves all steps if the state can be made ahead, and if
a later step on that state computes just what the first one does. Two recorded steps show both.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.optim import Optimizer

from refunc import _torch
from refunc.errors import UnsupportedWriteError
from refunc.frontends.step_graph import StepGraph
from refunc.ir.layout import key_of, layout_of
from refunc.ir.scope import fetch
from refunc.ops import traits
from refunc.ops.dead_code import must_stay
from refunc.ops.traits import Trait

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)


class Place(NamedTuple):
    """Where a value lies in an optimizer's state."""

    optimizer: Optimizer
    weight: torch.Tensor
    name: str  # Empty for a state that holds nothing.

    @property
    def value(self) -> object:
        return self.optimizer.state[self.weight].get(self.name)


class Noting(dict[str, object]):
    """The state for one weight. `first` has each new value as it was when it was put in."""

    setdefault, update = MutableMapping.setdefault, MutableMapping.update  # type: ignore[assignment]

    def __init__(self, given: Mapping[str, object] | None = None) -> None:
        super().__init__(given or {})
        self.first: dict[str, object] = {}

    def __setitem__(self, key: str, value: object) -> None:
        if self.get(key) is None and value is not None:
            self.first[key] = value.clone() if isinstance(value, torch.Tensor) else value
        super().__setitem__(key, value)


Record = Callable[[Callable[[], Sequence[object]]], StepGraph]


def learn_state(
    record: Record, optimizers: Sequence[Optimizer], real: Mapping[int, torch.Tensor]
) -> tuple[list[tuple[Place, object]], StepGraph]:
    """The values that the first step starts from, which are also put in place, and a step on them.

    The states must be `Noting`. `real` has the real tensors by the ids of the step's inputs.
    """
    new: list[tuple[Place, object]] = []

    def lasts_and_firsts() -> list[object]:
        states = ((optimizer, *item) for optimizer in optimizers for item in optimizer.state.items())
        for optimizer, weight, state in states:
            first = getattr(state, "first", {}) if state else {"": None}
            new.extend((Place(optimizer, weight, name), each) for name, each in first.items())
        return _tensors([*(place.value for place, _ in new), *(each for _, each in new)])

    first = record(lasts_and_firsts)
    if not new:
        return [], first
    outputs, known = first.functionalize(), {slot: real[key] for key, slot in first.slots.items() if key in real}
    names = {slot: key for key, slot in first.slots.items()}
    for index, (place, value) in enumerate(new):
        if (copy := outputs.pop(first.out_spec.num_leaves + len(new) + index, None)) is not None:
            value = _computed(first.module, copy, known, place.optimizer)
            names[copy.all_input_nodes[0]] = id(value)
        new[index] = place, value
        put(place, value)
    later, numbers = record(lambda: _tensors([place.value for place, _ in new])), dict[Hashable, int]()
    before = _results(first.module, outputs, names, numbers)
    after = _results(later.module, later.functionalize(), {slot: key for key, slot in later.slots.items()}, numbers)
    if before != {label: each for label, each in after.items() if label not in {id(value) for _, value in new}}:
        raise _differs(new[0][0].optimizer)
    return new, later


def put(place: Place, value: object) -> None:
    state = place.optimizer.state
    state[place.weight] = Noting({**state[place.weight], **({place.name: value} if place.name else {})})


def readers(node: Node) -> set[object]:
    """The ops that read the values of a node of a functional graph."""
    reading = (user for user in node.users if not _reads_no_values(user))
    return {op for user in reading for op in (readers(user) if user.target in _COPIES else [user.target])}


def _tensors(values: Sequence[object]) -> list[object]:
    return [each if isinstance(each, torch.Tensor) else None for each in values]


def _differs(optimizer: Optimizer) -> UnsupportedWriteError:
    return UnsupportedWriteError(
        f"the first step of this {type(optimizer).__name__} differs from the later ones, and one graph cannot be "
        "both. Run one step before the export, so that the optimizer has its state."
    )


def _reads_no_values(node: Node) -> bool:
    """Of its first argument."""
    return node.target is aten.fill.Scalar or traits.has(node, Trait.READS_SHAPE_ONLY)


def _computed(module: GraphModule, result: Node, known: Mapping[Node, torch.Tensor], optimizer: Optimizer) -> object:
    """The real value of a node, which may rest on the weights, but not on the batch or on chance."""
    needed, pending = set(), [result]
    while pending:
        node = pending.pop()
        if node not in known and (node.op == "placeholder" or must_stay(node)):
            raise _differs(optimizer)
        if node not in needed:
            needed.add(node)
            pending += node.all_input_nodes[_reads_no_values(node) :]
    values = {node: known[node].detach() for node in needed & known.keys()}

    def value(node: Node) -> torch.Tensor:
        if node in values:
            return values[node]
        layout = layout_of(node.meta["val"]).example
        return torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device=layout.device)

    with _torch.isolated():
        for node in sorted(needed - known.keys()):
            args, kwargs = _torch.map_nodes((node.args, node.kwargs), value)
            values[node] = node.target(*args, **kwargs) if callable(node.target) else fetch(module, node.target)
    return values[result]


def _results(
    module: GraphModule, outputs: Mapping[Hashable, Node], names: Mapping[Node, int], numbers: dict[Hashable, int]
) -> dict[Hashable, int]:
    """A number for each output. Graphs that share `numbers` get equal ones for the same calls on the same names."""
    found: dict[Node, int] = {}
    for node in module.graph.nodes:
        key: Hashable
        if node in names:
            key = names[node]
        elif node.target in _COPIES:
            found[node] = found[node.all_input_nodes[0]]
            continue
        elif node.op == "get_attr":
            content = fetch(module, str(node.target))
            key = "constant", key_of(content.tolist() if isinstance(content, torch.Tensor) else None)
        else:
            key = node.target, key_of(_torch.map_nodes((node.args, node.kwargs), lambda each: f"%{found[each]}"))
        found[node] = numbers.setdefault(key, len(numbers))
    return {names.get(label, label) if isinstance(label, Node) else label: found[n] for label, n in outputs.items()}
