"""`refunc.functionalize` beside a retrace through `torch.func.functionalize`. Times are CPU time."""

import statistics
import time

import torch
from cases import workloads
from measure import timed
from oracle import assert_no_writes, assert_same_call, copies
from tables import heading, row
from torch.fx.experimental.proxy_tensor import make_fx

import refunc
from refunc.ir.modules import copy_module

WORKLOADS = {
    "32-layer Llama, with in-place attention and silu": workloads.llama,
    "AdamW step on 200 parameters": workloads.adamw,
    "499 rows of one tensor, written in turn": workloads.recurrence,
}


def functionalized(graph, args, rounds):
    """The median time, and the result."""
    runs = [timed(refunc.functionalize, copy_module(graph), inplace=True) for _ in range(rounds)]
    times, results = zip(*runs)
    assert_no_writes(results[0])
    assert_same_call(graph, results[0], args)
    return statistics.median(times), results[0]


def run_time_ratio(ours, other, args, rounds):
    """The two take turns, so that a slow spell of the machine falls on both."""

    def once(graph):
        inputs, start = copies(args), time.process_time()
        graph(*inputs)
        return time.process_time() - start

    with torch.no_grad():
        mine, theirs = map(statistics.median, zip(*((once(ours), once(other)) for _ in range(10 * rounds))))
    return mine / theirs


def functionalizing(rounds):
    heading("`functionalize`", "refunc", "retrace", "speed-up", "nodes, refunc / retrace", "run time, refunc / retrace")
    for name, build in WORKLOADS.items():
        graph, args = build()
        seconds, result = functionalized(graph, args, rounds)
        slow, retraced = timed(make_fx(torch.func.functionalize(graph), tracing_mode="fake"), *args)
        nodes = f"{len(result.graph.nodes)} / {len(retraced.graph.nodes)}"
        ratio = run_time_ratio(result, retraced, args, rounds)
        row(name, f"{seconds:.2f} s", f"{slow:.2f} s", f"{slow / seconds:.1f}x", nodes, f"{ratio:.2f}")
    heading("ten times the workload", "time")
    for name, build, size in (("AdamW step", workloads.adamw, 100), ("rows in turn", workloads.recurrence, 250)):
        small, large = (functionalized(*build(size * factor), rounds)[0] for factor in (1, 10))
        row(name, f"{large / small:.1f}x")
