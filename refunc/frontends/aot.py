"""The drop-in for `aot_export_module`.

torch gets a model whose writes refunc has removed, and a table whose entries are functional.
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
from refunc.errors import InputError, UnsupportedWriteError
from refunc.frontends import tracer_tables
from refunc.frontends.aot_errors import failures_explained
from refunc.frontends.capture import Prepared, Runner
from refunc.frontends.module_state import StateChanges
from refunc.ir.layout import layout_of
from refunc.ir.modes import Mode
from refunc.ir.nested import leaves
from refunc.ops import propagate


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
    args = tuple(args)
    early = tracer_tables.missed_by_tracers(decompositions, pre_dispatch=pre_dispatch)
    policy = Policy(early, Composites.KEPT if pre_dispatch else Composites.SEARCHED)
    changes = StateChanges(mod)
    prepared: torch.nn.Module | None = None
    with changes.undone(), failures_explained():
        if isinstance(mod, GraphModule) and not kwargs and _traced_for(mod, args, dynamic_shapes):
            mode = Mode(grad=trace_joint or (pre_dispatch and torch.is_grad_enabled()))
            with contextlib.suppress(UnsupportedWriteError):  # It comes again below, unless torch can take over.
                prepared = (
                    run_stage(mod, args, policy, mode=mode).graph if early or not is_plainly_functional(mod) else mod
                )
        if prepared is None:
            prepared = Prepared(Runner(changes, policy, pre_dispatch=pre_dispatch, joint=trace_joint))
            is_fake = _torch.active_fake_mode(_torch.pytree.tree_leaves((args, kwargs or {}))) is not None
            if dynamic_shapes is None and isinstance(mod, GraphModule) and not is_fake:
                dynamic_shapes = _is_dynamic(mod)
        graph, signature = _torch.stock_aot_export_module()(
            prepared,
            args,
            decompositions=None if decompositions is None else tracer_tables.for_stock_tracer(decompositions),
            trace_joint=trace_joint,
            output_loss_index=output_loss_index,
            pre_dispatch=pre_dispatch,
            dynamic_shapes=dynamic_shapes,
            kwargs=kwargs,
        )
    changes.warn()
    return graph, signature


def _is_dynamic(module: GraphModule) -> bool:
    inputs = [slot.meta.get("val") for slot in module.graph.find_nodes(op="placeholder")]
    return not all(layout_of(each).static for each in leaves(inputs, torch.Tensor))


def _traced_for(module: GraphModule, args: tuple[object, ...], dynamic_shapes: bool | None) -> bool:
    """Whether the graph's fake values describe this call, so that it need not be traced again."""
    if propagate.lacks_values(module) or (dynamic_shapes and not _is_dynamic(module)):
        return False
    try:
        examples.check_fit(examples.bind_inputs(module, args))
    except InputError:
        return False
    return True
