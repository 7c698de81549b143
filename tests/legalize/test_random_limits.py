"""Random programs under a limit on rank, and with narrowed integers. REFUNC_EXAMPLES sets how many (a 30th of it)."""

import os
import random

import torch
import torch.nn.functional as F
from cases.limits import TO_32_BITS, assert_within, core, up_to_rank
from legalize.random_programs import STEPS, draw_ops, draw_program
from oracle import aten, long_strides, module
from torch.export import Dim

from refunc import RefuncError
from refunc.passes import Legalize

EXAMPLES, SEED = int(os.environ.get("REFUNC_EXAMPLES", "300")) // 30, int(os.environ.get("REFUNC_SEED", "0"))
# `a` and `b` are dimensions, `order` is a permutation and `some` a few dimensions. Every value stays a small integer.
WIDE_STEPS = """
    x.permute(order); x.permute(order); x.permute(order).contiguous(); x.transpose(a, b); x.movedim(a, b)
    x.unsqueeze(a)
    x.flatten(a, -1); x.flatten(0, a); x.unflatten(a, (2, -1)); x.unsqueeze(a).expand(*x.shape[:a], 2, *x.shape[a:])
    x + x.amax(some, True); x.amin(a, True) - x.sum(some, True); x.sum(some); x.amax(a); x.any(a) * 1; x.argmax(a, True)
    x.unsqueeze(a) * x.unsqueeze(b).sign(); torch.where(x.sum(a, True) > 0, x, x.amin(some, True)); x.relu(); x * 2
    x.narrow(a, 1, 1); x.select(a, -1); x[..., ::2]; x[:, 1:]; x.unbind(a)[1]; x.chunk(2, a)[1]; x.split(1, a)[0]
    torch.cat([x, -x], a); torch.stack([x, x + 1], a); x.flip(some); x.roll(1, a); x.cumsum(a); x.sort(a)[0]; x.tril()
    x.topk(1, a)[0]; x.max(a)[0]; F.pad(x, (1, 0, 0, 0, 0, 1), value=3); F.pad(x, (1, -1)); x.repeat_interleave(2, a)
    x.repeat(*[1] * (x.dim() - 1), 2); x.index_select(a, torch.tensor([1, 0, 1])); x.gather(a, (x > 0).long())
    x.scatter(a, (x.narrow(a, 0, 1) > 0).long(), x); x[:, [1, 0]]; x @ x.mT.sign(); x @ x.sum(a, True).sign().mT
    x + torch.ones(x.shape); x - torch.zeros_like(x); F.pixel_shuffle(x, 2); x.diagonal(0, a, b); x.unfold(a, 2, 1)
    x.clone().index_fill_(a, torch.tensor([0]), 5); (x.softmax(a) * 0).round() + x; x.to(torch.int32); x.float()
"""
WIDE_STEPS = [step.strip() for line in WIDE_STEPS.strip().splitlines() for step in line.split(";")]


def run_steps(steps, x):
    for step, names in steps:
        x = eval(step, {"torch": torch, "F": F}, {"x": x, **names})
    return x


