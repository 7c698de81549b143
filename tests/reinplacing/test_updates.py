"""Each in-place form does what its twin does, on torch's own sample inputs."""

import itertools

import pytest
import torch
from oracle import aten, copies, ops, trace
from torch.testing._internal.common_methods_invocations import op_db

import refunc
from refunc.reinplacing.updates import in_place_form


def test_in_place_forms():
    assert in_place_form(aten.add.Tensor) is aten.add_.Tensor
    assert in_place_form(aten.__and__.Tensor) is aten.__iand__.Tensor
    assert in_place_form(aten.polygamma.default) is aten.polygamma_.default
    for op in (aten.t.default, aten.dropout.default, aten.bernoulli.default, aten.pow.Scalar, aten.mm.default):
        assert in_place_form(op) is None


def updating(info, sample):
    return lambda state: state.copy_(info.op(state, *sample.args, **sample.kwargs))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_update_of_state_equals_its_functional_form():
    written = set()
    for info in (each for each in op_db if each.inplace_variant and torch.float32 in each.supported_dtypes("cpu")):
        for sample in itertools.islice(info.sample_inputs("cpu", torch.float32), 1, 2):
            step = updating(info, sample)
            expected, actual = copies(sample.input), copies(sample.input)
            try:
                graph = trace(step, sample.input)
                torch.manual_seed(0)
                graph(expected)
            except (RuntimeError, AttributeError, AssertionError):  # The result has another shape, or does not trace.
                continue
            back = refunc.reinplace(graph)
            torch.manual_seed(0)
            back(actual)
            torch.testing.assert_close(
                actual, expected, equal_nan=True, msg=lambda text, info=info: f"{info.name}: {text}"
            )
            written |= {name for name in ops(back) if name.endswith("_")}
    assert len(written) > 80
