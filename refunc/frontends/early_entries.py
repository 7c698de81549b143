"""Applying, while torch traces, the entries that it would miss: those for composite ops and for writes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.decompose.table import Entry, Table, as_write
from refunc.frontends import tracer_tables
from refunc.ir.modules import copy_module, recompile_all
from refunc.ir.nested import leaves, mapped
from refunc.ops import effects, subgraphs

Inspector = Callable[[object, Sequence[object], Mapping[str, object]], None]


class EarlyEntries:
    def __init__(self, table: Table) -> None:
        self.entries = {
            op: _writing(op, entry) if effects.signature(op).written else entry
            for op, entry in tracer_tables.functional_decompositions(table).items()
            if isinstance(op, OpOverload)
        }

    @contextlib.contextmanager
    def applied(self, inspect: Inspector | None = None) -> Iterator[None]:
        """`inspect` is shown each call first."""
        if not (self.entries or inspect):
            yield
            return
        with _AboveAutograd(self, inspect), _torch.below_autograd():
            yield

    def built_into(self, module: GraphModule) -> GraphModule:
        """A copy whose calls apply the entries whenever they run, for a tracer that interprets the graph."""
        if not self.entries:
            return module
        module = copy_module(module)
        for node in (node for each in subgraphs.all_modules(module) for node in each.graph.nodes):
            if _may_call_an_entry(node):
                function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
                node.op, node.target = "call_function", self._applying(function)
        recompile_all(module)
        return module

    def _applying(self, function: Callable[..., object]) -> Callable[..., object]:
        def with_entries(*args: object, **kwargs: object) -> object:
            with self.applied():
                return function(*args, **kwargs)

        return with_entries


def _writing(op: OpOverload, entry: Entry) -> Entry:
    """The entry for an op that writes. It works on a copy, since autograd may save what it reads."""
    spec = effects.signature(op)
    if not (spec.writes_first and any(spec.returns)) or spec.metadata:
        return as_write(op, entry)
    return as_write(op, lambda target, *args, **kwargs: entry(target.clone(), *args, **kwargs))


def _may_call_an_entry(node: Node) -> bool:
    if subgraphs.name_of(node) or effects.is_transform(node.target):
        return False
    is_call = node.op == "call_function" or (node.op == "call_method" and hasattr(torch.Tensor, str(node.target)))
    values = [each.meta.get("example_value", each.meta.get("val")) for each in (node, *node.all_input_nodes)]
    return is_call and bool(leaves(values, torch.Tensor))


class _AboveAutograd(_torch.TorchDispatchMode):
    """Sees each op before autograd does, which a dispatch mode ordinarily cannot.

    The model runs with autograd's dispatch keys masked, and they come back inside the handler.
    """

    supports_higher_order_operators = True

    def __init__(self, owner: EarlyEntries, inspect: Inspector | None) -> None:
        super().__init__()
        self.owner, self.inspect = owner, inspect
        self.with_autograd = _torch.dispatch_keys_restorer()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self,
        op: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs, entries = kwargs or {}, self.owner.entries
        if self.inspect:
            self.inspect(op, args, kwargs)
        with self.with_autograd():
            if not isinstance(op, OpOverload):
                return op(*mapped(self._with_entries, args), **kwargs)
            result = entries[op](*args, **kwargs) if op in entries else NotImplemented
            if result is NotImplemented and entries and _torch.is_composite(op):
                with self.owner.applied():
                    result = op.decompose(*args, **kwargs)
            return op(*args, **kwargs) if result is NotImplemented else result

    def _with_entries(self, argument: object) -> object:
        return self.owner.built_into(argument) if isinstance(argument, GraphModule) else argument
