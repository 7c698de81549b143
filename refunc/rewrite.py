"""Removing the writes from one graph: a forward sweep over the plan, staged and then committed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from . import _torch, boundary, control_flow, effects, emit, outplace, resizing, scan, sharing, strides, subgraphs
from ._torch import OpOverload
from .alias import alias_graph
from .boundary import Exit
from .commit import Renamed, commit
from .errors import RefuncError, Unsupported, brief, refusal
from .layout import Layout, leaves, mapped, same_shape
from .memory import Memory
from .plan import Visit, make_plan
from .scope import Scope
from .stage import Value
from .state import State
from .storage import Alias

aten = torch.ops.aten
# Their backward does not need the old value of the target.
_FORGETFUL = {aten.add_, aten.sub_, aten.neg_, aten.index_put_, aten.index_copy_, aten.index_add_, aten.index_fill_}
_FORGETFUL |= {aten.masked_fill_, aten.scatter_, aten.scatter_add_, aten.addcmul_, aten.addcdiv_, aten.addmm_}


class Report(NamedTuple):
    renamed: Renamed
    returned: Sequence[Node] = ()  # The inputs whose new values were added to the outputs.


def remove_writes(scope: Scope, exit: Exit, found: scan.Suspects | None = None, watched: Sequence[str] = ()) -> Report:
    """Rewrite the graph and its subgraphs, without generating code.

    A refusal leaves the graph as it was, unless a subgraph has been rewritten by then.
    `watched` names nodes whose value must stay in the graph under some name.
    """
    found = found or scan.suspects(scope.module)
    writes, changed = list(found.writes), False
    for node in filter(scan.inner_writes, found.higher_order):
        if scan.written_operands(scope, node):
            writes.append(node)
            continue
        for reference in subgraphs.flow_of(node).bodies:
            inner = sharing.inner_scope(scope, node, subgraphs.body_of(reference))
            changed |= remove_writes(inner, Exit(returned=lambda _: [])).renamed is not None
    if exit.returned is None:
        finished = len(writes) == len(scan.write_backs(scope.module))
    else:
        finished = not writes and not exit.dropped and not exit.returned([])
    if finished:
        return Report({} if changed else None)
    state = State(scope, make_plan(scope, alias_graph(scope, writes)))
    sweep = _Sweep(state, set(watched))
    operands: dict[Node, Any] = {}
    for visit in state.plan.visits:
        if visit.node.op == "output":
            operands = visit.operands
        else:
            sweep.visit(visit)
    try:
        returned = boundary.finish(state, operands, exit)
    except Unsupported as reason:
        if not writes:
            raise
        raise refusal(writes[-1], reason) from None
    return Report(commit(state.stage), returned)


class _Sweep:
    def __init__(self, state: State, watched: set[str]) -> None:
        self.state, self.stage, self.scope = state, state.stage, state.scope
        self.watched = watched

    def visit(self, visit: Visit) -> None:
        self.stage.at(visit.node)
        try:
            if visit.writes:
                self._write(visit)
            else:
                self._read(visit)
        except Unsupported as reason:
            raise refusal(visit.node, reason) from None

    def _read(self, visit: Visit) -> None:
        node = visit.node
        if all(map(self.state.untouched, visit.operands.values())):
            for each in visit.operands:
                self.stage.unchanged(each)
            return
        values = self._arguments_for_reader(visit)
        if node in self.stage.needs_grad and self.state.written_inputs:
            for each, value in values.items():
                if type(value) is Value and value.node is not each and value.info.is_dense:
                    values[each] = self.state.safe_to_save(value)
        self.stage.rewire(node, *map_arg((node.args, node.kwargs), lambda each: values.get(each, each)))
        for alias in leaves(visit.results, Alias):
            if alias.node is node and alias.parent is not None and alias.storage in self.state.memories:
                self._keep_view(visit, alias, values)

    def _keep_view(self, visit: Visit, alias: Alias, arguments: dict[Node, Any]) -> None:
        """A view that stays where it is holds the right contents until the next write."""
        viewed = [
            arguments[each]
            for each, bound in visit.operands.items()
            if getattr(bound, "storage", None) is alias.storage
        ]
        if len(viewed) == 1 and all(
            each is alias or each.storage is not alias.storage
            for each in alias.storage.roots
            if each.node is visit.node
        ):
            value = self.stage.existing(visit.node)
            if alias.index is not None:
                value = self.stage.item(value, alias.index, alias.picker)
            value.base = viewed[0].owner
            self.state.memories[alias.storage].assume(alias, value)

    def _arguments_for_reader(self, visit: Visit) -> dict[Node, Any]:
        """The cheapest values that the node cannot tell from eager's."""
        node, packet = visit.node, strides.packet_of(visit.node)

        def read(how: Any) -> dict[Node, Any]:
            return {each: self.state.value(each, bound, how) for each, bound in visit.operands.items()}

        if packet in strides.STORAGE_READERS:
            return read(functools.partial(Memory.read_exactly, with_storage=True))
        if packet in strides.SHAPE_READERS and len(visit.operands) == 1 and node.args[0] in visit.operands:
            return read(_read_shape)
        if packet is None:
            return read(_read_for_opaque_call)
        values = read(Memory.read)
        changed = {each: value for each, value in values.items() if not _fits(value, visit.operands[each])}
        if not changed or self._tolerates(node, changed):
            return values
        return read(_read_for_kernel)

    def _tolerates(self, node: Node, changed: dict[Node, Any]) -> bool:
        if any(type(value) is not Value for value in changed.values()):
            return False
        options = {each: strides.candidates(value.info, value.unsure) for each, value in changed.items()}
        turns = range(max(map(len, options.values())))
        return all(strides.tolerates(self.scope, node, {n: o[i % len(o)] for n, o in options.items()}) for i in turns)

    def _write(self, visit: Visit) -> None:
        node = visit.node
        op = _torch.aten_op(node.target)
        self.stage.replaced[node] = None
        for storage in visit.moved:
            if storage.roots[0].node is not node:
                self.state.memory(storage).last_write = node
        results: list[Any] = []
        if op is None:
            results = self._write_in_subgraphs(visit)
        elif visit.in_turn:
            for index in range(len(node.args[0])):  # type: ignore[arg-type]
                named = effects.by_name(op, node.args, node.kwargs)
                self._write_by_op(
                    visit, op, {k: v[index : index + 1] if isinstance(v, list | tuple) else v for k, v in named.items()}
                )
        elif not effects.signature(op).metadata:
            results = self._write_by_op(visit, op, effects.by_name(op, node.args, node.kwargs))
        if op is None or any(results):
            self._begin_results(visit, results)
        if node.name in self.watched and type(visit.results) is Alias:
            value = self.stage.replaced[node] = self.state.value(node, visit.results, Memory.read_exactly)
            value.live = True

    def _write_by_op(self, visit: Visit, op: OpOverload, named: dict[str, Any]) -> list[Any]:
        node, state = visit.node, self.state
        overwritten = outplace.overwritten_names(op)
        written = effects.written_names(op, named)
        saving = bool(state.written_inputs) and node in self.stage.needs_grad and self.scope.mode_at(node).grad
        values = {}
        for name, argument in named.items():
            how = (
                _read_template
                if name in overwritten
                else _read_for_opaque_call
                if op.namespace != "aten"
                else Memory.read
            )
            value = self._value(argument, visit, how)
            if saving and not overwritten and not (name in written and op.overloadpacket in _FORGETFUL):
                value = mapped(state.safe_to_save, value)
            values[name] = value
        try:
            outcome = outplace.compute(self.stage, op, values)
        except (Unsupported, RefuncError):
            raise
        except Exception as error:
            raise Unsupported(
                f"Its functional form fails on fake tensors ({brief(error)}). Give a decomposition for it."
            ) from error
        for name in written:
            new = outcome.written.get(name)
            if type(new) is Value:
                self._store(visit, named[name], new)
            else:
                for target, value in zip(leaves(named.get(name), Node), leaves(new, Value)):
                    self._store(visit, target, value)
        return outcome.results

    def _value(self, argument: Any, visit: Visit, how: Any) -> Any:
        if isinstance(argument, Node):
            return self.state.value(argument, visit.operands.get(argument), how)
        if isinstance(argument, list | tuple):
            return [self._value(each, visit, how) for each in argument]
        return argument

    def _store(self, visit: Visit, target: Node, value: Value) -> None:
        node, alias = visit.node, visit.targets[target]
        if value.info is not alias.layout:
            value = self._fitted(node, value, alias)
        if alias.storage.roots[0].node is node:  # A resized `out`: the result is a tensor of its own.
            # Its real strides are those of the twin, unless the kernel copies its result in.
            if not value.info.same_strides(alias.layout) or resizing.copies_result_in(node):
                value = emit.copy(self.stage, value, alias.layout)
            self.state.begin(alias.storage, [value])
        tracked = subgraphs.mode_inside(node, self.scope.mode_at(node)).grad
        self.state.memory(alias.storage).write(alias, value, node, tracked=tracked)

    def _fitted(self, node: Node, value: Value, alias: Alias) -> Value:
        if not same_shape(value.info.size, alias.layout.size):
            bindings = node.meta.get("unbacked_bindings")
            if value.info.static or value.info.rank != alias.layout.rank:
                raise Unsupported(
                    f"Its functional form gives the shape {value.info.size}, not {alias.layout.size}. "
                    "Use the out-of-place op."
                )
            # A size that depends on the data keeps the symbol that the rest of the graph knows it by.
            value.info = alias.layout.fresh(alias.layout.size, value.info.dtype).packed(value.info.order)
            if bindings:
                self.stage.introduce(value, bindings)
        return emit.cast(self.stage, value, alias.layout)

    def _write_in_subgraphs(self, visit: Visit) -> list[Any]:
        node = visit.node
        args = [self._value(each, visit, _read_for_opaque_call) for each in node.args]
        args = [tuple(new) if isinstance(old, tuple) else new for old, new in zip(node.args, args)]
        if (
            self.state.written_inputs
            and node in self.stage.needs_grad
            and subgraphs.mode_inside(node, self.scope.mode_at(node)).grad
        ):
            args = mapped(
                lambda each: (
                    self.state.safe_to_save(each) if getattr(getattr(each, "info", None), "is_dense", False) else each
                ),
                args,
            )
        outcome = control_flow.functional_form(self.stage, node, args, remove_writes)
        operands = subgraphs.flow_of(node).operands
        for index, value in outcome.written.items():
            self._store(visit, operands[index], value)
        return outcome.results

    def _begin_results(self, visit: Visit, results: list[Any]) -> None:
        """Hand the new tensors that a write returns to the nodes that use them."""
        self.state.results[visit.node] = results
        for storage in dict.fromkeys(alias.storage for alias in leaves(visit.results, Alias)):
            if storage not in self.state.memories:
                if storage.roots[0].node is visit.node:
                    self.state.begin(storage, [self._picked(results[root.index or 0], root) for root in storage.roots])
                self.state.memory(storage).last_write = visit.node

    def _picked(self, value: Value, root: Alias) -> Value:
        """Let the getitem node that took this result out go on doing so."""
        if (
            root.picker is None
            or value.target is not root.picker.target
            or value.bindings
            or root.picker in self.stage.claimed
        ):
            return value
        return self.stage.reuse(root.picker, value.args, {}, value.info)


