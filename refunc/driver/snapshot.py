"""Everything that a model holds, in its own objects too: by path, and so that it can be put back."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import torch

from refunc.driver import holders
from refunc.driver.holders import Holder, Members

_ATOMS = {int, float, complex, bool, str, bytes, type(None)}
_KEYS = (str, int)


class Snapshot:
    """`values` has the shortest path to each value, such as `layer.weight` or `cache.layers.0.keys`.

    With `everything`, it also has what else a model's code can change: hooks, arrays, random generators, `grad` and
    `requires_grad`, class attributes, and the closures and globals of code that is not installed.
    """

    def __init__(self, root: object, *, everything: bool = False) -> None:
        self.values: dict[str, object] = {}
        self._everything = everything
        self._places: dict[str, tuple[str, Holder, object]] = {}  # The owner's path, its holder, and the key.
        self._saved: list[tuple[Holder, Members]] = []
        self._empty: list[Members] = []  # Half of a module's dicts are empty, and need no more than this.
        self._seen: dict[int, object] = {}
        self.add("", root)

    def add(self, path: str, root: object) -> None:
        """Take in one more object, unless it is there already."""
        if path and root not in self:
            self.values[path] = root
        # Code comes last, so that a value is named by where the model holds it.
        self._walk(self._walk([(path, root)], through_code=False), through_code=True)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._seen

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        values = self.values.items()
        return {path: value for path, value in values if type(value) not in _ATOMS and isinstance(value, torch.Tensor)}

    def parent(self, path: str) -> str | None:
        return self._places[path][0] if path in self._places else None

    def changed_owners(self) -> Iterator[tuple[object, Members]]:
        """Each object whose members are no longer the same, with those that it had."""
        yield from ((owner, {}) for owner in filter(None, self._empty))
        for holder, saved in self._saved:
            if not _same(holder.read(holder.owner), saved):
                yield holder.owner, saved

    def restore(self) -> None:
        for owner in filter(None, self._empty):
            owner.clear()
        for holder, saved in self._saved:
            if not _same(holder.read(holder.owner), saved):
                holder.write(holder.owner, saved)

    def can_put(self, path: str) -> bool:
        return path in self._places and self._places[path][1].takes_any

    def put(self, path: str, value: object) -> None:
        _, holder, key = self._places[path]
        holder.write(holder.owner, {**holder.read(holder.owner), key: value})

    def _walk(self, pending: list[tuple[str, object]], *, through_code: bool) -> list[tuple[str, object]]:
        """Returns the code that it has met and not entered."""
        code: list[tuple[str, object]] = []
        for parent, owner in pending:
            if id(owner) in self._seen:
                continue
            if not through_code and isinstance(owner, holders.CODE):
                code += [(parent, owner)] * self._everything
                continue
            self._seen[id(owner)], prefix = owner, f"{parent}." if parent else ""
            for holder in self._holders(owner, through_code):
                if holder.read is dict and not holder.owner:
                    self._empty.append(holder.owner)
                    continue
                self._saved.append((holder, members := holder.read(holder.owner)))
                for index, (key, value) in enumerate(members.items()):
                    if key not in holder.hidden:
                        path = f"{prefix}{key if isinstance(key, _KEYS) else index}"
                        self.values[path], self._places[path] = value, (parent, holder, key)
                        if type(value) not in _ATOMS:
                            pending.append((path, value))
            if self._everything and holders.has_state(type(owner)):
                pending.append((f"type({parent or 'self'})", type(owner)))
        return code

    def _holders(self, owner: object, through_code: bool) -> Iterator[Holder]:
        if through_code and isinstance(owner, holders.CODE):
            yield from holders.of_code(owner)
            return
        if not isinstance(owner, torch.Tensor):
            yield from holders.of_data(owner, with_hooks=self._everything, users_only=through_code)
        if self._everything and not isinstance(owner, torch.nn.Module | dict):
            yield from holders.of_contents(owner)


def _same(now: Members, saved: Members) -> bool:
    if len(now) != len(saved):
        return False
    if all(map(operator.is_, now.values(), saved.values())) and all(map(operator.is_, now, saved)):
        return True
    return all(a is b or _is_same_number(a, b) for a, b in zip([*now, *now.values()], [*saved, *saved.values()]))


def _is_same_number(a: object, b: object) -> bool:
    """Each reading makes new objects for positions and contents."""
    return type(a) is type(b) and type(a) in (int, bytes) and a == b
