"""One offline page that shows what the stage does to each region."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from html import escape
from importlib import resources

from refunc.aliasing.regions import Region
from refunc.driver.reinplace import KeptCopy
from refunc.errors import RefuncError, op_name, source_line
from refunc.tools.findings import ORIGINAL, Change, Subject, Write, by_cause, changes, counted, kept
from refunc.tools.svg import drawing

_ROLES = {"write": "write", "new": "new node", "copy": "added copy", "kept": "kept node", "reader": "reader"}
_MOST_LISTED = 8


def html_page(title: str, bodies: Sequence[str]) -> str:
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<title>refunc: {escape(title)}</title></head><body style="margin:0">{"".join(bodies)}</body></html>\n'
    )


def report_body(
    writes: Sequence[Write], regions: Sequence[Region], graph: Subject, example_inputs: object, title: str = ""
) -> str:
    style = resources.files("refunc.tools").joinpath("report.css").read_text(encoding="utf-8")
    parts = [f"<h1>{escape(title)}</h1>"] if title else []
    writes, brought = by_cause(writes)
    try:
        found = changes(regions, graph, example_inputs) if writes else []
    except RefuncError as error:
        parts.append(f'<p>refunc cannot rewrite this graph.</p><pre class="refusal">{escape(str(error))}</pre>')
        found = [Change(region, [], [], []) for region in regions]
    groups = collections.defaultdict(list)
    for change in found:
        groups[change.pattern].append(change)
    if not found:
        parts.append("<p>No writes: the graph is functional.</p>")
    else:
        totals = f"{counted(len(writes), 'write')} in {counted(len(found), 'region')}"
        parts.append(f'<p class="totals">{totals}, of {counted(len(groups), "kind")}. {_copy_cost(found)}.</p>')
        parts.append(
            "<p>" + "".join(f'<span class="key {role}">{label}</span>' for role, label in _ROLES.items()) + "</p>"
        )
        parts += [_section(group, opened=index < 12) for index, group in enumerate(groups.values())]
    parts += _decompositions(brought)
    with contextlib.suppress(RefuncError):  # A refusal is shown above, and a graph with no values has no bytes.
        parts += _copies_left(kept(graph, example_inputs))
    return f'<div class="refunc-report"><style>{style}</style>{"".join(parts)}</div>'


def _copies_left(copies: Sequence[KeptCopy]) -> Iterator[str]:
    if copies:
        rows = ((escape(copy.node.name), counted(copy.bytes, "byte"), escape(copy.reason)) for copy in copies)
        items = "".join(f"<li><code>{name}</code>, {size}: {reason}</li>" for name, size, reason in rows)
        yield f"<h2>Copies that reinplace leaves</h2><ul>{items}</ul>"


def _decompositions(brought: Sequence[Write]) -> Iterator[str]:
    by_name = collections.defaultdict(list)
    for write in brought:
        by_name[str(write.entry)].append(write)
    for name, writes in by_name.items():
        lines = dict.fromkeys(f"{op_name(write.op)}  {write.source or 'no source line recorded'}" for write in writes)
        yield (
            f"<details open><summary><code>{escape(name)}</code>"
            f"<span>This decomposition brings {counted(len(writes), 'write')}.</span></summary>"
            + "".join(f"<pre>{escape(line)}</pre>" for line in lines)
            + f'<p class="others">At {escape(_listed(list(dict.fromkeys(write.node.name for write in writes))))}.</p>'
            + "</details>"
        )


def _copy_cost(found: Sequence[Change]) -> str:
    count = sum(len(change.copies) for change in found)
    if not count:
        return "No copies added"
    return f"{counted(count, 'copy', 'copies')} added, {counted(sum(change.copied_bytes for change in found), 'byte')}"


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
