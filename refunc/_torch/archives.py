"""Reading and writing .pt2 archives a program at a time, which torch's public functions cannot."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Iterable
from typing import IO

from torch.export import ExportedProgram

UNKNOWN_OP = re.compile(r"(?:failed to resolve|Unsupported target type for node.*?|target=)'?(?:torch\.ops\.)([\w.]+)")
LEGACY_PROGRAM = "serialized_exported_program.json"

_PROGRAM = re.compile(r"models/(.*)\.json")
_WRITERS_OWN = {"archive_format", "archive_version", "byteorder", "version", ".data/version", ".data/serialization_id"}


def program_names(members: Iterable[str]) -> list[str]:
    return [found[1] for found in map(_PROGRAM.fullmatch, members) if found]


def load_program(file: IO[bytes], name: str) -> ExportedProgram:
    """One program, without the compiled models that `load_pt2` would start."""
    from torch.export.pt2_archive import _package

    file.seek(0)
    reader = _package.PT2ArchiveReader(file)
    if (version := str(reader.archive_version())) != _package.ARCHIVE_VERSION_VALUE:
        raise ValueError(f"the archive has version {version}, and this torch reads {_package.ARCHIVE_VERSION_VALUE}")
    return _package._load_exported_programs(reader, [f"models/{name}.json"], None)[name]


def other_members(archive: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo]) -> dict[str, zipfile.ZipInfo]:
    """The members that belong to no program, under the names that they have in a new archive."""
    if LEGACY_PROGRAM in members:
        kept = (name for name in members if name != "version" and not name.startswith("serialized_"))
        return {re.sub("^extra_files/", "extra/", name): members[name] for name in kept}
    owned = set(_WRITERS_OWN)
    for name in program_names(members):
        owned |= {f"models/{name}.json", f"data/sample_inputs/{name}.pt"}
        for kind in ("weights", "constants"):
            config = f"data/{kind}/{name}_{kind}_config.json"
            payloads = json.loads(archive.read(members[config]))["config"].values() if config in members else ()
            owned |= {
                config,
                f"data/{kind}/{name}.pt",
                *(f"data/{kind}/{payload['path_name']}" for payload in payloads),
            }
    return {name: info for name, info in members.items() if name not in owned}


class ArchiveWriter:
    """torch's writer aborts the process on an I/O error, so errors are held back from it, and raised by `close`."""

    def __init__(self, file: IO[bytes]) -> None:
        from torch.export.pt2_archive import PT2ArchiveWriter

        self._sink = _Sink(file)
        self._writer = PT2ArchiveWriter(self._sink)  # type: ignore[arg-type]

    def add_member(self, name: str, data: bytes) -> None:
        self._writer.write_bytes(name, data)

    def add_program(self, name: str, program: ExportedProgram) -> None:
        from torch.export.pt2_archive._package import _package_exported_programs

        _package_exported_programs(self._writer, {name: program})

    def close(self) -> None:
        self._writer.__exit__()
        if self._sink.failure:
            raise self._sink.failure


class _Sink:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.failure: BaseException | None = None

    def write(self, data: memoryview) -> None:
        try:
            if self.failure is None:
                self.file.write(data)
        except (OSError, KeyboardInterrupt) as error:
            self.failure = error
