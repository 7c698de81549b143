"""Whether whole numbers in given ranges can make a weighted sum: the arithmetic behind overlap."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import sympy

_MOST_TRIALS = 20_000


class Answer(enum.Enum):
    YES = enum.auto()  # For some allowed size: there is an example.
    NO = enum.auto()  # Proved for every allowed size and index.
    UNKNOWN = enum.auto()


class Term(NamedTuple):
    """`weight` times any whole number from `low` to `high`. The weight is not negative."""

    weight: sympy.Expr | int
    low: sympy.Expr | int
    high: sympy.Expr | int


def solve(total: int, terms: Sequence[Term], accept: Callable[[Sequence[int]], bool] | None = None) -> Answer:
    """For plain numbers. With `accept`, only the choices that it takes count. Unknown if the search is too long."""
    terms = terms if accept else _merged(terms)
    order = sorted(range(len(terms)), key=lambda index: -terms[index].weight)
    rests = [[terms[index] for index in order[depth + 1 :]] for depth in range(len(order))]
    choice, trials = [0] * len(terms), _MOST_TRIALS

    def search(depth: int, left: int) -> bool:
        nonlocal trials
        if depth == len(order):
            return left == 0 and (accept is None or accept(choice))
        term = terms[order[depth]]
        for number in _candidates(left, term, rests[depth]):
            choice[order[depth]] = number
            trials -= 1
            if trials < 0:
                return False
            if search(depth + 1, left - number * term.weight):
                return True
        return False

    return Answer.YES if search(0, total) else Answer.UNKNOWN if trials < 0 else Answer.NO


def _merged(terms: Sequence[Term]) -> list[Term]:
    """Fold a term into a lighter one that fills the spaces between its multiples."""
    kept: list[Term] = []
    for term in sorted(term for term in terms if term.weight):
        for index, (weight, low, high) in enumerate(kept):
            ratio, remainder = divmod(term.weight, weight)
            if not remainder and (high - low + 1 >= ratio or term.low == term.high):
                kept[index] = Term(weight, low + ratio * term.low, high + ratio * term.high)
                break
        else:
            kept.append(term)
    return kept


def _candidates(total: int, term: Term, rest: Sequence[Term]) -> range:
    """The numbers that leave a total within the reach of the other terms, and divisible as they are."""
    if not term.weight:
        return range(term.low, term.high + 1)
    least, most = _reach(rest)
    low, high = max(term.low, -((most - total) // term.weight)), min(term.high, (total - least) // term.weight)
    divisor = math.gcd(*(other.weight for other in rest))
    if not divisor:
        return range(low, high + 1)
    common = math.gcd(divisor, term.weight)
    if total % common:
        return range(0)
    period = divisor // common
    phase = total // common * pow(term.weight // common, -1, period)
    return range(low + (phase - low) % period, high + 1, period)


def _reach(terms: Sequence[Term]) -> tuple[sympy.Expr, sympy.Expr]:
    return sum(term.weight * term.low for term in terms), sum(term.weight * term.high for term in terms)


def refute(total: sympy.Expr, terms: Sequence[Term], positive: Callable[[sympy.Expr], bool]) -> bool:
    """For symbolic numbers: whether it is proved that no choice makes the total.

    Either the total is out of reach, or some weight is a period that splits the sum in two, as into rows and columns.
    """
    least, most = _reach(terms)
    if positive(total - most) or positive(least - total):
        return True
    for period in {term.weight for term in terms} - {0, 1}:
        fine = [term for term in terms if not (term.weight / period).is_integer]
        coarse = [term._replace(weight=term.weight / period) for term in terms if term not in fine]
        least, most = _reach(fine)
        whole, part = _divided(total, period)
        for carry in (0, 1, -1):
            rest = part - carry * period
            if not positive(period - rest + least):
                continue
            if positive(rest - most):
                return True
            if positive(period + rest - most) and (
                refute(rest, fine, positive) or refute(whole + carry, coarse, positive)
            ):
                return True
    return False


def _divided(total: sympy.Expr, period: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """A whole number of periods, and what is left."""
    whole = sympy.Integer(0)
    for addend in sympy.Add.make_args(sympy.expand(total)):
        quotient = addend / period
        whole += quotient if quotient.is_integer else sympy.floor(quotient) if quotient.is_number else 0
    return whole, sympy.expand(total - whole * period)
