"""Running a Python function on fake tensors, and keeping the ops that it calls."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings

from refunc import _torch
from refunc._torch import OpOverload
from refunc.errors import Unsupported
from refunc.ir import symbols
from refunc.ir.commit import commit
from refunc.ir.draft import Draft
from refunc.ir.fakes import Fakes, Inferred, is_symbolic, share_storage
from refunc.ir.layout import Layout, described, key_of, layout_of
from refunc.ir.modes import DEFAULT_MODE, Mode
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope
from refunc.ir.sizes import SYMBOLIC, same_shape
from refunc.ir.value import Argument, Value
from refunc.ops import effects
from refunc.ops.higher_order.rule import Runs
from refunc.ops.higher_order.rules import rule_for

aten = torch.ops.aten
VARIABLE = (Layout, *SYMBOLIC)
Keep = Callable[[OpOverload], bool]
Through = Callable[[OpOverload], Callable[..., object] | None]
_QUERIES = {torch.ops.prim.device.default, torch.ops.prim.layout.default}
SIZE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
_DATA_DEPENDENT = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
_LIFTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)


class Call(NamedTuple):
    """The arguments of a call, with a Layout in place of each tensor."""

    args: Sequence[object]
    kwargs: Mapping[str, object]
    state: Mapping[str, object] = {}  # The weights of the module that is called.


@dataclass(frozen=True)
class Recording:
    """Calls drafted on a graph that has one placeholder per tensor or symbol in the arguments."""

    draft: Draft
    inputs: list[Value]
    result: Argument  # With a Value in place of each tensor.
    inner_writes: bool = False  # Whether a higher-order op among the calls may write.
    chains: Mapping[Value, tuple[OpOverload, ...]] = field(default_factory=dict)  # The ops that a call is part of.

    def calls(self) -> list[tuple[OpOverload, Value]]:
        return [(call.target, call) for call in self.draft.calls if isinstance(call.target, OpOverload)]

    @property
    def writes(self) -> bool:
        return self.inner_writes or any(effects.call_writes(op, call.args, call.kwargs) for op, call in self.calls())

    def written_inputs(self) -> list[Layout]:
        calls = (call for op, call in self.calls() if effects.signature(op).written)
        return [call.base.layout for call in calls if call.base and call.base in self.inputs]


def record(
    fakes: Fakes,
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    *,
    keep: Keep = lambda op: False,
    mode: Mode = DEFAULT_MODE,
    through: Through = lambda op: None,
    hidden_sizes: bool = True,
) -> Recording:
    """Record `function` on described arguments. Composite ops stay whole only if `keep` says so.

    Where `through` gives a function for an op, the calls that it makes are recorded in the op's place.
    With `hidden_sizes`, each symbol that cannot be read off the arguments is one more placeholder.
    """
    graph = Graph()

    def placeholder(leaf: object) -> object:
        if not isinstance(leaf, VARIABLE):
            return leaf
        node = graph.placeholder(f"arg{len(graph.nodes)}")
        node.meta["val"] = fakes.materialize(leaf)
        return node.meta["val"]

    recorder_args, recorder_kwargs = mapped(placeholder, (args, kwargs))
    nodes = list(graph.nodes)
    for symbol in symbols.unreadable((args, kwargs)) if hidden_sizes else ():
        placeholder(_torch.size_of(fakes.symbols, symbol))
    output = graph.output(())
    draft = Draft(Scope(GraphModule(torch.nn.Module(), graph), fakes))
    draft.at(output)
    inputs = [draft.existing(node) for node in nodes]
    recorder = _Recorder(draft, keep, is_symbolic((args, kwargs)), mode, through)
    for node, value in zip(nodes, inputs):
        fake = node.meta["val"]
        recorder.bind(fake, value)
        if torch.is_tensor(fake):  # The function may change the metadata of the tensor that it is given.
            node.meta["val"] = fakes.tensor(value.layout)

    def recorded() -> object:
        with mode.autocasting(), _torch.below_autograd(), recorder:
            return function(*recorder_args, **recorder_kwargs)

    result = fakes.run(recorded, symbolic=recorder.symbolic)
    return Recording(draft, inputs, mapped(recorder.value_of, result), recorder.inner_writes, recorder.chains)


class _Recorder(_torch.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # `torch.cond` and its kin have Dynamo find what their functions close over.

    def __init__(self, draft: Draft, keep: Keep, symbolic: bool, mode: Mode, through: Through) -> None:
        super().__init__()
        self.draft, self.keep, self.symbolic, self.mode = draft, keep, symbolic, mode
        self.inner_writes = False
        self.chains: dict[Value, tuple[OpOverload, ...]] = {}
        self._through = through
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

    def _open(self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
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
        if op in _QUERIES or op.overloadpacket in SIZE_QUERIES:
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
            return self._open(op, args, kwargs)
        drafted = mapped(self.value_of, (args, kwargs))
        if op in _LIFTS and not isinstance(args[0], _torch.FakeTensor):
            result = op(*args)  # A literal is a new tensor on every call.
            return self._gave(self.draft.call(aten.lift_fresh_copy.default, *drafted, described(result)), result)
        args, kwargs = mapped(self._faked, (args, kwargs))
        tensors, needed = leaves((args, kwargs), torch.Tensor), must_run(op, args, kwargs)
        result, (info, shares) = self._run(op, args, kwargs, tensors, repeatable=not needed)
        call = self.draft.call(op, *drafted, info, None if shares is None else self._tensor_value(tensors[shares]))
        call.live = needed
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
            key = _Recorder, self._guards_count, op, key_of(described((args, kwargs)))
            if known := fakes.cache.get(key) or _known_result(op, tensors):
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
        self.inner_writes |= rule.kernel is not None or rule.opaque

        def drafted(leaf: Argument | torch.Tensor) -> Argument:
            if not callable(leaf) or isinstance(leaf, OpOverload):
                return self.value_of(leaf)
            if rule.runs not in (Runs.ONCE, Runs.ONE_BRANCH, Runs.REPEATEDLY):
                raise Unsupported(f"It calls {op.name()}, whose functions refunc cannot record. Use other ops.")
            with _torch.isolated():
                inner = record(self.draft.fakes, leaf, operands, {}, keep=self.keep, mode=self.mode, hidden_sizes=False)
                self.inner_writes |= inner.writes
                inner.draft.rewire(inner.draft.scope.graph.output_node(), (inner.result,), {})
                commit(inner.draft)
            body = inner.draft.scope.module
            body.recompile()
            return self.draft.attribute(body, body, "subgraph")

        arguments = mapped(drafted, (args, kwargs))
        result = op(*args, **kwargs)
        call = self.draft.call(op, *arguments, described(result))
        call.live = True
        return self._gave(call, result)

    def _gave(self, call: Value, result: object) -> object:
        shape_env = self.draft.fakes.shape_env
        if shape_env is not None and shape_env.pending_fresh_unbacked_symbols:
            self.draft.introduce(call, compute_unbacked_bindings(shape_env, result))
        self.bind(result, call)
        return result


def _known_result(op: OpOverload, tensors: Sequence[torch.Tensor]) -> Inferred | None:
    """torch's fake kernel for batch norm makes forty calls, and a convolutional model has one for each layer."""
    if op is not aten._native_batch_norm_legit_no_training.default:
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


