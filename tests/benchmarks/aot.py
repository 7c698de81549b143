"""`refunc.aot_export_module` beside torch's. Times are CPU seconds of a first call on a fresh model."""

import copy
import gc
import statistics
import time

import torch
from cases.architectures import DEEP, SHALLOW
from oracle import module
from tables import heading, row
from torch._decomp import core_aten_decompositions
from torch._functorch.aot_autograd import aot_export_module

import refunc

STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODELS = {
    "llama, 8 layers": SHALLOW["llama"].having(num_hidden_layers=8),
    "llama, 32 layers": DEEP["llama, 32 layers"],
    "bert, 12 layers": DEEP["bert, 12 layers"].having(**STILL),
    "resnet, 50 layers": DEEP["resnet, 50 layers"],
}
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
        return (sum(each.sin().mean() for each in outputs),) if joint else outputs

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


def first_call(export, architecture, joint, table, dynamic):
    """Only refunc's result is held against eager: under the core table, torch's gradients of attention are wrong."""
    model, x = build(architecture, joint)
    options = {"trace_joint": joint, "output_loss_index": 0 if joint else None, "dynamic_shapes": dynamic}
    gc.collect()
    start = time.process_time()
    result = export(model, (x,), decompositions=table, **options)
    seconds = time.process_time() - start
    if export is refunc.aot_export_module:
        assert_equals_eager(model, x, *result)
    return seconds


def cell(rounds, *case):
    runs = [[first_call(each, *case) for each in (refunc.aot_export_module, aot_export_module)] for _ in range(rounds)]
    ours, stock = map(statistics.median, zip(*runs))
    return f"{ours:.2f} s, {stock / ours:.1f}x"


def aot(rounds):
    """torch takes over a minute on the largest model, so this runs a fifth as often as the other measurements."""
    rounds = max(1, rounds // 5)
    for dynamic in (False, True):  # Both sides import much on their first use.
        cell(1, SHALLOW["llama"], True, CORE, dynamic)
    heading("model", "sizes", "inference", "inference, core table", "joint", "joint, core table")
    for dynamic in (False, True):
        for name, architecture in MODELS.items():
            cells = [
                cell(rounds, architecture, joint, table, dynamic) for joint in (False, True) for table in (None, CORE)
            ]
            row(name, "dynamic" if dynamic else "static", *cells)
