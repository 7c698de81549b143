"""The command line."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import importlib
import io
import json
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch.export import ExportedProgram

from refunc._torch import FakeTensor
from refunc.aliasing import scan
from refunc.driver.compare import compare_in_little_memory
from refunc.driver.reinplace import kept_copies, reinplace
from refunc.driver.run import functionalize
from refunc.errors import InputError, RefuncError, RefuncWarning, brief, op_name
from refunc.frontends.run_decompositions import run_decompositions
from refunc.ir.nested import leaves
from refunc.tools import launcher
from refunc.tools.analysis import analyze
from refunc.tools.demo import run_demo
from refunc.tools.files import Archive, open_archive, replacing
from refunc.tools.findings import Write, counted
from refunc.tools.op_list import Device, Gap, gap_to, gaps_as_json, lowered_to, read_dtypes, read_ops
from refunc.tools.report import html_page
from refunc.version import VERSION

_T = TypeVar("_T")
_TRUST = "Loading a .pt2 file can run code, so use only files that you trust."


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):  # All that follows is the program's.
        return launcher.run(words[1:])
    options = _parser().parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", RefuncWarning)
        try:
            status, errors = int(options.run(options)), []
        except RefuncError as error:
            status, errors = 2, [str(error)]
        except KeyboardInterrupt:
            return 130
    # A warning may be the cause of the error, as that of a misspelt op is.
    for message in (
        *(f"warning: {warning.message}" for warning in caught if issubclass(warning.category, RefuncWarning)),
        *errors,
    ):
        _complain(message)
    return status


def _complain(message: str) -> None:
    print("refunc:", _printable(" ".join(message.split())), file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="refunc", description="Find and remove writes in exported PyTorch programs.", epilog=_TRUST
    )
    parser.add_argument("--version", action="version", version=f"refunc {VERSION} (torch {torch.__version__})")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def on_file(
        name: str, run: Callable[[argparse.Namespace], int], summary: str, output: str | None = None
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, epilog=_TRUST)
        command.set_defaults(run=run)
        command.add_argument("file", type=Path, metavar="IN", help="a .pt2 file from torch.export.save")
        if output:
            command.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help=output)
        command.add_argument(
            "--import",
            dest="modules",
            action="append",
            default=[],
            metavar="MODULE",
            help="import this module first, for its custom ops",
        )
        return command

    check = on_file("check", _check, "list the writes; exit 0 if there are none, 1 if there are, 2 on bad input")
    check.add_argument("--json", action="store_true", help="print JSON")
    check.add_argument("--ops", type=Path, metavar="FILE", help="list the ops that are not in FILE instead")
    fix = on_file(
        "fix", _fix, "remove the writes, and check the result on the saved inputs", "the new .pt2 file; may be IN"
    )
    target = fix.add_mutually_exclusive_group()
    target.add_argument("--core-aten", action="store_true", help="also lower to Core ATen")
    target.add_argument("--ops", type=Path, metavar="FILE", help="also lower to the ops named in FILE, one a line")
    fix.add_argument("--reinplace", action="store_true", help="then write in place wherever that saves a copy")
    for command in (check, fix):
        _add_limits(command)
    on_file("explain", _explain, "write one offline page that shows each region before and after", "the HTML file")
    summary = "run a Python program as python would, with refunc's lowering in the place of torch's"
    commands.add_parser("run", help=summary, description=summary, usage=launcher.USAGE)
    demo = commands.add_parser("demo", help="show the problem and the fix on a small attention block")
    demo.set_defaults(run=lambda _: run_demo())
    return parser


def _add_limits(command: argparse.ArgumentParser) -> None:
    limits = command.add_argument_group("limits of the device", "Without --ops, its ops are those of Core ATen.")
    limits.add_argument("--max-rank", type=int, metavar="N", help="no tensor may have more dimensions")
    limits.add_argument(
        "--narrow",
        action="append",
        default=[],
        metavar="WIDE=NARROW",
        help="let one dtype stand for another inside the graph, as in int64=int32,float64=float32",
    )
    limits.add_argument("--approximate", action="store_true", help="also use rules that lose precision")


def _device(options: argparse.Namespace) -> Device | None:
    if options.max_rank is not None and options.max_rank < 1:
        raise InputError(f"--max-rank is at least 1; got {options.max_rank}")
    if not (options.ops or options.max_rank or options.narrow or options.approximate):
        return None
    return Device(
        options.ops and read_ops(options.ops), options.max_rank, read_dtypes(options.narrow), options.approximate
    )


@contextlib.contextmanager
def _progress(step: str) -> Iterator[None]:
    """Show the step and its time so far, on a terminal only."""
    done, start = threading.Event(), time.monotonic()

    def show() -> None:
        while True:
            print(f"\r\033[K{step}... {time.monotonic() - start:.0f} s", end="", file=sys.stderr, flush=True)
            if done.wait(0.5):
                print("\r\033[K", end="", file=sys.stderr, flush=True)
                return

    ticker = threading.Thread(target=show, daemon=True)
    if sys.stderr.isatty():
        ticker.start()
    try:
        yield
    finally:
        done.set()
        if ticker.ident is not None:
            ticker.join()


def _printable(text: str) -> str:
    """Text from a file must not steer the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)


@contextlib.contextmanager
def _opened(options: argparse.Namespace) -> Iterator[Archive]:
    for name in options.modules:
        sys.path.append(".")
        try:
            importlib.import_module(name)
        except Exception as error:
            raise InputError(f"cannot import {name} ({brief(error)})") from error
        finally:
            sys.path.remove(".")
    with open_archive(options.file) as archive:
        yield archive


