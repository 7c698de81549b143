"""`--ops FILE`."""

import json

import pytest
import torch
from cases.limits import TO_32_BITS, TO_HALF, assert_within, up_to_rank
from oracle import assert_same_module, aten, module, ops

from refunc.tools.cli import main
from refunc.tools.op_list import read_ops

NAMES = "aten.add aten.mul.Tensor aten.bmm aten.view aten.permute aten.sum aten._to_copy"


def build():
    def forward(self, x):
        self.total.add_(x.sum())
        return -(x @ x.t())[None].mT.reshape(-1), x.erf().t()

    return module(forward, {"total": torch.zeros(())})


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(build(), (torch.randn(2, 3),)), "in.pt2")

    def command(line, names):
        (tmp_path / "ops.txt").write_text("\n".join(names.split()))
        status = main([*line.split(), "--ops", "ops.txt"])
        return status, "".join(capsys.readouterr())

    return command


def test_fix_lowers_to_the_list_and_check_agrees(run):
    names = f"{NAMES} erf"
    status, text = run("check in.pt2", names)
    assert status == 1 and "aten.matmul.default, 1 call" in text and "can lower" in text and "erf" not in text
    status, text = run("fix in.pt2 -o out.pt2", names)
    assert status == 0 and "it equals the original" in text
    assert run("check out.pt2", names) == (0, "every op is in the list\n")
    assert_same_module(build(), torch.export.load("out.pt2"), (torch.randn(2, 3),), (torch.randn(2, 3),))


def test_an_op_with_no_lowering_is_named(run, tmp_path):
    status, text = run("check in.pt2 --json", NAMES)
    found = json.loads(text)
    assert status == 1 and found["unreachable"] == found["add"] == ["aten.erf.default"]
    assert {"program": "model", "op": "aten.t.default", "calls": 2} in found["missing"] and len(found["writes"]) == 1
    status, text = run("fix in.pt2 -o out.pt2", NAMES)
    assert status == 2 and "aten.erf.default" in text and text.count("\n") == 1
    assert not (tmp_path / "out.pt2").exists()


def test_a_result_that_torch_cannot_run_is_checked_and_says_so(run):
    status, text = run("fix in.pt2 -o out.pt2", NAMES.replace("aten._to_copy", "erf"))
    assert status == 0 and "it equals the original" in text and "torch cannot run the result" in text


def test_writes_come_back_only_as_ops_of_the_list(run):
    for more in ("", "add_"):
        status, text = run("fix in.pt2 -o out.pt2 --reinplace", f"{NAMES} erf {more}")
        assert status == 0, text
        assert [name for name in ops(torch.export.load("out.pt2")) if name.endswith("_")] == more.split()


def test_spellings(tmp_path):
    lines = ["# Ours", "", " aten::add.Tensor\t", "torch.ops.aten.add.Tensor  # again", "add.Tensor", "aten::view"]
    lines += ["aten.view.default", "torch.ops.higher_order.cond"]
    (path := tmp_path / "ops.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert read_ops(path) == [*[aten.add.Tensor] * 3, aten.view, aten.view.default, torch.ops.higher_order.cond]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"aten::mull.Tensor", "`aten::mull.Tensor` (nearest: aten.mul.Tensor)"),
        (b"aten.add.tensor", "nearest: aten.add.Tensor"),
        (b"aten.add.overloads", "names no op that torch"),
        (b"mine::kernel", "--import"),
        (b"# Nothing\n", "names no op"),
        ("aten.add".encode("utf-16"), "not UTF-8"),
        (None, "No such file"),
    ],
)  # fmt: skip
def test_a_bad_list_is_one_line(run, tmp_path, capsys, content, said):
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    assert main(["check", "in.pt2", "--ops", "bad.txt"]) == 2
    error = capsys.readouterr().err
    assert said in error and error.count("\n") == 1


def test_unknown_names_are_named_whether_or_not_the_rest_will_do(run):
    status, text = run("fix in.pt2 -o out.pt2", f"{NAMES} erf aten::of_next_year.Tensor")
    assert status == 0 and "warning: skipped" in text and "of_next_year" in text
    status, text = run("fix in.pt2 -o out.pt2", f"{NAMES} errf")
    assert status == 2 and "`errf` (nearest: aten.erf)" in text and "cannot lower aten.erf.default" in text


def test_the_limits_of_a_device(tmp_path, monkeypatch, capsys):
    def forward(self, x):
        self.count.add_(1)
        return torch.pixel_shuffle(x * self.scale, 2).erfc(), x.argmax(1) + self.count

    monkeypatch.chdir(tmp_path)
    model = module(forward, {"count": torch.tensor(0), "scale": torch.rand(2)})
    torch.export.save(torch.export.export(model, (torch.arange(48.0).view(2, 4, 3, 2) / 24,)), "in.pt2")
    limits = ["--max-rank", "4", "--narrow", "int64=int32,float32"]
    assert main(["fix", "in.pt2", "-o", "out.pt2", *limits]) == 2 and "--approximate" in capsys.readouterr().err
    assert main(["fix", "in.pt2", "-o", "out.pt2", "--approximate", *limits]) == 0
    assert "up to the rounding" in capsys.readouterr().out
    result = torch.export.load("out.pt2")
    assert_within(result, up_to_rank(4), TO_32_BITS | TO_HALF)
    assert result.state_dict["count"].dtype is torch.int32
    assert [main(["check", name, *limits]) for name in ("in.pt2", "out.pt2")] == [1, 0]


@pytest.mark.parametrize("words", ["--narrow=int64=int31", "--narrow=int8", "--narrow=int32=int64", "--max-rank=0"])
def test_a_bad_limit_is_one_line(run, words):
    status, text = run(f"fix in.pt2 -o out.pt2 {words}", NAMES)
    assert status == 2 and text.count("\n") == 1 and ("narrow" in text or "--max-rank" in text)
