"""Fake tensors from layouts, and what an op returns for given layouts."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard, TypeVar

import sympy
import torch
from torch.export.graph_signature import CustomObjArgument
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refunc import _torch
from refunc._torch import FakeTensor, FakeTensorMode
from refunc.errors import FakeRunError, RefuncError, Unsupported, brief, check_torch_version
from refunc.ir.layout import Layout, described, key_of, layout
from refunc.ir.nested import leaves, mapped
from refunc.ir.sizes import SYMBOLIC, Int

_META = torch.device("meta")
_T = TypeVar("_T")


class Inferred(NamedTuple):
    result: Any  # With a Layout in place of each tensor.
    shares: int | None  # Which tensor argument, counted in order, the result is a view of.


def is_symbolic(described_args: object) -> bool:
    return any(not getattr(leaf, "static", False) for leaf in leaves(described_args, (Layout, *SYMBOLIC)))


class Fakes:
    """The fake mode of one graph, and caches that are valid only for its symbols."""

    def __init__(self, mode: FakeTensorMode | None) -> None:
        self.mode = mode or FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
        self.shape_env = self.mode.shape_env
        self.cache: dict[Hashable, Any] = {}
        self.assumed: list[sympy.Basic] = []  # Conditions on sizes that the result has to check.
        self._bytes: dict[Layout, Int] = {}
        self._makers: dict[torch.device, Callable[[torch.Tensor], torch.Tensor]] = {}

    def tensor(self, layout: Layout, within: torch.Tensor | None = None) -> torch.Tensor:
        """A fake tensor with this layout, in the storage of `within` or in a new one."""
        if layout.opaque is not None:
            return layout.opaque if _torch.is_fake(layout.opaque) else self.mode.from_tensor(layout.opaque)
        if layout.static and within is None and not layout.offset:
            meta = torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device=_META)
        else:
            meta = self._meta_view(layout, within)
        if layout.device not in self._makers:
            self._makers[layout.device] = _torch.fake_maker(self.mode, layout.device)
        return self._makers[layout.device](_torch.set_lazy_bits(meta, layout.conj, layout.neg))

    def _meta_view(self, layout: Layout, within: torch.Tensor | None) -> torch.Tensor:
        """`as_strided` takes symbolic sizes as they are, where `set_` and `empty_strided` reason about them."""
        meta = torch.empty(0, dtype=layout.dtype, device=_META)
        if isinstance(within, FakeTensor):
            meta.set_(within.untyped_storage(), 0, (0,), (1,))
        else:
            if layout not in self._bytes:
                self._bytes[layout] = (layout.offset + layout.span) * layout.dtype.itemsize
            _torch.resize_storage(meta, self._bytes[layout])
        return meta.as_strided(layout.size, layout.stride, layout.offset)

    @property
    def has_symbols(self) -> bool:
        return self.shape_env is not None and bool(self.shape_env.var_to_range)

    @property
    def symbols(self) -> ShapeEnv:
        """The shape environment, for a caller that has met a symbol."""
        assert self.shape_env is not None
        return self.shape_env

    def materialize(self, value: object) -> Any:
        return mapped(lambda leaf: self.tensor(leaf) if isinstance(leaf, Layout) else leaf, value)

    def quietly(self) -> contextlib.AbstractContextManager[None]:
        """A context that leaves no guard and no pending symbol in the shape environment."""
        return contextlib.nullcontext() if self.shape_env is None else self._unguarded(self.shape_env)

    @staticmethod
    @contextlib.contextmanager
    def _unguarded(shape_env: ShapeEnv) -> Iterator[None]:
        with shape_env.suppress_guards(), shape_env.ignore_fresh_unbacked_symbols():
            yield

    @contextlib.contextmanager
    def running(self, symbolic: bool) -> Iterator[None]:
        with self.mode, _torch.symbolic_dispatch(self.mode) if symbolic else contextlib.nullcontext():
            yield

    def run(self, function: Callable[[], _T], *, symbolic: bool) -> _T:
        """Call `function` on fake tensors. Whatever torch or the user's code raises becomes a `FakeRunError`."""
        try:
            with self.running(symbolic):
                return function()
        except (RefuncError, Unsupported, FakeRunError):
            raise
        except Exception as error:
            check_torch_version(error)
            raise FakeRunError(brief(error)) from error

    def infer(self, op: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> Inferred:
        """Run `op` on described arguments. Equal signatures cost one run."""
        key = op, key_of(args), key_of(kwargs) if kwargs else None
        if key not in self.cache:
            symbolic = is_symbolic((args, kwargs))
            args, kwargs = self.materialize(mapped(_without_generator, (args, kwargs)))
            with self.quietly(), _torch.fake_failures_unlogged():
                result = self.run(lambda: op(*args, **kwargs), symbolic=symbolic)
            self.cache[key] = _inferred(result, (args, kwargs))
        return self.cache[key]


def infer_on_meta(op: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> Inferred | None:
    """`Fakes.infer` for static layouts on one device, in a small part of the time. None if the op fails.

    For a view this is eager's own kernel. Another op's may choose other strides than its fake kernel does.
    """
    return _on_meta(op, _Keyed(key_of((args, kwargs)), args, kwargs), torch.get_default_dtype())


@dataclass(frozen=True)
class _Keyed:
    key: Hashable
    args: Sequence[object] = field(compare=False)
    kwargs: Mapping[str, object] = field(compare=False)


@functools.lru_cache(maxsize=1 << 12)  # The answer outlasts the graph, since a host lowers one program many times.
def _on_meta(op: Callable[..., object], call: _Keyed, default_dtype: torch.dtype) -> Inferred | None:
    def given(leaf: object) -> object:
        if not isinstance(leaf, Layout):
            return _META if isinstance(leaf, torch.device) else leaf
        whole = torch.empty(leaf.offset + leaf.span, dtype=leaf.dtype, device=_META)
        return _torch.set_lazy_bits(whole.as_strided(leaf.size, leaf.stride, leaf.offset), *leaf.bits)

    def placed(leaf: object) -> object:
        if not isinstance(leaf, Layout):
            return leaf
        return layout(leaf.size, leaf.stride, leaf.offset, leaf.dtype, device, *leaf.bits)

    device = next((operand.device for operand in leaves(call.args, Layout)), _META)
    with _torch.undispatched(), contextlib.suppress(Exception):
        args, kwargs = mapped(given, (call.args, call.kwargs))
        result, shares = _inferred(op(*args, **kwargs), (args, kwargs))
        return Inferred(mapped(placed, result), shares)
    return None


def _without_generator(leaf: object) -> object:
    """A program has only a name for its generator, and no layout depends on which one it is."""
    return None if isinstance(leaf, CustomObjArgument) and leaf.class_fqn == "torch._C.Generator" else leaf


def _inferred(result: object, arguments: object) -> Inferred:
    shared = (index for index, tensor in enumerate(leaves(arguments, torch.Tensor)) if share_storage(tensor, result))
    return Inferred(described(result), next(shared, None))


def share_storage(a: object, b: object) -> bool:
    return _has_storage(a) and _has_storage(b) and _torch.storage_id(a) == _torch.storage_id(b)


def _has_storage(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
