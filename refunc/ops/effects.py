"""What one call writes, judged from its target and arguments alone."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc._torch import Kwargs, OpOverload
from refunc.errors import Unsupported, UnsupportedWriteError, refusal
from refunc.ir.modes import SWITCHES
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope, fetch
from refunc.ops import traits
from refunc.ops.higher_order.rule import Rule, Runs
from refunc.ops.higher_order.rules import rule_for
from refunc.ops.traits import HiddenWrite, Trait

aten = torch.ops.aten

_T = TypeVar("_T")


_UPDATING_OPERATORS = {
    getattr(operator, name)
    for name in (
        "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul",
        "iand", "ior", "ixor", "ilshift", "irshift", "setitem",
    )
}  # fmt: skip
_PURE_BUILTINS = {getattr, len, round, abs, min, max, int, float, bool, divmod, pow, slice, tuple, list}
_TRAINING_BY_DEFAULT: dict[object, bool] = {
    getattr(torch.nn.functional, name): name.startswith("dropout")
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
}


class Kind(enum.Enum):
    PURE = enum.auto()  # Writes nothing, though it may return a view.
    WRITER = enum.auto()  # An op that writes, at least for some arguments.
    HIGHER_ORDER = enum.auto()  # Does what its subgraphs do.
    TRACEABLE = enum.auto()  # Part of torch; running it on fake tensors shows what it does.
    UNKNOWN = enum.auto()


class Traceable(functools.partial):
    """A function of the caller's that may be run on fake tensors, to see what it does."""


class Signature(NamedTuple):
    names: tuple[str, ...]
    defaults: Kwargs
    written: tuple[str, ...]  # By the schema, with `out` arguments first.
    outs: tuple[str, ...]
    returns: tuple[str | None, ...]  # For each result, the written argument that it is.
    metadata: bool  # It changes which elements its argument shows, and no data.
    hidden: HiddenWrite | None
    hides_view: bool
    writes_first: bool  # And nothing else, like most in-place ops.
    random: bool


@functools.cache
def signature(op: OpOverload) -> Signature:
    schema = _torch.schema(op)
    written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    written.sort(key=lambda argument: not argument.is_out)

    def returned(result: torch.Argument) -> str | None:
        labels = result.alias_info.before_set if result.alias_info else set()
        return next((a.name for a in written if a.alias_info.before_set & labels), None)

    return Signature(
        names=tuple(a.name for a in schema.arguments),
        defaults={a.name: a.default_value for a in schema.arguments if a.has_default_value()},
        written=tuple(a.name for a in written),
        outs=tuple(a.name for a in written if a.is_out),
        returns=tuple(map(returned, schema.returns)),
        metadata=torch.Tag.inplace_view in op.tags or op.overloadpacket is aten.set_,
        hidden=traits.hidden_write(op),
        hides_view=traits.has(op, Trait.UNDECLARED_VIEW),
        writes_first=[a.name for a in written] == [a.name for a in schema.arguments[:1]] != [],
        random=torch.Tag.nondeterministic_seeded in op.tags,
    )


def by_name(op: OpOverload, args: Sequence[_T], kwargs: Mapping[str, _T]) -> dict[str, _T]:
    """The arguments that were given, under their names in the schema."""
    named = dict(zip(signature(op).names, args))
    named.update(kwargs)
    return named


def written_names(op: OpOverload, named: Mapping[str, object]) -> tuple[str, ...]:
    spec = signature(op)
    if not spec.hidden:
        return spec.written
    arguments, switch = spec.hidden
    declared = tuple(name for name in spec.written if name not in arguments)
    if switch is not None and not named.get(switch, spec.defaults.get(switch)):
        return declared
    return declared + tuple(name for name in arguments if named.get(name) is not None)


