"""The errors that refunc raises on purpose, and how they point at the user's code."""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

NEWEST_TESTED_TORCH = "2.16"

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+), in (?P<function>.*)(?:\n {2,}(?!File ")(?P<code>\S.*))?')
_LIBRARY_FILE = re.compile(r"(^|[/\\])torch[/\\]|^<eval_with_key>")


class RefuncError(Exception):
    """The base of every error that refunc raises on purpose."""


class InputError(RefuncError):
    """An argument is not what the function needs."""


class UnsupportedWriteError(RefuncError):
    """A write cannot be removed exactly, or what a call does is unknown."""


class TorchFaultError(UnsupportedWriteError):
    """refunc cannot take the graph, and torch is known to get it wrong."""


class TorchVersionError(RefuncError, ImportError):
    """The installed torch lacks something that this feature needs."""


class DecompositionError(RefuncError):
    """A decomposition failed, or does not stand for its op."""


class NotFunctionalError(RefuncError):
    """`verify` found writes."""


class MismatchError(RefuncError):
    """`compare` found a difference."""


class PassError(RefuncError):
    """A pass in a pipeline failed."""


class RefuncWarning(UserWarning):
    """The category of every warning that refunc gives."""


class DecompositionCycleWarning(RefuncWarning):
    """A table leads from an op back to the same call, so the op was kept."""


class Unsupported(Exception):
    """A reason to refuse, raised by code that does not know which node is to blame."""


class FakeRunError(Exception):
    """A call does not run on fake tensors. Its text is the type and first line of the cause."""


class SourceLine(NamedTuple):
    file: str
    line: int
    function: str
    code: str

    def __str__(self) -> str:
        name = re.split(r"[/\\]", self.file)[-1]
        return f"{name}:{self.line} in {self.function}" + (f": {self.code}" if self.code else "")


def source_line(node: Node) -> SourceLine | None:
    """The innermost frame of the node's stack trace, preferring frames outside torch."""
    frames = list(_FRAME.finditer(node.meta.get("stack_trace") or ""))
    frames = [frame for frame in frames if not _LIBRARY_FILE.search(frame["file"])] or frames
    if not frames:
        return None
    last = frames[-1]
    return SourceLine(last["file"], int(last["line"]), last["function"], (last["code"] or "").strip())


def op_name(target: object) -> str:
    if isinstance(target, str) or hasattr(target, "overloadpacket"):
        return str(target)
    return getattr(target, "__name__", str(target))


def located(node: Node) -> str:
    """The node, its op and, on a second line, its source line if it has one."""
    source = source_line(node)
    return f"`{node.name}` ({op_name(node.target)})" + (f"\n  {source}" if source else "")


def refusal(node: Node, reason: object) -> UnsupportedWriteError:
    return UnsupportedWriteError(f"cannot functionalize {located(node)}\n  {reason}")


@contextlib.contextmanager
def blaming(node: Node) -> Iterator[None]:
    """Name the node in a refusal, or in a decomposition's failure, that comes from within."""
    try:
        yield
    except Unsupported as reason:
        raise refusal(node, reason) from reason.__cause__
    except DecompositionError as error:
        raise DecompositionError(f"{error}\n  at {located(node)}") from error.__cause__


def brief(error: BaseException) -> str:
    """The type and first line of someone else's exception."""
    lines = str(error).strip().splitlines()
    return type(error).__name__ + (f": {lines[0]}" if lines else "")


def check_torch_version(error: BaseException | None) -> None:
    """Raise `TorchVersionError` if this error, or a cause of it, is `refunc._torch` asking for a name that is gone."""
    while error is not None:
        if isinstance(error, TorchVersionError):
            raise error
        # torch's own `__getattr__`, and the import system, may stand between the question and the error.
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name != "__getattr__"]
        asking = [name for frame in frames if not (name := frame.f_globals.get("__name__", "")).startswith("importlib")]
        if isinstance(error, ImportError | AttributeError) and asking and asking[-1].startswith("refunc._torch"):
            raise TorchVersionError(
                f"torch {torch.__version__} lacks what refunc needs here ({error}). "
                f"The newest torch that refunc is tested with is {NEWEST_TESTED_TORCH}: use that, or a newer refunc."
            ) from error
        error = error.__cause__


def warn(message: str, category: type[RefuncWarning] = RefuncWarning) -> None:
    """Warn at the first line outside refunc."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())]
    own = next((depth for depth, name in enumerate(modules) if name.partition(".")[0] != "refunc"), 0)
    warnings.warn(message, category, stacklevel=own + 1)
