"""`refunc.export`, and state that torch.export does not track."""

import types

import pytest
import torch
from oracle import assert_no_writes, assert_same_module, module

import refunc


def test_plain_attribute_becomes_a_buffer_and_the_module_is_untouched():
    model = module(lambda self, x: x * self.calls.add_(1) * self.scale, calls=torch.zeros(1), scale=torch.ones(1))
    program = refunc.export(model, (torch.ones(2),))
    program.module()(torch.ones(2))
    assert program.graph_signature.buffers == ("calls",) and list(program.constants) == ["scale"]
    assert model.calls.item() == 0 and not list(model.buffers())


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_assigned_plain_attribute_becomes_a_buffer():
    def forward(self, x):
        self.total, self.last = self.total + x, x * 2
        return self.total * 2

    model, args = module(forward, total=(total := torch.zeros(3)), last=torch.zeros(5)), (torch.randn(3),)
    program = refunc.export(model, args)
    assert list(program.graph_signature.buffers_to_mutate.values()) == ["total"]
    assert vars(model)["total"] is total and not model.state_dict() and not model._forward_hooks
    exported = program.module()
    for _ in range(3):
        torch.testing.assert_close(exported(*args), model(*args))


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_replacing_a_tensor_in_a_list_is_refused():
    def forward(self, x):
        self.totals[0] = self.totals[0] + x
        return self.totals[0] * 2

    with pytest.raises(refunc.UnsupportedWriteError, match=r"`totals\[0\]`"):
        refunc.export(module(forward, totals=[torch.zeros(3)]), (torch.randn(3),))


def test_tensor_deep_inside_an_object_is_state_too_and_is_left_as_it_was():
    cache = types.SimpleNamespace(layers=[types.SimpleNamespace(length=torch.zeros(()))])
    model, args = module(lambda self, x: x * self.cache.layers[0].length.add_(1), cache=cache), (torch.randn(3),)
    exported = refunc.export(model, args).module()
    assert cache.layers[0].length == 0
    for _ in range(3):
        torch.testing.assert_close(exported(*args), model(*args))


@pytest.mark.parametrize("shapes", [None, ({0: torch.export.Dim("rows")},)])
def test_inactive_dropout_of_a_slice_is_reshaped_by_a_copy(shapes):
    def forward(self, x):
        y = x.sin().relu_()
        return torch.dropout(y[:, :2], 0.5, False).reshape(-1).add_(1), y

    model = module(forward)
    program = refunc.export(model, (torch.randn(3, 4),), dynamic_shapes=shapes)
    assert_no_writes(program)
    assert_same_module(model, program, (torch.randn(5 if shapes else 3, 4),))
