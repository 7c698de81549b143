"""The parts of torch.export around its tracer: reading `dynamic_shapes`, range constraints, and the setting."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError, ShapeEnv
from torch.utils import _pytree
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from refunc._torch.operators import Function, Kwargs, Named

from .tables import decomposition_context

_REWRITTEN = (torch.Tensor.__getitem__, torch._assert)

DynamicShapes = Named | tuple[object, ...] | list[object] | None


class ExportInputs:
    """The example arguments of a function as torch.export takes them, with torch's errors."""

    def __init__(
        self,
        function: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        dynamic_shapes: DynamicShapes,
        deferred: bool,
    ) -> None:
        from torch._export.non_strict_utils import make_fake_inputs
        from torch._export.utils import _bind_signature_to_inputs
        from torch.export._trace import _get_forward_arg_names, _process_export_inputs

        self._owner = owner = torch.nn.Module()
        owner.forward = function
        args, kwargs, self.in_spec, self._shapes, self._verify = _process_export_inputs(
            owner, args, kwargs, dynamic_shapes
        )
        self.examples = args, kwargs
        self._apart = args, kwargs = apart(self.examples)
        self.mode, *fakes, self._equalities, self._signature, _ = make_fake_inputs(
            owner, args, kwargs, self._shapes, deferred
        )
        self.fakes = tuple(fakes)
        self.argument_names = _get_forward_arg_names(owner, args, kwargs)
        paths = _pytree.tree_leaves_with_path(_bind_signature_to_inputs(owner, args, kwargs))
        self.names = ["_".join(map(_key_name, path)).lower() for path, _ in paths]

    @contextlib.contextmanager
    def setting(self) -> Iterator[None]:
        from torch.export._trace import DEFAULT_EXPORT_DYNAMO_CONFIG

        config = dataclasses.asdict(DEFAULT_EXPORT_DYNAMO_CONFIG) | {"do_not_emit_runtime_asserts": False}
        context = torch._guards.TracingContext(self.mode)
        with torch._guards.tracing(context), torch._dynamo.config.patch(config), decomposition_context(exporting=True):
            yield

    def program(
        self,
        module: GraphModule,
        signature: ExportGraphSignature,
        state: Named,
        constants: Named,
        calls: list[ModuleCallEntry],
    ) -> ExportedProgram:
        """Without generated code or a verifier's pass, each of which costs as much as the trace."""
        from torch._export.verifier import TrainingIRVerifier
        from torch.export.exported_program import _convert_guards_to_code

        program = ExportedProgram.__new__(ExportedProgram)
        program._range_constraints = self._ranges(module, signature)
        program._graph_module, program._graph_signature, program._module_call_graph = module, signature, calls
        program._state_dict, program._constants, program._example_inputs = state, constants, self.examples
        program._verifiers, program._guards_code = (
            [TrainingIRVerifier],
            _convert_guards_to_code(module) if self._shapes else [],
        )
        return program

    def _ranges(self, module: GraphModule, signature: ExportGraphSignature) -> Any:
        from torch._export.non_strict_utils import produce_guards_and_solve_constraints
        from torch.export._trace import _get_inline_constraints, _get_range_constraints

        if self._shapes:
            produce_guards_and_solve_constraints(self.mode, module, self._shapes, self._equalities, self._signature)
        graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
        inline = _get_inline_constraints(self.mode)  # Those of a second call's trace are among them.
        bound = {
            symbol
            for graph in graphs
            if inline
            for node in graph.nodes
            for symbol in node.meta.get("unbacked_bindings") or ()
        }
        module.meta["inline_constraints"] = {symbol: bounds for symbol, bounds in inline.items() if symbol in bound}
        traced: Any = types.SimpleNamespace(aten=types.SimpleNamespace(gm=module, sig=signature), fake_mode=self.mode)
        return _get_range_constraints(self._owner, traced, self._apart[0], self._apart[1], self._shapes)

    def verify_additional(self, program: ExportedProgram) -> None:
        self._verify(program)


def apart(examples: object) -> Any:
    """A tensor object of its own for each leaf. torch gives one input to each, and marks it as dynamic in place."""

    def alias(tensor: torch.Tensor) -> torch.Tensor:
        if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) or tensor.layout is not torch.strided:
            return tensor
        with torch._C.DisableTorchFunction(), torch.enable_grad():
            made = tensor.detach().requires_grad_(tensor.requires_grad)
            return made if tensor.is_leaf else torch._C._functions.DelayedError("", 1)(made)  # type: ignore[attr-defined]

    return _pytree.tree_map_only(torch.Tensor, alias, examples)


def _key_name(key: object) -> str:
    return re.sub(
        r"\W",
        "_",
        str(next(getattr(key, name) for name in ("key", "idx", "name") if hasattr(key, name))),
        flags=re.ASCII,
    )


def is_dim_spec(dynamic_shapes: object) -> bool:
    """Newer versions also take a `ShapesSpec`, whose sizes have no examples."""
    return not type(dynamic_shapes).__module__.startswith("torch.fx.experimental")


def is_about_dynamic_shapes(error: BaseException) -> bool:
    from torch._dynamo.exc import UserError

    return isinstance(error, UserError | ConstraintViolationError)


def is_same_generator(a: torch.Generator, b: torch.Generator) -> bool:
    """An op is given a new Python object for it."""
    return a._cdata == b._cdata  # type: ignore[attr-defined]


def input_name(graph: Graph, name: str) -> str:
    """Unlike FX, torch.export lets an argument be called `input`. The name is taken from here on."""
    used = graph._graph_namespace._used_names
    name = graph._graph_namespace.create_name(name, None) if name in used else name
    used.add(name)
    return name


