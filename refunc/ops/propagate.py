"""Giving every node a fake value."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings

from refunc import _torch
from refunc.errors import FakeRunError, InputError, located
from refunc.ir.fakes import is_symbolic
from refunc.ir.layout import described, layout_of
from refunc.ir.modes import SWITCHES
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Placement, Scope
from refunc.ops import effects, record, subgraphs, traits
from refunc.ops.effects import Kind
from refunc.ops.traits import Trait


def lacks_values(module: GraphModule) -> bool:
    nodes = (node for each in subgraphs.all_modules(module) for node in each.graph.nodes)
    return any("val" not in node.meta and _needs_value(node) for node in nodes)


def _needs_value(node: Node) -> bool:
    op = _torch.aten_op(node.target)
    return node.op != "get_attr" and bool(node.users or (op and _torch.schema(op).returns))


def fill_values(scope: Scope, examples: Mapping[Node, object]) -> None:
    """Work out the fake values that are missing, or all of them if the examples have other strides."""
    restrided = any(_has_other_strides(slot, example) for slot, example in examples.items())
    if restrided or lacks_values(scope.module):
        _Propagation(scope, refresh=restrided).run(examples)


def refresh_values(scope: Scope) -> None:
    _Propagation(scope, refresh=True).run({})


def _has_other_strides(slot: Node, example: object) -> bool:
    traced = slot.meta.get("val")
    if not (isinstance(traced, torch.Tensor) and isinstance(example, torch.Tensor)):
        return False
    before, now = layout_of(traced), layout_of(example)
    if before.static:
        return now.static and not before.same_strides(now)
    traced_order, order = ([dim for dim in each.order if dim in now.long_dims] for each in (before, now))
    if now.example.is_dense != before.is_dense or order != traced_order:
        raise InputError(f"the example input for `{slot.name}` does not fit: the graph was traced with other strides")
    return False


class _Propagation:
    """Runs a graph on fake tensors of its own, so that `t_` and the like touch no stored value."""

    def __init__(self, scope: Scope, refresh: bool) -> None:
        self.scope, self.fakes, self.refresh = scope, scope.fakes, refresh
        self.storages: dict[Hashable, torch.Tensor] = {}
        self.live: dict[Node, object] = {}
        # Dynamo's example values change with their tensor, so they are out of date after a `t_`.
        self.dynamo_values_hold = not refresh and not any(map(_reshapes, scope.graph.nodes))

    def run(self, examples: Mapping[Node, object]) -> None:
        for node in self.scope.graph.nodes:
            if node.op == "output" or node.target in SWITCHES:
                if node.users:
                    node.meta.setdefault("val", None)
                self.live[node] = None
                continue
            if subgraphs.name_of(node):
                self._run_subgraphs(node)
            value = self.live[node] = self._value(node, examples)
            if (self.refresh or "val" not in node.meta) and not isinstance(value, torch.nn.Module):
                sources = node.meta.get("val"), examples.get(node, node.meta.get("example_value"))
                node.meta["val"] = mapped(self._snapshot, value) if leaves(value, torch.Tensor) else value
                if node.op == "placeholder" and any(getattr(each, "requires_grad", False) for each in sources):
                    node.meta["val"].requires_grad_()

    def _snapshot(self, leaf: object) -> object:
        return self.fakes.tensor(layout_of(leaf), leaf) if isinstance(leaf, torch.Tensor) else leaf

    def _own(self, leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        allocation, layout = Placement.of(leaf)
        fake = self.fakes.tensor(layout, self.storages.get(allocation))
        self.storages.setdefault(allocation, fake)
        return fake

    def _value(self, node: Node, examples: Mapping[Node, object]) -> object:
        if node.op == "get_attr":
            return self._own(self.scope.attribute(node))
        fixed = node.op == "placeholder" or "unbacked_bindings" in node.meta
        if node in examples and (self.refresh or not ({"val", "example_value"} & node.meta.keys())):
            return self._owned(examples[node])
        if "val" in node.meta and (fixed or not self.refresh):
            return self._owned(node.meta["val"])
        if "example_value" in node.meta and (fixed or self.dynamo_values_hold or subgraphs.name_of(node)):
            return self._owned(node.meta["example_value"])
        if node.op == "placeholder":
            if not node.users:
                return None
            raise InputError(
                f"the graph has no fake values: its input `{node.name}` lacks meta['val']. "
                "Pass `example_inputs`, so that refunc can work out shapes and aliases."
            )
        return self._call(node)

    def _owned(self, value: object) -> object:
        return mapped(self._own, value) if leaves(value, torch.Tensor) else value

    def _call(self, node: Node) -> object:
        args, kwargs = _torch.map_nodes((node.args, node.kwargs), self.live.__getitem__)
        if effects.kind_of(node) is Kind.UNKNOWN:
            raise effects.unknown_effects(node)
        checks_inputs = _torch.only_checks_inputs(record.callee(self.scope, node))
        if not node.users and (checks_inputs or not leaves((args, kwargs), torch.Tensor)):
            return None  # A check or a switch, which may have effects of its own.
        if not node.users and self.fakes.shape_env is None and _name_of(node) == "_local_scalar_dense":
            return None  # A trace on real tensors has no symbol to give an `item`, and has put its value in the graph.
        if self.refresh and args and _name_of(node) == "dropout" and not record.inspect(self.scope, node).calls():
            return args[0]  # As eager does. With symbolic sizes, torch 2.13 would copy it.
        for reference in effects.subgraph_references(node):  # A copy of a graph has no code yet.
            subgraphs.body_of(reference).recompile()
        symbolic = is_symbolic(described((args, kwargs)))
        state = mapped(self._own, record.module_state(self.scope, node))
        try:
            with self.scope.mode_at(node).autocasting():
                function = record.as_function(self.scope, node)
                result = self.fakes.run(lambda: function(args, kwargs, state), symbolic=symbolic)
        except FakeRunError as error:
            raise InputError(f"the inputs do not fit the graph, which fails at {located(node)}\n  {error}") from error
        shape_env = self.fakes.shape_env
        if shape_env is not None and (bindings := compute_unbacked_bindings(shape_env, result)):
            node.meta["unbacked_bindings"] = bindings
        return result

    def _run_subgraphs(self, node: Node) -> None:
        flow = subgraphs.flow_of(node)
        operands = list(_torch.map_nodes(flow.operands, self.live.__getitem__))
        with self.fakes.running(symbolic=False), self.fakes.quietly():
            for index in range(flow.carried, flow.carried + flow.mapped):
                operands[index] = operands[index].select(0, 0)
        for reference in flow.bodies:
            body = subgraphs.body_of(reference)
            inner = Scope(body, self.fakes, subgraphs.mode_inside(node, self.scope.mode_at(node)))
            examples = dict(zip(body.graph.find_nodes(op="placeholder"), operands if reference in flow.forward else ()))
            _Propagation(inner, self.refresh).run(examples)


def _name_of(node: Node) -> str:
    return effects.called_name(node).split(".")[0]


def _reshapes(node: Node) -> bool:
    return traits.has(node, Trait.CHANGES_METADATA) or node.kwargs.get("out") is not None
