"""The way back as a pass."""

from __future__ import annotations

from torch.fx.passes.infra.pass_base import PassResult

from refunc.driver.reinplace import put_writes_back, read_ops
from refunc.driver.workspace import Graph
from refunc.ops.selection import Selection

from .base import GraphPass, pass_result


class Reinplace(GraphPass):
    """Write in place wherever that is safe and saves a copy. `ops` selects the in-place calls that the runtime has."""

    def __init__(self, ops: Selection | None = None) -> None:
        self._selects = read_ops(ops)
        self._portable = False

    @classmethod
    def for_executorch(cls) -> Reinplace:
        """Emit only calls that ExecuTorch's portable kernels take. It goes in `ExecutorchBackendConfig(passes=)`."""
        made = cls()
        made._portable = True
        return made

    def call(self, graph: Graph) -> PassResult:
        result, modified = put_writes_back(graph, self._selects, portable=self._portable)
        return pass_result(result if modified else graph, modified)
