"""What only shows in a lowered graph: sizes that change, large intermediates, and dtypes that are not there."""

import math

import pytest
import torch
import torch.nn.functional as F
from legalize.random_programs import packet_name
from oracle import module
from torch.export import Dim
from torch.utils import _pytree as pytree

from refunc import RefuncError
from refunc.passes import Legalize

GATHERS = "embedding gather index index_select"
SCATTERS = "index_put scatter scatter_add scatter_reduce"
STATISTICS = """native_layer_norm native_group_norm _native_batch_norm_legit _native_batch_norm_legit_no_training var
    _softmax _log_softmax avg_pool2d _adaptive_avg_pool2d"""


def without(names):
    return lambda node: torch.Tag.core in getattr(node.target, "tags", ()) and packet_name(node) not in names.split()


def only(names):
    return lambda node: packet_name(node) in names.split()


def lowered(function, args, ops, shapes=None, **options):
    model = module(lambda self, *args: function(*args))
    program = torch.export.export(model, args, dynamic_shapes=shapes and (shapes,))
    return Legalize(ops, **options)(program).graph_module


def tensors_of(program):
    values = pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes if node.op == "call_function"])
    return list(filter(torch.is_tensor, values))


def assert_close(found, expected, **tolerance):
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerance)


def spoiled(*shape):
    x = torch.randn(shape)
    x.view(-1)[::7] = torch.tensor([math.nan, math.inf, -math.inf]).repeat(x.numel())[: -(-x.numel() // 7)]
    return x


AT_EVERY_SIZE = {
    "pad to a length": (lambda x: F.pad(x, (0, 0, 0, 6 - x.size(0))), without("constant_pad_nd")),
    "pad in front": (lambda x: F.pad(x, (1, 0, 9 - x.size(0), 1), value=2), without("constant_pad_nd")),
    "sum": (lambda x: x.sum(0), only("mean mul constant_pad_nd")),
    "mean": (lambda x: x.mean(0), without("mean div")),
    "any": (lambda x: (x > 0).any(0), without("any sum")),
    "softmax": (lambda x: (x.softmax(0), x.log_softmax(0), x.logsumexp(0)), without(STATISTICS)),
    "variance": (lambda x: (x.var(0), x.std(0), x.norm(dim=0)), without(STATISTICS)),
    "scatter": (lambda x: x.new_ones(2, 3).scatter(0, (x > 0).long(), x * 0), without(SCATTERS)),
    "index_put": (lambda x: x.new_ones(2).index_put(((x[:, 0] > 0).long(),), x[:, 1] * 0), without(SCATTERS)),
    "roll": (lambda x: x.roll(2, 0), without("")),
    "gather": (lambda x: x[x[:, 0].argsort()], without(GATHERS)),
}


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize(("function", "ops"), AT_EVERY_SIZE.values(), ids=AT_EVERY_SIZE)
def test_a_dynamic_size_may_be_0_or_1_or_change_a_sign(function, ops):
    result = lowered(function, (torch.randn(4, 3),), ops, ({0: Dim("rows", max=20)},)).module()
    for size in (0, 1, 2, 6, 9, 20):
        assert_close(result(x := torch.randn(size, 3)), function(x))


def test_an_adaptive_pool_of_a_dynamic_size():
    def pool(x):
        return F.adaptive_avg_pool2d(x, (3, 1))

    result = lowered(pool, (torch.randn(2, 6, 4),), without(STATISTICS), ({1: Dim.DYNAMIC},)).module()
    for size in (1, 2, 3, 7, 12):
        assert_close(result(x := torch.randn(2, size, 4)), pool(x))


TABLE, PLACES = spoiled(96, 8), torch.randint(96, (128,))
STAYING_SMALL = {
    "embedding": (F.embedding, (PLACES, TABLE), GATHERS),
    "gather": (lambda x, index: x.gather(0, index.view(16, 8)), (TABLE, PLACES), GATHERS),
    "index": (lambda x, index: x[index - 50], (TABLE, PLACES), f"{GATHERS} where"),
    "take": (torch.take, (TABLE, PLACES * 8), GATHERS),
    "index_add": (lambda x, index: x.index_add(0, index[:96], x), (TABLE, PLACES), SCATTERS),
    "scatter_add": (lambda x, index: x.scatter_add(0, index.view(16, 8), x), (TABLE, PLACES), SCATTERS),
    "isin": (torch.isin, (TABLE, TABLE[:9]), "sort"),
    "sort": (lambda x: x[:, :2].sort(dim=0, stable=True), (TABLE[:40],), "sort topk"),
    "topk": (lambda x: x.topk(3, 0, largest=False)[0], (TABLE,), "sort topk"),
    "mm": (lambda x: x.t() @ x, (TABLE.nan_to_num(1, 1, 1),), "mm bmm addmm"),
    "even adaptive pool": (lambda x: F.adaptive_avg_pool1d(x.t(), 32), (TABLE,), f"{STATISTICS} adaptive_avg_pool1d"),
    "uneven adaptive pool": (lambda x: F.adaptive_avg_pool2d(x[None], (37, 20)), (TABLE,), STATISTICS),
    "average pool": (lambda x: F.avg_pool2d(x[None], 5, 1, 2), (TABLE,), STATISTICS),
    "max pool": (lambda x: F.max_pool2d(x[None], 3, 1, 1, return_indices=True), (TABLE,), "max_pool2d_with_indices"),
    "convolution": (F.conv2d, (torch.randn(1, 4, 16, 16), torch.randn(4, 4, 3, 3)), "convolution"),
}


@pytest.mark.parametrize(("function", "args", "lacking"), STAYING_SMALL.values(), ids=STAYING_SMALL)
def test_no_intermediate_is_over_four_times_the_largest_operand(function, args, lacking):
    result, expected = lowered(function, args, without(lacking)), function(*args)
    assert_close(result.module()(*args), expected, rtol=1e-4, atol=1e-4)
    largest = max(tensor.numel() for tensor in pytree.tree_leaves((args, expected)))
    assert max(tensor.numel() for tensor in tensors_of(result)) <= 4 * largest


@pytest.mark.parametrize("lacking", ["where", f"where {GATHERS}"])
def test_what_is_not_chosen_leaves_no_trace(lacking):
    def function(x):
        return torch.where(x > 0, x, 1.0), x.masked_fill(x.isnan(), -math.inf)

    x = spoiled(5, 6)
    assert_close(lowered(function, (x,), without(lacking)).module()(x), function(x), rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "has_floats"), [(torch.int64, True), (torch.int8, True), (torch.int32, False)])
def test_integers_are_divided_without_integer_division(dtype, has_floats):
    def function(x, y):
        return (x // 7, x % 10, x.fmod(3), *([x // y, x.div(y, rounding_mode="trunc"), x % -9] if has_floats else []))

    def ops(node):
        takes_dtype = has_floats or not node.meta["val"].is_floating_point()
        return without("div remainder fmod")(node) and takes_dtype

    limits = torch.iinfo(dtype)
    x, y = (
        torch.randint(limits.min, limits.max, (4000,), dtype=dtype) >> torch.randint(limits.bits, (4000,), dtype=dtype)
        for _ in "xy"
    )
    x[:4], y[:4] = torch.tensor([limits.min, limits.max] * 2), torch.tensor([limits.min, 1, limits.max, limits.min])
    y[(y == 0) | (y == -1)] = 2
    assert_close(lowered(function, (x, y), ops).module()(x, y), function(x, y))


@pytest.mark.parametrize("number", [41, 47, -55, 3.5])
def test_a_whole_quotient_stays_whole_without_div(number):
    x = torch.arange(-3000.0, 3000) * number
    assert torch.equal(lowered(lambda x: x / number, (x,), only("mul add")).module()(x), x / number)


ONLY_ON_REQUEST = {
    "where as products": (lambda x: x.where(x > 0, x * 2), only("gt mul add sub _to_copy full")),
    "lookup as one product": (lambda x: x.index_select(0, (x > 0).long()), only("gt eq mm arange view _to_copy")),
    "std as a root": (torch.std, only("var sqrt")),
}


@pytest.mark.parametrize(("function", "ops"), ONLY_ON_REQUEST.values(), ids=ONLY_ON_REQUEST)
def test_few_ops_do_on_request(function, ops):
    x = torch.randn(6)
    assert_close(lowered(function, (x,), ops, for_runtime=True, approximate=True).module()(x), function(x))


def test_bits_are_not_read_through_a_wider_dtype():
    def ops(node):
        return without("")(node) or (packet_name(node) == "view" and node.meta["val"].dtype is torch.float32)

    with pytest.raises(RefuncError, match=r"aten\.view\.dtype"):
        lowered(lambda x: x.view(torch.bfloat16), (torch.ones(4).half(),), ops)


KEEPING_GRADIENTS = {
    "statistics": (lambda x: sum(part.sum() for part in torch.native_layer_norm(x, [3], None, None, 1e-5)), STATISTICS),
    "padding row": (lambda x: F.embedding(torch.tensor([0, 1, 1]), x, padding_idx=1), "embedding"),
    "masked row": (lambda x: F.scaled_dot_product_attention(x, x, x, torch.tensor([[True], [False]])), ""),
}


@pytest.mark.parametrize(("function", "lacking"), KEEPING_GRADIENTS.values(), ids=KEEPING_GRADIENTS)
def test_what_has_no_gradient_in_eager_gets_none(function, lacking):
    x = torch.randn(2, 3, requires_grad=True)
    result = lowered(function, (x,), lambda node: without(lacking)(node) or packet_name(node) == "detach").module()
    assert_close(*(torch.autograd.grad(call(x).sum(), x) for call in (result, function)), rtol=1e-4, atol=1e-4)


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def layer_norm(x):
    centered = x - x.mean(1, keepdim=True)
    return centered / torch.sqrt((centered * centered).mean(1, keepdim=True) + 1e-12)


IN_HALF = {
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:], eps=1e-12),
    "group_norm": lambda x: F.group_norm(x, 2),
    "instance_norm": F.instance_norm,
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:]),
    "vector_norm": lambda x: torch.linalg.vector_norm(x / 400, dim=(1, 2, 3)),
    "std": lambda x: x.std((1, 3)) / x.abs().amax().clamp(min=1e-3),
    "var": lambda x: (x / 40).var((1, 2, 3)).sqrt() / 100,
    "mean": lambda x: x.abs().mean() / x.abs().amax().clamp(min=1e-3),
    "softmax": lambda x: (x * 0).flatten(1).softmax(1) * 20000,
    "log_softmax": lambda x: (x / 9000).flatten(1).log_softmax(1),
    "avg_pool": lambda x: F.avg_pool2d(x.abs(), 7) / 1000,
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x.abs(), (3, 1)) / 1000,
    "interpolate": lambda x: F.interpolate(x[..., :9, :9].abs(), scale_factor=1.5, mode="bilinear") / 1000,
    "attention": lambda x: F.scaled_dot_product_attention(x / 9000, x / 9000, x / 1000, is_causal=True),
    "mse_loss": lambda x: F.mse_loss(x / 40, x.flip(0) / 40) / 1000,
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.flip(0)),
    "spelled mean of squares": lambda x: (x / 40).square().mean((1, 2)) / 1000,
    "spelled rms_norm": rms_norm,
    "spelled layer_norm": lambda x: layer_norm(x.flatten(2).mT),
    "spelled variance": lambda x: (x.var(-1) + 1).sqrt() / 1000,
    "spelled length": lambda x: x / x.square().sum(1, keepdim=True).clamp(min=1e-6).sqrt(),
}


@pytest.mark.parametrize("function", IN_HALF.values(), ids=IN_HALF)
def test_float16_does_not_overflow_where_the_result_fits(function):
    x = torch.randn(2, 8, 96, 96)
    ops = without(f"{STATISTICS} mean upsample_bilinear2d")
    result = lowered(function, (x,), ops, for_runtime=True, narrow={torch.float32: torch.float16}).module()
    for values in (x * 5000, x * 300 + 1000, x, x * 0):
        values = values.half().float()
        assert_close(result(values), function(values), rtol=2e-2, atol=2e-2)
