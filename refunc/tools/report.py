"""One offline page that shows what the stage does to each region."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from importlib import resources
from typing import Any

import torch
from torch.fx import Node

from refunc import _torch
from refunc.aliasing.regions import Region
from refunc.decompose.engine import Engine
from refunc.decompose.policy import Composites, Policy
from refunc.errors import RefuncError, op_name, source_line
from refunc.ir.sizes import example
from refunc.ops import subgraphs
from refunc.tools.analysis import ORIGINAL, Analysis, counted, tagged_copy
from refunc.tools.svg import drawing

_COPYING = ("clone", "_to_copy", "cat", "stack", "slice_scatter", "select_scatter", "diagonal_scatter", "copy_")
_ROLES = {"write": "write", "new": "new node", "copy": "added copy", "kept": "kept node", "reader": "reader"}
_MOST_LISTED = 8


@dataclass(frozen=True)
class Change:
    region: Region
    after: list[Node]
    added: list[Node]
    copies: list[Node]

    @property
    def copied_bytes(self) -> int:
        values = (node.meta["val"] for node in self.copies)
        return sum(example(value.numel()) * value.dtype.itemsize for value in values)

    @property
    def pattern(self) -> Any:
        """Equal for the regions that repeated layers make."""
        region = self.region
        return tuple(
            tuple(op_name(n.target) if n.op.startswith("call") else n.op for n in part)
            for part in (region.nodes, self.added)
        ), tuple(map(source_line, region.writes))


def changes(analysis: Analysis, graph: Any, example_inputs: Any) -> list[Change]:
    """Run the stage on a private copy, and sort its nodes by region."""
    with _torch.isolated():
        space = tagged_copy(graph, example_inputs)
        old = {node for module in subgraphs.all_modules(space.module) for node in module.graph.nodes}
        Engine(Policy(composites=Composites.KEPT)).run(space.with_values().scope(), space.exit)
    nodes = [node for module in subgraphs.all_modules(space.module) for node in module.graph.nodes]
    position = {node: index for index, node in enumerate(nodes)}
    descendants = collections.defaultdict(list)
    for node in nodes:
        descendants[node.meta.get(ORIGINAL)].append(node)
    found = []
    for region in analysis.regions:
        added = [
            node
            for write in region.writes
            for node in descendants[write]
            if node not in old or node.target != write.target
        ]
        after = {node for each in (*region.nodes, *region.readers) for node in descendants[each]}
        after = {node for node in after if node in added or node.name == node.meta[ORIGINAL].name}
        copies = [node for node in added if _is_copy(node)]
        found.append(Change(region, sorted(after, key=position.__getitem__), added, copies))
    return found


def _is_copy(node: Node) -> bool:
    op = _torch.aten_op(node.target)
    return op is not None and op.overloadpacket.__name__ in _COPYING and torch.is_tensor(node.meta.get("val"))


def report_page(analysis: Analysis, graph: Any, title: str) -> str:
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<title>refunc: {escape(title)}</title></head><body style="margin:0">'
        f"{report_body(analysis, graph, None, title)}</body></html>\n"
    )


def report_body(analysis: Analysis, graph: Any, example_inputs: Any, title: str = "") -> str:
    style = resources.files("refunc.tools").joinpath("report.css").read_text(encoding="utf-8")
    parts = [f"<h1>{escape(title)}</h1>"] if title else []
    try:
        found = changes(analysis, graph, example_inputs) if analysis.writes else []
    except RefuncError as error:
        parts.append(f'<p>refunc cannot rewrite this graph.</p><pre class="refusal">{escape(str(error))}</pre>')
        found = [Change(region, [], [], []) for region in analysis.regions]
    groups = collections.defaultdict(list)
    for change in found:
        groups[change.pattern].append(change)
    if not found:
        parts.append("<p>No writes: the graph is functional.</p>")
    else:
        totals = f"{counted(len(analysis.writes), 'write')} in {counted(len(found), 'region')}"
        parts.append(f'<p class="totals">{totals}, of {counted(len(groups), "kind")}. {_copy_cost(found)}.</p>')
        parts.append(
            "<p>" + "".join(f'<span class="key {role}">{label}</span>' for role, label in _ROLES.items()) + "</p>"
        )
        parts += [_section(group, opened=index < 12) for index, group in enumerate(groups.values())]
    return f'<div class="refunc-report"><style>{style}</style>{"".join(parts)}</div>'


def _copy_cost(found: Sequence[Change]) -> str:
    count = sum(len(change.copies) for change in found)
    if not count:
        return "No copies added"
    return f"{counted(count, 'copy', 'copies')} added, {counted(sum(each.copied_bytes for each in found), 'byte')}"


def _section(group: Sequence[Change], opened: bool) -> str:
    first, region = group[0], group[0].region
    ops = _listed(list(dict.fromkeys(op_name(write.target) for write in region.writes)))
    sources = list(dict.fromkeys(str(source_line(write) or "no source line recorded") for write in region.writes))
    before = (
        dict.fromkeys(region.readers, "reader")
        | dict.fromkeys(region.nodes, "kept")
        | dict.fromkeys(region.writes, "write")
    )
    after = {node: before.get(node.meta[ORIGINAL], "kept").replace("write", "kept") for node in first.after}
    after |= dict.fromkeys(first.added, "new") | dict.fromkeys(first.copies, "copy")
    ordered = [node for node in region.nodes[0].graph.nodes if node in before]
    figures = [("Before", ordered, before), *([("After", first.after, after)] if first.after else [])]
    others = _listed([change.region.writes[0].name for change in group[1:]])
    return (
        f"<details{' open' * opened}><summary><code>{escape(ops)}</code>"
        f"<span>{counted(len(group), 'region')}. {_copy_cost(group)}.</span></summary>"
        + "".join(f"<pre>{escape(source)}</pre>" for source in sources[:_MOST_LISTED])
        + '<div class="figures">'
        + "".join(
            f"<figure><figcaption>{name}</figcaption>{drawing(nodes, roles, name)}</figure>"
            for name, nodes, roles in figures
        )
        + "</div>"
        + (f'<p class="others">The same at {escape(others)}.</p>' if others else "")
        + "</details>"
    )


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")
