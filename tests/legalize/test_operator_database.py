"""PyTorch's operator database, lowered to an accelerator's ops and run as that would run it.

REFUNC_EVERY=1 runs every op; by default it is each ninety-sixth. An op with no lowering is reported as skipped.
"""

import os
import warnings

import pytest
import torch
from cases.accelerator import ACCELERATOR
from decompose.test_operator_database import DEFINED, programs
from torch.utils import _pytree as pytree

from refunc.legalize.refusal import NoLoweringError

EVERY = int(os.environ.get("REFUNC_EVERY", "96"))


@pytest.mark.parametrize("info", DEFINED[::EVERY], ids=lambda info: info.full_name)
def test_what_reaches_the_accelerator_equals_eager(info):
    judged = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for program, _, args, (expected, _) in programs(info, dynamic=False):
            try:
                lowered = ACCELERATOR.lower(program)
            except NoLoweringError:
                pytest.skip("no lowering")
            expected = pytree.tree_leaves(expected)
            actual = ACCELERATOR.run(lowered, *args)
            torch.testing.assert_close(
                actual[len(actual) - len(expected) :], expected, rtol=1e-3, atol=1e-4, equal_nan=True
            )
            judged += 1
    if not judged:
        pytest.skip("torch cannot export it")
