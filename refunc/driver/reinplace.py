"""`reinplace`: from a functional graph to one that writes in place."""

from __future__ import annotations

from torch.export import ExportedProgram
from torch.fx import GraphModule

from refunc.calls import public
from refunc.driver import edge_dialect, signature
from refunc.driver.workspace import Graph, Workspace, module_of, working
from refunc.ops import subgraphs
from refunc.ops.selection import Selection, Selector, read_selection
from refunc.reinplacing.apply import apply_plan
from refunc.reinplacing.executorch import Portable
from refunc.reinplacing.goals import WriteBack, copies_back
from refunc.reinplacing.plan import KeptCopy, Plan, plan_writes
from refunc.reinplacing.runtime import Runtime


@public
def reinplace(graph: Graph, *, ops: Selection | None = None) -> Graph:
    """Write in place wherever that is safe and saves a copy. Returns the type that it was given.

    It turns two things into writes: updates of state that is written back, and scatters into an
    intermediate whose old value is dead. `ops` selects the in-place calls that the runtime has, and
    None allows all. The result shares its weights and its state with `graph`, which stays as it was.
    """
    return put_writes_back(graph, read_ops(ops))[0]


def read_ops(ops: Selection | None) -> Selector | None:
    return None if ops is None else read_selection(ops, "ops")


def put_writes_back(graph: Graph, selects: Selector | None, *, portable: bool = False) -> tuple[Graph, bool]:
    """`reinplace`, which also says whether anything changed."""
    with working():
        space = Workspace(graph).with_values()
        runtime = _runtime_for(space, selects, portable)
        plan = _plan(space, runtime)
        modified = any(part.updates or part.finished for part in plan.walk())
        space.with_markers()  # Only now, since the plan would take them for readers.
        apply_plan(plan, runtime)
        # State that the graph itself writes is no output, as in what `torch.export.export` gives.
        written = (
            ()
            if isinstance(runtime, Portable)
            else [write_back.slot for write_back in plan.finished if write_back.slot is not None]
        )
        return space.result(dropped=written), modified


def kept_copies(
    graph: GraphModule | ExportedProgram, example_inputs: object = None, *, ops: Selection | None = None
) -> list[KeptCopy]:
    """The copies that `reinplace` would leave, each with its reason. The nodes are those of `graph`."""
    with working():
        space = Workspace(graph, example_inputs).with_values()
        pairs = zip(subgraphs.all_modules(space.module), subgraphs.all_modules(module_of(graph)))
        originals = {new: old for own, theirs in pairs for new, old in zip(own.graph.nodes, theirs.graph.nodes)}
        kept = (
            kept_copy for plan in _plan(space, _runtime_for(space, read_ops(ops))).walk() for kept_copy in plan.kept
        )
        return [KeptCopy(originals[kept_copy.node], kept_copy.reason, kept_copy.bytes) for kept_copy in kept]


def _runtime_for(space: Workspace, selects: Selector | None, portable: bool = False) -> Runtime:
    """The edge dialect has no views to write through, whoever runs it."""
    is_edge = edge_dialect.is_edge(space.module)
    return Portable(selects, is_edge) if portable or is_edge else Runtime(selects)


def _plan(space: Workspace, runtime: Runtime) -> Plan:
    aliases = runtime.aliases(space.scope())
    return plan_writes(aliases, [*copies_back(aliases), *_declared(space)], runtime)


def _declared(space: Workspace) -> list[WriteBack]:
    """The write-backs that a program's signature declares."""
    declared = () if space.program is None else signature.mutations(space.program, space.module)
    return [
        WriteBack(mutation.state, mutation.value, space.module.graph.output_node(), mutation.position)
        for mutation in declared
    ]
