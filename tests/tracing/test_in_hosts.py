"""Programs of `refunc.export` go through ExecuTorch, `torch.onnx` and torchao as torch's do."""

import collections

import pytest
import torch
from cases.architectures import SHALLOW
from oracle import module, ops
from runtimes import loaded_methods
from torch import nn

import refunc

pytestmark = pytest.mark.filterwarnings("ignore")
EXPORTS = (refunc.export, torch.export.export)


class Round(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


def convolutional():
    def forward(self, x):
        y = self.features(x)
        y += self.shortcut(x)
        return (self.head(Round.apply(y * 4).mean((2, 3))),)

    features = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout())
    model = module(forward, features=features, shortcut=nn.Conv2d(3, 4, 1), head=nn.Linear(4, 2))
    return model.eval(), (torch.randn(2, 3, 5, 5),)


MODELS = {"convolutional": convolutional, "llama": lambda: (SHALLOW["llama"].model(), SHALLOW["llama"].args())}


@pytest.mark.parametrize("name", MODELS)
def test_executorch_runs_it(name):
    pytest.importorskip("executorch.exir")
    model, args = MODELS[name]()
    call = loaded_methods({"forward": refunc.export(model, args)})
    torch.testing.assert_close(call("forward", *args), model(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_onnx_runtime_runs_it(name):
    pytest.importorskip("onnxruntime")
    model, args = MODELS[name]()
    converted = torch.onnx.export(refunc.export(model, args), verbose=False)
    torch.testing.assert_close(tuple(converted(*args)), model(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_torchao_quantizes_it_as_it_does_torchs(name):
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    xnnpack = pytest.importorskip("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")
    (model, args), seen = MODELS[name](), []
    for export in reversed(EXPORTS):
        quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
        prepared = pt2e.prepare_pt2e(export(model, args).module(), quantizer)
        try:
            prepared(*args)
        except IndexError:
            if export is torch.export.export:
                pytest.skip("ExecuTorch 1.5's quantizer takes the indices in torch's own program for floats")
            raise
        quantized = pt2e.convert_pt2e(prepared)
        seen.append((quantized(*args), collections.Counter(op for op in ops(quantized) if "quantize" in op)))
    torch.testing.assert_close(seen[0][0], seen[1][0])
    assert seen[0][1] == seen[1][1] != {}
