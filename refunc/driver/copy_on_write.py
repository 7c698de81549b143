"""A copy-on-write GraphModule, for a third party's pass that may edit anything in it."""

from __future__ import annotations

import copy

import torch
from torch.fx import GraphModule

from refunc import _torch
from refunc.driver.snapshot import Snapshot
from refunc.ir.layout import layout_of
from refunc.ops import subgraphs


class CopyOnWrite:
    """Gives a copy from `copy_module` its own children, `meta` and tensors. A weight is copied only once written."""

    def __init__(self, module: GraphModule) -> None:
        self._storages: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._copies: dict[int, object] = {}
        with _torch.isolated():
            self._detach(module)
        self._listing, self._values = _listing(module), _values(module)

    def settle(self, result: GraphModule) -> bool:
        """Let `result` share again the weights that were not edited. Returns whether anything was."""
        with _torch.isolated():
            intact = {key for key, pair in self._storages.items() if _torch.is_untouched_copy(*pair)}
            kept = {key: old for key, (new, old) in self._originals.items() if self._is_unchanged(new, old, intact)}
        values = _values(result)
        same = values.keys() == self._values.keys() and all(map(_same, values.values(), self._values.values()))
        for module in result.modules():
            for members in (vars(module), *_torch.registries(module)):
                members.update({name: kept[id(value)] for name, value in members.items() if id(value) in kept})
        return not (same and len(kept) == len(self._originals) and _listing(result) == self._listing)

    def _is_unchanged(self, clone: torch.Tensor, original: torch.Tensor, intact: set[int]) -> bool:
        key = _torch.storage_id(original)
        unmoved = key in intact and _torch.storage_id(clone) == _torch.storage_id(self._storages[key][0])
        return unmoved and layout_of(clone) == layout_of(original) and clone.requires_grad == original.requires_grad

    def _detach(self, module: torch.nn.Module) -> None:
        vars(module).update({name: self._private(value) for name, value in vars(module).items()})
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            node.meta = {key: value if key == "val" else _containers(value) for key, value in node.meta.items()}

    def _private(self, value: object) -> object:
        if id(value) in self._copies:
            return self._copies[id(value)]
        made = value
        if isinstance(value, torch.nn.Module) and not _torch.is_scripted(value):
            made = self._copies[id(value)] = value if isinstance(value, GraphModule) else _torch.container_copy(value)
            self._detach(made)
        elif isinstance(value, torch.Tensor) and _torch.holds_plain_data(value):
            made = self._copies[id(value)] = self._lazy_clone(value)
        elif isinstance(value, dict) and not isinstance(value, torch.fx.immutable_collections.immutable_dict):
            made = copy.copy(value)
            made.update({key: self._private(item) for key, item in value.items()})
        elif type(value) is list or type(value) is set:
            made = type(value)(map(self._private, value))
        return made

    def _lazy_clone(self, tensor: torch.Tensor) -> torch.Tensor:
        key = _torch.storage_id(tensor)
        if key not in self._storages:
            whole = _torch.storage_bytes(tensor)
            self._storages[key] = _torch.copy_on_write(whole), whole
        storage = self._storages[key][0].untyped_storage()
        clone = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        _torch.set_lazy_bits(clone, tensor.is_conj(), tensor.is_neg()).requires_grad_(tensor.requires_grad)
        clone = torch.nn.Parameter(clone, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else clone
        vars(clone).update(vars(tensor))
        self._originals[id(clone)] = clone, tensor
        return clone


def _containers(value: object) -> object:
    if type(value) is dict:
        return {key: _containers(item) for key, item in value.items()}
    return type(value)(map(_containers, value)) if type(value) is list or type(value) is set else value


def _listing(module: GraphModule) -> list[str]:
    return [node.format_node() or "" for body in subgraphs.all_modules(module) for node in body.graph.nodes]


def _values(module: GraphModule) -> dict[str, object]:
    metas = [node.meta for body in subgraphs.all_modules(module) for node in body.graph.nodes]
    return {f"meta {path}": value for path, value in Snapshot(metas).values.items()} | Snapshot(module).values


def _same(a: object, b: object) -> bool:
    """A container is as good as another of its kind, since its contents have paths of their own."""
    if type(a) is not type(b):
        return False
    return a is b or isinstance(a, dict | list | tuple) or (isinstance(a, int | float | str) and a == b)
