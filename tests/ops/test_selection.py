"""The forms that a selection may take."""

import pytest
import torch
import torch.nn.functional as F
from cases.functions import exported
from oracle import aten, calls, ops
from torch.fx.passes.operator_support import OperatorSupport, OpSupports, chain

import refunc
from refunc.passes import Legalize


def lowered(selection, dtype=torch.float32):
    return Legalize(selection)(exported(lambda x: F.silu(x) + x, torch.ones(2, dtype=dtype))).graph_module


def test_names_stand_beside_ops():
    assert ops(lowered(["aten::add.Tensor", "mul", aten.sigmoid, "getitem", "cond"])) == ["sigmoid", "mul", "add"]
    assert ops(lowered({"silu.default": None, "torch.ops.aten.add.Tensor": None})) == ["silu", "add"]


def test_an_unknown_name_warns_unless_it_is_the_only_one():
    with pytest.warns(refunc.RefuncWarning, match=r"`sigmod` \(nearest: aten.sigmoid\)"):
        lowered(["silu", "add", "sigmod"])
    with pytest.raises(refunc.RefuncError, match="names no op"):
        Legalize(["sigmod"])


def test_an_operator_support_may_name_dtypes():
    wide = ([torch.float32],), {}
    support = OperatorSupport({f"torch.ops.aten.{op}": None for op in ("add.Tensor", "mul.Tensor", "_to_copy.default")})
    support._support_dict["torch.ops.aten.sigmoid.default"] = wide
    result = lowered(chain(support, OpSupports.decline_if_input_dtype(torch.float64)), torch.float16)
    (sigmoid,) = (node for node in calls(result) if node.target is aten.sigmoid.default)
    assert sigmoid.meta["val"].dtype is torch.float32 and "type" not in sigmoid.meta
    with pytest.raises(refunc.RefuncError, match="give an instance"):
        Legalize(OperatorSupport)
