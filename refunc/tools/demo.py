"""The problem and the fix, on a small attention block."""

from __future__ import annotations

import math
import textwrap
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Interpreter
from torch.fx.experimental.proxy_tensor import make_fx

from refunc import _torch
from refunc.driver.verify import verify
from refunc.errors import brief, op_name
from refunc.frontends.aot import aot_export_module
from refunc.tools.analysis import analyze
from refunc.tools.findings import ORIGINAL, changes

aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(16, 48)

    def forward(self, x: Tensor) -> tuple[Tensor]:
        query, key, value = self.project(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return (nn.functional.silu(nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)),)


def attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    scores = query @ key.mT
    scores *= 1 / math.sqrt(query.size(-1))
    scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu_(1), -math.inf)
    return scores.softmax(-1) @ value


def silu(x: Tensor) -> Tensor:
    return torch.sigmoid(x).mul_(x)


TABLE: dict[Any, Any] = {aten.scaled_dot_product_attention.default: attention, aten.silu.default: silu}


class _Decomposing(Interpreter):
    """Applies the table as a plain tracer would, writes and all."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return TABLE.get(target, target)(*args, **kwargs)


def _say(heading: str, body: str) -> None:
    print(f"{heading}\n{textwrap.indent(body, '   ')}\n")


def _decomposed_in_place(model: nn.Module, x: Tensor) -> GraphModule:
    run = _Decomposing(torch.export.export(model, (x,)).module(check_guards=False)).run
    return make_fx(lambda x: run(x), tracing_mode="fake", _allow_non_fake_inputs=True)(x)


def run_demo() -> int:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model, x = Block().eval(), torch.randn(2, 6, 16)
        print("An attention block, with in-place table entries for attention and silu.\n")
        try:
            _torch.stock_aot_export_module(model, (x,), decompositions=TABLE, trace_joint=False)
            stock = "succeeds"
        except AssertionError as error:
            stock = textwrap.fill(f"fails with {brief(error)}", 100)
        _say(f"1. aot_export_module of torch {torch.__version__}", stock)

        graph = _decomposed_in_place(model, x)
        analysis = analyze(graph)
        _say("2. The writes that the table brings back", str(analysis))

        added = [node for change in changes(analysis.regions, graph, None) for node in change.added]
        replaced = (
            f"{write.node.name:<14}->  " + ", ".join(op_name(n.target) for n in added if n.meta[ORIGINAL] is write.node)
            for write in analysis.writes
        )
        _say("3. What refunc puts in their place", "\n".join(replaced))

        exported, _ = aot_export_module(model, (x,), decompositions=TABLE, trace_joint=False)
        verify(exported)
        difference = (exported(*model.parameters(), x)[0] - model(x)[0]).abs().max()
        summary = f"{len(exported.graph.nodes)} nodes, no write left\nlargest difference from eager: {difference:.1e}"
        _say("4. refunc.aot_export_module", summary)
    return 0
