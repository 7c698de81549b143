"""The grad mode, autocast state and torch.func transforms under which each node of a graph runs."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from refunc import _torch

SWITCHES = (_torch.SET_GRAD_ENABLED, _torch.ENTER_AUTOCAST, _torch.EXIT_AUTOCAST)


class Mode(NamedTuple):
    grad: bool = True
    autocast: tuple[tuple[str, torch.dtype | None], ...] = ()  # The devices it is on for.
    transforms: int = 0  # How many, such as vmap, are entered.
    autograd: bool = True  # Whether anyone may ask the graph for gradients.

    def entering(self, autocast: Node) -> Mode:
        """The mode after a node whose first arguments are those of `torch.autocast`."""
        device, dtype, enabled = (*autocast.args, *(None, None, True)[len(autocast.args) :])[:3]
        return self.with_autocast(str(device), dtype if isinstance(dtype, torch.dtype) else None, bool(enabled))

    def with_autocast(self, device: str, dtype: torch.dtype | None = None, enabled: bool = True) -> Mode:
        others = tuple(setting for setting in self.autocast if setting[0] != device)
        return self._replace(autocast=(*others, (device, dtype)) if enabled else others)

    def casts(self, op: object) -> str | None:
        """The device on which autocast would change this op's dtypes."""
        if isinstance(op, _torch.OpOverload):
            for device, _ in self.autocast:
                if _torch.has_kernel(op, f"Autocast{device.upper()}"):
                    return device
        return None

    @contextlib.contextmanager
    def autocasting(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield


DEFAULT_MODE = Mode()


class Modes:
    """Follows the switches that Dynamo and pre-dispatch tracing leave inline in a graph."""

    def __init__(self, graph: Graph, position: Mapping[Node, int], initial: Mode) -> None:
        targets = (*SWITCHES, *_torch.TRANSFORM_NESTING)
        found = (node for target in targets for node in graph.find_nodes(op="call_function", target=target))
        self.switches = sorted(found, key=position.__getitem__)
        self._positions = [position[node] for node in self.switches]
        self._modes = [initial]
        before: dict[object, Mode] = {}
        for node in self.switches:
            mode = before[node] = self._modes[-1]
            if node.target is _torch.SET_GRAD_ENABLED:
                mode = mode._replace(grad=bool(node.args[0]))
            elif node.target is _torch.ENTER_AUTOCAST:
                mode = mode.entering(node)
            elif node.target in _torch.TRANSFORM_NESTING:
                mode = mode._replace(transforms=mode.transforms + _torch.TRANSFORM_NESTING[node.target])
            else:
                mode = mode._replace(autocast=before.get(node.args[0], initial).autocast)
            self._modes.append(mode)

    def after(self, position: int) -> Mode:
        return self._modes[bisect.bisect_right(self._positions, position)]


def callers_mode(*, grad: bool = True) -> Mode:
    """The autocast that is on in this thread."""
    mode = Mode(grad)
    for device in ("cpu", "cuda"):
        mode = mode.with_autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
    return mode
