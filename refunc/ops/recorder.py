"""The dispatch mode that drafts each op that a function calls."""

from __future__ import annotations

import inspect
import linecache
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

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
from refunc.ir.sizes import SYMBOLIC
from refunc.ir.value import Argument, Target, Value
from refunc.ops import effects, traits
from refunc.ops.dead_code import must_run
from refunc.ops.higher_order.rule import Runs
from refunc.ops.higher_order.rules import rule_for
from refunc.ops.known_results import can_repeat, known_result, static_view
from refunc.ops.traits import Trait

aten = torch.ops.aten
Keep = Callable[[OpOverload], bool]
Through = Callable[[OpOverload], Callable[..., object] | None]
# From a function and its described operands to a subgraph, and whether that writes.
Subgraph = Callable[[Callable[..., object], Sequence[object]], tuple[GraphModule, bool]]
_DEVICE = torch.ops.prim.device.default
_QUERIES = {_DEVICE, torch.ops.prim.layout.default}
_DATA_DEPENDENT = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
_LIFTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_TORCH = os.path.dirname(torch.__file__) + os.sep


class Handling(NamedTuple):
    """All that the recorder asks of an op, for one look-up at each call."""

    op: OpOverload
    query: bool  # It is answered, and not recorded.
    composite: bool
    reshapes: bool  # It may change the layout of an argument.
    may_matter: bool  # Whether `must_run` can hold for a call of it.
    repeatable: bool  # The layouts of the arguments decide those of the results.


_HANDLINGS: dict[int, Handling] = {}  # Hashing an op runs Python code; hashing its id does not.


def _handling_of(op: OpOverload) -> Handling:
    spec = effects.signature(op)
    reshapes = spec.metadata or bool(spec.outs)
    handling = _HANDLINGS[id(op)] = Handling(
        op,
        query=op in _QUERIES or traits.has(op, Trait.SIZE_QUERY) or op.namespace == "profiler",
        composite=_torch.is_composite(op) and op is not aten.detach_.default,
        reshapes=reshapes,
        may_matter=bool(spec.hidden) or op.namespace != "aten" or must_run(op, (), {}),
        repeatable=op.namespace == "aten" and not reshapes and not any(tag in op.tags for tag in _DATA_DEPENDENT),
    )
    return handling


