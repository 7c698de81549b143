"""What surrounds every public call: the log, the version, and a torch that lacks something."""

import logging
import re
import subprocess
import sys

import pytest
import torch
from oracle import aten, module

import refunc
from refunc.tools.cli import main

X = torch.randn(3, 4)


def exported(forward):
    return torch.export.export(module(forward), (X,))


def lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "refunc"]


def test_each_call_logs_one_line(caplog):
    program = exported(lambda self, x: torch.nn.functional.silu(x).add_(1))
    refunc.functionalize(program)
    assert lines(caplog) == []
    with caplog.at_level(logging.INFO, "refunc"):
        refunc.run_decompositions(program, {aten.silu.default: lambda x: x.sigmoid().mul_(x)})
        refunc.passes.Pipeline([refunc.passes.Refunctionalize()], (X,))(program)
    first, second = lines(caplog)
    assert re.fullmatch(r"run_decompositions: 4 -> 5 nodes, 2 writes removed, [\d.]+ s", first)
    assert second.startswith("Pipeline: 4 -> 4 nodes, 1 writes removed")


def test_the_line_says_why_torch_did_a_part(caplog):
    with caplog.at_level(logging.INFO, "refunc"):
        refunc.run_decompositions(exported(lambda self, x: torch.vmap(torch.sum)(x)))
    (line,) = lines(caplog)
    assert "; torch did a part: the program calls " in line


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"refunc {refunc.__version__} (torch {torch.__version__})\n"


@pytest.mark.parametrize(
    ("home", "name"),
    [("torch._export.utils", "_is_preservable_cia_op"), ("torch.fx.passes.shape_prop", "_extract_tensor_metadata")],
)
def test_a_name_that_torch_lacks_fails_only_the_feature_that_needs_it(monkeypatch, home, name):
    program = exported(lambda self, x: x.softmax(1).add_(1))
    monkeypatch.delattr(sys.modules[home], name)
    refunc.verify(refunc.functionalize(program))
    with pytest.raises(
        refunc.RefuncError, match=f"torch {re.escape(torch.__version__)} lacks.*{name}.*tested with is 2"
    ):
        refunc.run_decompositions(program)


def test_a_decompositions_own_import_error_is_not_blamed_on_torch():
    with pytest.raises(refunc.RefuncError, match="It raised ModuleNotFoundError"):
        refunc.run_decompositions(
            exported(lambda self, x: x.sin()), {aten.sin.default: lambda x: __import__("no_such")}
        )


def test_import_needs_no_optional_name():
    gone = "del torch.fx.experimental.symbolic_shapes.ShapeGuardPythonPrinter, torch._functorch.predispatch"
    code = f"import torch, torch.fx.experimental.symbolic_shapes; {gone}; import refunc"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
