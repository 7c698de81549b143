"""Drop-ins on top of AOTAutograd: `aot_export_module`, and a `torch.compile` backend.

torch gets a model whose writes refunc has removed, and a table whose entries are functional.
"""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.aliasing import scan
from refunc.decompose.policy import Composites, Guards, Policy
from refunc.decompose.table import Table, read_table
from refunc.driver import examples
from refunc.driver.run import functionalize, is_plainly_functional, run_stage
from refunc.errors import FakeRunError, InputError, RefuncError, RefuncWarning, UnsupportedWriteError, brief
from refunc.frontends import handover, tracer_tables
from refunc.frontends.capture import Prepared, Runner
from refunc.frontends.early_entries import EarlyEntries
from refunc.frontends.module_state import StateChanges, left_as_it_was
from refunc.ir.fakes import Fakes
from refunc.ir.layout import layout_of
from refunc.ir.modes import Mode
from refunc.ir.nested import leaves
from refunc.ir.scope import fake_mode_of
from refunc.ops import effects, propagate, subgraphs

Compiler = Callable[..., object]
_LIMITS = {
    _torch.AotLimit.SHARED_STORAGE: "the model writes to inputs or buffers that share storage, which AOTAutograd "
    "cannot describe here. Use refunc.export, or pass one tensor and take the views inside the model.",
    _torch.AotLimit.WRITE_WITH_GRADIENT: "the model writes to a parameter or an input that requires a gradient, which "
    "the signature of a joint graph cannot describe. Do that write outside the graph, or use refunc.backend.",
    _torch.AotLimit.RESHAPED_INPUT: "the model changes the shape or strides of an input or buffer in place, which no "
    "graph signature can describe. Use the out-of-place view, or refunc.backend.",
    _torch.AotLimit.SUBCLASS: "aot_export_module takes no tensor subclass. Use refunc.export or refunc.backend.",
}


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
    changes, prepared = StateChanges(mod), None
    with left_as_it_was(mod), _failures_explained():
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


@contextlib.contextmanager
def _failures_explained(passes: Callable[[Exception], bool] = lambda error: False) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, RefuncError) or passes(error):
            raise
        if limit := _torch.limit_behind(error):
            raise UnsupportedWriteError(_LIMITS[limit]) from error
        raise InputError(
            f"AOTAutograd could not trace the model ({brief(error)}). "
            "Change the line that the traceback shows, or move it into a torch.library.custom_op."
        ) from error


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


def backend(compiler: Compiler, *, decompositions: Table | None = None) -> Compiler:
    """A `torch.compile` backend that hands `compiler(gm, example_inputs)` functional ATen graphs.

    In training the compiler is called for the forward graph and for the backward graph. It gets the `mode`
    and `options` of `torch.compile` if it takes them.
    """
    if not callable(compiler):
        raise InputError(f"`compiler` is a function of (gm, example_inputs); got {type(compiler).__name__}")
    read_table(decompositions)
    early = tracer_tables.missed_by_tracers(decompositions)

    def refunc_backend(module: GraphModule, example_inputs: Sequence[object], **settings: object) -> object:
        settings, compiling = _taken_by(compiler, settings), False

        def compile_functional(graph: GraphModule, inputs: Sequence[object]) -> object:
            nonlocal compiling
            graph, compiling = functionalize(graph, inplace=True), True
            compiled = compiler(graph, inputs, **settings)
            compiling = False
            return compiled

        with _failures_explained(passes=lambda error: compiling or _torch.is_for_dynamo(error)):
            module, copies_back = _for_autograd(
                module, example_inputs, Policy(early, Composites.SEARCHED, Guards.TRACER)
            )
            table = tracer_tables.for_stock_tracer(decompositions)
            return _torch.aot_backend(compile_functional, table, copies_back=copies_back)(module, example_inputs)

    return refunc_backend


def _taken_by(compiler: Compiler, settings: Mapping[str, object]) -> dict[str, object]:
    taken = {}
    for name, value in settings.items():
        try:
            inspect.signature(compiler).bind_partial(**{name: value})
            taken[name] = value
        except TypeError:
            warnings.warn(f"the compiler takes no `{name}`, so that of torch.compile is ignored", RefuncWarning, 1)
    return taken


def _for_autograd(module: GraphModule, example_inputs: Sequence[object], policy: Policy) -> tuple[GraphModule, bool]:
    """Dynamo's graph with its writes removed or left to torch, and whether its backward pass writes to an input."""
    suspects = [scan.suspects(each) for each in subgraphs.all_modules(module)]
    calls = [node for found in suspects for node in found.others]
    writes = any(found.writes for found in suspects) or any(map(effects.looks_like_write, calls))
    if not (policy.table or writes or effects.Kind.UNKNOWN in map(effects.kind_of, calls)):
        return module, False
    mode = Mode(grad=torch.is_grad_enabled())
    for device in ("cpu", "cuda"):
        mode = mode.with_autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
    try:
        return run_stage(module, None, policy, inplace=True, mode=mode).graph, False
    except (UnsupportedWriteError, InputError) as refused:
        module = EarlyEntries(policy.table).built_into(module)
        examples = list(map(_example, module.graph.find_nodes(op="placeholder"), example_inputs))
        try:
            opened = handover.Opened(handover.interpreted(module), examples, Fakes(fake_mode_of(module)))
        except FakeRunError as error:
            if writes:
                raise refused from error
            return module, False
        opened.check_after(refused)
        return module, opened.backward_updates_inputs


def _example(slot: Node, given: object) -> object:
    """Dynamo's value has the symbolic sizes, but follows its tensor through a `t_`."""
    traced = slot.meta.get("example_value", given)
    is_plain = isinstance(given, torch.Tensor) and _torch.holds_plain_data(given)
    return given if is_plain and isinstance(traced, torch.Tensor) and layout_of(traced).static else traced
