"""Constructing an ExportedProgram without the two costs that would be a third of an export."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import Graph, GraphModule

_MADE_BY_RECOMPILE = ("_code", "_lineno_map", "_prologue_start")
_NEED_CODE = ("forward", "__reduce__", "__reduce_package__", *_MADE_BY_RECOMPILE)


class _CachedSignature(ExportGraphSignature):
    """The verifier reads these once for each mutation, and torch works them out on each read."""

    buffers = functools.cached_property(vars(ExportGraphSignature)["buffers"].fget)
    buffers_to_mutate = functools.cached_property(vars(ExportGraphSignature)["buffers_to_mutate"].fget)
    parameters_to_mutate = functools.cached_property(vars(ExportGraphSignature)["parameters_to_mutate"].fget)
    user_inputs_to_mutate = functools.cached_property(vars(ExportGraphSignature)["user_inputs_to_mutate"].fget)


def new_program(module: GraphModule, signature: ExportGraphSignature, **parts: Any) -> ExportedProgram:
    """It is verified as any other. Its Python code is generated on first use: `module()` and hosts read the graph."""
    graph = module.graph
    vars(graph)["python_code"] = Graph().python_code
    try:
        cached = _CachedSignature(signature.input_specs, signature.output_specs)
        program = ExportedProgram(module, graph, cached, **parts)
    finally:
        del vars(graph)["python_code"]
    program._graph_signature, module = signature, program.graph_module
    for name in _MADE_BY_RECOMPILE:
        del vars(module)[name]
    for name in _NEED_CODE:  # Each GraphModule has a class of its own.
        setattr(type(module), name, _Deferred(module, name))
    return program


class _Deferred:
    """torch's `_LazyGraphModule` stays lazy, so that its `recompile` would not reach an edited subgraph."""

    def __init__(self, module: GraphModule, name: str) -> None:
        self._module, self._name = module, name

    def __get__(self, instance: object, cls: type) -> object:
        if "_code" not in vars(self._module):
            self._module.recompile()
        for name in _NEED_CODE:
            if isinstance(vars(cls).get(name), _Deferred):
                with contextlib.suppress(AttributeError):  # Another thread was first.
                    delattr(cls, name)
        return getattr(cls if instance is None else instance, self._name)
