"""Drafting the functional form of one write, and storing what it gives."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing.storage import Alias
from refunc.errors import FakeRunError, Unsupported
from refunc.ir import emit
from refunc.ir.draft import Draft
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import same_shape
from refunc.ir.value import Value
from refunc.ops import effects, functional_forms, subgraphs
from refunc.removal import control_flow, resized_outs
from refunc.removal.contents import Contents
from refunc.removal.environment import Environment
from refunc.removal.plan import Visit

aten = torch.ops.aten

# Their backward does not need the old value of the target.
_FORGETFUL = {aten.add_, aten.sub_, aten.neg_, aten.index_put_, aten.index_copy_, aten.index_add_, aten.index_fill_}
_FORGETFUL |= {aten.masked_fill_, aten.scatter_, aten.scatter_add_, aten.addcmul_, aten.addcdiv_, aten.addmm_}


def write(env: Environment, visit: Visit, rewrite_subgraph: control_flow.Rewrite) -> None:
    node = visit.node
    op = _torch.aten_op(node.target)
    env.draft.replaced[node] = None
    for storage in visit.moved:
        if storage.roots[0].node is not node:
            env.contents(storage).last_write = node
    if op is None:
        _begin_results(env, visit, _write_in_subgraphs(env, visit, rewrite_subgraph))
    elif visit.in_turn:
        named = effects.by_name(op, node.args, node.kwargs)
        for index in range(len(leaves(node.args[0], Node))):
            one = {name: each[index : index + 1] for name, each in named.items() if isinstance(each, list | tuple)}
            _write_by_op(env, visit, op, named | one)
    elif not effects.signature(op).metadata:
        results = _write_by_op(env, visit, op, effects.by_name(op, node.args, node.kwargs))
        if any(results):
            _begin_results(env, visit, results)


def _write_by_op(env: Environment, visit: Visit, op: OpOverload, named: dict[str, Any]) -> list[Any]:
    overwritten, written = functional_forms.overwritten_names(op), effects.written_names(op, named)
    saving = not overwritten and _may_save_an_input(env, visit.node)
    read = Contents.read if op.namespace == "aten" else Contents.read_with_strides
    values = {}
    for name, argument in named.items():
        values[name] = _value(env, visit, argument, Contents.template if name in overwritten else read)
        if saving and not (name in written and op.overloadpacket in _FORGETFUL):
            values[name] = mapped(env.safe_to_save, values[name])
    try:
        outcome = functional_forms.compute(env.draft, op, values)
    except FakeRunError as error:
        reason = f"Its functional form fails on fake tensors ({error})."
        raise Unsupported(f"{reason} Give a decomposition for it.") from error
    for name in written:
        for target, value in zip(leaves(named.get(name), Node), leaves(outcome.written.get(name), Value)):
            _store(env, visit, target, value)
    return outcome.results


def _write_in_subgraphs(env: Environment, visit: Visit, rewrite: control_flow.Rewrite) -> list[Any]:
    def safe(leaf: Any) -> Any:
        dense = type(leaf) is Value and leaf.is_tensor and leaf.layout.is_dense
        return env.safe_to_save(leaf) if dense else leaf

    node = visit.node
    args = [_value(env, visit, each, Contents.read_with_strides) for each in node.args]
    args = [tuple(new) if isinstance(old, tuple) else new for old, new in zip(node.args, args)]
    if _may_save_an_input(env, node):
        args = mapped(safe, args)
    outcome = control_flow.functional_form(env.draft, node, args, rewrite)
    operands = subgraphs.flow_of(node).operands
    for index, value in outcome.written.items():
        _store(env, visit, operands[index], value)
    return outcome.results


def _may_save_an_input(env: Environment, node: Node) -> bool:
    return bool(env.written_inputs) and node in env.draft.needs_grad and subgraphs.tracks_grad(env.scope, node)


def _value(env: Environment, visit: Visit, argument: Any, how: Any) -> Any:
    if isinstance(argument, Node):
        return env.value(argument, visit.operands.get(argument), how)
    if isinstance(argument, list | tuple):
        return [_value(env, visit, each, how) for each in argument]
    return argument


def _store(env: Environment, visit: Visit, target: Node, value: Value) -> None:
    node, alias = visit.node, visit.targets[target]
    if value.info is not alias.layout:
        value = _fitted(env.draft, node, value, alias.layout)
    tracked = subgraphs.tracks_grad(env.scope, node)
    if alias.detached is not visit.operands[target].detached and tracked and value.grad and env.scope.grad_inputs:
        raise Unsupported("It gives a gradient to a detached tensor whose elements overlap. Detach the part written.")
    if alias.storage.roots[0].node is node:  # A resized `out`: the result is a tensor of its own.
        # Its real strides are those of the twin, unless the kernel copies its result in.
        if not value.layout.same_strides(alias.layout) or resized_outs.copies_result_in(node):
            value = emit.copy(env.draft, value, alias.layout)
        env.begin(alias.storage, [value])
    env.contents(alias.storage).write(alias, value, node, tracked=tracked)


def _fitted(draft: Draft, node: Node, value: Value, target: Layout) -> Value:
    if not same_shape(value.layout.size, target.size):
        if value.layout.static or value.layout.rank != target.rank:
            raise Unsupported(
                f"Its functional form gives the shape {value.layout.size}, not {target.size}. Use the out-of-place op."
            )
        # A size that depends on the data keeps the symbol that the rest of the graph knows it by.
        value.info = value.layout = target.fresh(target.size, value.layout.dtype).packed(value.layout.order)
        if bindings := node.meta.get("unbacked_bindings"):
            draft.introduce(value, bindings)
    return emit.cast(draft, value, target)


def _begin_results(env: Environment, visit: Visit, results: list[Any]) -> None:
    """Hand the new tensors that a write returns to the nodes that use them."""
    env.results[visit.node] = results
    for storage in dict.fromkeys(alias.storage for alias in leaves(visit.results, Alias)):
        if storage not in env.followed:
            if storage.roots[0].node is visit.node:
                env.begin(storage, [_picked(env.draft, results[root.index or 0], root) for root in storage.roots])
            env.contents(storage).last_write = visit.node


def _picked(draft: Draft, value: Value, root: Alias) -> Value:
    """Let the getitem node that took this result out go on doing so."""
    picker = root.picker
    if picker is None or value.target is not picker.target or value.bindings or picker in draft.claimed:
        return value
    return draft.reuse(picker, value.args, {}, value.info)
