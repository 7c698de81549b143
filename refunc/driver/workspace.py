"""A private copy of the caller's graph, and the result as the caller's type."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import copy
import functools
import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

from torch.export import ExportedProgram, ModuleCallEntry
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.decompose import guards
from refunc.decompose.engine import Engine
from refunc.driver import edge_dialect, examples, exported_program, module_calls, provenance, signature
from refunc.errors import InputError
from refunc.ir.modes import DEFAULT_MODE, Mode, callers_mode
from refunc.ir.modules import copy_module, recompile_all, take_over
from refunc.ir.scope import Scope
from refunc.ops import propagate, subgraphs
from refunc.removal.exits import CopyBack, Exit
from refunc.removal.sweep import Report

Graph = TypeVar("Graph", bound=GraphModule | ExportedProgram)
_callers_mode = contextvars.ContextVar("mode", default=DEFAULT_MODE)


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
        self,
        graph: GraphModule | ExportedProgram,
        example_inputs: object = None,
        mode: Mode = DEFAULT_MODE,
        *,
        inplace: bool = False,
    ) -> None:
        """With `inplace`, the result is the caller's own object. Use it inside `undone_on_failure`."""
        self.original, self._inplace = graph, inplace
        self.program = graph if isinstance(graph, ExportedProgram) else None
        self._subgraphs = _subgraph_names(module_of(graph))
        self.module = copy_module(module_of(graph), own_graph=not inplace or self.program is not None)
        if self.program is not None:
            self._given = exported_program.user_examples(self.program, self.module, example_inputs)
            self._weights = exported_program.state_examples(self.program, self.module)
            self._examples = self._weights | self._given
        else:
            self._given = {} if example_inputs is None else examples.bind_inputs(self.module, example_inputs)
            self._examples, self._weights = self._given, {}
        if example_inputs is None:
            self._given = {}
        examples.check_fit(self._given)
        calls = [] if self.program is None else self.program.module_call_graph
        self._calls = [ModuleCallEntry(call.fqn, call.signature and copy.deepcopy(call.signature)) for call in calls]
        self._markers: module_calls.Markers | None = None
        self._mode, self._as_torch = mode, False
        self._is_edge = edge_dialect.is_edge(self.module)
        self._fakes = examples.fakes_for(self.module, self._given)

    def compiled(self) -> GraphModule:
        recompile_all(self.module)
        return self.module

    def adopt(self, module: GraphModule) -> None:
        """Carry on with what someone else's pass made of the copy. Its ops are left in their dialect."""
        slots = dict(zip(self.module.graph.find_nodes(op="placeholder"), module.graph.find_nodes(op="placeholder")))
        self._examples = {slots[slot]: example for slot, example in self._examples.items()}
        self._weights = {slots[slot]: weight for slot, weight in self._weights.items()}
        self.module, self._is_edge = module, False

    def with_values(self) -> Workspace:
        """Make every `meta["val"]` follow from the nodes and the weights."""
        self._valued_scope()
        return self

    def _valued_scope(self) -> Scope:
        scope, casting = self.scope(), self._mode._replace(autocast=_callers_mode.get().autocast)
        if casting.autocast and not self._mode.autocast and propagate.was_traced_under(scope, casting):
            self._mode, scope = casting, scope.under(casting)
        with guards.assuming(self._fakes):
            updated = propagate.update_values(scope, self._given, self._weights)
        return self.scope() if updated else scope

    def scope(self) -> Scope:
        return Scope(self.module, self._fakes, self._mode, examples.placements(self._examples))

    @property
    def exit(self) -> Exit:
        return CopyBack() if self.program is None else exported_program.exit_for(self.program, self.module)

    def with_markers(self) -> Workspace:
        """Let the preserved call signatures follow the edits to come."""
        self._markers = module_calls.Markers(self.module.graph, self._calls)
        return self

    def run(self, engine: Engine, *, trusted: bool = False) -> Report:
        """`trusted` says that a trace has just given the graph all its values."""
        scope = self.scope() if trusted else self._valued_scope()
        self._as_torch = engine.policy.as_torch
        if self._as_torch:
            provenance.point_back(self.module, module_of(self.original))
        self._markers = module_calls.Markers(self.module.graph, self._calls)
        return engine.run(scope.renewed() if self._markers.needed else scope, self.exit)

    def result(self, mutated: Sequence[Node] = (), dropped: Collection[int] = (), *, functional: bool = False) -> Any:
        """The edited copy as the caller's type."""
        if self._is_edge:
            edge_dialect.restore_dialect(self.scope())
        _drop_unused_subgraphs(self.module, self._subgraphs)
        if self.program is None:
            guards.assert_in_graph(self.scope(), self._fakes.assumed)
            if not (self._inplace and isinstance(self.original, GraphModule)):
                return self.compiled()
            uninterrupted(functools.partial(take_over, self.original, self.module, self.module.graph))
            return self.original
        if self._markers is not None and self._markers.needed:
            updates = {
                mutation.state: mutation.value for mutation in signature.mutations(self.program, self.module, mutated)
            }
            self._markers.remove(self.scope(), updates)
        if self._as_torch:
            provenance.complete(self.module, self._fakes)
        built = exported_program.rebuilt(
            self.program, self.scope(), self._calls, mutated, dropped, functional=functional, ordered=self._as_torch
        )
        if not self._inplace:
            return built
        vars(self.program).update(vars(built))
        return self.program


def _subgraph_names(module: GraphModule) -> set[object]:
    return {body.target for node in subgraphs.higher_order_nodes(module) for body in subgraphs.flow_of(node).bodies}


def _drop_unused_subgraphs(module: GraphModule, ran: set[object]) -> None:
    """A subgraph that was replaced under a new name would stay behind, writes and all."""
    children = _torch.child_modules(module)
    for name in ran - {node.target for node in module.graph.find_nodes(op="get_attr")}:
        children.pop(str(name), None)


@contextlib.contextmanager
def undone_on_failure(module: GraphModule) -> Iterator[None]:
    """For edits to the module's own graph. A checkpoint of it costs a tenth of a copy."""
    restore, attributes = _torch.checkpoint(module.graph), dict(vars(module))

    def undo() -> None:
        restore()
        if any(vars(module)[name] is not value for name, value in attributes.items()):  # It had taken over already.
            vars(module).update(attributes)
            module.recompile()

    try:
        yield
    except BaseException:
        uninterrupted(undo)
        raise


@contextlib.contextmanager
def working() -> Iterator[None]:
    """For the whole of any work on a caller's graph. Threads take turns, as copies of a graph share its fake mode."""
    mode = callers_mode()  # Isolation hides it.
    with _torch.compile_lock(), _torch.isolated():
        collecting, token = gc.isenabled(), _callers_mode.set(mode)
        try:
            gc.disable()  # Most of what the stage allocates lives until it ends, and full collections walk all of it.
            yield
        finally:
            _callers_mode.reset(token)
            if collecting:
                gc.enable()


def uninterrupted(edit: Callable[[], object]) -> None:
    """Ctrl-C reaches only the main thread, so an edit in another one is never left half done."""
    with concurrent.futures.ThreadPoolExecutor(1) as worker:
        worker.submit(int).result()  # The executor waits only for a thread that has finished starting.
        worker.submit(edit).result()
