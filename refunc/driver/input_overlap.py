"""Input guards for what a functional program assumes of its arguments' memory.

Once a write to an argument is a mutation output, no other argument sees it. So those that are read later must lie
apart from it on every call, or else overlap it just as the examples did. No op can ask that, but an input guard is
Python. It uses torch alone, so that a saved program runs without refunc.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.aliasing.regions import aliases_of
from refunc.driver.signature import input_specs, mutations
from refunc.errors import FakeRunError, RefuncError, Unsupported
from refunc.ir.layout import Layout
from refunc.ir.overlap import may_overlap
from refunc.ir.scope import Placement, Scope


def guards_for(program: ExportedProgram, scope: Scope, mutated: Collection[Node]) -> list[str]:
    """`scope` holds an edited copy of the program's graph, in which the writes to `mutated` have become outputs."""
    arguments = _tensor_arguments(program, scope)
    written = [index for index, slot in arguments.items() if slot in mutated]
    if not written or len(arguments) < 2:
        return []
    exposed = {index: _used_after_write(program, scope, index) for index in written}
    return list(_guards({index: scope.inputs[slot] for index, slot in arguments.items()}, exposed))


def guard_declared_writes(program: ExportedProgram) -> None:
    """For a program that torch has functionalized, and that no longer shows the order of its reads and writes."""
    scope = Scope(program.graph_module)
    arguments, mutated = (
        _tensor_arguments(program, scope),
        {update.state for update in mutations(program, scope.module)},
    )
    apart = {index: Placement(index, scope.inputs[slot].layout) for index, slot in arguments.items()}
    exposed = {index: arguments.keys() for index, slot in arguments.items() if slot in mutated}
    _torch.add_guard_code(program, _guards(apart, exposed))


def user_inputs(program: ExportedProgram, module: GraphModule) -> list[Node]:
    return [slot for slot, spec in input_specs(program, module).items() if spec.kind is InputKind.USER_INPUT]


def _tensor_arguments(program: ExportedProgram, scope: Scope) -> dict[int, Node]:
    """By their place among the flat arguments."""
    slots = enumerate(user_inputs(program, scope.module))
    return {index: slot for index, slot in slots if slot in scope.inputs and scope.layout(slot).opaque is None}


def _used_after_write(program: ExportedProgram, edited: Scope, written: int) -> Collection[int]:
    """The arguments that the program, as it was given, still uses once it has written this one."""
    scope = edited.cache.setdefault(_used_after_write, Scope(program.graph_module, edited.fakes))
    slots, aliases = user_inputs(program, scope.module), aliases_of(scope)
    try:
        writes = filter(aliases.written, aliases.component(slots[written]))
        first = min(writes, key=scope.position.__getitem__, default=None)
        if _last_uses not in scope.cache:
            scope.cache[_last_uses] = _last_uses(scope, slots)
    except (RefuncError, FakeRunError, Unsupported):  # Its values were out of date, or a call hides what it does.
        first = None
    if first is None:
        return range(len(slots))
    # An ATen op that is given its target as an operand too reads it first, or else is undefined in eager.
    reads_first = getattr(first.target, "namespace", None) == "aten" and len(aliases.written(first)) == 1
    start = scope.position[first] + reads_first
    return {index for index, last in scope.cache[_last_uses].items() if last >= start}


def _last_uses(scope: Scope, slots: Sequence[Node]) -> dict[int, int]:
    users = {index: aliases_of(scope).users(slot) for index, slot in enumerate(slots) if slot in scope.inputs}
    return {index: max(map(scope.position.__getitem__, nodes), default=-1) for index, nodes in users.items()}


def _guards(placements: Mapping[int, Placement], exposed: Mapping[int, Collection[int]]) -> Iterator[str]:
    """`exposed` has, for each written argument, those that would show the write."""
    for index, readers in exposed.items():
        allocation, layout = placements[index]
        apart = []
        for other, placement in placements.items():
            if other <= index if other in exposed else other not in readers:  # Two that are written make one pair.
                continue
            if placement.allocation == allocation and may_overlap(layout.example, placement.layout.example):
                yield _overlap_as_examples(index, layout, other, placement.layout)
            else:
                apart.append(other)
        if apart:
            yield _apart(index, apart)


def _apart(written: int, others: Sequence[int]) -> str:
    """Where two share a storage, it marks the bytes of one and looks for a mark among those of the other."""
    target = _torch.guarded_argument(written)
    part = (
        "lambda t, marks: marks.as_strided([*t.shape, t.itemsize], "
        "[*(n * t.itemsize for n in t.stride()), 1], t.storage_offset() * t.itemsize)"
    )
    meet = (
        f"(lambda part, marks: [part(other, marks).zero_(), part({target}, marks).fill_(True)][0].any())"
        f"({part}, torch.empty(other.untyped_storage().nbytes(), dtype=torch.bool, device='cpu'))"
    )
    listed = ", ".join(map(_torch.guarded_argument, others))
    holds = f"not any({_torch.SHARE_STORAGE}({target}, other) and {meet} for other in [{listed}])"
    return guard_code("an argument that is written must not overlap another", target, holds)


def _overlap_as_examples(first: int, first_layout: Layout, second: int, second_layout: Layout) -> str:
    one, other = map(_torch.guarded_argument, (first, second))
    tests = [f"{_torch.SHARE_STORAGE}({one}, {other})"]
    if first_layout.static and second_layout.static:  # With dynamic sizes, the graph checks the rest.
        distance = (
            second_layout.offset * second_layout.dtype.itemsize - first_layout.offset * first_layout.dtype.itemsize
        )
        tests.append(f"{other}.data_ptr() - {one}.data_ptr() == {distance}")
        for name, layout in ((one, first_layout), (other, second_layout)):
            tests += (f"{name}.stride({dim}) == {layout.stride[dim]}" for dim in layout.long_dims)
    return guard_code("these arguments must overlap as the examples did", one, " and ".join(tests))


def guard_code(message: str, argument: str, holds: str) -> str:
    """A guard that fails shows its own code, and so the message. A tracer's stand-ins have no memory to ask about."""
    return f"{message!r} and ({_torch.is_traced_code(argument)} or {holds})"
