"""torch's higher-order ops, and its wrappers for custom ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils import _pytree as pytree

from refunc._torch.operators import Kwargs

from .tensors import bare, storage_id

_T = TypeVar("_T")
_WRITTEN_BY_KERNEL: dict[object, list[str]] = {}


def has_side_effect(op: OpOverload | HigherOrderOperator) -> bool:
    from torch._higher_order_ops.effects import has_effects

    return bool(has_effects(op))


def auto_functionalizer(op: OpOverload) -> HigherOrderOperator | None:
    from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, can_auto_functionalize

    return auto_functionalized_v2 if can_auto_functionalize(op) else None


def higher_order(name: str) -> HigherOrderOperator:
    import torch._higher_order_ops.wrap

    return getattr(torch.ops.higher_order, name)


def add_tracepoint(graph: torch.fx.Graph, values: Sequence[torch.fx.Node]) -> torch.fx.Node:
    """A call that only reads the values. It is the op with which torch marks a module's call while it traces."""
    from torch._export.wrappers import _export_tracepoint

    node = graph.call_function(_export_tracepoint, tuple(values))
    node.meta["val"] = None
    return node


def is_tracepoint(node: torch.fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == "_export_tracepoint"


def indexes_for_attention(flat_apply: torch.fx.Node) -> bool:
    """Whether it is `aten.index` with a backward of its own, as for `bias[key]` in a score or mask function."""
    return flat_apply.args[2:3] == ("torch._dynamo._trace_wrapped_higher_order_op.ModIndex",)


def written_by_kernel(op: Any, call: Kwargs) -> list[str]:
    """The parameters that a user's kernel stores through. All tensors, if that cannot be told."""
    if op.name() != "triton_kernel_wrapper_mutation":
        from torch._higher_order_ops.user_kernel_hop import get_user_kernel_hop_info  # type: ignore[import-not-found]

        return get_user_kernel_hop_info(op).get_mutated_tensors(call, dict(call["kwargs"]))
    from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors, kernel_side_table

    index, constants, kwargs = call["kernel_idx"], call["constant_args_idx"], dict(call["kwargs"])
    kinds = {name: value.dtype if isinstance(value, torch.Tensor) else value for name, value in kwargs.items()}
    key = kernel_side_table.get_kernel(index), constants, repr((kinds, call["tma_descriptor_metadata"]))
    if key not in _WRITTEN_BY_KERNEL:  # The answer costs a compilation.
        _WRITTEN_BY_KERNEL[key] = get_mutated_tensors(index, constants, kwargs, call["tma_descriptor_metadata"])
    return _WRITTEN_BY_KERNEL[key]


def is_base_hop(op: HigherOrderOperator) -> bool:
    """Whether it runs its one subgraph on its other arguments, as `BaseHOP` has it."""
    from torch._higher_order_ops.base_hop import BaseHOP

    kernel = "_call_CompositeExplicitAutograd"
    return isinstance(op, BaseHOP) and getattr(type(op), kernel) is getattr(BaseHOP, kernel)


def has_functionalization_rule(op: HigherOrderOperator) -> bool:
    return torch._C.DispatchKey.Functionalize in op.py_kernels


def leaves_arguments_alone(op: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether, by its functionalization rule, this call on fake tensors neither writes an argument nor returns one."""
    from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

    def storages(tree: object) -> set[int]:
        return {storage_id(bare(leaf)) for leaf in pytree.tree_leaves(tree) if torch.is_tensor(leaf)}

    with FunctionalTensorMode(_allow_token_discovery=True):
        given = pytree.tree_map_only(torch.Tensor, FunctionalTensor.to_functional, (args, kwargs))
        results = op(*given[0], **given[1])
    tensors = [leaf.elem for leaf in pytree.tree_leaves(given) if isinstance(leaf, FunctionalTensor)]
    written = any(map(torch._functionalize_has_data_mutation, tensors))  # type: ignore[attr-defined]
    return not written and storages(results).isdisjoint(storages(given))


def is_triton_op(op: OpOverload) -> bool:
    """Whether it is a `triton_op`, which torch's functionalization can replace by the kernels that it launches."""
    from torch._library.simple_registry import singleton
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    return singleton.find(op.name()).torch_dispatch_rules.find(FunctionalTensorMode) is not None


def written_by_leaf_function(args: Sequence[object]) -> list[int]:
    """Positions in the arguments of `invoke_leaf_function`. The fourth lists them, counting from the fifth."""
    return sorted(4 + int(index) for index in str(args[3]).split(",") if index)


class CallSchema(NamedTuple):
    names: list[str]
    written: list[str]
    defaults: dict[str, str]
    handle: Any  # What `auto_functionalized_v2` takes as `_op_schema`.


def schema_of_call(op: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> CallSchema:
    """A higher-order op has a schema for each call."""
    from torch._higher_order_ops.auto_functionalize import SchemaHolder

    with torch._guards.tracing(None):  # Or it would take the fake mode of a compilation that is under way.
        schema = op.gen_schema(*args, **kwargs)
    names = [argument.name for argument in schema.arguments]
    written = [argument.name for argument in schema.arguments if argument.is_write]
    defaults = {argument.name: argument.default_value for argument in schema.arguments if argument.kwarg_only}
    return CallSchema(names, written, defaults, pytree.tree_structure(SchemaHolder(schema)))


def dirty_results(node: torch.fx.Node) -> list[int]:
    """The results of a custom autograd.Function that its forward marked as inputs that it wrote."""
    marked = node.kwargs.get("dirty_idx", ())
    return [index for index in marked if isinstance(index, int)] if isinstance(marked, Sequence) else []


def without_writes(kwargs: Mapping[str, _T]) -> dict[str, _T]:
    """The keywords of a higher-order op, less those that say which operands it writes."""
    return {name: value for name, value in kwargs.items() if name not in ("mutated_arg_indices", "dirty_idx")}


def with_more_results(kwargs: Kwargs, added: Sequence[int]) -> dict[str, object]:
    """The keywords of a custom autograd.Function that also has these results, which have no gradient."""
    return {**kwargs, "non_differentiable_idx": [*kwargs["non_differentiable_idx"], *added]}


def kept_on_ctx(node: torch.fx.Node, saved: Sequence[_T]) -> list[_T]:
    """What a custom autograd.Function saves other than by `save_for_backward`."""
    checked = node.kwargs["saved_for_backward_idx"]
    return [value for index, value in enumerate(saved) if not (isinstance(checked, Sequence) and index in checked)]
