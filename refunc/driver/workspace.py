"""A private copy of the caller's graph, and the way from there back to the caller's type."""

from __future__ import annotations

import concurrent.futures
import contextlib
import copy
import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.decompose import guards
from refunc.decompose.engine import Engine
from refunc.driver import bare_graph, edge_dialect, examples, exported_program, module_calls, signature
from refunc.errors import InputError
from refunc.ir.modes import DEFAULT_MODE, Mode
from refunc.ir.modules import copy_module, recompile_all
from refunc.ir.scope import Scope
from refunc.ops import propagate, subgraphs
from refunc.removal.exits import CopyBack, Exit
from refunc.removal.sweep import Report

Graph = TypeVar("Graph", bound=GraphModule | ExportedProgram)


def module_of(graph: object) -> GraphModule:
    if isinstance(graph, ExportedProgram):
        graph = graph.graph_module
    if not isinstance(graph, GraphModule):
        hint = " Export or trace it first, for one with refunc.export." if callable(graph) else ""
        raise InputError(f"expected a torch.fx.GraphModule or an ExportedProgram; got {type(graph).__name__}.{hint}")
    if not graph.graph.find_nodes(op="output"):
        raise InputError("the graph has no output node")
    subgraphs.check_nesting(graph)
    return graph


class Workspace:
    def __init__(
        self, graph: GraphModule | ExportedProgram, example_inputs: object = None, mode: Mode = DEFAULT_MODE
    ) -> None:
        self.original = graph
        self.program = graph if isinstance(graph, ExportedProgram) else None
        self.module = copy_module(module_of(graph))
        if self.program is not None:
            self._given = exported_program.user_examples(self.program, self.module, example_inputs)
            self._examples = exported_program.state_examples(self.program, self.module) | self._given
        else:
            self._given = {} if example_inputs is None else examples.bind_inputs(self.module, example_inputs)
            self._examples = self._given
        if example_inputs is None:
            self._given = {}
        examples.check_fit(self._given)
        self._calls = [] if self.program is None else copy.deepcopy(self.program.module_call_graph)
        self._markers: module_calls.Markers | None = None
        self._mode = mode
        self._is_edge = edge_dialect.is_edge(self.module)
        self._fakes = examples.fakes_for(self.module, self._given)

    def compiled(self) -> GraphModule:
        recompile_all(self.module)
        return self.module

    def adopt(self, module: GraphModule) -> None:
        """Carry on with what someone else's pass made of the copy. Its ops are left in their dialect."""
        slots = dict(zip(self.module.graph.find_nodes(op="placeholder"), module.graph.find_nodes(op="placeholder")))
        self._examples = {slots[slot]: example for slot, example in self._examples.items()}
        self.module, self._is_edge = module, False

    def with_values(self) -> Workspace:
        propagate.fill_values(Scope(self.module, self._fakes, self._mode), self._given)
        return self

    def scope(self) -> Scope:
        return Scope(self.module, self._fakes, self._mode, examples.placements(self._examples))

    @property
    def exit(self) -> Exit:
        return CopyBack() if self.program is None else exported_program.exit_for(self.program, self.module)

    def with_markers(self) -> Workspace:
        """Let the preserved call signatures follow the edits to come."""
        self._markers = module_calls.Markers(self.module.graph, self._calls)
        return self

    def run(self, engine: Engine) -> Report:
        return engine.run(self.with_values().with_markers().scope(), self.exit)

    def result(
        self,
        mutated: Sequence[Node] = (),
        dropped: Collection[int] = (),
        *,
        functional: bool = False,
        inplace: bool = False,
    ) -> Any:
        """The edited copy as the caller's type. With `inplace`, the caller's own object becomes it."""
        if self._is_edge:
            edge_dialect.restore_dialect(self.scope())
        _drop_unused_subgraphs(self.module, module_of(self.original))
        if self.program is None:
            guards.assert_in_graph(self.scope(), self._fakes.assumed)
            if not inplace:
                return self.compiled()
            uninterrupted(lambda: bare_graph.write_into(self.original.graph, self.module, module_of(self.original)))
            return self.original
        if self._markers is not None and self._markers.needed:
            updates = {each.state: each.value for each in signature.mutations(self.program, self.module, mutated)}
            self._markers.remove(self.scope(), updates)
        built = exported_program.rebuilt(
            self.program, self.scope(), self._calls, mutated, dropped, functional=functional
        )
        if not inplace:
            return built
        vars(self.program).update(vars(built))
        return self.program


def _drop_unused_subgraphs(module: GraphModule, original: GraphModule) -> None:
    """A subgraph that was replaced under a new name would stay behind, writes and all."""
    ran = {each.target for node in subgraphs.higher_order_nodes(original) for each in subgraphs.flow_of(node).bodies}
    children = _torch.child_modules(module)
    for name in ran - {node.target for node in module.graph.find_nodes(op="get_attr")}:
        children.pop(str(name), None)


@contextlib.contextmanager
def working() -> Iterator[None]:
    """For the whole of any work on a caller's graph. Threads take turns, as copies of a graph share its fake mode."""
    with _torch.compile_lock(), _torch.isolated():
        collecting = gc.isenabled()
        try:
            gc.disable()  # Most of what the stage allocates lives until it ends, and full collections walk all of it.
            yield
        finally:
            if collecting:
                gc.enable()


def uninterrupted(edit: Callable[[], object]) -> None:
    """Ctrl-C reaches only the main thread, so an edit in another one is never left half done."""
    with concurrent.futures.ThreadPoolExecutor(1) as worker:
        worker.submit(int).result()  # The executor waits only for a thread that has finished starting.
        worker.submit(edit).result()
