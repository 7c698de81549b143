"""The command line and its report."""

import html.parser
import json
import os
import pty
import resource
import subprocess
import sys
import zipfile

import pytest
import torch
from cases import field, workloads
from oracle import assert_no_writes, module, ops
from torch.export.pt2_archive._package import load_pt2, package_pt2

import refunc
from refunc.tools.cli import main


def forward(self, x):
    y = x + 1
    y[0].mul_(len("<script>alert(1)</script>"))
    self.total.add_(y.sum())
    return y


def build():
    return module(forward, {"total": torch.zeros(())})


def save(program, path):
    with path.open("wb") as file:
        torch.export.save(program, file)
    return path


def load(path):
    with path.open("rb") as file:
        return torch.export.load(file)


@pytest.fixture
def model(tmp_path):
    return save(torch.export.export(build(), (torch.ones(2, 3),)), tmp_path / "mein Modell größer.pt2")


def run(*argv):
    return main([str(word) for word in argv])


def test_check_lists_writes_with_source_lines(model, capsys):
    assert run("check", model) == 1
    assert "self.total.add_(y.sum())" in capsys.readouterr().out
    assert run("check", model, "--json") == 1
    first, _ = json.loads(capsys.readouterr().out)["writes"]
    assert (first["op"], first["storage"], first["path"], first["source"]["function"]) == (
        "aten.mul_.Tensor",
        "add",
        ["select"],
        "forward",
    )


@pytest.mark.parametrize("in_place", [False, True])
def test_fix(model, in_place, capsys):
    output = model if in_place else model.with_name("ohne Schreiben ü.pt2")
    assert run("fix", model, "-o", output) == 0
    assert "equals the original" in capsys.readouterr().out
    assert set(model.parent.iterdir()) == {model, output}
    assert run("check", output) == 0
    assert_no_writes(load(output))
    assert load(output).state_dict["total"] == 0
    refunc.compare(build(), load(output), (torch.randn(2, 3),))


def foreign_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "hello")


BAD_FILES = {
    "No such file": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:900]),
    "not a .pt2 archive": lambda path: path.write_text("hello"),
    "a zip file, but": foreign_zip,
    "torch.save checkpoint": lambda path: torch.save(build().state_dict(), path),
}


def assert_one_line(capsys, cause):
    out, err = capsys.readouterr()
    assert not out and len(err.splitlines()) == 1 and cause in err


@pytest.mark.parametrize("cause", BAD_FILES)
@pytest.mark.parametrize("command", ["check", "fix", "explain"])
def test_bad_file(model, cause, command, capsys):
    BAD_FILES[cause](model)
    assert run(command, model, *(["-o", model.with_name("out")] if command != "check" else [])) == 2
    assert_one_line(capsys, cause)
    assert set(model.parent.iterdir()) <= {model}


@pytest.mark.parametrize("command", ["fix", "explain"])
@pytest.mark.parametrize("output", ["missing/out", ".", "mein Modell größer.pt2/out"])
def test_unwritable_output(model, command, output, capsys):
    assert run(command, model, "-o", model.parent / output) == 2
    assert_one_line(capsys, "cannot write")
    assert list(model.parent.iterdir()) == [model]


def test_refusal_keeps_the_old_output(tmp_path, capsys):
    overlapping = module(lambda self, x: x.clone().unfold(0, 2, 1).add_(1))
    path = save(torch.export.export(overlapping, (torch.ones(3),)), tmp_path / "a.pt2")
    before = path.read_bytes()
    assert run("fix", path, "-o", path) == 2
    assert_one_line(capsys, "overlap")
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    assert run("explain", path, "-o", tmp_path / "a.html") == 0
    assert "cannot rewrite" in (tmp_path / "a.html").read_text()


def command_line(*argv, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(
        [sys.executable, "-m", "refunc", *map(str, argv)], text=True, env=environment, stdout=subprocess.PIPE, **options
    )


def test_unknown_custom_op(tmp_path):
    case = field.CASES["custom_op_on_view"]()
    path = save(torch.export.export(case.module, case.args), tmp_path / "a.pt2")
    failed = command_line("check", path, stderr=subprocess.PIPE)
    assert failed.returncode == 2 and len(failed.stderr.splitlines()) == 1
    assert "unknown op refunc_tests.scale_" in failed.stderr
    terminal, child = pty.openpty()
    assert command_line("check", path, "--import", "cases.field", stderr=child).returncode == 1
    assert b"loading..." in os.read(terminal, 4096)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attrs).keys()

    def handle_data(self, data):
        self.text += data


def test_report_is_offline_and_shows_markup_as_text(model):
    assert run("explain", model, "-o", model.with_name("report.html")) == 0
    page = Page(model.with_name("report.html").read_text(encoding="utf-8"))
    assert page.tags.count("svg") == 4 and "script" not in page.tags
    assert "<script>alert(1)</script>" in page.text and "1 copy added, 24 bytes" in page.text


def test_report_draws_repeated_layers_once():
    pages = [Page(refunc.analyze(workloads.llama(layers)[0])._repr_html_()) for layers in (1, 3)]
    assert pages[0].tags.count("svg") == pages[1].tags.count("svg") == 4


def test_help_warns_about_untrusted_files(capsys):
    for argv in ([], ["check"], ["fix"], ["explain"]):
        with pytest.raises(SystemExit):
            run(*argv, "--help")
        assert "can run code" in " ".join(capsys.readouterr().out.split())


