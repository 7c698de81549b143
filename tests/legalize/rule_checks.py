"""Holds a rewrite rule against its op on real tensors: for awkward values, other strides, and gradients."""

import contextlib
import functools
import math

import torch
from oracle import aten
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

ORDINARY = [0.0, -0.0, 0.5, -2.5, 1.0, 1.0, -1.0, 3.0, -3.0, 6.0, 8.0, 1e-4, 100.0, -100.0, 200.0]
NOT_FINITE = [math.nan, math.inf, -math.inf]
UNDEFINED = ["empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"]
# A rounding on the way changes these by a whole step, so nothing excuses one.
STEPWISE = ["floor", "ceil", "trunc", "round", "frac", "sign", "floor_divide", "remainder", "fmod", "heaviside"]
# Eager leaves open which of several equal values these pick.
ANY_INDEX = (aten.topk.default, aten.kthvalue.default)
NO_HALF_KERNEL = "avg_pool3d"


def name_of(op):
    return op.overloadpacket.__name__


def map_tensors(function, call):
    return pytree.tree_map_only(torch.Tensor, function, call)


def map_floats(function, call):
    return map_tensors(lambda tensor: function(tensor) if tensor.is_floating_point() else tensor, call)


def tensors_in(call):
    return [leaf for leaf in pytree.tree_leaves(call) if torch.is_tensor(leaf)]


def mixed_with(tensor, numbers):
    drawn = torch.tensor(numbers, dtype=tensor.dtype)[torch.randint(len(numbers), tensor.shape)]
    return torch.empty_like(tensor).copy_(torch.where(torch.rand(tensor.shape) < 0.3, drawn, tensor))


def with_ordinary(tensor):
    return mixed_with(tensor, ORDINARY) if tensor.is_floating_point() else tensor


def with_not_finite(tensor):
    return mixed_with(tensor, [*ORDINARY[:6], *NOT_FINITE]) if tensor.is_floating_point() else tensor


