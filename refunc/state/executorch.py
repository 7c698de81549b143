"""The backend config under which ExecuTorch keeps the state of one program, or of several methods."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind
from torch.fx import GraphModule, Node

from refunc.driver.written_state import STARTS_AT_ITS_VALUE
from refunc.errors import InputError, RefuncError, UnsupportedWriteError
from refunc.state.shared import Programs, by_method, held, state_of


def executorch_config(programs: ExportedProgram | Mapping[str, ExportedProgram], **options: object) -> object:
    """The `ExecutorchBackendConfig` for `to_executorch`, which takes the `options` too.

    The methods share their state in one `.pte`, under its names, and it starts at its value. Loading a method
    starts it again, so load all of them before the first call.
    """
    methods = by_method(programs)
    state = state_of(methods)
    _check_buffers(methods, state)
    try:
        from executorch.exir import ExecutorchBackendConfig
        from executorch.exir.passes import MemoryPlanningPass
    except ImportError as error:
        raise RefuncError("executorch_config needs ExecuTorch: install refunc's `executorch` extra") from error
    if state:
        planner = options.get("memory_planning_pass") or MemoryPlanningPass()
        if not isinstance(planner, MemoryPlanningPass) or not planner.alloc_mutable_buffers:
            raise InputError("to keep state, `memory_planning_pass` is one MemoryPlanningPass that allocates buffers")
        options["memory_planning_pass"] = _WithState.added_to(planner, methods, state)
    return ExecutorchBackendConfig(**{"emit_mutable_buffer_names": True} | options)


def _check_buffers(programs: Programs, state: Mapping[str, torch.Tensor]) -> None:
    for method, program in programs.items():
        for name, (_, spec) in held(program).items():
            if name in state and spec.kind is not InputKind.BUFFER:
                raise UnsupportedWriteError(
                    f"`{name}` is written, but is no buffer of `{method}`, and ExecuTorch keeps only buffers. "
                    "Export with refunc.export_methods, which declares it as one."
                )


class _WithState:
    """Mixed into the class of a `MemoryPlanningPass`, which is the last to see the graphs before they are emitted.

    The emitter mishandles a buffer that has both a name and a first value: it stores that value once for each method,
    and if a constant has the same bytes, points at the wrong data. So the named buffer gets no value, and an unnamed
    tensor in the same memory brings it.
    """

    state: Any  # The planner's own record of the methods that it has seen.
    _first_values: Mapping[str, torch.Tensor]
    _methods: Mapping[str, set[str]]  # The state that each one reads or writes.
    _planned: list[tuple[GraphModule, dict[str, Node]]]

    @classmethod
    def added_to(cls, planner: Any, programs: Programs, state: Mapping[str, torch.Tensor]) -> _WithState:
        made: _WithState = object.__new__(type(type(planner).__name__, (cls, type(planner)), {}))
        vars(made).update(vars(planner), share_mutable_buffers=True, state=type(planner.state)())
        made._first_values, made._planned = state, []
        made._methods = {method: held(program).keys() & state.keys() for method, program in programs.items()}
        return made

    def run(self, graph_module: GraphModule, graph_signature: ExportGraphSignature) -> Any:
        result = super().run(graph_module, graph_signature)  # type: ignore[misc]
        names = graph_signature.inputs_to_buffers
        slots = {names.get(str(slot.target)): slot for slot in graph_module.graph.find_nodes(op="placeholder")}
        self._planned.append((graph_module, {name: slots[name] for name in self._first_values if name in slots}))
        return result

    def run_multimethod(self) -> None:
        planned, self._planned = self._planned, []
        try:
            super().run_multimethod()  # type: ignore[misc]
        finally:
            self.state = type(self.state)()  # So the config serves again.
        self._check_not_delegated([set(slots) for _, slots in planned])
        for module, slots in planned:
            with module.graph.inserting_before(module.graph.output_node()):
                for name, slot in slots.items():
                    _initialize(slot, self._first_values[name])

    def _check_not_delegated(self, remaining: list[set[str]]) -> None:
        """A partitioner takes a buffer that a method only reads for a constant, and gives the delegate a copy."""
        holders = collections.Counter(name for names in self._methods.values() for name in names)
        for (method, names), left in (
            zip(self._methods.items(), remaining) if len(remaining) == len(self._methods) else ()
        ):
            if lost := sorted(name for name in names - left if holders[name] > 1):
                raise UnsupportedWriteError(
                    f"a delegate of `{method}` has its own copy of `{lost[0]}`, which the methods share. "
                    "Leave that method, or the ops that read that tensor, out of the partitioner."
                )


def _initialize(slot: Node, value: torch.Tensor) -> None:
    from executorch.exir import memory
    from executorch.exir.tensor import TensorSpec

    planned = slot.meta["spec"]
    slot.meta[STARTS_AT_ITS_VALUE] = False
    if planned.mem_id is None or not value.numel():
        return
    spec = TensorSpec.from_tensor(value.detach().permute(planned.dim_order).flatten().cpu().clone(), const=True)
    spec.mem_id, spec.mem_offset = planned.mem_id, planned.mem_offset
    slot.graph.call_function(memory.alloc, ((tuple(spec.shape), spec.dtype),)).meta["spec"] = spec
