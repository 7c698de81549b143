"""Example inputs: binding them to placeholders, and checking them against the graph."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.errors import InputError, brief
from refunc.ir.fakes import Fakes
from refunc.ir.layout import layout_of
from refunc.ir.nested import leaves
from refunc.ir.scope import Placement, fake_mode_of


def bind_inputs(module: GraphModule, example_inputs: object) -> dict[Node, object]:
    """The example value of each placeholder."""
    given = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else example_inputs
    if not isinstance(given, list | tuple):
        raise InputError(f"`example_inputs` is a tuple of the graph's arguments; got {type(given).__name__}")
    slots = module.graph.find_nodes(op="placeholder")
    try:
        flat = list(module.graph.process_inputs(*given))
    except Exception as error:
        raise InputError(f"`example_inputs` does not fit the graph's signature ({brief(error)})") from error
    if len(flat) != len(slots) and len(_torch.pytree.tree_leaves(flat)) == len(slots):
        flat = _torch.pytree.tree_leaves(flat)
    bound: dict[Node, object] = {}
    for slot in slots:
        if str(slot.target).startswith("*"):
            bound[slot], flat = ({}, flat) if str(slot.target).startswith("**") else (tuple(flat), [])
        elif flat or slot.args:
            bound[slot] = flat.pop(0) if flat else slot.args[0]
    if flat or len(bound) < len(slots):
        names = ", ".join(slot.name for slot in slots)
        raise InputError(f"the graph takes {len(slots)} inputs ({names}), but `example_inputs` has {len(given)}")
    return bound


def check_fit(examples: Mapping[Node, object]) -> None:
    """Refuse examples of another kind, dtype or shape than the graph was traced with."""
    for slot, example in examples.items():
        traced = slot.meta.get("val")
        if not isinstance(traced, torch.Tensor):
            continue
        if not isinstance(example, torch.Tensor):
            raise InputError(
                f"the example input for `{slot.name}` does not fit: it is {type(example).__name__}, not a tensor"
            )
        sizes = zip(layout_of(traced).size, layout_of(example).example.size)
        if (
            traced.dtype != example.dtype
            or traced.dim() != example.dim()
            or any(type(a) is int and a != b for a, b in sizes)
        ):
            raise InputError(
                f"the example input for `{slot.name}` does not fit: it is {example.dtype} with shape "
                f"{list(example.shape)}, but the graph was traced with {traced.dtype} and shape {list(traced.shape)}"
            )


def placements(examples: Mapping[Node, object]) -> dict[Node, Placement]:
    """Where the example tensors that share storage lie, in the graph's own sizes."""
    groups: dict[Hashable, list[Node]] = {}
    tensors = {slot: example for slot, example in examples.items() if isinstance(example, torch.Tensor)}
    for slot, tensor in tensors.items():
        if torch.is_tensor(slot.meta.get("val")):  # Most weights share nothing, and a layout costs more than this.
            is_plain = _torch.holds_plain_data(tensor)
            groups.setdefault(_torch.storage_id(tensor) if is_plain else Placement.of(tensor).allocation, []).append(
                slot
            )
    found = {}
    for slot in (slot for group in groups.values() if len(group) > 1 for slot in group):
        allocation, real = Placement.of(tensors[slot])
        traced = layout_of(slot.meta["val"])
        offset = real.offset if type(traced.offset) is int else traced.offset
        found[slot] = Placement(allocation, real if traced.static else traced.at(traced.size, traced.stride, offset))
    return found


def fakes_for(module: GraphModule, examples: Mapping[Node, object]) -> Fakes:
    given = (fake.fake_mode for fake in leaves(list(examples.values()), _torch.FakeTensor))
    return Fakes(fake_mode_of(module) or next(given, None))
