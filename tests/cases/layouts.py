"""Running the real kernels of PyTorch's operator database on operands that hold the same values in other layouts."""

import collections
import contextlib
import warnings

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from refunc import _torch
from refunc.ir.fakes import Fakes
from refunc.ir.layout import described
from refunc.ops import effects

DTYPES = (torch.float32, torch.int64, torch.bfloat16, torch.bool, torch.complex64)
SAMPLES, CALLS, LARGEST = 12, 4, 1 << 14  # For each dtype: of one entry, of one overload, and elements of one operand.


def in_order(tensor, order):
    return torch.empty_permuted(tensor.shape, list(order), dtype=tensor.dtype).copy_(tensor)


def within(tensor, step):
    whole = tensor.new_ones([size * step + 1 for size in tensor.shape])
    return whole[tuple(slice(1, None, step) for _ in tensor.shape)].copy_(tensor)


LAYOUTS = {
    "reversed": lambda x: in_order(x, reversed(range(x.dim()))),
    "channels last": lambda x: in_order(x, [0, *range(2, x.dim()), 1]) if x.dim() > 2 else x,
    "transposed": lambda x: x.mT.contiguous().mT if x.dim() > 2 else x,
    "narrowed": lambda x: within(x, 1),
    "stepped": lambda x: within(x, 2),
    "expanded": lambda x: x[:1].expand(x.shape),  # Its values change too, so its reference is a contiguous copy.
}


def long_strides(results):
    tensors = [leaf for leaf in pytree.tree_leaves(results) if hasattr(leaf, "stride")]
    layouts = [described(leaf) for leaf in tensors]
    return [[layout.stride[dim] for dim in layout.long_dims] for layout in layouts]


class OnOtherLayouts(TorchDispatchMode):
    """Repeats each call of a chosen op, with one operand and then with all in each of the layouts."""

    def __init__(self, chosen):
        super().__init__()
        self.chosen, self.fakes = chosen, Fakes(FakeTensorMode())
        self.calls = collections.defaultdict(set)
        self.wrong_values, self.wrong_fake_strides = {}, {}  # For each op at fault, one example.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.chosen(op) and not effects.call_writes(op, args, kwargs) and not effects.is_random(op, args, kwargs):
            self._repeat(op, *pytree.tree_flatten((args, kwargs)))
        if _torch.is_composite(op):
            with self:
                return _torch.run_composite(op, args, kwargs, symbolic=False)
        return op(*args, **kwargs)

    def _repeat(self, op, flat, spec):
        tensors = [leaf for leaf in flat if torch.is_tensor(leaf)]
        if any(leaf.layout is not torch.strided or leaf.numel() > LARGEST or leaf._is_zerotensor() for leaf in tensors):
            return
        places = [index for index, leaf in enumerate(flat) if torch.is_tensor(leaf) and leaf.numel() > 1]
        if not places:
            return
        long_dims = tuple(sum(size > 1 for size in flat[index].shape) for index in places[:3])
        kind = flat[places[0]].dim(), long_dims, str([leaf for leaf in flat if isinstance(leaf, bool | str)])
        seen = self.calls[op, flat[places[0]].dtype]
        if kind in seen or len(seen) >= CALLS + max(long_dims):
            return
        seen.add(kind)
        flat = [leaf.detach().contiguous() if torch.is_tensor(leaf) else leaf for leaf in flat]
        for name, relaid in LAYOUTS.items():
            for moved in dict.fromkeys([*((index,) for index in places[:4]), tuple(places)]):
                given = [relaid(leaf) if index in moved else leaf for index, leaf in enumerate(flat)]
                if any(given[index] is not flat[index] for index in moved):
                    self._compare(op, given, spec, name, moved)

    def _compare(self, op, given, spec, name, moved):
        args, kwargs = pytree.tree_unflatten(given, spec)
        packed, named = pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, (args, kwargs))
        where = f"operands {moved} {name}, of {[(tuple(t.shape), t.dtype) for t in given if torch.is_tensor(t)]}"
        try:
            expected = op(*packed, **named)
        except (RuntimeError, IndexError, ValueError):  # An expanded operand has other values, which it may reject.
            return
        try:
            actual = op(*args, **kwargs)
            rough = any(getattr(leaf, "dtype", None) is torch.bfloat16 for leaf in given)
            tolerance = {"rtol": 0.1, "atol": 0.3} if rough else {"rtol": 1e-3, "atol": 1e-3}
            torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
        except (RuntimeError, AssertionError) as error:
            self.wrong_values.setdefault(op, f"{where}: {' '.join(str(error).split())[:120]}")
            return
        if any(len(strides) > 1 for strides in long_strides(actual)) and torch.Tag.dynamic_output_shape not in op.tags:
            with contextlib.suppress(Exception):  # Then refunc gets no answer either, and copies.
                predicted = self.fakes.infer(op, *described((args, kwargs))).result
                if long_strides(predicted) != long_strides(actual):
                    self.wrong_fake_strides.setdefault(op, f"{where}: {long_strides(actual)} in eager")

    def run(self, info, dtypes=DTYPES):
        """Inference mode shows composite ops whole, and a backward pass reaches kernels that no entry calls."""
        for dtype in [dtype for dtype in dtypes if info.supports_dtype(dtype, "cpu")][:3]:
            trains = dtype is torch.float32 and info.supports_autograd
            samples = list(info.sample_inputs("cpu", dtype, requires_grad=trains))
            for sample in samples[:: -max(1, len(samples) // SAMPLES)]:
                with warnings.catch_warnings(), contextlib.suppress(RuntimeError, TypeError):
                    warnings.simplefilter("ignore")
                    self._run_sample(info, sample, trains)

    def _run_sample(self, info, sample, trains):
        if trains:
            results = pytree.tree_leaves(info.op(sample.input, *sample.args, **sample.kwargs))
            results = [leaf for leaf in results if torch.is_tensor(leaf) and leaf.requires_grad]
            gradients = list(map(torch.rand_like, results))
            with self:
                torch.autograd.backward(results, gradients)
        with torch.inference_mode(), self:
            info.op(sample.input, *sample.args, **sample.kwargs)
