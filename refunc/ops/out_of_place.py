"""An op's out-of-place variant: the overload with the same stem and arguments that writes nothing."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import torch

from refunc import _torch
from refunc._torch import Named, OpOverload
from refunc.errors import FakeRunError
from refunc.ir import emit
from refunc.ir.draft import Draft
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import depends_on_data, example, same_shape
from refunc.ir.value import Argument, Arguments, Keywords, Value
from refunc.ops import effects, traits
from refunc.ops.traits import Trait

aten = torch.ops.aten

Parameter = torch.Argument

_OPTIONS = ("dtype", "layout", "device", "pin_memory")


class Form(NamedTuple):
    written: Named  # The new value of each written argument.
    results: list[Value | None]  # What the op returns; None where that is a written argument.


class Variant(NamedTuple):
    op: OpOverload
    # For each parameter: its name, that of the writing op's argument, and whether it is keyword-only.
    parameters: tuple[tuple[str, str, bool], ...]
    defaults: Named  # The writing op's defaults, where the variant's differ.
    options: tuple[str, ...]  # Tensor options that the variant takes in place of `out`.


@functools.cache
def variant_of(op: OpOverload) -> Variant | None:
    own = [argument for argument in _torch.schema(op).arguments if not argument.is_out]
    for match, candidate in itertools.product((_by_names, _by_positions), _candidates(op)):
        theirs = _torch.schema(candidate).arguments
        options = tuple(a.name for a in theirs if a.name in _OPTIONS and all(a.name != b.name for b in own))
        if (pairs := match(own, [a for a in theirs if a.name not in options])) is not None:
            parameters = tuple((other.name, mine.name, other.kwarg_only) for mine, other in pairs)
            return Variant(candidate, parameters, _differing_defaults(pairs), options)
    return None


def _candidates(op: OpOverload) -> list[OpOverload]:
    name = op.overloadpacket.__name__
    stem = f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
    packets = [getattr(aten, spelling) for spelling in (stem, f"{stem}_functional") if hasattr(aten, spelling)]
    return [
        overload
        for packet in packets
        for overload in _torch.overloads(packet)
        if not effects.signature(overload).written
    ]


def _differing_defaults(pairs: list[tuple[Parameter, Parameter]]) -> Named:
    return {
        mine.name: mine.default_value
        for mine, other in pairs
        if mine.has_default_value() and not (other.has_default_value() and other.default_value == mine.default_value)
    }


def _by_names(own: list[Parameter], theirs: list[Parameter]) -> list[tuple[Parameter, Parameter]] | None:
    mine = {argument.name: argument for argument in own}
    if mine.keys() != {argument.name for argument in theirs}:
        return None
    return _by_positions([mine[argument.name] for argument in theirs], theirs)


def _by_positions(own: list[Parameter], theirs: list[Parameter]) -> list[tuple[Parameter, Parameter]] | None:
    alike = [str(a.real_type) for a in own] == [str(a.real_type) for a in theirs]
    return list(zip(own, theirs)) if alike else None


def variant_arguments(variant: Variant, named: Named) -> tuple[list[Argument], Named]:
    given = variant.defaults | named if variant.defaults else named
    args: list[Argument] = []
    kwargs: Named = {}
    for position, (name, source, keyword_only) in enumerate(variant.parameters):
        if source not in given:
            continue
        if keyword_only or position > len(args):
            kwargs[name] = given[source]
        else:
            args.append(given[source])
    return args, kwargs


def by_variant(draft: Draft, op: OpOverload, named: Named) -> Form:
    spec = effects.signature(op)
    variant = variant_of(op)
    assert variant is not None
    target = named[spec.written[0]]
    if spec.random and type(target) is Value and not spec.outs:  # Samples follow the target's layout.
        named = named | {spec.written[0]: emit.restride(draft, target, target.layout.dense)}
    if traits.has(variant.op, Trait.NO_DERIVATIVE):
        named = _detached(draft, named)
    args, kwargs = variant_arguments(variant, named)
    if spec.outs and type(target) is Value:
        kwargs |= _options_of_out(draft, variant, args, kwargs, target.layout)
    try:
        call = draft.infer(variant.op, *args, **kwargs)
    except FakeRunError:
        if spec.outs or spec.returns != spec.written or type(target) is not Value:
            raise
        return _shaped_as_target(draft, variant.op, args, kwargs, spec.written[0], target.layout)
    call.live = spec.random
    if spec.returns == spec.written and type(target) is Value and call.is_tensor:
        _flag_doubtful_strides(op, variant.op, call, call, target)
        return Form({spec.written[0]: call}, [None])
    return _several_results(draft, op, variant.op, call, named)


def _detached(draft: Draft, named: Named) -> Named:
    return mapped(lambda leaf: emit.detach(draft, leaf) if type(leaf) is Value and leaf.grad else leaf, named)


def by_foreach_variant(draft: Draft, op: OpOverload, named: Named) -> Form:
    """The variant gives all its results a gradient if one requires it, so a mixed call goes one by one."""
    if not any(operand.grad for operand in leaves(named, Value)) or not draft.scope.modes.after(draft.now).grad:
        return by_variant(draft, op, named)
    calls = one_by_one(named)
    if isinstance(named.get("scalars"), Value) or all(
        any(operand.grad for operand in leaves(one, Value)) for one in calls
    ):
        return by_variant(draft, op, named)
    (name,) = effects.signature(op).written
    return Form({name: leaves([by_variant(draft, op, one).written[name] for one in calls], Value)}, [])


def one_by_one(named: Named) -> list[Named]:
    """The arguments of a foreach op, for each of its tensors alone."""
    lists = {name: argument for name, argument in named.items() if isinstance(argument, list | tuple)}
    return [named | dict(zip(lists, ([item] for item in row))) for row in zip(*lists.values())]


def _several_results(draft: Draft, op: OpOverload, variant: OpOverload, call: Value, named: Named) -> Form:
    spec = effects.signature(op)
    # The variant returns the op's results, then the written arguments that are not among them.
    slots = [*spec.returns, *(name for name in spec.written if name not in spec.returns)]
    values = [call] if len(slots) == 1 else [draft.item(call, index) for index in range(len(slots))]
    written = {name: unpacked(draft, value) for name, value in zip(slots, values) if name}
    for name, value in written.items():
        _flag_doubtful_strides(op, variant, call, value, named[name])
    return Form(written, [None if name else value for name, value in zip(spec.returns, values)])


def _shaped_as_target(
    draft: Draft, variant: OpOverload, args: Arguments, kwargs: Keywords, name: str, target: Layout
) -> Form:
    """Some fake kernels fail on numbers that depend on the data. A sample gives the dtype, and the shape is known."""

    def sampled(leaf: object) -> object:
        info = leaf.info if isinstance(leaf, Value) else leaf
        if isinstance(info, Layout):
            return info.fresh([2 if depends_on_data(n) else example(n) for n in info.size])
        return 1 if isinstance(info, torch.SymInt) else 1.0 if isinstance(info, torch.SymFloat) else info

    dtype = draft.fakes.infer(variant, *mapped(sampled, (args, kwargs))).result.dtype
    call = draft.call(variant, args, kwargs, target.fresh(target.size, dtype))
    call.live, call.unsure = effects.is_random(variant), True
    return Form({name: call}, [None])


def unpacked(draft: Draft, value: Value) -> Value | list[Value]:
    return value if value.is_tensor else [draft.item(value, i) for i in range(len(value.parts))]


def _options_of_out(draft: Draft, variant: Variant, args: list[Argument], kwargs: Named, out: Layout) -> Named:
    """Factories take their dtype from `out`, and reductions accumulate in it."""
    if variant.options:
        return {name: getattr(out, name) for name in ("dtype", "device") if name in variant.options}
    names = effects.signature(variant.op).names
    open_dtype = "dtype" in names and effects.by_name(variant.op, args, kwargs).get("dtype") is None
    if not open_dtype or len(args) > names.index("dtype"):
        return {}
    source = next((operand.layout.dtype for operand in leaves(args, Value)), out.dtype)
    return {"dtype": out.dtype} if source != out.dtype and source.is_complex <= out.dtype.is_complex else {}


def _flag_doubtful_strides(
    op: OpOverload, variant: OpOverload, call: Value, value: Value | list[Value], target: Value | list[Value]
) -> None:
    """Fake strides are wrong for some ops, so trust them only where no kernel could choose otherwise."""
    if isinstance(value, list) or isinstance(target, list):
        for result, its_target in zip(leaves(value, Value), leaves(target, Value)):
            result.unsure = its_target.unsure or not its_target.layout.same_strides(result.layout)
        return
    info = value.layout
    if len(info.long_dims) < 2 or not same_shape(info.size, target.layout.size):
        return
    if info.is_contiguous and _is_plain(op, variant) and all(map(_is_packed, call.inputs)):
        return
    operands = [operand for operand in call.inputs if operand.is_tensor]
    if torch.Tag.pointwise not in variant.tags:
        value.unsure = bool(operands)
    elif effects.signature(op).outs:
        value.unsure = not all(_agrees_in_order(operand, info) for operand in operands)
    else:
        value.unsure = not _sets_the_order(target, info)


def _agrees_in_order(operand: Value, result: Layout) -> bool:
    return not operand.unsure and (operand.layout.order == result.order or len(operand.layout.long_dims) < 2)


def _sets_the_order(target: Value, result: Layout) -> bool:
    old = target.layout
    same_order = old.order == result.order and len(old.long_dims) == len(result.long_dims)
    return same_order and not target.unsure and (old.is_dense or 0 not in old.example.stride)


@functools.cache
def _is_plain(op: OpOverload, variant: OpOverload) -> bool:
    """Whether contiguous operands give a contiguous result, on fake and real tensors alike."""
    tagged = torch.Tag.pointwise in variant.tags or torch.Tag.reduction in variant.tags
    return tagged or not effects.signature(op).outs or traits.has(variant, Trait.CONTIGUOUS_RESULT)


def _is_packed(value: Value) -> bool:
    return not value.is_tensor or (value.layout.dense.is_contiguous and not value.unsure)
