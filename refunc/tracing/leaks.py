"""The fake tensors that outlive a run of the model."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Mapping

import torch

from refunc import _torch
from refunc.ir.value import Value
from refunc.tracing.history import History

Made = dict[int, tuple[weakref.ref[torch.Tensor], Value]]  # Fake tensors by their ids, with what each stood for.


class Leaks:
    def __init__(self) -> None:
        self._runs: list[tuple[History, Mapping[Value, torch.Tensor], Made]] = []

    def add_run(self, history: History, inputs: Mapping[Value, torch.Tensor], made: Made) -> Made:
        """Returns those of its tensors that something still holds."""
        self._runs.append((history, inputs, alive := _alive(made)))
        return alive

    def disguised(self) -> contextlib.AbstractContextManager[None]:
        """For a later run, in which they are plain tensors again."""
        tensors = (reference() for _, _, made in self._runs for reference, _ in made.values())
        return _torch.with_class(torch.Tensor, [tensor for tensor in tensors if tensor is not None])

    def make_real(self) -> None:
        """Once the model is put back, only a library's cache holds any. That holds constants, which can be computed."""
        while self._runs:
            history, inputs, made = self._runs.pop()
            given = {value: tensor for value, tensor in inputs.items() if _torch.holds_plain_data(tensor)}
            for reference, value in _alive(made).values():
                fake, real = reference(), history.compute(history.now(value), given.get)
                if fake is not None and real is not None:
                    _torch.make_real(fake, real.detach())


def _alive(made: Made) -> Made:
    if any(reference() is not None for reference, _ in made.values()):
        gc.collect(1)  # The collector is paused, so that these two generations hold all that the trace has made.
    alive = {key: (reference, value) for key, (reference, value) in made.items() if reference() is not None}
    for reference, _ in alive.values():
        reference().__class__ = _torch.FakeTensor  # type: ignore[assignment]
    return alive
