"""Shape environments, and the expressions in them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeVar

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._sympy.value_ranges import ValueRanges

_Operand = TypeVar("_Operand")

SHARE_STORAGE = "torch._C._overlaps"  # For the code of an input guard.


@contextlib.contextmanager
def guards_rolled_back(shape_env: ShapeEnv, *, forget: Collection[sympy.Basic] = ()) -> Iterator[list[sympy.Basic]]:
    """Undo the guards that the body adds. The list given holds their expressions afterwards.

    The body does not see the guards in `forget`, and may change the ranges and replacements that came of them.
    """
    saved = {name: copy.copy(getattr(shape_env, name)) for name in ("guards", "axioms", "replacements", "divisible")}
    ranges, promised = dict(shape_env.var_to_range), len(runtime_checks(shape_env))
    saved["deferred_runtime_asserts"] = {
        key: list(checks) for key, checks in shape_env.deferred_runtime_asserts.items()
    }
    if forget:
        shape_env.guards = [guard for guard in shape_env.guards if guard.expr not in forget]
        for guard in forget:
            shape_env.divisible -= guard.atoms(Mod, PythonMod)
            for fact, _ in shape_env.get_implications(guard):
                shape_env.axioms.pop(fact, None)
                shape_env.axioms.pop(shape_env.simplify(fact), None)
    count = len(shape_env.guards)
    added: list[sympy.Basic] = []
    try:
        yield added
    finally:
        added += [guard.expr for guard in shape_env.guards[count:]]
        if added or forget or promised < len(runtime_checks(shape_env)):
            # What is known of the body's own symbols has to last, as the graph may now hold them.
            saved["replacements"] |= {old: new for old, new in shape_env.replacements.items() if old not in ranges}
            vars(shape_env).update(saved)
            shape_env.var_to_range.update(ranges)
            _clear_caches(shape_env)


def runtime_checks(shape_env: ShapeEnv | None) -> list[sympy.Basic]:
    """What `torch._check` has promised of sizes that depend on the data."""
    return [check.expr for group in shape_env.deferred_runtime_asserts.values() for check in group] if shape_env else []


def _clear_caches(shape_env: ShapeEnv) -> None:
    """A cached answer would let the same guard pass unrecorded next time."""
    shape_env.fake_tensor_cache.clear()
    shape_env._replacements_version_counter += 1
    shape_env._update_version_counter()
    for member in vars(type(shape_env)).values():
        getattr(member, "cache_clear", lambda: None)()


@contextlib.contextmanager
def declared_facts_only(program: ExportedProgram, shape_env: ShapeEnv) -> Iterator[None]:
    """Hide the guards that later traces left in the environment, and that the program does not check."""
    checked = set(program._guards_code)
    stale = {guard.expr for guard in shape_env.guards if _as_code(shape_env, guard.expr) not in checked}
    with guards_rolled_back(shape_env, forget=stale):
        for symbol in {symbol for guard in stale for symbol in guard.free_symbols} & program.range_constraints.keys():
            declared, traced = program.range_constraints[symbol], shape_env.var_to_range[symbol]
            shape_env.var_to_range[symbol] = ValueRanges(max(declared.lower, min(traced.lower, 2)), declared.upper)
            shape_env.replacements.pop(symbol, None)
        if stale:
            _clear_caches(shape_env)
        yield


def checks_on_call(shape_env: ShapeEnv, guard: sympy.Basic) -> bool:
    """Whether a program can keep this guard among torch's own, which speak of the caller's arguments."""
    return _as_code(shape_env, guard) is not None


def add_input_guards(program: ExportedProgram, shape_env: ShapeEnv, guards: Iterable[sympy.Basic]) -> None:
    add_guard_code(program, filter(None, (_as_code(shape_env, guard) for guard in guards)))


def add_guard_code(program: ExportedProgram, codes: Iterable[str]) -> None:
    """Python expressions that the program's `module()` asserts on each call, and that are saved with it."""
    program._guards_code = list(dict.fromkeys([*program._guards_code, *codes]))


def guarded_argument(index: int) -> str:
    """What an input guard calls one of the flat arguments."""
    return f"L['flat_args'][{index}]"


def is_traced_code(argument: str) -> str:
    """For an input guard: whether a tracer runs it."""
    return f"torch.compiler.is_compiling() or isinstance({argument}, torch._subclasses.FakeTensor)"


