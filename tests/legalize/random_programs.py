"""Short random programs on awkward values, random op sets to lower them to, and a judge for the result.

A program returns what each step gives. The judge repeats a step in eager on the lowered result of the step before it,
so that rounding does not add up, and a `floor` does not turn it into a whole step.
"""

import dataclasses
import math
import random

import torch
import torch.nn.functional as F

SIDE = 4
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
DTYPES = (torch.float32, *FLOATS, torch.int64, torch.int32, torch.bool)


def _steps(text):
    return [step.strip() for line in text.strip().splitlines() for step in line.split(";")]


# A step is an expression in `x`, the last result, and `y`, the second input in the dtype of `x`.
ARITHMETIC = _steps("""
    x + y; y - x; x * y; x / y; -x; x.abs(); x * 7; x / 47; 3 - x; x + 0.3; x.square(); x ** 4; x.sign()
    x.floor(); x.ceil(); x.trunc(); x.round(); x // y; x // 7; x // -4; x // 0.7; x % y; x % 5; x % -1.1; x.fmod(y)
    x.fmod(3); x.div(47, rounding_mode='trunc'); x.div(y, rounding_mode='trunc'); x.maximum(y); x.minimum(y)
    x.clamp(-2, 3); x.clamp(max=y); x.relu(); F.relu6(x); F.leaky_relu(x, 0.2); x.nan_to_num(); x.float(); x.bfloat16()
""")
LOGIC = _steps("""
    x <= y; x > 0.3; x == y; x != 2; x & y; x | y; x ^ y; ~x; x.logical_and(y); x.isnan(); x.isfinite(); x.bool()
    torch.where(x < y, y, x); x.masked_fill(y > 0, 0); x.any(0, True); x.all(1, True); torch.isin(x, y)
""")
MOVES = _steps("""
    x.mT; x.flip(0); x.roll(-1, 1); x.triu(1); x.mT.reshape(4, 4); x[::2].repeat(2, 1); torch.cat([y[3:], x[:3]])
    F.pad(x, (-2, 2)); x[[3, -1, 0, 1]]; x.gather(0, (y > 0).long() * 3); x.take((y > 1).long() * 9); x.sort(0)[0]
    x.index_select(1, (y[0] > 0).long()); x.topk(1, 1)[0]; x.amax(0, True); x.min(1, True)[0]; x.argmin(0, True)
    x.scatter(1, (y[:, :1] > 0).long(), y); torch.bucketize(x, y[0].sort()[0]); F.max_pool2d(x[None], 3, 1, 1)[0]
""")
SMOOTH = _steps("""
    x.exp(); x.expm1(); x.log(); x.log1p(); x.log2(); x.log10(); x.sqrt(); x.rsqrt(); x.reciprocal(); x.sin(); x.tan()
    x.tanh(); x.sigmoid(); x.erfc(); x.cosh(); x.asinh(); x.hypot(y); F.silu(x); F.softplus(x); F.elu(x); x.softmax(0)
""")
# A sum is only as exact as its terms, whose size the second expression gives.
SUMS = {
    "x.sum(0, True)": "x.abs().sum(0, True)",
    "x.mean(1, True)": "x.abs().mean(1, True)",
    "x.cumsum(0)": "x.abs().cumsum(0)",
    "y @ x": "y.abs() @ x.abs()",
    "x.sub(y, alpha=3)": "x.abs() + 3 * y.abs()",
    "x.index_add(0, (y[0] > 0).long(), y)": "x.abs() + y.abs().nan_to_num(0, 0).sum(0)",
    "F.avg_pool2d(x[None], 3, 1, 1)[0]": "F.avg_pool2d(x[None].abs(), 3, 1, 1)[0]",
}
STEPS = [*ARITHMETIC, *LOGIC, *MOVES, *SMOOTH, *SUMS]


def take_step(step, x, y):
    return eval(step, {"torch": torch, "F": F}, {"x": x.expand(SIDE, SIDE), "y": y.to(x.dtype)})


