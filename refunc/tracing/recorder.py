"""The dispatch mode that drafts the ops of a model's run.

The model keeps its own tensors, so their types, identity and attributes are eager's. Each gets a fake stand-in
when an op first takes it, and no op runs on the real one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast

import torch
from torch.fx import Graph, Node

from refunc import _torch
from refunc._torch import Args, FakeTensor, Kwargs, OpOverload
from refunc.errors import TorchFaultError, Unsupported, UnsupportedWriteError
from refunc.ir.fake_inputs import FakeInputs
from refunc.ir.fakes import Fakes
from refunc.ir.layout import described, key_of, layout_of
from refunc.ir.modes import DEFAULT_MODE
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import SYMBOLIC
from refunc.ir.value import Argument, Value
from refunc.ops import effects, record
from refunc.ops.fake_runner import DEVICE, Handling
from refunc.ops.recorder import Recorder
from refunc.tracing.history import History
from refunc.tracing.provenance import Origin, Provenance
from refunc.tracing.randomness import RandomOps

aten = torch.ops.aten
_LITERALS = (
    int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format, *SYMBOLIC,
)  # fmt: skip
_LIFTS = {id(aten.lift_fresh.default), id(aten.lift_fresh_copy.default)}
_READS_DATA = {
    id(op.default) for op in (aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.allclose)
}


class ModelRecorder(Recorder):
    """It sits below autograd, autocast and vmap, and so sees a backward pass like any other code.

    `is_constant` tells the real tensors whose values the model may read. With `disguises`, the model's fake
    tensors have the class `torch.Tensor`.
    """

    def __init__(
        self,
        fakes: Fakes,
        provenance: Provenance,
        random_ops: RandomOps,
        is_constant: Callable[[torch.Tensor], bool],
        *,
        has_backward: bool,
        disguises: bool,
    ) -> None:
        def subgraph(function: Callable[..., object], operands: Sequence[object]) -> Any:
            return record.subgraph(fakes, self.keep, DEFAULT_MODE, function, operands)

        super().__init__(record.draft_on(Graph(), fakes), fakes.has_symbols, DEFAULT_MODE, self.keeps, None, subgraph)
        self.history = History(self.draft)
        self.inputs: dict[Value, torch.Tensor] = {}  # The tensors that the model holds, and its literals.
        self.literals: dict[Value, torch.Tensor] = {}  # Each has the tensor of which its input is a copy.
        self.stand_ins: dict[int, torch.Tensor] = {}  # By the id of the tensor that the model holds.
        self.stands_for: Mapping[int, torch.Tensor] = {}  # For an assigned tensor, the one that it has replaced.
        self.fixed: set[Value] = set()  # The inputs whose values Python code has read.
        self.may_fix, self.shows_state_only = True, False
        self.function: tuple[object] | None = None  # The torch function that is running, in a new tuple each time.
        self.has_backward, self.disguises = has_backward, disguises
        self._provenance, self._random_ops, self._is_constant = provenance, random_ops, is_constant
        self._held: dict[int, tuple[torch.Tensor, int]] = {}  # By the id of its stand-in, with its version.
        self._fake = FakeInputs(fakes)
        self._borrowed: dict[Value, Value] = {}  # For a literal that lies in an array's memory, its input.
        self._inspected: set[Value] = set()  # The storages of which a fake tensor remembers a number.
        self._default_dtype = torch.get_default_dtype()

    def keeps(self, op: OpOverload) -> bool:
        return False

    def argument(self, example: object, original: object) -> tuple[object, Value | None]:
        """What the model gets for a fake tensor, a symbol or a constant, and the graph's input for it.

        `original` is the caller's own example.
        """
        if not isinstance(example, (torch.Tensor, *SYMBOLIC)):
            return example, None
        value = self._input(example)
        if not isinstance(example, torch.Tensor):
            return example, value
        self.bind(fake := self._fake(example), value)
        if not _torch.is_fake(original):
            vars(fake).update(vars(original))
        if self.disguises:
            fake.__class__ = torch.Tensor if _torch.is_fake(original) else type(original)
        return fake, value

    def _input(self, example: object) -> Value:
        value = Value(described(example), self.draft.start)
        if (_torch.is_subclass(example) and not self.shows_state_only) or (
            value.is_tensor and value.layout.opaque is not None
        ):
            raise Unsupported("It uses a tensor subclass, or a sparse, nested or quantized tensor.")
        value.grad = getattr(example, "requires_grad", False)
        self.draft.introduce(value, {})
        return value

    def stand_in(self, leaf: object) -> Any:
        """The fake tensor for one that the model holds. Anything else stands for itself."""
        if not isinstance(leaf, torch.Tensor) or id(leaf) in self.values or _torch.is_transformed(leaf):
            return leaf
        if id(leaf) not in self.stand_ins:
            tensor = self.stands_for.get(id(leaf), leaf)
            with _torch.unobserved(), _torch.with_class(FakeTensor, [tensor] * _torch.is_fake_inside(tensor)):
                # A backward pass must not enter a real history.
                has_history = self.has_backward and not tensor.is_leaf
                with _torch.isolated() if has_history or torch.is_inference_mode_enabled() else _torch.undispatched():
                    value = self._input(tensor)
                    fake = self._fake(tensor) if has_history else self._fake.without_gradient(tensor)
            self.inputs[value] = tensor
            self.bind(fake, value)
            self.stand_in_with(leaf, fake)
        return self.stand_ins[id(leaf)]

    def stand_in_with(self, tensor: torch.Tensor, fake: torch.Tensor) -> None:
        self.stand_ins[id(tensor)], self._held[id(fake)] = fake, (tensor, _torch.version_of(tensor))

    def as_held(self, leaf: object) -> object:
        """The inverse of `stand_in`."""
        return self._held[id(leaf)][0] if id(leaf) in self._held else leaf

    def traced(self, tensor: torch.Tensor) -> Value:
        return self.values[id(self.stand_in(tensor))][1]

    def __torch_dispatch__(self, op: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        if op is DEVICE:  # Autograd asks several times for each op.
            return _torch.device_for_dispatch(args[0]) if _torch.is_fake_inside(args[0]) else op(*args)
        if _torch.is_observed():  # No torch function has led here, so that the function modes are still on.
            with _torch.unobserved():
                return self.__torch_dispatch__(op, types, args, kwargs)
        if torch.is_inference_mode_enabled():  # There a new fake tensor could not become a view of an older one.
            with _torch.outside_inference_mode():
                return self.__torch_dispatch__(op, types, args, kwargs)
        kwargs = kwargs or {}
        self.draft.origin = cast(Node, self.origin())
        if id(op) in _LIFTS and id(args[0]) not in self.values:
            return self._disguised(self._literal(args[0]))
        tensors = leaves((*args, kwargs) if kwargs else args, torch.Tensor)
        if not all(map(self.values.__contains__, map(id, tensors))):
            args, kwargs = mapped(self.stand_in, (args, kwargs))
            tensors = list(map(self.stand_in, tensors))
        if self._borrowed:
            self._check_arrays(tensors)
        if id(op) in _READS_DATA and (reals := self._constant_operands(tensors)):
            with _torch.isolated():
                return op(*reals, *args[len(reals) :], **kwargs)
        with _torch.with_class(FakeTensor, tensors):
            result = self._disguised(self.record(op, args, kwargs, tensors))
        return self.as_held(result) if isinstance(result, torch.Tensor) else result

    def _constant_operands(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Their values, or none unless all are constants."""
        reals = leaves(list(map(self.real, tensors)), torch.Tensor)
        if len(reals) == len(tensors):
            return reals
        written = (owner.target for owner in self.history.writes)
        if self.fakes.shape_env is None and aten.lift_fresh_copy.default in written:
            raise TorchFaultError(
                "the model writes into a `torch.tensor(...)`, and takes a number from a tensor. torch's tracer would "
                "give the number from before the write. Pass dynamic_shapes=True, or keep it in a tensor."
            )
        return []

    def origin(self) -> Origin:
        return self._provenance.origin(self.function)

    def record(self, op: Any, args: Args, kwargs: Kwargs, tensors: Sequence[torch.Tensor]) -> object:
        return self.dispatch(op, args, kwargs)

    def _disguised(self, result: object) -> object:
        for tensor in leaves(result, torch.Tensor) if self.disguises else ():
            tensor.__class__ = torch.Tensor
        return result

    def _literal(self, tensor: torch.Tensor) -> object:
        """It is a new tensor on every call. Its memory may be an array's, which the model can go on to change."""
        with _torch.isolated():
            given = Value(layout_of(copy := tensor.clone()), self.draft.start)
            fake = self.fakes.tensor(given.layout)
        self.inputs[given], self.literals[given] = copy, tensor
        call = self.draft.call(aten.lift_fresh_copy.default, (given,), {}, given.layout)
        if not tensor.untyped_storage().resizable():
            self._borrowed[call] = given
        return self.gave(call, fake)

    def _check_arrays(self, tensors: Sequence[torch.Tensor]) -> None:
        for given in filter(None, (self._borrowed.get(self.traced(tensor).owner) for tensor in tensors)):
            with _torch.isolated():
                if self.inputs[given].numpy().tobytes() != self.literals[given].numpy().tobytes():
                    raise UnsupportedWriteError(
                        "the model changes an array while a tensor shares its memory. Make that tensor afterwards."
                    )

    def written_arrays(self) -> list[object]:
        with _torch.isolated():
            return [
                self.literals[given].numpy() for call, given in self._borrowed.items() if call in self.history.writes
            ]

    def real(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The value of a traced tensor that rests on constants alone."""
        read = set()

        def constant(value: Value) -> torch.Tensor | None:
            given = self.inputs.get(value)
            read.add(value)
            return given if given is not None and (value in self.literals or self._is_constant(given)) else None

        real = self.history.compute(self.history.now(self.traced(tensor)), constant) if self.may_fix else None
        self.fixed |= set() if real is None else read & self.inputs.keys()
        return real

    def call(self, handling: Handling, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        op = handling.op
        if torch.get_default_dtype() is not self._default_dtype:
            kwargs = self._with_dtype(handling, args, kwargs)
        if not (handling.may_matter and effects.is_random(op, args, kwargs)):
            return super().call(handling, args, kwargs)
        with self:
            result = self._random_ops.replayed(op, args, kwargs)
        if result is NotImplemented:
            result = super().call(handling, args, kwargs)
            with self:
                self._random_ops.keep(op, args, kwargs, result)
        return result

    def _with_dtype(self, handling: Handling, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        """The model has changed the default dtype, which the graph does not do."""
        with _torch.undispatched():
            given = {tensor.dtype for tensor in leaves((args, kwargs), torch.Tensor)}
        op, default = handling.op, torch.get_default_dtype()
        with self.fakes.quietly():
            made = {result.dtype for result in leaves(self.kernel(op, args, kwargs), torch.Tensor)}
        if default in given or default not in made or leaves((args, kwargs), torch.dtype):
            return kwargs
        if "dtype" not in effects.signature(op).names[len(args) :]:
            raise UnsupportedWriteError(
                f"the model calls {op} under a default dtype of its own, which no graph sets. Cast its operands."
            )
        return {**kwargs, "dtype": default}

    def kernel(self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """No layout depends on the value of a float, and some fake kernels would branch on it."""
        floats = leaves((args, kwargs), torch.SymFloat)
        if floats and op.namespace == "aten" and torch.Tag.pointwise in op.tags:
            args, kwargs = mapped(lambda leaf: 0.5 if isinstance(leaf, torch.SymFloat) else leaf, (args, kwargs))
        return op(*args, **kwargs)

    def gave(self, call: Value, result: object) -> object:
        super().gave(call, result)
        if call.bindings:
            self._inspected.update(operand.owner for operand in call.inputs)
        call.live |= bool(call.bindings)  # What `torch._check` says of its symbols is asserted.
        return result

    def note_write(self, call: Value) -> None:
        self.history.note_write(call)
        if not self._inspected.isdisjoint(operand.owner for operand in call.inputs):
            _torch.forget_numbers(self.fakes.mode)

    def skips_detach(self, value: Value) -> bool:
        return (self.has_backward and value.target is not None) or super().skips_detach(value)

    def key_of(self, constant: object) -> Hashable:
        if self.shows_state_only and isinstance(constant, torch.Generator):
            return torch.Generator
        if not isinstance(constant, _LITERALS):
            raise Unsupported(f"No graph of plain ops can hold a {type(constant).__name__}.")
        return key_of(constant)

    def output(self, leaf: Any) -> Argument:
        if isinstance(leaf, torch.Tensor):
            return self.traced(leaf)
        self.key_of(leaf)
        return self.draft.number(leaf.node.expr) if isinstance(leaf, SYMBOLIC) else leaf

    def reshaped(self) -> bool:
        """Whether an op has changed the sizes or strides of a tensor that the model holds."""
        values = (self.values[key][1] for key in self._held)
        return any(
            value.owner in self.inputs and not value.layout.same_elements(value.owner.layout) for value in values
        )

    def close(self) -> dict[int, tuple[weakref.ref[torch.Tensor], Value]]:
        """Let go of the fake tensors, and return what each stood for, by its id."""
        for tensor, version in self._held.values():
            _torch.set_version(tensor, version)
        made = {key: (weakref.ref(tensor), value) for key, (tensor, value) in self.values.items()}
        self.values, self.stand_ins, self._held, self._fake = {}, {}, {}, FakeInputs(self.fakes)
        self._provenance.close()
        self._random_ops.close()
        return made
