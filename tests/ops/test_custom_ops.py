"""Custom ops that write."""

import pytest
import torch
from oracle import check_export, ops


@torch.library.custom_op("refunc_tests::bump_", mutates_args=("tensors", "spare"))
def bump_(tensors: list[torch.Tensor], spare: torch.Tensor | None, by: float = 1.0) -> torch.Tensor:
    for each in (*tensors, *([] if spare is None else [spare])):
        each.add_(by)
    return tensors[0] * 2


bump_.register_fake(lambda tensors, spare, by=1.0: torch.empty_like(tensors[0]))


@pytest.mark.parametrize("with_spare", [False, True])
def test_custom_op_that_writes_and_returns(with_spare):
    def forward(self, x):
        y = x + 1
        return bump_([y[0], self.total], y[1] if with_spare else None).mul_(2), y

    assert "auto_functionalized_v2" in ops(
        check_export(forward, (torch.randn(2, 3),), buffers={"total": torch.zeros(3)})
    )
