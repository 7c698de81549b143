"""The call signatures that a program preserves, which name the nodes that go into a submodule and come out of it.

A name stands for a tensor, whose value a write changes. So while the stage runs, a marker reads those tensors where
each call begins and ends, and what it reads afterwards gives the new names.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch.export import ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import ArgumentSpec
from torch.fx import Graph, Node

from refunc import _torch
from refunc.aliasing.regions import aliases_of
from refunc.errors import warn
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope, is_input
from refunc.ir.sizes import same_shape

_STACK = "nn_module_stack"
_Stack: TypeAlias = dict[str, tuple[str, str]]


def arguments(calls: Iterable[ModuleCallEntry]) -> list[ArgumentSpec]:
    signatures = (entry.signature for entry in calls if entry.signature)
    return [
        argument for signature in signatures for argument in (*signature.inputs, *signature.outputs) if argument.name
    ]


@dataclass(frozen=True)
class _Call:
    name: str
    signature: ModuleCallSignature
    start: Node
    end: Node

    def named(self, marker: Node) -> Iterator[tuple[ArgumentSpec, Node]]:
        specs = self.signature.inputs if marker is self.start else self.signature.outputs
        return zip((spec for spec in specs if spec.name), leaves(marker.args, Node))

    def inside(self) -> Iterator[Node]:
        node = self.start
        while (node := node.next) is not self.end:
            yield node


class Markers:
    def __init__(self, graph: Graph, calls: Sequence[ModuleCallEntry]) -> None:
        self._entries = calls
        self._calls = list(_mark(graph, calls)) if arguments(calls) else []
        blank = {entry.fqn for entry in calls if _is_blank(entry)}
        self._hidden = blank and blank - _members(graph).keys()
        self._leaky = {call.name for call in self._calls if any(self._crossings(call))}
        self.needed = bool(self._calls or self._hidden)

    def remove(self, scope: Scope, updates: Mapping[Node, Node]) -> None:
        """Put the new names in the signatures. `updates` holds the last value of each input that is written back."""
        exposed = self._hidden and self._hidden & _members(scope.graph).keys()
        lost = {name.partition("@")[0] for name in exposed} | {
            call.name.partition("@")[0]
            for call in self._calls
            if call.name not in self._leaky
            and not all(_passes_as_a_write(scope, node, updates) for node in self._crossings(call))
        }
        self._restack(scope.graph)
        for call in self._calls:
            for marker in (call.start, call.end):
                for argument, node in call.named(marker):
                    argument.name = node.name
                scope.graph.erase_node(marker)
        for entry in self._entries:
            if entry.fqn.partition("@")[0] in lost:
                entry.signature = None
        for name in sorted(lost):
            reason = "in the new graph, a value enters or leaves it that the signature does not name"
            warn(f"the call signature of `{name}` is not preserved: {reason}")

    def _crossings(self, call: _Call) -> Iterator[Node]:
        """The tensors that enter or leave the call in another way than through its signature."""
        inside = {*call.inside(), call.end}
        given, returned = ({node for _, node in call.named(marker)} for marker in (call.start, call.end))
        sources = {operand for node in inside if not _torch.is_tracepoint(node) for operand in node.all_input_nodes}
        entering = (node for node in (sources | returned) - inside - given if not is_input(node))
        readers = {user for node in inside for user in node.users if not _torch.is_tracepoint(user)} - inside
        leaving = (node for node in inside - returned if not readers.isdisjoint(node.users))
        return (node for node in (*entering, *leaving) if leaves(node.meta.get("val"), torch.Tensor))

    def _restack(self, graph: Graph) -> None:
        """A new node has the provenance of a write, which may lie in another call than the node does."""
        starts, ends = ({getattr(call, side): call for call in self._calls} for side in ("start", "end"))
        preserved, within = {call.name for call in self._calls}, set()
        current: _Stack = {}
        for node in graph.nodes:
            stack: _Stack = node.meta.get(_STACK, {})
            if node in starts:
                within.add(starts[node].name)
                current = stack
            elif node in ends:
                within.remove(ends[node].name)
                current = dict(list(stack.items())[:-1])
            elif stack and not is_input(node) and node.op != "output":
                if preserved.intersection(_calls_of(stack)) != within:
                    node.meta[_STACK] = dict(current or list(stack.items())[:1])
                current = node.meta[_STACK]


def _calls_of(stack: _Stack) -> list[str]:
    """As `ModuleCallEntry.fqn` has them: a module's later calls are numbered."""
    return [path + "".join(key.rpartition("@")[1:] if "@" in key else ()) for key, (path, _) in stack.items()]


def _is_blank(entry: ModuleCallEntry) -> bool:
    """torch names no nodes for a call inside a `no_grad` or autocast region, which matters once that is inlined."""
    return bool(entry.fqn and entry.signature and len(entry.signature.outputs) < entry.signature.out_spec.num_leaves)


def _members(graph: Graph) -> dict[str, list[Node]]:
    members = collections.defaultdict(list)
    for node in graph.nodes:
        if node.op not in ("placeholder", "output"):
            for name in _calls_of(node.meta.get(_STACK, {})):
                members[name].append(node)
    return members


def _mark(graph: Graph, entries: Sequence[ModuleCallEntry]) -> Iterator[_Call]:
    nodes, members = {node.name: node for node in graph.nodes}, _members(graph)
    # Outer calls first, so that the markers of an inner one, which go next to its nodes, lie between theirs.
    for entry in sorted(entries, key=lambda entry: entry.fqn.count(".")):
        if not (entry.signature and arguments([entry])):
            continue
        sides = entry.signature.inputs, entry.signature.outputs
        given, returned = ([nodes[spec.name] for spec in specs if spec.name] for specs in sides)
        own = members[entry.fqn]
        # The state is read too, so that its updates are complete when the call ends.
        state = dict.fromkeys(
            operand for node in own for operand in node.all_input_nodes if operand.op == "placeholder"
        )
        with graph.inserting_before(own[0] if own else graph.output_node()):
            start = _torch.add_tracepoint(graph, given)
        with graph.inserting_after(own[-1] if own else start):
            end = _torch.add_tracepoint(graph, [*returned, *state])
        stack = own[0].meta[_STACK] if own else {}
        depth = _calls_of(stack).index(entry.fqn) + 1 if own else 0
        start.meta[_STACK] = end.meta[_STACK] = dict(list(stack.items())[:depth])
        yield _Call(entry.fqn, entry.signature, start, end)


def _passes_as_a_write(scope: Scope, node: Node, updates: Mapping[Node, Node]) -> bool:
    """Whether `torch.export.unflatten` will treat this value, which the signature does not name, as an update of state.

    It takes the value for the new contents of the node's first argument, and that for the new contents of its own.
    """
    if node in updates.values():
        return True
    aliases = aliases_of(scope)
    while node.args and isinstance(old := node.args[0], Node):
        before, after = scope.info(old), scope.info(node)
        alike = isinstance(before, Layout) and isinstance(after, Layout) and before.dtype == after.dtype
        if not (alike and same_shape(scope.layout(old).size, scope.layout(node).size)):
            return False
        later = (user for user in aliases.users(old) if scope.position[user] > scope.position[node])
        if aliases.locate(old).root is not old or not all(map(_torch.is_tracepoint, later)):
            return False
        node = old
    return node in updates
