"""One rule for each of torch's higher-order ops. They are keyed by name, as each torch version has other ones."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from refunc import _torch
from refunc.errors import FakeRunError
from refunc.ir.layout import described, key_of
from refunc.ir.modules import recompile_all
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ir.sizes import known
from refunc.ops.higher_order.kernels import LeafFunction, UserKernel
from refunc.ops.higher_order.rule import Rule, Runs


def _new(node: Node) -> Sequence[object]:
    return ()


def _unknown(node: Node) -> None:
    return None


def _as_its_fake_says(node: Node) -> Sequence[object] | None:
    """As for a custom op, the fake implementation is the promise of what the real one returns."""

    def storages(nodes: Sequence[Node]) -> set[int]:
        fakes = leaves([source.meta.get("example_value", source.meta.get("val")) for source in nodes], torch.Tensor)
        return {_torch.storage_id(fake) for fake in fakes if fake.layout is torch.strided}

    return () if storages([node]).isdisjoint(storages(node.all_input_nodes)) else None


def _operands_if_one_row(node: Node) -> Sequence[object] | None:
    operands = leaves(node.args[1], Node)
    rows = operands[0].meta["val"].shape[0]
    return operands if known(rows < 2) else () if known(rows >= 2) else None


def _as_functionalization_says(node: Node) -> Sequence[object] | None:
    """An op that has a functionalization rule may still write, as a Triton kernel does. Running the rule shows it."""
    if not all(operand.op == "get_attr" or "val" in operand.meta for operand in node.all_input_nodes):
        return None
    key = (
        node.target,
        key_of(_torch.map_nodes((node.args, node.kwargs), lambda operand: described(operand.meta.get("val")))),
    )
    if key not in _IS_FUNCTIONAL:
        _IS_FUNCTIONAL[key] = _is_functional(node)
    return () if _IS_FUNCTIONAL[key] else None


def _is_functional(node: Node) -> bool:
    assert node.graph.owning_module is not None
    scope = Scope(node.graph.owning_module)
    args, kwargs = scope.fakes.materialize(scope.infos((node.args, node.kwargs)))
    for body in leaves((args, kwargs), GraphModule):  # A copy of a graph has no code yet.
        recompile_all(body)
    try:
        with scope.fakes.quietly():
            return scope.fakes.run(lambda: _torch.leaves_arguments_alone(node.target, args, kwargs), symbolic=True)
    except FakeRunError:
        return False


def _once(first: int) -> Rule:
    return Rule(Runs.ONCE, shared=slice(first, None))


_ALL_NEW = Rule(returns=_new)
_FUNCTIONAL_WRAPPER = Rule(Runs.SEALED, returns=_new, copies_for_op=True)
_OPAQUE = Rule(returns=_unknown, opaque=True)
_BASE_HOP = _once(1)
FUNCTIONALIZED = Rule(returns=_as_functionalization_says, opaque=True)  # For a third party's op.
_IS_FUNCTIONAL: dict[object, bool] = {}

RULES: dict[str, Rule] = {
    # Regions.
    "wrap": Rule(Runs.ONCE, shared=slice(1, None), inlined=True),
    "wrap_activation_checkpoint": _once(1),
    "tag_activation_checkpoint": _once(1),
    "invoke_quant": _once(1),
    "invoke_quant_packed": _once(1),
    "foreach_map": _once(1),
    "control_deps": _once(2),
    "hints_wrapper": Rule(Runs.ONCE, shared=1),
    "strict_mode": Rule(Runs.ONCE, shared=1),
    "run_const_graph": Rule(Runs.ONCE, shared=1),
    "invoke_subgraph": Rule(Runs.ONCE, shared=slice(2, None), cache_key=1),
    "wrap_with_set_grad_enabled": Rule(Runs.ONCE, shared=slice(2, None), grad=lambda n: bool(n.args[0]), inlined=True),
    "wrap_with_autocast": Rule(Runs.ONCE, shared=slice(5, None), autocast=True, inlined=True),
    "autograd_function_apply": Rule(Runs.WITH_BACKWARD, shared=slice(2, None), grad=lambda node: False),
    # Branches and loops.
    "cond": Rule(Runs.ONE_BRANCH, shared=3),
    "switch": Rule(Runs.ONE_BRANCH, shared=2),
    "while_loop": Rule(Runs.REPEATEDLY, carried=2, shared=3),
    "scan": Rule(Runs.REPEATEDLY, carried=1, mapped=2, shared=3),
    "map_impl": Rule(Runs.REPEATEDLY, mapped=1, shared=2, to_carry="scan"),
    # Ops whose subgraphs have a fixed signature.
    "while_loop_stack_output": _ALL_NEW,
    "associative_scan": Rule(returns=_operands_if_one_row),
    "flex_attention": _ALL_NEW,
    "flex_attention_backward": _ALL_NEW,
    "flex_gemm": _ALL_NEW,
    "local_map_hop": Rule(),
    "register_hook": Rule(returns=lambda node: node.args[:1]),
    # Wrappers of one op.
    "out_dtype": Rule(returns=_new, wraps=0),
    "run_and_save_rng_state": Rule(returns=_new, wraps=0),
    "graphsafe_run_with_rng_state": Rule(returns=_new, wraps=0),
    "run_with_rng_state": Rule(returns=_new, wraps=1),
    "run_dtensor_rng_op": Rule(returns=_new, wraps=2),
    "with_effects": Rule(returns=_new, wraps=1),
    "auto_functionalized": _FUNCTIONAL_WRAPPER,
    "auto_functionalized_v2": _FUNCTIONAL_WRAPPER,
    # Kernels and delegates.
    "triton_kernel_wrapper_mutation": Rule(returns=_new, kernel=UserKernel("triton_kernel_wrapper_functional")),
    "cutedsl_kernel_wrapper_mutation": Rule(returns=_new, kernel=UserKernel("cutedsl_kernel_wrapper_functional")),
    "cutedsl_kernel_wrapper_functional": _ALL_NEW,
    "triton_kernel_wrapper_functional": _ALL_NEW,
    "invoke_leaf_function": Rule(Runs.SEALED, returns=_as_its_fake_says, kernel=LeafFunction()),
    "inline_asm_elementwise": _ALL_NEW,
    "executorch_call_delegate": _ALL_NEW,
    "aoti_call_delegate": _ALL_NEW,
    "call_torchbind": Rule(returns=_unknown),  # torch lets a method change its object, and no tensor.
    "print": _ALL_NEW,
    "_export_tracepoint": Rule(returns=lambda node: node.args),
    # Calls of Python or compiled code.
    "flat_apply": Rule(returns=lambda node: () if _torch.indexes_for_attention(node) else None, opaque=True),
    "custom_function_call": _OPAQUE,
    "dynamo_bypassing_wrapper": _OPAQUE,
    "trace_wrapped": _OPAQUE,
    "inductor_compiled_code": _OPAQUE,
}


def rule_for(target: object) -> Rule | None:
    """None for anything but a higher-order op. One of which nothing is known may do anything."""
    if not isinstance(target, _torch.HigherOrderOperator):
        return None
    if rule := RULES.get(target.name()):
        return rule
    return (
        _BASE_HOP
        if _torch.is_base_hop(target)
        else FUNCTIONALIZED
        if _torch.has_functionalization_rule(target)
        else _OPAQUE
    )
