"""One graph and what is known about its surroundings: fake mode, modes, and its inputs' memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.errors import InputError
from refunc.ir.fakes import Fakes
from refunc.ir.layout import Info, Layout, described, layout_of
from refunc.ir.modes import DEFAULT_MODE, Mode, Modes
from refunc.ir.nested import leaves

INPUT_OPS = ("placeholder", "get_attr")


class Placement(NamedTuple):
    """Where an input lies. Inputs with equal `allocation` share a storage."""

    allocation: Hashable
    layout: Layout

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Placement:
        layout = layout_of(tensor)
        return cls(id(tensor) if layout.opaque is not None else _torch.storage_id(tensor), layout)


class Scope:
    """A graph, and caches of what has been worked out about it. After an edit, take a `renewed` one."""

    def __init__(
        self,
        module: GraphModule,
        fakes: Fakes | None = None,
        mode: Mode = DEFAULT_MODE,
        placements: Mapping[Node, Placement] | None = None,
        needs_grad: Iterable[Node] = (),
        outer: Scope | None = None,
    ) -> None:
        self.module = module
        self.graph = module.graph
        self.fakes = fakes or Fakes(fake_mode_of(module))
        self.initial_mode = mode
        self.is_subgraph = outer is not None
        self.cache: dict[Hashable, Any] = {}
        # What is known of subgraphs, shared by a graph and all those inside it.
        self.nested_cache: dict[Hashable, Any] = {} if outer is None else outer.nested_cache
        self._placements = placements or {}
        self._needs_grad = set(needs_grad)
        self._infos: dict[Node, Info] = {}

    def renewed(self) -> Scope:
        scope = Scope(self.module, self.fakes, self.initial_mode, self._placements, self._needs_grad)
        scope.is_subgraph = self.is_subgraph
        return scope

    def under(self, mode: Mode) -> Scope:
        scope = self.renewed()
        scope.initial_mode = mode
        return scope

    @cached_property
    def position(self) -> dict[Node, int]:
        return dict(zip(self.graph.nodes, itertools.count()))

    @cached_property
    def modes(self) -> Modes:
        return Modes(self.graph, self.position, self.initial_mode)

    def mode_at(self, node: Node) -> Mode:
        return self.modes.after(self.position[node]) if self.modes.switches else self.initial_mode

    def attribute(self, node: Node) -> Any:
        return fetch(self.module, str(node.target))

    def info(self, node: Node) -> Info:
        """The node's value, with a Layout in place of each tensor."""
        try:
            return self._infos[node]
        except KeyError:
            info = self._infos[node] = self._describe(node)
            return info

    def forget_values(self) -> None:
        self._infos.clear()

    def layout(self, node: Node) -> Layout:
        """For a node that is known to be a tensor."""
        info = self.info(node)
        assert isinstance(info, Layout)
        return info

    def parts(self, node: Node) -> Sequence[Info]:
        """What each of the node's results is."""
        info = self.info(node)
        return info if isinstance(info, list | tuple) else [info]

    def infos(self, arguments: object) -> Any:
        return _torch.map_nodes(arguments, self.info)

    def _describe(self, node: Node) -> Info:
        if node in self._placements:
            return self._placements[node].layout
        if node.op == "get_attr":
            attribute = self.attribute(node)
            return layout_of(attribute) if isinstance(attribute, torch.Tensor) else attribute
        if "val" not in node.meta and node.users:
            raise InputError(
                f"node `{node.name}` has no fake value in meta['val']. "
                "Pass `example_inputs`, so that refunc can work out shapes and aliases."
            )
        return described(node.meta.get("val"))

    @cached_property
    def inputs(self) -> dict[Node, Placement]:
        """The placeholders and attributes that are tensors."""
        found = {}
        for node in (*self.graph.find_nodes(op="placeholder"), *self.graph.find_nodes(op="get_attr")):
            value = self.attribute(node) if node.op == "get_attr" else node.meta.get("val")
            if node in self._placements:
                found[node] = self._placements[node]
            elif isinstance(value, torch.Tensor):
                found[node] = Placement.of(value)
                self._infos[node] = found[node].layout
        return found

    @cached_property
    def grad_inputs(self) -> set[Node]:
        """The inputs that required gradients when the graph was made."""

        def requires_grad(node: Node) -> bool:
            # make_fx detaches meta["val"], and keeps the flag only in tensor_meta.
            sources = [node.meta.get("val"), node.meta.get("tensor_meta")]
            sources += [self.attribute(node)] if node.op == "get_attr" else []
            return any(getattr(source, "requires_grad", False) for source in sources)

        return self._needs_grad | set(filter(requires_grad, self.inputs)) if self.initial_mode.autograd else set()


def fetch(module: torch.nn.Module, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), module)


def is_input(node: object) -> bool:
    return isinstance(node, Node) and node.op in INPUT_OPS


def fake_mode_of(module: GraphModule) -> _torch.FakeTensorMode | None:
    for node in module.graph.nodes:
        for fake in leaves([node.meta.get("val"), node.meta.get("example_value")], _torch.FakeTensor):
            return fake.fake_mode
    return None