def draw_wide_steps(rng, x, rank):
    """From a matrix to five or more dimensions, and back to `rank`."""
    steps = [(f"x.view(-1, {rng.choice(['2, 3, 2, 2', '2, 2, 1, 3, 2', '3, 4, 2', '2, 2, 2, 3'])})", {})]
    for _ in range(rng.randint(2, 5)):
        dims = range(max(1, run_steps(steps, x).dim()))
        names = {"a": rng.choice(dims), "b": rng.choice(dims), "order": rng.sample(dims, len(dims))}
        step = rng.choice(WIDE_STEPS), {**names, "some": rng.sample(dims, rng.randint(1, (len(dims) + 1) // 2))}
        try:
            steps += [step] * (0 < run_steps([*steps, step], x).numel() < 20000)
        except (RuntimeError, IndexError):
            continue
    return [*steps, (f"x.flatten({rank - 1}) if x.dim() > {rank} else x", {})]


def check_wide_program(seed):
    """Whether it was lowered."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank, for_runtime, narrow = rng.choice([2, 3, 3, 4, 4, 5]), rng.random() < 0.6, rng.choice([{}, {}, TO_32_BITS])
    dtype = rng.choice([torch.float32, torch.float32, torch.int64])
    inputs = [torch.randint(-4, 5, (rows, 24)).to(dtype) for rows in (4, 6)]
    steps, is_dynamic = draw_wide_steps(rng, inputs[0], rank), rng.random() < 0.25
    model = module(lambda self, x: run_steps(steps, x))
    program = torch.export.export(model, (inputs[0],), dynamic_shapes=({0: Dim.AUTO},) if is_dynamic else None)
    only = rng.choice([None, None, None, {aten.permute, aten.sum, aten.mul, aten.cat, aten.amax}])
    selects = up_to_rank(rank, draw_ops(rng, program) if rng.random() < 0.3 else core, only)
    try:
        result = Legalize(selects, for_runtime=for_runtime, narrow=narrow)(program).graph_module
    except RefuncError:
        return False
    assert_within(result, selects, narrow)
    for x in inputs:
        try:
            program.module()(x)
        except (AssertionError, RuntimeError):  # It is static, or export has fixed the size.
            continue
        found, wanted = result.module()(x), model(x)
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
        is_dense = wanted.clone().stride() == wanted.stride()  # A copy cannot have the gaps or overlaps of a view.
        assert for_runtime or narrow or not is_dense or long_strides(found) == long_strides(program.module()(x))
    return True


def check_narrowed_program(seed):
    """The inputs are small enough for every step to fit int32, unless eager shows otherwise."""
    rng = random.Random(seed)
    case = draw_program(rng, STEPS, (torch.int64, torch.int64, torch.float32, torch.bool), rng.choice([9, 200, 2**30]))
    selects = draw_ops(rng, case.program)
    try:
        result = Legalize(selects, for_runtime=rng.random() < 0.5, narrow=TO_32_BITS)(case.program).graph_module
    except RefuncError:
        return False
    assert_within(result, selects, TO_32_BITS)
    wanted = case.program.module()(*case.args)
    integers = [value for value in wanted if value.dtype is torch.int64]
    steps = zip(case.steps[1:], wanted)  # Each takes `y` in the dtype of the result before it.
    integers += [case.args[1].long() for step, before in steps if "y" in step and before.dtype is torch.int64]
    if all(value.double().abs().max() < 2**31 for value in integers):
        assert case.mistake(result.module()(*case.args)) is None
    return True


def count_lowered(check):
    lowered = 0
    for seed in range(SEED, SEED + EXAMPLES):
        try:
            lowered += check(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    return lowered


def test_a_random_chain_of_high_rank_equals_eager_or_is_refused():
    assert count_lowered(check_wide_program) >= 0.6 * EXAMPLES


def test_a_random_program_in_32_bits_equals_eager_or_is_refused():
    assert count_lowered(check_narrowed_program) >= 0.3 * EXAMPLES


def test_a_rule_takes_no_view_of_a_result_whose_real_strides_differ_from_its_fake_ones():
    model = module(lambda self, x, y: F.max_pool2d((x // y % 5)[None], 3, 1, 1, return_indices=True))
    args = torch.arange(16.0).view(4, 4).t(), torch.arange(1.0, 33).view(4, 8)[:, ::2] / 8
    pools = (aten.max_pool2d_with_indices.default,)
    legalize = Legalize(lambda node: core(node) and node.target not in pools, for_runtime=True)
    lowered = legalize(torch.export.export(model, args)).graph_module
    torch.testing.assert_close(lowered.module()(*args), model(*args))
    assert check_narrowed_program(264)
