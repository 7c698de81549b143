"""The dispatch mode that drafts each op that a function calls."""

from __future__ import annotations

import inspect
import linecache
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings

from refunc import _torch
from refunc._torch import OpOverload
from refunc.errors import SourceLine, Unsupported
from refunc.ir.draft import Draft
from refunc.ir.fakes import Fakes, Inferred, share_storage
from refunc.ir.layout import Layout, described, key_of, layout_of
from refunc.ir.modes import DEFAULT_MODE, Mode
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import SYMBOLIC, same_shape
from refunc.ir.value import Argument, Target, Value
from refunc.ops import effects, traits
from refunc.ops.dead_code import must_run
from refunc.ops.higher_order.rule import Runs
from refunc.ops.higher_order.rules import rule_for
from refunc.ops.traits import Trait

aten = torch.ops.aten
Keep = Callable[[OpOverload], bool]
Through = Callable[[OpOverload], Callable[..., object] | None]
# From a function and its described operands to a subgraph, and whether that writes.
Subgraph = Callable[[Callable[..., object], Sequence[object]], tuple[GraphModule, bool]]
_QUERIES = {torch.ops.prim.device.default, torch.ops.prim.layout.default}
_DATA_DEPENDENT = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
_LIFTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_TORCH = os.path.dirname(torch.__file__) + os.sep


