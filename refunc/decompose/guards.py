"""Keeping traced code from narrowing the sizes that a graph serves."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Iterator

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refunc import _torch
from refunc.errors import Unsupported

_MOST_TRIALS = 600


@contextlib.contextmanager
def no_new_guards(shape_env: ShapeEnv | None) -> Iterator[None]:
    """Drop the guards that the body adds, and refuse if some allowed size would fail one.

    torch records many guards that hold at every size but that it cannot prove, so each is tried on
    small and large sizes, the ends of the ranges, and the sizes next to its constants.
    """
    if shape_env is None:
        yield
        return
    with _torch.guards_rolled_back(shape_env) as added:
        yield
    for guard in added:
        if (sizes := _counterexample(shape_env, guard)) is not None:
            where = ", ".join(f"{symbol} = {size}" for symbol, size in sizes.items())
            raise Unsupported(
                f"It holds only where {guard}, but the graph also serves {where}. "
                "Do not branch on a dynamic size, or narrow the range of that dimension."
            )


def _counterexample(shape_env: ShapeEnv, guard: sympy.Basic) -> dict[sympy.Symbol, sympy.Integer] | None:
    symbols = sorted(guard.free_symbols, key=str)
    facts = [each.expr for each in shape_env.guards if each.expr.free_symbols <= guard.free_symbols]
    choices = [_sizes_to_try(shape_env, symbol, guard) for symbol in symbols]
    trials = list(itertools.islice(itertools.product(*choices), _MOST_TRIALS))
    if len(trials) == _MOST_TRIALS:
        generator = random.Random(0)
        trials = [tuple(map(generator.choice, choices)) for _ in trials]
    for trial in trials:
        sizes = dict(zip(symbols, map(sympy.Integer, trial)))
        with contextlib.suppress(ZeroDivisionError):
            if not guard.xreplace(sizes) and all(fact.xreplace(sizes) for fact in facts):
                return sizes
    return None


def _sizes_to_try(shape_env: ShapeEnv, symbol: sympy.Symbol, guard: sympy.Basic) -> list[int]:
    bounds = shape_env.var_to_range[symbol]
    landmarks = {int(n) for n in guard.atoms(sympy.Integer)} | {2, 5, 8, 17, 64, 1000}
    landmarks |= {int(n) for n in (bounds.lower, bounds.upper) if n.is_Integer}
    landmarks |= {int(_torch.example_values(shape_env).get(symbol, 2))}
    nearby = {n + shift for n in landmarks if abs(n) < 1 << 31 for shift in (-1, 0, 1)}
    return sorted(n for n in nearby if bounds.lower <= n <= bounds.upper)
