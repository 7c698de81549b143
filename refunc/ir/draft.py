"""Edits to a graph, held aside until all of them are known to be possible.

Drafting a call costs little and changes nothing. `commit` builds only the calls that something
needs, so callers draft freely and no dead node reaches the graph.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Container, Hashable, Iterator

import sympy
import torch
from torch.fx import Node

from refunc.ir.layout import Info, Layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.scope import Scope, is_input
from refunc.ir.sizes import SYMBOLIC, Symbolic
from refunc.ir.symbols import Number, Symbols
from refunc.ir.value import Argument, Arguments, Bindings, Keywords, Target, Value, swapped


def get_attr(path: str) -> object:
    """Never called: it is the target of a drafted call that fetches an attribute of the module."""


_INPUTS: tuple[type[Value | Symbolic], ...] = (Value, *SYMBOLIC)


def _has_floats(info: Info) -> bool:
    return any(tensor.dtype.is_floating_point or tensor.dtype.is_complex for tensor in leaves(info, Layout))


class Draft:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.fakes = scope.fakes
        self.calls: list[Value] = []
        self.rewired: dict[Node, tuple[Arguments, Keywords]] = {}
        self.replaced: dict[Node, Value | None] = {}  # Nodes that go, and what stands for each.
        self.spare: set[Node] = set()  # Views that go if nothing needs them.
        self.aliased: Container[Node] = ()  # Nodes in a storage that is written.
        self.reused: set[Node] = set()
        self.claimed: set[Node] = set()  # Reused, or depended on as they stand.
        self.attributes: dict[str, torch.Tensor | torch.nn.Module] = {}
        self.replaced_attributes: dict[str, torch.nn.Module] = {}
        self.values_change = False  # Some writes stay in the graph, so no copy may be made early, or shared.
        self.needs_grad: set[Node] = set()
        self.memo: dict[Hashable, Value] = {}
        self.origin: Node | None = None
        self.start = next(i for node, i in scope.position.items() if not is_input(node)) - 1
        self.now = self.anchor = self.start  # How far the caller's sweep is, and where calls go.
        self._existing: dict[Node, Value] = {}
        self._symbols = Symbols(self.fakes, self.call)
        self._unindexed, self._indexed = iter(scope.position), 0

    def at(self, node: Node) -> None:
        """Let the calls drafted from now on go just before `node`, with its provenance."""
        self.origin = node
        self.now = self.anchor = self.scope.position[node] - 1

    @contextlib.contextmanager
    def after(self, anchor: int, origin: Node | None = None) -> Iterator[None]:
        """Draft calls at an earlier place, under its grad mode, so that any later reader can share them."""
        saved = self.anchor, self.origin
        self.anchor, self.origin = max(anchor, self.start), origin or self.origin
        try:
            yield
        finally:
            self.anchor, self.origin = saved

    def existing(self, node: Node) -> Value:
        value = self._existing.get(node)
        if value is None:
            value = self._existing[node] = Value(self.scope.info(node), self.scope.position[node], node)
            value.grad = node in self.needs_grad and _has_floats(value.info)
        return value

    def call(
        self, target: Target, args: Arguments, kwargs: Keywords, info: Info, view_of: Value | None = None
    ) -> Value:
        """Draft a call whose result is known. Arguments may hold Values and raw SymInts."""
        variables = leaves((*args, kwargs) if kwargs else args, _INPUTS)
        inputs = [variable for variable in variables if isinstance(variable, Value)]
        if len(inputs) < len(variables):
            args, kwargs = mapped(self._resolve, (args, kwargs))
            inputs = leaves((args, kwargs), Value)
        value = Value(info, self.anchor)
        value.target, value.args, value.kwargs, value.inputs = target, tuple(args), kwargs, inputs
        value.origin = self.origin
        for operand in inputs:
            if operand.anchor > value.anchor:
                value.anchor = operand.anchor
            value.grad |= operand.grad
        if view_of is not None:
            value.base, value.unsure = view_of.owner, view_of.unsure
        if value.grad:
            tracked = target is not torch.ops.aten.detach.default and self.scope.modes.after(value.anchor).grad
            value.grad = tracked and _has_floats(info)
        self.calls.append(value)
        return value

    def infer(self, target: Target, /, *args: Argument, **kwargs: Argument) -> Value:
        """Draft a call, and work out its result on fake tensors."""
        result, shares = self.fakes.infer(target, swapped(args, "info"), swapped(kwargs, "info"))
        view_of = None
        if shares is not None:
            view_of = [leaf for leaf in leaves((args, kwargs), Value) if type(leaf.info) is Layout][shares]
        return self.call(target, args, kwargs, result, view_of)

    def reuse(self, node: Node, args: Arguments, kwargs: Keywords, info: Info, view_of: Value | None = None) -> Value:
        """Draft `node` itself with other arguments, which must all come before it."""
        target = node.target if callable(node.target) else operator.methodcaller(node.target)
        with self.after(self.scope.position[node]):
            value = self.call(target, args, kwargs, info, view_of)
        value.reuses = node
        self.reused.add(node)
        self.claimed.add(node)
        return value

    def item(self, results: Value, index: int | str, via: Node | None = None) -> Value:
        """One result of a call that has several, through the getitem node `via` if it is free."""
        key = operator.getitem, results, index
        if key not in self.memo:
            info = results.info[str(index)] if isinstance(results.info, dict) else results.parts[int(index)]
            if via is not None and via.args[0] is results.node and via not in self.reused:
                value = self.unchanged(via)
            elif via is not None and via not in self.claimed and results.anchor < self.scope.position[via]:
                value = self.reuse(via, (results, index), {}, info, results.base)
            else:
                with self.after(results.anchor, results.origin):
                    value = self.call(operator.getitem, (results, index), {}, info)
                value.base = results if results.node else results.base
            value.unsure = results.unsure
            self.memo[key] = value
        return self.memo[key]

    def unchanged(self, node: Node) -> Value:
        """The node's value. From now on, neither the node nor the views above it may be rewired."""
        pending = [node]
        while pending:
            ancestor = pending.pop()
            if ancestor in self.spare and ancestor not in self.claimed:
                self.claimed.add(ancestor)
                pending += ancestor.all_input_nodes if ancestor not in self.rewired else ()
        return self.existing(node)

    def attribute(self, content: torch.Tensor | torch.nn.Module, info: Info, stem: str) -> Value:
        """Draft a new attribute of the module, such as a constant or a subgraph."""
        key = get_attr, id(content)
        if key not in self.memo:
            names = (f"{stem}_{i}" for i in range(len(self.attributes), 1 << 62))
            name = next(n for n in names if n not in self.attributes and not hasattr(self.scope.module, n))
            self.attributes[name] = content
            self.memo[key] = self.fetch(name, info)
        return self.memo[key]

    def replace_attribute(self, path: str, content: torch.nn.Module) -> None:
        """At the commit, put this subgraph in the place of the module's own child."""
        self.replaced_attributes[path] = content

    def fetch(self, path: str, info: Info) -> Value:
        return self.call(get_attr, (path,), {}, info)

    def introduce(self, value: Value, bindings: Bindings) -> None:
        """Note that `value` is where these data-dependent symbols come from."""
        value.bindings = bindings
        self._offer(value)

    def rewire(self, node: Node, args: Arguments, kwargs: Keywords) -> None:
        self.rewired[node] = mapped(self._resolve, (args, kwargs))

    def _resolve(self, leaf: Argument) -> Argument:
        """For a symbolic number, the value that computes it."""
        return self.number(leaf.node.expr) if isinstance(leaf, SYMBOLIC) else leaf

    def number(self, expr: sympy.Basic) -> Number:
        """The value that computes an expression of sizes."""
        while self._indexed <= self.now:
            node = next(self._unindexed)
            self._indexed += 1
            if "val" in node.meta and node not in self.replaced and node not in self.spare:
                self._offer(self.existing(node))
        # A size is drafted as early as its sources allow, so that any later call can share it.
        with self.after(self.start):
            return self._symbols.build(expr)

    def _offer(self, value: Value) -> None:
        self._symbols.offer(value)
        if isinstance(value.info, list | tuple) and value.bindings:
            for index in range(len(value.info)):
                self._offer(self.item(value, index))
