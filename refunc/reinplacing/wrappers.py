"""The custom write inside torch's `auto_functionalized` and `auto_functionalized_v2`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing import assumptions
from refunc.aliasing.links import Slot
from refunc.aliasing.views import View
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope
from refunc.ops import effects, subgraphs, view_rules
from refunc.ops.step_search import box_as_in_example, steps_between
from refunc.ops.steps import Anywhere, Permute, Select, Slice, Step
from refunc.reinplacing.updates import Call, Update

aten = torch.ops.aten


def is_wrapper(node: Node) -> bool:
    return subgraphs.rule_of(node).copies_for_op


def counts_from_storage(node: Node) -> bool:
    """Whether a wrapper finds some view by its offset in the storage."""
    return is_wrapper(node) and any(name.endswith("_storage_offset") for name in node.kwargs)


def served_by(scope: Scope, clone: Node) -> list[Node]:
    """The wrappers for which a clone fixes the strides or the offset of a base, if that is all that it does."""
    if clone.target is not aten.clone.default:
        return []
    source = clone.all_input_nodes[0]
    base = next(iter(clone.users)) if [user.target for user in clone.users] == [aten.permute.default] else clone
    if len(base.users) > 1 or not scope.layout(clone).same_strides(scope.layout(source)):
        return []
    served = dict(_wrappers_in_turn(scope, base))
    # In place too, any other step would find its part by the strides.
    logical = all(isinstance(step, Select | Slice | Permute) for steps in served.values() for step in steps)
    return list(served) if logical or source not in assumptions.following_inputs(scope) else []


def _wrappers_in_turn(scope: Scope, base: Node) -> Iterator[tuple[Node, list[Step]]]:
    """The chain of wrappers that update `base` one after another, each with the steps to the views that it writes."""
    while (wrapper := next(filter(is_wrapper, base.users), None)) and (update := unwrapped(scope, wrapper)):
        slots = [slot for slot, part in update.targets.items() if part.source is base]
        if not slots or update.call is None:
            return
        yield wrapper, [step for part in update.call.written if part.source is base for step in part.steps]
        base = next((user for user in wrapper.users if user.args[1] == slots[0]), wrapper)


def unwrapped(scope: Scope, node: Node) -> Update | None:
    """A wrapper returns the op's results, then the new value of each tensor that it cloned."""
    op = _torch.aten_op(node.args[0])
    if op is None or torch.Tag.out in op.tags or any(effects.signature(op).returns) or "val" not in node.meta:
        return None
    named, cloned = _arguments(scope, node, op)
    if any(isinstance(base, list | tuple) for base in cloned):
        return None
    first = len(scope.parts(node)) - len(cloned)
    targets: dict[Slot, View] = {
        first + index: View(base) for index, base in enumerate(cloned) if isinstance(base, Node)
    }
    return Update(node, targets, Call(op, named), is_scatter=True) if targets and first == _count(op) else None


def _arguments(scope: Scope, node: Node, op: OpOverload) -> tuple[dict[str, object], Sequence[object]]:
    """The op's arguments by name, with a View for each that it writes, and what the wrapper clones."""
    spec = effects.signature(op)
    named: dict[str, object] = {name: node.kwargs[name] for name in spec.names if name in node.kwargs}
    if "_all_bases" in node.kwargs:  # auto_functionalized_v2
        bases = leaves(node.kwargs["_all_bases"], Node)
        return named | {name: _argument(scope, node, f"_{name}", bases) for name in spec.written}, bases
    views = {name: mapped(lambda tensor: tensor and View(tensor), named.get(name)) for name in spec.written}
    return named | views, [named.get(name) for name in spec.names if name in spec.written]


def _count(op: OpOverload) -> int:
    """An op without results has None in their place."""
    return max(1, len(effects.signature(op).returns))


def _argument(scope: Scope, node: Node, prefix: str, bases: list[Node]) -> View | list[object] | None:
    given = {name.removeprefix(f"{prefix}_"): value for name, value in node.kwargs.items() if name.startswith(prefix)}
    described = scope.infos(given)
    if "length" in described:
        length = described["length"]
        return None if length is None else [_argument(scope, node, f"{prefix}_{i}", bases) for i in range(length)]
    if described.get("base_index") is None:
        return None
    base = bases[described["base_index"]]
    whole = scope.layout(base)
    if "storage_offset" in described:
        place = whole.at(described["size"], described["stride"], described["storage_offset"])
        steps = _selections(whole, place) or steps_between(scope, whole, place)
        return View(base, (Anywhere(place, relative=False),) if steps is None else tuple(steps))
    if "slice_dim" in described:
        dim, start, end = (described[f"slice_{key}"] for key in ("dim", "start", "end"))
        return View(base, tuple(view_rules.slicing(whole, dim, start, end, 1, end - start)))
    return View(base)


def _selections(whole: Layout, place: Layout) -> list[Step]:
    """For a row that a dynamic size may lack. `select` then fails as the wrapper does, where a slice would shrink."""
    found = box_as_in_example(whole, place)
    if found is None or found.inside or not found.layout.same_elements(place):
        return []
    return found.steps if all(isinstance(step, Select | Permute) for step in found.steps) else []
