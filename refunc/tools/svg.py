"""A region of a graph as inline SVG: one row per node, with arcs for the edges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape

import torch
from torch.fx import Node

from refunc.errors import op_name

_ROW, _BOX, _MARGIN, _WIDTH = 46, 38, 58, 500
_MOST_ROWS, _MOST_LETTERS = 24, 58


def drawing(nodes: Sequence[Node], roles: Mapping[Node, str], title: str) -> str:
    """`roles` gives each node's CSS class. All text from the graph is escaped."""
    hidden = max(0, len(nodes) - _MOST_ROWS)
    rows: list[Node | None] = [*nodes[: _MOST_ROWS - 6], None, *nodes[-6:]] if hidden else list(nodes)
    middle = {node: index * _ROW + _BOX // 2 + 2 for index, node in enumerate(rows)}
    parts = [
        _arc(middle[source], middle[node])
        for node in rows
        if node
        for source in node.all_input_nodes
        if source in middle
    ]
    for index, node in enumerate(rows):
        top = index * _ROW + 2
        if node is None:
            parts.append(f'<text class="detail" x="{_MARGIN + 10}" y="{top + 24}">… {hidden:,} more nodes …</text>')
        else:
            parts.append(_box(node, roles[node], top))
    frame = f"0 0 {_WIDTH} {len(rows) * _ROW}"
    return f'<svg viewBox="{frame}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'


def _arc(start: int, end: int) -> str:
    reach = _MARGIN - min(_MARGIN + 10, 14 + (end - start) // 5)
    curve = f"M{_MARGIN} {start + 6} C{reach} {start + 6} {reach} {end - 6} {_MARGIN - 5} {end - 6}"
    return f'<path class="edge" d="{curve}"/><path class="tip" d="M{_MARGIN} {end - 6} l-6 -3.5 v7 z"/>'


def _box(node: Node, role: str, top: int) -> str:
    call = "input" if node.op == "placeholder" else "output" if node.op == "output" else op_name(node.target)
    arguments = "" if node.op in ("placeholder", "get_attr") else "(" + ", ".join(map(_argument, node.args)) + ")"
    heading, detail = f"{node.name}  {_shape(node.meta.get('val'))}", call + arguments
    return (
        f'<g class="{role}"><title>{escape(heading)}: {escape(detail[:400])}</title>'
        f'<rect x="{_MARGIN}" y="{top}" width="{_WIDTH - _MARGIN - 2}" height="{_BOX}" rx="5"/>'
        f'<text class="name" x="{_MARGIN + 10}" y="{top + 16}">{escape(_shortened(heading))}</text>'
        f'<text class="detail" x="{_MARGIN + 10}" y="{top + 31}">{escape(_shortened(detail))}</text></g>'
    )


def _argument(value: object) -> str:
    return "[" + ", ".join(map(_argument, value)) + "]" if isinstance(value, list | tuple) else str(value)


def _shape(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return ""
    return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, value.shape))}]"


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_LETTERS else text[: _MOST_LETTERS - 1] + "…"
