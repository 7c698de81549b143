"""Watching the calls that a model makes while it is traced."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.overrides import TorchFunctionMode

from refunc import _torch
from refunc.errors import UnsupportedWriteError
from refunc.ir.fakes import share_storage
from refunc.ir.layout import layout_of
from refunc.ir.nested import leaves, mapped

_METHODS = ("__len__", "size", "stride", "dim", "numel", "is_floating_point", "is_contiguous")
_METADATA = {
    *(getattr(torch.Tensor, name) for name in _METHODS),
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
}
_REAL = (torch.Tensor, torch.nn.Parameter)


class Watch(TorchFunctionMode):
    """Notes the tensors that traced code reads, and catches the calls that a tracer would get wrong."""

    def __init__(self) -> None:
        self.active = False  # Only within the model's own call, not in the tracer's work around it.
        self.read: dict[int, torch.Tensor] = {}
        self.stand_ins: dict[int, torch.Tensor] = {}  # For real tensors, by their ids.
        self.transformed = False  # Whether a call ran under vmap, grad or the like.
        self.hooked = False  # Whether a tensor got a hook for its gradient.
        self.call: tuple[object] | None = None  # The function that is running, in a tuple that is new for each call.
        self._backups: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if torch.compiler.is_dynamo_compiling() or not self.active:
            return function(*args, **(kwargs or {}))
        kwargs = kwargs or {}
        if function in _METADATA and not self.stand_ins:
            return function(*args, **kwargs)
        self.transformed |= _torch.is_transforming()
        self.hooked |= function is torch.Tensor.register_hook
        given = leaves((*args, kwargs) if kwargs else args, torch.Tensor)
        if self.stand_ins and any(id(each) in self.stand_ins for each in given):
            args, kwargs = mapped(lambda leaf: self.stand_ins.get(id(leaf), leaf), (args, kwargs))
        if function in _METADATA:
            return function(*args, **kwargs)
        for each in given:
            if type(each) in _REAL and id(each) not in self.stand_ins:
                self.real(each)
        self.call = (function,)
        result = self.run(function, args, kwargs)
        if isinstance(result, torch.Tensor) or getattr(function, "__name__", "") != "__get__":
            for each in given:
                self.read[id(each)] = each
        return result

    def run(self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if function == _torch.GET_DATA:  # The tracers lose track of its result.
            function = torch.Tensor.detach
        elif function == _torch.SET_DATA:
            _check_data_assignment(*leaves(args, torch.Tensor))
            return None
        elif function is torch.fused_moving_avg_obs_fake_quant:
            _check_observer(leaves((args, kwargs), torch.Tensor), args, kwargs)
        return function(*args, **kwargs)

    def real(self, tensor: torch.Tensor) -> None:
        """A tracer really performs some writes to a tensor that is neither a parameter nor a buffer."""
        with _torch.isolated():
            if _torch.holds_plain_data(tensor) and _torch.storage_id(tensor) not in self._backups:
                whole = _torch.storage_bytes(tensor)
                self._backups[_torch.storage_id(tensor)] = whole, whole.clone()

    def undo_writes(self) -> None:
        with _torch.isolated():
            while self._backups:
                whole, backup = self._backups.popitem()[1]
                if not torch.equal(whole, backup):
                    whole.copy_(backup)


def _check_data_assignment(target: torch.Tensor, value: torch.Tensor) -> None:
    target, value = _torch.bare(target), _torch.bare(value)
    if not (share_storage(target, value) and layout_of(target).same_elements(layout_of(value))):
        raise UnsupportedWriteError(
            "the model assigns to a tensor's `.data`, which torch's tracers do not record. "
            "Use `tensor.detach().copy_(value)`, or assign the attribute itself."
        )


def _check_observer(tensors: Sequence[torch.Tensor], args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    per_channel = args[11] if len(args) > 11 else kwargs.get("per_row_fake_quant")
    if per_channel and any(each.shape == (0,) for each in tensors[1:]):
        raise UnsupportedWriteError(
            "a per-channel observer sizes its buffers on its first call, which no graph signature can describe. "
            "Run the model once before it is traced."
        )
