"""Spelling each collective that writes as a functional one, and a `copy_` that is removed like any other.

This comes before the analysis, because `c10d` returns its arguments in nested lists, beside a handle.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing import scan
from refunc.aliasing.regions import aliases_of
from refunc.errors import FakeRunError, Unsupported, blaming
from refunc.ir import emit
from refunc.ir.commit import commit
from refunc.ir.draft import Draft
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope, is_input
from refunc.ir.sizes import same_shape
from refunc.ir.value import Argument, Value
from refunc.ops import effects
from refunc.ops.selection import Selector

aten = torch.ops.aten
functional = torch.ops._c10d_functional
_T = TypeVar("_T")


class _Call:
    """The arguments of one collective, and a way to draft functional ones on its group."""

    def __init__(self, draft: Draft, node: Node, op: OpOverload, stand_ins: Mapping[Node, Value], waits: bool) -> None:
        self.draft, self.stand_ins, self.waits = draft, stand_ins, waits
        self.named = effects.by_name(op, node.args, node.kwargs)
        self.names = effects.signature(op).names
        self.group: Argument = self.argument("group_name")
        self.size = self.argument("group_size")
        if "process_group" in self.named:
            self.group, self.size = self._read("process_group", _torch.group_of)

    def argument(self, name: str) -> Argument:
        return _torch.map_nodes(self.named.get(name), lambda n: self.stand_ins.get(n) or self.draft.existing(n))

    def tensors(self, position: int) -> list[Value]:
        return leaves(self.argument(self.names[position]), Value)

    @property
    def reduction(self) -> str:
        given = self.named["reduce_op"]
        return given if isinstance(given, str) else self._read("reduce_op", _torch.reduction_of)

    def _read(self, name: str, reader: Callable[[object], _T | None]) -> _T:
        given = self.named[name]
        found = reader(self.draft.scope.info(given)) if isinstance(given, Node) else None
        if found is None:
            raise Unsupported(f"No functional collective takes its `{name}`. {_REMEDY}")
        return found

    def run(self, op: OpOverload, tensor: Value, *args: Argument) -> Value:
        packed = emit.restride(self.draft, self.unseen(tensor), tensor.layout.contiguous)
        started = self.draft.infer(op, packed, *args, self.group)
        return self.draft.call(functional.wait_tensor.default, (started,), {}, started.info) if self.waits else started

    def unseen(self, tensor: Value) -> Value:
        """Autograd does not see a collective that writes, but would differentiate the functional one."""
        return emit.detach(self.draft, tensor) if self.draft.scope.grad_inputs else tensor

    def flat(self, tensor: Value) -> Value:
        return emit.reshape(self.draft, tensor, [tensor.layout.numel])

    def gather(self, tensor: Value) -> Value:
        rows = tensor if tensor.layout.rank else self.flat(tensor)
        return self.run(functional.all_gather_into_tensor.default, rows, self.size)

    def reduce_scatter(self, tensor: Value) -> Value:
        return self.run(functional.reduce_scatter_tensor.default, self.flat(tensor), self.reduction, self.size)


_REMEDY = "Use torch.distributed._functional_collectives, or leave the call in place with `keep=`."
# A rule gives the new contents of each tensor written, in any shape.
Rule = Callable[[_Call], Iterable[Value]]
_RULES: dict[str, Rule] = {}


def _form_of(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@_form_of(
    "c10d::allreduce_",
    "c10d::allreduce_coalesced_",
    "_c10d_functional::all_reduce_",
    "_c10d_functional::all_reduce_coalesced_",
)
def _all_reduce(call: _Call) -> Iterable[Value]:
    if "sparse_indices" in call.named:  # Not coalesced: it would add up the tensors of its list too.
        _require_alike(call.tensors(0), len(call.tensors(0)) == 1)
    return [call.run(functional.all_reduce.default, tensor, call.reduction) for tensor in call.tensors(0)]


@_form_of("c10d::broadcast_", "_c10d_functional::broadcast_")
def _broadcast(call: _Call) -> Iterable[Value]:
    tensors, root = call.tensors(0), call.argument("src" if "src" in call.named else "root_rank")
    _require_alike(tensors, len(tensors) == 1)
    return [call.run(functional.broadcast.default, tensors[0], root)]


@_form_of("c10d::_allgather_base_", "c10d::allgather_into_tensor_coalesced_")
def _gather_into(call: _Call) -> Iterable[Value]:
    return map(call.gather, call.tensors(1))


@_form_of("_c10d_functional::all_gather_into_tensor_out")
def _gather_out(call: _Call) -> Iterable[Value]:
    return map(call.gather, call.tensors(0))


@_form_of("c10d::allgather_")
def _gather_to_list(call: _Call) -> Iterable[Value]:
    parts, (tensor, *others) = call.tensors(0), call.tensors(1)
    _require_alike([tensor, *parts], not others)
    rows = emit.reshape(call.draft, call.gather(tensor), [len(parts), *tensor.layout.size])
    return [call.draft.infer(aten.select.int, rows, 0, rank) for rank in range(len(parts))]


@_form_of("c10d::_reduce_scatter_base_", "c10d::reduce_scatter_tensor_coalesced_")
def _reduce_scatter(call: _Call) -> Iterable[Value]:
    return map(call.reduce_scatter, call.tensors(1))


@_form_of("_c10d_functional::reduce_scatter_tensor_out")
def _reduce_scatter_out(call: _Call) -> Iterable[Value]:
    return map(call.reduce_scatter, call.tensors(0))


@_form_of("c10d::reduce_scatter_")
def _reduce_scatter_list(call: _Call) -> Iterable[Value]:
    parts, (target, *others) = call.tensors(1), call.tensors(0)
    _require_alike([target, *parts], not others)
    return [call.reduce_scatter(call.draft.infer(aten.cat.default, list(map(call.flat, parts))))]


@_form_of("c10d::alltoall_base_")
def _all_to_all(call: _Call) -> Iterable[Value]:
    tensors, ranks = (*call.tensors(0), *call.tensors(1)), call.size
    assert isinstance(ranks, int)
    given = call.argument("output_split_sizes"), call.argument("input_split_sizes")
    splits = [sizes or [tensor.layout.size[0] // ranks] * ranks for sizes, tensor in zip(given, tensors)]
    return [call.run(functional.all_to_all_single.default, tensors[1], *splits)]


def _require_alike(tensors: Sequence[Value], one_for_each_rank: bool) -> None:
    if not one_for_each_rank or not all(same_shape(tensor.layout.size, tensors[0].layout.size) for tensor in tensors):
        raise Unsupported(f"A functional collective takes one tensor from each rank, all of one shape. {_REMEDY}")


def functionalize(scope: Scope, keep: Selector | None) -> bool:
    """Edit the collectives that write. Returns whether there were any."""
    ops = ((node, _torch.aten_op(node.target)) for node in scan.suspects(scope.module).writes)
    found = {node: op for node, op in ops if op and effects.is_collective(op) and not (keep and keep(node))}
    if not found:
        return False
    draft = Draft(scope)
    stand_ins: dict[Node, Value] = {}
    for node, op in found.items():
        draft.at(node)
        with blaming(node):
            stand_ins |= _functional_form(draft, node, op, stand_ins)
    for user in {user for node in stand_ins for user in node.users} - draft.replaced.keys():
        draft.rewire(user, *_torch.map_nodes((user.args, user.kwargs), lambda operand: stand_ins.get(operand, operand)))
    commit(draft)
    return True


def _functional_form(draft: Draft, node: Node, op: OpOverload, stand_ins: dict[Node, Value]) -> dict[Node, Value]:
    """Returns the tensor that stands for each result."""
    rule = _RULES.get(_torch.schema(op).name)
    if rule is None:
        raise Unsupported(f"torch has no functional form of this collective. {_REMEDY}")
    call = _Call(draft, node, op, stand_ins, waits=not _is_only_awaited(draft.scope, node, op))
    written = call.argument(effects.written_names(op, call.named)[0])
    try:
        for target, value in zip(leaves(written, Value), rule(call), strict=True):
            shaped = emit.reshape(draft, value, target.layout.size)
            if not call.waits:
                draft.replaced[node] = shaped
                return {node: shaped}
            draft.call(aten.copy_.default, (call.unseen(target), shaped), {}, target.info, target).live = True
    except FakeRunError as error:
        raise Unsupported(f"Its functional form fails on fake tensors ({error}). {_REMEDY}") from error
    draft.spare.update(
        operand
        for operand in node.all_input_nodes
        if operand.op == "get_attr" and not draft.existing(operand).is_tensor
    )
    # `c10d` returns what it wrote, if anything, and then a handle.
    returns = len(effects.signature(op).returns)
    return dict(_results(draft, node, written if op.namespace != "c10d" else (written, None) if returns > 1 else None))


def _results(draft: Draft, node: Node, result: Argument) -> Iterator[tuple[Node, Value]]:
    draft.replaced[node] = result if isinstance(result, Value) else None
    if isinstance(result, Value):
        yield node, result
        for user in node.users:
            if user.target is functional.wait_tensor.default:  # It has been waited for.
                yield from _results(draft, user, result)
        return
    for user in node.users:
        index = user.args[1] if user.target is operator.getitem else None
        if not (isinstance(index, int) and isinstance(result, Sequence)):
            raise Unsupported(f"`{user.name}` uses its handle, or all its results at once. {_REMEDY}")
        yield from _results(draft, user, result[index])


def _is_only_awaited(scope: Scope, node: Node, op: OpOverload) -> bool:
    """Whether the graph sees the tensor only through its own wait, so that the transfer can overlap other work."""
    target = node.args[0]
    if op.namespace == "c10d" or effects.signature(op).outs or scope.grad_inputs:
        return False
    if not isinstance(target, Node) or len(target.users) > 1:
        return False
    place = aliases_of(scope).locate(target)
    is_private = place.root is target and not is_input(target) and not aliases_of(scope).links(target)
    awaited = bool(node.users) and all(user.target is functional.wait_tensor.default for user in node.users)
    return is_private and awaited and target.target is not operator.getitem and scope.layout(target).is_contiguous
