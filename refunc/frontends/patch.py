"""Putting refunc in the place of torch's own lowering, for the hosts that call it on their user's behalf."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch.export import ExportedProgram

from refunc import _torch, calls
from refunc.decompose.table import Table
from refunc.driver.run import is_plainly_functional
from refunc.errors import RefuncError, TorchFaultError, UnsupportedWriteError, brief, warn
from refunc.frontends import aot, handover
from refunc.frontends import run_decompositions as lowering

_lock = threading.Lock()
_blocks: list[object] = []  # One for each that has been entered, in any thread, and not left.
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def patch_torch() -> Iterator[None]:
    """Inside it, `ExportedProgram.run_decompositions` and `aot_export_module` are refunc's, in every thread.

    The first lowers with `for_runtime=True`. What refunc cannot take goes to torch with a `RefuncWarning`,
    unless torch is known to get it wrong. It nests, and the last block to end restores torch.
    """
    _torch.stock_aot_export_module()  # It is remembered from here on.
    replacements = {ExportedProgram: _run_decompositions, _torch.aot_autograd_module(): _aot_export_module}
    with _lock:
        for owner, function in () if _blocks else replacements.items():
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
    lower: Any = _torch.STOCK_RUN_DECOMPOSITIONS if _is_for_torch() else run_decompositions
    return lower(self, decomp_table, decompose_custom_triton_ops)


def _aot_export_module(*args: Any, **kwargs: Any) -> object:
    return (_torch.stock_aot_export_module() if _is_for_torch() else aot_export_module)(*args, **kwargs)


@calls.public
def run_decompositions(program: ExportedProgram, table: Table | None, triton_ops: bool) -> ExportedProgram:
    with _handovers_announced():
        try:
            return lowering.run_decompositions(program, table, triton_ops, for_runtime=True)
        except TorchFaultError:
            raise
        except Exception as error:
            reason = _reason(error)
        cause = reason if is_plainly_functional(program) else RefuncError(reason)
        return handover.retraced(program, cause, table, triton_ops, for_runtime=True)


@calls.public
def aot_export_module(*args: Any, **kwargs: Any) -> object:
    with _handovers_announced():
        try:
            return aot.aot_export_module(*args, **kwargs)
        except UnsupportedWriteError:
            raise  # It has let torch try, wherever torch is right.
        except Exception as error:
            handover.allow(_reason(error), None)
        return _torch.stock_aot_export_module()(*args, **kwargs)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, RefuncError) else f"refunc failed with {brief(error)}"


@contextlib.contextmanager
def _handovers_announced() -> Iterator[None]:
    yield
    for reason in dict.fromkeys(calls.tally().handovers):
        warn(f"torch's own lowering did a part of this call: {reason}")
