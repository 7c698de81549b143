"""A tracer's failures, as errors that say what to do."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from refunc import _torch
from refunc.errors import InputError, RefuncError, UnsupportedWriteError, brief

_Limit = _torch.AotLimit
_WRITES = {
    _Limit.SHARED_STORAGE: "the model writes to inputs or buffers that share storage, which AOTAutograd "
    "cannot describe here. Use refunc.export, or pass one tensor and take the views inside the model.",
    _Limit.WRITE_WITH_GRADIENT: "the model writes to a parameter or an input that requires a gradient, which the "
    "signature of a joint graph cannot describe. Do that write outside the graph, or use refunc.export on the whole "
    "training step.",
    _Limit.RESHAPED_INPUT: "the model changes the shape or strides of an input or buffer in place, which no "
    "graph signature can describe. Use the out-of-place view, or refunc.backend.",
    _Limit.REAL_TENSOR: "the model uses a tensor that is no input, parameter or buffer, in a way that AOTAutograd "
    "cannot trace. Register it as a buffer, or use refunc.export.",
    _Limit.SUBCLASS: "aot_export_module takes no tensor subclass. Use refunc.export or refunc.backend.",
}
_REMEDIES = {
    _Limit.UNUSED_PARAMETER: "Call requires_grad_(False) on the parameters that the loss does not depend on.",
    _Limit.OUTPUT_WITH_GRADIENT: "Call detach() on each output but the loss.",
    _Limit.NO_TUPLE: "Return a tuple.",
    _Limit.NEEDS_SYMBOLS: "A number or a size depends on the data: pass dynamic_shapes=True, or keep it in a tensor.",
    _Limit.BRANCH_ON_DATA: "Python code depends on a tensor's values: use torch.where or torch.cond, or state "
    "what holds with torch._check.",
    _Limit.NO_FAKE_KERNEL: "An op does not run on fake tensors: give it a kernel with torch.library.register_fake.",
    _Limit.NEEDS_DATA: "It reads a tensor's memory: move that code into a torch.library.custom_op.",
    _Limit.NO_DERIVATIVE: "An op has no derivative: detach its operands, or give it one with "
    "torch.library.register_autograd. An autograd.Function needs a backward method.",
}


def refusal_for(limit: _torch.AotLimit) -> UnsupportedWriteError:
    return UnsupportedWriteError(_WRITES[limit])


def explained(error: BaseException, what: str = "the model") -> RefuncError:
    limit = _torch.limit_behind(error)
    if limit in _WRITES:
        return refusal_for(limit)
    remedy = _REMEDIES[limit] if limit else "Check that it runs on these arguments; the traceback shows the line."
    return InputError(f"could not trace {what} ({brief(error)}). {remedy}")


@contextlib.contextmanager
def failures_explained(passes: Callable[[Exception], bool] = lambda error: False) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, RefuncError) or passes(error):
            raise
        raise explained(error) from error
