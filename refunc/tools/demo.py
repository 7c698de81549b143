"""The problem and the fix, on a small attention block."""

from __future__ import annotations

import collections
import math
import textwrap

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from refunc import _torch
from refunc.decompose.fragments import DECOMPOSED_FROM
from refunc.decompose.table import Table
from refunc.driver.run import functionalize
from refunc.driver.verify import verify
from refunc.errors import brief, op_name
from refunc.frontends.aot import aot_export_module
from refunc.tools.analysis import analyze

aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(16, 48)

    def forward(self, x: Tensor) -> tuple[Tensor]:
        query, key, value = self.project(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return (nn.functional.silu(nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)),)


def attention(query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> Tensor:
    scores = query @ key.mT
    scores *= 1 / math.sqrt(query.size(-1))
    scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu_(1), -math.inf)
    return scores.softmax(-1) @ value


def silu(x: Tensor) -> Tensor:
    return torch.sigmoid(x).mul_(x)


TABLE: Table = {aten.scaled_dot_product_attention.default: attention, aten.silu.default: silu}


def _say(heading: str, body: str) -> None:
    print(f"{heading}\n{textwrap.indent(body, '   ')}\n")


def _ops_by_decomposition(program: ExportedProgram) -> str:
    made = collections.defaultdict(list)
    for node in functionalize(program, decompositions=TABLE).graph.nodes:
        if DECOMPOSED_FROM in node.meta:
            made[node.meta[DECOMPOSED_FROM][0].entry].append(op_name(node.target))
    lines = (f"{name:<11}->  {', '.join(ops)}" for name, ops in made.items())
    return "\n".join(textwrap.fill(line, 100, subsequent_indent=" " * 15) for line in lines)


def run_demo() -> int:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model, x = Block().eval(), torch.randn(2, 6, 16)
        print("An attention block, with in-place decompositions for attention and silu.\n")
        try:
            _torch.stock_aot_export_module()(model, (x,), decompositions=TABLE, trace_joint=False)
            stock = "succeeds"
        except AssertionError as error:
            stock = textwrap.fill(f"fails with {brief(error)}", 100)
        _say(f"1. aot_export_module of torch {torch.__version__}", stock)

        program = torch.export.export(model, (x,))
        _say("2. The writes that the table brings back", str(analyze(program, decompositions=TABLE)))
        _say("3. What refunc makes of each decomposition", _ops_by_decomposition(program))

        exported, _ = aot_export_module(model, (x,), decompositions=TABLE, trace_joint=False)
        verify(exported)
        difference = (exported(*model.parameters(), x)[0] - model(x)[0]).abs().max()
        summary = f"{len(exported.graph.nodes)} nodes, no write left\nlargest difference from eager: {difference:.1e}"
        _say("4. refunc.aot_export_module", summary)
    return 0
