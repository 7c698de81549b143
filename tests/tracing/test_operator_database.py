"""`export` over PyTorch's operator database: eager's answer wherever torch's export gives it, also once loaded.

REFUNC_EVERY=1 runs every op; by default it is each thirtieth.
"""

import os

import pytest
import torch
from frontends.test_aot_operator_database import DEFINED, LAYOUTS, SEE_STRIDES, assert_close, fresh, model_for
from oracle import reloaded

import refunc

EVERY = int(os.environ.get("REFUNC_EVERY", "30"))


@pytest.mark.parametrize("info", DEFINED[::EVERY], ids=lambda info: info.full_name)
@pytest.mark.filterwarnings("ignore")
def test_program_equals_eager_or_fails_where_torchs_does(info):
    dtypes = [dtype for dtype in (torch.float32, torch.int64, torch.complex64) if info.supports_dtype(dtype, "cpu")]
    samples = list(info.sample_inputs("cpu", dtypes[0])) if dtypes else []
    layouts, judged = ["dense"] if info.name.startswith(SEE_STRIDES) else list(LAYOUTS), 0
    for turn, sample in enumerate(samples[:: -1 - len(samples) // 2]):
        model, tensors = model_for(info, sample, joint=False)
        layout = layouts[(turn + DEFINED.index(info)) % len(layouts)]

        def outcome(run, tensors=tensors, layout=layout):
            return run(*(inputs := fresh(tensors, layout))), inputs

        def exported(export, then, model=model, tensors=tensors, layout=layout, dynamic=turn):
            shapes = (
                (tuple([torch.export.Dim.AUTO] * tensor.dim() for tensor in tensors),) if dynamic and tensors else None
            )
            return outcome(then(export(model, tuple(fresh(tensors, layout)), dynamic_shapes=shapes)).module())

        try:
            expected = outcome(model)
        except Exception:
            continue
        for then in (lambda program: program, reloaded):
            try:
                actual = exported(refunc.export, then)
            except Exception as error:
                if is_right(lambda then=then: exported(torch.export.export, then), expected):
                    raise
                assert then is reloaded or isinstance(error, refunc.RefuncError)
                break
            assert_close(actual, expected)
            judged += 1
    if not judged:
        pytest.skip("eager rejects the samples, or no tracer can take them")


def is_right(run, expected):
    try:
        assert_close(run(), expected)
    except Exception:
        return False
    return True
