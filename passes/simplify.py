"""Cleaning up a graph for a runtime."""

from __future__ import annotations

from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.fx.passes.infra.pass_base import PassResult

from refunc.driver import signature
from refunc.driver.run import is_plainly_functional
from refunc.driver.verify import verify
from refunc.driver.workspace import Workspace
from refunc.ops import subgraphs
from refunc.ops.dead_code import eliminate_dead_code
from refunc.ops.selection import Selection, read_selection
from refunc.simplify.prune import prune
from refunc.simplify.sweep import Limits, simplify

from .base import GraphPass, Subject, on_copy


class Simplify(GraphPass):
    """Remove dead, repeated and no-op calls from a functional graph, and join chains of views. No constant is folded.

    The result is for a runtime: it keeps values, dtypes, shapes and state, but not gradients, strides or aliases.
    Any call that it makes is in `ops`. If `ops` lacks `clone`, the copies that only a `view` needs go too.
    """

    for_runtime = True

    def __init__(self, ops: Selection | None = None) -> None:
        self._limits = Limits(None if ops is None else read_selection(ops, "ops"))

    def call(self, graph: Subject) -> PassResult:
        if not is_plainly_functional(graph):
            verify(graph)
        return on_copy(graph, lambda space: simplify_copy(space, self._limits))


def simplify_copy(space: Workspace, limits: Limits) -> bool:
    def drop_dead_code() -> bool:
        graphs = [module.graph for module in subgraphs.all_modules(space.module)]
        return any([eliminate_dead_code(graph, generator=False) for graph in graphs])  # noqa: C419

    modified = drop_dead_code()
    if space.with_values().scope().fakes.has_symbols:
        modified |= prune(space.module)
    state, named = [], []
    if space.program is not None:
        state = [mutation.state for mutation in signature.mutations(space.program, space.module)]
        outputs = zip(subgraphs.results_of(space.module), space.program.graph_signature.output_specs)
        named = [node for node, spec in outputs if isinstance(node, Node) and spec.kind is not OutputKind.USER_OUTPUT]
    if simplify(space.scope(), limits, state, named):
        drop_dead_code()
        return True
    return modified
