"""Running two programs side by side, on copies."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from refunc import _torch
from refunc.aliasing import scan
from refunc.calls import public
from refunc.driver.snapshot import Snapshot
from refunc.errors import InputError, MismatchError, brief
from refunc.ir.fakes import share_storage
from refunc.ir.layout import layout_of
from refunc.ir.modules import copy_module, recompile_all, state_of
from refunc.ir.nested import leaves
from refunc.legalize.narrow_call import Dtypes, read_narrow
from refunc.legalize.ranges import limits
from refunc.ops import subgraphs

# (rtol, atol): room for another order of rounding, as after a decomposition.
_TOLERANCES = {
    torch.float64: (1e-7, 1e-9),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (4e-3, 1e-3),
    torch.bfloat16: (3e-2, 1e-2),
}


_Program = Callable[..., object]


class _Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float | None = None
    strides: bool = True  # Whether those of the outputs count.
    narrow: Dtypes | None = None


class _Run(NamedTuple):
    outputs: Sequence[tuple[_torch.pytree.KeyPath, object]]
    inputs: Mapping[str, object]
    state: dict[str, torch.Tensor]
    is_graph: bool


@public
def compare(
    reference: object,
    candidate: object,
    args: Sequence[object],
    kwargs: Mapping[str, object] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    for_runtime: bool = False,
    narrow: Dtypes | None = None,
) -> None:
    """Run both on copies of the inputs and of their state, with the same seed.

    Each may be a GraphModule, an ExportedProgram, a module or a function. Raises `MismatchError` at
    the first output, input or buffer that differs in value, dtype or shape, or output in strides.
    With `for_runtime`, strides do not count, and a `view` in the candidate's graph takes any strides.
    `narrow` is as for `Legalize`: the candidate's state may have those dtypes, and its floats their rounding.
    """
    args = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, list | tuple):
        raise InputError(f"`args` is a tuple of arguments; got {type(args).__name__}")
    reference, candidate = _callable(reference), _callable(candidate)
    candidate = _without_strides(candidate) if for_runtime and isinstance(candidate, GraphModule) else candidate
    with _as_reference():
        expected = _run(reference, args, kwargs or {})
    with _as_candidate():
        actual = _run(candidate, args, kwargs or {})
    tolerance = _Tolerance(rtol, atol, not for_runtime, read_narrow(narrow))
    _check_runs(actual, expected, _state_of(candidate) | _state_of(reference), tolerance)


def _without_strides(module: GraphModule) -> GraphModule:
    """A copy that runs as on a backend with no strides."""
    module, aten = copy_module(module), torch.ops.aten
    for body in subgraphs.all_modules(module):
        for node in body.graph.nodes:
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
    recompile_all(module)
    return module


def compare_in_little_memory(
    reference: ExportedProgram,
    candidate: ExportedProgram,
    written: Collection[str],
    *,
    for_runtime: bool = False,
    narrow: Dtypes | None = None,
) -> None:
    """`compare` on the saved inputs, which uses up the programs' state. What `written` does not name must not move."""
    state = {**reference.constants, **reference.state_dict}
    tensors = {name: value for name, value in state.items() if share_storage(value, value)}
    everything = set(map(_torch.storage_id, tensors.values()))
    moving = {_torch.storage_id(tensor) for name, tensor in tensors.items() if name in written}
    versions = {name: _torch.version_of(t) for name, t in tensors.items() if _torch.storage_id(t) not in moving}
    (args, kwargs), module = reference.example_inputs, candidate.module()
    module = _without_strides(module) if for_runtime else module
    writes_itself = any(scan.suspects(body).writes for body in subgraphs.all_modules(candidate.graph_module))
    new_state = {} if writes_itself else _held_back(module)
    with _as_candidate():
        actual = _run(module, args, kwargs, everything - moving if writes_itself else everything)
    actual.state.update(new_state)
    with _as_reference():
        expected = _run(reference.module(), args, kwargs, everything)
    _check_runs(actual, expected, _state_of(module), _Tolerance(strides=not for_runtime, narrow=narrow))
    for name, version in versions.items():
        if _torch.version_of(tensors[name]) != version:
            raise MismatchError(f"`{name}` is written, though the result does not declare it")


