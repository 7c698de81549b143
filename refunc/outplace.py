"""The functional form of one write.

The form is the op's twin: the overload with the same stem and arguments that writes nothing. It is
found from the schemas. Rules cover only the ops that have no twin, or whose twin misleads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import _torch, effects, emit
from ._torch import OpOverload
from .errors import Unsupported
from .layout import Layout, leaves, same_shape
from .stage import Stage, Value

aten = torch.ops.aten
Named = dict[str, Any]
_OPTIONS = ("dtype", "layout", "device", "pin_memory")
_FILLS = {aten.copy_, aten.fill_, aten.zero_, aten._foreach_zero_, aten._foreach_copy_, torch.ops.prims.copy_to}
# They change autograd or allocator state, which no value can stand for.
_STATEFUL = ("requires_grad_", "retain_grad", "set_data", "record_stream", "resize_storage_bytes_")
_PLAIN_OUT = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.cat, aten.stack, aten.cumsum, aten.index_select}


class Outcome(NamedTuple):
    written: Named  # The new value of each written argument.
    results: list[Any]  # What the op returns; None where that is a written argument.


Rule = Callable[[Stage, OpOverload, Named], Outcome]
_RULES: dict[Any, Rule] = {}


def compute(stage: Stage, op: OpOverload, named: Named) -> Outcome:
    """Stage the values that the call would leave behind."""
    return _rule_for(op)(stage, op, named)


@functools.cache
def _rule_for(op: OpOverload) -> Rule:
    rule = _RULES.get(op) or (None if effects.signature(op).outs else _RULES.get(op.overloadpacket))
    if rule is not None:
        return rule
    if op.overloadpacket.__name__ not in _STATEFUL:
        if op.namespace == "aten" and twin_of(op):
            return _by_twin
        if _torch.auto_functionalizer(op):
            return _by_auto_functionalizing
    return _refuse


def _refuse(stage: Stage, op: OpOverload, named: Named) -> Outcome:
    raise Unsupported(f"{op} has no functional form. Give a decomposition for it in the table.")


def needs_expansion(op: OpOverload) -> bool:
    """Whether the op is better replaced by the ops that it calls."""
    if not _torch.is_composite(op) or effects.signature(op).metadata or op.overloadpacket.__name__ in _STATEFUL:
        return False
    twin = twin_of(op) if _rule_for(op) is _by_twin else None
    if twin is None:
        return _rule_for(op) in (_refuse, _by_auto_functionalizing)
    # A composite twin may draw in another order, return its argument, or compute in another dtype.
    return (
        effects.is_random(op)
        or torch.Tag.maybe_aliasing_or_mutating in twin.op.tags
        or op.overloadpacket is aten.instance_norm
    )


@functools.cache
def overwritten_names(op: OpOverload) -> tuple[str, ...]:
    """The written arguments whose old values do not matter."""
    spec = effects.signature(op)
    if op.namespace not in ("aten", "prims"):
        return ()
    sampler = effects.is_random(op) and spec.written == ("self",) and "inplace" not in spec.names
    return spec.written if op.overloadpacket in _FILLS or (sampler and "rrelu" not in op.name()) else spec.outs


class Twin(NamedTuple):
    op: OpOverload
    # For each parameter: its name, that of the writing op's argument, and whether it is keyword-only.
    parameters: tuple[tuple[str, str, bool], ...]
    defaults: Named  # The writing op's defaults, where the twin's differ.
    options: tuple[str, ...]  # Tensor options that the twin takes in place of `out`.


@functools.cache
def twin_of(op: OpOverload) -> Twin | None:
    name = op.overloadpacket.__name__
    stem = f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
    packets = [getattr(aten, each) for each in (stem, f"{stem}_functional") if hasattr(aten, each)]
    candidates = [
        each for packet in packets for each in _torch.overloads(packet) if not effects.signature(each).written
    ]
    own = [argument for argument in _torch.schema(op).arguments if not argument.is_out]
    for match in (_by_names, _by_positions):
        for candidate in candidates:
            theirs = _torch.schema(candidate).arguments
            options = tuple(a.name for a in theirs if a.name in _OPTIONS and all(a.name != b.name for b in own))
            pairs = match(own, [a for a in theirs if a.name not in options])
            if pairs is not None:
                defaults = {
                    mine.name: mine.default_value
                    for mine, other in pairs
                    if mine.has_default_value()
                    and not (other.has_default_value() and other.default_value == mine.default_value)
                }
                parameters = tuple((other.name, mine.name, other.kwarg_only) for mine, other in pairs)
                return Twin(candidate, parameters, defaults, options)
    return None


def _by_names(own: list[Any], theirs: list[Any]) -> list[tuple[Any, Any]] | None:
    mine = {argument.name: argument for argument in own}
    if mine.keys() != {argument.name for argument in theirs}:
        return None
    return _by_positions([mine[argument.name] for argument in theirs], theirs)


def _by_positions(own: list[Any], theirs: list[Any]) -> list[tuple[Any, Any]] | None:
    alike = [str(a.real_type) for a in own] == [str(a.real_type) for a in theirs]
    return list(zip(own, theirs)) if alike else None


def _twin_arguments(twin: Twin, named: Named) -> tuple[list[Any], Named]:
    given = twin.defaults | named if twin.defaults else named
    args: list[Any] = []
    kwargs: Named = {}
    for position, (name, source, keyword_only) in enumerate(twin.parameters):
        if source not in given:
            continue
        if keyword_only or position > len(args):
            kwargs[name] = given[source]
        else:
            args.append(given[source])
    return args, kwargs


def _by_twin(stage: Stage, op: OpOverload, named: Named) -> Outcome:
    spec = effects.signature(op)
    twin = twin_of(op)
    assert twin is not None
    target = named[spec.written[0]]
    if effects.is_random(op) and type(target) is Value and not spec.outs:  # Draws follow the target's layout.
        named = named | {spec.written[0]: emit.restride(stage, target, target.info.dense)}
    args, kwargs = _twin_arguments(twin, named)
    if spec.outs and type(target) is Value:
        kwargs |= _options_of_out(stage, twin, args, kwargs, target.info)
    if spec.hidden and effects.call_writes(twin.op, args, kwargs):
        inner = compute(stage, twin.op, effects.by_name(twin.op, args, kwargs))
        return Outcome(dict(zip(spec.outs, inner.results)) | inner.written, [None] * len(spec.outs))
    call = stage.infer(twin.op, *args, **kwargs)
    call.live = effects.is_random(op)
    # The twin returns the op's results, then the written arguments that are not among them.
    slots = [*spec.returns, *(name for name in spec.written if name not in spec.returns)]
    values = [call] if len(slots) == 1 else [stage.item(call, index) for index in range(len(slots))]
    written = {name: _unpacked(stage, value) for name, value in zip(slots, values) if name}
    for name, value in written.items():
        _flag_doubtful_strides(op, call, value, named[name])
    return Outcome(written, [None if name else value for name, value in zip(spec.returns, values)])


def _unpacked(stage: Stage, value: Value) -> Any:
    return value if type(value.info) is Layout else [stage.item(value, i) for i in range(len(value.info))]


def _options_of_out(stage: Stage, twin: Twin, args: list[Any], kwargs: Named, out: Layout) -> Named:
    """Factories take their dtype from `out`, and reductions accumulate in it."""
    if twin.options:
        return {name: getattr(out, name) for name in ("dtype", "device") if name in twin.options}
    open_dtype = (
        "dtype" in effects.signature(twin.op).names and effects.by_name(twin.op, args, kwargs).get("dtype") is None
    )
    if open_dtype and len(args) <= effects.signature(twin.op).names.index("dtype"):
        source = next(iter(leaves(args, Value)), None)
        if (
            source is not None
            and source.info.dtype != out.dtype
            and source.info.dtype.is_complex <= out.dtype.is_complex
        ):
            return {"dtype": out.dtype}
    return {}


def _flag_doubtful_strides(op: OpOverload, call: Value, value: Any, target: Any) -> None:
    """Fake strides are wrong for some ops, so trust them only where no kernel could choose otherwise."""
    if isinstance(value, list):
        for each, its_target in zip(value, target):
            each.unsure = its_target.unsure or not its_target.info.same_strides(each.info)
        return
    info = value.info
    if len(info.long_dims) < 2 or not same_shape(info.size, target.info.size):
        return
    if info.is_contiguous and _is_plain(op, call.target) and all(_is_packed(each) for each in call.inputs):
        return
    operands = [each for each in call.inputs if type(each.info) is Layout]
    pointwise = torch.Tag.pointwise in call.target.tags
    in_place = not effects.signature(op).outs
    if in_place and pointwise:
        trusted = (
            not target.unsure and target.info.order == info.order and len(target.info.long_dims) == len(info.long_dims)
        )
        trusted = trusted and (target.info.is_dense or 0 not in target.info.example.stride)
    elif pointwise:
        alike = (each.info.order == info.order or len(each.info.long_dims) < 2 for each in operands)
        trusted = all(alike) and not any(each.unsure for each in operands)
    else:
        trusted = not operands
    value.unsure = not trusted


@functools.cache
def _is_plain(op: OpOverload, twin: OpOverload) -> bool:
    """Whether contiguous operands give a contiguous result, on fake and real tensors alike."""
    tagged = torch.Tag.pointwise in twin.tags or torch.Tag.reduction in twin.tags
    return tagged or not effects.signature(op).outs or twin.overloadpacket in _PLAIN_OUT


def _is_packed(value: Value) -> bool:
    return type(value.info) is not Layout or (value.info.dense.is_contiguous and not value.unsure)


def _by_auto_functionalizing(stage: Stage, op: OpOverload, named: Named) -> Outcome:
    spec = effects.signature(op)
    kwargs = {name: value for name, value in (dict(spec.defaults) | named).items() if name not in spec.written}
    bases: list[Value] = []

    def place(prefix: str, target: Value | None) -> None:
        kwargs[f"{prefix}_base_index"] = None if target is None else len(bases)
        if target is not None:
            bases.append(target)

    is_list = {
        a.name: isinstance(named.get(a.name), list | tuple) or "List" in str(a.type)
        for a in _torch.schema(op).arguments
    }
    for name in spec.written:
        target = named.get(name)
        if is_list[name]:
            kwargs[f"_{name}_length"] = None if target is None else len(target)
            for index, each in enumerate(target or ()):
                place(f"_{name}_{index}", each)
        else:
            place(f"_{name}", target)
    if torch.Tag.out in op.tags:  # The wrapper makes the outputs itself.
        kwargs = {name: value for name, value in kwargs.items() if not name.endswith("_base_index")}
        for name in spec.written:
            kwargs |= {
                f"_{name}_{key}": getattr(named[name].info.dense, key) for key in ("size", "stride", "dtype", "device")
            }
        call = stage.infer(_torch.auto_functionalizer(op), op, **kwargs)
        values = [call] if len(spec.written) == 1 else _unpacked(stage, call)
        return Outcome(dict(zip(spec.written, values)), [None] * len(spec.returns))
    call = stage.infer(_torch.auto_functionalizer(op), op, **kwargs, _all_bases=bases)
    call.live = True
    updated = iter(stage.item(call, index) for index in range(len(call.info) - len(bases), len(call.info)))
    written = {
        name: [each and next(updated) for each in named[name]] if is_list[name] else next(updated)
        for name in spec.written
        if named.get(name) is not None
    }
    return Outcome(written, [None if name else stage.item(call, i) for i, name in enumerate(spec.returns)])


def _form_of(*ops: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _copied(stage: Stage, target: Value, source: Any) -> Value:
    if type(source) is not Value or type(source.info) is not Layout:
        return _filled(stage, target, source)
    if source.info.opaque is not None:
        raise Unsupported("Its source is not a dense tensor. Convert it with to_dense() first.")
    if source.info.rank > target.info.rank:
        source = emit.reshape(stage, source, source.info.size[source.info.rank - target.info.rank :])
    return emit.broadcast(stage, emit.cast(stage, source, target.info), target.info.size)


def _filled(stage: Stage, target: Value, number: Any) -> Value:
    return stage.infer(aten.fill.Scalar, target, number)


@_form_of(aten.copy_.default, torch.ops.prims.copy_to.default)
def _copy(stage: Stage, op: OpOverload, named: Named) -> Outcome:
    target, source = effects.signature(op).names[:2]
    return Outcome({target: _copied(stage, named[target], named[source])}, [None])


@_form_of(aten._foreach_copy_.default)
def _copy_each(stage: Stage, op: OpOverload, named: Named) -> Outcome:
    return Outcome({"self": [_copied(stage, *pair) for pair in zip(named["self"], named["src"])]}, [])


@_form_of(aten.zero_.default)
def _zero(stage: Stage, op: OpOverload, named: Named) -> Outcome:
    return Outcome({"self": _filled(stage, named["self"], 0)}, [None])


@_form_of(aten._foreach_zero_.default)
def _zero_each(stage: Stage, op: OpOverload, named: Named) -> Outcome:
    return Outcome({"self": [_filled(stage, target, 0) for target in named["self"]]}, [])


@_form_of(
    aten.bernoulli_.float, aten.bernoulli.float_out, aten.rand.out, aten.rand.generator_out,
    aten.randint.out, aten.randint.low_out, aten.randint.generator_out, aten.randint.low_generator_out,
)  # fmt: skip
def _in_memory_order(stage: Stage, op: OpOverload, named: Named) -> Outcome:
    """The write draws in the target's memory order, but its twin always fills a contiguous tensor."""
    name = effects.signature(op).written[0]
    target = named[name].info
    fits = same_shape([getattr(n, "info", n) for n in named.get("size", target.size)], target.size)
    order = target.order if (fits and name == "self") or (fits and "size" in named) else range(target.rank)
    ordered = named | {name: emit.permute(stage, named[name], order)}
    if fits and "size" in named:
        ordered["size"] = [named["size"][dim] for dim in order]
    if twin_of(op) is None:
        return _refuse(stage, op, named)
    value = _by_twin(stage, op, ordered).written[name]
    return Outcome({name: emit.permute(stage, value, emit.inverse_order(order)) if fits else value}, [None])


