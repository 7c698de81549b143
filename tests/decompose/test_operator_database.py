"""`run_decompositions` over PyTorch's operator database, beside eager and torch's own method.

REFUNC_EVERY=1 runs every op; by default it is each thirty-sixth.
"""

import os
import warnings

import pytest
import torch
from oracle import assert_no_writes, calls, module, reloaded, run
from torch.export import Dim
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import refunc

EVERY = int(os.environ.get("REFUNC_EVERY", "36"))
SAMPLES = 3
DEFINED = [info for info in op_db if "empty" not in info.name]  # Those give whatever the memory held.


def programs(info, dynamic):
    """A way to export, a model and its inputs, for a few samples that eager and export take."""
    dtypes = [dtype for dtype in (torch.float32, torch.int64, torch.complex64) if info.supports_dtype(dtype, "cpu")]
    samples = list(info.sample_inputs("cpu", dtypes[0])) if dtypes else []
    for sample in samples[:: -max(1, len(samples) // SAMPLES)][: 1 if dynamic else SAMPLES]:
        flat, spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        args = tuple(leaf for leaf in flat if torch.is_tensor(leaf))

        def forward(self, tensors, flat=flat, spec=spec):
            supply = iter(tensors)
            args, kwargs = pytree.tree_unflatten([next(supply) if torch.is_tensor(e) else e for e in flat], spec)
            return pytree.tree_leaves(info.op(*args, **kwargs))

        model, shapes = module(forward), (tuple([Dim.AUTO] * arg.dim() for arg in args),) if dynamic else None

        def export(model=model, args=args, shapes=shapes):
            return torch.export.export(model, (args,), dynamic_shapes=shapes)

        try:
            expected, program = run(model, (args,)), export()
            assert_right(export(), (args,), expected)  # The graph given is all that refunc sees.
        except Exception:
            continue
        yield program, export, (args,), expected


def assert_close(actual, expected):
    torch.testing.assert_close(*map(pytree.tree_leaves, (actual, expected)), rtol=1e-3, atol=1e-4, equal_nan=True)


def assert_right(program, args, expected):
    assert_close(run(program.module(), args), expected)


def outside_core(program):
    ops = {node.target for node in calls(program) if isinstance(node.target, torch._ops.OpOverload)}
    return {op for op in ops if torch.Tag.core not in op.tags}


def by_torch(export, args, expected):
    """torch's result, or None if it has none or a wrong one."""
    try:
        assert_right(result := export().run_decompositions(), args, expected)
    except Exception:
        return None
    return result


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("info", DEFINED[::EVERY], ids=lambda info: info.full_name)
def test_lowering_equals_eager_within_the_ops_of_torch(info, dynamic):
    judged = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for program, export, args, expected in programs(info, dynamic):
            try:
                actual = run((result := refunc.run_decompositions(program)).module(), args)
            except Exception:
                if by_torch(export, args, expected) is None:
                    continue
                raise
            assert_close(actual, expected)  # Whatever torch does.
            judged += 1
            assert_no_writes(result)
            if outside_core(result) and (stock := by_torch(export, args, expected)):
                assert outside_core(result) <= outside_core(stock)
            if judged == 1 and not outside_core(result):
                assert_right(reloaded(result), args, expected)
    if not judged:
        pytest.skip("torch cannot lower this op to eager's answer either")
