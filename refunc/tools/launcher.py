"""`refunc run`: a Python program inside `patch_torch`, run as `python` would run it."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Sequence
from pathlib import Path

from refunc.frontends.patch import patch_torch

USAGE = "refunc run SCRIPT [ARGS ...]\n       refunc run -m MODULE [ARGS ...]"
_for_the_process = contextlib.ExitStack()  # Threads and exit handlers outlast the program's last line.


def run(words: Sequence[str]) -> int:
    is_module = words[:1] == ["-m"]
    target, *arguments = words[is_module:] or [""]
    if not target or target.startswith("-"):
        print(f"usage: {USAGE}", file=sys.stderr)
        return 2
    if not is_module and not os.access(target, os.R_OK):
        print(f"refunc: cannot open {target!r}: it does not exist, or may not be read", file=sys.stderr)
        return 2
    sys.argv = [target, *arguments]
    _for_the_process.enter_context(patch_torch())
    try:
        (_run_module if is_module else _run_script)(target)
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _run_module(name: str) -> None:
    sys.path[0] = os.getcwd()
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_script(path: str) -> None:
    if pkgutil.get_importer(path) is not None:  # A folder or a zip file.
        runpy.run_path(path, run_name="__main__")
        return
    # Not `run_path`, which gives `__file__` and `argv[0]` one spelling, and takes `__main__` away at its end.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__, sys.path[0] = os.path.abspath(path), os.path.dirname(os.path.realpath(path))
    exec(compile(Path(path).read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))