def _fits(value: Any, binding: Any) -> bool:
    if type(binding) is not Alias:
        return all(map(_fits, leaves(value, Value), leaves(binding, Alias))) if isinstance(value, list) else True
    info: Layout = value.info
    wanted = binding.layout
    return not value.unsure and (
        info is wanted or (info.bits == wanted.bits and same_shape(info.stride, wanted.stride))
    )


def _read_template(memory: Memory, alias: Alias) -> Value:
    return memory.template(alias)


def _read_shape(memory: Memory, alias: Alias) -> Value:
    if alias.parent is not None and not memory.root.edits and _fits(value := memory.read(alias), alias):
        return value
    value = memory.template(alias)
    return value if emit.has_strides(value, alias.layout) else memory.read_exactly(alias)


def _read_for_kernel(memory: Memory, alias: Alias) -> Value:
    value = memory.read(alias)
    if not emit.has_strides(value, alias.layout):
        return memory.read_exactly(alias)
    # The strides of short dimensions decide whether a tensor counts as channels-last.
    ambiguous = alias.layout.rank in (4, 5) and alias.layout.is_dense and not _fits(value, alias)
    return emit.copy(memory.stage, value, alias.layout) if ambiguous else value


def _read_for_opaque_call(memory: Memory, alias: Alias) -> Value:
    value = memory.read(alias)
    return value if emit.has_strides(value, alias.layout) else memory.read_exactly(alias)
