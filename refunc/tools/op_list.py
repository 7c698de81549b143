"""A backend as the command line describes it, and what a program lacks of it."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from refunc import _torch
from refunc.driver.run import is_plainly_functional
from refunc.errors import InputError, op_name, warn
from refunc.legalize.calls import tensors_at
from refunc.legalize.narrow_call import read_narrow
from refunc.legalize.refusal import NoLoweringError
from refunc.ops.selection import Selector, ops_named, read_selection
from refunc.passes import Legalize, Simplify
from refunc.simplify.views import impossible_views
from refunc.tools.findings import counted

_HALVED = {"int64": "int32", "int32": "int16", "float64": "float32", "float32": "float16"}


@dataclass(frozen=True)
class Device:
    ops: Sequence[object] | None = None  # None stands for Core ATen.
    max_rank: int | None = None
    narrow: Mapping[torch.dtype, torch.dtype] = field(default_factory=dict)
    approximate: bool = False

    @functools.cached_property
    def selects(self) -> Selector:
        has_op, limit = _is_core if self.ops is None else read_selection(self.ops, "ops"), self.max_rank
        if limit is None:
            return has_op
        return lambda node: has_op(node) and all(tensor.dim() <= limit for tensor in tensors_at(node))

    @property
    def legalize(self) -> Legalize:
        return Legalize(self.selects, for_runtime=True, approximate=self.approximate, narrow=self.narrow)


def _is_core(node: Node) -> bool:
    """With control flow, and without regions such as that of `no_grad`."""
    if isinstance(node.target, _torch.HigherOrderOperator):
        return node.target.name() in ("cond", "while_loop", "map_impl", "scan")
    return torch.Tag.core in getattr(node.target, "tags", ())


@dataclass(frozen=True)
class Gap:
    """What lies between a program and a device."""

    calls: dict[str, int]  # Of each op that the device rejects.
    error: NoLoweringError | None = None

    def __str__(self) -> str:
        if not self.calls:
            return "every op is in the list"
        lines = [f"{name}, {counted(count, 'call')}" for name, count in self.calls.items()]
        verdict = _in_one_line(self.error) if self.error else "`fix --ops` can lower the program"
        return "\n".join([*lines, f"{counted(len(self.calls), 'op')} missing from the list; {verdict}"])


def _in_one_line(error: NoLoweringError) -> str:
    sentences = [f"cannot lower {', '.join(error.unreachable)} to the ops in the list.", *error.reasons]
    sentences += ["--approximate would help, at a loss of precision."] if "approximate" in error.options else []
    sentences += [f"The fewest ops found that would be enough: {', '.join(error.additions)}"] if error.additions else []
    return " ".join(sentences)


def gap_to(device: Device, program: ExportedProgram) -> Gap:
    calls = collections.Counter(op_name(node.target) for node in device.legalize.illegal_nodes(program))
    try:
        device.legalize(program)
    except NoLoweringError as error:
        return Gap(calls, error)
    return Gap(calls)


def gaps_as_json(gaps: Mapping[str, Gap]) -> dict[str, object]:
    """`gaps` is by the name of the program."""
    calls = ((program, op, count) for program, gap in gaps.items() for op, count in gap.calls.items())
    errors = [gap.error for gap in gaps.values() if gap.error]
    return {
        "missing": [{"program": program, "op": op, "calls": count} for program, op, count in calls],
        "unreachable": sorted({op for error in errors for op in error.unreachable}),
        "add": sorted({op for error in errors for op in error.additions}),
    }


def lowered_to(device: Device, program: ExportedProgram) -> ExportedProgram:
    try:
        lowered = device.legalize(program).graph_module
    except NoLoweringError as error:
        raise InputError(_in_one_line(error)) from error
    if views := impossible_views(lowered.graph_module):
        warn(f"the list has no op that copies, so torch cannot run the result: {counted(len(views), 'view')} must copy")
    if not is_plainly_functional(lowered):  # The list has in-place ops, and the program uses them.
        return lowered
    # `Simplify` never adds a `clone`. Where it may, it keeps the copies without which torch could not run the file.
    simplify = Simplify(lambda node: node.target is torch.ops.aten.clone.default or device.selects(node))
    return simplify(lowered).graph_module


def read_ops(path: Path) -> list[object]:
    """One name a line. Without an overload, it stands for all of them."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read {path}: it is not UTF-8 text; save it in that encoding") from error
    if not (names := [name for line in lines if (name := line.partition("#")[0].strip())]):
        raise InputError(f"{path} names no op; write one name a line, such as aten.add.Tensor")
    return ops_named(names, str(path), importing="Name the module that defines a custom op with --import")


def read_dtypes(words: Sequence[str]) -> dict[torch.dtype, torch.dtype]:
    """Each word lists pairs such as `int64=int32`, with commas between. A dtype alone is narrowed to half its size."""
    pairs = (pair.replace(":", "=").replace("torch.", "").partition("=") for word in words for pair in word.split(","))
    names = {wide.strip(): narrow.strip() or _HALVED.get(wide.strip(), wide.strip()) for wide, _, narrow in pairs}
    for name in (*names, *names.values()):
        if not isinstance(vars(torch).get(name), torch.dtype):
            raise InputError(f"--narrow takes pairs of dtypes such as int64=int32, and `{name}` is no dtype")
    return read_narrow({getattr(torch, wide): getattr(torch, narrow) for wide, narrow in names.items()})
