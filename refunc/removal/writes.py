"""Drafting the functional form of one write, and storing what it gives."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import Named, OpOverload
from refunc.aliasing import assumptions
from refunc.aliasing.storage import Alias
from refunc.errors import FakeRunError
from refunc.ir import emit
from refunc.ir.draft import Draft
from refunc.ir.layout import Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import same_shape
from refunc.ir.value import Value
from refunc.ops import effects, functional_forms, subgraphs, traits
from refunc.ops.out_of_place import one_by_one
from refunc.ops.traits import Trait
from refunc.removal import checks, control_flow, custom_writes
from refunc.removal.contents import Contents
from refunc.removal.environment import Environment, Reading
from refunc.removal.plan import Visit

aten = torch.ops.aten


def write(env: Environment, visit: Visit, rewrite_subgraph: control_flow.Rewrite) -> None:
    node = visit.node
    op = _torch.aten_op(node.target)
    env.draft.replaced[node] = None
    for doubt in visit.verdict.doubts:
        checks.draft_overlap_check(env.draft, doubt)
    for storage in visit.moved:
        if storage.owner is not node:
            env.contents(storage).last_write = node
    if op is None:
        _begin_results(env, visit, _write_in_subgraphs(env, visit, rewrite_subgraph))
    elif visit.verdict.in_turn:
        for one in one_by_one(effects.by_name(op, node.args, node.kwargs)):
            _write_by_op(env, visit, op, one)
    elif not effects.signature(op).metadata:
        results = _write_by_op(env, visit, op, effects.by_name(op, node.args, node.kwargs))
        if any(results):
            _begin_results(env, visit, results)


def _write_by_op(env: Environment, visit: Visit, op: OpOverload, named: Named) -> Sequence[Value | None]:
    overwritten, written = functional_forms.overwritten_names(op), effects.written_names(op, named)
    saving = not overwritten and _may_save_an_input(env, visit.node)
    read = Contents.read if op.namespace == "aten" else Contents.read_with_strides
    values, parts = {}, custom_writes.parts(env, visit, op)
    for name, argument in named.items():
        if parts and not parts.keys().isdisjoint(leaves(argument, Node)):
            values[name] = _torch.map_nodes(
                argument, lambda operand: parts.get(operand) or _value(env, visit, operand, read)
            )
            continue
        values[name] = _value(env, visit, argument, Contents.template if name in overwritten else read)
        if saving and not (name in written and traits.has(op, Trait.BACKWARD_IGNORES_SELF)):
            values[name] = mapped(env.safe_to_save, values[name])
    outcome = functional_forms.compute(env.draft, op, values)
    tracked = subgraphs.tracks_grad(env.scope, visit.node)
    new: dict[Node, Value] = {}
    for name in written:
        new.update(zip(leaves(named.get(name), Node), leaves(outcome.written.get(name), Value)))
    if parts:
        custom_writes.store(env, visit, parts, new, tracked)
    for target, value in new.items():
        if target not in parts:
            _store(env, visit, target, value, tracked)
    return outcome.results


def _write_in_subgraphs(env: Environment, visit: Visit, rewrite: control_flow.Rewrite) -> Sequence[Value | None]:
    def safe(leaf: object) -> object:
        dense = isinstance(leaf, Value) and leaf.is_tensor and leaf.layout.is_dense
        return env.safe_to_save(leaf) if dense else leaf

    node = visit.node
    values = {operand: _value(env, visit, operand, Contents.read_with_strides) for operand in node.all_input_nodes}
    prepared = mapped(safe if _may_save_an_input(env, node) else lambda leaf: leaf, values)
    outcome = control_flow.outcome_of(env.draft, node, prepared, rewrite)
    for target, value, tracked in outcome.written:
        _store(env, visit, target, value, tracked)
    return outcome.results


def _may_save_an_input(env: Environment, node: Node) -> bool:
    return bool(env.written_inputs) and node in env.draft.needs_grad and subgraphs.tracks_grad(env.scope, node)


def _value(env: Environment, visit: Visit, argument: object, how: Reading) -> object:
    if isinstance(argument, Node):
        return env.value(argument, visit.operands.get(argument), how)
    if isinstance(argument, list | tuple):
        return [_value(env, visit, item, how) for item in argument]
    return argument


def _store(env: Environment, visit: Visit, target: Node, value: Value, tracked: bool) -> None:
    node, alias = visit.node, visit.targets[target]
    if value.layout is not alias.layout:
        value = _fitted(env.draft, node, value, alias.layout)
    if node.target is aten.copy_.default:
        value = _standing_in(env, value, alias)
    if tracked and not value.grad and env.scope.grad_inputs and target in env.draft.needs_grad:
        value = _with_zero_gradient(env, value, alias)
    if alias.storage.owner is node:  # A resized `out`: the result is a tensor of its own.
        # Its real strides are those of the variant, unless the kernel copies its result in.
        if not value.layout.same_strides(alias.layout) or traits.has(node, Trait.COPIES_INTO_OUT):
            value = emit.copy(env.draft, value, alias.layout)
        env.begin(alias.storage, [value])
    env.contents(alias.storage).write(alias, value, node, tracked=tracked)


def _standing_in(env: Environment, source: Value, target: Alias) -> Value:
    """The source of a copy takes the place of its target, unless it changes later or may have other strides."""
    if env.kept and not env.kept.isdisjoint(env.allocations_of(source)):
        return emit.copy(env.draft, source, target.layout.dense, "its source is written in place later")
    if len(target.layout.long_dims) < 2 or not target.layout.is_dense or source.unsure or not env.draft.origin:
        return source
    if source.base is not None and emit.is_channels_last(target.layout):  # ExecuTorch's views are contiguous.
        return emit.doubted(env.draft, source)
    varying = assumptions.following_inputs(env.scope)
    fixed = target.storage.external or target.storage.owner not in varying
    return emit.doubted(env.draft, source) if fixed and env.draft.origin.all_input_nodes[-1] in varying else source


def _with_zero_gradient(env: Environment, value: Value, target: Alias) -> Value:
    """Eager's target stays part of the autograd graph after a write such as `eq_`."""
    old = env.contents(target.storage).template(target)
    if not old.grad or value.layout.dtype.is_complex != old.layout.dtype.is_complex:
        return value
    never = env.draft.infer(aten.full.default, [], False, dtype=torch.bool, device=old.layout.device)
    tied = env.draft.infer(aten.where.self, never, old, value)
    tied.unsure = True
    return tied


