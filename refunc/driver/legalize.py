"""One run of `Legalize`: narrow the graph's dtypes, lower its calls, and then meet the limits that they left open."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.aliasing import scan
from refunc.decompose import table
from refunc.decompose.engine import Engine
from refunc.decompose.policy import Composites, Policy
from refunc.decompose.table import Decomposition, Operator
from refunc.driver import exported_program, signature
from refunc.driver.run import StageResult, run_stage
from refunc.driver.workspace import Graph, Workspace, module_of
from refunc.errors import DecompositionError, Unsupported
from refunc.ir.scope import Scope
from refunc.legalize import ranges
from refunc.legalize.copies import copy_before_unsure_views, copy_expanded_indices
from refunc.legalize.detach import drop_idle_detaches, stops_gradients
from refunc.legalize.narrow import narrow, needs_narrowing
from refunc.legalize.narrow_call import Dtypes
from refunc.legalize.narrow_checks import check_constants
from refunc.legalize.rules import Rules, without_wide_floats
from refunc.legalize.search import Search
from refunc.legalize.spelled_norms import rescale_norms
from refunc.legalize.target import Target, calls_of, is_bookkeeping
from refunc.legalize.weights import Weights, like_weight, merge_leading_dimensions
from refunc.ops import subgraphs
from refunc.ops.selection import Selector
from refunc.removal.sweep import Report
from refunc.simplify.consumers import Consumer

_MOST_ROUNDS = 4  # A sweep adds helpers, whose rules may need a sweep in turn.


@dataclass(frozen=True)
class Options:
    selects: Selector
    table: dict[Operator, Decomposition]
    rules: Rules
    dtypes: Dtypes
    keeps_writes: bool = True
    rank_per_op: bool = False


class Legalization:
    def __init__(self, options: Options) -> None:
        self.options, rules = options, options.rules
        # torch's own table would make a `detach` an alias.
        decomps = {op: fn for op, fn in options.table.items() if not (stops_gradients(op) and table.is_stock(op, fn))}
        keeps_detach = not rules.for_runtime and torch.ops.aten.detach.default not in decomps
        self.target = Target(
            options.selects, options.dtypes, keeps_detach=keeps_detach, rank_per_op=options.rank_per_op
        )
        self.search: Search | None = None
        self._table = decomps
        self.policy = Policy(
            {op: self._narrowed(op, decomp) for op, decomp in decomps.items()},
            Composites.KEPT,
            keep=options.selects if options.keeps_writes and not options.dtypes else None,
            fallback=rules,
            legal=self.target.allows,
            router=self._new_search,
            inlined=self._is_inlined,
            consumer=Consumer.RUNTIME if rules.for_runtime else Consumer.EAGER,
        )
        self.has_lost_writes = False  # Whether a fold may have put a copy between a kept write and its readers.

    def _is_inlined(self, region: Node) -> bool:
        """Narrowing has to see the casts that autocast makes."""
        return not self.options.selects(region) or bool(self.options.dtypes and subgraphs.rule_of(region).autocast)

    def _narrowed(self, op: Operator, decomp: Decomposition) -> Decomposition:
        wide = self.target.wide_floats
        return without_wide_floats(decomp, wide) if wide and not table.is_stock(op, decomp) else decomp

    def _new_search(self, policy: Policy, is_nested: Callable[[], bool]) -> Search:
        self.search = Search(self.target, self.options.rules, policy, is_nested)
        return self.search

    def illegal_nodes(self, graph: GraphModule | ExportedProgram) -> list[Node]:
        module = module_of(graph)
        self.target.outermost = module.graph
        return [node for node in calls_of(module, writes_back=module is graph) if not self.target.takes(node)]

    def run(self, graph: Graph, *, trusted: bool = False) -> StageResult[Graph]:
        """The result may hold illegal calls."""
        first = self.policy
        if self.options.dtypes:  # Narrowing takes a functional graph of plain ops, which are not lowered yet.
            first = dataclasses.replace(first, table=self._table, fallback=lambda op: (), router=None)
            first = dataclasses.replace(first, legal=lambda node: _is_plain(node) or self.options.selects(node))
        stage = run_stage(graph, None, first, trusted=trusted, then=self._finish)
        if isinstance(stage.graph, ExportedProgram):
            _store_weights(stage.graph)
        return stage

    def _finish(self, space: Workspace, engine: Engine, report: Report) -> bool:
        module, fakes, weights = space.module, space.scope().fakes, _weights(space, report.returned)
        self.target.outermost, modified = module.graph, False
        if self.options.dtypes:
            _check_examples(space, self.options.dtypes)
            if modified := needs_narrowing(module, self.options.dtypes, weights):
                check_constants(Scope(module, fakes), self.options.dtypes, weights)
                if torch.float16 in self.options.dtypes.values():
                    rescale_norms(module)
                narrow(Scope(module, fakes), self.options.dtypes, weights)
            engine = Engine(dataclasses.replace(self.policy, table={**engine.policy.table, **self.policy.table}))
            modified |= engine.run(Scope(module, fakes), space.exit, report.returned).modified
        for _ in range(_MOST_ROUNDS):
            if not self._sweep(Scope(module, fakes), weights, space.program is None):
                break
            modified = True
            if self._left(module, space.program is None):
                engine.run(Scope(module, fakes), space.exit, report.returned)
        return copy_before_unsure_views(Scope(module, fakes), self.target.takes) or modified

    def _left(self, module: GraphModule, writes_back: bool) -> list[Node]:
        calls = calls_of(module, writes_back=writes_back)
        return [node for node in calls if not (self.target.takes(node) or _torch.is_tracepoint(node))]

    def _sweep(self, scope: Scope, weights: Weights, writes_back: bool) -> bool:
        """Edit the calls that the target allows but does not take, unless others doom the run anyway."""
        target, module, modified = self.target, scope.module, False
        left = self._left(module, writes_back)
        if not all(target.allows(node) or _torch.aten_op(node.target) in self.policy.tolerated for node in left):
            return False
        if left and target.keeps_detach:
            modified |= drop_idle_detaches(module, weights, set(left).__contains__)
        if target.later.dtypes and needs_narrowing(module, target.later.dtypes, weights):
            narrow(scope.renewed(), target.later.dtypes, weights)
            modified = True
        if left and target.rank.is_met:
            modified |= self._fold(scope.renewed(), weights, writes_back)
        return copy_expanded_indices(scope.renewed()) or modified

    def _fold(self, scope: Scope, weights: Weights, writes_back: bool) -> bool:
        closing = len(scan.write_backs(scope.module)) if writes_back else 0
        writes = sum(len(scan.suspects(body).writes) for body in subgraphs.all_modules(scope.module))
        if self.options.rules.for_runtime:
            merge_leading_dimensions(scope, weights, self.target.rank.rank_to_store)
        folded = self.target.rank.fold(scope.renewed(), for_runtime=self.options.rules.for_runtime)
        self.has_lost_writes |= folded and writes > closing
        return folded


def _is_plain(node: Node) -> bool:
    return bool(_torch.aten_op(node.target) or subgraphs.name_of(node)) or is_bookkeeping(node)


def _weights(space: Workspace, returned: Sequence[Node]) -> Weights:
    if space.program is None:
        return Weights()
    state = exported_program.state_examples(space.program, space.module)
    mutations = signature.mutations(space.program, space.module, returned)
    tensors = {slot: tensor for slot, tensor in state.items() if isinstance(tensor, torch.Tensor)}
    return Weights(tensors, {mutation.position: mutation.state for mutation in mutations})


def _check_examples(space: Workspace, dtypes: Dtypes) -> None:
    """No cast can check what a later call brings, but an example that does not fit shows a wrong choice."""
    examples = {} if space.program is None else exported_program.user_examples(space.program, space.module, None)
    for slot, example in examples.items():
        if isinstance(example, torch.Tensor) and example.dtype in dtypes and slot.users:
            _fitted(example, dtypes[example.dtype], f"the example for `{slot.name}`", saturate=False)


def _fitted(tensor: torch.Tensor, dtype: torch.dtype, name: str, *, saturate: bool = True) -> torch.Tensor:
    try:
        return ranges.fitted_tensor(tensor, dtype, saturate=saturate)
    except Unsupported as reason:
        raise DecompositionError(f"cannot narrow {name}\n  {reason}") from None


def _store_weights(program: ExportedProgram) -> None:
    """Give each weight the dtype and shape that its placeholder has now. Tied weights stay tied."""
    stores: list[dict[str, object]] = [program.state_dict, program.constants]
    copies: dict[object, torch.Tensor] = {}
    originals = {name: tensor for store in stores for name, tensor in store.items()}
    for slot, spec in signature.input_specs(program, program.graph_module).items():
        tensor, value = originals.get(str(spec.target)), slot.meta.get("val")
        if not (isinstance(tensor, torch.Tensor) and isinstance(value, torch.Tensor)):
            continue
        if tensor.dtype is value.dtype and tensor.dim() == value.dim():
            continue
        if (key := (id(tensor), value.dtype, value.dim())) not in copies:
            with _torch.isolated():
                values = (
                    tensor.detach()
                    if tensor.dim() == value.dim()
                    else tensor.detach().reshape(value.shape).contiguous()
                )
                values = values if tensor.dtype is value.dtype else _fitted(values, value.dtype, f"`{spec.target}`")
                copies[key] = like_weight(tensor, values)
        next(store for store in stores if spec.target in store)[str(spec.target)] = copies[key]
