"""Tensors that are neither parameters nor buffers. torch.export really writes to them, and forgets assignments."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from refunc import _torch
from refunc.errors import UnsupportedWriteError
from refunc.ir.modules import reassigned
from refunc.ir.nested import leaves

_MODULE_FIELDS = set(vars(torch.nn.Module()))


class _Backups(TorchFunctionMode):
    """Saves the storage of each real tensor that traced code uses, before its first use."""

    def __init__(self) -> None:
        self.saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and _torch.tracing_before_dispatch():
            for tensor in leaves((args, kwargs), torch.Tensor):
                if type(tensor) in (torch.Tensor, torch.nn.Parameter):
                    self._save(tensor)
        return function(*args, **(kwargs or {}))

    def _save(self, tensor: torch.Tensor) -> None:
        with _torch.isolated():
            if (
                tensor.layout is torch.strided
                and _torch.has_data(tensor)
                and _torch.storage_id(tensor) not in self.saved
            ):
                whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
                self.saved[_torch.storage_id(tensor)] = whole, whole.clone()


@contextlib.contextmanager
def writes_undone() -> Iterator[None]:
    backups = _Backups()
    try:
        with backups:
            yield
    finally:
        with _torch.isolated():
            for whole, backup in backups.saved.values():
                if not torch.equal(whole, backup):
                    whole.copy_(backup)


def _attributes(mod: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The plain tensors by name, such as `layer.state` or `layer.caches[0]`."""
    found = {}
    for prefix, module in mod.named_modules():
        for name in vars(module).keys() - _MODULE_FIELDS:
            for path, leaf in _torch.pytree.tree_leaves_with_path(vars(module)[name]):
                if torch.is_tensor(leaf):
                    found[f"{prefix}.{name}".lstrip(".") + _torch.pytree.keystr(path)] = leaf
    return found


@contextlib.contextmanager
def assignments_noted(mod: torch.nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """The dictionary given gains each plain tensor that a call of `mod` replaces."""
    before = _attributes(mod)
    replaced: dict[str, torch.Tensor] = {}

    def note(*_: Any) -> None:
        replaced.update({name: before[name] for name in reassigned(before, _attributes(mod))})

    with mod.register_forward_hook(note):
        yield replaced


@contextlib.contextmanager
def as_buffers(mod: torch.nn.Module, names: Iterable[str]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for each in names:
            if "[" in each:
                raise UnsupportedWriteError(
                    f"the model reads `{each}` and then replaces it, which torch.export forgets. "
                    "Write into it with copy_, or register it as a buffer."
                )
            path, _, name = each.rpartition(".")
            owner = mod.get_submodule(path)
            tensor = vars(owner).pop(name)
            undo.callback(setattr, owner, name, tensor)
            owner.register_buffer(name, tensor)
            undo.callback(delattr, owner, name)
        yield
