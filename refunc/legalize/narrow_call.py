"""One call, in narrower dtypes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import Named, OpOverload
from refunc.errors import FakeRunError, InputError, Unsupported
from refunc.ir.fakes import Fakes
from refunc.ir.layout import Layout, described
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import example
from refunc.legalize import ranges
from refunc.legalize.calls import by_position, packets
from refunc.legalize.ranges import FLOATS, INTEGERS
from refunc.ops import effects, traits

aten = torch.ops.aten
Dtypes = Mapping[torch.dtype, torch.dtype]

_INDICES = ("index", "indices", "target")
# Their kernels take only int64 for an index, though their fake kernels may not say so. Others take int32 too.
_NEED_INT64 = packets(
    "index_copy index_fill take take_along_dim put cross_entropy_loss nll_loss nll_loss_nd nll_loss_forward "
    "nll_loss_backward nll_loss2d nll_loss2d_forward nll_loss2d_backward max_unpool2d max_unpool3d "
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward adaptive_max_pool2d_backward"
)
_ONLY_INT64 = packets(  # Of all the integers.
    "avg_pool1d avg_pool2d avg_pool3d convolution conv1d conv2d conv3d "
    "conv_transpose1d conv_transpose2d conv_transpose3d"
)


def read_narrow(narrow: Dtypes | None) -> dict[torch.dtype, torch.dtype]:
    """Each wide dtype with the last of its chain, as float64 with float16 where float32 is narrowed too."""
    if not isinstance(narrow, Mapping | None):
        raise InputError(f"`narrow` is a dict such as {{torch.int64: torch.int32}}; got {type(narrow).__name__}")
    steps = dict(narrow or {})
    for wide, target in steps.items():
        is_one_kind = any(wide in kind and target in kind for kind in (FLOATS, INTEGERS))
        if not is_one_kind or target.itemsize >= wide.itemsize:
            raise InputError(
                f"cannot narrow {wide!r} to {target!r}: both have to be floating dtypes, or both signed integers, "
                "and the second has to be the narrower"
            )
    for wide in sorted(steps, key=lambda dtype: dtype.itemsize):
        steps[wide] = steps.get(steps[wide], steps[wide])
    return steps


def with_dtypes(arguments: object, dtypes: Dtypes) -> Any:
    return mapped(lambda leaf: dtypes.get(leaf, leaf) if isinstance(leaf, torch.dtype) else leaf, arguments)


class NarrowedCall(NamedTuple):
    named: Named
    casts: Mapping[Node, torch.dtype]  # The operands to cast first.
    results: list[torch.dtype]  # What it then gives. Some ops give a wide dtype whatever they get, as `argmax` does.


def narrowed_call(
    fakes: Fakes, op: OpOverload, given: Named, results: list[torch.dtype], dtypes: Dtypes
) -> NarrowedCall | None:
    """`given` holds the narrowed operands, and `results` what the call gave before. None if the op rejects them."""
    if op.overloadpacket in (aten.view, aten.view_copy) and leaves(given, torch.dtype):
        raise Unsupported("It reads the bits of one dtype as another. Leave both out of `narrow`.")
    if op.overloadpacket in _ONLY_INT64 and results == [torch.int64]:
        return None
    named, wanted = with_dtypes(given, dtypes), with_dtypes(results, dtypes)
    calls = (NarrowedCall(*trial, _result_dtypes(fakes, op, *trial)) for trial in _spellings(op, named, wanted, dtypes))
    first = next(calls)
    if len(first.results) != len(wanted):
        return None
    return first if first.results == wanted else next((call for call in calls if call.results == wanted), first)


def _spellings(
    op: OpOverload, named: Named, wanted: list[torch.dtype], dtypes: Dtypes
) -> Iterator[tuple[Named, dict[Node, torch.dtype]]]:
    """The call as it is, and then for ops that pick a dtype themselves, as a sum or a quotient of integers does."""
    too_narrow = {*dtypes.values()} - {*FLOATS, *([] if op.overloadpacket in _NEED_INT64 else [torch.int32])}
    indices = leaves([named.get(name) for name in _INDICES], Node)
    casts = {index: torch.int64 for index in indices if _dtype(index) in too_narrow}
    yield named, casts
    if wanted and "dtype" in effects.signature(op).names:
        yield named | {"dtype": wanted[0]}, casts
    if len(wanted) == 1 and (traits.is_elementwise(op) or op.overloadpacket in (aten.cat, aten.stack)):
        operands = leaves({**named, "condition": None, "mask": None}, Node)
        yield named, dict.fromkeys(filter(_dtype, operands), wanted[0])


def _dtype(node: Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def _result_dtypes(fakes: Fakes, op: OpOverload, named: Named, casts: Mapping[Node, torch.dtype]) -> list[torch.dtype]:
    """Empty if the op rejects these arguments. The example's sizes will do, and are quicker than symbols."""

    def describe(operand: Node) -> object:
        info = mapped(_at_example, described(operand.meta.get("val")))
        return info.fresh(info.size, casts[operand]) if operand in casts else info

    try:
        result = fakes.infer(op, *_torch.map_nodes(by_position(op, named), describe)).result
    except FakeRunError:
        return []
    return [part.dtype for part in leaves(result, Layout)]


def _at_example(info: object) -> object:
    return info.example if isinstance(info, Layout) else example(info) if isinstance(info, torch.SymInt) else info


@functools.cache
def value_names(op: OpOverload) -> list[str]:
    """The arguments where a number takes part as a value, and is no size or dimension."""
    kinds = ("number", "Optional[number]", "Tensor")
    return [a.name for a in _torch.schema(op).arguments if str(a.type) in kinds or a.name in ("low", "high")]


def fitted_numbers(op: OpOverload, named: Named, wide: torch.dtype, narrow: torch.dtype) -> Named:
    """For a call that computed in `wide`."""
    kinds = (int,) if op.overloadpacket in ranges.COMPARISONS and wide in INTEGERS else (int, float)
    if op.overloadpacket in ranges.LEFT_SHIFTS and type(places := named.get("other")) is int and places >= 0:
        ranges.fitted_number(op, 1 << min(places, 64), wide, narrow)  # It is a product with this number.
    numbers = {name: named[name] for name in value_names(op) if type(named.get(name)) in kinds}
    return named | {name: ranges.fitted_number(op, number, wide, narrow) for name, number in numbers.items()}
