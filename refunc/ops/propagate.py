"""Giving every node a fake value that follows from its arguments, whatever earlier passes have left in `meta`."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings
from torch.nn.attention import SDPBackend, sdpa_kernel

from refunc import _torch
from refunc.errors import FakeRunError, InputError, UnsupportedWriteError, located
from refunc.ir.fakes import is_symbolic
from refunc.ir.layout import Layout, described, key_of, layout_of
from refunc.ir.modes import SWITCHES, Mode
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Placement, Scope
from refunc.ir.sizes import SYMBOLIC, depends_on_data, same, same_shape
from refunc.ops import effects, record, subgraphs, traits
from refunc.ops.effects import Kind
from refunc.ops.stored_values import Screen
from refunc.ops.traits import Trait

_VARIABLE = (Layout, *SYMBOLIC, int, float)
_ATTENTION_KERNELS = [
    [SDPBackend.MATH, *fused]
    for fused in ([], [SDPBackend.FLASH_ATTENTION], [SDPBackend.EFFICIENT_ATTENTION], [SDPBackend.CUDNN_ATTENTION])
]


def lacks_values(module: GraphModule) -> bool:
    nodes = (node for body in subgraphs.all_modules(module) for node in body.graph.nodes)
    return any("val" not in node.meta and _needs_value(node) for node in nodes)


def _needs_value(node: Node) -> bool:
    op = _torch.aten_op(node.target)
    return node.op != "get_attr" and bool(node.users or (op and _torch.schema(op).returns))


def update_values(scope: Scope, examples: Mapping[Node, object], weights: Mapping[Node, object]) -> bool:
    """Work out the fake values that are missing or out of date. Returns whether there may have been any.

    The `examples` count for their strides, and the `weights` for their shapes, dtypes and classes too.
    """
    inputs = {slot: example for slot, example in examples.items() if _has_other_strides(slot, example)}
    inputs |= {slot: weight for slot, weight in weights.items() if _is_another_weight(slot, weight)}
    if not (inputs or lacks_values(scope.module) or holds_stale_values(scope)):
        return False
    _Propagation(scope.renewed(), inputs).run({**weights, **examples})
    return True


def refresh_values(scope: Scope) -> None:
    """Run every call again, trusting no stored value."""
    _Propagation(scope, {}, everything=True).run({})


def holds_stale_values(scope: Scope) -> bool:
    """For a graph that has all its values."""
    checker = _Checker(scope)
    return not all(map(checker.follows, scope.position)) or any(map(holds_stale_values, _inner_scopes(scope)))


def was_traced_under(scope: Scope, mode: Mode) -> bool:
    """Whether the stored values are those of this mode, and not of the scope's own."""
    return not lacks_values(scope.module) and holds_stale_values(scope) and not holds_stale_values(scope.under(mode))


def _inner_scopes(scope: Scope) -> Iterator[Scope]:
    for node in subgraphs.higher_order_nodes(scope.module):
        mode = subgraphs.mode_inside(node, scope.mode_at(node))
        yield from (
            Scope(subgraphs.body_of(reference), scope.fakes, mode) for reference in subgraphs.flow_of(node).bodies
        )


def _has_other_strides(slot: Node, example: object) -> bool:
    traced = slot.meta.get("val")
    if not (isinstance(traced, torch.Tensor) and isinstance(example, torch.Tensor)):
        return False
    before, now = layout_of(traced), layout_of(example)
    if before.static:
        return now.static and not before.same_strides(now)
    traced_order, order = ([dim for dim in layout.order if dim in now.long_dims] for layout in (before, now))
    if now.example.is_dense != before.is_dense or order != traced_order:
        raise InputError(f"the example input for `{slot.name}` does not fit: the graph was traced with other strides")
    return False


def _is_another_weight(slot: Node, weight: object) -> bool:
    traced = slot.meta.get("val")
    if not (isinstance(traced, torch.Tensor) and isinstance(weight, torch.Tensor)):
        return False
    before, now = layout_of(traced), layout_of(weight)
    if _torch.is_subclass(traced) != _torch.is_subclass(weight):
        return True
    return before is not now and not (_agree(before.example, now, strides=False) and before.example.same_strides(now))


