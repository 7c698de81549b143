"""What the passes have in common."""

from __future__ import annotations

from collections.abc import Callable

from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from refunc import _torch
from refunc.driver import bare_graph
from refunc.driver.workspace import Workspace
from refunc.ir.commit import Renamed

Subject = GraphModule | ExportedProgram


class GraphPass(PassBase):
    """A pass that takes an ExportedProgram as well as a GraphModule. A bare `fx.Graph` is edited in place."""

    def __call__(self, graph: Subject | Graph) -> PassResult:
        if isinstance(graph, Graph):
            edited, modified = self(bare_graph.module_for(graph))
            if modified:
                bare_graph.write_into(graph, edited)
            return PassResult(graph, modified)
        return super().__call__(graph)  # type: ignore[arg-type, return-value]


def on_copy(graph: Subject, edit: Callable[[Workspace], Renamed]) -> PassResult:
    """Run `edit` on a private copy."""
    with _torch.isolated():
        space = Workspace(graph)
        renamed = edit(space)
        return PassResult(graph, False) if renamed is None else PassResult(space.result(renamed=renamed), True)