def _fitted(draft: Draft, node: Node, value: Value, target: Layout) -> Value:
    if not same_shape(value.layout.size, target.size):
        if value.layout.rank != target.rank or (value.layout.static and target.static):
            raise FakeRunError(f"it gives the shape {value.layout.size}, not {target.size}")
        # A size that depends on the data keeps the symbol that the rest of the graph knows it by.
        value.info = value.layout = target.fresh(target.size, value.layout.dtype).packed(value.layout.order)
        if bindings := node.meta.get("unbacked_bindings"):
            draft.introduce(value, bindings)
    return emit.cast(draft, value, target)


def _begin_results(env: Environment, visit: Visit, results: Sequence[Value | None]) -> None:
    """Hand the new tensors that a write returns to the nodes that use them."""
    env.results[visit.node] = results
    for storage in dict.fromkeys(alias.storage for alias in leaves(visit.results, Alias)):
        if storage not in env.followed:
            if storage.owner is visit.node:
                made = leaves([results[root.index or 0] for root in storage.roots], Value)
                env.begin(storage, [_picked(env.draft, *pair) for pair in zip(made, storage.roots)])
            env.contents(storage).last_write = visit.node


def _picked(draft: Draft, value: Value, root: Alias) -> Value:
    """Let the getitem node that took this result out go on doing so."""
    picker = root.picker
    if picker is None or value.target is not picker.target or value.bindings or picker in draft.claimed:
        return value
    return draft.reuse(picker, value.args, {}, value.info)
