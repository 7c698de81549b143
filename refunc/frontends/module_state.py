"""What a model does to itself while it is traced.

torch's tracers forget most assignments, fix Python values as they find them, and leave the model changed.
Here an assignment becomes a write, what no graph can carry is named, and the model is put back.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Collection, Iterator, Mapping
from typing import TypeVar

import torch

from refunc import _torch
from refunc._torch import pytree
from refunc.driver.snapshot import Snapshot
from refunc.errors import UnsupportedWriteError, warn
from refunc.frontends.watch import Watch
from refunc.ir.fakes import share_storage
from refunc.ir.sizes import SYMBOLIC, same_shape

_PLAIN_VALUES = (int, float, complex, str, enum.Enum, type(None))
_MOST_NAMED = 6
_T = TypeVar("_T")


class StateChanges:
    """Follows the calls of one model. Each is `begin`, the call under `watch`, then `finish`."""

    def __init__(self, mod: torch.nn.Module, watch: Watch | None = None) -> None:
        self.mod, self.watch = mod, watch or Watch()
        self.borrowed: Collection[str] = ()  # Buffers that are not the model's own, and only stand in for its tensors.
        self.assigned: list[str] = []  # The paths of the tensors that were assigned, and that a later call reads.
        self.fixed: list[str] = []  # The paths of what changed, but stays in the graph as it was traced.

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Afterwards, put back the model's attributes at any depth, the data of its tensors, and the grad mode."""
        before = Snapshot(self.mod)
        try:
            with _torch.modes_restored():
                yield
        finally:
            self.watch.active = False
            before.restore()
            self.watch.undo_writes()

    def begin(self) -> None:
        with _torch.unobserved():
            self.before, self.watch.read = Snapshot(self.mod), {}
            self._versions = {path: _torch.version_of(self._traced(t)) for path, t in self.before.tensors.items()}
        self.watch.active = True

    def finish(self, results: _T) -> _T:
        """Copy each assigned tensor into the one that it replaced. Returns the results, kept from those copies."""
        old = self.before.tensors
        with _torch.unobserved():
            new = self._assignments(Snapshot(self.mod), results)
            targets = {self._allocation(old[path]) for path in new}
            exposed = {id(t) for t in pytree.tree_leaves((results, new)) if self._allocation(t) in targets}
        if exposed:
            results, new = pytree.tree_map(lambda leaf: leaf.clone() if id(leaf) in exposed else leaf, (results, new))
        for path, value in new.items():
            _without_gradient(old[path]).copy_(_without_gradient(value))
        self.watch.active = False
        return results

    def _assignments(self, after: Snapshot, results: object) -> dict[str, torch.Tensor]:
        old, held = self.before.tensors, after.tensors
        moved = [value for path, value in held.items() if value is not old.get(path)]
        read = {*self.watch.read, *map(id, (*moved, *pytree.tree_leaves(results)))}
        self.fixed = list(_python_changes(self.before.values, after.values))
        new, misfits = {}, []
        for path, tensor in old.items():
            value = held.get(path)
            if (
                value is tensor
                or value is self._traced(tensor)
                or (_torch.holds_plain_data(tensor) and id(tensor) not in read)
            ):
                continue
            if value is not None and value.dtype == tensor.dtype and same_shape(value.shape, tensor.shape):
                new[path] = value
            elif id(tensor) not in read:
                self.fixed.append(path)
            else:
                misfits.append(path)
        self.assigned = [*new, *misfits]
        if misfits:
            raise UnsupportedWriteError(
                f"the model replaces `{misfits[0]}` by a value of another shape or dtype, which no graph signature "
                "can describe. Allocate it at its full size and write into it, or return the new value."
            )
        if new:
            self._check_sharing(new, held, read)
        return new

    def _check_sharing(
        self, new: Mapping[str, torch.Tensor], held: Mapping[str, torch.Tensor], read: Collection[int]
    ) -> None:
        """A copy stands for an assignment only if it neither parts nor joins tensors whose sharing shows."""
        old = self.before.tensors
        was = {self._allocation(old[path]): path for path in new}
        now = {self._allocation(value): path for path, value in new.items()}
        for other, tensor in old.items():
            if other not in held or other in self.borrowed or not (id(tensor) in read or other in new):
                continue
            path = was.get(self._allocation(tensor))
            if path and held[other] is not new[path]:
                raise _sharing_changes(path, other, "no longer")
            path = now.get(self._allocation(held[other]))
            apart = path and self._allocation(old[path]) != self._allocation(tensor)
            if path and apart and (self._was_written(old, path) or self._was_written(old, other)):
                raise _sharing_changes(path, other, "come to")

    def _traced(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.watch.stand_ins.get(id(tensor), tensor)

    def _allocation(self, value: object) -> int:
        value = self._traced(value) if isinstance(value, torch.Tensor) else value
        return (
            _torch.storage_id(value) if isinstance(value, torch.Tensor) and share_storage(value, value) else id(value)
        )

    def _was_written(self, old: Mapping[str, torch.Tensor], path: str) -> bool:
        return _torch.version_of(self._traced(old[path])) != self._versions[path]

    def warn(self) -> None:
        if self.fixed:
            names = ", ".join(f"`{path}`" for path in self.fixed[:_MOST_NAMED])
            rest = f" and {len(self.fixed) - _MOST_NAMED} more" if len(self.fixed) > _MOST_NAMED else ""
            warn(
                f"the model changes {names}{rest}, but every call of the graph acts as this first one did. "
                "If later calls depend on that state, keep it in a tensor of fixed shape that exists before the trace."
            )


def _without_gradient(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _sharing_changes(path: str, other: str, how: str) -> UnsupportedWriteError:
    return UnsupportedWriteError(
        f"the model assigns `{path}`, so that it and `{other}` {how} share storage, which no graph signature can "
        "describe. Give each a tensor of its own, with clone()."
    )


def _python_changes(before: Mapping[str, object], after: Mapping[str, object]) -> Iterator[str]:
    """The outermost paths at which anything but a tensor that was there already has changed."""
    reported: set[str] = set()
    for path in {**before, **after}:
        if path.rpartition(".")[0] in reported:
            reported.add(path)
        elif _has_changed(path, before, after):
            reported.add(path)
            yield path


def _has_changed(path: str, before: Mapping[str, object], after: Mapping[str, object]) -> bool:
    old, new = before.get(path), after.get(path)
    if isinstance(old, torch.Tensor):
        return False
    if path not in before:  # Anything else that appears is most often a cached property.
        return isinstance(new, (torch.Tensor, float, *SYMBOLIC)) or type(new) is int
    if isinstance(old, _PLAIN_VALUES):
        return old is not new and (type(old) is not type(new) or old != new)
    return isinstance(old, list | dict | set) and isinstance(new, list | dict | set) and len(old) != len(new)
