"""Replacing the ops in a table by their decompositions, in a graph that is already functional."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

import sympy
import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing import links, scan, size_one, strides
from refunc.aliasing.regions import aliases_of, inner_scopes
from refunc.decompose.builder import Builder
from refunc.decompose.fragments import Fragment
from refunc.decompose.substitution import Replacement, Substitution
from refunc.decompose.table import Operator, operator_of
from refunc.errors import blaming
from refunc.ir import emit
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope
from refunc.ir.sizes import same
from refunc.ir.value import Argument, Arguments, Value
from refunc.ops import effects, traits
from refunc.ops.traits import Trait


def decompose(builder: Builder, scope: Scope, *, loose_outputs: bool = False) -> bool:
    """With `loose_outputs`, the graph's outputs may take whatever strides the decompositions give."""
    if not builder.policy.decomposes:
        return False
    inside = [decompose(builder, inner) for inner in inner_scopes(scope)]
    sweep = Substitution(scope)
    return sweep.run(lambda node: _decomposed(builder, sweep, node, loose_outputs)) or any(inside)


def _decomposed(builder: Builder, sweep: Substitution, node: Node, loose_outputs: bool) -> Replacement | None:
    op, scope = operator_of(node.target), sweep.scope
    if op is None or not builder.decomps(op) or not builder.applies_to(node):
        return None
    if isinstance(op, _torch.OpOverload) and effects.call_writes(op, node.args, node.kwargs):
        return None
    if _shows_written_input(scope, node):
        return None  # This output must stay a view, to see the final copy.
    call, inputs = sweep.call_of(node)
    with blaming(node):
        fragment = builder.for_node(scope, node, op, call)
        if fragment is not None and _layout_matters(scope, node, fragment.result, loose_outputs):
            fragment = builder.for_node(scope, node, op, call, like=scope.info(node))
    written = _written_in_place(scope) if builder.policy.keep and not builder.is_nested else ()
    if fragment is None or _would_miss_writes(scope, node, op, fragment, written):
        return None
    _rule_out_size_one(scope, node, fragment)
    return _with_storage_of_its_own(sweep, node, op, sweep.inline(node, fragment, inputs), inputs, written)


def _would_miss_writes(
    scope: Scope, node: Node, op: Operator, fragment: Fragment, written: Collection[Hashable]
) -> bool:
    """A copy in the place of a view does not see the writes that are kept."""
    copies = bool(written) and _is_view(scope, node, op) and not fragment.returns_views
    return copies and _any_in(scope, aliases_of(scope).sources(node), written)


def _with_storage_of_its_own(
    sweep: Substitution, node: Node, op: Operator, result: Argument, inputs: Arguments, written: Collection[Hashable]
) -> Replacement | None:
    """The op gave a new tensor, so neither an output nor a later write may reach an argument through it."""
    scope, owners = sweep.scope, {value.owner for value in leaves(inputs, Value)}
    borrowed = [value for value in leaves(result, Value) if value.owner in owners and isinstance(value.info, Layout)]
    if not borrowed or _is_view(scope, node, op):
        return Replacement(result)
    if not (aliases_of(scope).escapes(node) or _any_in(scope, node.all_input_nodes, written)):
        return Replacement(result)
    if op is torch.ops.aten.clone.default:
        return None
    copies = {value: emit.copy(sweep.draft, value, value.layout.dense, emit.APART) for value in borrowed}
    return Replacement(mapped(lambda leaf: copies.get(leaf, leaf) if type(leaf) is Value else leaf, result))


def _rule_out_size_one(scope: Scope, node: Node, fragment: Fragment) -> None:
    """A fragment that spells out the traced shape of an argument does not hold where that has another."""
    sizes = size_one.deciding_arguments(scope, node) if node.users else ()
    if sizes and any(traits.has(call, Trait.SPELLS_SHAPE) for call in fragment.scope.graph.nodes):
        scope.fakes.assumed.extend(sympy.Ne(n.node.expr, 1) for n in sizes)


def _layout_matters(scope: Scope, node: Node, result: Info, loose_outputs: bool) -> bool:
    """Whether some user can tell the decomposition's layout from the op's."""
    if isinstance(result, list | tuple):
        picks = {user: pick[1] for user in node.users if (pick := links.picked(scope, user))}
        if len(picks) < len(node.users):
            return True
        return any(_layout_matters(scope, pick, result[index], loose_outputs) for pick, index in picks.items())
    expected = scope.info(node)
    if not node.users or not isinstance(expected, Layout) or not isinstance(result, Layout):
        return False
    if result.same_strides(expected):
        return not same(result.offset, expected.offset) and strides.has_storage_reader(scope, node)
    users = (user for user in node.users if not (loose_outputs and user.op == "output"))
    return not all(strides.tolerates(scope, user, {node: result}) for user in users)


def _is_view(scope: Scope, node: Node, op: Operator) -> bool:
    declared = isinstance(op, _torch.OpOverload) and op.is_view and not _torch.is_composite(op)
    return declared or bool(aliases_of(scope).sources(node))


def _written_in_place(scope: Scope) -> set[Hashable]:
    """The allocations that the graph still writes to."""
    if _written_in_place not in scope.cache:
        found, aliases = scan.suspects(scope.module), aliases_of(scope)
        targets = (target for node in (*found.writes, *found.higher_order) for target in aliases.written(node))
        scope.cache[_written_in_place] = {
            allocation for target in targets for allocation in aliases.allocations(target)
        }
    return scope.cache[_written_in_place]


def _any_in(scope: Scope, nodes: Sequence[Node], allocations: Collection[Hashable]) -> bool:
    tensors = (node for node in nodes if allocations and isinstance(scope.info(node), Layout))
    return any(not aliases_of(scope).allocations(node).isdisjoint(allocations) for node in tensors)


def _shows_written_input(scope: Scope, node: Node) -> bool:
    """Whether the node is a view that escapes, of an input that the graph ends by copying into."""
    if _shows_written_input not in scope.cache:
        written = (copy.all_input_nodes[0] for copy in scan.write_backs(scope.module))
        scope.cache[_shows_written_input] = {aliases_of(scope).locate(target).allocation for target in written}
    targets, aliases = scope.cache[_shows_written_input], aliases_of(scope)
    return bool(targets) and _any_in(scope, aliases.sources(node), targets) and aliases.escapes(node)
