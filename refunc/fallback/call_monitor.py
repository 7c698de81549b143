"""Monitoring the calls that a model makes while one of torch's tracers runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch.overrides import TorchFunctionMode

from refunc import _torch
from refunc.ir.nested import leaves, mapped
from refunc.tracing import functions
from refunc.tracing.custom_gradients import running_functions

_REAL = (torch.Tensor, torch.nn.Parameter)


class CallMonitor(TorchFunctionMode):
    """Notes the tensors that traced code reads, and catches the calls that the tracer would get wrong."""

    def __init__(self, *, stops_at_backward: bool) -> None:
        self.active = False  # Only within the model's own call, not in the tracer's work around it.
        self.read: dict[int, torch.Tensor] = {}
        self.stand_ins: dict[int, torch.Tensor] = {}  # For real tensors, by their ids.
        self.transformed = False  # Whether a call ran under vmap, grad or the like.
        self.hooked = False  # Whether a tensor got a hook for its gradient.
        self.custom_function: str | None = None  # An `autograd.Function` that a gradient can pass.
        self.generators: list[torch.Generator] = []  # Those that calls were given.
        self.errors: list[Exception] = []  # Those that eager would not have raised.
        self._stops_at_backward = stops_at_backward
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
        given = leaves((args, kwargs), torch.Tensor)
        if not self.stand_ins.keys().isdisjoint(map(id, given)):
            args, kwargs = mapped(lambda leaf: self.stand_ins.get(id(leaf), leaf), (args, kwargs))
        if function in functions.METADATA:
            return function(*args, **(kwargs or {}))
        self._back_up(tensor for tensor in given if type(tensor) in _REAL and id(tensor) not in self.stand_ins)
        try:
            result = self._run(function, args, kwargs or {})
        except Exception as error:
            self.errors += [error] * functions.is_tracing_error(error)
            raise
        if isinstance(result, torch.Tensor) or getattr(function, "__name__", "") != "__get__":
            self.read.update({id(tensor): tensor for tensor in given})
        return result

    def _run(self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        self.transformed |= _torch.is_transforming()
        self.hooked |= function is torch.Tensor.register_hook
        self.generators += leaves((args, kwargs), torch.Generator)
        if self.custom_function is None and _torch.is_in_custom_function():
            self._note_custom_function()
        if self._stops_at_backward and functions.is_last_backward(function, kwargs):
            raise functions.HasBackward
        functions.check_call(function, args, kwargs)
        if function == _torch.GET_DATA:  # The tracers lose track of its result.
            function = torch.Tensor.detach
        return None if function == _torch.SET_DATA else function(*args, **kwargs)

    def _note_custom_function(self) -> None:
        """One that returns an argument shows only once it has returned, and then any tensor may be among its inputs."""
        running = running_functions() or [(torch.autograd.Function, list(self.read.values()))]
        for cls, variables in running:
            is_tracked = any(tensor.requires_grad for tensor in leaves(variables, torch.Tensor))
            if is_tracked and not _torch.has_its_forwards_gradient(cls):
                self.custom_function = cls.__name__

    def _back_up(self, tensors: Iterable[torch.Tensor]) -> None:
        """A tracer really performs some writes to a tensor that is neither a parameter nor a buffer."""
        for tensor in tensors:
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
