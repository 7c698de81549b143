"""The layout that a kernel gives an `out` tensor of the wrong size."""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import Node

from refunc._torch import OpOverload
from refunc.errors import FakeRunError, Unsupported
from refunc.ir.draft import Draft
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import same_shape
from refunc.ir.value import Value
from refunc.ops import effects, functional_forms, traits
from refunc.ops.traits import Trait


def resized_outs(draft: Draft, node: Node, op: OpOverload, operands: Mapping[Node, Layout]) -> dict[Node, Layout]:
    """The `out` arguments that the call resizes. Its variant is asked, as some fake kernels do not resize."""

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
                copied_in = traits.has(op, Trait.COPIES_INTO_OUT) or (
                    traits.has(op, Trait.COPIES_INTO_NONEMPTY_OUT) and not old.empty
                )
                resized[target] = old.fresh(size) if copied_in else old.fresh(size).packed(new.order)
    return resized
