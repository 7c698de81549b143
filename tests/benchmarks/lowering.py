"""`refunc.run_decompositions` beside torch's method. Times are CPU seconds of a first call on a fresh export."""

import gc
import statistics
import time

import torch
from cases.architectures import DEEP, SHALLOW
from tables import heading, row
from torch.export import ExportedProgram

import refunc


def first_call(lower, architecture, model, dynamic):
    """Seconds and nodes. The result is held against eager, at a second size if it is dynamic."""
    program = architecture.export(model, dynamic)
    gc.collect()
    start = time.process_time()
    result = lower(program)
    seconds = time.process_time() - start
    args = architecture.args(int(dynamic))
    with torch.no_grad():
        torch.testing.assert_close(result.module()(*args), model(*args), rtol=1e-4, atol=1e-4)
    return seconds, len(result.graph.nodes)


def measured(architecture, dynamic, rounds):
    """refunc's seconds and nodes, then torch's. None if torch's method fails."""
    model, runs = architecture.model(), []
    for _ in range(rounds):
        ours = first_call(refunc.run_decompositions, architecture, model, dynamic)
        try:
            runs.append((*ours, *first_call(ExportedProgram.run_decompositions, architecture, model, dynamic)))
        except (RuntimeError, ValueError):
            return None
    return [statistics.median(column) for column in zip(*runs)]


def show(name, dynamic, results):
    seconds, _, stock_seconds, _ = map(sum, zip(*results))
    most = max(nodes / stock_nodes for _, nodes, _, stock_nodes in results)
    cells = name, "dynamic" if dynamic else "static", f"{seconds:.2f} s", f"{stock_seconds:.2f} s"
    row(*cells, f"{stock_seconds / seconds:.1f}x", f"{most:.3f}")


def lowering(rounds):
    """torch takes most of a minute on the largest model, so this runs a fifth as often as the other measurements."""
    rounds = max(1, rounds // 5)
    measured(SHALLOW["vit"], True, 1)  # Both sides import much on their first use.
    heading("model", "sizes", "refunc", "torch", "speed-up", "nodes, at most")
    for dynamic in (False, True):
        for name, architecture in DEEP.items():
            show(name, dynamic, [measured(architecture, dynamic, rounds)])
        results = {name: measured(architecture, dynamic, rounds) for name, architecture in SHALLOW.items()}
        failed = "".join(f"; torch fails on {name}" for name, result in results.items() if result is None)
        both = [result for result in results.values() if result]
        show(f"{len(both)} shallow models, summed{failed}", dynamic, both)
