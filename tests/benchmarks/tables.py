"""Printing results as Markdown tables, and putting them into the manual."""

import re

PRINTED = []  # Each table so far, as its lines.
# For each row of the README's table, the lines of notes/performance.md that it sums up.
HEADLINES = {
    "`export`": r"^\| `export`(?:, dynamic)? \|.*",
    "`export`, then `run_decompositions`": r"^\| `export` and .*",
    "`run_decompositions`": r"^\| `run_decompositions` .*\n(?:\|.*\n)+",
    "`aot_export_module`": r"^\| `aot_export_module` .*\n(?:\|.*\n)+",
    "`functionalize`, beside a retrace": r"^\| `functionalize` .*\n(?:\|.*\n)+",
}


def row(*cells):
    PRINTED[-1].append("| " + " | ".join(map(str, cells)) + " |")
    print(PRINTED[-1][-1], flush=True)


def heading(*cells):
    print()
    PRINTED.append([])
    row(*cells)
    row(*["---"] * len(cells))


def pasted(page, tables):
    """The page, with each table in the place of the one that has the same heading."""
    for lines in tables:
        old = re.search(rf"^{re.escape(lines[0])}\n(?:\|.*\n)+", page, re.M)
        if old is None:
            raise LookupError(f"the page has no table with the heading {lines[0]}")
        page = page[: old.start()] + "\n".join(lines) + "\n" + page[old.end() :]
    return page


def headline_table(page):
    """The least and the greatest speed-up of each call."""
    lines = ["| call | times as fast as torch |", "| --- | --- |"]
    for call, pattern in HEADLINES.items():
        ratios = list(map(float, re.findall(r"([\d.]+)x", "".join(re.findall(pattern, page, re.M)))))
        lines.append(f"| {call} | {min(ratios):.1f}x to {max(ratios):.1f}x |")
    return lines