def _is_factory(op: object) -> bool:
    return (
        isinstance(op, OpOverload) and op is not aten._to_copy.default and "pin_memory" in effects.signature(op).names
    )


def must_run(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether the call matters even if its result is unused."""
    silent = not _torch.schema(op).returns
    return silent or effects.is_random(op) or effects.call_writes(op, args, kwargs) or _torch.has_side_effect(op)


def computes_size(node: Node) -> bool:
    """Whether the node only reads or computes a symbolic number."""
    if node.op != "call_function" or not isinstance(node.meta.get("val"), SYMBOLIC):
        return False
    op = _torch.aten_op(node.target)
    if op is not None:
        return op.overloadpacket in SIZE_QUERIES
    return node.target is not operator.getitem and not isinstance(node.target, _torch.HigherOrderOperator)


def module_state(scope: Scope, node: Node) -> dict[str, torch.Tensor]:
    """The parameters and buffers that a call_module node reads, by their names in that module."""
    if node.op != "call_module":
        return {}
    module = scope.attribute(node)
    return dict(module.named_parameters()) | dict(module.named_buffers())


def callee(scope: Scope, node: Node) -> Hashable:
    return scope.attribute(node) if node.op == "call_module" else node.target


def as_function(scope: Scope, node: Node) -> Callable[..., object]:
    """The node's call, as a function of (args, kwargs, module state)."""
    if node.op == "call_module":
        module = scope.attribute(node)
        return lambda args, kwargs, state: torch.func.functional_call(module, state, tuple(args), kwargs)
    if node.op == "call_method":
        return lambda args, kwargs, state: getattr(args[0], str(node.target))(*args[1:], **kwargs)
    target = _torch.aten_op(node.target) or node.target
    assert callable(target)
    return lambda args, kwargs, state: target(*args, **kwargs)


def described_call(scope: Scope, node: Node) -> Call:
    return Call(scope.infos(node.args), dict(scope.infos(node.kwargs)), described(module_state(scope, node)))


def inspect(scope: Scope, node: Node, *, keep: Keep = lambda op: False, purpose: Hashable = None) -> Recording:
    """What a node does, cached for each `purpose`. The shape environment gains no guard."""
    call = described_call(scope, node)
    mode = scope.mode_at(node)
    key = inspect, purpose, callee(scope, node), mode, key_of(call)
    if key not in scope.fakes.cache:
        shape_env = scope.fakes.shape_env
        with shape_env.suppress_guards() if shape_env else contextlib.nullcontext():
            scope.fakes.cache[key] = record(scope.fakes, as_function(scope, node), call, {}, keep=keep, mode=mode)
    return scope.fakes.cache[key]


def variable_sources(scope: Scope, node: Node) -> list[Node | None]:
    """For each placeholder in a recording of `node`, the argument that fills it, if that is a whole node."""
    sources: list[Node | None] = []
    for argument in leaves((node.args, node.kwargs), Node):
        info = scope.info(argument)
        sources += [argument] if isinstance(info, VARIABLE) else [None] * len(leaves(info, VARIABLE))
    return sources
