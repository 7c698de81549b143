"""A backend's limit on rank, as its selection shows it, and the sweep that brings a graph under it."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing import strides
from refunc.aliasing.regions import aliases_of, inner_scopes
from refunc.decompose.substitution import Replacement, Substitution
from refunc.errors import DecompositionError, FakeRunError, Unsupported, located
from refunc.ir import emit
from refunc.ir.commit import commit
from refunc.ir.fakes import Fakes
from refunc.ir.layout import Info, Layout, described, key_of
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope
from refunc.ir.value import Argument, Value
from refunc.legalize import folds
from refunc.legalize.calls import described_arguments, fakes_of, is_about_shape, tensors_at, trial_node
from refunc.legalize.folds import Folder
from refunc.ops import effects, record
from refunc.ops.record import Call
from refunc.ops.selection import Selector

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten.reshape.default, aten.view_copy.default, aten._unsafe_view.default)


class RankLimit:
    """Which calls the selection would take with some dimensions merged. It serves one run.

    That is costly to ask. So unless the limit may be `per_op`, it is asked only above the rank that views reach.
    """

    def __init__(self, selects: Selector, *, per_op: bool = False) -> None:
        self._selects, self.per_op = selects, per_op
        self._fakes: Fakes | None = None
        self._reached: dict[Hashable, int] = {}
        self._ranks: dict[Hashable, int | None] = {}
        self.is_met = False  # Whether it has let any call stay.

    def reached(self, like: torch.Tensor) -> int:
        """The highest rank, up to the tensor's own, at which the selection takes a view of its dtype; or else 0."""
        key = like.dtype, like.dim()
        if key not in self._reached:
            ranks = (rank for rank in range(like.dim(), 0, -1) if self._takes_a_view(like, rank))
            self._reached[key] = next(ranks, 0)
        return self._reached[key]

    def _takes_a_view(self, like: torch.Tensor, rank: int) -> bool:
        value = self._fakes_for(like).tensor(described(like).fresh([1] * rank))
        return any(self._selects(trial_node(op, (value, [1] * rank), {}, value)) for op in _VIEWS)

    def _fakes_for(self, value: object) -> Fakes:
        self._fakes = self._fakes or fakes_of(value)
        return self._fakes

    def rank_for(self, node: Node) -> int | None:
        """For a call that the selection rejects: the rank to fold it to, if that makes it legal."""
        op = _torch.aten_op(node.target)
        if op is None or not _may_fold(node):
            return None
        widest = max(tensors_at(node), key=torch.Tensor.dim, default=None)
        if widest is None or widest.dim() < 2 or not (reached := self.reached(widest)):
            return None
        is_above = reached < widest.dim()
        assured = reached if is_above and op in (folds.HELPERS if reached > 1 else folds.RESHAPES) else None
        if self.per_op and op not in folds.RESHAPES:
            rank = self._first_taken(node, op, range(min(reached, widest.dim() - 1), 0, -1)) or assured
        else:
            rank = assured or (self._first_taken(node, op, [reached]) if is_above else None)
        self.is_met |= rank is not None
        return rank

    def rank_to_store(self, weight: Node) -> int | None:
        """For a weight above the limit, which only folded calls read."""
        value = weight.meta["val"]
        if not 0 < self.reached(value) < value.dim() or not weight.users:
            return None
        readers = (user for user in weight.users if not is_about_shape(user))
        return self.reached(value) if all(self._is_rejected(user) for user in readers) else None

    def _first_taken(self, node: Node, op: OpOverload, ranks: Iterable[int]) -> int | None:
        call = Call(*described_arguments(node))
        if (key := (op, key_of(call))) not in self._ranks:
            self._ranks[key] = next((rank for rank in ranks if self._is_taken(node, op, call, rank)), None)
        return self._ranks[key]

    def _is_taken(self, node: Node, op: OpOverload, call: Call, rank: int) -> bool:
        empty = record.record(self._fakes_for(node.meta["val"]), lambda *args, **kwargs: None, call.args, call.kwargs)
        try:
            _folded(Folder(empty.draft, rank), op, call, empty.inputs, described(node.meta["val"]))
        except (Unsupported, FakeRunError):
            return False
        for value in empty.draft.calls:
            value.live = value.target is op
        commit(empty.draft)
        return all(self._selects(made) for made in empty.draft.scope.graph.nodes if made.target is op)

    def fold(self, scope: Scope, *, for_runtime: bool) -> bool:
        """Fold each call that needs it, in subgraphs too. The helpers that this adds may not be legal yet."""
        inside = [self.fold(inner, for_runtime=for_runtime) for inner in inner_scopes(scope)]
        ranks = {node: rank for node in scope.graph.nodes if self._is_rejected(node) and (rank := self.rank_for(node))}
        return (bool(ranks) and _Sweep(scope, ranks, for_runtime and not scope.is_subgraph).run()) or any(inside)

    def _is_rejected(self, node: Node) -> bool:
        return _may_fold(node) and not self._selects(node)


