"""Tracing a model below autograd, and the forms that AOTAutograd gives its results."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule

if TYPE_CHECKING:  # Importing AOTAutograd takes seconds.
    from torch._functorch._aot_autograd.schemas import GraphSignature

MODULE_CALL = torch.nn.Module._call_impl.__code__
_META = torch.device("meta")


class undispatched:
    """A cheap `isolated`, for making meta tensors inside `__torch_dispatch__`."""

    def __enter__(self) -> None:
        self._guards = torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def device_for_dispatch(fake: FakeTensor) -> torch.device:
    """What the fake tensor itself would answer to `prim.device`, whatever class it has been given."""
    return _META if fake.fake_mode.in_kernel_invocation else fake._fake_device


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def function_modes_on() -> contextlib.AbstractContextManager[object]:
    """Within `isolated`: the caller's torch function modes work again."""
    return torch._C._EnableTorchFunction()  # type: ignore[attr-defined]


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """For use inside `__torch_dispatch__`: new tensors are ordinary ones, and autograd still sees no call."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    with torch.inference_mode(False), torch.no_grad(), torch._C._ForceDispatchKeyGuard(*keys):
        yield


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., object]]:
    return list((tensor._backward_hooks or {}).values())


def drop_later_hooks(tensor: torch.Tensor, count: int) -> None:
    for key in list(tensor._backward_hooks or ())[count:]:
        del tensor._backward_hooks[key]  # type: ignore[union-attr]


def is_in_custom_function() -> bool:
    """Whether the forward pass of an `autograd.Function` is running, which turns off forward mode as well."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def has_its_forwards_gradient(function: type) -> bool:
    """For an `autograd.Function`. torch's own higher-order ops use one, and their nodes keep it."""
    return function.__module__.startswith(("torch.utils.checkpoint", "torch._higher_order_ops", "torch._library"))


def forward_number() -> int:
    """The number of the latest node of autograd, which it makes just before it runs the op."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def backward_number() -> int | None:
    """The number of the node of autograd whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_recomputing() -> bool:
    """For a backward pass that runs an op of the forward pass: whether a checkpoint does so, and not the user."""
    node = torch._C._current_autograd_node()
    return (
        not isinstance(node, torch.autograd.function.BackwardCFunction) or node.name() == "CheckpointFunctionBackward"
    )


def preserved_meta() -> dict[str, object] | None:
    """What torch's tracers copy into a new node while `preserve_node_meta` is on."""
    if not torch.fx.traceback.has_preserved_node_meta():
        return None
    from torch.fx.proxy import _COPY_META_FIELDS

    current = torch.fx.traceback.get_current_meta()
    return {key: current[key] for key in (*_COPY_META_FIELDS, "stack_trace") if key in current}


def interpret_again(module: GraphModule, *inputs: object) -> object:
    """Run a graph under a tracer, so that new nodes keep its `meta` and its sizes that depend on the data."""
    from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

    with torch.fx.traceback.preserve_node_meta():
        return PropagateUnbackedSymInts(module).run(*inputs)


def describe_ends(module: GraphModule, updated: list[int], count: int) -> None:
    """Give the inputs and outputs AOTAutograd's `desc`. Of `count` outputs, the first update these inputs."""
    from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, PlainAOTInput, PlainAOTOutput

    for index, slot in enumerate(module.graph.find_nodes(op="placeholder")):
        slot.meta["desc"] = PlainAOTInput(index)
    output = module.graph.output_node()
    plain = map(PlainAOTOutput, range(count - len(updated)))
    output.meta["desc"] = [*(InputMutationAOTOutput(PlainAOTInput(index)) for index in updated), *plain]


def graph_signature(backward: tuple[dict[str, str], dict[str, str], str] | None, **fields: Any) -> GraphSignature:
    """`backward` holds the gradients of parameters, those of inputs, and the loss."""
    from torch._functorch._aot_autograd.schemas import BackwardSignature, GraphSignature

    signature = backward and BackwardSignature(*backward)
    return GraphSignature(**fields, backward_signature=signature, input_tokens=[], output_tokens=[])
