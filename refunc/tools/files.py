"""Reading and writing the command line's files, with errors of one line."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch
from torch.export import ExportedProgram

from refunc import _torch
from refunc.errors import InputError, brief


def load_program(path: Path) -> ExportedProgram:
    try:
        with path.open("rb") as file:
            _check_archive(file)
            file.seek(0)
            return _deserialize(file)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or brief(error)}") from error
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _check_archive(file: IO[bytes]) -> None:
    start = file.read(4)
    if not start:
        raise InputError("the file is empty")
    if not zipfile.is_zipfile(file):
        cut = b"PK\x03\x04".startswith(start)
        raise InputError("the archive is cut short or damaged" if cut else "it is not a .pt2 archive")
    try:
        names = {name.partition("/")[2] or name for name in zipfile.ZipFile(file).namelist()}
    except zipfile.BadZipFile as error:
        raise InputError("the archive is cut short or damaged") from error
    if "data.pkl" in names:
        kind = "TorchScript module" if "constants.pkl" in names else "torch.save checkpoint"
        raise InputError(f"it is a {kind}, not an exported program; make one with torch.export.save")
    if not names & {"archive_format", "serialized_exported_program.json"}:
        raise InputError("it is a zip file, but not a .pt2 archive")


class _Causes(logging.Handler):
    """torch logs why a load failed, then raises an error that does not say."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[BaseException] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            self.errors.append(record.exc_info[1])


def _deserialize(file: IO[bytes]) -> ExportedProgram:
    logger, causes = logging.getLogger("torch.export"), _Causes()
    saved = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [causes], False
    try:
        return torch.export.load(file)
    except Exception as error:
        cause = (*causes.errors, error)[0]
        if unknown := _torch.UNKNOWN_OP.search(f"{cause} {cause.__cause__}"):
            raise InputError(
                f"it calls the unknown op {unknown[1].rstrip('.')}; name the module that defines it with --import"
            ) from error
        raise InputError(f"torch cannot load it ({brief(cause)})") from error
    finally:
        logger.handlers, logger.propagate = saved


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once the body has succeeded, and leaves no trace otherwise."""
    target = Path(os.path.realpath(path))
    partial = target.parent / f".refunc-{secrets.token_hex(6)}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {path}: it is {'a directory' if target.is_dir() else 'not a regular file'}")
        if target.exists() and not os.access(target, os.W_OK):
            raise InputError(f"cannot write {path}: Permission denied")
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or brief(error)}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