@_form_of(aten.fill_diagonal_.default)
def _fill_diagonal(stage: Stage, op: OpOverload, named: Named) -> Outcome:
    """By a mask, as the composite kernel fixes dynamic sizes and goes through as_strided."""
    target = named["self"]
    size = target.info.size

    def positions(dim: int) -> Value:
        counted = stage.infer(aten.arange.start_step, 0, size[dim], device=target.info.device)
        return emit.reshape(stage, counted, [size[dim]] + [1] * (len(size) - dim - 1))

    rows = positions(0)
    if named.get("wrap") and len(size) == 2:
        rows = stage.infer(aten.remainder.Scalar, rows, size[1] + 1)
    matches = (stage.infer(aten.eq.Tensor, rows, positions(dim)) for dim in range(1, len(size)))
    mask = functools.reduce(functools.partial(stage.infer, aten.logical_and.default), matches)
    return _by_twin(stage, aten.masked_fill_.Scalar, {"self": target, "mask": mask, "value": named["fill_value"]})


@_form_of(aten.bernoulli.out)
def _bernoulli_out(stage: Stage, op: OpOverload, named: Named) -> Outcome:
    out, chances = named["out"], named["self"]
    if not same_shape(out.info.size, chances.info.size):
        return _by_twin(stage, op, named)
    rest = {name: value for name, value in named.items() if name == "generator"}
    drawn = _by_twin(stage, aten.bernoulli_.Tensor, {"self": out, "p": chances, **rest})
    return Outcome({"out": drawn.written["self"]}, [None])


