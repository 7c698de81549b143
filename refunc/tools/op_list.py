"""A backend's ops as a file of names, and what a program lacks of them."""

from __future__ import annotations

import collections
import difflib
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.export import ExportedProgram

from refunc import _torch
from refunc.driver.run import is_plainly_functional
from refunc.errors import InputError, op_name, warn
from refunc.legalize.missing import NoWayDown
from refunc.legalize.strides import impossible_views
from refunc.passes import Legalize, Simplify
from refunc.tools.findings import counted

Ops = list[object]
_LONGEST = 120  # Of a line that is quoted.


@dataclass(frozen=True)
class Gap:
    """What lies between a program and a list of ops."""

    calls: dict[str, int]  # Of each op that is not in the list.
    unreachable: list[str]  # The ops that are left once all else is lowered.
    additions: list[str]

    def __str__(self) -> str:
        if not self.calls:
            return "every op is in the list"
        lines = [f"{name}, {counted(count, 'call')}" for name, count in self.calls.items()]
        verdict = _no_way(self.unreachable, self.additions) if self.unreachable else "`fix --ops` can lower the program"
        return "\n".join([*lines, f"{counted(len(self.calls), 'op')} missing from the list; {verdict}"])


def _no_way(unreachable: list[str], additions: list[str]) -> str:
    advice = f". The fewest ops found that would open one: {', '.join(additions)}" if additions else ""
    return f"no way leads from {', '.join(unreachable)} to the ops in the list{advice}"


def gap_to(ops: Ops, program: ExportedProgram) -> Gap:
    legalize = Legalize(ops, for_runtime=True)
    calls = collections.Counter(op_name(node.target) for node in legalize.illegal_nodes(program))
    try:
        legalize(program)
    except NoWayDown as error:
        return Gap(calls, error.unreachable, error.additions)
    return Gap(calls, [], [])


def gaps_as_json(gaps: Mapping[str, Gap]) -> dict[str, object]:
    """`gaps` is by the name of the program."""
    calls = ((program, *each) for program, gap in gaps.items() for each in gap.calls.items())
    return {
        "missing": [{"program": program, "op": op, "calls": count} for program, op, count in calls],
        "unreachable": sorted({op for gap in gaps.values() for op in gap.unreachable}),
        "add": sorted({op for gap in gaps.values() for op in gap.additions}),
    }


def lowered_to(ops: Ops, program: ExportedProgram) -> ExportedProgram:
    try:
        lowered = Legalize(ops, for_runtime=True)(program).graph_module
    except NoWayDown as error:
        raise InputError(_no_way(error.unreachable, error.additions)) from error
    if views := impossible_views(lowered.graph_module):
        warn(f"the list has no op that copies, so torch cannot run the result: {counted(len(views), 'view')} must copy")
    if not is_plainly_functional(lowered):  # The list has in-place ops, and the program uses them.
        return lowered
    # `Simplify` never adds a `clone`. Where it may, it keeps the copies without which torch could not run the file.
    return Simplify([*ops, torch.ops.aten.clone.default])(lowered).graph_module


def read_ops(path: Path) -> Ops:
    """One name a line. Without an overload, it stands for all of them."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read {path}: it is not UTF-8 text; save it in that encoding") from error
    known, ops = _known_names(), []
    for number, line in enumerate(lines, 1):
        if written := line.partition("#")[0].strip():
            name = written.removeprefix("torch.ops.").replace("::", ".")
            name = f"aten.{name}" if f"aten.{name}" in known else name
            if name not in known:
                raise InputError(f"{path}, line {number}: {_unknown(written, name, known)}")
            ops.append(known[name] or operator.attrgetter(name)(torch.ops))
    if not ops:
        raise InputError(f"{path} names no op; write one name a line, such as aten.add.Tensor")
    return ops


def _known_names() -> dict[str, object]:
    """With None for an op that `torch.ops` holds under that name."""
    known: dict[str, object] = {f"higher_order.{name}": op for name, op in _torch.higher_order_ops().items()}
    known |= dict.fromkeys(("getitem", "operator.getitem"), operator.getitem)  # Lists have it, though it is legal.
    for each in _torch.registered_op_names():
        qualified, _, overload = each.partition(".")
        packet = qualified.replace("::", ".")
        known |= {packet: None, f"{packet}.{overload or 'default'}": None}
    return known


def _unknown(written: str, name: str, known: dict[str, object]) -> str:
    spellings = {each.lower().removeprefix("aten."): each for each in known}
    (nearest,) = difflib.get_close_matches(name.lower().removeprefix("aten.")[:_LONGEST], spellings, n=1, cutoff=0)
    hint = "" if name.startswith("aten.") else ". For a custom op, name the module that defines it with --import"
    return f"unknown op `{written[:_LONGEST]}`; the nearest name is {spellings[nearest]}{hint}"
