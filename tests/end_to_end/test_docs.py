"""Every example in the README and the notes, run as a reader would run it."""

import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from benchmarks.tables import headline_table, pasted
from packaging.requirements import Requirement

import refunc
from refunc.tools.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "notes").glob("*.md"))]
EXTRAS = ("executorch", "onnxruntime", "tvm")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.M | re.S)


def assert_printed(section, printed):
    """In a `text` block, " ..." stands for the rest of a line."""
    for shown in blocks(section, "text"):
        assert re.search(re.escape(shown).replace(re.escape(" ...\n"), ".*\n"), printed), printed


SECTIONS = {
    f"{page.stem}: {section.splitlines()[0]}": section
    for page in PAGES
    for section in re.split(r"^#{1,2} (?=[^\n]*\n\n)", page.read_text(encoding="utf-8"), flags=re.M)
    if blocks(section, "python") or blocks(section, "console")
}


@pytest.mark.parametrize("name", SECTIONS)
def test_section_runs_and_prints_what_it_shows(name, tmp_path, monkeypatch, capsys):
    """The Python blocks of a section are one program. A `text` block is what that prints."""
    section = SECTIONS[name]
    code = "".join(blocks(section, "python"))
    for extra in filter(code.__contains__, EXTRAS):
        pytest.importorskip(extra)
    if "SmolLM2" in code and not os.environ.get("REFUNC_PRETRAINED"):
        code = code.replace("dtype=torch.float32)", "dtype=torch.float32, num_hidden_layers=2)")
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(code, encoding="utf-8")
    runpy.run_path(str(tmp_path / "model.py"))
    assert_printed(section, capsys.readouterr().out)
    for command, shown in re.findall(r"^\$ refunc (.*)\n((?:[^$].*\n)*)", "".join(blocks(section, "console")), re.M):
        main(shlex.split(command))
        assert capsys.readouterr().out == shown


def installed_with(name):
    """The top-level files and folders of a distribution, and of all that it requires."""
    distribution = metadata.distribution(name)
    found = {top: distribution.locate_file(top) for top in {file.parts[0] for file in distribution.files} - {".."}}
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            found |= installed_with(requirement.name)
    return found


def test_the_first_example_needs_only_torch_and_networkx(tmp_path):
    for name, path in {**installed_with("torch"), **installed_with("networkx"), "refunc": ROOT / "refunc"}.items():
        (tmp_path / name).symlink_to(path)
    section = SECTIONS["README: refunc"]
    code = f"import importlib.util\nassert not importlib.util.find_spec('pytest')\n{blocks(section, 'python')[0]}"
    done = subprocess.run([sys.executable, "-E", "-S", "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_printed(section, done.stdout)


def anchors(page):
    prose = re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_make_targets_exist_and_no_example_is_left_out(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.M)) <= set(targets)
    assert set(re.findall(r"^```(\w+)$", text, re.M)) <= {"python", "text", "console", "sh"}


def test_the_architecture_names_modules_that_exist():
    text = (ROOT / "notes" / "architecture.md").read_text(encoding="utf-8")
    paths = re.findall(r"`(?!tests/|refunc/|passes/`)(\w+/[\w/]+)(?:\.py)?`", text)
    paths = [path for path in paths if not path.startswith(("distilbert/", "HuggingFaceTB/"))]
    assert paths
    assert [path for path in paths if not any((ROOT / "refunc" / f"{path}{end}").exists() for end in ("", ".py"))] == []


def test_a_benchmarks_table_takes_the_place_of_the_one_with_its_heading():
    page = "| a | b |\n| --- | --- |\n| 1 | 2 |\n| 3 | 4 |\n\nText.\n\n| a |\n| --- |\n| 5 |\n"
    assert pasted(page, [["| a | b |", "| --- | --- |", "| 6 | 7 |"]]) == page.replace(
        "| 1 | 2 |\n| 3 | 4 |", "| 6 | 7 |"
    )
    with pytest.raises(LookupError, match="no table"):
        pasted(page, [["| c |"]])


def test_the_readmes_figures_follow_from_the_measured_ones():
    table = headline_table((ROOT / "notes" / "performance.md").read_text(encoding="utf-8"))
    assert "\n".join(table) in (ROOT / "README.md").read_text(encoding="utf-8")


PUBLIC = {name: getattr(package, name) for package in (refunc, refunc.passes) for name in package.__all__}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_reference_has_each_public_name_with_its_signature(name):
    reference, value = (ROOT / "notes" / "reference.md").read_text(encoding="utf-8"), PUBLIC[name]
    if inspect.isfunction(value) or name in refunc.passes.__all__:
        parameters = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
        assert f"`{name}{inspect.Signature(parameters)}`" in reference
    else:
        assert re.search(rf"[`.]{name}`", reference)
