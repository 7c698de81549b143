"""Every private torch API that refunc uses, so that a torch upgrade is checked in one place."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher as python_dispatcher
from torch._export.verifier import TrainingIRVerifier, Verifier
from torch._functorch import predispatch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "FunctionalTensor",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "TrainingIRVerifier",
    "Verifier",
    "python_dispatcher",
    "pytree",
]

_C: Any = torch._C
_Key = _C.DispatchKey
_COMPOSITE = _Key.CompositeImplicitAutograd
_AUTOGRAD_KEYS = functools.reduce(
    lambda keys, key: keys | _C.DispatchKeySet(key),
    (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.AutogradNestedTensor),
    _C.DispatchKeySet(_Key.ADInplaceOrView),
)
_DEFAULT_INCLUDED = _C.DispatchKeySet(_Key.BackendSelect) | _C.DispatchKeySet(_Key.ADInplaceOrView)
_DEFAULT_EXCLUDED = functools.reduce(
    lambda keys, name: keys | _C.DispatchKeySet(getattr(_Key, name)),
    [name for name in dir(_Key) if name.startswith("Autocast")],
    _C.DispatchKeySet(_Key.AutocastCPU),
)

# `map_arg` is annotated as if its function could return only what a node may hold.
map_nodes: Callable[[Any, Callable[[Node], Any]], Any] = map_arg

SET_GRAD_ENABLED = _C._set_grad_enabled
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
# The calls that enter (1) and leave (-1) a torch.func transform such as vmap.
TRANSFORM_NESTING = {
    getattr(home, name): 1 if "increment" in name else -1
    for home in (predispatch, _C._functorch)
    for name in dir(home)
    if name.endswith("crement_nesting")
}


# Operators


def schema(op: OpOverload) -> Any:
    return op._schema


def aten_op(target: object) -> OpOverload | None:
    """The dispatcher op behind a target, looking through ExecuTorch's edge wrappers."""
    if isinstance(target, OpOverload):
        return target
    inner = getattr(target, "_op", None)
    return inner if isinstance(inner, OpOverload) else None


def overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    """The overloads that the dispatcher knows, which leaves out TorchScript builtins."""
    ops = [getattr(packet, name) for name in packet.overloads()]
    return [op for op in ops if _C._dispatch_has_kernel(op.name())]


def has_kernel(op: OpOverload, key: str) -> bool:
    name = op.name()
    return bool(_C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key))


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether eager runs the op by calling other ops."""
    own_kernels = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return has_kernel(op, "CompositeImplicitAutograd") and not any(has_kernel(op, k) for k in own_kernels)


def can_decompose(op: OpOverload) -> bool:
    """Whether tracing replaces the op by others before any table is consulted."""
    return bool(_C._dispatch_has_kernel(op.name()) and op._can_decompose())


def is_preservable(op: OpOverload) -> bool:
    """Whether pre-dispatch tracing keeps this composite op whole, and so looks it up in a table."""
    from torch._export.utils import _is_preservable_cia_op

    return bool(_is_preservable_cia_op(op))


def run_composite(op: OpOverload, args: Any, kwargs: Any, *, symbolic: bool) -> Any:
    # Python stand-ins take symbolic sizes, but some alias differently from eager (dropout clones).
    if symbolic and torch.Tag.maybe_aliasing_or_mutating not in op.tags:
        result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:  # Which it is while run_decompositions preserves the op.
            return result
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def is_stock_entry(op: OpOverload, entry: Callable[..., Any]) -> bool:
    """Whether the entry is the one in torch's default export table."""
    if isinstance(entry, functools.partial):
        return getattr(entry.func, "__name__", "") == "_special_op_to_decompose_cia"
    return entry is op.py_kernels.get(_COMPOSITE) or entry is _core_table().get(op)


@functools.cache
def _core_table() -> dict[Any, Callable[..., Any]]:
    return torch._decomp._core_aten_decompositions_post_autograd()


