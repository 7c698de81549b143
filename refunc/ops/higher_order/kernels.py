"""Higher-order ops that write their own arguments: users' kernels and leaf functions."""

from __future__ import annotations

import operator
from collections.abc import Mapping

from torch.fx import Node

from refunc import _torch
from refunc.errors import Unsupported
from refunc.ir import emit
from refunc.ir.draft import Draft
from refunc.ir.nested import leaves
from refunc.ir.sizes import same
from refunc.ir.value import Value, swapped
from refunc.ops.higher_order.rule import Outcome, Written


class UserKernel:
    """A Triton or CuTeDSL kernel. `functional` names the op that runs it on copies."""

    def __init__(self, functional: str) -> None:
        self._functional = functional

    def written(self, node: Node) -> list[Node]:
        return list(self._targets(node).values())

    def functional_form(self, draft: Draft, node: Node, values: Mapping[Node, Value]) -> Outcome:
        targets = self._targets(node)
        kwargs = dict(_torch.map_nodes(node.kwargs, values.__getitem__))
        copied = {name: for_copying(draft, values[target]) for name, target in targets.items()}
        kwargs |= {"kwargs": {**kwargs["kwargs"], **copied}, "tensors_to_clone": list(targets)}
        infos = swapped(copied, "info")  # It returns a dict.
        call = draft.call(_torch.higher_order(self._functional), (), kwargs, infos)
        call.live = True
        new = {name: draft.call(operator.getitem, (call, name), {}, info) for name, info in infos.items()}
        return Outcome([Written(target, new[name], False) for name, target in targets.items()], [])

    @staticmethod
    def _targets(node: Node) -> dict[str, Node]:
        """By the names of the kernel's parameters."""
        fakes = _torch.map_nodes(
            node.kwargs, lambda operand: operand.meta.get("val", operand.meta.get("example_value"))
        )
        given = _torch.map_nodes(node.kwargs["kwargs"], lambda operand: operand)
        return {name: given[name] for name in _torch.written_by_kernel(node.target, fakes)}


class LeafFunction:
    def written(self, node: Node) -> list[Node]:
        return leaves([node.args[index] for index in _torch.written_by_leaf_function(node.args)], Node)

    def functional_form(self, draft: Draft, node: Node, values: Mapping[Node, Value]) -> Outcome:
        if any(value.grad for value in leaves(list(values.values()), Value)) and draft.scope.mode_at(node).grad:
            raise Unsupported("No gradient passes the functional form of a leaf function. Let it return the new value.")
        targets = self.written(node)
        bases = [for_copying(draft, values[target]) for target in targets]
        fakes = draft.fakes.materialize(draft.scope.infos(node.args))
        with draft.fakes.quietly():
            schema = draft.fakes.run(lambda: _torch.schema_of_call(node.target, fakes, node.kwargs), symbolic=False)
        args, keywords = _torch.map_nodes((node.args, node.kwargs), values.__getitem__)
        named = {**schema.defaults, **dict(zip(schema.names, args)), **keywords}
        kwargs = {name: value for name, value in named.items() if name not in schema.written}
        kwargs |= {f"_{name}_base_index": index for index, name in enumerate(schema.written)}
        kwargs |= {"_all_bases": bases, "_op_schema": draft.attribute(schema.handle, None, "schema")}
        results = draft.scope.parts(node)
        info = (*results, *(base.info for base in bases))
        call = draft.call(_torch.higher_order("auto_functionalized_v2"), (node.target,), kwargs, info)
        call.live = True
        written = [Written(target, draft.item(call, i), False) for i, target in enumerate(targets, len(results))]
        return Outcome(written, [draft.item(call, index) for index in range(len(results))])


def for_copying(draft: Draft, value: Value) -> Value:
    """torch's wrappers copy a tensor together with all the storage before it, so give them one that has none."""
    return (
        emit.copy(draft, value, value.layout) if value.layout.is_dense and not same(value.layout.offset, 0) else value
    )
