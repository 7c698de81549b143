"""Under the patch, a write to state that the host would drop is declared so that it does not, or is refused."""

from __future__ import annotations

from torch.export import ExportedProgram

from refunc.driver import written_state
from refunc.errors import UnsupportedWriteError

# They take each buffer for a constant. The keys are the packages that call `run_decompositions`.
_WITHOUT_STATE = {
    "torch.onnx": "torch.onnx.export",
    "openvino": "OpenVINO",
    "tvm": "TVM",
    "litert_torch": "LiteRT",
    "ai_edge_torch": "LiteRT",
}


def keep_or_refuse(program: ExportedProgram, caller: str) -> None:
    """`caller` is the module that asked for this program, which is edited. Any other gets it as torch would give it."""
    if caller.startswith("executorch."):
        written_state.declare_buffers(program, written_state.written(program))
    for package, host in _WITHOUT_STATE.items():
        if f"{caller}.".startswith(f"{package}.") and (names := _read_by_later_calls(program)):
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UnsupportedWriteError(
                f"the program updates `{names[0]}`{more}, which {host} drops, so that each call would act as the "
                "first. Give it the program from refunc.stateless, which takes and returns that state."
            )


def _read_by_later_calls(program: ExportedProgram) -> list[str]:
    """Such a host shows only results, so state that reaches none, as a batch norm's in training, is not missed."""
    state = written_state.written(program)
    read = written_state.sources_of_results(program, written_state.value_operands) if state else ()
    return [name for name, slot in state.items() if slot in read]
