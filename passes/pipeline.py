"""Running passes in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from refunc.driver.blame import decomposition_at_fault
from refunc.driver.compare import compare
from refunc.driver.copy_on_write import CopyOnWrite
from refunc.driver.workspace import Workspace, module_of, working
from refunc.errors import InputError, MismatchError, PassError, RefuncError, brief
from refunc.legalize.narrow_call import Dtypes

from .base import GraphPass, Subject, pass_result
from .functional import Decompose
from .legalize import Legalize

ForeignPass = Callable[[GraphModule], object]


class Pipeline(GraphPass):
    """Run passes in order. An error names the pass that failed.

    Besides refunc's passes it takes any `torch.fx` pass, and any function of a GraphModule. These get
    a private copy, so they may edit it. With `example_inputs`, the result of each pass that changes
    something is compared against the graph given.
    """

    def __init__(
        self,
        passes: Iterable[ForeignPass],
        example_inputs: Sequence[object] | None = None,
        example_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        if not isinstance(passes, Iterable):
            raise InputError(f"a Pipeline takes a list of passes; got {type(passes).__name__}")
        self._passes = list(passes)
        for step in self._passes:
            if isinstance(step, type) or not callable(step):
                raise InputError(f"{step!r} is not a pass. Give an instance, such as Refunctionalize().")
        self._args, self._kwargs = example_inputs, example_kwargs
        self.for_runtime = any(getattr(step, "for_runtime", False) for step in self._passes)
        self.narrow: Dtypes = {wide: to for step in self._passes for wide, to in getattr(step, "narrow", {}).items()}

    def call(self, graph: Subject) -> PassResult:
        module_of(graph)
        current, modified, for_runtime, narrow = graph, False, False, dict[torch.dtype, torch.dtype]()
        for number, step in enumerate(self._passes, 1):
            name = f"pass {number} of {len(self._passes)}, {getattr(step, '__name__', type(step).__name__)},"
            before = current
            try:
                current, changed = step(current) if isinstance(step, GraphPass) else _run_foreign(step, current)
            except Exception as error:
                raise PassError(
                    f"{name} failed: {error if isinstance(error, RefuncError) else brief(error)}"
                ) from error
            modified |= changed
            for_runtime |= getattr(step, "for_runtime", False)
            narrow |= getattr(step, "narrow", {})
            if changed and self._args is not None:
                try:
                    compare(graph, current, self._args, self._kwargs, for_runtime=for_runtime, narrow=narrow)
                except MismatchError as error:
                    cause = (
                        decomposition_at_fault(before, step.policy, self._args, self._kwargs)
                        if isinstance(step, Decompose | Legalize)
                        else ""
                    )
                    raise MismatchError(f"{name} changed the result: {error}{cause}") from error
        return pass_result(current, modified)


def _run_foreign(function: ForeignPass, graph: Subject) -> PassResult:
    space = Workspace(graph)
    module = space.compiled()
    copied = CopyOnWrite(module)
    result = function(module)
    declared = isinstance(result, PassResult) and result.modified
    result = result.graph_module if isinstance(result, PassResult) else module if result is None else result
    if not isinstance(result, GraphModule):
        raise InputError(f"it returned {type(result).__name__}, not a PassResult, a GraphModule or None")
    if not (copied.settle(result) or declared):
        return pass_result(graph, False)
    space.adopt(result)
    with working():
        return pass_result((space.with_values() if isinstance(graph, ExportedProgram) else space).result(), True)