def call_writes(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether a functional graph may not hold this call."""
    spec = signature(op)
    return bool(spec.written or (spec.hidden and written_names(op, by_name(op, args, kwargs))))


def written_nodes(node: Node, op: OpOverload) -> list[Node]:
    if signature(op).writes_first and node.args:
        return leaves(node.args[0], Node)
    named = by_name(op, node.args, node.kwargs)
    return leaves([named.get(name) for name in written_names(op, named)], Node)


def may_return_view(scope: Scope, node: Node, op: OpOverload) -> bool:
    """For an op that hides a view: whether this call may return one, of a tensor that others can see."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node):
        return True
    if op.overloadpacket in (aten.dequantize, torch.ops.prims.device_put):  # Only if there is nothing to convert.
        given, result = scope.layout(source), scope.layout(node)
        return (given.dtype, given.device) == (result.dtype, result.device)
    made_by = source.args[0] if source.target is operator.getitem else source
    maker = _torch.aten_op(getattr(made_by, "target", None))
    is_new = maker and is_collective(maker) and not signature(maker).written and not signature(maker).hides_view
    return not (is_new and len(source.users) == 1)


@functools.cache
def writes_unseen_by_autograd(op: OpOverload) -> bool:
    """Gradients pass such a write as if it had not happened."""
    return op.namespace not in ("aten", "prims") and bool(signature(op).written) and not _torch.has_own_derivative(op)


def packet_of(node: Node) -> _torch.OpOverloadPacket | None:
    """The node's ATen op, or None if it is any other kind of call."""
    op = _torch.aten_op(node.target)
    return op.overloadpacket if op is not None and op.namespace == "aten" else None


def is_foreach(op: OpOverload) -> bool:
    return op.name().startswith("aten::_foreach_")


def is_collective(op: OpOverload) -> bool:
    return op.namespace in ("c10d", "_c10d_functional", "c10d_functional")


def check_sizes(scope: Scope, node: Node, op: OpOverload) -> None:
    """Refuse a call that resizes what it writes, though its fake kernel does not."""
    if "per_row_fake_quant" in signature(op).defaults:  # The fused observers.
        named = by_name(op, node.args, node.kwargs)
        if (
            named.get("per_row_fake_quant")
            and isinstance(seen := named["running_min"], Node)
            and scope.layout(seen).empty
        ):
            raise Unsupported(
                "It resizes its empty statistics on first use, which a functional graph cannot do for its caller. "
                "Call the model once before tracing it."
            )


def is_random(op: OpOverload, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None) -> bool:
    """Whether the call advances the generator. Without arguments, whether any call of the op may."""
    if not (signature(op).random and (args or kwargs)):
        return signature(op).random
    named = {**signature(op).defaults, **by_name(op, args, kwargs or {})}
    is_off = any(_is_zero(named.get(switch)) for switch in ("dropout_p", "dropout", "train", "training"))
    return not (is_off or is_inactive_dropout(op, args, kwargs or {}))


def is_inactive_dropout(target: object, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether this call of an op, or of a function of torch's, is a dropout that returns its argument."""
    if target not in _TRAINING_BY_DEFAULT and not traits.has(target, Trait.DROPOUT):
        return False
    named = {"training": _TRAINING_BY_DEFAULT.get(target), **dict(zip(("input", "p", "train"), args)), **kwargs}
    return _is_zero(named.get("p")) or _is_zero(named.get("train", named["training"]))


def _is_zero(number: object) -> bool:
    return isinstance(number, int | float) and number == 0


def is_transform(target: object) -> bool:
    return _torch.is_transform(target)


def kind_of(node: Node) -> Kind:
    if node.op == "call_function":
        kind = _kind_of_function(node.target)
        rule = rule_for(node.target) if kind is Kind.HIGHER_ORDER else None
        return Kind.UNKNOWN if rule and _is_opaque(rule, node) else kind
    if node.op == "call_method":
        if node.target in ("item", "tolist"):
            return Kind.PURE
        return Kind.TRACEABLE if node.target not in ("numpy", "apply_", "map_", "map2_") else Kind.UNKNOWN
    if node.op == "call_module":
        return _kind_of_module(attribute_of(node))
    return Kind.PURE


def attribute_of(node: Node) -> torch.nn.Module:
    """The module that a node calls or fetches. A `get_attr` may give anything else too."""
    assert node.graph.owning_module is not None
    return fetch(node.graph.owning_module, str(node.target))


def is_subgraph(node: Node) -> bool:
    return node.op == "get_attr" and isinstance(attribute_of(node), GraphModule)


def subgraph_references(node: Node) -> tuple[Node, ...]:
    return tuple(filter(is_subgraph, node.all_input_nodes))


def _is_opaque(rule: Rule, node: Node) -> bool:
    """Whether this call of a higher-order op runs code that its rule does not speak for."""
    if rule.wraps is not None:
        wrapped = node.args[rule.wraps]
        op, inner = _torch.aten_op(wrapped), rule_for(wrapped)
        return call_writes(op, node.args[rule.wraps + 1 :], node.kwargs) if op else inner is None or inner.opaque
    if rule.opaque:
        return rule.returns is None or rule.returns(node) is None
    return rule.runs not in (Runs.UNKNOWN, Runs.SEALED) and not subgraph_references(node)


@functools.lru_cache(maxsize=1 << 12)
def _kind_of_function(target: object) -> Kind:
    if (op := _torch.aten_op(target)) is not None:
        if signature(op).written or signature(op).hidden:
            return Kind.WRITER
        return Kind.TRACEABLE if op.namespace != "aten" and _torch.is_composite(op) else Kind.PURE
    if isinstance(target, _torch.HigherOrderOperator):
        return Kind.HIGHER_ORDER
    if isinstance(target, _torch.OpOverloadPacket | Traceable) or target in _UPDATING_OPERATORS:
        return Kind.TRACEABLE
    module = _torch.home_of(target)
    return (
        Kind.PURE if _is_pure(target, module) else Kind.TRACEABLE if module.split(".")[0] == "torch" else Kind.UNKNOWN
    )


def _is_pure(function: object, module: str) -> bool:
    if function in _PURE_BUILTINS or function in SWITCHES or _torch.is_size_arithmetic(function):
        return True
    if module in ("_operator", "math"):
        return function not in (operator.delitem, getattr(operator, "call", None))
    return is_transform(function) or module == "executorch.exir.memory"  # That holds allocation markers.


def _kind_of_module(module: torch.nn.Module) -> Kind:
    if _torch.only_checks_inputs(module):
        return Kind.PURE
    for part in module.modules():
        if isinstance(part, GraphModule):
            if any(kind_of(node) is Kind.UNKNOWN for node in part.graph.nodes):
                return Kind.UNKNOWN
        elif not type(part).__module__.startswith("torch.") or _torch.has_hooks(part):
            return Kind.UNKNOWN
    return Kind.TRACEABLE


def called_name(node: Node) -> str:
    """The name of the method or function, or of the op with its overload."""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def looks_like_write(node: Node) -> bool:
    """For a Python-level call with no fake values to run it on: whether its spelling leaves a write possible."""
    if node.op == "call_module":
        return any(map(_module_looks_like_write, attribute_of(node).modules()))
    if isinstance(node.target, _torch.OpOverloadPacket):
        return any(_may_be_called(op, node) for op in _torch.overloads(node.target))
    if op := _torch.aten_op(node.target):
        return call_writes(op, node.args, node.kwargs)
    name = called_name(node)
    if node.op == "call_function" and not _torch.is_tensor_function(node.target):
        return True
    if name.startswith("__"):
        return getattr(operator, name, None) in _UPDATING_OPERATORS
    if _torch.home_of(node.target) == "torch" and isinstance(
        packet := getattr(aten, name, None), _torch.OpOverloadPacket
    ):
        if any(_may_be_called(op, node) for op in _torch.overloads(packet)):
            return True
    elif name in ("batch_norm", "instance_norm"):
        return _updates_statistics(node)
    return name.endswith("_") or any(node.kwargs.get(option) for option in ("out", "inplace", "max_norm"))


def _updates_statistics(norm: Node) -> bool:
    statistics = leaves([norm.args[1:3], norm.kwargs.get("running_mean")], Node)
    switches = (*norm.args[5:6], norm.kwargs.get("training"), norm.kwargs.get("use_input_stats"))
    return bool(statistics) and any(switches)


def _may_be_called(op: OpOverload, node: Node) -> bool:
    """Whether the overload writes, given the node's arguments."""
    outs = signature(op).outs
    return all(name in node.kwargs for name in outs) and call_writes(op, node.args, node.kwargs)


def _module_looks_like_write(module: torch.nn.Module) -> bool:
    if isinstance(module, GraphModule):
        return any(kind_of(node) is not Kind.PURE and looks_like_write(node) for node in module.graph.nodes)
    if not type(module).__module__.startswith("torch.nn.modules."):  # An observer, for one.
        return any(True for _ in module.buffers(recurse=False))
    tracking = module.training and getattr(module, "track_running_stats", False)
    return bool(tracking or getattr(module, "inplace", False) or getattr(module, "max_norm", None))


def unknown_effects(node: Node) -> UnsupportedWriteError:
    return refusal(
        node,
        "Its effects are unknown: refunc cannot see inside it, so it may write to its arguments or "
        "return a view. Trace through it, or register it with torch.library.custom_op.",
    )
