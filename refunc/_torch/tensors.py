"""Storages, fake tensors and tensor wrappers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def storage_id(tensor: torch.Tensor) -> int:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return int(tensor.untyped_storage()._cdata)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it is the wrapper of vmap or its kin."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def has_data(tensor: torch.Tensor) -> bool:
    return not (
        tensor.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)
    )


def set_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> torch.Tensor:
    if conj:
        torch._C._set_conj(tensor, True)
    if neg:
        torch._C._set_neg(tensor, True)
    return tensor


def fake_maker(mode: FakeTensorMode, device: torch.device) -> Callable[[torch.Tensor], FakeTensor]:
    """A function from a meta tensor to a fake one. It copies what the slow constructor sets up once."""
    model = FakeTensor(mode, torch.empty(0, device="meta"), device)

    def make(meta: torch.Tensor) -> FakeTensor:
        fake = torch.Tensor._make_subclass(
            FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=model.fake_device
        )
        torch._C._set_throw_on_mutable_data_ptr(fake)
        vars(fake).update(vars(model))
        return fake

    return make


def is_fake_inside(tensor: torch.Tensor) -> bool:
    """Whatever class it has been given."""
    return "fake_mode" in vars(tensor)


@contextlib.contextmanager
def with_class(cls: type, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    classes = list(map(type, tensors))
    for tensor in tensors:
        tensor.__class__ = cls
    try:
        yield
    finally:
        for tensor, own in zip(tensors[::-1], classes[::-1]):  # A tensor may be there twice.
            tensor.__class__ = own


def forget_numbers(mode: FakeTensorMode) -> None:
    """A fake tensor remembers its `item` and its count of nonzeros, until autograd sees a write to it."""
    mode.epoch += 1


def make_real(fake: torch.Tensor, real: torch.Tensor) -> None:
    """Turn the very object into `real`, which is used up."""
    torch._C._swap_tensor_impl(fake, real)  # type: ignore[attr-defined]
    real.__class__, real.__dict__, fake.__class__, fake.__dict__ = FakeTensor, vars(fake), torch.Tensor, {}


def overrides_torch_function(cls: type) -> bool | None:
    """None for a subclass with torch's own, which gives each result that class."""
    if cls is torch.Tensor or cls.__torch_function__ is torch._C._disabled_torch_function_impl:  # type: ignore[attr-defined]
        return False
    return None if not any("__torch_function__" in vars(base) for base in cls.__mro__[:-3]) else True


def without_subclass_functions() -> contextlib.AbstractContextManager[object]:
    return torch._C.DisableTorchFunctionSubclass()


def bare(tensor: torch.Tensor) -> torch.Tensor:
    """The fake tensor inside functionalization's wrapper."""
    return torch._from_functional_tensor(tensor.elem) if isinstance(tensor, FunctionalTensor) else tensor


def active_fake_mode(values: Any) -> FakeTensorMode | None:
    return torch._guards.detect_fake_mode(values)


def is_subclass(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a tensor whose class decides what each op does, as quantized and distributed ones do."""
    if type(value) in (FakeTensor, torch.Tensor) or not isinstance(value, torch.Tensor):
        return False
    tracing = isinstance(value, FakeTensor | FunctionalTensor)
    return not tracing and torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python)


def inner_storages(tensor: torch.Tensor) -> set[int]:
    """The storages of the tensors that a subclass wraps, at any depth."""
    names: list[str] = tensor.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(tensor) else []
    inner = [part for name in names if torch.is_tensor(part := getattr(tensor, name))]
    return {storage_id(part) for part in inner if part.layout is torch.strided}.union(*map(inner_storages, inner))


def sharding_of(tensor: torch.Tensor) -> object | None:
    """How a DTensor is spread, unless its parts are still to be reduced. None for any other tensor."""
    if type(tensor).__module__.startswith("torch.distributed.tensor") and hasattr(tensor, "placements"):
        return None if any(placement.is_partial() for placement in tensor.placements) else tensor.placements
    return None
