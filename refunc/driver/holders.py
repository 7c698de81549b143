"""The mutable parts of a Python object: how to list their members, and how to set them."""

from __future__ import annotations

import argparse
import array
import collections
import contextlib
import functools
import pickle
import random
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from refunc import _torch
from refunc.ir.modules import state_of

Members = dict[Any, Any]
_CONTENTS = "(contents)"  # The one member of an array, a random generator or an `lru_cache`.
_CACHED_FUNCTION = type(functools.cache(int))
BUILTIN_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)
CODE = (
    type, types.FunctionType, types.MethodType, functools.partial, property, staticmethod, _CACHED_FUNCTION,
    *BUILTIN_METHODS,
)  # fmt: skip
# A logger, a lock or a queue is shared with the rest of the process, and is no state of the model.
_FOREIGN = {*sys.stdlib_module_names, "torch", "sympy", "numpy", "refunc"} - {"__main__"}
_STATEFUL = (
    types.SimpleNamespace, argparse.Namespace, threading.local, collections.UserDict, collections.UserList,
    collections.ChainMap, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler,
)  # fmt: skip
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_WRAPPED = ("__func__", "__self__", "__wrapped__", "func", "args", "keywords", "fget", "__defaults__", "__kwdefaults__")


class Holder(NamedTuple):
    owner: Any
    read: Callable[[Any], Members]
    write: Callable[[Any, Members], object]
    hidden: frozenset[str] = frozenset()  # Members that are put back, but that have no path.
    takes_any: bool = True  # Whether any value can be assigned to a member.


def of_data(owner: object, *, with_hooks: bool, users_only: bool) -> Iterator[Holder]:
    """For modules, containers and other objects. `users_only` leaves out the instances of a library's classes."""
    if _torch.is_scripted(owner):  # Its tensors lie in C++.
        yield Holder(owner, state_of, _torch.swap_in)
    elif isinstance(owner, torch.nn.Module):
        yield from map(_of_dict, _torch.registries(owner))
        yield _of_dict(vars(owner), _torch.bookkeeping_of(owner, with_hooks=with_hooks))
        return
    elif isinstance(owner, dict):
        yield _of_dict(owner)
        if type(owner) is dict or type(owner) is collections.OrderedDict:
            return
    elif isinstance(owner, tuple | list | set | collections.deque):
        yield Holder(owner, lambda items: dict(enumerate(items)), _refill, takes_any=not isinstance(owner, tuple))
    if isinstance(owner, _STATEFUL) or (_is_users(type(owner)) if users_only else has_state(type(owner))):
        if isinstance(attributes := getattr(owner, "__dict__", None), dict):
            # The groups of an optimizer have their own copy of each default.
            yield _of_dict(attributes, frozenset(["defaults"] * isinstance(owner, torch.optim.Optimizer)))
        if _slots(type(owner)):
            yield Holder(owner, _read_slots, _write_slots)


def of_code(owner: Any) -> Iterator[Holder]:
    """The attributes of a class, and the variables outside a function that it names."""
    if isinstance(owner, type):
        if has_state(owner):
            yield Holder(owner, _read_class, _write_class)
        return
    yield _fixed(owner, lambda wrapper: {name: getattr(wrapper, name, None) for name in _WRAPPED}, lambda *_: None)
    if isinstance(owner, _CACHED_FUNCTION):
        yield _fixed(
            owner, lambda cached: {_CONTENTS: cached.cache_info().misses}, lambda cached, _: cached.cache_clear()
        )
    if isinstance(owner, types.FunctionType) and _is_users_namespace(owner.__globals__):
        names = _names_in(owner.__code__)
        modules = (value for name in names if isinstance(value := owner.__globals__.get(name), types.ModuleType))
        for namespace in (owner.__globals__, *filter(_is_users_namespace, map(vars, modules))):
            yield Holder((namespace, names), _read_globals, _write_globals)
        yield Holder(dict(zip(owner.__code__.co_freevars, owner.__closure__ or ())), _read_cells, _write_cells)
        yield _of_dict(vars(owner))


def of_contents(owner: Any) -> Iterator[Holder]:
    """For what changes without any assignment: a leaf's gradient, an array, and a random generator."""
    numpy = sys.modules.get("numpy")
    if isinstance(owner, torch.Tensor):
        is_fake = isinstance(owner, _torch.FakeTensor)
        if owner.is_leaf and (owner.requires_grad or not is_fake):
            yield _fixed(owner, _read_autograd, _write_autograd)
        if not is_fake:
            yield _of_dict(vars(owner))
    elif isinstance(owner, bytearray | array.array):
        yield _fixed(owner, lambda items: {_CONTENTS: bytes(items)}, _write_bytes)
    elif numpy and isinstance(owner, numpy.ndarray):
        if owner.flags.writeable and not owner.dtype.hasobject:
            yield _fixed(owner, lambda items: {_CONTENTS: items.tobytes()}, _write_array)
    elif numpy and isinstance(owner, numpy.random.Generator):
        yield _fixed(owner.bit_generator, _read_generator, _write_generator)
    elif type(owner) is random.Random or (numpy and isinstance(owner, numpy.random.RandomState)):
        yield _fixed(owner, _read_generator, _write_generator)


