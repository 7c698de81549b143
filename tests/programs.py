"""Random programs of views, writes and reads.

A program is a list of steps, each a name and some numbers. The numbers are resolved against the
tensors at hand, so every list is a valid program. A step that eager rejects, or whose result it
leaves undefined, is dropped by a rehearsal on real tensors.
"""

import dataclasses
import os

import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from oracle import aten, copies
from torch._higher_order_ops import while_loop

VIEWS, WRITES, READS, MOVES = {}, {}, {}, {}
# These bake sizes into the program, so they cannot run at a second size.
STATIC_ONLY = {"as_strided", "unfold", "unbind", "chunk", "split", "resize_", "regroup", "diagonal", "squeeze"}
NO_GRADIENT = {"bits", "out", "resize_", "uniform_", "bernoulli_", "gt_", "foreach", "unsafe_view", "as_strided"}
NO_GRADIENT |= {"unbind", "chunk", "split"}


def dim(t, n):
    return n % t.dim()


def slice_of(t, a, b, c):
    start, end = [(0, 1), (1, None), (0, 2), (1, 3), (-2, None), (0, -1), (2, 4), (None, None)][b % 8]
    return aten.slice(t, dim(t, a), start, end, 1 + (c % 4 == 0))


def strided(t, a, b, c):
    size, stride = [((2, 2), (3, 1)), ((3,), (2,)), ((2, 2), (1, 4)), ((2, 3), (1, 1)), ((2, 2), (5, 2))][a % 5]
    return t.as_strided(size, stride, None if c % 3 == 0 else b)


VIEWS.update(
    select=lambda t, a, b, c: t.select(dim(t, a), b % 4 - 1),
    slice=slice_of,
    narrow=lambda t, a, b, c: t.narrow(dim(t, a), b % 2, 1 + c % 2),
    transpose=lambda t, a, b, c: t.transpose(dim(t, a), dim(t, b)),
    movedim=lambda t, a, b, c: t.movedim(dim(t, a), dim(t, b)),
    flatten=lambda t, a, b, c: t.reshape(-1),
    regroup=lambda t, a, b, c: t.reshape(2 + a % 2, -1),
    unsafe_view=lambda t, a, b, c: aten._unsafe_view(t, [-1]),
    unsqueeze=lambda t, a, b, c: t.unsqueeze(a % (t.dim() + 1)),
    squeeze=lambda t, a, b, c: t.squeeze(),
    expand=lambda t, a, b, c: t.expand(2, *t.shape),
    diagonal=lambda t, a, b, c: t.diagonal(b % 3 - 1, dim(t, a), dim(t, a + 1)),
    unfold=lambda t, a, b, c: t.unfold(dim(t, a), 1 + b % 2, 1 + c % 3),
    unbind=lambda t, a, b, c: t.unbind(dim(t, a))[b % 2],
    chunk=lambda t, a, b, c: t.chunk(2, dim(t, a))[b % 2],
    split=lambda t, a, b, c: t.split(1 + c % 2, dim(t, a))[-(b % 2)],
    as_strided=strided,
    contiguous=lambda t, a, b, c: t.contiguous(),
    detach=lambda t, a, b, c: t.detach(),
    dropout=lambda t, a, b, c: torch.dropout(t, 0.5, False),
)
READS.update(
    scale=lambda t, a, b, c: t * 2,
    clone=lambda t, a, b, c: t.clone(),
    total=lambda t, a, b, c: t.sum(dim(t, a)),
    cumsum=lambda t, a, b, c: t.cumsum(dim(t, a)),
    zeros=lambda t, a, b, c: torch.zeros_like(t),
    double=lambda t, a, b, c: t.double(),
    sine=lambda t, a, b, c: t.sin(),
)
MOVES.update(
    transpose_=lambda t, a, b, c: t.transpose_(dim(t, a), dim(t, b)),
    unsqueeze_=lambda t, a, b, c: t.unsqueeze_(0),
    resize_=lambda t, a, b, c: t.resize_(2),
)
WRITES.update(
    add_=lambda t, u, n: t.add_(n % 3 + 1),
    add_tensor=lambda t, u, n: t.add_(u),
    mul_=lambda t, u, n: t.mul_(u),
    copy_=lambda t, u, n: t.copy_(u),
    fill_=lambda t, u, n: t.fill_(n),
    zero_=lambda t, u, n: t.zero_(),
    gt_=lambda t, u, n: t.gt_(0),
    masked_fill_=lambda t, u, n: t.masked_fill_(t > 0, n),
    tril_=lambda t, u, n: t.tril_(),
    cumsum_=lambda t, u, n: t.cumsum_(dim(t, n)),
    index_fill_=lambda t, u, n: t.index_fill_(dim(t, n), torch.zeros(1, dtype=torch.long), 3.0),
    out=lambda t, u, n: torch.neg(u.expand_as(t), out=t),
    foreach=lambda t, u, n: torch._foreach_add_([t, u], 1.0),
    uniform_=lambda t, u, n: t.uniform_(),
    bernoulli_=lambda t, u, n: t.bernoulli_(0.5),
    bits=lambda t, u, n: t.view(torch.int32).bitwise_and_(0x7FFFFFFF),
    rows=lambda t, u, n: [t[index].add_(index + 1) for index in range(1 + n % 2, -1, -1)],
)
BINARY = {"add_tensor", "mul_", "copy_", "out", "foreach"}


def bumped(t, part):
    t = t.clone(memory_format=torch.contiguous_format)
    t[..., part % 2 :: 2].add_(part)
    return t


