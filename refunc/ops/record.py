"""Running a Python function on fake tensors, and keeping the ops that it calls."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.errors import SourceLine
from refunc.ir import symbols
from refunc.ir.commit import commit
from refunc.ir.draft import Draft
from refunc.ir.fakes import Fakes, is_symbolic
from refunc.ir.layout import Layout, described, key_of
from refunc.ir.modes import DEFAULT_MODE, Mode
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope
from refunc.ir.sizes import SYMBOLIC
from refunc.ir.value import Argument, Target, Value
from refunc.ops import effects, traits
from refunc.ops.recorder import Keep, Recorder, Through
from refunc.ops.traits import Trait

VARIABLE = (Layout, *SYMBOLIC)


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
    written_at: Sequence[tuple[Target, SourceLine | None]]  # Each call that may write, and where it is made.
    chains: Mapping[Value, tuple[OpOverload, ...]]  # The ops, given by `through`, that a call is part of.

    def calls(self) -> list[tuple[OpOverload, Value]]:
        return [(call.target, call) for call in self.draft.calls if isinstance(call.target, OpOverload)]

    @property
    def writes(self) -> bool:
        return bool(self.written_at)

    @property
    def known_symbols(self) -> set[sympy.Symbol]:
        """Those that the arguments hold, and those that the calls bring."""
        given = symbols.held_by([value.info for value in self.inputs])
        return {symbol for expr in given for symbol in expr.free_symbols}.union(
            *(c.bindings or () for c in self.draft.calls)
        )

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
    through: Through | None = None,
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
    draft = draft_on(graph, fakes)
    inputs = [draft.existing(node) for node in nodes]
    recorder = Recorder(
        draft, is_symbolic((args, kwargs)), mode, keep, through, functools.partial(subgraph, fakes, keep, mode)
    )
    for node, value in zip(nodes, inputs):
        fake = node.meta["val"]
        recorder.bind(fake, value)
        if torch.is_tensor(fake):  # The function may change the metadata of the tensor that it is given.
            node.meta["val"] = fakes.tensor(value.layout)

    def recorded() -> object:
        with _torch.own_function_modes(), mode.autocasting(), _torch.below_autograd(), recorder:
            return function(*recorder_args, **recorder_kwargs)

    try:
        result = fakes.run(recorded, symbolic=recorder.symbolic)
    finally:
        if fakes.shape_env is not None:  # After a failure, the caller's next trace would trip over them.
            fakes.shape_env.pending_fresh_unbacked_symbols.clear()
    return Recording(draft, inputs, mapped(recorder.value_of, result), recorder.written_at, recorder.chains)


def draft_on(graph: Graph, fakes: Fakes) -> Draft:
    """A draft for the calls of a graph that has only its placeholders so far."""
    output = graph.output(())
    draft = Draft(Scope(module_without_code(graph), fakes))
    draft.at(output)
    return draft


def module_without_code(graph: Graph) -> GraphModule:
    return _torch.module_around(_empty_module(), graph)


@functools.cache
def _empty_module() -> GraphModule:
    """A pattern for modules that are never run, which saves generating code for each."""
    return GraphModule(torch.nn.Module(), Graph())


def subgraph(
    fakes: Fakes, keep: Keep, mode: Mode, function: Callable[..., object], operands: Sequence[object]
) -> tuple[GraphModule, bool]:
    recording = record(fakes, function, operands, {}, keep=keep, mode=mode, hidden_sizes=False)
    draft = recording.draft
    draft.rewire(draft.scope.graph.output_node(), (recording.result,), {})
    commit(draft)
    graph = draft.scope.graph
    slots, first_call = iter(graph.find_nodes(op="placeholder")), next(n for n in graph.nodes if n.op != "placeholder")
    for index, operand in enumerate(operands):  # A plain number has been recorded as such, but is still passed.
        slot = next(slots) if isinstance(operand, VARIABLE) else graph.placeholder(f"number{index}")
        slot.meta.setdefault("val", operand)
        first_call.prepend(slot)
    draft.scope.module.recompile()
    return draft.scope.module, recording.writes


def computes_size(node: Node) -> bool:
    """Whether the node only reads or computes a symbolic number."""
    if node.op != "call_function" or not isinstance(node.meta.get("val"), SYMBOLIC):
        return False
    op = _torch.aten_op(node.target)
    if op is not None:
        return traits.has(op, Trait.SIZE_QUERY)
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
