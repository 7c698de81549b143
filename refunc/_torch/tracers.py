"""AOTAutograd, Dynamo and torch.export."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from refunc._torch.operators import Function

if TYPE_CHECKING:  # Importing AOTAutograd takes seconds.
    from torch._functorch._aot_autograd.schemas import GraphSignature as GraphSignature

Boxed = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]

COPIES_FOR_INACTIVE_DROPOUT = torch.__version__ < "2.14"
STOCK_RUN_DECOMPOSITIONS = torch.export.ExportedProgram.run_decompositions  # `patch_torch` replaces the attribute.
GET_DATA = vars(torch._C.TensorBase)["data"].__get__
SET_DATA = vars(torch._C.TensorBase)["data"].__set__
VIEW_AND_VERSION = (*(vars(torch._C.TensorBase)[name].__get__ for name in ("_base", "_version")), torch.Tensor._is_view)


class AotLimit(enum.Enum):
    """What AOTAutograd refuses, with the texts of its errors."""

    SHARED_STORAGE = ("aliased inputs that are mutated", "duplicated inputs that are mutated")
    WRITE_WITH_GRADIENT = ("requires gradients, and received a mutation",)
    RESHAPED_INPUT = ("received a metadata mutation",)
    REAL_TENSOR = ("Please convert all Tensors to FakeTensors",)
    SUBCLASS = ("not currently supported with traceable tensor subclass",)
    UNUSED_PARAMETER = ("did not receive a gradient",)
    OUTPUT_WITH_GRADIENT = ("that was not the scalar loss",)
    NO_TUPLE = ("Graph output must be a",)
    NEEDS_SYMBOLS = ("DataDependentOutputException", "DynamicOutputShapeException", "ignore_fresh_unbacked_symbols")
    BRANCH_ON_DATA = ("GuardOnDataDependentSymNode",)
    NO_FAKE_KERNEL = ("UnsupportedOperatorException", "no fake impl", "no Meta kernel")
    NEEDS_DATA = ("Cannot access data pointer", "is not supported for tensor subclasses", "not allocated yet")
    NO_DERIVATIVE = ("no autograd formula", "derivative for", "either the backward or vjp method")


def limit_behind(error: BaseException) -> AotLimit | None:
    whole = f"{type(error).__name__}: {error}"
    return next((limit for limit in AotLimit if any(text in whole for text in limit.value)), None)


def lost_a_tensor(error: Exception) -> bool:
    return "fake tensor in the exported program constant" in str(error)


def is_for_dynamo(error: Exception) -> bool:
    """Whether Dynamo takes this from a backend as a signal, to start again or to run the frame eagerly."""
    from torch._dynamo import exc

    return isinstance(error, (exc.TorchDynamoException, *exc.exceptions_allowed_to_be_fallback))


def runs_on_real_tensors(op: OpOverload) -> bool:
    """Whether fake mode really runs the op when it is given no fake tensor."""
    from torch._subclasses.fake_tensor import should_allow_numbers_as_tensors

    return should_allow_numbers_as_tensors(op)


def rebinding_calls(module: GraphModule) -> list[Node]:
    """The calls that give a tensor another storage. torch 2.14 has an op of its own for `x.data = value`."""
    names = ("aten::set_.source_Tensor", "aten::shallow_copy_data_")
    return [node for node in module.graph.nodes if isinstance(node.target, OpOverload) and node.target.name() in names]


def declares_aliasing(op: OpOverload) -> bool:
    return any(result.alias_info for result in op._schema.returns)


def is_custom_backward(grad_fn: object) -> bool:
    return isinstance(grad_fn, torch.autograd.function.BackwardCFunction)


def as_intermediate(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with a history, so that it may be written though it requires a gradient."""
    with torch.enable_grad():
        return torch._C._functions.DelayedError("", 1)(tensor.requires_grad_())  # type: ignore[attr-defined]


def carry_item(source: torch.Tensor, fake: torch.Tensor) -> None:
    """Dynamo passes a dynamic float as a tensor whose `item` is a symbol that has an example value."""
    if isinstance(source, FakeTensor) and isinstance(fake, FakeTensor) and source.fake_mode is fake.fake_mode:
        fake.item_memo = source.item_memo


def inner_tensors(value: object) -> list[object]:
    """The parts of a wrapper subclass, at any depth. Anything else is its own only part."""
    if not is_traceable_wrapper_subclass(value):
        return [value]
    return [part for name in value.__tensor_flatten__()[0] for part in inner_tensors(getattr(value, name))]


