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

if TYPE_CHECKING:  # Importing AOTAutograd takes seconds.
    from torch._functorch._aot_autograd.schemas import GraphSignature as GraphSignature

Boxed = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]

COPIES_FOR_INACTIVE_DROPOUT = torch.__version__ < "2.14"
STOCK_RUN_DECOMPOSITIONS = torch.export.ExportedProgram.run_decompositions  # `patch_torch` replaces the attribute.
GET_DATA = vars(torch._C.TensorBase)["data"].__get__
SET_DATA = vars(torch._C.TensorBase)["data"].__set__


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
