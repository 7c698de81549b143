"""Replacing the ops in a table by their entries, in a graph that is already functional."""

from __future__ import annotations

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing import links, scan, stride_readers
from refunc.aliasing.regions import aliases_of, inner_scopes
from refunc.decompose.builder import Builder
from refunc.decompose.substitution import Replacement, Substitution
from refunc.errors import blaming
from refunc.ir import emit
from refunc.ir.commit import Renamed
from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope
from refunc.ir.sizes import same
from refunc.ir.value import Value
from refunc.ops import effects


def decompose(builder: Builder, scope: Scope, *, loose_outputs: bool = False) -> Renamed:
    """With `loose_outputs`, the graph's outputs may take whatever strides the entries give."""
    if not builder.table:
        return None
    inside = [decompose(builder, inner) for inner in inner_scopes(scope)]
    sweep = Substitution(scope)
    return sweep.run(lambda node: _decomposed(builder, sweep, node, loose_outputs), inside)


def _decomposed(builder: Builder, sweep: Substitution, node: Node, loose_outputs: bool) -> Replacement | None:
    op, scope = _torch.aten_op(node.target), sweep.scope
    if (
        op is None
        or op not in builder.table
        or effects.call_writes(op, node.args, node.kwargs)
        or not builder.applies_to(node)
    ):
        return None
    is_view = bool(aliases_of(scope).sources(node))
    if is_view and aliases_of(scope).escapes(node) and _is_written_back(scope, node):
        return None  # This output must stay a view, to see the final copy.
    call, inputs = sweep.call_of(node)
    with blaming(node):
        fragment = builder.for_node(scope, node, op, call)
        if fragment is not None and _layout_matters(scope, node, fragment.result, loose_outputs):
            fragment = builder.for_node(scope, node, op, call, like=scope.info(node))
    if fragment is None:
        return None
    result = sweep.inline(node, fragment, inputs)
    owners = {each.owner for each in leaves(inputs, Value)}
    borrowed = [each for each in leaves(result, Value) if each.owner in owners and isinstance(each.info, Layout)]
    if is_view or not borrowed or not aliases_of(scope).escapes(node):
        return Replacement(result)
    # The op gave a new tensor, so an output must not come to alias the entry's argument.
    if op is torch.ops.aten.clone.default:
        return None
    copies = {each: emit.copy(sweep.draft, each, each.layout.dense) for each in borrowed}
    return Replacement(mapped(lambda each: copies.get(each, each) if type(each) is Value else each, result))


def _layout_matters(scope: Scope, node: Node, result: Info, loose_outputs: bool) -> bool:
    """Whether some user can tell the entry's layout from the op's."""
    if isinstance(result, list | tuple):
        picks = {user: pick[1] for user in node.users if (pick := links.picked(scope, user))}
        if len(picks) < len(node.users):
            return True
        return any(_layout_matters(scope, each, result[index], loose_outputs) for each, index in picks.items())
    expected = scope.info(node)
    if not node.users or not isinstance(expected, Layout) or not isinstance(result, Layout):
        return False
    if result.same_strides(expected):
        return not same(result.offset, expected.offset) and stride_readers.has_storage_reader(scope, node)
    users = (user for user in node.users if not (loose_outputs and user.op == "output"))
    return not all(stride_readers.tolerates(scope, user, {node: result}) for user in users)


def _is_written_back(scope: Scope, node: Node) -> bool:
    targets = {aliases_of(scope).locate(each.all_input_nodes[0]).allocation for each in scan.write_backs(scope.module)}
    return bool(targets) and any(
        aliases_of(scope).locate(each).allocation in targets for each in aliases_of(scope).sources(node)
    )
