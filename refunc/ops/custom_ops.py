"""The functional form of a custom op that writes: a call through torch's `auto_functionalized_v2`."""

from __future__ import annotations

import torch

from refunc import _torch
from refunc._torch import OpOverload
from refunc.ir.draft import Draft
from refunc.ir.value import Value
from refunc.ops import effects
from refunc.ops.twins import Form, Named, unpacked


def by_wrapping(draft: Draft, op: OpOverload, named: Named) -> Form:
    spec = effects.signature(op)
    read = {name: value for name, value in (dict(spec.defaults) | named).items() if name not in spec.written}
    return (_with_new_outs if torch.Tag.out in op.tags else _on_copies)(draft, op, named, read)


def _with_new_outs(draft: Draft, op: OpOverload, named: Named, kwargs: Named) -> Form:
    """For an op that only fills its `out` arguments, the wrapper makes them itself."""
    spec = effects.signature(op)
    for name in spec.written:
        dense = named[name].info.dense
        kwargs |= {f"_{name}_{key}": getattr(dense, key) for key in ("size", "stride", "dtype", "device")}
    call = draft.infer(_torch.auto_functionalizer(op), op, **kwargs)
    values = [call] if len(spec.written) == 1 else unpacked(draft, call)
    return Form(dict(zip(spec.written, values)), [None] * len(spec.returns))


def _on_copies(draft: Draft, op: OpOverload, named: Named, kwargs: Named) -> Form:
    """The wrapper returns the op's results, then the new value of each base."""
    spec = effects.signature(op)
    lists = {argument.name for argument in _torch.schema(op).arguments if "List" in str(argument.type)}
    bases: list[Value] = []

    def place(prefix: str, target: Value | None) -> None:
        kwargs[f"{prefix}_base_index"] = None if target is None else len(bases)
        if target is not None:
            bases.append(target)

    for name in spec.written:
        target = named.get(name)
        if name in lists:
            kwargs[f"_{name}_length"] = None if target is None else len(target)
            for index, each in enumerate(target or ()):
                place(f"_{name}_{index}", each)
        else:
            place(f"_{name}", target)
    call = draft.infer(_torch.auto_functionalizer(op), op, **kwargs, _all_bases=bases)
    call.live = True
    updated = (draft.item(call, index) for index in range(len(call.info) - len(bases), len(call.info)))
    written = {
        name: [each and next(updated) for each in named[name]] if name in lists else next(updated)
        for name in spec.written
        if named.get(name) is not None
    }
    return Form(written, [None if name else draft.item(call, i) for i, name in enumerate(spec.returns)])
