"""Overlap, against listing every address."""

import itertools
import random

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refunc.ir import overlap
from refunc.ir.lattice import Answer
from refunc.ir.layout import layout, layout_of

CPU = torch.device("cpu")


def random_layout(r, size=None, dtypes=(torch.float32, torch.float32, torch.int16, torch.float64)):
    size = [r.randint(1, 4) for _ in range(r.randint(0, 3))] if size is None else size
    stride = [r.choice([0, 1, 1, 2, 3, 4, 5, 8, 12]) for _ in size]
    return layout(size, stride, r.randint(0, 9), r.choice(dtypes), CPU)


def elements(view):
    indices = itertools.product(*map(range, view.size))
    return [view.offset + sum(i * step for i, step in zip(index, view.stride)) for index in indices]


def occupied(view):
    width = view.dtype.itemsize
    return {element * width + byte for element in elements(view) for byte in range(width)}


def answer(truth):
    return Answer.YES if truth else Answer.NO


def test_two_layouts():
    r = random.Random(0)
    for a, b in ((random_layout(r), random_layout(r)) for _ in range(3000)):
        assert overlap.overlap(a, b) is answer(occupied(a) & occupied(b)), (a, b)
        assert overlap.overlaps_itself(a) is answer(len(set(elements(a))) < a.numel), a


@pytest.mark.parametrize("copying", [False, True])
def test_order_of_an_elementwise_write(copying):
    r = random.Random(1)
    for _ in range(3000):
        target = random_layout(r, dtypes=[torch.float32])
        operand = random_layout(r, target.size, [torch.float32])
        if len(set(elements(target))) == target.numel:
            pairs = list(zip(elements(target), elements(operand)))
            changed = {to for to, source in pairs if to != source or not copying}
            truth = any(source != to and source in changed for to, source in pairs)
            assert overlap.order_matters(target, operand, copying=copying) is answer(truth), (target, operand)


def test_within_a_part_with_gaps():
    r, verdicts = random.Random(2), set()
    for _ in range(3000):
        part = layout_of(torch.empty(5, 8)[r.randint(0, 1) :: r.randint(1, 2), : r.randint(3, 8) : r.randint(1, 2)])
        inner = random_layout(r)
        verdicts.add(verdict := overlap.within(inner, [part]))
        assert verdict is answer(occupied(inner) <= occupied(part)), (inner, part)
    assert len(verdicts) == 2


@pytest.mark.parametrize("columns", [False, True])
def test_neighbours_are_the_pairs_that_overlap(columns):
    r, base = random.Random(3), torch.empty(3, 24)
    for _ in range(100):
        cuts = [(r.randrange(24), r.randint(1, 3)) for _ in range(8)]
        layouts = [layout_of(base[:, at : at + n]) if columns else random_layout(r) for at, n in cuts]
        truth = {(i, j) for i, j in itertools.combinations(range(8), 2) if occupied(layouts[i]) & occupied(layouts[j])}
        assert {tuple(sorted(pair)) for pair in overlap.neighbours(layouts)} == truth


def test_cost_does_not_depend_on_the_size():
    huge = torch.empty(1 << 20, (1 << 20) + 1, device="meta")
    assert overlap.overlap(layout_of(huge[:, 0:-1:2]), layout_of(huge[:, 1::2])) is Answer.NO


@pytest.fixture(scope="module")
def symbols():
    """A size whose example is 8, and an index from 0 to 3 that depends on the data."""
    shape_env = ShapeEnv()
    index = shape_env.create_unbacked_symint()
    torch._check(index >= 0)
    torch._check(index <= 3)
    return FakeTensorMode(shape_env=shape_env).from_tensor(torch.empty(8)).size(0), index


def part(size, stride, offset):
    return layout(size, stride, offset, torch.float32, CPU)


SYMBOLIC = {
    "bounded index": (lambda n, i: (part([2], [1], i), part([2], [1], 8)), Answer.NO),
    "index within reach": (lambda n, i: (part([1], [1], i), part([2], [1], 0)), Answer.UNKNOWN),
    "both ends": (lambda n, i: (part([3], [1], 0), part([3], [1], n - 3)), Answer.UNKNOWN),
    "first and last, which meet at size 1": (lambda n, i: (part([], [], 0), part([], [], n - 1)), Answer.UNKNOWN),
    "halves": (lambda n, i: (part([n], [1], 0), part([n], [1], n)), Answer.NO),
    "columns": (lambda n, i: (part([n], [4], 0), part([n], [4], 1)), Answer.NO),
    "halves of rows": (lambda n, i: (part([3, n], [2 * n, 1], 0), part([3, n], [2 * n, 1], n)), Answer.NO),
    "next row": (lambda n, i: (part([n], [1], i * n), part([n], [1], (i + 1) * n)), Answer.NO),
    "shifted": (lambda n, i: (part([3], [1], i), part([3], [1], i + 1)), Answer.YES),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_layouts(name, symbols):
    pair, expected = SYMBOLIC[name]
    assert overlap.overlap(*pair(*symbols)) is expected


def test_a_symbolic_no_holds_at_every_size_and_index(symbols):
    r, proofs = random.Random(4), 0
    sizes, strides = ["1", "2", "3", "n", "n", "n - 1"], ["1", "2", "4", "n", "2 * n", "4 * n"]
    offsets = ["0", "1", "2", "n", "n - 1", "2 * n", "i", "i + 4", "i * n", "4 * i"]
    for _ in range(150):
        texts = [
            f"part([{', '.join(r.choices(sizes, k=k))}], [{', '.join(r.choices(strides, k=k))}], {r.choice(offsets)})"
            for k in (r.randint(1, 2), r.randint(0, 2))
        ]

        def at(n, i, texts=texts):
            return [eval(text, {"part": part, "n": n, "i": i}) for text in texts]

        if overlap.overlap(*at(*symbols)) is Answer.NO:
            proofs += 1
            for a, b in itertools.starmap(at, itertools.product(range(1, 10), range(4))):
                assert not occupied(a) & occupied(b), (texts, a, b)
    assert proofs > 10
