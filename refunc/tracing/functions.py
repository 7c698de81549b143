"""The torch function mode of a trace, for all that a model does with tensors and that is no op."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from refunc import _torch
from refunc._torch import Args, Function, Kwargs
from refunc.errors import RefuncError, Unsupported, UnsupportedWriteError, brief
from refunc.ir.fakes import share_storage
from refunc.ir.layout import layout_of
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import SYMBOLIC
from refunc.ops import effects
from refunc.tracing.pre_dispatch import PreDispatchRecorder
from refunc.tracing.recorder import ModelRecorder

METADATA = {
    *(getattr(Tensor, name) for name in ("__len__", "size", "stride", "dim", "numel", "is_floating_point")),
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    Tensor.is_contiguous,
}
_GET = {name: getattr(Tensor, name).__get__ for name in ("requires_grad", "is_leaf", "grad_fn", "grad")}
_SETS_REQUIRES_GRAD = (Tensor.requires_grad.__set__, Tensor.requires_grad_)  # type: ignore[attr-defined]
# These concern the model's own tensor, and not its stand-in.
_AUTOGRAD = {*_GET.values(), *_SETS_REQUIRES_GRAD, Tensor.grad.__set__, Tensor.register_hook, Tensor.retain_grad}  # type: ignore[union-attr]
_READS_MEMORY = {Tensor.untyped_storage, Tensor.storage, Tensor.__dlpack__, Tensor.__reduce_ex__}
_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
# What torch's optimizers and `clip_grad_norm_` call. Most backends have none of the foreach ops.
_ONE_BY_ONE: dict[Function, Function] = {
    getattr(torch, f"_foreach_{name}"): torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name)
    for name in ("add", "add_", "mul_", "neg", "norm", "zero_", "clamp_min_", "clamp_max_")
}


class Differentiates(Unsupported):
    """Only torch's tracer keeps such a model differentiable. It may also be a training step."""


class HasBackward(BaseException):
    """The model computes gradients, which a trace above autograd cannot. No handler of the model's catches it."""


def is_tracing_error(error: Exception) -> bool:
    """Whether eager would not have raised it."""
    return isinstance(error, RefuncError | Unsupported) or _torch.limit_behind(error) is not None


def check_none_caught(errors: Sequence[Exception]) -> None:
    """For the tracing errors of a run that has ended well."""
    for error in errors:
        if isinstance(error, RefuncError):
            raise error
        raise UnsupportedWriteError(
            f"the model catches an error that only a trace raises ({brief(error)}), and so takes another path than in "
            "eager. Use torch.where or torch.cond for a branch on the data."
        ) from error


def is_last_backward(function: object, kwargs: Kwargs) -> bool:
    """Whether the call computes gradients that cannot be differentiated in turn."""
    is_inner = function is torch.autograd.grad and (kwargs.get("create_graph") or _torch.is_transforming())
    return function in _BACKWARD and not is_inner


def check_call(function: object, args: Args, kwargs: Kwargs) -> None:
    """Refuse the calls that every tracer gets wrong."""
    if function == _torch.SET_DATA:
        target, value = map(_torch.bare, args)
        if not (share_storage(target, value) and layout_of(target).same_elements(layout_of(value))):
            raise UnsupportedWriteError(
                "the model assigns to a tensor's `.data`, which torch's tracers do not record. "
                "Use `tensor.detach().copy_(value)`, or assign the attribute itself."
            )
    elif function is torch.fused_moving_avg_obs_fake_quant:
        per_channel = args[11] if len(args) > 11 else kwargs.get("per_row_fake_quant")
        if per_channel and any(tensor.shape == (0,) for tensor in leaves((args[1:], kwargs), Tensor)):
            raise UnsupportedWriteError(
                "a per-channel observer sizes its buffers on its first call, which no graph signature can describe. "
                "Run the model once before it is traced."
            )


