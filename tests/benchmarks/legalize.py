"""`Legalize` and `Simplify` to an accelerator's ops, beside torch's lowering to Core ATen.

Times are CPU seconds of a first call on a fresh export.
"""

import gc
import statistics
import time

import torch
from cases.accelerator import ACCELERATOR
from cases.architectures import DEEP, SHALLOW
from tables import heading, row
from torch.export import ExportedProgram


def first_call(lower, architecture, model, dynamic):
    program = architecture.export(model, dynamic)
    gc.collect()
    start = time.process_time()
    result = lower(program)
    return time.process_time() - start, result


def measured(architecture, dynamic, rounds):
    """refunc's seconds and nodes, then torch's. refunc's result is held against eager, at a second size if dynamic."""
    model, args, runs = architecture.model(), architecture.args(int(dynamic)), []
    for _ in range(rounds):
        seconds, result = first_call(ACCELERATOR.lower, architecture, model, dynamic)
        with torch.no_grad():
            torch.testing.assert_close(tuple(ACCELERATOR.run(result, *args)), model(*args), rtol=1e-4, atol=1e-4)
        stock_seconds, stock = first_call(ExportedProgram.run_decompositions, architecture, model, dynamic)
        runs.append((seconds, len(result.graph.nodes), stock_seconds, len(stock.graph.nodes)))
    return [statistics.median(column) for column in zip(*runs)]


def legalizing(rounds):
    """torch takes most of a minute on the largest model, so this runs a fifth as often as the other measurements."""
    measured(SHALLOW["vit"], True, 1)  # Both sides import much on their first use.
    heading("model", "sizes", "refunc, to 45 ops", "torch, to Core ATen", "speed-up", "nodes")
    for dynamic in (False, True):
        for name, architecture in DEEP.items():
            seconds, nodes, stock_seconds, stock_nodes = measured(architecture, dynamic, max(1, rounds // 5))
            cells = name, "dynamic" if dynamic else "static", f"{seconds:.2f} s", f"{stock_seconds:.2f} s"
            row(*cells, f"{stock_seconds / seconds:.1f}x", f"{nodes:.0f} and {stock_nodes:.0f}")
