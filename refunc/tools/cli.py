"""The command line."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import json
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from refunc._torch import FakeTensor
from refunc.driver.compare import compare
from refunc.driver.run import functionalize
from refunc.errors import InputError, RefuncError, brief, op_name
from refunc.ir.nested import leaves
from refunc.tools.analysis import analyze
from refunc.tools.demo import run_demo
from refunc.tools.files import load_program, replacing
from refunc.tools.findings import Write, counted
from refunc.tools.report import html_page

_TRUST = "Loading a .pt2 file can run code, so use only files that you trust."


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return int(options.run(options))
    except RefuncError as error:
        print("refunc:", _printable(" ".join(str(error).split())), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="refunc", description="Find and remove writes in exported PyTorch programs.", epilog=_TRUST
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def on_file(name: str, run: Any, summary: str, output: str | None = None) -> argparse.ArgumentParser:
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
    on_file("fix", _fix, "remove the writes, and check the result on the saved inputs", "the new .pt2 file; may be IN")
    on_file("explain", _explain, "write one offline page that shows each region before and after", "the HTML file")
    demo = commands.add_parser("demo", help="show the problem and the fix on a small attention block")
    demo.set_defaults(run=lambda _: run_demo())
    return parser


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


def _load(options: argparse.Namespace) -> ExportedProgram:
    for name in options.modules:
        sys.path.append(".")
        try:
            importlib.import_module(name)
        except Exception as error:
            raise InputError(f"cannot import {name} ({brief(error)})") from error
        finally:
            sys.path.remove(".")
    with _progress("loading"):
        return load_program(options.file)


def _check(options: argparse.Namespace) -> int:
    program = _load(options)
    with _progress("analyzing"):
        analysis = analyze(program)
    if options.json:
        writes = [_as_json(write) for write in analysis.writes]
        print(json.dumps({"file": str(options.file), "functional": not writes, "writes": writes}, indent=2))
    else:
        print(_printable(str(analysis)))
    return 1 if analysis.writes else 0


def _as_json(write: Write) -> dict[str, Any]:
    return {
        "node": write.node.name,
        "op": op_name(write.node.target),
        "storage": write.base.name,
        "path": [view.name for view in write.path],
        "source": write.source and write.source._asdict(),
    }


def _fix(options: argparse.Namespace) -> int:
    with replacing(options.output) as file:
        program = _load(options)
        with _progress("removing writes"):
            count = len(analyze(program).writes)
            result = functionalize(program)
        verdict = "the file has no example inputs with data, so the result is not checked"
        if _has_data(program):
            with _progress("checking against the original"):
                compare(program, result, *program.example_inputs)
            verdict = "it equals the original on the saved example inputs"
        with _progress("saving"):
            _save(result, file)
    print(_printable(f"wrote {options.output}: removed {counted(count, 'write')}; {verdict}"))
    return 0


def _has_data(program: ExportedProgram) -> bool:
    tensors = leaves([program.example_inputs, program.state_dict], torch.Tensor)
    return program.example_inputs is not None and not any(
        each.is_meta or isinstance(each, FakeTensor) for each in tensors
    )


def _save(program: ExportedProgram, file: Any) -> None:
    buffer = io.BytesIO()  # torch's writer aborts the process if the disk fails under it.
    try:
        torch.export.save(program, buffer)
    except Exception as error:
        raise InputError(f"torch cannot save the result ({brief(error)})") from error
    file.write(buffer.getbuffer())


def _explain(options: argparse.Namespace) -> int:
    if options.output.exists() and options.file.exists() and options.output.samefile(options.file):
        raise InputError(f"cannot write {options.output}: the report would replace the program that it describes")
    with replacing(options.output) as file:
        program = _load(options)
        with _progress("drawing"):
            analysis = analyze(program)
            file.write(
                html_page(options.file.name, [analysis._repr_html_(options.file.name)]).encode(
                    "utf-8", "backslashreplace"
                )
            )
    print(_printable(f"wrote {options.output}: {counted(len(analysis.writes), 'write')}"))
    return 0
