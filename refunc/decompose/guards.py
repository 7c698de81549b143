"""The conditions on sizes that decompositions rest on. Each is proved, or checked when the result is called."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refunc import _torch
from refunc.errors import DecompositionError, Unsupported
from refunc.ir.commit import commit
from refunc.ir.draft import Draft
from refunc.ir.fakes import Fakes
from refunc.ir.scope import Scope

_MOST_TRIALS = 600


@contextlib.contextmanager
def assuming(fakes: Fakes) -> Iterator[None]:
    """Move the guards that the body adds from the shape environment, which is the caller's, to `fakes.assumed`."""
    if fakes.shape_env is None:
        yield
        return
    with _torch.guards_rolled_back(fakes.shape_env) as added:
        yield
    fakes.assumed.extend(guard for guard in added if not _torch.holds_as_traced(fakes.shape_env, guard))


def assert_in_graph(scope: Scope, guards: Collection[sympy.Basic]) -> None:
    """Make the graph check these conditions before it does anything else."""
    if not guards:
        return
    draft = Draft(scope)
    draft.at(next(node for node in scope.graph.nodes if node.op not in ("placeholder", "get_attr")))
    try:
        draft_assertions(draft, guards)
    except Unsupported as reason:
        raise DecompositionError(f"cannot check what a decomposition assumes of the sizes\n  {reason}") from None
    commit(draft)


def draft_assertions(draft: Draft, conditions: Iterable[sympy.Basic]) -> None:
    for condition in dict.fromkeys(conditions):
        holds = draft.number(condition)
        if holds is not True:
            arguments = holds, f"A decomposition holds only where {condition}"
            draft.call(torch.ops.aten._assert_scalar.default, arguments, {}, None).live = True


@contextlib.contextmanager
def no_narrowing(shape_env: ShapeEnv | None) -> Iterator[None]:
    """Refuse if the body adds a guard that some allowed size is seen to fail. Finding none proves nothing."""
    if shape_env is None:
        yield
        return
    facts, ranges = [guard.expr for guard in shape_env.guards], dict(shape_env.var_to_range)
    yield
    for guard in shape_env.guards[len(facts) :]:
        choices = {
            symbol: _sizes_to_try(shape_env, symbol, ranges.get(symbol) or shape_env.var_to_range[symbol], guard.expr)
            for symbol in sorted(guard.expr.free_symbols, key=str)
        }
        if (sizes := _counterexample(guard.expr, facts, choices)) is not None:
            where = ", ".join(f"{symbol} = {size}" for symbol, size in sizes.items())
            raise Unsupported(
                f"It holds only where {guard.expr}, but the graph also serves {where}. "
                "Do not branch on a dynamic size, or narrow the range of that dimension."
            )


def _counterexample(
    guard: sympy.Basic, known: Sequence[sympy.Basic], choices: Mapping[sympy.Symbol, Sequence[int]]
) -> dict[sympy.Symbol, sympy.Integer] | None:
    facts = [fact for fact in known if fact.free_symbols <= guard.free_symbols]
    trials = list(itertools.islice(itertools.product(*choices.values()), _MOST_TRIALS))
    if len(trials) == _MOST_TRIALS:
        generator = random.Random(0)
        trials = [tuple(map(generator.choice, choices.values())) for _ in trials]
    for trial in trials:
        sizes = dict(zip(choices, map(sympy.Integer, trial)))
        with contextlib.suppress(ZeroDivisionError):
            if not guard.xreplace(sizes) and all(fact.xreplace(sizes) for fact in facts):
                return sizes
    return None


def _sizes_to_try(
    shape_env: ShapeEnv, symbol: sympy.Symbol, bounds: _torch.ValueRanges, guard: sympy.Basic
) -> list[int]:
    """Small and large sizes, the ends of the range, and the sizes next to the guard's constants."""
    landmarks = {int(n) for n in guard.atoms(sympy.Integer)} | {2, 5, 8, 17, 64, 1000}
    landmarks |= {int(n) for n in (bounds.lower, bounds.upper) if n.is_Integer}
    landmarks |= {int(_torch.example_values(shape_env).get(symbol, 2))}
    nearby = {n + shift for n in landmarks if abs(n) < 1 << 31 for shift in (-1, 0, 1)}
    return sorted(n for n in nearby if max(bounds.lower, 2) <= n <= bounds.upper)
