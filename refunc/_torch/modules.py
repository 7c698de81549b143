"""What a module keeps for torch, and the tensors that it holds."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TypeGuard

import torch
from torch.fx import Graph, GraphModule

from .tensors import has_data

_REGISTRIES = ("_parameters", "_buffers", "_modules")


def is_scripted(value: object) -> TypeGuard[torch.nn.Module]:
    """TorchScript is being removed: 2.16 has the class, but no longer makes one."""
    return isinstance(value, getattr(torch.jit, "ScriptModule", ()))


def registries(module: torch.nn.Module) -> list[dict[str, object]]:
    """The dictionaries of parameters, buffers and children."""
    return [vars(module)[name] for name in _REGISTRIES]


def bookkeeping_of(module: torch.nn.Module, *, with_hooks: bool) -> frozenset[str]:
    """The attributes that are torch's, not the model's. `with_hooks` counts forward hooks as the model's."""
    return _bookkeeping(isinstance(module, GraphModule), with_hooks)


@functools.cache
def _bookkeeping(of_graph: bool, with_hooks: bool) -> frozenset[str]:
    blank = GraphModule(torch.nn.Module(), Graph()) if of_graph else torch.nn.Module()
    own = {"training", "meta", *(("_forward_hooks", "_forward_pre_hooks") if with_hooks else ())}
    return frozenset(vars(blank)) - own | {"_flat_weight_refs"}


def buffer_names(module: torch.nn.Module) -> list[str]:
    """The module's own, those that are None included."""
    return list(module._buffers)


def swap_in(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """Put these tensors under their dotted names, past the checks and hooks of `setattr`."""
    from torch.nn.utils._named_member_accessor import NamedMemberAccessor

    NamedMemberAccessor(module).set_tensors_dict(dict(tensors))


def share_state(wrapper: torch.nn.Module, module: torch.nn.Module) -> None:
    """Give `wrapper` the very dictionaries of `module`, so that swapping a weight reaches both."""
    for name in (*_REGISTRIES, "_non_persistent_buffers_set"):
        vars(wrapper)[name] = vars(module)[name]


def version_of(tensor: torch.Tensor) -> int:
    """How often the storage has been written."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    if version_of(tensor) != version:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that costs nothing until it is written, where the memory is torch's own."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # A mapped file, or a NumPy array.
        return tensor.clone()


def is_untouched_copy(copy: torch.Tensor, original: torch.Tensor) -> bool:
    return torch._C._is_cow_tensor(copy) or torch.equal(copy, original)  # type: ignore[attr-defined]


def holds_plain_data(tensor: torch.Tensor) -> bool:
    """Whether it is a real tensor that is nothing but a strided window on a storage."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return plain and not (tensor.is_nested or tensor.is_quantized) and has_data(tensor)


def is_numbered_constant(name: str) -> bool:
    return name.rpartition(".")[2].startswith(("_tensor_constant", "lifted_tensor_", "_constant_"))


def recompiles_its_children(module: torch.nn.Module) -> bool:
    """Dynamo's lazy modules do so only once they are called, which an interpreter never does."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    return isinstance(module, GraphModule) and not isinstance(module, _LazyGraphModule)
