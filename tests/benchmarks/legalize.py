"""`Legalize` and `Simplify` to an accelerator's ops, beside torch's lowering to Core ATen, and under a device's limits.

Times are CPU seconds of a first call on a fresh export.
"""

import statistics

import torch
from cases.accelerator import ACCELERATOR
from cases.architectures import SHALLOW
from cases.limits import TO_32_BITS, assert_within, up_to_rank
from measure import MODELS, SIZES, timed
from tables import heading, row

from refunc.passes import Legalize, Pipeline, Simplify


def seconds_to_lower(architecture, model, dynamic, rounds, selects=ACCELERATOR, narrow=None):
    """The result is held against eager, at a second size if dynamic."""
    lower, times = Pipeline([Legalize(selects, for_runtime=True, narrow=narrow), Simplify(selects)]), []
    for _ in range(rounds):
        seconds, (result, _) = timed(lower, architecture.export(model, dynamic))
        times.append(seconds)
    assert_within(result, selects, narrow or ())
    args = architecture.args(int(dynamic))
    with torch.no_grad():
        torch.testing.assert_close(tuple(ACCELERATOR.run(result, *args)), model(*args), rtol=1e-4, atol=1e-4)
    return statistics.median(times)


def legalizing(rounds):
    seconds_to_lower(SHALLOW["vit"], SHALLOW["vit"].model(), True, 1)  # Much is imported on its first use.
    heading("`Legalize`", "sizes", "to 45 ops", "torch, to Core ATen", "speed-up", "with rank 4 and 32 bits")
    for sizes, dynamic in SIZES.items():
        for name, architecture in MODELS.items():
            case = architecture, architecture.model(), dynamic
            plain = seconds_to_lower(*case, rounds)
            limited = seconds_to_lower(*case, 1, up_to_rank(4, ACCELERATOR), TO_32_BITS)
            stock, _ = timed(architecture.export(*case[1:]).run_decompositions)
            row(name, sizes, f"{plain:.2f} s", f"{stock:.2f} s", f"{stock / plain:.1f}x", f"{limited:.2f} s")
