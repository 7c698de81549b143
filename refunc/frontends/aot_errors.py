"""AOTAutograd's failures, as errors that say what to do."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from refunc import _torch
from refunc.errors import InputError, RefuncError, UnsupportedWriteError, brief

_LIMITS = {
    _torch.AotLimit.SHARED_STORAGE: "the model writes to inputs or buffers that share storage, which AOTAutograd "
    "cannot describe here. Use refunc.export, or pass one tensor and take the views inside the model.",
    _torch.AotLimit.WRITE_WITH_GRADIENT: "the model writes to a parameter or an input that requires a gradient, which "
    "the signature of a joint graph cannot describe. Do that write outside the graph, or use refunc.backend.",
    _torch.AotLimit.RESHAPED_INPUT: "the model changes the shape or strides of an input or buffer in place, which no "
    "graph signature can describe. Use the out-of-place view, or refunc.backend.",
    _torch.AotLimit.REAL_TENSOR: "the model uses a tensor that is no input, parameter or buffer, which AOTAutograd "
    "cannot trace. Register it as a buffer, or use refunc.export.",
    _torch.AotLimit.SUBCLASS: "aot_export_module takes no tensor subclass. Use refunc.export or refunc.backend.",
}


@contextlib.contextmanager
def failures_explained(passes: Callable[[Exception], bool] = lambda error: False) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, RefuncError) or passes(error):
            raise
        if limit := _torch.limit_behind(error):
            raise UnsupportedWriteError(_LIMITS[limit]) from error
        raise InputError(
            f"AOTAutograd could not trace the model ({brief(error)}). "
            "Change the line that the traceback shows, or move it into a torch.library.custom_op."
        ) from error
