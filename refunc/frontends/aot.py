"""The drop-in for `aot_export_module`.

The model runs once, and the stage does the rest. Where that cannot be, torch gets a model whose writes
refunc has removed, and a table whose entries are functional.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import torch
from torch.fx import GraphModule

from refunc import _torch
from refunc.calls import public
from refunc.decompose.policy import Composites, Policy
from refunc.decompose.table import Table
from refunc.driver import examples
from refunc.driver.run import is_plainly_functional, run_stage
from refunc.errors import FakeRunError, InputError, RefuncError, Unsupported, UnsupportedWriteError, check_torch_version
from refunc.frontends import aot_errors, declined, handover, trace, tracer_tables
from refunc.frontends.aot_graph import AotGraph, Request
from refunc.frontends.capture import Prepared, Runner
from refunc.frontends.early_entries import EarlyEntries
from refunc.frontends.module_state import StateChanges
from refunc.ir.layout import layout_of
from refunc.ir.modes import Mode
from refunc.ir.modules import recompile_all
from refunc.ir.nested import leaves
from refunc.ops import propagate

_Result = tuple[GraphModule, "_torch.GraphSignature"]


@public
def aot_export_module(
    mod: torch.nn.Module,
    args: Iterable[object],
    *,
    decompositions: Table | None = None,
    trace_joint: bool = False,
    output_loss_index: int | None = None,
    pre_dispatch: bool = False,
    dynamic_shapes: bool | None = None,
    kwargs: dict[str, object] | None = None,
) -> tuple[GraphModule, _torch.GraphSignature]:
    """Drop-in for `torch._functorch.aot_autograd.aot_export_module` whose table may hold in-place code.

    Unlike torch's, it also applies entries for composite ops such as scaled_dot_product_attention,
    for in-place ops, and for custom ops that write.
    """
    if not isinstance(mod, torch.nn.Module):
        raise InputError(f"expected a torch.nn.Module to export; got {type(mod).__name__}")
    if isinstance(args, torch.Tensor) or not isinstance(args, Iterable):
        raise InputError(f"`args` is a tuple of arguments; got {type(args).__name__}")
    if trace_joint and (pre_dispatch or not isinstance(output_loss_index, int)):
        raise InputError("`trace_joint=True` needs `output_loss_index`, the loss's place, and `pre_dispatch=False`")
    request = Request(tuple(args), dict(kwargs or {}), output_loss_index if trace_joint else None, dynamic_shapes)
    changes = StateChanges(mod, None if pre_dispatch else trace.ModelWatch())
    if pre_dispatch:
        result = _by_torch(changes, request, decompositions, pre_dispatch=True)
    else:
        result = _traced(changes, request, decompositions)
    changes.warn()
    return result


def _traced(changes: StateChanges, request: Request, table: Table | None) -> _Result:
    policy = tracer_tables.for_recorded(table, training=request.loss is not None)
    exporter, early = AotGraph(changes, request), EarlyEntries(tracer_tables.missed_by_tracers(table))
    try:
        with trace.apart(_torch.function_modes_on):
            return exporter.build(early, policy)
    except (Unsupported, FakeRunError) as error:
        check_torch_version(error)
        reason = error
    handover.allow(str(reason), None)
    try:
        return _by_torch(changes, request, table, pre_dispatch=False)
    except InputError as error:
        # torch may have stopped at something else, such as a keyword argument.
        if isinstance(cause := reason.__cause__, RefuncError):
            raise cause from None
        if cause is not None:
            raise aot_errors.explained(cause) from cause
        if request.loss is not None and (request.kwargs or not all(map(torch.is_tensor, exporter.examples))):
            raise InputError(
                f"{reason} So torch has to trace the model, and its joint graphs take only positional tensors. "
                "Bind the other arguments in a wrapper module."
            ) from error.__cause__
        raise


def _by_torch(changes: StateChanges, request: Request, table: Table | None, *, pre_dispatch: bool) -> _Result:
    mod, joint, dynamic = changes.mod, request.loss is not None, request.dynamic
    early = tracer_tables.missed_by_tracers(table, pre_dispatch=pre_dispatch)
    policy = Policy(early, Composites.KEPT if pre_dispatch else Composites.SEARCHED)
    with changes.undone(), aot_errors.failures_explained():
        prepared = _without_writes(mod, request, policy) if pre_dispatch and isinstance(mod, GraphModule) else None
        if prepared is None and dynamic is None and isinstance(mod, GraphModule):
            is_fake = _torch.active_fake_mode(_torch.pytree.tree_leaves((request.args, request.kwargs))) is not None
            dynamic = None if is_fake else _is_dynamic(mod)
        graph, signature = _torch.stock_aot_export_module()(
            Prepared(Runner(changes, policy, pre_dispatch=pre_dispatch, joint=joint)) if prepared is None else prepared,
            request.args,
            decompositions=None if table is None else tracer_tables.for_stock_tracer(table, training=joint),
            trace_joint=joint,
            output_loss_index=request.loss,
            pre_dispatch=pre_dispatch,
            dynamic_shapes=dynamic,
            kwargs=request.kwargs,
        )
    if declined.restore(graph):
        recompile_all(graph)
    return graph, signature


def _without_writes(module: GraphModule, request: Request, policy: Policy) -> GraphModule | None:
    """None unless the graph's fake values describe this call, so that it need not be captured again."""
    if request.kwargs or propagate.lacks_values(module) or (request.dynamic and not _is_dynamic(module)):
        return None
    try:
        examples.check_fit(examples.bind_inputs(module, request.args))
    except InputError:
        return None
    if not policy.table and is_plainly_functional(module):
        return module
    with contextlib.suppress(UnsupportedWriteError):  # It comes again later, unless torch can take over.
        return run_stage(module, request.args, policy, mode=Mode(grad=torch.is_grad_enabled())).graph
    return None


def _is_dynamic(module: GraphModule) -> bool:
    inputs = [slot.meta.get("val") for slot in module.graph.find_nodes(op="placeholder")]
    return not all(layout_of(each).static for each in leaves(inputs, torch.Tensor))
