"""A custom op that writes to a view is given the whole tensor, and told which part is meant.

The op then sees eager's strides, and arguments that overlap go on doing so. It is also the only form that
a compiler turns back into a write, as it has no scatter to see through.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping

from torch.fx import Node

from refunc._torch import OpOverload
from refunc.aliasing.storage import Alias, Storage
from refunc.ir import overlap
from refunc.ir.nested import leaves
from refunc.ir.sizes import depends_on_data, simplified
from refunc.ir.value import Value
from refunc.ops import custom_ops, effects
from refunc.ops.custom_ops import Part
from refunc.removal.environment import Environment
from refunc.removal.plan import Visit


def parts(env: Environment, visit: Visit, op: OpOverload) -> dict[Node, Part]:
    """The arguments to give as parts of a whole."""
    if not custom_ops.takes_parts(op):
        return {}
    targets: dict[Storage, list[Alias]] = collections.defaultdict(list)
    for target in effects.written_nodes(visit.node, op):
        targets[visit.targets[target].storage] += leaves(visit.operands[target], Alias)
    found = {}
    for storage, written in targets.items():
        whole = storage.base.layout
        sharing = [
            (argument, alias)
            for argument in leaves((visit.node.args, visit.node.kwargs), Node)
            if isinstance(alias := visit.operands.get(argument), Alias) and alias.storage is storage
            if any(_goes_with(op, alias, target, alias in written) for target in written)
        ]
        if len(sharing) > 1 or (sharing and _is_fixed_view(sharing[0][1])):
            value = custom_ops.with_fixed_strides(env.draft, env.contents(storage).read(storage.base), whole)
            for argument, alias in sharing:
                view = alias.layout
                found[argument] = Part(value, view.at(view.size, view.stride, simplified(view.offset - whole.offset)))
    return found


def store(env: Environment, visit: Visit, given: Mapping[Node, Part], new: Mapping[Node, Value], tracked: bool) -> None:
    """Take the new wholes from the values that the call left. The other targets come after these."""
    for storage, value in {visit.targets[target].storage: new[target] for target in new if target in given}.items():
        env.contents(storage).write(storage.base, value, visit.node, tracked=tracked)


def _goes_with(op: OpOverload, alias: Alias, target: Alias, is_written: bool) -> bool:
    possible = custom_ops.keeps_overlap(op, alias.storage.base.layout, target.layout, alias.layout, is_written)
    return possible and (alias is target or overlap.may_overlap(alias.layout, target.layout))


def _is_fixed_view(alias: Alias) -> bool:
    """A run-time index may be negative, which only `select` and `slice` understand."""
    return not (alias.layout.same_elements(alias.storage.base.layout) or depends_on_data(alias.layout.offset))