class FunctionMode(TorchFunctionMode):
    """`meet` is told of a tensor before the model changes its gradient. `gradients` has the ids of those it has.

    With `as_export`, calls are rewritten as torch.export rewrites them.
    """

    def __init__(
        self, recorder: ModelRecorder, meet: Callable[[Tensor], object], gradients: Container[int], *, as_export: bool
    ) -> None:
        self.errors: list[Exception] = []  # Those that eager would not have raised, in case the model catches one.
        self._recorder, self._meet, self._gradients, self._as_export = recorder, meet, gradients, as_export
        self._above = recorder if isinstance(recorder, PreDispatchRecorder) else None
        self._special: dict[object, Function] = {
            **dict.fromkeys(_AUTOGRAD, self._autograd),
            **dict.fromkeys((Tensor.tolist, Tensor.numpy, Tensor.__array__), self._data),
            **dict.fromkeys((Tensor.__repr__, Tensor.__format__), self._text),
            **dict.fromkeys(_BACKWARD if self._above else (), self._backward),
            **dict.fromkeys(_ONE_BY_ONE if recorder.has_backward and as_export else (), self._one_by_one),
            **dict.fromkeys(_torch.VIEW_AND_VERSION if self._above else (), self._bookkeeping),
            _torch.SET_DATA: self._set_data,
            Tensor.data_ptr: self._address,
            Tensor.zero_: self._zero,
            torch.tensor: self._tensor,
        }

    def __torch_function__(
        self, function: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling() or (function in METADATA and not types):
            return function(*args, **(kwargs or {}))
        recorder, outer = self._recorder, self._recorder.function
        recorder.function = (function,)
        try:
            call = self._special.get(function, self._call)
            if subclass := next((cls for cls in types if _torch.overrides_torch_function(cls) is None), None):
                return self._as_subclass(subclass, call, function, args, kwargs or {})
            return call(function, args, kwargs or {})
        except Exception as error:
            self.errors += [error] * is_tracing_error(error)
            raise
        finally:
            recorder.function = outer

    def note_error(self, error: Exception) -> None:
        """Within a torch function, torch may catch it."""
        self.errors += [error] * (self._recorder.function is None)

    def _as_subclass(self, cls: type, call: Function, function: Function, args: Args, kwargs: Kwargs) -> object:
        """What `Tensor.__torch_function__` does, past the dispatch modes."""
        with _torch.without_subclass_functions():
            result = call(function, args, kwargs)
        for tensor in leaves(result, Tensor) if self._recorder.disguises else ():
            if id(tensor) in self._recorder.values and not any(tensor is given for given in args):
                tensor.__class__ = cls
        return result

    def _call(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        recorder, above = self._recorder, self._above
        if not all(id(tensor) in recorder.values for tensor in leaves((*args, kwargs) if kwargs else args, Tensor)):
            stand_in = recorder.stand_in if above or function in _READS_MEMORY else self._unless_trained
            args, kwargs = (
                _replaced(args, stand_in),
                {name: _replaced(given, stand_in) for name, given in kwargs.items()},
            )
        check_call(function, args, kwargs)
        if self._as_export:
            function, args, kwargs = _torch.as_export_calls(function, args, kwargs)
        if above is None:
            return recorder.as_held(_below_autograd(function, args, kwargs))
        if _torch.is_transforming() and _torch.is_differentiating():
            raise Differentiates("It differentiates with torch.func or in forward mode.")
        if above.is_under_autocast() and leaves((*args, kwargs), (Tensor, torch.dtype, torch.device)):
            with above.autocast_as_region():
                return recorder.as_held(function(*args, **kwargs))
        result = function(*args, **kwargs)
        if function is _torch.SET_GRAD_ENABLED:
            above.grad_mode_was_set()
        return recorder.as_held(result)

    def _unless_trained(self, tensor: Tensor) -> Tensor:
        """Autograd follows a weight itself, and so finds its hooks and its `grad`."""
        if not (tensor.requires_grad and tensor.is_leaf) or id(tensor) in self._recorder.values:
            return self._recorder.stand_in(tensor)
        self._meet(tensor)
        return tensor

    def _autograd(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        tensor, above = args[0], self._above
        is_held = id(tensor) not in self._recorder.values
        if is_held:
            self._meet(tensor)
        if above is None or _torch.is_transformed(tensor):
            return function(*args, **kwargs)
        if function in _SETS_REQUIRES_GRAD:
            return self._set_requires_grad(above, tensor, functools.partial(function, *args, **kwargs))
        if function is Tensor.register_hook:
            above.draft.origin = above.origin()  # type: ignore[assignment]
            above.mark(tensor, [], "a hook on a gradient")
            return torch.utils.hooks.RemovableHandle(collections.OrderedDict())
        value = None if is_held else above.traced(tensor)
        if value is None or value.target is None or not value.grad:
            return function(*args, **kwargs)
        if function == _GET["grad_fn"]:
            raise Unsupported("It looks at a `grad_fn`.")
        return {_GET["requires_grad"]: True, _GET["is_leaf"]: False}.get(function)

    def _set_requires_grad(self, above: PreDispatchRecorder, tensor: Tensor, setting: Callable[[], object]) -> object:
        """From here on the graph takes the tensor with or without its gradient."""
        value, result = above.traced(tensor), setting()
        if value.grad and not tensor.requires_grad:
            above.bind(above.stand_in(tensor), above.traced(torch.ops.aten.detach.default(tensor)))
        elif tensor.requires_grad and value.target is torch.ops.aten.detach.default and value.owner in above.inputs:
            above.bind(above.stand_in(tensor), value.inputs[0] if id(tensor) in above.stand_ins else value)
        return result

    def _data(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        real = None if _torch.is_transformed(args[0]) else self._recorder.real(args[0])
        if real is None and function is Tensor.tolist:
            return _items(args[0])
        if real is None:
            raise Unsupported("It reads the memory of a tensor that is not constant.")
        with _torch.isolated():
            result = function(real, *args[1:], **kwargs)
        if function is not Tensor.tolist:
            result.flags.writeable = False  # A write would not reach the graph.
        return result

    def _text(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        real = None if _torch.is_transformed(args[0]) else self._recorder.real(args[0])
        if real is None:
            return f"tensor(..., size={tuple(args[0].shape)})"
        with _torch.isolated():
            return function(real, *args[1:], **kwargs)

    def _bookkeeping(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        if id(args[0]) in self._recorder.values:
            raise Unsupported("It looks at a tensor's base or version, which only autograd keeps.")
        return function(*args, **kwargs)

    def _address(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        raise Unsupported("It reads the address of a tensor's memory.")

    def _backward(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        if not is_last_backward(function, kwargs):
            raise Unsupported("It computes a gradient that can be differentiated in turn.")
        raise HasBackward

    def _one_by_one(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        single = _ONE_BY_ONE[function]
        call = self._special.get(single, self._call)
        rows = ([arg[i] if isinstance(arg, list | tuple) else arg for arg in args] for i in range(len(args[0])))
        return [call(single, row, kwargs) for row in rows]

    def _set_data(self, function: Function, args: Args, kwargs: Kwargs) -> None:
        """`weight.data -= step` ends with one that changes nothing."""
        check_call(function, mapped(self._recorder.stand_in, args), kwargs)

    def _zero(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        """A gradient that is zeroed before anything reads it is no state."""
        tensor, recorder = args[0], self._recorder
        if id(tensor) not in self._gradients or id(tensor) in recorder.stand_ins:
            return self._call(function, args, kwargs)
        layout = layout_of(tensor)
        recorder.stand_in_with(tensor, torch.zeros(layout.size, dtype=layout.dtype, device=layout.device))
        return tensor

    def _tensor(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        """The constructor would read the tensors and symbols in a list."""
        is_traced = args and not isinstance(args[0], Tensor) and leaves(args[0], (Tensor, *SYMBOLIC))
        return self._call(_torch.tensor_from_ops() if is_traced else function, args, kwargs)


def _replaced(value: Any, stand_in: Callable[[Tensor], Tensor]) -> Any:
    """Unlike `mapped`, it leaves each other container what it is."""
    if isinstance(value, Tensor):
        return stand_in(value)
    return type(value)([_replaced(item, stand_in) for item in value]) if type(value) in (list, tuple) else value


def _items(tensor: Tensor) -> object:
    return tensor.item() if tensor.dim() == 0 else [_items(row) for row in tensor]


def _below_autograd(function: Function, args: Args, kwargs: Kwargs) -> object:
    if function is torch.lstm and torch.is_grad_enabled():
        # oneDNN's kernel gives what its backward needs only in grad mode, where no joint graph is run.
        with _torch.decomposition_context(exporting=False):
            return function(*args, **kwargs)
    # With the Python dispatcher it would be a copy, where eager returns the argument.
    return args[0] if args and effects.is_inactive_dropout(function, args, kwargs) else function(*args, **kwargs)