def _may_fold(node: Node) -> bool:
    op = _torch.aten_op(node.target)
    if op is None or folds.fold_for(op) is None or node.meta.get("unbacked_bindings"):
        return False
    has_several = isinstance(node.meta.get("val"), list | tuple)
    return not has_several or all(user.target is operator.getitem for user in node.users)


def _folded(folder: Folder, op: OpOverload, call: Call, inputs: Sequence[Argument], result: Info) -> list[Value]:
    """`inputs` are the values of the variables in the call."""
    fold, supply = folds.fold_for(op), iter(inputs)
    assert fold is not None
    args, kwargs = mapped(lambda leaf: next(supply) if isinstance(leaf, record.VARIABLE) else leaf, call[:2])
    return fold(folder, op, effects.by_name(op, args, kwargs), [part.size for part in leaves(result, Layout)])


class _Sweep:
    def __init__(self, scope: Scope, ranks: dict[Node, int], loose_outputs: bool) -> None:
        self.scope, self.ranks, self.loose_outputs = scope, ranks, loose_outputs
        self.substitution = Substitution(scope)
        self.draft = self.substitution.draft
        self.outputs: set[Value] = set()
        self.limit = min(ranks.values())

    def run(self) -> bool:
        return self.substitution.run(self._replacement)

    def _is_folded(self, node: Node) -> bool:
        return (node.all_input_nodes[0] if node.target is operator.getitem else node) in self.ranks

    def _replacement(self, node: Node) -> Replacement | None:
        if is_about_shape(node) and self._is_folded(node.all_input_nodes[0]):
            size = node.meta.get("val")
            return Replacement(self.draft.number(size.node.expr) if isinstance(size, torch.SymInt) else size)
        op = _torch.aten_op(node.target)
        if op is None or node not in self.ranks:
            return None
        folder, result = Folder(self.draft, self.ranks[node]), self.scope.info(node)
        try:
            values = _folded(folder, op, *self.substitution.call_of(node), result)
        except (Unsupported, FakeRunError) as reason:
            raise DecompositionError(f"cannot bring {located(node)} under the limit on rank\n  {reason}") from None
        if isinstance(result, Layout):
            return Replacement(self._readable(folder, node, self._without_second_copy(folder, node, values[0])))
        for pick in node.users:
            (index,) = leaves(pick.args, int)
            values[index] = self._readable(folder, pick, values[index])
        return Replacement(values)

    def _without_second_copy(self, folder: Folder, node: Node, value: Value) -> Value:
        """Merging the dimensions of a `clone`'s operand may have copied it already."""
        if node.target is not aten.clone.default or aliases_of(self.scope).escapes(node):
            return value
        source = (value.inputs[0] if value.target is aten.reshape.default else value).inputs[0]
        is_copy = source.target is aten.reshape.default and source.base is None
        return folder.reshape(source, value.layout.size) if is_copy else value

    def _readable(self, folder: Folder, node: Node, value: Value) -> Value:
        """The value for the users that are not folded, with the node's strides if one of them can tell."""
        users = [user for user in node.users if user not in self.ranks and not is_about_shape(user)]
        if not users:
            return value
        wanted = self.scope.layout(node)
        value = folder.reshape(value, wanted.size, read=True)
        if any(user.op == "output" for user in users):
            if value.target is None or value in self.outputs:  # A signature knows each output by a node of its own.
                value = self.draft.infer(aten.reshape.default, value, list(wanted.size))
            self.outputs.add(value)
            users = [user for user in users if not (self.loose_outputs and user.op == "output")]
        return value if value.layout.same_strides(wanted) else self._restrided(node, value, users)

    def _restrided(self, node: Node, value: Value, users: list[Node]) -> Value:
        wanted = self.scope.layout(node)
        telling = [user for user in users if not strides.tolerates(self.scope, user, {node: value.layout})]
        if not telling or (wanted.rank > self.limit and all(map(_may_fold, telling))):
            # To restore these strides may take the very permute that is illegal. So they are folded to their own rank.
            self.ranks.update({user: max(tensor.dim() for tensor in tensors_at(user)) for user in telling})
            return value
        return emit.restride(self.draft, value, wanted.dense)
