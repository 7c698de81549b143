"""`refunc.run_decompositions` beside torch's method. Times are CPU seconds of a first call on a fresh export."""

import statistics

import torch
from cases.architectures import SHALLOW
from measure import MODELS, SIZES, timed
from tables import heading, row

import refunc


def measured(architecture, dynamic, rounds):
    """refunc's seconds and nodes, then torch's. refunc's result is held against eager, at a second size if dynamic."""
    model, args, times = architecture.model(), architecture.args(int(dynamic)), []
    for _ in range(rounds):
        program = architecture.export(model, dynamic)
        seconds, ours = timed(refunc.run_decompositions, program)
        times.append(seconds)
    with torch.no_grad():
        torch.testing.assert_close(ours.module()(*args), model(*args), rtol=1e-4, atol=1e-4)
    stock_seconds, stock = timed(program.run_decompositions)  # Last, so that any warm cache favors torch.
    return statistics.median(times), len(ours.graph.nodes), stock_seconds, len(stock.graph.nodes)


def show(name, sizes, results):
    seconds, nodes, stock_seconds, stock_nodes = map(sum, zip(*results))
    cells = f"{seconds:.2f} s", f"{stock_seconds:.2f} s", f"{stock_seconds / seconds:.1f}x", f"{nodes} / {stock_nodes}"
    row(name, sizes, *cells)


def lowering(rounds):
    measured(SHALLOW["vit"], True, 1)  # Both sides import much on their first use.
    heading("`run_decompositions`", "sizes", "refunc", "torch", "speed-up", "nodes, refunc / torch")
    for sizes, dynamic in SIZES.items():
        for name, architecture in MODELS.items():
            show(name, sizes, [measured(architecture, dynamic, rounds)])
    shallow = [architecture for name, architecture in SHALLOW.items() if name != "gpt2"]  # torch fails on it.
    show(f"{len(shallow)} shallow models, summed", "static", [measured(model, False, 1) for model in shallow])
