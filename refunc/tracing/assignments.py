"""What a model does to itself in one call: an assigned tensor becomes a write, and any other change is named."""

from __future__ import annotations

import collections
import enum
from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol, TypeVar

import torch

from refunc import _torch
from refunc._torch import pytree
from refunc.driver.holders import has_state
from refunc.driver.snapshot import Snapshot
from refunc.errors import UnsupportedWriteError
from refunc.ir.layout import key_of
from refunc.ir.sizes import SYMBOLIC, same_shape

_T = TypeVar("_T")
_VALUES = (int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, *SYMBOLIC)
_CONTAINERS = (list, tuple, dict, set, collections.deque)
_MISSING = object()


class TensorFacts(Protocol):
    """What a tracer has seen of the tensors that the model holds."""

    def traced(self, tensor: torch.Tensor) -> torch.Tensor: ...
    def matters(self, tensor: torch.Tensor) -> bool: ...
    def was_read(self, tensor: torch.Tensor) -> bool: ...
    def was_written(self, tensor: torch.Tensor) -> bool: ...


class Changes(NamedTuple):
    written: dict[str, torch.Tensor]  # The new tensor for each path whose old one has to be overwritten.
    others: list[str]  # The outermost paths at which anything else has changed.


def changes_between(before: Snapshot, after: Snapshot, results: object, facts: TensorFacts) -> Changes:
    if after is before:
        return Changes({}, [])
    old, new = before.tensors, after.tensors
    replaced, others = _differences(before, after, old, new)
    passed_on = {id(tensor) for path, tensor in new.items() if tensor is not old.get(path)}
    passed_on.update(map(id, pytree.tree_leaves(results)))
    read = {path for path, tensor in old.items() if id(tensor) in passed_on or facts.was_read(tensor)}
    lasting = (path for path in replaced if path in read or facts.matters(old[path]))
    written = {path: new[path] for path in lasting if new[path] is not facts.traced(old[path])}
    if written:
        used = read.union(written) & new.keys()
        _check_sharing({path: tensor for path, tensor in old.items() if path in used}, new, written, facts)
    return Changes(written, others)


def _differences(
    before: Snapshot, after: Snapshot, old: Mapping[str, torch.Tensor], new: Mapping[str, torch.Tensor]
) -> tuple[list[str], list[str]]:
    """The outermost paths that have changed: from one tensor to another like it, and in any other way."""
    replaced, others, settled = list[str](), list[str](), set[str | None]()
    for path in {**before.values, **after.values}:
        was, now = before.values.get(path, _MISSING), after.values.get(path, _MISSING)
        if was is now or _is_alike(was, now):
            continue
        if (after.parent(path) or before.parent(path)) not in settled:
            (replaced if path in old and path in new and _fits(old[path], new[path]) else others).append(path)
        settled.add(path)
    return replaced, others


def _fits(old: torch.Tensor, new: torch.Tensor) -> bool:
    return new.dtype == old.dtype and same_shape(new.shape, old.shape)


def _is_alike(old: object, new: object) -> bool:
    """The members of a container or an object have paths of their own."""
    if type(old) is not type(new) or isinstance(old, torch.Tensor):
        return False
    if issubclass(type(old), _VALUES) or (type(old).__module__ == "numpy" and not hasattr(old, "__len__")):
        return key_of(old) == key_of(new)
    return isinstance(old, _CONTAINERS) or type(old).__module__ in ("numpy", "types") or has_state(type(old))


def _storage(tensor: object, facts: TensorFacts) -> int:
    traced = facts.traced(tensor) if isinstance(tensor, torch.Tensor) else None
    return _torch.storage_id(traced) if traced is not None and traced.layout is torch.strided else id(tensor)


def _check_sharing(
    old: Mapping[str, torch.Tensor], new: Mapping[str, torch.Tensor], written: Collection[str], facts: TensorFacts
) -> None:
    """A copy stands for an assignment only if it neither parts nor joins tensors whose sharing shows."""
    was = {_storage(old[path], facts): path for path in written}
    now = {_storage(new[path], facts): path for path in written}
    for other, tensor in old.items():
        path = was.get(_storage(tensor, facts))
        if path and new[other] is not new[path]:
            raise _sharing_changes(path, other, "no longer")
        path = now.get(_storage(new[other], facts))
        apart = path and _storage(old[path], facts) != _storage(tensor, facts)
        if path and apart and (facts.was_written(old[path]) or facts.was_written(tensor)):
            raise _sharing_changes(path, other, "come to")


def _sharing_changes(path: str, other: str, how: str) -> UnsupportedWriteError:
    return UnsupportedWriteError(
        f"the model assigns `{path}`, so that it and `{other}` {how} share storage, which no graph signature can "
        "describe. Give each a tensor of its own, with clone()."
    )


def write_assigned(before: Snapshot, written: Mapping[str, torch.Tensor], results: _T, facts: TensorFacts) -> _T:
    """Copy each assigned tensor into the one that it has replaced. Returns the results, kept from those copies."""
    if not written:
        return results
    old = before.tensors
    with _torch.unobserved():
        targets = {_storage(old[path], facts) for path in written}
        exposed = {id(leaf) for leaf in pytree.tree_leaves((results, written)) if _storage(leaf, facts) in targets}
    if exposed:
        results, written = pytree.tree_map(
            lambda leaf: leaf.clone() if id(leaf) in exposed else leaf, (results, written)
        )
    for path, value in written.items():
        _without_gradient(old[path]).copy_(_without_gradient(value))
    return results


def _without_gradient(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def check_arguments(arguments: Snapshot, results: object) -> None:
    """A program cannot assign to its caller's containers. It can return them."""
    returned = None
    for owner, saved in arguments.changed_owners():
        returned = returned or list(Snapshot([results]).values.values())
        members = owner if isinstance(owner, dict) else dict(enumerate(owner)) if isinstance(owner, list) else {}
        changed = (key for key, value in members.items() if value is not saved.get(key, _MISSING))
        lost = [key for key in changed if key in saved or Snapshot([members[key]]).tensors]
        if lost and not any(owner is value or owner is getattr(value, "__dict__", None) for value in returned):
            raise UnsupportedWriteError(
                f"the model sets `{lost[0]}` in one of its arguments, which a program cannot do for its caller. "
                "Return that argument, or write into the tensor with copy_."
            )
