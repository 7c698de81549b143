"""Where in the model each recorded call comes from, in the `meta` that torch's tracers give."""

from __future__ import annotations

import collections
import inspect
import traceback
from types import FrameType
from typing import NamedTuple

import torch

from refunc import _torch
from refunc._torch import Named

_Lines = tuple[tuple[str, int, str], ...]


class Origin(NamedTuple):
    """It stands where a draft takes a node, of which it reads only `meta`."""

    meta: Named


class _Place(NamedTuple):
    modules: dict[str, tuple[str, str]]  # As in meta["nn_module_stack"].
    lines: _Lines  # Of each `forward`, outermost first.


class Provenance:
    """It reads Python's own stack, which unlike a hook on modules leaves other threads alone.

    `method` is the one that is traced. `key_prefix` goes before each key of `nn_module_stack`.
    """

    def __init__(self, root: torch.nn.Module, method: str, key_prefix: str, outermost: FrameType | None) -> None:
        self._paths = {id(module): path for path, module in root.named_modules()}
        self._methods, self._key_prefix = {"forward", method}, key_prefix
        self._counts: collections.Counter[str] = collections.Counter()
        # What lies above the call of a module stays as it is until that call returns.
        start = _Place(self._entered(root), ())
        self._places: dict[FrameType | None, _Place] = dict.fromkeys((outermost, None), start)
        del self._paths[id(root)]
        self._traces: dict[_Lines, str] = {}
        self._forward: dict[int, Origin] = {}  # By the number of the node of autograd.
        self._call: object = None
        self._latest = Origin({})

    def origin(self, call: tuple[object] | None) -> Origin:
        """`call` holds the torch function that is running, and is a new tuple each time."""
        number = _torch.backward_number()
        if number is not None and number in self._forward:
            return self._forward[number]
        if call is not self._call or call is None:
            self._call, self._latest = call, Origin(self._meta(call))
        self._forward.setdefault(_torch.forward_number(), self._latest)
        return self._latest

    def close(self) -> None:
        """The frames hold the model's fake tensors."""
        self._places.clear()

    def _meta(self, call: tuple[object] | None) -> dict[str, object]:
        place = self._place(inspect.currentframe())
        meta: dict[str, object] = {"nn_module_stack": place.modules}
        if place.lines:
            if place.lines not in self._traces:
                frames = [traceback.FrameSummary(*line) for line in place.lines]
                self._traces[place.lines] = "".join(traceback.format_list(frames)).strip()
            meta["stack_trace"] = self._traces[place.lines]
        if call is not None:
            name = getattr(call[0], "__name__", "")
            self._counts[f"{name}()"] += 1
            meta["torch_fn"] = f"{name}_{self._counts[f'{name}()']}", f"{type(call[0]).__name__}.{name}"
        return meta | (_torch.preserved_meta() or {})

    def _place(self, frame: FrameType | None) -> _Place:
        unseen = []
        while frame is not None and frame not in self._places:
            if frame.f_code is _torch.MODULE_CALL or frame.f_code.co_name in self._methods:
                unseen.append(frame)
            frame = frame.f_back
        modules, lines = self._places[frame]
        for frame in reversed(unseen):
            if frame.f_code is _torch.MODULE_CALL:
                modules = modules | self._entered(frame.f_locals["self"])
                self._places[frame] = _Place(modules, lines)
            else:
                lines += ((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name),)
        return _Place(modules, lines)

    def _entered(self, module: torch.nn.Module) -> dict[str, tuple[str, str]]:
        path, kind = self._paths.get(id(module)), type(module)
        if path is None:
            return {}
        earlier = self._counts[path]
        self._counts[path] += 1
        key = self._key_prefix + (f"{path}@{earlier}" if earlier else path)
        return {key: (path, f"{kind.__module__}.{kind.__qualname__}")}
