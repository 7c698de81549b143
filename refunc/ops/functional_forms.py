"""The functional form of one write.

It is the op's out-of-place variant, or for a custom op a wrapper. Rules cover only the ops that have no such
variant, or whose variant misleads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from refunc import _torch
from refunc._torch import Named, OpOverload
from refunc.errors import Unsupported
from refunc.ir import emit
from refunc.ir.draft import Draft
from refunc.ir.sizes import same_shape
from refunc.ir.value import Argument, Value
from refunc.ops import effects, traits
from refunc.ops.custom_ops import by_wrapping, can_wrap
from refunc.ops.known_results import known_result
from refunc.ops.out_of_place import Form, by_foreach_variant, by_variant, variant_arguments, variant_of
from refunc.ops.traits import Trait

aten = torch.ops.aten


Rule = Callable[[Draft, OpOverload, Named], Form]
_RULES: dict[object, Rule] = {}


def compute(draft: Draft, op: OpOverload, named: Named) -> Form:
    """Draft the values that the call would leave behind."""
    return _rule_for(op)(draft, op, named)


def has_form(op: OpOverload) -> bool:
    return _rule_for(op) is not _refuse


def no_form(op: OpOverload) -> Unsupported:
    return Unsupported(f"{op} has no functional form. Give a decomposition for it in the table.")


@functools.cache
def _rule_for(op: OpOverload) -> Rule:
    spec = effects.signature(op)
    rule = _RULES.get(op) or (None if spec.outs else _RULES.get(op.overloadpacket))
    if rule is not None:
        return rule
    if traits.has(op, Trait.NO_FUNCTIONAL_FORM) or not spec.written:
        return _refuse
    if op.namespace == "aten" and variant_of(op):
        return _by_writing_variant if spec.hidden else by_foreach_variant if effects.is_foreach(op) else by_variant
    return by_wrapping if can_wrap(op) else _refuse


def _by_writing_variant(draft: Draft, op: OpOverload, named: Named) -> Form:
    """The variant of a batch norm's `out` overload may still update the statistics."""
    variant, outs = variant_of(op), effects.signature(op).outs
    assert variant is not None
    args, kwargs = variant_arguments(variant, named)
    if not effects.call_writes(variant.op, args, kwargs):
        return by_variant(draft, op, named)
    inner = compute(draft, variant.op, effects.by_name(variant.op, args, kwargs))
    return Form(dict(zip(outs, inner.results)) | inner.written, [None] * len(outs))


def _refuse(draft: Draft, op: OpOverload, named: Named) -> Form:
    raise no_form(op)


def needs_expansion(op: OpOverload) -> bool:
    """Whether the op is better replaced by the ops that it calls."""
    if not _torch.is_composite(op) or effects.signature(op).metadata or traits.has(op, Trait.NO_FUNCTIONAL_FORM):
        return False
    variant = variant_of(op) if _rule_for(op) is by_variant else None
    if variant is None:
        return _rule_for(op) in (_refuse, by_wrapping)
    # A composite variant may sample in another order, return its argument, or compute in another dtype.
    return effects.is_random(op) or torch.Tag.maybe_aliasing_or_mutating in variant.op.tags


@functools.cache
def overwritten_names(op: OpOverload) -> tuple[str, ...]:
    """The written arguments whose old values do not matter."""
    spec = effects.signature(op)
    if op.namespace not in ("aten", "prims"):
        return ()
    sampler = effects.is_random(op) and spec.written == ("self",) and "inplace" not in spec.names
    return spec.written if traits.has(op, Trait.OVERWRITES) or (sampler and "rrelu" not in op.name()) else spec.outs


def _form_of(*ops: object) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _copied(draft: Draft, target: Value, source: Argument) -> Value:
    if type(source) is not Value or not source.is_tensor:
        return _filled(draft, target, source)
    if source.layout.opaque is not None:
        source = draft.call(aten._to_dense.default, (source,), {}, source.layout.fresh(source.layout.size))
    if source.layout.rank > target.layout.rank:
        source = emit.reshape(draft, source, source.layout.size[source.layout.rank - target.layout.rank :])
    return emit.broadcast(draft, emit.cast(draft, source, target.layout), target.layout.size)


def _filled(draft: Draft, target: Value, number: Argument) -> Value:
    return draft.infer(aten.fill.Scalar, target, number)


@_form_of(aten.copy_.default, torch.ops.prims.copy_to.default)
def _copy(draft: Draft, op: OpOverload, named: Named) -> Form:
    target, source = effects.signature(op).names[:2]
    return Form({target: _copied(draft, named[target], named[source])}, [None])


