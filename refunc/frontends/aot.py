"""The drop-in for `aot_export_module`.

The model runs once, and the stage does the rest. Where that cannot be, torch gets a model whose writes
refunc has removed, and a table whose decompositions are functional.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import GraphModule

from refunc import _torch
from refunc.calls import public
from refunc.decompose.policy import Composites, Policy
from refunc.decompose.table import Table
from refunc.errors import FakeRunError, InputError, RefuncError, Unsupported, check_torch_version
from refunc.fallback import gate
from refunc.fallback.capture import Prepared, Runner
from refunc.fallback.module_state import StateChanges
from refunc.frontends.aot_checks import assert_assumptions
from refunc.frontends.aot_graph import AotGraph, Request
from refunc.ir.layout import layout_of
from refunc.ir.modules import recompile_all
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.tracing import errors as tracing_errors
from refunc.tracing import kept_composites, tables
from refunc.tracing.early_decompositions import EarlyDecompositions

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

    Unlike torch's, it also applies decompositions of composite ops such as scaled_dot_product_attention,
    of in-place ops, and of custom ops that write.
    """
    if not isinstance(mod, torch.nn.Module):
        raise InputError(f"expected a torch.nn.Module to export; got {type(mod).__name__}")
    if isinstance(args, torch.Tensor) or not isinstance(args, Iterable):
        raise InputError(f"`args` is a tuple of arguments; got {type(args).__name__}")
    if trace_joint and (pre_dispatch or not isinstance(output_loss_index, int)):
        raise InputError("`trace_joint=True` needs `output_loss_index`, the loss's place, and `pre_dispatch=False`")
    loss = output_loss_index if trace_joint else None
    request = Request(tuple(args), dict(kwargs or {}), loss, dynamic_shapes, pre_dispatch)
    try:
        return AotGraph(mod, request).build(decompositions)
    except (Unsupported, FakeRunError) as error:
        check_torch_version(error)
        reason = error
    return _fallen_back(mod, request, decompositions, reason)


def _fallen_back(mod: torch.nn.Module, request: Request, decompositions: Table | None, reason: Exception) -> _Result:
    gate.allow(str(reason), None)
    try:
        return _checked(*_by_torch(mod, request, decompositions), request)
    except InputError as error:
        # torch may have stopped at something else, such as a keyword argument.
        if isinstance(cause := reason.__cause__, RefuncError):
            raise cause from None
        if cause is not None:
            raise tracing_errors.explained(cause, static=not request.dynamic) from cause
        if request.loss is not None and (request.kwargs or not all(map(torch.is_tensor, request.arguments))):
            raise InputError(
                f"{reason} So torch has to trace the model, and its joint graphs take only positional tensors. "
                "Bind the other arguments in a wrapper module."
            ) from error.__cause__
        raise


def _checked(graph: GraphModule, signature: _torch.GraphSignature, request: Request) -> _Result:
    """torch's graph, with assertions for what its trace has assumed."""
    scope, examples = Scope(graph), request.arguments
    slots = graph.graph.find_nodes(op="placeholder")[::-1]
    arguments = [slot.meta.get("val", example) for slot, example in zip(slots, examples[::-1])][::-1]
    shape_env = scope.fakes.shape_env if request.makes_symbols else None
    guards = [] if shape_env is None else [guard.expr for guard in shape_env.guards]
    with _torch.isolated():
        if assert_assumptions(graph, scope.fakes, arguments, guards, all_dynamic=request.makes_symbols):
            graph.recompile()
    return graph, signature


def joint_with_descriptors(
    stack: contextlib.ExitStack, mod: torch.nn.Module, *args: Any, decompositions: Table | None = None, **options: Any
) -> object:
    """torch's `aot_export_joint_with_descriptors`, whose result holds the state of its own trace, on a table that
    may write and a model whose writes are gone."""
    training, changes = torch.is_grad_enabled(), StateChanges(mod)
    early = {} if _torch.decomposes_selectively() else tables.missed_by_tracers(decompositions)
    if isinstance(mod, GraphModule):  # torch interprets it, and so keeps the `meta` of its nodes.
        mod = EarlyDecompositions(early).built_into(mod)
    else:
        mod = Prepared(Runner(changes, Policy(early, Composites.SEARCHED), pre_dispatch=False, joint=training))
    table = None if decompositions is None else tables.for_stock_tracer(decompositions, training=training)
    with contextlib.ExitStack() as entered:  # After a failure, the caller's stack holds none of torch's modes.
        joint = _torch.stock_joint_with_descriptors()(entered, mod, *args, decompositions=table, **options)
        if kept_composites.restore(joint.graph_module):
            recompile_all(joint.graph_module)
        stack.enter_context(entered.pop_all())
    changes.check_later_calls(args[0], (*args[1:], options.get("kwargs"))[0] or {})
    return joint


def _by_torch(mod: torch.nn.Module, request: Request, table: Table | None) -> _Result:
    changes, joint, dynamic = StateChanges(mod), request.loss is not None, request.dynamic
    pre_dispatch = request.pre_dispatch
    early = {} if _torch.decomposes_selectively() else tables.missed_by_tracers(table, pre_dispatch=pre_dispatch)
    policy = Policy(early, Composites.KEPT if pre_dispatch else Composites.SEARCHED)
    if dynamic is None and isinstance(mod, GraphModule) and _torch.active_fake_mode(request.arguments) is None:
        dynamic = _is_dynamic(mod)
    with changes.undone(), tracing_errors.failures_explained(static=not dynamic):
        graph, signature = _torch.stock_aot_export_module()(
            Prepared(Runner(changes, policy, pre_dispatch=pre_dispatch, joint=joint)),
            request.args,
            decompositions=None if table is None else tables.for_stock_tracer(table, training=joint),
            trace_joint=joint,
            output_loss_index=request.loss,
            pre_dispatch=pre_dispatch,
            dynamic_shapes=dynamic,
            kwargs=request.kwargs,
        )
    changes.check_later_calls(request.args, request.kwargs)
    if kept_composites.restore(graph):
        recompile_all(graph)
    return graph, signature


def _is_dynamic(module: GraphModule) -> bool:
    inputs = [slot.meta.get("val") for slot in module.graph.find_nodes(op="placeholder")]
    return not all(layout_of(tensor).static for tensor in leaves(inputs, torch.Tensor))