class Recorder(_torch.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # `torch.cond` and its kin have Dynamo find what their functions close over.

    def __init__(
        self, draft: Draft, symbolic: bool, mode: Mode, keep: Keep, through: Through | None, subgraph: Subgraph
    ) -> None:
        super().__init__()
        self.draft, self.keep, self.symbolic, self.mode = draft, keep, symbolic, mode
        self.written_at: list[tuple[Target, SourceLine | None]] = []
        self.chains: dict[Value, tuple[OpOverload, ...]] = {}
        self._through, self._subgraph = through, subgraph
        # The symbols that have a source. Some of torch's entries hide those that `item` makes.
        self._bound = set(draft.fakes.shape_env.var_to_range if draft.fakes.shape_env else ())
        self._inside: list[OpOverload] = []  # The ops whose stand-ins are running.
        self._outer_annotations = dict(_annotations())
        self._guards_count = not _torch.suppresses_guards(draft.fakes.shape_env)
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}  # The tensor is held to keep its id.
        self._doubled: set[Value] = set()  # Those that stand for a tensor and for its `detach`.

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
            self.bind(leaf, self.constant(leaf))
        return self._values[id(leaf)][1]

    def constant(self, tensor: torch.Tensor) -> Value:
        return self.draft.attribute(tensor, layout_of(tensor), "_constant")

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
        if op is _DEVICE and type(args[0]) is _torch.FakeTensor:  # Autograd asks several times for each op.
            return _torch.device_for_dispatch(args[0])
        kwargs = kwargs or {}
        if isinstance(op, _torch.HigherOrderOperator):
            return self._higher_order(op, args, kwargs)
        if op is aten.detach.default and self.skips_detach(same := self._tensor_value(args[0])):
            return self._detached(args[0], same)
        handling = _HANDLINGS.get(id(op)) or _handling_of(op)
        if handling.query:
            return op(*args, **kwargs)
        if self._through and (result := self._recorded_through(op, args, kwargs)) is not NotImplemented:
            return result
        if handling.composite and not self.keep(op):
            return self._decompose(op, args, kwargs)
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
        """Draft one op. A call that has been met before needs only new fake tensors, and not the kernel."""
        op = handling.op
        if handling.reshapes:
            self._part(leaves((args, kwargs), torch.Tensor))
        tensors: list[torch.Tensor] = []
        given, key = self._taken(args, tensors)
        values, more = self._taken(kwargs.values(), tensors) if kwargs else ((), ())
        named = dict(zip(kwargs, values))
        if op in _LIFTS and not isinstance(args[0], _torch.FakeTensor):
            result = op(*args)  # A literal is a new tensor on every call.
            return self._gave(self.draft.call(aten.lift_fresh_copy.default, given, named, described(result)), result)
        if any(map(_torch.carries_facts, tensors)):
            args, kwargs = mapped(self._faked, (args, kwargs))
            tensors = leaves((args, kwargs), torch.Tensor)
            result, known = self._run(op, args, kwargs, tensors, None)
        else:
            whole = id(op), self._guards_count, key, tuple(kwargs), more
            result, known = self._run(op, args, kwargs, tensors, whole if handling.repeatable else None)
        source = None if known.shares is None else self._tensor_value(tensors[known.shares])
        call = self.draft.call(op, given, named, known.result, source)
        call.live = handling.may_matter and must_run(op, args, kwargs)
        if call.live and effects.call_writes(op, args, kwargs):
            self.note_write(op)
        if self._inside:
            self.chains[call] = tuple(self._inside)
        return self._gave(call, result)

    def note_write(self, op: Target) -> None:
        self.written_at.append((op, _calling_line()))

    def _taken(self, arguments: Iterable[Any], tensors: list[torch.Tensor]) -> tuple[list[Argument], Hashable]:
        """The arguments as a draft takes them, and as a key. Their tensors are added to `tensors`."""
        given: list[Argument] = []
        key: list[Hashable] = []
        for each in arguments:
            part = each
            if isinstance(each, torch.Tensor):
                tensors.append(each)
                each = self._tensor_value(each)
                part = each.layout
            elif isinstance(each, list | tuple):
                each, part = self._taken(each, tensors)
            elif type(each) is not int:
                part = self.key_of(each)
            given.append(each)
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
        result, _ = self._run(op, [fake], {}, leaves(fake, torch.Tensor), key)
        self._doubled.add(value)
        self.bind(result, value)
        return result

    def _run(
        self,
        op: OpOverload,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        tensors: Sequence[torch.Tensor],
        key: Hashable,
    ) -> tuple[object, Inferred]:
        fakes = self.draft.fakes
        if key is not None and (known := fakes.cache.get(key) or _unrun(op, args, kwargs, tensors)):
            fakes.cache[key] = known
            within = None if known.shares is None else tensors[known.shares]
            if effects.signature(op).returns == ("self",):
                return within, known
            with _torch.undispatched():
                if type(known.result) is Layout:
                    return fakes.tensor(known.result, within), known
                return mapped(lambda each: each and fakes.tensor(each, within), known.result), known
        result = op(*args, **kwargs)
        first = next(iter(leaves(result, torch.Tensor)), None)
        shares = next((index for index, tensor in enumerate(tensors) if tensor is first), None)
        if shares is None:
            shares = next((index for index, tensor in enumerate(tensors) if share_storage(tensor, first)), None)
        inferred = Inferred(described(result), shares)
        pending = fakes.shape_env is not None and fakes.shape_env.pending_fresh_unbacked_symbols
        if key is not None and not pending and can_repeat(op, result, tensors, shares):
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
            self.note_write(op)
        return self._gave(call, result)

    def _gave(self, call: Value, result: object) -> object:
        shape_env = self.draft.fakes.shape_env
        if shape_env is not None and shape_env.pending_fresh_unbacked_symbols:
            self.draft.introduce(call, compute_unbacked_bindings(shape_env, result) or {})
        elif isinstance(result, SYMBOLIC) and call.target in (aten._local_scalar_dense.default, aten.item.default):
            self.draft.introduce(call, dict.fromkeys(result.node.expr.free_symbols - self._bound, ()))
        if (annotations := _annotations()) != self._outer_annotations:
            call.annotations = dict(annotations)
        self._bound.update(call.bindings or ())
        self.bind(result, call)
        return result


def _unrun(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], tensors: Sequence[torch.Tensor]
) -> Inferred | None:
    return static_view(op, args, kwargs) or known_result(op, args, tensors)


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
