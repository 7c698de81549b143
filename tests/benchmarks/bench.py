"""refunc beside a retrace, in one run. Times are CPU seconds on one thread; see notes/performance.md."""

import argparse
import gc
import math
import os
import platform
import statistics
import sys
import time
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import torch
from torch._functorch.aot_autograd import aot_export_module
from torch.fx.experimental.proxy_tensor import make_fx

sys.path.insert(0, str(Path(__file__).parents[1]))

from aot import aot
from cases import workloads
from legalize import legalizing
from lowering import lowering
from oracle import assert_no_writes, assert_same_call, aten, copies, module, run_aot
from reinplacing import reinplacing
from tables import heading, row

import refunc
from refunc.ir.modules import copy_module


def timed(function, *args, **kwargs):
    gc.collect()
    start = time.process_time()
    result = function(*args, **kwargs)
    return time.process_time() - start, result


def peak_megabytes(function, *args):
    gc.collect()
    tracemalloc.start()
    function(*args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def medians(rounds, *measurements):
    """Take the measurements in turn, so that a slow spell of the machine falls on all of them."""
    return [statistics.median(times) for times in zip(*([each() for each in measurements] for _ in range(rounds)))]


def stage(graph):
    return refunc.functionalize(graph, inplace=True)


def retrace(graph, args):
    return make_fx(torch.func.functionalize(graph), tracing_mode="fake")(*args)


def against_the_retrace(rounds):
    heading(
        "workload",
        "first call",
        "warm",
        "retrace",
        "recompile",
        "speed-up, first / warm",
        "peak MB, refunc / retrace",
        "nodes, given / refunc / retrace",
    )
    for name, build in workloads.WORKLOADS.items():
        graph, args = build()
        given = copy_module(graph)
        given.recompile()
        first, result = timed(stage, given)
        assert_no_writes(result)
        assert_same_call(graph, result, args)
        retraced = retrace(graph, args)
        warm, slow, floor = medians(
            rounds,
            lambda graph=graph: timed(stage, copy_module(graph))[0],
            lambda graph=graph, args=args: timed(retrace, graph, args)[0],
            lambda graph=graph: timed(graph.recompile)[0],
        )
        memory = f"{peak_megabytes(stage, copy_module(graph)):.1f} / {peak_megabytes(retrace, graph, args):.1f}"
        nodes = " / ".join(str(len(each.graph.nodes)) for each in (graph, result, retraced))
        row(
            name,
            *(f"{each * 1000:.1f} ms" for each in (first, warm, slow, floor)),
            f"{slow / first:.1f}x / {slow / warm:.1f}x",
            memory,
            nodes,
        )


def attention_by_hand(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if enable_gqa:
        k, v = (each.repeat_interleave(q.size(-3) // each.size(-3), -3) for each in (k, v))
    scores = q @ k.transpose(-2, -1) * (1 / math.sqrt(q.size(-1)) if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(torch.ones(q.size(-2), k.size(-2), dtype=torch.bool).triu(1), -math.inf)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(attn_mask.logical_not(), -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return scores.softmax(-1) @ v


BY_HAND = {
    aten.scaled_dot_product_attention.default: attention_by_hand,
    aten.silu.default: lambda x: torch.sigmoid(x) * x,
}


def entry_points(rounds):
    heading("entry point, 32-layer Llama", "first call", "warm", "stock", "stock / refunc")
    model, args = workloads.llama_module(32)
    program = torch.export.export(module(lambda self, ids: (self.model(ids),), model=model), args)
    unlifted = program.module(check_guards=False)

    def report(name, ours, stock, runnable):
        first, result = timed(ours)
        assert_same_call(model, runnable(result), args, rtol=1e-4, atol=1e-5)
        warm, slow = medians(rounds, lambda: timed(ours)[0], lambda: timed(stock)[0])
        row(name, *(f"{each:.2f} s" for each in (first, warm, slow)), f"{slow / warm:.2f}x")

    def written_out(table):
        decomposed = module(lambda self, ids: workloads._Decomposing(unlifted, table).run(ids), inner=unlifted)
        return torch.export.export(decomposed, args)

    writing = written_out(workloads.IN_PLACE_TABLE)
    assert len(refunc.analyze(writing).writes) >= 96
    report(
        "`functionalize(program)` beside `run_decompositions({})`",
        lambda: refunc.functionalize(writing),
        lambda: writing.run_decompositions({}),
        lambda result: result.module(),
    )
    options = {"args": args, "trace_joint": False, "pre_dispatch": True}
    with torch.no_grad():
        report(
            "`aot_export_module`, `pre_dispatch`",
            partial(refunc.aot_export_module, unlifted, decompositions=workloads.IN_PLACE_TABLE, **options),
            partial(aot_export_module, unlifted, decompositions=BY_HAND, **options),
            lambda result: run_aot(*result, unlifted),
        )


def scaling(rounds):
    heading("ten times the workload", "time", "peak memory")
    for build, size in ((workloads.recurrence, 500), (workloads.adamw, 200)):
        (small, _), (large, args) = build(size), build(10 * size)
        assert_same_call(large, stage(copy_module(large)), args)
        quick, slow = medians(
            rounds, *(lambda graph=graph: timed(stage, copy_module(graph))[0] for graph in (small, large))
        )
        memory = peak_megabytes(stage, copy_module(large)) / peak_megabytes(stage, copy_module(small))
        row(build.__name__, f"{slow / quick:.1f}x", f"{memory:.1f}x")


def run_times(rounds):
    heading("running the result", "refunc", "the other", "refunc / other")

    def report(name, ours, other, args):
        assert_same_call(other, ours, args)

        def once(graph):
            start = time.process_time()
            graph(*args)
            return time.process_time() - start

        with torch.no_grad():
            mine, theirs = medians(rounds * 30, lambda: once(ours), lambda: once(other))
        row(name, f"{mine * 1000:.1f} ms", f"{theirs * 1000:.1f} ms", f"{mine / theirs:.3f}x")

    graph, args = workloads.llama()
    report("llama, beside the hand-written table", stage(graph), workloads._llama(32, BY_HAND)[0], args)
    args = (torch.randn(500, 1024),)
    graph = make_fx(workloads.recurrence()[0], tracing_mode="fake")(*copies(args))
    report("recurrence at width 1,024, beside the retrace", refunc.functionalize(graph), retrace(graph, args), args)


PARTS = {
    each.__name__: each
    for each in (lowering, legalizing, aot, against_the_retrace, entry_points, scaling, run_times, reinplacing)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would print two lines for each cell of a table.
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}")
    for part in options.only or PARTS:
        PARTS[part](options.rounds)
