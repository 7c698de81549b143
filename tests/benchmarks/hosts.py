"""Whole exports, with `patch_torch` and without. It needs the environment of `make test-backends`.

Each export runs in a fork of its own, so that neither side warms a cache for the other. Times are CPU seconds.
"""

import collections
import contextlib
import logging
import multiprocessing
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import onnxruntime
import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.runtime import Runtime
from measure import MODELS, main
from reinplacing import in_executorch
from tables import heading, row
from torch.export import ExportedProgram

import refunc


def through_executorch(program, step, partitioners):
    with step("edge"):
        edge = exir.to_edge_transform_and_lower(program, partitioner=partitioners)
    with step("file"):
        data = edge.to_executorch().buffer

    def run(args):
        loaded = Runtime.get().load_program(data)  # The method does not keep its program alive.
        return loaded.load_method("forward").execute(args)[0].clone()

    return run


def through_onnx(program, step):
    with step("file"):
        data = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()

    def run(args):
        session = onnxruntime.InferenceSession(data)
        return torch.from_numpy(
            session.run(None, {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), args)})[0]
        )

    return run


HOSTS = {
    "portable": lambda program, step: through_executorch(program, step, []),
    "xnnpack": lambda program, step: through_executorch(program, step, [XnnpackPartitioner()]),
    "onnx": through_onnx,
}


def measure(host, name, patched):
    """Seconds by step. Those of the lowering calls are taken out of the step that makes them."""
    seconds, model = collections.Counter(), MODELS[name].model()

    @contextlib.contextmanager
    def step(label):
        start, inner = time.process_time(), seconds["lowering"]
        yield
        seconds[label] += time.process_time() - start - (seconds["lowering"] - inner)

    with refunc.patch_torch() if patched else contextlib.nullcontext():
        timed = step("lowering")(ExportedProgram.run_decompositions)
        with mock.patch.object(ExportedProgram, "run_decompositions", timed):
            with step("export"):
                program = MODELS[name].export(model, False)
            run = HOSTS[host](program, step)
    (inputs,) = MODELS[name].args()
    with torch.no_grad():
        torch.testing.assert_close(run(inputs), model(inputs)[0], rtol=1e-3, atol=1e-3)
    return seconds


def medians(host, name, patched, rounds):
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        runs = pool.starmap(measure, [(host, name, patched)] * rounds, 1)
    return {label: statistics.median(run[label] for run in runs) for label in ("export", "lowering", "edge", "file")}


def hosts(rounds):
    heading("host", "model", "torch", "patched", "end to end", "lowering alone", "what is left")
    for host in HOSTS:
        for name in ("llama, 8 layers", "resnet, 50 layers"):
            stock, ours = (medians(host, name, patched, rounds) for patched in (False, True))
            before, after = sum(stock.values()), sum(ours.values())
            left = ", ".join(f"{label} {seconds / after:.0%}" for label, seconds in ours.items() if seconds)
            ratios = f"{before / after:.2f}x", f"{stock['lowering'] / ours['lowering']:.1f}x"
            row(host, name, f"{before:.1f} s", f"{after:.1f} s", *ratios, left)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main(__doc__, hosts, in_executorch)
