"""Drop-ins on top of AOTAutograd: `aot_export_module`, and a `torch.compile` backend.

torch gets a model whose writes refunc has removed, and a table whose entries are functional.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import GraphModule

from refunc import _torch
from refunc.aliasing import scan
from refunc.decompose.policy import Composites, Guards, Policy
from refunc.decompose.table import Table, read_table
from refunc.driver import examples
from refunc.driver.run import functionalize, is_plainly_functional, run_stage
from refunc.errors import InputError, UnsupportedWriteError
from refunc.frontends import tracer_tables
from refunc.frontends.capture import Prepared
from refunc.ir.layout import layout_of
from refunc.ir.modes import Mode
from refunc.ir.nested import leaves
from refunc.ops import effects, propagate, subgraphs


def aot_export_module(
    mod: torch.nn.Module,
    args: Iterable[Any],
    *,
    decompositions: Table | None = None,
    trace_joint: bool = False,
    output_loss_index: int | None = None,
    pre_dispatch: bool = False,
    dynamic_shapes: bool | None = None,
    kwargs: dict[str, Any] | None = None,
) -> tuple[GraphModule, Any]:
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
    flat = _torch.pytree.tree_leaves((args, kwargs or {}))
    if isinstance(mod, GraphModule) and not kwargs and _traced_for(mod, args, dynamic_shapes):
        mode = Mode(grad=trace_joint or (pre_dispatch and torch.is_grad_enabled()))
        needs_stage = early or not is_plainly_functional(mod)
        prepared = run_stage(mod, args, policy, mode=mode).graph if needs_stage else mod
    else:
        prepared = Prepared(mod, policy, must_capture=pre_dispatch, joint=trace_joint)
        if dynamic_shapes is None and isinstance(mod, GraphModule) and _torch.active_fake_mode(flat) is None:
            dynamic_shapes = _is_dynamic(mod)
    return _stock_export(
        prepared,
        args,
        decompositions=None if decompositions is None else tracer_tables.for_stock_tracer(decompositions),
        trace_joint=trace_joint,
        output_loss_index=output_loss_index,
        pre_dispatch=pre_dispatch,
        dynamic_shapes=dynamic_shapes,
        kwargs=kwargs,
    )


def _stock_export(*args: Any, **kwargs: Any) -> tuple[GraphModule, Any]:
    try:
        return _torch.stock_aot_export_module(*args, **kwargs)
    except RuntimeError as error:
        if "aliased inputs that are mutated" not in str(error):
            raise
        raise UnsupportedWriteError(
            "the model writes to inputs or buffers that share storage, which aot_export_module's signature "
            "cannot describe. Use refunc.export, or pass one tensor and take the views inside the model."
        ) from error


def _is_dynamic(module: GraphModule) -> bool:
    inputs = [slot.meta.get("val") for slot in module.graph.find_nodes(op="placeholder")]
    return not all(layout_of(each).static for each in leaves(inputs, torch.Tensor))


def _traced_for(module: GraphModule, args: tuple[Any, ...], dynamic_shapes: bool | None) -> bool:
    """Whether the graph's fake values describe this call, so that it need not be traced again."""
    if propagate.lacks_values(module) or (dynamic_shapes and not _is_dynamic(module)):
        return False
    try:
        examples.check_fit(examples.bind_inputs(module, args))
    except InputError:
        return False
    return True


def backend(compiler: Callable[..., Any], *, decompositions: Table | None = None) -> Callable[..., Any]:
    """A `torch.compile` backend that hands `compiler(gm, example_inputs)` functional ATen graphs.

    In training the compiler is called for the forward graph and for the backward graph.
    """
    if not callable(compiler):
        raise InputError(f"`compiler` is a function of (gm, example_inputs); got {type(compiler).__name__}")
    read_table(decompositions)
    early = tracer_tables.missed_by_tracers(decompositions)

    def compile_functional(module: GraphModule, example_inputs: Any) -> Any:
        return compiler(functionalize(module, inplace=True), example_inputs)

    def refunc_backend(module: GraphModule, example_inputs: list[Any]) -> Any:
        if early or _may_write(module):
            mode = Mode(grad=torch.is_grad_enabled())
            for device in ("cpu", "cuda"):
                mode = mode.with_autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            run_stage(module, None, Policy(early, Composites.SEARCHED, Guards.TRACER), inplace=True, mode=mode)
        return _torch.aot_backend(compile_functional, tracer_tables.for_stock_tracer(decompositions))(
            module, example_inputs
        )

    return refunc_backend


def _may_write(module: GraphModule) -> bool:
    scans = map(scan.suspects, subgraphs.all_modules(module))
    return any(found.writes or any(map(effects.looks_like_write, found.others)) for found in scans)
