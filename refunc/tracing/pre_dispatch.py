"""Recording above autograd and autocast, as torch.export does: composite ops stay whole, and blocks become regions."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import Args, Kwargs, OpOverload
from refunc.errors import Unsupported
from refunc.ir.fakes import is_symbolic
from refunc.ir.layout import described
from refunc.ir.modes import DEFAULT_MODE, callers_mode
from refunc.ir.nested import leaves
from refunc.ir.value import Value
from refunc.ops import traits
from refunc.ops.fake_runner import FakeRunner, handling_of
from refunc.ops.traits import Trait
from refunc.tracing.custom_gradients import CUSTOM_GRADIENT, running_functions
from refunc.tracing.provenance import Origin
from refunc.tracing.recorder import ModelRecorder
from refunc.tracing.regions import REGIONS, Region

aten = torch.ops.aten
_CASTS = {id(op) for op in (aten.to.dtype, aten.to.device, aten.to.dtype_layout)}


class _CustomFunction(NamedTuple):
    """A call of an `autograd.Function` that a gradient can pass."""

    name: str
    inputs: list[Value]
    origin: Node | None


class PreDispatchRecorder(ModelRecorder):
    """Autograd does not run, so `Value.grad` says which tensors would require a gradient."""

    def __init__(self, devices: Sequence[str], *args: Any, **options: Any) -> None:
        """Make it in the caller's modes. An autocast block of the model's becomes a region for each of `devices`."""
        super().__init__(*args, **options)
        self._callers_grad = self._grad = torch.is_grad_enabled()
        self._devices, self._autocast_depth = devices, _torch.autocast_depth()
        self._autocast: tuple[Region, ...] = ()
        self._unmarked: dict[int, _CustomFunction] = {}  # By the id of a tensor that it has made.
        self._marking_writes: list[Value] = []
        self._latest_with_gradient: list[Value] = []
        self._operands: list[tuple[torch.Tensor, Value]] = []  # Of the op at hand.
        self._tracks = self._grad  # Whether autograd would follow it.

    def keeps(self, op: OpOverload) -> bool:
        return True

    def grad_mode_was_set(self) -> None:
        if not _torch.is_in_custom_function():
            self._grad = torch.is_grad_enabled()

    def is_under_autocast(self) -> bool:
        return _torch.autocast_depth() > self._autocast_depth or any(map(torch.is_autocast_enabled, self._devices))

    @contextlib.contextmanager
    def autocast_as_region(self) -> Iterator[None]:
        """For one call of a torch function."""
        self._autocast, self.mode = tuple(map(Region.of_autocast, self._devices)), callers_mode()
        try:
            with _torch.above_autocast():
                yield
        finally:
            self._autocast, self.mode = (), DEFAULT_MODE

    def origin(self) -> Origin:
        """The forward pass of a custom Function runs without gradients, and is recorded as if it had them."""
        meta = super().origin().meta
        self._tracks = self._grad if _torch.is_in_custom_function() else torch.is_grad_enabled()
        regions = (Region.of_grad_mode(self._tracks),) * (self._tracks != self._callers_grad) + self._autocast
        return Origin({**meta, REGIONS: regions})

    def record(self, op: Any, args: Args, kwargs: Kwargs, tensors: Sequence[torch.Tensor]) -> object:
        if isinstance(op, _torch.HigherOrderOperator) and self.disguises:
            raise Unsupported(f"Dynamo traces the functions of {op.name()}, and takes only fake tensors.")
        is_custom = _torch.is_in_custom_function()
        for tensor in tensors if self._unmarked and not is_custom else ():
            self._mark_result(tensor)
        self._operands = [self.values[id(tensor)] for tensor in tensors]
        if op is aten.detach_.default and not self._operands[0][1].grad:  # It follows each literal.
            return args[0]
        if id(op) in _CASTS:  # The result may be a view, as long as the dtype is the same.
            traced = {"dtype": args[0].dtype, "device": args[0].fake_device, "layout": torch.strided}
            self.draft.call(aten._assert_tensor_metadata.default, (self._operands[0][1],), traced, None).live = True
        result = super().record(op, args, kwargs, tensors)
        if is_custom and self._tracks and (custom := self._custom_function()).inputs:
            self._unmarked.update(dict.fromkeys(map(id, leaves(result, torch.Tensor)), custom))
        return result

    def call_key(self, op: OpOverload, args: Hashable, names: Mapping[str, object], keywords: Hashable) -> Hashable:
        key = super().call_key(op, args, names, keywords)
        if op is aten.scaled_dot_product_attention.default:  # Its kernel decides the strides of its result.
            return key, self.mode, _torch.attention_kernels(), len(self._trained_masks())
        return (key, self.mode) if self.mode.autocast else key

    def _trained_masks(self) -> list[torch.Tensor]:
        return [mask for mask, value in self._operands[3:] if self._tracks and value.grad and not mask.requires_grad]

    def kernel(self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        symbolic = is_symbolic(described((args, kwargs)))
        with contextlib.ExitStack() as stack:
            if symbolic:
                stack.enter_context(_torch.symbolic_dispatch(self.fakes.mode))
            for mask in self._trained_masks() if op is aten.scaled_dot_product_attention.default else ():
                stack.callback(mask.requires_grad_().requires_grad_, False)
            if handling_of(op).composite or self.mode.autocast:
                stack.enter_context(self.mode.autocasting())
                stack.enter_context(FakeRunner(self.fakes, symbolic, self.mode))
            return super().kernel(op, args, kwargs)

    def gave(self, call: Value, result: object) -> object:
        """As in torch's graph, a call stays though nothing reads it."""
        is_same = any(result is tensor for tensor, _ in self._operands[:1])
        if call.grad:
            self._follow_gradient(call, is_same)
        if is_same and call.grad and not (call.live or self._tracks):  # The tensor is no result of this region.
            return result
        count = len(self.draft.calls)
        super().gave(call, result)
        if call.target is not aten.detach.default and leaves(result, torch.Tensor):
            for made in (call, *self.draft.calls[count:]):
                made.live = True
        return result

    def _follow_gradient(self, call: Value, is_same: bool) -> None:
        """For a call with an operand that requires one."""
        is_constant = traits.has(call.target, Trait.READS_SHAPE_ONLY) or call.target is aten.detach_.default
        call.grad = not is_constant and (self._tracks or (is_same and call.inputs[0].grad))
        if call.grad and call.live and call.base is not None:  # It has written to a view.
            call.base.grad = True
        if call.grad and call.is_tensor:
            self._latest_with_gradient = [call]

    def _custom_function(self) -> _CustomFunction:
        """One that returns an argument shows only once it has returned, and then any tensor may be among its inputs."""
        running, inputs = running_functions(), [value for _, value in self._operands if value.grad]
        if not running:
            return _CustomFunction("an autograd.Function", inputs or self._latest_with_gradient, self.draft.origin)
        own = {cls.__name__: variables for cls, variables in running if not _torch.has_its_forwards_gradient(cls)}
        tensors = (tensor for tensor in leaves(own, torch.Tensor) if not _torch.is_transformed(tensor))
        inputs += (value for value in map(self.traced, tensors) if value.grad)
        return _CustomFunction(" and ".join(own), list(dict.fromkeys(inputs if own else ())), self.draft.origin)

    def _mark_result(self, tensor: torch.Tensor) -> None:
        """Nothing shows when a Function returns, so a result is marked when it is first used outside."""
        if custom := self._unmarked.pop(id(tensor), None):
            with self.draft.after(self.draft.start, custom.origin):
                self.mark(tensor, custom.inputs, f"the backward of {custom.name}")

    def mark(self, tensor: torch.Tensor, inputs: Sequence[Value], source: str) -> None:
        value = self.traced(tensor)
        if not (value.layout.dtype.is_floating_point or value.layout.dtype.is_complex):
            return
        call, layout = self.draft.call, value.layout
        copy = call(aten.clone.default, (value,), {}, layout.dense)
        marked_copy = call(CUSTOM_GRADIENT, (copy, list(inputs), source), {}, layout.dense, copy)
        self._marking_writes.append(call(aten.copy_.default, (value, marked_copy), {}, layout, value))
        self.bind(self.stand_in(tensor), call(CUSTOM_GRADIENT, (value, list(inputs), source), {}, layout, value))

    def output(self, leaf: Any) -> Any:
        self._mark_result(leaf)
        return super().output(leaf)

    def close(self) -> Any:
        for write in self._marking_writes:  # The stage takes the views of a written tensor again, without the mark.
            write.live = write.owner in self.history.writes
        self._unmarked, self._operands = {}, []
        return super().close()