def _held_back(module: GraphModule) -> dict[str, torch.Tensor]:
    """Make the module leave its state alone. A call then puts the new values in the dictionary returned."""
    new_state: dict[str, torch.Tensor] = {}

    def note(name: str, value: torch.Tensor) -> torch.Tensor:
        return new_state.setdefault(name, value)

    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        if (target := node.all_input_nodes[0]).op == "get_attr":
            node.target, node.args = note, (str(target.target), node.args[1])
    module.recompile()
    return new_state


@contextlib.contextmanager
def _as_reference() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"the reference fails on these inputs ({brief(error)})") from error


@contextlib.contextmanager
def _as_candidate() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise MismatchError(f"the candidate fails ({brief(error)})") from error


def _check_runs(actual: _Run, expected: _Run, before: Mapping[str, torch.Tensor], tolerance: _Tolerance) -> None:
    if len(actual.outputs) != len(expected.outputs):
        raise MismatchError(f"the candidate has {len(actual.outputs)} outputs, the reference {len(expected.outputs)}")
    for name, found, wanted in _paired(actual, expected):
        _check(f"output {name}", found, wanted, tolerance, strides=tolerance.strides)
    for name, value in expected.inputs.items():
        _check(f"input {name} after the call", actual.inputs[name], value, tolerance)
    # A weight or an attribute that only one side has must not move. Inside an object it may be mere scratch.
    for name, value in before.items():
        found, wanted = actual.state.get(name, value), expected.state.get(name, value)
        _check(f"buffer `{name}` after the call", found, _as_stored(wanted, found, tolerance), tolerance)


def _as_stored(wanted: torch.Tensor, found: torch.Tensor, tolerance: _Tolerance) -> torch.Tensor:
    """`Legalize` may merge the dimensions of a weight for a runtime, and saturates its sentinels when it narrows it."""
    if not tolerance.strides and found.dim() < wanted.dim() and found.numel() == wanted.numel():
        wanted = wanted.reshape(found.shape)
    if (tolerance.narrow or {}).get(wanted.dtype) is not found.dtype:
        return wanted
    bounds = limits(found.dtype)
    return wanted.clamp(bounds.min, bounds.max).where(wanted.isfinite(), wanted).to(found.dtype)


def _paired(actual: _Run, expected: _Run) -> Iterator[tuple[object, object, object]]:
    """Outputs go by their keys and fields. A graph may give them as one flat tuple, and they then go by position."""
    runs = actual, expected
    names = [[tuple(map(_name_of, path)) for path, _ in run.outputs] for run in runs]
    flat = [keys in ([()], [(index,) for index in range(len(keys))]) for keys in names]
    if all(flat) or any(is_flat and run.is_graph for is_flat, run in zip(flat, runs)):
        names = [[(index,) for index in range(len(expected.outputs))]] * 2
    found = {name: value for name, (_, value) in zip(names[0], actual.outputs)}
    for name, (_, value) in zip(names[1], expected.outputs):
        label = ".".join(map(str, name))
        if name not in found:
            raise MismatchError(f"the candidate has no output {label}: its result has another structure")
        yield label, found[name], value


def _name_of(key: object) -> object:
    return (
        key.idx if isinstance(key, _torch.pytree.SequenceKey) else str(getattr(key, "key", getattr(key, "name", key)))
    )


def _callable(program: object) -> _Program:
    if isinstance(program, ExportedProgram):
        return program.module()
    if not callable(program):
        raise InputError(f"expected a graph, a module or a function to run; got {type(program).__name__}")
    return program


def _state_of(program: _Program) -> dict[str, torch.Tensor]:
    state: dict[str, torch.Tensor] = {}
    if isinstance(program, torch.nn.Module):
        state.update(state_of(program))
        for prefix, module in program.named_modules():
            state.update({f"{prefix}.{name}".lstrip("."): v for name, v in vars(module).items() if torch.is_tensor(v)})
    # Tracers number their constants as they meet them, so these names say nothing.
    return {name: tensor for name, tensor in state.items() if not _torch.is_numbered_constant(name)}


def _held_by(program: _Program) -> dict[str, torch.Tensor]:
    """Its state, and the tensors inside its own objects."""
    return Snapshot(program).tensors | _state_of(program) if isinstance(program, torch.nn.Module) else {}