@_form_of(
    aten.batch_norm, aten.native_batch_norm, aten._native_batch_norm_legit, aten._batch_norm_impl_index,
    aten.cudnn_batch_norm, aten.miopen_batch_norm, aten.batch_norm_update_stats,
)  # fmt: skip
def _batch_norm(stage: Stage, op: OpOverload, named: Named) -> Outcome:
    mean, var = (named.get(name) for name in effects.STATISTICS)
    momentum = named.get("momentum", named.get("exponential_average_factor"))
    eps = named.get("eps", named.get("epsilon", 1e-5))
    operands = (named["input"], named.get("weight"), named.get("bias"), mean or var, var or mean)
    call = stage.infer(
        aten._native_batch_norm_legit_functional.default, *operands, named.get("training", True), momentum, eps
    )
    written = {name: stage.item(call, 3 + index) for index, name in enumerate(effects.STATISTICS)}
    count = len(effects.signature(op).returns)
    if op.overloadpacket not in (aten.batch_norm, aten.native_batch_norm, aten._native_batch_norm_legit):
        # These return more than the native kernel does. Without statistics they write nothing.
        call = stage.infer(
            op, *(None if name in effects.STATISTICS else named[name] for name in effects.signature(op).names)
        )
    return Outcome(written, [stage.item(call, index) for index in range(count)])
