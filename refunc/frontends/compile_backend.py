"""The `torch.compile` backend.

AOTAutograd gets Dynamo's graph without its writes, and a table whose decompositions are functional.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.aliasing import scan
from refunc.calls import public
from refunc.decompose.policy import Composites, Guards, Policy
from refunc.decompose.table import Table, read_table
from refunc.driver.reinplace import put_writes_back
from refunc.driver.run import functionalize, run_stage
from refunc.errors import FakeRunError, InputError, UnsupportedWriteError, warn
from refunc.fallback import gate
from refunc.ir.fakes import Fakes
from refunc.ir.layout import layout_of
from refunc.ir.modes import callers_mode
from refunc.ir.modules import recompile_all
from refunc.ir.scope import fake_mode_of
from refunc.ops import effects, subgraphs
from refunc.ops.selection import Selection, Selector, read_selection
from refunc.tracing import kept_composites, tables
from refunc.tracing.early_decompositions import EarlyDecompositions
from refunc.tracing.errors import failures_explained

Compiler = Callable[..., object]
Rebinding = tuple[Callable[..., object], int]  # The op, and the position of the input.


def backend(compiler: Compiler, *, decompositions: Table | None = None, keep: Selection | None = None) -> Compiler:
    """A `torch.compile` backend that hands `compiler(gm, example_inputs)` functional ATen graphs.

    In training the compiler is called for the forward graph and for the backward graph. It gets the `mode`
    and `options` of `torch.compile` if it takes them. torch's trace cannot hold a write, so those
    that `keep` selects are put back afterwards, wherever `reinplace` would.
    """
    if not callable(compiler):
        raise InputError(f"`compiler` is a function of (gm, example_inputs); got {type(compiler).__name__}")
    read_table(decompositions)
    kept = None if keep is None else read_selection(keep, "keep")
    early = tables.missed_by_tracers(decompositions)

    @public
    def refunc_backend(module: GraphModule, example_inputs: Sequence[object], **settings: object) -> object:
        settings, compiling, writes_inputs = _taken_by(compiler, settings), False, False
        slots = module.graph.find_nodes(op="placeholder")

        def compile_functional(graph: GraphModule, inputs: Sequence[object]) -> object:
            nonlocal compiling, writes_inputs
            writes_inputs |= _torch.writes_an_input()
            rebound = _return_rebound_inputs(graph)
            if kept_composites.restore(graph):
                recompile_all(graph)
            graph = functionalize(graph, inplace=True)
            graph, compiling = graph if kept is None else _with_writes(graph, kept), True
            compiled = _torch.boxed(compiler(graph, inputs, **settings))
            compiling = False
            return _rebinding(compiled, rebound) if rebound else compiled

        _inference_mode_as_no_grad(module)
        module, copies_back = _for_autograd(module, example_inputs, Policy(early, Composites.SEARCHED, Guards.TRACER))
        table = tables.for_stock_tracer(decompositions, training=torch.is_grad_enabled())
        stock = _torch.aot_backend(compile_functional, table, copies_back=copies_back or kept is not None)
        with failures_explained(passes=lambda error: compiling or _torch.is_for_dynamo(error)):
            compiled = stock(module, example_inputs)
        if writes_inputs or copies_back:
            _guard_overlap(dict(zip(slots, example_inputs)))
        return compiled

    return refunc_backend


def _guard_overlap(examples: Mapping[Node, object]) -> None:
    """A functional graph serves only inputs that overlap as its examples do, and Dynamo checks no more than `is`."""
    tensors = {slot: tensor for slot, tensor in examples.items() if _torch.is_passed_tensor(slot, tensor)}
    if len(tensors) > 1:
        expected = _overlaps(tensors.values())
        _torch.guard_frame(list(tensors), lambda *given: _overlaps(given) == expected, "the inputs overlap differently")


def _overlaps(tensors: Iterable[object]) -> set[tuple[int, int, int]]:
    """The place of each tensor whose stretch of a storage meets another's. torch's graph holds those offsets."""
    storages: dict[int, list[tuple[int, torch.Tensor]]] = {}
    for index, part in enumerate(part for tensor in tensors for part in _torch.inner_tensors(tensor)):
        if isinstance(part, torch.Tensor) and part.layout is torch.strided and not part.is_nested:
            storages.setdefault(_torch.storage_id(part), []).append((index, part))
    found = set()
    for group in (group for group in storages.values() if len(group) > 1):
        stretches = [(index, *_stretch(part)) for index, part in group if part.numel()]
        for (first, start, stop), (second, other_start, other_stop) in itertools.permutations(stretches, 2):
            if start < other_stop and other_start < stop:
                found.add((first, second, start))
    return found


def _stretch(tensor: torch.Tensor) -> tuple[int, int]:
    layout = layout_of(tensor)
    return int(layout.offset) * tensor.itemsize, int(layout.offset + layout.span) * tensor.itemsize


def _return_rebound_inputs(graph: GraphModule) -> list[Rebinding]:
    """Turn each `set_` of an input into one more output."""
    slots, output = graph.graph.find_nodes(op="placeholder"), graph.graph.output_node()
    rebound = []
    for node in _torch.rebinding_calls(graph):
        if node.args[0] in slots and not node.users and callable(node.target):
            rebound.append((node.target, slots.index(node.args[0])))
            output.args = ((*subgraphs.results_of(graph), node.args[1]),)
            graph.graph.erase_node(node)
            graph.recompile()
    return rebound


def _rebinding(compiled: _torch.Boxed, rebound: Sequence[Rebinding]) -> _torch.Boxed:
    def run(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        results = compiled(list(inputs))
        with torch.no_grad():
            for (rebind, position), value in zip(rebound, results[-len(rebound) :]):
                rebind(inputs[position], value)
        return results[: -len(rebound)]

    return _torch.boxed(run)


def _with_writes(graph: GraphModule, kept: Selector) -> GraphModule:
    """torch writes an input back through a `copy` of its own, which would part the kept writes from that input."""
    for write_back in scan.write_backs(graph):
        target, copy = write_back.all_input_nodes[0], write_back.all_input_nodes[-1]
        if copy.target is torch.ops.aten.copy.default and copy.args[0] is target and len(copy.users) == 1:
            write_back.replace_input_with(copy, copy.all_input_nodes[-1])
            graph.graph.erase_node(copy)
    for slot in graph.graph.find_nodes(op="placeholder"):
        slot.meta.pop("tensor_meta", None)  # It tells of gradients, but these graphs run below autograd.
    return put_writes_back(graph, kept)[0]


def _taken_by(compiler: Compiler, settings: Mapping[str, object]) -> dict[str, object]:
    taken = {}
    for name, value in settings.items():
        try:
            inspect.signature(compiler).bind_partial(**{name: value})
            taken[name] = value
        except TypeError:
            warn(f"the compiler takes no `{name}`, so that of torch.compile is ignored")
    return taken


def _inference_mode_as_no_grad(module: GraphModule) -> None:
    """AOTAutograd fails on a view taken inside `inference_mode`, and leaves the thread in that mode."""
    enter, leave = _torch.inference_mode_switches()
    for part in subgraphs.all_modules(module):
        if not part.graph.find_nodes(op="call_function", target=enter):
            continue
        grad, outside = torch.is_grad_enabled(), {}
        for node in part.graph.nodes:
            if node.target is enter:
                outside[node] = grad
                node.target, node.args = _torch.SET_GRAD_ENABLED, (not node.args[0],)
            elif node.target is leave:
                node.target, node.args = _torch.SET_GRAD_ENABLED, (outside[node.args[0]],)
            if node.target is _torch.SET_GRAD_ENABLED:
                grad = node.args[0]
        part.recompile()


def _for_autograd(module: GraphModule, example_inputs: Sequence[object], policy: Policy) -> tuple[GraphModule, bool]:
    """Dynamo's graph with its writes removed or left to torch, and whether the graphs must update their inputs."""
    suspects = [scan.suspects(part) for part in subgraphs.all_modules(module)]
    calls = [node for found in suspects for node in found.others]
    writes = any(found.writes for found in suspects) or any(map(effects.looks_like_write, calls))
    if not (policy.table or writes or effects.Kind.UNKNOWN in map(effects.kind_of, calls)):
        return module, False
    try:
        run_stage(module, None, policy, inplace=True, mode=callers_mode(grad=torch.is_grad_enabled()))
        kept_composites.protect(module, policy.table)
        return module, False
    except (UnsupportedWriteError, InputError) as refused:
        module = EarlyDecompositions(policy.table).built_into(module)
        examples = [
            slot.meta.get("example_value", given)
            for slot, given in zip(module.graph.find_nodes(op="placeholder"), example_inputs)
        ]
        try:
            trace = gate.AtenTrace(gate.interpreted(module), examples, Fakes(fake_mode_of(module)))
        except FakeRunError as error:
            if writes:
                raise refused from error
            gate.allow(refused, None)
            return module, False
        gate.allow(refused, trace)
        return module, trace.backward_updates_inputs or trace.rebinds_inputs
