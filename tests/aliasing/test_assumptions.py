"""A call that breaks what the aliasing rested on gets eager's answer or an error, and others pay nothing."""

import pytest
import torch
from oracle import assert_same_call, module, ops, reloaded
from torch.export import Dim

import refunc

CHECKS = {"_assert_scalar", "_assert_async"}
ROWS = {0: Dim("rows", min=1)}


def lowered(function, *args, shapes=None):
    model = module(lambda self, *args: function(*args))
    return refunc.functionalize(torch.export.export(model, args, dynamic_shapes=shapes and (shapes,)))


def channels_last(x):
    return x.to(memory_format=torch.channels_last)


def write_to_the_result(x):
    y = x * 2
    return y.flatten(1).relu_().sum() + y.sum(1)


def write_to_the_argument(x):
    y = x * 2
    flat = y.reshape(-1)
    y.relu_()
    return flat * 1


def write_by_address(x):
    y = x * 2
    y.as_strided((2, 2), (1, 2)).zero_()
    return y


@pytest.mark.parametrize("program", [write_to_the_result, write_to_the_argument, write_by_address])
@pytest.mark.parametrize("traced", [torch.clone, channels_last])
def test_other_strides_raise_where_aliasing_rests_on_them(program, traced):
    x = torch.randn(2, 3, 4, 4)
    result = lowered(program, traced(x))
    for variant in (result, reloaded(result), refunc.run_decompositions(result)):
        assert_same_call(program, variant.module(), (traced(x),))
        with pytest.raises(RuntimeError, match="must have strides like"):
            variant.module()(channels_last(x) if traced is torch.clone else x)


def test_check_of_dynamic_strides_survives_lowering_and_lets_torch_trace_the_result():
    x = torch.randn(2, 3, 4, 4)
    result = lowered(write_to_the_result, x, shapes=({0: Dim.AUTO, 3: Dim.AUTO},))
    for variant in (refunc.run_decompositions(result), reloaded(result)):
        assert_same_call(write_to_the_result, variant.module(), (torch.randn(1, 3, 4, 6),))
        with pytest.raises(RuntimeError, match="must have strides like"):
            variant.module()(channels_last(x))
    assert_same_call(write_to_the_result, result.run_decompositions().module(), (x,))


def test_a_stride_of_a_short_dimension_is_not_checked():
    result = lowered(write_to_the_result, torch.randn(1, 3, 4)).module()
    assert_same_call(write_to_the_result, result, (torch.randn(3, 4, 1).permute(2, 0, 1),))


@pytest.mark.parametrize(
    "program",
    [
        lambda x: (x * 2).flatten(1).relu_(),
        lambda x: (x * 2).relu_().flatten(1),
        lambda x: write_to_the_result(torch.ones(2, 3, 4, 4)) + x.sum(),
    ],
    ids=["argument is not read again", "write comes first", "strides do not follow an input"],
)
def test_no_check_where_the_choice_cannot_show(program):
    x = torch.randn(2, 3, 4, 4)
    result = lowered(program, x)
    assert not CHECKS & set(ops(result))
    torch.testing.assert_close(result.module()(channels_last(x)), program(channels_last(x)))


def test_staging_copy_keeps_its_layout():
    def program(x):
        return torch.zeros(2, 3, 4, 4).copy_(x * 2).view(2, -1)

    x = torch.randn(2, 3, 4, 4)
    assert_same_call(program, lowered(program, x).module(), (channels_last(x),))


def write_to_a_copy(x):
    y = x * 1
    y[:, :2].contiguous().add_(1)
    return y


def write_beside_two_copies(x):
    last = x.t().contiguous().t().reshape(-1)
    x.mul_(2)
    return last + 1


@pytest.mark.parametrize("program", [write_to_a_copy, write_beside_two_copies, lambda x: x.t().flatten().neg_() * 2])
def test_copy_that_is_a_view_at_size_one(program):
    result = lowered(program, torch.randn(4, 3), shapes=(ROWS,))
    for variant in (result, reloaded(result)):
        for rows in (1, 2, 5):
            assert_same_call(program, variant.module(), (torch.randn(rows, 3),))


