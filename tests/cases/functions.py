"""Plain functions as programs."""

import torch
from oracle import module
from torch.export import ExportedProgram


def exported(fn, *args, **options):
    return torch.export.export(module(lambda self, *inputs: fn(*inputs)), args, **options)


def runnable(graph):
    return graph.module() if isinstance(graph, ExportedProgram) else graph