def with_inner_tensors(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """`change` applied to a plain tensor, or to each one inside a wrapper subclass."""
    from torch.utils._python_dispatch import transform_subclass

    if not is_traceable_wrapper_subclass(tensor):
        return change(tensor)
    return transform_subclass(
        tensor, lambda _, part: with_inner_tensors(part, change) if torch.is_tensor(part) else part
    )


@contextlib.contextmanager
def any_value_allowed(mode: FakeTensorMode) -> Iterator[None]:
    """Let the mode take real constants, and give a symbol for `item`."""
    saved = mode.allow_non_fake_inputs, mode.allow_scalar_outputs
    mode.allow_non_fake_inputs = mode.allow_scalar_outputs = True
    try:
        yield
    finally:
        mode.allow_non_fake_inputs, mode.allow_scalar_outputs = saved


def tracing_before_dispatch() -> bool:
    return bool(torch._ops._len_torch_dispatch_stack_pre_dispatch())


@functools.cache
def stock_aot_export_module() -> Callable[..., tuple[Any, GraphSignature]]:
    """torch's own, also while `patch_torch` has replaced it."""
    from torch._functorch.aot_autograd import aot_export_module

    return aot_export_module


@functools.cache
def stock_joint_with_descriptors() -> Function:
    """torch's own, also while `patch_torch` has replaced it."""
    from torch._functorch.aot_autograd import aot_export_joint_with_descriptors

    return aot_export_joint_with_descriptors


def decomposes_selectively() -> bool:
    """Whether AOTAutograd applies its table only to the calls that are marked for Inductor."""
    from torch._functorch import config

    return bool(config.selective_decompose)


def decomposes_triton_ops() -> bool:
    from torch._functorch import config

    return bool(config.decompose_custom_triton_ops)


def setting_for_aot_autograd(*, dynamic: bool) -> str | None:
    """The name of a setting that changes the graph of `aot_export_module`, and that only torch's tracer honours."""
    from torch._functorch import aot_autograd, config
    from torch._inductor import config as inductor

    changed = {
        "selective_decompose": config.selective_decompose,
        "functionalize_rng_ops": config.functionalize_rng_ops,
        "static_weight_shapes": dynamic and not config.static_weight_shapes,
        "fake_tensor_propagate_real_tensors": config.fake_tensor_propagate_real_tensors,
        "fake_tensor_prefer_device_type": config.fake_tensor_prefer_device_type,
        "aot_autograd_decompositions": aot_autograd.aot_autograd_decompositions,
        "emulate_precision_casts": inductor.emulate_precision_casts,
        "enable_auto_functionalized_v2": not inductor.enable_auto_functionalized_v2,
        "do_not_emit_stack_traces": torch.fx.config.do_not_emit_stack_traces,
        "compile_on_one_rank": getattr(torch.compiler.config, "compile_on_one_rank", False),
    }
    return next((name for name, value in changed.items() if value), None)


@contextlib.contextmanager
def backward_autocast() -> Iterator[None]:
    """The autocast under which AOTAutograd traces a backward pass."""
    from torch._functorch import config
    from torch._functorch._aot_autograd.graph_capture_wrappers import disable_autocast

    setting: Any = config.backward_pass_autocast
    with contextlib.ExitStack() as stack:
        if setting != "same_as_forward":
            stack.enter_context(disable_autocast())
            for options in () if setting == "off" else setting:
                stack.enter_context(torch.autocast(**options))
        yield


def has_dispatch_rule(op: OpOverload) -> bool:
    """Whether a custom op that is no `triton_op` tells torch's functionalization what to do in its place."""
    from torch._library.simple_registry import find_torch_dispatch_rule
    from torch._library.triton import triton_ops_to_kernels
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    return op.name() not in triton_ops_to_kernels and find_torch_dispatch_rule(op, FunctionalTensorMode) is not None


def record_eager_inputs(module: GraphModule) -> None:
    """Inductor reads from `eager_input_vals` which strides to give a call that needs exactly eager's."""
    from torch.fx.experimental.proxy_tensor import _should_save_eager_input_vals

    def value_of(argument: object) -> Any:
        return argument.meta.get("val") if isinstance(argument, Node) else None

    needed: dict[int, bool] = {}
    for node in module.graph.nodes:
        if not (isinstance(node.target, OpOverload) and id(node.target) in needed):
            needed[id(node.target)] = _should_save_eager_input_vals(node.target, (node.args, node.kwargs))
        if needed[id(node.target)]:
            node.meta["eager_input_vals"] = torch.fx.node.map_aggregate((node.args, node.kwargs), value_of)


def writes_an_input() -> bool:
    """For a compiler that AOTAutograd calls: whether the function that it was given does."""
    context = torch._guards.TracingContext.try_get()
    return bool(context and context.fw_metadata and any(info.mutates_data for info in context.fw_metadata.input_info))


def is_passed_tensor(slot: Node, example: object) -> bool:
    """Whether an input of Dynamo's graph is a tensor of the caller's, and not one made of a Python number."""
    source, argument = getattr(slot, "_dynamo_source", None), slot.meta.get("grapharg")
    is_made = getattr(argument, "pass_arg_as_tensor", False) or type(source).__name__ == "RandomValueSource"
    return isinstance(example, torch.Tensor) and source is not None and not is_made


def guard_frame(slots: Sequence[Node], holds: Callable[..., bool], message: str) -> None:
    """Have Dynamo compile its frame anew for a call in which `holds` fails on these inputs of its graph."""
    from torch._dynamo.guards import _get_closure_vars, install_guard

    if torch._guards.TracingContext.try_get() is None:
        return
    names = [vars(slot)["_dynamo_source"].name for slot in slots]

    def build(builder: Any, guard: object) -> None:
        code = f"___refunc_holds({', '.join(map(builder.arg_ref, names))})"
        builder.add_python_lambda_leaf_guard_to_root(
            [code], [message], {**_get_closure_vars(), "___refunc_holds": holds}
        )

    install_guard(torch._dynamo.source.GlobalStateSource().make_guard(build))


def boxed(compiled: object) -> Boxed:
    """The function as AOTAutograd calls it: with one list of its arguments."""
    from torch._functorch.aot_autograd import make_boxed_func

    if not callable(compiled):
        raise TypeError(f"the compiler returned {type(compiled).__name__}, not a function")
    return compiled if getattr(compiled, "_boxed_call", False) else make_boxed_func(compiled)


def aot_backend(
    compiler: Callable[..., object], decompositions: Mapping[Any, Callable[..., object]], *, copies_back: bool
) -> Callable[..., object]:
    """With `copies_back` the graphs update their inputs. Otherwise torch does, after the forward pass only."""
    from torch._dynamo.backends.common import aot_autograd

    table = dict(decompositions)
    return aot_autograd(fw_compiler=compiler, decompositions=table, keep_inference_input_mutations=copies_back)
