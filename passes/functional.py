"""The stage as a pass."""

from __future__ import annotations

from typing import Any

from torch.fx.passes.infra.pass_base import PassResult

from refunc.decompose.policy import Policy
from refunc.decompose.table import Table, read_table
from refunc.driver.run import is_plainly_functional, run_stage

from .base import GraphPass


class Decompose(GraphPass):
    """Apply a table, whose entries may be written in place. The result is functional."""

    def __init__(self, table: Table) -> None:
        self._table = read_table(table)

    def call(self, graph: Any) -> PassResult:
        if not self._table and is_plainly_functional(graph):
            return PassResult(graph, False)
        result = run_stage(graph, None, Policy(self._table))
        return PassResult(result.graph if result.modified else graph, result.modified)


class Refunctionalize(GraphPass):
    """Remove every write. A graph in ExecuTorch's edge dialect stays in that dialect."""

    def call(self, graph: Any) -> PassResult:
        return Decompose({}).call(graph)
