"""The tensors and numbers that drafted calls take and give."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from refunc.ir.layout import Info, Layout
from refunc.ir.nested import NESTING
from refunc.ir.sizes import Symbolic

Target: TypeAlias = Callable[..., object]
Constant: TypeAlias = (
    int | float | complex | str | torch.dtype | torch.device | torch.layout | torch.memory_format | None
)
# What a drafted call takes. A Node stands as it is; a symbolic number becomes the calls that compute it.
Argument: TypeAlias = "Value | Node | Symbolic | Constant | Target | Sequence[Argument]"
Arguments: TypeAlias = Sequence[Argument]
Keywords: TypeAlias = Mapping[str, Argument]
# For each data-dependent symbol, the pytree path to it in a result, as in meta["unbacked_bindings"].
Bindings: TypeAlias = dict[sympy.Symbol, tuple[Any, ...]]


class Value:
    """A node of the graph as it stands, or a call that may become one."""

    __slots__ = (
        "anchor", "annotations", "args", "base", "bindings", "grad", "info", "inputs", "kwargs",
        "layout", "live", "node", "origin", "reason", "reuses", "target", "unsure",
    )  # fmt: skip

    layout: Layout  # The same as `info`, and set only for a tensor.

    def __init__(self, info: Info, anchor: int, node: Node | None = None) -> None:
        self.info = info
        if type(info) is Layout:
            self.layout = info
        self.anchor = anchor  # It goes after the node at this position.
        self.node = node
        self.target: Target | None = None  # None for an existing node.
        self.args: Arguments = ()
        self.kwargs: Keywords = {}
        self.inputs: list[Value] = []
        self.base: Value | None = None  # The value whose storage it is a view of.
        self.origin: Node | None = None  # The node whose provenance it takes.
        self.reuses: Node | None = None  # The node to rewire, in place of making a new one.
        self.bindings: Bindings | None = None  # The data-dependent symbols that it introduces.
        self.reason: str | None = None  # Why it is there, if it only moves data.
        self.annotations: Mapping[str, object] | None = None  # From `torch.fx.traceback.annotate`.
        self.live = False
        self.grad = False  # Whether gradients may flow into it.
        self.unsure = False  # Whether the real strides may differ from `layout`.

    @property
    def owner(self) -> Value:
        return self.base or self

    @property
    def is_tensor(self) -> bool:
        return type(self.info) is Layout

    @property
    def parts(self) -> Sequence[Info]:
        """What each result is, for a call that has several."""
        assert isinstance(self.info, list | tuple)
        return self.info


def swapped(arguments: Any, field: str) -> Any:
    """The arguments, with each Value replaced by its attribute `field`."""
    if not arguments:
        return arguments
    if type(arguments) is tuple and not any(map(isinstance, arguments, itertools.repeat(NESTING))):
        return tuple([getattr(argument, field) if type(argument) is Value else argument for argument in arguments])
    return map_aggregate(arguments, lambda leaf: getattr(leaf, field) if type(leaf) is Value else leaf)
