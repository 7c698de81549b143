"""`narrow=`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from cases.accelerator import ACCELERATOR
from cases.functions import exported
from cases.limits import TO_32_BITS, TO_HALF, assert_within, core
from oracle import aten, calls, module, ops, reloaded, trace
from torch import nn
from torch.export import Dim

import refunc
from refunc.passes import Legalize, Pipeline, Simplify

LARGEST = torch.iinfo(torch.int64).max


def narrowed(graph, narrow=TO_32_BITS, selects=core, **options):
    result = Legalize(selects, narrow=narrow, **{"for_runtime": True, **options})(graph).graph_module
    assert_within(result, selects, narrow)
    return result


INDEXED = {
    "gather": lambda x, i: x.gather(1, i),
    "index": lambda x, i: x[i, -i],
    "index_copy": lambda x, i: x.index_copy(0, torch.arange(3).flip(0), x[i[0]]),
    "scatter_add": lambda x, i: x.scatter_add(0, i, x),
    "one_hot": lambda x, i: F.one_hot(i, 3),
    "cross_entropy": lambda x, i: F.cross_entropy(x, i[0]),
    "argmax": lambda x, i: (x.argmax(1), i.argmin()),
    "topk": lambda x, i: x.topk(2),
    "sort": lambda x, i: i.sort(stable=True),
    "max_pool": lambda x, i: F.max_pool2d(x[None], 2, 1, return_indices=True),
    "sums": lambda x, i: (i.sum(), (x > 0).sum(1), i.cumsum(1), (x > 0).cumsum(0), i.prod(0)),
    "quotients": lambda x, i: (i / 2, i // 2, i.double().mean(), x.long()),
    "upsample": lambda x, i: F.interpolate(x[None, None], scale_factor=1.5),
    "passed through": lambda x, i: (i, i.t(), i.int()),
}


@pytest.mark.parametrize("fn", INDEXED.values(), ids=INDEXED)
def test_ops_that_take_or_give_int64(fn):
    args = torch.randn(3, 3), torch.randint(3, (3, 3))
    torch.testing.assert_close(narrowed(exported(fn, *args)).module()(*args), fn(*args))


@pytest.mark.parametrize("selects", [core, ACCELERATOR], ids=["core", "no clone"])
@pytest.mark.parametrize("for_runtime", [False, True])
def test_an_expanded_index_is_copied(selects, for_runtime):
    """Before torch 2.16, the kernels misread one in int32."""

    def fn(x, rows):
        index = rows[:, None].expand(4, 16)
        return x.gather(0, index), x.scatter_add(0, index, x), x.gather(0, index.contiguous())

    args = torch.randn(4, 16), torch.tensor([3, 3, 0, 1])
    result = narrowed(exported(fn, *args), selects=selects, for_runtime=for_runtime)
    for program in (result, Simplify(selects)(result).graph_module):
        torch.testing.assert_close(program.module()(*args), fn(*args))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4, dtype=torch.float64), nn.Linear(4, 9, dtype=torch.float64)
        self.head.weight = self.embed.weight
        self.register_buffer("seen", torch.zeros(9, dtype=torch.int64))
        self.register_buffer("last", torch.zeros(2, dtype=torch.int32), persistent=False)
        self.register_buffer("step", torch.zeros(2, dtype=torch.int64))
        self.offset = torch.tensor([1, 2])

    def forward(self, tokens, total):
        self.last.copy_(self.step)
        self.step += self.offset
        self.seen.index_add_(0, tokens, self.last.long())
        total += tokens.sum()
        return self.head(self.embed(tokens)), self.seen.clone(), self.step * 1


@torch.no_grad()
def test_weights_and_state_are_narrowed_and_the_callers_stay():
    model, tokens, totals = Counter(), torch.tensor([3, 5]), [torch.zeros((), dtype=torch.int64) for _ in range(2)]
    program = torch.export.export(copy.deepcopy(model), (tokens, totals[0].clone()))
    result = narrowed(program)
    assert {tensor.dtype for tensor in (result.state_dict | result.constants).values()} == {torch.int32, torch.float32}
    assert result.state_dict["head.weight"] is result.state_dict["embed.weight"]
    assert program.state_dict["seen"].dtype is torch.int64
    assert not Legalize(core, for_runtime=True, narrow=TO_32_BITS)(result).modified
    run = reloaded(result).module()
    for _ in range(3):
        torch.testing.assert_close(run(tokens, totals[0]), model(tokens, totals[1]), rtol=1e-5, atol=1e-5)
    assert totals[0] == totals[1] == 24


@torch.no_grad()
def test_a_graph_module_gets_attributes_of_its_own():
    model, tokens, totals = Counter(), torch.tensor([3, 5]), [torch.zeros((), dtype=torch.int64) for _ in range(2)]
    given = torch.export.export(copy.deepcopy(model), (tokens, totals[0].clone())).module(check_guards=False)
    result = narrowed(given)
    assert result.head.weight.dtype is torch.float32 and given.head.weight.dtype is torch.float64
    for _ in range(3):
        torch.testing.assert_close(result(tokens, totals[0]), model(tokens, totals[1]), rtol=1e-5, atol=1e-5)
    assert totals[0] == totals[1] and not given.seen.any()


def test_a_view_of_a_written_input_cannot_be_narrowed():
    with pytest.raises(refunc.RefuncError, match="returns a view of it"):
        narrowed(trace(lambda x: x.add_(1)[0], torch.arange(3)))


def test_branches_loops_and_regions():
    def fn(x):
        with torch.no_grad():
            x = x * 2
        _, y = torch.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y + y.argmax()), (torch.tensor(0), x))
        return torch.cond(y.sum() > 0, lambda y: y.int().long(), lambda y: y.double().neg().long(), (y,))

    result = narrowed(exported(fn, torch.arange(3)), selects=lambda node: core(node) and "grad" not in str(node.target))
    for x in (torch.arange(3), -torch.arange(3)):
        torch.testing.assert_close(result.module()(x), fn(x))


def test_a_rule_may_widen_an_expanded_index_on_a_backend_without_clone():
    def fn(gradient, index):
        return aten.embedding_dense_backward(gradient, index.expand(2, 3), 2, -1, False)

    args = torch.randn(2, 3, 4), torch.tensor([[0, 1, 0]])
    result = narrowed(exported(fn, *args), selects=ACCELERATOR)
    torch.testing.assert_close(ACCELERATOR.run(result, *args), [fn(*args)])


def test_a_region_under_autocast():
    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            y = x @ x
        return y + x

    result = narrowed(exported(fn, x := torch.randn(3, 3)), TO_HALF)
    torch.testing.assert_close(result.module()(x), fn(x), rtol=3e-2, atol=3e-2)


def test_gradients_reach_the_inputs_and_the_narrow_weights():
    model, x = nn.Linear(3, 2).double(), torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    result = narrowed(torch.export.export(model, (x,)), for_runtime=False).module()
    found, wanted = (torch.autograd.grad(run(x).square().sum(), (x, run.weight)) for run in (result, model))
    torch.testing.assert_close(found, wanted, check_dtype=False, rtol=1e-5, atol=1e-5)


def test_sentinels_of_integers_keep_their_meaning():
    def fn(x):
        return x[1:].masked_fill(x[1:] < 0, LARGEST).amin(), x.clamp(-(2**40), 2**40)

    result = narrowed(exported(fn, x := torch.tensor([1, -2, 7, 5])))
    torch.testing.assert_close(result.module()(x), fn(x))
    assert all(abs(n) <= 2**31 for node in calls(result) for n in node.args if isinstance(n, int))


@pytest.mark.parametrize(
    "masked",
    [
        lambda self, x: x.masked_fill(self.hidden, torch.finfo(torch.float32).min),
        lambda self, x: x.where(~self.hidden, -1e9),
        lambda self, x: x + self.hidden * torch.finfo(torch.float32).min,
        lambda self, x: x + self.mask,
    ],
)
def test_a_mask_stays_finite_in_half_precision(masked):
    hidden = torch.tensor([[False, True], [True, True]])
    state = {"hidden": hidden, "mask": hidden * torch.finfo(torch.float32).min}
    model, x = module(lambda self, x: masked(self, x).softmax(1), state), torch.randn(2, 2)
    result = Pipeline([Legalize(core, for_runtime=True, narrow=TO_HALF)], (x,))(torch.export.export(model, (x,)))
    assert result.graph_module.module()(x).tolist() == [[1, 0], [0.5, 0.5]]


def test_an_integer_from_an_infinity_that_is_not_selected_need_not_fit():
    def bucketed(x):
        distance = torch.arange(4)
        return x + distance.where(distance < 2, 8 + distance.log().long())

    x = torch.arange(4)
    torch.testing.assert_close(narrowed(exported(bucketed, x)).module()(x), bucketed(x))


def test_an_epsilon_does_not_become_zero():
    x = torch.tensor([[0.0, 0.0], [3.0, -1.0]])
    fn = lambda x: x / x.abs().amax(1, True).clamp(min=1e-12) + x / (x.abs() + 1e-12)  # noqa: E731
    torch.testing.assert_close(narrowed(exported(fn, x), TO_HALF).module()(x), fn(x), rtol=1e-3, atol=0)


@pytest.mark.parametrize("layer", [nn.SiLU(), nn.Hardswish(), nn.BatchNorm1d(4).eval(), nn.Linear(4, 4), nn.GELU()])
def test_a_decomposition_that_widens_is_taken_in_half(layer):
    selects = lambda node: core(node) and not any(name in str(node.target) for name in ("norm", "addmm", "gelu"))  # noqa: E731
    program = torch.export.export(layer, (x := torch.randn(3, 4) * 3,))
    torch.testing.assert_close(narrowed(program, TO_HALF, selects).module()(x), layer(x), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    "layer", [nn.Softplus(), nn.Softplus(0.3), nn.Hardswish(), nn.Mish(), nn.SiLU(), nn.LogSigmoid()]
)
def test_an_activation_is_right_for_every_half(layer):
    x = torch.arange(-(2**15), 2**15).short().view(torch.half).float()
    result = narrowed(torch.export.export(layer, (x,)), TO_HALF)
    torch.testing.assert_close(result.module()(x), layer(x), rtol=1e-2, atol=1e-3, equal_nan=True)


def test_the_callers_decomposition_is_narrowed_too():
    table = {aten.silu.default: lambda x: (x.float() * torch.sigmoid(x.float())).to(x.dtype)}
    result = Legalize([aten.mul, aten.sigmoid], table, narrow=TO_HALF)(exported(F.silu, torch.randn(3))).graph_module
    assert ops(result) == ["_to_copy", "sigmoid", "mul", "_to_copy"]


@pytest.mark.parametrize(
    ("forward", "narrow", "said"),
    [
        (lambda self, x: x + 2**31, TO_32_BITS, "number 2147483648 does not fit torch.int32"),
        (lambda self, x: x << 32 >> 32, TO_32_BITS, "4294967296 does not fit"),
        (lambda self, x: x & LARGEST, TO_32_BITS, "does not fit torch.int32"),
        (lambda self, x: x + torch.tensor([1, 2**40, 3]), TO_32_BITS, "1099511627776"),
        (lambda self, x: x + torch.arange(3) * 2**30, TO_32_BITS, "2147483648 does not fit"),
        (lambda self, x: x + (torch.arange(2**17) * 2**15)[:3], TO_32_BITS, "4294934528, does not fit"),
        (lambda self, x: x + torch.full((3,), 2000).cumprod(0) % 7, TO_32_BITS, "8000000000 does not fit"),
        (lambda self, x: x + torch.cat([torch.full((3,), 2**30)] * 2).sum() // 8, TO_32_BITS, "6442450944"),
        (lambda self, x: x + (self.large * 1e4).long() % 7, TO_32_BITS, "-10000000000 does not fit"),
        (lambda self, x: x.where(x > 1, LARGEST)[None], TO_32_BITS, "reaches an output"),
        (lambda self, x: torch.tensor([1, LARGEST])[x % 2], TO_32_BITS, "reaches an output"),
        (lambda self, x: x.where(x > 1, LARGEST) // 2**30, TO_32_BITS, "computes with it"),
        (lambda self, x: x.float().masked_fill(x > 1, -1e9), TO_HALF, "reaches an output"),
        (lambda self, x: x + self.large, TO_HALF, "`large`"),
        (lambda self, x: x.view(torch.int32), TO_32_BITS, "reads the bits"),
        (lambda self, x: x.nonzero(), TO_32_BITS, "aten.nonzero.default needs torch.int64"),
        (lambda self, x: F.avg_pool2d(x[None, None], (1, 3)), TO_32_BITS, "avg_pool2d.default needs torch.int64"),
        (lambda self, x: x + 1e5, TO_HALF, "100000.0 does not fit torch.float16"),
        (lambda self, x: x + torch.arange(70000).float().mean(), TO_HALF, "69999, does not fit torch.float16"),
        (lambda self, x: x + 1, {torch.int64: torch.int8}, "the example for `x`"),
    ],
)
def test_what_does_not_fit_is_refused(forward, narrow, said):
    program = torch.export.export(module(forward, {"large": torch.tensor(-1e6)}), (torch.tensor([1, 2, 300]),))
    with pytest.raises(refunc.RefuncError, match=said):
        narrowed(program, narrow)


def test_a_dynamic_size_is_checked_unless_its_range_fits():
    def fn(x):
        return torch.arange(x.size(0)) * 2 + x

    def at_most(size):
        program = exported(fn, torch.ones(5, dtype=torch.int64), dynamic_shapes=(({0: Dim("n", max=size)},),))
        return narrowed(program, {torch.int64: torch.int8})

    x = torch.zeros(100, dtype=torch.int64)
    assert torch.equal(at_most(1000).module()(x[:60]), fn(x[:60])) and "127" not in str(at_most(60).module().code)
    with pytest.raises((AssertionError, RuntimeError), match="127"):
        at_most(1000).module()(x)


@pytest.mark.parametrize("narrow", [[torch.int64], {torch.int32: torch.int64}, {torch.int64: torch.float32}, {"a": 1}])
def test_a_bad_narrow(narrow):
    with pytest.raises(refunc.RefuncError, match="narrow"):
        Legalize(core, narrow=narrow)


def test_a_chain_of_dtypes_ends_in_the_narrowest():
    x = torch.randn(3, dtype=torch.float64)
    result = narrowed(exported(lambda x: x.sin().float().cos(), x), TO_32_BITS | TO_HALF)
    assert ops(result) == ["_to_copy", "sin", "cos", "_to_copy"] and result.module()(x).dtype is torch.float32
