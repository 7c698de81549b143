"""What surrounds each public call: one line in the log, and the error for a torch that lacks something."""

from __future__ import annotations

import contextvars
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

import torch

from refunc.errors import check_torch_version

_P = ParamSpec("_P")
_T = TypeVar("_T")
logger = logging.getLogger("refunc")
logger.addHandler(logging.NullHandler())


@dataclass
class Tally:
    """What has happened so far in one public call."""

    writes: int = 0
    fallbacks: list[str] = field(default_factory=list)  # Why torch did a part.


_current: contextvars.ContextVar[Tally | None] = contextvars.ContextVar("refunc", default=None)


def tally() -> Tally:
    return _current.get() or Tally()


def is_under_way() -> bool:
    return _current.get() is not None


def public(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Mark a function, or the `__call__` of a pass, as an entry point. Calls within it count towards its line."""

    @functools.wraps(function)
    def logged(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if is_under_way():
            return function(*args, **kwargs)
        name = type(args[0]).__name__ if function.__name__ == "__call__" else function.__name__
        counts, start, sizes = Tally(), time.perf_counter(), _node_counts(*args, *kwargs.values())[:1]
        token, ending = _current.set(counts), ""
        try:
            result = function(*args, **kwargs)
            sizes += _node_counts(result[0] if isinstance(result, tuple) and result else result)
            return result
        except Exception as error:
            ending = f"; raised {type(error).__name__}"
            check_torch_version(error)
            raise
        finally:
            _current.reset(token)
            summary = " -> ".join(map(str, sizes or [0])), counts.writes, time.perf_counter() - start
            torchs = "".join(
                f"; torch did a part: {' '.join(reason.split())}" for reason in dict.fromkeys(counts.fallbacks)
            )
            logger.info("%s: %s nodes, %d writes removed, %.3f s%s", name, *summary, torchs + ending)

    return logged


def _node_counts(*values: object) -> list[int]:
    holders = torch.fx.GraphModule, torch.export.ExportedProgram
    graphs = (value.graph if isinstance(value, holders) else value for value in values)
    return [len(graph.nodes) for graph in graphs if isinstance(graph, torch.fx.Graph)]