def argument_spec(node: object) -> Any:
    from torch.export.graph_signature import TensorArgument, _make_argument_spec

    is_tensor = isinstance(node, torch.fx.Node) and isinstance(node.meta["val"], torch.Tensor)
    return TensorArgument(node.name) if is_tensor else _make_argument_spec(node, ())  # type: ignore[attr-defined]


def non_persistent_buffers(module: torch.nn.Module) -> set[str]:
    from torch.export._trace import _get_non_persistent_buffers

    return _get_non_persistent_buffers(module)


def insert_runtime_assertions(module: GraphModule, shape_env: ShapeEnv) -> None:
    """For the sizes that depend on the data, and what `torch._check` has said of them."""
    from torch._export.passes._node_metadata_hook import _node_metadata_hook, _set_node_metadata_hook
    from torch.export._trace import _replace_unbacked_bindings
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
    from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts

    if shape_env.deferred_runtime_asserts or any(map(free_unbacked_symbols, shape_env.var_to_range)):
        with _set_node_metadata_hook(module, functools.partial(_node_metadata_hook, metadata={})):
            insert_deferred_runtime_asserts(module, shape_env, "exported program", export=True)
        _replace_unbacked_bindings(module)


def as_export_calls(
    function: Callable[..., object], args: Sequence[object], kwargs: Kwargs
) -> tuple[Function, Sequence[object], Mapping[str, object]]:
    """torch.export makes collectives functional, and indexes by a symbol without fixing it."""
    if function not in _REWRITTEN and not (getattr(function, "__module__", "") or "").startswith("torch.distributed"):
        return function, args, kwargs
    from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler

    return _NonStrictTorchFunctionHandler()._override(function, args, dict(kwargs))


def tensor_from_ops() -> Callable[..., torch.Tensor]:
    return torch._refs.tensor


def symbolic_builtins() -> contextlib.AbstractContextManager[object]:
    """As under torch.export, `max`, `min` and `math.pow` take tensors and symbols without a branch."""
    from torch._export.non_strict_utils import _override_builtin_ops

    return _override_builtin_ops()


@contextlib.contextmanager
def data_dependent_errors(shape_env: ShapeEnv | None, note: Callable[[Exception], object]) -> Iterator[None]:
    """`note` is given the error for each branch on a number that depends on the data."""
    if shape_env is None:
        yield
        return
    make = shape_env._make_data_dependent_error

    def noted(*args: object, **kwargs: Any) -> Exception:
        note(error := make(*args, **kwargs))
        return error

    vars(shape_env)["_make_data_dependent_error"] = noted
    try:
        yield
    finally:
        del vars(shape_env)["_make_data_dependent_error"]


class Branch(NamedTuple):
    holds: sympy.Basic  # The condition, or else its negation.
    code: types.CodeType
    is_taken: bool


@contextlib.contextmanager
def conditions_of_trace(
    shape_env: ShapeEnv | None, on_branch: Callable[[Branch], object]
) -> Iterator[list[sympy.Basic]]:
    """Afterwards the list holds what the body has assumed of the sizes, unless an outer tracer answers for that.

    It differs from the environment's guards in two ways. torch takes every size for 2 or more, and so leaves no guard
    for a model's own `if n > 1`. And it leaves one for a convolution's choice of kernel, which is no part of a graph.
    `on_branch` is told of each condition that code outside torch branches on.
    """
    conditions: list[sympy.Basic] = []
    if shape_env is None or torch._guards.TracingContext.try_get() is not None:
        yield conditions
        return
    evaluate, count, asks_for_zero = shape_env.evaluate_sym_node, len(shape_env.guards), False

    def observed(node: Any, *args: Any, **kwargs: Any) -> object:
        nonlocal asks_for_zero
        frame = inspect.currentframe()
        while frame is not None and frame.f_globals.get("__name__", "").startswith((__name__, "torch.fx.experimental")):
            frame = frame.f_back
        if frame is None or not isinstance(node.hint, bool):
            return evaluate(node, *args, **kwargs)
        asker = frame.f_globals.get("__name__"), frame.f_code.co_name
        if asker == ("torch._subclasses.fake_impls", "conv") and not (node.hint and isinstance(node.expr, sympy.Eq)):
            return node.hint
        if frame.f_code is torch.SymBool.__bool__.__code__ and (caller := _outside_torch(frame.f_back)):
            condition = node.expr if node.hint else sympy.Not(node.expr)
            on_branch(Branch(condition, caller.f_code, node.hint))
            # A size is a positive symbol, so that a comparison with 0 has its answer before anyone can see it.
            asks_for_zero |= condition is sympy.true
            if not _holds_from_one(shape_env, condition):
                conditions.append(condition)
        return evaluate(node, *args, **kwargs)

    vars(shape_env)["evaluate_sym_node"] = observed
    try:
        yield conditions
    finally:
        del vars(shape_env)["evaluate_sym_node"]
    conditions += (guard.expr for guard in shape_env.guards[count:])
    if asks_for_zero:
        conditions += (sympy.Ge(size, sympy.Integer(1), evaluate=False) for size in shape_env.backed_var_to_val)


def _outside_torch(frame: types.FrameType | None) -> types.FrameType | None:
    if frame is not None and frame.f_code is torch.SymInt.__bool__.__code__:
        frame = frame.f_back
    is_outside = frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "refunc")
    return frame if is_outside else None


def _holds_from_one(shape_env: ShapeEnv, condition: sympy.Basic) -> bool:
    ranges = {symbol: shape_env.var_to_range[symbol] for symbol in condition.free_symbols}
    for symbol, bounds in ranges.items():
        if symbol.is_integer and bounds.lower == 2:
            ranges[symbol] = ValueRanges(1, bounds.upper)
    return bound_sympy(condition, ranges).lower is sympy.true
