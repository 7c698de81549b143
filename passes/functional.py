"""The stage as a pass."""

from __future__ import annotations

from torch.fx.passes.infra.pass_base import PassResult

from refunc.decompose.policy import Policy
from refunc.decompose.table import Table, read_table
from refunc.driver.run import is_plainly_functional, run_stage
from refunc.ops.selection import Selection, read_selection

from .base import GraphPass, Subject, pass_result


class Decompose(GraphPass):
    """Apply a table, whose decompositions may write. The result is functional, but for the writes in `keep`."""

    def __init__(self, table: Table, *, keep: Selection | None = None) -> None:
        self.policy = Policy(read_table(table), keep=None if keep is None else read_selection(keep, "keep"))

    def call(self, graph: Subject) -> PassResult:
        if not self.policy.table and is_plainly_functional(graph):
            return pass_result(graph, False)
        result = run_stage(graph, None, self.policy)
        return pass_result(result.graph if result.modified else graph, result.modified)


class Refunctionalize(Decompose):
    """Remove every write but those in `keep`. A graph in ExecuTorch's edge dialect stays in that dialect."""

    def __init__(self, *, keep: Selection | None = None) -> None:
        super().__init__({}, keep=keep)
