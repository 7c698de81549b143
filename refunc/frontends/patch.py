"""Putting refunc in the place of torch's own lowering, for the hosts that call it on their user's behalf."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.export import ExportedProgram

from refunc import _torch, calls
from refunc.decompose.table import Table
from refunc.errors import RefuncError, UnsupportedWriteError, brief, warn
from refunc.fallback import gate
from refunc.frontends import aot, host_state
from refunc.frontends import run_decompositions as lowering

_lock = threading.Lock()
_blocks: list[object] = []  # One for each that has been entered, in any thread, and not left.
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def patch_torch() -> Iterator[None]:
    """Inside it, `ExportedProgram.run_decompositions`, `aot_export_module` and `aot_export_joint_with_descriptors`
    are refunc's, in every thread.

    What refunc cannot take goes to torch with a `RefuncWarning`,
    unless torch is known to get it wrong. It nests, and the last block to end restores torch.
    """
    _torch.stock_aot_export_module(), _torch.stock_joint_with_descriptors()  # They are remembered from here on.
    replacements = {
        _run_decompositions: ExportedProgram,
        _aot_export_module: _torch.aot_autograd_module(),
        _aot_export_joint_with_descriptors: _torch.aot_autograd_module(),
    }
    with _lock:
        for function, owner in () if _blocks else replacements.items():
            name = function.__name__.removeprefix("_")
            _undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, function)
        _blocks.append(None)
    try:
        yield
    finally:
        with _lock:
            _blocks.pop()
            if not _blocks:
                _undo.close()


def _is_for_torch() -> bool:
    """A module that imported a name during the patch keeps it afterwards. And torch's part of a call stays torch's."""
    return not _blocks or calls.is_under_way()


def _run_decompositions(
    self: ExportedProgram, decomp_table: Table | None = None, decompose_custom_triton_ops: bool = False
) -> ExportedProgram:
    if _is_for_torch():
        stock: Any = _torch.STOCK_RUN_DECOMPOSITIONS
        return stock(self, decomp_table, decompose_custom_triton_ops)
    return run_decompositions(
        self, decomp_table, decompose_custom_triton_ops, sys._getframe(1).f_globals.get("__name__", "")
    )


def _aot_export_module(*args: object, **kwargs: object) -> object:
    return (_torch.stock_aot_export_module() if _is_for_torch() else aot_export_module)(*args, **kwargs)


def _aot_export_joint_with_descriptors(*args: object, **kwargs: object) -> object:
    # Without functionalization the caller wants the writes, a table's too.
    is_for_torch = _is_for_torch() or kwargs.get("disable_functionalization")
    return (_torch.stock_joint_with_descriptors() if is_for_torch else aot_export_joint_with_descriptors)(
        *args, **kwargs
    )


@calls.public
def run_decompositions(program: ExportedProgram, table: Table | None, triton_ops: bool, host: str) -> ExportedProgram:
    with _fallbacks_announced():
        lowered = lowering.run_for_host(program, table, triton_ops)
    host_state.keep_or_refuse(lowered, host)
    return lowered


@calls.public
def aot_export_module(*args: object, **kwargs: object) -> object:
    return _or_by_torch(aot.aot_export_module, _torch.stock_aot_export_module(), *args, **kwargs)


@calls.public
def aot_export_joint_with_descriptors(*args: object, **kwargs: object) -> object:
    return _or_by_torch(aot.joint_with_descriptors, _torch.stock_joint_with_descriptors(), *args, **kwargs)


def _or_by_torch(
    ours: Callable[..., object], torchs: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    with _fallbacks_announced():
        try:
            return ours(*args, **kwargs)
        except UnsupportedWriteError:
            raise  # It has let torch try, wherever torch is right.
        except Exception as error:
            gate.allow(_reason(error), None)
        return torchs(*args, **kwargs)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, RefuncError) else f"refunc failed with {brief(error)}"


@contextlib.contextmanager
def _fallbacks_announced() -> Iterator[None]:
    yield
    for reason in dict.fromkeys(calls.tally().fallbacks):
        warn(f"torch's own lowering did a part of this call: {reason}")