def has_side_effect(op: OpOverload) -> bool:
    from torch._higher_order_ops.effects import has_effects

    return bool(has_effects(op))


def auto_functionalizer(op: OpOverload) -> HigherOrderOperator | None:
    from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, can_auto_functionalize

    return auto_functionalized_v2 if can_auto_functionalize(op) else None


def higher_order(name: str) -> Any:
    import torch._higher_order_ops.wrap

    return getattr(torch.ops.higher_order, name)


# Tensors


def storage_id(tensor: torch.Tensor) -> int:
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return int(tensor.untyped_storage()._cdata)


def has_data(tensor: torch.Tensor) -> bool:
    return not (
        tensor.is_meta or _C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)
    )


def set_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> torch.Tensor:
    if conj:
        _C._set_conj(tensor, True)
    if neg:
        _C._set_neg(tensor, True)
    return tensor


def fake_maker(mode: FakeTensorMode, device: torch.device) -> Callable[[torch.Tensor], FakeTensor]:
    """A function from a meta tensor to a fake one. It copies what the slow constructor sets up once."""
    model = FakeTensor(mode, torch.empty(0, device="meta"), device)

    def make(meta: torch.Tensor) -> FakeTensor:
        fake = torch.Tensor._make_subclass(
            FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=model.fake_device
        )
        _C._set_throw_on_mutable_data_ptr(fake)
        vars(fake).update(vars(model))
        return fake

    return make


def bare(tensor: torch.Tensor) -> torch.Tensor:
    """The fake tensor inside functionalization's wrapper."""
    return torch._from_functional_tensor(tensor.elem) if isinstance(tensor, FunctionalTensor) else tensor


def is_custom_backward(grad_fn: object) -> bool:
    return isinstance(grad_fn, torch.autograd.function.BackwardCFunction)


def active_fake_mode(values: Any) -> FakeTensorMode | None:
    return torch._guards.detect_fake_mode(values)


# Dispatcher state


@contextlib.contextmanager
def isolated(*, torch_functions: bool = False) -> Iterator[None]:
    """Hide the caller's tracing, autocast and inference modes, and restore them afterwards."""
    with (
        _disable_current_modes(),
        contextlib.nullcontext() if torch_functions else _C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.no_grad(),
        _C._ForceDispatchKeyGuard(_DEFAULT_INCLUDED, _DEFAULT_EXCLUDED),
    ):
        yield


def below_autograd() -> Any:
    """A context in which a dispatch mode sees composite ops whole."""
    return _C._ExcludeDispatchKeyGuard(_AUTOGRAD_KEYS)


def dispatch_keys_restorer() -> Callable[[], Any]:
    """Capture this thread's dispatch keys, as a factory of contexts that put them back."""
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return lambda: _C._ForceDispatchKeyGuard(included, excluded)


def tracing_before_dispatch() -> bool:
    return bool(torch._ops._len_torch_dispatch_stack_pre_dispatch())


def caller_is_autocasting() -> bool:
    """For use inside __torch_dispatch__, where autocast is masked."""
    with torch.overrides.enable_reentrant_dispatch():
        return bool(_C._is_any_autocast_enabled())


# Shape environments


@contextlib.contextmanager
def guards_rolled_back(shape_env: Any) -> Iterator[list[Any]]:
    """Undo the guards that the body adds. The list given holds their expressions afterwards."""
    facts = ("guards", "axioms", "replacements", "divisible")
    saved = {name: copy.copy(getattr(shape_env, name)) for name in facts}
    ranges = dict(shape_env.var_to_range)
    added: list[Any] = []
    try:
        yield added
    finally:
        added += [guard.expr for guard in shape_env.guards[len(saved["guards"]) :]]
        if added:
            vars(shape_env).update(saved)
            shape_env.var_to_range.update(ranges)
            shape_env.fake_tensor_cache.clear()
            shape_env._replacements_version_counter += 1
            shape_env._update_version_counter()
            # A cached answer would let the same guard pass unrecorded next time.
            for member in vars(type(shape_env)).values():
                getattr(member, "cache_clear", lambda: None)()


