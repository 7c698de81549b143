"""From a module to a graph, beside torch's own calls. Times are CPU seconds of a first call on a fresh model."""

import copy
import statistics
import tracemalloc

import torch
from cases.architectures import SHALLOW
from measure import MODELS, timed
from oracle import module, run_aot
from tables import heading, row
from torch._functorch.aot_autograd import aot_export_module as stock_aot_export_module

import refunc


def with_loss(model):
    return module(lambda self, *inputs: (sum(output.sin().mean() for output in self.model(inputs)),), model=model)


def training_step(model):
    def forward(self, *inputs):
        self.optimizer.zero_grad()
        (loss,) = self.loss(*inputs)
        loss.backward()
        self.optimizer.step()
        return (loss.detach(),)

    return module(forward, loss=with_loss(model), optimizer=torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9))


def for_aot_autograd(model, args):
    """Left to build its own mask, transformers reads a tensor's value, which AOTAutograd cannot trace."""
    inner, (inputs,) = model.inner, args
    is_text = not inputs[0].is_floating_point()
    masks = {"attention_mask": torch.ones(2, 1, 6, 6, dtype=torch.bool).tril()} if is_text else {}

    def forward(self, inputs):
        return self.inner(inputs[0], **dict(self.named_buffers(recurse=False))).to_tuple()

    return module(forward, masks, inner=inner), inputs[:1]


def exporting_job(lowers, dynamic):
    def job(architecture, ours):
        model, args = architecture.model(), architecture.args()
        shapes = (tuple(dict.fromkeys(architecture.dims, torch.export.Dim.AUTO) for _ in args[0]),) if dynamic else None

        def run():
            program = (refunc.export if ours else torch.export.export)(model, args, dynamic_shapes=shapes)
            return (refunc.run_decompositions(program) if ours else program.run_decompositions()) if lowers else program

        return run, lambda program: (program.module(), model, architecture.args(int(dynamic)))

    return job


def step_job(architecture, ours):
    """torch exports no step. Its joint graph, which has no optimizer, is the nearest."""
    model, inputs = for_aot_autograd(architecture.model().train(), architecture.args())
    if not ours:
        return lambda: stock_aot_export_module(with_loss(model), inputs, trace_joint=True, output_loss_index=0), None
    step = training_step(model.double())
    inputs = tuple(tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs)
    eager = training_step(copy.deepcopy(model))
    return lambda: refunc.export(step, inputs), lambda program: (program.module(), eager, inputs)


def pre_dispatch_job(architecture, ours):
    model, inputs = for_aot_autograd(architecture.model(), architecture.args())
    export = refunc.aot_export_module if ours else stock_aot_export_module
    run = lambda: export(model, (inputs,), trace_joint=False, pre_dispatch=True)  # noqa: E731
    return run, lambda result: (run_aot(*result, model), model, (inputs,))


JOBS = {
    "`export`": exporting_job(lowers=False, dynamic=False),
    "`export`, dynamic": exporting_job(lowers=False, dynamic=True),
    "`export` and `run_decompositions`": exporting_job(lowers=True, dynamic=False),
    "`export` and `run_decompositions`, dynamic": exporting_job(lowers=True, dynamic=True),
    "`export` of a training step": step_job,
    "`aot_export_module(pre_dispatch=True)`": pre_dispatch_job,
}


def speed(job, architecture, rounds):
    times = []
    for _ in range(rounds):
        run, checked = job(architecture, ours=True)
        seconds, result = timed(run)
        times.append(seconds)
    candidate, eager, args = checked(result)
    for _ in range(2):
        torch.testing.assert_close(candidate(*args), eager(*args), rtol=1e-4, atol=1e-4)
    seconds, stock_seconds = statistics.median(times), timed(job(architecture, ours=False)[0])[0]
    return f"{seconds:.2f} s, {stock_seconds / seconds:.1f}x"


def peak_megabytes(job, architecture, ours):
    run, _ = job(architecture, ours)
    tracemalloc.start()
    try:
        timed(run)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def exporting(rounds):
    for job in JOBS.values():  # Both sides import much on their first use.
        speed(job, SHALLOW["vit"], 1)
    heading("from a module, by", *MODELS, "peak MB on BERT, refunc / torch")
    for name, job in JOBS.items():
        peaks = (peak_megabytes(job, MODELS["bert, 12 layers"], ours) for ours in (True, False))
        row(name, *(speed(job, model, rounds) for model in MODELS.values()), "{:.0f} / {:.0f}".format(*peaks))