def _agree(stored: object, found: object, *, strides: bool = True) -> bool:
    """For two values with a Layout in place of each tensor."""

    def same_leaf(a: object, b: object) -> bool:
        if isinstance(a, Layout) and isinstance(b, Layout):
            if strides and a.opaque is None and not a.empty:
                return a.device == b.device and a.same_elements(b)
            return a.dtype == b.dtype and same_shape(a.size, b.size)
        if isinstance(a, int | torch.SymInt) and isinstance(b, int | torch.SymInt):
            return same(a, b)
        return isinstance(a, Layout) == isinstance(b, Layout)

    before, now = leaves(stored, _VARIABLE), leaves(found, _VARIABLE)
    return len(before) == len(now) and all(map(same_leaf, before, now))


class _Checker:
    """Whether a node's stored value follows from those of its arguments, as far as that can be told."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.screen = scope, Screen(scope)

    def follows(self, node: Node) -> bool:
        if node.op in ("placeholder", "output") or (value := node.meta.get("val")) is None:
            return True
        if node.op == "get_attr":
            return not torch.is_tensor(value) or _agree(described(value), self.scope.info(node), strides=False)
        if self.screen.passes(node):
            return True
        if subgraphs.name_of(node):
            return self._fits_subgraphs(node)
        if not _can_run(node) or self.scope.mode_at(node).transforms:
            return True
        if self.scope.fakes.shape_env is None and not leaves(value, torch.Tensor):
            return True  # A trace on real tensors has put the number itself in the graph.
        call, stored = record.described_call(self.scope, node), self.scope.info(node)
        key = _Checker, record.callee(self.scope, node), self.scope.mode_at(node), key_of((call, stored))
        if key not in self.scope.fakes.cache:
            self.scope.fakes.cache[key] = self._gives(node, call, stored) or self._gave(node, call, stored)
        return self.scope.fakes.cache[key]

    def _gave(self, node: Node, call: record.Call, stored: object) -> bool:
        """The strides of attention follow `sdpa_kernel`. Later views rest on those under which it was traced."""
        for kernels in _ATTENTION_KERNELS if traits.has(node, Trait.CHOOSES_KERNEL) else ():
            with sdpa_kernel(kernels):
                if self._gives(node, call, stored):
                    return True
        return False

    def _gives(self, node: Node, call: record.Call, stored: object) -> bool:
        fakes, function = self.scope.fakes, record.as_function(self.scope, node)
        try:
            with fakes.quietly(), self.scope.mode_at(node).autocasting():
                arguments = fakes.materialize(call)
                found = described(fakes.run(lambda: function(*arguments), symbolic=is_symbolic(call)))
        except FakeRunError:
            return True  # Nothing better is known.
        if node.meta.get("unbacked_bindings") or any(layout.depends_on_data for layout in leaves(found, Layout)):
            return _agree(*(mapped(_without_sizes_from_data, value) for value in (stored, found)), strides=False)
        return _agree(stored, found, strides=_has_true_fake_strides(self.scope, node))

    def _fits_subgraphs(self, node: Node) -> bool:
        flow, info = subgraphs.flow_of(node), self.scope.info
        if flow.runs not in (subgraphs.Runs.ONCE, subgraphs.Runs.ONE_BRANCH, subgraphs.Runs.REPEATEDLY):
            return True
        pairs = []
        for body in map(subgraphs.body_of, flow.forward):
            shared = list(zip(body.graph.find_nodes(op="placeholder"), flow.operands))[flow.carried + flow.mapped :]
            pairs += [(slot, info(operand)) for slot, operand in shared if isinstance(operand, Node)]
            if flow.runs is not subgraphs.Runs.REPEATEDLY and not node.meta.get("unbacked_bindings"):
                pairs += zip(subgraphs.results_of(body), self.scope.parts(node))
        inner = ((slot.meta.get("val"), outer) for slot, outer in pairs if isinstance(slot, Node))
        return all(_agree(layout_of(a), b, strides=False) for a, b in inner if torch.is_tensor(a))


def _can_run(node: Node) -> bool:
    """A fake value is a layout here, which says too little of a subclass."""
    values = leaves([tensor.meta.get("val") for tensor in (node, *node.all_input_nodes)], torch.Tensor)
    foreign = effects.is_transform(node.target) or node.target in SWITCHES or effects.kind_of(node) is Kind.UNKNOWN
    return not (foreign or any(map(_torch.is_subclass, values)))


def _without_sizes_from_data(leaf: object) -> object:
    """Each run gives them new symbols."""
    if isinstance(leaf, Layout):
        return leaf.fresh([2 if depends_on_data(n) else n for n in leaf.size])
    return 2 if isinstance(leaf, (*SYMBOLIC, int)) else leaf


def _has_true_fake_strides(scope: Scope, node: Node) -> bool:
    """A trace on real tensors, which has no shape environment, knows better than the fake kernels of most ops."""
    op = _torch.aten_op(node.target)
    is_simple = op is not None and (op.is_view or traits.is_elementwise(op))
    return scope.fakes.shape_env is not None or (is_simple and not traits.has(node, Trait.FAKE_STRIDES_DIFFER))


class _Propagation:
    """Runs what has changed on fake tensors of its own, so that `t_` and the like touch no stored value."""

    def __init__(self, scope: Scope, inputs: Mapping[Node, object], *, everything: bool = False) -> None:
        self.scope, self.fakes, self.inputs = scope, scope.fakes, inputs
        self.checker = _Checker(scope)
        self.storages: dict[Hashable, torch.Tensor] = {}
        self.live: dict[Node, object] = {}
        self.changed: set[Node] = set()
        self.reshaped: set[Node] = set()  # Those of them whose shape or dtype has.
        # After a `t_`, a stored value need not be what the node's users see, and Dynamo's has changed with its tensor.
        self.everything = everything or any(map(_changes_metadata, scope.graph.nodes))

    def run(self, examples: Mapping[Node, object]) -> None:
        for node in self.scope.graph.nodes:
            if node.op == "output" or node.target in SWITCHES:
                if node.users:
                    node.meta.setdefault("val", None)
                self.live[node] = None
            elif node.op == "placeholder":
                self._store_input(node, examples)
            elif node.op == "get_attr":
                self._store(node, self._own(self.scope.attribute(node)))
            else:
                self._store(node, self._result(node))
        output = self.scope.graph.output_node()
        if self.changed and isinstance(output.meta.get("val"), list | tuple):
            output.meta["val"] = tuple(_torch.map_nodes(subgraphs.as_list(output.args[0]), lambda n: n.meta.get("val")))

    def _store(self, node: Node, value: object) -> None:
        self.live[node] = value
        stored = node.meta.get("val")
        if "val" in node.meta:
            before, now = described(stored), described(value)
            if _agree(before, now) and not (
                node in self.inputs and _torch.is_subclass(stored) != _torch.is_subclass(value)
            ):
                return
            self.reshaped.update(() if _agree(before, now, strides=False) else (node,))
            self.changed.add(node)
            node.meta.pop("tensor_meta", None)
        if not isinstance(value, torch.nn.Module):
            node.meta["val"] = mapped(self._snapshot, value) if leaves(value, torch.Tensor) else value

    def _snapshot(self, leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor) or _torch.is_subclass(leaf):
            return leaf
        return self.fakes.tensor(layout_of(leaf), leaf)

    def _own(self, leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        allocation, layout = Placement.of(leaf)
        fake = self.fakes.tensor(layout, self.storages.get(allocation))
        self.storages.setdefault(allocation, fake)
        return fake

    def _owned(self, value: object) -> object:
        return mapped(self._own, value) if leaves(value, torch.Tensor) else value

    def _store_input(self, node: Node, examples: Mapping[Node, object]) -> None:
        sources = [self.inputs[node]] if node in self.inputs else []
        sources += [node.meta[key] for key in ("val", "example_value") if key in node.meta]
        sources += [examples[node]] if node in examples else []
        if not sources and node.users:
            raise InputError(
                f"the graph has no fake values: its input `{node.name}` lacks meta['val']. "
                "Pass `example_inputs`, so that refunc can work out shapes and aliases."
            )
        given = next(iter(sources), None)
        if node in self.inputs and _torch.is_subclass(given):
            self._store(
                node, given if _torch.is_fake(given) else self.fakes.mode.from_tensor(given, static_shapes=True)
            )
            return
        is_new = "val" not in node.meta
        self._store(node, self._owned(given))
        value = node.meta["val"]
        if (is_new or node in self.changed) and any(getattr(source, "requires_grad", False) for source in sources):
            value.requires_grad_(value.is_floating_point() or value.is_complex())

    def _result(self, node: Node) -> object:
        inner_changed = bool(subgraphs.name_of(node)) and self._run_subgraphs(node)
        if "val" not in node.meta:
            return self._owned(node.meta["example_value"]) if self._example_holds(node) else self._call(node)
        if self.changed.isdisjoint(node.all_input_nodes) and not inner_changed:
            rerun = self.everything and _can_run(node) and "unbacked_bindings" not in node.meta
            if not rerun and self.checker.follows(node):
                return self._owned(node.meta["val"])
        # With the same shapes and dtypes, a call that does not run on fake tensors keeps its value.
        with contextlib.suppress(
            *(InputError, UnsupportedWriteError)
            if self.reshaped.isdisjoint(node.all_input_nodes) and not inner_changed
            else ()
        ):
            return self._call(node)
        return self._owned(node.meta["val"])

    def _example_holds(self, node: Node) -> bool:
        trusted = not self.everything or bool(subgraphs.name_of(node)) or "unbacked_bindings" in node.meta
        return trusted and "example_value" in node.meta and self.changed.isdisjoint(node.all_input_nodes)

    def _call(self, node: Node) -> object:
        args, kwargs = _torch.map_nodes((node.args, node.kwargs), self.live.__getitem__)
        if effects.kind_of(node) is Kind.UNKNOWN:
            raise effects.unknown_effects(node)
        if not node.users and self._gives_nothing(node, leaves((args, kwargs), torch.Tensor)):
            return node.meta.get("val")
        if "val" in node.meta and args and effects.is_inactive_dropout(node.target, args, kwargs):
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
        self._bind_symbols(node, result)
        return result

    def _gives_nothing(self, node: Node, tensors: list[torch.Tensor]) -> bool:
        """A check or a switch, which may have effects of its own. Or an `item` for which there is no symbol."""
        op = _torch.aten_op(node.target)
        if self.fakes.shape_env is None and op is torch.ops.aten._local_scalar_dense.default:
            return True
        is_factory = op is not None and bool(_torch.schema(op).returns)
        return _torch.only_checks_inputs(record.callee(self.scope, node)) or not (tensors or is_factory)

    def _bind_symbols(self, node: Node, result: object) -> None:
        """A size that depends on the data keeps the symbol that the graph's assertions and ranges know it by."""
        if self.fakes.shape_env is None:
            return
        old = {path: symbol for symbol, path in (node.meta.pop("unbacked_bindings", None) or {}).items()}
        bindings = compute_unbacked_bindings(self.fakes.shape_env, result) or {}
        for symbol, path in bindings.items():
            if path in old and _torch.is_as_wide(self.fakes.shape_env, old[path], symbol):
                _torch.rename_symbol(self.fakes.shape_env, symbol, old[path])
                symbol = old[path]
            node.meta.setdefault("unbacked_bindings", {})[symbol] = path

    def _run_subgraphs(self, node: Node) -> bool:
        """Returns whether any of their values changed."""
        flow, changed = subgraphs.flow_of(node), False
        operands = list(_torch.map_nodes(flow.operands, self.live.__getitem__))
        with self.fakes.running(symbolic=False), self.fakes.quietly():
            for index in range(flow.carried, flow.carried + flow.mapped):
                operands[index] = operands[index].select(0, 0)
        for reference in flow.bodies:
            body = subgraphs.body_of(reference)
            inner = Scope(body, self.fakes, subgraphs.mode_inside(node, self.scope.mode_at(node)))
            slots = body.graph.find_nodes(op="placeholder") if reference in flow.forward else ()
            given = dict(zip(slots, operands))
            inputs = {
                slot: given[slot]
                for slot, operand in zip(slots, flow.operands)
                if isinstance(operand, Node) and (operand in self.changed or _is_other_shape(slot, given[slot]))
            }
            propagation = _Propagation(inner, inputs, everything=self.everything)
            propagation.run(given)
            changed |= bool(propagation.changed)
        return changed


def _is_other_shape(slot: Node, value: object) -> bool:
    stored = slot.meta.get("val")
    return torch.is_tensor(stored) and torch.is_tensor(value) and not _agree(*described((stored, value)), strides=False)


def _changes_metadata(node: Node) -> bool:
    return traits.has(node, Trait.CHANGES_METADATA) or node.kwargs.get("out") is not None
