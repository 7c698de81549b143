"""Letting narrower dtypes stand for wide ones inside a functional graph."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc._torch import Named, OpOverload
from refunc.aliasing import scan
from refunc.aliasing.regions import aliases_of
from refunc.errors import DecompositionError, Unsupported, located
from refunc.ir.fakes import Fakes
from refunc.ir.layout import described, key_of, layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope, fetch, is_input
from refunc.legalize import ranges
from refunc.legalize.calls import (
    add_call,
    by_position,
    described_arguments,
    fakes_of,
    first_place_after,
    is_about_shape,
    packets,
    set_value,
    tensors_at,
    trial_node,
)
from refunc.legalize.narrow_call import Dtypes, fitted_numbers, narrowed_call, value_names
from refunc.legalize.weights import Weights, like_weight
from refunc.ops import effects, propagate, subgraphs, traits
from refunc.ops.selection import Selector
from refunc.ops.traits import Trait

aten = torch.ops.aten
_CAST = aten._to_copy.default
_CASTS = packets("to _to_copy type_as")
_SLICES = packets("slice slice_copy slice_scatter")


def touches(node: Node, dtypes: Dtypes) -> bool:
    return any(tensor.dtype in dtypes for tensor in tensors_at(node))


def is_boundary_cast(node: Node, dtypes: Dtypes) -> bool:
    """Whether it casts an input to the dtype that stands for its own, or gives an output its dtype back."""
    if _torch.aten_op(node.target) is not _CAST or len(tensors := tensors_at(node)) != 2:
        return False
    result, source = (tensor.dtype for tensor in tensors)
    if dtypes.get(source) is result:
        return is_input(node.args[0])
    return dtypes.get(result) is source and all(user.op == "output" for user in node.users)


def needs_narrowing(module: GraphModule, dtypes: Dtypes, weights: Weights) -> bool:
    closing = set(scan.write_backs(module))

    def needs(node: Node) -> bool:
        if node.op == "get_attr" or node in weights.tensors:
            return touches(node, dtypes)
        if node.op != "call_function" or node in closing or is_about_shape(node):
            return False
        if touches(node, dtypes):
            return not (node.graph is module.graph and is_boundary_cast(node, dtypes))
        is_slice = torch.int64 in dtypes and getattr(_torch.aten_op(node.target), "overloadpacket", None) in _SLICES
        ends = leaves((node.args, node.kwargs), int) if is_slice else ()
        return any(abs(end) - 1 > torch.iinfo(dtypes[torch.int64]).max for end in ends)

    return any(needs(node) for body in subgraphs.all_modules(module) for node in body.graph.nodes)


def narrow(scope: Scope, dtypes: Dtypes, weights: Weights) -> None:
    """A call that insists on a wide dtype gets casts around it, and is still to be lowered.

    Attributes are replaced by narrow copies. The placeholders of `weights` only get their new dtype.
    """
    _check_inputs(scope, dtypes)
    inputs = list(scope.inputs.values())
    _Sweep(dtypes, scope.fakes, ranges.Bounds(scope.fakes.assumed)).outermost(scope.module, weights)
    if not all(given.is_dense for _, given in inputs if given.dtype in dtypes):  # Their copies have other strides.
        propagate.update_values(scope.renewed(), {}, {})


def _check_inputs(scope: Scope, dtypes: Dtypes) -> None:
    """The graph is going to read a copy of each wide input."""
    closing = scan.write_backs(scope.module)
    written = {aliases_of(scope).locate(node.all_input_nodes[0]).root for node in closing}
    for slot, (_, given) in scope.inputs.items():
        if given.dtype not in dtypes or (slot not in written and given.is_dense and given.dense == given):
            continue
        for user in aliases_of(scope).users(slot):
            if traits.has(user, Trait.READS_STORAGE):
                reason = f"`{user.name}` reads its storage, which a cast does not keep. Pass a dense tensor."
            elif slot in written and user.op == "output" and _is_shown(scope, slot):
                reason = "The graph writes it and returns a view of it. Return a clone, or export the graph first."
            else:
                continue
            raise DecompositionError(f"cannot narrow the input `{slot.name}`\n  {reason}")


def _is_shown(scope: Scope, slot: Node) -> bool:
    """A caller's input that is returned as it is stays wide, and so does no harm."""
    results = (node for node in scope.graph.output_node().all_input_nodes if torch.is_tensor(node.meta.get("val")))
    shown = [node for node in results if aliases_of(scope).locate(node).root is slot]
    return slot.op == "get_attr" or any(node is not slot and node.target is not aten.copy_.default for node in shown)


