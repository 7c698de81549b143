"""Staging the functional form of one write, and storing what it gives."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing.storage import Alias
from refunc.errors import RefuncError, Unsupported, brief
from refunc.ir import emit
from refunc.ir.draft import Stage, Value
from refunc.ir.layout import Layout, leaves, mapped, same_shape
from refunc.ops import effects, subgraphs
from refunc.ops import functional_forms as outplace
from refunc.removal import control_flow
from refunc.removal import resized_outs as resizing
from refunc.removal.contents import Memory
from refunc.removal.environment import State
from refunc.removal.plan import Visit

aten = torch.ops.aten

# Their backward does not need the old value of the target.
_FORGETFUL = {aten.add_, aten.sub_, aten.neg_, aten.index_put_, aten.index_copy_, aten.index_add_, aten.index_fill_}
_FORGETFUL |= {aten.masked_fill_, aten.scatter_, aten.scatter_add_, aten.addcmul_, aten.addcdiv_, aten.addmm_}


def write(state: State, visit: Visit, rewrite_subgraph: control_flow.Rewrite) -> None:
    node = visit.node
    op = _torch.aten_op(node.target)
    state.stage.replaced[node] = None
    for storage in visit.moved:
        if storage.roots[0].node is not node:
            state.memory(storage).last_write = node
    if op is None:
        _begin_results(state, visit, _write_in_subgraphs(state, visit, rewrite_subgraph))
    elif visit.in_turn:
        named = effects.by_name(op, node.args, node.kwargs)
        for index in range(len(leaves(node.args[0], Node))):
            one = {name: each[index : index + 1] for name, each in named.items() if isinstance(each, list | tuple)}
            _write_by_op(state, visit, op, named | one)
    elif not effects.signature(op).metadata:
        results = _write_by_op(state, visit, op, effects.by_name(op, node.args, node.kwargs))
        if any(results):
            _begin_results(state, visit, results)


def _write_by_op(state: State, visit: Visit, op: OpOverload, named: dict[str, Any]) -> list[Any]:
    overwritten, written = outplace.overwritten_names(op), effects.written_names(op, named)
    saving = not overwritten and _may_save_an_input(state, visit.node)
    read = Memory.read if op.namespace == "aten" else Memory.read_with_strides
    values = {}
    for name, argument in named.items():
        values[name] = _value(state, visit, argument, Memory.template if name in overwritten else read)
        if saving and not (name in written and op.overloadpacket in _FORGETFUL):
            values[name] = mapped(state.safe_to_save, values[name])
    try:
        outcome = outplace.compute(state.stage, op, values)
    except (Unsupported, RefuncError):
        raise
    except Exception as error:
        reason = f"Its functional form fails on fake tensors ({brief(error)})."
        raise Unsupported(f"{reason} Give a decomposition for it.") from error
    for name in written:
        for target, value in zip(leaves(named.get(name), Node), leaves(outcome.written.get(name), Value)):
            _store(state, visit, target, value)
    return outcome.results


def _write_in_subgraphs(state: State, visit: Visit, rewrite: control_flow.Rewrite) -> list[Any]:
    def safe(leaf: Any) -> Any:
        dense = type(leaf) is Value and type(leaf.info) is Layout and leaf.info.is_dense
        return state.safe_to_save(leaf) if dense else leaf

    node = visit.node
    args = [_value(state, visit, each, Memory.read_with_strides) for each in node.args]
    args = [tuple(new) if isinstance(old, tuple) else new for old, new in zip(node.args, args)]
    if _may_save_an_input(state, node):
        args = mapped(safe, args)
    outcome = control_flow.functional_form(state.stage, node, args, rewrite)
    operands = subgraphs.flow_of(node).operands
    for index, value in outcome.written.items():
        _store(state, visit, operands[index], value)
    return outcome.results


def _may_save_an_input(state: State, node: Node) -> bool:
    return bool(state.written_inputs) and node in state.stage.needs_grad and subgraphs.tracks_grad(state.scope, node)


def _value(state: State, visit: Visit, argument: Any, how: Any) -> Any:
    if isinstance(argument, Node):
        return state.value(argument, visit.operands.get(argument), how)
    if isinstance(argument, list | tuple):
        return [_value(state, visit, each, how) for each in argument]
    return argument


def _store(state: State, visit: Visit, target: Node, value: Value) -> None:
    node, alias = visit.node, visit.targets[target]
    if value.info is not alias.layout:
        value = _fitted(state.stage, node, value, alias.layout)
    tracked = subgraphs.tracks_grad(state.scope, node)
    if alias.detached is not visit.operands[target].detached and tracked and value.grad and state.scope.grad_inputs:
        raise Unsupported("It gives a gradient to a detached tensor whose elements overlap. Detach the part written.")
    if alias.storage.roots[0].node is node:  # A resized `out`: the result is a tensor of its own.
        # Its real strides are those of the twin, unless the kernel copies its result in.
        if not value.info.same_strides(alias.layout) or resizing.copies_result_in(node):
            value = emit.copy(state.stage, value, alias.layout)
        state.begin(alias.storage, [value])
    state.memory(alias.storage).write(alias, value, node, tracked=tracked)


def _fitted(stage: Stage, node: Node, value: Value, target: Layout) -> Value:
    if not same_shape(value.info.size, target.size):
        if value.info.static or value.info.rank != target.rank:
            raise Unsupported(
                f"Its functional form gives the shape {value.info.size}, not {target.size}. Use the out-of-place op."
            )
        # A size that depends on the data keeps the symbol that the rest of the graph knows it by.
        value.info = target.fresh(target.size, value.info.dtype).packed(value.info.order)
        if bindings := node.meta.get("unbacked_bindings"):
            stage.introduce(value, bindings)
    return emit.cast(stage, value, target)


def _begin_results(state: State, visit: Visit, results: list[Any]) -> None:
    """Hand the new tensors that a write returns to the nodes that use them."""
    state.results[visit.node] = results
    for storage in dict.fromkeys(alias.storage for alias in leaves(visit.results, Alias)):
        if storage not in state.memories:
            if storage.roots[0].node is visit.node:
                state.begin(storage, [_picked(state.stage, results[root.index or 0], root) for root in storage.roots])
            state.memory(storage).last_write = visit.node


def _picked(stage: Stage, value: Value, root: Alias) -> Value:
    """Let the getitem node that took this result out go on doing so."""
    picker = root.picker
    if picker is None or value.target is not picker.target or value.bindings or picker in stage.claimed:
        return value
    return stage.reuse(picker, value.args, {}, value.info)
