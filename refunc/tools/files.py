"""Reading and writing the command line's files, with errors of one line."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import torch
from torch.export import ExportedProgram

from refunc import _torch
from refunc.errors import InputError, brief


class Archive:
    """A .pt2 file. Its programs are loaded one at a time."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        with _reading(path):
            self._zip = _opened(file)
            self._members = _members(self._zip)
            self._is_legacy = _torch.LEGACY_PROGRAM in self._members
            self.names = ["model"] if self._is_legacy else _torch.program_names(self._members)
            if not self.names:
                compiled = any(name.startswith("data/aotinductor/") for name in self._members)
                kind = "an AOTInductor package" if compiled else "a .pt2 archive"
                raise InputError(f"it is {kind} that holds no exported program; make one with torch.export.save")

    def load(self, name: str) -> ExportedProgram:
        with _reading(self._path):
            try:
                self._file.seek(0)
                return torch.export.load(self._file) if self._is_legacy else _torch.load_program(self._file, name)
            except Exception as error:
                raise _load_failure(name, error) from error

    @contextlib.contextmanager
    def rewritten(self, file: IO[bytes]) -> Iterator[Callable[[str, ExportedProgram], None]]:
        """A new archive with all that this one holds besides its programs. The function given adds a program."""
        writer = _torch.ArchiveWriter(file)

        def add(name: str, program: ExportedProgram) -> None:
            try:
                writer.add_program(name, program)
            except Exception as error:
                raise InputError(f"torch cannot save the result ({brief(error)})") from error

        try:
            with _reading(self._path):
                for name, info in _torch.other_members(self._zip, self._members).items():
                    writer.add_member(name, self._zip.read(info))
            yield add
        finally:
            writer.close()


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    with _reading(path):
        file = path.open("rb")
    with file:
        yield Archive(path, file)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or brief(error)}") from error
    except (zipfile.BadZipFile, zlib.error, json.JSONDecodeError, KeyError) as error:
        raise InputError(f"cannot read {path}: the archive is cut short or damaged") from error
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _opened(file: IO[bytes]) -> zipfile.ZipFile:
    start = file.read(4)
    if not start:
        raise InputError("the file is empty")
    if not (zipfile.is_zipfile(file) or b"PK\x03\x04".startswith(start)):
        raise InputError("it is not a .pt2 archive")
    return zipfile.ZipFile(file)


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """By their names inside the one folder that torch puts them in."""
    files = {info.filename: info for info in archive.infolist() if not info.is_dir()}
    if _torch.LEGACY_PROGRAM in files:
        return files
    members = {name.partition("/")[2] or name: info for name, info in files.items()}
    if "data.pkl" in members:
        kind = "TorchScript module" if "constants.pkl" in members else "torch.save checkpoint"
        raise InputError(f"it is a {kind}, not an exported program; make one with torch.export.save")
    if "archive_format" not in members:
        raise InputError("it is a zip file, but not a .pt2 archive")
    folder = members["archive_format"].filename.removesuffix("archive_format")
    if stray := next((name for name in files if not name.startswith(folder)), None):
        raise InputError(f"its member {stray} lies outside {folder}, where torch cannot load it")
    return members


def _load_failure(name: str, error: BaseException) -> InputError:
    if unknown := _torch.UNKNOWN_OP.search(f"{error} {error.__cause__}"):
        return InputError(
            f"it calls the unknown op {unknown[1].rstrip('.')}; name the module that defines it with --import"
        )
    return InputError(f"torch cannot load its program `{name}` ({brief(error)})")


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
