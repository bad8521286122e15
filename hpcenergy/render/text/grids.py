"""Tables and sentences, for the terminal, in Markdown or in LaTeX. All of their text is escaped here."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from hpcenergy.render.text.cells import WIDTH, columns, paragraph, printable, shorten_apart, width

#: What starts emphasis, code, a link, HTML, an entity, mathematics or a new cell.
_MARKUP = re.compile(r"[\\`*_\[\]|~$#!]")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_LATEX = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "`": r"\textasciigrave{}",
    }
)
#: TeX would join these pairs into a dash or a closing quote.
_LIGATURE = re.compile(r"([-'])(?=\1)")
#: In small type, about so many characters fit across a page.
_PAGE_ROOM = 108
#: To leave names this much room, a narrow terminal drops the first column that may go, and then the others.
_GOOD_NAME_ROOM, _LEAST_NAME_ROOM = 40, 28


class Grid(NamedTuple):
    """A table, whose first row is its header. Spaces before a name in the first column nest it."""

    rows: Sequence[Sequence[str]]
    #: How many columns at its start hold words, and how many at its end. The others hold numbers.
    left: int = 1
    words_at_end: int = 0
    #: The headings of the columns that may go, the least needed first.
    spare: Sequence[str] = ()
    #: If it may be split into several tables: how many columns at its start each of them repeats.
    keys: int = 0


class Notes(NamedTuple):
    """Sentences, as a list or as running text."""

    sentences: Sequence[str]
    is_list: bool = False


Block = Grid | Notes


def _holds_words(grid: Grid) -> list[bool]:
    count = len(grid.rows[0])
    return [n < grid.left or n >= count - grid.words_at_end for n in range(count)]


def _lines(grid: Grid, room: int) -> list[str]:
    """Lay out a table in so many columns, by shortening the names in its first."""
    rows = [[row[0], *map(printable, row[1:])] for row in grid.rows]
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    kept = list(range(1, len(widths)))
    for heading in (heading for heading in grid.spare if heading in rows[0]):
        wanted = _GOOD_NAME_ROOM if heading == grid.spare[0] else _LEAST_NAME_ROOM
        if room - sum(widths[n] + 2 for n in kept) < min(widths[0], wanted):
            kept.remove(rows[0].index(heading))
    room, is_words = max(room - sum(widths[n] + 2 for n in kept), 12), _holds_words(grid)
    depths = [min(len(row[0]) - len(row[0].lstrip(" ")), room // 3) for row in rows]
    names = shorten_apart(
        [" " * depth + row[0].lstrip(" ") for depth, row in zip(depths, rows, strict=True)], room
    )
    cells = [
        [name, *(row[n] + " " * (widths[n] - width(row[n])) * is_words[n] for n in kept)]
        for name, row in zip(names, rows, strict=True)
    ]
    return columns(cells)


def as_text(blocks: Sequence[Block], room: int = WIDTH) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Grid):
            parts.append(_lines(block, room))
        else:
            first, rest = ("- ", "  ") if block.is_list else ("", "")
            parts.append([line for one in block.sentences for line in paragraph(one, first, rest, room)])
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def markdown_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text)).translate(_ENTITIES)


def _nested(grid: Grid, space: str, escaped: list[list[str]]) -> list[list[str]]:
    depths = ((len(row[0]) - len(row[0].lstrip(" "))) // 2 for row in grid.rows)
    return [
        [space * min(depth, 12) + name, *cells] for depth, (name, *cells) in zip(depths, escaped, strict=True)
    ]


def as_markdown(blocks: Sequence[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Grid):
            cells = _nested(
                block, "&emsp;", [[markdown_text(cell.strip()) for cell in row] for row in block.rows]
            )
            cells.insert(1, ["---" if is_words else "---:" for is_words in _holds_words(block)])
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in cells))
        else:
            parts.append("\n".join(f"- {markdown_text(one)}" for one in block.sentences if one))
    return "\n\n".join(filter(None, parts))


def _latex_text(text: str) -> str:
    escaped = _LIGATURE.sub(r"\1{}", printable(text).translate(_LATEX))
    return re.sub(r"\\textasciitilde\{\}(?=\d)", r"$\\sim$", escaped)


def _tabular(grid: Grid) -> str:
    taken = sum(max(map(width, column)) + 2 for column in list(zip(*grid.rows, strict=True))[1:])
    names = shorten_apart([row[0] for row in grid.rows], max(_PAGE_ROOM - taken, _LEAST_NAME_ROOM))
    escaped = [
        [_latex_text(cell.strip()) for cell in (name, *row[1:])]
        for name, row in zip(names, grid.rows, strict=True)
    ]
    header, *rows = (" & ".join(row) + r" \\" for row in _nested(grid, r"\quad ", escaped))
    layout = "".join("l" if is_words else "r" for is_words in _holds_words(grid))
    begin = r"\begin{center}\footnotesize\setlength{\tabcolsep}{4pt}", rf"\begin{{tabular}}{{{layout}}}"
    return "\n".join(
        [*begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", r"\end{center}"]
    )


def as_latex(blocks: Sequence[Block]) -> str:
    """Write tables that fit a page and need no package. Sentences become comments, for the author to use."""
    parts: list[str] = []
    for block in blocks:
        if isinstance(block, Grid):
            parts += map(
                _tabular, split_to_fit(block, _PAGE_ROOM, _GOOD_NAME_ROOM) if block.keys else [block]
            )
        else:
            parts.append(
                "\n".join(f"% {printable(one).replace('^^', '^ ^')}" for one in block.sentences if one)
            )
    return "\n\n".join(filter(None, parts))


def in_form(blocks: Sequence[Block], form: str) -> str:
    return (
        as_markdown(blocks)
        if form == "markdown"
        else as_latex(blocks)
        if form == "latex"
        else as_text(blocks)
    )


def as_prose(text: str, form: str) -> str:
    """Write one paragraph, to be pasted."""
    if form == "markdown":
        return markdown_text(text)
    return "\n".join(paragraph(_latex_text(text) if form == "latex" else text, rest=""))


def split_to_fit(grid: Grid, room: int = WIDTH, name_room: int = 20) -> list[Grid]:
    """Give the fewest tables that fit, with no column left alone."""
    rows, keys = grid.rows, grid.keys
    widths = [max(map(width, column)) + 2 for column in zip(*rows, strict=True)]
    room += 2 - min(widths[0], name_room) - sum(widths[1:keys])
    parts: list[list[int]] = []
    for column in range(keys, len(widths)):
        if not parts or sum(widths[n] for n in (*parts[-1], column)) > room:
            parts.append([])
        parts[-1].append(column)
    if len(parts) > 1 and len(parts[-1]) == 1 and len(parts[-2]) > 2:
        parts[-1].insert(0, parts[-2].pop())
    return [Grid([[row[n] for n in (*range(keys), *part)] for row in rows]) for part in parts]