class Recorder(_torch.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # `torch.cond` and its kin have Dynamo find what their functions close over.

    def __init__(
        self, draft: Draft, symbolic: bool, mode: Mode, keep: Keep, through: Through, subgraph: Subgraph
    ) -> None:
        super().__init__()
        self.draft, self.keep, self.symbolic, self.mode = draft, keep, symbolic, mode
        self.written_at: list[tuple[Target, SourceLine | None]] = []
        self.chains: dict[Value, tuple[OpOverload, ...]] = {}
        self._through, self._subgraph = through, subgraph
        # The symbols that have a source. Some of torch's entries hide those that `item` makes.
        self._bound = set(draft.fakes.shape_env.var_to_range if draft.fakes.shape_env else ())
        self._outer_annotations = dict(_annotations())
        self._inside: list[OpOverload] = []  # The ops whose stand-ins are running.
        self._guards_count = not _torch.suppresses_guards(draft.fakes.shape_env)
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}  # The tensor is held to keep its id.

    def bind(self, result: object, value: Value) -> None:
        if isinstance(result, torch.Tensor):
            self._values[id(result)] = result, value
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                self.bind(item, self.draft.item(value, index))

    def value_of(self, leaf: Argument | torch.Tensor) -> Argument:
        return self._tensor_value(leaf) if isinstance(leaf, torch.Tensor) else leaf

    def _tensor_value(self, leaf: torch.Tensor) -> Value:
        if id(leaf) not in self._values:
            if isinstance(leaf, _torch.FakeTensor | _torch.FunctionalTensor):
                raise Unsupported("It uses a traced tensor that is not among its arguments. Pass that tensor in.")
            self.bind(leaf, self.draft.attribute(leaf, layout_of(leaf), "_constant"))
        return self._values[id(leaf)][1]

    def _faked(self, leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor) or isinstance(leaf, _torch.FakeTensor):
            return leaf
        with _torch.isolated():
            fake = self.draft.fakes.tensor(layout_of(leaf))
        self.bind(fake, self._tensor_value(leaf))
        return fake

    def _decompose(self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """Autocast is masked in here. In eager it sees the calls inside, unless it has cast for the op as a whole."""
        outer = self.mode
        self.mode = DEFAULT_MODE if outer.casts(op) else outer
        try:
            with self.mode.autocasting(), self:
                return _torch.run_composite(op, args, kwargs, symbolic=self.symbolic)
        finally:
            self.mode = outer

    def __torch_dispatch__(
        self, op: OpOverload | _torch.HigherOrderOperator, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if isinstance(op, _torch.HigherOrderOperator):
            return self._higher_order(op, args, kwargs)
        if op in _QUERIES or traits.has(op, Trait.SIZE_QUERY):
            return op(*args, **kwargs)
        if op is aten.detach.default and _is_factory((made := self._tensor_value(args[0])).target):
            self.bind(result := op(*args), made)  # Python's factory functions add this detach.
            return result
        if op not in self._inside and (stand_in := self._through(op)) and not effects.call_writes(op, args, kwargs):
            self._inside.append(op)
            try:
                with self:
                    result = stand_in(*args, **kwargs)
            finally:
                self._inside.pop()
            if result is not NotImplemented:
                return result
        if _torch.is_composite(op) and not self.keep(op) and op is not aten.detach_.default:
            return self._decompose(op, args, kwargs)
        given, named = mapped(self.value_of, (args, kwargs))
        if op in _LIFTS and not isinstance(args[0], _torch.FakeTensor):
            result = op(*args)  # A literal is a new tensor on every call.
            return self._gave(self.draft.call(aten.lift_fresh_copy.default, given, named, described(result)), result)
        args, kwargs = mapped(self._faked, (args, kwargs))
        tensors, needed = leaves((args, kwargs), torch.Tensor), must_run(op, args, kwargs)
        result, (info, shares) = self._run(op, args, kwargs, tensors, repeatable=not needed)
        call = self.draft.call(op, given, named, info, None if shares is None else self._tensor_value(tensors[shares]))
        call.live = needed
        if needed and effects.call_writes(op, args, kwargs):
            self.written_at.append((op, _calling_line()))
        if self._inside:
            self.chains[call] = tuple(self._inside)
        return self._gave(call, result)

    def _run(
        self,
        op: OpOverload,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        tensors: Sequence[torch.Tensor],
        *,
        repeatable: bool,
    ) -> tuple[object, Inferred]:
        """A call that has been met before needs only a new fake tensor, which costs far less than the kernel."""
        fakes = self.draft.fakes
        key = None
        if repeatable and tensors and not any(map(_torch.carries_facts, tensors)):
            key = Recorder, self._guards_count, op, key_of(described((args, kwargs)))
            if known := fakes.cache.get(key) or known_result(op, args, tensors):
                within = None if known.shares is None else tensors[known.shares]
                with _torch.isolated():
                    return mapped(lambda each: fakes.tensor(each, within), known.result), known
        result = op(*args, **kwargs)
        first = next(iter(leaves(result, torch.Tensor)), None)
        shares = next((index for index, tensor in enumerate(tensors) if share_storage(tensor, first)), None)
        inferred = Inferred(described(result), shares)
        pending = fakes.shape_env is not None and fakes.shape_env.pending_fresh_unbacked_symbols
        if key and not pending and isinstance(result, _torch.FakeTensor) and _is_plain(op, result, tensors):
            fakes.cache[key] = inferred
        return result, inferred

    def _higher_order(
        self, op: _torch.HigherOrderOperator, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """Each function that it takes is recorded as a subgraph."""
        rule = rule_for(op)
        assert rule is not None
        args, kwargs = mapped(self._faked, (args, kwargs))
        carried, rows, shared = described(rule.groups(args))
        operands = [*carried, *(row.at(row.size[1:], row.stride[1:], row.offset) for row in rows), *shared]
        if not all(isinstance(each, Layout) for each in carried):
            raise Unsupported(f"Its {op.name()} carries a Python number. Carry a tensor.")
        writing = [rule.kernel is not None or rule.opaque]

        def drafted(leaf: Argument | torch.Tensor) -> Argument:
            if not callable(leaf) or isinstance(leaf, OpOverload):
                return self.value_of(leaf)
            if rule.runs not in (Runs.ONCE, Runs.ONE_BRANCH, Runs.REPEATEDLY):
                raise Unsupported(f"It calls {op.name()}, whose functions refunc cannot record. Use other ops.")
            with _torch.isolated():
                body, writes = self._subgraph(leaf, operands)
            writing.append(writes)
            return self.draft.attribute(body, body, "subgraph")

        given, named = mapped(drafted, (args, kwargs))
        result = op(*args, **kwargs)
        call = self.draft.call(op, given, named, described(result))
        call.live = True
        if any(writing):
            self.written_at.append((op, _calling_line()))
        return self._gave(call, result)

    def _gave(self, call: Value, result: object) -> object:
        shape_env = self.draft.fakes.shape_env
        if shape_env is not None and shape_env.pending_fresh_unbacked_symbols:
            self.draft.introduce(call, compute_unbacked_bindings(shape_env, result) or {})
        elif call.target is aten._local_scalar_dense.default and isinstance(result, SYMBOLIC):
            self.draft.introduce(call, dict.fromkeys(result.node.expr.free_symbols - self._bound, ()))
        self._bound.update(call.bindings or ())
        if (annotations := _annotations()) != self._outer_annotations:
            call.annotations = dict(annotations)
        self.bind(result, call)
        return result


def known_result(op: OpOverload, args: Sequence[object], tensors: Sequence[torch.Tensor]) -> Inferred | None:
    """torch's fake kernel for batch norm makes forty calls, and a convolutional model has one for each layer."""
    evaluating = op is aten.native_batch_norm.default and not args[5] and args[3] is not None
    if not (evaluating or op is aten._native_batch_norm_legit_no_training.default):
        return None
    first, *others = map(layout_of, tensors)
    alike = all(each.dtype is first.dtype and same_shape(each.size, first.size[1:2]) for each in others)
    if not (alike and first.device.type == "cpu" and same_shape(first.stride, first.contiguous.stride)):
        return None
    return Inferred((first.dense, first.fresh([0]), first.fresh([0])), None)


def _is_plain(op: OpOverload, result: _torch.FakeTensor, arguments: Sequence[torch.Tensor]) -> bool:
    """Whether a layout says all that there is to say of this result."""
    fresh = not any(result is each for each in arguments) and not _torch.carries_facts(result)
    return fresh and op.namespace == "aten" and not any(tag in op.tags for tag in _DATA_DEPENDENT)


def _annotations() -> Mapping[str, object]:
    return torch.fx.traceback.get_current_meta().get("custom", {})


def _is_factory(op: object) -> bool:
    return (
        isinstance(op, OpOverload) and op is not aten._to_copy.default and "pin_memory" in effects.signature(op).names
    )


def _calling_line() -> SourceLine | None:
    """The innermost line of the recorded function, preferring lines outside torch. A C++ kernel has none."""
    lines, frame = [], inspect.currentframe()
    while frame is not None and frame.f_code is not Fakes.run.__code__:
        file = frame.f_code.co_filename
        plumbing = frame.f_globals.get("__name__", "").startswith(("refunc.ops", "refunc._torch", "refunc.decompose"))
        if not plumbing and (not file.startswith(_TORCH) or _torch.holds_entries(frame.f_globals["__name__"])):
            code = linecache.getline(file, frame.f_lineno).strip()
            lines.append(SourceLine(file, frame.f_lineno, frame.f_code.co_name, code))
        frame = frame.f_back
    return min(lines, key=lambda line: line.file.startswith(_TORCH), default=None)