def _for_programs(archive: Archive, work: Callable[[str, ExportedProgram], _T]) -> dict[str, _T]:
    """What `work` gives for each program, under a label that is empty for the only one of an ordinary file."""
    results = {}
    for name in archive.names:
        label = "" if archive.names == ["model"] else f"program `{name}`: "
        with _progress("loading"):
            program = archive.load(name)
        try:
            results[label] = work(name, program)
        except RefuncError as error:
            raise RefuncError(f"{label}{error}") from error
        del program
        gc.collect()  # A graph holds cycles, and with them the weights.
    return results


class _Checked(NamedTuple):
    name: str
    text: str
    writes: list[dict[str, object]]
    gap: Gap | None


def _check(options: argparse.Namespace) -> int:
    def checked(name: str, program: ExportedProgram) -> _Checked:
        with _progress("analyzing"):
            analysis, gap = analyze(program), gap_to(device, program) if device else None
        return _Checked(name, str(gap or analysis), [_as_json(name, write) for write in analysis.writes], gap)

    with _opened(options) as archive:
        device = _device(options)
        found = _for_programs(archive, checked)
    writes = [write for report in found.values() for write in report.writes]
    gaps = gaps_as_json({report.name: report.gap for report in found.values() if report.gap}) if device else {}
    if options.json:
        summary = {"file": str(options.file), "programs": archive.names, "functional": not writes, "writes": writes}
        print(json.dumps(summary | gaps, indent=2))
    else:
        print(_printable("\n".join(f"{label.strip()}\n{report.text}".lstrip() for label, report in found.items())))
    return 1 if gaps.get("missing", writes) else 0


def _as_json(program: str, write: Write) -> dict[str, object]:
    return {
        "program": program,
        "node": write.node.name,
        "op": op_name(write.node.target),
        "storage": write.base.name,
        "path": [view.name for view in write.path],
        "source": write.source and write.source._asdict(),
    }


def _fix(options: argparse.Namespace) -> int:
    with replacing(options.output) as file, _opened(options) as archive, archive.rewritten(file) as add:
        device = _device(options)
        verdicts = _for_programs(
            archive, lambda name, program: _fixed(options, device, program, functools.partial(add, name))
        )
    summary = "\n".join(label + verdict for label, verdict in verdicts.items())
    print(_printable(f"wrote {options.output}:" + (" " if len(verdicts) == 1 else "\n") + summary))
    return 0


def _lowered(
    options: argparse.Namespace, device: Device | None, program: ExportedProgram
) -> tuple[ExportedProgram, list[str]]:
    """The result, and what was done."""
    with _progress("lowering" if options.core_aten or device else "removing writes"):
        writes = len(analyze(program).writes)
        if not device:
            result = run_decompositions(program) if options.core_aten else functionalize(program)
            return result, [f"removed {counted(writes, 'write')}", *["lowered to Core ATen"] * options.core_aten]
        result = lowered_to(device, program)
        target = f"the ops in {options.ops}" if options.ops else "Core ATen"
        writes = max(writes - len(analyze(result).writes), 0)
        return result, [f"removed {counted(writes, 'write')}", f"lowered to {target}"]


def _fixed(
    options: argparse.Namespace,
    device: Device | None,
    program: ExportedProgram,
    save: Callable[[ExportedProgram], None],
) -> str:
    result, done = _lowered(options, device, program)
    ops, narrow = (device.selects, device.narrow) if device else (None, None)
    # A write that the list has stays in place, and no signature declares it.
    signature, copies = (functionalize(result) if ops else result).graph_signature, []
    written = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
    if options.reinplace:
        with _progress("putting writes back"):
            copies = [
                f"  {copy.node.name}: {counted(copy.bytes, 'byte')} copied: {copy.reason}"
                for copy in kept_copies(result, ops=ops)
            ]
            result = reinplace(result, ops=ops)
            done.append(f"put {counted(len(scan.suspects(result.graph_module).writes), 'write')} back")
    with _progress("saving"):  # First, since the check runs on the very weights.
        save(result)
    verdict = "the file has no example inputs with data, so the result is not checked"
    if program.example_inputs is not None and _has_data(program):
        with _progress("checking against the original"):
            compare_in_little_memory(program, result, written, for_runtime=bool(device), narrow=narrow)
        rounding = (
            ", up to the rounding of the narrower dtypes" if any(d.is_floating_point for d in narrow or ()) else ""
        )
        verdict = f"it equals the original on the saved example inputs{rounding}"
    return "\n".join([f"{', '.join(done)}; {verdict}", *copies])


def _has_data(program: ExportedProgram) -> bool:
    tensors = leaves([program.example_inputs, program.state_dict], torch.Tensor)
    return not any(tensor.is_meta or isinstance(tensor, FakeTensor) for tensor in tensors)


def _explain(options: argparse.Namespace) -> int:
    if options.output.exists() and options.file.exists() and options.output.samefile(options.file):
        raise InputError(f"cannot write {options.output}: the report would replace the program that it describes")

    def drawn(name: str, program: ExportedProgram) -> tuple[str, int]:
        with _progress("drawing"):
            analysis = analyze(program)
            title = options.file.name + ("" if archive.names == ["model"] else f": {name}")
            return analysis._repr_html_(title), len(analysis.writes)

    with replacing(options.output) as file, _opened(options) as archive:
        bodies, counts = zip(*_for_programs(archive, drawn).values())
        file.write(html_page(options.file.name, bodies).encode("utf-8", "backslashreplace"))
    print(_printable(f"wrote {options.output}: {counted(sum(counts), 'write')}"))
    return 0