def with_extremes(tensor):
    """Integers that no float holds, and floats whose squares overflow or vanish."""
    if tensor.dtype in (torch.int64, torch.int32):
        limits = torch.iinfo(tensor.dtype)
        return mixed_with(tensor, [limits.min + 1, limits.max, limits.max // 3, -(2**24) - 1, 2**24 + 1])
    huge = 2e4 if tensor.dtype is torch.float16 else 1e25
    return mixed_with(tensor, [huge, -huge / 3, 1 / huge, -1 / huge]) if tensor.is_floating_point() else tensor


def with_gaps(tensor):
    """The same values, with the dimensions in reverse order in memory, and a gap after each element."""
    order = list(range(tensor.dim()))[::-1]
    return tensor.new_empty(*tensor.shape[::-1], 2)[..., 1].permute(order).copy_(tensor)


def is_one_of(op, words):
    return any(word in op.name() for word in words.split())


def variants(op, args):
    """The arguments and others like them, each with a name, and with whether the gradient is judged too."""
    yield "as given", args, True
    if is_one_of(op, "backward attention"):  # Their operands have to fit each other, and some kernels ignore strides.
        return
    if is_one_of(op, "polynomial"):  # The kernels take as many steps as the degree says.
        return
    if not is_one_of(op, "as_strided view _reshape_alias"):
        yield "with gaps", map_tensors(with_gaps, args), False
    # Where a variance or a partial product overflows, the kernel's answer depends on the order of the elements.
    overflows = is_one_of(op, "layer_norm group_norm rms_norm batch_norm prod") and args[0].dtype is not torch.float16
    overflows |= name_of(op) == "mvlgamma"  # Eager takes its steps in half precision.
    position = int(op.overloadpacket is aten.searchsorted)  # Its edges have to stay sorted.
    for change in (with_ordinary, with_not_finite, with_extremes)[: 2 if overflows else 3]:
        changed, is_ordinary = map_tensors(change, args), change is with_ordinary
        yield change.__name__, (*args[:position], *changed[position:][:1], *args[position + 1 :]), is_ordinary
        takes_all = torch.Tag.pointwise in op.tags or change is not with_extremes
        if takes_all and len(tensors_in(args)) > 1 and not is_one_of(op, "search bucketize convolution norm"):
            yield f"all {change.__name__}", changed, is_ordinary


class PrimsAsAten(torch.overrides.TorchFunctionMode):
    """Prims have no gradient. In a lowered graph, their eager kernels stand for them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.prims.convert_element_type.default:
            return args[0].to(args[1])
        return getattr(function, "impl_aten", function)(*args, **kwargs or {})


class HalfKernels(TorchDispatchMode):
    """The CPU lacks some. Those that it has compute in float32."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if is_one_of(op, NO_HALF_KERNEL) and args[0].dtype is torch.float16:
            return op(*map_floats(torch.Tensor.float, args), **kwargs or {}).half()
        return op(*args, **kwargs or {})


def run(op, function, args, kwargs):
    with HalfKernels() if is_one_of(op, NO_HALF_KERNEL) else contextlib.nullcontext():
        return function(*args, **kwargs)


class Expected:
    """Eager's answer to one call, and how far rounding may take a rule from it."""

    def __init__(self, op, args, kwargs):
        self.op, self.args, self.kwargs = op, args, kwargs
        self.results = self._specified(run(op, op, args, kwargs))

    def _specified(self, results):
        results = pytree.tree_leaves(results)
        if is_one_of(self.op, "var_mean std_mean layer_norm group_norm batch_norm"):
            # Whether an infinity makes a mean NaN depends on the order in which the kernel meets the elements.
            results[1::2] = map_floats(lambda mean: mean.nan_to_num(math.nan, math.nan, math.nan), results[1::2])
        return [] if name_of(self.op) in UNDEFINED else results[: 1 if self.op in ANY_INDEX else None]

    def _in_float64(self, noise):
        def moved(tensor):
            step = noise * torch.finfo(tensor.dtype).eps
            return tensor.double() * (1 + step * (torch.rand(tensor.shape, dtype=torch.float64) * 2 - 1))

        with contextlib.suppress(RuntimeError, TypeError):
            return self._specified(self.op(*map_floats(moved, self.args), **map_floats(moved, self.kwargs)))
        return self.results

    def _is_rounding(self, position, found, slack):
        """Eager's own error counts, and that from moving each operand by a few roundings."""
        wanted = self.results[position]
        limits = torch.finfo(wanted.dtype)
        allowed = slack * (max(2 * limits.eps, 1e-5) * wanted.abs().double() + limits.tiny)
        if name_of(self.op) in STEPWISE or self.kwargs.get("rounding_mode"):
            return (found - wanted).abs() <= (0 if "div" in self.op.name() else allowed.nan_to_num(0, 0))
        precise = self._in_float64(0)[position]
        if torch.Tag.pointwise not in self.op.tags:  # A sum is only as exact as its largest term.
            allowed = allowed + allowed.nan_to_num(0, 0).max()
        for other in [wanted, *(self._in_float64(slack)[position] for _ in range(8))]:
            allowed = allowed + (other - precise).abs().nan_to_num(0, 0)
        is_near = (found.to(precise.dtype) - precise).abs() <= allowed.nan_to_num(0, 0)
        return is_near | _same(found, precise.to(found.dtype))

    def check_values(self, results, slack=1):
        for position, found, wanted in self._pairs(results):
            is_right = _same(found, wanted)
            if not is_right.all() and (wanted.is_floating_point() or wanted.is_complex()):
                is_right |= self._is_rounding(position, found, slack)
            assert is_right.all(), self._remark(f"result {position}", found, wanted, is_right)

    def check_roughly(self, results):
        """For a lossy rule, which may miss a step now and then."""
        for position, found, wanted in self._pairs(results):
            is_near = torch.isclose(found.double(), wanted.double(), rtol=0.1, atol=0.1, equal_nan=True)
            assert (~is_near).sum() <= is_near.numel() // 4, self._remark(f"result {position}", found, wanted, is_near)

    def fits(self, results):
        return all(
            (a.dtype, a.shape) == (b.dtype, b.shape) for a, b in zip(tensors_in(results), tensors_in(self.results))
        )

    def _pairs(self, results):
        for position, (found, wanted) in enumerate(zip(self._specified(results), self.results)):
            if torch.is_tensor(wanted):
                assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), f"result {position} is {found}"
                yield position, found, wanted

    def _remark(self, what, found, wanted, is_right):
        operands = [tensor[~is_right][:3] for tensor in tensors_in(self.args) if tensor.shape == found.shape]
        return f"{what} has {found[~is_right][:3]} for {wanted[~is_right][:3]}, at {operands}"

    def _differentiated(self, function, dtype=torch.float32):
        args = map_floats(lambda tensor: tensor.detach().to(dtype).requires_grad_(), self.args)
        inputs = [tensor for tensor in tensors_in(args) if tensor.requires_grad]
        with PrimsAsAten():
            results = [result for result in tensors_in(function(*args, **self.kwargs)) if result.requires_grad]
        weights = [torch.arange(1, result.numel() + 1).view(result.shape).sin() + 2 for result in results]
        if not results:
            return [torch.zeros_like(tensor) for tensor in inputs]
        return torch.autograd.grad(results, inputs, weights, allow_unused=True, materialize_grads=True)

    @functools.cached_property
    def _gradients(self):
        """Eager's, each beside its own error. That is NaN where a gradient or the result is not finite."""
        dtypes = {tensor.dtype for tensor in tensors_in(self.args) if tensor.is_floating_point()}
        # The derivative of `as_strided_scatter` reaches the elements that it overwrites.
        if dtypes != {torch.float32} or self.op in (*ANY_INDEX, aten.as_strided_scatter.default):
            return []
        try:
            pairs = list(zip(self._differentiated(self.op), self._differentiated(self.op, torch.float64)))
        except RuntimeError:  # Some ops have no derivative.
            return []
        if self.op is aten.clamp.Tensor and torch.__version__ < "2.14.0.dev0":  # Two equal bounds lose the gradient.
            pairs = pairs[:1]
        spoiled = self.results[0] * 0 if torch.Tag.pointwise in self.op.tags else torch.zeros(())
        return [
            (wanted, (wanted - precise).abs() + (spoiled.sum_to_size(wanted.shape) if spoiled.dim() else spoiled))
            for wanted, precise in pairs
        ]

    def check_gradients(self, rule):
        gradients = self._gradients and self._differentiated(rule)
        for position, (found, (wanted, error)) in enumerate(zip(gradients, self._gradients)):
            sizes = wanted.abs().nan_to_num(0, 0)
            scale = 1 if torch.Tag.pointwise in self.op.tags or not sizes.numel() else sizes.max() + 1
            is_right = ~error.isfinite() | ((found - wanted).abs() <= 1e-3 * sizes + 1e-4 * scale + 2 * error)
            assert is_right.all(), self._remark(f"gradient {position}", found, wanted, is_right)


def _same(found, wanted):
    return (found == wanted) | ((found != found) & (wanted != wanted))


def check_rule(rule, expected, variant, with_gradients):
    """Returns whether the rule applies. One that is lossy only has to be near, on the call as it is given."""
    is_finite = (tensor.isfinite().all() for tensor in tensors_in(expected.args))
    if rule.lossy and not (variant in ("as given", "with gaps") and all(is_finite)):
        return False
    try:
        results = run(expected.op, rule, expected.args, expected.kwargs)
    except (RuntimeError, NotImplementedError) as error:
        if "not implemented for" in str(error):  # The CPU lacks a kernel for this dtype.
            return False
        raise
    if results is NotImplemented or (rule.from_torch and not expected.fits(results)):  # The search checks that too.
        return False
    assert rule.may_apply({tensor.dtype for tensor in tensors_in((expected.args, results))})
    if rule.lossy:
        expected.check_roughly(results)
        return True
    expected.check_values(results, slack=4 if rule.in_half else 1)
    if with_gradients and not rule.values_only:
        expected.check_gradients(rule)
    return True


def expectations(op, args, kwargs):
    for variant, changed, with_gradients in variants(op, args):
        try:
            expected = Expected(op, changed, kwargs)
        except (RuntimeError, IndexError, ValueError):
            continue
        yield expected, variant, with_gradients
