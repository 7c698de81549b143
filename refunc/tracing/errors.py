"""A tracer's failures, as errors that say what to do."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch

from refunc import _torch
from refunc.driver.snapshot import Snapshot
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
    _Limit.NEEDS_SYMBOLS: "A number or a size depends on the data, in a way that fake tensors cannot follow: keep it "
    "in a tensor, or move the call into a torch.library.custom_op whose fake kernel gives the sizes.",
    _Limit.BRANCH_ON_DATA: "Python code depends on a tensor's values: use torch.where or torch.cond, or state "
    "what holds with torch._check.",
    _Limit.NO_FAKE_KERNEL: "An op does not run on fake tensors: give it a kernel with torch.library.register_fake.",
    _Limit.NEEDS_DATA: "It reads a tensor's memory: move that code into a torch.library.custom_op.",
    _Limit.NO_DERIVATIVE: "An op has no derivative: detach its operands, or give it one with "
    "torch.library.register_autograd. An autograd.Function needs a backward method.",
}
_USE_SYMBOLS = "A number or a size depends on the data: pass dynamic_shapes=True, or keep it in a tensor."

# The first kind of change that a model makes is the likeliest cause.
_STATE_REMEDIES = {
    "scheduler": "Call the scheduler outside the step, on a learning rate that is a tensor.",
    "resized": "It gets a value of another shape or dtype: allocate it at its full size, or return the new value.",
    "made": "Make that tensor before the export, at its full size: running the model once may do that.",
    "other": "Keep that state in a buffer of fixed shape, or change it outside the model.",
    "optimizer": "The first step differs from the later ones. Run one step before the export.",
    "gradient": "Give each weight a gradient before the export, and call `zero_grad(set_to_none=False)`.",
}
_MOST_NAMED = 6


def refusal_for(limit: _torch.AotLimit) -> UnsupportedWriteError:
    return UnsupportedWriteError(_WRITES[limit])


def explained(error: BaseException, what: str = "the model", *, static: bool = False) -> RefuncError:
    """`static` says that the caller could have asked for dynamic sizes, and did not."""
    limit = _torch.limit_behind(error)
    if limit in _WRITES:
        return refusal_for(limit)
    if _torch.is_about_dynamic_shapes(error):  # torch's own text has the remedy.
        return InputError(f"could not trace {what} ({type(error).__name__}: {error})")
    remedy = _REMEDIES[limit] if limit else "Check that it runs on these arguments; the traceback shows the line."
    if static and limit is _Limit.NEEDS_SYMBOLS:
        remedy = _USE_SYMBOLS
    return InputError(f"could not trace {what} ({brief(error)}). {remedy}")


@contextlib.contextmanager
def failures_explained(
    passes: Callable[[Exception], bool] = lambda error: False, *, static: bool = False
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, RefuncError) or passes(error):
            raise
        raise explained(error, static=static) from error


def state_refusal(snapshot: Snapshot, paths: Sequence[str], start: Snapshot) -> RefuncError:
    """For Python state that a later call depends on. `snapshot` has the new values, and `start` the old ones."""
    groups: dict[str, list[str]] = {remedy: [] for remedy in _STATE_REMEDIES.values()}
    for path in filter(None, paths):
        groups[_STATE_REMEDIES[_kind_of(path, snapshot, start)]].append(path)
    remedy, named = next(((remedy, named) for remedy, named in groups.items() if named), (_STATE_REMEDIES["other"], []))
    names = ", ".join(f"`{path}`" for path in named[:_MOST_NAMED]) or "a tensor that a cache or a global holds"
    names += f" and {len(named) - _MOST_NAMED} more" * (len(named) > _MOST_NAMED)
    return UnsupportedWriteError(
        f"the model changes {names}, and a later call depends on that, which no graph can follow. {remedy}"
    )


def _kind_of(path: str, snapshot: Snapshot, start: Snapshot) -> str:
    owners, parent = [], snapshot.parent(path)
    while parent:
        owners.append(snapshot.values.get(parent))
        parent = snapshot.parent(parent)
    if any(isinstance(owner, torch.optim.lr_scheduler.LRScheduler) for owner in owners):
        return "scheduler"
    if path.endswith(".grad"):
        return "gradient"
    now, was = snapshot.values.get(path), start.values.get(path)
    if isinstance(now, dict) and any(isinstance(owner, torch.optim.Optimizer) for owner in owners):
        return "optimizer"
    if not isinstance(now, torch.Tensor):
        return "other"
    return "resized" if isinstance(was, torch.Tensor) else "made"