def first_expression(number: int | torch.SymInt) -> sympy.Expr:
    """What the number stood for before any guard replaced its symbols."""
    return number.node._expr if isinstance(number, torch.SymInt) else sympy.Integer(number)


def _as_code(shape_env: ShapeEnv, guard: sympy.Basic) -> str | None:
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import ShapeGuardPythonPrinter

    sources = shape_env.var_to_sources
    for symbol in guard.free_symbols:
        if not sources.get(symbol) or any(isinstance(source, ConstantSource) for source in sources[symbol]):
            return None
    code = ShapeGuardPythonPrinter(sources, lambda source: source.name, sources).doprint(guard)
    return None if "L['self']" in code else code


def rename_symbol(shape_env: ShapeEnv, old: sympy.Symbol, new: sympy.Symbol) -> None:
    shape_env._rename_unbacked_to(old, new)


def equated_sizes(shape_env: ShapeEnv | None) -> int:
    """How many symbols a guard has replaced by a number, or by others."""
    return 0 if shape_env is None else len(shape_env.replacements)


def example_values(shape_env: ShapeEnv) -> dict[sympy.Symbol, sympy.Integer]:
    return dict(shape_env.backed_var_to_val)


def size_of(shape_env: ShapeEnv, symbol: sympy.Symbol) -> torch.SymInt | int:
    hint = shape_env.backed_var_to_val.get(symbol)
    return shape_env.create_symintnode(symbol, hint=None if hint is None else int(hint))


def interpret(handlers: object, expr: sympy.Basic, operands: Sequence[_Operand]) -> _Operand | None:
    """One step of `sympy_interp`, so that the caller can share operands. None if no handler takes `expr`."""
    from torch.utils._sympy.interp import _run_sympy_handler

    try:
        return _run_sympy_handler(handlers, list(operands), expr)
    except (KeyError, AttributeError):
        return None


def solved(equation: sympy.Basic, symbol: sympy.Symbol) -> sympy.Expr | None:
    from torch.utils._sympy.solve import try_solve

    solution = try_solve(equation, symbol, floordiv_inequality=False)
    return None if solution is None else solution[1]


def as_quotient(expr: sympy.Basic, held: Iterable[sympy.Basic]) -> tuple[sympy.Expr, sympy.Integer] | None:
    """torch folds (s // 2) // 3 into s // 6. This finds the s // 2 among `held`, and gives it with the 3."""
    for candidate in held if isinstance(expr, FloorDiv) else ():
        alike = isinstance(candidate, FloorDiv) and candidate.args[0] == expr.args[0]
        if alike and (rest := expr.args[1] / candidate.args[1]).is_Integer and rest > 0:
            return candidate, rest
    return None


def resize_storage(meta: torch.Tensor, size: int | torch.SymInt) -> None:
    """As `UntypedStorage.resize_`, which takes no symbolic size."""
    torch.ops.inductor.resize_storage_bytes_.default(meta, size)


@contextlib.contextmanager
def symbolic_dispatch(mode: FakeTensorMode) -> Iterator[None]:
    """Kernels that take symbolic sizes. The mode's own cache is off: with symbols, an entry costs more than a run."""
    from torch._subclasses.fake_tensor import disable_fake_tensor_cache

    with enable_python_dispatcher(), disable_fake_tensor_cache(mode):
        yield


def suppresses_guards(shape_env: ShapeEnv | None) -> bool:
    return shape_env is not None and shape_env._suppress_guards_tls()


def carries_facts(tensor: torch.Tensor) -> bool:
    """Whether a fake kernel can tell more of the tensor than its layout: its value, or its class."""
    return type(tensor) is not FakeTensor or tensor.constant is not None or tensor.layout is not torch.strided


def holds_as_traced(shape_env: ShapeEnv, guard: sympy.Basic) -> bool:
    """Whether it is proved for sizes from 2. A tracer takes those for all, but a loaded program has forgotten that."""
    ranges = {symbol: shape_env.var_to_range[symbol] for symbol in guard.free_symbols}
    for symbol, bounds in ranges.items():
        if symbol.is_integer and bounds.lower in (0, 1) and shape_env.backed_var_to_val.get(symbol, 0) >= 2:
            ranges[symbol] = ValueRanges(2, bounds.upper)
    return shape_env._maybe_evaluate_static(guard, var_to_range=tuple(ranges.items())) is sympy.true
