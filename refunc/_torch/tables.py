"""torch's decomposition tables, and its rules for composite ops."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OperatorBase, OpOverload

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def can_decompose(op: OpOverload) -> bool:
    """Whether tracing replaces the op by others before any table is consulted."""
    return bool(torch._C._dispatch_has_kernel(op.name()) and op._can_decompose())


def is_preservable(op: OpOverload) -> bool:
    """Whether pre-dispatch tracing keeps this composite op whole, and so looks it up in a table."""
    from torch._export.utils import _is_preservable_cia_op

    return bool(_is_preservable_cia_op(op))


def run_composite(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], *, symbolic: bool) -> object:
    # Python stand-ins take symbolic sizes, but some alias differently from eager (dropout clones).
    if symbolic and torch.Tag.maybe_aliasing_or_mutating not in op.tags:
        result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:  # Which it is while run_decompositions preserves the op.
            return result
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def is_stock_decomp(op: OpOverload, decomp: Callable[..., object]) -> bool:
    """Whether the decomposition is the one in torch's default export table."""
    if isinstance(decomp, functools.partial):
        return getattr(decomp.func, "__name__", "") == "_special_op_to_decompose_cia"
    return decomp is op.py_kernels.get(_COMPOSITE) or decomp is _core_table().get(op)


def composite_decomp(op: OpOverload) -> Callable[..., object] | None:
    """The kernel by which torch's tracers decompose a composite op."""
    from torch._export.utils import _get_decomp_for_cia

    return _get_decomp_for_cia(op) if can_decompose(op) else None


def default_decomp(op: OpOverload) -> Callable[..., object] | None:
    """`torch.export.default_decompositions().get(op)`, which would first visit every op that is registered."""
    from torch.export.decomp_utils import PRESERVED_ATEN_CIA_OPS

    if op in _core_table():
        return _core_table()[op]
    return composite_decomp(op) if op not in PRESERVED_ATEN_CIA_OPS else None


def registered_decomp(op: OpOverload) -> Callable[..., object] | None:
    """The decomposition that torch has for its own compilers. It may call prims, and may write.

    For a prim it is the eager kernel, which leads back to ATen.
    """
    return torch._decomp.decomposition_table.get(op) or getattr(op, "impl_aten", None)


def triton_body(op: OpOverload) -> Callable[..., object] | None:
    """The function of an op that is known to come from `torch.library.triton_op`."""
    from torch._library.custom_ops import _maybe_get_opdef

    definition = _maybe_get_opdef(op)
    return None if definition is None else definition._abstract_fn  # It is its own fake implementation.


@functools.cache
def _core_table() -> dict[OperatorBase, Callable[..., object]]:
    return torch._decomp._core_aten_decompositions_post_autograd()


@contextlib.contextmanager
def decomposition_context(*, exporting: bool) -> Iterator[None]:
    """Composite ops neither choose a vendor's kernel nor add the guards for that. `is_exporting()` may be made true."""
    from torch._export.utils import _compiling_state_context
    from torch.export._trace import _ignore_backend_decomps

    with _ignore_backend_decomps(), _compiling_state_context() if exporting else contextlib.nullcontext():
        yield


def holds_decomps(module: str) -> bool:
    """Whether this module of torch's holds decompositions, and not the plumbing that calls them."""
    return module.startswith(("torch._decomp.", "torch._refs", "torch._inductor.decomposition"))


def unmaterialized(table: Any) -> tuple[Any, Collection[OperatorBase] | None]:
    """For torch's default table, whose first read visits every op in the process: what it holds so far.

    It also stands for each custom composite op, but those returned beside it. For any other table they are None.
    """
    if type(table) is torch.export.CustomDecompTable and not table.has_materialized:
        return table.decomp_table, table.deleted_custom_ops
    return table, None
