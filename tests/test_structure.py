"""Limits on the shape of the source. `make lint` runs this, and import-linter checks the layers."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = [init.parent for top in ("refunc", "passes") for init in sorted((ROOT / top).rglob("__init__.py"))]
FOLDERS = [folder for folder in FOLDERS if not folder.is_symlink()]
SOURCES = {path: path.read_text(encoding="utf-8") for folder in FOLDERS for path in folder.glob("*.py")}


def test_any_stays_rare():
    assert sum(len(re.findall(r"\bAny\b", text)) for text in SOURCES.values()) <= 200


def dotted_names(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_private_torch_modules_are_used_only_in_one_package():
    private = re.compile(r"torch(?!\.ops\.)(\.\w+)*\._(?!_|check$)")
    outside = {path: text for path, text in SOURCES.items() if "_torch" not in path.parts}
    assert [
        (path.name, name) for path, text in outside.items() for name in dotted_names(text) if private.match(name)
    ] == []


def test_the_wheel_lists_every_package():
    listed = re.findall(r'^    "(refunc[\w.]*)",$', (ROOT / "pyproject.toml").read_text(encoding="utf-8"), re.M)
    names = {".".join(folder.relative_to(ROOT).parts) for folder in FOLDERS}
    assert set(listed) == {name if name.startswith("refunc") else f"refunc.{name}" for name in names}
