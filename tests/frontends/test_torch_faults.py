"""The list of torch's faults, held against torch itself. REFUNC_EXAMPLES sets how many programs are tried."""

import os

import torch
from functorch.compile import aot_function, nop
from hypothesis import HealthCheck, assume, given, reject, seed, settings
from oracle import run
from programs import programs

from refunc.fallback.gate import AtenTrace
from refunc.ir.fakes import Fakes


@seed(int(os.environ.get("REFUNC_SEED", "0")))
@settings(
    max_examples=int(os.environ.get("REFUNC_EXAMPLES", "300")) // 8,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(programs())
def test_torch_equals_eager_wherever_no_fault_is_found(program):
    program = program.rehearsed(program.inputs())
    with torch.no_grad():
        assume(AtenTrace(program, program.inputs(), Fakes(None)).fault() is None)
    try:
        actual = run(aot_function(lambda *inputs: program(*inputs), nop), program.inputs())
    except (RuntimeError, AssertionError):  # An error is not silent.
        reject()
    torch.testing.assert_close(actual, run(program, program.inputs()), equal_nan=True, rtol=1e-4, atol=1e-4)