@pytest.mark.parametrize("written", ["the result", "the argument"])
def test_reshape_that_is_a_view_at_size_one_keeps_the_strides_of_that_view(written):
    def program(x):
        y = x * 2
        pairs = y.mT.reshape(-1, 2)
        target = pairs if written == "the result" else y
        target.masked_fill_(target > 0, 0)
        return pairs, pairs + 1

    result = lowered(program, torch.randn(8, 2, 4), shapes=({0: Dim.AUTO},)).module()
    for rows in (1, 3):
        x = torch.randn(rows, 2, 4)
        torch.testing.assert_close(result(x), program(x), check_stride=True)


@pytest.mark.parametrize("between", [lambda t: t, torch.sin])
def test_view_that_is_a_copy_at_size_one_is_checked(between):
    def program(x):
        rows = between(x.mT.reshape(-1, 2))
        rows.flatten().zero_()
        return rows.sum()

    result = lowered(program, torch.randn(8, 2, 4), shapes=({0: Dim.AUTO},)).module()
    assert_same_call(program, result, (torch.randn(3, 2, 4),))
    with pytest.raises(RuntimeError, match="at these sizes reshape is a view"):
        result(torch.randn(1, 2, 4))


def test_size_one_is_checked_where_no_form_is_right_for_both():
    def program(x):
        y = x[0] * 1
        y.expand(x.shape).contiguous().add_(1)
        return y

    result = lowered(program, torch.randn(4, 3), shapes=(ROWS,)).module()
    assert_same_call(program, result, (torch.randn(2, 3),))
    with pytest.raises(RuntimeError, match="is a view"):
        result(torch.randn(1, 3))


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t.narrow(-1, 1, 2), lambda t: t.select(-1, 0), lambda t: t.unsqueeze(1)[0]]
)
def test_squeeze_of_a_dynamic_size(rows, view):
    def program(x):
        y = x * 1
        return view(y.squeeze(0)).mul_(2), y

    result = lowered(program, torch.randn(4, 3), shapes=(ROWS,))
    assert_same_call(program, result.module(), (torch.randn(rows, 3),))


def reads_beside_a_squeeze(x):
    y = x * 1
    y.unsqueeze(0).squeeze().add_(1)
    return y[-1] * 1


def writes_twice_below_a_squeeze(x):
    squeezed = x.squeeze(0)
    squeezed[:2].add_(1)
    squeezed[1:].mul_(2)
    return squeezed


@pytest.mark.parametrize("program", [reads_beside_a_squeeze, writes_twice_below_a_squeeze])
@pytest.mark.parametrize("rows", [1, 5])
def test_the_rank_after_a_squeeze_is_not_taken_from_the_example(program, rows):
    result = lowered(program, torch.randn(2, 3, 4).permute(2, 1, 0), shapes=(ROWS,))
    x = torch.randn(2, 3, rows).permute(2, 1, 0)
    given, expected = x.clone(), x.clone()
    torch.testing.assert_close((result.module()(given), given), (program(expected), expected))


@pytest.mark.parametrize("view", [lambda y: y[:2].squeeze(), lambda y: y.squeeze(0).squeeze()])
def test_a_squeeze_of_a_view_that_is_shorter_at_size_one(view):
    def program(x):
        y = x.unsqueeze(1) * 1
        seen = view(y)
        y.add_(1)
        return seen * 2

    x = torch.randn(1, 3)
    torch.testing.assert_close(lowered(program, torch.randn(4, 3), shapes=({0: Dim.AUTO},)).module()(x), program(x))


@pytest.mark.parametrize("view", [lambda x: x[:2], torch.squeeze])
def test_lowering_checks_a_size_whose_traced_shape_it_spells_out(view):
    def spelled(x):
        return torch.ones(3).expand_as(view(x)) * 2

    def unspelled(x):
        return torch.nn.functional.silu(view(x)).flatten()[:1]

    def lower(program):
        return refunc.run_decompositions(lowered(program, torch.randn(4, 3), shapes=({0: Dim.AUTO},))).module()

    assert_same_call(spelled, lower(spelled), (torch.randn(5, 3),))
    with pytest.raises(AssertionError, match="!= 1"):
        lower(spelled)(torch.randn(1, 3))
    if view is torch.squeeze:
        assert_same_call(unspelled, lower(unspelled), (torch.randn(1, 3),))


def test_view_of_a_slice_that_clamps_at_size_one():
    def program(x):
        y = x * 1
        y[:2].reshape(-1, 2).t().cumsum_(0)
        return y

    result = lowered(program, torch.randn(8, 4), shapes=({0: Dim.AUTO},)).module()
    for rows in (1, 3):
        assert_same_call(program, result, (torch.randn(rows, 4),))