class LaterNarrowing:
    """Rules count positions in int64, which is narrowed afterwards. This tells whether a call will then be legal."""

    def __init__(self, dtypes: Dtypes, legal: Selector) -> None:
        self.dtypes = {wide: target for wide, target in dtypes.items() if not wide.is_floating_point}
        self._legal, self._verdicts = legal, dict[Hashable, bool]()
        self._fakes: Fakes | None = None

    def accepts(self, node: Node) -> bool:
        if (op := _torch.aten_op(node.target)) is None:
            return _runs_known_subgraphs(node) and self._legal(node)
        if (key := (op, key_of(described_arguments(node)))) not in self._verdicts:
            self._fakes = self._fakes or fakes_of(tensors_at(node))
            self._verdicts[key] = self._is_legal_narrowed(node, _Sweep(self.dtypes, self._fakes, ranges.Bounds([])))
        return self._verdicts[key]

    def _is_legal_narrowed(self, node: Node, sweep: _Sweep) -> bool:
        args, kwargs = _torch.map_nodes((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
        graph = trial_node(node.target, args, kwargs, node.meta.get("val")).graph
        try:
            sweep.run(graph.nodes)
        except DecompositionError:
            return False
        calls = [made for made in graph.nodes if made.op == "call_function"]
        if getattr(node.target, "overloadpacket", None) in _CASTS:  # It may be a copy now, which is lowered afterwards.
            calls = [made for made in calls if made.target is not aten.clone.default]
        return all(not touches(made, self.dtypes) and self._legal(made) for made in calls)


def _runs_known_subgraphs(node: Node) -> bool:
    return bool(subgraphs.name_of(node)) and subgraphs.flow_of(node).runs is not subgraphs.Runs.UNKNOWN


def _ending(module: GraphModule) -> dict[Node, None]:
    """The copies into inputs that end a GraphModule, each after the `detach` that it may write through."""
    nodes = (node for copy in scan.write_backs(module) for node in (copy.all_input_nodes[0], copy))
    return dict.fromkeys(itertools.filterfalse(is_input, nodes))


class _Sweep:
    """A node keeps its old arguments until its turn comes, and `was` and `standing` are keyed by those."""

    def __init__(self, dtypes: Dtypes, fakes: Fakes, bounds: ranges.Bounds) -> None:
        self.dtypes, self.fakes, self.bounds = dtypes, fakes, bounds
        self.was: dict[Node, torch.dtype] = {}  # For each tensor that was wide.
        self.standing: dict[Node, Node] = {}
        self.callers: set[Node] = set()  # The wide inputs, which are cast where they are first read.
        self.shown: set[Node] = set()  # Those that a result may be a view of, with no cast between.
        self.written: set[Node] = set()
        self.bodies: set[GraphModule] = set()
        self.copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # The first is held to keep its id.

    def outermost(self, module: GraphModule, weights: Weights) -> None:
        graph, ending = module.graph, _ending(module)
        self.written = {*weights.written.values(), *(node.all_input_nodes[0] for node in ending)}
        self.callers = set(graph.find_nodes(op="placeholder")).difference(weights.tensors)
        for slot, tensor in weights.tensors.items():
            self.bounds.note_constant(slot, None if slot in self.written else tensor)
        results = subgraphs.results_of(module)
        state = {place for place, slot in weights.written.items() if slot in weights.tensors}
        uncast = itertools.filterfalse(self._is_wide, leaves(results, Node))
        self._show([*uncast, *leaves([results[place] for place in state], Node), *ending])
        self.run(node for node in graph.nodes if node not in ending and node.op != "output")
        for node in ending:  # `copy_` casts by itself.
            node.args = node.args[0], *(self._current(value, node) for value in node.args[1:])
            set_value(node, node.all_input_nodes[0].meta["val"])
        self._finish(module, state)

    def _subgraph(self, body: GraphModule) -> None:
        if body not in self.bodies:
            self.bodies.add(body)
            self._show(body.graph.output_node().all_input_nodes)
            self.run(node for node in body.graph.nodes if node.op != "output")
            self._finish(body, None)

    def _show(self, results: Iterable[Node]) -> None:
        pending = list(results)
        while pending:
            if (node := pending.pop()) not in self.shown:
                self.shown.add(node)
                op = _torch.aten_op(node.target)
                if op is None or op.is_view or op.overloadpacket in _CASTS or op is aten.copy_.default:
                    pending += node.all_input_nodes

    def _finish(self, module: GraphModule, state: set[int] | None) -> None:
        """The outputs at the positions in `state` stay narrow, and so do all those of a subgraph."""
        output, casts = module.graph.output_node(), dict[Node, Node]()
        places = iter(
            [place for place, result in enumerate(subgraphs.results_of(module)) for _ in leaves(result, Node)]
        )

        def returned(node: Node) -> Node:
            stays_narrow = state is None or next(places) in state
            current = node if node in self.callers else self.standing.get(node, node)
            if stays_narrow or node not in self.was or node in self.callers:
                return current
            if node not in casts:
                casts[node] = self._cast(current, self.was[node], first_place_after(current), current)
            return casts[node]

        output.args = torch.fx.map_arg(output.args, returned)
        if isinstance(output.meta.get("val"), list | tuple):
            output.meta["val"] = tuple(_torch.map_nodes(subgraphs.results_of(module), lambda n: n.meta.get("val")))
        self._erase_bypassed()

    def run(self, nodes: Iterable[Node]) -> None:
        for node in list(nodes):
            if isinstance(value := node.meta.get("val"), torch.Tensor) and value.dtype in self.dtypes:
                self.was[node] = value.dtype
            try:
                if node.op == "get_attr":
                    self._attribute(node)
                elif node.op == "placeholder" and node not in self.callers:
                    self._retype(node, dense=node in self.bounds.magnitudes)
                elif node.op == "call_function":
                    self._call(node)
            except Unsupported as reason:
                raise DecompositionError(f"cannot narrow {located(node)}\n  {reason}") from None
        self._erase_bypassed()

    def _erase_bypassed(self) -> None:
        for node in reversed(list(self.standing)):
            if node.op == "call_function" and not node.users:
                node.graph.erase_node(node)
                del self.standing[node]

    def _is_wide(self, node: Node) -> bool:
        return any(tensor.dtype in self.dtypes for tensor in leaves(node.meta.get("val"), torch.Tensor))

    def _fake(self, like: torch.Tensor, dtype: torch.dtype, *, dense: bool) -> torch.Tensor:
        old = described(like).dense if dense else described(like)
        return self.fakes.tensor(layout(old.size, old.stride, old.offset, dtype, old.device))

    def _retype(self, node: Node, dtypes: Iterable[torch.dtype] | None = None, *, dense: bool = False) -> None:
        """Give the node's results these dtypes, or else the narrow ones."""
        before = leaves(node.meta.get("val"), torch.Tensor)
        wanted = list(dtypes or (self.dtypes.get(tensor.dtype, tensor.dtype) for tensor in before))
        if wanted != [tensor.dtype for tensor in before]:
            fakes = (self._fake(*pair, dense=dense) for pair in zip(before, wanted))
            set_value(node, mapped(lambda leaf: next(fakes) if torch.is_tensor(leaf) else leaf, node.meta["val"]))
            if is_input(node) and before[0].requires_grad:
                node.meta["val"].requires_grad_()

    def _attribute(self, node: Node) -> None:
        module, path = node.graph.owning_module, str(node.target)
        assert module is not None
        if not isinstance(tensor := fetch(module, path), torch.Tensor):
            return
        self.bounds.note_constant(node, None if node in self.written else tensor)
        if tensor.dtype in self.dtypes:
            if id(tensor) not in self.copies:
                copy = like_weight(tensor, ranges.fitted_tensor(tensor, self.dtypes[tensor.dtype]))
                self.copies[id(tensor)] = tensor, copy
            self.was[node], tensor = tensor.dtype, self.copies[id(tensor)][1]
            _torch.replace_attribute(module, path, tensor)
        if node in self.was or "val" not in node.meta:
            set_value(node, self.fakes.tensor(described(tensor)))

    def _cast(self, source: Node, dtype: torch.dtype, before: Node, origin: Node) -> Node:
        if source.meta["val"].dtype is dtype:
            return source
        value = self._fake(source.meta["val"], dtype, dense=True)
        return add_call(before, _CAST, (source,), {"dtype": dtype}, value, origin)

    def _current(self, operand: Any, user: Node) -> Any:
        if operand in self.callers and operand in self.was and operand not in self.standing:
            before = user if user.target is not aten.copy_.default else first_place_after(operand)
            self.standing[operand] = self._cast(operand, self.dtypes[self.was[operand]], before, user)
        return self.standing.get(operand, operand)

    def _call(self, node: Node) -> None:
        op, operands = _torch.aten_op(node.target), node.all_input_nodes
        if is_about_shape(node) and operands[0] in self.callers:
            return
        if op is aten._assert_tensor_metadata.default and operands[0] in self.was:
            node.graph.erase_node(node)
            return
        self._rewrite(node, op, operands)
        if op is not None and node not in self.standing:
            self._check_ranges(node, op)

    def _rewrite(self, node: Node, op: OpOverload | None, operands: list[Node]) -> None:
        given, is_touched = (node.args, node.kwargs), self._is_wide(node) or not self.was.keys().isdisjoint(operands)
        if is_touched or not self.standing.keys().isdisjoint(operands):
            node.args, node.kwargs = _torch.map_nodes(given, lambda operand: self._current(operand, node))
        if node.target is operator.getitem:
            self._pick(node)
        elif _runs_known_subgraphs(node) or _torch.is_tracepoint(node):
            for body in () if _torch.is_tracepoint(node) else subgraphs.flow_of(node).bodies:
                self._subgraph(subgraphs.body_of(body))
            self._retype(node)
        elif is_touched and not is_about_shape(node) and not (op and self._narrow(node, op, operands)):
            self._insist(node, given)

    def _pick(self, node: Node) -> None:
        if node in self.was:
            set_value(node, node.all_input_nodes[0].meta["val"][node.args[1]])
            self._cast_result(node)

    def _narrow(self, node: Node, op: OpOverload, operands: list[Node]) -> bool:
        results = [tensor.dtype for tensor in leaves(node.meta.get("val"), torch.Tensor)]
        named = effects.by_name(op, node.args, node.kwargs)
        compared = [self.was[operand] for operand in operands if operand in self.was] if results == [torch.bool] else []
        if (wide := next(iter(compared or results), torch.bool)) in self.dtypes:
            named = fitted_numbers(op, named, wide, self.dtypes[wide])
        if (call := narrowed_call(self.fakes, op, named, results, self.dtypes)) is None:
            return False
        casts = {operand: self._cast(operand, dtype, node, node) for operand, dtype in call.casts.items()}
        node.args, node.kwargs = _torch.map_nodes(by_position(op, call.named), lambda n: casts.get(n, n))
        self._retype(node, call.results)
        if op.overloadpacket in _CASTS:
            self._skip_idle_cast(node, operands[0])
        self._cast_result(node)
        return True

    def _insist(self, node: Node, given: tuple[Any, object]) -> None:
        """The call stays as it was, between casts."""

        def widened(operand: Node) -> Node:
            current = self._current(operand, node)
            return self._cast(current, self.was[operand], node, node) if operand in self.was else current

        node.args, node.kwargs = _torch.map_nodes(given, widened)
        self._cast_result(node)

    def _cast_result(self, node: Node) -> None:
        if node in self.was and node.users and node not in self.standing:
            cast = self._cast(node, self.dtypes[self.was[node]], node.next, node)
            self.standing.update({} if cast is node else {node: cast})

    def _skip_idle_cast(self, node: Node, given: Node) -> None:
        """A cast between two dtypes that are now one. Where a result could then share memory, it is a copy."""
        source = node.all_input_nodes[0]
        before, after = described(source.meta["val"]), described(node.meta["val"])
        if (before.dtype, before.device) != (after.dtype, after.device):
            return
        op = _torch.aten_op(source.target)
        is_private = op is not None and not op.is_view and len(source.users) == 1 and source is given
        if before.same_elements(after) and (node not in self.shown or is_private):
            self.standing[node] = source
        else:
            options: Named = dict(zip(["memory_format"], leaves((node.args, node.kwargs), torch.memory_format)))
            node.target, node.args, node.kwargs = aten.clone.default, (source,), options

    def _check_ranges(self, node: Node, op: OpOverload) -> None:
        result, named = node.meta.get("val"), effects.by_name(op, node.args, node.kwargs)
        index = self.dtypes.get(torch.int64)
        if index and op.overloadpacket in _SLICES and (fitted := self.bounds.fitted_slice(named, index)):
            node.args, node.kwargs = by_position(op, named | fitted)
        if isinstance(result, torch.Tensor):
            values = {name: named[name] for name in value_names(op) if name in named}
            self.bounds.note_call(node, op, values, is_narrowed=node in self.was)
