"""`refunc::call_`, a custom op that calls another one, for the calls that torch's functional wrapper cannot express.

The wrapper takes no op that returns what it wrote, and it lets only written arguments share a storage.
This op returns nothing, and declares as written whatever has to share. Importing refunc registers it.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Container

import torch
from torch import Tensor

from refunc import _torch
from refunc._torch import Named, OpOverload
from refunc.errors import Unsupported
from refunc.ir.layout import Layout
from refunc.ir.nested import mapped
from refunc.ir.value import Value


@torch.library.custom_op("refunc::call_", mutates_args=("written",))
def _call(op: str, arguments: str, written: list[Tensor], read: list[Tensor], sizes: list[int]) -> None:
    """`arguments` is JSON: a list of names and values, in which an object stands for what JSON cannot hold."""
    lists: dict[str, list[Tensor] | list[int]] = {"written": written, "read": read, "sizes": sizes}

    def decoded(stand_in: dict[str, str]) -> object:
        ((kind, key),) = stand_in.items()
        return (
            torch.device(key) if kind == "device" else getattr(torch, key) if kind == "torch" else lists[kind][int(key)]
        )

    _torch.op_named(op)(**dict(json.loads(arguments, object_hook=decoded)))


RELAY: OpOverload = torch.ops.refunc.call_.default


def relayed(op: OpOverload, named: Named, shared: Container[str]) -> Named:
    """The arguments with which the relay makes this call. It may write those named in `shared`."""
    lists: dict[str, list[object]] = {"written": [], "read": [], "sizes": []}

    def encoded(name: str, leaf: object) -> object:
        info = leaf.info if isinstance(leaf, Value) else leaf
        if leaf is None or isinstance(leaf, int | float | str):
            return leaf
        if isinstance(leaf, torch.device):
            return {"device": str(leaf)}
        if isinstance(leaf, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(leaf).removeprefix("torch.")}
        if name not in shared and not isinstance(info, Layout | int | torch.SymInt):
            raise Unsupported(
                f"torch has no functional form for this call of {op}, and refunc has none for its argument `{name}`. "
                "Let the op return nothing, and give it tensors that do not overlap."
            )
        kind = "written" if name in shared else "read" if isinstance(info, Layout) else "sizes"
        lists[kind].append(leaf)
        return {kind: len(lists[kind]) - 1}

    pairs = [(name, mapped(functools.partial(encoded, name), value)) for name, value in named.items()]
    return {"op": op.name(), "arguments": json.dumps(pairs), **lists}
