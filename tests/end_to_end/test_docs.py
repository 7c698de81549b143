"""Every example in the README and the notes, run as a reader would run it."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import refunc
from refunc.tools.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "notes").glob("*.md"))]
EXTRAS = ("executorch", "onnxruntime")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.M | re.S)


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
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(code, encoding="utf-8")
    runpy.run_path(str(tmp_path / "model.py"))
    printed = capsys.readouterr().out
    assert all(shown in printed for shown in blocks(section, "text"))
    for command, shown in re.findall(r"^\$ refunc (.*)\n((?:[^$].*\n)*)", "".join(blocks(section, "console")), re.M):
        main(shlex.split(command))
        assert capsys.readouterr().out == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    text = page.read_text(encoding="utf-8")
    assert all((page.parent / link).exists() for link in re.findall(r"\]\(([^)#:]+)[^):]*\)", text))
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.M)) <= set(targets)


def test_reference_names_everything_public():
    reference = (ROOT / "notes" / "reference.md").read_text(encoding="utf-8")
    assert [
        name for name in (*refunc.__all__, *refunc.passes.__all__) if not re.search(rf"[`.]{name}\b", reference)
    ] == []
