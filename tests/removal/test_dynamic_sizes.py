"""Writes at sizes and positions that are known only at run time."""

import pytest
import torch
from oracle import check_export, module
from torch.export import Dim

import refunc


def test_writes_at_dynamic_positions():
    def forward(self, x):
        y = x.clone()
        half = x.shape[0] // 2
        y[half:].mul_(2)
        y[-1].zero_()
        y.view(-1)[::2].add_(1)
        y[0] = 3
        y[1] = 4
        return y.t()

    check_export(forward, (torch.randn(6, 3),), (torch.randn(11, 3),), dynamic_shapes=({0: Dim.DYNAMIC},))


def test_write_at_a_position_from_the_data():
    def forward(self, x, position):
        start = position.item()
        torch._check(start >= 0)
        torch._check(start <= 6)
        self.cache[start : start + 2] = x
        self.cache[start].mul_(2)
        return self.cache[: start + 2].sum()

    check_export(
        forward, (torch.randn(2), torch.tensor(1)), (torch.randn(2), torch.tensor(5)), buffers={"cache": torch.zeros(8)}
    )


def test_write_through_a_view_of_a_data_dependent_size():
    def forward(self, x):
        positions = (x > 0).nonzero()
        positions[:, 0].add_(5)
        positions.t()[1].neg_()
        return positions

    check_export(forward, (torch.randn(3, 4),), (torch.randn(3, 4),), (-torch.ones(3, 4),))


def test_write_to_another_dtype_of_a_tensor_with_no_columns():
    def forward(self, x):
        y = x * 1
        y.view(torch.int16)[:, :2].add_(1)
        return y.sub_(1)

    check_export(forward, (torch.randn(8, 0),), (torch.randn(3, 0),), dynamic_shapes=({0: Dim.DYNAMIC},))


@pytest.mark.parametrize(
    "empty_view",
    [lambda y, start: y.diagonal(1, 1, 2), lambda y, start: y[:, start + 2 :], lambda y, start: y[:, :, start + 1 :]],
    ids=["diagonal", "slice that may be empty", "empty slice"],
)
def test_window_that_counts_from_an_empty_view(empty_view):
    def forward(self, x, position):
        start = position.item()
        torch._check(start >= 0)
        y = x * 1
        window = empty_view(y, start).as_strided((3,), (2,))
        y[0].neg_()
        window.add_(1)
        return y, window.clone()

    calls = [(torch.randn(rows, 4, 1), torch.tensor(start)) for rows, start in [(8, 1), (5, 0), (6, 5)]]
    check_export(forward, *calls, dynamic_shapes=({0: Dim.AUTO}, None))


def test_reshape_that_copies_though_the_fake_kernel_would_view():
    def forward(self, x):
        turned = x.transpose(0, 3)
        flat = turned.flatten()
        torch._foreach_mul_([turned, x], [2, 3])
        return flat

    check_export(forward, (torch.randn(8, 4, 1, 1),), (torch.randn(3, 4, 1, 1),), dynamic_shapes=({0: Dim.AUTO},))


def test_a_squeeze_of_a_slice_that_is_empty_at_size_one():
    def forward(self, x):
        y = x + 1
        y[2:].squeeze(0).flatten().add_(1)
        return y

    program = torch.export.export(module(forward), (torch.ones(6, 0),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert refunc.functionalize(program).module()(torch.ones(1, 0)).shape == (1, 0)
