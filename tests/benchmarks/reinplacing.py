"""What a call costs once the writes are back, beside the re-inplacers of torch.fx and Inductor.

Each cell is ms per call / peak MiB. Times are medians of CPU time, of calls taken in turn on one thread.
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
from torch._inductor.fx_passes.reinplace import reinplace_inplaceable_ops
from torch._inductor.fx_utils import FakeTensorUpdater
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.reinplace import reinplace as fx_reinplace

sys.path.insert(0, str(Path(__file__).parents[1]))

from cases.stateful import WORKLOADS, allocated
from measure import main
from tables import heading, row

import refunc

SHOWN = ("kv_index_copy", "kv_index_put", "stacked_index_put", "stacked_custom_op", "adamw", "embedding")


def milliseconds(calls, rounds):
    def once(call):
        """CPU time is coarse, so a short call is repeated."""
        start, count = time.process_time(), 0
        while not count or time.process_time() - start < 0.01:
            call()
            count += 1
        return (time.process_time() - start) * 1e3 / count

    with torch.no_grad():
        times = [[once(call) for call in calls] for _ in range(2 + 3 * rounds)]
    return [statistics.median(column) for column in zip(*times[2:])]


def cells(times, calls):
    return [f"{ms:.3g} / {allocated(call).peak / 2**20:.3g}" for ms, call in zip(times, calls)]


def flat_graph(build):
    """A GraphModule that takes its state as arguments, which is what the two other tools work on."""
    model, args = build()
    state = {**dict(model.named_parameters()), **dict(model.named_buffers())}

    def call(*flat):
        return torch.func.functional_call(model, dict(zip(state, flat)), flat[len(state) :])

    flat = (*state.values(), *args)
    return make_fx(call, tracing_mode="fake")(*flat), flat


def by_fx(graph, args):
    return fx_reinplace(graph, *args)


def by_inductor(graph, args):
    with V.set_fake_mode(graph.graph.find_nodes(op="placeholder")[0].meta["val"].fake_mode):
        reinplace_inplaceable_ops(FakeTensorUpdater(graph), graph.graph)
    graph.recompile()
    return graph


def reinplacing(rounds):
    heading("ms / peak MiB", "mutating", "functional", "`reinplace`", "`torch.fx`", "Inductor's pass")
    for name in SHOWN:
        graph, args = flat_graph(WORKLOADS[name])
        tools = (lambda graph, args: graph, lambda graph, args: refunc.reinplace(graph), by_fx, by_inductor)
        graphs = [graph, *(tool(refunc.functionalize(graph), args) for tool in tools)]
        calls = [partial(variant, *args) for variant in graphs]
        # Apart, since freeing a copy of the state slows down whichever call comes next.
        mutating, back = milliseconds(calls[0:3:2], 3 * rounds)
        functional, fx, inductor = milliseconds([calls[1], *calls[3:]], rounds)
        row(name, *cells((mutating, functional, back, fx, inductor), calls))


def compiled(rounds):
    heading("compiled by Inductor, ms / peak MiB", "mutating", "after refunc and `reinplace`", "ratio")
    for name, build in WORKLOADS.items():
        torch.compiler.reset()
        args = build()[1]
        programs = torch.export.export(build()[0], args), refunc.reinplace(refunc.export(build()[0], args))
        calls = [partial(torch.compile(program.module()), *args) for program in programs]
        times = milliseconds(calls, 3 * rounds)
        row(name, *cells(times, calls), f"{times[1] / times[0]:.2f}")


def in_executorch(rounds):
    from executorch.exir import ExecutorchBackendConfig, to_edge
    from executorch.runtime import Runtime

    def loaded(name, passes):
        model, args = WORKLOADS[name]()
        program = to_edge(refunc.export(model, args)).to_executorch(ExecutorchBackendConfig(passes=passes))
        file = Runtime.get().load_program(program.buffer)
        method = file.load_method("forward")
        planned = sum(program.executorch_program.execution_plan[0].non_const_buffer_sizes)
        return (lambda keep_alive=file: method.execute(args)), planned / 2**20

    heading("in ExecuTorch, ms / planned MiB", "default", "`Reinplace.for_executorch()`", "speed-up")
    for name in ("cache_only", "kv_index_put", "stacked_index_put"):
        calls, planned = zip(*(loaded(name, passes) for passes in ([], [refunc.passes.Reinplace.for_executorch()])))
        times = milliseconds(calls, rounds)
        row(name, *(f"{ms:.3g} / {size:.0f}" for ms, size in zip(times, planned)), f"{times[0] / times[1]:.1f}x")


if __name__ == "__main__":  # Inductor needs a C++ compiler and some minutes, so it is not a part of `make bench`.
    main(__doc__, compiled)
