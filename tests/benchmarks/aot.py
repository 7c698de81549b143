"""`refunc.aot_export_module` beside torch's. Times are CPU seconds of a first call on a fresh model."""

import copy
import statistics

import torch
from cases.architectures import SHALLOW
from measure import MODELS, SIZES, timed
from oracle import module
from tables import heading, row
from torch._decomp import core_aten_decompositions
from torch._functorch.aot_autograd import aot_export_module

import refunc

CORE = dict(core_aten_decompositions().items())


def build(architecture, joint):
    """For a joint graph, the model returns one loss that every parameter reaches."""

    def forward(self, x):
        # Left to build its own mask, transformers reads a tensor's value, which torch's call cannot trace.
        rows, length = x.shape[:2]
        mask = (
            {"attention_mask": x.new_ones(rows, 1, length, length).tril() > 0} if architecture.kind == "llama" else {}
        )
        outputs = self.inner(x, **mask).to_tuple()
        return (sum(output.sin().mean() for output in outputs),) if joint else outputs

    x = architecture.args()[0][0]
    model = module(forward, inner=architecture.model().inner).train(joint).double()
    return model, x.double() if x.is_floating_point() else x


def assert_equals_eager(model, x, graph, signature):
    with torch.no_grad():
        results = graph(*model.parameters(), *model.buffers(), x)
    outputs = (eager := copy.deepcopy(model))(x)
    updates = map(eager.get_buffer, signature.buffers_to_mutate.values())
    gradients = torch.autograd.grad(outputs[0], [*eager.parameters()]) if signature.backward_signature else ()
    torch.testing.assert_close(list(results), [*updates, *outputs, *gradients], rtol=1e-4, atol=1e-5)


def first_call(export, architecture, joint, dynamic):
    """Only refunc's result is held against eager: under the core table, torch's gradients of attention are wrong."""
    model, x = build(architecture, joint)
    options = {"trace_joint": joint, "output_loss_index": 0 if joint else None, "dynamic_shapes": dynamic}
    seconds, result = timed(export, model, (x,), decompositions=CORE if joint else None, **options)
    if export is refunc.aot_export_module:
        assert_equals_eager(model, x, *result)
    return seconds


def cells(rounds, *case):
    ours = statistics.median(first_call(refunc.aot_export_module, *case) for _ in range(rounds))
    return f"{ours:.2f} s", f"{first_call(aot_export_module, *case) / ours:.1f}x"


def aot(rounds):
    cells(1, SHALLOW["vit"], True, True)  # Both sides import much on their first use.
    heading("`aot_export_module`", "sizes", "inference", "speed-up", "joint, core table", "speed-up")
    for sizes, dynamic in SIZES.items():
        for name, architecture in MODELS.items():
            row(name, sizes, *cells(rounds, architecture, False, dynamic), *cells(rounds, architecture, True, dynamic))
