"""Matrix products."""

from __future__ import annotations

import torch
from torch import Tensor

from refunc.legalize.identities.common import HALVES, Number, Split, aten, cast, filled, pieces_for, shaped, widened
from refunc.legalize.identities.registry import floating, identity, tabulating


@identity(aten.mm.default, result=True, any_dtype=True)
def _mm_as_bmm(result: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return shaped(aten.bmm.default(shaped(a, [1, *a.shape]), shaped(b, [1, *b.shape])), result.shape)


@identity(aten.mm.default, aten.bmm.default, any_dtype=True)
def _as_matmul(a: Tensor, b: Tensor) -> Tensor:
    return aten.matmul.default(a, b)


@identity(aten.mm.default, any_dtype=True)
def _mm_as_linear(a: Tensor, b: Tensor) -> Tensor:
    return aten.linear.default(a, aten.permute.default(b, [1, 0]))


@identity(aten.mm.default, any_dtype=True)
def _mm_as_addmm(a: Tensor, b: Tensor) -> Tensor:
    return aten.addmm.default(filled(a, 0, [b.shape[1]]), a, b)


@identity(aten.bmm.default, any_dtype=True)
def _bmm_as_mm(a: Tensor, b: Tensor) -> Tensor:
    """For a static number of matrices."""
    if not isinstance(a.shape[0], int) or not a.shape[0]:
        return NotImplemented
    products = [aten.unsqueeze.default(aten.mm.default(a[place], b[place]), 0) for place in range(a.shape[0])]
    return aten.cat.default(products) if len(products) > 1 else products[0]


@tabulating(aten.mm.default, aten.bmm.default, result=True, any_dtype=True)
def _product_as_sum(split: Split, result: Tensor, a: Tensor, b: Tensor) -> Tensor:
    columns = aten.unsqueeze.default(widened(b), -3)

    def multiplied(rows: Tensor) -> Tensor:
        return aten.sum.dim_IntList(aten.unsqueeze.default(rows, -1) * columns, [-2])

    return cast(split(multiplied, [widened(a)], -2, pieces_for(a.numel() * b.shape[-1], a, b, result)), a.dtype)


def _added_product(bias: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> Tensor:
    """With `beta` at 0 the bias is not read, so a NaN in it does not count. The product is rounded before the sum."""
    if alpha == 0:  # Kernels differ in whether they read the matrices.
        return NotImplemented
    if a.dtype is torch.float16 and abs(alpha) < 1:  # The product alone may overflow.
        a, alpha = a * alpha, 1
    product = torch.mm(a, b) if a.dim() == 2 else torch.bmm(a, b)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@identity(aten.addmm.default, aten.baddbmm.default)
def _addmm_as_sum(bias: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> Tensor:
    if not a.is_floating_point():
        beta, alpha = int(beta), int(alpha)
    return NotImplemented if a.dtype in HALVES and alpha != 1 else _added_product(bias, a, b, beta, alpha)


@floating(aten.addmm.default, aten.baddbmm.default, result=True)
def _scaled_addmm_of_halves(result: Tensor, bias: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> Tensor:
    return _added_product(bias, a, b, beta, alpha) if result.dtype in HALVES and alpha != 1 else NotImplemented


@identity(aten.addbmm.default)
def _addbmm_as_addmm(bias: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> Tensor:
    """The batch joins the dimension that is summed over."""
    depth = a.shape[0] * a.shape[2]
    rows, columns = shaped(aten.transpose.int(a, 0, 1), [a.shape[1], depth]), shaped(b, [depth, b.shape[2]])
    return aten.addmm.default(bias, rows, columns, beta=beta, alpha=alpha)
