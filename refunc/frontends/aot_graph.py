"""The graph and signature of `aot_export_module`, from one run of the model."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refunc import _torch
from refunc._torch import pytree
from refunc.decompose.engine import Engine
from refunc.decompose.policy import Policy
from refunc.driver import provenance
from refunc.errors import InputError, Unsupported, UnsupportedWriteError
from refunc.frontends import aot_errors, declined, handover, optimizers
from refunc.frontends.early_entries import EarlyEntries
from refunc.frontends.module_state import StateChanges
from refunc.frontends.trace import Tracer, carry_hooks
from refunc.ir.fakes import Fakes
from refunc.ir.layout import layout_of
from refunc.ir.modes import Mode
from refunc.ir.modules import recompile_all
from refunc.ir.nested import leaves
from refunc.ir.scope import Placement, Scope, fake_mode_of
from refunc.ops import subgraphs
from refunc.removal.exits import AsMutations

aten = torch.ops.aten


@dataclass(frozen=True)
class Request:
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    loss: int | None  # Which output to differentiate, for a joint graph.
    dynamic: bool | None


class AotGraph:
    """The inputs are the parameters, the buffers, and the leaves of the arguments, in that order."""

    def __init__(self, changes: StateChanges, request: Request) -> None:
        self.changes, self.request, mod = changes, request, changes.mod
        self.parameters = dict(mod.named_parameters(remove_duplicate=False))
        self.buffers = dict(mod.named_buffers(remove_duplicate=False))
        self.names = [*self.parameters, *self.buffers]
        state = (*self.parameters.values(), *self.buffers.values())
        self.examples, self.in_spec = pytree.tree_flatten(((*state, *request.args), request.kwargs))
        self.fakes = _fakes_for(mod, self.examples, request.dynamic)
        self.first = self._first_places()
        self.out_spec = pytree.tree_structure(())
        self.differentiated: list[int] = []  # The inputs that the loss depends on.
        self.loss = 0  # Among the flat outputs.

    def _first_places(self) -> list[int]:
        """For each input, the first that is the same state. As in torch, tied parameters stay apart."""
        owners = {path: id(each) for path, each in self.changes.mod.named_modules(remove_duplicate=False)}
        places = (name.rpartition(".") for name in self.parameters)
        keys: list[Hashable] = [(owners.get(owner, owner), name) for owner, _, name in places]
        keys += map(id, self.buffers.values())
        first: dict[Hashable, int] = {}
        return [*(first.setdefault(key, i) for i, key in enumerate(keys)), *range(len(keys), len(self.examples))]

    def build(self, early: EarlyEntries, policy: Policy) -> tuple[GraphModule, _torch.GraphSignature]:
        """Raises `Unsupported` where only torch's trace gives torch's form."""
        joint, inputs = self.request.loss is not None, self._inputs()
        tracer = Tracer(self.changes.mod, self.changes.watch, self.fakes, early, differentiates=joint)
        with self.changes.undone(), torch.set_grad_enabled(joint), optimizers.around_steps(_refuse_step):
            module = tracer.graph(lambda: self._run(inputs), inputs)
        with _torch.isolated():
            self._check_form(module)
            try:
                written = Engine(policy).run(Scope(module, self.fakes, Mode(grad=False)), AsMutations()).returned
            except UnsupportedWriteError as refusal:
                raise Unsupported(str(refusal)) from refusal
            declined.restore(module)
            updated = self._updated(module, written)
            self._order_outputs(module, written, updated)
            self._describe(module, updated)
            recompile_all(module)
        return module, self._signature(module, updated)

    def _inputs(self) -> list[object]:
        for each in self.examples:
            if torch.nn.parameter.is_lazy(each):
                raise InputError("the model has a lazy module that has no weights yet. Run the model once.")
            if isinstance(each, torch.ScriptObject) or _torch.is_subclass(each):
                raise Unsupported(f"An input is a {type(each).__name__}.")
            if isinstance(each, torch.Tensor) and layout_of(each).opaque is not None:
                raise Unsupported("An input is sparse, nested or quantized.")
        count = len(self.names)  # Weights keep their sizes.
        examples = [*self.examples[:count], *map(self._with_symbols, self.examples[count:])]
        own = [i for i, first in enumerate(self.first) if i == first]
        made = dict(zip(own, handover.like(self.fakes, [examples[i] for i in own])))
        for index, fake in made.items():
            carry_hooks(self.examples[index], fake)
        return [made[i] if i in made else self.fakes.tensor(layout_of(each)) for i, each in enumerate(self.examples)]

    def _with_symbols(self, example: object) -> object:
        mode = self.fakes.mode
        if mode.shape_env is None or not isinstance(example, torch.Tensor) or getattr(example, "fake_mode", 0) is mode:
            return example
        return mode.from_tensor(example, static_shapes=False)

    def _run(self, inputs: Sequence[Any]) -> list[object]:
        changes, mod = self.changes, self.changes.mod
        args, kwargs = pytree.tree_unflatten([inputs[first] for first in self.first], self.in_spec)
        with _torch.unobserved():
            _torch.swap_in(mod, dict(zip(self.names, args)))
        args = args[len(self.names) :]
        with changes.watch:
            changes.begin()
            if isinstance(mod, GraphModule):
                results = _torch.interpret_again(mod, *args, *kwargs.values())
            else:
                results = mod(*args, **kwargs)
            gradients: list[torch.Tensor] = []
            if self.request.loss is not None:
                results = (results,) if torch.is_tensor(results) else results
                gradients = self._gradients(self._loss_in(results, self.request.loss), inputs)
            results, gradients = changes.finish((results, gradients))
        outputs, self.out_spec = pytree.tree_flatten(results)
        return [*outputs, *gradients]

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

    def _gradients(self, loss: torch.Tensor, inputs: Sequence[Any]) -> list[torch.Tensor]:
        wanted = [i for i, each in enumerate(inputs) if torch.is_tensor(each) and each.requires_grad]
        found = torch.autograd.grad(loss, [inputs[i] for i in wanted], allow_unused=True) if wanted else ()
        gradients = {i: gradient for i, gradient in zip(wanted, found) if gradient is not None}
        self.differentiated = list(gradients)
        return list(gradients.values())

    def _check_form(self, module: GraphModule) -> None:
        graphs = [each.graph for each in subgraphs.all_modules(module)]
        targets = {id(node.target): node.target for graph in graphs for node in graph.nodes}.values()
        for op in targets if self.request.loss is None else ():  # torch has no joint graph with tokens.
            if isinstance(op, _torch.OpOverload | _torch.HigherOrderOperator) and _torch.has_side_effect(op):
                raise Unsupported(f"torch threads a token through {op}.")
        constants = [each for part in module.modules() for each in vars(part).values() if torch.is_tensor(each)]
        inputs = {Placement.of(each).allocation for each in leaves(self.examples, torch.Tensor)} if constants else set()
        if not inputs.isdisjoint(Placement.of(each).allocation for each in constants):
            raise Unsupported("It reads an input under another name, which would be taken for a constant.")

    def _updated(self, module: GraphModule, written: Sequence[Node]) -> list[int]:
        """The inputs that get a new value, under each of their names."""
        slots = {slot: index for index, slot in enumerate(module.graph.find_nodes(op="placeholder"))}
        if not slots.keys() >= set(written):
            raise aot_errors.refusal_for(_torch.AotLimit.REAL_TENSOR)
        indices = {slots[slot] for slot in written}
        if self.request.loss is not None and any(self.examples[index].requires_grad for index in indices):
            raise aot_errors.refusal_for(_torch.AotLimit.WRITE_WITH_GRADIENT)
        own = {
            i: Placement.of(self.examples[i]).allocation for i in set(self.first) if torch.is_tensor(self.examples[i])
        }
        sharing = collections.Counter(own.values())
        if any(sharing[own[index]] > 1 for index in indices):
            raise aot_errors.refusal_for(_torch.AotLimit.SHARED_STORAGE)
        return [index for index, first in enumerate(self.first) if first in indices]

    def _order_outputs(self, module: GraphModule, written: Sequence[Node], updated: Sequence[int]) -> None:
        """New values, the model's outputs, gradients. The signature knows the first and the last by their names."""
        graph, results = module.graph, subgraphs.results_of(module)
        slots, count = graph.find_nodes(op="placeholder"), self.out_spec.num_leaves
        values = dict(zip(written, results[len(results) - len(written) :]))
        new = self._distinct(module, [values[slots[self.first[index]]] for index in updated])
        gradients = self._distinct(module, results[count : count + len(self.differentiated)])
        graph.output_node().args = ((*new, *results[:count], *gradients),)

    def _distinct(self, module: GraphModule, nodes: Sequence[Any]) -> list[Node]:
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
        for slot, example in zip(module.graph.find_nodes(op="placeholder"), self.examples):
            if isinstance(example, torch.Tensor):
                found: Any = _torch.tensor_metadata(slot.meta["val"])
                slot.meta["tensor_meta"] = found._replace(requires_grad=example.requires_grad)
        if self.request.loss is None:
            _torch.describe_ends(module, updated, len(subgraphs.results_of(module)))

    def _signature(self, module: GraphModule, updated: Sequence[int]) -> _torch.GraphSignature:
        slots = [slot.name for slot in module.graph.find_nodes(op="placeholder")]
        outputs: list[Any] = [getattr(each, "name", None) for each in subgraphs.results_of(module)]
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


def _refuse_step(optimizer: torch.optim.Optimizer) -> None:
    raise InputError("the model steps an optimizer, whose state this signature cannot describe. Use refunc.export.")


def _fakes_for(mod: torch.nn.Module, examples: Sequence[object], dynamic: bool | None) -> Fakes:
    """The caller's fake mode, or a new one. Sizes that are equal in the examples get a symbol each."""
    mode = _torch.active_fake_mode(examples)
    if mode is None and dynamic is None and isinstance(mod, GraphModule):
        mode = fake_mode_of(mod)
    shape_env = ShapeEnv(duck_shape=False) if dynamic and mode is None else None
    return Fakes(mode or _torch.FakeTensorMode(shape_env=shape_env))