def has_state(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] not in _FOREIGN


def _is_users(cls: type) -> bool:
    return has_state(cls) and _is_users_namespace(getattr(sys.modules.get(cls.__module__), "__dict__", {}))


def _is_users_namespace(namespace: Members) -> bool:
    """Following the globals of installed libraries would lead through most of the process."""
    is_foreign = str(namespace.get("__name__")).partition(".")[0] in _FOREIGN
    return not is_foreign and not str(namespace.get("__file__")).startswith(_INSTALLED)


def _fixed(owner: object, read: Callable[[Any], Members], write: Callable[[Any, Members], object]) -> Holder:
    return Holder(owner, read, write, takes_any=False)


def _of_dict(owner: Members, hidden: frozenset[str] = frozenset()) -> Holder:
    return Holder(owner, dict, _write_dict, hidden)


def _write_dict(owner: Members, members: Members) -> None:
    owner.clear()
    for key, value in members.items():
        owner[key] = value


def _refill(owner: Any, members: Members) -> None:
    if not isinstance(owner, tuple):
        owner.clear()
        (owner.update if isinstance(owner, set) else owner.extend)(members.values())


def _slots(cls: type) -> dict[str, types.MemberDescriptorType]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: slot for name, slot in members if isinstance(slot, types.MemberDescriptorType)}


def _read_slots(owner: object) -> Members:
    return {name: slot.__get__(owner) for name, slot in _slots(type(owner)).items() if hasattr(owner, name)}


def _write_slots(owner: object, members: Members) -> None:
    for name, slot in _slots(type(owner)).items():
        if name in members:
            slot.__set__(owner, members[name])
        elif hasattr(owner, name):
            slot.__delete__(owner)


def _read_class(cls: type) -> Members:
    """A library's methods lead nowhere, and it has hundreds."""
    skipped = () if _is_users(cls) else CODE
    members = ((name, value) for name, value in vars(cls).items() if not name.startswith("__") or name == "__call__")
    return {"__bases__": cls.__bases__} | {name: value for name, value in members if not isinstance(value, skipped)}


def _write_class(cls: type, members: Members) -> None:
    for name, value in _read_class(cls).items():
        if name not in members:
            delattr(cls, name)
        elif value is not members[name]:
            setattr(cls, name, members[name])


@functools.lru_cache(maxsize=1 << 12)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return tuple(dict.fromkeys([*code.co_names, *(name for names in inner for name in names)]))


def _read_globals(owner: tuple[Members, tuple[str, ...]]) -> Members:
    namespace, names = owner
    return {name: namespace[name] for name in names if name in namespace and not name.startswith("__")}


def _write_globals(owner: tuple[Members, tuple[str, ...]], members: Members) -> None:
    for name in _read_globals(owner).keys() - members.keys():
        del owner[0][name]
    owner[0].update(members)


def _read_cells(cells: dict[str, types.CellType]) -> Members:
    members = {}
    for name, cell in cells.items():
        with contextlib.suppress(ValueError):  # It has no value yet.
            members[name] = cell.cell_contents
    return members


def _write_cells(cells: dict[str, types.CellType], members: Members) -> None:
    for name, value in members.items():
        cells[name].cell_contents = value


def _read_autograd(leaf: torch.Tensor) -> Members:
    gradient, hooks = leaf.grad if leaf.is_leaf else None, _torch.gradient_hooks(leaf)
    return {"grad": gradient, "requires_grad": leaf.requires_grad, "hooks": len(hooks)}


def _write_autograd(leaf: torch.Tensor, members: Members) -> None:
    if not leaf.is_leaf:
        leaf.detach_()
    leaf.grad, leaf.requires_grad = members["grad"], members["requires_grad"]
    _torch.drop_later_hooks(leaf, members["hooks"])


def _write_bytes(items: bytearray | array.array[int], members: Members) -> None:
    saved = members[_CONTENTS]
    items[:] = array.array(items.typecode, saved) if isinstance(items, array.array) else saved


def _write_array(items: Any, members: Members) -> None:
    items[...] = sys.modules["numpy"].frombuffer(members[_CONTENTS], items.dtype).reshape(items.shape)


def _read_generator(generator: Any) -> Members:
    return {_CONTENTS: pickle.dumps(generator.__getstate__())}


def _write_generator(generator: Any, members: Members) -> None:
    generator.__setstate__(pickle.loads(members[_CONTENTS]))
