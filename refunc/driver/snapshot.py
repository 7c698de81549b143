"""Everything that a model holds, in its own objects too: by path, and so that it can be put back."""

from __future__ import annotations

import collections
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch

from refunc import _torch
from refunc.ir.modules import state_of

_ATOMS = (int, float, complex, str, bytes, type(None), torch.Tensor, type, types.ModuleType)
# A logger, a lock or a queue is shared with the rest of the process, and is no state of the model.
_FOREIGN = {*sys.stdlib_module_names, "torch", "sympy"}
_STATEFUL = (types.SimpleNamespace, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_Members = Iterable[tuple[object, object]]


class Snapshot:
    """`values` has the shortest path to each value, such as `layer.weight` or `cache.layers.0.keys`."""

    def __init__(self, root: object) -> None:
        self.values: dict[str, object] = {}
        self._undo: list[Callable[[], None]] = []
        pending, seen = [("", root)], {id(root)}
        for prefix, holder in pending:
            for index, (key, value) in enumerate(self._members(holder)):
                path = f"{prefix}{key if isinstance(key, str | int) else index}"
                self.values[path] = value
                if not isinstance(value, _ATOMS) and id(value) not in seen:
                    seen.add(id(value))
                    pending.append((f"{path}.", value))

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {path: value for path, value in self.values.items() if isinstance(value, torch.Tensor)}

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _members(self, holder: object) -> Iterator[tuple[object, object]]:
        if _torch.is_scripted(holder):  # Its tensors lie in C++.
            self._undo.append(functools.partial(_torch.swap_in, holder, state := state_of(holder)))
            yield from state.items()
            return
        if isinstance(holder, torch.nn.Module):
            for registry in _torch.registries(holder):
                yield from self._of_dict(registry)
            own = _torch.bookkeeping_of(holder)
            yield from (item for item in self._of_dict(vars(holder)) if item[0] not in own)
            return
        if isinstance(holder, dict):
            yield from self._of_dict(holder)
        elif isinstance(holder, tuple):
            yield from enumerate(holder)
        elif isinstance(holder, list | set | collections.deque):
            self._undo.append(functools.partial(_refill, holder, list(holder)))
            yield from enumerate(holder)
        if isinstance(holder, torch.optim.Optimizer):  # The groups have their own copy of each default.
            yield from (item for item in self._of_dict(vars(holder)) if item[0] != "defaults")
        elif isinstance(holder, _STATEFUL) or str(type(holder).__module__).partition(".")[0] not in _FOREIGN:
            yield from self._of_dict(getattr(holder, "__dict__", None))
            slots = _slots(holder)
            self._undo.append(functools.partial(_reset_slots, holder, slots))
            yield from ((slot.__name__, value) for slot, value in slots.items())

    def _of_dict(self, holder: object) -> _Members:
        if not isinstance(holder, dict):
            return ()
        self._undo.append(functools.partial(_reset, holder, saved := dict(holder)))
        return saved.items()


def _identical(now: Iterable[object], saved: Iterable[object]) -> bool:
    return list(map(id, now)) == list(map(id, saved))


def _reset(holder: dict[object, object], saved: Mapping[object, object]) -> None:
    if not (_identical(holder, saved) and _identical(dict(holder).values(), saved.values())):
        holder.clear()
        for key, value in saved.items():
            holder[key] = value


def _refill(holder: list[object] | set[object] | collections.deque[object], saved: list[object]) -> None:
    if not _identical(holder, saved):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(saved)


def _slots(holder: object) -> dict[types.MemberDescriptorType, object]:
    classes = (each for each in type(holder).__mro__ if "__slots__" in vars(each))
    slots = (slot for each in classes for slot in vars(each).values() if isinstance(slot, types.MemberDescriptorType))
    return {slot: slot.__get__(holder) for slot in slots if hasattr(holder, slot.__name__)}


def _reset_slots(holder: object, saved: Mapping[types.MemberDescriptorType, object]) -> None:
    for slot in _slots(holder).keys() - saved.keys():
        slot.__delete__(holder)
    for slot, value in saved.items():
        slot.__set__(holder, value)
