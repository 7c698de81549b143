"""The functional form of a custom op that writes: a call through torch's `auto_functionalized_v2`."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from refunc import _torch
from refunc._torch import Named, OpOverload
from refunc.errors import Unsupported
from refunc.ir import emit
from refunc.ir.draft import Draft
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.value import Value
from refunc.ops import effects, relay
from refunc.ops.higher_order.kernels import for_copying
from refunc.ops.out_of_place import Form, unpacked


@dataclass(frozen=True)
class Part:
    """An argument that the wrapper takes as a view of its copy of `whole`. What comes back is the new whole."""

    whole: Value
    layout: Layout  # In the storage of `whole`.


def can_wrap(op: OpOverload) -> bool:
    return not effects.is_collective(op) and (_torch.auto_functionalizer(op) is not None or _can_relay(op))


def _can_relay(op: OpOverload) -> bool:
    spec = effects.signature(op)
    return op.namespace not in ("aten", "prims") and bool(spec.written) and all(spec.returns) and not spec.metadata


@functools.cache
def takes_parts(op: OpOverload) -> bool:
    return torch.Tag.out not in op.tags and not effects.signature(op).hidden and can_wrap(op)


def _is_part_of(whole: Layout, view: Layout) -> bool:
    """Whether `as_strided` can take the view, which lies in `whole`, of a copy."""
    return whole.is_dense and whole.dtype == view.dtype and not any((*whole.bits, *view.bits))


def keeps_overlap(op: OpOverload, whole: Layout, target: Layout, other: Layout, both_written: bool) -> bool:
    """Whether two arguments still share their elements in the functional form."""
    parts = _is_part_of(whole, target) and _is_part_of(whole, other)
    return parts and takes_parts(op) and (both_written or _can_relay(op))


def with_fixed_strides(draft: Draft, value: Value, layout: Layout) -> Value:
    """The value with the dense layout's strides and no offset, whatever those of the graph's inputs are."""
    if (with_fixed_strides, value) in draft.memo:
        return value
    ordered = emit.permute(draft, value, layout.order)
    options = {"memory_format": torch.contiguous_format}
    copied = draft.call(torch.ops.aten.clone.default, (ordered,), options, ordered.layout.contiguous)
    return emit.permute(draft, copied, emit.inverse_order(layout.order))


def by_wrapping(draft: Draft, op: OpOverload, named: Named) -> Form:
    spec = effects.signature(op)
    _check_no_gradient(draft, op, named)
    shared = [name for name, value in named.items() if name in spec.written or leaves(value, Part)]
    if _torch.auto_functionalizer(op) is None or not set(shared) <= set(spec.written):
        new = iter(by_wrapping(draft, relay.RELAY, relay.relayed(op, named, shared)).written["written"])
        written = {name: mapped(lambda tensor: tensor and next(new), named[name]) for name in shared}
        return Form(written, [None] * len(spec.returns))
    read = {name: value for name, value in (dict(spec.defaults) | named).items() if name not in spec.written}
    return (_with_new_outs if torch.Tag.out in op.tags else _on_copies)(draft, op, named, read)


def _check_no_gradient(draft: Draft, op: OpOverload, named: Named) -> None:
    values = leaves(named, Value) + [part.whole for part in leaves(named, Part)]
    differentiated = draft.scope.modes.after(draft.now).grad and any(value.grad for value in values)
    if differentiated and not effects.writes_unseen_by_autograd(op):
        raise Unsupported(
            f"Its functional form would lose the derivative of {op}. Give a decomposition for it in the table."
        )


def _with_new_outs(draft: Draft, op: OpOverload, named: Named, kwargs: Named) -> Form:
    """For an op that only fills its `out` arguments, the wrapper makes them itself."""
    spec = effects.signature(op)
    for name in spec.written:
        dense = named[name].layout.dense
        kwargs |= {f"_{name}_{key}": getattr(dense, key) for key in ("size", "stride", "dtype", "device")}
    call = draft.infer(_torch.higher_order("auto_functionalized_v2"), op, **kwargs)
    values = [call] if len(spec.written) == 1 else leaves(unpacked(draft, call), Value)
    return Form(dict(zip(spec.written, values)), [None] * len(spec.returns))


def _on_copies(draft: Draft, op: OpOverload, named: Named, kwargs: Named) -> Form:
    """The wrapper returns the op's results, then the new value of each base."""
    spec = effects.signature(op)
    lists = {argument.name for argument in _torch.schema(op).arguments if "List" in str(argument.type)}
    bases: list[Value] = []
    wholes: dict[Value, int] = {}

    def place(prefix: str, target: Value | Part | None) -> int | None:
        index = None if target is None else len(bases)
        if isinstance(target, Part):
            index = wholes.setdefault(target.whole, len(bases))
            bases.extend([target.whole] * (index == len(bases)))
            view = target.layout
            if not view.same_elements(target.whole.layout):
                geometry = {"size": list(view.size), "stride": list(view.stride), "storage_offset": view.offset}
                kwargs.update({f"{prefix}_{key}": number for key, number in geometry.items()})
        elif target is not None:
            bases.append(for_copying(draft, target))
        kwargs[f"{prefix}_base_index"] = index
        return index

    places: Named = {}
    for name in spec.written:
        target = named.get(name)
        if name in lists:
            kwargs[f"_{name}_length"] = None if target is None else len(target)
            places[name] = [place(f"_{name}_{index}", tensor) for index, tensor in enumerate(target or ())]
        else:
            places[name] = place(f"_{name}", target)
    call = draft.infer(_torch.higher_order("auto_functionalized_v2"), op, **kwargs, _all_bases=bases)
    call.live = True
    updated = [draft.item(call, index) for index in range(len(call.parts) - len(bases), len(call.parts))]
    draft.memo.update({(with_fixed_strides, updated[index]): updated[index] for index in wholes.values()})
    written = mapped(lambda index: None if index is None else updated[index], places)
    return Form(written, [None if name else draft.item(call, i) for i, name in enumerate(spec.returns)])
