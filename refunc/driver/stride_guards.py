"""The checks of inputs' strides as input guards, for hosts that take no more ops than torch gives them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.graph import magic_methods

from refunc import _torch
from refunc.driver.input_overlap import guard_code, user_inputs
from refunc.ops.effects import called_name
from refunc.simplify.consumers import stride_checks

aten = torch.ops.aten
_MESSAGE = "strides and offsets must be those of the examples, as they decide which tensors a write reaches"
_QUERIES: dict[object, str] = {
    aten.sym_size.int: "{}.size({})",
    aten.sym_stride.int: "{}.stride({})",
    aten.sym_storage_offset.default: "{}.storage_offset()",
}


def guards_for_checks(program: ExportedProgram, module: GraphModule) -> Iterator[str]:
    """`module` is an edited copy of the program's. A check of a weight needs no guard, as the program holds that."""
    tensors = {
        slot: index for index, slot in enumerate(user_inputs(program, module)) if torch.is_tensor(slot.meta.get("val"))
    }
    names = {slot: _torch.guarded_argument(index) for slot, index in tensors.items()}
    for check in stride_checks(module.graph):
        with contextlib.suppress(KeyError):
            holds = _code(check.args[0], names)
            yield guard_code(_MESSAGE, next(iter(names.values())), holds)


def _code(argument: object, names: Mapping[Node, str]) -> str:
    if not isinstance(argument, Node):
        return repr(argument)
    if argument.op == "placeholder":
        return names[argument]
    form = _QUERIES.get(argument.target) or f"({magic_methods[called_name(argument)]})"
    return form.format(*[_code(operand, names) for operand in argument.args])