def rename_symbol(shape_env: Any, old: Any, new: Any) -> None:
    shape_env._rename_unbacked_to(old, new)


def example_values(shape_env: Any) -> dict[Any, Any]:
    return dict(shape_env.backed_var_to_val)


# Graphs and programs


def copy_graph(graph: Graph) -> Graph:
    """As deepcopy, which however renames a node called `input` and drops what Dynamo sets on nodes."""
    twin = Graph(tracer_cls=graph._tracer_cls, tracer_extras=graph._tracer_extras)
    twin._codegen = copy.deepcopy(graph._codegen)
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        args, kwargs = map_arg(node.args, copies.__getitem__), map_arg(node.kwargs, copies.__getitem__)
        made = copies[node] = add_node(twin, node.name, node.op, node.target, args, kwargs, node.type)
        made.meta.update(node.meta)
        if "custom" in node.meta:
            made.meta["custom"] = copy.copy(node.meta["custom"])
        vars(made).update(vars(node))
    return twin


def add_node(
    graph: Graph,
    name: str,
    op: str,
    target: Any,
    args: Any,
    kwargs: Any,
    annotation: Any = None,
    before: Node | None = None,
) -> Node:
    """`Graph.create_node` under exactly this name, without its costly scan of the arguments."""
    node = Node(graph, name, op, target, args, kwargs, annotation)
    for hook in getattr(graph.owning_module, "_create_node_hooks", ()):
        hook(node)
    graph._graph_namespace._used_names.add(name)
    graph._graph_namespace.associate_name_with_obj(name, node)
    (before or graph._root)._prepend(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


def unused_name(graph: Graph, target: Any) -> str:
    stem = target.overloadpacket.__name__ if isinstance(target, OpOverload) else graph._target_to_str(target)
    return graph._graph_namespace.create_name(stem, None)


def twin_module(module: GraphModule, graph: Graph) -> GraphModule:
    """A module like `module` around `graph`: it shares the weights, and is not compiled yet."""
    twin = type(module).__new__(type(module))
    type(twin).__name__ = type(module).__name__
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    adopt_graph(twin, graph)
    return twin


def adopt_graph(module: GraphModule, graph: Graph) -> None:
    """Set the graph without generating code."""
    vars(module)["_graph"] = graph
    graph.owning_module = module


def twin_container(module: torch.nn.Module) -> torch.nn.Module:
    """A copy of a plain module whose children can be replaced without touching the original."""
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    return twin


def child_modules(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def share_state(wrapper: torch.nn.Module, module: torch.nn.Module) -> None:
    """Give `wrapper` the very dictionaries of `module`, so that swapping a weight reaches both."""
    for name in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
        vars(wrapper)[name] = vars(module)[name]


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def notify_replaced(module: GraphModule, old: Node, new: Node, user: Node) -> None:
    hook: Any
    for hook in module._replace_hooks:
        hook(old=old, new=new.name, user=user)


def carry_guards(source: ExportedProgram, result: ExportedProgram) -> None:
    """Keep the input guards of a loaded program, which its shape environment no longer knows."""
    result._guards_code = list(source._guards_code)


def stock_aot_export_module(*args: Any, **kwargs: Any) -> Any:
    from torch._functorch.aot_autograd import aot_export_module

    return aot_export_module(*args, **kwargs)


def aot_backend(compiler: Callable[..., Any], decompositions: Any) -> Callable[..., Any]:
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def boxed(module: GraphModule, inputs: Any) -> Any:
        compiled = compiler(module, inputs)
        return compiled if getattr(compiled, "_boxed_call", False) else make_boxed_func(compiled)

    return aot_autograd(fw_compiler=boxed, decompositions=decompositions)
