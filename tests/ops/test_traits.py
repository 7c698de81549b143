"""The table of traits, and that it goes by the op and not by its name."""

import pytest
import torch
from oracle import assert_same_module, aten, module
from torch.export import Dim

import refunc
from refunc.ops import traits
from refunc.ops.traits import Trait

library = torch.library.Library("traits", "FRAGMENT")
for _name in ("reshape", "contiguous", "ravel", "t_", "dropout"):
    library.define(f"{_name}(Tensor x) -> Tensor")
    library.impl(_name, lambda x: x.t().contiguous().clone() * 2, "CPU")
    library.impl(_name, lambda x: x.new_empty(x.shape[::-1]), "Meta")


def test_each_op_has_one_row():
    names = [name for row in traits.TABLE for name in row.split()]
    assert len(names) == len(set(names))


def test_each_aten_name_is_an_op():
    names = {name.removeprefix("aten::").partition(".")[0] for name in traits.BY_NAME if name.startswith("aten::")}
    assert {name for name in names if not hasattr(aten, name)} <= {"cholesky"}


def test_methods_and_functions_have_the_traits_of_their_op():
    def flatten(x):
        return x

    assert all(
        traits.has(target, Trait.VIEW_OR_COPY)
        for target in ("flatten", torch.flatten, aten.flatten, aten.flatten.using_ints)
    )
    assert not any(traits.has(target, Trait.VIEW_OR_COPY) for target in (flatten, torch.ops.traits.reshape.default))


@pytest.mark.parametrize("name", ["reshape", "contiguous", "ravel", "t_", "dropout"])
def test_a_custom_op_named_like_a_view_gives_a_new_tensor(name):
    def forward(self, x):
        y = x + 1
        return y, getattr(torch.ops.traits, name)(y).add_(10)

    program = torch.export.export(module(forward), (torch.randn(3, 4),), dynamic_shapes=({0: Dim("rows", min=1)},))
    assert_same_module(module(forward), refunc.functionalize(program), (torch.randn(3, 4),), (torch.randn(1, 4),))
