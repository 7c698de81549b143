"""A call that a decomposition is wanted for."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple, Protocol

from torch.fx import Node

from refunc._torch import OpOverload
from refunc.aliasing import links
from refunc.decompose.table import Decomposition, Operator
from refunc.ir.fakes import Fakes
from refunc.ir.layout import Info, key_of
from refunc.ir.modes import DEFAULT_MODE, Mode
from refunc.ir.nested import leaves
from refunc.ir.scope import Scope
from refunc.ops import effects, record
from refunc.ops.record import Call


class Request(NamedTuple):
    op: Operator
    call: Call
    mode: Mode
    result: Info  # What the op gives, if that is known.
    used: tuple[object, ...] | None  # Which of several results count, if not all.
    key: Hashable  # Equal for requests that one fragment serves.

    @classmethod
    def of(
        cls, op: Operator, call: Call, result: Info, used: tuple[object, ...] | None, mode: Mode = DEFAULT_MODE
    ) -> Request:
        mode = Mode(autocast=mode.autocast) if mode is not DEFAULT_MODE else mode
        return cls(op, call, mode, result, used, (op, mode, used, _key(op, call)))

    @classmethod
    def at(cls, scope: Scope, node: Node, op: Operator, call: Call) -> Request:
        used = None
        if isinstance(node.meta.get("val"), list | tuple) and all(links.picked(scope, user) for user in node.users):
            used = tuple(sorted({user.args[1] for user in node.users if user.users}, key=str))
        return cls.of(op, call, scope.info(node) if "val" in node.meta else None, used, scope.mode_at(node))


class Router(Protocol):
    def decomps(self, fakes: Fakes, request: Request) -> Iterable[Decomposition]:
        """The decompositions to try for a call that writes nothing, best first."""

    def tidy(self, scope: Scope) -> None:
        """Edit a finished fragment, before it is copied to each of its calls."""


def _key(op: Operator, call: Call) -> Hashable:
    if not isinstance(op, OpOverload):
        return key_of(call)
    named = {**effects.signature(op).defaults, **effects.by_name(op, call.args, call.kwargs)}
    # The order of the keywords is the order of the fragment's inputs.
    return key_of(named), tuple([name for name, value in call.kwargs.items() if leaves(value, record.VARIABLE)])
