"""Leaving to torch's functionalization what refunc cannot see into, unless torch is known to get it wrong.

The code is first run on fake tensors below every wrapper, transform and Python function, which shows each
write as a plain op. Those writes are held against the faults that torch has.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx

from refunc import _torch
from refunc.aliasing import scan
from refunc.aliasing.regions import aliases_of, inner_scopes
from refunc.calls import tally
from refunc.decompose.policy import Policy
from refunc.decompose.table import Table
from refunc.driver import input_overlap, signature
from refunc.driver.workspace import Workspace, working
from refunc.errors import (
    FakeRunError,
    RefuncError,
    TorchFaultError,
    UnsupportedWriteError,
    located,
    refusal,
    warn,
)
from refunc.fallback import dropout_fix
from refunc.fallback.no_grad import detach_results, keeping_detach, no_grad_regions, write_unseen_by_autograd
from refunc.fallback.torch_faults import doubts, faults
from refunc.ir.fake_inputs import like
from refunc.ir.fakes import Fakes
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ir.sizes import SYMBOLIC
from refunc.ops import subgraphs
from refunc.ops.dead_code import lost_to_torch
from refunc.simplify.consumers import Consumer

_EMPTY: Table = {}  # To torch, None is the default table.


class AtenTrace:
    """The plain ops that `function` comes down to, and those of its backward pass if the user wrote any of it.

    Raises `FakeRunError` if it cannot be traced.
    """

    def __init__(self, function: Callable[..., object], examples: Sequence[object], fakes: Fakes) -> None:
        self.fakes, self.backward_updates_inputs = fakes, False
        grad = torch.is_grad_enabled()
        with _torch.isolated(torch_functions=True, autocast=True), _torch.modes_restored():
            inputs = like(fakes, examples)
            traced = leaves(list(map(_torch.inner_tensors, inputs)), (torch.Tensor, *SYMBOLIC))
            tracer = make_fx(lambda *_: self._run(function, inputs), _error_on_data_dependent_ops=False)
            with fakes.quietly(), torch.set_grad_enabled(grad), _torch.any_value_allowed(fakes.mode):
                # Symbolic or not, AOTAutograd uses torch's Python kernels.
                self.graph = fakes.run(lambda: tracer(*traced), symbolic=True)

    def _run(self, function: Callable[..., object], inputs: Sequence[object]) -> list[object]:
        with dropout_fix.as_undeclared_views():
            outputs = _torch.pytree.tree_leaves(function(*inputs))
        if has_custom_backward(outputs):
            tensors = leaves(inputs, torch.Tensor)
            versions = list(map(_torch.version_of, tensors))
            ends, starts = ([t for t in group if t.requires_grad] for group in (leaves(outputs, torch.Tensor), tensors))
            outputs += torch.autograd.grad(ends, starts, list(map(torch.ones_like, ends)), allow_unused=True)
            self.backward_updates_inputs = versions != list(map(_torch.version_of, tensors))
        return [part for output in outputs for part in _torch.inner_tensors(output)]

    @property
    def rebinds_inputs(self) -> bool:
        """Whether it gives an input another storage, as `x.data = value` does."""
        nodes = _torch.rebinding_calls(self.graph)
        with _torch.isolated():
            aliases = aliases_of(Scope(self.graph, self.fakes))
            return any(aliases.locate(node.all_input_nodes[0]).root.op == "placeholder" for node in nodes)

    def fault(self) -> tuple[Node, str] | None:
        """The first write that torch would get wrong, and how."""
        with _torch.isolated():
            return next(_faults(Scope(self.graph, self.fakes)), None)


def interpreted(module: GraphModule) -> Callable[..., object]:
    """The graph as a function whose trace keeps the source lines."""

    def run(*inputs: object) -> object:
        with torch.fx.traceback.preserve_node_meta():
            return Interpreter(module).run(*inputs, enable_io_processing=False)

    return run


def has_custom_backward(outputs: Sequence[object]) -> bool:
    pending = [output.grad_fn for output in leaves(outputs, torch.Tensor)]
    seen = set()
    while pending:
        function = pending.pop()
        if function is not None and function not in seen:
            seen.add(function)
            pending += [following for following, _ in function.next_functions]
    return any(map(_torch.is_custom_backward, seen))


def _faults(scope: Scope) -> Iterator[tuple[Node, str]]:
    aliases, found = aliases_of(scope), scan.suspects(scope.module)
    yield from faults(aliases, [*found.writes, *filter(aliases.written, found.higher_order)])
    for inner in inner_scopes(scope):
        yield from _faults(inner)


def allow(cause: RefuncError | str, trace: AtenTrace | None) -> None:
    """The one gate through which work passes to torch. It logs why, or raises if torch would get a write wrong.

    `trace` shows the writes that are left to torch. None says that there are none.
    """
    if isinstance(cause, TorchFaultError):
        raise cause
    if trace is not None and (fault := trace.fault()):
        raise _cannot_fall_back(cause, refusal(*fault))
    for module in subgraphs.all_modules(trace.graph) if trace is not None else ():
        for doubt in doubts(module):
            warn(doubt)
    tally().fallbacks.append(str(cause))


def _cannot_fall_back(cause: RefuncError | str, fault: object) -> TorchFaultError:
    return TorchFaultError(f"{cause}\nNor can torch take over: {fault}")


def retraced(
    program: ExportedProgram,
    cause: RefuncError | str,
    table: Table | None,
    triton_ops: bool = False,
    consumer: Consumer = Consumer.EAGER,
) -> ExportedProgram:
    """What torch's own method makes of a program, unless that is known to be wrong.

    `cause` is refunc's refusal, or for a program that has no write left, what only a trace can do.
    """
    module, trace = program.graph_module, None
    if consumer is Consumer.EAGER and (lost := lost_to_torch(module, retrace=True)):
        raise _cannot_fall_back(
            cause, f"it would drop the unread random op {located(lost)}\n  and so change every later one."
        )
    if isinstance(cause, RefuncError):
        examples = [slot.meta.get("val") for slot in module.graph.find_nodes(op="placeholder")]
        try:
            trace = AtenTrace(interpreted(module), examples, Scope(module).fakes)
        except FakeRunError as error:
            raise cause from error
    if consumer is Consumer.EAGER:
        program = _with_no_grad_as_detach(program, cause)
        table = keeping_detach(program.graph_module, table)
    allow(cause, trace)
    with _torch.modes_restored():
        result = _torch.STOCK_RUN_DECOMPOSITIONS(program, None if table is None else dict(table), triton_ops)
    if trace is not None and _writes_back_in_turn(result):
        raise _cannot_fall_back(cause, "it would overwrite one input before it copies that into another.")
    input_overlap.guard_declared_writes(result)
    return result


def functionalized_by_torch(
    program: ExportedProgram,
    policy: Policy,
    refused: UnsupportedWriteError,
    table: Table | None = _EMPTY,
    triton_ops: bool = False,
) -> ExportedProgram:
    """A program that the stage has refused, with its writes removed by torch, which applies the table too."""
    writes = [node for module in subgraphs.all_modules(program.graph_module) for node in scan.suspects(module).writes]
    if any(node.target in policy.table or (policy.keep and policy.keep(node)) for node in writes):
        raise refused  # torch would remove these writes in its own way.
    try:
        return retraced(program, refused, table, triton_ops, policy.consumer)
    except RefuncError:
        raise
    except Exception as error:
        raise refused from error


def _with_no_grad_as_detach(program: ExportedProgram, cause: RefuncError | str) -> ExportedProgram:
    """torch inlines a `no_grad` region and forgets it, so that gradients would pass."""
    with working():
        if not no_grad_regions(Scope(program.graph_module)):
            return program
        space = Workspace(program).with_values().with_markers()
        scope = space.scope()
        for region, tracked in no_grad_regions(scope).items():
            if fault := write_unseen_by_autograd(aliases_of(scope), region, tracked):
                raise _cannot_fall_back(cause, refusal(region, fault))
        detach_results(list(no_grad_regions(scope)))
        return space.result()


def _writes_back_in_turn(program: ExportedProgram) -> bool:
    """torch may give one written input as the new value of another, and then overwrite it first."""
    updates, aliases = signature.mutations(program, program.graph_module), aliases_of(Scope(program.graph_module))
    written = {update.state for update in updates}
    with _torch.isolated():
        return any(aliases.locate(update.value).root in written - {update.state} for update in updates)
