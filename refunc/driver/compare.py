"""Running two programs side by side, on copies."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from refunc import _torch
from refunc.errors import InputError, MismatchError, brief
from refunc.ir.layout import layout_of
from refunc.ir.modules import state_of

# (rtol, atol): room for another order of rounding, as after a decomposition.
_TOLERANCES = {
    torch.float64: (1e-7, 1e-9),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (4e-3, 1e-3),
    torch.bfloat16: (3e-2, 1e-2),
}


class _Run(NamedTuple):
    outputs: list[Any]
    inputs: dict[str, Any]
    state: dict[str, torch.Tensor]


def compare(
    reference: Any,
    candidate: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Run both on copies of the inputs and of their state, with the same seed.

    Each may be a GraphModule, an ExportedProgram, a module or a function. Raises `MismatchError` at
    the first output, input or buffer that differs in value, dtype or shape, or output in strides.
    """
    args = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, list | tuple):
        raise InputError(f"`args` is a tuple of arguments; got {type(args).__name__}")
    reference, candidate = _callable(reference), _callable(candidate)
    try:
        expected = _run(reference, args, kwargs or {})
    except Exception as error:
        raise InputError(f"the reference fails on these inputs ({brief(error)})") from error
    try:
        actual = _run(candidate, args, kwargs or {})
    except Exception as error:
        raise MismatchError(f"the reference runs, but the candidate fails ({brief(error)})") from error
    if len(actual.outputs) != len(expected.outputs):
        raise MismatchError(f"the candidate has {len(actual.outputs)} outputs, the reference {len(expected.outputs)}")
    for index, pair in enumerate(zip(actual.outputs, expected.outputs)):
        _check(f"output {index}", *pair, rtol, atol, strides=True)
    for name, value in expected.inputs.items():
        _check(f"input {name} after the call", actual.inputs[name], value, rtol, atol)
    # State that only one side has must not move.
    before = _state_of(candidate) | _state_of(reference)
    for name, value in before.items():
        found, wanted = actual.state.get(name, value), expected.state.get(name, value)
        _check(f"buffer `{name}` after the call", found, wanted, rtol, atol)


def _callable(program: Any) -> Any:
    if isinstance(program, ExportedProgram):
        return program.module()
    if not callable(program):
        raise InputError(f"expected a graph, a module or a function to run; got {type(program).__name__}")
    return program


def _state_of(program: Any) -> dict[str, torch.Tensor]:
    state: dict[str, torch.Tensor] = {}
    if isinstance(program, torch.nn.Module):
        state.update(state_of(program))
        for prefix, module in program.named_modules():
            state.update({f"{prefix}.{name}".lstrip("."): v for name, v in vars(module).items() if torch.is_tensor(v)})
    # Tracers number their constants as they meet them, so these names say nothing.
    return {name: tensor for name, tensor in state.items() if not _is_numbered_constant(name)}


def _is_numbered_constant(name: str) -> bool:
    return name.rpartition(".")[2].startswith(("_tensor_constant", "lifted_tensor_", "_constant_"))


def _run(program: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Run:
    memo: dict[int, Any] = {}
    tensors = [*_torch.pytree.tree_leaves((args, kwargs)), *_state_of(program).values()]
    for tensor in filter(torch.is_tensor, tensors):
        if id(tensor) not in memo:  # One memo keeps the copies aliased as the originals are.
            twin = copy.deepcopy(detached := tensor.detach(), memo)
            memo[-id(detached)] = detached
            memo[id(tensor)] = torch.nn.Parameter(twin, False) if isinstance(tensor, torch.nn.Parameter) else twin
    args, kwargs = copy.deepcopy((tuple(args), dict(kwargs)), memo)
    if isinstance(program, torch.nn.Module):
        program = copy.deepcopy(program, memo)
    with _seeded(), torch.no_grad():
        outputs = _torch.pytree.tree_leaves(program(*args, **kwargs))
    named = {**{str(index): each for index, each in enumerate(args)}, **{f"`{k}`": v for k, v in kwargs.items()}}
    inputs = {
        name + _torch.pytree.keystr(path): leaf
        for name, each in named.items()
        for path, leaf in _torch.pytree.tree_leaves_with_path(each)
        if torch.is_tensor(leaf)
    }
    return _Run(outputs, inputs, _state_of(program))


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(0)
        if devices:
            torch.cuda.manual_seed_all(0)
        yield


def _check(
    what: str, actual: Any, expected: Any, rtol: float | None, atol: float | None, *, strides: bool = False
) -> None:
    if not isinstance(actual, torch.Tensor | float) or not isinstance(expected, torch.Tensor | float):
        if type(actual) is not type(expected) or actual != expected:
            raise MismatchError(f"{what} differs: {actual!r}, where the reference has {expected!r}")
        return
    dtype = expected.dtype.to_real() if isinstance(expected, torch.Tensor) else torch.float32
    default_rtol, default_atol = _TOLERANCES.get(dtype, (0, 0))
    try:
        torch.testing.assert_close(
            actual,
            expected,
            rtol=default_rtol if rtol is None else rtol,
            atol=default_atol if atol is None else atol,
            equal_nan=True,
        )
    except (AssertionError, TypeError) as error:
        raise MismatchError(f"{what} differs: {' '.join(str(error).split())}") from None
    if not (strides and torch.is_tensor(actual) and torch.is_tensor(expected)):
        return
    if not layout_of(expected).same_strides(layout_of(actual)):
        raise MismatchError(f"{what} has the strides {actual.stride()}, where the reference has {expected.stride()}")
