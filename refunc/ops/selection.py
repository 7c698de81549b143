"""A selection of calls, as users give one: overloads and packets, or a function of a node."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TypeAlias

from torch.fx import Node

from refunc import _torch
from refunc.errors import InputError

Selection: TypeAlias = Collection[object] | Callable[[Node], bool]
Selector: TypeAlias = Callable[[Node], bool]
_OPERATORS = (_torch.OpOverloadPacket, _torch.HigherOrderOperator)


def read_selection(selection: Selection, name: str) -> Selector:
    """Whether a node is among those selected. `name` is the caller's argument, for errors."""
    if _torch.aten_op(selection) or isinstance(selection, _OPERATORS):  # An op is callable too.
        selection = [selection]
    if callable(selection):
        return selection
    if isinstance(selection, str) or not isinstance(selection, Collection):
        raise InputError(f"`{name}` is a collection of ops, or a function of a node; got {type(selection).__name__}")
    for each in selection:
        if not callable(each):
            raise InputError(f"{each!r} in `{name}` is not an operator. Use one such as torch.ops.aten.add_.Tensor.")
    chosen = {_torch.aten_op(each) or each for each in selection}

    def selects(node: Node) -> bool:
        op = _torch.aten_op(node.target)
        return node.target in chosen if op is None else op in chosen or op.overloadpacket in chosen

    return selects