def test_demo(capsys):
    assert run("demo") == 0
    out = capsys.readouterr().out
    assert "entirely functional graph" in out and "aten.masked_fill.Scalar" in out
    assert float(out.split("difference from eager:")[1]) < 1e-5


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def several(tmp_path):
    clean = torch.export.export(torch.nn.Linear(3, 2), (torch.ones(2, 3),))
    programs = {"model": clean, "décodeur": torch.export.export(build(), (torch.ones(2, 3),))}
    path = tmp_path / "several.pt2"
    package_pt2(path, exported_programs=programs, extra_files={"a/é.txt": "cat"}, executorch_files={"p": b"\xff\0"})
    return path


def test_every_program_of_an_archive_is_checked_and_explained(several, capsys):
    assert run("check", several) == 1
    assert "program `model`:\nno writes\nprogram `décodeur`:\n" in capsys.readouterr().out
    run("check", several, "--json")
    assert [write["program"] for write in json.loads(capsys.readouterr().out)["writes"]] == ["décodeur"] * 2
    assert run("explain", several, "-o", several.with_name("report.html")) == 0
    text = Page(several.with_name("report.html").read_text(encoding="utf-8")).text
    assert "several.pt2: décodeur" in text and "No writes" in text and "2 writes" in text


def test_fix_keeps_every_member_of_an_archive(several):
    before, weight = members(several), load(several).state_dict["weight"]
    assert run("fix", several, "-o", several) == 0 and run("check", several) == 0
    after, programs = members(several), load_pt2(several).exported_programs
    assert after.keys() == before.keys()
    assert all(after[name] == before[name] for name in ("extra/a/é.txt", "data/executorch/p"))
    assert torch.equal(programs["model"].state_dict["weight"], weight)
    refunc.compare(build(), programs["décodeur"], (torch.randn(2, 3),))


@pytest.mark.parametrize("command", ["check", "fix", "explain"])
def test_a_compiled_package_is_named(tmp_path, command, capsys):
    (tmp_path / "kernel.so").write_bytes(b"compiled")
    package_pt2(tmp_path / "a.pt2", aoti_files=[str(tmp_path / "kernel.so")])
    assert run(command, tmp_path / "a.pt2", *(["-o", tmp_path / "out"] if command != "check" else [])) == 2
    assert_one_line(capsys, "AOTInductor package that holds no exported program")


def test_a_disk_that_fills_up_leaves_the_old_file(model, capsys):
    before, limits = model.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    big = save(torch.export.export(torch.nn.Linear(300, 300), (torch.ones(300),)), model.with_name("big.pt2"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        assert run("fix", big, "-o", model) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_one_line(capsys, "cannot write")
    assert model.read_bytes() == before and set(model.parent.iterdir()) == {model, big}


def test_fix_ignores_memory_that_was_never_written(tmp_path):
    def forward(self, x):
        y = torch.empty(800, 40)
        y[:3] = x
        return y

    path = save(torch.export.export(module(forward), (torch.randn(3, 40),)), tmp_path / "a.pt2")
    assert run("fix", path, "-o", path) == 0 and not torch.are_deterministic_algorithms_enabled()


def test_fix_warns_of_state_that_the_export_advanced(tmp_path, capsys):
    model = module(lambda self, x: x + self.steps.add_(1), steps=torch.zeros(()))
    path = save(torch.export.export(model, (torch.ones(2),)), tmp_path / "a.pt2")
    assert run("fix", path, "-o", path) == 0
    assert "warning: the program writes to `steps`" in capsys.readouterr().err


def cached(self, x):
    self.cache[1] = self.linear(x)
    return self.cache.sum()


@pytest.mark.parametrize("flags", [["--core-aten"], ["--reinplace"], ["--core-aten", "--reinplace"]], ids=" ".join)
def test_fix_lowers_and_puts_writes_back(tmp_path, flags, capsys):
    model = module(cached, {"cache": torch.zeros(4, 2)}, linear=torch.nn.Linear(3, 2).requires_grad_(False))
    path = save(torch.export.export(model, (torch.ones(3),)), tmp_path / "a.pt2")
    assert run("fix", path, "-o", path, *flags) == 0 and "equals the original" in capsys.readouterr().out
    result = load(path)
    assert ("linear" not in ops(result)) == ("--core-aten" in flags)
    assert bool(refunc.analyze(result).writes) == ("--reinplace" in flags) and not result.state_dict["cache"].any()
    refunc.compare(model, result, (torch.randn(3),))


@pytest.mark.parametrize("fault", [lambda y: y + 1, lambda y: y], ids=["wrong", "right"])
def test_fix_sees_a_wrong_update_of_a_buffer(model, fault, monkeypatch, capsys):
    def forward(self, x):
        y = x + 1
        y[0].mul_(25)
        self.total.add_(fault(y.sum()))
        return y

    other = refunc.export(module(forward, {"total": torch.zeros(())}), (torch.ones(2, 3),))
    monkeypatch.setattr("refunc.tools.cli.functionalize", lambda program: other)
    assert run("fix", model, "-o", model) == (2 if fault(0) else 0)
    assert ("buffer `total`" in capsys.readouterr().err) == bool(fault(0))
