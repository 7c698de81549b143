"""What a backend takes: now, and once its limits on dtypes and rank have been met."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import torch
from torch.fx import Graph, GraphModule, Node

from refunc import _torch
from refunc.aliasing import scan
from refunc.ir.nested import leaves
from refunc.legalize.detach import is_detach
from refunc.legalize.narrow import LaterNarrowing, is_boundary_cast, touches
from refunc.legalize.narrow_call import Dtypes
from refunc.legalize.rank import RankLimit
from refunc.ops import effects, subgraphs, traits
from refunc.ops.selection import Selector
from refunc.ops.traits import Trait


class Target:
    """It serves one run.

    The search lowers a graph to the calls that it `allows`. Those that it does not also `take` are left to a sweep
    over the whole graph, since a tensor of high rank or in int64 goes away only when its readers change too.
    """

    def __init__(self, selects: Selector, dtypes: Dtypes, *, keeps_detach: bool, rank_per_op: bool = False) -> None:
        self.selects, self.dtypes, self.keeps_detach = selects, dtypes, keeps_detach
        self.wide_floats = {wide: narrow for wide, narrow in dtypes.items() if wide.is_floating_point}
        self.rank = RankLimit(selects, per_op=rank_per_op)
        self.later = LaterNarrowing(dtypes, self._allows_in_its_dtypes)
        self._any_op = LaterNarrowing(dtypes, lambda node: True)
        self.outermost: Graph | None = None  # Only there does a cast stand at the boundary.

    def takes(self, node: Node) -> bool:
        if is_bookkeeping(node):
            return True
        return self._is_at_boundary(node) if self.dtypes and touches(node, self.dtypes) else self.selects(node)

    def allows(self, node: Node) -> bool:
        if self.takes(node):
            return True
        if self.dtypes and touches(node, self.dtypes):
            return not touches(node, self.wide_floats) and self.later.accepts(node)
        return self._can_defer(node)

    def rules_out(self, node: Node) -> bool:
        """Whether the call holds a wide dtype that no choice of ops would make legal, as the result of `argmax` is."""
        return touches(node, self.wide_floats) or (touches(node, self.dtypes) and not self._any_op.accepts(node))

    def _allows_in_its_dtypes(self, node: Node) -> bool:
        return self.selects(node) or self._can_defer(node)

    def _can_defer(self, node: Node) -> bool:
        return (self.keeps_detach and is_detach(node)) or self.rank.rank_for(node) is not None

    def _is_at_boundary(self, node: Node) -> bool:
        return node.graph is self.outermost and is_boundary_cast(node, self.dtypes)


def calls_of(module: GraphModule, *, writes_back: bool) -> Iterator[Node]:
    """Those that a backend has to run. With `writes_back`, the copies into inputs that end the graph are not."""
    closing = scan.write_backs(module) if writes_back else []
    exempt = {*closing, *(node.args[0] for node in closing)}
    nodes = (node for body in subgraphs.all_modules(module) for node in body.graph.nodes)
    return (node for node in nodes if node.op.startswith("call") and node not in exempt)


def is_bookkeeping(node: Node) -> bool:
    if not node.op.startswith("call"):
        return True
    if op := _torch.aten_op(node.target):
        return traits.has(op, Trait.SIZE_QUERY) or traits.has(op, Trait.ASSERTION)
    if node.target is operator.getitem:  # On a tensor it is indexing.
        return not isinstance(node.all_input_nodes[0].meta.get("val"), torch.Tensor)
    gives_no_tensor = not leaves(node.meta.get("val"), torch.Tensor) and ("val" in node.meta or not node.users)
    return gives_no_tensor and effects.kind_of(node) is effects.Kind.PURE
