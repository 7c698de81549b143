"""What the passes have in common."""

from __future__ import annotations

from collections.abc import Callable

from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from refunc.calls import public
from refunc.driver import bare_graph
from refunc.driver.early_writes import warn_of_early_writes
from refunc.driver.workspace import Workspace, uninterrupted, working

Subject = GraphModule | ExportedProgram


class GraphPass(PassBase):
    """A pass that takes an ExportedProgram as well as a GraphModule. A bare `fx.Graph` is edited in place."""

    for_runtime = False  # Whether its result keeps only what a runtime can observe.

    @public
    def __call__(self, graph: Subject | Graph) -> PassResult:
        if isinstance(graph, Graph):
            edited, modified = self(bare_graph.module_for(graph))
            if modified:
                uninterrupted(lambda: bare_graph.write_into(graph, edited))
            return pass_result(graph, modified)
        warn_of_early_writes(graph)
        return super().__call__(graph)  # type: ignore[arg-type, return-value]


def pass_result(graph: Subject | Graph, modified: bool) -> PassResult:
    """torch's class is annotated for modules alone."""
    return PassResult._make((graph, modified))


def on_copy(graph: Subject, edit: Callable[[Workspace], bool]) -> PassResult:
    """Run `edit` on a private copy. It returns whether it changed anything."""
    with working():
        space = Workspace(graph).with_markers()
        return pass_result(space.result(), True) if edit(space) else pass_result(graph, False)