@_form_of(aten._foreach_copy_.default)
def _copy_each(draft: Draft, op: OpOverload, named: Named) -> Form:
    return Form({"self": [_copied(draft, *pair) for pair in zip(named["self"], named["src"])]}, [])


@_form_of(aten.zero_.default)
def _zero(draft: Draft, op: OpOverload, named: Named) -> Form:
    return Form({"self": _filled(draft, named["self"], 0)}, [None])


@_form_of(aten._foreach_zero_.default)
def _zero_each(draft: Draft, op: OpOverload, named: Named) -> Form:
    return Form({"self": [_filled(draft, target, 0) for target in named["self"]]}, [])


@_form_of(
    aten.bernoulli_.float, aten.bernoulli.float_out, aten.rand.out, aten.rand.generator_out,
    aten.randint.out, aten.randint.low_out, aten.randint.generator_out, aten.randint.low_generator_out,
)  # fmt: skip
def _in_memory_order(draft: Draft, op: OpOverload, named: Named) -> Form:
    """The write samples in the target's memory order, but its variant always fills a contiguous tensor."""
    name = effects.signature(op).written[0]
    target = named[name].info
    fits = same_shape([getattr(n, "info", n) for n in named.get("size", target.size)], target.size)
    order = target.order if fits and (name == "self" or "size" in named) else range(target.rank)
    ordered = named | {name: emit.permute(draft, named[name], order)}
    if fits and "size" in named:
        ordered["size"] = [named["size"][dim] for dim in order]
    if variant_of(op) is None:
        return _refuse(draft, op, named)
    value = by_variant(draft, op, ordered).written[name]
    return Form({name: emit.permute(draft, value, emit.inverse_order(order)) if fits else value}, [None])


@_form_of(aten.fill_diagonal_.default)
def _fill_diagonal(draft: Draft, op: OpOverload, named: Named) -> Form:
    """By a mask, as the composite kernel fixes dynamic sizes and goes through as_strided."""
    target = named["self"]
    size = target.layout.size

    def positions(dim: int) -> Value:
        counted = draft.infer(aten.arange.start_step, 0, size[dim], device=target.layout.device)
        return emit.reshape(draft, counted, [size[dim]] + [1] * (len(size) - dim - 1))

    rows = positions(0)
    if named.get("wrap") and len(size) == 2:
        rows = draft.infer(aten.remainder.Scalar, rows, size[1] + 1)
    matches = (draft.infer(aten.eq.Tensor, rows, positions(dim)) for dim in range(1, len(size)))
    mask = functools.reduce(functools.partial(draft.infer, aten.logical_and.default), matches)
    return by_variant(draft, aten.masked_fill_.Scalar, {"self": target, "mask": mask, "value": named["fill_value"]})


@_form_of(aten.bernoulli.out)
def _bernoulli_out(draft: Draft, op: OpOverload, named: Named) -> Form:
    out, chances = named["out"], named["self"]
    if not same_shape(out.layout.size, chances.layout.size):
        return by_variant(draft, op, named)
    rest = {name: value for name, value in named.items() if name == "generator"}
    sampled = by_variant(draft, aten.bernoulli_.Tensor, {"self": out, "p": chances, **rest})
    return Form({"out": sampled.written["self"]}, [None])


@_form_of(
    aten.batch_norm, aten.native_batch_norm, aten._native_batch_norm_legit, aten._batch_norm_impl_index,
    aten.cudnn_batch_norm, aten.miopen_batch_norm, aten.batch_norm_update_stats,
)  # fmt: skip
def _batch_norm(draft: Draft, op: OpOverload, named: Named) -> Form:
    mean, var = (named.get(name) for name in traits.STATISTICS)
    momentum = named.get("momentum", named.get("exponential_average_factor"))
    eps = named.get("eps", named.get("epsilon", 1e-5))
    operands = (named["input"], named.get("weight"), named.get("bias"), mean or var, var or mean)
    form = aten._native_batch_norm_legit_functional.default
    args = (*operands, named.get("training", True), momentum, eps)
    known = known_result(form, args, [operand.info for operand in operands if operand is not None])
    call = draft.call(form, args, {}, known.result) if known else draft.infer(form, *args)
    written = {name: draft.item(call, 3 + index) for index, name in enumerate(traits.STATISTICS)}
    count = len(effects.signature(op).returns)
    if op.overloadpacket not in (aten.batch_norm, aten.native_batch_norm, aten._native_batch_norm_legit):
        # These return more than the native kernel does. Without statistics they write nothing.
        call = draft.infer(
            op, *(None if name in traits.STATISTICS else named[name] for name in effects.signature(op).names)
        )
    return Form(written, [draft.item(call, index) for index in range(count)])
