"""The calls of the modules whose signatures are to be preserved."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from refunc._torch import pytree
from refunc.ir.nested import leaves
from refunc.ir.value import Argument, Value
from refunc.tracing.recorder import ModelRecorder


class Call(NamedTuple):
    name: str  # The module's path, and from its second call on, as in `layer@1`, the number of earlier ones.
    inputs: list[Argument]
    in_spec: pytree.TreeSpec
    outputs: list[Argument]
    out_spec: pytree.TreeSpec


@contextlib.contextmanager
def noted(mod: torch.nn.Module, paths: Sequence[str], recorder: ModelRecorder) -> Iterator[list[Call]]:
    calls: list[Call] = []
    entered: list[tuple[list[Argument], pytree.TreeSpec]] = []

    def flat(tree: object) -> tuple[list[Argument], pytree.TreeSpec]:
        given, spec = pytree.tree_flatten(tree)
        values = list(map(recorder.output, given))
        for value in leaves(values, Value):
            value.live = True
        return values, spec

    def leave(path: str, _module: object, _args: object, results: object) -> None:
        earlier = sum(call.name.partition("@")[0] == path for call in calls)
        calls.append(Call(f"{path}@{earlier}" if earlier else path, *entered.pop(), *flat(results)))

    with contextlib.ExitStack() as hooks:
        for path in paths:
            module = mod.get_submodule(path)
            hooks.enter_context(
                module.register_forward_pre_hook(lambda _, *call: entered.append(flat(call)), with_kwargs=True)
            )
            hooks.enter_context(module.register_forward_hook(functools.partial(leave, path)))
        yield calls
