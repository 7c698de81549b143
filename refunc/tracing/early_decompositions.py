"""Applying, while torch traces, the decompositions that it would miss: those for composite ops and for writes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode

from refunc import _torch
from refunc._torch import OpOverload
from refunc.decompose.table import Decomposition, Table, as_write
from refunc.errors import FakeRunError, Unsupported
from refunc.ir.draft import get_attr
from refunc.ir.fakes import Fakes
from refunc.ir.layout import described
from refunc.ir.modules import copy_module, recompile_all
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import SYMBOLIC
from refunc.ir.value import Value
from refunc.ops import effects, record, subgraphs
from refunc.tracing import kept_composites, tables


class EarlyDecompositions:
    def __init__(self, table: Table) -> None:
        self.decomps = {
            op: _writing(op, decomp) if effects.signature(op).written else decomp
            for op, decomp in tables.functional_decompositions(table).items()
            if isinstance(op, OpOverload)
        }

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        if not self.decomps:
            yield
            return
        with _UnderTransforms(self), _AboveAutograd(self), _torch.below_autograd():
            yield

    def built_into(self, module: GraphModule) -> GraphModule:
        """A copy whose calls apply the decompositions whenever they run, for a tracer that interprets the graph."""
        if not self.decomps:
            return module
        module = copy_module(module)
        for node in (node for body in subgraphs.all_modules(module) for node in body.graph.nodes):
            if _may_call_a_decomp(node):
                function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
                node.op, node.target = "call_function", self._applying(function)
        recompile_all(module)
        return module

    def _applying(self, function: Callable[..., object]) -> Callable[..., object]:
        def with_decomps(*args: object, **kwargs: object) -> object:
            with self.applied():
                return function(*args, **kwargs)

        return with_decomps


def _writing(op: OpOverload, decomp: Decomposition) -> Decomposition:
    """The decomposition for an op that writes. It works on a copy, since autograd may save what it reads."""
    spec = effects.signature(op)
    if not (spec.writes_first and any(spec.returns)) or spec.metadata:
        return as_write(op, decomp)
    return as_write(op, lambda target, *args, **kwargs: decomp(target.clone(), *args, **kwargs))


def _may_call_a_decomp(node: Node) -> bool:
    if subgraphs.name_of(node) or effects.is_transform(node.target):
        return False
    is_call = node.op == "call_function" or (node.op == "call_method" and hasattr(torch.Tensor, str(node.target)))
    values = [source.meta.get("example_value", source.meta.get("val")) for source in (node, *node.all_input_nodes)]
    return is_call and bool(leaves(values, torch.Tensor))


class _AboveAutograd(_torch.TorchDispatchMode):
    """Sees each op before autograd does, which a dispatch mode ordinarily cannot.

    The model runs with autograd's dispatch keys masked, and they come back inside the handler.
    """

    supports_higher_order_operators = True

    def __init__(self, owner: EarlyDecompositions) -> None:
        super().__init__()
        self.owner, self.with_autograd = owner, _torch.dispatch_keys_restorer()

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
        kwargs, decomps = kwargs or {}, self.owner.decomps
        if op is torch.ops.prim.device.default:
            return op(*args)
        with self.with_autograd():
            if not isinstance(op, OpOverload):
                return op(*mapped(self._with_decomps, args), **kwargs)
            result = decomps[op](*args, **kwargs) if op in decomps else NotImplemented
            if result is NotImplemented and op in decomps and kept_composites.can_stay(op):
                return kept_composites.call_whole(op, *args, **kwargs)
            if result is NotImplemented and _torch.is_composite(op):
                with _AboveAutograd(self.owner), _torch.below_autograd():
                    result = op.decompose(*args, **kwargs)
            return op(*args, **kwargs) if result is NotImplemented else result

    def _with_decomps(self, argument: object) -> object:
        return self.owner.built_into(argument) if isinstance(argument, GraphModule) else argument


class _UnderTransforms(TorchFunctionMode):
    """vmap and its kin decompose a composite op before any dispatch mode sees it.

    So there each call is first recorded on plain tensors. If it calls an op of the table, the recording replaces it.
    """

    def __init__(self, owner: EarlyDecompositions) -> None:
        self.decomps = {op: decomp for op, decomp in owner.decomps.items() if _torch.can_decompose(op)}

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling() and self.decomps and _torch.is_transforming():
            recording = self._recorded(function, args, kwargs)
            if recording and any(op in self.decomps for op, _ in recording.calls()):
                return self._replayed(recording, leaves((args, kwargs), (torch.Tensor, *SYMBOLIC)))
        return function(*args, **kwargs)

    def _recorded(
        self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> record.Recording | None:
        """None for a call that does more than compute, such as `autograd.grad`."""
        if not (tensors := leaves((args, kwargs), torch.Tensor)) or _torch.is_transform(function):
            return None
        fakes, call = Fakes(_torch.active_fake_mode(list(map(_torch.bare, tensors)))), described((args, kwargs))
        with contextlib.suppress(FakeRunError, Unsupported), _torch.isolated():
            return record.record(fakes, function, *call, keep=self.decomps.__contains__, hidden_sizes=False)
        return None

    def _replayed(self, recording: record.Recording, inputs: Sequence[object]) -> object:
        values: dict[Value, object] = dict(zip(recording.inputs, inputs))

        def current(leaf: object) -> object:
            return values[leaf] if type(leaf) is Value else leaf

        for call in recording.draft.calls:
            args, kwargs = mapped(current, (call.args, call.kwargs))
            target = recording.draft.attributes.get if call.target is get_attr else call.target
            assert target is not None
            result = self.decomps[target](*args, **kwargs) if target in self.decomps else NotImplemented
            values[call] = target(*args, **kwargs) if result is NotImplemented else result
        return mapped(current, recording.result)
