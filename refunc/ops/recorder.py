"""The dispatch mode that drafts each op that a function calls."""

from __future__ import annotations

import inspect
import linecache
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings

from refunc import _torch
from refunc._torch import Args, Kwargs, OpOverload
from refunc.errors import SourceLine, Unsupported
from refunc.ir.draft import Draft
from refunc.ir.fakes import Fakes
from refunc.ir.layout import Layout, described, key_of, layout_of
from refunc.ir.modes import Mode
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import SYMBOLIC
from refunc.ir.value import Argument, Target, Value
from refunc.ops import effects
from refunc.ops.dead_code import must_run
from refunc.ops.fake_runner import DEVICE, FakeRunner, Handling, handling_of
from refunc.ops.higher_order.rule import Runs
from refunc.ops.higher_order.rules import rule_for

aten = torch.ops.aten
Keep = Callable[[OpOverload], bool]
Through = Callable[[OpOverload], Callable[..., object] | None]
# From a function and its described operands to a subgraph, and whether that writes.
Subgraph = Callable[[Callable[..., object], Sequence[object]], tuple[GraphModule, bool]]
_LIFTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_TORCH = os.path.dirname(torch.__file__) + os.sep


class Recorder(FakeRunner):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # `torch.cond` and its kin have Dynamo find what their functions close over.

    def __init__(
        self, draft: Draft, symbolic: bool, mode: Mode, keep: Keep, through: Through | None, subgraph: Subgraph
    ) -> None:
        super().__init__(draft.fakes, symbolic, mode)
        self.draft, self.keep = draft, keep
        self.written_at: list[tuple[Target, SourceLine | None]] = []
        self.chains: dict[Value, tuple[OpOverload, ...]] = {}
        self._through, self._subgraph = through, subgraph
        # The symbols that have a source. Some of torch's decompositions hide those that `item` makes.
        self._bound = set(draft.fakes.shape_env.var_to_range if draft.fakes.shape_env else ())
        self._inside: list[OpOverload] = []  # The ops whose stand-ins are running.
        self._outer_annotations = dict(_annotations())
        self.values: dict[int, tuple[torch.Tensor, Value]] = {}  # The tensor is held to keep its id.
        self._doubled: set[Value] = set()  # Those that stand for a tensor and for its `detach`.

    def bind(self, result: object, value: Value) -> None:
        if isinstance(result, torch.Tensor):
            self.values[id(result)] = result, value
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                self.bind(item, self.draft.item(value, index))

    def value_of(self, leaf: Argument | torch.Tensor) -> Argument:
        return self._tensor_value(leaf) if isinstance(leaf, torch.Tensor) else leaf

    def _tensor_value(self, leaf: torch.Tensor) -> Value:
        if id(leaf) not in self.values:
            if isinstance(leaf, _torch.FakeTensor | _torch.FunctionalTensor):
                raise Unsupported("It uses a traced tensor that is not among its arguments. Pass that tensor in.")
            self.bind(leaf, self.constant(leaf))
        return self.values[id(leaf)][1]

    def constant(self, tensor: torch.Tensor) -> Value:
        return self.draft.attribute(tensor, layout_of(tensor), "_constant")

    def _faked(self, leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor) or isinstance(leaf, _torch.FakeTensor):
            return leaf
        with _torch.isolated():
            fake = self.draft.fakes.tensor(layout_of(leaf))
        self.bind(fake, self._tensor_value(leaf))
        return fake

    def __torch_dispatch__(
        self, op: OpOverload | _torch.HigherOrderOperator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if op is DEVICE and type(args[0]) is _torch.FakeTensor:  # Autograd asks several times for each op.
            return _torch.device_for_dispatch(args[0])
        return self.dispatch(op, args, kwargs or {})

    def dispatch(self, op: OpOverload | _torch.HigherOrderOperator, args: Args, kwargs: Kwargs) -> object:
        if isinstance(op, _torch.HigherOrderOperator):
            return self._higher_order(op, args, kwargs)
        if op is aten.detach.default and self.skips_detach(same := self._tensor_value(args[0])):
            return self._detached(args[0], same)
        handling = handling_of(op)
        if handling.query:
            return op(*args, **kwargs)
        if self._through and (result := self._recorded_through(op, args, kwargs)) is not NotImplemented:
            return result
        if handling.composite and not self.keep(op):
            return self.decompose(op, args, kwargs)
        return self.call(handling, args, kwargs)

    def skips_detach(self, value: Value) -> bool:
        """Python's factory functions add one."""
        return _is_factory(value.target)

    def _recorded_through(self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        stand_in = self._through(op) if self._through and op not in self._inside else None
        if stand_in is None or effects.call_writes(op, args, kwargs):
            return NotImplemented
        self._inside.append(op)
        try:
            with self:
                return stand_in(*args, **kwargs)
        finally:
            self._inside.pop()

    def call(self, handling: Handling, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """Draft one op."""
        op = handling.op
        if handling.reshapes:
            self._part(leaves((args, kwargs), torch.Tensor))
        tensors: list[torch.Tensor] = []
        given, key = self._taken(args, tensors)
        values, more = self._taken(kwargs.values(), tensors) if kwargs else ((), ())
        named = dict(zip(kwargs, values))
        if op in _LIFTS and not isinstance(args[0], _torch.FakeTensor):
            result = op(*args)  # A literal is a new tensor on every call.
            return self.gave(self.draft.call(aten.lift_fresh_copy.default, given, named, described(result)), result)
        if any(map(_torch.carries_facts, tensors)):
            args, kwargs = mapped(self._faked, (args, kwargs))
            tensors = leaves((args, kwargs), torch.Tensor)
            result, known = self.run(op, args, kwargs, tensors, None)
        else:
            whole = self.call_key(op, key, kwargs, more)
            result, known = self.run(op, args, kwargs, tensors, whole if handling.repeatable else None)
        source = None if known.shares is None else self._tensor_value(tensors[known.shares])
        call = self.draft.call(op, given, named, known.result, source)
        call.live = handling.may_matter and must_run(op, args, kwargs)
        if call.live and effects.call_writes(op, args, kwargs):
            self.note_write(call)
        if self._inside:
            self.chains[call] = tuple(self._inside)
        return self.gave(call, result)

    def note_write(self, call: Value) -> None:
        self.written_at.append((cast(Target, call.target), _calling_line()))

    def _taken(self, arguments: Iterable[Any], tensors: list[torch.Tensor]) -> tuple[list[Argument], Hashable]:
        """The arguments as a draft takes them, and as a key. Their tensors are added to `tensors`."""
        given: list[Argument] = []
        key: list[Hashable] = []
        for argument in arguments:
            part = argument
            if isinstance(argument, torch.Tensor):
                tensors.append(argument)
                argument = self._tensor_value(argument)
                part = argument.layout
            elif isinstance(argument, list | tuple):
                argument, part = self._taken(argument, tensors)
            elif type(argument) is not int:
                part = self.key_of(argument)
            given.append(argument)
            key.append(part)
        return given, tuple(key)

    def key_of(self, constant: object) -> Hashable:
        return key_of(constant)

    def _part(self, tensors: Sequence[torch.Tensor]) -> None:
        """Where a skipped `detach` has left two tensors with one value, only one of them is about to be reshaped."""
        for tensor in tensors:
            if (value := self._tensor_value(tensor)) in self._doubled:
                self.bind(tensor, self.draft.call(aten.detach.default, (value,), {}, value.info, value))

    def _detached(self, tensor: torch.Tensor, value: Value) -> object:
        op, fake = aten.detach.default, self._faked(tensor)
        key = None if _torch.carries_facts(tensor) else (id(op), value.layout)
        result, _ = self.run(op, [fake], {}, leaves(fake, torch.Tensor), key)
        self._doubled.add(value)
        self.bind(result, value)
        return result

    def _higher_order(
        self, op: _torch.HigherOrderOperator, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """Each function that it takes is recorded as a subgraph."""
        rule = rule_for(op)
        assert rule is not None
        args, kwargs = mapped(self._faked, (args, kwargs))
        carried, rows, shared = described(rule.groups(args))
        operands = [*carried, *(row.at(row.size[1:], row.stride[1:], row.offset) for row in rows), *shared]
        if not all(isinstance(operand, Layout) for operand in carried):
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
            self.note_write(call)
        return self.gave(call, result)

    def gave(self, call: Value, result: object) -> object:
        shape_env = self.fakes.shape_env
        if shape_env is not None and shape_env.pending_fresh_unbacked_symbols:
            self.draft.introduce(call, compute_unbacked_bindings(shape_env, result) or {})
        elif isinstance(result, SYMBOLIC) and call.target in (aten._local_scalar_dense.default, aten.item.default):
            self.draft.introduce(call, dict.fromkeys(result.node.expr.free_symbols - self._bound, ()))
        if (annotations := _annotations()) != self._outer_annotations:
            call.annotations = dict(annotations)
        self._bound.update(call.bindings or ())
        self.bind(result, call)
        return result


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
        if not plumbing and (not file.startswith(_TORCH) or _torch.holds_decomps(frame.f_globals["__name__"])):
            code = linecache.getline(file, frame.f_lineno).strip()
            lines.append(SourceLine(file, frame.f_lineno, frame.f_code.co_name, code))
        frame = frame.f_back
    return min(lines, key=lambda line: line.file.startswith(_TORCH), default=None)
