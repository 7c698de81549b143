"""ExecuTorch's edge ops."""

from __future__ import annotations

from collections.abc import Callable

from torch._export.verifier import Verifier
from torch._ops import HigherOrderOperator
from torch.fx import Node


def is_edge_call(node: Node) -> bool:
    """An edge op, or the call that stands for a delegated part of the graph."""
    if isinstance(node.target, HigherOrderOperator):
        return node.target.name() == "executorch_call_delegate"
    return type(node.target).__name__ == "EdgeOpOverload"


def edge_op(namespace: str, name: str, overload: str = "default") -> Callable[..., object]:
    from executorch.exir.dialects._ops import ops

    return getattr(getattr(getattr(ops.edge, namespace), name), overload)


def lenient_edge_verifier() -> type[Verifier]:
    """The edge dialect's verifier, but it lets writes through."""
    from executorch.exir import EdgeCompileConfig
    from executorch.exir.verification.verifier import EXIREdgeDialectVerifier

    verifier = EXIREdgeDialectVerifier(EdgeCompileConfig(_check_ir_validity=False), class_only=True)
    verifier.dialect = "TRAINING"  # The only one in which torch takes a write. Each call makes a class of its own.
    return verifier
