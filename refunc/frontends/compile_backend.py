"""The `torch.compile` backend.

AOTAutograd gets Dynamo's graph without its writes, and a table whose entries are functional.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.fx import GraphModule

from refunc import _torch
from refunc.aliasing import scan
from refunc.calls import public
from refunc.decompose.policy import Composites, Guards, Policy
from refunc.decompose.table import Table, read_table
from refunc.driver.reinplace import put_writes_back
from refunc.driver.run import functionalize, run_stage
from refunc.errors import FakeRunError, InputError, UnsupportedWriteError, warn
from refunc.frontends import declined, handover, tracer_tables
from refunc.frontends.aot_errors import failures_explained
from refunc.frontends.early_entries import EarlyEntries
from refunc.ir.fakes import Fakes
from refunc.ir.modes import callers_mode
from refunc.ir.modules import recompile_all
from refunc.ir.scope import fake_mode_of
from refunc.ops import effects, subgraphs
from refunc.ops.selection import Selection, Selector, read_selection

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
    early = tracer_tables.missed_by_tracers(decompositions)

    @public
    def refunc_backend(module: GraphModule, example_inputs: Sequence[object], **settings: object) -> object:
        settings, compiling = _taken_by(compiler, settings), False

        def compile_functional(graph: GraphModule, inputs: Sequence[object]) -> object:
            nonlocal compiling
            rebound = _return_rebound_inputs(graph)
            if declined.restore(graph):
                recompile_all(graph)
            graph = functionalize(graph, inplace=True)
            graph, compiling = graph if kept is None else _with_writes(graph, kept), True
            compiled = _torch.boxed(compiler(graph, inputs, **settings))
            compiling = False
            return _rebinding(compiled, rebound) if rebound else compiled

        _inference_mode_as_no_grad(module)
        module, copies_back = _for_autograd(module, example_inputs, Policy(early, Composites.SEARCHED, Guards.TRACER))
        table = tracer_tables.for_stock_tracer(decompositions, training=torch.is_grad_enabled())
        stock = _torch.aot_backend(compile_functional, table, copies_back=copies_back or kept is not None)
        with failures_explained(passes=lambda error: compiling or _torch.is_for_dynamo(error)):
            return stock(module, example_inputs)

    return refunc_backend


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
    for each in subgraphs.all_modules(module):
        if not each.graph.find_nodes(op="call_function", target=enter):
            continue
        grad, outside = torch.is_grad_enabled(), {}
        for node in each.graph.nodes:
            if node.target is enter:
                outside[node] = grad
                node.target, node.args = _torch.SET_GRAD_ENABLED, (not node.args[0],)
            elif node.target is leave:
                node.target, node.args = _torch.SET_GRAD_ENABLED, (outside[node.args[0]],)
            if node.target is _torch.SET_GRAD_ENABLED:
                grad = node.args[0]
        each.recompile()


def _for_autograd(module: GraphModule, example_inputs: Sequence[object], policy: Policy) -> tuple[GraphModule, bool]:
    """Dynamo's graph with its writes removed or left to torch, and whether the graphs must update their inputs."""
    suspects = [scan.suspects(each) for each in subgraphs.all_modules(module)]
    calls = [node for found in suspects for node in found.others]
    writes = any(found.writes for found in suspects) or any(map(effects.looks_like_write, calls))
    if not (policy.table or writes or effects.Kind.UNKNOWN in map(effects.kind_of, calls)):
        return module, False
    try:
        run_stage(module, None, policy, inplace=True, mode=callers_mode(grad=torch.is_grad_enabled()))
        declined.protect(module, policy.table)
        return module, False
    except (UnsupportedWriteError, InputError) as refused:
        module = EarlyEntries(policy.table).built_into(module)
        examples = [
            slot.meta.get("example_value", given)
            for slot, given in zip(module.graph.find_nodes(op="placeholder"), example_inputs)
        ]
        try:
            trace = handover.AtenTrace(handover.interpreted(module), examples, Fakes(fake_mode_of(module)))
        except FakeRunError as error:
            if writes:
                raise refused from error
            handover.allow(refused, None)
            return module, False
        handover.allow(refused, trace)
        return module, trace.backward_updates_inputs or trace.rebinds_inputs
