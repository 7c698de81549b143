"""A selection of calls, as users give one: ops, their names, an `OperatorSupport`, or a function of a node."""

from __future__ import annotations

import difflib
import functools
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch.fx import Node
from torch.fx.passes.operator_support import OperatorSupportBase

from refunc import _torch
from refunc.errors import InputError, warn

Selection: TypeAlias = Collection[object] | OperatorSupportBase | Callable[[Node], bool]
Selector: TypeAlias = Callable[[Node], bool]
_OPERATORS = (_torch.OpOverloadPacket, _torch.HigherOrderOperator)
_LONGEST = 120  # Of a name that is quoted.
_MOST_HINTS = 5  # Finding the nearest name is slow.


@dataclass(frozen=True, eq=False)
class OpSet:
    """A selector that looks at nothing but the op."""

    ops: frozenset[object]

    def __call__(self, node: Node) -> bool:
        op = _torch.aten_op(node.target)
        return node.target in self.ops if op is None else op in self.ops or op.overloadpacket in self.ops


def read_selection(selection: Selection, name: str) -> Selector:
    """Whether a node is among those selected. `name` is the caller's argument, for errors."""
    if _torch.aten_op(selection) or isinstance(selection, _OPERATORS):  # An op is callable too.
        selection = [selection]
    if isinstance(selection, OperatorSupportBase):
        return functools.partial(_is_supported, selection)
    if callable(selection):
        if OperatorSupportBase in getattr(selection, "__mro__", ()):
            raise InputError(f"`{name}` is a class; give an instance of it")
        return selection
    if isinstance(selection, str) or not isinstance(selection, Collection):
        raise InputError(f"`{name}` is a collection of ops, or a function of a node; got {type(selection).__name__}")
    return OpSet(frozenset(_torch.aten_op(op) or op for op in _listed(selection, name)))


def _listed(selection: Collection[object], name: str) -> list[object]:
    for op in selection:
        if not (callable(op) or isinstance(op, str)):
            raise InputError(f"{op!r} in `{name}` is not an operator. Use one such as torch.ops.aten.add_.Tensor.")
    ops, names = [op for op in selection if not isinstance(op, str)], [op for op in selection if isinstance(op, str)]
    return ops + ops_named(names, f"`{name}`", needs_one=not ops) if names else ops


def _is_supported(support: OperatorSupportBase, node: Node) -> bool:
    """It reads dtypes from `tensor_meta`, which only a tracer's own nodes have."""
    module = node.graph.owning_module
    submodules = dict(module.named_modules()) if module is not None and node.op == "call_module" else {}
    saved = {call: call.meta for call in (node, *node.all_input_nodes) if "tensor_meta" not in call.meta}
    try:
        for call, meta in saved.items():
            value = meta.get("val")
            described = {"tensor_meta": _torch.tensor_metadata(value)} if isinstance(value, torch.Tensor) else {}
            call.meta = {"type": type(value), **meta, **described}
        return support.is_node_supported(submodules, node)
    finally:
        for call, meta in saved.items():
            call.meta = meta


def ops_named(
    names: Collection[str], source: str, *, needs_one: bool = True, importing: str = "Import a custom op first"
) -> list[object]:
    """A name without an overload stands for all. A list may be for another torch, so unknown names only warn."""
    known, ops, unknown = _known_names(), [], []
    for written in names:
        name = written.strip().removeprefix("torch.ops.").replace("::", ".")
        name = f"aten.{name}" if f"aten.{name}" in known else name
        if name in known:
            ops.append(known[name] or operator.attrgetter(name)(torch.ops))
        else:
            unknown.append((written, name))
    listing = ", ".join(
        f"`{written[:_LONGEST]}`" + (f" (nearest: {_nearest(name, known)})" if place < _MOST_HINTS else "")
        for place, (written, name) in enumerate(unknown)
    )
    hint = "" if all(name.startswith("aten.") for _, name in unknown) else f". {importing}"
    if needs_one and not ops:
        raise InputError(f"{source} names no op that torch {torch.__version__} knows: {listing}{hint}")
    if unknown:
        warn(f"skipped the names in {source} that torch {torch.__version__} does not know: {listing}{hint}")
    return ops


def _known_names() -> dict[str, object]:
    """With None for an op that `torch.ops` holds under that name."""
    known: dict[str, object] = dict.fromkeys(("getitem", "operator.getitem", "_operator.getitem"), operator.getitem)
    for name, op in _torch.higher_order_ops().items():
        known |= {name: op, f"higher_order.{name}": op}
    for name in _torch.registered_op_names():
        qualified, _, overload = name.partition(".")
        packet = qualified.replace("::", ".")
        known |= {packet: None, f"{packet}.{overload or 'default'}": None}
    return known


def _nearest(name: str, known: Collection[str]) -> str:
    spellings = {other.lower().removeprefix("aten."): other for other in known}
    (nearest,) = difflib.get_close_matches(name.lower().removeprefix("aten.")[:_LONGEST], spellings, n=1, cutoff=0)
    return spellings[nearest]