class Program(torch.nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def forward(self, x, y):
        results = [x]
        for step in self.steps:
            results.append(take_step(step, results[-1], y))
        return results[1:]


def draw_tensor(rng, dtype, largest_integer=2**62):
    if dtype.is_floating_point:
        scale = 2e4 if dtype is torch.float16 else 10.0 ** rng.choice([8, 17])
        awkward = [math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, -1.5, 1, 47, -329, scale, -scale, 1 / scale]
        numbers = [rng.choice(awkward) if rng.random() < 0.3 else rng.uniform(-6, 6) for _ in range(2 * SIDE**2)]
    else:
        largest = 1 if dtype is torch.bool else min(largest_integer, torch.iinfo(dtype).max)
        numbers = [rng.randint(-limit, limit) for limit in rng.choices([9, largest], [4, 1], k=2 * SIDE**2)]
        numbers = [number > 0 for number in numbers] if dtype is torch.bool else numbers
    wide = torch.tensor(numbers, dtype=dtype).view(SIDE, 2 * SIDE)
    dense = wide[:, :SIDE].contiguous()
    return rng.choice([dense, dense, dense.t(), wide[:, 1::2]])


@dataclasses.dataclass
class Case:
    steps: list
    args: tuple
    program: torch.export.ExportedProgram

    def mistake(self, results):
        """What is wrong with the results of the lowered program, or None."""
        x, y = self.args
        for step, before, result in zip(self.steps, [x, *results], results):
            if remark := _mistake(step, before, y, result):
                return f"{step} {remark}"
        return None


def draw_program(rng, steps=STEPS, dtypes=DTYPES, largest_integer=2**62):
    while True:
        dtype, model = rng.choice(dtypes), Program(rng.choices(steps, k=rng.randint(2, 4)))
        args = draw_tensor(rng, dtype, largest_integer), draw_tensor(rng, dtype, largest_integer)
        try:
            model(*args)
            return Case(model.steps, args, torch.export.export(model, args))
        except (RuntimeError, TypeError):  # Eager does not take every step in every dtype.
            continue


def packet_name(node):
    return getattr(node.target, "__name__", "").partition(".")[0]


def draw_ops(rng, program):
    """A selection: Core ATen without most of the program's own ops, and without some others."""
    own, others = set(map(packet_name, program.graph.nodes)), rng.choice([0, 0.1, 0.2])
    salt, takes_numbers = rng.getrandbits(32), rng.random() < 0.8

    def is_legal(node):
        name = packet_name(node)
        if torch.Tag.core not in getattr(node.target, "tags", ()):
            return False
        if name in ("add", "sub", "mul", "div") and not (takes_numbers or isinstance(node.args[1], torch.fx.Node)):
            return False
        is_dropped = random.Random(f"{name}{salt}").random() < (0.7 if name in own else others)
        return name in ("_to_copy", "clone", "expand", "view") or not is_dropped

    return is_legal


def _mistake(step, x, y, result):
    expected = take_step(step, x, y)
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return f"gives {result.dtype} {list(result.shape)}, not {expected.dtype} {list(expected.shape)}"
    is_right = result == expected
    if expected.is_floating_point():
        limits, precise = torch.finfo(expected.dtype), (x.double(), y.to(x.dtype).double())
        rtol = max(4 * limits.eps, 1e-5)
        terms = take_step(SUMS[step], *precise).nan_to_num(0, 0) if step in SUMS else 0
        rounds = step in SMOOTH or step in SUMS
        for answer in [expected, take_step(step, *precise).to(expected.dtype)] if rounds else [expected]:
            error, allowed = (result.double() - answer).abs(), rtol * (answer.double().abs() + terms) + limits.tiny
            is_right |= (
                (result == answer) | (result.isnan() & answer.isnan()) | (answer.isfinite() & (error <= allowed))
            )
    if is_right.all():
        return None
    at = tuple(is_right.logical_not().nonzero()[0].tolist())
    return f"gives {result[at]}, not {expected[at]}, at {at} of\nx = {x}\ny = {y}"
