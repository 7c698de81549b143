"""The graph and signature of `aot_export_module`, from one run of the model."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refunc import _torch
from refunc._torch import Args, Kwargs, pytree
from refunc.decompose import defaults
from refunc.decompose.engine import Engine
from refunc.decompose.policy import Composites
from refunc.decompose.table import Decomposition, Table
from refunc.driver import provenance
from refunc.errors import InputError, Unsupported, UnsupportedWriteError
from refunc.frontends.aot_checks import assert_assumptions
from refunc.ir.fake_inputs import FakeInputs
from refunc.ir.fakes import Fakes
from refunc.ir.layout import layout_of
from refunc.ir.modes import Mode
from refunc.ir.modules import recompile_all
from refunc.ir.nested import leaves
from refunc.ir.scope import Placement, Scope, fake_mode_of
from refunc.ir.sizes import SYMBOLIC
from refunc.ops import subgraphs
from refunc.removal.exits import AsMutations
from refunc.tracing import errors as tracing_errors
from refunc.tracing import kept_composites, tables
from refunc.tracing.early_decompositions import EarlyDecompositions
from refunc.tracing.later_calls import trace_for_all_calls
from refunc.tracing.regions import switch_regions
from refunc.tracing.trace import Level, Setting, Trace
from refunc.tracing.tracer import Tracer, callers_setting

aten = torch.ops.aten
_Operator: TypeAlias = _torch.OpOverload | _torch.HigherOrderOperator


@dataclass(frozen=True)
class Request:
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    loss: int | None  # Which output to differentiate, for a joint graph.
    dynamic: bool | None
    pre_dispatch: bool

    @property
    def arguments(self) -> list[object]:
        return pytree.tree_leaves((self.args, dict(self.kwargs)))

    @property
    def makes_symbols(self) -> bool:
        """Whether each dimension of each argument gets one. Fake tensors bring their own."""
        return bool(self.dynamic) and _torch.active_fake_mode(self.arguments) is None


class AotGraph:
    """The inputs are the parameters, the buffers, and the leaves of the arguments, in that order."""

    def __init__(self, mod: torch.nn.Module, request: Request) -> None:
        self.mod, self.request = mod, request
        self.parameters = dict(mod.named_parameters(remove_duplicate=False))
        self.buffers = dict(mod.named_buffers(remove_duplicate=False))
        self.names = [*self.parameters, *self.buffers]
        state = (*self.parameters.values(), *self.buffers.values())
        self.examples, self.in_spec = pytree.tree_flatten(((*state, *request.args), request.kwargs))
        self.fakes = _fakes_for(mod, self.examples, request.dynamic)
        self.all_dynamic = request.makes_symbols
        self.first = self._first_places()
        self.out_spec = pytree.tree_structure(())
        self.differentiated: list[int] = []  # The inputs that the loss depends on.
        self.loss = 0  # Among the flat outputs.

    def _first_places(self) -> list[int]:
        """For each input, the first that is the same state. As in torch, tied parameters stay apart."""
        owners = {path: id(child) for path, child in self.mod.named_modules(remove_duplicate=False)}
        places = (name.rpartition(".") for name in self.parameters)
        keys: list[Hashable] = [(owners.get(owner, owner), name) for owner, _, name in places]
        keys += map(id, self.buffers.values())
        first: dict[Hashable, int] = {}
        return [*(first.setdefault(key, i) for i, key in enumerate(keys)), *range(len(keys), len(self.examples))]

    def build(self, table: Table | None) -> tuple[GraphModule, _torch.GraphSignature]:
        """Raises `Unsupported` or `FakeRunError` where only torch's trace gives torch's form."""
        if setting := _torch.setting_for_aot_autograd(dynamic=self.fakes.shape_env is not None):
            raise Unsupported(f"Only torch's tracer honours the setting `{setting}`.")
        self._check_inputs()
        with callers_setting():
            mode = Mode(grad=self.request.pre_dispatch and torch.is_grad_enabled())
            arguments = [self._with_symbols(example) for example in self.examples[len(self.names) :]]
            branches = list[_torch.Branch]()
            with _torch.conditions_of_trace(self.fakes.shape_env, branches.append) as conditions:
                module = self._traced(arguments, table, branches)
                with _torch.isolated():
                    written = self._remove_writes(Scope(module, self.fakes, mode), table)
            with _torch.isolated():
                kept_composites.restore(module)
                updated = self._updated(module, written)
                self._order_outputs(module, written, updated)
                assert_assumptions(module, self.fakes, arguments, conditions, all_dynamic=self.all_dynamic)
                self._describe(module, updated)
                recompile_all(module)
        return module, self._signature(module, updated)

    def _check_inputs(self) -> None:
        for example in self.examples:
            if torch.nn.parameter.is_lazy(example):
                raise InputError("the model has a lazy module that has no weights yet. Run the model once.")
            if isinstance(example, torch.ScriptObject) or _torch.is_subclass(example):
                raise Unsupported(f"An input is a {type(example).__name__}.")
            if isinstance(example, torch.Tensor) and layout_of(example).opaque is not None:
                raise Unsupported("An input is sparse, nested or quantized.")

    def _with_symbols(self, example: object) -> object:
        mode = self.fakes.mode
        if mode.shape_env is None or not isinstance(example, torch.Tensor) or getattr(example, "fake_mode", 0) is mode:
            return example
        with _torch.isolated():
            return mode.from_tensor(example, static_shapes=False)

    def _traced(self, arguments: list[object], table: Table | None, branches: list[_torch.Branch]) -> GraphModule:
        """The model's ops, writes and all. No code is generated."""
        request, state = self.request, self._untied()
        level = Level.PRE_DISPATCH if request.pre_dispatch else Level.INFERENCE if request.loss is None else Level.JOINT
        early = EarlyDecompositions({} if request.pre_dispatch else tables.missed_by_tracers(table))
        examples = pytree.tree_unflatten(arguments, pytree.tree_structure((request.args, request.kwargs)))
        tied = {name: (own, given) for name, own, given in zip(self.names, state, self.examples) if own is not given}
        try:
            _torch.swap_in(self.mod, {name: own for name, (own, _) in tied.items()})
            call = functools.partial(self._run, state)
            tracer = Tracer(self.mod, call, examples, self.fakes, Setting(level, around=early.applied))
            tracer.branches = branches
            trace = trace_for_all_calls(tracer)
        finally:
            _torch.swap_in(self.mod, {name: given for name, (_, given) in tied.items()})
        with _torch.isolated():
            self._add_inputs(trace, state, arguments)
            module = trace.module()
        if request.pre_dispatch:
            switch_regions(module)
        return module

    def _untied(self) -> list[Any]:
        """The parameters and buffers, with a tensor of its own for each later name of a tied parameter."""
        state: list[object] = []
        seen = set()
        for example, first in zip(self.examples[: len(self.names)], self.first):
            is_new = first == len(state)
            state.append(state[first] if not is_new else _alias_of(example) if id(example) in seen else example)
            seen.add(id(example))
        return state

    def _add_inputs(self, trace: Trace, state: Sequence[torch.Tensor], arguments: _torch.Args) -> None:
        values, fake = collections.defaultdict(list), FakeInputs(self.fakes)
        for value, tensor in trace.used_inputs().items():
            values[id(tensor)].append(value)
        own: list[Any] = [*(values.pop(id(tensor), []) for tensor in state), *([value] for value in trace.arguments)]
        for index, (example, found) in enumerate(zip([*state, *arguments], own)):
            slot = trace.add_input("placeholder", f"arg{index}_1", found)
            if self.first[index] != index:  # Nothing reads it, so no write has to reach it.
                slot.meta["val"] = self.fakes.tensor(layout_of(example))
            elif isinstance(example, torch.Tensor):
                slot.meta["val"] = fake(example) if self.request.pre_dispatch else fake.without_gradient(example)
            elif isinstance(example, SYMBOLIC):
                slot.meta["val"] = example
        for index, found in enumerate(values.values()):
            if (constant := trace.inputs[found[0]]).requires_grad or _torch.is_fake(constant):
                raise Unsupported("It uses a tensor that is no input, and that cannot be taken for a constant.")
            setattr(trace.history.draft.scope.module, name := f"_tensor_constant_{index}", constant)
            trace.add_input("get_attr", name, found).meta["val"] = fake(constant)

    def _remove_writes(self, scope: Scope, table: Table | None) -> Sequence[Node]:
        """Returns the inputs whose new values are now the last outputs."""
        ops, request = [op for op in subgraphs.targets_in(scope.module) if isinstance(op, _Operator)], self.request
        self._check_form(scope.module, ops)
        triton_ops = _torch.decomposes_triton_ops()
        policy = tables.for_recorded(table, training=request.loss is not None)
        if request.pre_dispatch:
            unlisted = functools.partial(defaults.like_torch, whole_table=False, triton_ops=triton_ops)
            policy = dataclasses.replace(policy, composites=Composites.KEPT, fallback=unlisted)
        elif triton_ops and (policy.table or any(map(_triton_body, ops))):
            policy = dataclasses.replace(policy, fallback=_triton_body)
        try:
            return Engine(policy).run(scope, AsMutations()).returned
        except UnsupportedWriteError as refusal:
            raise Unsupported(str(refusal)) from refusal

    def _run(self, state: Sequence[torch.Tensor], args: Args, kwargs: Kwargs) -> list[object]:
        mod = self.mod
        inputs = [*state, *pytree.tree_leaves((args, kwargs))]
        if isinstance(mod, GraphModule):
            results = _torch.interpret_again(mod, *args, *kwargs.values())
        else:
            results = mod(*args, **kwargs)
        gradients: list[torch.Tensor] = []
        if self.request.loss is not None:
            results = (results,) if torch.is_tensor(results) else results
            gradients = self._gradients(self._loss_in(results, self.request.loss), inputs)
        self.out_spec = pytree.tree_structure(results)
        return [results, gradients]

    def _loss_in(self, results: object, index: int) -> torch.Tensor:
        if not isinstance(results, list | tuple):
            raise InputError(f"a joint graph needs a tuple of outputs, with the loss; got {type(results).__name__}")
        if not -len(results) <= index < len(results):
            raise InputError(f"`output_loss_index` is {index}, but the model returns {len(results)} outputs")
        loss = results[index]
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"has the shape {list(loss.shape)}" if torch.is_tensor(loss) else f"is a {type(loss).__name__}"
            raise InputError(f"the loss must be one number, but output {index} {found}. Reduce it, as with mean().")
        if not loss.requires_grad:
            raise InputError(
                f"output {index} is the loss, but requires no gradient. Check `output_loss_index`, and that the loss "
                "is not detached and depends on a parameter or an input with requires_grad=True."
            )
        self.loss = len(pytree.tree_leaves(list(results[:index])))
        return loss

    def _gradients(self, loss: torch.Tensor, inputs: _torch.Args) -> list[torch.Tensor]:
        own = ((i, leaf) for i, leaf in enumerate(inputs) if self.first[i] == i)
        wanted = [i for i, leaf in own if torch.is_tensor(leaf) and leaf.requires_grad]
        with _torch.backward_autocast():
            found = torch.autograd.grad(loss, [inputs[i] for i in wanted], allow_unused=True) if wanted else ()
        gradients = {i: gradient for i, gradient in zip(wanted, found) if gradient is not None}
        self.differentiated = list(gradients)
        return list(gradients.values())

    def _check_form(self, module: GraphModule, ops: Iterable[_Operator]) -> None:
        for op in ops:
            if self.request.loss is None and _torch.has_side_effect(op):  # torch has no joint graph with tokens.
                raise Unsupported(f"torch threads a token through {op}.")
            if op.namespace == "streams":
                raise Unsupported(f"torch orders the calls around {op}.")
            if isinstance(op, _torch.OpOverload) and _torch.has_dispatch_rule(op):
                raise Unsupported(f"{op} has a rule of its own for torch's functionalization.")
        constants = [value for part in module.modules() for value in vars(part).values() if torch.is_tensor(value)]
        inputs = (
            {Placement.of(tensor).allocation for tensor in leaves(self.examples, torch.Tensor)} if constants else set()
        )
        if not inputs.isdisjoint(Placement.of(constant).allocation for constant in constants):
            raise Unsupported("It reads an input under another name, which would be taken for a constant.")

    def _updated(self, module: GraphModule, written: Sequence[Node]) -> list[int]:
        """The inputs that get a new value, under each of their names."""
        slots = {slot: index for index, slot in enumerate(module.graph.find_nodes(op="placeholder"))}
        if not slots.keys() >= set(written):
            raise tracing_errors.refusal_for(_torch.AotLimit.REAL_TENSOR)
        indices = {slots[slot] for slot in written}
        if self.request.loss is not None and any(self.examples[index].requires_grad for index in indices):
            raise tracing_errors.refusal_for(_torch.AotLimit.WRITE_WITH_GRADIENT)
        own = {
            i: Placement.of(self.examples[i]).allocation for i in set(self.first) if torch.is_tensor(self.examples[i])
        }
        sharing = collections.Counter(own.values())
        if any(sharing[own[index]] > 1 for index in indices):
            raise tracing_errors.refusal_for(_torch.AotLimit.SHARED_STORAGE)
        return [index for index, first in enumerate(self.first) if first in indices]

    def _order_outputs(self, module: GraphModule, written: Sequence[Node], updated: Sequence[int]) -> None:
        """New values, the model's outputs, gradients. The signature knows the first and the last by their names."""
        graph, results = module.graph, subgraphs.results_of(module)
        slots, count = graph.find_nodes(op="placeholder"), self.out_spec.num_leaves
        values = dict(zip(written, results[len(results) - len(written) :]))
        new = self._distinct(module, [values[slots[self.first[index]]] for index in updated])
        gradients = self._distinct(module, results[count : count + len(self.differentiated)])
        graph.output_node().args = ((*new, *results[:count], *gradients),)

    def _distinct(self, module: GraphModule, nodes: _torch.Args) -> list[Node]:
        found: dict[Node, None] = {}
        for node in nodes:
            if node in found:
                with module.graph.inserting_before(module.graph.output_node()):
                    copy = module.graph.call_function(aten.clone.default, (node,))
                copy.meta.update(node.meta, val=self.fakes.tensor(layout_of(node.meta["val"]).dense))
                copy.meta.pop("unbacked_bindings", None)
                node = copy
            found[node] = None
        return list(found)

    def _describe(self, module: GraphModule, updated: list[int]) -> None:
        provenance.complete(module, self.fakes)
        for part in subgraphs.all_modules(module):
            _torch.record_eager_inputs(part)
        for slot, example in zip(module.graph.find_nodes(op="placeholder"), self.examples):
            if isinstance(example, torch.Tensor):
                found: Any = _torch.tensor_metadata(slot.meta["val"])
                slot.meta["tensor_meta"] = found._replace(requires_grad=example.requires_grad)
        if self.request.loss is None:
            _torch.describe_ends(module, updated, len(subgraphs.results_of(module)))

    def _signature(self, module: GraphModule, updated: Sequence[int]) -> _torch.GraphSignature:
        slots = [slot.name for slot in module.graph.find_nodes(op="placeholder")]
        outputs: list[Any] = [getattr(result, "name", None) for result in subgraphs.results_of(module)]
        returned = outputs[len(updated) :][: self.out_spec.num_leaves]
        targets = [*self.names, *slots[len(self.names) :]]
        buffers, users = len(self.parameters), len(self.names)

        def between(names: Sequence[str], indices: Sequence[int], start: int, stop: int) -> dict[str, str]:
            return {name: targets[index] for name, index in zip(names, indices) if start <= index < stop}

        gradients = outputs[len(updated) + len(returned) :], self.differentiated
        backward = None
        if self.request.loss is not None:
            backward = between(*gradients, 0, users), between(*gradients, users, len(slots)), returned[self.loss]
        return _torch.graph_signature(
            backward,
            parameters=list(self.parameters),
            buffers=list(self.buffers),
            user_inputs=slots[users:],
            user_outputs=returned,
            inputs_to_parameters=dict(zip(slots, self.parameters)),
            inputs_to_buffers=dict(zip(slots[buffers:], self.buffers)),
            parameters_to_mutate=between(outputs, updated, 0, buffers),
            buffers_to_mutate=between(outputs, updated, buffers, users),
            user_inputs_to_mutate=between(outputs, updated, users, len(slots)),
            in_spec=self.in_spec,
            out_spec=self.out_spec,
        )


def _triton_body(op: _Operator) -> list[Decomposition]:
    body = _torch.triton_body(op) if isinstance(op, _torch.OpOverload) and _torch.is_triton_op(op) else None
    return [] if body is None else [body]


def _alias_of(weight: torch.Tensor) -> torch.Tensor:
    alias = torch.nn.Parameter(weight.detach(), weight.requires_grad)
    for hook in _torch.gradient_hooks(weight):
        alias.register_hook(hook)
    return alias


def _fakes_for(mod: torch.nn.Module, examples: Sequence[object], dynamic: bool | None) -> Fakes:
    """The caller's fake mode, or a new one. Sizes that are equal in the examples get a symbol each."""
    mode = _torch.active_fake_mode(examples)
    if mode is None and dynamic is None and isinstance(mod, GraphModule):
        mode = fake_mode_of(mod)
    shape_env = ShapeEnv(duck_shape=False) if dynamic and mode is None else None
    return Fakes(mode or _torch.FakeTensorMode(shape_env=shape_env))