# Steps that only `programs(also=...)` gives. These take the program's index, which it reads from a tensor.
AT_INDEX = {
    "row_at": lambda t, a, index: t.select(dim(t, a), index),
    "from_index": lambda t, a, index: aten.slice(t, dim(t, a), index, None),
    "window_at": lambda t, a, index: t.narrow(dim(t, a), index, 2),
}
CONTROL_FLOW = {
    "branch": lambda t, a, index: torch.cond(index > 0, lambda u: bumped(u, a), lambda u: bumped(u, a + 1), (t,)),
    "loop": lambda t, a, index: while_loop(
        lambda turn, u: turn < index, lambda turn, u: (turn + 1, bumped(u, a)), (torch.tensor(0), bumped(t, 0))
    )[1],
}
MOST_INDEX = 2


@dataclasses.dataclass
class Program:
    layouts: list
    steps: list
    outputs: list
    dtype: torch.dtype = torch.float32
    index: object = 1

    def inputs(self, grow=0):
        generator = torch.Generator().manual_seed(grow)
        made = []

        def randn(shape):
            return (torch.randn(shape, generator=generator) * (1 if self.dtype.is_floating_point else 5)).to(self.dtype)

        for shape, form in self.layouts:
            shape = (shape[0] + grow, *shape[1:])
            if form == "permuted":
                made.append(randn(shape[::-1]).permute(*range(len(shape))[::-1]))
            elif form == "offset":
                made.append(randn((shape[0] + 1, *shape[1:]))[1:])
            elif form == "gaps":
                made.append(randn((*shape[:-1], shape[-1] * 2))[..., ::2])
            elif form == "alias" and made:
                made.append(made[0][1:])
            else:
                made.append(randn(shape))
        return tuple(made)

    def __call__(self, *inputs):
        pool = start(inputs)
        for step in self.steps:
            apply(step, pool, self.index)
        return tuple(pool[-1 - index % len(pool)] for index in self.outputs)

    def rehearsed(self, *runs, prepare=copies):
        """The program without the steps that eager rejects, or leaves undefined, on any of these inputs."""
        kept = []
        for step in self.steps:
            if all(is_defined(kept, step, prepare(inputs), self.index) for inputs in runs):
                kept.append(step)
        return dataclasses.replace(self, steps=kept)


def start(inputs):
    return [*inputs, *(tensor * 1 for tensor in inputs)]


def pick(pool, n):
    return pool[-1 - n % len(pool)]


def apply(step, pool, index):
    name, which, a, b, c = step
    target = pick(pool, which)
    if name in WRITES:
        WRITES[name](target, pick(pool, a), b)
    elif name in AT_INDEX or name in CONTROL_FLOW:
        pool.append({**AT_INDEX, **CONTROL_FLOW}[name](target, a, index))
    elif name in MOVES:
        MOVES[name](target, a, b, c)
    else:
        pool.append({**VIEWS, **READS}[name](target, a, b, c))


def addresses(t):
    cells = torch.arange(t.untyped_storage().nbytes() // t.element_size())
    return cells.as_strided(t.shape, t.stride(), t.storage_offset()).contiguous()


def shares(t, u):
    return t.untyped_storage()._cdata == u.untyped_storage()._cdata


def is_defined(earlier, step, inputs, index):
    pool = start(inputs)
    for previous in earlier:
        apply(previous, pool, index)
    name, which, a = step[:3]
    target, operand = pick(pool, which), pick(pool, a)
    if name in WRITES:
        for t in (target, operand) if name == "foreach" else (target,):
            if addresses(t).unique().numel() < t.numel() and name not in ("fill_", "zero_"):
                return False
        overlapping = shares(target, operand) and torch.isin(addresses(target), addresses(operand)).any()
        identical = overlapping and torch.equal(addresses(target), addresses(operand))
        if name in BINARY - {"foreach"} and overlapping and not identical:
            return False
    if name in MOVES and any(target is tensor for tensor in inputs):
        return False  # No functional graph can reshape its caller's tensor.
    if name == "resize_" and (target.numel() < 2 or not target.is_contiguous()):
        return False
    try:
        apply(step, pool, index)
    except (RuntimeError, IndexError, ZeroDivisionError):
        return False
    if name in ("as_strided", "resize_"):
        # Storage outside every input cannot be reached by a functional graph.
        view = pool[-1] if name == "as_strided" else target
        owners = [addresses(tensor).flatten() for tensor in inputs if shares(tensor, view)]
        return not owners or bool(torch.isin(addresses(view), torch.cat(owners)).all())
    return pool[-1].numel() > 0 and pool[-1].dim() < 6


def programs(without=(), forms=("contiguous", "permuted", "offset", "gaps", "alias"), also=(), dtypes=(torch.float32,)):
    def names(table):
        return st.sampled_from([name for name in table if name not in without])

    name = st.one_of(*map(names, (VIEWS, VIEWS, WRITES, WRITES, READS)), names({**VIEWS, **MOVES}))
    name = st.one_of(name, name, st.sampled_from(list(also))) if also else name
    number = st.integers(0, 11)
    step = st.tuples(name, st.integers(0, 5), number, number, number)
    layout = st.tuples(st.sampled_from([(4, 4), (4, 6), (6,), (4, 2, 3), (5, 4)]), st.sampled_from(forms))
    outputs = st.lists(number, min_size=1, max_size=4)
    return st.builds(
        Program,
        st.lists(layout, min_size=1, max_size=2),
        st.lists(step, min_size=5, max_size=16),
        outputs,
        st.sampled_from(dtypes),
    )


EXAMPLES = int(os.environ.get("REFUNC_EXAMPLES", "300"))

DENSE = ("contiguous", "permuted")

# Sums over another layout round in another order, and a program can multiply the difference.
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def seeded(share):
    options = settings(
        max_examples=int(EXAMPLES * share),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
    )
    return lambda test: seed(int(os.environ.get("REFUNC_SEED", "0")))(options(test))