def test_dynamic_size_that_is_one_in_the_example():
    def program(x):
        y = x * 1
        y.unfold(-1, 1, 1)[x.size(0) - 5 : 4] = 3
        return y

    result = lowered(program, torch.randn(4, 8).t(), shapes=({0: Dim.AUTO},)).module()
    assert_same_call(program, result, (torch.randn(4, 5).t(),))


def test_aliased_inputs_are_the_same_part_at_every_size():
    def program(x, left):
        left.add_(1)
        return x * 1

    def args(width, start=0):
        x = torch.zeros(3, width)
        return x, x[:, start : start + 2]

    result = lowered(program, *args(4), shapes=({1: Dim("width", min=3)}, None)).module()
    assert_same_call(program, result, args(6), aliasing=False)
    with pytest.raises(RuntimeError, match="must overlap as they did"):
        result(*args(6, start=1))


def index(position, most):
    found = position.item()
    torch._check(found >= 0)
    torch._check(found <= most)
    return found


@pytest.mark.parametrize("call", [torch.Tensor.contiguous, torch.flatten, lambda t: t.reshape(2, 2, -1)])
@pytest.mark.parametrize("cut", [lambda y, n: y[:, : n + 1], lambda y, n: y[:, : n + 1].t(), lambda y, n: y[..., n:]])
def test_copy_that_is_a_view_for_some_data(call, cut):
    def program(x, position):
        y = x * 1
        call(cut(y, index(position, 2))).add_(1)
        return y

    result = lowered(program, torch.randn(4, 3), torch.tensor(1)).module()
    for position in range(3):
        assert_same_call(program, result, (torch.randn(4, 3), torch.tensor(position)))


def test_overlap_that_depends_on_an_index_is_checked():
    def program(x, position):
        y = x * 1
        y.narrow(0, index(position, 6), 2)[:, 0].add_(y[4:6, 0])
        return y

    x = torch.randn(8, 3)
    result = lowered(program, x, torch.tensor(0)).module()
    for position in (0, 2, 4, 6):
        assert_same_call(program, result, (x, torch.tensor(position)))
    with pytest.raises(RuntimeError, match="still has to read"):
        result(x, torch.tensor(5))


@pytest.mark.parametrize(
    "write",
    [lambda y, i: y.narrow(0, i, 2)[:, 0].add_(y[8:10, 0]), lambda y, i: y.t()[:, i].copy_(y.t()[:, 2])],
    ids=["out of reach", "equal or apart"],
)
def test_no_check_where_overlap_is_proved_harmless(write):
    def program(x, position):
        y = x * 1
        write(y, index(position, 3))
        return y

    result = lowered(program, torch.randn(12, 3), torch.tensor(0))
    assert "_assert_async" not in ops(result)
    for position in range(4):
        assert_same_call(program, result.module(), (torch.randn(12, 3), torch.tensor(position)))


def test_write_at_an_index_reaches_an_input_that_shares_the_storage():
    def program(cache, head, position):
        cache[index(position, 9)] = 5
        return head * 1

    def args(position):
        cache = torch.zeros(10)
        return cache, cache[:2], torch.tensor(position)

    result = lowered(program, *args(0)).module()
    for position in (1, 7):
        assert_same_call(program, result, args(position), aliasing=False)


def test_foreach_targets_that_meet_at_another_size():
    def program(x):
        y = x * 1
        torch._foreach_add_([y[:3], y[-3:]], 1)
        return y

    assert_same_call(program, lowered(program, torch.zeros(8), shapes=({0: Dim.DYNAMIC},)).module(), (torch.zeros(5),))


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize(
    "program",
    [lambda x: x.as_strided([2], [1], 2).add_(1) * x[0], lambda x: x.as_strided([2], [1], 2) * x.add_(1)[0]],
)
def test_another_offset_raises_where_an_address_counts_from_the_storage(program, start):
    result = lowered(program, torch.randn(6)[start : start + 4])
    for variant in (result, refunc.run_decompositions(result)):
        assert_same_call(program, variant.module(), (torch.randn(6)[start : start + 4],))
        with pytest.raises(RuntimeError, match="must start where the example did"):
            variant.module()(torch.randn(6)[2:])


def test_an_address_that_counts_from_the_input_holds_at_any_offset():
    def program(x):
        return x[1:].as_strided([2], [1]).add_(1) * x[0]

    assert_same_call(program, lowered(program, torch.randn(4)).module(), (torch.randn(6)[2:],))
