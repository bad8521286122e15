"""Rows of cells as a table for the terminal, or in Markdown."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hpcenergy.render.text.cells import WIDTH, columns, printable, width

#: What starts emphasis, code, a link, HTML, an entity, mathematics or a new cell.
_MARKUP = re.compile(r"[\\`*_\[\]|~$#!]")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def markdown_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text)).translate(_ENTITIES)


def markdown_table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Write rows as a table, of which the first is the header. Every cell is escaped."""
    cells = [[markdown_text(cell.strip()) for cell in row] for row in rows]
    cells.insert(1, ["---" if n < left else "---:" for n in range(len(rows[0]))])
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def markdown_list(sentences: Sequence[str]) -> str:
    return "\n".join(f"- {markdown_text(sentence)}" for sentence in sentences)


def fitted(rows: Sequence[Sequence[str]], keys: int, left: int = 0) -> list[list[str]]:
    """Lay out one table or, where that is too wide, several that repeat the first ``keys`` columns."""
    widths = [max(map(width, column)) + 2 for column in zip(*rows, strict=True)]
    parts: list[list[int]] = []
    for column in range(keys, len(widths)):
        if not parts or sum(widths[n] for n in [*parts[-1], column]) - 2 > WIDTH:
            parts.append(list(range(keys)))
        parts[-1].append(column)
    return [columns([[row[n] for n in part] for row in rows], left) for part in parts]