def _run(program: _Program, args: Sequence[object], kwargs: Mapping[str, object], shared: Collection[int] = ()) -> _Run:
    """`shared` holds the storages that need no copy."""
    memo: dict[int, object] = {}
    for tensor in leaves([_torch.pytree.tree_leaves((args, kwargs)), _held_by(program)], torch.Tensor):
        if shared and share_storage(tensor, tensor) and _torch.storage_id(tensor) in shared:
            memo[id(tensor)] = tensor
        elif id(tensor) not in memo:  # One memo keeps the copies aliased as the originals are.
            copied = copy.deepcopy(detached := tensor.detach(), memo)
            memo[-id(detached)] = detached
            memo[id(tensor)] = torch.nn.Parameter(copied, False) if isinstance(tensor, torch.nn.Parameter) else copied
    args, kwargs = copy.deepcopy((tuple(args), dict(kwargs)), memo)
    if isinstance(program, torch.nn.Module):
        program = copy.deepcopy(program, memo)
    # The generator, the warning filters and the deterministic mode belong to the whole process.
    with _torch.compile_lock(), _seeded(), _new_memory_filled(), torch.no_grad():
        outputs = program(*args, **kwargs)
    named = {
        **{str(index): argument for index, argument in enumerate(args)},
        **{f"`{k}`": v for k, v in kwargs.items()},
    }
    inputs = {
        name + _torch.pytree.keystr(path): leaf
        for name, argument in named.items()
        for path, leaf in _torch.pytree.tree_leaves_with_path(argument)
        if torch.is_tensor(leaf)
    }
    return _Run(
        _torch.pytree.tree_leaves_with_path(outputs), inputs, _held_by(program), isinstance(program, GraphModule)
    )


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(0)
        if devices:
            torch.cuda.manual_seed_all(0)
        yield


@contextlib.contextmanager
def _new_memory_filled() -> Iterator[None]:
    """What `empty` returns is then the same on both sides, so memory that was never written makes no difference."""
    with _torch.deterministic(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*deterministic")
        yield


def _check(what: str, actual: object, expected: object, tolerance: _Tolerance, *, strides: bool = False) -> None:
    if actual is expected:
        return
    if not isinstance(actual, torch.Tensor | float) or not isinstance(expected, torch.Tensor | float):
        if type(actual) is not type(expected) or actual != expected:
            raise MismatchError(f"{what} differs: {actual!r}, where the reference has {expected!r}")
        return
    if not _is_identical(actual, expected):
        defaults = _default_tolerance(torch.as_tensor(expected), tolerance.narrow or {})
        rtol, atol = (usual if given is None else given for given, usual in zip(tolerance[:2], defaults))
        try:
            torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
        except (AssertionError, TypeError) as error:
            raise MismatchError(f"{what} differs: {' '.join(str(error).split())}") from None
    if not (strides and torch.is_tensor(actual) and torch.is_tensor(expected)):
        return
    if not layout_of(expected).same_strides(layout_of(actual)):
        raise MismatchError(f"{what} has the strides {actual.stride()}, where the reference has {expected.stride()}")


def _default_tolerance(expected: torch.Tensor, narrow: Dtypes) -> tuple[float, float]:
    """A graph that rounds each step to a narrower dtype is off by a share of its largest value, also in small ones."""
    rtol, atol = _TOLERANCES.get(expected.dtype.to_real(), (0, 0))
    coarsest = max((_TOLERANCES[dtype][0] for dtype in narrow.values() if dtype in _TOLERANCES), default=0)
    if not (0 < rtol <= coarsest and expected.numel()):
        return rtol, atol
    return 4 * coarsest, max(atol, 4 * coarsest * expected.abs().nan_to_num(0, 0).max().item())


def _is_identical(actual: object, expected: object) -> bool:
    """The usual case, which needs none of the temporaries that a tolerance does."""
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return False
    plain = _torch.holds_plain_data(actual) and _torch.holds_plain_data(expected)
    alike = plain and (actual.dtype, actual.device) == (expected.dtype, expected.device)
    return alike and actual.dtype is not torch.complex32 and torch.equal(actual, expected)  # It has no such kernel.
