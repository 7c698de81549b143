"""What the passes have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx.passes.infra.pass_base import PassBase, PassResult

from refunc import _torch
from refunc.driver.workspace import Workspace
from refunc.ir.commit import Renamed


class GraphPass(PassBase):
    """A pass that takes an ExportedProgram as well as a GraphModule."""

    def __call__(self, graph: Any) -> PassResult:
        return super().__call__(graph)  # type: ignore[return-value]


def on_copy(graph: Any, edit: Callable[[Workspace], Renamed]) -> PassResult:
    """Run `edit` on a private copy."""
    with _torch.isolated():
        space = Workspace(graph)
        renamed = edit(space)
        return PassResult(graph, False) if renamed is None else PassResult(space.result(renamed=renamed), True)
