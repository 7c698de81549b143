"""The layout that a kernel gives an `out` tensor of the wrong size."""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.errors import FakeRunError, Unsupported
from refunc.ir.draft import Draft
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import same_shape
from refunc.ir.value import Value
from refunc.ops import effects, functional_forms

# Most kernels give it the strides of a new result. These resize it, and then copy their result in.
# They are listed by name, because not every version of torch has them all.
_ALWAYS_CONTIGUOUS = {"cholesky", "cholesky_solve", "_fft_c2c", "_fft_c2r", "_fft_r2c"}
_CONTIGUOUS_UNLESS_EMPTY = {"cholesky_inverse", "linalg_eig", "linalg_householder_product", "ormqr", "geqrf"}


def _aten_name(node: Node) -> str:
    op = _torch.aten_op(node.target)
    return op.overloadpacket.__name__ if op is not None and op.namespace == "aten" else ""


def copies_result_in(node: Node) -> bool:
    return _aten_name(node) in _ALWAYS_CONTIGUOUS or _aten_name(node).startswith("fft_")


def resized_outs(draft: Draft, node: Node, op: OpOverload, operands: Mapping[Node, Layout]) -> dict[Node, Layout]:
    """The `out` arguments that the call resizes. Its twin is asked, as some fake kernels do not resize."""

    def current(leaf: object) -> object:
        if not isinstance(leaf, Node):
            return leaf
        return Value(operands[leaf], draft.start) if leaf in operands else draft.existing(leaf)

    spec = effects.signature(op)
    if op.namespace != "aten":
        return {}
    named = effects.by_name(op, node.args, node.kwargs)
    draft.at(node)
    try:
        written = functional_forms.compute(draft, op, mapped(current, named)).written
    except (FakeRunError, Unsupported):
        return {}  # The rewrite meets the same failure, and reports it.
    traced = (
        dict(zip(spec.returns, leaves(draft.scope.info(node), Layout))) if node.meta.get("unbacked_bindings") else {}
    )
    resized = {}
    for name in spec.outs:
        for target, value in zip(leaves(named[name], Node), leaves(written[name], Value)):
            old, new = operands[target], value.layout
            # A size that depends on the data keeps the symbol that the rest of the graph knows it by.
            size = traced.get(name, new).size
            if not same_shape(old.size, size) and not (spec.hidden and new.empty):
                copied_in = copies_result_in(node) or (_aten_name(node) in _CONTIGUOUS_UNLESS_EMPTY and not old.empty)
                resized[target] = old.fresh(size) if copied_in else old.fresh(size).packed(new.order)
    return resized
